//! Phi 1 to 4, and its mixture of experts.

use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("phi", &[phi], &[EMBEDDING, layers("layers.*", PHI_LAYER), norm("final_layernorm")])
        .layers(24).hidden(2048).vocab(51_200).mlp(8192),
    family("phi3", &[windowed], &decoder(&[FUSED_ATTENTION, mlp::dense("mlp", mlp::FUSED), NORMS]))
        .hidden(3072).vocab(32_064).mlp(8192),
    family("phimoe", &[biases, phimoe, windowed, routed::everywhere], &decoder(&[ATTENTION, MIXTURE, NORMS]))
        .vocab(32_064).mlp(6400).kv_heads(8).experts(16, 2),
];

#[rustfmt::skip]
const PHI_LAYER: &[Module] = &[
    group("self_attn", &[
        QUERY, KEY, VALUE, OUTPUT.named("dense"), QUERY_NORM.named("q_layernorm"), KEY_NORM.named("k_layernorm"),
    ]),
    mlp::dense("mlp", &[UP.named("fc1"), DOWN.named("fc2")]),
    INPUT_NORM,
];

const FUSED_ATTENTION: Module = group("self_attn", &[OUTPUT, attention::fused("qkv_proj")]);
const MIXTURE: Module = mlp::sparse(
    "block_sparse_moe",
    &[ROUTER.live("router"), experts(mlp::NUMBERED)],
)
.live("mlp");

fn phi(config: &mut Reader) -> Done {
    read::ungated(config, true);
    config.model.biases.logits = true;
    config.model.norms_per_layer = 1;
    if config.flag("qk_layernorm", false)? {
        config.model.qk_norm = QkNorm::Shared;
    }
    Ok(())
}

fn phimoe(config: &mut Reader) -> Done {
    config.model.biases.norm = true;
    config.model.biases.logits = config.flag("lm_head_bias", false)?;
    Ok(())
}
