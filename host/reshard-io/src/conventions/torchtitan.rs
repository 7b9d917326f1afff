//! torchtitan's names for Llama 3, which began as those of Meta's own code.

use super::Config;
use super::mapping::Fused::{GroupsOfPairs, Rows, Stacked};
use super::mapping::{Mapping, Rule};
use crate::error::Result;
use crate::view::{View, Views};

pub(super) const EMBEDDING: &str = "tok_embeddings.weight";

#[rustfmt::skip]
const OUTSIDE_LAYERS: [Rule; 4] = [
    ("tok_embeddings", &["model.embed_tokens"], Rows),
    ("norm", &["model.norm"], Rows),
    ("lm_head", &["lm_head"], Rows),
    ("output", &["lm_head"], Rows),
];

#[rustfmt::skip]
const IN_LAYERS: [Rule; 11] = [
    ("attention_norm", &["input_layernorm"], Rows),
    ("ffn_norm", &["post_attention_layernorm"], Rows),
    ("attention.qkv_linear.wqkv", &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], GroupsOfPairs),
    ("attention.wo", &["self_attn.o_proj"], Rows),
    ("feed_forward.w13", &["mlp.gate_proj", "mlp.up_proj"], Stacked),
    ("feed_forward.w2", &["mlp.down_proj"], Rows),
    // Earlier versions do not fuse.
    ("attention.wq", &["self_attn.q_proj"], Rows),
    ("attention.wk", &["self_attn.k_proj"], Rows),
    ("attention.wv", &["self_attn.v_proj"], Rows),
    ("feed_forward.w1", &["mlp.gate_proj"], Rows),
    ("feed_forward.w3", &["mlp.up_proj"], Rows),
];

pub(super) fn to_hf(views: Views, config: &Config, faults: &mut Vec<String>) -> Result<Views> {
    let model = config.require(&["llama", "mistral"], "torchtitan's")?;
    let width = u64::from(model.head_dim);
    let views = views
        .into_iter()
        .filter(|(name, _)| name != "freqs_cis")
        .map(|(name, mut view)| {
            let name = name
                .replace(".qkv_linear.wq.", ".wq.")
                .replace(".qkv_linear.wk.", ".wk.")
                .replace(".qkv_linear.wv.", ".wv.");
            if name.contains(".attention.wq.") || name.contains(".attention.wk.") {
                let heads = u64::from(if name.contains(".wq.") {
                    model.heads
                } else {
                    model.kv_heads
                });
                let halves = (0..2 * heads)
                    .map(|half| Ok(view.part(0, half / 2, heads)?.alternate_rows(half % 2)));
                // One of another height is left for the check against the config to name.
                if view.rows() == heads * width {
                    view = halves
                        .collect::<Result<Vec<_>, String>>()
                        .and_then(|halves| View::concat(&halves))
                        .unwrap_or(view);
                }
            }
            (name, view)
        });
    Ok(Mapping {
        layers: "layers.",
        outside_layers: &OUTSIDE_LAYERS,
        in_layers: &IN_LAYERS,
        model,
    }
    .to_hf(views.collect(), faults))
}
