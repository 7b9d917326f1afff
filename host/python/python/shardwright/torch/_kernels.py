"""The arithmetic of `det-pipeline` as tensor operations, which run on any device and never wait for it."""

import math

import torch
from torch import Tensor

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "u8": torch.uint8,
    "u16": torch.uint16,
    "u32": torch.uint32,
    "u64": torch.uint64,
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
NARROW = (torch.float16, torch.bfloat16)
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# PyTorch stores these types but has no arithmetic for them.
_STORAGE_ONLY = (torch.uint16, torch.uint32, torch.uint64)
# Up to this divisor f32 gives the same results as f64, which some devices lack. A quotient is correctly rounded either
# way, and a 12-bit tie times the divisor is exact.
_F32_DIVISORS = 1 << 12


def bits(tensor: Tensor) -> Tensor:
    """The same memory as signed integers."""
    return tensor.view(SIGNED[tensor.element_size()])


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a contiguous tensor, in a type that every back end can send."""
    # The strides of a tensor with at most one element are arbitrary, and `view` would refuse some.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.int8)


def combine(target: Tensor, source: Tensor, op: str) -> None:
    """`target = target ∘ source`."""
    if op in ("min", "max"):
        _extreme(target, source, op)
    elif target.dtype in _STORAGE_ONLY:
        bits(target).add_(bits(source))
    else:
        target.add_(source)


def _extreme(target: Tensor, source: Tensor, op: str) -> None:
    pick = torch.minimum if op == "min" else torch.maximum
    if target.is_floating_point():
        # Equal values differ at most in the sign of a zero, which PyTorch does not order.
        tie = bits(target) | bits(source) if op == "min" else bits(target) & bits(source)
        torch.where(target == source, tie, bits(pick(target, source)), out=bits(target))
    elif target.dtype in _STORAGE_ONLY:
        sign = torch.iinfo(bits(target).dtype).min
        torch.bitwise_xor(pick(bits(target) ^ sign, bits(source) ^ sign), sign, out=bits(target))
    else:
        pick(target, source, out=target)


def finish(target: Tensor, total: Tensor, divisor: int | None) -> None:
    """Divides a mean, rounds to the target's type and gives every NaN the same bits. The two may be one tensor."""
    if not target.is_floating_point():
        target.copy_(total)
        return
    if divisor is not None and divisor > 1:
        total = _divide(target, total, divisor)
    if total.dtype != target.dtype:
        total = target.copy_(total)
    torch.nan_to_num(total, nan=math.nan, posinf=math.inf, neginf=-math.inf, out=target)


def _divide(target: Tensor, total: Tensor, divisor: int) -> Tensor:
    exact = torch.float32 if divisor <= _F32_DIVISORS and total.dtype != torch.float64 else torch.float64
    # Given a Python number, CUDA would multiply by the reciprocal.
    by = torch.full((), divisor, dtype=exact, device=total.device)
    total = total.to(exact)
    if target.dtype == exact:
        return torch.div(total, by, out=target)
    quotient = (total / by).float()
    if target.dtype in NARROW:
        # Rounding to nearest twice can land on the wrong side of a tie, so the first rounding is to odd.
        product, wanted = (quotient.to(exact) * by).abs_(), total.abs()
        too_large = product > wanted
        bits(quotient).sub_(too_large.int()).bitwise_or_(too_large | (product < wanted))
    return quotient
