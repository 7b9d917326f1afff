//! A lowered schedule in the fewest steps, for an executor that can add many sources in one launch.
//!
//! The exchanges, the buffers and the bits are those of [`lowered`](crate::lowered). Each tree is one step, which also
//! widens its operands and writes the result. All steps run in their order, as on one stream.
//!
//! ```
//! use shardwright_det_pipeline::{DType, Job, Reduction, Shape};
//!
//! // One token of a model that is 4,096 wide, on eight devices.
//! let sum = Reduction::sum(DType::Bf16).accumulate_in_f32()?;
//! let schedule = Job::all_reduce(Shape::new(1, 8)?, sum, 4096).lower()?;
//! let (rank, stages) = (schedule.rank(0)?, 0..schedule.stage_count());
//! assert_eq!(stages.clone().flat_map(|stage| rank.stage(stage)).count(), 18);
//! assert_eq!(stages.flat_map(|stage| rank.fused_stage(stage, 64)).count(), 3);
//! # Ok::<(), shardwright_det_pipeline::Error>(())
//! ```

use crate::Region;
use crate::algorithm::{Route, Sum};
use crate::lowered::{Action, Additions, Batch, RankLowered};
use crate::schedule;

pub use crate::schedule::Operand;

/// One step of a rank. `B` lists the transfers of an exchange, and `O` the operands of a tree.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(
    feature = "serde",
    serde(rename_all = "lowercase", deny_unknown_fields)
)]
pub enum Step<B, O> {
    /// One batch of transfers, with at most one send and one receive for each peer.
    Exchange(B),
    /// `target = source`. The two never overlap.
    Copy {
        /// What is read.
        source: Region,
        /// What is written.
        target: Region,
    },
    /// Computes a tree: [converts](crate::arithmetic::convert) each operand that is not of the partial type, and
    /// [combines](crate::arithmetic::combine) them.
    Reduce {
        /// Where the result goes. It may be exactly one of the operands, and overlaps none in any other way.
        target: Region,
        /// The tree. Its operands are the rank's own, and have one type and the target's length.
        operands: O,
        /// Whether this is the result, to be [finished](crate::arithmetic::finish) into the target's type.
        finish: bool,
    },
}

/// The operands of one tree, found as they are asked for.
#[derive(Clone, Debug)]
pub struct Operands<'s> {
    tree: Option<schedule::Operands<'s>>,
    /// The operands of one step of a tree that was too large.
    few: [Option<Operand>; 2],
}

impl Operands<'_> {
    /// The most values that are ever on the stack.
    pub const MAX_DEPTH: usize = schedule::Operands::MAX_DEPTH;
}

impl Iterator for Operands<'_> {
    type Item = Operand;

    fn next(&mut self) -> Option<Operand> {
        match &mut self.tree {
            Some(tree) => tree.next(),
            None => self.few.iter_mut().find_map(Option::take),
        }
    }
}

impl<'s> RankLowered<'s> {
    /// The [fused](crate::fused) steps of one stage; none past the last. Use these for all stages or for none.
    ///
    /// A tree of more than `most_operands` comes as several steps, of one or two operands each.
    pub fn fused_stage(
        &self,
        index: u64,
        most_operands: usize,
    ) -> impl Iterator<Item = Step<Batch<'s>, Operands<'s>>> + use<'s> {
        let Self { algorithm, me } = *self;
        let stage = algorithm.stage(index);
        let copies = algorithm
            .copies(stage, me)
            .map(|Route { source, target }| Step::Copy { source, target });
        let trees = algorithm.fused_sums(stage, me).flat_map(move |sum| {
            let count = schedule::Operands::new(sum.clone()).count();
            // A lone partial sum may need no more than a copy, or nothing.
            let is_whole = count <= most_operands && (count > 1 || sum.is_total);
            let in_parts = (!is_whole).then(|| Additions::new(sum.clone()));
            let parts = in_parts.into_iter().flatten();
            let whole = is_whole.then(|| whole_tree(sum));
            parts
                .map(move |step| one_addition(me.rank, step.action))
                .chain(whole)
        });
        let exchanges = self.batches(stage).map(Step::Exchange);
        exchanges.chain(copies).chain(trees)
    }
}

fn whole_tree(sum: Sum<'_>) -> Step<Batch<'_>, Operands<'_>> {
    Step::Reduce {
        // Later steps look for a partial sum where two-operand steps would have left it.
        target: if sum.is_total {
            sum.target()
        } else {
            sum.term(0).slot
        },
        finish: sum.is_total,
        operands: Operands {
            tree: Some(schedule::Operands::new(sum)),
            few: [None; 2],
        },
    }
}

fn one_addition<'s>(rank: u32, action: Action<Batch<'s>>) -> Step<Batch<'s>, Operands<'s>> {
    let operand = |region, merges| {
        Some(Operand {
            rank,
            region,
            merges,
        })
    };
    let reduce = |target, few, finish| Step::Reduce {
        target,
        operands: Operands { tree: None, few },
        finish,
    };
    match action {
        Action::Exchange(batch) => Step::Exchange(batch),
        Action::Copy { source, target } => Step::Copy { source, target },
        Action::Combine { source, target } => {
            reduce(target, [operand(target, 0), operand(source, 1)], false)
        }
        Action::Convert { source, target } => reduce(target, [operand(source, 0), None], false),
        Action::Finish { source, target, .. } => reduce(target, [operand(source, 0), None], true),
    }
}
