//! Reading a mixture of experts.

use shardwright_cost_model::{Architecture, Experts};
use shardwright_input::Error;

use crate::reader::{EXPERTS, MAX_LAYERS, Reader, how_many};
use crate::sizes::HAS_EXPERTS;

/// How many routed experts a family has by default, and how many of them a token visits.
pub struct Usual {
    pub experts: u32,
    pub top_k: u32,
}

pub fn of_width(config: &mut Reader, usual: Usual, width: u32) -> Result<Experts, Error> {
    const TOP_K: [&str; 5] = [
        "num_experts_per_tok",
        "experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_topk",
    ];
    let count = config.size(&EXPERTS, usual.experts)?;
    Ok(Experts::routed(
        count,
        config.size(&TOP_K, usual.top_k)?,
        width,
    ))
}

/// Experts whose width is `moe_intermediate_size`.
pub fn narrow(config: &mut Reader, usual: Usual, usual_width: u32) -> Result<Experts, Error> {
    let width = config.size(&["moe_intermediate_size"], usual_width)?;
    of_width(config, usual, width)
}

/// Gives the experts to the layers that `is_sparse` picks. If it picks none, the model is dense.
pub fn place(
    config: &mut Reader,
    mut model: Architecture,
    mut experts: Experts,
    is_sparse: impl Fn(u32) -> bool,
) -> Result<Architecture, Error> {
    let layers = 0..model.layers.min(MAX_LAYERS);
    let has_experts = Vec::from_iter(layers.map(|layer| experts.routed > 0 && is_sparse(layer)));
    if let Some(first) = has_experts.iter().position(|&has| has) {
        experts.leading_dense_layers = first as u32;
        experts.other_dense_layers = model.layers - first as u32 - how_many(&has_experts);
        model.experts = Some(experts);
    }
    config.state(HAS_EXPERTS, has_experts).map(|()| model)
}

/// Experts as wide as the MLP, in every layer.
pub fn everywhere(
    config: &mut Reader,
    model: Architecture,
    usual: Usual,
) -> Result<Architecture, Error> {
    let experts = of_width(config, usual, model.mlp_width)?;
    place(config, model, experts, |_| true)
}

/// The defaults of DeepSeek's arrangement.
pub struct UsualShared {
    pub shared_experts: u32,
    pub dense_layers: u32,
}

/// DeepSeek's arrangement: shared experts as wide as the routed ones, after some dense layers.
pub fn with_shared(
    config: &mut Reader,
    model: Architecture,
    mut experts: Experts,
    usual: UsualShared,
) -> Result<Architecture, Error> {
    let shared = config.nullable("n_shared_experts", Some(usual.shared_experts))?;
    experts.shared_width = experts.width.saturating_mul(shared.unwrap_or(0));
    let dense = config.count("first_k_dense_replace", usual.dense_layers)?;
    let period = config.count("moe_layer_freq", 1)?;
    let sparse = config.layers_of("mlp_layer_types", &["sparse"], |layer| {
        layer >= dense && layer.is_multiple_of(period)
    })?;
    place(config, model, experts, |layer| sparse[layer as usize])
}
