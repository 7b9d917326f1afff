"""Moving live weights from one sharding to another."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import _native
from shardwright.torch._boxes import Blocks, Box, Held, RankShards, Shape, Weights, held, placed, stored_name
from shardwright.torch._group import Group
from shardwright.torch._kernels import as_bytes
from shardwright.torch._memory import CPU, Pool, is_plain

_T = TypeVar("_T")
# A box of this size is a message of its own. Packing it with others would cost more than a message does.
_LONE_BYTES = 1 << 18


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

    @property
    def size(self) -> int:
        """Its bytes on the way, where it has the target's type."""
        return math.prod(self.box[1]) * self.target.dtype.itemsize


class _Message(NamedTuple):
    is_send: bool
    peer: int
    moves: list[_Move]


class _Bucket(NamedTuple):
    """What this rank does for some tensors."""

    local: list[_Move]
    exchanges: list[list[list[_Message]]]
    """The batches of each exchange, which has at most one message to each peer and one from it."""


class WeightSync:
    """Copies a trainer's weights into an inference engine's, however each is sharded. Make it once; `run` it each step.

    Each element that a rank needs comes straight from one rank that has it, so no tensor is gathered. Every rank of
    the group makes one and runs it at the same points. If one rank's arguments are wrong, all ranks raise.

    Args:
        source: This rank's part of the trainer, or `None`: a module or a state dict, of plain tensors or DTensors.
        target: This rank's part of the engine, or `None`: the same, or `RankShards`. Each of its tensors is filled
            from the source's of the same name, and rounded if its floating-point type is another.
        group: The ranks of both sides; by default all.
        bucket_bytes: Tensors move in buckets of about this size, of which a rank stages at most its own share.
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
        self._buckets: list[_Bucket] = []
        if len(set(self._gather(lambda: self._route(sources, targets, bucket_bytes)))) > 1:
            raise ValueError("the ranks gave different bucket_bytes")
        self._wire = _wire_device(self._ranks, self._sources() + self._targets())
        # A rank with nothing to move posts no batch, and the first call of a back end needs every rank.
        self._ranks.servers(self._wire)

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
            for bucket in self._buckets:
                self._move(bucket, *sides)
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
        return self._ranks.outcomes(step, "sync")

    def _route(self, sources: Sequence[list[_Offer]], targets: Sequence[list[_Offer]], bucket_bytes: int) -> int:
        """Buckets end at the same tensors on every rank, which NCCL needs."""
        offered, wanted = self._places(sources), self._places(targets)
        buckets: list[list[_Move]] = []
        room = 0
        for name in sorted(wanted):
            for dtypes in {(one, other) for one in _dtypes(offered[name]) for other in _dtypes(wanted[name])}:
                if dtypes[0] != dtypes[1] and not all(one.is_floating_point and one.itemsize > 1 for one in dtypes):
                    raise TypeError(f"{name} is {dtypes[0]} in the source, and {dtypes[1]} in the target")
            size = math.prod(self._shapes[name]) * max((dtype.itemsize for dtype in _dtypes(wanted[name])), default=0)
            if size > room or not buckets:
                buckets.append([])
                room = bucket_bytes
            room -= size
            boxes = [[(place.rank, place.box) for place in side[name]] for side in (offered, wanted)]
            for source, target, box in _native.box_moves(name, boxes[0], boxes[1], self._ranks.rank):
                buckets[-1].append(_Move(offered[name][source], wanted[name][target], box))
        self._buckets = [_bucket(moves, self._ranks) for moves in buckets]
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

    def _move(self, bucket: _Bucket, sources: list[Held], targets: list[Held]) -> None:
        arriving: list[tuple[Tensor, Tensor]] = []
        packed: dict[object, Tensor] = {}

        def memory(message: _Message) -> Tensor:
            if not message.is_send:
                buffer, staged = self._buffer([_view(targets, move.target, move) for move in message.moves], message)
                arriving.extend(staged)
                return buffer
            # Several copies of the engine need the same boxes.
            key = tuple(
                (move.source.tensor, move.source.part, str(move.box), move.target.dtype) for move in message.moves
            )
            if key not in packed:
                packed[key], staged = self._buffer(
                    [_view(sources, move.source, move) for move in message.moves], message
                )
                for values, place in staged:
                    place.copy_(values)
            return packed[key]

        try:
            exchanges = [
                [[(message.is_send, message.peer, memory(message)) for message in batch] for batch in batches]
                for batches in bucket.exchanges
            ]
            works = [work for batches in exchanges for work in self._ranks.post(batches)]
            for move in bucket.local:
                _view(targets, move.target, move).copy_(_view(sources, move.source, move))
            for work in works:
                work.wait()
        except BaseException:
            self._ranks.abandon(self._wire)
            raise
        for values, place in arriving:
            values.copy_(place)

    def _buffer(self, boxes: list[Tensor], message: _Message) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The bytes of a message, and each box with its place there. A lone box that can travel as it is has none."""
        first, *others = boxes
        if (
            not others
            and (first.dtype, first.device) == (message.moves[0].target.dtype, self._wire)
            and is_plain(first)
        ):
            return as_bytes(first), []
        sizes = [move.size for move in message.moves]
        buffer = self._pool.empty(sum(sizes), torch.int8, self._wire)
        parts = zip(boxes, buffer.split(sizes), message.moves, strict=True)
        return buffer, [(box, part.view(move.target.dtype).view(box.shape)) for box, part, move in parts]


def _view(tensors: list[Held], place: _Place, move: _Move) -> Tensor:
    return tensors[place.tensor].parts[place.part].view(move.box)


def _bucket(moves: list[_Move], ranks: Group) -> _Bucket:
    """HCCL may shuffle a batch's messages to one peer. So the n-th message between two ranks goes in exchange n."""
    local = []
    by_end: dict[tuple[bool, int], list[_Move]] = {}
    for move in moves:
        if move.source.rank == move.target.rank:
            local.append(move)
        elif move.source.rank == ranks.rank:
            by_end.setdefault((True, move.target.rank), []).append(move)
        else:
            by_end.setdefault((False, move.source.rank), []).append(move)
    messages = {end: _messages(own) for end, own in by_end.items()}
    exchanges = []
    for index in range(max(map(len, messages.values()), default=0)):
        ends = [end for end, own in messages.items() if index < len(own)]
        batches = _native.by_distance(ranks.rank, ranks.size, ends)
        exchanges.append([[_Message(*end, messages[end][index]) for end in batch] for batch in batches])
    return _Bucket(local, exchanges)


def _messages(moves: list[_Move]) -> list[list[_Move]]:
    """Both ends pack the small boxes alike: wide types first, which aligns each without padding."""
    small = sorted((move for move in moves if move.size < _LONE_BYTES), key=lambda move: -move.target.dtype.itemsize)
    lone = [[move] for move in moves if move.size >= _LONE_BYTES]
    return [small, *lone] if small else lone


def _wire_device(ranks: Group, tensors: list[Held]) -> torch.device:
    """Both ends of a message must use one back end, wherever their tensors are."""
    if ranks.accelerator is None:
        return CPU
    devices = (part.values.device for tensor in tensors for part in tensor.parts)
    own = next((device for device in devices if device.type == ranks.accelerator), None)
    return own or torch.empty(0, device=ranks.accelerator).device


def _offers(tensors: list[Held]) -> list[_Offer]:
    return [_Offer(one.names, one.shape, [(part.box, part.values.dtype) for part in one.parts]) for one in tensors]


def _dtypes(places: list[_Place]) -> set[torch.dtype]:
    return {place.dtype for place in places}
