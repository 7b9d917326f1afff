//! Mixture-of-experts families.

use shardwright_cost_model::{Architecture, Experts, QkNorm, Window};

use super::modern;
use super::reader::{EXPERTS, Reader};
use crate::Error;

fn routed(config: &mut Reader, count: u32, top_k: u32, width: u32) -> Result<Experts, Error> {
    let count = config.size(&EXPERTS, count)?;
    Ok(Experts::routed(
        count,
        config.size(
            &[
                "num_experts_per_tok",
                "experts_per_token",
                "top_k_experts",
                "moe_k",
            ],
            top_k,
        )?,
        width,
    ))
}

/// Experts whose width is `moe_intermediate_size`.
pub fn narrow(config: &mut Reader, count: u32, top_k: u32, width: u32) -> Result<Experts, Error> {
    let width = config.size(&["moe_intermediate_size"], width)?;
    routed(config, count, top_k, width)
}

/// Gives the experts to the layers that `is_sparse` picks. If it picks none, the model is dense.
pub fn place(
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
pub fn everywhere(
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

pub fn qwen(
    config: &mut Reader,
    model: Architecture,
    experts: Experts,
) -> Result<Architecture, Error> {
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

pub fn qwen3_vl(config: &mut Reader) -> Result<Architecture, Error> {
    let (model, experts) = (modern::qwen3(config)?, narrow(config, 60, 4, 1408)?);
    qwen(config, model, experts)
}

/// DeepSeek's arrangement: shared experts as wide as the routed ones, after some dense layers.
pub fn with_shared(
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
    let sparse = config.layers_of("mlp_layer_types", &["sparse"], |layer| {
        layer >= dense && layer.is_multiple_of(period)
    })?;
    Ok(place(config, model, experts, |layer| {
        sparse[layer as usize]
    }))
}

fn glm(config: &mut Reader, bias: bool) -> Result<Architecture, Error> {
    let (mut model, experts) = (config.sizes()?, narrow(config, 128, 8, 1408)?);
    model.biases.qkv = config.flag("attention_bias", bias)?;
    with_shared(config, model, experts, 1, 1)
}

pub fn glm4(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = glm(config, false)?;
    if config.flag("use_qk_norm", false)? {
        model.qk_norm = QkNorm::Shared;
    }
    Ok(model)
}

pub fn glm4v(config: &mut Reader) -> Result<Architecture, Error> {
    glm(config, true)
}

pub fn minimax_m2(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.qk_norm = QkNorm::PerHead;
    everywhere(config, model, 256, 8)
}

pub fn phi(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = modern::llama(config)?;
    model.biases.norm = true;
    model.biases.logits = config.flag("lm_head_bias", false)?;
    model.window = config.window(None, model.layers)?;
    everywhere(config, model, 16, 2)
}

pub fn ernie(config: &mut Reader) -> Result<Architecture, Error> {
    let (model, mut experts) = (modern::ernie(config)?, narrow(config, 64, 6, 1536)?);
    let shared = config.count("moe_num_shared_experts", 2)?;
    experts.shared_width = experts.width.saturating_mul(shared);
    let first = config.count("moe_layer_start_index", 1)?;
    let last = match config.fields.number("moe_layer_end_index")? {
        Some(last) if last >= 0.0 => last as u32,
        _ => u32::MAX,
    };
    let step = config.count("moe_layer_interval", 1)?;
    let mut model = place(config, model, experts, |layer| {
        (first..=last).contains(&layer) && (layer + 1).is_multiple_of(step)
    });
    // Its routers' balancing biases are parameters, where other families keep them as buffers.
    model.extras.layers = config.expert_layers.len() as i64 * i64::from(experts.routed);
    Ok(model)
}

pub fn hunyuan(config: &mut Reader) -> Result<Architecture, Error> {
    let model = modern::qwen3(config)?;
    // These may be given once, or once for each layer.
    let size = |key| match config.fields.get(key).filter(|value| value.is_array()) {
        None => config.count(key, 1),
        Some(_) => match config.fields.counts(key)?.as_deref() {
            Some([first, rest @ ..]) if rest.iter().all(|size| size == first) => Ok(*first),
            _ => Err(config
                .fields
                .error(format!("{key} must be the same in every layer"))),
        },
    };
    let count = if config.fields.get("num_experts").is_some() {
        "num_experts"
    } else {
        EXPERTS[0]
    };
    let mut experts = Experts::routed(size(count)?, size("moe_topk")?, model.mlp_width);
    experts.shared_width = model.mlp_width;
    Ok(place(config, model, experts, |_| true))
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
