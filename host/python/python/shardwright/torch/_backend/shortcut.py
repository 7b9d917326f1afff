"""The usual all-reduce within a machine. It takes under a microsecond, so each step of Python before it counts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright import _native
from shardwright.torch._backend.calls import Calls
from shardwright.torch._backend.work import Worker
from shardwright.torch._collectives import reduction


def all_reduce_shortcut(
    communicator: _native.Communicator, calls: Calls, worker: Worker
) -> Callable[[Tensor, Any, torch.dtype | None], bool]:
    """A function that reduces a plain CPU tensor if no other call is pending, and returns whether it did."""
    run_if_plain, pending = communicator.run_if_plain, worker.pending
    parsed: dict[tuple[torch.dtype, str, torch.dtype | None], _native.Call] = {}

    def all_reduce(tensor: Tensor, op: Any, accumulate: torch.dtype | None) -> bool:
        if pending or type(tensor) is not Tensor or tensor.is_neg():
            return False
        dtype = tensor.dtype
        try:
            call = parsed[dtype, op, accumulate]
        except (KeyError, TypeError):
            # A complex tensor may be a conjugated view, and bad arguments must be refused on all ranks.
            if dtype.is_complex or not isinstance(op, str):
                return False
            try:
                call = parsed[dtype, op, accumulate] = _native.Call(reduction("all_reduce", dtype, 0, op, accumulate))
            except (TypeError, ValueError):
                return False
        return run_if_plain(call, tensor, calls.limit)

    return all_reduce
