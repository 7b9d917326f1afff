//! A checked architecture, and its parameter counts.

pub(crate) mod architecture;
pub(crate) mod attention;
pub(crate) mod weights;

use shardwright_topology::{AttentionKind, Elements, error_enum};

use crate::Architecture;

error_enum! {
    /// Why an [`Architecture`] was refused.
    #[derive(Eq)]
    pub enum ModelError {
        /// A size is 0, or above its limit.
        #[non_exhaustive]
        OutOfRange { what: &'static str, value: u64, min: u64, max: u64 }
            => "{what} is {value}, and must be from {min} to {max}";
        /// The query heads cannot be shared evenly among the KV heads.
        #[non_exhaustive]
        UnevenKvHeads { heads: u32, kv_heads: u32 }
            => "{kv_heads} KV heads do not divide {heads} attention heads";
    }
}

/// An [`Architecture`] whose sizes are known to be sound.
///
/// ```
/// use shardwright_cost_model::{Architecture, Model};
///
/// let mut llama = Architecture::dense(32, 4096, 32, 14_336, 128_256);
/// llama.kv_heads = 8;
/// assert_eq!(Model::new(llama)?.parameters().0, 8_030_261_248);
/// # Ok::<(), shardwright_cost_model::ModelError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(
    feature = "serde",
    serde(try_from = "Architecture", into = "Architecture")
)]
pub struct Model(Architecture);

impl TryFrom<Architecture> for Model {
    type Error = ModelError;

    fn try_from(architecture: Architecture) -> Result<Self, ModelError> {
        Self::new(architecture)
    }
}

impl From<Model> for Architecture {
    fn from(model: Model) -> Self {
        model.0
    }
}

/// Returns an error unless a size is from `min` to `max`.
macro_rules! check {
    ($what:literal: $value:expr, $min:tt..=$max:expr) => {
        let value = $value as u64;
        let min = $min as u64;
        let max = ($max) as u64;
        if !(min..=max).contains(&value) {
            return Err(ModelError::OutOfRange {
                what: $what,
                value,
                min,
                max,
            });
        }
    };
}

impl Model {
    /// Checks an architecture.
    ///
    /// # Errors
    /// If a size is 0, the KV heads do not divide the heads, or a limit is passed: 4,096 layers,
    /// 16,384 heads or experts, widths of 2^20, a vocabulary of 2^24 and 2^50 parameters.
    pub fn new(architecture: Architecture) -> Result<Self, ModelError> {
        // With these limits no block's count overflows, and sums over layers saturate.
        const WIDTH: u32 = 1 << 20;
        const COUNT: u32 = 1 << 14;
        let a = &architecture;
        check!("the number of layers": a.layers, 1..=4096);
        check!("the hidden size": a.hidden, 1..=WIDTH);
        check!("the number of attention heads": a.heads, 1..=COUNT);
        check!("the number of KV heads": a.kv_heads, 1..=a.heads);
        if !a.heads.is_multiple_of(a.kv_heads) {
            return Err(ModelError::UnevenKvHeads {
                heads: a.heads,
                kv_heads: a.kv_heads,
            });
        }
        check!("the head size": a.head_dim, 1..=COUNT);
        check!("the MLP width": a.mlp_width, 1..=WIDTH);
        check!("the vocabulary size": a.vocab, 1..=1 << 24);
        check!("the embedding width": a.embedding_width.unwrap_or(1), 1..=WIDTH);
        if let Some(latent) = a.latent {
            check!("the query rank": latent.q_rank.unwrap_or(1), 1..=WIDTH);
            check!("the KV rank": latent.kv_rank, 1..=WIDTH);
            check!("the rotary head size": latent.rope_dim, 0..=COUNT);
            check!("the value head size": latent.value_dim, 1..=COUNT);
        }
        // Layers that are attention alone leave the rest to MLPs and experts.
        let attention_only = a.attention_only_layers.unwrap_or(0);
        check!("the number of attention layers": attention_only, 0..=a.layers);
        if let Some(linear) = a.linear_attention {
            let most = a.attention_only_layers.unwrap_or(a.layers);
            check!("the number of linear-attention layers": linear.layers, 1..=most);
            check!("linear attention's key heads": linear.key_heads, 1..=COUNT);
            check!("linear attention's key size": linear.key_dim, 1..=COUNT);
            check!("linear attention's value heads": linear.value_heads, 1..=COUNT);
            check!("linear attention's value size": linear.value_dim, 1..=COUNT);
            check!("the convolution's length": linear.convolution, 0..=COUNT);
        }
        if let Some(sparse) = a.sparse_attention {
            check!("the number of keys selected": sparse.top_k, 1..=u32::MAX);
            check!("the number of indexers": sparse.indexers, 0..=a.layers);
            check!("the indexer's heads": sparse.heads, 1..=COUNT);
            check!("the indexer's head size": sparse.head_dim, 1..=COUNT);
        }
        if let Some(global) = a.global_heads {
            check!("the global head size": global.head_dim, 1..=COUNT);
            check!("the number of global KV heads": global.kv_heads, 1..=a.heads);
        }
        let extras = a.extras.layers.unsigned_abs().max(a.extras.embedding);
        check!("the number of extra parameters": extras, 0..=1u64 << 50);
        if let Some(experts) = a.experts {
            check!("the experts' input width": a.expert_input(), 1..=WIDTH);
            check!("the number of experts": experts.routed, 1..=COUNT);
            check!("the number of experts a token": experts.top_k, 1..=experts.routed);
            check!("the expert width": experts.width, 1..=WIDTH);
            check!("the shared experts' width": experts.shared_width, 0..=WIDTH);
            let dense =
                u64::from(experts.leading_dense_layers) + u64::from(experts.other_dense_layers);
            check!("the number of dense layers among the expert layers": dense, attention_only..=a.layers - 1);
        }
        if let Some(window) = a.window {
            check!("the sliding window": window.tokens, 1..=u32::MAX);
            check!("the number of sliding-window layers": window.layers, 1..=a.layers);
        }
        for side in a.fp8_block.into_iter().flatten() {
            check!("the side of an fp8 block": side, 1..=WIDTH);
        }
        let model = Self(architecture);
        check!("the number of parameters": model.parameters().0, 1..=1u64 << 50);
        Ok(model)
    }

    /// Its shape.
    pub fn architecture(&self) -> &Architecture {
        &self.0
    }

    /// Every trained parameter. Tied embeddings count once.
    pub fn parameters(&self) -> Elements {
        self.parameters_with(self.0.experts.map_or(0, |experts| experts.routed))
    }

    /// The parameters that one token meets: all but the routed experts that it skips.
    pub fn active_parameters(&self) -> Elements {
        self.parameters_with(self.0.experts.map_or(0, |experts| experts.top_k))
    }

    /// How its attention shares keys and values.
    pub fn attention_kind(&self) -> AttentionKind {
        match self.0.latent {
            Some(_) => AttentionKind::Mla,
            None if self.0.kv_heads < self.0.heads => AttentionKind::Gqa,
            None => AttentionKind::Mha,
        }
    }

    /// How many layers have experts.
    pub fn expert_layers(&self) -> u32 {
        self.0.experts.map_or(0, |e| {
            self.0.layers - e.leading_dense_layers - e.other_dense_layers
        })
    }
}
