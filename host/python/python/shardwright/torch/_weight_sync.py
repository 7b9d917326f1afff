"""Moving live weights from one sharding to another."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import _native
from shardwright.torch._boxes import Blocks, Box, Held, RankShards, Shape, Weights, held, placed, stored_name
from shardwright.torch._group import Group, Transfer
from shardwright.torch._kernels import as_bytes
from shardwright.torch._memory import CPU, Pool

_T = TypeVar("_T")


class _Offer(NamedTuple):
    """What other ranks are told about a tensor here."""

    names: list[str]
    shape: Shape
    parts: list[tuple[Box, torch.dtype]]


class _Place(NamedTuple):
    """A box on some rank, by the numbers of its tensor and part there."""

    rank: int
    tensor: int
    part: int
    box: Box
    dtype: torch.dtype


class _Move(NamedTuple):
    source: _Place
    target: _Place
    box: Box


class WeightSync:
    """Copies a trainer's weights into an inference engine's, however each is sharded. Make it once; `run` it each step.

    Each element that a rank needs comes straight from one rank that has it, so no tensor is gathered. Every rank of
    the group makes one and runs it at the same points. If one rank's arguments are wrong, all ranks raise.

    Args:
        source: This rank's part of the trainer, or `None`: a module or a state dict, of plain tensors or DTensors.
        target: This rank's part of the engine, or `None`: the same, or `RankShards`. Each of its tensors is filled
            from the source's of the same name, and rounded if its floating-point type is another.
        group: The ranks of both sides; by default all.
        bucket_bytes: Tensors move in batches of about this size, of which a rank stages at most its own share.
    """

    def __init__(
        self,
        source: Weights | None,
        target: Weights | None,
        group: dist.ProcessGroup | None = None,
        *,
        bucket_bytes: int = 64 << 20,
    ) -> None:
        self._source, self._target, self._ranks = source, target, Group.of(group)
        self._pool = Pool()
        self._blocks: dict[str, Blocks] | None = None
        sources = self._gather(lambda: _offers(self._sources()))
        self._shapes = {name: offer.shape for offers in sources for offer in offers for name in offer.names}
        targets = self._gather(lambda: _offers(self._targets()))
        self._own = (sources[self._ranks.rank], targets[self._ranks.rank])
        self._batches: list[list[_Move]] = []
        if len(set(self._gather(lambda: self._route(sources, targets, bucket_bytes)))) > 1:
            raise ValueError("the ranks gave different bucket_bytes")

    def run(self) -> None:
        """Fills every rank's target from the sources as they are now."""
        sides: list[list[Held]] = []

        def look_again() -> None:
            # Wrappers replace a module's tensors from time to time, so none is kept from one run to the next.
            sides.extend((self._sources(), self._targets()))
            if tuple(map(_offers, sides)) != self._own:
                raise ValueError("the names, shapes or types of the tensors have changed since the sync was made")

        self._gather(look_again)
        with torch.inference_mode():
            for tensor in sides[1]:
                if tensor.padded is not None:
                    tensor.padded.zero_()
            for batch in self._batches:
                self._move(batch, *sides)
        self._pool.trim()

    def _sources(self) -> list[Held]:
        if isinstance(self._source, RankShards):
            raise TypeError("RankShards do not say how large the whole tensors are, so they cannot be the source")
        return [] if self._source is None else held(self._source)

    def _targets(self) -> list[Held]:
        """Each under the one name that the source has it by."""
        tensors = [] if self._target is None else held(self._target)
        names = [stored_name(tensor, self._shapes.__contains__) for tensor in tensors]
        if lacking := [tensor.names[0] for tensor, name in zip(tensors, names, strict=True) if name is None]:
            raise ValueError(f"no source has {len(lacking)} of the target's tensors, such as {', '.join(lacking[:5])}")
        if isinstance(self._target, RankShards) and self._blocks is None:
            self._blocks = self._target._blocks(self._shapes)
        for index, name in enumerate(filter(None, names)):
            if self._blocks is not None:
                tensors[index] = placed(tensors[index], name, self._shapes[name], self._blocks)
            tensors[index].names = [name]
        return tensors

    def _gather(self, step: Callable[[], _T]) -> list[_T]:
        """Every rank's result of a step. If it fails on any rank, it fails on all."""
        failure: Exception | None = None
        own: tuple[Any, str | None]
        try:
            own = (step(), None)
        except Exception as error:
            own, failure = (None, str(error)), error
        outcomes: list[tuple[Any, str | None]] = [own] * self._ranks.size
        if self._ranks.size > 1:
            dist.all_gather_object(outcomes, own, group=self._ranks.process_group)
        if failure is not None:
            raise failure
        for rank, (_, problem) in enumerate(outcomes):
            if problem is not None:
                raise RuntimeError(f"rank {self._ranks.global_rank(rank)} cannot sync: {problem}")
        return [result for result, _ in outcomes]

    def _route(self, sources: Sequence[list[_Offer]], targets: Sequence[list[_Offer]], bucket_bytes: int) -> int:
        """Batches end at the same tensors on every rank, which NCCL needs."""
        offered, wanted = self._places(sources), self._places(targets)
        room = 0
        for name in sorted(wanted):
            for dtypes in {(one, other) for one in _dtypes(offered[name]) for other in _dtypes(wanted[name])}:
                if dtypes[0] != dtypes[1] and not all(one.is_floating_point and one.itemsize > 1 for one in dtypes):
                    raise TypeError(f"{name} is {dtypes[0]} in the source, and {dtypes[1]} in the target")
            size = math.prod(self._shapes[name]) * max((dtype.itemsize for dtype in _dtypes(wanted[name])), default=0)
            if size > room or not self._batches:
                self._batches.append([])
                room = bucket_bytes
            room -= size
            boxes = [[(place.rank, place.box) for place in side[name]] for side in (offered, wanted)]
            for source, target, box in _native.box_moves(name, boxes[0], boxes[1], self._ranks.rank):
                self._batches[-1].append(_Move(offered[name][source], wanted[name][target], box))
        return bucket_bytes

    def _places(self, side: Sequence[list[_Offer]]) -> dict[str, list[_Place]]:
        places: dict[str, list[_Place]] = {}
        for rank, offers in enumerate(side):
            for tensor, (names, shape, parts) in enumerate(offers):
                for name in names:
                    if shape != self._shapes[name]:
                        found = f"{list(shape)} on rank {self._ranks.global_rank(rank)}"
                        raise ValueError(f"{name} is {list(self._shapes[name])} in the source, and {found}")
                    own = [_Place(rank, tensor, part, box, dtype) for part, (box, dtype) in enumerate(parts)]
                    places.setdefault(name, []).extend(own)
        return places

    def _move(self, batch: list[_Move], sources: list[Held], targets: list[Held]) -> None:
        """A box travels in the target's type. One that is contiguous at either end is not staged there."""
        transfers: list[Transfer] = []
        local: list[tuple[Tensor, Tensor]] = []
        arriving: list[tuple[Tensor, Tensor]] = []
        packed: dict[object, Tensor] = {}
        for source, target, box in batch:
            if source.rank == self._ranks.rank:
                values = sources[source.tensor].parts[source.part].view(box)
                if target.rank == source.rank:
                    local.append((targets[target.tensor].parts[target.part].view(box), values))
                    continue
                # Several copies of the engine need the same box.
                key = (source.tensor, source.part, str(box), target.dtype)
                if key not in packed:
                    buffer = self._buffer(values, target.dtype)
                    packed[key] = values if buffer is values else buffer.copy_(values)
                transfers.append((True, target.rank, as_bytes(packed[key])))
            else:
                values = targets[target.tensor].parts[target.part].view(box)
                buffer = self._buffer(values, target.dtype)
                transfers.append((False, source.rank, as_bytes(buffer)))
                arriving += [] if buffer is values else [(values, buffer)]
        works = self._ranks.post(transfers) if transfers else []
        try:
            for values, original in local:
                values.copy_(original)
            for work in works:
                work.wait()
        except BaseException:
            self._ranks.abandon(transfers[0][2].device if transfers else CPU)
            raise
        for values, buffer in arriving:
            values.copy_(buffer)

    def _buffer(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Memory that the group can move: the tensor itself, if it is."""
        device = _wire_device(self._ranks)
        if values.dtype == dtype and values.device.type == device.type and values.is_contiguous():
            return values
        return self._pool.empty(values.numel(), dtype, device).view(values.shape)


def _wire_device(ranks: Group) -> torch.device:
    """Both ends of a message must use one back end. Gloo lists accelerators, but sends only from the host."""
    group = ranks.process_group
    for device in [] if group is None else group._device_types:
        if device != CPU and group is not None and group._get_backend(device) is not ranks.host_backend:
            return torch.device(device.type)
    return CPU


def _offers(tensors: list[Held]) -> list[_Offer]:
    return [_Offer(one.names, one.shape, [(part.box, part.values.dtype) for part in one.parts]) for one in tensors]


def _dtypes(places: list[_Place]) -> set[torch.dtype]:
    return {place.dtype for place in places}
