//! OLMo, and EXAONE 4, which like the later OLMo has its norms after each block.

use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("olmo", &[olmo], &[EMBEDDING, layers("layers.*", &[ATTENTION, DENSE_MLP])]).vocab(50_304).mlp(11_008),
    family("olmo2", &[biases, per_head_qk_norm], POST_NORM_MODULES).vocab(50_304).mlp(11_008),
    family("olmo3", &[biases, per_head_qk_norm, mostly_windowed], POST_NORM_MODULES)
        .vocab(50_304).mlp(11_008).window(4096),
    family("olmoe", &[biases, per_head_qk_norm, routed::everywhere], &decoder(&[ATTENTION, MIXTURE, NORMS]))
        .layers(16).hidden(2048).heads(16).vocab(50_304).mlp(2048).experts(64, 8),
    family("exaone4", &[shared_qk_norm, mostly_windowed], POST_NORM_MODULES)
        .vocab(102_400).mlp(16_384).kv_heads(32).window(4096),
];

const POST_NORM_MODULES: &[Module] = &decoder(&[
    ATTENTION,
    DENSE_MLP,
    MLP_NORM,
    norm("post_feedforward_layernorm"),
]);
const MIXTURE: Module = mlp::sparse("mlp", &[mlp::ROUTER, mlp::ROUTED]);

/// Its norms have no weights.
fn olmo(config: &mut Reader) -> Done {
    config.model.norms_per_layer = 0;
    config.model.outer_norms = 0;
    config.model.layer_norm = true;
    biases(config)
}
