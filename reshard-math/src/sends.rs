//! One rank's sends. A replica walks only its own share of its shard.

use core::ops::Range;

use crate::mesh::Coords;
use crate::walk::Walk;
use crate::{LayoutError, Plan, Shard, SourceChoice, Transfer};

impl<'a> Plan<'a> {
    /// The transfers from a rank to other ranks. Those to one peer come in the order in which
    /// that peer receives them. Local copies are only in [`Plan::receives`].
    ///
    /// # Errors
    /// If the rank is not in the source layout.
    pub fn sends(
        &self,
        rank: u32,
    ) -> Result<impl Iterator<Item = Transfer> + Clone + use<'a>, LayoutError> {
        let shard = self
            .source_shard(rank)
            .ok_or(LayoutError::NotASource { rank })?;
        Ok(Sends::new(*self, shard))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Sends<'a> {
    plan: Plan<'a>,
    walk: Walk<'a>,
    /// This replica's share, as [`Plan::jobs_from`] counts.
    jobs: Range<u64>,
    /// Who is still to get the current piece: target replicas times copies of a head.
    receivers: Range<u64>,
}

impl<'a> Sends<'a> {
    pub fn new(plan: Plan<'a>, shard: Shard<'a>) -> Self {
        let senders = match plan.choice {
            SourceChoice::FirstReplica => 1,
            SourceChoice::Spread => u64::from(plan.source.replicas()),
        };
        let edge = |replica: u64| (replica.min(senders) * plan.jobs_from(0)).div_ceil(senders);
        let replica = u64::from(plan.source.replica(&shard.coords));
        let jobs = edge(replica)..edge(replica + 1);
        let mut walk = Walk::new(shard, plan.source, plan.target);
        if jobs.is_empty() {
            walk.stop();
        }
        Self {
            plan,
            walk,
            jobs,
            receivers: 0..0,
        }
    }

    fn next_piece(&mut self) -> bool {
        let (plan, jobs) = (&self.plan, &self.jobs);
        let found = self.walk.advance_within(|walk, dim| {
            let prefix = plan.slot(walk, dim);
            let slots = share(jobs, prefix, plan.slots[dim], plan.jobs_from(dim + 1));
            let len = u128::from(walk.shard.shape()[dim]);
            let edge = |slot: u64| (u128::from(slot) * len).div_ceil(plan.slots[dim].into()) as u64;
            edge(slots.start)..edge(slots.end)
        });
        if found {
            let slot = plan.slot(&self.walk, plan.source.shape().len());
            let replicas = share(jobs, slot, plan.target_replicas, 1);
            let copies = u64::from(self.walk.target.copies.iter().product::<u32>());
            self.receivers = replicas.start * copies..replicas.end * copies;
        }
        found
    }

    fn receiver(&self, number: u64) -> Coords {
        let mut coords = self.walk.target.first;
        let mut number = number as u32;
        for (coord, copies) in coords.iter_mut().zip(self.walk.target.copies) {
            *coord += number % copies;
            number /= copies;
        }
        self.plan.target.move_to_replica(&mut coords, number);
        coords
    }
}

/// Which of the `count` digits that follow `prefix`, each worth `unit` jobs, have some of `jobs`.
fn share(jobs: &Range<u64>, prefix: u64, count: u64, unit: u64) -> Range<u64> {
    let digit = |number: u64| number.saturating_sub(prefix * count).min(count);
    digit(jobs.start / unit)..digit(jobs.end.div_ceil(unit))
}

impl Iterator for Sends<'_> {
    type Item = Transfer;

    fn next(&mut self) -> Option<Transfer> {
        loop {
            while let Some(number) = self.receivers.next() {
                let receiver = self.receiver(number);
                let sender =
                    self.plan
                        .sender(&self.walk, &receiver, self.plan.own_source(&receiver));
                if sender == self.walk.shard.coords {
                    let transfer = self.plan.transfer(&self.walk, &sender, &receiver);
                    if !transfer.is_local() {
                        return Some(transfer);
                    }
                }
            }
            if !self.next_piece() {
                return None;
            }
        }
    }
}
