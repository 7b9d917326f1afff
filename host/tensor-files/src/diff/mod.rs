//! Comparing two checkpoints, bit for bit or within a tolerance, whatever their sharding.

mod element;
mod values;

use crate::error::Result;
use crate::state_dict::{Buffers, Tensor};
use crate::{StateDict, TensorInfo, parallel};
pub use values::{Gap, Tolerance};

/// How to compare two checkpoints.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DiffOptions {
    /// With a tolerance, values are compared, even across types. Without one, bits and types are.
    pub tolerance: Option<Tolerance>,
}

/// What comparing two checkpoints found.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The worst first: tensors whose values cannot be compared, and then by [`Gap::max_abs`].
    pub differences: Vec<(Difference, Option<Gap>)>,
    /// The tensors that differ in bits or type but are within the tolerance, the worst first.
    pub tolerated: Vec<(TensorInfo, Gap)>,
    /// What differs among the values that are not tensors. No tolerance applies to them.
    pub entries: Vec<EntryDifference>,
    /// What only one checkpoint can hold, and so was not compared.
    pub notes: Vec<String>,
}

impl Comparison {
    /// Whether nothing differs, or lies outside the tolerance.
    pub fn is_empty(&self) -> bool {
        self.differences.is_empty() && self.entries.is_empty()
    }
}

/// A value that is not a tensor, such as a learning rate, and that differs between two checkpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryDifference {
    /// The entry's name, and the keys and indexes that lead to the value within it.
    pub name: String,
    /// The value in the first checkpoint, much as Python prints it, if that has one.
    pub first: Option<String>,
    /// The value in the second.
    pub second: Option<String>,
}

/// What one tensor adds to a [`Comparison`].
enum Finding {
    Different(Difference, Option<Gap>),
    Tolerated(TensorInfo, Gap),
}

/// How one tensor differs between two checkpoints.
#[derive(Clone, Debug, PartialEq)]
pub enum Difference {
    /// Only the first checkpoint has it.
    OnlyInFirst(TensorInfo),
    /// Only the second has it.
    OnlyInSecond(TensorInfo),
    /// Its type or shape in the first and in the second.
    Description(TensorInfo, TensorInfo),
    /// Some of its elements have other bits, or lie outside the tolerance.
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

impl StateDict {
    /// Compares the tensors alone. Threads call `progress` with the bytes of this one done since their last call.
    ///
    /// # Errors
    /// If copies within either disagree, either changes meanwhile, or a read fails.
    pub fn compare_tensors(
        &self,
        second: &Self,
        options: &DiffOptions,
        progress: impl Fn(u64) + Sync,
    ) -> Result<Comparison> {
        self.verify_replicas()?;
        second.verify_replicas()?;
        let findings = parallel::filter_map(&self.tensors, |ours, buffers| {
            self.compare_tensor(ours, second, options, buffers, &progress)
        });
        self.sources.check_unchanged()?;
        second.sources.check_unchanged()?;

        let mut found = Comparison::default();
        for finding in findings? {
            match finding {
                Finding::Different(difference, gap) => found.differences.push((difference, gap)),
                Finding::Tolerated(tensor, gap) => found.tolerated.push((tensor, gap)),
            }
        }
        for theirs in second.tensors() {
            if self.find(theirs.name()).is_none() {
                let difference = Difference::OnlyInSecond(theirs.clone());
                found.differences.push((difference, None));
            }
        }
        found.differences.sort_by(|a, b| {
            let by_gap = match (a.1, b.1) {
                (Some(a), Some(b)) => a.worst_first(b),
                (a, b) => a.is_some().cmp(&b.is_some()),
            };
            by_gap.then_with(|| a.0.tensor().cmp(b.0.tensor()))
        });
        found.tolerated.sort_by(|a, b| a.1.worst_first(b.1));
        Ok(found)
    }

    fn compare_tensor(
        &self,
        ours: &Tensor,
        second: &Self,
        options: &DiffOptions,
        buffers: &mut Buffers,
        progress: &impl Fn(u64),
    ) -> Result<Option<Finding>> {
        let info = ours.info.clone();
        let Some(theirs) = second.find(info.name()) else {
            progress(info.bytes());
            let difference = Difference::OnlyInFirst(info);
            return Ok(Some(Finding::Different(difference, None)));
        };
        let described = Difference::Description(info.clone(), theirs.info.clone());
        if !values::are_comparable(&info, &theirs.info) {
            progress(info.bytes());
            return Ok(Some(Finding::Different(described, None)));
        }
        let sides = [(self, ours), (second, theirs)];
        let found = values::compare(sides, options.tolerance, buffers, progress)?;
        Ok(found.map(|(gap, values)| match values {
            _ if options.tolerance.is_none() && info.dtype() != theirs.info.dtype() => {
                Finding::Different(described, Some(gap))
            }
            Some(values) => Finding::Different(Difference::Values(info, values), Some(gap)),
            None => Finding::Tolerated(info, gap),
        }))
    }
}
