//! Reading a mixture of experts.

use shardwright_cost_model::Experts;

use crate::reader::{Done, EXPERTS, MAX_LAYERS, Reader, how_many};
use crate::sizes::HAS_EXPERTS;

const TOP_K: [&str; 5] = [
    "num_experts_per_tok",
    "experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_topk",
];

/// Reads the routed experts. They are as wide as the MLP, unless the family has a default of their own.
pub fn sizes(config: &mut Reader) -> Done {
    sizes_by(config, &["moe_intermediate_size"])
}

/// The same, for a family with other keys for their width.
pub fn sizes_by(config: &mut Reader, width_keys: &[&str]) -> Done {
    let width = match config.defaults.expert_width {
        Some(usual) => config.size(width_keys, usual)?,
        None => config.model.mlp_width,
    };
    let count = config.size(&EXPERTS, config.defaults.experts)?;
    config.experts = Experts::routed(count, config.size(&TOP_K, config.defaults.top_k)?, width);
    Ok(())
}

/// Gives the experts to the layers that `is_sparse` picks. If it picks none, the model is dense.
pub fn place(config: &mut Reader, is_sparse: impl Fn(u32) -> bool) -> Done {
    let (mut experts, layers) = (config.experts, config.model.layers);
    let has_experts =
        (0..layers.min(MAX_LAYERS)).map(|layer| experts.routed > 0 && is_sparse(layer));
    let has_experts = Vec::from_iter(has_experts);
    if let Some(first) = has_experts.iter().position(|&has| has) {
        experts.leading_dense_layers = first as u32;
        experts.other_dense_layers = layers - first as u32 - how_many(&has_experts);
        config.model.experts = Some(experts);
    }
    config.state(HAS_EXPERTS, has_experts)
}

/// Routed experts alone, in every layer.
pub fn everywhere(config: &mut Reader) -> Done {
    sizes(config)?;
    place(config, |_| true)
}

/// DeepSeek's arrangement: shared experts as wide as the routed ones, after some dense layers.
pub fn with_shared(config: &mut Reader) -> Done {
    sizes(config)?;
    let shared = config.nullable("n_shared_experts", Some(config.defaults.shared_experts))?;
    config.experts.shared_width = config.experts.width.saturating_mul(shared.unwrap_or(0));
    let dense = config.count("first_k_dense_replace", config.defaults.dense_layers)?;
    let period = config.count("moe_layer_freq", 1)?;
    let usual = |layer: u32| layer >= dense && layer.is_multiple_of(period);
    let sparse = config.layers_of("mlp_layer_types", &["sparse"], usual)?;
    place(config, |layer| sparse[layer as usize])
}
