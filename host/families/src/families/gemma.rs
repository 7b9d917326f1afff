//! Gemma 1 to 3.

use super::llama;
use super::llava::LLAVA;
use super::prelude::*;

#[rustfmt::skip]
const GEMMA2: Family = family("gemma2", &[gemma, four_norms, |config| config.window_except_every(2)], MODULES)
    .layers(26).hidden(2304).heads(8).vocab(256_000).mlp(9216).kv_heads(4).head_dim(256).tied().window(4096);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("gemma", &[gemma], llama::MODULES)
        .layers(28).hidden(3072).heads(16).vocab(256_000).mlp(24_576).kv_heads(16).head_dim(256).tied(),
    GEMMA2,
    GEMMA2.relative("gemma3_text").read_by(&[gemma, four_norms, shared_qk_norm, patterned_window]).vocab(262_208),
];

#[rustfmt::skip]
pub static WRAPPERS: &[Wrapper] = &[
    Wrapper { name: "gemma3", language_model: "gemma3_text", tying: Tying::Outer(true), ..LLAVA },
    Wrapper { name: "paligemma", language_model: "gemma", tying: Tying::Outer(true), ..LLAVA },
];

pub const FOUR_NORMS: Module = inline(&[
    NORMS,
    norm("pre_feedforward_layernorm"),
    norm("post_feedforward_layernorm"),
]);

const MODULES: &[Module] = &decoder(&[ATTENTION, DENSE_MLP, FOUR_NORMS]);

pub fn gemma(config: &mut Reader) -> Done {
    config.model.gelu_gate = true;
    biases(config)
}

fn patterned_window(config: &mut Reader) -> Done {
    config.window_except_every(config.count("sliding_window_pattern", 6)?)
}
