"""Which boxes of each whole tensor a rank's tensors are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwright import _native
from shardwright._commands import Model, keywords
from shardwright.torch._pieces import CutModel, SplitBlock, Whole, _modules, _split_whole, box_of

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[Sequence[int], Sequence[int]]
"""A start and a size in the whole tensor."""
Blocks: TypeAlias = tuple[Sequence[int], Sequence[tuple[Box, Sequence[int]]]]
"""A shard's shape, and each of its boxes with the place where that starts in the shard."""


class Part(NamedTuple):
    """A box of a whole tensor, and the view of this rank's memory that holds it."""

    box: Box
    values: Tensor

    def view(self, inner: Box) -> Tensor:
        start = [index - origin for index, origin in zip(inner[0], self.box[0], strict=True)]
        return box_of(self.values, start, inner[1])


@dataclass
class Held:
    """What this rank has of one tensor."""

    names: list[str]
    """A tied tensor has several."""
    shape: Shape
    parts: list[Part]
    padded: Tensor | None = None
    """The rank's tensor, if the parts do not fill it."""


class RankShards:
    """Plain tensors that are one rank's shards under the split rules, as an inference engine holds them.

    A fused weight is given as views, such as `{"q_proj.weight": qkv[:q], "k_proj.weight": qkv[q:q + k], ...}`.

    Args:
        tensors: Under the names of the whole tensors.
        rank: The rank's place in the layout, which need not be its rank in the job.
        config: The model's config. A checkpoint's own is used if it is left out.
        layout: The layout flags of `shardwright.reshard`, such as `tp=4`.
    """

    def __init__(
        self, tensors: nn.Module | Mapping[str, Tensor], rank: int, config: Model | None = None, **layout: Any
    ) -> None:
        if rank < 0:
            raise ValueError(f"there is no rank {rank}")
        self._tensors, self._rank, self._config, self._layout = tensors, rank, config, layout

    def _blocks(self, shapes: Mapping[str, Shape], checkpoint: _native.Checkpoint | None = None) -> dict[str, Blocks]:
        """This rank's shards of these whole tensors, or of all those of a checkpoint."""
        layout = keywords(self._layout)
        if checkpoint is not None and self._config is None:
            placements = checkpoint.place(layout)
        else:
            placements = _native.Placements(list(shapes.items()), keywords({"config": self._config}), layout)
        return dict(placements.held_by(self._rank))


Weights: TypeAlias = nn.Module | Mapping[str, Any] | RankShards


def held(weights: Weights) -> list[Held]:
    """Each tensor once. Those of `RankShards` count as whole until they are `placed`."""
    source = weights._tensors if isinstance(weights, RankShards) else weights
    if not isinstance(source, nn.Module | Mapping):
        raise TypeError(f"weights are a module, a state dict or RankShards, not {type(source).__name__}")
    if isinstance(source, CutModel):
        return [of_whole(whole, source.aliases.get(whole.name)) for whole in source.wholes(lambda one: one)]
    found: dict[object, Held] = {}
    for name, tensor in _of_module(source) if isinstance(source, nn.Module) else _of_mapping(source, ""):
        if isinstance(tensor, Held):
            found[name] = tensor
        elif (key := _identity(tensor)) in found:
            found[key].names.append(name)
        else:
            found[key] = _of_tensor(name, tensor)
    # Tensor parallelism and `to_empty` part a tied pair, which is still stored under one name.
    by_name = {name: one for one in found.values() for name in one.names}
    for pair in getattr(source, "all_tied_weights_keys", {}).items():
        for name, other in (pair, pair[::-1]):
            if name in by_name and other not in by_name[name].names:
                by_name[name].names.append(other)
    return list(found.values())


def of_whole(whole: Whole, alias: str | None = None) -> Held:
    parts = [Part((start, tuple(values.shape)), values) for values, start, _ in (*whole.pieces, *whole.copies)]
    return Held([whole.name, *filter(None, [alias])], whole.shape, parts)


def placed(tensor: Held, name: str, shape: Shape, blocks: Mapping[str, Blocks]) -> Held:
    """A plain tensor of `RankShards`, as the shard of the whole tensor `name`."""
    if name not in blocks:
        raise ValueError(f"{name} belongs to another stage or other expert ranks than this one")
    if len(tensor.parts) != 1 or tensor.parts[0].values.shape != tensor.shape:
        raise TypeError(f"{name} is sharded already; pass its module without RankShards")
    return _of_blocks([name], shape, tensor.parts[0].values, blocks[name])


def stored_name(tensor: Held, is_stored: Callable[[str], bool]) -> str | None:
    return next(filter(is_stored, tensor.names), None)


def _identity(tensor: Tensor) -> object:
    """Equal for the two names of a tied tensor, even in a state dict, which holds two views of it."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if local.is_meta or local.numel() == 0:
        return id(tensor)
    return local.device, local.data_ptr(), local.dtype, local.shape, local.stride()


def _of_module(model: nn.Module) -> Iterator[tuple[str, Tensor | Held]]:
    for module in model.modules():
        # After a forward pass a module may still show its gathered weights, which are only a copy.
        if isinstance(module, FSDPModule):
            module.reshard()
    for prefix, module in _modules(model, ""):
        if isinstance(module, SplitBlock):
            for name in module.names:
                whole = _split_whole(prefix, module, name, "weight", next(model.parameters()))
                yield whole.name, of_whole(whole)
            continue
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield prefix + name, tensor


def _of_mapping(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Tensor | Held]]:
    """Nested names are joined with dots, as PyTorch's checkpoints join them."""
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _of_mapping(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield f"{prefix}{key}", value


def _of_tensor(name: str, tensor: Tensor) -> Held:
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device; give the model memory first, as `to_empty` does")
    shape = tuple(tensor.shape)
    if not isinstance(tensor, DTensor):
        return Held([name], shape, [Part(((0,) * len(shape), shape), tensor.detach())])
    mesh = tensor.device_mesh
    coordinates = mesh.get_coordinate()
    if coordinates is None:
        return Held([name], shape, [])
    axes: list[tuple[int, tuple[int, int] | None]] = []
    position = 0
    for placement, ranks, index in zip(tensor.placements, mesh.shape, coordinates, strict=True):
        cut = None
        if isinstance(placement, Shard) or hasattr(placement, "split_factor"):
            cut = (placement.dim % len(shape), getattr(placement, "split_factor", 1))  # type: ignore[attr-defined]
        elif not isinstance(placement, Replicate):
            raise TypeError(f"{name} is placed as {placement}; redistribute it to Shard or Replicate first")
        axes.append((ranks, cut))
        position = position * ranks + index
    return _of_blocks([name], shape, tensor._local_tensor.detach(), _native.dtensor_blocks(shape, axes, position))


def _of_blocks(names: list[str], shape: Shape, local: Tensor, blocks: Blocks) -> Held:
    expected, boxes = blocks
    if list(local.shape) != list(expected) and (local.numel() > 0 or 0 not in expected):
        raise ValueError(f"{names[0]} has the shape {list(local.shape)} here, and its shard has {list(expected)}")
    parts = [Part(box, box_of(local, start, box[1])) for box, start in boxes]
    is_padded = sum(part.values.numel() for part in parts) < local.numel()
    return Held(names, shape, parts, local if is_padded else None)
