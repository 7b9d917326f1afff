//! Finding blocking calls that wait for each other, such as two sends, or a send and a collective.
//!
//! A rank whose blocking transfer stays unmatched sends its peer a *probe*. If the peer has nothing
//! that will match it, and is itself blocked in an unmatched transfer, it adds itself and passes the
//! probe on. A probe that comes home has found a cycle. A communicator makes one blocking call at a
//! time, so no call on the cycle could ever end, and each is refused as a mismatch.
//!
//! A probe follows the offers of its sender on an ordered link, so a slow match is never taken for
//! a deadlock. Waits in different groups prove nothing, since another thread may yet end them.

use super::matching::{Matcher, Outcome, Posting, Role, State, Transfer};
use super::packet::{Need, Outbox, Packet, Probe, Wait};
use crate::protocol::RankCall;

/// So many waits fit in a packet. A longer cycle ends at the timeout.
const LONGEST_CYCLE: usize = 256;

impl Transfer {
    fn is_blocked_in(&self, group: u64) -> bool {
        self.group == group && self.buffer.is_none() && matches!(self.state, State::Unmatched)
    }

    fn need(&self) -> Need {
        match self.posting.role {
            Role::Send | Role::Join(_) | Role::Admit(..) => Need::Taker,
            Role::Receive | Role::AwaitJoin => Need::Offer(self.posting.tag),
            Role::AwaitThread(subgroup) => Need::Subgroup(subgroup),
        }
    }
}

impl Matcher {
    /// Sends a probe to each peer that a group's blocking call waits for, with that added to `path`.
    pub fn send_probes(&self, outbox: &mut Outbox, group: u64, path: &[Wait], collectives: u64) {
        let blocked: Vec<_> = self
            .transfers
            .iter()
            .filter(|transfer| transfer.is_blocked_in(group))
            .collect();
        for for_one_peer in blocked.chunk_by(|a, b| a.posting.peer == b.posting.peer) {
            let Posting { peer, call, .. } = for_one_peer[0].posting;
            let Some(peer) = peer else { continue };
            let wait = Wait {
                caller: RankCall::new(self.me, call),
                transfers: [0, 1].map(|place| {
                    for_one_peer
                        .get(place)
                        .map(|transfer| (transfer.id, transfer.need()))
                }),
            };
            let probe = Probe {
                path: [path, &[wait]].concat(),
                collectives,
            };
            outbox.push_unless_blocked(peer, group, Packet::Probe(probe));
        }
    }

    /// Whether nothing that this rank has posted will ever end transfer `id` of `rank`.
    fn leaves_waiting(&self, group: u64, rank: u32, id: u64, need: Need) -> bool {
        match need {
            Need::Taker => self
                .unexpected
                .iter()
                .any(|other| (other.from, other.offer.id) == (rank, id)),
            Need::Offer(tag) => !self.transfers.iter().any(|transfer| {
                matches!(transfer.posting.role, Role::Send | Role::Join(_))
                    && !matches!(transfer.state, State::Over(_))
                    && (transfer.group, transfer.posting.peer, transfer.posting.tag)
                        == (group, Some(rank), tag)
            }),
            Need::Subgroup(subgroup) => !self.asked_subgroups.contains(&subgroup),
        }
    }

    fn is_blocked(&mut self, group: u64, id: u64) -> bool {
        self.find(id)
            .is_some_and(|transfer| transfer.is_blocked_in(group))
    }

    /// Forgets the offer of a call that is about to be refused.
    fn discard_offer(&mut self, wait: Wait) {
        self.unexpected.retain(|other| {
            other.from != wait.caller.rank || wait.ids().all(|id| id != other.offer.id)
        });
    }

    /// `collective` is the number of the collective call that this rank waits in, if any.
    pub fn on_probe(
        &mut self,
        outbox: &mut Outbox,
        group: u64,
        probe: Probe,
        collective: Option<u64>,
    ) {
        let collectives = probe.collectives;
        let mut path = probe.path;
        let Some(last) = path.last_mut() else { return };
        let rank = last.caller.rank;
        last.transfers = last.transfers.map(|transfer| {
            transfer.filter(|&(id, need)| self.leaves_waiting(group, rank, id, need))
        });
        if last.ids().next().is_none() {
            return;
        }
        let first = path[0];
        if first.caller.rank == self.me {
            if first.ids().any(|id| self.is_blocked(group, id)) {
                self.on_deadlock(outbox, group, path);
            }
        } else if path.len() == 1 && collective.is_some_and(|number| number > collectives) {
            self.discard_offer(first);
            first
                .ids()
                .for_each(|id| outbox.push(rank, group, Packet::InCollective { id }));
        } else if first.caller.rank < self.me
            && path.len() < LONGEST_CYCLE
            && path.iter().all(|wait| wait.caller.rank != self.me)
        {
            // Only the probe of a cycle's lowest rank goes round, so the cycle is broken once.
            self.send_probes(outbox, group, &path, collectives);
        }
    }

    /// Refuses this rank's call on the cycle, and tells the rank that waits for it. That one thus
    /// hears of the deadlock before it can see anything of our next call.
    pub fn on_deadlock(&mut self, outbox: &mut Outbox, group: u64, cycle: Vec<Wait>) {
        let Some(place) = cycle.iter().position(|wait| wait.caller.rank == self.me) else {
            return;
        };
        let own = cycle[place];
        let next = cycle[(place + 1) % cycle.len()];
        let previous = cycle[(place + cycle.len() - 1) % cycle.len()];
        for id in own.ids() {
            if self.is_blocked(group, id) {
                self.finish(id, Outcome::Mismatch(next.caller));
            }
        }
        self.discard_offer(previous);
        // The first rank found the cycle, and knows.
        if let Some(id) = own.ids().next().filter(|_| place != 1) {
            outbox.push_for(id, previous.caller.rank, group, Packet::Deadlock { cycle });
        }
    }
}
