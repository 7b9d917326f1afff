//! A Hugging Face config for a Megatron checkpoint that comes without one.

use serde_json::{Map, Value as Json, json};

use super::Config;
use super::arguments::{is_on, number};
use crate::error::{Error, Result};
use crate::formats::torch_tensor::TorchType;
use crate::megatron::Args;
use crate::megatron::names::{self, EMBEDDING, HEAD, LAYERS};
use crate::pickle::Value;
use crate::view::Views;

fn to_json(value: &Value) -> Option<Json> {
    match value {
        Value::Bool(flag) => Some((*flag).into()),
        Value::Int(number) => Some((*number).into()),
        Value::Float(number) => Some((*number).into()),
        Value::Text(text) => Some((**text).into()),
        _ if value.is_sequence() => value
            .items()
            .iter()
            .map(to_json)
            .collect::<Option<Vec<_>>>()
            .map(Json::from),
        _ if value.is_dict() => value
            .named()
            .map(|(key, value)| Some((key.into(), to_json(value)?)))
            .collect::<Option<Map<_, _>>>()
            .map(Json::from),
        _ => None,
    }
}

/// The keys of a config that MindSpeed-LLM's converter copies into its arguments.
const COPIED: [&str; 27] = [
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "rope_interleave",
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
    "layer_types",
    "num_experts_per_tok",
    "norm_topk_prob",
    "n_group",
    "topk_group",
    "topk_method",
    "scoring_func",
    "routed_scaling_factor",
    "router_aux_loss_coef",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "num_nextn_predict_layers",
    "initializer_range",
    "attention_dropout",
    "hidden_act",
    "use_cache",
    "rms_norm_eps",
];

/// The config of a whole model. Its tensors give the family and most sizes, and the arguments the rest.
pub(super) fn config_from(args: &Args, whole: &Views, notes: &mut Vec<String>) -> Result<Config> {
    let lacks = |what: &str| {
        Error::options(format!(
            "the checkpoint has no config.json, and no {what} to make one from; give the model's config"
        ))
    };
    let heads = args
        .count("num_attention_heads")
        .ok_or_else(|| lacks("num_attention_heads among its arguments"))?;
    let embedding = whole
        .get(EMBEDDING)
        .filter(|view| view.shape.len() == 2)
        .ok_or_else(|| lacks("embedding"))?;
    let shape = |part: &str| {
        whole
            .iter()
            .find(|(name, _)| names::numbered(name, LAYERS).is_some_and(|found| found.1 == part))
            .map(|(_, view)| view.shape)
    };
    let size = |part: &str, dim: usize| shape(part).and_then(|shape| shape.get(dim).copied());
    let has = |part: &str| shape(part).is_some();
    let (layers, experts) = (names::count_layers(whole), names::count_experts(whole));
    let (qk_norm, qkv_bias) = (
        has("self_attention.q_layernorm.weight"),
        has("self_attention.linear_qkv.bias"),
    );
    let (all_biases, kv_rank) = (
        has("self_attention.linear_proj.bias"),
        size("self_attention.kv_layernorm.weight", 0),
    );
    let window = args
        .get("window_size")
        .at(0)
        .count()
        .map(|before| before + 1);
    let (family, class) = match (kv_rank.is_some(), experts > 0) {
        (true, _) if has("mlp.router.expert_bias") => ("deepseek_v3", "DeepseekV3"),
        (true, _) => ("deepseek_v2", "DeepseekV2"),
        (_, true) if qk_norm => ("qwen3_moe", "Qwen3Moe"),
        (_, true) if qkv_bias || has("mlp.shared_experts.gate_weight") => ("qwen2_moe", "Qwen2Moe"),
        (_, true) => ("mixtral", "Mixtral"),
        _ if qk_norm => ("qwen3", "Qwen3"),
        _ if qkv_bias && !all_biases => ("qwen2", "Qwen2"),
        _ if window.is_some() || args.get("model_type").text() == Some("mistral") => {
            ("mistral", "Mistral")
        }
        _ => ("llama", "Llama"),
    };
    let words = args
        .count("vocab_size")
        .map(u64::from)
        .filter(|&words| words <= embedding.rows());
    if words.is_none() {
        notes.push("its arguments do not give the vocabulary's size, so the padding was kept; give the model's config to drop it".into());
    }
    let expert_width = size("mlp.experts.0.linear_fc2.weight", 1);
    let dense_width = size("mlp.linear_fc2.weight", 1).or(args
        .count("ffn_hidden_size")
        .or(args.count("intermediate_size"))
        .map(u64::from));
    let mut config = json!({
        "architectures": [format!("{class}ForCausalLM")],
        "model_type": family,
        "dtype": TorchType::of(embedding.dtype, false).map(|kind| kind.name),
        "num_hidden_layers": layers,
        "hidden_size": embedding.shape[1],
        "intermediate_size": if family == "mixtral" { expert_width } else { dense_width.or(expert_width) },
        "num_attention_heads": heads,
        "num_key_value_heads": if kv_rank.is_some() { Some(heads) } else { args.kv_heads() },
        "head_dim": size("self_attention.linear_proj.weight", 1).filter(|_| kv_rank.is_none()).map(|width| width / u64::from(heads)),
        "vocab_size": words.unwrap_or(embedding.rows()),
        "tie_word_embeddings": !whole.contains_key(HEAD),
        "attention_bias": all_biases,
        "mlp_bias": has("mlp.linear_fc2.bias"),
        "hidden_act": "silu",
        "max_position_embeddings": args.count("max_position_embeddings"),
        "rms_norm_eps": number(args, &["layernorm_epsilon", "norm_epsilon"]).unwrap_or(1e-5),
        "rope_theta": number(args, &["rotary_base"]),
        "rope_scaling": rope_scaling(args, kv_rank.is_some()),
        "sliding_window": window,
    });
    let mut add = |more: Json| {
        config
            .as_object_mut()
            .into_iter()
            .for_each(|config| config.extend(more.as_object().cloned().unwrap_or_default()))
    };
    let mut faults = Vec::new();
    if window.is_some() && !["mistral", "mixtral"].contains(&family) {
        faults.push("window_size");
    }
    if experts > 0 {
        let routed =
            std::collections::BTreeSet::from_iter(names::experts(whole).map(|(layer, _)| layer));
        let shared = size("mlp.shared_experts.linear_fc2.weight", 1);
        let is_sigmoid = args.get("moe_router_score_function").text() == Some("sigmoid");
        let normalises = is_sigmoid || !args.is_set("moe_router_pre_softmax");
        add(
            json!({"num_experts_per_tok": args.count("moe_router_topk").unwrap_or(2), "norm_topk_prob": normalises}),
        );
        add(match family {
            "mixtral" => json!({"num_local_experts": experts}),
            "qwen2_moe" | "qwen3_moe" => json!({
                "num_experts": experts,
                "moe_intermediate_size": expert_width,
                "shared_expert_intermediate_size": shared,
                "qkv_bias": qkv_bias,
                "decoder_sparse_step": 1,
                "mlp_only_layers": Vec::from_iter((0..layers).filter(|layer| !routed.contains(layer))),
            }),
            _ => json!({
                "n_routed_experts": experts,
                "moe_intermediate_size": expert_width,
                "n_shared_experts": shared.unwrap_or(0).checked_div(expert_width.unwrap_or(0)),
                "first_k_dense_replace": routed.first(),
                "n_group": args.count("moe_router_num_groups").unwrap_or(1),
                "topk_group": args.count("moe_router_group_topk").unwrap_or(1),
                "routed_scaling_factor": number(args, &["moe_router_topk_scaling_factor"]).unwrap_or(1.0),
                "num_nextn_predict_layers": 0,
            }),
        });
        let stated = args.get("moe_router_score_function").text();
        faults.extend(
            (stated.is_some() && is_sigmoid != (family == "deepseek_v3"))
                .then_some("moe_router_score_function"),
        );
        faults.extend((family == "mixtral" && !normalises).then_some("moe_router_pre_softmax"));
        let of_deepseek = ["moe_router_topk_scaling_factor", "moe_router_group_topk"].into_iter();
        faults.extend(of_deepseek.filter(|name| {
            kv_rank.is_none() && is_on(args.get(name)) && args.get(name).number() != Some(1.0)
        }));
    }
    if let Some(kv_rank) = kv_rank {
        let per_head = |part, dim| size(part, dim).map(|rows| rows / u64::from(heads));
        let value = per_head("self_attention.linear_proj.weight", 1);
        add(json!({
            "kv_lora_rank": kv_rank,
            "v_head_dim": value,
            "qk_nope_head_dim": per_head("self_attention.linear_kv_up_proj.weight", 0).zip(value).map(|(both, value)| both.saturating_sub(value)),
            "qk_rope_head_dim": size("self_attention.linear_kv_down_proj.weight", 0).map(|rows| rows.saturating_sub(kv_rank)),
        }));
        if experts == 0 {
            add(json!({"first_k_dense_replace": layers}));
        }
    }
    if let Some(name) = faults.first() {
        return Err(Error::options(format!(
            "its setting {name} is {}, which a {family} config cannot express",
            args.get(name)
        )));
    }
    if args.count("num_hidden_layers").is_some() {
        add(Json::Object(
            COPIED
                .iter()
                .filter_map(|key| Some(((*key).into(), to_json(args.get(key))?)))
                .collect(),
        ));
    }
    let config_map = config.as_object_mut().expect("an object");
    // An absent key has the family's default, which is wrong where None means "has none".
    config_map
        .retain(|key, value| !value.is_null() || (key == "sliding_window" && family == "mistral"));
    if kv_rank.is_some() {
        config_map.insert(
            "q_lora_rank".into(),
            size("self_attention.q_layernorm.weight", 0).into(),
        );
    }
    if !config_map.contains_key("rope_theta") && !config_map.contains_key("rope_parameters") {
        notes.push("its arguments do not give the rotary base, so the config has 10000; if the model's rope_theta is another, give its config".into());
        config_map.insert("rope_theta".into(), 10_000.0.into());
    }
    notes.push(format!(
        "its config was made from the trainer's arguments, as a {family} model; it has no tokenizer"
    ));
    Config::new(config, "the config made from the trainer's arguments", true)
}

fn rope_scaling(args: &Args, is_latent: bool) -> Json {
    let stated = |names: &[&str], usual: f64| number(args, names).unwrap_or(usual);
    let kind = args.get("rope_scaling_type").text();
    let factor = stated(&["rotary_scaling_factor", "rope_scaling_factor"], 1.0);
    let is_yarn = args.get("position_embedding_type").text() == Some("yarn")
        || (is_latent && args.get("rope_type").text() != Some("rope"));
    if args.is_set("use_rope_scaling") || kind == Some("llama3") {
        json!({
            "rope_type": "llama3",
            "factor": stated(&["rope_scaling_factor"], 8.0),
            "low_freq_factor": stated(&["low_freq_factor"], 1.0),
            "high_freq_factor": stated(&["high_freq_factor"], 4.0),
            "original_max_position_embeddings": args.count("original_max_position_embeddings").unwrap_or(8192),
        })
    } else if kind == Some("yarn") || (is_yarn && factor > 1.0) {
        let positions = [
            "yarn_original_max_position_embeddings",
            "rope_scaling_original_max_position_embeddings",
            "original_max_position_embeddings",
        ];
        json!({
            "rope_type": "yarn",
            "factor": if kind.is_some() { stated(&["rope_scaling_factor"], factor) } else { factor },
            "original_max_position_embeddings": stated(&positions, 4096.0) as u64,
            "beta_fast": stated(&["yarn_beta_fast", "beta_fast", "rope_scaling_beta_fast"], 32.0),
            "beta_slow": stated(&["yarn_beta_slow", "beta_slow", "rope_scaling_beta_slow"], 1.0),
            "mscale": stated(&["rope_scaling_mscale", "mscale"], 1.0),
            "mscale_all_dim": stated(&["rope_scaling_mscale_all_dim", "mscale_all_dim"], 0.0),
        })
    } else {
        Json::Null
    }
}
