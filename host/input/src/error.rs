//! What can be wrong with a file, and where.

use std::fmt;

use shardwright_topology::Bytes;

/// Why a file could not be read or written. `place` names the file, and the line if it holds several records.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they carry")]
pub enum Error {
    /// The operating system refused.
    #[non_exhaustive]
    Read {
        place: String,
        cause: std::io::Error,
    },
    /// The file is far larger than any real one of its kind.
    #[non_exhaustive]
    TooLarge { place: String, limit: Bytes },
    /// The text is not in the format at all.
    #[non_exhaustive]
    Syntax {
        place: String,
        format: &'static str,
        problem: String,
    },
    /// A value is missing, unknown or unusable.
    #[non_exhaustive]
    Invalid { place: String, problem: String },
    /// The operating system refused to write.
    #[non_exhaustive]
    Write {
        place: String,
        cause: std::io::Error,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read { place, cause } => write!(f, "cannot read {place}: {cause}"),
            Self::TooLarge { place, limit } => write!(
                f,
                "{place} is larger than {limit}, the limit for this kind of file"
            ),
            Self::Syntax {
                place,
                format,
                problem,
            } => write!(f, "{place} is not valid {format}: {problem}"),
            Self::Invalid { place, problem } => write!(f, "{place}: {problem}"),
            Self::Write { place, cause } => write!(f, "cannot write {place}: {cause}"),
        }
    }
}

impl std::error::Error for Error {}

impl Error {
    /// An [`Error::Write`].
    pub fn write(path: &std::path::Path, cause: std::io::Error) -> Self {
        let place = path.display().to_string();
        Self::Write { place, cause }
    }

    /// An [`Error::Invalid`].
    pub fn invalid(place: &str, problem: impl ToString) -> Self {
        Self::Invalid {
            place: place.to_owned(),
            problem: problem.to_string(),
        }
    }
}
