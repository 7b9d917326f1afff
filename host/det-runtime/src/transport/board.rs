//! The memory that the ranks of one machine share, and their barrier.
//!
//! # Memory ordering
//!
//! Barriers are numbered. A rank arrives at barrier `n` with a release store of `n` in the note that
//! is its own for `n`, which was last used for `n - 2`, and leaves once acquire loads have seen `n` in everyone's. So all that any rank did
//! before a barrier happens before all that any rank does after it, and the verifier proves that
//! the steps between two barriers do not conflict. Nobody reaches `n + 2` before all have reached
//! `n + 1`, so what was posted with `n` stays untouched while it is read. The two halves of the
//! scratch alternate between passes for the same reason.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use super::Neighbours;
use super::fault::Fault;
use super::mailbox::Outbox;
use super::wait::{Bell, Pacing};
use crate::{Call, Error, Options, Simd};

/// Ranks on one board. Each barrier reads a flag of each.
pub const MAX_RANKS: usize = 4096;

/// The most bytes that travel with a note.
pub const NOTE_BYTES: usize = 16 << 10;

/// Bytes that fit in the cache line of the note's flag.
const INLINE_BYTES: usize = 24;

const PAGE: usize = 4096;

/// A value with a pair of cache lines to itself, since some processors fetch lines in pairs.
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

#[repr(C)]
struct Header {
    fault: AtomicU64,
    bell: Bell,
}

/// What a rank posts with its arrival at a barrier.
#[repr(C, align(128))]
struct Note {
    arrival: AtomicU64,
    call: UnsafeCell<Call>,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
    payload: Apart<UnsafeCell<[u8; NOTE_BYTES]>>,
}

/// One rank's part of the board. Its scratch follows.
#[repr(C)]
pub struct Seat {
    notes: [Note; 2],
    /// The processor that it last waited on, plus one.
    pub processor: Apart<AtomicU32>,
    pub has_left: AtomicBool,
    /// Whether it may be touching the buffers of others.
    is_working: Apart<AtomicBool>,
    pub outbox: Outbox,
}

/// Where things lie on a board.
#[derive(Clone, Copy)]
pub struct Layout {
    half_bytes: usize,
    seat_bytes: usize,
    pub bytes: usize,
}

impl Layout {
    const SCRATCH_OFFSET: usize = size_of::<Seat>().next_multiple_of(PAGE);

    pub fn new(ranks: usize, options: &Options) -> Result<Self, Error> {
        if ranks > MAX_RANKS {
            return Err(Error::Setup(format!(
                "{ranks} ranks on one machine are more than {MAX_RANKS}"
            )));
        }
        let sized = || {
            let half_bytes = usize::try_from(options.scratch_bytes / 2)
                .ok()?
                .checked_next_multiple_of(128)?;
            let seat_bytes = half_bytes
                .checked_mul(2)?
                .checked_add(Self::SCRATCH_OFFSET)?;
            Some(Self {
                half_bytes,
                seat_bytes,
                bytes: seat_bytes.checked_mul(ranks)?.checked_add(PAGE)?,
            })
        };
        sized().ok_or_else(|| {
            Error::Setup(format!(
                "a scratch of {} bytes is too large",
                options.scratch_bytes
            ))
        })
    }
}

/// One rank's view of a board.
pub struct Board {
    start: NonNull<u8>,
    layout: Layout,
    ranks: Range<u32>,
    /// This rank's seat.
    pub me: usize,
    /// The last barrier that this rank arrived at.
    barrier: u64,
    pub timeout: Duration,
    pub pacing: Pacing,
    _memory: Arc<dyn Send + Sync>,
}

// SAFETY: the memory is kept alive by `_memory`, and is shared only under the protocol above.
unsafe impl Send for Board {}

impl Board {
    /// # Safety
    /// `start` is aligned to 128 and begins `layout.bytes` bytes that started as zeros, live as
    /// long as `memory`, and are only used by one board for each of `ranks`.
    pub unsafe fn new(
        start: NonNull<u8>,
        memory: Arc<dyn Send + Sync>,
        layout: Layout,
        ranks: Range<u32>,
        rank: u32,
        timeout: Duration,
    ) -> Self {
        Self {
            start,
            layout,
            me: (rank - ranks.start) as usize,
            ranks,
            barrier: 0,
            timeout,
            pacing: Pacing::default(),
            _memory: memory,
        }
    }

    /// The job's ranks that are on this board.
    #[inline]
    pub fn ranks(&self) -> Range<u32> {
        self.ranks.clone()
    }

    #[inline]
    pub fn seats(&self) -> Range<usize> {
        0..self.ranks.len()
    }

    #[inline]
    pub fn seat_of(&self, rank: u32) -> usize {
        (rank - self.ranks.start) as usize
    }

    #[inline]
    pub fn rank_in(&self, seat: usize) -> u32 {
        self.ranks.start + seat as u32
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the board starts with a header, all of whose fields are atomics.
        unsafe { self.start.cast().as_ref() }
    }

    #[inline]
    fn seat_start(&self, seat: usize) -> *mut u8 {
        assert!(seat < self.ranks.len());
        self.start
            .as_ptr()
            .wrapping_add(PAGE + seat * self.layout.seat_bytes)
    }

    #[inline]
    pub fn seat(&self, seat: usize) -> &Seat {
        // SAFETY: an aligned seat within the board, all of whose fields are atomics or cells.
        unsafe { &*self.seat_start(seat).cast() }
    }

    pub fn bell(&self) -> &Bell {
        &self.header().bell
    }

    /// The size of one half of a rank's scratch.
    pub fn half_bytes(&self) -> u64 {
        self.layout.half_bytes as u64
    }

    #[inline]
    pub fn scratch(&self, seat: usize, half: usize) -> *mut u8 {
        self.seat_start(seat)
            .wrapping_add(Layout::SCRATCH_OFFSET + half * self.layout.half_bytes)
    }

    #[inline]
    fn note(&self, seat: usize, barrier: u64) -> &Note {
        // Pairs of seats swap notes at every use, so that a rank writes the cache lines that it
        // has last read, and that are still its own.
        let swapped = seat ^ (barrier as usize >> 1 & 1);
        &self
            .seat(if swapped < self.ranks.len() {
                swapped
            } else {
                seat
            })
            .notes[barrier as usize % 2]
    }

    #[inline]
    fn payload_of(note: &Note, len: usize) -> *mut u8 {
        assert!(len <= NOTE_BYTES);
        if len <= INLINE_BYTES {
            note.inline.get().cast()
        } else {
            note.payload.0.get().cast()
        }
    }

    /// Posts a call and some bytes, for the others to read between the next barrier and the one after.
    #[inline(always)]
    pub fn post(&mut self, call: Call, payload: &[u8], simd: Simd) {
        let note = self.note(self.me, self.barrier + 1);
        // SAFETY: this rank has passed a barrier since anyone read this note, and nobody reads it
        // before the next. `payload_of` checks the length.
        unsafe {
            simd.copy(
                Self::payload_of(note, payload.len()),
                payload.as_ptr(),
                payload.len(),
            );
            note.call.get().write(call);
        }
    }

    /// The call that `seat` posted. Use it only after passing a barrier.
    #[inline]
    pub fn posted_call(&self, seat: usize) -> Call {
        // SAFETY: its owner wrote it before that barrier, and will not until after the next.
        unsafe { self.note(seat, self.barrier).call.get().read() }
    }

    /// The `len` bytes that `seat` posted, readable until this rank's next barrier.
    #[inline]
    pub fn posted_bytes(&self, seat: usize, len: usize) -> *const u8 {
        Self::payload_of(self.note(seat, self.barrier), len)
    }

    /// Waits for all ranks of the board.
    #[inline]
    pub fn meet(&mut self, neighbours: &Neighbours) -> Result<(), Fault> {
        self.barrier += 1;
        let barrier = self.barrier;
        self.note(self.me, barrier).arrival.store(barrier, Release);
        let is_missing = |&seat: &usize| self.note(seat, barrier).arrival.load(Acquire) < barrier;
        // Looking before the fence fetches the others' notes while ours is on its way.
        let first = self.seats().find(is_missing).unwrap_or(self.ranks.len());
        let missing = || (first..self.ranks.len()).filter(is_missing);
        // The last rank in the order of these fences sees all arrivals, and wakes the sleepers.
        fence(SeqCst);
        if missing().next().is_none() {
            self.bell().ring();
        } else {
            self.wait(neighbours, missing)?;
        }
        // A rank that gave up on us has its buffers back, so what we read of them is worthless.
        self.fault().map_or(Ok(()), Err)
    }

    #[inline]
    pub fn fault(&self) -> Option<Fault> {
        Fault::decode(self.header().fault.load(SeqCst))
    }

    /// Records a fault unless there is one, and returns the first.
    pub fn record(&self, fault: Fault) -> Fault {
        let earlier = self
            .header()
            .fault
            .compare_exchange(0, fault.encode(), SeqCst, SeqCst);
        fence(SeqCst);
        self.bell().ring();
        earlier.err().and_then(Fault::decode).unwrap_or(fault)
    }

    /// Starts touching the buffers of others, unless the job has failed.
    ///
    /// A failing rank records its fault and then reads this flag, and we do the reverse, all
    /// sequentially consistent. So either we see the fault, or it waits for us.
    #[inline]
    pub fn start_work(&self) -> Result<(), Fault> {
        self.seat(self.me).is_working.0.store(true, SeqCst);
        self.fault().map_or(Ok(()), |fault| {
            self.end_work();
            Err(fault)
        })
    }

    #[inline]
    pub fn end_work(&self) {
        self.seat(self.me).is_working.0.store(false, Release);
    }

    /// After a fault is recorded, makes it safe to give the caller's buffers back. Work between
    /// threads waits for nothing, so this ends.
    pub fn wait_until_nobody_works(&self) {
        while self
            .seats()
            .any(|seat| self.seat(seat).is_working.0.load(SeqCst))
        {
            std::thread::yield_now();
        }
    }

    /// Notes where this rank runs, and returns whether any of `seats` runs there too.
    pub fn shares_processor(&self, mut seats: impl Iterator<Item = usize>) -> bool {
        let (here, noted) = (
            super::wait::current_processor(),
            &self.seat(self.me).processor.0,
        );
        if noted.load(Relaxed) != here {
            noted.store(here, Relaxed);
        }
        seats.any(|seat| [0, here].contains(&self.seat(seat).processor.0.load(Relaxed)))
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.seat(self.me).has_left.store(true, Release);
        fence(SeqCst);
        self.bell().ring();
    }
}
