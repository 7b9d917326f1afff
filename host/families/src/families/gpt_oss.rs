//! gpt-oss.

use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("gpt_oss", &[read::attention_bias, gpt_oss, routed::everywhere], MODULES).biased().window(128)
        .layers(36).hidden(2880).heads(64).vocab(201_088).mlp(2880).kv_heads(8).head_dim(64).experts(128, 4),
];

const SINKS: Module = column("self_attn.sinks", &[HEADS]).bare();
const MODULES: &[Module] = &decoder(&[SINKS, ATTENTION, MIXTURE, NORMS]);

#[rustfmt::skip]
const MIXTURE: Module = mlp::sparse("mlp", &[
    ROUTER.named("router").bias(ALWAYS),
    // The gate's and the up projection's outputs alternate, so they are one part.
    mlp::TRANSPOSED_GATE_UP.parts(1),
    column("experts.gate_up_proj_bias", &[EXPERTS, |at| 2 * EXPERT(at)]).dim(1).stacked(),
    mlp::TRANSPOSED_DOWN,
    copied("experts.down_proj_bias", &[EXPERTS, HIDDEN]).stacked(),
    // The published MXFP4 form is `[experts, out, groups of inputs]`.
    group("experts", &[
        column("gate_up_proj_blocks", &[]).dim(1).stacked(), column("gate_up_proj_scales", &[]).dim(1).stacked(),
        row("down_proj_blocks", &[]).dim(2).stacked(), row("down_proj_scales", &[]).dim(2).stacked(),
    ]).used_when(NEVER),
]);

fn gpt_oss(config: &mut Reader) -> Done {
    config.model.biases.mlp = true;
    config.model.attention_sinks = true;
    config.window_except_every(2)
}
