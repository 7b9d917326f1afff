"""PyTorch's collectives as jobs on contiguous memory.

Each function raises `TypeError` or `ValueError` only before it has started its job, so that the back end can then
tell the other ranks.
"""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import _native
from shardwright.torch._backend.transports import Transport
from shardwright.torch._collectives import check_dense, readable, reduction, writable
from shardwright.torch._kernels import as_bytes, finish
from shardwright.torch._memory import CPU, is_plain
from shardwright.torch._program import Request

_OPS = {op: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "product": torch.mul,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}
_NOTHING = torch.empty(0, dtype=torch.int8, device=CPU)


def check(*tensors: Tensor) -> None:
    for tensor in tensors:
        check_dense(tensor)
        if not tensor.is_cpu:
            raise TypeError(
                f'this back end is for CPU tensors, and not {tensor.device}; use "cpu:shardwright,cuda:nccl"'
            )
        if tensor.dtype != tensors[0].dtype:
            raise TypeError(f"the tensors must have one type, and not {tensors[0].dtype} and {tensor.dtype}")


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"a rank brings one tensor or one list to this call, and not {len(items)}")
    return items[0]


class Calls:
    """The collectives of one group, each of which returns when it has ended."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.rank = transport.rank
        self.size = transport.size
        self.limit: timedelta | None = None
        """How long a collective may wait, if that is less than the timeout that the group was made with."""

    def run(self, job: Request, output: Tensor, input: Tensor | None = None) -> None:
        self._transport.run(job, output, input, self.limit)

    def barrier(self, limit: timedelta | None) -> None:
        self._transport.run(Request("barrier", "u8", 0), _NOTHING, None, limit or self.limit)

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        name = _OPS[op.op]
        if name in ("sum", "avg", "min", "max") and tensor.is_cpu and is_plain(tensor):
            self._transport.run(reduction("all_reduce", tensor.dtype, tensor.numel(), name), tensor, None, self.limit)
        elif tensor.layout == torch.sparse_coo and name == "sum":
            self._sum_sparse(tensor)
        else:
            check(tensor)
            with writable(tensor) as buffer:
                if name in _FOLDS:
                    self._fold(buffer, name)
                else:
                    job = reduction("all_reduce", buffer.dtype, buffer.numel(), _plain(name))
                    self.run(job, buffer.mul_(_factor(op, buffer)) if name == "premul_sum" else buffer)

    def _fold(self, tensor: Tensor, name: str) -> None:
        """Operations that the runtime lacks: every rank gathers the leaves, and folds them in the tree's order."""
        if name != "product" and (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"{tensor.dtype} has no bitwise {name[1:]}")
        reduction("all_reduce", tensor.dtype, 0, "sum")
        leaves = tensor.new_empty(self.size, *tensor.shape)
        self.all_gather_single(leaves, tensor)
        stack: list[Tensor] = []
        for top, merges in zip(leaves, _native.merges(0, self.size, self.size), strict=True):
            for _ in range(merges):
                top = _FOLDS[name](stack.pop(), top)
            stack.append(top)
        finish(tensor, stack[0], None)

    def _sum_sparse(self, tensor: Tensor) -> None:
        """The ranks add the entries that any of them has. A missing one counts as −0."""
        own = tensor.detach().coalesce()
        indices, values = own.indices().t().contiguous(), own.values()
        counts = torch.empty(self.size, dtype=torch.int64, device=CPU)
        self.all_gather_single(counts, torch.tensor([len(indices)], device=CPU))
        everyones = [indices.new_empty(count, own.sparse_dim()) for count in counts.tolist()]
        self.all_gather(everyones, indices)
        union, places = torch.cat(everyones).unique(dim=0, return_inverse=True)
        total = values.new_full((len(union), *values.shape[1:]), -0.0)
        total[places.split(counts.tolist())[self.rank]] = values
        self.run(reduction("all_reduce", total.dtype, total.numel(), "sum"), total)
        with torch.no_grad():
            tensor.copy_(
                torch.sparse_coo_tensor(union.t(), total, own.shape, is_coalesced=True, check_invariants=False)
            )

    def reduce(self, tensor: Tensor, root: int, op: Any) -> None:
        check(tensor)
        self._check_root(root)
        name = _OPS[op.op]
        if name in _FOLDS or name == "premul_sum":
            self.all_reduce(tensor if self.rank == root else tensor.detach().clone(), op)
            return
        job = reduction("reduce", tensor.dtype, tensor.numel(), name)._replace(root=root, in_place=False)
        with writable(tensor if self.rank == root else _NOTHING, is_read=False) as buffer:
            self.run(job, buffer, readable(tensor, beside=buffer))

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
        self._check_list(inputs, output)
        self._reduce_scatter(output, _joined(inputs), [tensor.numel() for tensor in inputs], op)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, op: Any) -> None:
        self._check_parts(input, output)
        self._reduce_scatter(output, input, [output.numel()] * self.size, op)

    def _reduce_scatter(self, output: Tensor, input: Tensor, counts: list[int], op: Any) -> None:
        name = _OPS[op.op]
        with writable(output, is_read=False) as buffer:
            if name in _FOLDS:
                whole = readable(input).flatten().clone()
                self._fold(whole, name)
                buffer.view(-1).copy_(whole.split(counts)[self.rank])
                return
            parts = tuple(count * (2 if input.is_complex() else 1) for count in counts)
            job = reduction("reduce_scatter", input.dtype, input.numel(), _plain(name))
            scaled = input.detach() * _factor(op, input) if name == "premul_sum" else input
            self.run(job._replace(counts=parts, in_place=False), buffer, readable(scaled, beside=buffer))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        check(tensor)
        self._check_root(root)
        job = Request("broadcast", "u8", tensor.nbytes, in_place=True, root=root)
        if self.rank == root:
            self.run(job, readable(tensor))
            return
        with writable(tensor, is_read=False) as buffer:
            self.run(job, buffer)

    def all_gather(self, outputs: Sequence[Tensor], input: Tensor) -> None:
        self._check_list(outputs, input)
        whole = _room_for(outputs)
        self._all_gather(whole, input, tuple(tensor.nbytes for tensor in outputs))
        _deliver(whole, outputs)

    def all_gather_single(self, output: Tensor, input: Tensor) -> None:
        self._check_parts(output, input)
        with writable(output, is_read=False) as buffer:
            self._all_gather(buffer, input, (input.nbytes,) * self.size)

    def _all_gather(self, whole: Tensor, input: Tensor, sizes: tuple[int, ...]) -> None:
        # FSDP2 passes its own run of the output as the input, which then needs no copy.
        own = as_bytes(whole).narrow(0, sum(sizes[: self.rank]), input.nbytes)
        if own.data_ptr() != input.data_ptr() or not is_plain(input):
            own.copy_(as_bytes(readable(input, beside=own)))
        self.run(Request("all_gather", "u8", sum(sizes), in_place=True, counts=sizes), whole)

    def gather(self, outputs: Sequence[Sequence[Tensor]], input: Tensor, root: int) -> None:
        parts = self._list_of_root(outputs, input, root)
        whole = _room_for(parts)
        self.run(self._rooted("gather", input, root), whole, readable(input))
        _deliver(whole, parts)

    def scatter(self, output: Tensor, inputs: Sequence[Sequence[Tensor]], root: int) -> None:
        parts = self._list_of_root(inputs, output, root)
        with writable(output, is_read=False) as buffer:
            self.run(self._rooted("scatter", output, root), buffer, _joined(parts))

    def _rooted(self, collective: str, part: Tensor, root: int) -> Request:
        return Request(collective, "u8", part.nbytes * self.size, root=root, counts=(part.nbytes,) * self.size)

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        check(*outputs, *inputs)
        if len(outputs) != self.size or len(inputs) != self.size:
            raise ValueError(f"the lists have {len(outputs)} and {len(inputs)} tensors, for {self.size} ranks")
        whole = _room_for(outputs)
        self._all_to_all(whole, _joined(inputs), *([one.nbytes for one in side] for side in (outputs, inputs)))
        _deliver(whole, outputs)

    def all_to_all_single(self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int]) -> None:
        check(output, input)
        received, sent = self._row_bytes(output, output_rows), self._row_bytes(input, input_rows)
        with writable(output, is_read=False) as buffer:
            self._all_to_all(buffer, readable(input, beside=buffer), received, sent)

    def _all_to_all(self, output: Tensor, input: Tensor, received: list[int], sent: list[int]) -> None:
        self.run(
            Request("all_to_all", "u8", sum(sent), counts=tuple(sent), received_counts=tuple(received)), output, input
        )

    def _row_bytes(self, tensor: Tensor, rows: list[int]) -> list[int]:
        total = tensor.shape[0] if tensor.dim() > 0 else 1
        rows = rows or [total // self.size] * self.size
        if len(rows) != self.size or min(rows) < 0 or sum(rows) != total:
            raise ValueError(f"the split sizes {rows} do not split {total} rows among {self.size} ranks")
        return [count * math.prod(tensor.shape[1:]) * tensor.element_size() for count in rows]

    def _check_root(self, root: int) -> None:
        if not 0 <= root < self.size:
            raise ValueError(f"there is no rank {root} in a group of {self.size}")

    def _check_parts(self, whole: Tensor, part: Tensor) -> None:
        check(whole, part)
        if whole.numel() != part.numel() * self.size:
            raise ValueError(f"{whole.numel()} elements are not {self.size} times {part.numel()}")

    def _check_list(self, parts: Sequence[Tensor], own: Tensor) -> None:
        check(own, *parts)
        if len(parts) != self.size or parts[self.rank].numel() != own.numel():
            sizes = [part.numel() for part in parts]
            raise ValueError(
                f"the list needs {self.size} tensors, with {own.numel()} elements for this rank, not {sizes}"
            )

    def _list_of_root(self, lists: Sequence[Sequence[Tensor]], own: Tensor, root: int) -> Sequence[Tensor]:
        self._check_root(root)
        if self.rank != root:
            check(own)
            return []
        parts: Sequence[Tensor] = only(lists)
        self._check_list(parts, own)
        if any(part.numel() != own.numel() for part in parts):
            raise ValueError(f"every tensor of the list needs {own.numel()} elements")
        return parts


def _plain(name: str) -> str:
    return "sum" if name == "premul_sum" else name


def _factor(op: Any, tensor: Tensor) -> Any:
    if not tensor.is_floating_point():
        raise TypeError(f"{tensor.dtype} cannot be scaled before a sum")
    factor = op.__getstate__()[1]
    return factor.reshape(()) if isinstance(factor, Tensor) else factor


def _room_for(tensors: Sequence[Tensor]) -> Tensor:
    return torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.int8, device=CPU)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    if not tensors:
        return _NOTHING
    return torch.cat([as_bytes(readable(tensor)) for tensor in tensors]).view(tensors[0].dtype)


def _deliver(whole: Tensor, outputs: Sequence[Tensor]) -> None:
    start = 0
    for output in outputs:
        if output.nbytes > 0:
            output.data.copy_(whole.narrow(0, start, output.nbytes).view(output.dtype).view(output.shape))
        start += output.nbytes
