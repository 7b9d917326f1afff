//! The steps of reading a config that many families share.

use shardwright_cost_model::{Architecture, LinearAttention, QkNorm, Recurrence};
use shardwright_input::Error;

use crate::reader::{Done, Reader, how_many};
use crate::sizes::IS_LINEAR;

/// `attention_bias`, where it is for the queries, keys and values alone.
pub fn qkv_bias(config: &mut Reader) -> Done {
    config.model.biases.qkv = config.flag("attention_bias", config.defaults.has_attention_bias)?;
    Ok(())
}

/// The same, where it is for attention's output too.
pub fn attention_bias(config: &mut Reader) -> Done {
    qkv_bias(config)?;
    config.model.biases.attention_output = config.model.biases.qkv;
    Ok(())
}

/// Llama's two settings for biases.
pub fn biases(config: &mut Reader) -> Done {
    attention_bias(config)?;
    config.model.biases.mlp = config.flag("mlp_bias", false)?;
    Ok(())
}

/// A norm on queries and keys, whose weights all heads share.
pub fn shared_qk_norm(config: &mut Reader) -> Done {
    config.model.qk_norm = QkNorm::Shared;
    Ok(())
}

pub fn per_head_qk_norm(config: &mut Reader) -> Done {
    config.model.qk_norm = QkNorm::PerHead;
    Ok(())
}

/// A norm after each of a layer's two blocks, as well as before it.
pub fn four_norms(config: &mut Reader) -> Done {
    config.model.norms_per_layer = 4;
    Ok(())
}

/// A sliding window in every layer, if the config has one.
pub fn windowed(config: &mut Reader) -> Done {
    config.window(config.model.layers)
}

/// The same in three layers of four.
pub fn mostly_windowed(config: &mut Reader) -> Done {
    config.window_except_every(4)
}

/// An MLP of two matrices and norms with biases. The matrices have biases too if `bias` is set.
pub fn ungated(config: &mut Reader, bias: bool) {
    config.model.gated = false;
    config.model.biases.norm = true;
    set_biases(&mut config.model, bias);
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

/// Linear attention whose keys and values have the same heads. Set the fields that differ.
pub fn linear(kind: Recurrence, heads: u32, width: u32) -> LinearAttention {
    let mut linear = LinearAttention::default();
    linear.kind = kind;
    linear.key_heads = heads;
    linear.key_dim = width;
    linear.value_heads = heads;
    linear.value_dim = width;
    linear
}

/// Gives it to the layers that are marked.
pub fn place_linear(config: &mut Reader, mut linear: LinearAttention, is_linear: &[bool]) -> Done {
    linear.layers = how_many(is_linear);
    config.model.linear_attention = (linear.layers > 0).then_some(linear);
    config.state(IS_LINEAR, is_linear.iter().copied())
}
