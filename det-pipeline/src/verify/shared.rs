//! Verifying steps on shared memory, where everything in a stage happens at once.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;

use super::memory::{Memory, Value};
use super::races::{self, Use};
use super::{Flaw, Position, Unsound};
use crate::schedule::{Operand, Publish, Step};
use crate::{Access, Buffer, Region, ScheduleListing, Shape};

type OwnedStep = Step<Vec<Operand>>;

impl ScheduleListing {
    /// Proves that the steps have no deadlock, race, out-of-bounds or uninitialised read, and
    /// that every element of every result has the promised tree, up to swapping the two sides
    /// of an addition.
    ///
    /// # Errors
    /// The first fault, with its rank, step and region.
    pub fn verify(&self) -> Result<(), Unsound> {
        let job = self.job();
        let ranks = job.shape.ranks();
        let stages = self.checked_stage_count(ranks)?;
        let mut memory = Memory::new(job, self.scratch_bytes);
        for stage in 0..stages {
            let steps = || (0..ranks).flat_map(|rank| self.steps(rank, stage));
            let mut uses = Vec::new();
            for (at, step) in steps() {
                list_uses(&job.shape, at, step, &mut uses)?;
            }
            if self.job.access == Some(Access::ScratchOnly) {
                for used in uses.iter().filter(|used| used.owner != used.by.rank) {
                    let allowed = used.region.buffer == Buffer::Scratch;
                    used.by
                        .require(allowed, used.region, "other ranks only touch scratch")?;
                }
            }
            // One pass may overwrite an operand, element for element.
            races::check(&mut uses, |a, b| {
                a.by == b.by && a.region == b.region && a.writes != b.writes
            })?;
            match_messages(steps())?;
            for (at, step) in steps() {
                run(&mut memory, &job.shape, at, step)?;
            }
        }
        memory.check_results(stages)
    }
}

/// Every region that a reduction writes.
fn targets(
    shape: &Shape<'_>,
    rank: u32,
    target: Region,
    publish: Option<Publish>,
) -> impl Iterator<Item = (u32, Region)> {
    let published = shape
        .seat(rank)
        .server_ranks()
        .filter_map(move |other| match publish? {
            Publish::Own(region) => (other == rank).then_some((other, region)),
            Publish::Neighbours(region) => (other != rank).then_some((other, region)),
        });
    published.chain([(rank, target)])
}

fn list_uses(
    shape: &Shape<'_>,
    at: Position,
    step: &OwnedStep,
    uses: &mut Vec<Use>,
) -> Result<(), Unsound> {
    let server = shape.server_of(at.rank);
    let near = |peer, region| {
        let is_near = shape.server_of(peer) == server;
        at.require(is_near, region, "only messages leave a server")
    };
    let far = |peer, region| {
        let is_far = shape
            .server_of(peer)
            .is_some_and(|other| Some(other) != server);
        at.require(is_far, region, "messages join two servers")
    };
    let mut note = |owner, region, writes| uses.push(Use::new(at, owner, region, writes));
    match *step {
        Step::Reduce {
            target,
            ref operands,
            publish,
            ..
        } => {
            for operand in operands {
                near(operand.rank, operand.region)?;
                note(operand.rank, operand.region, false);
            }
            targets(shape, at.rank, target, publish)
                .for_each(|(rank, region)| note(rank, region, true));
        }
        Step::Copy {
            from,
            source,
            target,
        }
        | Step::Receive {
            from,
            source,
            target,
        } => {
            if matches!(step, Step::Copy { .. }) {
                near(from, source)?
            } else {
                far(from, source)?
            }
            note(from, source, false);
            note(at.rank, target, true);
        }
        Step::Send { to, source } => {
            far(to, source)?;
            note(at.rank, source, false);
        }
    }
    Ok(())
}

fn match_messages<'l>(
    steps: impl Iterator<Item = (Position, &'l OwnedStep)> + Clone,
) -> Result<(), Unsound> {
    let mut sent: BTreeMap<(u32, u32), VecDeque<(Position, Region)>> = BTreeMap::new();
    for (at, step) in steps.clone() {
        if let Step::Send { to, source } = *step {
            sent.entry((at.rank, to))
                .or_default()
                .push_back((at, source));
        }
    }
    for (at, step) in steps {
        if let Step::Receive {
            from: peer,
            source,
            target,
        } = *step
        {
            match sent.get_mut(&(peer, at.rank)).and_then(VecDeque::pop_front) {
                Some((_, other)) if other == source => {}
                Some((_, other)) => return Err(at.blame(target, Flaw::Unmatched { peer, other })),
                None => return Err(at.blame(target, Flaw::Deadlock { peer })),
            }
        }
    }
    match sent
        .iter()
        .find_map(|(&(_, peer), sends)| Some((peer, *sends.front()?)))
    {
        Some((peer, (at, source))) => Err(at.blame(source, Flaw::Deadlock { peer })),
        None => Ok(()),
    }
}

fn run(
    memory: &mut Memory<'_>,
    shape: &Shape<'_>,
    at: Position,
    step: &OwnedStep,
) -> Result<(), Unsound> {
    match *step {
        Step::Reduce {
            target,
            ref operands,
            finish,
            publish,
        } => {
            let mut value = evaluate(memory, at, target, operands)?;
            if finish {
                value = memory.finish(at, target, value)?;
            }
            targets(shape, at.rank, target, publish)
                .try_for_each(|(rank, region)| memory.write(at, rank, region, value.clone()))
        }
        Step::Copy {
            from,
            source,
            target,
        }
        | Step::Receive {
            from,
            source,
            target,
        } => {
            let value = memory.read(at, from, source)?;
            memory.write(at, at.rank, target, value)
        }
        Step::Send { .. } => Ok(()),
    }
}

fn evaluate(
    memory: &Memory<'_>,
    at: Position,
    target: Region,
    operands: &[Operand],
) -> Result<Value, Unsound> {
    let not_a_tree = || at.breaks(target, "the operands form one tree");
    let mut stack = Vec::new();
    for operand in operands {
        let Operand { rank, region, .. } = *operand;
        let is_alike = region.dtype == operands[0].region.dtype;
        at.require(is_alike, region, "operands have one type")?;
        let mut value = memory.widen(at, region, memory.read(at, rank, region)?)?;
        for _ in 0..operand.merges {
            value = memory.add(at, region, &stack.pop().ok_or_else(not_a_tree)?, &value)?;
        }
        stack.push(value);
    }
    stack
        .pop()
        .filter(|_| stack.is_empty())
        .ok_or_else(not_a_tree)
}
