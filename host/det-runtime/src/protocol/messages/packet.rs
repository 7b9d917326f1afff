//! What ranks send each other outside collectives, and the queue in which it waits to leave.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::deadlock::{Probe, Wait};
use crate::protocol::call::as_words;
use crate::protocol::{Call, RankCall};

#[derive(Clone, Serialize, Deserialize)]
pub struct Envelope {
    pub from: u32,
    pub group: u64,
    pub packet: Packet,
}

/// An `id` is the number that the sender of the offer gave its transfer.
#[derive(Clone, Serialize, Deserialize)]
pub enum Packet {
    Offer(Offer),
    /// The receiver's own description of an offered message.
    Answer {
        id: u64,
        answer: RankCall,
    },
    /// The next `len` bytes of a message follow the envelope.
    Data {
        id: u64,
        len: usize,
    },
    /// The receiver has the whole message.
    Received {
        id: u64,
    },
    /// The answer to an offer to join a subgroup.
    Admission {
        id: u64,
        admission: Admission,
    },
    Probe(Probe),
    /// Each of these calls waits for the next, and the last for the first.
    Deadlock {
        cycle: Vec<Wait>,
    },
    /// The answer to a probe: its addressee is in a collective that waits for the prober.
    InCollective {
        id: u64,
    },
    WhomDoYouAwait,
    Awaiting(u32),
    /// The group has failed.
    Fault(u64),
    /// The sender has closed its communicator.
    Left {
        collectives: u64,
        last_fault: u64,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Offer {
    pub id: u64,
    pub tag: u64,
    #[serde(with = "as_words")]
    pub call: Call,
    /// In an offer to join a subgroup, the shared state that the sender has made for its server.
    pub state: Option<u64>,
}

/// The ranks here are those of the parent group.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Admission {
    /// The new group's id, and the shared state of the addressee's server.
    Granted {
        group: u64,
        state: u64,
    },
    Mismatch(RankCall, RankCall),
    /// This rank could not do its part.
    Refused(u32),
}

struct Queued {
    to: u32,
    group: u64,
    packet: Packet,
    /// The transfer that is not over until this has left.
    owner: Option<u64>,
}

/// Packets for one rank leave in order, and a rank that takes none holds up no other.
#[derive(Default)]
pub struct Outbox {
    queue: VecDeque<Queued>,
    /// The ranks that took nothing in the current flush.
    blocked: Vec<u32>,
}

impl Outbox {
    pub fn push(&mut self, to: u32, group: u64, packet: Packet) {
        self.queue.push_back(Queued {
            to,
            group,
            packet,
            owner: None,
        });
    }

    pub fn push_for(&mut self, transfer: u64, to: u32, group: u64, packet: Packet) {
        self.queue.push_back(Queued {
            to,
            group,
            packet,
            owner: Some(transfer),
        });
    }

    /// Queues a packet that will be repeated anyway, unless its addressee is not taking any.
    pub fn push_unless_blocked(&mut self, to: u32, group: u64, packet: Packet) {
        if !self.blocked.contains(&to) {
            self.push(to, group, packet);
        }
    }

    /// Whether a packet of some transfer has yet to leave.
    pub fn has_owned(&self) -> bool {
        self.queue.iter().any(|queued| queued.owner.is_some())
    }

    /// Who has yet to take a packet of this transfer.
    pub fn held_up_by(&self, transfer: u64) -> Option<u32> {
        self.queue
            .iter()
            .find(|queued| queued.owner == Some(transfer))
            .map(|queued| queued.to)
    }

    pub fn holds_group(&self, group: u64) -> bool {
        self.queue.iter().any(|queued| queued.group == group)
    }

    pub fn forget_group(&mut self, group: u64) {
        self.queue.retain(|queued| queued.group != group);
    }

    /// Sends what `try_send` will take, and returns whether it took any.
    pub fn flush(&mut self, mut try_send: impl FnMut(u32, &Envelope) -> bool, from: u32) -> bool {
        let Self { queue, blocked } = self;
        let before = queue.len();
        blocked.clear();
        queue.retain(
            |&Queued {
                 to,
                 group,
                 ref packet,
                 ..
             }| {
                if blocked.contains(&to) {
                    return true;
                }
                let has_left = try_send(
                    to,
                    &Envelope {
                        from,
                        group,
                        packet: packet.clone(),
                    },
                );
                blocked.extend((!has_left).then_some(to));
                !has_left
            },
        );
        queue.len() < before
    }
}
