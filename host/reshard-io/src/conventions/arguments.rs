//! Megatron's arguments: checking them against a Hugging Face config, and making them from one.

use serde_json::{Value as Json, json};
use shardwright_cost_model::QkNorm;
use shardwright_families::{AnyConfig, Routing};

use super::megatron::require;
use crate::error::{Error, Result};
use crate::megatron::Args;
use crate::pickle::Value;

/// Settings that change what a model computes, and that the mapped families do not have.
const UNMAPPED: [&str; 33] = [
    "rotary_interleaved",
    "layernorm_zero_centered_gamma",
    "apply_layernorm_1p",
    "attention_output_gate",
    "qk_l2_norm",
    "apply_residual_connection_post_layernorm",
    "use_mup",
    "squared_relu",
    "quick_geglu",
    "openai_gelu",
    "glu_linear_offset",
    "activation_func_clamp_value",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
    "moe_apply_probs_on_input",
    "experimental_attention_variant",
    "no_rope_freq",
    "rotary_seq_len_interpolation_factor",
    "mrope_section",
    "hybrid_layer_pattern",
    "hybrid_override_pattern",
    "heterogeneous_layers_config_path",
    "window_attn_skip_freq",
    // MindSpeed-LLM's.
    "add_rmsnorm_offset",
    "geglu",
    "post_norm",
    "use_glm_rope",
    "embed_layernorm",
    "input_embeds_norm",
    "output_logit_softcapping",
    "attn_logit_softcapping",
    "scale_depth",
];

/// Settings with the values that the mapped families have.
const REQUIRED: [(&str, &[&str]); 7] = [
    ("normalization", &["\"RMSNorm\""]),
    ("swiglu", &["True"]),
    ("position_embedding_type", &["\"rope\"", "\"yarn\""]),
    ("rotary_percent", &["1.0", "1"]),
    ("softmax_type", &["\"vanilla\""]),
    ("embedding_multiplier_scale", &["1.0", "1"]),
    ("output_multiplier_scale", &["1.0", "1"]),
];

pub(super) fn is_on(value: &Value) -> bool {
    !matches!(value, Value::None | Value::Bool(false)) && value.number() != Some(0.0)
}

pub(super) fn number(args: &Args, names: &[&str]) -> Option<f64> {
    names.iter().find_map(|name| args.get(name).number())
}

/// Every setting that Hugging Face's names cannot express.
pub(super) fn unmapped(args: &Args) -> Vec<String> {
    let on = UNMAPPED.into_iter().filter(|name| is_on(args.get(name)));
    let is_other = |(name, usual): &(&str, &[&str])| {
        !args.get(name).is_none() && !usual.contains(&args.get(name).to_string().as_str())
    };
    on.chain(REQUIRED.into_iter().filter(is_other).map(|(name, _)| name))
        .map(|name| format!("{name} is {}", args.get(name)))
        .collect()
}

/// Where a given config contradicts the arguments. What the tensors' shapes might hide is a fault,
/// and what only changes the arithmetic is a note, since a user may mean it.
pub(super) fn compare(
    args: &Args,
    config: &AnyConfig,
    faults: &mut Vec<String>,
    notes: &mut Vec<String>,
) {
    let Ok((known, _)) = require(config) else {
        return;
    };
    let model = known.model().architecture();
    let mut size = |name: &str, trained: Option<u32>, stated: u32| {
        if let Some(trained) = trained.filter(|&trained| trained != stated) {
            faults.push(format!("{name} is {trained}, and the config says {stated}"));
        }
    };
    let heads = args.count("num_attention_heads");
    size("num_attention_heads", heads, model.heads);
    if model.latent.is_none() {
        size("num_query_groups", args.kv_heads(), model.kv_heads);
        size("kv_channels", args.count("kv_channels"), model.head_dim);
    }
    let words = args.count("vocab_size").max(Some(model.vocab));
    size("vocab_size", words, model.vocab);

    let mut setting = |names: &[&str], stated: Option<f64>| {
        if let Some((trained, stated)) = number(args, names).zip(stated)
            && trained != stated
        {
            let name = names[0];
            notes.push(format!(
                "it was trained with {name} {trained}, and the config says {stated}"
            ));
        }
    };
    setting(&["rotary_base"], config.rope("rope_theta").as_f64());
    let epsilon = config.json["rms_norm_eps"].as_f64();
    setting(&["layernorm_epsilon", "norm_epsilon"], epsilon);
    let top_k = model.experts.map(|experts| experts.top_k.into());
    setting(&["moe_router_topk"], top_k);
}

fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::None,
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => match number.as_i64() {
            Some(whole) => Value::Int(whole),
            None => Value::Float(number.as_f64().unwrap_or_default()),
        },
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => Value::list(items.iter().map(from_json)),
        Json::Object(pairs) => Value::dict(pairs.iter().map(|(key, one)| (&**key, from_json(one)))),
    }
}

/// The arguments that describe a config's model.
pub(super) fn args_from(config: &AnyConfig, for_mindspeed: bool) -> Result<Args> {
    let (known, family) = require(config)?;
    let (model, json) = (known.model().architecture(), &config.json);
    if model.biases.attention_output != model.biases.mlp {
        return Err(Error::options(
            "Megatron's add_bias_linear gives a bias to both the attention's output and the MLP, and this config to \
             only one",
        ));
    }
    let activation = json["hidden_act"].as_str().unwrap_or("silu");
    if config.is_quantised() || activation != "silu" {
        return Err(Error::options(
            "Megatron's forms hold unquantised weights of a SwiGLU model, and this config has a quantization_config \
             or another hidden_act",
        ));
    }
    let mut args = Value::empty_dict();
    let mut add = |more: Json| {
        let pairs = more.as_object().into_iter().flatten();
        for (key, value) in pairs.filter(|(_, value)| !value.is_null()) {
            args.set(key, from_json(value));
        }
    };
    if for_mindspeed {
        add(json.clone());
        add(json!({"model_type_hf": family.mindspeed}));
    }
    let is_llama3 = config.rope("rope_type") == "llama3";
    add(json!({
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.mlp_width,
        "num_attention_heads": model.heads,
        "group_query_attention": model.kv_heads != model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "vocab_size": model.vocab,
        "max_position_embeddings": json["max_position_embeddings"],
        "position_embedding_type": "rope",
        "rotary_base": config.rope("rope_theta").as_f64().map(|base| base as u64),
        "use_rope_scaling": is_llama3,
        "rope_scaling_factor": config.rope("factor").as_f64().filter(|_| is_llama3),
        "normalization": "RMSNorm",
        "layernorm_epsilon": json["rms_norm_eps"],
        "norm_epsilon": json["rms_norm_eps"],
        "swiglu": true,
        "add_bias_linear": model.biases.mlp,
        "add_qkv_bias": model.biases.qkv,
        "qk_layernorm": model.qk_norm != QkNorm::None || model.latent.is_some(),
        "untie_embeddings_and_output_weights": !model.tied_embeddings,
    }));
    if let Some(experts) = model.experts {
        let routed =
            Vec::from_iter((0..model.layers).map(|layer| u32::from(known.has_experts(layer))));
        let is_biased = family.routing == Routing::Sigmoid;
        add(json!({
            "num_experts": experts.routed,
            "moe_router_topk": experts.top_k,
            "moe_ffn_hidden_size": experts.width,
            "moe_layer_freq": if routed.contains(&0) { json!(routed) } else { json!(1) },
            "moe_shared_expert_intermediate_size": Some(experts.shared_width).filter(|&width| width > 0),
            "moe_shared_expert_gate": experts.shared_gate,
            "moe_router_pre_softmax": family.routing == Routing::SoftmaxOfAll && json["norm_topk_prob"] != true,
            "moe_router_score_function": if is_biased { "sigmoid" } else { "softmax" },
            "moe_router_enable_expert_bias": is_biased,
            "moe_router_num_groups": json["n_group"],
            "moe_router_group_topk": json["topk_group"],
            "moe_router_topk_scaling_factor": json["routed_scaling_factor"],
        }));
    }
    if let Some(latent) = model.latent {
        let is_yarn = config.rope("rope_type") == "yarn" || config.rope("type") == "yarn";
        add(json!({
            "multi_latent_attention": true,
            "q_lora_rank": latent.q_rank,
            "kv_lora_rank": latent.kv_rank,
            "qk_head_dim": model.head_dim,
            "qk_pos_emb_head_dim": latent.rope_dim,
            "v_head_dim": latent.value_dim,
            "rope_type": if is_yarn { "yarn" } else { "rope" },
            "rotary_scaling_factor": config.rope("factor"),
            "mscale": config.rope("mscale"),
            "mscale_all_dim": config.rope("mscale_all_dim"),
        }));
    }
    Ok(Args(args))
}
