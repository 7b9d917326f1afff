//! The spellings of a tensor's name.

use std::collections::BTreeSet;

use super::Args;
use crate::view::Views;

pub(crate) const EMBEDDING: &str = "embedding.word_embeddings.weight";
pub(crate) const HEAD: &str = "output_layer.weight";
pub(crate) const LAYERS: &str = "decoder.layers.";
pub(crate) const EXPERTS: &str = "mlp.experts.";

/// What decides the names and the cuts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dialect {
    pub is_mindspeed: bool,
    pub transformer_engine: bool,
    /// Whether `linear_fc1` is a gate above an up projection.
    pub is_gated: bool,
    pub is_latent: bool,
    /// Whether a rank's experts are stored for one grouped product.
    pub grouped_gemm: bool,
}

impl Dialect {
    pub fn of(args: &Args) -> Self {
        let other_gates = ["quick_geglu", "geglu", "gated_linear_unit"];
        let has_other_gate = other_gates.iter().any(|flag| args.is_set(flag));
        Self {
            is_mindspeed: args.is_mindspeed(),
            transformer_engine: args.get("transformer_impl").text() == Some("transformer_engine"),
            is_gated: args.flag("swiglu").unwrap_or(true) || has_other_gate,
            is_latent: args.is_set("multi_latent_attention")
                || args.is_set("multi_head_latent_attention"),
            grouped_gemm: args.is_set("moe_grouped_gemm"),
        }
    }

    /// How a part of a layer is spelled. Transformer Engine fuses a norm into the projection that
    /// follows it, and in `torch_dist` the local layers imitate that.
    pub fn spelled(&self, part: &str, has_experts: bool, is_dist: bool) -> String {
        let imitates = is_dist && !self.transformer_engine && !self.is_latent;
        let latent = self.transformer_engine && self.is_latent && !self.is_mindspeed;
        let is_fused = [
            imitates || (self.transformer_engine && !self.is_latent),
            imitates || (self.transformer_engine && !has_experts),
            latent,
            latent,
        ];
        for ((plain, fused), is_fused) in FUSED_NORMS.into_iter().zip(is_fused) {
            if let Some(leaf) = part.strip_prefix(plain).filter(|_| is_fused) {
                return format!("{fused}{leaf}");
            }
        }
        part.into()
    }

    /// The value of `--transformer-impl`.
    pub fn layers(&self) -> &'static str {
        if self.transformer_engine {
            "transformer_engine"
        } else {
            "local"
        }
    }
}

const FUSED_NORMS: [(&str, &str); 4] = [
    ("input_layernorm.", "self_attention.linear_qkv.layer_norm_"),
    ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    (
        "self_attention.q_layernorm.",
        "self_attention.linear_q_up_proj.layer_norm_",
    ),
    (
        "self_attention.kv_layernorm.",
        "self_attention.linear_kv_up_proj.layer_norm_",
    ),
];

/// A part of a layer as the local layers name it, however it was spelled.
pub(crate) fn unfused(part: &str) -> String {
    FUSED_NORMS
        .iter()
        .find_map(|(plain, fused)| Some(format!("{plain}{}", part.strip_prefix(fused)?)))
        .unwrap_or_else(|| part.into())
}

/// The number that follows `prefix` in a name, and the rest after its dot.
pub(crate) fn numbered<'a>(name: &'a str, prefix: &str) -> Option<(u32, &'a str)> {
    let (number, rest) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

pub(crate) fn in_layer(layer: u32, part: &str) -> String {
    format!("{LAYERS}{layer}.{part}")
}

/// Whether the optimizer leaves a tensor alone.
pub(crate) fn is_buffer(name: &str) -> bool {
    name.ends_with("expert_bias") || name.ends_with("local_tokens_per_expert")
}

/// The modules of a layer, in the order in which Megatron registers them.
pub(crate) const MODULES: [&str; 19] = [
    "input_layernorm",
    "self_attention.linear_proj",
    "self_attention.linear_qkv",
    "self_attention.linear_q_proj",
    "self_attention.linear_q_down_proj",
    "self_attention.linear_q_up_proj",
    "self_attention.linear_kv_down_proj",
    "self_attention.linear_kv_up_proj",
    "self_attention.q_layernorm",
    "self_attention.k_layernorm",
    "self_attention.kv_layernorm",
    "pre_mlp_layernorm",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
    "mlp.router",
    "mlp.experts",
    "mlp.shared_experts",
    "mlp.shared_experts.linear_fc1",
    "mlp.shared_experts.linear_fc2",
];

/// The module of a part of a layer. All of a layer's experts count as one.
pub(crate) fn module_of(part: &str) -> &str {
    if part.starts_with(EXPERTS) {
        return EXPERTS.trim_end_matches('.');
    }
    part.rsplit_once('.').map_or(part, |(module, _)| module)
}

/// Sorts the tensors of one module as it registers them.
pub(crate) fn order_in_module(name: &str) -> usize {
    let leaf = name.rsplit('.').next().unwrap_or(name);
    let order = ["layer_norm_weight", "layer_norm_bias", "weight", "bias"];
    order.iter().take_while(|known| **known != leaf).count()
}

/// Each tensor of a layer, as that layer's number and the rest of its name.
pub(crate) fn in_layers(whole: &Views) -> impl Iterator<Item = (u32, &str)> {
    whole.keys().filter_map(|name| numbered(name, LAYERS))
}

/// How many things there are, if these are their numbers.
fn count(numbers: impl Iterator<Item = u32>) -> u32 {
    numbers.max().map_or(0, |last| last.saturating_add(1))
}

pub(crate) fn count_layers(whole: &Views) -> u32 {
    count(in_layers(whole).map(|(layer, _)| layer))
}

pub(crate) fn layers_with_experts(whole: &Views) -> BTreeSet<u32> {
    let experts = in_layers(whole).filter(|(_, part)| numbered(part, EXPERTS).is_some());
    experts.map(|(layer, _)| layer).collect()
}

pub(crate) fn count_experts(whole: &Views) -> u32 {
    count(in_layers(whole).filter_map(|(_, part)| Some(numbered(part, EXPERTS)?.0)))
}

/// The linear module whose weight this is. Each has an `_extra_state` in Megatron's state dicts.
pub(crate) fn extra_state_of(name: &str) -> Option<&str> {
    let (module, leaf) = name.rsplit_once('.')?;
    let is_linear = module.rsplit('.').next()?.starts_with("linear_");
    (is_linear && ["weight", "weight0"].contains(&leaf)).then_some(module)
}
