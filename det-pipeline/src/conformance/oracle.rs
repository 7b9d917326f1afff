//! A plain, serial statement of the promised result, and values to try it on. It uses no schedule.

use alloc::vec;
use alloc::vec::Vec;

use crate::arithmetic::{self, Bf16, F16};
use crate::tree::check_leaf_count;
use crate::{Buffer, DType, Error, Reduction};

/// The reduction of `leaves`, which hold elements in the host's byte order: a tree over groups of `group` leaves, each
/// of which is a tree. The canonical order has groups of 1, and the HCCL order a group for each server.
///
/// ```
/// use shardwright_det_pipeline::conformance::oracle;
/// use shardwright_det_pipeline::{DType, Reduction};
///
/// let leaves = [16_777_216.0, 1.0, 1.0, -16_777_216.0].map(f32::to_ne_bytes);
/// assert_eq!(oracle::reduce(Reduction::sum(DType::F32), &leaves, 1)?, 1f32.to_ne_bytes());
/// # Ok::<(), shardwright_det_pipeline::Error>(())
/// ```
///
/// # Errors
/// There is no leaf, or they are not all the same whole number of elements.
pub fn reduce(
    reduction: Reduction,
    leaves: &[impl AsRef<[u8]>],
    group: usize,
) -> Result<Vec<u8>, Error> {
    /// So many elements are added at a time, which bounds the memory.
    const TILE: usize = 4096;
    check_leaf_count(leaves.len() as u64)?;
    let size = reduction.dtype().size() as usize;
    let bytes = leaves[0].as_ref().len() / size * size;
    for leaf in leaves {
        Error::check_size(Buffer::Input(0), leaf.as_ref().len() as u64, bytes as u64)?;
    }
    let mut result = vec![0; bytes];
    for (tile, target) in result.chunks_mut(TILE * size).enumerate() {
        let parts = leaves
            .iter()
            .map(|leaf| &leaf.as_ref()[tile * TILE * size..][..target.len()]);
        let parts = Vec::from_iter(parts);
        let groups = parts.chunks(group.max(1));
        let sums = groups.map(|leaves| partial_sum(reduction, leaves));
        let sum = tree(reduction, sums.collect());
        arithmetic::finish(reduction, leaves.len() as u64, target, &sum);
    }
    Ok(result)
}

/// The tree over one or more leaves, in the partial type.
pub(super) fn partial_sum(reduction: Reduction, leaves: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let widening = (reduction.partial_dtype().size() / reduction.dtype().size()) as usize;
    let convert = |leaf: &[u8]| {
        let mut sum = vec![0; leaf.len() * widening];
        arithmetic::convert(reduction, &mut sum, leaf);
        sum
    };
    let sums = leaves.iter().map(|leaf| convert(leaf.as_ref()));
    tree(reduction, sums.collect())
}

/// Adds neighbours level by level, carrying an odd last item up unchanged.
fn tree(reduction: Reduction, mut sums: Vec<Vec<u8>>) -> Vec<u8> {
    let levels = sums.len().next_power_of_two().ilog2();
    for stride in (0..levels).map(|level| 1 << level) {
        let pairs = sums.chunks_mut(2 * stride);
        for pair in pairs.filter(|pair| pair.len() > stride) {
            let (left, right) = pair.split_at_mut(stride);
            arithmetic::combine(reduction, &mut left[0], &right[0]);
        }
    }
    sums.swap_remove(0)
}

/// Element `index` of a leaf whose sum with others shows any change of order: a float between 2^-10 and 2^6 of either
/// sign with all its digits random, or any integer. It is the same on every machine and in every release.
pub fn sample_bits(dtype: DType, seed: u64, index: u64) -> u64 {
    let random = random(seed, index);
    let exponent = 117 + (random >> 32 & 15) as u32;
    let value = f32::from_bits(random as u32 & 0x807f_ffff | exponent << 23);
    let low_digits = if dtype == DType::F64 { random >> 35 } else { 0 };
    let any = random & u64::MAX >> (64 - 8 * dtype.size());
    float_bits(dtype, value).map_or(any, |bits| bits | low_digits)
}

/// As [`sample_bits`], with signed zeros, subnormals, infinities and NaNs among the floats.
pub fn special_bits(dtype: DType, seed: u64, index: u64) -> u64 {
    let width = 8 * dtype.size();
    let random = random(seed, index);
    let any = random.rotate_left(17) >> (64 - width);
    let sign = (random & 1) << (width - 1);
    let infinity = float_bits(dtype, f32::INFINITY).unwrap_or(any);
    match (index % 11, random >> 61) {
        (1, _) => sign,
        (3, _) => sign | any >> (width - 6),
        (5, 0) => sign | infinity,
        (7, 0) => any | infinity | 1,
        (9, _) => any,
        _ => sample_bits(dtype, seed, index),
    }
}

/// As [`special_bits`], with places where all leaves are −0, and where their sum overflows.
pub(super) fn awkward_bits(dtype: DType, seed: u64, index: u64) -> u64 {
    let sign = 1 << (8 * dtype.size() - 1);
    let random = random(seed, index);
    match (index % 33, float_bits(dtype, f32::INFINITY)) {
        (2, Some(_)) => sign,
        (4, Some(infinity)) => (infinity - 1 - random % 64) | random.rotate_left(17) & sign,
        _ => special_bits(dtype, seed, index),
    }
}

/// SplitMix64.
pub(super) fn random(seed: u64, index: u64) -> u64 {
    let mix = |word: u64| {
        let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        word ^ word >> 31
    };
    let step = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mix(mix(seed).wrapping_add(step))
}

fn float_bits(dtype: DType, value: f32) -> Option<u64> {
    match dtype {
        DType::F64 => Some(f64::from(value).to_bits()),
        DType::F32 => Some(value.to_bits().into()),
        DType::F16 => Some(F16::from_f32(value).0.into()),
        DType::Bf16 => Some(Bf16::from_f32(value).0.into()),
        _ => None,
    }
}

pub(super) fn push_bits(bytes: &mut Vec<u8>, dtype: DType, bits: u64) {
    match dtype.size() {
        1 => bytes.push(bits as u8),
        2 => bytes.extend((bits as u16).to_ne_bytes()),
        4 => bytes.extend((bits as u32).to_ne_bytes()),
        _ => bytes.extend(bits.to_ne_bytes()),
    }
}

pub(super) fn to_bits(element: &[u8]) -> u64 {
    let append = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
    if cfg!(target_endian = "big") {
        element.iter().fold(0, append)
    } else {
        element.iter().rev().fold(0, append)
    }
}
