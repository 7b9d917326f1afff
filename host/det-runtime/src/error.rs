//! What can go wrong.

use std::time::Duration;

use crate::options::FOR_EVER;
use crate::protocol::{Call, RankCall};

/// Why a communicator could not start, or a call failed.
///
/// After [`Job`](Self::Job), [`Length`](Self::Length), [`Mismatch`](Self::Mismatch) and
/// [`Refused`](Self::Refused) no buffer has changed, and the communicator goes on working. After
/// [`Gone`](Self::Gone), [`Timeout`](Self::Timeout) and [`Interrupted`](Self::Interrupted) the
/// output holds nothing of use, and every later call on that communicator fails in the same way.
/// Whatever the error, no other rank writes to the caller's buffers once the call has returned.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's line names its fields")]
pub enum Error {
    /// The arguments describe no valid collective.
    #[error(transparent)]
    Job(#[from] shardwright_det_pipeline::Error),
    /// A buffer, named by `what`, has `given` elements where the call has `needed`.
    #[error("the {what} has {given} elements where {needed} are needed")]
    #[non_exhaustive]
    Length {
        what: &'static str,
        given: u64,
        needed: u64,
    },
    /// One `rank` made one `call`, and an `other_rank` an `other_call`.
    #[error("ranks disagree: rank {rank} called {call}, and rank {other_rank} called {other_call}")]
    #[non_exhaustive]
    Mismatch {
        rank: u32,
        call: Call,
        other_rank: u32,
        other_call: Call,
    },
    /// Another `rank` found its own arguments invalid; its error says why.
    #[error("rank {rank} refused its own arguments to this call")]
    #[non_exhaustive]
    Refused { rank: u32 },
    /// A `rank` that was needed has died, failed or dropped its communicator. The `note` is empty,
    /// or ends the message with what else is known.
    #[error("rank {rank} is gone: it died, failed or closed its communicator{note}")]
    #[non_exhaustive]
    Gone { rank: u32, note: String },
    /// A `rank` stalled or never arrived within the `timeout`. Where ranks wait for each other in a
    /// chain, this is the one at its end. If that is not in the group, the `note` names it.
    /// The timeout is this call's, although another rank with a shorter one may have ended the wait.
    #[error("rank {rank} did not arrive {}{note}", within(*timeout))]
    #[non_exhaustive]
    Timeout {
        rank: u32,
        timeout: Duration,
        note: String,
    },
    /// So many bytes of shared memory are `needed`, and fewer are `available`.
    #[error("too little shared memory: {needed} bytes are needed and {available} are available")]
    #[non_exhaustive]
    OutOfMemory { needed: u64, available: u64 },
    /// The launcher's variables, the ranks of a group or the settings of two ranks do not fit
    /// together; the text says how.
    #[error("{0}")]
    #[non_exhaustive]
    Setup(String),
    /// The operating system, or MPI, failed while we were `doing` something.
    #[error("could not {doing}: {cause}")]
    #[non_exhaustive]
    System {
        doing: &'static str,
        #[source]
        cause: std::io::Error,
    },
    /// The caller ended the wait, through an [`Interrupter`](crate::Interrupter) or
    /// [`Options::with_interrupt`](crate::Options::with_interrupt). To the others, this rank is gone.
    #[error("the call was interrupted")]
    Interrupted,
    /// The communicator belongs to the process that this one was forked from.
    #[error("a forked child cannot use its parent's communicator")]
    Forked,
}

fn within(timeout: Duration) -> String {
    match timeout {
        FOR_EVER => "within the timeout of another rank".into(),
        _ => format!("within {timeout:?}"),
    }
}

impl Error {
    /// The same error, of a call that had a timeout of its own.
    pub(crate) fn with_timeout(mut self, own: Duration) -> Self {
        if let Self::Timeout { timeout, .. } = &mut self {
            *timeout = own;
        }
        self
    }

    pub(crate) fn check_length(what: &'static str, given: usize, needed: u64) -> Result<(), Self> {
        let given = given as u64;
        if given == needed {
            Ok(())
        } else {
            Err(Self::Length {
                what,
                given,
                needed,
            })
        }
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn gone(rank: u32) -> Self {
        let note = String::new();
        Self::Gone { rank, note }
    }

    #[cfg(target_os = "linux")]
    pub(crate) fn timeout(rank: u32, timeout: Duration) -> Self {
        let note = String::new();
        Self::Timeout {
            rank,
            timeout,
            note,
        }
    }

    pub(crate) fn system<E: Into<std::io::Error>>(doing: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System {
            doing,
            cause: cause.into(),
        }
    }
}

impl RankCall {
    pub(crate) fn mismatch(self, other: Self) -> Error {
        Error::Mismatch {
            rank: self.rank,
            call: self.call,
            other_rank: other.rank,
            other_call: other.call,
        }
    }
}

/// The error of work that owned a buffer, together with that buffer. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// What went wrong.
    pub error: Error,
    /// The buffer, in the state that the error describes.
    pub buffer: B,
}

impl<B> Failed<B> {
    pub(crate) fn new(error: Error, buffer: B) -> Self {
        Self { error, buffer }
    }
}

impl<B> std::fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.error.fmt(f)
    }
}

impl<B> std::error::Error for Failed<B> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
