"""Adding leaves along the canonical tree: first the run that one rank holds, and then all ranks' runs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shardwright.torch import _kernels
from shardwright.torch._collectives import partial_dtype
from shardwright.torch._group import Group
from shardwright.torch._memory import CPU, Pool
from shardwright.torch._overlap import Overlap
from shardwright.torch._partials import Bucket, Deal, Sum
from shardwright.torch._program import Request
from shardwright.torch._schedule import run

_BUCKET_BYTES = 32 << 20
# In elements. Each total then starts as well aligned as a tensor of its own would.
_ALIGNMENT = 128


class Sums:
    """Sums over the same leaves, which are reduced together. Make them all before the first leaf."""

    def __init__(self, deal: Deal, pool: Pool) -> None:
        self._deal = deal
        self._pool = pool
        self._buckets: list[Bucket] = []
        self._filling: dict[tuple[torch.dtype, torch.dtype, torch.device], Bucket] = {}
        self._overlap: Overlap | None = None

    def new(self, elements: int, dtype: torch.dtype, device: torch.device, accumulate: torch.dtype | None) -> Sum:
        kind = (dtype, partial_dtype(dtype, accumulate), device)
        bucket = self._filling.get(kind)
        if bucket is None or (bucket.elements + elements) * bucket.partial_dtype.itemsize > _BUCKET_BYTES:
            bucket = self._filling[kind] = Bucket(*kind, self._pool)
            self._buckets.append(bucket)
        bucket.sums.append(Sum(self._deal, bucket, elements))
        bucket.elements += -(-elements // _ALIGNMENT) * _ALIGNMENT
        return bucket.sums[-1]

    def overlap(self, op: str) -> None:
        """Moves the buckets that exist while leaves are still computed. All ranks call it, once they agree on them."""
        buckets = [bucket for bucket in self._buckets if bucket.device == CPU]
        if buckets and self._deal.group.has_asides:
            self._filling.clear()
            self._overlap = Overlap(self._deal, buckets, partial(self._total, op))

    def end_overlap(self) -> None:
        """After the last leaf. The ranks are then in step again, whatever they do next."""
        if self._overlap is not None:
            self._overlap.advance()

    def totals(self, op: str) -> dict[Sum, Tensor]:
        """The flat sum or mean of each over all ranks' leaves. Partial sums are freed as their totals arrive."""
        totals = {} if self._overlap is None else self._overlap.totals()
        for bucket in self._buckets:
            if bucket not in totals:
                totals[bucket] = self._total(op, bucket, bucket.take_subtrees(), self._deal.counts, self._deal.group)
        results = {
            one: total.narrow(0, one.start, one.elements) for bucket, total in totals.items() for one in bucket.sums
        }
        self.discard()
        return results

    def _total(
        self, op: str, bucket: Bucket, subtrees: Sequence[Tensor], counts: tuple[int, ...], group: Group
    ) -> Tensor:
        is_wide = bucket.partial_dtype != bucket.dtype
        is_in_place = group.size == 1 and not is_wide
        output = subtrees[0] if is_in_place else self._pool.empty(bucket.elements, bucket.dtype, bucket.device)
        if group.size == 1:
            _kernels.finish(output, subtrees[0], self._deal.count if op == "mean" else None)
        else:
            job = Request("all_reduce", _kernels.NAMES[bucket.dtype], bucket.elements, op, is_wide, leaves=counts)
            run(group, job, output, subtrees, agreed=group is not self._deal.group)
        return output

    def discard(self) -> None:
        if self._overlap is not None:
            overlap, self._overlap = self._overlap, None
            overlap.close()
        for bucket in self._buckets:
            bucket.discard()
