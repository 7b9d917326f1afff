"""A model's tensors under their unwrapped names, as the pieces of each that this rank holds."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from shardwright.torch._collectives import reduce_in_place
from shardwright.torch._group import Group
from shardwright.torch._kernels import as_bytes

Kind = Literal["weight", "gradient", "buffer"]
# The names under which torch.compile and activation checkpointing keep the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")


class Piece(NamedTuple):
    """A box of a tensor."""

    values: Tensor
    offsets: tuple[int, ...]
    groups: tuple[Group, ...]
    """The groups whose other ranks hold the rest of the DTensor that it comes from."""


@dataclass
class Whole:
    """One tensor of the model. It has no pieces where it is `None`, or where other ranks hold them all."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    pieces: list[Piece] = field(default_factory=list)
    split_over: Group | None = None
    """The ranks that each hold some of it, under `tensor_parallel` or `parallelize`."""
    copies: list[Piece] = field(default_factory=list)
    """What this rank holds besides, and another rank counts among its pieces."""


class Cut(NamedTuple):
    """How tensor parallelism cut one parameter of a block."""

    shape: tuple[int, ...]
    dim: int
    starts: list[int]
    """Where each leaf starts."""


class SplitBlock(nn.Module):
    """A block whose parameters are cut into `leaves`, of which this rank holds some."""

    ranks: Group
    cuts: dict[str, Cut]
    names: list[str]
    """The parameters of the block before it was cut, in their order."""
    leaves: nn.ModuleDict
    shared: nn.ParameterDict


class Place(NamedTuple):
    """Where a parameter of a `CutModel` lies in a tensor of the stock model."""

    name: str
    parameter: nn.Parameter
    offsets: tuple[int, ...]
    """An expert's matrix has one more than it has dimensions."""
    is_counted: bool
    """True on exactly one of the ranks that hold the same elements."""


class CutModel(nn.Module):
    """A model of which this rank holds some pieces of some layers. Every rank lists all tensors of the stock model."""

    kind: str
    """The name of the stock model's class."""
    ranks: Group
    dtype: torch.dtype
    device: torch.device
    constants: dict[str, Tensor]
    """The buffers, such as rotary frequencies, whose rounding depends on how the stock model was made."""
    shapes: dict[str, tuple[int, ...]]
    aliases: dict[str, str]
    """The second name of a tied tensor, by its first."""
    places: list[Place]
    settings: dict[str, str]
    """What decides the bits besides the process's own settings."""

    def wholes(self, values_of: Callable[[nn.Parameter], Tensor | None]) -> list[Whole]:
        """The stock model's parameters, or what `values_of` has for each piece of them."""
        found = {
            name: Whole(name, shape, self.dtype, self.device, split_over=self.ranks)
            for name, shape in self.shapes.items()
        }
        for name, parameter, offsets, is_counted in self.places:
            if (tensor := values_of(parameter)) is not None:
                values, within, _ = _piece(name, tensor)
                if len(offsets) > values.dim():
                    values, within = values[None], (0, *within)
                piece = Piece(values, tuple(map(operator.add, offsets, within)), ())
                (found[name].pieces if is_counted else found[name].copies).append(piece)
        return list(found.values())


def box_of(tensor: Tensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(first, first + count) for first, count in zip(start, size, strict=True))]


def shared_key(name: str) -> str:
    return name.replace(".", "_")


def wholes(source: nn.Module | Mapping[str, Tensor | None], kind: Kind) -> list[Whole]:
    """The tensors of one kind, in the same order on every rank and under any wrapper. Tied ones appear once."""
    if not isinstance(source, nn.Module):
        return [_whole(name, tensor, kind) for name, tensor in source.items() if tensor is not None]
    if isinstance(source, CutModel):
        return [] if kind == "buffer" else source.wholes(lambda one: one.grad if kind == "gradient" else one)
    seen: set[int] = set()
    found = []
    for prefix, module in _modules(source, ""):
        if isinstance(module, SplitBlock):
            if kind != "buffer":
                like = next(source.parameters())
                found += [_split_whole(prefix, module, name, kind, like) for name in module.names]
            continue
        for name, tensor in (module._buffers if kind == "buffer" else module._parameters).items():
            if tensor is not None and id(tensor) not in seen and name not in module._non_persistent_buffers_set:
                seen.add(id(tensor))
                found.append(_whole(prefix + name, tensor, kind))
    return found


def _modules(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, CutModel):
        raise TypeError("pass what parallelize returned, and not a module that holds it")
    yield prefix, module
    if not isinstance(module, SplitBlock):
        for name, child in module.named_children():
            is_wrapper = name in _WRAPPED or isinstance(module, DistributedDataParallel)
            yield from _modules(child, prefix if is_wrapper else f"{prefix}{name}.")


def _whole(name: str, tensor: Tensor, kind: Kind) -> Whole:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is not a tensor but {type(tensor).__name__}")
    values = tensor.grad if kind == "gradient" else tensor
    if values is None:
        return Whole(name, tuple(tensor.shape), tensor.dtype, tensor.device)
    return Whole(name, tuple(values.shape), values.dtype, values.device, [_piece(name, values)])


def _split_whole(prefix: str, block: SplitBlock, name: str, kind: Kind, like: Tensor) -> Whole:
    if name not in block.cuts:
        return _whole(prefix + name, block.shared[shared_key(name)], kind)
    cut = block.cuts[name]
    whole = Whole(prefix + name, cut.shape, like.dtype, like.device, split_over=block.ranks)
    for leaf, module in block.leaves.items():
        for values, offsets, groups in _whole(name, module.get_parameter(name), kind).pieces:
            moved = [offset + cut.starts[int(leaf)] * (dim == cut.dim) for dim, offset in enumerate(offsets)]
            whole.pieces.append(Piece(values, tuple(moved), groups))
    return whole


def _piece(name: str, tensor: Tensor) -> Piece:
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is not dense")
    if not isinstance(tensor, DTensor):
        return Piece(tensor.detach(), (0,) * tensor.dim(), ())
    mesh = tensor.device_mesh
    offsets, sizes, groups = [0] * tensor.dim(), list(tensor.shape), []
    # FSDP2 over DTensor's tensor parallelism cuts a dimension after a later mesh axis has, and marks that as strided.
    axes = sorted(range(mesh.ndim), key=lambda axis: hasattr(tensor.placements[axis], "split_factor"))
    for axis in axes:
        placement = tensor.placements[axis]
        if isinstance(placement, Replicate):
            continue
        if not isinstance(placement, Shard) and not hasattr(placement, "split_factor"):
            raise TypeError(f"{name} is placed as {placement}; redistribute it to Shard or Replicate first")
        dim, ranks = placement.dim, Group(mesh.get_group(axis))  # type: ignore[attr-defined]
        rows = -(-sizes[dim] // ranks.size)
        offsets[dim] += min(sizes[dim], rows * ranks.rank)
        sizes[dim] = max(0, min(rows, sizes[dim] - rows * ranks.rank))
        groups.append(ranks)
    return Piece(tensor._local_tensor.detach(), tuple(offsets), tuple(groups))


def reduce_pieces(
    tensors: Sequence[Whole], measure: Callable[[int, Piece], Tensor], empty: Tensor, op: Literal["sum", "max"]
) -> Tensor:
    """Combines a measure over all ranks' pieces of each tensor, and returns a row for each.

    Args:
        measure: Takes the tensor's index and a piece. A sum must be of integers, so that its order does not matter.
        empty: The measure of nothing.
    """
    pieces = [(index, piece) for index, whole in enumerate(tensors) for piece in whole.pieces]
    values = [measure(index, piece).to(empty.device) for index, piece in pieces]
    _reduce_rows(values, [piece.groups for _, piece in pieces], op)
    rows = [empty] * len(tensors)
    for (index, _), value in zip(pieces, values, strict=True):
        if rows[index] is not empty:
            value = rows[index] + value if op == "sum" else torch.maximum(rows[index], value)
        rows[index] = value
    _reduce_rows(rows, [() if whole.split_over is None else (whole.split_over,) for whole in tensors], op)
    return torch.stack(rows)


def _reduce_rows(rows: list[Tensor], groups: Sequence[tuple[Group, ...]], op: str) -> None:
    """Reduces each row over its groups, in one call for all rows that have the same."""
    alike: dict[tuple[object, ...], list[int]] = {}
    for index, own in enumerate(groups):
        if own:
            alike.setdefault(tuple(ranks.process_group for ranks in own), []).append(index)
    for indices in alike.values():
        stacked = torch.stack([rows[index] for index in indices])
        for ranks in groups[indices[0]]:
            reduce_in_place(ranks, stacked, op)
        for index, row in zip(indices, stacked, strict=True):
            rows[index] = row


def device_of(tensors: Sequence[Whole]) -> torch.device:
    """Where small results are combined. With CPU offloading, that is still the accelerator of the mesh."""
    for whole in tensors:
        for ranks in (ranks for piece in whole.pieces for ranks in piece.groups):
            if whole.device.type == "cpu" and not ranks.reaches_hosts and ranks.process_group is not None:
                return torch.device(ranks.process_group._device_types[0].type)
    return tensors[0].device


@torch.no_grad()
def full_tensors(model: nn.Module, *, gradients: bool = False) -> dict[str, Tensor]:
    """Every parameter whole, on every rank, under the name that it has in the unwrapped model.

    It undoes FSDP2, `tensor_parallel` and `parallelize`, so the result loads into the original model. All ranks must
    call it together.

    Args:
        gradients: Gives each parameter's gradient in its place, and leaves out those that have none.
    """
    tensors = wholes(model, "gradient" if gradients else "weight")
    if not tensors:
        return {}
    one = torch.ones((), dtype=torch.int8, device=device_of(tensors))
    exists = reduce_pieces(tensors, lambda *_: one, torch.zeros_like(one), "max").tolist()
    return {whole.name: _assemble(whole, one.device) for whole, kept in zip(tensors, exists, strict=True) if kept}


def _assemble(whole: Whole, device: torch.device) -> Tensor:
    """Each byte comes from one rank and is zero on the others, so a sum of bytes moves it unchanged."""
    full = torch.zeros(whole.shape, dtype=whole.dtype, device=device)
    for values, offsets, _ in whole.pieces:
        if values.numel() > 0:
            box_of(full, offsets, values.shape).copy_(values)
    for ranks in [*(whole.pieces[0].groups if whole.pieces else ()), *filter(None, [whole.split_over])]:
        reduce_in_place(ranks, as_bytes(full), "sum")
    return full
