//! Matching offers with receives, and moving a matched message's data. Nothing here waits.
//!
//! Messages from one rank with one tag match in the order in which they were posted. Ranks here
//! are world ranks.

use std::any::Any;
use std::collections::HashSet;

use super::packet::{Admission, Offer, Outbox, Packet};
use crate::protocol::{Call, RankCall};

/// Callers' tags have 32 bits.
pub const SUBGROUP_TAG: u64 = 1 << 32;

/// The buffer of a transfer that does not block.
pub trait OwnedBuffer: Any + Send {
    fn bytes(&self) -> &[u8];
    fn bytes_mut(&mut self) -> &mut [u8];
}

/// The buffers of a blocking call. They stay with its thread, which lends them each time that it
/// moves packets.
#[derive(Default)]
pub struct Lent<'a> {
    pub send: Option<(u64, &'a [u8])>,
    pub receive: Option<(u64, &'a mut [u8])>,
    /// How many transfers the lending thread waits for.
    pub transfers: usize,
}

#[derive(Clone, Copy)]
pub enum Role {
    Send,
    Receive,
    /// Asks the leader of a subgroup to be admitted, with the shared state made for our server.
    Join(Option<u64>),
    /// Waits, as the leader, until a member has asked.
    AwaitJoin,
    /// Answers the member that has asked with the offer of this number.
    Admit(u64, Admission),
    /// Stands for a thread's wait until another asks the registry for the subgroup of this id. No
    /// packet completes it, and it exists so that a deadlock through it is found.
    AwaitThread(u64),
}

#[derive(Clone, Copy)]
pub enum Outcome {
    Complete,
    /// The other end has another type or length, or waits for us in another call.
    Mismatch(RankCall),
    /// The other end waits for us in a collective, which the caller must now join.
    PeerIsInCollective,
    Asked(Offer),
    Admission(Admission),
}

#[derive(Clone, Copy)]
pub(super) enum State {
    Unmatched,
    /// So many bytes have moved of the offer with this number.
    Moving {
        offer: u64,
        bytes: usize,
    },
    Over(Outcome),
}

/// A transfer as its caller describes it.
#[derive(Clone, Copy)]
pub struct Posting {
    pub role: Role,
    /// `None` until a receive from any rank is matched.
    pub peer: Option<u32>,
    pub tag: u64,
    pub call: Call,
    pub bytes: usize,
}

pub struct Transfer {
    pub(super) id: u64,
    pub(super) group: u64,
    pub(super) posting: Posting,
    pub(super) state: State,
    /// `None` for a transfer of a blocking call.
    pub(super) buffer: Option<Box<dyn OwnedBuffer>>,
    /// Whether its handle was dropped, so that nobody will come for it.
    pub(super) is_detached: bool,
}

/// An offer for which no receive has been posted.
pub(super) struct Unexpected {
    pub from: u32,
    pub group: u64,
    pub offer: Offer,
}

pub(super) struct Matcher {
    pub me: u32,
    /// In the order of posting.
    pub transfers: Vec<Transfer>,
    pub unexpected: Vec<Unexpected>,
    /// The ids of the subgroups that this thread has asked the registry for.
    pub asked_subgroups: HashSet<u64>,
    next_id: u64,
}

impl Transfer {
    fn takes(&self, unexpected: &Unexpected) -> bool {
        let Posting {
            role, peer, tag, ..
        } = self.posting;
        matches!(
            (role, self.state),
            (Role::Receive | Role::AwaitJoin, State::Unmatched)
        ) && (self.group, tag) == (unexpected.group, unexpected.offer.tag)
            && peer.is_none_or(|peer| peer == unexpected.from)
    }

    /// Starts moving data if the other end describes the message as we do.
    fn start(&mut self, offer: u64, other: RankCall) {
        self.state = if !self.posting.call.carries_the_same_as(other.call) {
            State::Over(Outcome::Mismatch(other))
        } else if self.posting.bytes == 0 {
            State::Over(Outcome::Complete)
        } else {
            State::Moving { offer, bytes: 0 }
        };
    }

    /// Takes an offer, and returns whether that uses it up. An offer to join a subgroup stays until
    /// it is answered, as its sender is still waiting.
    fn take(&mut self, outbox: &mut Outbox, me: u32, unexpected: &Unexpected) -> bool {
        let Unexpected { from, offer, .. } = *unexpected;
        if let Role::AwaitJoin = self.posting.role {
            self.state = State::Over(Outcome::Asked(offer));
            return false;
        }
        self.posting.peer = Some(from);
        self.start(offer.id, RankCall::new(from, offer.call));
        let id = offer.id;
        let answer = RankCall::new(me, self.posting.call);
        outbox.push_for(self.id, from, self.group, Packet::Answer { id, answer });
        true
    }
}

impl Matcher {
    pub fn new(me: u32) -> Self {
        Self {
            me,
            transfers: Vec::new(),
            unexpected: Vec::new(),
            asked_subgroups: HashSet::new(),
            next_id: 0,
        }
    }

    /// Starts a transfer, and returns its number.
    pub fn post(
        &mut self,
        outbox: &mut Outbox,
        group: u64,
        posting: Posting,
        buffer: Option<Box<dyn OwnedBuffer>>,
    ) -> u64 {
        self.next_id += 1;
        let id = self.next_id;
        let mut transfer = Transfer {
            id,
            group,
            posting,
            state: State::Unmatched,
            buffer,
            is_detached: false,
        };
        let Posting { tag, call, .. } = posting;
        let offer = |state| {
            Packet::Offer(Offer {
                id,
                tag,
                call,
                state,
            })
        };
        match (posting.role, posting.peer) {
            (Role::Send, Some(to)) => outbox.push_for(id, to, group, offer(None)),
            (Role::Join(state), Some(to)) => outbox.push_for(id, to, group, offer(state)),
            (Role::Admit(offer, admission), Some(to)) => {
                let is_request =
                    |other: &mut Unexpected| (other.from, other.offer.id) == (to, offer);
                if self.unexpected.extract_if(.., is_request).next().is_some() {
                    let packet = Packet::Admission {
                        id: offer,
                        admission,
                    };
                    outbox.push_for(id, to, group, packet);
                }
                transfer.state = State::Over(Outcome::Complete);
            }
            _ => {
                let found = self
                    .unexpected
                    .iter()
                    .position(|other| transfer.takes(other));
                if let Some(place) =
                    found.filter(|&place| transfer.take(outbox, self.me, &self.unexpected[place]))
                {
                    self.unexpected.remove(place);
                }
            }
        }
        self.transfers.push(transfer);
        id
    }

    fn place_of(&self, id: u64) -> Option<usize> {
        self.transfers
            .binary_search_by_key(&id, |transfer| transfer.id)
            .ok()
    }

    pub fn find(&mut self, id: u64) -> Option<&mut Transfer> {
        self.place_of(id).map(|place| &mut self.transfers[place])
    }

    pub fn remove(&mut self, id: u64) -> Option<Transfer> {
        self.place_of(id).map(|place| self.transfers.remove(place))
    }

    pub fn finish(&mut self, id: u64, outcome: Outcome) {
        if let Some(transfer) = self
            .find(id)
            .filter(|transfer| !matches!(transfer.state, State::Over(_)))
        {
            transfer.state = State::Over(outcome);
        }
    }

    pub fn on_offer(&mut self, outbox: &mut Outbox, from: u32, group: u64, offer: Offer) {
        let unexpected = Unexpected { from, group, offer };
        let taker = self
            .transfers
            .iter_mut()
            .find(|transfer| transfer.takes(&unexpected));
        if !taker.is_some_and(|transfer| transfer.take(outbox, self.me, &unexpected)) {
            self.unexpected.push(unexpected);
        }
    }

    pub fn on_answer(&mut self, id: u64, answer: RankCall) {
        if let Some(transfer) = self
            .find(id)
            .filter(|transfer| matches!(transfer.state, State::Unmatched))
        {
            transfer.start(id, answer);
        }
    }

    /// Stores some data, and returns false if only another thread has the buffer for it.
    pub fn on_data(
        &mut self,
        outbox: &mut Outbox,
        lent: &mut Lent<'_>,
        from: u32,
        id: u64,
        data: &[u8],
    ) -> bool {
        let receives = self
            .transfers
            .iter_mut()
            .filter(|transfer| matches!(transfer.posting.role, Role::Receive));
        let mut from_sender = receives.filter(|transfer| transfer.posting.peer == Some(from));
        let found = from_sender.find_map(|transfer| match transfer.state {
            State::Moving { offer, bytes } if offer == id => Some((transfer, bytes)),
            _ => None,
        });
        // The receive may have been given up after a fault.
        let Some((transfer, start)) = found else {
            return true;
        };
        let buffer = match (&mut transfer.buffer, &mut lent.receive) {
            (Some(owned), _) => owned.bytes_mut(),
            (None, Some((lent_for, buffer))) if *lent_for == transfer.id => buffer,
            (None, _) => return false,
        };
        let end = start + data.len();
        buffer[start..end].copy_from_slice(data);
        transfer.state = State::Moving {
            offer: id,
            bytes: end,
        };
        if end == transfer.posting.bytes {
            transfer.state = State::Over(Outcome::Complete);
            outbox.push_for(transfer.id, from, transfer.group, Packet::Received { id });
        }
        true
    }

    /// Gives the next data of every matched send to `try_send`, which returns how much of it has
    /// left. Returns whether any has.
    pub fn send_data(
        &mut self,
        lent: &Lent<'_>,
        mut try_send: impl FnMut(u32, u64, u64, &[u8]) -> usize,
    ) -> bool {
        let mut has_moved = false;
        for transfer in &mut self.transfers {
            let Transfer { id, posting, .. } = *transfer;
            let (Role::Send, Some(to), State::Moving { bytes, .. }) =
                (posting.role, posting.peer, &mut transfer.state)
            else {
                continue;
            };
            let data = match (&transfer.buffer, lent.send) {
                (Some(owned), _) => owned.bytes(),
                (None, Some((lent_for, data))) if lent_for == id => data,
                (None, _) => continue,
            };
            if *bytes < posting.bytes {
                let sent = try_send(to, transfer.group, id, &data[*bytes..posting.bytes]);
                *bytes += sent;
                has_moved |= sent > 0;
            }
        }
        has_moved
    }

    pub fn forget_group(&mut self, group: u64) -> Vec<Transfer> {
        self.unexpected
            .retain(|unexpected| unexpected.group != group);
        self.transfers
            .extract_if(.., |transfer| transfer.group == group)
            .collect()
    }
}
