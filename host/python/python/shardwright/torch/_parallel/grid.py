"""The process groups of a layout."""

import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import _native
from shardwright.torch._group import Group
from shardwright.torch._parallel.layout import Layout

ALONE = Group(None)
# A group keeps sockets or device memory for as long as the job runs, so models with the same groups share them.
_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Any]]" = weakref.WeakKeyDictionary()


class Holders(NamedTuple):
    """The lanes that hold the same weights, whole or in shards."""

    ranks: Group
    shards: Group
    """Consecutive ones of them, which together have one copy."""
    sources: int
    """The lanes whose gradients each of them computes: one, or all that send their tokens to its experts."""
    is_first: bool
    """Whether this rank is part of the first copy in the job, which is the one that is counted and saved."""


class Grid:
    """This rank's groups. Replicas take consecutive runs of leaves, and their lanes take those in turn."""

    def __init__(self, world: Group, layout: Layout) -> None:
        self.world = world
        self._groups = [world]
        tp, cp, pp, lanes = layout.tp, layout.cp, layout.pp, layout.lanes
        degrees = [tp, cp, world.size // (tp * cp * pp), pp, 1, 1]
        axes = dict(_native.mesh_axes(degrees, None, None, False, False))
        mesh = torch.arange(world.size, device="cpu").view(*axes.values())
        order = [list(axes).index(name) for name in ("pp", "dp", "cp", "ep", "tp")]
        ranks = mesh.permute(order).reshape(pp, -1, lanes, tp)
        self.pp = self._along(ranks, 0)
        self.replicas = self._along(ranks, 1)
        self.tp = self._along(ranks, 3)
        self.cp = self._along(ranks.unflatten(2, (-1, cp)), 3)
        self.ep = self._along(ranks.unflatten(2, (-1, layout.ep)), 3)
        self.dense = self._holders(self._along(ranks, 2), self._along(ranks.unflatten(2, (-1, layout.shards)), 3), 1)
        peers = self._along(ranks.unflatten(2, (-1, layout.ep)), 2)
        self.experts = self._holders(peers, peers if layout.shards > 1 else ALONE, layout.ep)
        self.turns = lanes // cp
        """The leaves that a replica runs at the same time."""
        self.turn = self.dense.ranks.rank // cp

    def _holders(self, ranks: Group, shards: Group, sources: int) -> Holders:
        return Holders(ranks, shards, sources, self.replicas.rank == 0 and ranks.rank < shards.size)

    def _along(self, ranks: Tensor, dim: int) -> Group:
        rows = ranks.movedim(dim, -1).reshape(-1, ranks.shape[dim]).tolist()
        if len(rows[0]) == 1:
            return ALONE
        if len(rows) == 1:
            return self.world
        assert self.world.process_group is not None
        made = _made.setdefault(self.world.process_group, {})
        if str(rows) not in made:
            made[str(rows)] = _new_group(self.world, [[self.world.global_rank(rank) for rank in row] for row in rows])
        self._groups.append(Group(made[str(rows)]))
        return self._groups[-1]

    def abandon(self, device: torch.device) -> None:
        """A rank that fails in mid-step breaks its connections, or the others would wait for it."""
        for group in self._groups:
            if group.size > 1:
                group.abandon(device)


def _new_group(parent: Group, rows: list[list[int]]) -> Any:
    """This rank's group among `rows`, on the parent's back end and with its timeout."""
    options: dict[str, Any] = {"backend": dist.get_backend(parent.process_group), "timeout": parent.timeout}
    if parent.process_group is dist.group.WORLD:
        return dist.new_subgroups_by_enumeration(rows, **options)[0]
    # PyTorch names groups by counting them. Ranks outside the parent do not count this one, so no rank may.
    job = dist.distributed_c10d._world
    count = job.group_count
    try:
        own = next(row for row in rows if dist.get_rank() in row)
        return dist.new_group(own, use_local_synchronization=True, **options)
    finally:
        job.group_count = count
