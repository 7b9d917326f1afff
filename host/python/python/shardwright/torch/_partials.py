"""A rank's partial sums over its own run of leaves, along the canonical tree."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright import _native
from shardwright.torch._group import Group
from shardwright.torch._memory import Pool, is_plain, memory_of

_merges = functools.lru_cache(maxsize=64)(_native.merges)


class Deal:
    """The consecutive run of `count` leaves that each rank of a group holds."""

    def __init__(self, count: int, group: Group) -> None:
        runs = _native.even_runs(count, group.size)
        self.count = count
        self.group = group
        self.counts = tuple(end - start for start, end in runs)
        self.own = range(*runs[group.rank])
        self.merges = _merges(self.own.start, self.own.stop, count)


class Bucket:
    """Several sums side by side. Each level of their stacks is one flat tensor, which a collective takes as it is."""

    def __init__(self, dtype: torch.dtype, partial_dtype: torch.dtype, device: torch.device, pool: Pool) -> None:
        self.dtype = dtype
        self.partial_dtype = partial_dtype
        self.device = device
        self.elements = 0
        self.sums: list[Sum] = []
        self.leaves = 0
        """How many leaves all of its sums have got."""
        self.after_leaf: Callable[[], None] | None = None
        self._pool = pool
        self._levels: dict[int, Tensor] = {}
        self._taken = 0
        self._sums_by_leaves: Counter[int] = Counter()

    def empty(self) -> Tensor:
        return self._pool.empty(self.elements, self.partial_dtype, self.device)

    def level(self, depth: int) -> Tensor:
        if depth not in self._levels:
            self._levels[depth] = self.empty()
        return self._levels[depth]

    def note(self, leaves: int) -> None:
        """One of its sums has now got so many leaves."""
        self._sums_by_leaves[leaves] += 1
        if self._sums_by_leaves[leaves] == len(self.sums):
            del self._sums_by_leaves[leaves]
            self.leaves = leaves
            if self.after_leaf is not None:
                self.after_leaf()

    def take_subtree(self) -> Tensor:
        """Gives up the lowest level, to which no later leaf may be added."""
        for one in self.sums:
            one.complete(self._taken)
        self._taken += 1
        return self._levels.pop(self._taken - 1)

    def take_subtrees(self) -> list[Tensor]:
        """After the last leaf, gives up all the subtrees that remain."""
        [depth] = {one.depth for one in self.sums}
        subtrees = [self.take_subtree() for _ in range(self._taken, depth)]
        self._levels.clear()
        return subtrees

    def discard(self) -> None:
        """A sum and its bucket refer to each other, which would keep their memory until a garbage collection."""
        self.sums, self._levels, self.after_leaf = [], {}, None


class Sum:
    """The partial sums of one tensor over a rank's leaves, as a stack."""

    def __init__(self, deal: Deal, bucket: Bucket, elements: int) -> None:
        self.elements = elements
        self.dtype = bucket.dtype
        self.device = bucket.device
        self.start = bucket.elements
        self._bucket = bucket
        self._merges = enumerate(deal.merges, 1)
        # A level that no leaf has written to stands for −0, which changes no sum.
        self._is_written: list[bool] = []

    @property
    def depth(self) -> int:
        return len(self._is_written)

    def _level(self, depth: int) -> Tensor:
        return self._bucket.level(depth).narrow(0, self.start, self.elements)

    def push(self, leaf: Tensor | None) -> None:
        """Adds the next leaf, which is only read. `None` counts as −0."""
        leaves, merges = next(self._merges)
        if merges > 1 and leaf is not None and all(self._is_written[-merges:]):
            merge([*map(self._level, range(self.depth - merges, self.depth)), leaf])
            del self._is_written[1 - merges :]
        else:
            self._merge_in_turn(leaf, merges)
        self._bucket.note(leaves)

    def _merge_in_turn(self, leaf: Tensor | None, merges: int) -> None:
        if merges == 0:
            self._is_written.append(False)
        self._add_to_top(leaf)
        for _ in range(merges - 1):
            is_written = self._is_written.pop()
            self._add_to_top(self._level(self.depth) if is_written else None)

    def _add_to_top(self, value: Tensor | None) -> None:
        if value is not None:
            top = self._level(self.depth - 1).view(value.shape)
            top.add_(value) if self._is_written[-1] else top.copy_(value)
            self._is_written[-1] = True

    def complete(self, depth: int) -> None:
        """Makes a level hold its subtree, even if no leaf has written to it."""
        if not self._is_written[depth]:
            self._level(depth).fill_(-0.0)


def merge(stack: Sequence[Tensor]) -> None:
    """Adds the top of a stack to the level below, and so on down to the lowest. The top is only read."""
    # A CPU waits for its memory, so it reads all the levels in one pass.
    if all(one.is_cpu and one.dtype == torch.float32 and is_plain(one) for one in stack):
        _native.merge_stack(memory_of(stack[0]), [memory_of(one) for one in stack[1:]])
        return
    for depth in reversed(range(1, len(stack))):
        stack[depth - 1].view(stack[depth].shape).add_(stack[depth])
