//! Waiting for other ranks of the machine: spin, then yield, then sleep.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::{Duration, Instant};

/// How often to look at the condition between two yields: a few microseconds' worth.
const SPINS: u32 = 128;
/// Waking takes tens of microseconds, so shorter waits are better spent awake.
const LONGEST_BUSY_WAIT: Duration = Duration::from_micros(500);

/// An event count in shared memory. It wakes sleepers, and makes no system call if there are none.
///
/// A sleeper announces itself, fences and looks at its condition; a waker makes the condition
/// true, fences and looks for sleepers. One of the two sees the other.
#[repr(C)]
pub struct Doorbell {
    sleepers: AtomicU32,
    rings: AtomicU32,
}

impl Doorbell {
    /// How often it has rung. Read this before looking for work, and sleep while it stays the same.
    #[inline]
    pub fn rings(&self) -> u32 {
        self.rings.load(Acquire)
    }

    pub fn ring(&self) {
        self.rings.fetch_add(1, Release);
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            system::wake(&self.rings);
        }
    }

    /// Rings only if someone sleeps. Call it after a sequentially consistent fence.
    #[inline]
    pub(super) fn wake_sleepers(&self) {
        if self.sleepers.load(Relaxed) > 0 {
            self.ring();
        }
    }

    pub fn sleep_while(&self, must_wait: impl FnOnce() -> bool, at_most: Duration) {
        let rings = self.rings();
        self.sleepers.fetch_add(1, Relaxed);
        fence(SeqCst);
        if must_wait() {
            system::sleep(&self.rings, rings, at_most);
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }
}

/// Decides between yielding and sleeping. A yield is the quickest way to let another rank run, but
/// on a busy machine it gives some other program a whole time slice, which a sleeper cuts short.
struct Backoff {
    /// How many waits will sleep without yielding.
    sleeps: Cell<u32>,
    /// Doubles with each slow yield, and wears off with quick ones.
    penalty: Cell<u32>,
}

const FIRST_PENALTY: u32 = 8;
const HIGHEST_PENALTY: u32 = 2048;

thread_local! {
    static BACKOFF: Backoff = const { Backoff { sleeps: Cell::new(0), penalty: Cell::new(0) } };
}

impl Backoff {
    fn may_yield(&self) -> bool {
        self.sleeps.replace(self.sleeps.get().saturating_sub(1)) == 0
    }

    fn yield_took(&self, time: Duration) {
        let penalty = self.penalty.get();
        if time > LONGEST_BUSY_WAIT {
            self.sleeps.set(penalty);
            self.penalty
                .set((2 * penalty + FIRST_PENALTY).min(HIGHEST_PENALTY));
        } else {
            self.penalty.set(penalty.saturating_sub(1));
        }
    }
}

/// Waits a short while without sleeping, and returns whether the wait is over.
///
/// It does not spin while `shares_processor` says that an awaited rank needs this very processor.
#[inline]
pub fn spin_until(is_over: impl Fn() -> bool, shares_processor: impl Fn() -> bool) -> bool {
    let may_yield = BACKOFF.with(Backoff::may_yield);
    let mut start = None;
    loop {
        let spins = if shares_processor() { 0 } else { SPINS };
        for _ in 0..spins {
            if is_over() {
                return true;
            }
            std::hint::spin_loop();
        }
        let now = Instant::now();
        if !may_yield || now - *start.get_or_insert(now) > LONGEST_BUSY_WAIT {
            return false;
        }
        std::thread::yield_now();
        BACKOFF.with(|backoff| backoff.yield_took(now.elapsed()));
        if is_over() {
            return true;
        }
    }
}

pub use system::current_processor;

#[cfg(target_os = "linux")]
mod system {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    use rustix::thread::futex;

    /// Counted from one, so that zero can mean "not known".
    pub fn current_processor() -> u32 {
        rustix::thread::sched_getcpu() as u32 + 1
    }

    pub fn sleep(word: &AtomicU32, expected: u32, at_most: Duration) {
        let timeout = at_most.try_into().ok();
        // Any outcome sends the caller back to its condition.
        let _ = futex::wait(word, futex::Flags::empty(), expected, timeout.as_ref());
    }

    pub fn wake(word: &AtomicU32) {
        // If this fails, sleepers wake at the end of their sleep.
        let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
    }
}

/// Without a futex, sleepers poll.
#[cfg(not(target_os = "linux"))]
mod system {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    pub fn current_processor() -> u32 {
        0
    }

    pub fn sleep(_: &AtomicU32, _: u32, at_most: Duration) {
        std::thread::sleep(at_most.min(Duration::from_micros(200)));
    }

    pub fn wake(_: &AtomicU32) {}
}
