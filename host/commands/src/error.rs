//! Why a command gave no report.

use std::io;
use std::path::{Path, PathBuf};

use shardwright_comm_groups::{LayoutError, PlanError};
use shardwright_config_io::Error as ConfigError;
use shardwright_cost_model::serving::ServingRejection;
use shardwright_cost_model::{JobError, Rejection};
use shardwright_reshard_io::Error as CheckpointError;

/// Returns an [`Error::Invalid`] with this message, unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(crate::Error::Invalid(format!($($message)+)));
        }
    };
}

/// Why a command gave no report. Its messages name options as the command line's flags.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they carry")]
pub enum Error {
    /// A keyword is not among those that the request has.
    #[error("there is no option {option:?}; there are {}", known.join(", "))]
    UnknownOption { option: String, known: Vec<String> },
    /// An option that has no default was left out.
    #[error("{0} is required")]
    Missing(&'static str),
    /// An option was given without the one that it refines.
    #[error("{0} needs {1}")]
    Needs(&'static str, &'static str),
    /// Two options exclude each other.
    #[error("{0} cannot be used with {1}")]
    Conflict(&'static str, &'static str),
    /// An option's value is unusable, alone or with what the files hold.
    #[error("{0}")]
    Invalid(String),
    /// An output would replace a file that it is made from.
    #[error("{} is the input; choose another name for the output", .0.display())]
    OutputIsInput(PathBuf),
    /// The operating system refused to do something.
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    /// The caller's stop flag was set.
    #[error("the command was stopped")]
    Stopped,
    /// No layout that agrees with the options would start. This is why not, for the nearest.
    #[error("no layout can start: {0}")]
    NoLayoutStarts(Rejection),
    /// The experts do not divide the devices with an `etp` that nobody chose.
    #[error("{0} (--etp defaults to --tp)")]
    DefaultEtp(Rejection),
    /// The layout has no meaning.
    #[error(transparent)]
    Layout(#[from] Rejection),
    /// No deployment that agrees with the options would start. This is why not, for the nearest.
    #[error("no deployment can start: {0}")]
    NoDeploymentStarts(ServingRejection),
    /// The deployment has no meaning.
    #[error(transparent)]
    Deployment(#[from] ServingRejection),
    /// The job cannot run on the cluster.
    #[error(transparent)]
    Job(#[from] JobError),
    /// The degrees give no meshes, or a name no groups.
    #[error(transparent)]
    Meshes(#[from] LayoutError),
    /// The groups cannot be named as asked.
    #[error(transparent)]
    Groups(#[from] Box<PlanError>),
    /// A config, a table or a saved layout could not be read or written.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A checkpoint or a file of tensors could not be.
    #[error("{0}{hint}", hint = flag_that_helps(.0))]
    Checkpoint(CheckpointError),
    /// The collective has no schedule.
    #[error(transparent)]
    Schedule(#[from] shardwright_det_pipeline::Error),
    /// The collective failed as it ran.
    #[error(transparent)]
    Runtime(#[from] shardwright_det_runtime::Error),
}

impl From<CheckpointError> for Error {
    fn from(error: CheckpointError) -> Self {
        Self::Checkpoint(error)
    }
}

/// The library knows no flags, so its messages name none.
fn flag_that_helps(error: &CheckpointError) -> &'static str {
    match error {
        CheckpointError::Exists { .. } => "; choose another folder, or pass --force to replace it",
        CheckpointError::NoConfig { .. } => " with --config",
        CheckpointError::Optimizer(_) => "; `reshard --optimizer none` converts the weights alone",
        _ => "",
    }
}

impl Error {
    /// The kind of error, if a file or the operating system is the cause.
    pub fn io_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Io { cause, .. } | Self::Checkpoint(CheckpointError::Io { error: cause, .. }) => {
                Some(cause.kind())
            }
            Self::Checkpoint(CheckpointError::Exists { .. }) => Some(io::ErrorKind::AlreadyExists),
            Self::Config(error) | Self::Checkpoint(CheckpointError::Config(error)) => match error {
                ConfigError::Read { cause, .. } | ConfigError::Write { cause, .. } => {
                    Some(cause.kind())
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// Makes an [`Error::Io`] of a failure to read or write `path`.
    pub(crate) fn on_file(verb: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        let action = format!("{verb} {}", path.display());
        |cause| Self::Io { action, cause }
    }
}
