//! Sends and receives, and the small packets by which ranks keep each other informed.
//!
//! A sender *offers* a message, the receiver *answers* with its own description of it, so that both
//! see a mismatch, and then the data follows in packets. Packets are copied in and out by the rank
//! that owns the buffer, so no other rank and no network ever holds a pointer to it.
//!
//! Whichever thread waits, in any group, moves the packets of all groups of its rank.

mod deadlock;
mod matching;
mod packet;
mod peers;
mod progress;
mod transfer;
mod wire;

use std::time::Duration;

use super::links::Links;
pub use matching::{Lent, Outcome, OwnedBuffer, Posting, Role, SUBGROUP_TAG};
use matching::{Matcher, Transfer};
pub use packet::{Admission, Farewell, Packet};
use packet::{Envelope, Outbox};
use peers::Peers;
pub use peers::{EVERY_GROUP, Waiter};
pub use progress::ProgressThread;
pub use transfer::{Blocking, Started};
use wire::Wire;

/// More than an inbox holds, and few enough that other threads soon get the lock.
const PACKETS_PER_ROUND: usize = 16;

pub struct Messages {
    matcher: Matcher,
    pub peers: Peers,
    outbox: Outbox,
    wire: Wire,
}

impl Messages {
    pub(super) fn new(links: &Links) -> Self {
        Self {
            matcher: Matcher::new(links.rank),
            peers: Peers::new(links.rank),
            outbox: Outbox::new(links.rank),
            wire: Wire::new(links),
        }
    }

    /// Queues a packet for a world rank.
    pub fn send(&mut self, to: u32, group: u64, packet: Packet) {
        self.outbox.push(to, group, packet);
    }

    /// Moves some packets each way without waiting, and returns whether any moved.
    pub(super) fn progress(&mut self, links: &Links, lent: &mut Lent<'_>) -> bool {
        let Self {
            matcher,
            peers,
            outbox,
            wire,
        } = self;
        let mut take = |envelope: Envelope, data: &[u8]| {
            let Envelope { from, group, .. } = envelope;
            match envelope.packet {
                Packet::Offer(offer) => matcher.on_offer(outbox, from, group, offer),
                Packet::Answer { id, answer } => matcher.on_answer(id, answer),
                Packet::Data { id, len } => {
                    return matcher.on_data(outbox, lent, from, id, &data[..len]);
                }
                Packet::Received { id } => matcher.finish(id, Outcome::Complete),
                Packet::Admission { id, admission } => {
                    matcher.finish(id, Outcome::Admission(admission))
                }
                Packet::Probe(probe) => {
                    matcher.on_probe(outbox, group, probe, peers.collective_awaited(group))
                }
                Packet::Deadlock { cycle } => matcher.on_deadlock(outbox, group, cycle),
                Packet::InCollective { id } => matcher.finish(id, Outcome::PeerIsInCollective),
                Packet::WhomDoYouAwait => peers.on_question(outbox, from, group),
                Packet::Awaiting(awaited) => peers.on_answer(from, awaited),
                Packet::Fault(fault) => peers.on_fault(group, fault),
                Packet::Left(farewell) => peers.on_farewell(from, group, farewell),
            }
            true
        };
        let taken = (0..PACKETS_PER_ROUND)
            .take_while(|_| wire.receive(links, &mut take))
            .count();
        let sent = outbox.flush(|to, envelope| wire.try_send(links, to, envelope, &[]));
        let streamed = matcher.send_data(lent, |to, group, id, data| {
            wire.try_send_data(links, to, group, id, data)
        });
        // Another thread may be asleep on a transfer that this one has just finished.
        if (taken > 0 || sent) && matcher.transfers.len() > lent.transfers {
            links.machine.own_inbox().doorbell.ring();
        }
        taken > 0 || sent || streamed
    }

    /// Tries to send what a group has queued, and returns whether all of it has left.
    pub(super) fn flush(&mut self, links: &Links, group: u64) -> bool {
        self.progress(links, &mut Lent::default());
        !self.outbox.holds_group(group) && self.wire.is_idle()
    }

    /// The world rank and the cause, if the network has failed on the way to `awaited` or altogether.
    pub(super) fn network_failure(&self, awaited: u32) -> Option<(u32, String)> {
        self.wire.failure(awaited)
    }

    /// The world ranks that wait for each other from `first` on, as far as they have said so lately.
    pub(super) fn follow_waits(&mut self, group: u64, first: u32, lately: Duration) -> Vec<u32> {
        self.peers
            .follow_waits(&mut self.outbox, group, first, lately)
    }

    /// Records whether this thread has asked the registry for the subgroup of this id.
    pub(super) fn set_asked(&mut self, subgroup: u64, has_asked: bool) {
        let asked = &mut self.matcher.asked_subgroups;
        if has_asked {
            asked.insert(subgroup)
        } else {
            asked.remove(&subgroup)
        };
    }

    /// Drops all that belongs to a group, and returns its unfinished transfers.
    pub(super) fn forget_group(&mut self, group: u64) -> Vec<Transfer> {
        self.outbox.forget_group(group);
        self.peers.forget_group(group);
        self.matcher.forget_group(group)
    }
}
