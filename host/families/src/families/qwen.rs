//! Qwen 2 and 3, with their mixtures of experts and their vision models.

use std::collections::BTreeSet;

use super::llama;
use super::prelude::*;
use crate::arithmetic::Windows;

#[rustfmt::skip]
const QWEN2: Family = family("qwen2", &[qwen2], llama::MODULES).vocab(151_936).mlp(22_016).window(4096);
#[rustfmt::skip]
const QWEN2_VL: Family =
    QWEN2.relative("qwen2_vl_text").layers(80).hidden(8192).heads(64).vocab(152_064).mlp(29_568).kv_heads(8);
const QWEN3: Family = QWEN2.relative("qwen3").read_by(&[qwen3]).head_dim(128);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    QWEN2.windows(Windows::InLateLayers).in_megatron("Qwen2", "llama2", Routing::Dense),
    QWEN2_VL,
    QWEN2_VL.relative("qwen2_5_vl_text"),
    QWEN3.windows(Windows::InLateLayers).in_megatron("Qwen3", "qwen3", Routing::Dense),
    QWEN3.relative("qwen3_vl_text"),
    family("qwen2_moe", &[qwen2, mixture], &decoder(&[ATTENTION, DENSE_MLP, GATED_MIXTURE, NORMS]))
        .layers(24).hidden(2048).heads(16).vocab(151_936).mlp(5632).window(4096)
        .experts(60, 4).expert_width(1408).shared_width(5632)
        .windows(Windows::InEarlyEvenLayers).in_megatron("Qwen2Moe", "qwen2-moe", Routing::SoftmaxOfAll),
    family("qwen3_moe", &[qwen3, mixture], &decoder(&[ATTENTION, DENSE_MLP, MIXTURE, NORMS]))
        .layers(24).hidden(2048).vocab(151_936).mlp(6144).kv_heads(4).window(4096).experts(128, 8).expert_width(768)
        .windows(Windows::EverywhereIfUsed).in_megatron("Qwen3Moe", "qwen3-moe", Routing::SoftmaxOfAll),
    family("qwen3_vl_moe_text", &[qwen3, mixture], &decoder(&[ATTENTION, DENSE_MLP, VL_MIXTURE, NORMS]))
        .layers(24).hidden(2048).heads(16).vocab(151_936).mlp(5632).kv_heads(16).tied().window(4096)
        .experts(60, 4).expert_width(1408),
];

const VL: Wrapper = Wrapper {
    body: renamed("model", "model.language_model"),
    towers: &[renamed("visual", "model.visual")],
    ..wrapper("qwen2_vl", "qwen2_vl_text", Tying::Either)
};

#[rustfmt::skip]
pub static WRAPPERS: &[Wrapper] = &[
    VL,
    Wrapper { name: "qwen2_5_vl", language_model: "qwen2_5_vl_text", ..VL },
    wrapper("qwen3_vl", "qwen3_vl_text", Tying::Outer(false)),
    wrapper("qwen3_vl_moe", "qwen3_vl_moe_text", Tying::Outer(false)),
];

const MIXTURE: Module = mlp::sparse("mlp", &[ROUTED, ROUTER]);

/// One shared expert, behind a gate.
#[rustfmt::skip]
pub const GATED_MIXTURE: Module = mlp::sparse("mlp", &[
    ROUTER, ROUTED, mlp::shared("shared_expert", GATED),
    copied("shared_expert_gate.weight", &[ONE, HIDDEN]).bare().megatron("shared_experts.gate_weight"),
]);

/// These were published as `[experts, in, out]`, and transformers loads either form.
#[rustfmt::skip]
const VL_MIXTURE: Module = mlp::sparse("mlp", &[
    mlp::STACKED_GATE_UP.may_be_transposed(), mlp::STACKED_DOWN.may_be_transposed(), ROUTER,
]);

fn window(config: &mut Reader) -> Done {
    if !config.flag("use_sliding_window", false)? {
        return Ok(());
    }
    let whole = config.count("max_window_layers", 28)?;
    config.window(config.model.layers.saturating_sub(whole))
}

fn qwen2(config: &mut Reader) -> Done {
    config.model.biases.qkv = config.flag("qkv_bias", true)?;
    window(config)
}

pub fn qwen3(config: &mut Reader) -> Done {
    config.model.qk_norm = QkNorm::Shared;
    biases(config)?;
    window(config)
}

/// Routed experts, and a gated shared one if the family has a width for it.
pub fn mixture(config: &mut Reader) -> Done {
    routed::sizes(config)?;
    if let usual @ 1.. = config.defaults.shared_width {
        config.experts.shared_width = config.size(&["shared_expert_intermediate_size"], usual)?;
        config.experts.shared_gate = true;
    }
    let step = config.count("decoder_sparse_step", 1)?;
    let dense = BTreeSet::from_iter(config.fields.counts("mlp_only_layers")?.unwrap_or_default());
    routed::place(config, |layer| {
        (layer + 1).is_multiple_of(step) && !dense.contains(&layer)
    })
}
