//! Phi 1 to 4, and its mixture of experts.

use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("phi", phi, &[EMBEDDING, layers("layers.*", PHI_LAYER), norm("final_layernorm")])
        .layers(24).hidden(2048).vocab(51_200).mlp(8192),
    family("phi3", read::windowed, &decoder(&[NORMS, FUSED_ATTENTION, mlp::dense("mlp", mlp::FUSED)]))
        .hidden(3072).vocab(32_064).mlp(8192),
    family("phimoe", phimoe, &decoder(&[NORMS, ATTENTION, MIXTURE])).vocab(32_064).mlp(6400).kv_heads(8),
];

#[rustfmt::skip]
const PHI_LAYER: &[Module] = &[
    INPUT_NORM,
    group("self_attn", &[
        QUERY, KEY, VALUE, OUTPUT.named("dense"), QUERY_NORM.named("q_layernorm"), KEY_NORM.named("k_layernorm"),
    ]),
    mlp::dense("mlp", &[UP.named("fc1"), DOWN.named("fc2")]),
];

const FUSED_ATTENTION: Module = group("self_attn", &[attention::fused("qkv_proj"), OUTPUT]);
const MIXTURE: Module = mlp::sparse(
    "block_sparse_moe",
    &[ROUTER.live("router"), experts(mlp::NUMBERED)],
)
.live("mlp");

fn phi(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = read::ungated(config, true)?;
    model.biases.logits = true;
    model.norms_per_layer = 1;
    if config.flag("qk_layernorm", false)? {
        model.qk_norm = QkNorm::Shared;
    }
    Ok(model)
}

fn phimoe(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = read::llama(config)?;
    model.biases.norm = true;
    model.biases.logits = config.flag("lm_head_bias", false)?;
    model.window = config.window(None, model.layers)?;
    routed::everywhere(
        config,
        model,
        Usual {
            experts: 16,
            top_k: 2,
        },
    )
}
