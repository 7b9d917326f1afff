//! Settings of a communicator, and the deadlines that follow from them.

use std::time::{Duration, Instant};

use crate::Simd;

/// The longest that a waiting rank sleeps before it looks for dead ranks and interruptions.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How much longer [`Options::later_deadline`] waits.
const EXTRA_TIMEOUT: Duration = Duration::from_secs(1);

/// A century is as good as for ever, and keeps deadlines from overflowing.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Settings of a communicator. None of them changes a bit of any result.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Duration,
    pub(crate) scratch_bytes: u64,
    pub(crate) simd: Simd,
    interrupt: Option<fn() -> bool>,
    pub(crate) has_unique_job_name: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            scratch_bytes: 4 << 20,
            simd: Simd::detect(),
            interrupt: None,
            has_unique_job_name: false,
        }
    }
}

impl Options {
    /// How long to wait for another rank, at the start and at any point of a call; ten minutes by
    /// default. A rank that has died is noticed without it.
    /// [`Communicator::with_timeout`](crate::Communicator::with_timeout) gives some calls another.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: timeout.min(FOR_EVER),
            ..self
        }
    }

    /// The scratch of each rank, whatever the size of a message; 4 MiB by default, and the same on
    /// all ranks. All groups of a rank share it, unless they run calls at the same time. A rank
    /// also takes 0.25 MiB for messages, and 33 KiB for each group.
    pub fn with_scratch_bytes(self, scratch_bytes: u64) -> Self {
        Self {
            scratch_bytes,
            ..self
        }
    }

    /// Which kernels to use; the fastest that the processor has by default.
    pub fn with_simd(self, simd: Simd) -> Self {
        Self { simd, ..self }
    }

    /// A question that a waiting thread asks about every 20 ms, start-up included. Once it answers
    /// true, the wait ends with [`Error::Interrupted`](crate::Error::Interrupted). It may read a
    /// flag that a signal handler sets, or ask an interpreter whether Ctrl-C was pressed.
    pub fn with_interrupt(self, is_interrupted: fn() -> bool) -> Self {
        Self {
            interrupt: Some(is_interrupted),
            ..self
        }
    }

    /// Promises that no earlier launch had this job's name, as when it holds a random number.
    /// Start-up then does not wait to see whether one of its ranks is a leftover.
    pub fn with_unique_job_name(self) -> Self {
        Self {
            has_unique_job_name: true,
            ..self
        }
    }

    /// Starts the clock for one wait.
    pub(crate) fn deadline(&self) -> Deadline {
        let start = Instant::now();
        Deadline {
            start,
            timeout: self.timeout,
            interrupt: self.interrupt,
            last_asked: start,
        }
    }

    /// Starts the clock for a wait on a rank that may be waiting for another, and cannot be asked
    /// for whom. That rank's timeout should come first, since it can name the one at fault.
    pub(crate) fn later_deadline(&self) -> Deadline {
        self.with_timeout(self.timeout + EXTRA_TIMEOUT).deadline()
    }
}

/// When one wait must end: at the timeout, or when the caller interrupts it.
pub(crate) struct Deadline {
    start: Instant,
    timeout: Duration,
    interrupt: Option<fn() -> bool>,
    last_asked: Instant,
}

impl Deadline {
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn waited(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn remaining(&self) -> Duration {
        self.timeout.saturating_sub(self.waited())
    }

    pub fn restart(&mut self) {
        self.start = Instant::now();
    }

    pub fn is_interrupted(&mut self) -> bool {
        let Some(is_interrupted) = self
            .interrupt
            .filter(|_| self.last_asked.elapsed() >= POLL_INTERVAL)
        else {
            return false;
        };
        self.last_asked = Instant::now();
        is_interrupted()
    }

    #[cfg(target_os = "linux")]
    pub fn has_passed(&mut self) -> Result<bool, crate::Error> {
        if self.is_interrupted() {
            return Err(crate::Error::Interrupted);
        }
        Ok(self.remaining().is_zero())
    }
}

/// Passes the time between two polls of a network, which cannot wake a sleeper.
pub(crate) fn pause_polling(idle: Duration) {
    const BUSY: Duration = Duration::from_micros(50);
    if idle < BUSY {
        std::hint::spin_loop();
    } else if idle < POLL_INTERVAL {
        std::thread::yield_now();
    } else {
        std::thread::sleep(polling_sleep(idle));
    }
}

/// A sleep that is short beside the time that has passed with nothing to do.
pub(crate) fn polling_sleep(idle: Duration) -> Duration {
    (idle / 128).clamp(Duration::from_micros(50), Duration::from_millis(1))
}
