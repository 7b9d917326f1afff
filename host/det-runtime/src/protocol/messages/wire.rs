//! Carrying packets: through the inbox of a rank that shares our memory, or else over the network.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use super::packet::{Envelope, Packet};
use crate::local::PACKET_BYTES;
use crate::network::{Connection, End, Request};
use crate::protocol::channel;
use crate::protocol::links::Links;

/// More data than in an inbox's packet, as each costs a network a round trip.
const NETWORK_DATA_BYTES: usize = 512 << 10;
/// More than the envelope of a data packet takes.
const DATA_ENVELOPE_BYTES: usize = 64;
/// The most envelopes and bodies that are on their way to one rank.
const MOST_PACKETS_IN_FLIGHT: usize = 8;

pub struct Wire {
    encoded: Vec<u8>,
    network: Option<NetworkPackets>,
    /// Set while a thread that must not use the network moves packets.
    pub avoids_network: bool,
}

/// One receive takes the envelopes of all ranks. Data follows as a message of its own, or a rank
/// that stalled in the middle of it would leave us deaf to all others.
struct NetworkPackets {
    connection: Arc<Connection>,
    incoming: Option<Request>,
    /// The data that envelopes have announced, in their order.
    bodies: Vec<(Envelope, Request)>,
    outgoing: Vec<(u32, Request)>,
    spare: Vec<Vec<u8>>,
    failures: Failures,
}

/// What the network said when it failed on the way to a rank. Under this rank's own number is a
/// failure to receive envelopes.
#[derive(Default)]
struct Failures(HashMap<u32, String>);

impl Failures {
    fn note<T>(&mut self, rank: u32, outcome: io::Result<T>) -> Option<T> {
        outcome
            .map_err(|cause| self.0.insert(rank, cause.to_string()))
            .ok()
    }
}

fn open(bytes: &[u8]) -> (Envelope, &[u8]) {
    postcard::take_from_bytes(bytes).expect("a packet")
}

impl Wire {
    pub fn new(links: &Links) -> Self {
        Self {
            encoded: Vec::new(),
            network: links.network.clone().map(NetworkPackets::new),
            avoids_network: false,
        }
    }

    fn usable_network(&mut self) -> Option<&mut NetworkPackets> {
        let network = self.network.as_mut().filter(|_| !self.avoids_network)?;
        network
            .connection
            .network
            .check_thread()
            .is_ok()
            .then_some(network)
    }

    /// Sends a packet to a world rank, unless there is no room for it now.
    pub fn try_send(&mut self, links: &Links, to: u32, envelope: &Envelope, data: &[u8]) -> bool {
        let mut head = std::mem::take(&mut self.encoded);
        head.clear();
        let head = postcard::to_extend(envelope, head).expect("a vector takes any packet");
        let has_left = match links.through_memory(to) {
            Some(index) => links.machine.inbox(index).try_put(&head, data),
            None => self
                .usable_network()
                .is_some_and(|network| network.try_send(to, &head, data)),
        };
        self.encoded = head;
        has_left
    }

    /// Sends as much of the `rest` of a message as one packet takes, and returns how much that was.
    pub fn try_send_data(
        &mut self,
        links: &Links,
        to: u32,
        group: u64,
        id: u64,
        rest: &[u8],
    ) -> usize {
        let room = links
            .through_memory(to)
            .map_or(NETWORK_DATA_BYTES, |_| PACKET_BYTES - DATA_ENVELOPE_BYTES);
        let len = rest.len().min(room);
        let envelope = Envelope {
            from: links.rank,
            group,
            packet: Packet::Data { id, len },
        };
        if self.try_send(links, to, &envelope, &rest[..len]) {
            len
        } else {
            0
        }
    }

    /// Shows the next packet and its data to `take`, which returns false to leave it where it is.
    /// Returns whether anything has moved.
    pub fn receive(
        &mut self,
        links: &Links,
        take: &mut impl FnMut(Envelope, &[u8]) -> bool,
    ) -> bool {
        let from_inbox = links.machine.own_inbox().try_take(|bytes| {
            let (envelope, data) = open(bytes);
            let streams_from = (!data.is_empty()).then_some(envelope.from);
            take(envelope, data).then_some(streams_from)
        });
        // A rank that streams to us may be asleep until there is room.
        if let Some(sender) = from_inbox
            .flatten()
            .and_then(|sender| links.through_memory(sender))
        {
            links.machine.inbox(sender).doorbell.ring();
        }
        let from_network = self.usable_network().is_some_and(|network| {
            network.collect_sent();
            network.receive_envelope(take) | network.receive_body(take)
        });
        from_inbox.is_some() || from_network
    }

    /// Whether the network is done with all that was sent.
    pub fn is_idle(&self) -> bool {
        self.network
            .as_ref()
            .is_none_or(|network| network.outgoing.is_empty())
    }

    pub fn is_sending_to(&self, rank: u32) -> bool {
        self.network
            .iter()
            .flat_map(|network| &network.outgoing)
            .any(|(to, _)| *to == rank)
    }

    pub fn failure(&self, awaited: u32) -> Option<(u32, String)> {
        let network = self.network.as_ref()?;
        let ranks = [awaited, network.connection.rank];
        ranks
            .into_iter()
            .find_map(|rank| Some((rank, network.failures.0.get(&rank)?.clone())))
    }
}

impl NetworkPackets {
    fn new(connection: Arc<Connection>) -> Self {
        let mut packets = Self {
            connection,
            incoming: None,
            bodies: Vec::new(),
            outgoing: Vec::new(),
            spare: Vec::new(),
            failures: Failures::default(),
        };
        packets.listen(vec![0; PACKET_BYTES]);
        packets
    }

    fn listen(&mut self, buffer: Vec<u8>) {
        let posted = self
            .connection
            .post(End::ReceiveFromAny, channel::ENVELOPES, buffer.into());
        self.incoming = self.failures.note(self.connection.rank, posted);
    }

    fn try_send(&mut self, to: u32, head: &[u8], data: &[u8]) -> bool {
        if self.outgoing.iter().filter(|(peer, _)| *peer == to).count() >= MOST_PACKETS_IN_FLIGHT {
            return false;
        }
        let messages = [(channel::ENVELOPES, head), (channel::BODIES, data)];
        for (channel, contents) in messages
            .into_iter()
            .filter(|(_, contents)| !contents.is_empty())
        {
            let mut bytes = self.spare.pop().unwrap_or_default();
            bytes.clear();
            bytes.extend_from_slice(contents);
            let posted = self.connection.post(End::SendTo(to), channel, bytes.into());
            self.outgoing
                .extend(self.failures.note(to, posted).map(|request| (to, request)));
        }
        true
    }

    fn collect_sent(&mut self) {
        let has_ended = |(to, request): &mut (u32, Request)| {
            self.failures.note(*to, request.is_complete()) != Some(false)
        };
        let ended = self.outgoing.extract_if(.., has_ended);
        self.spare
            .extend(ended.filter_map(|(_, request)| request.into_bytes()));
    }

    fn receive_envelope(&mut self, take: &mut impl FnMut(Envelope, &[u8]) -> bool) -> bool {
        let has_ended = |request: &mut Request| {
            self.failures
                .note(self.connection.rank, request.is_complete())
                != Some(false)
        };
        let Some(bytes) = self
            .incoming
            .take_if(has_ended)
            .and_then(Request::into_bytes)
        else {
            return false;
        };
        let (envelope, _) = open(&bytes);
        self.listen(bytes);
        if let Packet::Data { len, .. } = envelope.packet {
            let mut room = self.spare.pop().unwrap_or_default();
            room.resize(len, 0);
            let end = End::ReceiveFrom(envelope.from);
            let posted = self.connection.post(end, channel::BODIES, room.into());
            let request = self.failures.note(envelope.from, posted);
            self.bodies
                .extend(request.map(|request| (envelope, request)));
        } else {
            // Only data is ever left where it is.
            take(envelope, &[]);
        }
        true
    }

    fn receive_body(&mut self, take: &mut impl FnMut(Envelope, &[u8]) -> bool) -> bool {
        for place in 0..self.bodies.len() {
            let (earlier, [(envelope, request), ..]) = self.bodies.split_at_mut(place) else {
                break;
            };
            let is_next = earlier.iter().all(|(other, _)| other.from != envelope.from);
            let is_there =
                is_next && self.failures.note(envelope.from, request.is_complete()) == Some(true);
            if is_there
                && request
                    .bytes()
                    .is_some_and(|data| take(envelope.clone(), data))
            {
                self.spare.extend(self.bodies.remove(place).1.into_bytes());
                return true;
            }
        }
        false
    }
}
