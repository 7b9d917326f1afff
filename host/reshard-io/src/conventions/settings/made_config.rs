//! A Hugging Face config for a Megatron checkpoint that comes without one.

use serde_json::{Map, Value as Json, json};
use shardwright_families::{AnyConfig, Arithmetic, ModelConfig, Scaling};
use shardwright_reshard_math::Dims;

use crate::error::{Error, Result};
use crate::megatron::names::{self, EMBEDDING, HEAD, LAYERS};
use crate::megatron::{Args, Grid};
use crate::torch::type_name;
use crate::view::{View, Views};

/// The config of a whole model. Its tensors give the family and most sizes, and the arguments the rest.
pub(super) fn config_from(args: &Args, trained: &Arithmetic, whole: &Views) -> Result<AnyConfig> {
    let embedding = whole.get(EMBEDDING).filter(|view| view.shape.len() == 2);
    let embedding =
        embedding.ok_or_else(|| Error::no_config("and no embedding to make one from"))?;
    let heads = args.count("num_attention_heads");
    // A job with a tokenizer only stores --vocab-size, so that counts only if the rows are what it pads to.
    let step = args.count("make_vocab_size_divisible_by").map(u64::from);
    let step = step.map(|multiple| multiple * u64::from(Grid::of(args).tp));
    let padding = |words: u32| embedding.rows().checked_sub(words.into());
    let words = args
        .words()
        .filter(|&words| padding(words).is_some_and(|rows| step.is_none_or(|step| rows < step)));
    let is_dense = names::count_experts(whole) == 0;
    let needs = [
        ("num_attention_heads", heads.is_some()),
        ("the vocabulary's size", words.is_some()),
        ("the norms' epsilon", trained.epsilon.is_some()),
        ("the rotary base", trained.rotary_base.is_some()),
        ("the rotary scaling", trained.scaling.is_some()),
        ("the sliding window", trained.window.is_some()),
        (
            "how experts are chosen",
            is_dense || (trained.top_k.is_some() && trained.router.is_some()),
        ),
    ];
    let lacked = Vec::from_iter(needs.iter().filter(|need| !need.1).map(|need| need.0));
    let (Some(heads), []) = (heads, &lacked[..]) else {
        let lacked = lacked.join(", ");
        return Err(Error::no_config(format!(
            "and its arguments do not give all that one needs ({lacked})"
        )));
    };
    let model = Trained {
        args,
        trained,
        whole,
        heads,
    };
    let family = model.family();
    let record = ModelConfig::megatron_model(family).expect("one of the mapped families");
    let parts = [
        json!({"architectures": [format!("{}ForCausalLM", record.class)], "model_type": family}),
        model.common_keys(family, embedding),
        model.expert_keys(family),
        model.latent_keys(),
        model.window_keys(family),
    ];
    let objects = parts.iter().filter_map(Json::as_object);
    let mut config: Map<_, _> = objects.flat_map(Map::clone).collect();
    config.retain(|_, value| !value.is_null());
    if model.kv_rank().is_some() {
        // An absent key has the family's default, which is wrong where null means "has none".
        let q_rank = model.size("self_attention.q_layernorm.weight", 0);
        config.insert("q_lora_rank".into(), q_rank.into());
    }
    let place = "the config made from the trainer's arguments";
    Ok(AnyConfig::new(config.into(), place)?)
}

/// What a checkpoint shows of its model.
struct Trained<'a> {
    args: &'a Args,
    trained: &'a Arithmetic,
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

    /// The `model_type` that has these tensors.
    fn family(&self) -> &'static str {
        let qk_norm = self.has("self_attention.q_layernorm.weight");
        let qkv_bias = self.has("self_attention.linear_qkv.bias");
        let is_mistral = self.trained.window.iter().any(|window| window.tokens > 0);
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

    fn window_keys(&self, family: &str) -> Json {
        let Some(window) = self
            .trained
            .window
            .as_ref()
            .filter(|window| window.tokens > 0)
        else {
            return Json::Null;
        };
        if !family.starts_with("qwen") {
            return json!({"sliding_window": window.tokens});
        }
        let kind = |layer| match window.layers.binary_search(&layer) {
            Ok(_) => "sliding_attention",
            Err(_) => "full_attention",
        };
        let kinds = Vec::from_iter((0..names::count_layers(self.whole)).map(kind));
        json!({"sliding_window": window.tokens, "use_sliding_window": true, "layer_types": kinds})
    }

    fn common_keys(&self, family: &str, embedding: &View) -> Json {
        let args = self.args;
        let predictions = names::count_predictions(self.whole);
        let stated_width = args.count("ffn_hidden_size").map(u64::from);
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
            "vocab_size": args.words(),
            "tie_word_embeddings": !self.whole.contains_key(HEAD),
            "attention_bias": self.has("self_attention.linear_proj.bias"),
            "mlp_bias": self.has("mlp.linear_fc2.bias"),
            "hidden_act": "silu",
            "max_position_embeddings": args.count("max_position_embeddings"),
            "rms_norm_eps": self.trained.epsilon,
            "rope_theta": self.trained.rotary_base,
            "rope_scaling": self.trained.scaling.as_ref().map(Scaling::to_json),
            "num_nextn_predict_layers": Some(predictions).filter(|&count| count > 0 || is_latent),
        })
    }

    fn expert_keys(&self, family: &str) -> Json {
        let layers = names::count_layers(self.whole);
        let experts = names::count_experts(self.whole);
        if experts == 0 {
            return json!({"first_k_dense_replace": self.kv_rank().map(|_| layers)});
        }
        let routed = names::layers_with_experts(self.whole);
        let width = self.expert_width();
        let shared_width = self.size("mlp.shared_experts.linear_fc2.weight", 1);
        let router = self.trained.router;
        let groups = router.and_then(|router| router.groups);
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
                "n_group": groups.map_or(1, |groups| groups.count),
                "topk_group": groups.map_or(1, |groups| groups.chosen),
                "routed_scaling_factor": router.map(|router| router.scale),
            }),
        };
        keys["num_experts_per_tok"] = self.trained.top_k.into();
        if family == "deepseek_v2" {
            keys["topk_method"] = groups.map_or("greedy", |_| "group_limited_greedy").into();
        } else if family != "mixtral" {
            keys["norm_topk_prob"] = router.map(|router| router.normalises).into();
        }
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
