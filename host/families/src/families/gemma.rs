//! Gemma 1 to 3.

use super::llama;
use super::llava::LLAVA;
use super::prelude::*;

const GEMMA2: Family = family(
    "gemma2",
    gemma2,
    &decoder(&[FOUR_NORMS, ATTENTION, DENSE_MLP]),
)
.layers(26)
.hidden(2304)
.heads(8)
.vocab(256_000)
.mlp(9216)
.kv_heads(4)
.head_dim(256)
.tied();
pub const GEMMA3: Family = GEMMA2
    .relative("gemma3_text")
    .read_by(gemma3)
    .vocab(262_208);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("gemma", gemma, llama::MODULES)
        .layers(28).hidden(3072).heads(16).vocab(256_000).mlp(24_576).kv_heads(16).head_dim(256).tied(),
    GEMMA2,
    GEMMA3,
];

#[rustfmt::skip]
pub static WRAPPERS: &[Wrapper] = &[
    Wrapper { name: "gemma3", language_model: "gemma3_text", tying: Tying::Outer(true), ..LLAVA },
    Wrapper { name: "paligemma", language_model: "gemma", tying: Tying::Outer(true), ..LLAVA },
];

pub const FOUR_NORMS: Module = group(
    "",
    &[
        NORMS,
        norm("pre_feedforward_layernorm"),
        norm("post_feedforward_layernorm"),
    ],
);

pub fn gemma(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = read::llama(config)?;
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

fn gemma2(config: &mut Reader) -> Result<Architecture, Error> {
    later_gemma(config, 2)
}

fn gemma3(config: &mut Reader) -> Result<Architecture, Error> {
    let period = config.count("sliding_window_pattern", 6)?;
    let mut model = later_gemma(config, period)?;
    model.qk_norm = QkNorm::Shared;
    Ok(model)
}
