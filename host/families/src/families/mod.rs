//! Every family, each in one file with its relatives.

mod cohere;
mod deepseek;
mod deepseek_v4;
mod ernie;
mod falcon;
mod gemma;
mod gemma3n;
mod gemma4;
mod glm;
mod glm5;
mod gpt;
mod gpt_oss;
mod hunyuan;
mod llama;
mod llava;
mod longcat;
mod minimax;
mod minimax_m3;
mod nemotron;
mod olmo;
mod opt;
mod phi;
mod qwen;
mod qwen_next;

/// What the files of this folder describe a family with.
mod prelude {
    pub use shardwright_cost_model::QkNorm;
    pub use shardwright_input::Error;

    pub(crate) use crate::blocks::attention::{
        self, ATTENTION, KEY, KEY_NORM, OUTPUT, QUERY, QUERY_NORM, VALUE,
    };
    pub(crate) use crate::blocks::mlp::{
        self, DENSE_MLP, DOWN, GATED, ROUTED, ROUTER, ROUTER_BIAS, UP,
    };
    pub(crate) use crate::blocks::read::{
        biases, four_norms, mostly_windowed, per_head_qk_norm, shared_qk_norm, windowed,
    };
    pub(crate) use crate::blocks::{
        EMBEDDING, FINAL_NORM, INPUT_NORM, MLP_NORM, NORMS, decoder, latent, read, routed,
    };
    pub(crate) use crate::cut::Heads;
    pub(crate) use crate::family::*;
    pub(crate) use crate::module::*;
    pub(crate) use crate::reader::{Done, Reader, Step};
    pub(crate) use crate::sizes::*;
}

pub(crate) use llama::LLAMA;

use crate::family::{Family, Wrapper};

#[rustfmt::skip]
static FAMILIES: &[&[Family]] = &[
    llama::FAMILIES, qwen::FAMILIES, qwen_next::FAMILIES, deepseek::FAMILIES, deepseek_v4::FAMILIES, glm::FAMILIES,
    glm5::FAMILIES, gemma::FAMILIES, gemma3n::FAMILIES, gemma4::FAMILIES, phi::FAMILIES, olmo::FAMILIES,
    cohere::FAMILIES, ernie::FAMILIES, hunyuan::FAMILIES, minimax::FAMILIES, minimax_m3::FAMILIES, longcat::FAMILIES,
    nemotron::FAMILIES, gpt_oss::FAMILIES, gpt::FAMILIES, opt::FAMILIES, falcon::FAMILIES,
];

#[rustfmt::skip]
static WRAPPERS: &[&[Wrapper]] = &[
    llava::WRAPPERS, llama::WRAPPERS, qwen::WRAPPERS, qwen_next::WRAPPERS, glm::WRAPPERS, glm5::WRAPPERS,
    gemma::WRAPPERS, gemma3n::WRAPPERS, gemma4::WRAPPERS, minimax_m3::WRAPPERS,
];

pub(crate) fn families() -> impl Iterator<Item = &'static Family> {
    FAMILIES.iter().copied().flatten()
}

pub(crate) fn wrappers() -> impl Iterator<Item = &'static Wrapper> {
    WRAPPERS.iter().copied().flatten()
}
