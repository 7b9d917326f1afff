//! Qwen3-Next and Qwen3.5, most of whose layers use the gated delta rule.

use shardwright_cost_model::Recurrence;

use super::prelude::*;
use super::qwen;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("qwen3_next", MOE_STEPS, &decoder(&[MIXERS, GROUPED_INPUTS, OUTPUTS, DENSE_MLP, MIXTURE, NORMS]))
        .layers(48).hidden(2048).heads(16).vocab(151_936).mlp(5632).kv_heads(2).head_dim(256).window(4096)
        .experts(512, 10).expert_width(512).shared_width(512),
    family("qwen3_5_text", &[qwen::qwen3, delta_rule], &decoder(&[MIXERS, OUTPUTS, INPUTS, DENSE_MLP, NORMS]))
        .heads(16).vocab(248_320).mlp(12_288).kv_heads(4).head_dim(256).window(4096),
    family("qwen3_5_moe_text", MOE_STEPS, &decoder(&[MIXERS, OUTPUTS, INPUTS, DENSE_MLP, MIXTURE, NORMS]))
        .layers(40).hidden(2048).heads(16).vocab(248_320).kv_heads(2).head_dim(256).window(4096)
        .experts(256, 8).expert_width(512).shared_width(512),
];

const MOE_STEPS: &[Step] = &[qwen::qwen3, delta_rule, qwen::mixture];

#[rustfmt::skip]
pub static WRAPPERS: &[Wrapper] = &[
    wrapper("qwen3_5", "qwen3_5_text", Tying::Outer(false)),
    wrapper("qwen3_5_moe", "qwen3_5_moe_text", Tying::Outer(false)),
];

const BY_KEY: &[Heads] = &[Heads::LinearKey];
const BY_VALUE: &[Heads] = &[Heads::LinearValue];
const BY_EACH: &[Heads] = &[Heads::LinearKey, Heads::LinearKey, Heads::LinearValue];

#[rustfmt::skip]
const MIXERS: Module = inline(&[
    ATTENTION.when(SOFTMAX),
    group("linear_attn", &[
        column("dt_bias", &[LINEAR_HEADS]).bare().heads(BY_VALUE),
        column("A_log", &[LINEAR_HEADS]).bare().heads(BY_VALUE),
        column("conv1d", &[LINEAR_QKV, ONE, CONVOLUTION]).dim(0).heads(BY_EACH),
    ]).when(LINEAR),
]);

#[rustfmt::skip]
const OUTPUTS: Module = group("linear_attn", &[
    copied("norm", &[LINEAR_HEAD]),
    row("out_proj", &[HIDDEN, LINEAR_VALUES]).heads(BY_VALUE),
]).when(LINEAR);

const MIXTURE: Module = qwen::GATED_MIXTURE;

/// Qwen3-Next fuses its projections, and groups their rows by key head.
#[rustfmt::skip]
const GROUPED_INPUTS: Module = group("linear_attn", &[
    column("in_proj_qkvz", &[|at| LINEAR_QKV(at) + LINEAR_VALUES(at), HIDDEN]).heads(BY_KEY),
    column("in_proj_ba", &[|at| 2 * LINEAR_HEADS(at), HIDDEN]).heads(BY_KEY),
]).when(LINEAR);

#[rustfmt::skip]
const INPUTS: Module = group("linear_attn", &[
    column("in_proj_qkv", &[LINEAR_QKV, HIDDEN]).heads(BY_EACH),
    column("in_proj_z", &[LINEAR_VALUES, HIDDEN]).heads(BY_VALUE),
    column("in_proj_b", &[LINEAR_HEADS, HIDDEN]).heads(BY_VALUE),
    column("in_proj_a", &[LINEAR_HEADS, HIDDEN]).heads(BY_VALUE),
]).when(LINEAR);

fn delta_rule(config: &mut Reader) -> Done {
    config.model.gated_attention = true;
    let period = config.count("full_attention_interval", 4)?;
    let is_linear = read::linear_layers(config, |layer| !(layer + 1).is_multiple_of(period))?;
    let key_heads = config.size(&["linear_num_key_heads"], 16)?;
    let key_dim = config.size(&["linear_key_head_dim"], 128)?;
    let mut linear = read::linear(Recurrence::GatedDelta, key_heads, key_dim);
    linear.value_heads = config.size(&["linear_num_value_heads"], 32)?;
    linear.value_dim = config.size(&["linear_value_head_dim"], 128)?;
    linear.convolution = config.count("linear_conv_kernel_dim", 4)?;
    read::place_linear(config, linear, &is_linear)
}
