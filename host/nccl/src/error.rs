//! What can go wrong.

use std::time::Duration;

use cudarc::driver::DriverError;

/// Why a call failed.
///
/// After [`Job`](Self::Job) and [`Invalid`](Self::Invalid) nothing was queued, and the communicator goes on working.
/// Any other error in queuing or waiting has aborted it, and no output since its last successful wait is of use.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's line names its fields")]
pub enum Error {
    /// A `library` is not installed, or is so old that it lacks a function.
    #[error("could not load {library}: {}", loader_message(source))]
    #[non_exhaustive]
    Load {
        library: &'static str,
        source: libloading::Error,
    },
    /// NVRTC refused the kernel, and says why in its `log`.
    #[error("NVRTC could not compile the kernel: {log}")]
    #[non_exhaustive]
    Compile { log: String },
    /// The arguments describe no valid collective, or a buffer has the wrong size.
    #[error(transparent)]
    Job(#[from] shardwright_det_pipeline::Error),
    /// The arguments do not suit the communicator; the text says how.
    #[error("{0}")]
    #[non_exhaustive]
    Invalid(String),
    /// The driver reported this.
    #[error("CUDA failed: {0}")]
    Cuda(#[from] DriverError),
    /// An NCCL `function`, or the work that it began, ended with `code`; `detail` is the library's own message.
    #[error("{function} failed with status {code}: {detail}")]
    #[non_exhaustive]
    Nccl {
        function: &'static str,
        code: i32,
        detail: String,
    },
    /// A wait took longer than its `timeout`.
    #[error("no answer within {timeout:?}, as when another rank has failed or made another call")]
    #[non_exhaustive]
    Timeout { timeout: Duration },
    /// The communicator was aborted, by the caller or after an earlier error.
    #[error("the communicator was aborted")]
    Aborted,
}

/// The system's own words, which name the file or the function. `libloading` only says which call failed.
fn loader_message(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}
