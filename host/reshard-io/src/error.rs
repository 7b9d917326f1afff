//! The one error type, which always says which file or tensor is at fault.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a checkpoint cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the fields are a path, a tensor's name and a sentence"
)]
pub enum Error {
    /// The operating system refused to read or write `path`.
    #[error("{}: {error}", shown(path))]
    #[non_exhaustive]
    Io { path: PathBuf, error: io::Error },
    /// A file or folder is damaged, contradicts another, or is of an unsupported kind.
    #[error("{}: {problem}", shown(path))]
    #[non_exhaustive]
    Invalid { path: PathBuf, problem: String },
    /// A file or shard is missing, as after a save that did not finish.
    #[error("{} is incomplete: {problem}", shown(path))]
    #[non_exhaustive]
    Incomplete { path: PathBuf, problem: String },
    /// The output is already there, and replacing it was not asked for.
    #[error("{} already exists", shown(path))]
    #[non_exhaustive]
    Exists { path: PathBuf },
    /// What was asked of a tensor cannot be done: it is not there, or cannot be cut that way.
    #[error("tensor {name:?}: {problem}")]
    #[non_exhaustive]
    Tensor { name: String, problem: String },
    /// A model config or a rule file cannot be used.
    #[error(transparent)]
    Config(#[from] shardwright_config_io::Error),
    /// The degrees or other options do not fit together, or do not fit the model.
    #[error("{problem}")]
    #[non_exhaustive]
    Options { problem: String },
    /// The flag given to [`Checkpoint::stop_when`](crate::Checkpoint::stop_when) was set.
    #[error("it was stopped")]
    Stopped,
}

/// File names can come from an index, so control characters are escaped.
pub(crate) fn shown(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.contains(char::is_control) {
        text.escape_debug().to_string()
    } else {
        text.into_owned()
    }
}

impl Error {
    pub(crate) fn invalid(path: &Path, problem: impl Display) -> Self {
        Self::Invalid {
            path: path.into(),
            problem: problem.to_string(),
        }
    }

    pub(crate) fn incomplete(path: &Path, problem: impl Display) -> Self {
        Self::Incomplete {
            path: path.into(),
            problem: problem.to_string(),
        }
    }

    pub(crate) fn options(problem: impl Display) -> Self {
        Self::Options {
            problem: problem.to_string(),
        }
    }

    /// Says which tensor was looked for in a file that could not be opened.
    pub(crate) fn while_seeking(self, tensor: &str) -> Self {
        match self {
            Self::Io { path, error } if error.kind() == io::ErrorKind::NotFound => {
                let problem = format!(
                    "{} is missing, and should hold tensor {tensor:?}",
                    shown(&path)
                );
                Self::incomplete(crate::files::parent(&path), problem)
            }
            Self::Invalid { path, problem } if !problem.contains("tensor \"") => Self::invalid(
                &path,
                format!("{problem} (it should hold tensor {tensor:?})"),
            ),
            other => other,
        }
    }

    pub(crate) fn tensor(name: &str, problem: impl Display) -> Self {
        Self::Tensor {
            name: name.into(),
            problem: problem.to_string(),
        }
    }
}

/// Adds the path to an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io {
            path: path.into(),
            error,
        })
    }
}
