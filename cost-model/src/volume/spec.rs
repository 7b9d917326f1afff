//! The inputs of the volume formulas.

use shardwright_topology::{Bytes, Elements, error_enum};

use crate::{ContextExchange, Zero};

/// One kind of parameter in a layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub struct Part {
    /// How many there are, before any splitting.
    pub parameters: Elements,
    /// The ranks that one copy is stored across, its tensor split included.
    pub stored_across: u32,
}

/// A layer and its layout, as plain data. [`Layer::new`](super::Layer::new) checks it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
#[non_exhaustive]
pub struct LayerSpec {
    /// The data-parallel degree.
    pub dp: u32,
    /// The tensor-parallel degree.
    pub tp: u32,
    /// The context-parallel degree.
    pub cp: u32,
    /// Pipeline stages.
    pub pp: u32,
    /// The expert-parallel degree, carved from a stage's ranks.
    pub ep: u32,
    /// The tensor-parallel degree inside an expert.
    pub etp: u32,
    /// Ranks that hold the same routed experts.
    pub edp: u32,
    /// Devices in a server.
    pub per_server: u32,
    /// Tokens in a sequence, before `cp` splits it.
    pub seq_len: u32,
    /// Sequences in a micro-batch.
    pub micro_batch: u32,
    /// Micro-batches counted.
    pub micro_batches: u32,
    /// The hidden width.
    pub hidden: u32,
    /// The MLP's inner width.
    pub mlp_width: u32,
    /// An expert's inner width.
    pub expert_width: u32,
    /// Query heads.
    pub heads: u32,
    /// Key and value heads.
    pub kv_heads: u32,
    /// The width of a head.
    pub head_dim: u32,
    /// The extra rotary width of a key under MLA.
    pub rope_dim: u32,
    /// Whether attention is MLA.
    pub latent: bool,
    /// Routed experts; 1 means a dense layer.
    pub experts: u32,
    /// Experts that each token visits.
    pub top_k: u32,
    /// Shared experts.
    pub shared_experts: u32,
    /// The parameters outside experts.
    pub dense: Part,
    /// Those of all routed experts.
    pub routed: Part,
    /// Those of the shared experts.
    pub shared: Part,
    /// Tensor-parallel collectives in a layer, forward and backward.
    pub tp_collectives: u32,
    /// Weight matrices of attention.
    pub attention_matrices: u32,
    /// Weight matrices of an MLP.
    pub mlp_matrices: u32,
    /// The size of a parameter.
    pub parameter_width: Bytes,
    /// The size of a gradient.
    pub gradient_width: Bytes,
    /// The size of an activation.
    pub activation_width: Bytes,
    /// What is sharded of the parameters outside experts. HyperParallel's level 2 is
    /// [`Zero::Optimizer`], and its level 3 is [`Zero::Gradients`] or more.
    pub dense_zero: Zero,
    /// The same for experts.
    pub expert_zero: Zero,
    /// All-gathers of the parameters in a micro-batch: 2 if they are freed after the forward pass.
    pub gathers: f64,
    /// All-reduces among replicas in a micro-batch: 1/n if there is one in n.
    pub reduces: f64,
    /// Whether gathered activations stay for the backward pass, rather than being gathered again.
    pub keeps_gathered: bool,
    /// How `cp` communicates. These formulas price the hybrid as a ring.
    pub cp_exchange: ContextExchange,
}

impl LayerSpec {
    /// A 16-bit gated layer with multi-head attention, on one device. Set the fields that differ.
    pub fn dense(hidden: u32, mlp_width: u32, heads: u32, seq_len: u32) -> Self {
        let parameters =
            u64::from(hidden).saturating_mul(4 * u64::from(hidden) + 3 * u64::from(mlp_width));
        Self {
            dp: 1,
            tp: 1,
            cp: 1,
            pp: 1,
            ep: 1,
            etp: 1,
            edp: 1,
            per_server: 8,
            seq_len,
            micro_batch: 1,
            micro_batches: 1,
            hidden,
            mlp_width,
            expert_width: 0,
            heads,
            kv_heads: heads,
            head_dim: hidden.checked_div(heads).unwrap_or(0),
            rope_dim: 0,
            latent: false,
            experts: 1,
            top_k: 1,
            shared_experts: 0,
            dense: Part {
                parameters: Elements(parameters),
                stored_across: 1,
            },
            routed: Part::default(),
            shared: Part::default(),
            tp_collectives: 4,
            attention_matrices: 4,
            mlp_matrices: 3,
            parameter_width: Bytes(2),
            gradient_width: Bytes(4),
            activation_width: Bytes(2),
            dense_zero: Zero::Off,
            expert_zero: Zero::Off,
            gathers: 2.0,
            reduces: 1.0,
            keeps_gathered: true,
            cp_exchange: ContextExchange::Ring,
        }
    }
}

impl ContextExchange {
    /// Reads HyperParallel's names: `colossalai_cp`, `ulysses_cp` and `hybrid_cp`, also spelt
    /// `hybird_cp`.
    ///
    /// # Errors
    /// For any other name.
    pub fn from_reference_name(name: &str) -> Result<Self, VolumeError> {
        match name {
            "colossalai_cp" => Ok(Self::Ring),
            "ulysses_cp" => Ok(Self::Ulysses),
            "hybrid_cp" | "hybird_cp" => Ok(Self::Hybrid),
            _ => Err(VolumeError::UnknownCpExchange),
        }
    }
}

error_enum! {
    /// Why a layer's volumes cannot be worked out.
    #[derive(Eq)]
    pub enum VolumeError {
        /// A degree or a count is 0.
        #[non_exhaustive]
        Zero { what: &'static str } => "{what} is 0, and must be at least 1";
        /// A rate or a token count is negative or not finite.
        #[non_exhaustive]
        OutOfRange { what: &'static str } => "{what} must be from 0 to 1e18";
        /// The kind of context parallelism is unknown.
        UnknownCpExchange => "expected colossalai_cp, ulysses_cp or hybrid_cp";
        /// `ep` does not divide the experts.
        #[non_exhaustive]
        ExpertsNotDivisible { experts: u32, ep: u32 }
            => "ep is {ep}, which does not divide the {experts} experts";
        /// The routing does not have one entry for each expert.
        #[non_exhaustive]
        RoutingLength { given: usize, experts: u32 } => "{given} token counts were given for {experts} experts";
    }
}
