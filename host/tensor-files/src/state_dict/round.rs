//! The two changes that reading can make to elements: their sign, and their floating-point type.

use half::{bf16, f16};

use crate::Dtype;
use crate::view::Sign;

/// Whether a type is one of the floating-point ones that views can be rounded from and to.
pub fn can_round(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F64 | Dtype::F32 | Dtype::F16 | Dtype::Bf16)
}

pub(super) fn apply_sign(dtype: Dtype, sign: Sign, bytes: &mut [u8]) {
    /// In the last byte of a little-endian float.
    const SIGN_BIT: u8 = 0x80;
    if sign == Sign::default() {
        return;
    }
    let width = (dtype.size().bits() as usize).div_ceil(8);
    for element in bytes.chunks_exact_mut(width) {
        match dtype {
            Dtype::C64 => {
                element[width / 2 - 1] ^= u8::from(sign.negated) * SIGN_BIT;
                element[width - 1] ^= u8::from(sign.negated != sign.conjugated) * SIGN_BIT;
            }
            _ if !sign.negated => {}
            _ if dtype.name().starts_with(['I', 'U']) => {
                let mut wide = [0; 8];
                wide[..width].copy_from_slice(element);
                let negated = u64::from_le_bytes(wide).wrapping_neg();
                element.copy_from_slice(&negated.to_le_bytes()[..width]);
            }
            _ => element[width - 1] ^= SIGN_BIT,
        }
    }
}

/// To f32 with the last bit set if anything was lost, so that rounding again to a narrower type
/// gives what one rounding would.
fn rounded_to_odd(wide: f64) -> f32 {
    let nearest = wide as f32;
    if f64::from(nearest) == wide || wide.is_nan() {
        return nearest;
    }
    let toward_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > wide.abs());
    f32::from_bits(toward_zero | 1)
}

fn map<const FROM: usize, const TO: usize>(
    from: &[u8],
    to: &mut [u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) {
    for (from, to) in from.as_chunks().0.iter().zip(to.as_chunks_mut().0) {
        *to = convert(*from);
    }
}

fn from_f32<const FROM: usize>(
    from: &[u8],
    to: &mut [u8],
    dtype: Dtype,
    read: impl Fn([u8; FROM]) -> f32,
) {
    match dtype {
        Dtype::F64 => map(from, to, |bytes| f64::from(read(bytes)).to_le_bytes()),
        Dtype::F32 => map(from, to, |bytes| read(bytes).to_le_bytes()),
        Dtype::F16 => map(from, to, |bytes| f16::from_f32(read(bytes)).to_le_bytes()),
        _ => map(from, to, |bytes| bf16::from_f32(read(bytes)).to_le_bytes()),
    }
}

/// Rounds to the nearest value, ties to even, between two different types that [`can_round`].
pub(super) fn round(stored: Dtype, from: &[u8], dtype: Dtype, to: &mut [u8]) {
    match stored {
        Dtype::F64 if dtype == Dtype::F32 => {
            from_f32(from, to, dtype, |bytes| f64::from_le_bytes(bytes) as f32)
        }
        Dtype::F64 => from_f32(from, to, dtype, |bytes| {
            rounded_to_odd(f64::from_le_bytes(bytes))
        }),
        Dtype::F32 => from_f32(from, to, dtype, f32::from_le_bytes),
        Dtype::F16 => from_f32(from, to, dtype, |bytes| f16::from_le_bytes(bytes).to_f32()),
        _ => from_f32(from, to, dtype, |bytes| bf16::from_le_bytes(bytes).to_f32()),
    }
}

/// The first finite value that [`round`] made infinite.
pub(super) fn overflow(stored: Dtype, from: &[u8], dtype: Dtype, to: &[u8]) -> Option<f64> {
    // Without an early exit, this is a few vector instructions.
    fn has<const WIDTH: usize>(bytes: &[u8], is_infinite: impl Fn([u8; WIDTH]) -> bool) -> bool {
        let elements = bytes.as_chunks().0.iter();
        elements.fold(false, |any, element| any | is_infinite(*element))
    }
    let has_infinity = match dtype {
        Dtype::F16 => has(to, |bytes| f16::from_le_bytes(bytes).is_infinite()),
        Dtype::Bf16 => has(to, |bytes| bf16::from_le_bytes(bytes).is_infinite()),
        Dtype::F32 => has(to, |bytes| f32::from_le_bytes(bytes).is_infinite()),
        _ => false,
    };
    if !has_infinity {
        return None;
    }
    let mut pairs = std::iter::zip(values(stored, from), values(dtype, to));
    pairs.find_map(|(before, after)| (before.is_finite() && after.is_infinite()).then_some(before))
}

fn values(dtype: Dtype, bytes: &[u8]) -> impl Iterator<Item = f64> {
    let elements = bytes.chunks_exact(dtype.size().bits() as usize / 8);
    elements.map(move |element| {
        let mut wide = [0; size_of::<f64>()];
        match dtype {
            Dtype::F64 => wide.copy_from_slice(element),
            _ => round(dtype, element, Dtype::F64, &mut wide),
        }
        f64::from_le_bytes(wide)
    })
}
