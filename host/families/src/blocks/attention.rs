//! Softmax attention with a projection each for queries, keys and values.

use shardwright_cost_model::QkNorm;

use crate::cut::Heads::{Kv, Query};
use crate::module::{Module, column, group, head_norm, inline, row};
use crate::sizes::*;

/// A gate on attention's output comes from the same projection as the queries.
const GATED_QUERIES: Size = |at| QUERIES(at) * (1 + u64::from(at.model.gated_attention));

fn norm_width(at: &Sizes<'_>, all_heads: Size) -> u64 {
    match at.model.qk_norm {
        QkNorm::Shared => HEAD(at),
        QkNorm::PerHead => all_heads(at),
        _ => 0,
    }
}

const fn input(name: &'static str, shape: &'static [Size]) -> Module {
    column(name, shape).bias(QKV_BIAS).megatron("linear_qkv")
}

pub const QUERY: Module = input("q_proj", &[GATED_QUERIES, HIDDEN]).heads(&[Query]);
pub const KEY: Module = input("k_proj", &[KEYS, HIDDEN]).heads(&[Kv]);
pub const VALUE: Module = KEY.named("v_proj");
pub const OUTPUT: Module = row("o_proj", &[HIDDEN, QUERIES])
    .heads(&[Query])
    .bias(OUTPUT_BIAS)
    .megatron("linear_proj");
pub const QUERY_NORM: Module = head_norm("q_norm", &[|at| norm_width(at, QUERIES)])
    .heads(&[Query])
    .megatron("q_layernorm");
pub const KEY_NORM: Module = head_norm("k_norm", &[|at| norm_width(at, KEYS)])
    .heads(&[Kv])
    .megatron("k_layernorm");

/// All queries, then all keys, then all values.
pub const fn fused(name: &'static str) -> Module {
    column(name, &[QKV, HIDDEN])
        .heads(&[Query, Kv, Kv])
        .bias(QKV_BIAS)
}

pub const PROJECTIONS: Module = inline(&[QUERY, KEY, VALUE, OUTPUT]);
pub const ATTENTION: Module =
    group("self_attn", &[PROJECTIONS, QUERY_NORM, KEY_NORM]).megatron("self_attention");
