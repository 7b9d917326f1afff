//! Why a plan cannot be made or run.

/// Whatever a transport fails with.
pub type TransportError = Box<dyn std::error::Error + Send + Sync>;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Why weights cannot be synced. Unless the transport itself fails, every rank gets an error when
/// any does, and none is left waiting.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they carry")]
pub enum Error {
    /// A tensor is missing from the source, differs between the two sides, or cannot be arranged as
    /// a [`Naming`](crate::Naming) says.
    #[error("tensor {name:?}: {problem}")]
    #[non_exhaustive]
    Tensor { name: String, problem: String },
    /// The ranks, the bucket or a rule of a [`Naming`](crate::Naming) do not fit the job.
    #[error("{problem}")]
    #[non_exhaustive]
    Options { problem: String },
    /// The buffers are not those that the plan lists. No target has changed.
    #[error("{problem}")]
    #[non_exhaustive]
    Buffers { problem: String },
    /// Another rank made its plan from other placements or settings, or is in another call.
    #[error("rank {rank} disagrees with this one about {about}")]
    #[non_exhaustive]
    Disagreement { rank: u32, about: &'static str },
    /// A target does not hold what `sender` has.
    #[error("the digest of {target:?} is not that of {tensor:?} on rank {sender}")]
    #[non_exhaustive]
    Digest {
        target: String,
        tensor: String,
        sender: u32,
    },
    /// Another rank failed, and has the cause.
    #[error("rank {rank} failed, and its error says why")]
    #[non_exhaustive]
    Peer { rank: u32 },
    /// The transport failed. Targets may hold a mix of old and new weights.
    #[error("the all-to-all failed: {0}")]
    Transport(#[source] TransportError),
}

impl Error {
    pub(crate) fn tensor(name: &str, problem: impl ToString) -> Self {
        Self::Tensor {
            name: name.to_owned(),
            problem: problem.to_string(),
        }
    }

    pub(crate) fn options(problem: impl ToString) -> Self {
        let problem = problem.to_string();
        Self::Options { problem }
    }
}
