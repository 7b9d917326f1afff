//! Verifying programs.
//!
//! First, nothing may touch the memory of a transfer between its post and its wait. A program then computes what it
//! would if each post waited at once, and blocks no more. Second, that stricter run is verified as a listing of calls.

use alloc::vec;
use alloc::vec::Vec;

use super::races::{self, Use};
use super::{Flaw, Position, Unsound};
use crate::lowered::{Action, Direction, Step};
use crate::program::{Instruction, Program};
use crate::queueing::Call;
use crate::{Buffer, Job, Listing, Region};

impl Job<'_> {
    /// Proves of all ranks' `programs` what [`CallListing::verify`](crate::queueing::CallListing::verify) does of
    /// calls: they end, even in lockstep, and every element has the promised tree. A fault's stage is its instruction.
    ///
    /// # Errors
    /// The first fault, with its rank, instruction and region.
    pub fn verify_programs(&self, programs: &[Program]) -> Result<(), Unsound> {
        let start = Position {
            rank: 0,
            stage: 0,
            step: 0,
        };
        start.require(self.check().is_ok(), None, "the job is valid")?;
        for (rank, program) in (0..).zip(programs) {
            check_transfers_in_flight(rank, program)?;
        }
        // The listing's steps never work in place, so a finish that does goes through memory past the scratch.
        let scratch = programs.iter().map(|program| program.scratch_bytes).max();
        let spare = scratch.unwrap_or(0);
        let stages = |program: &Program| {
            let instructions = program.instructions.iter();
            instructions.map(|one| steps(one, spare)).collect()
        };
        Listing::of_messages(self, u64::MAX, programs.iter().map(stages)).verify()
    }
}

/// Each region of an instruction, and whether it is written.
fn regions(instruction: &Instruction) -> Vec<(Region, bool)> {
    match *instruction {
        Instruction::Post { ref batches } => {
            let transfers = batches.iter().flatten();
            transfers
                .map(|one| (one.region, one.direction == Direction::Receive))
                .collect()
        }
        Instruction::Wait { .. } => Vec::new(),
        Instruction::Copy { source, target }
        | Instruction::Combine { source, target }
        | Instruction::Finish { source, target, .. } => vec![(source, false), (target, true)],
        Instruction::Add {
            left,
            right,
            target,
        } => vec![(left, false), (right, false), (target, true)],
    }
}

fn check_transfers_in_flight(rank: u32, program: &Program) -> Result<(), Unsound> {
    let mut in_flight: Vec<Use> = Vec::new();
    for (stage, instruction) in program.instructions.iter().enumerate() {
        let at = Position {
            rank,
            stage,
            step: 0,
        };
        if let Instruction::Wait { post } = *instruction {
            let ended = in_flight.extract_if(.., |used| used.by.stage == post);
            at.require(ended.count() > 0, None, "a wait is for a post in flight")?;
            continue;
        }
        let mut uses = in_flight.clone();
        for (region, writes) in regions(instruction) {
            let size = program.scratch_bytes;
            if region.buffer == Buffer::Scratch && region.bytes().end > size {
                return Err(at.blame(region, Flaw::OutOfBounds { size }));
            }
            uses.push(Use::new(at, rank, region, writes));
        }
        let is_post = matches!(instruction, Instruction::Post { .. });
        let is_in_place = |a: &Use, b: &Use| !is_post && a.by == b.by && a.region == b.region;
        races::check(&mut uses, is_in_place)?;
        if is_post {
            in_flight = uses;
        }
    }
    match in_flight.first() {
        Some(used) => Err(used.by.breaks(used.region, "every post is waited for")),
        None => Ok(()),
    }
}

/// An instruction as steps of one stream. The scratch is free from byte `spare` on.
fn steps(instruction: &Instruction, spare: u64) -> Vec<Step<Call>> {
    let copy = |source, target| Action::Copy { source, target };
    let combine = |source, target| Action::Combine { source, target };
    let actions = match *instruction {
        Instruction::Post { ref batches } => {
            let calls = batches.iter().cloned().map(Call::batch);
            calls.map(Action::Exchange).collect()
        }
        Instruction::Wait { .. } => Vec::new(),
        Instruction::Copy { source, target } if source.dtype == target.dtype => {
            vec![copy(source, target)]
        }
        Instruction::Copy { source, target } => vec![Action::Convert { source, target }],
        Instruction::Combine { source, target } => vec![combine(source, target)],
        Instruction::Add {
            left,
            right,
            target,
        } => match (target == left, target == right) {
            (true, _) => vec![combine(right, target)],
            (_, true) => vec![combine(left, target)],
            _ => vec![copy(left, target), combine(right, target)],
        },
        Instruction::Finish {
            source,
            target,
            divisor,
        } => {
            let aside = Region {
                buffer: Buffer::Scratch,
                start: spare.div_ceil(source.dtype.size()),
                ..source
            };
            let finish = Action::Finish {
                source: aside,
                target,
                divisor,
            };
            vec![copy(source, aside), finish]
        }
    };
    let steps = actions.into_iter().map(|action| Step::new(0, action));
    steps.collect()
}
