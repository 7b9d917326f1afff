//! Messages between servers, over MPI's non-blocking point-to-point calls.
//!
//! Every wait has a deadline. A rank that gives up tells all others whom it blames, so that they
//! name the rank that stalled and not the one that they happened to wait for.

mod setup;

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use shardwright_det_pipeline::Shape;

use super::agreement::Verdict;
use super::fault::Fault;
use super::{Incoming, Outgoing};
use crate::Call;
use setup::Library;

/// MPI counts in `int`, so longer messages go in pieces.
const PIECE_BYTES: usize = 1 << 30;
/// A wait this long is no longer about latency, and starts to sleep and to listen for faults.
const PATIENCE: Duration = Duration::from_millis(50);
/// Time for a rank nearer to a fault to report it first.
const GRACE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
enum Tag {
    Data,
    Verdict,
    Offer,
    Answer,
    Message,
    Fault,
}

/// Room for one verdict, call or fault.
type Words = [u64; 16];

pub struct Network {
    /// `None` only while it is dropped.
    group: Option<SimpleCommunicator>,
    library: Arc<Library>,
    rank: u32,
    ranks: u32,
    /// The label that the caller gave this rank's server.
    label: u32,
    timeout: Duration,
    requests: Vec<ffi::MPI_Request>,
    peers: Vec<u32>,
    /// Our own small messages. They are leaked after a fault, since MPI may still use them.
    words: Vec<Words>,
    has_failed: bool,
}

// SAFETY: MPI's handles are valid on any thread, and `Library::lock` keeps to the level of thread
// support that MPI was started with.
unsafe impl Send for Network {}

impl Network {
    fn raw(&self) -> ffi::MPI_Comm {
        self.group.as_ref().expect("a live communicator").as_raw()
    }

    /// # Safety
    /// The bytes stay valid, and are not otherwise used, until a wait has completed the request.
    unsafe fn post(&mut self, sends: bool, peer: u32, tag: Tag, start: *mut u8, bytes: usize) {
        let (library, group) = (self.library.clone(), self.raw());
        let _turn = library.lock();
        for offset in (0..bytes).step_by(PIECE_BYTES) {
            let (piece, len) = (
                start.wrapping_add(offset).cast(),
                (bytes - offset).min(PIECE_BYTES) as c_int,
            );
            // SAFETY: the caller keeps the buffer, and the handles are live. MPI's default handler
            // aborts on an error, so the status needs no check.
            unsafe {
                let (mut request, byte) = (ffi::RSMPI_REQUEST_NULL, ffi::RSMPI_UINT8_T);
                if sends {
                    ffi::MPI_Isend(
                        piece,
                        len,
                        byte,
                        peer as c_int,
                        tag as c_int,
                        group,
                        &raw mut request,
                    );
                } else {
                    ffi::MPI_Irecv(
                        piece,
                        len,
                        byte,
                        peer as c_int,
                        tag as c_int,
                        group,
                        &raw mut request,
                    );
                }
                self.requests.push(request);
            }
            self.peers.push(peer);
        }
    }

    fn post_words(&mut self, sends: bool, peer: u32, tag: Tag, index: usize) {
        assert!(index < self.words.len());
        let start = self.words.as_mut_ptr().wrapping_add(index).cast();
        // SAFETY: the words are not touched again before a wait succeeds, and are leaked otherwise.
        unsafe { self.post(sends, peer, tag, start, size_of::<Words>()) }
    }

    /// Starts one message of a schedule.
    ///
    /// # Safety
    /// The bytes stay valid, and are not otherwise used, until `wait_for_data` returns.
    pub unsafe fn post_data(&mut self, sends: bool, peer: u32, start: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.post(sends, peer, Tag::Data, start, bytes) }
    }

    fn is_done(&self, request: &mut ffi::MPI_Request) -> bool {
        let (_turn, mut is_done) = (self.library.lock(), 0);
        // SAFETY: a live request, which MPI frees when it is done.
        unsafe { ffi::MPI_Test(request, &raw mut is_done, ffi::RSMPI_STATUS_IGNORE) };
        is_done != 0
    }

    /// The peer of a request that is still open.
    fn first_open(&mut self) -> Option<u32> {
        while let Some(mut request) = self.requests.pop() {
            if !self.is_done(&mut request) {
                self.requests.push(request);
                break;
            }
            self.peers.pop();
        }
        self.peers.last().copied()
    }

    /// Polls until `awaited` names no peer.
    fn wait_while(
        &mut self,
        mut awaited: impl FnMut(&mut Self) -> Option<u32>,
    ) -> Result<(), Fault> {
        const POLLS_PER_LOOK_AT_THE_CLOCK: usize = 64;
        let mut start = None;
        while let Some(peer) = std::iter::from_fn(|| awaited(self)).nth(POLLS_PER_LOOK_AT_THE_CLOCK)
        {
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited > PATIENCE {
                if let Some(fault) = self.reported_fault() {
                    return Err(fault);
                }
                if waited > self.timeout + GRACE {
                    return Err(Fault::Timeout(peer));
                }
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        Ok(())
    }

    /// Waits for the messages of a stage.
    pub fn wait_for_data(&mut self) -> Result<(), Fault> {
        self.wait_while(Self::first_open)
            .map_err(|fault| self.take_back(fault))
    }

    /// Cancels the transfers in the caller's buffers after a fault.
    ///
    /// MPI cannot cancel one that has begun, and could then use the buffer long after we had
    /// returned it. So if a peer stalls in the middle of a transfer, the job is aborted instead.
    fn take_back(&mut self, fault: Fault) -> Fault {
        self.abandon(fault);
        for request in &mut self.requests {
            let _turn = self.library.lock();
            // SAFETY: a live request, which is completed below.
            unsafe { ffi::MPI_Cancel(request) };
        }
        let deadline = Instant::now() + GRACE;
        while self.first_open().is_some() {
            if Instant::now() > deadline {
                let (rank, error) = (self.rank, fault.into_error(self.timeout));
                eprintln!(
                    "shardwright: rank {rank} aborts the job in the middle of a transfer: {error}"
                );
                // SAFETY: a live communicator.
                unsafe { ffi::MPI_Abort(self.raw(), 2) };
                std::process::abort();
            }
        }
        fault
    }

    fn reported_fault(&self) -> Option<Fault> {
        let (_turn, tag) = (self.library.lock(), Tag::Fault as c_int);
        let (mut is_there, mut word) = (0, 0u64);
        // SAFETY: live handles, and room for the one word that a fault has. It has arrived, so the
        // receive does not block.
        unsafe {
            let (anyone, ignore) = (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_STATUS_IGNORE);
            ffi::MPI_Iprobe(anyone, tag, self.raw(), &raw mut is_there, ignore);
            if is_there != 0 {
                ffi::MPI_Recv(
                    (&raw mut word).cast(),
                    8,
                    ffi::RSMPI_UINT8_T,
                    anyone,
                    tag,
                    self.raw(),
                    ignore,
                );
            }
        }
        Fault::decode(word)
    }

    /// Tells every rank of the fault, and keeps MPI from being finalised, which would wait for the
    /// rank that failed.
    pub fn abandon(&mut self, fault: Fault) {
        if std::mem::replace(&mut self.has_failed, true) {
            return;
        }
        std::mem::forget((self.library.clone(), std::mem::take(&mut self.words)));
        let (word, open, rank): (*mut u64, _, _) = (
            Box::leak(Box::new(fault.encode())),
            self.requests.len(),
            self.rank,
        );
        for peer in (0..self.ranks).filter(|&peer| peer != rank) {
            // SAFETY: the word is leaked and only read.
            unsafe { self.post(true, peer, Tag::Fault, word.cast(), 8) };
        }
        self.requests.truncate(open);
        self.peers.truncate(open);
    }

    /// Swaps our server's verdict with every other server, and merges them.
    pub fn share_verdict(&mut self, own: Verdict, shape: Shape<'_>) -> Result<Verdict, Fault> {
        let server = shape.server_of(self.rank).unwrap_or(0);
        let here = shape.ranks_of(server);
        let device = self.rank - here.start;
        self.words[server as usize] = own.encode();
        for other in (0..shape.servers()).filter(|&other| other != server) {
            let there = shape.ranks_of(other);
            self.post_words(
                false,
                there.start + device % there.len() as u32,
                Tag::Verdict,
                other as usize,
            );
            for peer in there.skip(device as usize).step_by(here.len()) {
                self.post_words(true, peer, Tag::Verdict, server as usize);
            }
        }
        self.wait_while(Self::first_open)?;
        Ok(self.words[..shape.servers() as usize]
            .iter()
            .map(Verdict::decode)
            .fold(own, Verdict::merge))
    }

    /// Moves both messages, and returns how the other ends described them.
    pub fn transfer(
        &mut self,
        send: Option<Outgoing<'_>>,
        receive: Option<Incoming<'_>>,
    ) -> Result<[Call; 2], Fault> {
        let ends = [
            send.map(|(to, call, data)| (to, call, data.as_ptr().cast_mut(), data.len())),
            receive.map(|(from, call, buffer)| (from, call, buffer.as_mut_ptr(), buffer.len())),
        ];
        let ends = || {
            ends.iter()
                .enumerate()
                .filter_map(|(index, end)| Some((index, (*end)?)))
        };
        let tags = [Tag::Offer, Tag::Answer];
        for (index, (_, call, ..)) in ends() {
            self.words[2 + index][..4].copy_from_slice(&call.0);
        }
        let mut descriptions = [None; 2];
        for (index, (peer, ..)) in ends() {
            self.post_words(true, peer, tags[index], 2 + index);
            self.post_words(false, peer, tags[1 - index], index);
            descriptions[index] = self.peers.pop().and(self.requests.pop());
        }
        // A peer may serve our two messages one after the other, so each starts as soon as its own
        // description has come. Until then, its request is kept apart from the others.
        let mut other_ends = [Call::REFUSED; 2];
        let mut has_started = false;
        let outcome = self.wait_while(|network| {
            for (index, (peer, call, start, bytes)) in ends() {
                if descriptions[index]
                    .take_if(|request| network.is_done(request))
                    .is_none()
                {
                    continue;
                }
                // SAFETY: this receive is complete, and no other request uses these words.
                other_ends[index] =
                    Call(unsafe { network.words.as_ptr().add(index).cast::<[u64; 4]>().read() });
                if other_ends[index] == call {
                    has_started = true;
                    // SAFETY: both slices are borrowed until the wait ends, and the one to send is only read.
                    unsafe { network.post(index == 0, peer, Tag::Message, start, bytes) };
                }
            }
            let undescribed = ends().find(|(index, _)| descriptions[*index].is_some());
            network
                .first_open()
                .or(undescribed.map(|(_, (peer, ..))| peer))
        });
        outcome.map(|()| other_ends).map_err(|fault| {
            if has_started {
                self.take_back(fault)
            } else {
                fault
            }
        })
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if std::thread::panicking() && self.library.is_usable_here() {
            self.abandon(Fault::Gone(self.rank));
        }
        // Freeing a communicator may wait for the other ranks, and is an error once MPI has ended.
        if self.has_failed || !self.library.is_usable_here() || mpi::environment::is_finalized() {
            std::mem::forget((self.group.take(), self.library.clone()));
        } else {
            let _turn = self.library.lock();
            self.group = None;
        }
    }
}
