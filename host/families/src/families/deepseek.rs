//! DeepSeek V2 to V3.2, and Kimi K2.

use super::prelude::*;
use crate::reader::MAX_LAYERS;

const V3: Family = family("deepseek_v3", v3, MODULES)
    .layers(61)
    .hidden(7168)
    .heads(128)
    .vocab(129_280)
    .mlp(18_432)
    .head_dim(128);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("deepseek_v2", v2, &decoder(&[NORMS, latent::ATTENTION, DENSE_MLP, V2_MIXTURE]))
        .vocab(102_400).mlp(11_008).head_dim(128).in_megatron("DeepseekV2", "deepseek2", Routing::SoftmaxOfAll),
    V3.in_megatron("DeepseekV3", "deepseek3", Routing::Sigmoid),
    V3.relative("deepseek_v32").read_by(v32),
    V3.relative("kimi_k2").in_megatron("DeepseekV3", "deepseek3", Routing::Sigmoid),
];

pub const MODULES: &[Module] = &decoder(&[
    NORMS,
    latent::ATTENTION,
    latent::INDEXER,
    DENSE_MLP,
    mlp::DEEPSEEK_MIXTURE,
]);
const V2_MIXTURE: Module = mlp::sparse(
    "mlp",
    &[
        ROUTER.keeps_type(),
        ROUTED,
        mlp::shared("shared_experts", GATED),
    ],
);

fn v2(config: &mut Reader) -> Result<Architecture, Error> {
    let model = latent::llama_with_latent(config, latent::DEEPSEEK)?;
    let experts = routed::narrow(
        config,
        Usual {
            experts: 64,
            top_k: 6,
        },
        1407,
    )?;
    routed::with_shared(
        config,
        model,
        experts,
        UsualShared {
            shared_experts: 2,
            dense_layers: 0,
        },
    )
}

fn v3(config: &mut Reader) -> Result<Architecture, Error> {
    let model = latent::llama_with_latent(config, latent::DEEPSEEK)?;
    let experts = routed::narrow(
        config,
        Usual {
            experts: 256,
            top_k: 8,
        },
        2048,
    )?;
    routed::with_shared(
        config,
        model,
        experts,
        UsualShared {
            shared_experts: 1,
            dense_layers: 3,
        },
    )
}

fn v32(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = v3(config)?;
    let has_indexer = vec![true; model.layers.min(MAX_LAYERS) as usize];
    model.sparse_attention = Some(latent::sparse(config, 64, 2048, &has_indexer)?);
    Ok(model)
}
