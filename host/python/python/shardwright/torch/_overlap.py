"""Sending partial sums while later leaves are still computed, on CPUs over Gloo."""

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from shardwright import _native
from shardwright.torch._group import Group
from shardwright.torch._memory import CPU
from shardwright.torch._partials import Bucket, Deal, merge

_handover = functools.lru_cache(maxsize=64)(_native.Handover)

Reduce = Callable[[Bucket, Sequence[Tensor], tuple[int, ...], Group], Tensor]
"""Makes a bucket's total from this rank's subtrees and the number of leaves that each rank holds."""


class Overlap:
    """Moves the buckets of one step. All ranks take them from the last to the first, as a backward pass fills them.

    A subtree that a rank finishes early goes to the rank before it, which holds the leaves that it is added to. Each
    rank so ends with one subtree, and the reduction sends no more than an ordinary one. That runs on a thread, for
    each bucket as soon as it has the last leaf.
    """

    def __init__(self, deal: Deal, buckets: Sequence[Bucket], reduce: Reduce) -> None:
        """The ranks must have agreed on the deal and the buckets."""
        self._deal = deal
        self._reduce = reduce
        self._reductions, self._neighbours = deal.group.asides()
        handover = _handover(deal.count, deal.group.size, deal.group.rank)
        self._counts = tuple(handover.counts)
        self._merges = handover.merges
        self._thread = ThreadPoolExecutor(1, "shardwright")
        self._unsent = deque((leaves, one) for leaves in handover.sent_after for one in reversed(buckets))
        self._sent: list[Future[None]] = []
        self._first, *self._unreduced = buckets
        self._totals: dict[Bucket, Future[Tensor]] = {}
        _wait(deal.group.abandoned_receives)
        deal.group.abandoned_receives.clear()
        # With every receive posted now, a send never waits for what the neighbour's program does.
        self._arriving: dict[Bucket, list[tuple[Tensor, list[Any]]]] = {one: [] for one in buckets}
        for _ in self._merges:
            for bucket in reversed(buckets):
                subtree = bucket.empty()
                works = self._neighbours.post([[(False, deal.group.rank + 1, subtree)]])
                self._arriving[bucket].append((subtree, works))
        for bucket in buckets:
            bucket.after_leaf = self.advance

    def advance(self) -> None:
        """Starts what the leaves so far allow. The backward pass ends in the first bucket, which waits for `totals`."""
        while self._unsent:
            leaves, bucket = self._unsent[0]
            if bucket.leaves < leaves:
                return
            self._send(bucket.take_subtree())
        while self._unreduced and self._unreduced[-1].leaves == len(self._deal.own):
            bucket = self._unreduced.pop()
            self._totals[bucket] = self._thread.submit(self._total, bucket, self._reductions)

    def _send(self, subtree: Tensor) -> None:
        """Sends the next of the unsent. Its memory is free again once the thread has seen it leave."""
        self._unsent.popleft()
        works = self._neighbours.post([[(True, self._deal.group.rank - 1, subtree)]])
        self._sent.append(self._thread.submit(_wait, works))

    def _total(self, bucket: Bucket, group: Group) -> Tensor:
        stack = bucket.take_subtrees()
        for (subtree, works), merges in zip(self._arriving.pop(bucket), self._merges, strict=True):
            _wait(works)
            stack.append(subtree)
            if merges:
                merge(stack[-1 - merges :])
                del stack[-merges:]
        return self._reduce(bucket, stack, self._counts, group)

    def totals(self) -> dict[Bucket, Tensor]:
        """After the last leaf."""
        self.advance()
        first = self._total(self._first, self._deal.group)
        for sent in self._sent:
            sent.result()
        return {self._first: first} | {bucket: total.result() for bucket, total in self._totals.items()}

    def close(self) -> None:
        """Leaves the group usable if all ranks end the step before the last leaf, at whichever leaf each does."""
        # If this rank has started only some reductions, the others may not have, so it must not wait for them.
        is_failing = self._unreduced or isinstance(sys.exc_info()[1], KeyboardInterrupt)
        if self._totals and is_failing:
            self._reductions.abandon(CPU)
        # The neighbour waits for its receives before its next step. Gloo lets a shorter message end them.
        with contextlib.suppress(RuntimeError):
            while self._unsent:
                self._send(torch.zeros(1, dtype=torch.int8, device=CPU))
        self._thread.shutdown()
        for subtrees in self._arriving.values():
            self._deal.group.abandoned_receives.extend(work for _, works in subtrees for work in works)
        self._arriving.clear()


def _wait(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()
