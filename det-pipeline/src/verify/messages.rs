//! Verifying message passing.
//!
//! First, each rank's streams must order all its conflicting steps and all its exchanges. Every
//! overlapped run then computes what the listed order computes. Second, that order is run in
//! the least forgiving way: one transfer at a time, each send blocking until it is received.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use super::memory::Memory;
use super::races::{self, Use};
use super::{Flaw, Position, Unsound, first_deadlock};
use crate::lowered::{Action, Direction, Step, Transfer};
use crate::queueing::OwnBlock;
use crate::streams::STREAMS;
use crate::{Job, Listing, LoweredListing, Op, Region};

/// An exchange as a schedule lists it, or one call of a library.
pub(crate) trait Exchange {
    fn transfers(&self) -> &[Transfer];

    fn own_block(&self) -> Option<OwnBlock> {
        None
    }

    /// The bytes that it overwrites although it receives nothing there.
    fn gaps(&self) -> Vec<Region> {
        Vec::new()
    }
}

impl Exchange for Vec<Transfer> {
    fn transfers(&self) -> &[Transfer] {
        self
    }
}

/// What a step does on its own rank, or one transfer of an exchange.
enum Task<'l, B> {
    Local(&'l Action<B>),
    Transfer(Transfer),
}

impl LoweredListing {
    /// Proves that the steps have no deadlock, race, out-of-bounds or uninitialised read, even
    /// with blocking sends and fully overlapped streams, and that every element of every result
    /// has the promised tree, up to swapping the two sides of an addition.
    ///
    /// # Errors
    /// The first fault, with its rank, step and region.
    pub fn verify(&self) -> Result<(), Unsound> {
        self.verify_messages()
    }
}

impl<B> Listing<Step<B>> {
    pub(super) fn verify_messages(&self) -> Result<(), Unsound>
    where
        B: Exchange,
    {
        let job = self.job();
        let ranks = job.shape.ranks();
        let stages = self.checked_stage_count(ranks)?;
        for (rank, listed) in (0..ranks).zip(&self.ranks) {
            (0..listed.stages.len())
                .try_for_each(|stage| check_stage(ranks, self.steps(rank, stage)))?;
        }

        let mut memory = Memory::new(job, self.scratch_bytes);
        let mut tasks: Vec<_> = (0..ranks).map(|rank| self.tasks(rank).peekable()).collect();
        let mut runnable: Vec<u32> = (0..ranks).rev().collect();
        while let Some(rank) = runnable.pop() {
            while let Some(&(at, ref task)) = tasks[rank as usize].peek() {
                match *task {
                    Task::Local(action) => run_local(&mut memory, &job, at, action)?,
                    Task::Transfer(here) => {
                        let is_other_end = |(_, task): &(_, Task<'_, B>)| match task {
                            Task::Transfer(there) => {
                                there.peer == rank && there.direction != here.direction
                            }
                            Task::Local(_) => false,
                        };
                        let partner = tasks[here.peer as usize].next_if(is_other_end);
                        let Some((partner_at, Task::Transfer(there))) = partner else {
                            break;
                        };
                        let (ours, theirs) = ((at, here.region), (partner_at, there.region));
                        match here.direction {
                            Direction::Send => deliver(&mut memory, ours, theirs)?,
                            Direction::Receive => deliver(&mut memory, theirs, ours)?,
                        }
                        runnable.push(here.peer);
                    }
                }
                tasks[rank as usize].next();
            }
        }
        let stuck = tasks.iter_mut().filter_map(|tasks| match tasks.next()? {
            (at, Task::Transfer(transfer)) => Some((at, transfer)),
            (_, Task::Local(_)) => None,
        });
        first_deadlock(stuck)?;
        memory.check_results(stages)
    }

    fn tasks(&self, rank: u32) -> impl Iterator<Item = (Position, Task<'_, B>)>
    where
        B: Exchange,
    {
        self.all_steps(rank).flat_map(|(at, step)| {
            let transfers = match &step.action {
                Action::Exchange(exchange) => exchange.transfers(),
                _ => &[],
            };
            let tasks = transfers.iter().copied().map(Task::Transfer);
            tasks
                .chain([Task::Local(&step.action)])
                .map(move |task| (at, task))
        })
    }
}

/// A step's stream, and how many leading steps it follows on each stream.
struct Clock {
    stream: usize,
    seen: [usize; STREAMS],
}

/// Checks one stage of one rank for races, with a vector clock over its streams.
fn check_stage<'l, B: Exchange + 'l>(
    ranks: u32,
    steps: impl Iterator<Item = (Position, &'l Step<B>)>,
) -> Result<(), Unsound> {
    let mut clocks: Vec<Clock> = Vec::new();
    let mut latest: [Option<usize>; STREAMS] = [None; STREAMS];
    let mut last_exchange: Option<Position> = None;
    let mut uses = Vec::new();
    let follows = |clocks: &[Clock], early: usize, late: usize| {
        early < late && clocks[late].seen[clocks[early].stream] > early
    };
    for (at, step) in steps {
        let stream = usize::from(step.stream);
        at.require(stream < STREAMS, None, "there are at most 32 streams")?;
        let mut seen = [0; STREAMS];
        for earlier in step
            .after
            .iter()
            .chain([step.stream])
            .filter_map(|other| latest[usize::from(other)])
        {
            seen.iter_mut()
                .zip(clocks[earlier].seen)
                .for_each(|(own, other)| *own = other.max(*own));
        }
        seen[stream] = at.step + 1;
        clocks.push(Clock { stream, seen });
        latest[stream] = Some(at.step);

        let mut note = |region, writes| uses.push(Use::new(at, at.rank, region, writes));
        match step.action {
            Action::Exchange(ref exchange) => {
                let previous = last_exchange.replace(at);
                let in_turn =
                    previous.is_none_or(|previous| follows(&clocks, previous.step, at.step));
                at.require(in_turn, None, "exchanges run one at a time")?;
                let mut ends = BTreeSet::new();
                for transfer in exchange.transfers() {
                    let Transfer { peer, region, .. } = *transfer;
                    let is_other = peer < ranks && peer != at.rank;
                    at.require(is_other, region, "a peer is another rank")?;
                    let receives = transfer.direction == Direction::Receive;
                    let is_first = ends.insert((peer, receives));
                    at.require(is_first, region, "a batch sends and receives once a peer")?;
                    note(region, receives);
                }
                if let Some(OwnBlock { source, target }) = exchange.own_block() {
                    note(source, false);
                    note(target, true);
                }
                exchange.gaps().into_iter().for_each(|gap| note(gap, true));
            }
            Action::Copy { source, target }
            | Action::Combine { source, target }
            | Action::Convert { source, target }
            | Action::Finish { source, target, .. } => {
                note(source, false);
                note(target, true);
            }
        }
    }
    races::check(&mut uses, |a, b| {
        follows(&clocks, a.by.step.min(b.by.step), a.by.step.max(b.by.step))
    })
}

fn deliver(
    memory: &mut Memory<'_>,
    (sender, source): (Position, Region),
    (receiver, target): (Position, Region),
) -> Result<(), Unsound> {
    if (source.dtype, source.len) != (target.dtype, target.len) {
        let flaw = Flaw::Unmatched {
            peer: sender.rank,
            other: source,
        };
        return Err(receiver.blame(target, flaw));
    }
    let value = memory.read(sender, sender.rank, source)?;
    memory.write(receiver, receiver.rank, target, value)
}

fn run_local(
    memory: &mut Memory<'_>,
    job: &Job<'_>,
    at: Position,
    action: &Action<impl Exchange>,
) -> Result<(), Unsound> {
    if let Action::Exchange(exchange) = action {
        exchange
            .gaps()
            .into_iter()
            .for_each(|gap| memory.erase(at.rank, gap));
    }
    let read = |region| memory.read(at, at.rank, region);
    let (target, value) = match *action {
        Action::Exchange(ref exchange) => match exchange.own_block() {
            Some(OwnBlock { source, target }) => (target, read(source)?),
            None => return Ok(()),
        },
        Action::Copy { source, target } => (target, read(source)?),
        Action::Combine { source, target } => (
            target,
            memory.add(at, target, &read(target)?, &read(source)?)?,
        ),
        Action::Convert { source, target } => {
            let is_leaf = source.dtype == job.reduction.dtype();
            at.require(is_leaf, source, "only leaves are converted")?;
            (target, memory.widen(at, source, read(source)?)?)
        }
        Action::Finish {
            source,
            target,
            divisor,
        } => {
            let promised = (job.reduction.op() == Op::Mean).then(|| job.leaf_count());
            let rule = "a mean, and nothing else, divides by its leaves";
            at.require(divisor == promised, target, rule)?;
            (target, memory.finish(at, source, read(source)?)?)
        }
    };
    memory.write(at, at.rank, target, value)
}
