//! Megatron's names for a whole model, to and from Hugging Face's.

use shardwright_families::{AnyConfig, MegatronModel, ModelConfig};

use super::mapping::Mapping;
use crate::error::Result;
use crate::megatron::Args;
use crate::megatron::names::{LAYERS, in_layer, numbered};
use crate::view::{View, Views};

/// The config's model, if Megatron's names are mapped for it.
pub(super) fn require(config: &AnyConfig) -> Result<(&ModelConfig, MegatronModel)> {
    let known = super::require_family(config, "Megatron's", |family| {
        ModelConfig::megatron_model(family).is_some()
    })?;
    Ok((
        known,
        ModelConfig::megatron_model(known.model_type()).expect("checked just now"),
    ))
}

fn mapping(known: &ModelConfig) -> Mapping<'_> {
    Mapping {
        names: known.megatron_names().unwrap_or_default(),
        model: known.model().architecture(),
    }
}

pub(super) fn to_hf(whole: Views, config: &AnyConfig, faults: &mut Vec<String>) -> Result<Views> {
    let (known, _) = require(config)?;
    let mut saved = mapping(known).to_saved(whole, faults);
    let words = u64::from(known.model().architecture().vocab);
    for name in [known.embedding_name()]
        .into_iter()
        .chain(known.head_name())
    {
        let unpadded = saved
            .get(&name)
            .and_then(|padded| padded.slice(0, 0..words).ok());
        saved.extend(unpadded.map(|view| (name, view)));
    }
    Ok(saved)
}

pub(super) fn from_hf(saved: Views, config: &AnyConfig, faults: &mut Vec<String>) -> Result<Views> {
    let (known, _) = require(config)?;
    let (beside, own): (Views, Views) = saved
        .into_iter()
        .partition(|(name, _)| known.is_beside_the_decoder(name));
    let (whole, unlinked) = mapping(known).to_wholes(own, faults);
    let placeless = beside.keys().chain(unlinked.keys());
    faults.extend(placeless.map(|name| format!("it has no place for {name:?}")));
    Ok(whole)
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
