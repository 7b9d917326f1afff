//! What other ranks have told this one about themselves, and what it tells them of its own waits.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::packet::{Farewell, Outbox, Packet};

/// The group in a farewell from the whole job.
pub const EVERY_GROUP: u64 = u64::MAX;

/// A thread of this rank that has been waiting for a while.
#[derive(Clone, Copy)]
pub struct Waiter {
    pub group: u64,
    /// A world rank.
    pub awaited: u32,
    /// The number of the collective call that it is in, if it is in one.
    pub collective: Option<u64>,
}

/// All ranks here are world ranks.
pub struct Peers {
    me: u32,
    waiters: Vec<(u64, Waiter)>,
    next_waiter: u64,
    /// When each rank was last asked whom it waits for.
    asked: HashMap<u32, Instant>,
    /// What it last answered, and when.
    answers: HashMap<u32, (u32, Instant)>,
    /// By group.
    faults: HashMap<u64, u64>,
    /// By group and rank.
    farewells: HashMap<(u64, u32), Farewell>,
}

impl Peers {
    pub fn new(me: u32) -> Self {
        Self {
            me,
            waiters: Vec::with_capacity(8),
            next_waiter: 0,
            asked: HashMap::new(),
            answers: HashMap::new(),
            faults: HashMap::new(),
            farewells: HashMap::new(),
        }
    }

    /// Adds or updates a waiter, whose `key` is made on first use.
    pub fn show_waiter(&mut self, key: &mut Option<u64>, waiter: Waiter) {
        self.next_waiter += 1;
        let key = *key.get_or_insert(self.next_waiter);
        self.remove_waiter(key);
        self.waiters.push((key, waiter));
    }

    pub fn remove_waiter(&mut self, key: u64) {
        self.waiters.retain(|(other, _)| *other != key);
    }

    fn waiters_in(&self, group: u64) -> impl Iterator<Item = &Waiter> {
        self.waiters
            .iter()
            .map(|(_, waiter)| waiter)
            .filter(move |waiter| waiter.group == group)
    }

    /// The number of the collective call of `group` that this rank is waiting in.
    pub fn collective_awaited(&self, group: u64) -> Option<u64> {
        self.waiters_in(group).find_map(|waiter| waiter.collective)
    }

    /// A rank that waits for nobody stays silent, as it does while it computes or is stopped.
    pub fn on_question(&self, outbox: &mut Outbox, from: u32, group: u64) {
        let any = self.waiters.first().map(|(_, waiter)| waiter);
        if let Some(waiter) = self.waiters_in(group).next().or(any) {
            outbox.push_unless_blocked(from, group, Packet::Awaiting(waiter.awaited));
        }
    }

    pub fn on_answer(&mut self, from: u32, awaited: u32) {
        self.answers.insert(from, (awaited, Instant::now()));
    }

    /// The ranks that wait for each other from `first` on, by answers no older than `lately`. It
    /// asks them again, so the chain grows with each call. Waits that form a circle end at `first`.
    pub fn follow_waits(
        &mut self,
        outbox: &mut Outbox,
        group: u64,
        first: u32,
        lately: Duration,
    ) -> Vec<u32> {
        let mut chain = Vec::new();
        let mut next = Some(first);
        while let Some(rank) = next {
            if rank == self.me || chain.contains(&rank) {
                return vec![first];
            }
            chain.push(rank);
            if self
                .asked
                .get(&rank)
                .is_none_or(|asked| asked.elapsed() > lately / 4)
            {
                self.asked.insert(rank, Instant::now());
                outbox.push_unless_blocked(rank, group, Packet::WhomDoYouAwait);
            }
            let answer = self
                .answers
                .get(&rank)
                .filter(|(_, when)| when.elapsed() <= lately);
            next = answer.map(|(awaited, _)| *awaited);
        }
        chain
    }

    pub fn on_fault(&mut self, group: u64, fault: u64) {
        self.faults.entry(group).or_insert(fault);
    }

    pub fn reported_fault(&self, group: u64) -> Option<u64> {
        self.faults.get(&group).copied()
    }

    pub fn on_farewell(&mut self, from: u32, group: u64, farewell: Farewell) {
        self.farewells.insert((group, from), farewell);
    }

    pub fn farewell(&self, group: u64, rank: u32) -> Option<Farewell> {
        [group, EVERY_GROUP]
            .iter()
            .find_map(|&group| self.farewells.get(&(group, rank)).copied())
    }

    pub fn forget_group(&mut self, group: u64) {
        self.faults.remove(&group);
        self.farewells.retain(|(other, _), _| *other != group);
    }
}
