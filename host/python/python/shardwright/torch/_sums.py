"""Adding leaves along the canonical tree: first the run that one rank holds, and then all ranks' runs."""

import functools

import torch
from torch import Tensor

from shardwright import _native
from shardwright.torch import _kernels
from shardwright.torch._collectives import partial_dtype
from shardwright.torch._group import Group
from shardwright.torch._memory import Pool
from shardwright.torch._program import Request
from shardwright.torch._schedule import run

_BUCKET_BYTES = 32 << 20
# In elements. Each total then starts as well aligned as a tensor of its own would.
_ALIGNMENT = 128


class Deal:
    """The consecutive run of `count` leaves that each rank of a group holds."""

    def __init__(self, count: int, group: Group) -> None:
        runs = _native.even_runs(count, group.size)
        self.count = count
        self.group = group
        self.counts = tuple(end - start for start, end in runs)
        self.own = range(*runs[group.rank])
        self.merges = _merges(self.own.start, self.own.stop, count)


_merges = functools.lru_cache(maxsize=64)(_native.merges)


class _Bucket:
    """Several sums side by side. Each level of their stacks is one flat tensor, which a collective takes as it is."""

    def __init__(self, dtype: torch.dtype, partial_dtype: torch.dtype, device: torch.device, pool: Pool) -> None:
        self.dtype = dtype
        self.partial_dtype = partial_dtype
        self.device = device
        self.pool = pool
        self.elements = 0
        self.sums: list[Sum] = []
        self.levels: list[Tensor] = []

    def level(self, depth: int) -> Tensor:
        while len(self.levels) <= depth:
            self.levels.append(self.pool.empty(self.elements, self.partial_dtype, self.device))
        return self.levels[depth]


class Sum:
    """The partial sums of one tensor over a rank's leaves, as a stack."""

    def __init__(self, deal: Deal, bucket: _Bucket, elements: int) -> None:
        self.elements = elements
        self.dtype = bucket.dtype
        self.device = bucket.device
        self.start = bucket.elements
        self._bucket = bucket
        self._merges = iter(deal.merges)
        # A level that no leaf has written to stands for −0, which changes no sum.
        self._is_written: list[bool] = []

    def _level(self, depth: int) -> Tensor:
        return self._bucket.level(depth).narrow(0, self.start, self.elements)

    def push(self, leaf: Tensor | None) -> None:
        """Adds the next leaf, which is only read. `None` counts as −0."""
        merges = next(self._merges)
        if merges == 0:
            self._is_written.append(False)
        self._add_to_top(leaf)
        for _ in range(merges - 1):
            is_written = self._is_written.pop()
            self._add_to_top(self._level(len(self._is_written)) if is_written else None)

    def _add_to_top(self, value: Tensor | None) -> None:
        if value is not None:
            top = self._level(len(self._is_written) - 1).view(value.shape)
            top.add_(value) if self._is_written[-1] else top.copy_(value)
            self._is_written[-1] = True

    def complete(self) -> int:
        """Makes every level that remains hold its subtree, and returns their number."""
        for depth, is_written in enumerate(self._is_written):
            if not is_written:
                self._level(depth).fill_(-0.0)
        return len(self._is_written)


class Sums:
    """Sums over the same leaves, which are reduced together. Make them all before the first leaf."""

    def __init__(self, deal: Deal, pool: Pool) -> None:
        self._deal = deal
        self._pool = pool
        self._buckets: list[_Bucket] = []
        self._filling: dict[tuple[torch.dtype, torch.dtype, torch.device], _Bucket] = {}

    def new(self, elements: int, dtype: torch.dtype, device: torch.device, accumulate: torch.dtype | None) -> Sum:
        kind = (dtype, partial_dtype(dtype, accumulate), device)
        bucket = self._filling.get(kind)
        if bucket is None or (bucket.elements + elements) * bucket.partial_dtype.itemsize > _BUCKET_BYTES:
            bucket = self._filling[kind] = _Bucket(*kind, self._pool)
            self._buckets.append(bucket)
        bucket.sums.append(Sum(self._deal, bucket, elements))
        bucket.elements += -(-elements // _ALIGNMENT) * _ALIGNMENT
        return bucket.sums[-1]

    def totals(self, op: str) -> dict[Sum, Tensor]:
        """The flat sum or mean of each over all ranks' leaves. Partial sums are freed as their totals arrive."""
        results: dict[Sum, Tensor] = {}
        for bucket in self._buckets:
            total = self._total(bucket, op)
            results |= {one: total.narrow(0, one.start, one.elements) for one in bucket.sums}
            bucket.sums = []
        return results

    def _total(self, bucket: _Bucket, op: str) -> Tensor:
        deal = self._deal
        [subtrees] = {one.complete() for one in bucket.sums}
        inputs, bucket.levels = [bucket.level(depth) for depth in range(subtrees)], []
        is_wide = bucket.partial_dtype != bucket.dtype
        is_in_place = deal.group.size == 1 and not is_wide
        output = inputs[0] if is_in_place else self._pool.empty(bucket.elements, bucket.dtype, bucket.device)
        if deal.group.size == 1:
            _kernels.finish(output, inputs[0], deal.count if op == "mean" else None)
        else:
            job = Request("all_reduce", _kernels.NAMES[bucket.dtype], bucket.elements, op, is_wide, leaves=deal.counts)
            run(deal.group, job, output, inputs)
        return output

    def discard(self) -> None:
        """A sum and its bucket refer to each other, which would keep their memory until a garbage collection."""
        for bucket in self._buckets:
            bucket.sums, bucket.levels = [], []
