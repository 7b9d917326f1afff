"""Adding leaves along the canonical tree: first the run that one rank holds, and then all ranks' runs."""

import functools
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from shardwright import _native
from shardwright.torch import _kernels
from shardwright.torch._collectives import partial_dtype
from shardwright.torch._group import Group
from shardwright.torch._memory import CPU, Pool, is_plain, memory_of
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
        self.awaited = 0
        """How many leaves its sums have still to get."""
        self.when_whole: Callable[[], None] | None = None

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
        bucket.awaited += len(deal.merges)
        # A level that no leaf has written to stands for −0, which changes no sum.
        self._is_written: list[bool] = []

    def _level(self, depth: int) -> Tensor:
        return self._bucket.level(depth).narrow(0, self.start, self.elements)

    def push(self, leaf: Tensor | None) -> None:
        """Adds the next leaf, which is only read. `None` counts as −0."""
        merges = next(self._merges)
        if merges > 1 and leaf is not None and self._merges_at_once(leaf, merges):
            lowest, *higher = map(self._level, range(len(self._is_written))[-merges:])
            _native.merge_stack(memory_of(lowest), [memory_of(one) for one in (*higher, leaf)])
            del self._is_written[1 - merges :]
        else:
            self._merge(leaf, merges)
        self._bucket.awaited -= 1
        if self._bucket.awaited == 0 and self._bucket.when_whole is not None:
            self._bucket.when_whole()

    def _merges_at_once(self, leaf: Tensor, merges: int) -> bool:
        """A CPU waits for its memory, so it reads the leaf and all the levels that it closes in one pass."""
        is_f32 = leaf.dtype == self._bucket.partial_dtype == torch.float32
        return is_f32 and leaf.is_cpu and self.device == CPU and is_plain(leaf) and all(self._is_written[-merges:])

    def _merge(self, leaf: Tensor | None, merges: int) -> None:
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
        self._early: _Early | None = None

    def new(self, elements: int, dtype: torch.dtype, device: torch.device, accumulate: torch.dtype | None) -> Sum:
        kind = (dtype, partial_dtype(dtype, accumulate), device)
        bucket = self._filling.get(kind)
        if bucket is None or (bucket.elements + elements) * bucket.partial_dtype.itemsize > _BUCKET_BYTES:
            bucket = self._filling[kind] = _Bucket(*kind, self._pool)
            self._buckets.append(bucket)
        bucket.sums.append(Sum(self._deal, bucket, elements))
        bucket.elements += -(-elements // _ALIGNMENT) * _ALIGNMENT
        return bucket.sums[-1]

    def overlap(self, op: str) -> None:
        """Reduces the buckets that exist while the last backward pass still fills others. All ranks call it."""
        aside = self._deal.group.aside()
        # The backward pass ends in the first bucket, which leaves nothing to overlap with.
        buckets = [bucket for bucket in self._buckets[1:] if bucket.device == CPU]
        if aside is not None and buckets:
            self._filling.clear()
            self._early = _Early(buckets, aside, lambda bucket: self._total(bucket, op, aside))

    def end_overlap(self) -> None:
        """After the last leaf. The ranks are then in step again, whatever they do next."""
        if self._early is not None:
            self._early.start(everything=True)

    def totals(self, op: str) -> dict[Sum, Tensor]:
        """The flat sum or mean of each over all ranks' leaves. Partial sums are freed as their totals arrive."""
        self.end_overlap()
        early = {} if self._early is None else self._early.started
        totals = {bucket: self._total(bucket, op, self._deal.group) for bucket in self._buckets if bucket not in early}
        totals |= {bucket: total.result() for bucket, total in early.items()}
        results = {
            one: total.narrow(0, one.start, one.elements) for bucket, total in totals.items() for one in bucket.sums
        }
        self.discard()
        return results

    def _total(self, bucket: _Bucket, op: str, group: Group) -> Tensor:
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
            run(group, job, output, inputs, agreed=group is not deal.group)
        return output

    def discard(self) -> None:
        """A sum and its bucket refer to each other, which would keep their memory until a garbage collection."""
        if self._early is not None:
            early, self._early = self._early, None
            early.stop()
        for bucket in self._buckets:
            bucket.sums, bucket.levels, bucket.when_whole = [], [], None


class _Early:
    """Reduces buckets on a thread. All ranks start them from the last to the first, as a backward pass fills them."""

    def __init__(self, buckets: list[_Bucket], group: Group, reduce: Callable[[_Bucket], Tensor]) -> None:
        self._waiting = buckets
        self._group = group
        self._reduce = reduce
        self._thread = ThreadPoolExecutor(1, "shardwright")
        self.started: dict[_Bucket, Future[Tensor]] = {}
        for bucket in buckets:
            bucket.when_whole = self.start

    def start(self, everything: bool = False) -> None:
        while self._waiting and (everything or self._waiting[-1].awaited == 0):
            bucket = self._waiting.pop()
            self.started[bucket] = self._thread.submit(self._reduce, bucket)

    def stop(self) -> None:
        """If this rank has started only some, the others may not have, so it breaks the group rather than wait."""
        is_failing = self._waiting or isinstance(sys.exc_info()[1], KeyboardInterrupt)
        if self.started and is_failing:
            self._group.abandon(CPU)
        self._thread.shutdown()
