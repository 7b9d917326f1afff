//! Moving bytes between machines. A network knows nothing of calls, groups or deadlines.
//!
//! A network may be unable to stop a transfer that has begun. So it is never given a caller's
//! memory, only a [`Buffer`] that can be leaked if need be, and giving up never ends the process.

#[cfg(feature = "mpi")]
pub mod lifelines;
#[cfg(all(test, target_os = "linux"))]
pub mod loopback;
#[cfg(feature = "mpi")]
pub mod mpi;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::local::{Block, Span};

/// MPI sends this much over TCP without first asking whether the receiver is ready.
const EAGER_BYTES: usize = 63 << 10;
/// Beside a longer message, that round trip no longer counts. Below it, asking costs more than MPI's copy of each part.
const MOST_FRAGMENTED_BYTES: usize = 1 << 20;

/// The parts in which a message of a collective travels.
pub fn fragments(message: Span) -> impl Iterator<Item = Span> {
    let len = message.len();
    let step = if len <= MOST_FRAGMENTED_BYTES {
        EAGER_BYTES
    } else {
        len
    };
    (0..len)
        .step_by(step)
        .map(move |start| message.slice(start as u64..len.min(start + step) as u64))
}

/// One end of a message, with the rank at the other end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    SendTo(u32),
    ReceiveFrom(u32),
    ReceiveFromAny,
}

/// Reliable messages between the ranks of a job. Those from one rank to another on one channel
/// keep their order. A small message leaves without waiting for its receiver.
pub trait Network: Send + Sync {
    /// Starts a transfer, and returns a ticket for it. A receive may be longer than its message.
    ///
    /// # Safety
    /// The bytes stay valid until `poll` or `abandon` has returned true for the ticket. Until then,
    /// nothing writes to those of a send or uses those of a receive.
    unsafe fn post(&self, end: End, channel: u64, bytes: Span) -> io::Result<usize>;

    /// Whether a transfer is complete, which uses up its ticket. After an error, abandon it.
    fn poll(&self, ticket: usize) -> io::Result<bool>;

    /// Cancels a transfer, and returns whether its bytes are sure never to be touched again.
    fn abandon(&self, ticket: usize) -> bool;

    /// Channels are numbered below this. Each group takes one, so making a group asks nothing of
    /// the network and cannot hang in it.
    fn channels(&self) -> u64;

    /// Says that some rank may never reach the end of the job, so that nothing waits for it there.
    fn note_failure(&self);

    /// Why the calling thread must not use the network, if it must not.
    fn check_thread(&self) -> Result<(), &'static str>;

    /// Whether a thread of ours may use it at any time, whatever the program is doing.
    fn allows_background_thread(&self) -> bool;
}

/// A rank's end of a network.
pub struct Connection {
    pub network: Box<dyn Network>,
    pub rank: u32,
    /// For each rank, whether this one has exchanged a message with it.
    contacted: Box<[AtomicBool]>,
    /// Set at the end of start-up, if the job has several hosts.
    #[cfg(feature = "mpi")]
    pub lifelines: std::sync::OnceLock<lifelines::Lifelines>,
}

impl Connection {
    #[allow(dead_code, reason = "a build may have no network")]
    pub fn new(network: Box<dyn Network>, rank: u32, ranks: u32) -> Arc<Self> {
        let contacted = (0..ranks).map(|_| AtomicBool::new(false)).collect();
        Arc::new(Self {
            network,
            rank,
            contacted,
            #[cfg(feature = "mpi")]
            lifelines: std::sync::OnceLock::new(),
        })
    }

    pub fn ranks(&self) -> u32 {
        self.contacted.len() as u32
    }

    pub fn has_contacted(&self, rank: u32) -> bool {
        self.contacted[rank as usize].load(Relaxed)
    }

    /// Whether a rank of another host is known to have died.
    #[cfg_attr(
        not(feature = "mpi"),
        expect(
            unused_variables,
            clippy::unused_self,
            reason = "only MPI has lifelines"
        )
    )]
    pub fn has_died(&self, rank: u32) -> bool {
        #[cfg(feature = "mpi")]
        if let Some(lifelines) = self.lifelines.get() {
            return lifelines.has_died(rank);
        }
        false
    }

    pub fn post(
        self: &Arc<Self>,
        end: End,
        channel: u64,
        mut buffer: Buffer,
    ) -> io::Result<Request> {
        if let End::SendTo(peer) | End::ReceiveFrom(peer) = end {
            self.contacted[peer as usize].store(true, Relaxed);
            #[cfg(feature = "mpi")]
            if let Some(lifelines) = self.lifelines.get() {
                lifelines.attach(peer);
            }
        }
        let span = match &mut buffer.0 {
            Memory::Bytes(bytes) => Span::writing(bytes),
            Memory::Scratch(span, _) => *span,
        };
        // SAFETY: the request owns the buffer, gives it back only once the transfer is complete,
        // and leaks it if the transfer cannot be stopped.
        let ticket = unsafe { self.network.post(end, channel, span)? };
        Ok(Request {
            connection: self.clone(),
            ticket: Some(ticket),
            buffer: Some(buffer),
        })
    }
}

/// Memory that a transfer keeps alive.
pub struct Buffer(Memory);

enum Memory {
    Bytes(Vec<u8>),
    Scratch(
        Span,
        #[expect(dead_code, reason = "it keeps the span mapped")] Block,
    ),
}

impl Buffer {
    /// # Safety
    /// `span` lies in `scratch`. Until the transfer is complete, nothing else writes to it or, if
    /// it is received into, reads it; and if it never completes, that holds for ever.
    pub unsafe fn in_scratch(span: Span, scratch: &Block) -> Self {
        Self(Memory::Scratch(span, scratch.clone()))
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Memory::Bytes(bytes))
    }
}

/// A transfer under way. Dropping it gives up.
pub struct Request {
    connection: Arc<Connection>,
    /// `None` once the transfer is complete.
    ticket: Option<usize>,
    buffer: Option<Buffer>,
}

impl Request {
    pub fn is_complete(&mut self) -> io::Result<bool> {
        if let Some(ticket) = self.ticket
            && self.connection.network.poll(ticket)?
        {
            self.ticket = None;
        }
        Ok(self.ticket.is_none())
    }

    /// The vector that was posted, once the transfer is complete.
    pub fn bytes(&self) -> Option<&[u8]> {
        match (self.ticket, &self.buffer) {
            (None, Some(Buffer(Memory::Bytes(bytes)))) => Some(bytes),
            _ => None,
        }
    }

    /// Gives that vector back, to be used again.
    pub fn into_bytes(mut self) -> Option<Vec<u8>> {
        match self.buffer.take_if(|_| self.ticket.is_none())?.0 {
            Memory::Bytes(bytes) => Some(bytes),
            Memory::Scratch(..) => None,
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self
            .ticket
            .is_some_and(|ticket| !self.connection.network.abandon(ticket))
        {
            std::mem::forget(self.buffer.take());
        }
    }
}
