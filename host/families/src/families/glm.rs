//! GLM-4, with its mixtures of experts and its vision models.

use shardwright_cost_model::Latent;

use super::deepseek;
use super::prelude::*;

const GLM4V: Family = family(
    "glm4v_text",
    glm4,
    &decoder(&[NORMS, POST_NORMS, ATTENTION, FUSED_MLP]),
)
.layers(40)
.vocab(151_552)
.mlp(13_696)
.kv_heads(2);
const MOE: Family = family(
    "glm4_moe",
    glm4_moe,
    &decoder(&[NORMS, ATTENTION, DENSE_MLP, mlp::DEEPSEEK_MIXTURE]),
)
.layers(46)
.heads(96)
.vocab(151_552)
.mlp(10_944)
.kv_heads(8);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("glm", glm, &decoder(&[NORMS, ATTENTION, FUSED_MLP]))
        .layers(40).vocab(151_552).mlp(13_696).kv_heads(2).head_dim(128),
    GLM4V.relative("glm4").head_dim(128),
    GLM4V,
    MOE,
    MOE.relative("glm4v_moe_text").read_by(glm4v_moe).vocab(151_424),
    family("glm4_moe_lite", glm4_moe_lite, deepseek::MODULES)
        .layers(47).hidden(2048).heads(20).vocab(154_880).mlp(10_240).head_dim(192),
];

#[rustfmt::skip]
pub static WRAPPERS: &[Wrapper] = &[
    wrapper("glm4v", "glm4v_text", Tying::Either),
    wrapper("glm46v", "glm4v_text", Tying::Either),
    wrapper("glm4v_moe", "glm4v_moe_text", Tying::Either),
];

const POST_NORMS: Module = group(
    "",
    &[norm("post_self_attn_layernorm"), norm("post_mlp_layernorm")],
);
const FUSED_MLP: Module = mlp::dense("mlp", mlp::FUSED);
const ONE_SHARED: UsualShared = UsualShared {
    shared_experts: 1,
    dense_layers: 1,
};

fn glm(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.biases.qkv = config.flag("attention_bias", true)?;
    Ok(model)
}

fn glm4(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = glm(config)?;
    model.norms_per_layer = 4;
    Ok(model)
}

fn mixture(config: &mut Reader, usual_bias: bool) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    let experts = routed::narrow(
        config,
        Usual {
            experts: 128,
            top_k: 8,
        },
        1408,
    )?;
    model.biases.qkv = config.flag("attention_bias", usual_bias)?;
    routed::with_shared(config, model, experts, ONE_SHARED)
}

fn glm4_moe(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = mixture(config, false)?;
    if config.flag("use_qk_norm", false)? {
        model.qk_norm = QkNorm::Shared;
    }
    Ok(model)
}

fn glm4v_moe(config: &mut Reader) -> Result<Architecture, Error> {
    mixture(config, true)
}

fn glm4_moe_lite(config: &mut Reader) -> Result<Architecture, Error> {
    let model = latent::llama_with_latent(
        config,
        Latent {
            q_rank: Some(768),
            value_dim: 256,
            ..latent::DEEPSEEK
        },
    )?;
    let experts = routed::narrow(
        config,
        Usual {
            experts: 64,
            top_k: 4,
        },
        1536,
    )?;
    routed::with_shared(config, model, experts, ONE_SHARED)
}
