//! Hunyuan.

use shardwright_cost_model::Experts;

use super::prelude::*;
use super::qwen;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("hunyuan_v1_dense", qwen::qwen3, MODULES).vocab(290_943).mlp(11_008),
    family("hunyuan_v1_moe", mixture, MODULES).vocab(290_943).mlp(11_008),
];

#[rustfmt::skip]
const MODULES: &[Module] = &decoder(&[
    NORMS,
    group("self_attn", &[attention::PROJECTIONS, QUERY_NORM.named("query_layernorm"), KEY_NORM.named("key_layernorm")]),
    DENSE_MLP,
    mlp::sparse("mlp", &[ROUTER.named("gate.wg").keeps_type(), ROUTED, mlp::shared("shared_mlp", GATED)]),
]);

fn mixture(config: &mut Reader) -> Result<Architecture, Error> {
    let model = qwen::qwen3(config)?;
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
        "num_local_experts"
    };
    let mut experts = Experts::routed(size(count)?, size("moe_topk")?, model.mlp_width);
    experts.shared_width = model.mlp_width;
    routed::place(config, model, experts, |_| true)
}
