//! What the ranks of a rendezvous say to each other.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwright_det_pipeline::Shape;

use crate::launch::host::{Host, ProcessTimes};
use crate::local::shm::Socket;
use crate::options::Deadline;
use crate::protocol::startup::meeting::{decode, encode};
use crate::{Error, Options, hash};

/// Changes whenever a message between ranks or the layout of their shared memory does.
const PROTOCOL: u64 = 3;
/// How long a failed rendezvous stays open to tell latecomers why.
pub const LINGER: Duration = Duration::from_secs(2);
pub const RETRY_INTERVAL: Duration = Duration::from_millis(2);

/// What must be equal on all ranks.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    protocol: u64,
    pub ranks: u32,
    pub servers: u32,
    server_sizes: u64,
    pub scratch_bytes: u64,
}

impl Settings {
    pub fn new(shape: Shape<'_>, options: &Options) -> Self {
        let ends = (0..shape.servers()).map(|server| shape.ranks_of(server).end.into());
        Self {
            protocol: PROTOCOL,
            ranks: shape.ranks(),
            servers: shape.servers(),
            server_sizes: hash::of_words(ends),
            scratch_bytes: options.scratch_bytes,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Greeting {
    pub settings: Settings,
    /// The sender's place among the ranks of the machine.
    pub index: usize,
    /// How much longer it will wait. The first rank keeps that deadline, as it knows who is missing.
    pub remaining_timeout: Duration,
    pub process: u32,
    pub times: ProcessTimes,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Greeting(Greeting),
    /// It comes with the descriptors of the shared memory.
    Welcome,
    Ready,
    Start,
    Refusal(Refusal),
}

/// Why the job cannot start.
#[derive(Clone, Serialize, Deserialize)]
pub enum Refusal {
    Gone(u32),
    Late(u32),
    OutOfMemory { needed: u64, available: u64 },
    Setup(String),
}

impl Refusal {
    /// What the others are told when `rank` meets an error of its own.
    pub fn because_of(error: &Error, rank: u32) -> Self {
        match *error {
            Error::OutOfMemory { needed, available } => Self::OutOfMemory { needed, available },
            Error::Setup(ref why) => Self::Setup(why.chars().take(200).collect()),
            _ => Self::Gone(rank),
        }
    }

    pub fn into_error(self, deadline: &Deadline) -> Error {
        match self {
            Self::Gone(rank) => Error::gone(rank),
            Self::Late(rank) => {
                let host = Host::this_one().name;
                let note = format!(
                    " on this host, {host:?}; shared memory does not reach ranks on other hosts"
                );
                Error::Timeout {
                    rank,
                    timeout: deadline.timeout(),
                    note,
                }
            }
            Self::OutOfMemory { needed, available } => Error::OutOfMemory { needed, available },
            Self::Setup(why) => Error::Setup(why),
        }
    }
}

pub fn send(
    socket: &Socket,
    message: &Message,
    descriptors: &[BorrowedFd<'_>],
    deadline: &mut Deadline,
) -> Result<(), Error> {
    let bytes = encode(message);
    while !socket.try_send(&bytes, descriptors)? {
        if deadline.has_passed()? {
            return Err(Error::Setup(
                "this user has too many descriptors in transit: see `ulimit -n`".into(),
            ));
        }
        std::thread::sleep(RETRY_INTERVAL);
    }
    Ok(())
}

/// `None` if the other end has closed.
pub fn receive(socket: &Socket) -> Result<(Option<Message>, Vec<OwnedFd>), Error> {
    let (bytes, descriptors) = socket.receive()?;
    let unknown = |error: Error| Message::Refusal(Refusal::Setup(error.to_string()));
    let message = (!bytes.is_empty()).then(|| decode(&bytes).unwrap_or_else(unknown));
    Ok((message, descriptors))
}
