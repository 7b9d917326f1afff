//! MiniMax-01, half of whose layers use lightning attention, and MiniMax-M2.

use shardwright_cost_model::{Architecture, Recurrence};

use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("minimax", &[windowed, lightning, routed::everywhere], MODULES).mlp(14_336).kv_heads(8).experts(8, 2),
    family("minimax_m2", &[per_head_qk_norm, routed::everywhere], &decoder(&[ATTENTION, M2_MIXTURE, NORMS]))
        .layers(62).hidden(3072).heads(48).vocab(200_064).mlp(1536).kv_heads(8).head_dim(128).experts(256, 8),
];

const MODULES: &[Module] = &decoder(&[
    ATTENTION.when(SOFTMAX),
    LIGHTNING,
    NORMS,
    mlp::MIXTRAL_MIXTURE,
]);

const BLOCK_SIZE: &str = "block_size";
const BLOCK: Size = |at| at.fact(BLOCK_SIZE);

#[rustfmt::skip]
const LIGHTNING: Module = group("self_attn", &[
    head_norm("norm", &[QUERIES]).heads(&[Heads::Query]),
    column("qkv_proj", &[|at| 3 * QUERIES(at), HIDDEN]).heads(&[Heads::Query; 3]).grouped(),
    OUTPUT.named("out_proj"),
    column("output_gate", &[QUERIES, HIDDEN]).heads(&[Heads::Query]),
    column("slope_rate", &[HEADS, ONE, ONE]).dim(0).buffer(),
    column("query_decay", &[HEADS, BLOCK, ONE]).dim(0).buffer(),
    column("key_decay", &[HEADS, BLOCK, ONE]).dim(0).buffer(),
    column("diagonal_decay", &[ONE, HEADS, BLOCK, BLOCK]).dim(1).buffer(),
]).when(LINEAR);

#[rustfmt::skip]
const M2_MIXTURE: Module = mlp::sparse("block_sparse_moe", &[
    ROUTER, ROUTER_BIAS.named("e_score_correction_bias"), experts(mlp::NUMBERED),
]).live("mlp");

fn lightning(config: &mut Reader) -> Done {
    let is_linear = read::linear_layers(config, |layer| layer % 2 == 1)?;
    let Architecture {
        heads, head_dim, ..
    } = config.model;
    let linear = read::linear(Recurrence::Lightning, heads, head_dim);
    read::place_linear(config, linear, &is_linear)?;
    config.keep(BLOCK_SIZE, 256)
}
