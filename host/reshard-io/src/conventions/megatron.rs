//! Megatron's names for a whole model, to and from Hugging Face's.

use super::mapping::Fused::{Groups, Rows};
use super::mapping::{Mapping, Rule};
use super::{Config, hugging_face};
use crate::error::Result;
use crate::megatron::Args;
use crate::megatron::names::{LAYERS, in_layer, numbered};
use crate::view::{View, Views};

pub(super) const FAMILIES: [&str; 10] = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen2_moe",
    "qwen3_moe",
    "mixtral",
    "deepseek_v2",
    "deepseek_v3",
    "kimi_k2",
];

#[rustfmt::skip]
const OUTSIDE_LAYERS: [Rule; 3] = [
    ("embedding.word_embeddings", &["model.embed_tokens"], Rows),
    ("decoder.final_layernorm", &["model.norm"], Rows),
    ("output_layer", &["lm_head"], Rows),
];

#[rustfmt::skip]
const IN_LAYERS: [Rule; 10] = [
    ("input_layernorm", &["input_layernorm"], Rows),
    ("pre_mlp_layernorm", &["post_attention_layernorm"], Rows),
    ("self_attention.linear_proj", &["self_attn.o_proj"], Rows),
    ("mlp.linear_fc1", &["mlp.gate_proj", "mlp.up_proj"], Rows),
    ("mlp.linear_fc2", &["mlp.down_proj"], Rows),
    ("mlp.router", &["mlp.gate"], Rows),
    ("mlp.router.expert_bias", &["mlp.gate.e_score_correction_bias"], Rows),
    ("mlp.experts.{}.linear_fc1", &["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"], Rows),
    ("mlp.experts.{}.linear_fc2", &["mlp.experts.{}.down_proj"], Rows),
    ("mlp.shared_experts.gate_weight", &["mlp.shared_expert_gate.weight"], Rows),
];

#[rustfmt::skip]
const ATTENTION: [Rule; 3] = [
    ("self_attention.linear_qkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], Groups),
    ("self_attention.q_layernorm", &["self_attn.q_norm"], Rows),
    ("self_attention.k_layernorm", &["self_attn.k_norm"], Rows),
];

#[rustfmt::skip]
const LATENT_ATTENTION: [Rule; 7] = [
    ("self_attention.linear_q_proj", &["self_attn.q_proj"], Rows),
    ("self_attention.linear_q_down_proj", &["self_attn.q_a_proj"], Rows),
    ("self_attention.q_layernorm", &["self_attn.q_a_layernorm"], Rows),
    ("self_attention.linear_q_up_proj", &["self_attn.q_b_proj"], Rows),
    ("self_attention.linear_kv_down_proj", &["self_attn.kv_a_proj_with_mqa"], Rows),
    ("self_attention.kv_layernorm", &["self_attn.kv_a_layernorm"], Rows),
    ("self_attention.linear_kv_up_proj", &["self_attn.kv_b_proj"], Rows),
];

#[rustfmt::skip]
const SHARED_EXPERTS: [Rule; 2] = [
    ("mlp.shared_experts.linear_fc1", &["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"], Rows),
    ("mlp.shared_experts.linear_fc2", &["mlp.shared_experts.down_proj"], Rows),
];

/// Qwen 2 has one, behind a gate.
#[rustfmt::skip]
const SHARED_EXPERT: [Rule; 2] = [
    ("mlp.shared_experts.linear_fc1", &["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"], Rows),
    ("mlp.shared_experts.linear_fc2", &["mlp.shared_expert.down_proj"], Rows),
];

fn mapped(config: &Config, apply: impl FnOnce(&Mapping<'_>) -> Views) -> Result<Views> {
    let model = config.require(&FAMILIES, "Megatron's")?;
    let attention = if model.latent.is_some() {
        &LATENT_ATTENTION[..]
    } else {
        &ATTENTION
    };
    let shared = if model.experts.is_some_and(|experts| experts.shared_gate) {
        &SHARED_EXPERT
    } else {
        &SHARED_EXPERTS
    };
    let in_layers = [&IN_LAYERS, attention, shared].concat();
    Ok(apply(&Mapping {
        layers: LAYERS,
        outside_layers: &OUTSIDE_LAYERS,
        in_layers: &in_layers,
        model,
    }))
}

pub(super) fn to_hf(whole: Views, config: &Config, faults: &mut Vec<String>) -> Result<Views> {
    mapped(config, |mapping| {
        let mut plain = mapping.to_hf(whole, faults);
        let words = u64::from(mapping.model.vocab);
        for name in [hugging_face::EMBEDDING, hugging_face::HEAD] {
            let unpadded = plain
                .get(name)
                .and_then(|padded| padded.slice(0, 0..words).ok());
            plain.extend(unpadded.map(|view| (name.into(), view)));
        }
        plain
    })
}

pub(super) fn from_hf(plain: Views, config: &Config, faults: &mut Vec<String>) -> Result<Views> {
    mapped(config, |mapping| mapping.to_trainer(plain, faults))
}

fn layers_with(whole: &Views, part: &str) -> Vec<u32> {
    whole
        .keys()
        .filter_map(|name| numbered(name, LAYERS))
        .filter(|found| found.1 == part)
        .map(|found| found.0)
        .collect()
}

/// MindSpeed-LLM's latent attention fuses the two down projections as `linear_qkv`, and with
/// `mla_mm_split` parts each head's rows of the up projections. This undoes both.
pub(super) fn from_mindspeed_latent(whole: &mut Views, args: &Args) -> Result<(), String> {
    for layer in layers_with(whole, "self_attention.kv_layernorm.weight") {
        let name = |module: &str| in_layer(layer, &format!("self_attention.{module}.weight"));
        if let Some(fused) = whole.remove(&name("linear_qkv")) {
            let rope = args
                .count("qk_pos_emb_head_dim")
                .or(args.count("qk_rope_head_dim"));
            let (queries, rows) = match (whole.get(&name("q_layernorm")), rope) {
                (Some(norm), _) => ("linear_q_down_proj", norm.rows()),
                (None, Some(rope)) => (
                    "linear_q_proj",
                    fused
                        .rows()
                        .saturating_sub(whole[&name("kv_layernorm")].rows() + u64::from(rope)),
                ),
                (None, None) => return Err("its args lack qk_pos_emb_head_dim".into()),
            };
            whole.insert(name(queries), fused.slice(0, 0..rows)?);
            whole.insert(
                name("linear_kv_down_proj"),
                fused.slice(0, rows..fused.rows())?,
            );
        }
        for (joined, parts) in [
            ("linear_q_up_proj", ["linear_qk_nope", "linear_qk_rope"]),
            ("linear_kv_up_proj", ["linear_kv_nope", "linear_v"]),
        ] {
            if parts.iter().all(|part| whole.contains_key(&name(part))) {
                let heads = args
                    .count("num_attention_heads")
                    .filter(|&heads| heads <= 1 << 16);
                let heads = u64::from(heads.ok_or("its args lack num_attention_heads")?);
                let parts =
                    Vec::from_iter(parts.iter().filter_map(|part| whole.remove(&name(part))));
                let rows = (0..heads)
                    .flat_map(|head| parts.iter().map(move |part| part.part(0, head, heads)));
                whole.insert(
                    name(joined),
                    View::concat(&rows.collect::<Result<Vec<_>, _>>()?)?,
                );
            }
        }
    }
    Ok(())
}

/// Fuses the down projections for MindSpeed-LLM.
pub(crate) fn to_mindspeed_latent(whole: &mut Views) -> Result<(), String> {
    for layer in layers_with(whole, "self_attention.linear_kv_down_proj.weight") {
        let name = |module: &str| in_layer(layer, &format!("self_attention.{module}.weight"));
        let parts = ["linear_q_proj", "linear_q_down_proj", "linear_kv_down_proj"]
            .iter()
            .filter_map(|module| whole.remove(&name(module)));
        let fused = View::concat(&Vec::from_iter(parts))?;
        whole.insert(name("linear_qkv"), fused);
    }
    Ok(())
}
