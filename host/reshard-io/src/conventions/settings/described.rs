//! The arguments that describe a model to Megatron or MindSpeed-LLM.

use serde_json::{Value as Json, json};
use shardwright_cost_model::QkNorm;
use shardwright_families::{AnyConfig, Arithmetic, Meaning, Scaling, SlidingWindow};

use super::trained::{LATENT_EPSILON, MARK_OF_OLDER_YARN};
use super::{Outline, require};
use crate::error::{Error, Result};
use crate::megatron::{self, Args};
use crate::pickle::Value;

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

/// A null is set too, and says that the model has none.
fn set_all(args: &mut Args, values: Json) {
    for (key, value) in values.as_object().into_iter().flatten() {
        args.set(key, from_json(value));
    }
}

/// Megatron parses some numbers as integers.
fn whole_if_it_is(number: f64) -> Json {
    if number.fract() == 0.0 {
        (number as i64).into()
    } else {
        number.into()
    }
}

/// Sets those that say which tensors a config's model has.
pub(super) fn set_sizes(config: &AnyConfig, for_mindspeed: bool, args: &mut Args) -> Result<()> {
    let (known, family) = require(config)?;
    let (model, json) = (known.model().architecture(), &config.json);
    if model.biases.attention_output != model.biases.mlp {
        return Err(Error::options(
            "Megatron's add_bias_linear gives a bias to both the attention's output and the MLP, and this config to \
             only one",
        ));
    }
    if for_mindspeed {
        // As its converter does.
        for (key, value) in json.as_object().into_iter().flatten() {
            if !value.is_null()
                && !args.has(key)
                && config.meaning_of(key, value) == Meaning::Nothing
            {
                args.set(key, from_json(value));
            }
        }
        args.set("model_type_hf", family.mindspeed);
    }
    set_all(
        args,
        json!({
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
            "normalization": "RMSNorm",
            "swiglu": true,
            "add_bias_linear": model.biases.mlp,
            "add_qkv_bias": model.biases.qkv,
            "qk_layernorm": model.qk_norm != QkNorm::None || model.latent.is_some(),
            "untie_embeddings_and_output_weights": !model.tied_embeddings,
        }),
    );
    if !args.has("hidden_dropout") {
        args.set("hidden_dropout", 0.0);
        args.set(
            "attention_dropout",
            json["attention_dropout"].as_f64().unwrap_or(0.0),
        );
    }
    if let Some(experts) = model.experts {
        let routed =
            Vec::from_iter((0..model.layers).map(|layer| u32::from(known.has_experts(layer))));
        let gate = if for_mindspeed {
            "shared_expert_gate"
        } else {
            "moe_shared_expert_gate"
        };
        // MindSpeed-LLM has a word for leading dense layers, which holds whatever slots are empty.
        let counts_dense = for_mindspeed && experts.other_dense_layers == 0;
        set_all(
            args,
            json!({
                "num_experts": experts.routed,
                "moe_ffn_hidden_size": experts.width,
                "moe_layer_freq": if routed.contains(&0) && !counts_dense { json!(routed) } else { json!(1) },
                "first_k_dense_replace": counts_dense.then_some(experts.leading_dense_layers),
                "moe_shared_expert_intermediate_size": Some(experts.shared_width).filter(|&width| width > 0),
                gate: experts.shared_gate,
                "moe_router_enable_expert_bias": family.routing == shardwright_families::Routing::Sigmoid,
            }),
        );
    }
    if let Some(latent) = model.latent {
        set_all(
            args,
            json!({
                "multi_latent_attention": true,
                "q_lora_rank": latent.q_rank,
                "kv_lora_rank": latent.kv_rank,
                "qk_head_dim": model.head_dim,
                "qk_pos_emb_head_dim": latent.rope_dim,
                "v_head_dim": latent.value_dim,
            }),
        );
        if !for_mindspeed && config.arithmetic().and_then(|all| all.epsilon) != Some(LATENT_EPSILON)
        {
            args.set("attention_latent_norm_epsilon", LATENT_EPSILON);
        }
    }
    Ok(())
}

/// Sets the nearest that the trainer has to `wanted`. The caller reads them back to see whether that is it.
pub(super) fn set_arithmetic(
    wanted: &Arithmetic,
    outline: Outline,
    for_mindspeed: bool,
    args: &mut Args,
) {
    let base = wanted
        .rotary_base
        .map(|base| if for_mindspeed { base } else { base.trunc() });
    set_all(
        args,
        json!({
            "layernorm_epsilon": wanted.epsilon,
            "norm_epsilon": wanted.epsilon,
            "rotary_base": base.map(whole_if_it_is),
        }),
    );
    set_scaling(
        wanted.scaling.as_ref().unwrap_or(&Scaling::None),
        outline,
        for_mindspeed,
        args,
    );
    set_window(
        &wanted.window.clone().unwrap_or_default(),
        outline,
        for_mindspeed,
        args,
    );
    let Some(router) = wanted.router else { return };
    if !args.holds_config() {
        megatron::remove_all(
            &mut args.0,
            &[
                "norm_topk_prob",
                "n_group",
                "topk_group",
                "routed_scaling_factor",
            ],
        );
    }
    let balancing = args.get("moe_router_load_balancing_type").text();
    if let Some("softmax_topk" | "group_limited_greedy" | "pai_megatron_aux_loss") = balancing {
        args.set("moe_router_load_balancing_type", "aux_loss");
    }
    set_all(
        args,
        json!({
            "moe_router_topk": wanted.top_k,
            "moe_router_score_function": if router.is_sigmoid { "sigmoid" } else { "softmax" },
            "moe_router_pre_softmax": !router.is_sigmoid && !router.normalises,
            "moe_router_topk_scaling_factor": Some(router.scale).filter(|&scale| scale != 1.0),
            "moe_router_num_groups": router.groups.map(|groups| groups.count),
            "moe_router_group_topk": router.groups.map(|groups| groups.chosen),
        }),
    );
}

fn set_scaling(scaling: &Scaling, outline: Outline, for_mindspeed: bool, args: &mut Args) {
    megatron::remove_all(
        &mut args.0,
        &[
            "rope_scaling_type",
            "rope_type",
            "rotary_scaling_factor",
            MARK_OF_OLDER_YARN,
        ],
    );
    set_all(
        args,
        json!({"use_rope_scaling": false, "rotary_seq_len_interpolation_factor": null}),
    );
    if args.get("position_embedding_type").text() == Some("yarn") {
        args.set("position_embedding_type", "rope");
    }
    if outline.is_latent && !for_mindspeed {
        args.set("rope_type", "rope");
    }
    let values = match *scaling {
        Scaling::None | Scaling::Other(_) => return,
        Scaling::Linear { factor } => json!({"rotary_seq_len_interpolation_factor": factor as u64}),
        Scaling::Llama3 {
            factor,
            low_freq_factor,
            high_freq_factor,
            original_positions,
        } if for_mindspeed => json!({
            "rope_scaling_type": "llama3",
            "rope_scaling_factor": factor,
            "low_freq_factor": low_freq_factor,
            "high_freq_factor": high_freq_factor,
            "original_max_position_embeddings": original_positions as u64,
        }),
        Scaling::Llama3 { factor, .. } => {
            json!({"use_rope_scaling": true, "rope_scaling_factor": factor})
        }
        Scaling::Yarn(yarn) if for_mindspeed => json!({
            "rope_scaling_type": "yarn",
            "rope_scaling_factor": yarn.factor,
            "rope_scaling_original_max_position_embeddings": yarn.original_positions as u64,
            "beta_fast": whole_if_it_is(yarn.beta_fast),
            "beta_slow": whole_if_it_is(yarn.beta_slow),
            "rope_scaling_mscale": yarn.mscale,
            "rope_scaling_mscale_all_dim": yarn.mscale_all_dim,
        }),
        Scaling::Yarn(yarn) if outline.is_latent => json!({
            "rope_type": "yarn",
            "rotary_scaling_factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_positions as u64,
            "mscale": yarn.mscale,
            "mscale_all_dim": yarn.mscale_all_dim,
        }),
        Scaling::Yarn(yarn) => json!({
            "position_embedding_type": "yarn",
            "rotary_scaling_factor": yarn.factor,
            "yarn_original_max_position_embeddings": yarn.original_positions as u64,
            "yarn_beta_fast": yarn.beta_fast,
            "yarn_beta_slow": yarn.beta_slow,
            "yarn_correction_range_round_to_int": yarn.truncate,
            "mscale": yarn.mscale,
            "mscale_all_dim": yarn.mscale_all_dim,
        }),
    };
    set_all(args, values);
}

fn set_window(window: &SlidingWindow, outline: Outline, for_mindspeed: bool, args: &mut Args) {
    megatron::remove_all(
        &mut args.0,
        &["sliding_window", "window_size", "window_attn_skip_freq"],
    );
    if window.tokens == 0 {
        return;
    }
    if for_mindspeed {
        return args.set("sliding_window", window.tokens);
    }
    args.set(
        "window_size",
        Value::tuple([window.tokens - 1, 0].map(Value::from)),
    );
    if window.layers.len() < outline.layers as usize {
        let has_it = |layer| u32::from(window.layers.binary_search(&layer).is_ok()).into();
        args.set(
            "window_attn_skip_freq",
            Value::list((0..outline.layers).map(has_it)),
        );
    }
}
