//! Telling a forked child from its parent.
//!
//! A child inherits the parent's communicators and their shared memory, but is no rank. It must
//! not use them, and dropping them must change nothing that the parent or its peers can see.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// How many forks lie between the first process and this one. Asking the system for the process
/// id would double the time of a small all-reduce.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process that made something.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                GENERATION.fetch_add(1, Relaxed);
            }
            static REGISTER: std::sync::Once = std::sync::Once::new();
            REGISTER.call_once(|| {
                // SAFETY: the handler only changes an atomic, which is allowed right after a fork.
                let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
                assert_eq!(status, 0, "no memory for a fork handler");
            });
        }
        Self(GENERATION.load(Relaxed))
    }

    /// Whether the caller is a forked child of the owner.
    #[inline]
    pub fn is_forked(self) -> bool {
        self.0 != GENERATION.load(Relaxed)
    }
}
