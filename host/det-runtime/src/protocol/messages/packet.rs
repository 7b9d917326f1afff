//! What ranks send each other outside collectives, and the queue in which it waits to leave.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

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
    Left(Farewell),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Offer {
    pub id: u64,
    pub tag: u64,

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

/// A world rank's blocking call, as far as it waits for the next rank on a probe's path.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Wait {
    pub caller: RankCall,
    /// Both halves of a swap may wait for one peer. They are refused together, or the second would
    /// be paired with that peer's next call.
    pub transfers: [Option<(u64, Need)>; 2],
}

impl Wait {
    pub fn ids(&self) -> impl Iterator<Item = u64> + use<> {
        self.transfers.into_iter().flatten().map(|(id, _)| id)
    }
}

/// What a blocked transfer needs from its peer.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Need {
    /// That it takes the rank's offer.
    Taker,
    /// That it makes an offer with this tag.
    Offer(u64),
    /// That it asks the registry for the subgroup of this id.
    Subgroup(u64),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Probe {
    pub path: Vec<Wait>,
    /// How many collective calls the first rank on the path has made.
    pub collectives: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Farewell {
    /// How many collective calls the rank had made.
    pub collectives: u64,
    pub last_fault: u64,
}

struct Queued {
    to: u32,
    envelope: Envelope,
    /// The transfer that is not over until this has left.
    owner: Option<u64>,
}

/// Packets for one rank leave in order, and a rank that takes none holds up no other.
pub struct Outbox {
    from: u32,
    queue: VecDeque<Queued>,
    /// The ranks that took nothing in the current flush.
    blocked: Vec<u32>,
}

impl Outbox {
    pub fn new(from: u32) -> Self {
        Self {
            from,
            queue: VecDeque::new(),
            blocked: Vec::new(),
        }
    }

    pub fn push(&mut self, to: u32, group: u64, packet: Packet) {
        self.push_for(None, to, group, packet);
    }

    /// Queues a packet without which the transfer `owner`, if there is one, is not over.
    pub fn push_for(&mut self, owner: impl Into<Option<u64>>, to: u32, group: u64, packet: Packet) {
        let envelope = Envelope {
            from: self.from,
            group,
            packet,
        };
        let owner = owner.into();
        self.queue.push_back(Queued {
            to,
            envelope,
            owner,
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
        self.queue
            .iter()
            .any(|queued| queued.envelope.group == group)
    }

    pub fn forget_group(&mut self, group: u64) {
        self.queue.retain(|queued| queued.envelope.group != group);
    }

    /// Sends what `try_send` will take, and returns whether it took any.
    pub fn flush(&mut self, mut try_send: impl FnMut(u32, &Envelope) -> bool) -> bool {
        let before = self.queue.len();
        self.blocked.clear();
        self.queue.retain(|Queued { to, envelope, .. }| {
            if self.blocked.contains(to) {
                return true;
            }
            let has_left = try_send(*to, envelope);
            self.blocked.extend((!has_left).then_some(*to));
            !has_left
        });
        self.queue.len() < before
    }
}
