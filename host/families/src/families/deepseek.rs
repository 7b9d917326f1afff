//! DeepSeek V2 to V3.2, and Kimi K2.

use super::prelude::*;
use crate::reader::MAX_LAYERS;

#[rustfmt::skip]
const V3: Family = family("deepseek_v3", STEPS, MODULES)
    .layers(61).hidden(7168).heads(128).vocab(129_280).mlp(18_432).head_dim(128)
    .experts(256, 8).expert_width(2048).dense_layers(3);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("deepseek_v2", STEPS, &decoder(&[latent::ATTENTION, DENSE_MLP, V2_MIXTURE, NORMS]))
        .vocab(102_400).mlp(11_008).head_dim(128).experts(64, 6).expert_width(1407).shared_experts(2)
        .in_megatron("DeepseekV2", "deepseek2", Routing::SoftmaxInGroups),
    V3.in_megatron("DeepseekV3", "deepseek3", Routing::Sigmoid),
    V3.relative("deepseek_v32").read_by(&[biases, latent::sizes, routed::with_shared, indexers]),
    V3.relative("kimi_k2").in_megatron("DeepseekV3", "deepseek3", Routing::Sigmoid),
];

pub const STEPS: &[Step] = &[biases, latent::sizes, routed::with_shared];
pub const MODULES: &[Module] = &decoder(&[
    latent::ATTENTION,
    latent::INDEXER,
    DENSE_MLP,
    mlp::DEEPSEEK_MIXTURE,
    NORMS,
]);
const V2_MIXTURE: Module = mlp::sparse(
    "mlp",
    &[
        ROUTED,
        ROUTER.keeps_type(),
        mlp::shared("shared_experts", GATED),
    ],
);

fn indexers(config: &mut Reader) -> Done {
    let has_indexer = vec![true; config.model.layers.min(MAX_LAYERS) as usize];
    latent::indexed(config, 64, 2048, &has_indexer)
}
