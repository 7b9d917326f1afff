//! The one error type, which always says which file or tensor is at fault.

use std::fmt::{self, Display};
use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is usually an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why tensors cannot be placed, read or written.
#[derive(Debug)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the fields are a path, a tensor's name and a sentence"
)]
pub enum Error {
    /// The operating system refused to read or write `path`.
    #[non_exhaustive]
    Io { path: PathBuf, error: io::Error },
    /// A file or folder is damaged, contradicts another, or is of an unsupported kind.
    #[non_exhaustive]
    Invalid { path: PathBuf, problem: String },
    /// A file or shard is missing, as after a save that did not finish.
    #[non_exhaustive]
    Incomplete { path: PathBuf, problem: String },
    /// The output is already there, and replacing it was not asked for.
    #[non_exhaustive]
    Exists { path: PathBuf },
    /// What was asked of a tensor cannot be done: it is not there, or cannot be cut that way.
    #[non_exhaustive]
    Tensor { name: String, problem: String },
    /// A model config or a rule file cannot be used.
    Config(shardwright_input::Error),
    /// The degrees or other options do not fit together, or do not fit the model.
    #[non_exhaustive]
    Options { problem: String },
    /// The checkpoint has no config, and what was asked for needs one.
    #[non_exhaustive]
    NoConfig { need: String },
    /// The optimizer's state cannot be converted, for this reason. The weights alone may be.
    Optimizer(Box<Error>),
    /// The caller set the flag that stops all reading.
    Stopped,
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Io { path, error } => write!(f, "{}: {error}", shown(path)),
            Self::Invalid { path, problem } => write!(f, "{}: {problem}", shown(path)),
            Self::Incomplete { path, problem } => {
                write!(f, "{} is incomplete: {problem}", shown(path))
            }
            Self::Exists { path } => write!(f, "{} already exists", shown(path)),
            Self::Tensor { name, problem } => write!(f, "tensor {name:?}: {problem}"),
            Self::Config(error) => error.fmt(f),
            Self::Options { problem } => f.write_str(problem),
            Self::NoConfig { need } => write!(
                f,
                "the checkpoint has no config.json, {need}; give the model's config"
            ),
            Self::Optimizer(error) => error.fmt(f),
            Self::Stopped => f.write_str("it was stopped"),
        }
    }
}

impl std::error::Error for Error {}

impl From<shardwright_input::Error> for Error {
    fn from(error: shardwright_input::Error) -> Self {
        Self::Config(error)
    }
}

/// A path for a message. File names can come from an index, so control characters are escaped.
pub fn shown(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.contains(char::is_control) {
        text.escape_debug().to_string()
    } else {
        text.into_owned()
    }
}

impl Error {
    /// An [`Error::Invalid`].
    pub fn invalid(path: &Path, problem: impl Display) -> Self {
        Self::Invalid {
            path: path.into(),
            problem: problem.to_string(),
        }
    }

    /// An [`Error::Incomplete`].
    pub fn incomplete(path: &Path, problem: impl Display) -> Self {
        Self::Incomplete {
            path: path.into(),
            problem: problem.to_string(),
        }
    }

    /// An [`Error::Options`].
    pub fn options(problem: impl Display) -> Self {
        Self::Options {
            problem: problem.to_string(),
        }
    }

    /// An [`Error::Exists`].
    pub fn exists(path: &Path) -> Self {
        Self::Exists { path: path.into() }
    }

    /// An [`Error::NoConfig`].
    pub fn no_config(need: impl Display) -> Self {
        Self::NoConfig {
            need: need.to_string(),
        }
    }

    /// Marks an error as the optimizer's alone, unless it is the operating system's or the caller's doing.
    #[must_use]
    pub fn of_optimizer(self) -> Self {
        match self {
            Self::Io { .. } | Self::Stopped | Self::Optimizer(_) => self,
            other => Self::Optimizer(Box::new(other)),
        }
    }

    /// Says which tensor was looked for in a file that could not be opened.
    #[must_use]
    pub fn while_seeking(self, tensor: &str) -> Self {
        match self {
            Self::Io { path, error } if error.kind() == io::ErrorKind::NotFound => {
                let problem = format!(
                    "{} is missing, and should hold tensor {tensor:?}",
                    shown(&path)
                );
                let folder = path
                    .parent()
                    .filter(|folder| !folder.as_os_str().is_empty());
                Self::incomplete(folder.unwrap_or(Path::new(".")), problem)
            }
            Self::Invalid { path, problem } => Self::invalid(
                &path,
                format!("{problem} (it should hold tensor {tensor:?})"),
            ),
            other => other,
        }
    }

    /// An [`Error::Tensor`].
    pub fn tensor(name: &str, problem: impl Display) -> Self {
        Self::Tensor {
            name: name.into(),
            problem: problem.to_string(),
        }
    }
}

/// Adds the path to an I/O error.
pub trait At<T> {
    /// The same result, with an [`Error::Io`] at `path` for its error.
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
