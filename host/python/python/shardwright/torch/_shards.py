"""Makes PyTorch's norms and optimizers give a sharded parameter the bits that they give a whole one."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwright.torch._pieces import wholes

# A multiple of the number of elements in any CPU's vector.
_BLOCK = 64
_COPIES = ("_to_copy", "clone", "copy_", "fill_", "zero_")
_REDUCING_LISTS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


def _whole(tensor: DTensor) -> Tensor:
    """With its strides, by which kernels are chosen."""
    values = cast(DTensor, tensor.detach()).full_tensor()
    if values.stride() == tensor.stride() or 0 in tensor.stride():
        return values
    return values.new_empty_strided(values.shape, tensor.stride()).copy_(values)


def _replicated(values: Tensor, like: DTensor) -> DTensor:
    mesh = like.device_mesh
    return DTensor.from_local(values, mesh, [Replicate()] * mesh.ndim, shape=values.shape, stride=values.stride())


@torch.no_grad()
def total_norm(stock: Callable[..., Tensor], tensors: Sequence[Tensor], *arguments: Any, **keywords: Any) -> Tensor:
    """PyTorch's norm of the tensors' norms, for which one tensor at a time is gathered."""
    options = dict(zip(("norm_type", "error_if_nonfinite", "foreach", "dtype"), arguments, strict=False)) | keywords
    each = options | {"error_if_nonfinite": False}
    norms = [stock([_whole(one) if isinstance(one, DTensor) else one], **each) for one in tensors]
    total = stock(norms, **options)
    return _replicated(total, next(one for one in tensors if isinstance(one, DTensor)))


class WholeOperations(TorchDispatchMode):
    """Within it, an operation that does not go element by element gathers its operands, and every rank computes it."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        shards = [one for one in tree_leaves((args, kwargs)) if isinstance(one, DTensor)]
        if not shards or _is_local(operation, [*args, *kwargs.values()]):
            return operation(*args, **kwargs)
        gathered = {id(one): _whole(one) for one in {id(one): one for one in shards}.values()}
        whole_args, whole_kwargs = tree_map_only(DTensor, lambda one: gathered[id(one)], (args, kwargs))
        result = operation(*whole_args, **whole_kwargs)
        written = {}
        for index, argument in enumerate(operation._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for one in tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name)):
                    values = gathered.get(id(one), one)
                    written[id(values)] = one
                    if values is not one:
                        one.copy_(_replicated(values, one).redistribute(placements=one.placements))
        return tree_map_only(
            Tensor, lambda one: written[id(one)] if id(one) in written else _replicated(one, shards[0]), result
        )


def _is_local(operation: Any, operands: Sequence[Any]) -> bool:
    """Whether each rank can apply it to its own shards."""
    name = operation.overloadpacket.__name__
    if operation.is_view or torch.Tag.inplace_view in operation.tags or name.startswith("new_"):
        return True
    if name.startswith("_foreach_") and name not in _REDUCING_LISTS:
        lists = [one for one in operands if isinstance(one, list | tuple)]
        return all(map(_are_cut_alike, zip(*lists, strict=False)))
    is_elementwise = torch.Tag.pointwise in operation.tags or name in _COPIES or name.endswith("_like")
    return is_elementwise and _are_cut_alike(operands)


def _are_cut_alike(operands: Iterable[Any]) -> bool:
    tensors = [one for one in operands if isinstance(one, Tensor) and one.dim()]
    cuts = {(one.shape, one.placements) if isinstance(one, DTensor) else None for one in tensors}
    return len(cuts) <= 1 and None not in cuts


@functools.cache
def adds_by_place(device: str, dtype: torch.dtype) -> bool:
    """Whether `add` with an `alpha` rounds a tensor's last few elements in another way, as early PyTorch does."""
    if device != "cpu" or dtype.itemsize != 2:
        return False
    first = torch.linspace(1, 2, 4 * _BLOCK, device=device).to(dtype)
    second = first.flip(0)
    singly = [torch.add(*pair, alpha=0.3) for pair in zip(first.split(1), second.split(1), strict=True)]
    return not torch.equal(torch.add(first, second, alpha=0.3), torch.cat(singly))


def fused_step(kernel: Callable[..., None], *lists: Sequence[Tensor], **options: Any) -> None:
    """Runs a fused optimizer's kernel, whose arguments are the parameters and lists of what belongs to each.

    A kernel rounds the elements that fill its vectors in one way, and the last few of a tensor in another. So a shard
    is padded until each element is in the same part as in the whole tensor.
    """
    options = tree_map_only(DTensor, DTensor.full_tensor, options)
    direct: list[list[Tensor]] = [[] for _ in lists]
    for index, parameter in enumerate(lists[0]):
        row = [[_local(tensors[index])] if tensors else [] for tensors in lists]
        padding = _Padding(parameter) if isinstance(parameter, DTensor) else None
        if padding is None or not padding.is_needed:
            for column, tensors in zip(direct, row, strict=True):
                column.extend(tensors)
            continue
        # The count of steps has no dimensions, which a sharded parameter always has.
        padded = [[padding.spread(one) if one.dim() else one for one in tensors] for tensors in row]
        kernel(*padded, **options)
        for one, values in zip(_flat(row), _flat(padded), strict=True):
            if values is not one:
                padding.collect(values, one)
    if direct[0]:
        kernel(*direct, **options)


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _flat(lists: Iterable[list[Tensor]]) -> list[Tensor]:
    return [one for tensors in lists for one in tensors]


class _Padding:
    """A shard as whole blocks, and after them the tensor's last, partial block if the shard has any of it."""

    def __init__(self, parameter: DTensor) -> None:
        values, offsets, _ = wholes({"parameter": parameter}, "weight")[0].pieces[0]
        elements, shape = parameter.numel(), parameter.shape
        last = range(elements - elements % _BLOCK, elements)
        axes = [(math.prod(shape[dim + 1 :]), shape[dim], offsets[dim], values.size(dim)) for dim in range(len(shape))]
        own = [at for at in last if all(0 <= at // step % size - start < held for step, size, start, held in axes)]
        self._body = values.numel() - len(own)
        blocks = -(-self._body // _BLOCK) * _BLOCK
        self._places = [blocks + at - last.start for at in own]
        self._elements = blocks + (len(last) if own else 0)
        self.is_needed = self._elements != values.numel()

    def spread(self, shard: Tensor) -> Tensor:
        padded, flat = shard.new_zeros(self._elements), shard.reshape(-1)
        padded[: self._body] = flat[: self._body]
        padded[self._places] = flat[self._body :]
        return padded

    def collect(self, padded: Tensor, shard: Tensor) -> None:
        shard.copy_(torch.cat([padded[: self._body], padded[self._places]]).view(shard.shape))
