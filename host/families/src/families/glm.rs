//! GLM-4, with its mixtures of experts and its vision models.

use shardwright_cost_model::Latent;

use super::deepseek;
use super::prelude::*;
use crate::blocks::read::qkv_bias;
use crate::reader::DEEPSEEK_LATENT;

#[rustfmt::skip]
const GLM4V: Family = family("glm4v_text", &[qkv_bias, four_norms], GLM4_MODULES)
    .layers(40).vocab(151_552).mlp(13_696).kv_heads(2).biased();
#[rustfmt::skip]
const MOE: Family = family("glm4_moe", &[qkv_bias, qk_norm, routed::with_shared], MOE_MODULES)
    .layers(46).heads(96).vocab(151_552).mlp(10_944).kv_heads(8).experts(128, 8).expert_width(1408).dense_layers(1);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("glm", &[qkv_bias], &decoder(&[ATTENTION, FUSED_MLP, NORMS]))
        .layers(40).vocab(151_552).mlp(13_696).kv_heads(2).head_dim(128).biased(),
    GLM4V.relative("glm4").head_dim(128),
    GLM4V,
    MOE,
    MOE.relative("glm4v_moe_text").read_by(&[qkv_bias, routed::with_shared]).vocab(151_424).biased(),
    family("glm4_moe_lite", deepseek::STEPS, deepseek::MODULES)
        .layers(47).hidden(2048).heads(20).vocab(154_880).mlp(10_240).head_dim(192)
        .latent(Latent { q_rank: Some(768), value_dim: 256, ..DEEPSEEK_LATENT })
        .experts(64, 4).expert_width(1536).dense_layers(1),
];

#[rustfmt::skip]
pub static WRAPPERS: &[Wrapper] = &[
    wrapper("glm4v", "glm4v_text", Tying::Either),
    wrapper("glm46v", "glm4v_text", Tying::Either),
    wrapper("glm4v_moe", "glm4v_moe_text", Tying::Either),
];

const POST_NORMS: Module = inline(&[norm("post_self_attn_layernorm"), norm("post_mlp_layernorm")]);
const FUSED_MLP: Module = mlp::dense("mlp", mlp::FUSED);
const GLM4_MODULES: &[Module] = &decoder(&[ATTENTION, FUSED_MLP, NORMS, POST_NORMS]);
const MOE_MODULES: &[Module] = &decoder(&[ATTENTION, DENSE_MLP, mlp::DEEPSEEK_MIXTURE, NORMS]);

fn qk_norm(config: &mut Reader) -> Done {
    if config.flag("use_qk_norm", false)? {
        config.model.qk_norm = QkNorm::Shared;
    }
    Ok(())
}
