//! OPT.

use super::gpt;
use super::prelude::*;
use crate::reader::POSITIONS;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("opt", &[opt], MODULES).under("model.decoder", "model.decoder").head(LM_HEAD.shaped(&[VOCAB, TOKEN]))
        .in_other_order().layers(12).hidden(768).heads(12).vocab(50_272).mlp(3072).tied(),
];

/// The embedding may be narrower than the layers, and is then projected.
const PROJECTED: Size = |at| at.model.embedding_width.unwrap_or(0).into();
const TOKEN: Size = |at| at.model.embedding_width.unwrap_or(at.model.hidden).into();

#[rustfmt::skip]
const MODULES: &[Module] = &[
    EMBEDDING.shaped(&[VOCAB, TOKEN]),
    gpt::PLACES.named("embed_positions"),
    copied("project_in", &[HIDDEN, PROJECTED]),
    layers("layers.*", &[
        inline(&[norm("self_attn_layer_norm"), norm("final_layer_norm")]).when(|at| at.model.norms_per_layer > 0),
        group("self_attn", &[QUERY, KEY, VALUE, OUTPUT.named("out_proj")]),
        mlp::dense("", &[UP.named("fc1"), DOWN.named("fc2")]),
    ]),
    norm("final_layer_norm").when(|at| at.model.outer_norms > 0),
    copied("project_out", &[PROJECTED, HIDDEN]),
];

fn opt(config: &mut Reader) -> Done {
    read::ungated(config, config.flag("enable_bias", true)?);
    config.model.learned_positions = config.given(&POSITIONS)?.unwrap_or(2048).saturating_add(2);
    let width = config.fields.count("word_embed_proj_dim")?;
    config.model.embedding_width = width.filter(|&width| width != config.model.hidden);
    if !config.flag("do_layer_norm_before", true)?
        || config.flag("_remove_final_layer_norm", false)?
    {
        config.model.outer_norms = 0;
    }
    if !config.flag("layer_norm_elementwise_affine", true)? {
        config.model.norms_per_layer = 0;
        config.model.outer_norms = 0;
    }
    Ok(())
}
