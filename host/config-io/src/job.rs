//! The precision and the profile that a cluster suggests.

use shardwright_cost_model::{Framework, Precision, Profile};
use shardwright_topology::Maker;

use crate::ClusterConfig;

/// bf16, or fp16 on devices that lack it.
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
impl From<&ClusterConfig> for Precision {
    fn from(cluster: &ClusterConfig) -> Self {
        match cluster.preset() {
            Some(preset) if preset.name() == "v100" => Self::Fp16,
            _ => Self::Bf16,
        }
    }
}

impl ClusterConfig {
    /// Whether its devices are Huawei's.
    pub fn is_ascend(&self) -> bool {
        self.cluster().device().maker() == Maker::Huawei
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
