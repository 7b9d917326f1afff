//! torchtitan's names for Llama 3, which began as those of Meta's own code.

use shardwright_families::Join::{HeadGroupsOfPairs, Pairs, Rows, Stacked};
use shardwright_families::{AnyConfig, Join, Link};

use super::mapping::Mapping;
use crate::error::Result;
use crate::view::Views;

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
    views.remove("freqs_cis");
    Ok(mapping.to_saved(views, faults))
}
