//! The job that a model and a cluster suggest.

use shardwright_cost_model::{Framework, Job, Precision, Profile};

use crate::{ClusterConfig, ModelConfig};

const USUAL_SEQ_LEN: u32 = 4096;

impl ModelConfig {
    /// The job that `plan` assumes on so many devices. Set the fields that differ.
    ///
    /// Without `seq_len`, a sequence has 4,096 tokens, or the model's limit if that is less. The
    /// batch is [`Job::usual_batch`], and the precision bf16, or fp16 on devices that lack it.
    ///
    /// ```
    /// use shardwright_config_io::{ClusterConfig, ModelConfig};
    /// use shardwright_cost_model::Precision;
    ///
    /// let text = r#"{"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_positions": 1024}"#;
    /// let job = ModelConfig::parse(text, "config.json")?.usual_job(&ClusterConfig::load("v100")?, 8, None);
    /// assert_eq!((job.seq_len, job.global_batch, job.precision), (1024, 4096, Precision::Fp16));
    /// # Ok::<(), shardwright_config_io::Error>(())
    /// ```
    pub fn usual_job(&self, cluster: &ClusterConfig, devices: u32, seq_len: Option<u32>) -> Job {
        let limit = self.max_positions().filter(|&limit| limit > 0);
        let seq_len = seq_len.unwrap_or(limit.unwrap_or(u32::MAX).min(USUAL_SEQ_LEN));
        let mut job = Job::bf16(devices, seq_len, Job::usual_batch(devices, seq_len));
        if cluster
            .preset()
            .is_some_and(|preset| preset.name() == "v100")
        {
            job.precision = Precision::Fp16;
        }
        job
    }
}

impl ClusterConfig {
    /// Whether it is one of the Ascend presets, or a file that starts from one.
    pub fn is_ascend(&self) -> bool {
        let is_ascend = |name: &str| name.starts_with("ascend-") || name.starts_with("atlas-");
        self.preset().is_some_and(|preset| is_ascend(preset.name()))
    }

    /// The profile that `plan` assumes: MindSpeed's on Ascend, and otherwise the default one.
    pub fn usual_profile(&self) -> Profile {
        Profile::of(if self.is_ascend() {
            Framework::MindSpeed
        } else {
            Framework::Generic
        })
    }
}
