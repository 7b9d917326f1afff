"""Kernels in which a row's bits do not depend on the other rows of its call.

Stock kernels choose their order of additions by the shape of the call, so decoding one token, prefilling a prompt and
training on a batch all round differently. Only the forward pass uses these; gradients keep the stock kernels.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.overrides import TorchFunctionMode

from shardwright import _native
from shardwright.torch._memory import memory_of
from shardwright.torch._split import product_dtype

LANES = 8
"""The CPU's kernel takes rows of a multiple of this length, and others are padded."""
_TILE = 64
_NATIVE_DTYPES = (torch.float32, torch.bfloat16)
# A CPU computes the elements after its last whole pair of vectors with other code, which rounds differently.
_VECTOR_ELEMENTS = 64
# Up to this size a CPU keeps a function of each element on one thread, so there is only one such end.
_SERIAL_ELEMENTS = 1 << 14
_INEXACT = ("cos", "erf", "exp", "gelu", "log", "mish", "pow", "rsqrt", "sigmoid", "silu", "sin", "softplus", "tanh")

stock_kernels = torch._C.DisableTorchFunction
"""Within `RowInvariant`, a block whose calls go straight to PyTorch."""


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.mT` for batches of matrices, in at least f32. Zeros at the end of both rows change nothing."""
    if not _is_native(right):
        return _tiled_product(widened(left), widened(right))
    if rest := -left.shape[2] % LANES:
        left, right = F.pad(left, (0, rest)), F.pad(right, (0, rest))
    _, columns, depth = right.shape
    return _natively(left, [(_matrices(right), columns, depth, 0)], right.dtype, columns)


def _natively(left: Tensor, panels: list[Any], dtype: torch.dtype, width: int) -> Tensor:
    items, rows, _ = left.shape
    output = left.new_empty(items, rows, width, dtype=torch.float32)
    memory = memory_of(output)
    _native.product(_matrices(left.float()), panels, dtype == torch.bfloat16, memory, rows, torch.get_num_threads())
    return output


def _is_native(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _NATIVE_DTYPES


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _matrices(tensor: Tensor) -> tuple[tuple[Tensor, int, int], int, int]:
    if tensor.stride(2) != 1:
        tensor = tensor.contiguous()
    (items, rows, depth), (between, stride, _) = tensor.shape, tensor.stride()
    span = (items - 1) * between + (rows - 1) * stride + depth
    return (tensor, tensor.data_ptr(), span * tensor.element_size()), between, stride


def _tiled_product(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies square tiles, padded with zeros, and adds those of a row from left to right."""
    rows, columns = left.shape[1], right.shape[1]
    left, right = (F.pad(one, (0, -one.shape[2] % _TILE, 0, -one.shape[1] % _TILE)) for one in (left, right))
    total = left.new_zeros(())
    with torch.autocast(left.device.type, enabled=False):
        for ours, theirs in zip(left.split(_TILE, 2), right.split(_TILE, 2), strict=True):
            total = total + ours.unflatten(1, (-1, 1, _TILE)) @ theirs.unflatten(1, (1, -1, _TILE)).mT
    return total.transpose(2, 3).reshape(len(left), left.shape[1], right.shape[1])[:, :rows, :columns].contiguous()


def _project(rows: Tensor, weight: Tensor) -> Tensor:
    flat = rows.reshape(1, -1, rows.shape[-1])
    if _is_native(weight):
        output = product(flat, weight[None]).to(weight.dtype)
    else:
        # A weight's shape is fixed, so only the rows need tiles.
        tiles = F.pad(flat[0], (0, 0, 0, -flat.shape[1] % _TILE)).contiguous().split(_TILE)
        output = torch.cat([tile @ weight.T for tile in tiles])[: flat.shape[1]]
    return output.view(*rows.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return _project(rows, weight).detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = context.saved_tensors
        for_rows, for_weight = context.needs_input_grad
        flat = gradient.reshape(-1, len(weight))
        return (
            (flat @ weight).view(rows.shape) if for_rows else None,
            flat.T @ rows.reshape(-1, rows.shape[-1]) if for_weight else None,
        )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`, autocast included."""
    dtype = product_dtype(input)
    input, weight = input.to(dtype), weight.to(dtype)
    output: Tensor = _Linear.apply(input, weight) if torch.is_grad_enabled() else _project(input, weight)
    return output if bias is None else output + bias.to(dtype)


def side_by_side(input: Tensor, weights: Sequence[Tensor], is_cut_by_inputs: bool) -> Tensor:
    """The `linear` of each weight, joined by columns and without gradients. Each takes all columns, or its own run."""
    dtype = product_dtype(input)
    shapes = [weight.shape for weight in weights]
    starts = list(itertools.accumulate((depth * is_cut_by_inputs for _, depth in shapes), initial=0))
    if not _is_native(weights[0]) or any(depth % LANES for _, depth in shapes):
        parts = [input[..., start : start + depth] for start, (_, depth) in zip(starts, shapes, strict=False)]
        return torch.cat(list(map(linear, parts, weights)), -1)
    if weights[0].dtype != dtype:
        weights = [weight.to(dtype) for weight in weights]
    panels = [
        ((memory_of(weight), 0, depth), columns, depth, start)
        for weight, (columns, depth), start in zip(map(Tensor.contiguous, weights), shapes, starts, strict=False)
    ]
    rows = input.to(dtype).reshape(1, -1, input.shape[-1])
    return _natively(rows, panels, dtype, sum(columns for columns, _ in shapes)).to(dtype).view(*input.shape[:-1], -1)


def _halved(values: Tensor) -> Tensor:
    values = widened(values)
    width = values.shape[-1]
    half = 1 << (width - 1).bit_length() >> 1
    if half == 0:
        return values.clone()
    total = values[..., :half].clone()
    total[..., : width - half] += values[..., half:]
    while half > 1:
        half >>= 1
        total = torch.add(*total.split(half, -1))
    return total


def row_sum(values: Tensor) -> Tensor:
    """The sum of each row, as a column, in at least f32. Zeros at the end of a row change nothing."""
    if not _is_native(values):
        return _halved(values)
    *others, width = values.shape
    return product(values.reshape(1, -1, width), values.new_ones(1, 1, width)).view(*others, 1)


class _RowSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.shape = values.shape
        return row_sum(values).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.expand(context.shape)


def _reduction(
    function: Callable[..., Tensor], values: Tensor, dim: Any = None, keepdim: bool = False, **others: Any
) -> Tensor:
    if others or dim not in (-1, values.dim() - 1) or not values.is_floating_point():
        return function(values, dim, keepdim, **others)
    total: Tensor = _RowSum.apply(values) if values.requires_grad else row_sum(values)
    total = (total / values.shape[-1] if function.__name__ == "mean" else total).to(values.dtype)
    return total if keepdim else total.squeeze(-1)


def elementwise(function: Callable[..., Tensor], input: Any, *arguments: Any, **keywords: Any) -> Tensor:
    """Computes a function of each element on whole vectors only."""
    is_unary = isinstance(input, Tensor) and not any(isinstance(one, Tensor) for one in arguments)
    if not is_unary or not input.is_cpu or arguments == (2,):
        return function(input, *arguments, **keywords)
    count = input.numel()
    flat = input.contiguous().view(-1)
    if count % _VECTOR_ELEMENTS:
        flat = F.pad(flat, (0, -count % _VECTOR_ELEMENTS), value=1)
    if torch.get_num_threads() == 1:
        output = function(flat, *arguments, **keywords)
    else:
        output = torch.cat([function(some, *arguments, **keywords) for some in flat.split(_SERIAL_ELEMENTS)])
    return (output[:count] if count % _VECTOR_ELEMENTS else output).view(input.shape)


def _functions(*names: str) -> list[Any]:
    return [getattr(owner, name) for owner in (torch, Tensor, F) for name in names if hasattr(owner, name)]


_REPLACEMENTS: dict[Any, Callable[..., Tensor]] = {F.linear: lambda _, *given, **named: linear(*given, **named)}
_REPLACEMENTS.update(dict.fromkeys(_functions("sum", "mean"), _reduction))
_REPLACEMENTS.update(dict.fromkeys(_functions(*_INEXACT), elementwise))


class RowInvariant(TorchFunctionMode):
    """Runs the stock modules' own code on these kernels."""

    def __torch_function__(self, function: Any, _: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        replacement = _REPLACEMENTS.get(function)
        if replacement is None:
            return function(*arguments, **keywords) if keywords else function(*arguments)
        return replacement(function, *arguments, **keywords or {})
