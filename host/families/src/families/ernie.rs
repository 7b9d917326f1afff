//! ERNIE 4.5.

use super::llama;
use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("ernie4_5", &[ernie], llama::MODULES)
        .layers(18).hidden(1024).heads(16).vocab(103_424).mlp(3072).kv_heads(2).head_dim(128).tied(),
    family("ernie4_5_moe", &[ernie, routed::sizes, mixture], &decoder(&[ATTENTION, DENSE_MLP, MIXTURE, NORMS]))
        .with_extras().layers(28).hidden(2560).heads(20).vocab(103_424).mlp(12_288).kv_heads(4).tied()
        .experts(64, 6).expert_width(1536),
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

fn ernie(config: &mut Reader) -> Done {
    let bias = config.flag("use_bias", false)?;
    read::set_biases(&mut config.model, bias);
    Ok(())
}

fn mixture(config: &mut Reader) -> Done {
    let bias = std::mem::take(&mut config.model.biases.mlp);
    config.model.biases.logits = bias;
    config.state(HAS_UNROUTED_BIAS, [bias])?;
    let shared = config.count("moe_num_shared_experts", 2)?;
    config.experts.shared_width = config.experts.width.saturating_mul(shared);
    let first = config.count("moe_layer_start_index", 1)?;
    let last = match config.fields.number("moe_layer_end_index")? {
        Some(last) if last >= 0.0 => last as u32,
        _ => u32::MAX,
    };
    let step = config.count("moe_layer_interval", 1)?;
    routed::place(config, |layer| {
        (first..=last).contains(&layer) && (layer + 1).is_multiple_of(step)
    })
}
