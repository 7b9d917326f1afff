//! The promised results, one element at a time. Elements are bit patterns in a `u64`.

use half::{bf16, f16};
use shardwright_det_pipeline::{DType, Op, Reduction};

/// Adds neighbours level by level, carrying an odd last item up unchanged.
pub fn tree<T: Clone>(items: &[T], add: &impl Fn(&T, &T) -> T) -> T {
    let mut level = items.to_vec();
    while level.len() > 1 {
        let pairs = level
            .chunks(2)
            .map(|pair| pair.get(1).map_or(pair[0].clone(), |b| add(&pair[0], b)));
        level = pairs.collect();
    }
    level.remove(0)
}

pub fn value(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F64 => f64::from_bits(bits),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F16 => f16::from_bits(bits as u16).to_f64(),
        _ => bf16::from_bits(bits as u16).to_f64(),
    }
}

/// The bits nearest to `x`, with the one promised NaN.
pub fn rounded(dtype: DType, x: f64) -> u64 {
    let infinity = match dtype {
        DType::F64 => {
            return if x.is_nan() {
                0x7ff8 << 48
            } else {
                x.to_bits()
            };
        }
        DType::F32 => {
            return if x.is_nan() {
                0x7fc0_0000
            } else {
                (x as f32).to_bits().into()
            };
        }
        DType::F16 if x.is_nan() => return 0x7e00,
        _ if x.is_nan() => return 0x7fc0,
        DType::F16 => 0x7c00,
        _ => 0x7f80,
    };
    // Search the ordered bit patterns, with infinity standing one step past the largest number.
    let at = |bits: u64| match bits == infinity {
        true => 2.0 * value(dtype, bits - 1) - value(dtype, bits - 2),
        false => value(dtype, bits),
    };
    let (mut below, mut above) = (0, infinity);
    while above - below > 1 {
        let middle = (below + above) / 2;
        if at(middle) <= x.abs() {
            below = middle
        } else {
            above = middle
        }
    }
    let tie = (at(below) + at(above)) / 2.0;
    let up = x.abs() > tie || (x.abs() == tie && below % 2 == 1);
    (if up { above } else { below }) | u64::from(x.is_sign_negative()) << 15
}

fn combine_floats(dtype: DType, op: Op, a: f64, b: f64) -> f64 {
    match op {
        // f64 has over twice the digits of the narrower types, so rounding twice is harmless.
        Op::Sum | Op::Mean => value(dtype, rounded(dtype, a + b)),
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Op::Min if a == b && a.is_sign_negative() => a,
        Op::Max if a == b && a.is_sign_positive() => a,
        Op::Min => {
            if a < b {
                a
            } else {
                b
            }
        }
        Op::Max => {
            if a > b {
                a
            } else {
                b
            }
        }
    }
}

fn combine_integers(dtype: DType, op: Op, a: u64, b: u64) -> u64 {
    let unused = 64 - 8 * dtype.size();
    let signed = dtype.name().starts_with('i');
    let key = |&x: &u64| {
        if signed {
            i128::from((x << unused) as i64)
        } else {
            x.into()
        }
    };
    match op {
        Op::Min => std::cmp::min_by_key(a, b, key),
        Op::Max => std::cmp::max_by_key(a, b, key),
        _ => a.wrapping_add(b) << unused >> unused,
    }
}

/// The reduction of `leaves`: a tree over groups of `group` leaves, each a tree.
pub fn reduce(reduction: Reduction, leaves: &[Vec<u64>], group: usize) -> Vec<u64> {
    fn two_levels<T: Clone>(items: &[T], group: usize, add: impl Fn(&T, &T) -> T) -> T {
        tree(
            &items
                .chunks(group)
                .map(|group| tree(group, &add))
                .collect::<Vec<_>>(),
            &add,
        )
    }
    let (dtype, op) = (reduction.dtype(), reduction.op());
    let element = |index: usize| {
        let bits: Vec<u64> = leaves.iter().map(|leaf| leaf[index]).collect();
        if !dtype.is_float() {
            return two_levels(&bits, group, |&a, &b| combine_integers(dtype, op, a, b));
        }
        let values: Vec<f64> = bits.iter().map(|&bits| value(dtype, bits)).collect();
        let sum = two_levels(&values, group, |&a, &b| {
            combine_floats(reduction.partial_dtype(), op, a, b)
        });
        rounded(
            dtype,
            if op == Op::Mean {
                sum / leaves.len() as f64
            } else {
                sum
            },
        )
    };
    (0..leaves[0].len()).map(element).collect()
}

/// Leaves of mixed magnitude, with signed zeros, subnormals, infinities and NaNs among them.
pub fn awkward_leaves(dtype: DType, leaves: usize, len: usize, mut seed: u64) -> Vec<Vec<u64>> {
    let mut random = move || {
        seed = seed
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (seed ^ seed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
    };
    let width = 8 * dtype.size();
    let mut element = |index: usize| {
        let (any, sign) = (random() >> (64 - width), random() >> 63 << (width - 1));
        match (index % 8, random() >> 58) {
            _ if !dtype.is_float() => any,
            (1, _) | (_, 0) => sign,
            (2, _) | (_, 1) => sign | any >> (width - 6),
            (3, 2..6) => sign | rounded(dtype, f64::INFINITY),
            (4, 2..4) => any | rounded(dtype, f64::NAN) | 1,
            (5, _) => any,
            (_, scale) => {
                sign | rounded(
                    dtype,
                    (random() >> 11) as f64 * 2f64.powi(scale as i32 / 4 - 61),
                )
            }
        }
    };
    (0..leaves)
        .map(|_| (0..len).map(&mut element).collect())
        .collect()
}

pub fn to_bytes(dtype: DType, elements: &[u64]) -> Vec<u8> {
    let bytes = |&bits: &u64| match dtype.size() {
        1 => vec![bits as u8],
        2 => (bits as u16).to_ne_bytes().to_vec(),
        4 => (bits as u32).to_ne_bytes().to_vec(),
        _ => bits.to_ne_bytes().to_vec(),
    };
    elements.iter().flat_map(bytes).collect()
}
