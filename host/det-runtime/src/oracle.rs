//! A plain, serial statement of the promised result, to check a run against.
//!
//! It uses no schedule and no SIMD kernel.

use shardwright_det_pipeline::arithmetic;

use crate::hash::mix;
use crate::{DType, Element, Error, Order, Reduce, bf16, f16};

/// The reduction of `leaves`. Only the HCCL order looks at `per_server`, the ranks in a server.
///
/// ```
/// use shardwright_det_runtime::{Op, oracle};
///
/// let big = 16_777_216f32;
/// assert_eq!(oracle::reduce(&[[big], [1.0], [1.0], [-big]], Op::Sum, 4)?, [1.0]);
/// # Ok::<(), shardwright_det_runtime::Error>(())
/// ```
///
/// # Errors
/// There is no leaf, they differ in length, or the type has no such reduction.
pub fn reduce<T: Element>(
    leaves: &[impl AsRef<[T]>],
    how: impl Into<Reduce>,
    per_server: u32,
) -> Result<Vec<T>, Error> {
    let how = how.into();
    let reduction = how.of(T::DTYPE)?;
    shardwright_det_pipeline::LeafRun::new(0..0, leaves.len() as u64)?;
    let mut result = leaves[0].as_ref().to_vec();
    for leaf in leaves {
        Error::check_length("leaf", leaf.as_ref().len(), result.len() as u64)?;
    }
    // Adds neighbours level by level, carrying an odd last item up unchanged.
    let tree = |sums: &mut [Vec<u8>]| {
        let levels = sums.len().next_power_of_two().ilog2();
        for stride in (0..levels).map(|level| 1 << level) {
            for pair in sums
                .chunks_mut(2 * stride)
                .filter(|pair| pair.len() > stride)
            {
                let (left, right) = pair.split_at_mut(stride);
                arithmetic::combine(reduction, &mut left[0], &right[0]);
            }
        }
        std::mem::take(&mut sums[0])
    };
    let group = if how.order == Order::Hccl {
        per_server.max(1) as usize
    } else {
        1
    };
    const TILE: usize = 4096;
    for (tile, target) in result.chunks_mut(TILE).enumerate() {
        let partial_sums = leaves.iter().map(|leaf| {
            let mut sum = vec![0; target.len() * reduction.partial_dtype().size() as usize];
            let rest = bytemuck::cast_slice(&leaf.as_ref()[tile * TILE..]);
            arithmetic::convert(reduction, &mut sum, rest);
            sum
        });
        let mut servers: Vec<_> = partial_sums
            .collect::<Vec<_>>()
            .chunks_mut(group)
            .map(tree)
            .collect();
        let target = bytemuck::cast_slice_mut(target);
        arithmetic::finish(reduction, leaves.len() as u64, target, &tree(&mut servers));
    }
    Ok(result)
}

/// A leaf of both signs and mixed magnitude, whose sum with others shows any change of order. It
/// depends on `seed` alone, on every machine and in every release.
pub fn sample_leaf<T: Element>(seed: u64, len: usize) -> Vec<T> {
    (0..len as u64)
        .map(|index| from_bits(ordinary_bits(T::DTYPE, random(seed, index))))
        .collect()
}

/// As [`sample_leaf`], with signed zeros, subnormals, infinities and NaNs among the floats.
pub fn awkward_leaf<T: Element>(seed: u64, len: usize) -> Vec<T> {
    let width = 8 * size_of::<T>();
    let element = |index: u64| {
        let random = random(seed, index);
        let any = random.rotate_left(17) >> (64 - width);
        let sign = (random & 1) << (width - 1);
        let infinity = float_bits(T::DTYPE, f32::INFINITY).unwrap_or(any);
        from_bits(match (index % 11, random >> 61) {
            (1, _) => sign,
            (3, _) => sign | any >> (width - 6),
            (5, 0) => sign | infinity,
            (7, 0) => any | infinity | 1,
            (9, _) => any,
            _ => ordinary_bits(T::DTYPE, random),
        })
    };
    (0..len as u64).map(element).collect()
}

/// SplitMix64.
fn random(seed: u64, index: u64) -> u64 {
    mix(mix(seed).wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn float_bits(dtype: DType, value: f32) -> Option<u64> {
    match dtype {
        DType::F64 => Some(f64::from(value).to_bits()),
        DType::F32 => Some(value.to_bits().into()),
        DType::F16 => Some(f16::from_f32(value).to_bits().into()),
        DType::Bf16 => Some(bf16::from_f32(value).to_bits().into()),
        _ => None,
    }
}

/// A float between 2^-10 and 2^6 with all its digits random, or any integer.
fn ordinary_bits(dtype: DType, random: u64) -> u64 {
    let exponent = 117 + (random >> 32 & 15) as u32;
    let value = f32::from_bits(random as u32 & 0x807f_ffff | exponent << 23);
    let low_digits = if dtype == DType::F64 { random >> 35 } else { 0 };
    float_bits(dtype, value).map_or(random, |bits| bits | low_digits)
}

fn from_bits<T: Element>(bits: u64) -> T {
    let bytes = bits.to_ne_bytes();
    let low = if cfg!(target_endian = "little") {
        0
    } else {
        8 - size_of::<T>()
    };
    bytemuck::pod_read_unaligned(&bytes[low..low + size_of::<T>()])
}
