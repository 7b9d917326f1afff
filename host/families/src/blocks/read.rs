//! Reading the configs that other families' are variations of.

use shardwright_cost_model::{Architecture, LinearAttention, QkNorm, Recurrence};
use shardwright_input::Error;

use crate::reader::{Reader, how_many};
use crate::sizes::IS_LINEAR;

pub fn llama(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.biases.qkv = config.flag("attention_bias", false)?;
    model.biases.attention_output = model.biases.qkv;
    model.biases.mlp = config.flag("mlp_bias", false)?;
    Ok(model)
}

/// The same, with a norm on queries and keys.
pub fn with_qk_norm(config: &mut Reader, norm: QkNorm) -> Result<Architecture, Error> {
    let mut model = llama(config)?;
    model.qk_norm = norm;
    Ok(model)
}

/// No biases, and a sliding window in every layer if the config has one.
pub fn windowed(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.window = config.window(None, model.layers)?;
    Ok(model)
}

/// Every fourth layer attends to the whole sequence, and the others to 4,096 tokens.
pub fn mostly_windowed(config: &Reader, mut model: Architecture) -> Result<Architecture, Error> {
    model.window = config.window(Some(4096), model.layers - model.layers / 4)?;
    Ok(model)
}

/// An MLP of two matrices and norms with biases. The matrices have biases too if `bias` is set.
pub fn ungated(config: &mut Reader, bias: bool) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.gated = false;
    model.biases.norm = true;
    set_biases(&mut model, bias);
    Ok(model)
}

/// For every matrix of a layer.
pub fn set_biases(model: &mut Architecture, bias: bool) {
    model.biases.qkv = bias;
    model.biases.attention_output = bias;
    model.biases.mlp = bias;
}

/// Which layers have linear attention, by `layer_types` or else by `usual`.
pub fn linear_layers(config: &Reader, usual: impl Fn(u32) -> bool) -> Result<Vec<bool>, Error> {
    config.layers_of("layer_types", &["linear_attention", "mamba"], usual)
}

/// Some heads of linear attention.
#[derive(Clone, Copy)]
pub struct LinearHeads {
    pub count: u32,
    pub width: u32,
}

pub fn linear_attention(
    config: &mut Reader,
    kind: Recurrence,
    is_linear: &[bool],
    keys: LinearHeads,
    values: LinearHeads,
    convolution: u32,
) -> Result<Option<LinearAttention>, Error> {
    config.state(IS_LINEAR, is_linear.iter().copied())?;
    let mut linear = LinearAttention::default();
    linear.kind = kind;
    linear.layers = how_many(is_linear);
    linear.key_heads = keys.count;
    linear.key_dim = keys.width;
    linear.value_heads = values.count;
    linear.value_dim = values.width;
    linear.convolution = convolution;
    Ok((linear.layers > 0).then_some(linear))
}
