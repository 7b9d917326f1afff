//! The messages by which the first ranks of all servers merge their verdicts.

use std::sync::Arc;

use shardwright_det_pipeline::lowered::Direction;
use shardwright_det_pipeline::schedule::Step;
use shardwright_det_pipeline::{Access, DType, Form, Job, Reduction, Schedule, Shape};

use super::exchange::Exchange;
use super::verdict::{VERDICT_BYTES, Verdict};
use super::{Group, Roster};
use crate::Error;
use crate::local::MAX_POSTED_BYTES;

/// The schedule whose messages a negotiation follows.
pub fn doubling_of_one_byte(shape: Shape<'_>) -> Schedule<'_> {
    let job = Job::all_reduce(shape, Reduction::sum(DType::U8), 1).with_form(Form::Doubling);
    job.schedule(Access::Everything)
        .expect("a job that suits any shape")
}

/// A stage of that schedule in which this rank has a partner.
#[derive(Default)]
struct Round {
    send_to: Option<u32>,
    receive_from: Option<u32>,
}

pub struct Relay {
    rounds: Vec<Round>,
    /// Both are kept, so that a call allocates nothing.
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

fn rounds_of(roster: &Roster) -> Vec<Round> {
    let schedule = doubling_of_one_byte(roster.shape());
    let steps = schedule.rank(roster.rank).expect("a member");
    let rounds = (0..schedule.stage_count()).map(|stage| {
        let mut round = Round::default();
        for step in steps.stage(stage) {
            match step {
                Step::Send { to, .. } => round.send_to = Some(to),
                Step::Receive { from, .. } => round.receive_from = Some(from),
                Step::Copy { .. } | Step::Reduce { .. } => {}
            }
        }
        round
    });
    rounds
        .filter(|round| round.send_to.or(round.receive_from).is_some())
        .collect()
}

impl Relay {
    pub fn new(roster: &Roster) -> Self {
        let rounds = if roster.is_all_local() {
            Vec::new()
        } else {
            rounds_of(roster)
        };
        // A run of ranks has at most two subtrees of each size. Data that is only moved has its bounds before it.
        let most_subtrees = 2 * roster.ranks().ilog2() as usize;
        let room = if rounds.is_empty() {
            0
        } else {
            VERDICT_BYTES + size_of::<[u32; 2]>() + most_subtrees * MAX_POSTED_BYTES
        };
        Self {
            rounds,
            outgoing: Vec::with_capacity(room),
            incoming: vec![0; room],
        }
    }

    pub fn round_count(&self) -> usize {
        self.rounds.len()
    }

    /// Sends our `verdict` and what `pack` appends, merges the partner's into it, and returns what followed that.
    /// In a round in which this rank only sends, that is nothing.
    pub fn swap(
        &mut self,
        group: &Arc<Group>,
        exchange: &mut Exchange,
        round: usize,
        verdict: &mut Verdict,
        pack: impl FnOnce(&mut Vec<u8>),
    ) -> Result<&[u8], Error> {
        let round = &self.rounds[round];
        if let Some(peer) = round.receive_from {
            let room = std::mem::take(&mut self.incoming);
            exchange.post(group, Direction::Receive, peer, room.into())?;
        }
        if let Some(peer) = round.send_to {
            let mut message = std::mem::take(&mut self.outgoing);
            message.clear();
            message.extend(verdict.encode());
            pack(&mut message);
            exchange.post(group, Direction::Send, peer, message.into())?;
        }
        exchange.wait(group)?;
        for message in exchange.messages.drain(..) {
            let bytes = message.request.into_bytes().expect("a complete message");
            match message.direction {
                Direction::Send => self.outgoing = bytes,
                Direction::Receive => {
                    *verdict = verdict.merge(Verdict::decode(&bytes));
                    self.incoming = bytes;
                }
            }
        }
        Ok(round
            .receive_from
            .map_or(&[], |_| &self.incoming[VERDICT_BYTES..]))
    }
}
