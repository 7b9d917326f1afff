//! What each key of a config is to a trainer that does not read configs.

use serde_json::Value;

use crate::{AnyConfig, Routing};

/// The keys that the sizes and the [`Arithmetic`](crate::Arithmetic) of a model are read from.
const READ: &str = "
    model_type architectures vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads head_dim attention_bias mlp_bias qkv_bias tie_word_embeddings max_position_embeddings
    rms_norm_eps rope_theta rope_scaling rope_parameters original_max_position_embeddings sliding_window
    use_sliding_window max_window_layers layer_types attention_dropout num_experts num_local_experts n_routed_experts
    num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size n_shared_experts decoder_sparse_step
    mlp_only_layers mlp_layer_types first_k_dense_replace moe_layer_freq n_group topk_group routed_scaling_factor
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim qk_head_dim v_head_dim num_nextn_predict_layers
    num_mtp_layers";

/// Those of the rotary embedding, inside `rope_scaling` or `rope_parameters`. `finetuned` is only a remark.
const ROTARY: &str = "
    rope_type type rope_theta factor low_freq_factor high_freq_factor original_max_position_embeddings beta_fast
    beta_slow truncate mscale mscale_all_dim attention_factor finetuned";

/// Those that leave the logits alone: where the file came from, tokens, generation, kernels, and how to train.
const HARMLESS: &str = "
    transformers_version _name_or_path name_or_path _commit_hash auto_map dtype torch_dtype is_llama_config
    unsloth_version unsloth_fixed transformers.js_config tokenizer_class task_specific_params finetuning_task
    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id
    use_cache return_dict output_attentions output_hidden_states output_router_logits id2label label2id problem_type
    max_length min_length do_sample temperature top_k top_p typical_p num_beams num_beam_groups num_return_sequences
    repetition_penalty length_penalty max_sequence_length model_max_length seq_length tie_encoder_decoder is_decoder
    _attn_implementation _attn_implementation_autoset attn_implementation _flash_attn_2_enabled use_flash_attn
    pretraining_tp ep_size chunk_size_feed_forward gradient_checkpointing
    initializer_range router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux";

fn lists(list: &str, key: &str) -> bool {
    list.split_whitespace().any(|known| known == key)
}

/// What a key means for the model, beyond its sizes and its [`Arithmetic`](crate::Arithmetic).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// Nothing.
    Nothing,
    /// It makes another model than those say, as `hidden_act` may.
    AnotherModel,
    /// That is not known.
    Unknown,
}

impl AnyConfig {
    /// What `value` would mean under `key` in this config, whose family has Megatron's names.
    pub fn meaning_of(&self, key: &str, value: &Value) -> Meaning {
        let routing = self.known.as_ref().and_then(|known| known.family.megatron);
        let routing = routing.map_or(Routing::Dense, |model| model.routing);
        let is_sigmoid = routing == Routing::Sigmoid;
        let is_usual = match key {
            _ if value.is_null() => true,
            "hidden_act" => value == "silu" || value == "swish",
            "partial_rotary_factor" => value.as_f64() == Some(1.0),
            "rope_interleave" => {
                value == true
                    || self
                        .architecture()
                        .is_some_and(|model| model.latent.is_none())
            }
            "is_causal" => value == true,
            "scoring_func" => value == if is_sigmoid { "sigmoid" } else { "softmax" },
            "topk_method" if is_sigmoid => value == "noaux_tc",
            "topk_method" => value == "greedy" || value == "group_limited_greedy",
            // DeepSeek's own code heeds it, and transformers does not.
            "norm_topk_prob" => value == false || routing != Routing::SoftmaxInGroups,
            "quantization_config" => false,
            _ if value == false || lists(READ, key) || lists(HARMLESS, key) => true,
            _ => return Meaning::Unknown,
        };
        if is_usual {
            Meaning::Nothing
        } else {
            Meaning::AnotherModel
        }
    }

    /// Each key that has or may have a meaning. Those inside `rope_scaling` and `rope_parameters` are among them.
    pub fn keys_with_meaning(&self) -> Vec<(&str, &Value, Meaning)> {
        let objects = [
            &self.json,
            &self.json["rope_scaling"],
            &self.json["rope_parameters"],
        ];
        let mut found = Vec::new();
        for (place, object) in objects.into_iter().enumerate() {
            for (key, value) in object.as_object().into_iter().flatten() {
                let meaning = self.meaning_of(key, value);
                if meaning != Meaning::Nothing && !(place > 0 && lists(ROTARY, key)) {
                    found.push((key.as_str(), value, meaning));
                }
            }
        }
        found
    }
}
