//! A rank's inbox: a few slots in shared memory, into which any rank of the machine puts packets.
//!
//! It is not a ring, so a sender that is stopped while it fills a slot holds up nobody else. Each
//! packet takes a ticket once it is complete, and the receiver goes by ticket, which keeps the
//! packets of one sender in order.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::{CachePadded, Doorbell};

/// The most bytes in one packet.
pub const PACKET_BYTES: usize = 32 << 10;
const SLOTS: usize = 8;

// The state of a slot is one of these, or else the ticket of its packet.
const FREE: u64 = 0;
const BUSY: u64 = 1;
const FIRST_TICKET: u64 = 2;

#[repr(C, align(128))]
struct Slot {
    len: AtomicUsize,
    bytes: UnsafeCell<[u8; PACKET_BYTES]>,
}

/// All zeros is an empty one.
#[repr(C)]
pub struct Inbox {
    /// In the first rank's inbox, the cache sizes that the whole machine goes by.
    pub(super) caches: AtomicU64,
    pub doorbell: Doorbell,
    tickets: AtomicU64,
    states: [AtomicU64; SLOTS],
    /// Why its rank last gave up on a group, or zero. Others can still read it after its death.
    pub(super) last_fault: CachePadded<AtomicU64>,
    slots: [Slot; SLOTS],
}

impl Inbox {
    /// Delivers `head` followed by `body` as one packet, unless the inbox is full.
    pub fn try_put(&self, head: &[u8], body: &[u8]) -> bool {
        let len = head.len() + body.len();
        assert!(len <= PACKET_BYTES);
        let claim = |state: &AtomicU64| {
            state.load(Relaxed) == FREE
                && state.compare_exchange(FREE, BUSY, Acquire, Relaxed).is_ok()
        };
        let Some(index) = self.states.iter().position(claim) else {
            return false;
        };
        let slot = &self.slots[index];
        // SAFETY: turning the state to `BUSY` made the slot ours alone, until the store below.
        let bytes = unsafe { &mut *slot.bytes.get() };
        bytes[..head.len()].copy_from_slice(head);
        bytes[head.len()..len].copy_from_slice(body);
        slot.len.store(len, Relaxed);
        let ticket = FIRST_TICKET + self.tickets.fetch_add(1, Relaxed);
        self.states[index].store(ticket, Release);
        self.doorbell.ring();
        true
    }

    /// The lowest ticket, and its slot.
    fn oldest(&self) -> Option<(u64, usize)> {
        let states = self.states.iter().map(|state| state.load(Acquire));
        states
            .zip(0..)
            .filter(|&(state, _)| state >= FIRST_TICKET)
            .min()
    }

    /// Shows the oldest packet to `take`, and removes it if that returns something.
    pub fn try_take<R>(&self, take: impl FnOnce(&[u8]) -> Option<R>) -> Option<R> {
        // A scan may pass a slot just before a packet arrives there, and then find the sender's next
        // one. Having seen the later packet, another scan is sure to see the earlier.
        let mut oldest = self.oldest()?;
        while let Some(older) = self.oldest().filter(|&other| other < oldest) {
            oldest = older;
        }
        let (ticket, index) = oldest;
        self.states[index]
            .compare_exchange(ticket, BUSY, Acquire, Relaxed)
            .ok()?;
        let slot = &self.slots[index];
        // SAFETY: turning the state to `BUSY` made the slot ours alone, until the store below.
        let bytes = unsafe { &*slot.bytes.get() };
        let taken = take(&bytes[..slot.len.load(Relaxed)]);
        self.states[index].store(if taken.is_some() { FREE } else { ticket }, Release);
        taken
    }
}
