//! A checked architecture, and its parameter counts.

pub(crate) mod architecture;

use core::fmt;

use shardwright_topology::{AttentionKind, Elements};

use crate::{Architecture, QkNorm};

/// Why an [`Architecture`] was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
pub enum ModelError {
    /// A size is 0, or above its limit.
    #[non_exhaustive]
    OutOfRange {
        what: &'static str,
        value: u64,
        min: u64,
        max: u64,
    },
    /// The query heads cannot be shared evenly among the KV heads.
    #[non_exhaustive]
    UnevenKvHeads { heads: u32, kv_heads: u32 },
}

impl fmt::Display for ModelError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfRange {
                what,
                value,
                min,
                max,
            } => {
                write!(f, "{what} is {value}, and must be from {min} to {max}")
            }
            Self::UnevenKvHeads { heads, kv_heads } => {
                write!(
                    f,
                    "{kv_heads} KV heads do not divide {heads} attention heads"
                )
            }
        }
    }
}

impl core::error::Error for ModelError {}

/// The parameters of one block, by how tensor parallelism treats them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weights {
    /// Cut `tp` ways.
    pub cut: u64,
    /// Cut by KV head, so copied once `tp` exceeds those.
    pub kv: u64,
    /// Whole on every rank.
    pub copied: u64,
}

impl Weights {
    pub fn total(self) -> u64 {
        self.cut + self.kv + self.copied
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

fn check(
    what: &'static str,
    value: impl Into<u64>,
    min: u64,
    max: impl Into<u64>,
) -> Result<(), ModelError> {
    let (value, max) = (value.into(), max.into());
    if (min..=max).contains(&value) {
        Ok(())
    } else {
        Err(ModelError::OutOfRange {
            what,
            value,
            min,
            max,
        })
    }
}

impl Model {
    /// Checks an architecture.
    ///
    /// # Errors
    /// If a size is 0, the KV heads do not divide the heads, or a limit is passed: 4,096 layers,
    /// 16,384 heads or experts, widths of 2^20, a vocabulary of 2^24 and 2^50 parameters.
    pub fn new(architecture: Architecture) -> Result<Self, ModelError> {
        // With these limits no count below can overflow before the last check.
        const WIDTH: u32 = 1 << 20;
        const COUNT: u32 = 1 << 14;
        let a = &architecture;
        check("the number of layers", a.layers, 1, 4096u32)?;
        check("the hidden size", a.hidden, 1, WIDTH)?;
        check("the number of attention heads", a.heads, 1, COUNT)?;
        check("the number of KV heads", a.kv_heads, 1, a.heads)?;
        if !a.heads.is_multiple_of(a.kv_heads) {
            return Err(ModelError::UnevenKvHeads {
                heads: a.heads,
                kv_heads: a.kv_heads,
            });
        }
        check("the head size", a.head_dim, 1, COUNT)?;
        check("the MLP width", a.mlp_width, 1, WIDTH)?;
        check("the vocabulary size", a.vocab, 1, 1u32 << 24)?;
        check(
            "the embedding width",
            a.embedding_width.unwrap_or(1),
            1,
            WIDTH,
        )?;
        if let Some(latent) = a.latent {
            check("the query rank", latent.q_rank.unwrap_or(1), 1, WIDTH)?;
            check("the KV rank", latent.kv_rank, 1, WIDTH)?;
            check("the rotary head size", latent.rope_dim, 0, COUNT)?;
            check("the value head size", latent.value_dim, 1, COUNT)?;
        }
        if let Some(experts) = a.experts {
            check("the number of experts", experts.routed, 1, COUNT)?;
            check(
                "the number of experts a token",
                experts.top_k,
                1,
                experts.routed,
            )?;
            check("the expert width", experts.width, 1, WIDTH)?;
            check("the shared experts' width", experts.shared_width, 0, WIDTH)?;
            let dense =
                u64::from(experts.leading_dense_layers) + u64::from(experts.other_dense_layers);
            check(
                "the number of dense layers among the expert layers",
                dense,
                0,
                a.layers - 1,
            )?;
        }
        if let Some(window) = a.window {
            check("the sliding window", window.tokens, 1, u32::MAX)?;
            check(
                "the number of sliding-window layers",
                window.layers,
                1,
                a.layers,
            )?;
        }
        for side in a.fp8_block.into_iter().flatten() {
            check("the side of an fp8 block", side, 1, WIDTH)?;
        }
        let model = Self(architecture);
        check(
            "the number of parameters",
            model.parameters().0,
            1,
            1u64 << 50,
        )?;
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

    fn parameters_with(&self, routed: u32) -> Elements {
        let (layers, sparse) = (u64::from(self.0.layers), u64::from(self.expert_layers()));
        let mixture = self.beside_experts().total() + u64::from(routed) * self.expert().total();
        let dense = layers * self.attention().total()
            + (layers - sparse) * self.mlp(self.0.mlp_width).total();
        let tied = if self.0.tied_embeddings {
            self.input().cut
        } else {
            0
        };
        let ends = self.input().total() + self.output().total() - tied;
        Elements(sparse.saturating_mul(mixture).saturating_add(dense + ends))
    }

    fn norm(&self, width: u64) -> u64 {
        width * (1 + u64::from(self.0.biases.norm))
    }

    /// A layer's attention and its norms.
    pub(crate) fn attention(&self) -> Weights {
        let a = &self.0;
        let [hidden, heads, kv_heads, head] =
            [a.hidden, a.heads, a.kv_heads, a.head_dim].map(u64::from);
        let input = hidden + u64::from(a.biases.qkv);
        let mut weights = match a.latent {
            None => Weights {
                cut: heads * head * (input + hidden),
                kv: 2 * kv_heads * head * input,
                copied: 0,
            },
            Some(latent) => {
                let [kv_rank, rope, value] =
                    [latent.kv_rank, latent.rope_dim, latent.value_dim].map(u64::from);
                let q_rank = latent.q_rank.map(u64::from);
                let up = q_rank.unwrap_or(hidden) * (head + rope) + kv_rank * (head + value);
                let ranks = q_rank.unwrap_or(0) + kv_rank;
                Weights {
                    cut: heads * (up + value * hidden),
                    kv: 0,
                    copied: input * (ranks + rope) + ranks,
                }
            }
        };
        match a.qk_norm {
            QkNorm::None => {}
            QkNorm::Shared => weights.copied += 2 * self.norm(head),
            QkNorm::PerHead => {
                weights.cut += heads * self.norm(head);
                weights.kv += kv_heads * self.norm(head);
            }
        }
        weights.cut += heads * u64::from(a.attention_sinks);
        weights.copied += hidden * u64::from(a.biases.attention_output);
        weights.copied += u64::from(a.norms_per_layer) * self.norm(hidden);
        weights
    }

    pub(crate) fn mlp(&self, width: u32) -> Weights {
        let (hidden, width) = (u64::from(self.0.hidden), u64::from(width));
        let (inputs, bias) = (
            1 + u64::from(self.0.gated),
            u64::from(self.0.biases.mlp && width > 0),
        );
        Weights {
            cut: width * (inputs * (hidden + bias) + hidden),
            kv: 0,
            copied: hidden * bias,
        }
    }

    /// One routed expert.
    pub(crate) fn expert(&self) -> Weights {
        self.mlp(self.0.experts.map_or(0, |experts| experts.width))
    }

    /// The router and the shared experts of a layer.
    pub(crate) fn beside_experts(&self) -> Weights {
        let (experts, hidden) = (self.0.experts.unwrap_or_default(), u64::from(self.0.hidden));
        let mut weights = self.mlp(experts.shared_width);
        weights.copied += u64::from(experts.routed) * (hidden + u64::from(self.0.biases.mlp));
        weights.copied += hidden * u64::from(experts.shared_gate);
        weights
    }

    /// The vocabulary's matrix, and the projection between its width and the hidden size.
    fn embedding(&self) -> Weights {
        let a = &self.0;
        let cut = u64::from(a.vocab) * u64::from(a.embedding_width.unwrap_or(a.hidden));
        Weights {
            cut,
            kv: 0,
            copied: u64::from(a.embedding_width.unwrap_or(0)) * u64::from(a.hidden),
        }
    }

    /// What comes before the first layer.
    pub(crate) fn input(&self) -> Weights {
        let mut weights = self.embedding();
        weights.copied += u64::from(self.0.learned_positions) * u64::from(self.0.hidden);
        weights
    }

    /// What comes after the last layer, with its own copy of a tied embedding.
    pub(crate) fn output(&self) -> Weights {
        let mut weights = self.embedding();
        weights.cut += u64::from(self.0.vocab) * u64::from(self.0.biases.logits);
        weights.copied += u64::from(self.0.outer_norms) * self.norm(self.0.hidden.into());
        weights
    }
}
