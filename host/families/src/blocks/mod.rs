//! The parts that many families are built from: their modules, and how a config describes them.

pub mod attention;
pub mod latent;
pub mod mlp;
pub mod read;
pub mod routed;

use crate::module::{Module, inline, layers, norm, vocabulary};
use crate::sizes::{HIDDEN, VOCAB};

pub const EMBEDDING: Module =
    vocabulary("embed_tokens", &[VOCAB, HIDDEN]).megatron("embedding.word_embeddings");
pub const FINAL_NORM: Module = norm("norm").megatron("decoder.final_layernorm");
pub const INPUT_NORM: Module = norm("input_layernorm").megatron("input_layernorm");
pub const MLP_NORM: Module = norm("post_attention_layernorm").megatron("pre_mlp_layernorm");
/// One before each of a layer's two blocks.
pub const NORMS: Module = inline(&[INPUT_NORM, MLP_NORM]);

/// Llama's ends, around layers of these modules.
pub const fn decoder(layer: &'static [Module]) -> [Module; 3] {
    [EMBEDDING, layers("layers.*", layer), FINAL_NORM]
}
