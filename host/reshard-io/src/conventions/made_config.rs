//! A Hugging Face config for a Megatron checkpoint that comes without one.

use serde_json::{Map, Value as Json, json};
use shardwright_families::{AnyConfig, ModelConfig, Routing};
use shardwright_reshard_math::Dims;

use super::arguments::{is_on, number};
use crate::error::{Error, Result};
use crate::megatron::Args;
use crate::megatron::names::{self, EMBEDDING, HEAD, LAYERS};
use crate::pickle::Value;
use crate::torch::type_name;
use crate::view::{View, Views};

fn to_json(value: &Value) -> Option<Json> {
    match value {
        Value::Bool(flag) => Some((*flag).into()),
        Value::Int(number) => Some((*number).into()),
        Value::Float(number) => Some((*number).into()),
        Value::Text(text) => Some((**text).into()),
        _ if value.is_sequence() => value.items().iter().map(to_json).collect(),
        _ if value.is_dict() => {
            let pair = |(key, value)| Some((key, to_json(value)?));
            value.named().map(pair).collect()
        }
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
pub(super) fn config_from(
    args: &Args,
    whole: &Views,
    notes: &mut Vec<String>,
) -> Result<AnyConfig> {
    let lacks = |what: &str| Error::no_config(format!("and no {what} to make one from"));
    let heads = args.count("num_attention_heads");
    let heads = heads.ok_or_else(|| lacks("num_attention_heads among its arguments"))?;
    let embedding = whole.get(EMBEDDING).filter(|view| view.shape.len() == 2);
    let embedding = embedding.ok_or_else(|| lacks("embedding"))?;
    let model = Trained { args, whole, heads };
    let family = model.family();
    let record = ModelConfig::megatron_model(family).expect("one of the mapped families");
    if let Some(name) = model.setting_beyond(family, record.routing) {
        return Err(Error::options(format!(
            "its setting {name} is {}, which a {family} config cannot express",
            args.get(name)
        )));
    }

    let parts = [
        json!({"architectures": [format!("{}ForCausalLM", record.class)], "model_type": family}),
        model.common_keys(family, embedding, notes),
        model.expert_keys(family),
        model.latent_keys(),
        copied_keys(args),
    ];
    let objects = parts.iter().filter_map(Json::as_object);
    let mut config: Map<_, _> = objects.flat_map(Map::clone).collect();
    // An absent key has the family's default, which is wrong where None means "has none".
    config
        .retain(|key, value| !value.is_null() || (key == "sliding_window" && family == "mistral"));
    if model.kv_rank().is_some() {
        let q_rank = model.size("self_attention.q_layernorm.weight", 0);
        config.insert("q_lora_rank".into(), q_rank.into());
    }
    if !config.contains_key("rope_theta") && !config.contains_key("rope_parameters") {
        notes.push("its arguments do not give the rotary base, so the config has 10000; if the model's rope_theta is \
            another, give its config".into());
        config.insert("rope_theta".into(), 10_000.0.into());
    }
    notes.push(format!(
        "its config was made from the trainer's arguments, as a {family} model; it has no tokenizer"
    ));
    let place = "the config made from the trainer's arguments";
    Ok(AnyConfig::new(config.into(), place)?)
}

/// What a checkpoint shows of its model.
struct Trained<'a> {
    args: &'a Args,
    whole: &'a Views,
    heads: u32,
}

impl Trained<'_> {
    /// The shape of `part` in the first layer that has it.
    fn shape(&self, part: &str) -> Option<Dims> {
        let is_part = |name| names::numbered(name, LAYERS).is_some_and(|found| found.1 == part);
        let (_, view) = self.whole.iter().find(|(name, _)| is_part(name))?;
        Some(view.shape)
    }

    fn size(&self, part: &str, dim: usize) -> Option<u64> {
        self.shape(part)?.get(dim).copied()
    }

    fn size_per_head(&self, part: &str, dim: usize) -> Option<u64> {
        Some(self.size(part, dim)? / u64::from(self.heads))
    }

    fn has(&self, part: &str) -> bool {
        self.shape(part).is_some()
    }

    /// `None` without latent attention.
    fn kv_rank(&self) -> Option<u64> {
        self.size("self_attention.kv_layernorm.weight", 0)
    }

    fn expert_width(&self) -> Option<u64> {
        self.size("mlp.experts.0.linear_fc2.weight", 1)
    }

    /// Megatron's window does not count the token itself.
    fn window(&self) -> Option<u64> {
        Some(self.args.get("window_size").at(0).count()? + 1)
    }

    fn routes_by_sigmoid(&self) -> bool {
        self.args.get("moe_router_score_function").text() == Some("sigmoid")
    }

    fn normalises_routing(&self) -> bool {
        self.routes_by_sigmoid() || !self.args.is_set("moe_router_pre_softmax")
    }

    /// The `model_type` that has these tensors.
    fn family(&self) -> &'static str {
        let qk_norm = self.has("self_attention.q_layernorm.weight");
        let qkv_bias = self.has("self_attention.linear_qkv.bias");
        let is_mistral =
            self.window().is_some() || self.args.get("model_type").text() == Some("mistral");
        let has_experts = names::count_experts(self.whole) > 0;
        match (self.kv_rank().is_some(), has_experts) {
            (true, _) if self.has("mlp.router.expert_bias") => "deepseek_v3",
            (true, _) => "deepseek_v2",
            (_, true) if qk_norm => "qwen3_moe",
            (_, true) if qkv_bias || self.has("mlp.shared_experts.gate_weight") => "qwen2_moe",
            (_, true) => "mixtral",
            _ if qk_norm => "qwen3",
            _ if qkv_bias && !self.has("self_attention.linear_proj.bias") => "qwen2",
            _ if is_mistral => "mistral",
            _ => "llama",
        }
    }

    /// The first argument whose value a config of `family` cannot express.
    fn setting_beyond(&self, family: &str, routing: Routing) -> Option<&'static str> {
        if self.window().is_some() && !["mistral", "mixtral"].contains(&family) {
            return Some("window_size");
        }
        if names::count_experts(self.whole) == 0 {
            return None;
        }
        let states_scoring = self.args.get("moe_router_score_function").text().is_some();
        if states_scoring && self.routes_by_sigmoid() != (routing == Routing::Sigmoid) {
            return Some("moe_router_score_function");
        }
        if routing == Routing::SoftmaxOfChosen && !self.normalises_routing() {
            return Some("moe_router_pre_softmax");
        }
        let is_used =
            |name| is_on(self.args.get(name)) && self.args.get(name).number() != Some(1.0);
        let only_deepseek_has = ["moe_router_topk_scaling_factor", "moe_router_group_topk"];
        only_deepseek_has
            .into_iter()
            .find(|name| self.kv_rank().is_none() && is_used(name))
    }

    fn common_keys(&self, family: &str, embedding: &View, notes: &mut Vec<String>) -> Json {
        let args = self.args;
        let words = args.count("vocab_size").map(u64::from);
        let words = words.filter(|&words| words <= embedding.rows());
        if words.is_none() {
            notes.push("its arguments do not give the vocabulary's size, so the padding was kept; give the model's \
                config to drop it".into());
        }
        let stated_width = args.count("ffn_hidden_size");
        let stated_width = stated_width
            .or(args.count("intermediate_size"))
            .map(u64::from);
        let dense_width = self.size("mlp.linear_fc2.weight", 1).or(stated_width);
        let is_latent = self.kv_rank().is_some();
        json!({
            "dtype": type_name(embedding.dtype),
            "num_hidden_layers": names::count_layers(self.whole),
            "hidden_size": embedding.shape[1],
            "intermediate_size": dense_width.filter(|_| family != "mixtral").or(self.expert_width()),
            "num_attention_heads": self.heads,
            "num_key_value_heads": if is_latent { Some(self.heads) } else { args.kv_heads() },
            "head_dim": self.size_per_head("self_attention.linear_proj.weight", 1).filter(|_| !is_latent),
            "vocab_size": words.unwrap_or(embedding.rows()),
            "tie_word_embeddings": !self.whole.contains_key(HEAD),
            "attention_bias": self.has("self_attention.linear_proj.bias"),
            "mlp_bias": self.has("mlp.linear_fc2.bias"),
            "hidden_act": "silu",
            "max_position_embeddings": args.count("max_position_embeddings"),
            "rms_norm_eps": number(args, &["layernorm_epsilon", "norm_epsilon"]).unwrap_or(1e-5),
            "rope_theta": number(args, &["rotary_base"]),
            "rope_scaling": rope_scaling(args, is_latent),
            "sliding_window": self.window(),
        })
    }

    fn expert_keys(&self, family: &str) -> Json {
        let args = self.args;
        let layers = names::count_layers(self.whole);
        let experts = names::count_experts(self.whole);
        if experts == 0 {
            return json!({"first_k_dense_replace": self.kv_rank().map(|_| layers)});
        }
        let routed = names::layers_with_experts(self.whole);
        let width = self.expert_width();
        let shared_width = self.size("mlp.shared_experts.linear_fc2.weight", 1);
        let mut keys = match family {
            "mixtral" => json!({"num_local_experts": experts}),
            "qwen2_moe" | "qwen3_moe" => json!({
                "num_experts": experts,
                "moe_intermediate_size": width,
                "shared_expert_intermediate_size": shared_width,
                "qkv_bias": self.has("self_attention.linear_qkv.bias"),
                "decoder_sparse_step": 1,
                "mlp_only_layers": Vec::from_iter((0..layers).filter(|layer| !routed.contains(layer))),
            }),
            _ => json!({
                "n_routed_experts": experts,
                "moe_intermediate_size": width,
                "n_shared_experts": shared_width.unwrap_or(0).checked_div(width.unwrap_or(0)),
                "first_k_dense_replace": routed.first(),
                "n_group": args.count("moe_router_num_groups").unwrap_or(1),
                "topk_group": args.count("moe_router_group_topk").unwrap_or(1),
                "routed_scaling_factor": number(args, &["moe_router_topk_scaling_factor"]).unwrap_or(1.0),
                "num_nextn_predict_layers": 0,
            }),
        };
        keys["num_experts_per_tok"] = args.count("moe_router_topk").unwrap_or(2).into();
        keys["norm_topk_prob"] = self.normalises_routing().into();
        keys
    }

    fn latent_keys(&self) -> Json {
        let Some(kv_rank) = self.kv_rank() else {
            return Json::Null;
        };
        let value = self.size_per_head("self_attention.linear_proj.weight", 1);
        let key_and_value = self.size_per_head("self_attention.linear_kv_up_proj.weight", 0);
        let down_rows = self.size("self_attention.linear_kv_down_proj.weight", 0);
        json!({
            "kv_lora_rank": kv_rank,
            "v_head_dim": value,
            "qk_nope_head_dim": key_and_value.zip(value).map(|(both, value)| both.saturating_sub(value)),
            "qk_rope_head_dim": down_rows.map(|rows| rows.saturating_sub(kv_rank)),
        })
    }
}

/// Those of [`COPIED`], if the arguments hold a config at all.
fn copied_keys(args: &Args) -> Json {
    if args.count("num_hidden_layers").is_none() {
        return Json::Null;
    }
    let copy = |key: &&str| Some((key.to_string(), to_json(args.get(key))?));
    Json::Object(COPIED.iter().filter_map(copy).collect())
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
