"""What the commands return: their JSON, with attributes for its keys and a table to show.

The annotations name the keys that programs use most. Every other key is an attribute too.
"""

import copy
import html
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from shardwright import _native

_SHOWN_ROWS = 20


class Table(NamedTuple):
    """A summary line, and rows below it."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()

    def _cells(self) -> list[list[str]]:
        rows = [self.header, *self.rows[:_SHOWN_ROWS]] if self.rows else []
        if len(self.rows) > _SHOWN_ROWS:
            rows.append([f"and {len(self.rows) - _SHOWN_ROWS} more", *[""] * (len(self.header) - 1)])
        return [[_printable(cell) for cell in row] for row in rows]

    def text(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        return "\n".join([_printable(self.title), *lines])

    def html(self) -> str:
        rows = []
        for number, row in enumerate(self._cells()):
            tag = "td" if number else "th"
            rows.append(f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>")
        return f"<p>{html.escape(self.title)}</p><table>{''.join(rows)}</table>"


def _printable(cell: object) -> str:
    """Names come from files, so control characters are spelled out."""
    text = "-" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    return text if text.isprintable() else ascii(text)


def size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.4g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


class Shown:
    """Prints as its table, in a terminal and in a notebook."""

    def _table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


class Result(Shown):
    """A JSON object. `result.key` and `result["key"]` both give a value."""

    # The type of the objects under a key, in a list or alone.
    _nested: ClassVar[Mapping[str, type["Result"]]] = {}

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return copy.deepcopy(self._values)

    def __getitem__(self, key: str) -> Any:
        value, kind = self._values[key], self._nested.get(key)
        if kind is None or value is None:
            return value
        return [kind(item) for item in value] if isinstance(value, list) else kind(value)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self._values:
            raise AttributeError(f"this {type(self).__name__} has no {key!r}")
        return self[key]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._values]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self._values == other._values

    def _table(self) -> Table:
        return Table(type(self).__name__, ("key", "value"), list(self._values.items()))


class Savable(Result):
    """A result with a layout that other calls take as `layout=`."""

    _saved: str | None = None
    _inputs: Sequence[Path] = ()

    def _layout_file(self) -> str:
        if self._saved is None:
            raise ValueError("only what `estimate` returns for one layout, or a plan that fits, can be saved")
        return self._saved

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the layout with its job, as `--output` does."""
        _native.write_output(path, self._layout_file(), self._inputs)


class Estimate(Savable):
    """One layout, with its step time and memory."""

    tp: int
    pp: int
    vpp: int
    dp: int
    cp: int
    ep: int
    etp: int
    zero: int
    shard_group: int | None
    micro_batch: int
    recompute: str
    step_seconds: float
    tokens_per_second: float
    mfu: float
    peak_memory_gib: float
    headroom_gib: float
    fits: bool
    within_error: bool
    """Whether the peak is so near the limit that `fits` may be wrong, either way."""
    time: dict[str, float]
    """In seconds. The parts add up to `step_seconds`."""
    memory: dict[str, float]
    """In GiB. The parts add up to `peak_memory_gib`."""

    def _table(self) -> Table:
        if "step_seconds" not in self:
            return super()._table()
        degrees = ", ".join(f"{key} {self[key]}" for key in _CHOICES)
        verdict = "fits" if self.fits else "does not fit"
        verdict += ", though that is within the estimate's error" * self.within_error
        rows = [(part, value, "s") for part, value in self.time.items() if value]
        rows += [(part, value, "GiB") for part, value in self.memory.items() if value]
        title = f"{degrees}: {self.step_seconds:.4g} s a step and {self.peak_memory_gib:.1f} GiB, which {verdict}"
        return Table(title, ("part", "amount", "unit"), rows)


_CHOICES = ("tp", "cp", "pp", "vpp", "dp", "ep", "zero", "micro_batch", "recompute")


class Plan(Savable):
    """The fastest layouts that fit. As a layout, it stands for the first."""

    _nested = {"layouts": Estimate, "nearest": Estimate, "backed": Estimate}

    parameters: int
    seq_len: int
    global_batch: int
    searched: int
    layouts: list[Estimate]
    """Fastest first. If it is empty, `nearest` is the layout that misses by least."""
    unmeasured: list[str]
    launch: dict[str, dict[str, Any]]
    """For each trainer, the flags that start the best layout which it can run."""

    @property
    def best(self) -> Estimate:
        """The fastest layout. Raises `ValueError` if nothing fits."""
        if not self._values["layouts"]:
            raise ValueError(self._table().title)
        best = Estimate(self._values["layouts"][0])
        best._saved = self._saved
        return best

    def _table(self) -> Table:
        searched = f"of {self.searched} layouts searched"
        if not self._values["layouts"]:
            return Table(f"Nothing fits, {searched}; the nearest misses by {self.misses_by_gib:.1f} GiB")
        keys = (*_CHOICES, "step_seconds", "mfu", "peak_memory_gib")
        rows = [[layout[key] for key in keys] for layout in self.layouts]
        return Table(f"The fastest that fit, {searched}", keys, rows)


class Groups(Result):
    """A layout's process groups."""

    devices: int
    axis_order: str
    degrees: dict[str, int]
    groups: dict[str, list[list[int]]]
    """The ranks of each group, by the name of its kind."""

    def _table(self) -> Table:
        rows = []
        for name, groups in self.groups.items():
            if groups and len(groups[0]) > 1:
                first = ", ".join(map(str, groups[0][:8])) + ", ..." * (len(groups[0]) > 8)
                rows.append((name, len(groups), len(groups[0]), first))
        title = f"{self.devices} devices in the order {self.axis_order}"
        return Table(title, ("kind", "groups", "size", "first"), rows)


class Resharded(Result):
    """What `reshard` wrote, or in a dry run would write."""

    _nested = {"outputs": Result}

    tensors: int
    bytes: int
    files: int
    output_bytes: int
    outputs: list[Result]
    """Each file's `name`, `rank`, `tensors` and `bytes`."""
    notes: list[str]
    job_flags: list[str]
    """For Megatron and MindSpeed-LLM, the flags that the job must have to load it, each with its values."""

    def _table(self) -> Table:
        rows = [(file.name, file.tensors, size(file.bytes)) for file in self.outputs]
        return Table(f"{self.tensors} tensors ({size(self.bytes)})", ("file", "tensors", "size"), rows)


class Diff(Result):
    """How two checkpoints differ."""

    _nested = {"differences": Result, "tolerated": Result}

    identical: bool
    differences: list[Result]
    """The worst first, each with its `tensor` and `kind`. With a tolerance, only those outside it."""

    def __bool__(self) -> bool:
        raise TypeError("a Diff is neither true nor false; ask for its `identical` or its `differences`")

    def _table(self) -> Table:
        keys = ("tensor", "kind", "max_abs", "max_rel")
        rows = [[entry.get(key) for key in keys] for entry in self._values["differences"]]
        same = "identical" if self.identical else "within the tolerance"
        return Table(f"differences: {len(rows)}" if rows else same, keys, rows)
