//! The flags that make a job build the model of some arguments.

use super::known::is_on;
use crate::megatron::Args;
use crate::pickle::Value;

const ALWAYS: &str = "
    num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels vocab_size max_position_embeddings
    position_embedding_type rotary_base rotary_seq_len_interpolation_factor normalization swiglu add_qkv_bias
    qk_layernorm untie_embeddings_and_output_weights attention_dropout hidden_dropout";
const GROUPED: &str = "group_query_attention num_query_groups";
const EXPERTS: &str = "
    num_experts moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_router_topk moe_router_score_function
    moe_router_pre_softmax moe_router_enable_expert_bias moe_router_topk_scaling_factor moe_router_num_groups
    moe_router_group_topk";
const LATENT: &str =
    "multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim";

const MEGATRON_LLAMA3: &str = "use_rope_scaling rope_scaling_factor";
const MEGATRON_YARN: &str = "
    rotary_scaling_factor yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow mscale mscale_all_dim";
const MEGATRON_LATENT_YARN: &str =
    "rotary_scaling_factor original_max_position_embeddings mscale mscale_all_dim";
const MINDSPEED_LLAMA3: &str = "
    rope_scaling_type rope_scaling_factor low_freq_factor high_freq_factor original_max_position_embeddings";
const MINDSPEED_YARN: &str = "
    rope_scaling_type rope_scaling_factor rope_scaling_original_max_position_embeddings beta_fast beta_slow
    rope_scaling_mscale rope_scaling_mscale_all_dim";

/// As the trainers parse it.
fn word(value: &Value) -> String {
    match value.text() {
        Some(text) => text.into(),
        None if value.is_sequence() => Vec::from_iter(value.items().iter().map(word)).join(","),
        None => value
            .number()
            .map_or_else(|| value.to_string(), |number| number.to_string()),
    }
}

fn flag(name: &str, value: &Value) -> Option<String> {
    let flag = format!("--{}", name.replace('_', "-"));
    match value {
        Value::None | Value::Bool(false) => None,
        Value::Bool(true) => Some(flag),
        _ if name.ends_with("_freq") && value.is_sequence() => {
            Some(format!("{flag} [{}]", word(value)))
        }
        _ => Some(format!("{flag} {}", word(value))),
    }
}

/// Each flag with its value. Of arguments that are not a whole set, only the pattern of the layers is sure.
pub(crate) fn model_flags(args: &Args, is_mindspeed: bool) -> Vec<String> {
    let lists_layers = args.get("moe_layer_freq").number() != Some(1.0);
    let pattern = flag("moe_layer_freq", args.get("moe_layer_freq")).filter(|_| lists_layers);
    if !args.is_complete() {
        return Vec::from_iter(pattern);
    }
    let is = |name, text| args.get(name).text() == Some(text);
    let has_experts = is_on(args.get("num_experts"));
    let is_latent = args.is_set("multi_latent_attention");
    let is_megatron = !is_mindspeed;
    let has_dense_start = is_mindspeed && has_experts && is_on(args.get("first_k_dense_replace"));
    let groups = [
        (ALWAYS, true),
        (GROUPED, args.is_set("group_query_attention")),
        (EXPERTS, has_experts),
        (LATENT, is_latent),
        (MEGATRON_LLAMA3, args.is_set("use_rope_scaling")),
        (MEGATRON_YARN, is("position_embedding_type", "yarn")),
        (
            "rope_type attention_latent_norm_epsilon",
            is_megatron && is_latent,
        ),
        (
            MEGATRON_LATENT_YARN,
            is_megatron && is_latent && !is("rope_type", "rope"),
        ),
        (
            "moe_shared_expert_gate window_size window_attn_skip_freq",
            is_megatron,
        ),
        ("shared_expert_gate sliding_window", is_mindspeed),
        (
            "first_k_dense_replace moe_layer_freq",
            has_dense_start && !lists_layers,
        ),
        (MINDSPEED_LLAMA3, is("rope_scaling_type", "llama3")),
        (MINDSPEED_YARN, is("rope_scaling_type", "yarn")),
    ];
    let names = groups
        .iter()
        .filter(|group| group.1)
        .flat_map(|group| group.0.split_whitespace());
    let mut flags = Vec::from_iter(names.filter_map(|name| flag(name, args.get(name))));
    flags.extend(pattern);
    let mut epsilons = ["layernorm_epsilon", "norm_epsilon"].into_iter();
    flags.extend(epsilons.find_map(|name| flag("norm_epsilon", args.get(name))));
    for (name, flag) in [
        ("add_bias_linear", "--disable-bias-linear"),
        (
            "yarn_correction_range_round_to_int",
            "--no-yarn-correction-range-round-to-int",
        ),
    ] {
        flags.extend((args.flag(name) == Some(false)).then(|| flag.into()));
    }
    // Its fused rotation has only YaRN for latent attention.
    flags.extend(
        (is_megatron && is_latent && is("rope_type", "rope")).then(|| "--no-rope-fusion".into()),
    );
    flags
}
