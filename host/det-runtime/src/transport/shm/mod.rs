//! Ranks that are processes of one machine.
//!
//! All shared memory is in memfds, passed over a socket in the abstract namespace. Neither has a
//! name in any file system, so the kernel frees both with the last process, however that ends.

mod heap;
mod rendezvous;
mod segment;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use shardwright_det_pipeline::Shape;

use super::board::{Board, Layout};
use super::threads::SubgroupKey;
use super::{Endpoint, Neighbours, Servers};
use crate::call::fingerprint;
use crate::{Error, Options};
pub use heap::{Block, Heap};
use rendezvous::{Card, Meeting};
use segment::Mapping;

/// The other processes on a board.
pub struct Processes {
    job: String,
    pub heap: Arc<Heap>,
    cards: Vec<Card>,
    /// Each seat's heap, as far as it has been needed.
    views: Vec<Option<Mapping>>,
    _lifeline: Option<OwnedFd>,
}

/// A descriptor that becomes readable when this process ends, and one to hold until then.
///
/// A pidfd is not fooled by forked children, such as data loaders, that would keep a pipe open.
fn life_sign() -> Result<(OwnedFd, Option<OwnedFd>), Error> {
    if let Ok(pidfd) = pidfd_open(getpid(), PidfdFlags::empty()) {
        return Ok((pidfd, None));
    }
    let (reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)
        .map_err(Error::system("make a pipe"))?;
    Ok((reader, Some(writer)))
}

impl Processes {
    pub fn has_died(&self, seat: usize) -> bool {
        let mut sign = [PollFd::new(&self.cards[seat].life_sign, PollFlags::IN)];
        poll(&mut sign, Some(&Timespec::default())) == Ok(1)
    }

    /// The start of the heap of `seat`, mapped for at least `extent` bytes.
    pub fn view(&mut self, seat: usize, extent: u64) -> Result<*mut u8, Error> {
        let view = match &mut self.views[seat] {
            Some(view) if view.len() as u64 >= extent => view,
            // Room to grow costs only addresses: the part past the file's end is never touched.
            place => place.insert(Mapping::new(
                &self.cards[seat].heap,
                0,
                extent.next_power_of_two().max(1 << 26),
            )?),
        };
        Ok(view.start().as_ptr())
    }

    pub fn subgroup(
        &self,
        key: &SubgroupKey,
        rank: u32,
        servers: Servers,
        options: &Options,
    ) -> Result<Endpoint, Error> {
        let job = format!(
            "{}/{:x}.{}",
            self.job,
            fingerprint(key.0.iter().map(|&rank| rank.into())),
            key.1
        );
        Endpoint::among_processes(
            job,
            0..servers.shape().ranks(),
            rank,
            servers,
            options,
            Some(self.heap.clone()),
        )
    }
}

impl Endpoint {
    pub fn shared_memory(
        job: &str,
        rank: u32,
        shape: Shape<'_>,
        options: &Options,
    ) -> Result<Self, Error> {
        if rank >= shape.ranks() {
            return Err(Error::Setup(format!(
                "there is no rank {rank} in a job of {}",
                shape.ranks()
            )));
        }
        Layout::new(shape.ranks() as usize, options)?;
        Self::among_processes(
            job.to_owned(),
            0..shape.ranks(),
            rank,
            Servers::new(shape),
            options,
            None,
        )
    }

    /// Shares a board with the processes that have the other `ranks`.
    pub(super) fn among_processes(
        job: String,
        ranks: Range<u32>,
        rank: u32,
        servers: Servers,
        options: &Options,
        heap: Option<Arc<Heap>>,
    ) -> Result<Self, Error> {
        let layout = Layout::new(ranks.len(), options)?;
        let heap = heap.map_or_else(Heap::new, Ok)?;
        let (life_sign, lifeline) = life_sign()?;
        let shape = servers.shape();
        let server_ends = (0..shape.servers()).map(|server| shape.ranks_of(server).end.into());
        let settings = [
            shape.ranks().into(),
            shape.servers().into(),
            fingerprint(server_ends),
            options.scratch_bytes,
        ];
        let meeting = Meeting {
            job: &job,
            ranks: ranks.clone(),
            rank,
            settings,
            timeout: options.timeout,
        };
        let (segment, cards) = meeting.attend(
            Card {
                life_sign,
                heap: heap.share()?,
            },
            || {
                let segment = segment::create()?;
                segment::reserve(&segment, 0, layout.bytes as u64).map(|()| segment)
            },
        )?;
        let mapping = Mapping::new(&segment, 0, layout.bytes as u64)?;
        // SAFETY: a new, page-aligned segment of that size, which the meeting gave to exactly one
        // process for each rank, all with the same layout.
        let board = unsafe {
            Board::new(
                mapping.start(),
                Arc::new(mapping),
                layout,
                ranks,
                rank,
                options.timeout,
            )
        };
        let views = cards.iter().map(|_| None).collect();
        let processes = Processes {
            job,
            heap,
            cards,
            views,
            _lifeline: lifeline,
        };
        Ok(Self::new(
            rank,
            servers,
            *options,
            board,
            Neighbours::Processes(processes),
        ))
    }
}
