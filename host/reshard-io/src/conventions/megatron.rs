//! Megatron's names for a whole model, to and from Hugging Face's.

pub(crate) mod prediction;

use shardwright_families::{AnyConfig, MegatronModel, ModelConfig};

use super::mapping::Mapping;
use crate::error::Result;
use crate::megatron::Args;
use crate::megatron::names::{Layer, in_layers};
use crate::rows::{concat, interleave};
use crate::view::{View, Views};

/// Far above any model.
const MAX_HEADS: u32 = 1 << 16;

/// The up projections of latent attention, and the two parts of each head's rows under `mla_mm_split`.
const SPLIT_PROJECTIONS: [(&str, [&str; 2]); 2] = [
    ("linear_q_up_proj", ["linear_qk_nope", "linear_qk_rope"]),
    ("linear_kv_up_proj", ["linear_kv_nope", "linear_v"]),
];

/// The config's model, if Megatron's names are mapped for it.
pub(super) fn require(config: &AnyConfig) -> Result<(&ModelConfig, MegatronModel)> {
    let is_mapped = |family: &str| ModelConfig::megatron_model(family).is_some();
    let known = super::require_family(config, "Megatron's", is_mapped)?;
    let model = ModelConfig::megatron_model(known.model_type());
    Ok((known, model.expect("checked just now")))
}

fn mapping(known: &ModelConfig) -> Mapping<'_> {
    Mapping {
        names: known.megatron_names().unwrap_or_default(),
        model: known.model().architecture(),
    }
}

pub(super) fn to_hf(
    mut whole: Views,
    config: &AnyConfig,
    faults: &mut Vec<String>,
) -> Result<Views> {
    let (known, _) = require(config)?;
    let mut saved = prediction::take_for_saving(&mut whole, known);
    saved.extend(mapping(known).to_saved(whole, faults));
    let words = u64::from(known.model().architecture().vocab);
    for name in std::iter::once(known.embedding_name()).chain(known.head_name()) {
        if let Some(Ok(unpadded)) = saved.get(&name).map(|view| view.slice(0, 0..words)) {
            saved.insert(name, unpadded);
        }
    }
    Ok(saved)
}

pub(super) fn from_hf(
    mut saved: Views,
    config: &AnyConfig,
    faults: &mut Vec<String>,
) -> Result<Views> {
    let (known, _) = require(config)?;
    let mapping = mapping(known);
    let mut placeless = Views::new();
    let mut map = |saved| {
        let (whole, unlinked) = mapping.to_wholes(saved, faults);
        placeless.extend(unlinked);
        whole
    };
    let mut whole = prediction::take_for_megatron(&mut saved, known, &mut map);
    let (beside, own): (Views, Views) = saved
        .into_iter()
        .partition(|(name, _)| known.is_beside_the_decoder(name));
    whole.extend(map(own));
    let placeless = beside.keys().chain(placeless.keys());
    faults.extend(placeless.map(|name| format!("it has no place for {name:?}")));
    Ok(whole)
}

fn layers_with(whole: &Views, part: &str) -> Vec<Layer> {
    let found = in_layers(whole).filter(|(_, own)| *own == part);
    found.map(|(layer, _)| layer).collect()
}

/// MindSpeed-LLM's latent attention fuses the two down projections as `linear_qkv`, and with
/// `mla_mm_split` parts each head's rows of the up projections. This undoes both.
pub(super) fn from_mindspeed_latent(whole: &mut Views, args: &Args) -> Result<(), String> {
    for layer in layers_with(whole, "self_attention.kv_layernorm.weight") {
        let name = |module: &str| layer.name(&format!("self_attention.{module}.weight"));
        if let Some(fused) = whole.remove(&name("linear_qkv")) {
            let rope = args.count("qk_pos_emb_head_dim");
            let rope = rope.or(args.count("qk_rope_head_dim")).map(u64::from);
            let all = fused.rows();
            let kv_rank = whole[&name("kv_layernorm")].rows();
            let (queries, rows) = match (whole.get(&name("q_layernorm")), rope) {
                (Some(norm), _) => ("linear_q_down_proj", norm.rows()),
                (None, Some(rope)) => ("linear_q_proj", all.saturating_sub(kv_rank + rope)),
                (None, None) => return Err("its args lack qk_pos_emb_head_dim".into()),
            };
            whole.insert(name(queries), fused.slice(0, 0..rows)?);
            whole.insert(name("linear_kv_down_proj"), fused.slice(0, rows..all)?);
        }
        for (joined, parts) in SPLIT_PROJECTIONS {
            if parts.iter().all(|part| whole.contains_key(&name(part))) {
                let Some(heads @ ..=MAX_HEADS) = args.count("num_attention_heads") else {
                    return Err("its args lack num_attention_heads".into());
                };
                let parts = parts.iter().filter_map(|part| whole.remove(&name(part)));
                let view = interleave(&Vec::from_iter(parts), heads.into())?;
                whole.insert(name(joined), view);
            }
        }
    }
    Ok(())
}

/// Fuses the down projections for MindSpeed-LLM.
pub(crate) fn to_mindspeed_latent(whole: &mut Views) -> Result<(), String> {
    for layer in layers_with(whole, "self_attention.linear_kv_down_proj.weight") {
        let name = |module: &str| layer.name(&format!("self_attention.{module}.weight"));
        let parts = ["linear_q_proj", "linear_q_down_proj", "linear_kv_down_proj"]
            .iter()
            .filter_map(|module| whole.remove(&name(module)));
        let fused = View::concat(&Vec::from_iter(parts))?;
        whole.insert(name("linear_qkv"), fused);
    }
    Ok(())
}

/// Parts the up projections for MindSpeed-LLM's `mla_mm_split`.
pub(crate) fn split_up_projections(whole: &mut Views, args: &Args) -> Result<(), String> {
    let Some(heads @ ..=MAX_HEADS) = args.count("num_attention_heads") else {
        return Err("its args lack num_attention_heads".into());
    };
    let heads = u64::from(heads);
    for layer in layers_with(whole, "self_attention.linear_kv_up_proj.weight") {
        let name = |module: &str| layer.name(&format!("self_attention.{module}.weight"));
        let values = whole
            .get(&name("linear_proj"))
            .and_then(|output| output.shape.get(1));
        let values = values.ok_or("its attention has no output projection")?;
        let unrotated = whole[&name("linear_kv_up_proj")]
            .rows()
            .saturating_sub(*values)
            / heads;
        for (joined, parts) in SPLIT_PROJECTIONS {
            let Some(view) = whole.remove(&name(joined)) else {
                continue;
            };
            for (part, rows) in parts
                .into_iter()
                .zip([0..unrotated, unrotated..view.rows() / heads])
            {
                let of_head = |head| view.part(0, head, heads)?.slice(0, rows.clone());
                whole.insert(name(part), concat((0..heads).map(of_head))?);
            }
        }
    }
    Ok(())
}
