"""The metrics that a trainer keeps over its micro-batches, made what they would be in a single process.

Each pass starts from the step's values. What it appends to the trainer's lists and adds to its tallies is taken away
again, and after the step all ranks apply every leaf's changes in order. A spare pass's are dropped.
"""

from collections.abc import Iterator
from typing import Any

from accelerate.utils import send_to_device
from torch import Tensor

from shardwright._trainer.overrides import tallies

Path = tuple[Any, ...]
Changes = tuple[dict[Path, list[Any]], dict[str, Any]]

_DEPTH = 3
_MOST_KEYS = 1000


def _lists(holder: dict[Any, Any], path: Path = ()) -> Iterator[tuple[Path, list[Any]]]:
    for key, value in holder.items():
        if isinstance(value, list):
            yield (*path, key), value
        elif isinstance(value, dict) and len(path) + 1 < _DEPTH and len(value) <= _MOST_KEYS:
            yield from _lists(value, (*path, key))


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | Tensor | None)


def _portable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _portable(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_portable, value))
    return value.detach().cpu() if isinstance(value, Tensor) else value


class Records:
    """A trainer's lists and tallies during one step."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._attributes = vars(trainer)
        self._starts = {path: (items, len(items)) for path, items in _lists(self._attributes)}
        counted = {name: self._attributes.get(name) for name in tallies(trainer)}
        self._tallies = {name: value for name, value in counted.items() if isinstance(value, int | float | Tensor)}

    def begin_pass(self) -> None:
        """Counting from zero gives the pass's own share exactly."""
        self._attributes.update({name: value * 0 for name, value in self._tallies.items()})

    def end_pass(self, *, is_local: bool) -> Changes:
        """Takes the pass's changes away.

        Args:
            is_local: False if the trainer has talked to other ranks itself. Its own records are then its own business.
        """
        appended = {}
        for path, items in _lists(self._attributes):
            before, start = self._starts.get(path, (items, 0))
            if (is_local or path[0] == "_metrics") and before is items and _is_plain(items[start:]):
                appended[path] = _portable(items[start:])
                del items[start:]
        added = {}
        for name, before_pass in self._tallies.items():
            if is_local or name == "_total_train_tokens":
                added[name] = _portable(self._attributes[name])
            else:
                self._tallies[name] = before_pass + self._attributes[name]
        self._attributes.update(self._tallies)
        return {path: items for path, items in appended.items() if items}, added

    def apply(self, leaves: list[Changes]) -> None:
        device = self._trainer.args.device
        for appended, added in leaves:
            for (*way, key), items in appended.items():
                holder = self._attributes
                for step in way:
                    holder = holder.setdefault(step, {})
                holder.setdefault(key, []).extend(send_to_device(items, device))
            for name, amount in added.items():
                self._attributes[name] = self._attributes[name] + send_to_device(amount, device)
        # TRL logs its running count, as it stood in the last pass.
        if self._attributes.get("_total_train_tokens"):
            self._attributes["_metrics"]["train"]["num_tokens"] = [self._attributes["_total_train_tokens"]]
