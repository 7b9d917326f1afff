"""Adding the weights' gradients: a leaf's chunks along one tree, and then the leaves along another."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.torch._memory import Pool
from shardwright.torch._parallel.exchange import tree
from shardwright.torch._parallel.network import EMBEDDING, HEAD, Network, Use
from shardwright.torch._partials import Deal, Sum
from shardwright.torch._rounds import Packing, Rounds, Slot
from shardwright.torch._sums import Sums

Values = Sequence[Tensor | None]
"""A gradient for each of a use's trained parameters. `None` counts as −0."""


class Total:
    """The gradients of one use during a step."""

    def __init__(self, use: Use, network: Network, deal: Deal, rounds: Rounds, sums: Sums) -> None:
        self.parameters = [one for one in use.module.parameters() if one.requires_grad]
        self._holders = use.holders
        self._rounds = rounds
        self._chunks = network.cuts.chunks
        self._cp = network.grid.cp.size
        self._remaining = len(deal.own)
        self._arrived: list[Tensor] = []
        self._packing = None
        sizes = [one.numel() for one in self.parameters]
        if use.holders.ranks.size > 1 and self.parameters:
            slots = [Slot(tuple(one.shape), 0 if isinstance(one, DTensor) else None) for one in self.parameters]
            self._packing = Packing(slots, use.holders.shards.size)
            sizes = [self._packing.elements]
        self._sums = [
            sums.new(size, self.parameters[0].dtype, self.parameters[0].device, torch.float32) for size in sizes
        ]

    def add(self, given: Sequence[Sequence[Values]]) -> None:
        """Takes this rank's gradients of a pass, by the lane that they come from and by the round of chunks."""
        if self._packing is None:
            self._add_lanes(given)
            return
        holders, like = self._holders, self.parameters[0]
        self._shape = (len(given), len(given[0]), self._packing.elements)
        packed = self._rounds.rows(holders.ranks.size, torch.Size(self._shape).numel(), like.dtype, like.device)
        copies = packed.view(-1, holders.shards.size, *self._shape)
        for lane, by_round in enumerate(given):
            for number, values in enumerate(by_round):
                self._packing.pack(copies[0, :, lane, number], values)
        copies[1:] = copies[0]
        self._rounds.send(packed, self)

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    def push(self, row: Tensor) -> None:
        """Takes what the next holder has sent of a pass."""
        self._arrived += row.view(self._shape).unbind()
        if len(self._arrived) == self._holders.ranks.size * self._holders.sources:
            lanes, self._arrived = self._arrived, []
            self._add_lanes([[[flat] for flat in lane] for lane in lanes])

    def _add_lanes(self, lanes: Sequence[Sequence[Values]]) -> None:
        """Consecutive lanes have the chunks of one leaf, in turn. The last lanes of the last passes have no leaf."""
        for first in range(0, len(lanes), self._cp)[: self._remaining]:
            chunks = [lanes[first + chunk % self._cp][chunk // self._cp] for chunk in range(self._chunks)]
            for total, terms in zip(self._sums, zip(*chunks, strict=True), strict=True):
                like = next((term for term in terms if term is not None), None)
                total.push(like if like is None or len(terms) == 1 else tree(terms, like))
            self._remaining -= 1

    def flat(self, totals: dict[Sum, Tensor]) -> list[Tensor]:
        return [totals[one] for one in self._sums]

    def assign(self, totals: dict[Sum, Tensor]) -> None:
        parts = self.flat(totals)
        if self._packing is not None:
            parts = self._packing.split(parts[0], self._holders.shards.rank)
        for one, part in zip(self.parameters, parts, strict=True):
            if isinstance(one, DTensor):
                one.grad = DTensor.from_local(
                    part, one.device_mesh, one.placements, shape=one.shape, stride=one.stride()
                )
            else:
                one.grad = part.view(one.shape)


class Gradients:
    """All of a rank's gradients during a step."""

    def __init__(self, network: Network, deal: Deal, pool: Pool, device: torch.device) -> None:
        self._network = network
        self._device = device
        grid = network.grid
        self._sums = Sums(deal, pool)
        self._rounds = {holders: Rounds(deal, holders.ranks, pool) for holders in (grid.dense, grid.experts)}
        for rounds in self._rounds.values():
            rounds.senders = rounds.shards.size
        uses = [use for part in network.parts for use in part.uses]
        self.totals = {use: Total(use, network, deal, self._rounds[use.holders], self._sums) for use in uses}
        grid.replicas.agree(f"a step of {[len(total.parameters) for total in self.totals.values()]} trained pieces")
        self._sums.overlap("sum")

    def finish(self) -> None:
        """Adds the replicas' runs of leaves, and sets each `.grad`."""
        for rounds in self._rounds.values():
            rounds.drain()
        totals = self._sums.totals("sum")
        if self._network.is_tied:
            self._add_tied(totals)
        for total in self.totals.values():
            total.assign(totals)

    def _add_tied(self, totals: dict[Sum, Tensor]) -> None:
        """Each use has its own tree, since a pipeline has them on different ranks. Both get the sum of the two."""
        network, pp = self._network, self._network.grid.pp
        ends = [part.dense[-1] for part in network.parts if part.name in (EMBEDDING, HEAD)]
        flats = [self.totals[use].flat(totals) for use in ends]
        # A back end's first call needs all ranks of the group, and only two swap.
        pp.servers(self._device)
        if len(ends) == 2:
            del self.totals[ends[1]]
        elif ends:
            flats.append([torch.empty_like(own) for own in flats[0]])
            peer = pp.size - 1 - pp.rank
            for own, other in zip(*flats, strict=True):
                for work in pp.post([[(True, peer, own), (False, peer, other)]]):
                    work.wait()
        for own, other in zip(*flats, strict=True):
            own.add_(other)

    def discard(self) -> None:
        self._sums.discard()
