"""Collectives with the canonical bits, on any process group and device."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import _native
from shardwright.torch._group import Group, shortcuts
from shardwright.torch._kernels import NAMES, NARROW
from shardwright.torch._memory import is_plain
from shardwright.torch._program import Request
from shardwright.torch._schedule import run

_OPS = {"sum": "sum", "mean": "mean", "avg": "mean", "min": "min", "max": "max"}


def all_reduce(
    tensor: Tensor,
    op: "str | dist.ReduceOp | dist.ReduceOp.RedOpType" = "sum",
    group: dist.ProcessGroup | None = None,
    *,
    accumulate: torch.dtype | None = None,
) -> None:
    """Replaces `tensor` on every rank with the canonical reduction, in which rank r's tensor is leaf r.

    Args:
        op: `"sum"`, `"mean"`, `"min"` or `"max"`, or the `ReduceOp` of that meaning.
        group: All ranks by default.
        accumulate: `torch.float32` keeps the partial sums of a 16-bit type in f32, and rounds once.

    Raises:
        TypeError: The type has no such reduction.
        RuntimeError: The ranks made different calls, which changes no tensor, or a rank is gone.
    """
    shortcut = shortcuts.get(id(dist.group.WORLD if group is None else group))
    try:
        if shortcut is None or not shortcut(tensor, op, accumulate):
            _all_reduce(Group.of(group), tensor, op, accumulate)
    except _native.MismatchError:
        ranks = Group.of(group)
        if ranks.shares_memory and tensor.is_cpu:
            raise ranks.disagreement(_job("all_reduce", tensor, op, accumulate), tensor.dtype) from None
        raise


def _all_reduce(ranks: Group, tensor: Tensor, op: Any, accumulate: torch.dtype | None) -> None:
    with ranks.checking("all_reduce"):
        job = _job("all_reduce", tensor, op, accumulate)
    # The runtime compares calls as it moves the data.
    if not (ranks.shares_memory and tensor.is_cpu):
        ranks.agree(job, tensor.dtype)
    with writable(tensor) as buffer:
        run(ranks, job, buffer, agreed=True)


def reduce_scatter(
    output: Tensor,
    input: Tensor,
    op: "str | dist.ReduceOp | dist.ReduceOp.RedOpType" = "sum",
    group: dist.ProcessGroup | None = None,
    *,
    counts: Sequence[int] | None = None,
    accumulate: torch.dtype | None = None,
) -> None:
    """Gives each rank its run of what `all_reduce` would make of `input`, with the same bits.

    Args:
        counts: Each rank's number of elements. By default they differ by at most one, the longer runs first.
    """
    ranks = Group.of(group)
    with ranks.checking("reduce_scatter"):
        job = _job("reduce_scatter", input, op, accumulate)
        counts = _counts(ranks, output, input, counts)
    job = job._replace(in_place=False, counts=tuple(count * (2 if input.is_complex() else 1) for count in counts))
    ranks.agree(job, input.dtype)
    with writable(output, is_read=False) as buffer:
        run(ranks, job, buffer, [readable(input, beside=buffer)], agreed=True)


def reduce(
    tensor: Tensor,
    dst: int = 0,
    op: "str | dist.ReduceOp | dist.ReduceOp.RedOpType" = "sum",
    group: dist.ProcessGroup | None = None,
    *,
    accumulate: torch.dtype | None = None,
) -> None:
    """As `all_reduce`, but only the tensor of `dst`, a rank of the whole job, changes."""
    ranks = Group.of(group)
    with ranks.checking("reduce"):
        job = _job("reduce", tensor, op, accumulate)._replace(in_place=False, root=ranks.group_rank(dst))
    ranks.agree(job, tensor.dtype)
    with writable(tensor if ranks.rank == job.root else tensor.new_empty(0), is_read=False) as buffer:
        run(ranks, job, buffer, [readable(tensor, beside=buffer)], agreed=True)


def all_gather(
    output: Tensor, input: Tensor, group: dist.ProcessGroup | None = None, *, counts: Sequence[int] | None = None
) -> None:
    """Fills `output` with every rank's `input`, in rank order. `counts` is as for `reduce_scatter`."""
    ranks = Group.of(group)
    with ranks.checking("all_gather"):
        sizes = tuple(count * input.element_size() for count in _counts(ranks, input, output, counts))
    job = Request("all_gather", "u8", sum(sizes), counts=sizes)
    ranks.agree(job, input.dtype)
    with writable(output, is_read=False) as buffer:
        run(ranks, job, buffer, [readable(input, beside=buffer)], agreed=True)


def broadcast(tensor: Tensor, src: int = 0, group: dist.ProcessGroup | None = None) -> None:
    """Copies the tensor of `src`, a rank of the whole job, to every rank."""
    ranks = Group.of(group)
    with ranks.checking("broadcast"):
        check_dense(tensor)
        job = Request("broadcast", "u8", tensor.nbytes, in_place=True, root=ranks.group_rank(src))
    ranks.agree(job, tensor.dtype)
    with contextlib.nullcontext(readable(tensor)) if ranks.rank == job.root else writable(tensor, False) as buffer:
        run(ranks, job, buffer, agreed=True)


def barrier(group: dist.ProcessGroup | None = None) -> None:
    """Waits for all ranks. Unlike Gloo's own barrier, it stops on Ctrl-C."""
    ranks = Group.of(group)
    if ranks.size > 1 and not ranks.reaches_hosts:
        dist.barrier(ranks.process_group)
    ranks.agree("barrier")


def reduce_in_place(ranks: Group, tensor: Tensor, op: str) -> None:
    """An all-reduce of a contiguous tensor of our own, for which the hosts of accelerators need not meet."""
    if ranks.size > 1:
        job = Request("all_reduce", NAMES[tensor.dtype], tensor.numel(), op, in_place=True)
        run(ranks, job, tensor)


def _job(collective: str, tensor: Tensor, op: Any, accumulate: torch.dtype | None) -> Request:
    check_dense(tensor)
    name = op if isinstance(op, str) else getattr(getattr(op, "op", op), "name", repr(op)).lower()
    return reduction(collective, tensor.dtype, tensor.numel(), name, accumulate)


@functools.lru_cache(maxsize=1024)
def reduction(
    collective: str, dtype: torch.dtype, elements: int, op: str, accumulate: torch.dtype | None = None
) -> Request:
    """A job that reduces in place. Booleans count as bytes, and complex numbers as pairs."""
    name = _OPS.get(op)
    if name is None:
        raise ValueError(f"op must be 'sum', 'mean', 'min' or 'max', not {op!r}")
    if name == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"{dtype} has no mean")
    if dtype.is_complex:
        if name in ("min", "max"):
            raise TypeError(f"{dtype} has no {name}")
        dtype, elements = dtype.to_real(), 2 * elements
    elif dtype == torch.bool:
        dtype, name = torch.uint8, "min" if name == "min" else "max"
    if dtype not in NAMES:
        raise TypeError(f"{dtype} cannot be reduced")
    return Request(collective, NAMES[dtype], elements, name, partial_dtype(dtype, accumulate) != dtype, in_place=True)


def partial_dtype(dtype: torch.dtype, accumulate: torch.dtype | None) -> torch.dtype:
    """The type in which sums of `dtype` are kept."""
    if accumulate not in (None, torch.float32):
        raise ValueError(f"accumulate must be None or torch.float32, not {accumulate!r}")
    return torch.float32 if accumulate is not None and dtype in NARROW else dtype


def check_dense(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"expected a tensor, not {type(tensor).__name__}")
    if hasattr(tensor, "device_mesh"):
        raise TypeError("expected a plain tensor; pass the DTensor's to_local()")
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError("only dense tensors are supported, and not sparse, nested or quantized ones")


def _counts(ranks: Group, part: Tensor, whole: Tensor, given: Sequence[int] | None) -> list[int]:
    check_dense(part)
    check_dense(whole)
    if (part.dtype, part.device) != (whole.dtype, whole.device):
        raise TypeError(f"one tensor is {part.dtype} on {part.device}, and the other {whole.dtype} on {whole.device}")
    if given is None:
        counts = [end - start for start, end in _native.even_runs(whole.numel(), ranks.size)]
    else:
        counts = [operator.index(count) for count in given]
    if len(counts) != ranks.size or min(counts) < 0 or sum(counts) != whole.numel():
        raise ValueError(f"counts {counts} do not split {whole.numel()} elements among {ranks.size} ranks")
    if part.numel() != counts[ranks.rank]:
        raise ValueError(f"this rank's tensor has {part.numel()} elements, and its count is {counts[ranks.rank]}")
    return counts


def readable(tensor: Tensor, beside: Tensor | None = None) -> Tensor:
    """The elements in one run of memory that writing to `beside` leaves alone."""
    tensor = tensor.detach()
    if is_plain(tensor) and (beside is None or not _overlap(tensor, beside)):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _overlap(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes


def writable(tensor: Tensor, is_read: bool = True) -> contextlib.AbstractContextManager[Tensor]:
    """One run of memory whose contents end up in `tensor`."""
    if is_plain(tensor):
        return contextlib.nullcontext(tensor.detach() if tensor.requires_grad else tensor)
    return _staged(tensor.detach(), is_read)


@contextlib.contextmanager
def _staged(tensor: Tensor, is_read: bool) -> Iterator[Tensor]:
    buffer = readable(tensor) if is_read else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    yield buffer
    tensor.copy_(buffer)
