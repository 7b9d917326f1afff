//! Comparing the elements of two tensors of one shape.

use std::cmp::Ordering;

use super::element;
use crate::chunks::{CHUNK_BYTES, Chunks};
use crate::error::{Error, Result};
use crate::state_dict::{Buffers, Tensor};
use crate::{StateDict, TensorInfo};

/// How far a value `a` may be from the second checkpoint's `b`: `|a - b| <= absolute + relative * |b|`,
/// as in `torch.allclose`. Two NaNs are equal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    absolute: f64,
    relative: f64,
}

impl Tolerance {
    /// With both at 0, values must be equal, though their types and signs of zero may differ.
    ///
    /// # Errors
    /// If either is negative or not finite.
    pub fn new(absolute: f64, relative: f64) -> Result<Self> {
        for (name, value) in [("absolute", absolute), ("relative", relative)] {
            if !(value.is_finite() && value >= 0.0) {
                return Err(Error::options(format!(
                    "the {name} tolerance is {value}, and must be a finite number, 0 or more"
                )));
            }
        }
        Ok(Self { absolute, relative })
    }

    fn allows(self, gap: f64, size: f64) -> bool {
        gap == 0.0 || (gap.is_finite() && gap <= self.absolute + self.relative * size)
    }
}

/// How far apart the values of two tensors are. A NaN or an infinity on one side alone makes both
/// figures infinite.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Gap {
    /// The greatest `|a - b|`.
    pub max_abs: f64,
    /// The greatest `|a - b| / |b|`, with `b` from the second checkpoint; infinite if that is 0.
    pub max_rel: f64,
}

impl Gap {
    fn widen(&mut self, gap: f64, size: f64) {
        if gap > 0.0 {
            self.max_abs = self.max_abs.max(gap);
            let relative = if gap.is_finite() { gap / size } else { gap };
            self.max_rel = self.max_rel.max(relative);
        }
    }

    pub(super) fn worst_first(self, other: Self) -> Ordering {
        let by_size = other.max_abs.total_cmp(&self.max_abs);
        by_size.then(other.max_rel.total_cmp(&self.max_rel))
    }
}

/// Where and how far the elements of a tensor differ.
///
/// A distance counts the representable values from one to the other (units in the last place), so
/// for integers it is their difference, and from -0 to +0 it is 0. A NaN has none, and neither
/// have values of two types. Under a tolerance, only the elements outside it count as differing.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct ValueDifference {
    /// The first differing element, in row-major order.
    pub index: Vec<u64>,
    /// Its value in the first checkpoint, in decimal.
    pub first: String,
    /// Its value in the second.
    pub second: String,
    /// The distance between those two.
    pub ulps: Option<u64>,
    /// The greatest distance in the tensor.
    pub max_ulps: Option<u64>,
    /// How many elements differ.
    pub elements: u64,
}

/// Types narrower than a byte are compared only with themselves, since their rows need not end
/// where another type's do.
pub(super) fn are_comparable(first: &TensorInfo, second: &TensorInfo) -> bool {
    let has_whole_bytes = |info: &TensorInfo| info.dtype().size().bits() >= 8;
    first.dims() == second.dims()
        && (first.dtype() == second.dtype() || (has_whole_bytes(first) && has_whole_bytes(second)))
}

/// `None` if the tensors have the same type and bits. Otherwise their gap, and the elements that
/// differ by more than the tolerance.
pub(super) fn compare(
    sides: [(&StateDict, &Tensor); 2],
    tolerance: Option<Tolerance>,
    buffers: &mut Buffers,
    progress: impl Fn(u64),
) -> Result<Option<(Gap, Option<ValueDifference>)>> {
    let [(first, ours), (second, theirs)] = sides;
    let dtypes = [ours.info.dtype(), theirs.info.dtype()];
    let is_one_type = dtypes[0] == dtypes[1];
    let wider = std::cmp::max_by_key(dtypes[0], dtypes[1], |dtype| dtype.size().bits());
    let mut gap = (!is_one_type).then(Gap::default);
    let mut found = None;
    let mut before = 0;
    for chunk in Chunks::new(ours.region(), wider, CHUNK_BYTES).iter() {
        let elements = chunk.size().elements();
        let a = first.read_chunk(ours, &chunk, &mut buffers.first, &mut buffers.scratch)?;
        let b = second.read_chunk(theirs, &chunk, &mut buffers.second, &mut buffers.scratch)?;
        let suspects = if is_one_type && a == b { 0 } else { elements };
        for at in 0..suspects {
            let a = element::bits(dtypes[0], a, at);
            let b = element::bits(dtypes[1], b, at);
            if is_one_type && a == b {
                continue;
            }
            let (apart, size) = element::gap_and_size(dtypes, a, b);
            gap.get_or_insert_default().widen(apart, size);
            if tolerance.is_some_and(|tolerance| tolerance.allows(apart, size)) {
                continue;
            }
            let ulps = is_one_type.then(|| element::distance(wider, a, b));
            let ulps = ulps.flatten();
            let found = found.get_or_insert_with(|| ValueDifference {
                index: unravel(before + at, &ours.info.dims()),
                first: element::decimal(dtypes[0], a),
                second: element::decimal(dtypes[1], b),
                ulps,
                max_ulps: None,
                elements: 0,
            });
            found.max_ulps = found.max_ulps.max(ulps);
            found.elements += 1;
        }
        before += elements;
        progress(a.len() as u64);
    }
    Ok(gap.map(|gap| (gap, found)))
}

fn unravel(mut number: u64, shape: &[u64]) -> Vec<u64> {
    let mut index = shape.to_vec();
    for len in index.iter_mut().rev() {
        (number, *len) = (number / *len, number % *len);
    }
    index
}
