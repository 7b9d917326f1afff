//! ERNIE 4.5.

use super::llama;
use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("ernie4_5", ernie, llama::MODULES)
        .layers(18).hidden(1024).heads(16).vocab(103_424).mlp(3072).kv_heads(2).head_dim(128).tied(),
    family("ernie4_5_moe", ernie_moe, &decoder(&[NORMS, ATTENTION, DENSE_MLP, MIXTURE])).with_extras()
        .layers(28).hidden(2560).heads(20).vocab(103_424).mlp(12_288).kv_heads(4).tied(),
];

#[rustfmt::skip]
const MIXTURE: Module = mlp::sparse("mlp", &[
    ROUTER.keeps_type(),
    // It is a parameter, where other families keep a buffer.
    copied("moe_statics.e_score_correction_bias", &[ONE, EXPERTS]).bare()
        .live("gate.moe_statics.e_score_correction_bias").keeps_type(),
    ROUTED,
    mlp::shared("shared_experts", GATED),
]);

fn ernie(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    read::set_biases(&mut model, config.flag("use_bias", false)?);
    Ok(model)
}

fn ernie_moe(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = ernie(config)?;
    model.biases.logits = model.biases.mlp;
    config.state(HAS_UNROUTED_BIAS, [std::mem::take(&mut model.biases.mlp)])?;
    let mut experts = routed::narrow(
        config,
        Usual {
            experts: 64,
            top_k: 6,
        },
        1536,
    )?;
    experts.shared_width = experts
        .width
        .saturating_mul(config.count("moe_num_shared_experts", 2)?);
    let first = config.count("moe_layer_start_index", 1)?;
    let last = match config.fields.number("moe_layer_end_index")? {
        Some(last) if last >= 0.0 => last as u32,
        _ => u32::MAX,
    };
    let step = config.count("moe_layer_interval", 1)?;
    routed::place(config, model, experts, |layer| {
        (first..=last).contains(&layer) && (layer + 1).is_multiple_of(step)
    })
}
