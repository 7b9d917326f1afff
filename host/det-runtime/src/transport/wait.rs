//! Waiting for other ranks: spin, then yield, then sleep.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::{Duration, Instant};

use super::Neighbours;
use super::board::Board;
use super::fault::Fault;

/// Looks at the flags between two yields: a few microseconds.
const SPINS: u32 = 128;
/// Waking takes tens of microseconds, so shorter waits are better spent awake.
const AWAKE: Duration = Duration::from_micros(500);
/// How often a sleeper checks for dead ranks.
const NAP: Duration = Duration::from_millis(50);

/// Wakes sleepers, and costs one load when there are none.
///
/// A sleeper announces itself, fences and looks at its condition; a waker makes the condition
/// true, fences and looks for sleepers. One of the two sees the other.
#[repr(C)]
pub struct Bell {
    sleepers: AtomicU32,
    rings: AtomicU32,
}

impl Bell {
    /// Call it after a sequentially consistent fence.
    #[inline]
    pub fn ring(&self) {
        if self.sleepers.load(Relaxed) > 0 {
            self.rings.fetch_add(1, Release);
            system::wake(&self.rings);
        }
    }

    fn sleep_while(&self, must_wait: impl FnOnce() -> bool, at_most: Duration) {
        let rings = self.rings.load(Acquire);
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
#[derive(Default)]
pub struct Pacing {
    /// How many waits will sleep without yielding.
    sleeps: Cell<u32>,
    /// Doubles with each slow yield, and wears off with quick ones.
    penalty: Cell<u32>,
}

impl Pacing {
    fn may_yield(&self) -> bool {
        self.sleeps.replace(self.sleeps.get().saturating_sub(1)) == 0
    }

    fn yield_took(&self, time: Duration) {
        let penalty = self.penalty.get();
        if time > AWAKE {
            self.sleeps.set(penalty);
            self.penalty.set((2 * penalty + 8).min(2048));
        } else {
            self.penalty.set(penalty.saturating_sub(1));
        }
    }
}

impl Board {
    /// Returns once `missing` lists no seat.
    pub fn wait<I: Iterator<Item = usize>>(
        &self,
        neighbours: &Neighbours,
        missing: impl Fn() -> I,
    ) -> Result<(), Fault> {
        let is_over = || missing().next().is_none();
        let (mut start, may_yield) = (None, self.pacing.may_yield());
        loop {
            // Spinning only delays a rank that needs this very processor.
            let spins = if self.shares_processor(missing()) {
                0
            } else {
                SPINS
            };
            for _ in 0..spins {
                if is_over() {
                    return Ok(());
                }
                std::hint::spin_loop();
            }
            let now = Instant::now();
            if !may_yield || now - *start.get_or_insert(now) > AWAKE {
                break;
            }
            std::thread::yield_now();
            self.pacing.yield_took(now.elapsed());
            if is_over() {
                return Ok(());
            }
        }
        let deadline = Instant::now() + self.timeout;
        // Asking the system about deaths can wait until a sleep has not been enough.
        let mut has_napped = false;
        loop {
            let has_ended = |&seat: &usize| {
                self.seat(seat).has_left.load(Acquire) || (has_napped && neighbours.has_died(seat))
            };
            // It may have arrived just before it ended.
            let gone = missing()
                .filter(has_ended)
                .find(|&seat| missing().any(|other| other == seat));
            let Some(late) = missing().next() else {
                return Ok(());
            };
            let left = deadline.checked_duration_since(Instant::now());
            match (self.fault(), gone, left) {
                (Some(fault), ..) => return Err(fault),
                (_, Some(seat), _) => return Err(Fault::Gone(self.rank_in(seat))),
                (.., None) => return Err(Fault::Timeout(self.rank_in(late))),
                (.., Some(left)) => self
                    .bell()
                    .sleep_while(|| !is_over() && self.fault().is_none(), left.min(NAP)),
            }
            has_napped = true;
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
        // Any outcome sends the caller back to its condition.
        let _ = futex::wait(
            word,
            futex::Flags::empty(),
            expected,
            at_most.try_into().ok().as_ref(),
        );
    }

    pub fn wake(word: &AtomicU32) {
        // If this fails, sleepers wake at the end of their nap.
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
