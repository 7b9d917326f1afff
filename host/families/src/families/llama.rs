//! Llama, and the families that keep its modules: Mistral, Mixtral, Granite and others.

use std::collections::BTreeSet;

use shardwright_cost_model::Window;

use super::prelude::*;

pub const LLAMA: Family = family("llama", read::llama, MODULES)
    .mlp(11_008)
    .in_megatron("Llama", "llama2", Routing::Dense);
const MISTRAL: Family = LLAMA
    .relative("mistral")
    .read_by(mistral)
    .mlp(14_336)
    .kv_heads(8);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    LLAMA,
    MISTRAL.in_megatron("Mistral", "llama2", Routing::Dense),
    MISTRAL.relative("ministral"),
    MISTRAL.relative("ministral3").read_by(read::windowed).layers(34).vocab(131_072).head_dim(128),
    LLAMA.relative("granite"),
    LLAMA.relative("smollm3").layers(36).hidden(2048).heads(16).vocab(128_256).kv_heads(4).tied(),
    family("seed_oss", seed, MODULES).layers(64).heads(80).vocab(155_136).mlp(27_648).kv_heads(8).head_dim(128),
    family("mixtral", mixtral, &decoder(&[NORMS, ATTENTION, mlp::MIXTRAL_MIXTURE])).mlp(14_336).kv_heads(8)
        .in_megatron("Mixtral", "mixtral", Routing::SoftmaxOfChosen),
    family("granitemoe", granite, &decoder(&[NORMS, ATTENTION, GRANITE_MIXTURE])).mlp(11_008),
    family("llama4_text", llama4, &decoder(&[NORMS, ATTENTION, mlp::dense("feed_forward", GATED), LLAMA4_MIXTURE]))
        .layers(48).hidden(5120).heads(40).vocab(202_048).mlp(8192).kv_heads(8).head_dim(128),
];

pub static WRAPPERS: &[Wrapper] = &[Wrapper {
    body: renamed("language_model.model", "language_model.model"),
    head: renamed("language_model", "language_model"),
    ..wrapper("llama4", "llama4_text", Tying::Inner)
}];

pub const MODULES: &[Module] = &decoder(&[NORMS, ATTENTION, DENSE_MLP]);

#[rustfmt::skip]
const GRANITE_MIXTURE: Module = mlp::sparse("block_sparse_moe", &[
    ROUTER.named("router.layer").live("router"),
    mlp::STACKED_GATE_UP.named("input_linear.weight").live("experts.gate_up_proj"),
    mlp::STACKED_DOWN.named("output_linear.weight").live("experts.down_proj"),
]);

#[rustfmt::skip]
const LLAMA4_MIXTURE: Module = mlp::sparse("feed_forward", &[
    ROUTER.named("router"), mlp::TRANSPOSED_GATE_UP, mlp::TRANSPOSED_DOWN, mlp::shared("shared_expert", GATED),
]);

fn mistral(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.window = config.window(Some(4096), model.layers)?;
    Ok(model)
}

fn seed(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = read::llama(config)?;
    model.biases.qkv = config.flag("attention_bias", true)?;
    model.biases.attention_output = config.flag("attention_out_bias", false)?;
    Ok(model)
}

fn mixtral(config: &mut Reader) -> Result<Architecture, Error> {
    let model = read::windowed(config)?;
    routed::everywhere(
        config,
        model,
        Usual {
            experts: 8,
            top_k: 2,
        },
    )
}

fn granite(config: &mut Reader) -> Result<Architecture, Error> {
    let model = read::llama(config)?;
    routed::everywhere(
        config,
        model,
        Usual {
            experts: 8,
            top_k: 2,
        },
    )
}

fn llama4(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = read::llama(config)?;
    let mut experts = routed::of_width(
        config,
        Usual {
            experts: 16,
            top_k: 1,
        },
        model.mlp_width,
    )?;
    experts.shared_width = experts.width;
    model.mlp_width = config.size(&["intermediate_size_mlp"], 16_384)?;
    // Three layers in four attend within chunks, which on average costs what a window of half a
    // chunk does.
    let chunk = config
        .nullable("attention_chunk_size", Some(8192))?
        .filter(|&tokens| tokens > 1);
    model.window = chunk.map(|tokens| Window {
        tokens: tokens / 2,
        layers: model.layers - model.layers / 4,
    });
    let step = config.count("interleave_moe_layer_step", 1)?;
    let listed = config.fields.counts("moe_layers")?.map(BTreeSet::from_iter);
    routed::place(config, model, experts, |layer| {
        listed
            .as_ref()
            .map_or((layer + 1).is_multiple_of(step), |listed| {
                listed.contains(&layer)
            })
    })
}
