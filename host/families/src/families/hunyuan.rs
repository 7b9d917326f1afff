//! Hunyuan.

use shardwright_cost_model::Experts;

use super::prelude::*;
use super::qwen;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("hunyuan_v1_dense", &[qwen::qwen3], MODULES).vocab(290_943).mlp(11_008).window(4096),
    family("hunyuan_v1_moe", &[qwen::qwen3, mixture], MODULES).vocab(290_943).mlp(11_008).window(4096),
];

#[rustfmt::skip]
const MODULES: &[Module] = &decoder(&[
    group("self_attn", &[attention::PROJECTIONS, QUERY_NORM.named("query_layernorm"), KEY_NORM.named("key_layernorm")]),
    DENSE_MLP,
    mlp::sparse("mlp", &[ROUTER.named("gate.wg").keeps_type(), ROUTED, mlp::shared("shared_mlp", GATED)]),
    NORMS,
]);

fn mixture(config: &mut Reader) -> Done {
    // These may be given once, or once for each layer.
    let size = |key| match config.fields.get(key).filter(|value| value.is_array()) {
        None => config.count(key, 1),
        Some(_) => match config.fields.counts(key)?.as_deref() {
            Some([first, rest @ ..]) if rest.iter().all(|size| size == first) => Ok(*first),
            _ => config.refuse(format!("{key} must be the same in every layer")),
        },
    };
    let count = match config.fields.get("num_experts") {
        Some(_) => size("num_experts")?,
        None => size("num_local_experts")?,
    };
    config.experts = Experts::routed(count, size("moe_topk")?, config.model.mlp_width);
    config.experts.shared_width = config.model.mlp_width;
    routed::place(config, |_| true)
}
