//! Dense families with a two-matrix MLP.

use shardwright_cost_model::{Architecture, QkNorm};

use super::reader::{POSITIONS, Reader};
use crate::Error;

/// Norms have biases, and so do the matrices if `bias` is set.
fn plain(config: &mut Reader, bias: bool) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.gated = false;
    model.biases.norm = true;
    (
        model.biases.qkv,
        model.biases.attention_output,
        model.biases.mlp,
    ) = (bias, bias, bias);
    Ok(model)
}

pub fn gpt2(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = plain(config, true)?;
    model.learned_positions = config.given(&POSITIONS)?.unwrap_or(1024);
    Ok(model)
}

pub fn bigcode(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = gpt2(config)?;
    model.kv_heads = if config.flag("multi_query", true)? {
        1
    } else {
        model.heads
    };
    Ok(model)
}

pub fn neox(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = plain(config, config.flag("attention_bias", true)?)?;
    model.biases.mlp = true;
    Ok(model)
}

pub fn gptj(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = plain(config, false)?;
    (model.biases.mlp, model.biases.logits, model.norms_per_layer) = (true, true, 1);
    Ok(model)
}

pub fn opt(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = plain(config, config.flag("enable_bias", true)?)?;
    model.learned_positions = config.given(&POSITIONS)?.unwrap_or(2048).saturating_add(2);
    model.embedding_width = config
        .fields
        .count("word_embed_proj_dim")?
        .filter(|&width| width != model.hidden);
    if !config.flag("do_layer_norm_before", true)?
        || config.flag("_remove_final_layer_norm", false)?
    {
        model.outer_norms = 0;
    }
    if !config.flag("layer_norm_elementwise_affine", true)? {
        (model.norms_per_layer, model.outer_norms) = (0, 0);
    }
    Ok(model)
}

pub fn bloom(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = plain(config, true)?;
    model.outer_norms = 2;
    model.alibi = true;
    Ok(model)
}

pub fn falcon(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = plain(config, config.flag("bias", false)?)?;
    model.alibi = config.flag("alibi", false)?;
    let new_decoder = config.flag("new_decoder_architecture", false)?;
    if new_decoder {
        model.kv_heads = config.count("num_kv_heads", model.heads)?;
    } else if config.flag("multi_query", true)? {
        model.kv_heads = 1;
    }
    let parallel_norms =
        config.count("num_ln_in_parallel_attn", if new_decoder { 2 } else { 1 })?;
    if config.flag("parallel_attn", true)? && parallel_norms != 2 {
        model.norms_per_layer = 1;
    }
    Ok(model)
}

pub fn mpt(config: &mut Reader) -> Result<Architecture, Error> {
    let bias = !config.flag("no_bias", true)?;
    let mut model = plain(config, bias)?;
    model.biases.norm = bias;
    model.layer_norm = true;
    model.alibi = true;
    if let Some(ratio) = config.fields.number("expansion_ratio")? {
        model.mlp_width = (f64::from(model.hidden) * ratio) as u32;
    }
    Ok(model)
}

pub fn phi(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = plain(config, true)?;
    (model.biases.logits, model.norms_per_layer) = (true, 1);
    if config.flag("qk_layernorm", false)? {
        model.qk_norm = QkNorm::Shared;
    }
    Ok(model)
}

pub fn starcoder2(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = plain(config, config.flag("use_bias", true)?)?;
    model.window = config.window(None, model.layers)?;
    Ok(model)
}
