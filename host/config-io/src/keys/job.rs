//! A job as flags, keywords, files, tables and reports spell it.

use serde::Serialize;
use shardwright_cost_model::{Job, Lora, LoraTarget, Precision};

#[cfg(feature = "clap")]
use super::flags::{Switch, one_of, positive};
#[cfg(feature = "clap")]
use crate::input::parse_count;

crate::options! {
    /// The size of a training step, and how it is run.
    #[derive(Serialize)]
    pub struct JobKeys {
        /// Devices in the job; a cluster file may give them instead
        #[arg(long, value_name = "N", value_parser = positive)]
        pub devices: Option<u32>,
        /// Tokens in a sequence [default: 4096, or the model's limit if less]
        #[arg(long, value_name = "S", value_parser = positive)]
        pub seq_len: Option<u32>,
        /// Sequences in a step [default: a multiple of the devices that holds 4M tokens]
        #[arg(long, value_name = "B", value_parser = positive)]
        pub global_batch: Option<u32>,
        /// The type of the matrix products [default: bf16, or fp16 on v100]
        #[arg(long, value_name = "TYPE", value_parser = one_of(Precision::ALL, Precision::name))]
        pub precision: Option<Precision>,
        /// Whether attention is fused
        #[arg(long = "no-flash-attention", switch = false, help = "Attention writes its scores to memory")]
        pub flash_attention: Option<bool>,
        /// Whether communication may run beside computation
        #[arg(long = "no-overlap", switch = false, help = "Communication never runs beside computation")]
        pub comm_overlap: Option<bool>,
        /// Tokens on the busiest rank of an expert group, over the mean [default: 1]
        #[arg(long, value_name = "RATIO")]
        pub expert_skew: Option<f64>,
    }
}

crate::options! {
    /// The settings of a job that change the numbers that it computes.
    #[derive(Serialize)]
    pub struct TrainingKeys {
        /// Layers of multi-token prediction
        #[arg(long, value_name = "N", value_parser = parse_count)]
        pub mtp_layers: Option<u32>,
        /// Bytes of the optimizer's state for a parameter: 12, or 8 with bf16 moments [default: 12]
        #[arg(long, value_name = "BYTES")]
        pub optimizer_state_bytes: Option<u32>,
        /// Bytes of a summed gradient: 4 or 2 [default: the framework's]
        #[arg(long, value_name = "BYTES", value_parser = positive)]
        pub gradient_bytes: Option<u32>,
        /// With --precision fp8: the layers' weights are kept in fp8
        #[arg(long, switch = true)]
        pub fp8_weights: Option<bool>,
        /// An expert drops the tokens beyond this multiple of an even share
        #[arg(long, value_name = "FACTOR")]
        pub expert_capacity: Option<f64>,
        /// Whether routing is forced to be even, as in benchmarks; false prices a real router
        #[arg(long, switch = true)]
        pub forced_balance: Option<bool>,
        /// Attention stops at the boundaries of packed documents
        #[arg(long, switch = true)]
        pub packed: Option<bool>,
        /// Tokens in such a document; it implies --packed
        #[arg(long, value_name = "N", value_parser = positive)]
        pub document_len: Option<u32>,
        /// Train only LoRA adapters of this rank; 0 trains the model itself
        #[arg(long, value_name = "N", value_parser = parse_count)]
        pub lora_rank: Option<u32>,
        /// The matrices that have an adapter [default: all]
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        #[arg(value_parser = one_of(LoraTarget::ALL, LoraTarget::name))]
        pub lora_targets: Option<Vec<LoraTarget>>,
        /// The loss keeps no f32 copy of the logits
        #[arg(long, switch = true)]
        pub fused_loss: Option<bool>,
    }
}

impl JobKeys {
    /// Every key of a job.
    pub fn of(job: &Job) -> Self {
        Self {
            devices: Some(job.devices),
            seq_len: Some(job.seq_len),
            global_batch: Some(job.global_batch),
            precision: Some(job.precision),
            flash_attention: Some(job.flash_attention),
            comm_overlap: Some(job.overlap),
            expert_skew: Some(job.expert_skew),
        }
    }

    /// `job`, with what these keys and `training` say instead.
    ///
    /// # Errors
    /// If the optimizer's state has neither of its two sizes.
    pub fn amend(&self, training: &TrainingKeys, mut job: Job) -> Result<Job, String> {
        job.devices = self.devices.unwrap_or(job.devices);
        job.seq_len = self.seq_len.unwrap_or(job.seq_len);
        job.global_batch = self.global_batch.unwrap_or(job.global_batch);
        job.precision = self.precision.unwrap_or(job.precision);
        job.flash_attention = self.flash_attention.unwrap_or(job.flash_attention);
        job.overlap = self.comm_overlap.unwrap_or(job.overlap);
        job.expert_skew = self.expert_skew.unwrap_or(job.expert_skew);
        job.mtp_layers = training.mtp_layers.unwrap_or(job.mtp_layers);
        job.bf16_moments = match training.optimizer_state_bytes {
            None => job.bf16_moments,
            Some(bytes @ (12 | 8)) => bytes == 8,
            Some(bytes) => {
                return Err(format!(
                    "optimizer_state_bytes is {bytes}, and must be 12 or 8"
                ));
            }
        };
        job.gradient_bytes = training.gradient_bytes.or(job.gradient_bytes);
        job.fp8_weights = training.fp8_weights.unwrap_or(job.fp8_weights);
        job.expert_capacity = training.expert_capacity.or(job.expert_capacity);
        job.forced_balance = training.forced_balance.or(job.forced_balance);
        job.fused_loss = training.fused_loss.unwrap_or(job.fused_loss);
        job.packed = training
            .packed
            .unwrap_or(job.packed || training.document_len.is_some());
        job.document_len = training
            .document_len
            .or(job.document_len.filter(|_| job.packed));
        if let Some(rank) = training.lora_rank {
            let mut lora = Lora::of_rank(rank);
            if let Some(targets) = &training.lora_targets {
                lora.targets = targets.iter().copied().collect();
            }
            job.lora = (rank > 0).then_some(lora);
        }
        Ok(job)
    }

    /// The job of a file or a table, which must state its size.
    pub(crate) fn job(&self, training: &TrainingKeys) -> Result<Job, String> {
        let required = |key, size: Option<u32>| size.ok_or_else(|| format!("{key} is missing"));
        let job = Job::bf16(
            required("devices", self.devices)?,
            required("seq_len", self.seq_len)?,
            required("global_batch", self.global_batch)?,
        );
        self.amend(training, job)
    }
}

impl TrainingKeys {
    /// Every such setting of a job.
    pub fn of(job: &Job) -> Self {
        Self {
            mtp_layers: Some(job.mtp_layers),
            optimizer_state_bytes: Some(if job.bf16_moments { 8 } else { 12 }),
            gradient_bytes: job.gradient_bytes,
            fp8_weights: Some(job.fp8_weights),
            expert_capacity: job.expert_capacity,
            forced_balance: job.forced_balance,
            packed: Some(job.packed),
            document_len: job.document_len,
            lora_rank: job.lora.map(|lora| lora.rank),
            lora_targets: job.lora.map(|lora| lora.targets.iter().collect()),
            fused_loss: Some(job.fused_loss),
        }
    }
}
