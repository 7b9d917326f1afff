//! Verifying that the calls of an executor end, under the strictest rule that HCCL has for a batch.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::{Flaw, Position, Unsound};
use crate::LoweredListing;
use crate::lowered::{Action, Direction, Step, Transfer};
use crate::queueing::{Call, CallKind, CallListing, Queueing};

/// Transfers that a rank has under way at one time, and must finish before it starts any other.
struct Turn {
    at: Position,
    kind: CallKind,
    open: Vec<Transfer>,
}

/// In lockstep, the sends go to the nearest ranks below first, and the receives come from the nearest
/// above. The first send and the first receive are one turn, the second two the next, and so on.
fn turns(at: Position, ranks: u32, call: &Call) -> Vec<Turn> {
    let (kind, transfers) = (call.kind, call.transfers.clone());
    if kind != CallKind::Batch {
        return alloc::vec![Turn {
            at,
            kind,
            open: transfers
        }];
    }
    let ring = |from: u32, to: u32| {
        (u64::from(to) + u64::from(ranks) - u64::from(from)) % u64::from(ranks)
    };
    let (mut sends, mut receives): (Vec<_>, Vec<_>) = transfers
        .into_iter()
        .partition(|transfer| transfer.direction == Direction::Send);
    sends.sort_by_key(|send| ring(send.peer, at.rank));
    receives.sort_by_key(|receive| ring(at.rank, receive.peer));
    let turn = |index| Turn {
        at,
        kind,
        open: [sends.get(index), receives.get(index)]
            .into_iter()
            .flatten()
            .copied()
            .collect(),
    };
    (0..sends.len().max(receives.len())).map(turn).collect()
}

impl LoweredListing {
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
            let stages = 0..self.ranks[rank as usize].stages.len();
            let steps = stages.flat_map(|stage| self.steps(rank, stage));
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
        let stuck = queues.iter().filter_map(|queue| {
            queue
                .front()
                .and_then(|turn| Some((turn.at, *turn.open.first()?)))
        });
        match stuck.min_by_key(|(at, _)| at.stage) {
            Some((at, transfer)) => Err(at.blame(
                transfer.region,
                Flaw::Deadlock {
                    peer: transfer.peer,
                },
            )),
            None => Ok(()),
        }
    }
}
