//! The shape of a decoder-only transformer, as plain data. [`Model::new`](crate::Model::new) checks
//! it.

use crate::{GlobalHeads, LinearAttention, SparseAttention};

/// Multi-head latent attention. The part of a query or key head without rotary embedding is
/// [`Architecture::head_dim`] wide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub struct Latent {
    /// The width of the compressed queries, or `None` for one plain projection.
    pub q_rank: Option<u32>,
    /// The width of the compressed keys and values.
    pub kv_rank: u32,
    /// The extra rotary width of a query or key head.
    pub rope_dim: u32,
    /// The width of a value head.
    pub value_dim: u32,
}

/// The mixture of experts that replaces the MLP in some or all layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct Experts {
    /// Routed experts in a layer.
    pub routed: u32,
    /// Routed experts that each token visits.
    pub top_k: u32,
    /// The inner width of one routed expert.
    pub width: u32,
    /// The inner width of all shared experts together; 0 if there are none.
    pub shared_width: u32,
    /// Whether a learned scalar gates the shared experts.
    pub shared_gate: bool,
    /// Layers at the start that keep a dense MLP.
    pub leading_dense_layers: u32,
    /// Later layers that keep a dense MLP, taken to be spread evenly.
    pub other_dense_layers: u32,
    /// The width that tokens are projected to for the routed experts, if not the hidden size.
    pub latent_width: Option<u32>,
}

impl Experts {
    /// Experts in every layer, none of them shared.
    pub fn routed(routed: u32, top_k: u32, width: u32) -> Self {
        Self {
            routed,
            top_k,
            width,
            ..Self::default()
        }
    }
}

/// Sliding-window attention.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub struct Window {
    /// How far back a token looks.
    pub tokens: u32,
    /// How many layers use the window, taken to be spread evenly.
    pub layers: u32,
}

/// Which parts have bias vectors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct Biases {
    /// The query, key and value projections.
    pub qkv: bool,
    /// The projection after attention.
    pub attention_output: bool,
    /// The matrices of MLPs and experts, and the router.
    pub mlp: bool,
    /// The norms.
    pub norm: bool,
    /// The projection to the vocabulary.
    pub logits: bool,
}

/// The norm on queries and keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum QkNorm {
    /// There is none, or it has no weights.
    #[default]
    None,
    /// All heads share one weight vector.
    Shared,
    /// Each head has its own weights.
    PerHead,
}

/// Parameters that no other field of an [`Architecture`] describes, so that a family with a part
/// of its own is still counted exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct Extras {
    /// In all the layers together, or below 0 where some layers lack a matrix. They are priced as
    /// matrices that `tp` cuts, spread evenly over the layers.
    pub layers: i64,
    /// Beside the embedding. They take memory, and no arithmetic.
    pub embedding: u64,
}

/// A decoder-only transformer. Widths count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
#[non_exhaustive]
pub struct Architecture {
    /// Transformer layers.
    pub layers: u32,
    /// The width of the residual stream.
    pub hidden: u32,
    /// Query heads.
    pub heads: u32,
    /// Key and value heads. It divides `heads`.
    pub kv_heads: u32,
    /// The width of a head.
    pub head_dim: u32,
    /// The inner width of a dense MLP.
    pub mlp_width: u32,
    /// Whether MLPs and experts have three matrices (gate, up, down) or two.
    pub gated: bool,
    /// Rows of the embedding, without padding.
    pub vocab: u32,
    /// Whether the embedding also projects to the vocabulary.
    pub tied_embeddings: bool,
    /// The width of the embedding, if it is projected to and from `hidden`.
    pub embedding_width: Option<u32>,
    /// Rows of learned position embeddings; 0 if there are none.
    pub learned_positions: u32,
    /// Multi-head latent attention.
    pub latent: Option<Latent>,
    /// A mixture of experts.
    pub experts: Option<Experts>,
    /// Sliding-window attention.
    pub window: Option<Window>,
    /// Which parts have biases.
    pub biases: Biases,
    /// Norms with weights over the residual stream, in each layer.
    pub norms_per_layer: u8,
    /// Such norms outside the layers.
    pub outer_norms: u8,
    /// The norm on queries and keys.
    pub qk_norm: QkNorm,
    /// Whether each head has a learned attention sink.
    pub attention_sinks: bool,
    /// The rows and columns that share a scale, if the weights are stored in fp8 blocks.
    pub fp8_block: Option<[u32; 2]>,
    /// Whether the query projection also gives a gate for attention's output, and is twice as wide.
    #[cfg_attr(feature = "serde", serde(default))]
    pub gated_attention: bool,
    /// Layers with linear attention in place of the plain kind.
    pub linear_attention: Option<LinearAttention>,
    /// Attention to a chosen few of the earlier tokens.
    pub sparse_attention: Option<SparseAttention>,
    /// Other heads for the layers without a sliding window.
    pub global_heads: Option<GlobalHeads>,
    /// If a layer is either attention or an MLP and never both, as in Nemotron-H: how many are
    /// attention, of any kind.
    pub attention_only_layers: Option<u32>,
    /// Whether a gated MLP uses GELU in place of SiLU.
    #[cfg_attr(feature = "serde", serde(default))]
    pub gelu_gate: bool,
    /// Whether its norms subtract the mean even though they have no bias.
    #[cfg_attr(feature = "serde", serde(default))]
    pub layer_norm: bool,
    /// Whether positions are biases on attention's scores, and not rotations.
    #[cfg_attr(feature = "serde", serde(default))]
    pub alibi: bool,
    /// Parameters of any other kind.
    #[cfg_attr(feature = "serde", serde(default))]
    pub extras: Extras,
}

impl Architecture {
    /// A dense model in Llama's style: multi-head attention, a gated MLP, untied embeddings and no
    /// biases. Set the fields that differ.
    pub fn dense(layers: u32, hidden: u32, heads: u32, mlp_width: u32, vocab: u32) -> Self {
        Self {
            layers,
            hidden,
            heads,
            kv_heads: heads,
            head_dim: hidden.checked_div(heads).unwrap_or(0),
            mlp_width,
            gated: true,
            vocab,
            tied_embeddings: false,
            embedding_width: None,
            learned_positions: 0,
            latent: None,
            experts: None,
            window: None,
            biases: Biases::default(),
            norms_per_layer: 2,
            outer_norms: 1,
            qk_norm: QkNorm::None,
            attention_sinks: false,
            fp8_block: None,
            gated_attention: false,
            linear_attention: None,
            sparse_attention: None,
            global_heads: None,
            attention_only_layers: None,
            gelu_gate: false,
            layer_norm: false,
            alibi: false,
            extras: Extras::default(),
        }
    }

    pub(crate) fn linear_layers(&self) -> u32 {
        self.linear_attention.map_or(0, |linear| linear.layers)
    }

    /// The layers whose attention is a softmax over keys.
    pub(crate) fn softmax_layers(&self) -> u32 {
        self.attention_only_layers.unwrap_or(self.layers) - self.linear_layers()
    }

    /// Those of them that have no sliding window.
    pub(crate) fn global_layers(&self) -> u32 {
        let windowed = self.window.map_or(0, |window| window.layers);
        self.softmax_layers().saturating_sub(windowed)
    }

    /// The width of a routed expert's input and output.
    pub(crate) fn expert_input(&self) -> u32 {
        let latent = self.experts.and_then(|experts| experts.latent_width);
        latent.unwrap_or(self.hidden)
    }
}
