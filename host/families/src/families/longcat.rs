//! LongCat-Flash. Each of its layers has two blocks of attention and two MLPs, with experts beside them.

use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("longcat_flash", &[read::attention_bias, four_norms, latent::sizes, mixture], MODULES).sized_by(sizes)
        .with_extras().in_other_order().caveat(UNDERPRICED)
        .layers(28).hidden(6144).heads(64).vocab(131_072).head_dim(128)
        .mlp(12_288).mlp_keys(&["ffn_hidden_size", "intermediate_size"]).experts(512, 12).expert_width(2048),
];

const UNDERPRICED: &str = "estimates count the scores and activations of only one of a layer's two blocks of \
    attention, so time and memory are too low for long sequences";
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

fn sizes(config: &mut Reader) -> Done {
    // `num_hidden_layers` counts the blocks of attention.
    let layers = match config.given(&["num_layers"])? {
        Some(layers) => layers,
        None if config.given(&["num_hidden_layers"])?.is_some() => config.layers()? / 2,
        None => config.layers()?,
    };
    config.sizes_with(layers)
}

fn mixture(config: &mut Reader) -> Done {
    routed::sizes_by(config, &["expert_ffn_hidden_size", "moe_intermediate_size"])?;
    let idle = config.nullable(ZERO_EXPERT_NUM, Some(256))?.unwrap_or(0);
    let experts = &mut config.experts;
    experts.shared_width = config.model.mlp_width.saturating_mul(2);
    // Only the real experts among a token's choices cost anything.
    let real_share = f64::from(experts.routed) / (f64::from(experts.routed) + f64::from(idle));
    experts.top_k = (f64::from(experts.top_k) * real_share).ceil() as u32;
    config.state(ZERO_EXPERT_NUM, [idle])?;
    config.state(ROUTER_HAS_BIAS, [config.flag(ROUTER_HAS_BIAS, false)?])?;
    routed::place(config, |_| true)
}
