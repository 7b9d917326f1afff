"""Comparing the logs that `shardwright.torch.FingerprintLog` writes."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FORMAT = 1
# In the order in which a step computes them, so that the first difference is the cause of the later ones.
KINDS = ("weight", "loss", "buffer", "gradient")


@dataclass(frozen=True)
class Drift:
    """Where two runs part."""

    step: int
    kind: str
    """One of `weight`, `loss`, `buffer` and `gradient`."""
    tensors: tuple[str, ...]
    """All tensors of that kind that differ at that step, in the model's order."""
    settings: tuple[str, ...]
    """The settings that differed between the runs at that step, and that can change bits."""

    @property
    def tensor(self) -> str:
        """The first tensor that differs."""
        return self.tensors[0]

    def __str__(self) -> str:
        what = "the loss" if self.kind == "loss" else f"the {self.kind} {self.tensor}"
        more = f" and {len(self.tensors) - 1} more" if len(self.tensors) > 1 else ""
        return "; ".join([f"the runs part at step {self.step}, in {what}{more}", *self.settings])


def find_drift(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> Drift | None:
    """The first step and tensor at which two fingerprint logs differ, or `None` if they agree.

    Only steps that both logs have are compared. Where a restarted run logged a step again, its last record counts.

    Raises:
        ValueError: A file is not such a log, or the two have nothing in common to compare.
    """
    ours, theirs = _read(Path(first)), _read(Path(second))
    compared = False
    for step in sorted(ours.keys() & theirs.keys()):
        one, other = ours[step], theirs[step]
        for kind in KINDS:
            if kind not in one or kind not in other:
                continue
            compared = True
            if tensors := _differing(one[kind], other[kind]):
                here, there = one["settings"], other["settings"]
                # An older log has fewer settings, and says nothing of the others.
                names = [name for name in _differing(here, there) if name in here and name in there]
                settings = [f"{name}: {here[name]} against {there[name]}" for name in names]
                return Drift(step, kind, tensors, tuple(settings))
    if not compared:
        raise ValueError(f"{first} and {second} have no step in common")
    return None


def _differing(one: dict[str, str], other: dict[str, str]) -> tuple[str, ...]:
    return tuple(name for name in one | other if one.get(name) != other.get(name))


def _read(path: Path) -> dict[int, dict[str, Any]]:
    records: dict[int, dict[str, Any]] = {}
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            # A run that was killed may have written only the start of its last line.
            if records and not line.endswith(b"\n"):
                break
            raise ValueError(f"{path}, line {number}: not a fingerprint log: {error}") from None
        if not _is_record(record):
            raise ValueError(f"{path}, line {number}: not a record of a fingerprint log of format {FORMAT}")
        records[record["step"]] = record
    return records


def _is_record(record: Any) -> bool:
    return (
        isinstance(record, dict)
        and record.get("format") == FORMAT
        and isinstance(record.get("step"), int)
        and isinstance(record.get("settings"), dict)
        and all(isinstance(record.get(kind, {}), dict) for kind in KINDS)
    )
