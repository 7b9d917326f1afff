"""Lets a trainer's own code run as it would in a single process."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch import Tensor

from shardwright.torch._patching import replacing

# Each of these writes its result into its first argument.
_COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "all_to_all",
    "all_to_all_single",
    "reduce_scatter",
    "reduce_scatter_tensor",
    "broadcast",
)
_WRAPPERS = ("shardwright.", "torch.distributed.fsdp.", "torch.distributed.tensor.", "torch.nn.parallel.")


@contextlib.contextmanager
def alone(*, as_first: bool = False) -> Iterator[None]:
    """To accelerate, and so to transformers and TRL, there is one process, and a gather returns what it is given.

    Args:
        as_first: Whether every rank also takes itself for the first, as it must where it slices by its index.
    """
    states = [PartialState._shared_state, AcceleratorState._shared_state]
    names = ("num_processes", "process_index", "distributed_type")
    before = [{name: state[name] for name in names} for state in states]
    try:
        for state in states:
            state.update({"num_processes": 1} | ({"process_index": 0} if as_first else {}))
        # Gathers look at this one, and code that asks whether the model is sharded at the other.
        PartialState._shared_state["distributed_type"] = DistributedType.NO
        yield
    finally:
        for state, values in zip(states, before, strict=True):
            state.update(values)


class FromOtherRanks(Tensor):
    """Marks the result of a collective, and all that is computed from it."""


class Collectives:
    """Notices the calls of `torch.distributed` that a trainer makes itself, and marks their results."""

    def __init__(self) -> None:
        self.were_called = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in _COLLECTIVES:
                if hasattr(dist, name):
                    stack.enter_context(replacing(dist, name, self._marking(getattr(dist, name))))
            yield

    def _marking(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            result = collective(*arguments, **keywords)
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(_WRAPPERS):
                self.were_called = True
                written = next(iter(arguments or keywords.values()))
                for tensor in written if isinstance(written, list) else [written]:
                    if type(tensor) is Tensor:
                        tensor.__class__ = FromOtherRanks
            return result

        return call


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's value, in order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
