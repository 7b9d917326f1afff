//! What can go wrong, and the statuses of C as results.

use std::ffi::{CStr, c_char};
use std::fmt;

use shardwright_det_pipeline::{Op, Reduction};

use crate::{
    ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, ACL_SUCCESS, HCCL_SUCCESS, HcclResult, Library, LoadError,
    aclError,
};

/// A step of arithmetic. [`arithmetic`](shardwright_det_pipeline::arithmetic) defines the bits of each, in
/// the function of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// `target = target ∘ source`, on partial sums.
    Combine,
    /// Widens a leaf to a partial sum.
    Convert,
    /// Turns the last partial sum into the result: divides a mean, narrows, and fixes NaNs.
    Finish,
}

/// Why a call of the safe layer failed.
///
/// After [`Invalid`](Self::Invalid) and [`NoKernel`](Self::NoKernel) nothing was queued. Any other error in queuing or
/// waiting leaves the stream failed: drop it and the communicator, and the peers then time out.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's line names its fields")]
pub enum Error {
    /// A function is missing.
    Load(LoadError),
    /// An HCCL `function` returned `code`; `detail` is the library's own message.
    #[non_exhaustive]
    Hccl {
        function: &'static str,
        code: HcclResult,
        detail: String,
    },
    /// A runtime `function` returned `code`; `detail` is the library's own message.
    #[non_exhaustive]
    Acl {
        function: &'static str,
        code: aclError,
        detail: String,
    },
    /// The arguments do not fit together; the text says how.
    #[non_exhaustive]
    Invalid(String),
    /// Neither the device nor the caller has a `kernel` that the `reduction` needs.
    #[non_exhaustive]
    NoKernel {
        kernel: Kernel,
        reduction: Reduction,
        /// Whether the cause is that the device is in saturation mode.
        saturates: bool,
    },
    /// One of the caller's kernels failed.
    Kernel(Box<dyn std::error::Error + Send + Sync>),
    /// An earlier call on this stream, or on the last to use a buffer or communicator, failed.
    StreamFailed,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Load(error) => error.fmt(f),
            Self::Hccl { function, code, .. } => {
                let name = code.name().unwrap_or("status");
                write!(f, "{function} failed with {name} ({})", code.0)
            }
            Self::Acl { code, .. } if *code == ACL_ERROR_RT_STREAM_SYNC_TIMEOUT => f.write_str(
                "a stream timed out, as it does when a peer has failed or made another call",
            ),
            Self::Acl { function, code, .. } => write!(f, "{function} failed with status {code}"),
            Self::Invalid(why) => f.write_str(why),
            Self::NoKernel {
                kernel,
                reduction,
                saturates,
            } => {
                let (leaf, partial) = (reduction.dtype(), reduction.partial_dtype());
                match (kernel, reduction.op()) {
                    (Kernel::Combine, Op::Sum | Op::Mean) => {
                        write!(f, "the device cannot add {partial}")
                    }
                    (Kernel::Combine, op) => {
                        write!(f, "the device cannot take the {op} of {partial}")
                    }
                    (Kernel::Convert, _) => {
                        write!(f, "the device cannot widen {leaf} to {partial}")
                    }
                    (Kernel::Finish, op) => write!(f, "the device cannot finish a {op} of {leaf}"),
                }?;
                if *saturates {
                    f.write_str(" in saturation mode, which loses infinities and NaNs")?;
                }
                f.write_str("; pass HostKernels or your own to execute_with")
            }
            Self::Kernel(error) => write!(f, "a kernel failed: {error}"),
            Self::StreamFailed => {
                f.write_str("an earlier call on the stream failed, so its work will never finish")
            }
        }?;
        match self {
            Self::Hccl { detail, .. } | Self::Acl { detail, .. } if !detail.is_empty() => {
                write!(f, ": {detail}")
            }
            _ => Ok(()),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Load(error) => error.source(),
            Self::Kernel(error) => Some(&**error),
            _ => None,
        }
    }
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Self::Load(error)
    }
}

pub(super) trait Status {
    fn error(self, function: &'static str, detail: impl FnOnce() -> String) -> Option<Error>;
}

impl Status for HcclResult {
    fn error(self, function: &'static str, detail: impl FnOnce() -> String) -> Option<Error> {
        (self != HCCL_SUCCESS).then(|| Error::Hccl {
            function,
            code: self,
            detail: detail(),
        })
    }
}

impl Status for aclError {
    fn error(self, function: &'static str, detail: impl FnOnce() -> String) -> Option<Error> {
        (self != ACL_SUCCESS).then(|| Error::Acl {
            function,
            code: self,
            detail: detail(),
        })
    }
}

pub(super) fn check(
    library: &Library,
    function: &'static str,
    status: Result<impl Status, LoadError>,
) -> Result<(), Error> {
    // SAFETY: the function takes nothing, and gives null or a C string that lasts until this thread's next call.
    let detail = || unsafe { text(library.aclGetRecentErrMsg()) };
    status?.error(function, detail).map_or(Ok(()), Err)
}

/// A copy of a string that the library returned, or nothing.
pub(super) unsafe fn text(returned: Result<*const c_char, LoadError>) -> String {
    let Some(pointer) = returned.ok().filter(|pointer| !pointer.is_null()) else {
        return String::new();
    };
    // SAFETY: the caller passes a C string.
    let text = unsafe { CStr::from_ptr(pointer) };
    text.to_string_lossy().trim().to_owned()
}

/// Frees something in a destructor, which cannot report. The library may be busy for a moment, so this tries again.
pub(super) fn release(mut free: impl FnMut() -> Result<(), Error>) -> bool {
    const PAUSES_MS: [u64; 4] = [0, 1, 10, 100];
    PAUSES_MS.into_iter().any(|pause| {
        std::thread::sleep(std::time::Duration::from_millis(pause));
        free().is_ok()
    })
}
