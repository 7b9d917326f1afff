//! The state that the members of one group share on one machine, and their barrier.
//!
//! # Memory ordering
//!
//! Barriers are numbered. A rank arrives at barrier `n` with a release store to the slot that is
//! its own for `n`, which was last used for `n - 2`, and leaves once acquire loads have seen `n` in
//! everyone's. So all that any rank did before a barrier happens before all that any rank does
//! after it, and the verifier proves that the steps between two barriers do not conflict. Nobody
//! reaches `n + 2` before all have reached `n + 1`, so what was posted with `n` stays untouched
//! while it is read.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, fence};

use super::wait::{Doorbell, current_processor, spin_until};
use super::{Block, CachePadded};
use crate::kernels::Move;
use crate::{Error, Simd};

/// The most bytes that a rank can post with its arrival.
pub const MAX_POSTED_BYTES: usize = 16 << 10;

/// So many fit in the cache line of the arrival itself.
const INLINE_BYTES: usize = 24;

#[repr(C, align(128))]
struct Header {
    fault: AtomicU64,
    doorbell: Doorbell,
}

/// A rank's arrival at one barrier, and what it posted with it.
#[repr(C, align(128))]
struct Slot {
    /// Twice the barrier's number, plus one if a call was posted.
    arrival: AtomicU64,
    call: UnsafeCell<[u64; 4]>,
    inline: UnsafeCell<[u8; INLINE_BYTES]>,
    payload: CachePadded<UnsafeCell<[u8; MAX_POSTED_BYTES]>>,
}

/// One rank's part of the shared state.
#[repr(C)]
struct LocalRank {
    slots: [Slot; 2],
    /// The processor that it last waited on, plus one.
    processor: CachePadded<AtomicU32>,
    has_barrier: AtomicBool,
    has_left: AtomicBool,
    /// Whether it may be touching the memory of others.
    is_working: CachePadded<AtomicBool>,
}

/// A view of a group's shared state. Its members are numbered from zero.
#[derive(Clone)]
pub struct SharedState {
    block: Block,
    members: usize,
}

impl SharedState {
    pub(super) fn bytes(members: usize) -> u64 {
        (size_of::<Header>() + members * size_of::<LocalRank>()) as u64
    }

    /// # Safety
    /// The block is used for nothing else, by this rank or any other.
    pub(super) unsafe fn new(block: Block, members: usize) -> Self {
        assert!(block.span().len() as u64 >= Self::bytes(members));
        Self { block, members }
    }

    /// A new state in this process's ordinary memory, for threads.
    pub fn private(members: usize) -> Result<Self, Error> {
        let block = Block::private(Self::bytes(members))?;
        // SAFETY: the block is new, and only this state has it.
        Ok(unsafe { Self::new(block, members) })
    }

    /// What the other members attach it by.
    pub fn handle(&self) -> u64 {
        self.block.handle
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the block is aligned and starts with a header, whose fields are all atomics.
        unsafe { &*self.block.span().as_ptr().cast() }
    }

    #[inline]
    fn member(&self, index: usize) -> &LocalRank {
        assert!(index < self.members);
        let first = self.block.span().as_ptr().wrapping_add(size_of::<Header>());
        // SAFETY: `new` checked that all members fit, and their fields are atomics or cells.
        unsafe { &*first.cast::<LocalRank>().add(index) }
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.header().doorbell
    }

    /// The first fault that a member recorded, or zero.
    #[inline]
    pub fn fault(&self) -> u64 {
        self.header().fault.load(SeqCst)
    }

    /// Records a fault, and returns whether it is the first.
    pub fn record_fault(&self, fault: u64) -> bool {
        let recorded = self
            .header()
            .fault
            .compare_exchange(0, fault, SeqCst, SeqCst);
        self.doorbell().ring();
        recorded.is_ok()
    }

    pub fn leave(&self, index: usize) {
        self.member(index).has_left.store(true, Release);
    }

    pub fn has_left(&self, index: usize) -> bool {
        self.member(index).has_left.load(Acquire)
    }

    /// Announces that a member will touch the memory of others. It may only do so if it sees no
    /// fault after this.
    ///
    /// A failing rank records its fault and then reads this flag, and a worker does the reverse,
    /// all sequentially consistent. So either the worker sees the fault, or it is waited for.
    #[inline]
    pub fn start_work(&self, index: usize) {
        self.member(index).is_working.0.store(true, SeqCst);
    }

    #[inline]
    pub fn end_work(&self, index: usize) {
        self.member(index).is_working.0.store(false, Release);
    }

    /// Whether a member may be touching the memory of others. Once a fault is recorded and this has
    /// been false, none ever will.
    pub fn is_anyone_working(&self) -> bool {
        (0..self.members).any(|index| self.member(index).is_working.0.load(SeqCst))
    }

    /// Notes where member `me` runs, and returns whether any of `others` may run there too.
    pub fn shares_processor(&self, me: usize, mut others: impl Iterator<Item = usize>) -> bool {
        let here = current_processor();
        let noted = &self.member(me).processor.0;
        if noted.load(Relaxed) != here {
            noted.store(here, Relaxed);
        }
        others.any(|other| [0, here].contains(&self.member(other).processor.0.load(Relaxed)))
    }
}

/// One member's end of the barrier. Its methods panic when they are used out of order, so no
/// caller can read a slot while its owner writes it.
pub struct Barrier {
    state: SharedState,
    me: usize,
    /// What this member last stored in a slot's `arrival`.
    arrival: u64,
    has_passed: bool,
}

impl Barrier {
    pub fn new(state: SharedState, me: usize) -> Self {
        let is_taken = state.member(me).has_barrier.swap(true, Relaxed);
        assert!(!is_taken, "two ranks have one place in a group");
        Self {
            state,
            me,
            arrival: 0,
            has_passed: true,
        }
    }

    #[inline]
    pub fn members(&self) -> Range<usize> {
        0..self.state.members
    }

    #[inline]
    fn slot(&self, member: usize) -> &Slot {
        // Pairs of members swap slots at every use, so that a rank writes the cache lines that it
        // has last read, and that are still its own.
        let number = (self.arrival >> 1) as usize;
        let swapped = member ^ (number >> 1 & 1);
        let holder = if swapped < self.state.members {
            swapped
        } else {
            member
        };
        &self.state.member(holder).slots[number % 2]
    }

    #[inline]
    fn payload(slot: &Slot, len: usize) -> *mut u8 {
        assert!(len <= MAX_POSTED_BYTES);
        if len <= INLINE_BYTES {
            slot.inline.get().cast()
        } else {
            slot.payload.0.get().cast()
        }
    }

    /// Arrives at the next barrier, perhaps with a call and some bytes for the others to read.
    /// Returns whether all members are there already.
    #[inline(always)]
    pub fn arrive(&mut self, post: Option<([u64; 4], &[u8])>, simd: Simd) -> bool {
        assert!(self.has_passed, "an arrival before the last barrier ended");
        self.arrival = (self.arrival | 1) + 1 + u64::from(post.is_some());
        let slot = self.slot(self.me);
        if let Some((call, bytes)) = post {
            // SAFETY: this member has passed a barrier since anyone read the slot, and nobody reads
            // it before the store below. `payload` checks the length.
            unsafe {
                let (to, from) = (Self::payload(slot, bytes.len()), bytes.as_ptr());
                simd.move_bytes(Move::Copy { to, from }, bytes.len());
                slot.call.get().write(call);
            }
        }
        slot.arrival.store(self.arrival, Release);
        // Looking before the fence fetches the others' slots while ours is on its way.
        let first = self.missing().next().unwrap_or(self.state.members);
        // The last member in the order of these fences sees all arrivals, and wakes the sleepers.
        fence(SeqCst);
        self.has_passed = (first..self.state.members).all(|member| self.has_arrived(member));
        if self.has_passed {
            self.state.doorbell().wake_sleepers();
        }
        self.has_passed
    }

    /// A member that posted a call where we did not, or the reverse, never counts as arrived. Two
    /// ranks that somehow fell out of step thus stop here, and do not read what was not written.
    #[inline]
    fn has_arrived(&self, member: usize) -> bool {
        self.slot(member).arrival.load(Acquire) == self.arrival
    }

    /// The members that the current barrier still waits for.
    #[inline]
    pub fn missing(&self) -> impl Iterator<Item = usize> + Clone {
        self.members().filter(|&member| !self.has_arrived(member))
    }

    /// Waits a short while without sleeping, and returns whether all members have arrived.
    #[inline]
    pub fn spin(&mut self) -> bool {
        self.has_passed = spin_until(
            || self.missing().next().is_none(),
            || self.state.shares_processor(self.me, self.missing()),
        );
        self.has_passed
    }

    /// Sleeps until all members have arrived, or `at_most` so long, and returns whether they have.
    pub fn sleep(&mut self, at_most: std::time::Duration) -> bool {
        let must_wait = || self.missing().next().is_some() && self.state.fault() == 0;
        self.state.doorbell().sleep_while(must_wait, at_most);
        let has_passed = self.missing().next().is_none();
        self.has_passed = has_passed;
        has_passed
    }

    #[inline]
    fn posted(&self, member: usize) -> &Slot {
        assert!(
            self.has_passed && self.arrival & 1 == 1,
            "nothing is posted"
        );
        self.slot(member)
    }

    /// The call that a member posted with the barrier just passed.
    #[inline]
    pub fn posted_call(&self, member: usize) -> [u64; 4] {
        // SAFETY: its owner wrote it before that barrier, and will not again until after the next.
        unsafe { self.posted(member).call.get().read() }
    }

    /// The first `len` bytes that a member posted with the barrier just passed.
    #[inline]
    pub fn posted_bytes(&self, member: usize, len: usize) -> &[u8] {
        let start = Self::payload(self.posted(member), len);
        // SAFETY: the bytes are initialised, and nobody writes them until after the next barrier,
        // which needs this one mutably.
        unsafe { std::slice::from_raw_parts(start, len) }
    }
}
