"""Keeping DDP's own reduction out of a loop over the leaves."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright.torch._patching import replacing


def prepare(ddp: Any) -> None:
    """DDP would broadcast its buffers in the first forward pass, after we have noted their values."""
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()
    ddp.require_forward_param_sync = False


@contextlib.contextmanager
def idle(ddp: Any) -> Iterator[None]:
    """DDP reduces nothing meanwhile, and its buckets hold no memory."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(ddp.no_sync())
        if isinstance(reducer := getattr(ddp, "reducer", None), dist.Reducer):
            # A forward pass without a backward, as in an evaluation without `no_grad`, makes DDP reduce the next one.
            reducer._reset_state()
            cleanup.enter_context(replacing(ddp, "reducer", _IdleReducer(reducer)))
            for storage in _spare_buckets(ddp, reducer):
                cleanup.callback(storage.resize_, storage.nbytes())
                storage.resize_(0)
        yield


def _spare_buckets(ddp: Any, reducer: Any) -> list[torch.UntypedStorage]:
    """Bucket views are gradients that the program may still hold. Lazy and sparse buckets have no memory to spare."""
    is_sparse = any(getattr(module, "sparse", False) is True for module in ddp.modules())
    if ddp.gradient_as_bucket_view or getattr(ddp, "lazy_bucket_allocation", False) or is_sparse:
        return []
    with _Buckets() as buckets:
        reducer._get_zeros_like_grad_buckets()
    return buckets.storages


class _Buckets(TorchDispatchMode):
    """Finds the reducer's buckets, which it shows only as the operands of `zeros_like`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: list[torch.UntypedStorage] = []

    def __torch_dispatch__(self, operation: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operation is not torch.ops.aten.zeros_like.default:
            return operation(*arguments, **(keywords or {}))
        bucket: Tensor = arguments[0]
        self.storages.append(bucket.untyped_storage())
        return bucket


class _IdleReducer:
    """Stands in for the reducer, so that nothing can make it reduce, or write to its empty buckets."""

    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def _rebuild_buckets(self) -> bool:
        return False

    def prepare_for_backward(self, _: Any) -> None:
        raise RuntimeError("DDP's own reduction was switched on within a loop over the leaves, which reduces by itself")
