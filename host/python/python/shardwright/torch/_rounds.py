"""The ranks that share one copy of a sharded model take its leaves in rounds, one each.

After a round, each rank sends every other the part of its leaf that the other owns. A rank so sees its own part of
every leaf in order, and adds them as a single process would.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.torch._group import Group
from shardwright.torch._memory import Pool
from shardwright.torch._partials import Deal
from shardwright.torch._sums import Sums


class Slot(NamedTuple):
    """One tensor of a bundle."""

    shape: tuple[int, ...]
    dim: int | None = None
    """The dimension that is cut as `torch.chunk` cuts it, or `None` if every rank needs the whole."""

    def part_shape(self, ranks: int) -> tuple[int, ...]:
        """The shape of a rank's part, padded, with the cut dimension first."""
        if self.dim is None:
            return self.shape
        return (-(-self.shape[self.dim] // ranks), *self.shape[: self.dim], *self.shape[self.dim + 1 :])


class Packing:
    """Tensors side by side in flat rows, of which each of `ranks` ranks gets one."""

    def __init__(self, slots: Sequence[Slot], ranks: int) -> None:
        self.slots = slots
        self._shapes = [slot.part_shape(ranks) for slot in slots]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.elements = sum(self._sizes)

    def pack(self, rows: Tensor, values: Sequence[Tensor | None]) -> None:
        """`None` counts as −0."""
        for slot, shape, parts, value in zip(
            self.slots, self._shapes, rows.split(self._sizes, dim=1), values, strict=True
        ):
            _pack(parts.view(len(rows), *shape), value, slot.dim)

    def split(self, row: Tensor, rank: int) -> list[Tensor]:
        """That rank's part of each tensor, without padding."""
        parts = []
        for slot, shape, flat in zip(self.slots, self._shapes, row.split(self._sizes), strict=True):
            part = flat.view(shape)
            if slot.dim is not None:
                part = part[: max(0, slot.shape[slot.dim] - rank * shape[0])].movedim(0, slot.dim).contiguous()
            parts.append(part)
        return parts


class Receiver(Protocol):
    @property
    def device(self) -> torch.device: ...

    def push(self, row: Tensor, /) -> None:
        """Takes what the next rank has sent."""


class Rounds:
    """Sends bundles, and keeps one in flight so that it travels while the next is computed."""

    def __init__(self, deal: Deal, shards: Group, pool: Pool) -> None:
        self.deal = deal
        self.pool = pool
        self.sums = Sums(deal, pool)
        self.shards = shards
        self.senders = 0
        """How many ranks, from the first, hold a leaf in this round."""
        self._in_flight: tuple[Any, Tensor, Tensor, Receiver] | None = None

    @property
    def has_leaf(self) -> bool:
        """False where this rank runs a pass only to keep in step."""
        return self.shards.rank < self.senders

    def rows(self, count: int, elements: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.pool.empty(count * elements, dtype, device).view(count, elements)

    def send(self, packed: Tensor, target: Receiver) -> None:
        """Row r of `packed` goes to rank r. A rank without a leaf has no rows."""
        self.drain()
        packed = packed.to(self.shards.wire(packed.device))
        received = self.rows(self.senders, packed.shape[1], packed.dtype, packed.device)
        incoming = [int(rank < self.senders) for rank in range(self.shards.size)]
        outgoing = [incoming[self.shards.rank]] * self.shards.size
        group = self.shards.process_group
        work = dist.all_to_all_single(received, packed, incoming, outgoing, group=group, async_op=True)
        self._in_flight = (work, packed, received, target)

    def drain(self) -> None:
        if self._in_flight is None:
            return
        work, _, received, target = self._in_flight
        self.shards.wait(work, received.device)
        self._in_flight = None
        for leaf in received.to(target.device):
            target.push(leaf)


class Bundle:
    """Tensors of one type that are ready together, and are added as one flat tensor."""

    def __init__(
        self,
        rounds: Rounds,
        slots: Sequence[Slot],
        dtype: torch.dtype,
        device: torch.device,
        accumulate: torch.dtype | None = None,
        wire_dtype: torch.dtype | None = None,
        sums: Sums | None = None,
    ) -> None:
        self._rounds = rounds
        self._packing = Packing(slots, rounds.shards.size)
        self._is_one_whole = [slot.dim for slot in slots] == [None]
        self._wire_dtype = wire_dtype or dtype
        self.sum = (sums or rounds.sums).new(self._packing.elements, dtype, device, accumulate)

    def push(self, values: Sequence[Tensor | None]) -> None:
        """Takes this rank's tensors of the round, where `None` counts as −0."""
        rounds, shards = self._rounds, self._rounds.shards
        has_leaf = rounds.has_leaf
        if shards.size == 1 and not has_leaf:
            return
        if shards.size == 1 and self._wire_dtype == self.sum.dtype and self._is_one_whole:
            self.sum.push(values[0])
            return
        packed = rounds.rows(shards.size * has_leaf, self.sum.elements, self._wire_dtype, self.sum.device)
        if has_leaf:
            self._packing.pack(packed, values)
        if shards.size == 1:
            self.sum.push(packed)
        else:
            rounds.send(packed, self.sum)

    def split(self, total: Tensor) -> list[Tensor]:
        """This rank's part of each tensor in the flat `total`, without padding."""
        return self._packing.split(total, self._rounds.shards.rank)


def _pack(parts: Tensor, value: Tensor | None, dim: int | None) -> None:
    if value is None or value.numel() == 0:
        parts.fill_(-0.0)
    elif dim is None:
        parts.copy_(value)
    else:
        value = value.movedim(dim, 0)
        rows = parts.shape[1]
        full, rest = divmod(len(value), rows)
        parts[:full].copy_(value[: full * rows].unflatten(0, (full, rows)))
        if full < len(parts):
            parts[full:].zero_()
            parts[full, :rest].copy_(value[full * rows :])
