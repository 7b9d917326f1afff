//! Watching over a wait that has grown long: for faults, interruptions, dead ranks and the deadline.
//!
//! Every wait of every call goes through here. Shortly before its deadline, a waiter asks the rank
//! that it waits for whom that one waits for, and so on. The first that does not answer is not in
//! a wait itself, and is the one that a timeout names.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::fault::Cause;
use super::messages::{Lent, Messages, Waiter};
use super::{Fault, Group};
use crate::Error;
use crate::options::{Deadline, POLL_INTERVAL};

/// Shorter waits make no system call and take no lock.
const CHECK_INTERVAL: Duration = POLL_INTERVAL.checked_div(2).unwrap();
/// What a rank sent just before it ended has this long to arrive.
const LATE_PACKET_WAIT: Duration = Duration::from_millis(150);
/// Shorter waits do not ask whether a rank of another host is alive.
const REMOTE_CHECK_DELAY: Duration = Duration::from_millis(500);
/// How long before the deadline the search for the culprit starts, at most.
const CULPRIT_SEARCH_TIME: Duration = Duration::from_secs(2);
/// Asking the system about a rank is slow, so a waiter covers the missing ones in so many turns.
const LIVENESS_BATCHES: usize = 16;

/// What a wait is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// All the missing ranks, in a collective call.
    Collective,
    /// All the missing ranks, in a transfer.
    Transfer,
    /// Any one of the missing ranks.
    AnySender,
}

enum Presence {
    Present,
    /// It has closed its communicator. The word is its last fault, or zero.
    Left(u64),
    Died(u64),
}

/// A rank that has ended while it was awaited.
struct Suspect {
    rank: u32,
    last_fault: u64,
    since: Instant,
}

pub struct Watch {
    group: Arc<Group>,
    deadline: Deadline,
    last_look: Instant,
    looks: usize,
    /// Under which it answers the questions of other ranks.
    waiter: Option<u64>,
    suspect: Option<Suspect>,
}

impl Watch {
    pub fn new(group: &Arc<Group>) -> Self {
        Self::with_timeout(group, group.timeout())
    }

    pub fn with_timeout(group: &Arc<Group>, timeout: Duration) -> Self {
        Self {
            group: group.clone(),
            deadline: group.deadline(timeout),
            last_look: Instant::now(),
            looks: 0,
            waiter: None,
            suspect: None,
        }
    }

    pub fn waited(&self) -> Duration {
        self.deadline.waited()
    }

    /// Data has moved, so the timeout starts again.
    pub fn note_progress(&mut self) {
        self.deadline.restart();
    }

    /// Fails the group if there is no point in waiting for the `missing` ranks any longer. The
    /// caller looks at its own condition between any two calls of this.
    pub fn check(
        &mut self,
        goal: Goal,
        missing: impl Iterator<Item = u32> + Clone,
    ) -> Result<(), Error> {
        self.group.check_fault()?;
        if self.last_look.elapsed() < CHECK_INTERVAL {
            return Ok(());
        }
        self.last_look = Instant::now();
        self.looks += 1;
        let group = self.group.clone();
        if self.deadline.is_interrupted() {
            return Err(group.fail(Fault::interrupted(group.own_world_rank())));
        }
        let Some(first) = missing.clone().next() else {
            return Ok(());
        };
        let first = group.roster.world_rank(first);

        let mut messages = group.world.messages();
        let collective = (goal == Goal::Collective).then(|| group.collectives.load(Relaxed));
        let waiter = Waiter {
            group: group.id,
            awaited: first,
            collective,
        };
        messages.peers.show_waiter(&mut self.waiter, waiter);
        messages.progress(&group.world.links, &mut Lent::default());
        if let Some(fault) = messages.peers.reported_fault(group.id) {
            drop(messages);
            group.state.record_fault(fault);
            return Err(group.give_up());
        }
        if let Some((peer, cause)) = messages.network_failure(first) {
            drop(messages);
            return Err(group.fail_in_network(peer, &cause));
        }
        let fault = self
            .find_gone(&messages, goal, missing)
            .or_else(|| self.find_late(&mut messages, first));
        drop(messages);
        fault.map_or(Ok(()), |fault| Err(group.fail(fault)))
    }

    fn presence(&self, messages: &Messages, goal: Goal, rank: u32, asks_system: bool) -> Presence {
        let Group { roster, world, .. } = &*self.group;
        let world_rank = roster.world_rank(rank);
        if let Some(farewell) = messages.peers.farewell(self.group.id, world_rank) {
            // If it has been through this collective, its part is on the way.
            let is_served = goal == Goal::Collective
                && farewell.collectives >= self.group.collectives.load(Relaxed);
            return if is_served {
                Presence::Present
            } else {
                Presence::Left(farewell.last_fault)
            };
        }
        let Some(index) = world.links.place(world_rank).on_machine else {
            let network = world.links.network.as_ref();
            let asks_host = asks_system && self.waited() >= REMOTE_CHECK_DELAY;
            return if asks_host && network.is_some_and(|network| network.has_died(world_rank)) {
                Presence::Died(0)
            } else {
                Presence::Present
            };
        };
        let machine = &world.links.machine;
        let member = roster.local_index(rank);
        if member.is_some_and(|member| self.group.state.has_left(member)) {
            Presence::Left(machine.last_fault(index))
        } else if asks_system && machine.has_died(index) {
            Presence::Died(machine.last_fault(index))
        } else {
            Presence::Present
        }
    }

    fn find_gone(
        &mut self,
        messages: &Messages,
        goal: Goal,
        missing: impl Iterator<Item = u32> + Clone,
    ) -> Option<Fault> {
        self.suspect
            .take_if(|suspect| !missing.clone().any(|rank| rank == suspect.rank));
        if let Some(suspect) = &self.suspect {
            let member = self.group.roster.world_rank(suspect.rank);
            // A rank that gave up on another is not the one to blame.
            let fault = Fault::decode(suspect.last_fault)
                .map_or(Fault::gone(member), |fault| Fault { member, ..fault });
            return (suspect.since.elapsed() >= LATE_PACKET_WAIT).then_some(fault);
        }
        let mut anyone_stays = false;
        let mut found = None;
        for (place, rank) in missing.enumerate() {
            let asks_system =
                place < 2 || place % LIVENESS_BATCHES == self.looks % LIVENESS_BATCHES;
            match self.presence(messages, goal, rank, asks_system) {
                Presence::Present => anyone_stays = true,
                Presence::Left(last_fault) if goal == Goal::AnySender => {
                    found = Some((rank, last_fault))
                }
                Presence::Left(last_fault) | Presence::Died(last_fault) => {
                    found = Some((rank, last_fault));
                    anyone_stays = false;
                    break;
                }
            }
        }
        let found = found.filter(|_| !anyone_stays);
        self.suspect = found.map(|(rank, last_fault)| Suspect {
            rank,
            last_fault,
            since: Instant::now(),
        });
        None
    }

    /// Follows the chain of waits that starts at a world rank, and blames its end at the deadline.
    fn find_late(&self, messages: &mut Messages, first: u32) -> Option<Fault> {
        let inquiry = CULPRIT_SEARCH_TIME.min(self.deadline.timeout() / 2);
        let remaining = self.deadline.remaining();
        if remaining > inquiry {
            return None;
        }
        let chain = messages.follow_waits(self.group.id, first, inquiry);
        let member = chain
            .iter()
            .rfind(|&&rank| self.group.roster.rank_of(rank).is_some());
        let fault = Fault {
            cause: Cause::Timeout,
            culprit: *chain.last()?,
            member: *member?,
        };
        (remaining.is_zero() && self.suspect.is_none()).then_some(fault)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // The others have seen us arrive, so this call cannot be taken back.
        if std::thread::panicking() && self.group.check_owner().is_ok() {
            self.group.fail_here();
        }
        if let Some(waiter) = self.waiter.filter(|_| self.group.check_owner().is_ok()) {
            self.group.world.messages().peers.remove_waiter(waiter);
        }
    }
}
