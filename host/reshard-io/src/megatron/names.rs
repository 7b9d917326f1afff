//! The spellings of a tensor's name.

use std::collections::BTreeSet;

use super::Args;
use crate::view::{View, Views};

pub(crate) const EMBEDDING: &str = "embedding.word_embeddings.weight";
pub(crate) const HEAD: &str = "output_layer.weight";
pub(crate) const LAYERS: &str = "decoder.layers.";
pub(crate) const EXPERTS: &str = "mlp.experts.";
pub(crate) const PREDICTIONS: &str = "mtp.layers.";
/// What a prediction layer calls its ordinary layer in `torch_dist`, and in rank files before Megatron-Core 0.17.
const INNER_LAYER: &str = "transformer_layer.";
const NEWER_INNER_LAYER: &str = "mtp_model_layer.";
/// Where MindSpeed-LLM keeps the last norm of each prediction layer.
const PREDICTION_NORMS: &str = "mtp.final_layernorms.";
/// The rest of a prediction layer's tensors. The ordinary layer is registered before the last.
pub(crate) const BESIDE_PREDICTION: [&str; 4] = [
    "enorm.weight",
    "hnorm.weight",
    "eh_proj.weight",
    "final_layernorm.weight",
];

/// A layer of attention and an MLP or experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Layer {
    Decoder(u32),
    /// The one inside a prediction layer.
    Prediction(u32),
}

impl Layer {
    /// The layer that a tensor is in, and the rest of its name.
    pub fn of(name: &str) -> Option<(Self, &str)> {
        if let Some((number, part)) = numbered(name, LAYERS) {
            return Some((Self::Decoder(number), part));
        }
        let (number, rest) = numbered(name, PREDICTIONS)?;
        let part = rest
            .strip_prefix(INNER_LAYER)
            .or(rest.strip_prefix(NEWER_INNER_LAYER))?;
        Some((Self::Prediction(number), part))
    }

    pub fn name(self, part: &str) -> String {
        match self {
            Self::Decoder(number) => format!("{LAYERS}{number}.{part}"),
            Self::Prediction(number) => format!("{PREDICTIONS}{number}.{INNER_LAYER}{part}"),
        }
    }
}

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
    /// Whether rank files name a prediction layer's parts as before Megatron-Core 0.17.
    pub has_older_predictions: bool,
}

impl Dialect {
    pub fn of(args: &Args) -> Self {
        let other_gates = ["quick_geglu", "geglu", "gated_linear_unit"];
        let has_other_gate = other_gates.iter().any(|flag| args.is_set(flag));
        let transformer_engine = args.get("transformer_impl").text() == Some("transformer_engine");
        Self {
            is_mindspeed: args.is_mindspeed(),
            transformer_engine,
            is_gated: args.flag("swiglu").unwrap_or(true) || has_other_gate,
            is_latent: args.is_set("multi_latent_attention")
                || args.is_set("multi_head_latent_attention"),
            grouped_gemm: args.is_set("moe_grouped_gemm")
                && (transformer_engine || args.groups_local_experts()),
            // The second argument came with the newer name.
            has_older_predictions: args.has("mtp_loss_scaling_factor")
                && !args.has("mtp_use_repeated_layer"),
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

    /// How rank files spell a tensor of a prediction layer.
    pub fn in_rank_file(&self, name: String) -> String {
        match numbered(&name, PREDICTIONS) {
            Some((number, "final_layernorm.weight")) if self.is_mindspeed => {
                format!("{PREDICTION_NORMS}{number}.weight")
            }
            Some(_) if !self.is_mindspeed && !self.has_older_predictions => {
                name.replacen(INNER_LAYER, NEWER_INNER_LAYER, 1)
            }
            _ => name,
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

pub(crate) fn beside_prediction(number: u32, part: &str) -> String {
    format!("{PREDICTIONS}{number}.{part}")
}

/// The whole model's name for a tensor that is in no [`Layer`].
pub(crate) fn outside_layers(name: &str) -> String {
    match numbered(name, PREDICTION_NORMS) {
        Some((number, leaf)) => beside_prediction(number, &format!("final_layernorm.{leaf}")),
        None => name.into(),
    }
}

/// The tensors whose names have this start, by the rest of their names.
pub(crate) fn parts_of<'a>(
    whole: &'a Views,
    start: &str,
) -> impl Iterator<Item = (&'a str, &'a View)> + use<'a> {
    let start = start.to_owned();
    let from_there = whole.range(start.clone()..);
    from_there.map_while(move |(name, view)| Some((name.strip_prefix(&start)?, view)))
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

/// Each tensor of a layer, as that layer and the rest of its name.
pub(crate) fn in_layers(whole: &Views) -> impl Iterator<Item = (Layer, &str)> {
    whole.keys().filter_map(|name| Layer::of(name))
}

pub(crate) fn is_latent(whole: &Views) -> bool {
    in_layers(whole).any(|(_, part)| {
        part == "self_attention.kv_layernorm.weight" || part.contains("kv_down_proj")
    })
}

/// How many things there are, if these are their numbers.
fn count(numbers: impl Iterator<Item = u32>) -> u32 {
    numbers.max().map_or(0, |last| last.saturating_add(1))
}

pub(crate) fn count_layers(whole: &Views) -> u32 {
    count(
        whole
            .keys()
            .filter_map(|name| Some(numbered(name, LAYERS)?.0)),
    )
}

pub(crate) fn count_predictions(whole: &Views) -> u32 {
    count(parts_of(whole, PREDICTIONS).filter_map(|(rest, _)| Some(numbered(rest, "")?.0)))
}

/// Those of the decoder.
pub(crate) fn layers_with_experts(whole: &Views) -> BTreeSet<u32> {
    let parts = whole.keys().filter_map(|name| numbered(name, LAYERS));
    parts
        .filter(|(_, part)| part.starts_with(EXPERTS))
        .map(|(layer, _)| layer)
        .collect()
}

pub(crate) fn has_experts(whole: &Views, layer: Layer) -> bool {
    parts_of(whole, &layer.name(EXPERTS)).next().is_some()
}

pub(crate) fn count_experts(whole: &Views) -> u32 {
    count(in_layers(whole).filter_map(|(_, part)| Some(numbered(part, EXPERTS)?.0)))
}

/// The modules with an `_extra_state` that go with a weight. Every linear module has one, and so have Transformer
/// Engine's norms and its attention.
pub(crate) fn extra_states_of(name: &str, transformer_engine: bool) -> Vec<String> {
    let Some((module, "weight" | "weight0")) = name.rsplit_once('.') else {
        return Vec::new();
    };
    let (outer, own) = module.rsplit_once('.').unwrap_or(("", module));
    let is_linear = own.starts_with("linear_") || own == "eh_proj";
    let has_one = is_linear || (transformer_engine && own.ends_with("norm"));
    let attention =
        (transformer_engine && own == "linear_proj").then(|| format!("{outer}.core_attention"));
    has_one
        .then(|| module.to_owned())
        .into_iter()
        .chain(attention)
        .collect()
}
