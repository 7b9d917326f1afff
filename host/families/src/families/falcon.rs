//! BLOOM, Falcon and MPT, which can take positions as biases on attention.

use super::gpt;
use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("bloom", &[bloom], &[WORDS, norm("word_embeddings_layernorm"), layers("h.*", BLOOM_LAYER), norm("ln_f")])
        .under("transformer", "transformer").layers(2).hidden(64).heads(8).vocab(250_880).tied(),
    family("falcon", &[falcon], &[WORDS, layers("h.*", FALCON_LAYER), norm("ln_f")])
        .under("transformer", "transformer").hidden(4544).heads(71).vocab(65_024).tied(),
    family("mpt", &[mpt], &[gpt::TOKENS, layers("blocks.*", MPT_LAYER), norm("norm_f")])
        .under("transformer", "transformer").layers(24).hidden(2048).heads(16).vocab(50_368).tied(),
];

const PARALLEL_ATTN: &str = "parallel_attn";
const HAS_NORMS_SIDE_BY_SIDE: Test = |at| at.is(PARALLEL_ATTN) && at.model.norms_per_layer == 2;

const WORDS: Module = EMBEDDING.named("word_embeddings");
const ATTENTION: Module = gpt::NEOX_ATTENTION.named("self_attention");
const BLOOM_LAYER: &[Module] = &[INPUT_NORM, ATTENTION, MLP_NORM, gpt::NEOX_MLP];

#[rustfmt::skip]
const FALCON_LAYER: &[Module] = &[
    ATTENTION,
    gpt::NEOX_MLP,
    MLP_NORM.when(|at| !at.is(PARALLEL_ATTN)),
    INPUT_NORM.when(|at| !HAS_NORMS_SIDE_BY_SIDE(at)),
    inline(&[norm("ln_attn"), norm("ln_mlp")]).when(HAS_NORMS_SIDE_BY_SIDE),
];

#[rustfmt::skip]
const MPT_LAYER: &[Module] = &[
    norm("norm_1"),
    group("attn", &[attention::fused("Wqkv"), OUTPUT.named("out_proj")]),
    norm("norm_2"),
    mlp::dense("ffn", &[UP, DOWN]),
];

fn bloom(config: &mut Reader) -> Done {
    read::ungated(config, true);
    config.model.outer_norms = 2;
    config.model.alibi = true;
    Ok(())
}

fn falcon(config: &mut Reader) -> Done {
    read::ungated(config, config.flag("bias", false)?);
    config.model.alibi = config.flag("alibi", false)?;
    let new_decoder = config.flag("new_decoder_architecture", false)?;
    if new_decoder {
        config.model.kv_heads = config.count("num_kv_heads", config.model.heads)?;
    } else if config.flag("multi_query", true)? {
        config.model.kv_heads = 1;
    }
    let parallel_norms =
        config.count("num_ln_in_parallel_attn", if new_decoder { 2 } else { 1 })?;
    let is_parallel = config.flag(PARALLEL_ATTN, true)?;
    config.state(PARALLEL_ATTN, [is_parallel])?;
    if is_parallel && parallel_norms != 2 {
        config.model.norms_per_layer = 1;
    }
    Ok(())
}

fn mpt(config: &mut Reader) -> Done {
    let bias = !config.flag("no_bias", true)?;
    read::ungated(config, bias);
    config.model.biases.norm = bias;
    config.model.layer_norm = true;
    config.model.alibi = true;
    if let Some(ratio) = config.fields.number("expansion_ratio")? {
        config.model.mlp_width = (f64::from(config.model.hidden) * ratio) as u32;
    }
    Ok(())
}
