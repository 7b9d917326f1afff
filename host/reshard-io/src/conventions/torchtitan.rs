//! torchtitan's names for Llama 3, which began as those of Meta's own code.

use shardwright_families::Join::{HeadGroupsOfPairs, Pairs, Rows, Stacked};
use shardwright_families::{AnyConfig, Join, Link, Meaning};

use super::Filter;
use super::mapping::Mapping;
use super::settings::Unaccounted;
use crate::error::{Error, Result};
use crate::state_dict::Buffers;
use crate::view::{View, Views};
use crate::{Checkpoint, Dtype};

/// Some releases save the rotary embedding: a complex number for each position and pair.
const ROTATIONS: &str = "freqs_cis";

pub(super) const EMBEDDING: &str = "tok_embeddings.weight";

/// torchtitan's module, Hugging Face's, and how they are joined.
type Row = (&'static str, &'static [&'static str], Join);

#[rustfmt::skip]
const OUTSIDE_LAYERS: [Row; 4] = [
    ("tok_embeddings", &["model.embed_tokens"], Rows),
    ("norm", &["model.norm"], Rows),
    ("lm_head", &["lm_head"], Rows),
    ("output", &["lm_head"], Rows),
];

#[rustfmt::skip]
const IN_LAYERS: [Row; 14] = [
    ("attention_norm", &["input_layernorm"], Rows),
    ("ffn_norm", &["post_attention_layernorm"], Rows),
    ("attention.qkv_linear.wqkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], HeadGroupsOfPairs),
    ("attention.wo", &["self_attn.o_proj"], Rows),
    ("feed_forward.w13", &["mlp.gate_proj", "mlp.up_proj"], Stacked),
    ("feed_forward.w2", &["mlp.down_proj"], Rows),
    // Earlier versions do not fuse.
    ("attention.wq", &["self_attn.q_proj"], Pairs),
    ("attention.wk", &["self_attn.k_proj"], Pairs),
    ("attention.wv", &["self_attn.v_proj"], Rows),
    ("attention.qkv_linear.wq", &["self_attn.q_proj"], Pairs),
    ("attention.qkv_linear.wk", &["self_attn.k_proj"], Pairs),
    ("attention.qkv_linear.wv", &["self_attn.v_proj"], Rows),
    ("feed_forward.w1", &["mlp.gate_proj"], Rows),
    ("feed_forward.w3", &["mlp.up_proj"], Rows),
];

pub(super) fn to_hf(
    mut views: Views,
    config: &AnyConfig,
    faults: &mut Vec<String>,
) -> Result<Views> {
    let known = super::require_family(config, "torchtitan's", |family| {
        ["llama", "mistral"].contains(&family)
    })?;
    let link = |(own, parts, join): Row, own_start: &str, start: &str| Link {
        whole: format!("{own_start}{own}"),
        parts: parts.iter().map(|part| format!("{start}{part}")).collect(),
        join,
    };
    let outside = OUTSIDE_LAYERS.map(|row| link(row, "", ""));
    let inside = IN_LAYERS.map(|row| link(row, "layers.*.", "model.layers.*."));
    let mapping = Mapping {
        names: outside.into_iter().chain(inside).collect(),
        model: known.model().architecture(),
    };
    views.remove(ROTATIONS);
    Ok(mapping.to_saved(views, faults))
}

/// Refuses a config that the checkpoint contradicts. It has no settings, but its Llama has one activation and rotates
/// whole heads, and the rotations show their frequencies.
pub(super) fn compare(
    source: &Checkpoint,
    filter: &Filter,
    views: &Views,
    config: &AnyConfig,
) -> Result<()> {
    let mut left = Unaccounted::new(filter);
    for (key, value, meaning) in config.keys_with_meaning() {
        if meaning == Meaning::AnotherModel {
            left.add(
                &format!("config.{key}"),
                format!("torchtitan's Llama has no {key} {:.80}", value.to_string()),
            );
        }
    }
    let is_table = |view: &&View| {
        view.dtype == Dtype::C64 && matches!(view.shape[..], [rows, ..=4096] if rows > 1)
    };
    let arithmetic = config.arithmetic().unwrap_or_default();
    if let (Some(table), Some(base), Some(scaling)) = (
        views.get(ROTATIONS).filter(is_table),
        arithmetic.rotary_base,
        arithmetic.scaling,
    ) {
        let second = table
            .slice(0, 1..2)
            .map_err(|problem| Error::tensor(ROTATIONS, problem))?;
        let mut parts = Vec::new();
        source.stream(ROTATIONS, second, &mut Buffers::default(), |bytes| {
            parts.extend(
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|part| f64::from(f32::from_le_bytes(*part))),
            );
            Ok(())
        })?;
        let pairs = parts.as_chunks().0;
        let differs = |(pair, [real, imaginary]): (usize, &[f64; 2])| {
            let stated = scaling.stretched(base.powf(-(pair as f64) / pairs.len() as f64));
            stated.is_none_or(|stated| (imaginary.atan2(*real) / stated - 1.0).abs() > 1e-4)
        };
        if pairs.iter().enumerate().any(differs) {
            left.add(
                ROTATIONS,
                format!("{ROTATIONS} is not that of rope_theta {base} with the scaling {scaling}"),
            );
        }
    }
    left.refuse(
        source,
        "the config contradicts the run",
        "give the run's own with --config, or ",
    )
}
