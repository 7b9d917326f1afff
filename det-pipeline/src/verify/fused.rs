//! Verifying fused steps, by spelling each tree out as two-operand steps in memory past the scratch.

use alloc::vec;
use alloc::vec::Vec;

use super::{Flaw, Position, Unsound};
use crate::fused::{Operand, Operands, Step};
use crate::lowered::{self, Action, Transfer};
use crate::{Buffer, FusedListing, Job, Op, Region};

type ListedStep = Step<Vec<Transfer>, Vec<Operand>>;

impl FusedListing {
    /// Proves what [`LoweredListing::verify`](crate::LoweredListing::verify) does, of steps that run in their order.
    ///
    /// # Errors
    /// The first fault, with its rank, step and region.
    pub fn verify(&self) -> Result<(), Unsound> {
        let job = self.job();
        self.checked_stage_count(job.shape.ranks())?;
        for rank in 0..job.shape.ranks() {
            self.all_steps(rank)
                .try_for_each(|(at, step)| self.check_form(at, step))?;
        }
        let spell = |step: &ListedStep| spell_out(&job, self.scratch_bytes, step);
        let mut spelt = self.map_stages(|_, _, steps| {
            let actions = steps.iter().flat_map(spell);
            actions
                .map(|action| lowered::Step::new(0, action))
                .collect()
        });
        spelt.scratch_bytes = u64::MAX;
        spelt.verify().map_err(|mut unsound| {
            let fused_position = |at: Position| {
                let steps = self.steps(at.rank, at.stage);
                let mut origins = steps.flat_map(|(at, step)| vec![at; spell(step).len()]);
                origins.nth(at.step).unwrap_or(at)
            };
            unsound.at = fused_position(unsound.at);
            if let Flaw::Race { with } = &mut unsound.flaw {
                *with = fused_position(*with);
            }
            unsound
                .region
                .take_if(|region| self.is_past_scratch(region));
            unsound
        })
    }

    fn is_past_scratch(&self, region: &Region) -> bool {
        region.buffer == Buffer::Scratch && region.bytes().end > self.scratch_bytes
    }

    /// Checks what spelling a step out would hide.
    fn check_form(&self, at: Position, step: &ListedStep) -> Result<(), Unsound> {
        let regions = match step {
            Step::Exchange(transfers) => transfers.iter().map(|one| one.region).collect(),
            Step::Copy { source, target } => vec![*source, *target],
            Step::Reduce {
                target, operands, ..
            } => {
                check_tree(at, *target, operands)?;
                let sources = operands.iter().map(|operand| operand.region);
                sources.chain([*target]).collect()
            }
        };
        let size = self.scratch_bytes;
        match regions.into_iter().find(|one| self.is_past_scratch(one)) {
            Some(region) => Err(at.blame(region, Flaw::OutOfBounds { size })),
            None => Ok(()),
        }
    }
}

fn check_tree(at: Position, target: Region, operands: &[Operand]) -> Result<(), Unsound> {
    let mut depth = 0;
    for operand in operands {
        let region = operand.region;
        let is_own = operand.rank == at.rank;
        at.require(is_own, region, "operands are the rank's own")?;
        let is_alike = region.dtype == operands[0].region.dtype && region.len == target.len;
        at.require(is_alike, region, "operands have one type and length")?;
        let is_apart = region.buffer != target.buffer
            || region.bytes().end <= target.bytes().start
            || target.bytes().end <= region.bytes().start;
        let rule = "a target is one of its operands, or apart from all";
        at.require(is_apart || region == target, region, rule)?;
        let merges = usize::from(operand.merges);
        let fits = merges <= depth && depth < Operands::MAX_DEPTH;
        at.require(fits, region, "the operands make one tree")?;
        depth = depth + 1 - merges;
    }
    at.require(depth == 1, target, "the operands make one tree")
}

/// A step whose form is checked, as two-operand steps. The scratch is free from byte `spare` on.
fn spell_out(job: &Job<'_>, spare: u64, step: &ListedStep) -> Vec<Action<Vec<Transfer>>> {
    let (target, operands, finish) = match *step {
        Step::Exchange(ref transfers) => return vec![Action::Exchange(transfers.clone())],
        Step::Copy { source, target } => return vec![Action::Copy { source, target }],
        Step::Reduce {
            target,
            ref operands,
            finish,
        } => (target, operands, finish),
    };
    let dtype = job.reduction.partial_dtype();
    let slot = |index: u64| Region {
        buffer: Buffer::Scratch,
        dtype,
        start: (spare.div_ceil(dtype.size())).saturating_add(index.saturating_mul(target.len)),
        len: target.len,
    };
    let mut actions = Vec::new();
    let mut stack = Vec::new();
    for (index, operand) in (0..).zip(operands) {
        let source = operand.region;
        let mut top = slot(index);
        actions.push(if source.dtype == dtype {
            Action::Copy {
                source,
                target: top,
            }
        } else {
            Action::Convert {
                source,
                target: top,
            }
        });
        for below in stack
            .drain(stack.len() - usize::from(operand.merges)..)
            .rev()
        {
            actions.push(Action::Combine {
                source: top,
                target: below,
            });
            top = below;
        }
        stack.push(top);
    }
    let source = slot(0);
    actions.push(if finish {
        Action::Finish {
            source,
            target,
            divisor: (job.reduction.op() == Op::Mean).then(|| job.leaf_count()),
        }
    } else {
        Action::Copy { source, target }
    });
    actions
}
