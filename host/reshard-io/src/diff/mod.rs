//! Comparing two checkpoints bit for bit, whatever their sharding.

mod element;

use crate::checkpoint::{Buffers, Tensor};
use crate::chunks::Chunks;
use crate::error::Result;
use crate::{Checkpoint, TensorInfo, parallel};

/// How one tensor differs between two checkpoints.
#[derive(Clone, Debug, PartialEq)]
pub enum Difference {
    /// Only the first checkpoint has it.
    OnlyInFirst(TensorInfo),
    /// Only the second has it.
    OnlyInSecond(TensorInfo),
    /// Its type or shape in the first and in the second.
    Description(TensorInfo, TensorInfo),
    /// Some of its elements have other bits.
    Values(TensorInfo, ValueDifference),
}

impl Difference {
    /// The tensor's name.
    pub fn tensor(&self) -> &str {
        let (Self::OnlyInFirst(info)
        | Self::OnlyInSecond(info)
        | Self::Description(info, _)
        | Self::Values(info, _)) = self;
        info.name()
    }
}

/// Where and how far the elements of a tensor differ.
///
/// A distance counts the representable values from one to the other (units in the last place), so
/// for integers it is their difference, and from -0 to +0 it is 0. A NaN has none.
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

impl Checkpoint {
    /// The tensors that differ from `second`'s, sorted by name. Threads call `progress` with the
    /// bytes of this checkpoint done since their last call.
    ///
    /// # Errors
    /// If copies within either checkpoint disagree, or a read fails.
    pub fn diff(&self, second: &Self, progress: impl Fn(u64) + Sync) -> Result<Vec<Difference>> {
        self.verify_replicas()?;
        second.verify_replicas()?;
        let mut differences = parallel::filter_map(&self.tensors, |ours, buffers| {
            let info = || ours.info.clone();
            let difference = match second.find(ours.info.name()) {
                None => Difference::OnlyInFirst(info()),
                Some(theirs) if theirs.info != ours.info => {
                    Difference::Description(info(), theirs.info.clone())
                }
                Some(theirs) => {
                    let values = compare([(self, ours), (second, theirs)], buffers, &progress)?;
                    return Ok(values.map(|values| Difference::Values(info(), values)));
                }
            };
            progress(ours.info.bytes());
            Ok(Some(difference))
        })?;
        let extra = second
            .tensors()
            .filter(|theirs| self.find(theirs.name()).is_none());
        differences.extend(extra.cloned().map(Difference::OnlyInSecond));
        differences.sort_by(|a, b| a.tensor().cmp(b.tensor()));
        Ok(differences)
    }
}

fn compare(
    sides: [(&Checkpoint, &Tensor); 2],
    buffers: &mut Buffers,
    progress: impl Fn(u64),
) -> Result<Option<ValueDifference>> {
    let [(first, ours), (second, theirs)] = sides;
    let (dtype, shape) = (ours.info.dtype, ours.info.shape);
    let (mut found, mut before) = (None, 0);
    for chunk in Chunks::new(shape, dtype).iter() {
        let a = first.read_chunk(ours, &chunk, &mut buffers.first, &mut buffers.scratch)?;
        let b = second.read_chunk(theirs, &chunk, &mut buffers.second, &mut buffers.scratch)?;
        let elements = chunk.region.size().elements();
        for at in 0..if a == b { 0 } else { elements } {
            let (a, b) = (element::bits(dtype, a, at), element::bits(dtype, b, at));
            if a != b {
                let ulps = element::distance(dtype, a, b);
                let found = found.get_or_insert_with(|| ValueDifference {
                    index: unravel(before + at, &shape),
                    first: element::decimal(dtype, a),
                    second: element::decimal(dtype, b),
                    ulps,
                    max_ulps: None,
                    elements: 0,
                });
                found.max_ulps = found.max_ulps.max(ulps);
                found.elements += 1;
            }
        }
        before += elements;
        progress(chunk.bytes as u64);
    }
    Ok(found)
}

fn unravel(mut number: u64, shape: &[u64]) -> Vec<u64> {
    let mut index = shape.to_vec();
    for len in index.iter_mut().rev() {
        (number, *len) = (number / *len, number % *len);
    }
    index
}
