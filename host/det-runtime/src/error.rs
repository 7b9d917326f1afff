//! What can go wrong.

use std::time::Duration;

use crate::Call;

/// Why a communicator could not start, or a call failed.
///
/// After [`Job`](Self::Job), [`Length`](Self::Length), [`Mismatch`](Self::Mismatch) and
/// [`Refused`](Self::Refused) no buffer has changed, and the communicator goes on working. After
/// [`Gone`](Self::Gone) and [`Timeout`](Self::Timeout) the output holds nothing of use, and every
/// later call fails in the same way.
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
    /// A `rank` that was needed has died, failed or dropped its communicator.
    #[error("rank {rank} is gone: it died, failed or closed its communicator")]
    #[non_exhaustive]
    Gone { rank: u32 },
    /// A `rank` stalled or never arrived within the `timeout`.
    #[error("rank {rank} did not arrive within {timeout:?}")]
    #[non_exhaustive]
    Timeout { rank: u32, timeout: Duration },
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
        cause: std::io::Error,
    },
}

impl Error {
    pub(crate) fn unless_length(what: &'static str, given: usize, needed: u64) -> Result<(), Self> {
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

    #[cfg(any(target_os = "linux", feature = "mpi"))]
    pub(crate) fn system<E: Into<std::io::Error>>(doing: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::System {
            doing,
            cause: cause.into(),
        }
    }
}
