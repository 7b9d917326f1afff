//! Which of a run's arguments are understood. Any other that is switched on may change the model.

use std::sync::LazyLock;

use glob::Pattern;
use shardwright_families::{AnyConfig, Meaning};

use super::trained::copied_config;
use super::{Unaccounted, to_json};
use crate::megatron::Args;
use crate::pickle::Value;

/// Those that the sizes and the arithmetic are read from.
const READ: &str = "
    num_layers num_attention_heads group_query_attention num_query_groups kv_channels vocab_size
    untie_embeddings_and_output_weights layernorm_epsilon norm_epsilon attention_latent_norm_epsilon rotary_base
    rope_theta rotary_seq_len_interpolation_factor use_rope_scaling rope_scaling_factor rope_scaling_type rope_type
    low_freq_factor high_freq_factor original_max_position_embeddings rotary_scaling_factor mscale mscale_all_dim
    yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow yarn_correction_range_round_to_int beta_fast
    beta_slow rope_scaling_beta_fast rope_scaling_beta_slow rope_scaling_mscale rope_scaling_mscale_all_dim
    rope_scaling_original_max_position_embeddings window_size window_attn_skip_freq sliding_window moe_router_topk
    moe_router_pre_softmax moe_router_topk_scaling_factor moe_router_num_groups moe_router_group_topk norm_topk_prob
    n_group topk_group routed_scaling_factor";

/// Those that the mapped families have with one of these values.
const LIMITED: [(&str, &[&str]); 13] = [
    ("normalization", &["RMSNorm"]),
    ("swiglu", &["True"]),
    ("position_embedding_type", &["rope", "yarn"]),
    ("rotary_percent", &["1"]),
    ("softmax_type", &["vanilla"]),
    ("moe_router_score_function", &["softmax", "sigmoid"]),
    ("moe_router_load_balancing_type", &BALANCINGS),
    // MindSpeed-LLM's.
    ("embedding_multiplier_scale", &["1"]),
    ("output_multiplier_scale", &["1"]),
    ("partial_rotary_factor", &["0", "1"]),
    ("dynamic_factor", &["1"]),
    ("cla_share_factor", &["1"]),
    ("attention_mask_type", &["causal", "general"]),
];

/// The first four only add a loss. The rest are MindSpeed-LLM's routers.
const BALANCINGS: [&str; 7] = [
    "none",
    "aux_loss",
    "seq_aux_loss",
    "global_aux_loss",
    "softmax_topk",
    "group_limited_greedy",
    "pai_megatron_aux_loss",
];

/// The modules that `--spec` may name, because they build the mapped families' layers.
const SPECS: [&str; 5] = [
    "local",
    "megatron.core.models.gpt.gpt_layer_specs",
    "mindspeed_llm.tasks.models.spec.qwen3_spec",
    "mindspeed_llm.tasks.models.spec.qwen2_moe_spec",
    "mindspeed_llm.tasks.models.spec.deepseek_spec",
];

/// Those that Megatron and MindSpeed-LLM both have, so that a model with any value of them moves between the two.
pub(super) const IN_BOTH_TRAINERS: [&str; 9] = [
    "normalization",
    "swiglu",
    "position_embedding_type",
    "rotary_percent",
    "rotary_interleaved",
    "squared_relu",
    "openai_gelu",
    "apply_layernorm_1p",
    "apply_residual_connection_post_layernorm",
];

static HARMLESS: LazyLock<Vec<Pattern>> = LazyLock::new(|| {
    let lines = include_str!("harmless.txt").lines();
    let words = lines
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace);
    words
        .map(|word| Pattern::new(word).expect("a name with stars"))
        .collect()
});

/// Whether a value is other than None, false, 0 or empty.
pub(super) fn is_on(value: &Value) -> bool {
    let is_empty = value.text() == Some("") || (value.is_sequence() && value.items().is_empty());
    !matches!(value, Value::None | Value::Bool(false)) && value.number() != Some(0.0) && !is_empty
}

fn is_one_of(value: &Value, allowed: &[&str]) -> bool {
    let word = match (value.text(), value.number()) {
        _ if value.is_sequence() => {
            return value.items().iter().all(|item| is_one_of(item, allowed));
        }
        (Some(text), _) => text.into(),
        (_, Some(number)) if !matches!(value, Value::Bool(_)) => number.to_string(),
        _ => value.to_string(),
    };
    value.is_none() || allowed.contains(&word.as_str())
}

fn is_understood(name: &str, value: &Value) -> bool {
    match LIMITED.iter().find(|limited| limited.0 == name) {
        Some((_, allowed)) => is_one_of(value, allowed),
        None if name == "spec" && is_on(value) => value
            .at(0)
            .text()
            .is_some_and(|module| SPECS.contains(&module)),
        None => {
            !is_on(value)
                || READ.split_whitespace().any(|read| read == name)
                || HARMLESS.iter().any(|pattern| pattern.matches(name))
        }
    }
}

/// Lists the arguments that the mapped families have nothing for, except those that are `carried`.
pub(super) fn account(
    args: &Args,
    config: Option<&AnyConfig>,
    carried: &[&str],
    left: &mut Unaccounted<'_>,
) {
    // A key of a config that was copied among them must mean nothing, or stay in the config that was given.
    let copied = copied_config(args);
    let is_configs = |name: &str, value: &Value| match (&copied, to_json(value)) {
        (Some(copied), Some(json)) => {
            copied.meaning_of(name, &json) == Meaning::Nothing
                || config.is_some_and(|given| given.json[name] == json)
        }
        _ => false,
    };
    for (name, value) in args.0.named() {
        if !is_understood(name, value) && !carried.contains(&name) && !is_configs(name, value) {
            left.add(
                &format!("args.{name}"),
                format!("{name} is {:.80}", value.to_string()),
            );
        }
    }
}
