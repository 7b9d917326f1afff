"""The commands as functions.

Keyword arguments are the command's flags, with `_` for `-`: `--stage-layers 3,4` is `stage_layers=[3, 4]`, `--force` is
`force=True`, `--no-sequence-parallel` is `sequence_parallel=False`, and `--as hf` is `as_="hf"`. `None` leaves one out.
"""

import json
import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

from shardwright import _native
from shardwright._results import Diff, Estimate, Groups, Plan, Resharded, Savable

StrPath: TypeAlias = str | os.PathLike[str]
_Saved = TypeVar("_Saved", bound=Savable)


class _HasJson(Protocol):
    def to_json_string(self) -> str: ...


Model: TypeAlias = StrPath | Mapping[str, Any] | _HasJson
"""A `config.json` or its folder, its contents, or a config object of transformers."""


class ShardwrightWarning(UserWarning):
    """What a command prints as a note or a warning."""


class Arguments:
    """Spells Python values as a command takes them. Those that must be files are written for the `with` block."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self.remarks: list[str] = []

    def __enter__(self) -> "Arguments":
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder is not None:
            self._folder.cleanup()
        for remark in self.remarks:
            warnings.warn(remark, ShardwrightWarning, stacklevel=3)

    def file(self, name: str) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="shardwright-", ignore_cleanup_errors=True)
        return Path(self._folder.name, name)

    def model(self, model: Model) -> str:
        if isinstance(model, str | os.PathLike):
            return os.fspath(model)
        if not isinstance(model, Mapping) and not hasattr(model, "to_json_string"):
            raise TypeError(f"a model is a path, a dict or a config of transformers, not {type(model).__name__}")
        path = self.file("model.json")
        path.write_text(json.dumps(dict(model)) if isinstance(model, Mapping) else model.to_json_string(), "utf-8")
        return str(path)

    def options(self, flags: Mapping[str, Any]) -> list[tuple[str, bool | list[str]]]:
        return [(name, self._value(name, value)) for name, value in flags.items() if value is not None]

    def _value(self, name: str, value: Any) -> bool | list[str]:
        if isinstance(value, bool):
            return value
        if name == "config":
            return [self.model(value)]
        if isinstance(value, Savable):
            value.save(self.file("layout.json"))
            return [str(self.file("layout.json"))]
        if isinstance(value, Mapping):
            return [json.dumps(dict(value))]
        is_list = isinstance(value, Iterable) and not isinstance(value, str | bytes)
        words = value if is_list else [value]
        return [os.fsdecode(word) if isinstance(word, os.PathLike | bytes) else str(word) for word in words]

    def run(self, command: str, operands: Iterable[StrPath], flags: Mapping[str, Any]) -> Any:
        """Returns the JSON. The command's remarks become warnings when the `with` block ends."""
        text, self.remarks = _native.run_command(command, [os.fspath(one) for one in operands], self.options(flags))
        # A table of runs gives a line of JSON for each.
        return {"runs": list(map(json.loads, text.splitlines()))} if flags.get("runs") else json.loads(text)

    def run_for_layout(self, kind: type[_Saved], command: str, model: Model | None, flags: dict[str, Any]) -> _Saved:
        """Runs a command with `--output`, and keeps the layout that it saves."""
        operands = [] if model is None else [self.model(model)]
        if flags.get("runs") is not None:
            return kind(self.run(command, operands, flags))
        saved = Path(flags.get("output") or self.file("saved.json"))
        result = kind(self.run(command, operands, flags | {"output": saved}))
        if "nearest" not in result and saved.is_file():
            result._saved = saved.read_bytes()
        elif flags.get("output") is None:
            self.remarks = [remark for remark in self.remarks if not remark.startswith("no layout is saved")]
        return result


def plan(model: Model, cluster: StrPath | None = None, devices: int | None = None, **flags: Any) -> Plan:
    """Finds the fastest layouts that fit a model on a cluster, as `shardwright plan` does.

    Args:
        cluster: A preset such as `"h100-sxm"`, or a cluster file.
        flags: Any other flag, such as `seq_len=8192`, `top=3`, or `tp=4` to pin a choice.
    """
    with Arguments() as arguments:
        return arguments.run_for_layout(Plan, "plan", model, {"cluster": cluster, "devices": devices, **flags})


def estimate(
    model: Model | None = None, cluster: StrPath | None = None, devices: int | None = None, **flags: Any
) -> Estimate:
    """Predicts the step time and memory of one layout, as `shardwright estimate` does.

    Give its degrees, such as `tp=2`, or `layout=` with a plan or a saved layout. With `runs=`, the result has only
    `runs`, a list of the command's lines.
    """
    with Arguments() as arguments:
        return arguments.run_for_layout(Estimate, "estimate", model, {"cluster": cluster, "devices": devices, **flags})


def groups(devices: int | None = None, **flags: Any) -> Groups:
    """Lists the process groups of some degrees or of a `layout=`, as `shardwright groups` does."""
    with Arguments() as arguments:
        return Groups(arguments.run("groups", [], {"devices": devices, **flags}))


def reshard(src: StrPath, dst: StrPath, **flags: Any) -> Resharded:
    """Writes a checkpoint again in another layout or format, as `shardwright reshard` does.

    After an error or Ctrl-C, `dst` is as it was. Ranks of a job that all call this share the work; where only one
    does, it should pass `alone=True`.

    Raises:
        FileExistsError: `dst` is taken, and `force` was not given.
    """
    with Arguments() as arguments:
        return Resharded(arguments.run("reshard", [src, dst], flags))


def diff(a: StrPath, b: StrPath, **flags: Any) -> Diff:
    """Compares two checkpoints bit for bit, or within `atol` and `rtol`, as `shardwright diff` does."""
    with Arguments() as arguments:
        return Diff(arguments.run("diff", [a, b], flags))
