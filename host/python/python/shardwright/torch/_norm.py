"""Gradient clipping by a norm that no sharding changes.

A floating-point sum depends on its order, and so on where the shards were cut. Each square is therefore rounded to a
fixed-point number, in units of 2⁻⁴⁰ of its tensor's largest square, and those integers add up exactly in any order.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from shardwright.torch._memory import CPU
from shardwright.torch._pieces import Piece, Whole, device_of, reduce_pieces, wholes

_UNIT_BITS = 40
# So many terms of at most 2⁴⁰ fit an int64. A CPU takes fewer at a time, to stay in its cache.
_DEVICE_CHUNK = 1 << 22
_CPU_CHUNK = 1 << 16
_LOW_BITS = 31
_LOW_MASK = (1 << _LOW_BITS) - 1
# The scale of a tensor of zeros must be finite too.
_SMALLEST_PEAK = 2.0**-80


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, with the same bits however the gradients are sharded.

    All ranks must call it together. It returns the norm before clipping, as a plain 0-d tensor.

    Args:
        parameters: A model, or some of its parameters. Under `tensor_parallel` or `parallelize`, give the model.
        max_norm: `math.inf` only measures.
        norm_type: 1, 2 or `math.inf`.
    """
    max_norm, norm_type = float(max_norm), float(norm_type)
    if norm_type not in (1, 2, math.inf):
        raise ValueError(f"norm_type must be 1, 2 or inf, not {norm_type}")
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, not {max_norm}")
    gradients = wholes(parameters if isinstance(parameters, nn.Module) else _numbered(parameters), "gradient")
    if not gradients:
        return torch.tensor(0.0)
    norm = _norm(gradients, norm_type)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the norm of the gradients is {norm.item()}, so they cannot be clipped")
    if max_norm != math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for piece in (piece for whole in gradients for piece in (*whole.pieces, *whole.copies)):
            _real(piece.values).mul_(factor.to(piece.values.device))
    return norm


def _numbered(parameters: Tensor | Iterable[Tensor]) -> dict[str, Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else list({id(one): one for one in parameters}.values())
    if any(getattr(one, "_is_in_split_model", False) for one in listed):
        raise ValueError("each rank holds other parameters of a tensor-parallel model, so pass the model itself")
    return {f"parameter {index}": one for index, one in enumerate(listed)}


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def _norm(gradients: list[Whole], norm_type: float) -> Tensor:
    is_double = any(whole.dtype.to_real() == torch.float64 for whole in gradients)
    zero = torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device=device_of(gradients))

    def magnitudes(piece: Piece) -> Tensor:
        if piece.values.is_complex() and norm_type != 2:
            raise TypeError("complex gradients can be clipped only by the 2-norm")
        return _real(piece.values).reshape(-1)

    def peak(_: int, piece: Piece) -> Tensor:
        if piece.values.numel() == 0:
            return zero
        lowest, highest = torch.aminmax(magnitudes(piece))
        return torch.maximum(lowest.abs(), highest.abs()).to(zero.dtype)

    peaks = reduce_pieces(gradients, peak, zero, "max")
    if norm_type == math.inf:
        return peaks.max()
    scales = 2.0 ** (_UNIT_BITS / norm_type) / peaks.clamp(min=_SMALLEST_PEAK)

    def powers(index: int, piece: Piece) -> Tensor:
        values, scale = magnitudes(piece), scales[index].to(piece.values.device)
        sums = []
        for chunk in values.split(_CPU_CHUNK if values.device == CPU else _DEVICE_CHUNK):
            scaled = chunk.to(zero.dtype) * scale
            sums.append((scaled.mul_(scaled) if norm_type == 2 else scaled.abs_()).round_().long().sum())
        stacked = torch.stack(sums)
        return torch.stack([(stacked >> _LOW_BITS).sum(), (stacked & _LOW_MASK).sum()])

    high, low = reduce_pieces(gradients, powers, zero.new_zeros(2, dtype=torch.int64), "sum").unbind(1)
    # The carry comes first, since only the total is the same for every way of cutting.
    units = (high + (low >> _LOW_BITS)).to(zero.dtype) * 2.0**_LOW_BITS + (low & _LOW_MASK).to(zero.dtype)
    norms = torch.where(peaks.isfinite(), (units.sqrt() if norm_type == 2 else units) / scales, peaks)
    return torch.linalg.vector_norm(norms, norm_type)
