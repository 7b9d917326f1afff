//! Dense families with a gated MLP.

use shardwright_cost_model::{Architecture, QkNorm, Window};

use super::reader::Reader;
use crate::Error;

pub fn llama(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.biases.qkv = config.flag("attention_bias", false)?;
    model.biases.attention_output = model.biases.qkv;
    model.biases.mlp = config.flag("mlp_bias", false)?;
    Ok(model)
}

fn windowed(config: &mut Reader, default: Option<u32>) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.window = config.window(default, model.layers)?;
    Ok(model)
}

pub fn mistral(config: &mut Reader) -> Result<Architecture, Error> {
    windowed(config, Some(4096))
}

pub fn phi3(config: &mut Reader) -> Result<Architecture, Error> {
    windowed(config, None)
}

fn qwen_window(config: &Reader, layers: u32) -> Result<Option<Window>, Error> {
    if !config.flag("use_sliding_window", false)? {
        return Ok(None);
    }
    config.window(
        Some(4096),
        layers.saturating_sub(config.count("max_window_layers", 28)?),
    )
}

pub fn qwen2(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.biases.qkv = config.flag("qkv_bias", true)?;
    model.window = qwen_window(config, model.layers)?;
    Ok(model)
}

pub fn qwen3(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = llama(config)?;
    model.qk_norm = QkNorm::Shared;
    model.window = qwen_window(config, model.layers)?;
    Ok(model)
}

pub fn gemma(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = llama(config)?;
    model.gelu_gate = true;
    Ok(model)
}

/// Every `period`th layer attends to the whole sequence.
fn later_gemma(config: &mut Reader, period: u32) -> Result<Architecture, Error> {
    let mut model = gemma(config)?;
    model.norms_per_layer = 4;
    model.window = config.window(Some(4096), model.layers - model.layers / period.max(1))?;
    Ok(model)
}

pub fn gemma2(config: &mut Reader) -> Result<Architecture, Error> {
    later_gemma(config, 2)
}

pub fn gemma3(config: &mut Reader) -> Result<Architecture, Error> {
    let period = config.count("sliding_window_pattern", 6)?;
    let mut model = later_gemma(config, period)?;
    model.qk_norm = QkNorm::Shared;
    Ok(model)
}

pub fn glm(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.biases.qkv = config.flag("attention_bias", true)?;
    Ok(model)
}

pub fn glm4(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = glm(config)?;
    model.norms_per_layer = 4;
    Ok(model)
}

pub fn olmo(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = llama(config)?;
    (model.norms_per_layer, model.outer_norms) = (0, 0);
    model.layer_norm = true;
    Ok(model)
}

pub fn olmo2(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = llama(config)?;
    model.qk_norm = QkNorm::PerHead;
    Ok(model)
}

pub fn cohere(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = llama(config)?;
    model.norms_per_layer = 1;
    model.layer_norm = true;
    if config.flag("use_qk_norm", false)? {
        model.qk_norm = QkNorm::PerHead;
    }
    Ok(model)
}

/// Every fourth layer attends to the whole sequence, and the others to 4,096 tokens.
fn mostly_windowed(config: &Reader, mut model: Architecture) -> Result<Architecture, Error> {
    model.window = config.window(Some(4096), model.layers - model.layers / 4)?;
    Ok(model)
}

pub fn olmo3(config: &mut Reader) -> Result<Architecture, Error> {
    olmo2(config).and_then(|model| mostly_windowed(config, model))
}

pub fn cohere2(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = llama(config)?;
    model.norms_per_layer = 1;
    model.layer_norm = true;
    mostly_windowed(config, model)
}

pub fn exaone4(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.qk_norm = QkNorm::Shared;
    mostly_windowed(config, model)
}

pub fn seed(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = llama(config)?;
    model.biases.qkv = config.flag("attention_bias", true)?;
    model.biases.attention_output = config.flag("attention_out_bias", false)?;
    Ok(model)
}

pub fn ernie(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    let bias = config.flag("use_bias", false)?;
    model.biases.qkv = bias;
    model.biases.attention_output = bias;
    model.biases.mlp = bias;
    Ok(model)
}
