//! The tensors that a config stands for, under Hugging Face's names.

use crate::error::Result;
use crate::{Dtype, ModelConfig, TensorInfo};

/// Which of transformers' two sets of names a list has. They differ most in the routed experts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExpertStorage {
    /// As `save_pretrained` writes them, for most families each expert under its own number:
    /// `experts.3.up_proj.weight`.
    #[default]
    Separate,
    /// Stacked, as in a live model of Transformers 5: `experts.gate_up_proj` and `experts.down_proj`.
    Stacked,
}

/// The weights of a config's language model, all of one element type, as transformers names and
/// shapes them. A tied head is left out, as it is from a checkpoint; so are a vision tower, a
/// prediction layer and the scales of quantised weights.
///
/// ```
/// use shardwright_placement::{Dtype, ExpertStorage, ModelConfig, model_tensors};
///
/// let config = ModelConfig::parse(r#"{"model_type": "gpt2", "n_embd": 768, "n_layer": 12}"#, "config.json")?;
/// let tensors = model_tensors(&config, Dtype::F32, ExpertStorage::Separate)?;
/// let bytes: u64 = tensors.iter().map(|tensor| tensor.bytes()).sum();
/// assert_eq!(bytes, 4 * config.model().parameters().0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If it has more than 4,000,000 tensors.
pub fn model_tensors(
    config: &ModelConfig,
    dtype: Dtype,
    experts: ExpertStorage,
) -> Result<Vec<TensorInfo>> {
    let shapes = match experts {
        ExpertStorage::Separate => config.saved_tensors()?,
        ExpertStorage::Stacked => config.live_tensors()?,
    };
    let info = |(name, shape): (String, Vec<u64>)| TensorInfo::new(&name, dtype, &shape);
    shapes.into_iter().map(info).collect()
}
