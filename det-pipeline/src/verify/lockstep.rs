//! Verifying the calls that an executor queues, under the strictest rules that HCCL has for them.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::cmp::Reverse;

use super::messages::Exchange;
use super::{Position, Unsound, first_deadlock};
use crate::lowered::{Action, Direction, Step, Transfer};
use crate::queueing::{Call, CallKind, CallListing, OwnBlock, Queueing, queue_stage};
use crate::{LoweredListing, Region};

/// Transfers that a rank has under way at one time, and must finish before it starts any other.
struct Turn {
    at: Position,
    kind: CallKind,
    open: Vec<Transfer>,
}

/// In lockstep, the sends go to the nearest ranks below first, and the receives come from the nearest
/// above. The first send and the first receive are one turn, the second two the next, and so on.
fn turns(at: Position, ranks: u32, call: &Call) -> Vec<Turn> {
    let turn = |open| Turn {
        at,
        kind: call.kind,
        open,
    };
    if call.kind != CallKind::Batch {
        return alloc::vec![turn(call.transfers.clone())];
    }
    let in_order = |direction| {
        let mut ends = call.transfers.clone();
        ends.retain(|transfer| transfer.direction == direction);
        ends.sort_by_key(|transfer| Reverse(transfer.distance(at.rank, ranks)));
        ends.into_iter()
    };
    let (mut sends, mut receives) = (in_order(Direction::Send), in_order(Direction::Receive));
    let pairs =
        core::iter::repeat_with(|| Vec::from_iter(sends.next().into_iter().chain(receives.next())));
    pairs
        .take_while(|pair| !pair.is_empty())
        .map(turn)
        .collect()
}

impl Exchange for Call {
    fn transfers(&self) -> &[Transfer] {
        &self.transfers
    }

    fn own_block(&self) -> Option<OwnBlock> {
        self.own_block
    }

    fn gaps(&self) -> Vec<Region> {
        if !matches!(self.kind, CallKind::AllToAll(_)) {
            return Vec::new();
        }
        let receives = self
            .transfers
            .iter()
            .filter(|transfer| transfer.direction == Direction::Receive);
        let mut written: Vec<Region> = receives.map(|receive| receive.region).collect();
        written.extend(self.own_block.map(|own| own.target));
        written.sort_by_key(|region| (region.buffer, region.bytes().start));
        let between = |pair: &[Region]| {
            let buffer = pair[0].buffer;
            let start = pair[0].bytes().end;
            let end = pair[1].bytes().start;
            (buffer == pair[1].buffer && start < end).then(|| Region::of_bytes(buffer, start..end))
        };
        written.windows(2).filter_map(between).collect()
    }
}

impl LoweredListing {
    /// What [`Lowered::calls`](crate::Lowered::calls) gives, for every rank and stage.
    ///
    /// # Errors
    /// The schedule is unsound.
    pub fn calls(&self, queueing: Queueing) -> Result<CallListing, Unsound> {
        self.verify()?;
        let shape = &self.job().shape;
        Ok(self.map_stages(|rank, stage, _| {
            let steps_of = |rank: u32| {
                self.ranks[rank as usize]
                    .stages
                    .get(stage)
                    .map_or(&[][..], Vec::as_slice)
            };
            queue_stage(shape, rank, queueing, steps_of)
        }))
    }

    /// The same schedule with one exchange for each call, so that its
    /// [`timeline`](Self::timeline) is that of what is really queued. A call's own block follows it as a copy.
    ///
    /// # Errors
    /// The schedule is unsound.
    pub fn queued(&self, queueing: Queueing) -> Result<Self, Unsound> {
        let unpack = |step: &Step<Call>| {
            let own_block = match &step.action {
                Action::Exchange(call) => call.own_block,
                _ => None,
            };
            let copy = own_block.map(|OwnBlock { source, target }| {
                Step::new(step.stream, Action::Copy { source, target })
            });
            core::iter::once(step.clone().map_batch(|call| call.transfers)).chain(copy)
        };
        Ok(self
            .calls(queueing)?
            .map_stages(|_, _, steps| steps.iter().flat_map(unpack).collect()))
    }

    /// Proves what [`verify`](Self::verify) does, of the steps and of the [calls](Self::calls) that `queueing` makes
    /// of them.
    ///
    /// # Errors
    /// The first fault, with its rank, step and region.
    pub fn verify_lockstep(&self, queueing: Queueing) -> Result<(), Unsound> {
        self.calls(queueing)?.verify()
    }
}

impl CallListing {
    /// Proves what [`LoweredListing::verify`] does, with each all-to-all overwriting the whole span of its receives.
    /// It also proves that the calls end when every batch runs in [lockstep](crate::queueing), as with HCCL's operator
    /// retry on.
    ///
    /// # Errors
    /// The first fault, with its rank, step and region.
    pub fn verify(&self) -> Result<(), Unsound> {
        self.verify_messages()?;
        let shape = self.job().shape;
        let turns_of = |rank: u32| {
            let steps = self.all_steps(rank);
            let turns_of_step = |(at, step): (Position, &Step<Call>)| match &step.action {
                Action::Exchange(call) => turns(at, shape.ranks(), call),
                _ => Vec::new(),
            };
            steps.flat_map(turns_of_step).collect()
        };
        let mut queues: Vec<VecDeque<Turn>> = (0..shape.ranks()).map(turns_of).collect();
        let mut runnable: Vec<u32> = (0..shape.ranks()).collect();
        while let Some(rank) = runnable.pop() {
            let Some(mut turn) = queues[rank as usize].pop_front() else {
                continue;
            };
            let kind = turn.kind;
            turn.open.retain(|here| {
                let Some(theirs) = queues[here.peer as usize]
                    .front_mut()
                    .filter(|theirs| theirs.kind == kind)
                else {
                    return true;
                };
                let is_other_end =
                    |there: &mut Transfer| there.peer == rank && there.direction != here.direction;
                let is_matched = theirs.open.extract_if(.., is_other_end).next().is_some();
                runnable.extend((is_matched && theirs.open.is_empty()).then_some(here.peer));
                !is_matched
            });
            if turn.open.is_empty() {
                runnable.push(rank);
            } else {
                queues[rank as usize].push_front(turn);
            }
        }
        let turns = queues.iter().filter_map(VecDeque::front);
        first_deadlock(turns.filter_map(|turn| Some((turn.at, *turn.open.first()?))))
    }
}
