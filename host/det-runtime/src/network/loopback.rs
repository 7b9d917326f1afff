//! A network between threads, which can delay, cut off or kill a rank at any of its steps.
//!
//! It is as unforgiving as MPI. Only a small message leaves before its receive is posted, data
//! moves only while one end polls, and a transfer that has been matched cannot be cancelled: it
//! goes on writing, however long ago its owner gave up.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Connection, End, Network};
use crate::local::Span;
use crate::lock;

const EAGER_BYTES: usize = 256;
const BYTES_PER_POLL: usize = 8 << 10;

#[derive(Clone, Copy, Debug)]
pub enum InjectedFault {
    /// This message, and so all after it on its link, are held back for a while.
    Delay(Duration),
    /// From now on, nothing passes between the rank's host and any other.
    Cut,
    /// The rank's thread unwinds, it sends nothing more, and transfers with it fail.
    Kill,
}

/// What happens to a `rank` when it posts its transfer number `step`.
#[derive(Clone, Copy, Debug)]
pub struct Script {
    pub rank: u32,
    pub step: usize,
    pub fault: InjectedFault,
}

struct Transfer {
    owner: u32,
    end: End,
    channel: u64,
    bytes: Span,
    /// The copy of a small message, which lets its send complete at once.
    eager: Option<Vec<u8>>,
    not_before: Instant,
    partner: Option<usize>,
    moved: usize,
    is_complete: bool,
}

#[derive(Default)]
struct State {
    /// A ticket is a place here.
    transfers: Vec<Transfer>,
    /// In the order of posting.
    unmatched: Vec<usize>,
    steps: usize,
    is_cut: bool,
    is_dead: bool,
}

pub struct Hub {
    /// The host of each rank.
    hosts: Vec<u32>,
    script: Option<Script>,
    state: Mutex<State>,
}

struct Port {
    hub: Arc<Hub>,
    rank: u32,
}

impl Hub {
    pub fn new(hosts: Vec<u32>, script: Option<Script>) -> Arc<Self> {
        Arc::new(Self {
            hosts,
            script,
            state: Mutex::default(),
        })
    }

    pub fn connect(self: &Arc<Self>, rank: u32) -> Arc<Connection> {
        Connection::new(
            Box::new(Port {
                hub: self.clone(),
                rank,
            }),
            rank,
            self.hosts.len() as u32,
        )
    }

    /// How many transfers the script's rank has posted.
    pub fn steps(&self) -> usize {
        lock(&self.state).steps
    }

    fn is_dead(&self, state: &State, rank: u32) -> bool {
        state.is_dead && self.script.is_some_and(|script| script.rank == rank)
    }

    fn is_severed(&self, state: &State, ends: [u32; 2]) -> bool {
        let Some(script) = self.script else {
            return false;
        };
        let [one, other] =
            ends.map(|rank| self.hosts[rank as usize] == self.hosts[script.rank as usize]);
        (state.is_cut && one != other) || ends.iter().any(|&rank| self.is_dead(state, rank))
    }
}

impl Transfer {
    fn is_for(&self, receive: &Self) -> bool {
        let takes_sender =
            [End::ReceiveFrom(self.owner), End::ReceiveFromAny].contains(&receive.end);
        self.end == End::SendTo(receive.owner) && self.channel == receive.channel && takes_sender
    }
}

impl Network for Port {
    unsafe fn post(&self, end: End, channel: u64, bytes: Span) -> io::Result<usize> {
        let mut state = lock(&self.hub.state);
        let mut not_before = Instant::now();
        if let Some(script) = self.hub.script.filter(|script| script.rank == self.rank) {
            state.steps += 1;
            match script.fault {
                _ if state.steps - 1 != script.step => {}
                InjectedFault::Delay(delay) => not_before += delay,
                InjectedFault::Cut => state.is_cut = true,
                InjectedFault::Kill => {
                    state.is_dead = true;
                    std::panic::resume_unwind(Box::new("killed"));
                }
            }
        }
        let is_lost =
            matches!(end, End::SendTo(to) if self.hub.is_severed(&state, [self.rank, to]));
        // SAFETY: our caller keeps the bytes of a send valid and unchanged.
        let copy = || unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) }.to_vec();
        let eager = (matches!(end, End::SendTo(_)) && bytes.len() <= EAGER_BYTES).then(copy);
        let is_complete = eager.is_some();
        let mut new = Transfer {
            owner: self.rank,
            end,
            channel,
            bytes,
            eager,
            not_before,
            partner: None,
            moved: 0,
            is_complete,
        };
        let State {
            transfers,
            unmatched,
            ..
        } = &mut *state;
        let ticket = transfers.len();
        let matches =
            |&other: &usize| new.is_for(&transfers[other]) || transfers[other].is_for(&new);
        match unmatched.iter().position(matches) {
            _ if is_lost => {}
            Some(place) => {
                let partner = unmatched.remove(place);
                transfers[partner].partner = Some(ticket);
                new.partner = Some(partner);
            }
            None => unmatched.push(ticket),
        }
        transfers.push(new);
        Ok(ticket)
    }

    fn poll(&self, ticket: usize) -> io::Result<bool> {
        let mut state = lock(&self.hub.state);
        let Transfer {
            end,
            partner,
            is_complete,
            ..
        } = state.transfers[ticket];
        if is_complete {
            return Ok(true);
        }
        if let End::SendTo(peer) | End::ReceiveFrom(peer) = end
            && self.hub.is_dead(&state, peer)
        {
            return Err(io::Error::other("the connection was reset"));
        }
        let Some(partner) = partner else {
            return Ok(false);
        };
        let tickets = if matches!(end, End::SendTo(_)) {
            [ticket, partner]
        } else {
            [partner, ticket]
        };
        let is_severed = self
            .hub
            .is_severed(&state, tickets.map(|ticket| state.transfers[ticket].owner));
        let [send, receive] = state
            .transfers
            .get_disjoint_mut(tickets)
            .expect("two transfers");
        // A small message that left in time arrives, or it would block the receive that it matched.
        if (is_severed && send.eager.is_none())
            || Instant::now() < send.not_before.max(receive.not_before)
        {
            return Ok(false);
        }
        let source = send.eager.as_deref().map_or(send.bytes, Span::reading);
        let range = receive.moved as u64..source.len().min(receive.moved + BYTES_PER_POLL) as u64;
        let target = receive.bytes.slice(range.clone());
        // SAFETY: neither transfer is complete or was cancelled, so both owners keep their bytes.
        unsafe {
            target
                .as_mut_ptr()
                .copy_from_nonoverlapping(source.slice(range).as_ptr(), target.len())
        };
        receive.moved += target.len();
        receive.is_complete = receive.moved == source.len();
        send.is_complete |= receive.is_complete;
        Ok(receive.is_complete)
    }

    fn abandon(&self, ticket: usize) -> bool {
        let mut state = lock(&self.hub.state);
        let Transfer {
            end,
            partner,
            is_complete,
            ..
        } = state.transfers[ticket];
        let can_cancel = partner.is_none() && !matches!(end, End::SendTo(_));
        state
            .unmatched
            .retain(|&other| other != ticket || !can_cancel);
        can_cancel || is_complete
    }

    fn channels(&self) -> u64 {
        // The fewest that MPI promises.
        32_768
    }

    fn note_failure(&self) {}

    fn check_thread(&self) -> Result<(), &'static str> {
        Ok(())
    }

    fn allows_background_thread(&self) -> bool {
        true
    }
}
