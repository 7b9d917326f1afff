//! The value of one element of any type, and the distance between two.

use crate::Dtype;

/// Element `index`. Types narrower than a byte fill each byte from its low bits.
pub(super) fn bits(dtype: Dtype, bytes: &[u8], index: u64) -> u64 {
    let width = u64::from(dtype.size().bits());
    let (start, end) = (index * width, (index + 1) * width);
    let covering = bytes[(start / 8) as usize..end.div_ceil(8) as usize]
        .iter()
        .rev();
    covering.fold(0, |bits, &byte| bits << 8 | u64::from(byte)) >> (start % 8)
        & (u64::MAX >> (64 - width))
}

/// The exponent bits, mantissa bits and bias of a float with a sign bit.
fn float_format(dtype: Dtype) -> Option<(u32, u32, i32)> {
    Some(match dtype {
        Dtype::F4 => (2, 1, 1),
        Dtype::F6E2M3 => (2, 3, 1),
        Dtype::F6E3M2 => (3, 2, 3),
        Dtype::F8E4M3 => (4, 3, 7),
        Dtype::F8E4M3Fnuz => (4, 3, 8),
        Dtype::F8E5M2 => (5, 2, 15),
        Dtype::F8E5M2Fnuz => (5, 2, 16),
        Dtype::F16 => (5, 10, 15),
        Dtype::Bf16 => (8, 7, 127),
        Dtype::F32 => (8, 23, 127),
        Dtype::F64 => (11, 52, 1023),
        _ => return None,
    })
}

/// The magnitude's bits at infinity, for the types that have one.
fn infinity(dtype: Dtype) -> Option<u64> {
    let (exponent, mantissa, _) = float_format(dtype)?;
    matches!(
        dtype,
        Dtype::F8E5M2 | Dtype::F16 | Dtype::Bf16 | Dtype::F32 | Dtype::F64
    )
    .then(|| ((1 << exponent) - 1) << mantissa)
}

fn sign_and_magnitude(dtype: Dtype, bits: u64) -> (bool, u64) {
    let sign = 1 << (dtype.size().bits() - 1);
    (bits & sign != 0, bits & !sign)
}

/// The element's place among its type's values, counted from zero; `None` for a NaN.
fn ordinal(dtype: Dtype, bits: u64) -> Option<i128> {
    let (negative, magnitude) = sign_and_magnitude(dtype, bits);
    match dtype {
        Dtype::F8E8M0 if bits == 0xff => None,
        Dtype::F8E4M3 if magnitude == 0x7f => None,
        Dtype::F8E4M3Fnuz | Dtype::F8E5M2Fnuz if bits == 0x80 => None,
        _ if infinity(dtype).is_some_and(|infinity| magnitude > infinity) => None,
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 if negative => {
            Some(i128::from(bits) - (1 << dtype.size().bits()))
        }
        _ if negative && float_format(dtype).is_some() => Some(-i128::from(magnitude)),
        _ => Some(bits.into()),
    }
}

fn complex_parts(bits: u64) -> [u64; 2] {
    [bits & u64::from(u32::MAX), bits >> 32]
}

pub(super) fn distance(dtype: Dtype, a: u64, b: u64) -> Option<u64> {
    if dtype == Dtype::C64 {
        let (a, b) = (complex_parts(a), complex_parts(b));
        return Some(distance(Dtype::F32, a[0], b[0])?.max(distance(Dtype::F32, a[1], b[1])?));
    }
    ordinal(dtype, a)?
        .abs_diff(ordinal(dtype, b)?)
        .try_into()
        .ok()
}

pub(super) fn decimal(dtype: Dtype, bits: u64) -> String {
    let Some(ordinal) = ordinal(dtype, bits) else {
        return format!("NaN ({bits:#x})");
    };
    match (dtype, float_format(dtype)) {
        (Dtype::C64, _) => {
            let [real, imaginary] = complex_parts(bits).map(|part| decimal(Dtype::F32, part));
            format!("({real}, {imaginary})")
        }
        (Dtype::F64, _) => format!("{:?}", f64::from_bits(bits)),
        (Dtype::F8E8M0, _) => format!("{:?}", 2f64.powi(bits as i32 - 127)),
        (_, Some((_, mantissa_bits, bias))) => {
            let (negative, magnitude) = sign_and_magnitude(dtype, bits);
            let (exponent, fraction) = (
                (magnitude >> mantissa_bits) as i32,
                magnitude & ((1 << mantissa_bits) - 1),
            );
            let significand = fraction | u64::from(exponent > 0) << mantissa_bits;
            let finite =
                significand as f64 * 2f64.powi(exponent.max(1) - bias - mantissa_bits as i32);
            let value = if infinity(dtype) == Some(magnitude) {
                f32::INFINITY
            } else {
                finite as f32
            };
            format!("{:?}", if negative { -value } else { value })
        }
        _ => ordinal.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_match_the_published_limits_of_each_format() {
        let known = [
            (Dtype::F4, 0b1111, "-6.0"),
            (Dtype::F6E2M3, 0b01_1111, "7.5"),
            (Dtype::F6E3M2, 0b01_1111, "28.0"),
            (Dtype::F8E4M3, 0x7e, "448.0"),
            (Dtype::F8E4M3, 0xff, "NaN (0xff)"),
            (Dtype::F8E4M3Fnuz, 0x7f, "240.0"),
            (Dtype::F8E5M2, 0x7b, "57344.0"),
            (Dtype::F8E5M2, 0xfc, "-inf"),
            (Dtype::F8E5M2Fnuz, 0x80, "NaN (0x80)"),
            (Dtype::F8E8M0, 128, "2.0"),
            (Dtype::F16, 0x7bff, "65504.0"),
            (Dtype::Bf16, 0x3f81, "1.0078125"),
            (Dtype::F32, 1, "1e-45"),
            (Dtype::C64, 0xc000_0000_3f80_0000, "(1.0, -2.0)"),
            (Dtype::I16, 0xfffe, "-2"),
        ];
        for (dtype, bits, text) in known {
            assert_eq!(decimal(dtype, bits), text);
        }
    }

    #[test]
    fn distances_cross_zero_and_span_the_whole_type() {
        assert_eq!(distance(Dtype::F32, 0x8000_0001, 2), Some(3));
        assert_eq!(distance(Dtype::F16, 0x8000, 0), Some(0));
        assert_eq!(distance(Dtype::Bf16, 0x7fc0, 0), None);
        assert_eq!(
            distance(Dtype::I64, i64::MIN as u64, i64::MAX as u64),
            Some(u64::MAX)
        );
        assert_eq!(
            [0, 1, 2, 3].map(|at| bits(Dtype::F6E2M3, &[0x81, 0x30, 0x10], at)),
            [1, 2, 3, 4]
        );
    }
}
