//! What can be wrong with a file, and where.

use shardwright_topology::Bytes;

/// Why a file could not be read or written. `place` names the file, and the line if it holds several records.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they carry")]
pub enum Error {
    /// The operating system refused.
    #[error("cannot read {place}: {cause}")]
    #[non_exhaustive]
    Read {
        place: String,
        cause: std::io::Error,
    },
    /// The file is far larger than any real one of its kind.
    #[error("{place} is larger than {limit}, the limit for this kind of file")]
    #[non_exhaustive]
    TooLarge { place: String, limit: Bytes },
    /// The text is not in the format at all.
    #[error("{place} is not valid {format}: {problem}")]
    #[non_exhaustive]
    Syntax {
        place: String,
        format: &'static str,
        problem: String,
    },
    /// A value is missing, unknown or unusable.
    #[error("{place}: {problem}")]
    #[non_exhaustive]
    Invalid { place: String, problem: String },
    /// The operating system refused to write.
    #[error("cannot write {place}: {cause}")]
    #[non_exhaustive]
    Write {
        place: String,
        cause: std::io::Error,
    },
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(place: &str, problem: impl ToString) -> Self {
        Self::Invalid {
            place: place.to_owned(),
            problem: problem.to_string(),
        }
    }
}
