//! Cohere's Command models, whose attention and MLP run side by side after one norm.

use super::prelude::*;

#[rustfmt::skip]
const COHERE: Family = family("cohere", &[one_norm, qk_norm], &decoder(&[PER_HEAD_ATTENTION, DENSE_MLP, INPUT_NORM]))
    .layers(40).hidden(8192).heads(64).vocab(256_000).mlp(22_528).tied();

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    COHERE,
    COHERE.relative("cohere2").read_by(&[one_norm, mostly_windowed]).window(4096),
];

/// Its norms of queries and keys have a row for each head.
#[rustfmt::skip]
const PER_HEAD_ATTENTION: Module = group("self_attn", &[
    attention::PROJECTIONS,
    inline(&[QUERY_NORM.shaped(&[HEADS, HEAD]), KEY_NORM.shaped(&[KEY_HEADS, HEAD])])
        .when(|at| at.model.qk_norm == QkNorm::PerHead),
]);

fn one_norm(config: &mut Reader) -> Done {
    config.model.norms_per_layer = 1;
    config.model.layer_norm = true;
    biases(config)
}

fn qk_norm(config: &mut Reader) -> Done {
    if config.flag("use_qk_norm", false)? {
        config.model.qk_norm = QkNorm::PerHead;
    }
    Ok(())
}
