//! What is being trained, apart from the model and its layout.

use core::fmt;

use shardwright_topology::LevelError;

use crate::Determinism;

named_enum! {
    /// The type that the layers' matrix products run in.
    #[non_exhaustive]
    Precision {
        /// bfloat16.
        Bf16 = "bf16",
        /// IEEE half precision, which costs what bfloat16 does.
        Fp16 = "fp16",
        /// fp8 products, with everything else as in bfloat16.
        Fp8 = "fp8",
    }
}

/// The size and settings of a training step. [`Planner::new`](crate::Planner::new) checks it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(deny_unknown_fields)
)]
#[non_exhaustive]
pub struct Job {
    /// Devices in the job.
    pub devices: u32,
    /// Tokens in a sequence.
    pub seq_len: u32,
    /// Sequences in an optimizer step.
    pub global_batch: u32,
    /// The type of the matrix products.
    pub precision: Precision,
    /// Whether attention is fused, so that its scores never reach memory.
    pub flash_attention: bool,
    /// Whether communication may run beside computation.
    pub overlap: bool,
    /// The tokens on the busiest rank of an expert group over the mean: 1 for balanced routing.
    pub expert_skew: f64,
    /// Sums gradients with Shardwright's deterministic collectives in place of the vendor's.
    pub determinism: Option<Determinism>,
}

impl Job {
    /// A bf16 job with flash attention, overlap, balanced routing and the vendor's collectives.
    pub fn bf16(devices: u32, seq_len: u32, global_batch: u32) -> Self {
        Self {
            devices,
            seq_len,
            global_batch,
            precision: Precision::Bf16,
            flash_attention: true,
            overlap: true,
            expert_skew: 1.0,
            determinism: None,
        }
    }

    /// The global batch of a job that names none: the least that holds 4M tokens and gives each
    /// device a power of two of sequences, so that many layouts divide it.
    pub fn usual_batch(devices: u32, seq_len: u32) -> u32 {
        let sequences = (1u32 << 22).div_ceil(seq_len.max(1));
        devices.saturating_mul(sequences.div_ceil(devices.max(1)).next_power_of_two())
    }
}

/// Why a [`Job`] cannot run on a cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
pub enum JobError {
    /// A count is 0 or above its limit.
    #[non_exhaustive]
    OutOfRange {
        what: &'static str,
        value: u32,
        max: u32,
    },
    /// The expert skew is below 1 or not finite.
    #[non_exhaustive]
    Skew { value: f64 },
    /// The job asks for fp8 on a device without it.
    NoFp8,
    /// The job needs more devices than the cluster has.
    #[non_exhaustive]
    TooFewDevices { needed: u32, present: u32 },
    /// The job does not fit the machine's levels.
    Levels(LevelError),
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfRange { what, value, max } => {
                write!(f, "{what} is {value}, and must be from 1 to {max}")
            }
            Self::Skew { value } => write!(
                f,
                "the expert skew is {value}, and must be a finite number from 1 up"
            ),
            Self::NoFp8 => f.write_str("this cluster's devices have no fp8; use bf16"),
            Self::TooFewDevices { needed, present } => {
                write!(
                    f,
                    "the job needs {needed} devices, but the cluster has {present}"
                )
            }
            Self::Levels(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for JobError {}
