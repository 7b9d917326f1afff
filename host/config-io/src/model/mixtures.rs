//! Mixture-of-experts families.

use shardwright_cost_model::{Architecture, Experts, Latent, QkNorm, Window};

use super::modern;
use super::reader::{EXPERTS, Reader};
use crate::Error;

fn routed(config: &mut Reader, count: u32, top_k: u32, width: u32) -> Result<Experts, Error> {
    let count = config.size(&EXPERTS, count)?;
    Ok(Experts::routed(
        count,
        config.size(&["num_experts_per_tok", "experts_per_token"], top_k)?,
        width,
    ))
}

/// Experts whose width is `moe_intermediate_size`.
fn narrow(config: &mut Reader, count: u32, top_k: u32, width: u32) -> Result<Experts, Error> {
    let width = config.size(&["moe_intermediate_size"], width)?;
    routed(config, count, top_k, width)
}

/// Gives the experts to the layers that `is_sparse` picks. If it picks none, the model is dense.
fn place(
    config: &mut Reader,
    mut model: Architecture,
    mut experts: Experts,
    is_sparse: impl Fn(u32) -> bool,
) -> Architecture {
    // The cap keeps an absurd layer count quick; the model's own check refuses it.
    config.expert_layers = (0..model.layers.min(1 << 13))
        .filter(|&layer| experts.routed > 0 && is_sparse(layer))
        .collect();
    if let Some(&first) = config.expert_layers.first() {
        experts.other_dense_layers = model.layers - first - config.expert_layers.len() as u32;
        experts.leading_dense_layers = first;
        model.experts = Some(experts);
    }
    model
}

/// Experts as wide as the MLP, in every layer.
fn everywhere(
    config: &mut Reader,
    model: Architecture,
    count: u32,
    top_k: u32,
) -> Result<Architecture, Error> {
    let experts = routed(config, count, top_k, model.mlp_width)?;
    Ok(place(config, model, experts, |_| true))
}

pub fn mixtral(config: &mut Reader) -> Result<Architecture, Error> {
    modern::phi3(config).and_then(|model| everywhere(config, model, 8, 2))
}

pub fn granite(config: &mut Reader) -> Result<Architecture, Error> {
    modern::llama(config).and_then(|model| everywhere(config, model, 8, 2))
}

pub fn olmoe(config: &mut Reader) -> Result<Architecture, Error> {
    modern::olmo2(config).and_then(|model| everywhere(config, model, 64, 8))
}

pub fn gpt_oss(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.biases.qkv = config.flag("attention_bias", true)?;
    model.biases.attention_output = model.biases.qkv;
    (model.biases.mlp, model.attention_sinks) = (true, true);
    model.window = config.window(Some(128), model.layers.div_ceil(2))?;
    everywhere(config, model, 128, 4)
}

fn qwen(config: &mut Reader, model: Architecture, experts: Experts) -> Result<Architecture, Error> {
    let step = config.count("decoder_sparse_step", 1)?;
    let dense = config.fields.counts("mlp_only_layers")?.unwrap_or_default();
    let dense: std::collections::BTreeSet<u32> = dense.into_iter().collect();
    Ok(place(config, model, experts, |layer| {
        (layer + 1).is_multiple_of(step) && !dense.contains(&layer)
    }))
}

pub fn qwen2(config: &mut Reader) -> Result<Architecture, Error> {
    let (model, mut experts) = (modern::qwen2(config)?, narrow(config, 60, 4, 1408)?);
    experts.shared_width = config.size(&["shared_expert_intermediate_size"], 5632)?;
    experts.shared_gate = true;
    qwen(config, model, experts)
}

pub fn qwen3(config: &mut Reader) -> Result<Architecture, Error> {
    let (model, experts) = (modern::qwen3(config)?, narrow(config, 128, 8, 768)?);
    qwen(config, model, experts)
}

/// DeepSeek's arrangement: shared experts as wide as the routed ones, after some dense layers.
fn with_shared(
    config: &mut Reader,
    model: Architecture,
    mut experts: Experts,
    shared: u32,
    dense: u32,
) -> Result<Architecture, Error> {
    let shared = config
        .nullable("n_shared_experts", Some(shared))?
        .unwrap_or(0);
    experts.shared_width = experts.width.saturating_mul(shared);
    let (dense, period) = (
        config.count("first_k_dense_replace", dense)?,
        config.count("moe_layer_freq", 1)?,
    );
    Ok(place(config, model, experts, |layer| {
        layer >= dense && layer.is_multiple_of(period)
    }))
}

fn latent(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = modern::llama(config)?;
    model.head_dim = config.size(&["qk_nope_head_dim"], 128)?;
    model.kv_heads = model.heads;
    model.latent = Some(Latent {
        q_rank: config
            .nullable("q_lora_rank", Some(1536))?
            .filter(|&rank| rank > 0),
        kv_rank: config.size(&["kv_lora_rank"], 512)?,
        rope_dim: config.size(&["qk_rope_head_dim"], 64)?,
        value_dim: config.size(&["v_head_dim"], 128)?,
    });
    Ok(model)
}

pub fn deepseek_v2(config: &mut Reader) -> Result<Architecture, Error> {
    let (model, experts) = (latent(config)?, narrow(config, 64, 6, 1407)?);
    with_shared(config, model, experts, 2, 0)
}

pub fn deepseek_v3(config: &mut Reader) -> Result<Architecture, Error> {
    let (model, experts) = (latent(config)?, narrow(config, 256, 8, 2048)?);
    with_shared(config, model, experts, 1, 3)
}

pub fn glm4(config: &mut Reader) -> Result<Architecture, Error> {
    let (mut model, experts) = (config.sizes()?, narrow(config, 128, 8, 1408)?);
    model.biases.qkv = config.flag("attention_bias", false)?;
    if config.flag("use_qk_norm", false)? {
        model.qk_norm = QkNorm::Shared;
    }
    with_shared(config, model, experts, 1, 1)
}

pub fn llama4(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = modern::llama(config)?;
    let mut experts = routed(config, 16, 1, model.mlp_width)?;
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
    let listed = config
        .fields
        .counts("moe_layers")?
        .map(std::collections::BTreeSet::from_iter);
    Ok(place(config, model, experts, |layer| {
        listed
            .as_ref()
            .map_or((layer + 1).is_multiple_of(step), |listed| {
                listed.contains(&layer)
            })
    }))
}
