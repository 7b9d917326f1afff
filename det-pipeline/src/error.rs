//! Why a shape, a job or a buffer was refused.

use core::fmt;

use crate::streams::MAX_STREAMS;
use crate::{Buffer, DType};

/// Input that no schedule can serve. Every rank derives the same error from the same job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the fields are the numbers that each variant's line names"
)]
pub enum Error {
    /// `servers` × `devices` is zero or more than `u32::MAX`.
    #[non_exhaustive]
    BadShape { servers: u64, devices: u64 },
    /// `server` has no device.
    #[non_exhaustive]
    EmptyServer { server: u32 },
    /// There are `ranks` in all, more than `u32::MAX`.
    #[non_exhaustive]
    TooManyRanks { ranks: u64 },
    /// A partition has zero `parts` or more than `u32::MAX`.
    #[non_exhaustive]
    BadPartCount { parts: u64 },
    /// So many `rows` of `row_len` items overflow.
    #[non_exhaustive]
    TooManyItems { rows: u64, row_len: u64 },
    /// `part` has an `end` before its `start`.
    #[non_exhaustive]
    EndsDecrease { part: u32, start: u64, end: u64 },
    /// Counts or leaves were given for `parts` ranks in a job of `ranks`.
    #[non_exhaustive]
    PartsDiffer { parts: u32, ranks: u32 },
    /// `rank` is not among the `ranks`.
    #[non_exhaustive]
    NoSuchRank { rank: u32, ranks: u32 },
    /// A sum has zero `leaves` or more than `u32::MAX`.
    #[non_exhaustive]
    BadLeafCount { leaves: u64 },
    /// The run `start..end` does not lie within the `leaves`.
    #[non_exhaustive]
    BadLeafRun { start: u64, end: u64, leaves: u64 },
    /// An accumulator that `expected` so many leaves was `given` more or fewer.
    #[non_exhaustive]
    LeavesDiffer { given: u64, expected: u64 },
    /// Leaves were set on a job that is in place or that reduces nothing.
    LeavesUnusable,
    /// The HCCL order met servers of `smallest` to `largest` devices.
    #[non_exhaustive]
    HcclUnequalServers { smallest: u32, largest: u32 },
    /// The HCCL order met `leaves` that are not one for each of the `ranks`.
    #[non_exhaustive]
    HcclLeaves { leaves: u64, ranks: u32 },
    /// A mean was asked of the integer `dtype`.
    #[non_exhaustive]
    IntegerMean { dtype: DType },
    /// Accumulation in f32 was asked of a `dtype` that f32 cannot hold.
    #[non_exhaustive]
    CannotWiden { dtype: DType },
    /// The buffers, scratch or stages for so many `elements` of `dtype` cannot be counted.
    #[non_exhaustive]
    TooLong { elements: u64, dtype: DType },
    /// A scratch `cap` is below the bytes `needed` to move one element at a time.
    #[non_exhaustive]
    ScratchTooSmall { cap: u64, needed: u64 },
    /// An alignment of `bytes` is not a power of two.
    #[non_exhaustive]
    BadAlignment { bytes: u32 },
    /// The number of reduction `streams` is zero or more than [`Job::MAX_STREAMS`](crate::Job::MAX_STREAMS).
    #[non_exhaustive]
    BadStreamCount { streams: u8 },
    /// The caller's `buffer` has `given` bytes where the job has `needed`.
    #[non_exhaustive]
    BufferSize {
        buffer: Buffer,
        given: u64,
        needed: u64,
    },
    /// An all-to-all among `ranks` was given a matrix of so many `parts`.
    #[non_exhaustive]
    MatrixSize { parts: u32, ranks: u32 },
    /// An all-to-all was asked to work in place.
    AllToAllInPlace,
    /// So many inputs were `given` to a rank for which the job has `needed`.
    #[non_exhaustive]
    InputCount { given: u64, needed: u8 },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let most = u32::MAX;
        match *self {
            Self::BadShape { servers, devices } => write!(
                f,
                "{servers} servers of {devices} devices is no cluster: it needs 1 to {most} ranks"
            ),
            Self::EmptyServer { server } => write!(f, "server {server} has no device"),
            Self::TooManyRanks { ranks } => write!(f, "{ranks} ranks are more than {most}"),
            Self::BadPartCount { parts } => {
                write!(f, "a partition has 1 to {most} parts, not {parts}")
            }
            Self::TooManyItems { rows, row_len } => {
                write!(f, "{rows} rows of {row_len} items overflow 64 bits")
            }
            Self::EndsDecrease { part, start, end } => write!(
                f,
                "part {part} starts at {start} and ends at {end}: ends are running totals"
            ),
            Self::PartsDiffer { parts, ranks } => {
                write!(f, "{parts} counts were given for {ranks} ranks")
            }
            Self::MatrixSize { parts, ranks } => write!(
                f,
                "an all-to-all among {ranks} ranks needs {ranks} x {ranks} counts, not {parts}"
            ),
            Self::AllToAllInPlace => {
                f.write_str("an all-to-all needs an input apart from its output")
            }
            Self::InputCount { given, needed } => {
                write!(f, "{given} inputs are given where {needed} are needed")
            }
            Self::NoSuchRank { rank, ranks } => {
                write!(f, "there is no rank {rank} in a job of {ranks}")
            }
            Self::BadLeafCount { leaves } => {
                write!(f, "a sum has 1 to {most} leaves, not {leaves}")
            }
            Self::BadLeafRun { start, end, leaves } => {
                write!(f, "{start}..{end} is not a run of the {leaves} leaves")
            }
            Self::LeavesDiffer { given, expected } => {
                write!(f, "{given} leaves were given to a run of {expected}")
            }
            Self::LeavesUnusable => {
                f.write_str("only a reduction that is out of place takes several leaves a rank")
            }
            Self::HcclUnequalServers { smallest, largest } => write!(
                f,
                "the hccl order needs equal servers, and these have {smallest} to {largest} devices"
            ),
            Self::HcclLeaves { leaves, ranks } => write!(
                f,
                "the hccl order needs one leaf on each rank, and there are {leaves} leaves on {ranks} ranks"
            ),
            Self::IntegerMean { dtype } => write!(f, "{dtype} is an integer type and has no mean"),
            Self::CannotWiden { dtype } => write!(f, "{dtype} cannot be accumulated in f32"),
            Self::TooLong { elements, dtype } => {
                write!(f, "a job of {elements} {dtype} elements overflows 63 bits")
            }
            Self::ScratchTooSmall { cap, needed } => write!(
                f,
                "a scratch of {cap} bytes is too small: one element at a time needs {needed}"
            ),
            Self::BadAlignment { bytes } => {
                write!(f, "an alignment of {bytes} bytes is not a power of two")
            }
            Self::BadStreamCount { streams } => {
                write!(
                    f,
                    "reductions run on 1 to {MAX_STREAMS} streams, not {streams}"
                )
            }
            Self::BufferSize {
                buffer,
                given,
                needed,
            } => {
                write!(
                    f,
                    "the {buffer} buffer has {given} bytes where {needed} are needed"
                )
            }
        }
    }
}

impl core::error::Error for Error {}

impl Error {
    pub(crate) fn check_size(buffer: Buffer, given: u64, needed: u64) -> Result<(), Self> {
        if given == needed {
            return Ok(());
        }
        Err(Self::BufferSize {
            buffer,
            given,
            needed,
        })
    }
}
