//! How the processes of one machine find each other, and come to share memory.
//!
//! The lowest rank listens, and each other rank greets it. It answers with the job's memory, the
//! rank joins that and says that it is ready, and once all are, they are told to start. At any
//! point, all may be told instead why the job cannot start.

mod first;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwright_det_pipeline::Shape;

use super::{JobName, Waiting};
use crate::launch::host::{Host, ProcessTimes};
use crate::local::Machine;
use crate::local::shm::{Listener, Socket};
use crate::options::{Deadline, NAP};
use crate::{Error, Options, hash};

/// Changes whenever a message between ranks or the layout of their shared memory does.
const PROTOCOL: u64 = 2;
/// How long a failed rendezvous stays open to tell latecomers why.
const LINGER: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(2);

/// What must be equal on all ranks.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    protocol: u64,
    ranks: u32,
    servers: u32,
    server_sizes: u64,
    scratch_bytes: u64,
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
struct Greeting {
    settings: Settings,
    /// The sender's place among the ranks of the machine.
    index: usize,
    /// How much longer it will wait. The first rank keeps that deadline, as it knows who is missing.
    patience: Duration,
    process: u32,
    times: ProcessTimes,
}

#[derive(Serialize, Deserialize)]
enum Message {
    Greeting(Greeting),
    /// It comes with the descriptors of the shared memory.
    Welcome,
    Ready,
    Start,
    Refusal(Refusal),
}

/// Why the job cannot start.
#[derive(Clone, Serialize, Deserialize)]
enum Refusal {
    Gone(u32),
    Late(u32),
    OutOfMemory { needed: u64, available: u64 },
    Misfit(String),
}

impl Refusal {
    /// What the others are told when `rank` meets an error of its own.
    fn because_of(error: &Error, rank: u32) -> Self {
        match *error {
            Error::OutOfMemory { needed, available } => Self::OutOfMemory { needed, available },
            Error::Setup(ref why) => Self::Misfit(why.chars().take(200).collect()),
            _ => Self::Gone(rank),
        }
    }

    fn into_error(self, deadline: &Deadline) -> Error {
        match self {
            Self::Gone(rank) => Error::Gone {
                rank,
                note: String::new(),
            },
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
            Self::Misfit(why) => Error::Setup(why),
        }
    }
}

fn send(
    socket: &Socket,
    message: &Message,
    descriptors: &[BorrowedFd<'_>],
    deadline: &mut Deadline,
) -> Result<(), Error> {
    let bytes = postcard::to_extend(message, Vec::new()).expect("a vector takes any message");
    while !socket.try_send(&bytes, descriptors)? {
        if deadline.has_passed()? {
            return Err(Error::Setup(
                "this user has too many descriptors in transit: see `ulimit -n`".into(),
            ));
        }
        std::thread::sleep(RETRY);
    }
    Ok(())
}

/// `None` if the other end has closed.
fn receive(socket: &Socket) -> Result<(Option<Message>, Vec<OwnedFd>), Error> {
    let (bytes, descriptors) = socket.receive()?;
    let unknown = |_| Message::Refusal(Refusal::Misfit("the ranks run different versions".into()));
    let message = (!bytes.is_empty()).then(|| postcard::from_bytes(&bytes).unwrap_or_else(unknown));
    Ok((message, descriptors))
}

/// Joins the processes that have these `ranks`, as the one at place `me` among them.
pub fn meet(
    job: JobName<'_>,
    ranks: &[u32],
    me: usize,
    settings: Settings,
    deadline: &mut Deadline,
) -> Result<Machine, Error> {
    let mut own = Greeting {
        settings,
        index: me,
        patience: deadline.remaining(),
        process: std::process::id(),
        times: ProcessTimes::now(),
    };
    loop {
        if me == 0
            && let Some(listener) = Listener::bind(job.text)?
        {
            return first::gather(listener, job, ranks, own, deadline);
        }
        // A second rank 0 greets the first, so that both are refused.
        if let Some(socket) = Socket::connect(job.text)? {
            own.patience = deadline.remaining();
            return visit(&socket, ranks, own, deadline);
        }
        if deadline.has_passed()? {
            return Err(Refusal::Late(ranks[0]).into_error(deadline));
        }
        (job.check)(Waiting::ForFirstRank(deadline.waited()))?;
        std::thread::sleep((deadline.waited() / 8).clamp(RETRY, NAP));
    }
}

fn visit(
    socket: &Socket,
    ranks: &[u32],
    own: Greeting,
    deadline: &mut Deadline,
) -> Result<Machine, Error> {
    send(socket, &Message::Greeting(own), &[], deadline)?;
    let mut machine = None;
    loop {
        while !socket.is_readable(NAP)? {
            if deadline.has_passed()? && deadline.waited() > deadline.timeout() + LINGER {
                return Err(Refusal::Late(ranks[0]).into_error(deadline));
            }
        }
        let (message, descriptors) = receive(socket)?;
        match (message, descriptors.try_into(), machine.take()) {
            (Some(Message::Welcome), Ok(descriptors), None) => {
                let joined = Machine::join_shared(
                    descriptors,
                    ranks.len(),
                    own.index,
                    own.settings.scratch_bytes,
                );
                let report = match &joined {
                    Ok(_) => Message::Ready,
                    Err(error) => Message::Refusal(Refusal::because_of(error, ranks[own.index])),
                };
                send(socket, &report, &[], deadline)?;
                machine = Some(joined?);
            }
            (Some(Message::Start), _, Some(machine)) => return Ok(machine),
            (Some(Message::Refusal(refusal)), ..) => return Err(refusal.into_error(deadline)),
            _ => return Err(Refusal::Gone(ranks[0]).into_error(deadline)),
        }
    }
}
