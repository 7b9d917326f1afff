//! What is being trained, apart from the model and its layout.

use shardwright_topology::{LevelError, error_enum};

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

named_enum! {
    /// The matrices of a layer that can have a low-rank adapter.
    #[non_exhaustive]
    LoraTarget {
        /// The query, key and value projections, taken as one matrix.
        Qkv = "qkv",
        /// The projection after attention.
        Out = "out",
        /// The first matrices of an MLP or expert, taken as one.
        MlpIn = "mlp-in",
        /// Its last.
        MlpOut = "mlp-out",
    }
}

named_set! {
    /// A set of [`LoraTarget`]s.
    LoraTargets of LoraTarget
}

/// Training low-rank adapters beside frozen weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
#[non_exhaustive]
pub struct Lora {
    /// The rank of an adapter.
    pub rank: u32,
    /// The matrices that have one.
    pub targets: LoraTargets,
}

impl Lora {
    /// Adapters of this rank on every matrix of the layers.
    pub fn of_rank(rank: u32) -> Self {
        let targets = LoraTarget::ALL.iter().copied().collect();
        Self { rank, targets }
    }
}

/// How gradients are summed when their bits must not depend on the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct Determinism {
    /// Each micro-batch is a leaf of the sum, so that the bits do not depend on the number of ranks
    /// either. A rank then holds several partial sums at once. Otherwise each rank is one leaf.
    pub micro_batch_leaves: bool,
    /// Gradients are 16-bit, and their partial sums are kept and sent in f32.
    pub wide: bool,
}

/// The size and settings of a training step. Whatever changes the numbers that training computes
/// is here, and a search never changes it. [`Planner::new`](crate::Planner::new) checks it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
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
    /// Layers of multi-token prediction, after the model's own.
    #[cfg_attr(feature = "serde", serde(default))]
    pub mtp_layers: u32,
    /// Whether Adam's moments are bf16, which makes a parameter's 12 bytes of state 8.
    #[cfg_attr(feature = "serde", serde(default))]
    pub bf16_moments: bool,
    /// Bytes of a summed gradient: 4 or 2. `None` follows the framework.
    pub gradient_bytes: Option<u32>,
    /// Whether the layers' weights are kept and gathered in fp8. It needs [`Precision::Fp8`].
    #[cfg_attr(feature = "serde", serde(default))]
    pub fp8_weights: bool,
    /// An expert drops the tokens beyond this multiple of an even share.
    pub expert_capacity: Option<f64>,
    /// `Some(false)` prices the imbalance of a real router, and `Some(true)` asks the trainer to
    /// balance it, as benchmarks do. `None` takes routing to be as `expert_skew` says.
    pub forced_balance: Option<bool>,
    /// Whether attention stops at the boundaries of the documents packed into a sequence.
    #[cfg_attr(feature = "serde", serde(default))]
    pub packed: bool,
    /// The tokens of such a document. Without it, packing is given no saving.
    pub document_len: Option<u32>,
    /// Trains only adapters.
    pub lora: Option<Lora>,
    /// Whether the loss works on the 16-bit logits in place, and keeps no copy of them in f32.
    #[cfg_attr(feature = "serde", serde(default))]
    pub fused_loss: bool,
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
            mtp_layers: 0,
            bf16_moments: false,
            gradient_bytes: None,
            fp8_weights: false,
            expert_capacity: None,
            forced_balance: None,
            packed: false,
            document_len: None,
            lora: None,
            fused_loss: false,
        }
    }

    /// Checks what does not depend on the cluster.
    pub(crate) fn check(&self) -> Result<(), JobError> {
        const MOST: u32 = 1 << 24;
        let check = |what, value, max| match value {
            1.. if value <= max => Ok(()),
            _ => Err(JobError::OutOfRange { what, value, max }),
        };
        let lora_rank = self.lora.map_or(1, |lora| lora.rank);
        check("the number of devices", self.devices, MOST)?;
        check("the sequence length", self.seq_len, MOST)?;
        check("the global batch", self.global_batch, MOST)?;
        check("the document length", self.document_len.unwrap_or(1), MOST)?;
        check(
            "the number of prediction layers",
            self.mtp_layers.max(1),
            64,
        )?;
        check("the LoRA rank", lora_rank, 1 << 14)?;
        let value = self.expert_skew;
        if !(1.0..f64::INFINITY).contains(&value) {
            return Err(JobError::Skew { value });
        }
        let problem = first_of! {
            !matches!(self.gradient_bytes, None | Some(2 | 4)) => "a gradient must have 4 bytes or 2",
            self.fp8_weights && self.precision != Precision::Fp8 => "fp8 weights need the precision fp8",
            self.expert_capacity.is_some_and(|factor| !(factor > 0.0 && factor.is_finite()))
                => "the experts' capacity must be a finite number above 0",
            self.document_len.is_some() && !self.packed => "a document length needs packed sequences",
            self.lora.is_some_and(|lora| lora.targets.is_empty()) => "LoRA needs at least one target",
        };
        problem.map_or(Ok(()), |problem| Err(JobError::Setting { problem }))
    }

    /// Bytes of Adam's two moments for a parameter.
    pub(crate) fn moment_bytes(&self) -> f64 {
        if self.bf16_moments { 4.0 } else { 8.0 }
    }

    /// The global batch of a job that names none: the least that holds 4M tokens and gives each
    /// device a power of two of sequences, so that many layouts divide it.
    pub fn usual_batch(devices: u32, seq_len: u32) -> u32 {
        let sequences = (1u32 << 22).div_ceil(seq_len.max(1));
        devices.saturating_mul(sequences.div_ceil(devices.max(1)).next_power_of_two())
    }
}

error_enum! {
    /// Why a [`Job`] cannot run on a cluster.
    pub enum JobError {
        /// A count is 0 or above its limit.
        #[non_exhaustive]
        OutOfRange { what: &'static str, value: u32, max: u32 }
            => "{what} is {value}, and must be from 1 to {max}";
        /// The expert skew is below 1 or not finite.
        #[non_exhaustive]
        Skew { value: f64 } => "the expert skew is {value}, and must be a finite number from 1 up";
        /// The job asks for fp8 on a device without it.
        NoFp8 => "this cluster's devices have no fp8; use bf16";
        /// The job needs more devices than the cluster has.
        #[non_exhaustive]
        TooFewDevices { needed: u32, present: u32 }
            => "the job needs {needed} devices, but the cluster has {present}";
        /// The job does not fit the machine's levels.
        Levels(error: LevelError) => "{error}";
        /// A setting has no meaning, alone or beside another.
        #[non_exhaustive]
        Setting { problem: &'static str } => "{problem}";
    }
}
