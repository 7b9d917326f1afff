//! Comparing two checkpoints, bit for bit or within a tolerance, whatever their sharding.

mod element;
mod values;

use crate::error::Result;
use crate::{StateDict, TensorInfo, parallel};
pub use values::{Gap, Tolerance, ValueDifference};
use values::{are_comparable, compare};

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
    /// What differs among entries, settings and other files. No tolerance applies to them.
    pub entries: Vec<EntryDifference>,
    /// The config, tokenizer and card of one checkpoint, if the other is tensors alone.
    pub not_compared: Vec<String>,
}

impl Comparison {
    /// Whether nothing differs, or lies outside the tolerance.
    pub fn is_empty(&self) -> bool {
        self.differences.is_empty() && self.entries.is_empty()
    }
}

/// What an [`EntryDifference`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum EntryKind {
    /// A value that a trainer saved, such as a learning rate.
    Entry,
    /// A key of a config.
    Setting,
    /// A file beside the tensors.
    File,
}

/// Something that is not a tensor, and that differs between two checkpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryDifference {
    /// What it is.
    pub kind: EntryKind,
    /// Its name, and the keys and indexes that lead to the value within it.
    pub name: String,
    /// The value in the first checkpoint, much as Python prints it, if that has one.
    pub first: Option<String>,
    /// The value in the second.
    pub second: Option<String>,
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
        let compared = parallel::filter_map(&self.tensors, |ours, buffers| {
            let theirs = second.find(ours.info.name());
            let Some(theirs) = theirs.filter(|theirs| are_comparable(&ours.info, &theirs.info))
            else {
                progress(ours.info.bytes());
                return Ok(Some((ours.info.clone(), None)));
            };
            let sides = [(self, ours), (second, theirs)];
            let unequal = compare(sides, options.tolerance, buffers, &progress)?;
            Ok(unequal.map(|unequal| (ours.info.clone(), Some(unequal))))
        });
        self.sources.check_all_that_was_read()?;
        second.sources.check_all_that_was_read()?;

        let mut found = Comparison::default();
        for (ours, unequal) in compared? {
            let (gap, values) = unequal.unzip();
            let theirs = second.tensor(ours.name());
            let is_one_type = theirs.is_some_and(|theirs| theirs.dtype() == ours.dtype());
            let values_decide = is_one_type || options.tolerance.is_some();
            let difference = match (theirs, gap, values.flatten()) {
                (None, ..) => Difference::OnlyInFirst(ours),
                (.., Some(values)) if values_decide => Difference::Values(ours, values),
                (_, Some(gap), None) if values_decide => {
                    found.tolerated.push((ours, gap));
                    continue;
                }
                (Some(theirs), ..) => Difference::Description(ours, theirs.clone()),
            };
            found.differences.push((difference, gap));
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
}
