//! LongCat-Flash. Each of its layers has two blocks of attention and two MLPs, with experts beside them.

use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("longcat_flash", longcat, MODULES).with_extras()
        .layers(28).hidden(6144).heads(64).vocab(131_072).mlp(12_288).head_dim(128),
];

const ZERO_EXPERT_NUM: &str = "zero_expert_num";
const ROUTER_HAS_BIAS: &str = "router_bias";

const TWO: Size = |_| 2;
/// The router may also choose experts that pass a token on unchanged.
const CHOICES: Size = |at| EXPERTS(at) + at.fact(ZERO_EXPERT_NUM);

#[rustfmt::skip]
const MODULES: &[Module] = &decoder(&[
    norm("input_layernorm.*").times(TWO),
    norm("post_attention_layernorm.*").times(TWO),
    latent::ATTENTION.named("self_attn.*").times(TWO),
    group("mlps.*", GATED).width(MLP).times(TWO),
    mlp::sparse("mlp", &[
        copied("router.classifier", &[CHOICES, HIDDEN]).bias(|at| at.is(ROUTER_HAS_BIAS)),
        copied("router.e_score_correction_bias", &[CHOICES]).buffer(),
        ROUTED,
    ]),
]);

fn longcat(config: &mut Reader) -> Result<Architecture, Error> {
    // `num_hidden_layers` counts the blocks of attention.
    let layers = match config.given(&["num_layers"])? {
        Some(layers) => layers,
        None if config.given(&["num_hidden_layers"])?.is_some() => config.layers()? / 2,
        None => config.layers()?,
    };
    let mut model = config.sizes_of(layers, &["ffn_hidden_size", "intermediate_size"])?;
    model.biases.qkv = config.flag("attention_bias", false)?;
    model.biases.attention_output = model.biases.qkv;
    model.norms_per_layer = 4;
    let model = latent::with_latent(config, model, latent::DEEPSEEK)?;

    let width = config.size(&["expert_ffn_hidden_size", "moe_intermediate_size"], 2048)?;
    let mut experts = routed::of_width(
        config,
        Usual {
            experts: 512,
            top_k: 12,
        },
        width,
    )?;
    experts.shared_width = model.mlp_width.saturating_mul(2);
    // Only the real experts among a token's choices cost anything.
    let idle = config.nullable(ZERO_EXPERT_NUM, Some(256))?.unwrap_or(0);
    let real_share = f64::from(experts.routed) / (f64::from(experts.routed) + f64::from(idle));
    experts.top_k = (f64::from(experts.top_k) * real_share).ceil() as u32;
    config.state(ZERO_EXPERT_NUM, [idle])?;
    config.state(ROUTER_HAS_BIAS, [config.flag(ROUTER_HAS_BIAS, false)?])?;
    routed::place(config, model, experts, |_| true)
}
