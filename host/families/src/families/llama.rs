//! Llama, and the families that keep its modules: Mistral, Mixtral, Granite and others.

use std::collections::BTreeSet;

use shardwright_cost_model::Window;

use super::prelude::*;
use crate::arithmetic::Windows;

pub const LLAMA: Family = family("llama", &[biases], MODULES).mlp(11_008);
const MISTRAL: Family = family("mistral", &[windowed], MODULES)
    .mlp(14_336)
    .kv_heads(8);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    LLAMA.in_megatron("Llama", "llama2", Routing::Dense),
    MISTRAL.window(4096).windows(Windows::Everywhere).in_megatron("Mistral", "llama2", Routing::Dense),
    MISTRAL.relative("ministral").window(4096),
    MISTRAL.relative("ministral3").layers(34).vocab(131_072).head_dim(128),
    LLAMA.relative("granite"),
    LLAMA.relative("smollm3").layers(36).hidden(2048).heads(16).vocab(128_256).kv_heads(4).tied(),
    family("seed_oss", &[biases, output_bias], MODULES)
        .layers(64).heads(80).vocab(155_136).mlp(27_648).kv_heads(8).head_dim(128).biased(),
    family("mixtral", &[windowed, routed::everywhere], &decoder(&[ATTENTION, mlp::MIXTRAL_MIXTURE, NORMS]))
        .mlp(14_336).kv_heads(8).experts(8, 2).windows(Windows::Everywhere).epsilon(1e-5).rotary_base(1e6)
        .in_megatron("Mixtral", "mixtral", Routing::SoftmaxOfChosen),
    family("granitemoe", &[biases, routed::everywhere], &decoder(&[ATTENTION, NORMS, GRANITE_MIXTURE]))
        .mlp(11_008).experts(8, 2),
    family("llama4_text", &[biases, routed::sizes, llama4], LLAMA4_MODULES)
        .layers(48).hidden(5120).heads(40).vocab(202_048).mlp(8192).kv_heads(8).head_dim(128).experts(16, 1),
];

pub static WRAPPERS: &[Wrapper] = &[Wrapper {
    body: renamed("language_model.model", "language_model.model"),
    head: renamed("language_model", "language_model"),
    ..wrapper("llama4", "llama4_text", Tying::Inner)
}];

pub const MODULES: &[Module] = &decoder(&[ATTENTION, DENSE_MLP, NORMS]);

#[rustfmt::skip]
const GRANITE_MIXTURE: Module = mlp::sparse("block_sparse_moe", &[
    ROUTER.named("router.layer").live("router"),
    mlp::STACKED_GATE_UP.named("input_linear.weight").live("experts.gate_up_proj"),
    mlp::STACKED_DOWN.named("output_linear.weight").live("experts.down_proj"),
]);

#[rustfmt::skip]
const LLAMA4_MODULES: &[Module] = &decoder(&[
    ATTENTION, mlp::dense("feed_forward", GATED),
    mlp::sparse("feed_forward", &[
        mlp::TRANSPOSED_GATE_UP, mlp::TRANSPOSED_DOWN, ROUTER.named("router"), mlp::shared("shared_expert", GATED),
    ]),
    NORMS,
]);

fn output_bias(config: &mut Reader) -> Done {
    config.model.biases.attention_output = config.flag("attention_out_bias", false)?;
    Ok(())
}

fn llama4(config: &mut Reader) -> Done {
    config.experts.shared_width = config.experts.width;
    config.model.mlp_width = config.size(&["intermediate_size_mlp"], 16_384)?;
    // Three layers in four attend within chunks, which on average costs what a window of half a
    // chunk does.
    let tokens = config
        .nullable("attention_chunk_size", Some(8192))?
        .unwrap_or(0)
        / 2;
    let layers = config.model.layers - config.model.layers / 4;
    config.model.window = (tokens > 0).then_some(Window { tokens, layers });
    let step = config.count("interleave_moe_layer_step", 1)?;
    let listed = config.fields.counts("moe_layers")?.map(BTreeSet::from_iter);
    routed::place(config, |layer| match &listed {
        Some(listed) => listed.contains(&layer),
        None => (layer + 1).is_multiple_of(step),
    })
}
