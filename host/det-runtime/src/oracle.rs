//! The [oracle] of the promised result on typed slices, to check a run against.
//!
//! It uses no schedule and no SIMD kernel.

use shardwright_det_pipeline::conformance::oracle;

use crate::{Element, Error, Order, Reduce};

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
    let len = leaves.first().map_or(0, |leaf| leaf.as_ref().len());
    for leaf in leaves {
        Error::check_length("leaf", leaf.as_ref().len(), len as u64)?;
    }
    let group = if how.order == Order::Hccl {
        per_server.max(1) as usize
    } else {
        1
    };
    let bytes = leaves
        .iter()
        .map(|leaf| bytemuck::cast_slice(leaf.as_ref()));
    let result = oracle::reduce(reduction, &Vec::<&[u8]>::from_iter(bytes), group)?;
    Ok(bytemuck::pod_collect_to_vec(&result))
}

/// A leaf of both signs and mixed magnitude, whose sum with others shows any change of order. It
/// depends on `seed` alone, on every machine and in every release.
pub fn sample_leaf<T: Element>(seed: u64, len: usize) -> Vec<T> {
    (0..len as u64)
        .map(|index| from_bits(oracle::sample_bits(T::DTYPE, seed, index)))
        .collect()
}

/// As [`sample_leaf`], with signed zeros, subnormals, infinities and NaNs among the floats.
pub fn awkward_leaf<T: Element>(seed: u64, len: usize) -> Vec<T> {
    (0..len as u64)
        .map(|index| from_bits(oracle::special_bits(T::DTYPE, seed, index)))
        .collect()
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
