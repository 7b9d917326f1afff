//! The value of one element of any type, and the distance between two.

use crate::Dtype;

const F64_MANTISSA: u32 = 52;
const F64_BIAS: i32 = 1023;
const E8M0_BIAS: i32 = 127;

/// Element `index`. Types narrower than a byte fill each byte from its low bits.
pub(super) fn bits(dtype: Dtype, bytes: &[u8], index: u64) -> u64 {
    let width = u64::from(dtype.size().bits());
    let at = index as usize;
    match width {
        16 => return u16::from_le_bytes(bytes.as_chunks().0[at]).into(),
        32 => return u32::from_le_bytes(bytes.as_chunks().0[at]).into(),
        _ => {}
    }
    let (start, end) = (index * width, (index + 1) * width);
    let covering = bytes[(start / 8) as usize..end.div_ceil(8) as usize].iter();
    let word = covering.rfold(0, |word, &byte| word << 8 | u64::from(byte));
    word >> (start % 8) & (u64::MAX >> (64 - width))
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
        Dtype::F64 => (11, F64_MANTISSA, F64_BIAS),
        _ => return None,
    })
}

/// The magnitude's bits at infinity, for the types that have one.
fn infinity(dtype: Dtype) -> Option<u64> {
    let (exponent, mantissa, _) = float_format(dtype)?;
    let has_one = dtype == Dtype::F8E5M2 || dtype.size().bits() > 8;
    has_one.then(|| ((1 << exponent) - 1) << mantissa)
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
    u64::try_from(ordinal(dtype, a)?.abs_diff(ordinal(dtype, b)?)).ok()
}

/// The value of an element that is not complex. Only integers past 2^53 are rounded.
fn real(dtype: Dtype, bits: u64) -> f64 {
    match dtype {
        Dtype::F64 => return f64::from_bits(bits),
        Dtype::F32 => return f32::from_bits(bits as u32).into(),
        Dtype::Bf16 => return f32::from_bits((bits as u32) << 16).into(),
        _ => {}
    }
    let Some(ordinal) = ordinal(dtype, bits) else {
        return f64::NAN;
    };
    let power_of_two =
        |exponent: i32| f64::from_bits(((exponent + F64_BIAS) as u64) << F64_MANTISSA);
    match float_format(dtype) {
        None if dtype == Dtype::F8E8M0 => power_of_two(bits as i32 - E8M0_BIAS),
        None => ordinal as f64,
        Some((_, mantissa_bits, bias)) => {
            let (negative, magnitude) = sign_and_magnitude(dtype, bits);
            let exponent = (magnitude >> mantissa_bits) as i32;
            let fraction = magnitude & ((1 << mantissa_bits) - 1);
            let significand = fraction | u64::from(exponent > 0) << mantissa_bits;
            let value = if infinity(dtype) == Some(magnitude) {
                f64::INFINITY
            } else {
                significand as f64 * power_of_two(exponent.max(1) - bias - mantissa_bits as i32)
            };
            if negative { -value } else { value }
        }
    }
}

fn is_integer(dtype: Dtype) -> bool {
    float_format(dtype).is_none() && !matches!(dtype, Dtype::F8E8M0 | Dtype::C64)
}

/// `|a - b|` and `|b|`, for elements of any two types. Two NaNs are 0 apart, and so are equal
/// infinities; either is infinitely far from anything else.
pub(super) fn gap_and_size(dtypes: [Dtype; 2], a: u64, b: u64) -> (f64, f64) {
    let apart = |a: f64, b: f64| match (a - b).abs() {
        gap if !gap.is_nan() => gap,
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        _ => f64::INFINITY,
    };
    if dtypes.contains(&Dtype::C64) {
        let parts = |dtype, bits| match dtype {
            Dtype::C64 => complex_parts(bits).map(|part| real(Dtype::F32, part)),
            _ => [real(dtype, bits), 0.0],
        };
        let (a, b) = (parts(dtypes[0], a), parts(dtypes[1], b));
        return (apart(a[0], b[0]).hypot(apart(a[1], b[1])), b[0].hypot(b[1]));
    }
    let second = real(dtypes[1], b);
    if dtypes.into_iter().all(is_integer)
        && let (Some(a), Some(b)) = (ordinal(dtypes[0], a), ordinal(dtypes[1], b))
    {
        return (a.abs_diff(b) as f64, second.abs());
    }
    (apart(real(dtypes[0], a), second), second.abs())
}

pub(super) fn decimal(dtype: Dtype, bits: u64) -> String {
    let Some(ordinal) = ordinal(dtype, bits) else {
        return format!("NaN ({bits:#x})");
    };
    match dtype {
        Dtype::C64 => {
            let [real, imaginary] = complex_parts(bits).map(|part| decimal(Dtype::F32, part));
            format!("({real}, {imaginary})")
        }
        Dtype::F64 | Dtype::F8E8M0 => format!("{:?}", real(dtype, bits)),
        _ if is_integer(dtype) => ordinal.to_string(),
        _ => format!("{:?}", real(dtype, bits) as f32),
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
