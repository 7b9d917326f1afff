//! Cohere's Command models, whose attention and MLP run side by side after one norm.

use super::prelude::*;

const COHERE: Family = family(
    "cohere",
    cohere,
    &decoder(&[INPUT_NORM, PER_HEAD_ATTENTION, DENSE_MLP]),
)
.layers(40)
.hidden(8192)
.heads(64)
.vocab(256_000)
.mlp(22_528)
.tied();

pub static FAMILIES: &[Family] = &[COHERE, COHERE.relative("cohere2").read_by(cohere2)];

/// Its norms of queries and keys have a row for each head.
#[rustfmt::skip]
const PER_HEAD_ATTENTION: Module = group("self_attn", &[
    attention::PROJECTIONS,
    group("", &[QUERY_NORM.shaped(&[HEADS, HEAD]), KEY_NORM.shaped(&[KEY_HEADS, HEAD])])
        .when(|at| at.model.qk_norm == QkNorm::PerHead),
]);

fn one_norm(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = read::llama(config)?;
    model.norms_per_layer = 1;
    model.layer_norm = true;
    Ok(model)
}

fn cohere(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = one_norm(config)?;
    if config.flag("use_qk_norm", false)? {
        model.qk_norm = QkNorm::PerHead;
    }
    Ok(model)
}

fn cohere2(config: &mut Reader) -> Result<Architecture, Error> {
    one_norm(config).and_then(|model| read::mostly_windowed(config, model))
}
