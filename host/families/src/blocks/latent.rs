//! Multi-head latent attention, its sparse form, and the residual streams that came with them.

use shardwright_cost_model::{Latent, SparseAttention};

use super::attention;
use crate::cut::Heads::Query;
use crate::module::{Module, column, copied, group, inline};
use crate::reader::{Done, Reader, how_many};
use crate::sizes::*;

fn latent(at: &Sizes<'_>) -> Latent {
    at.model.latent.unwrap_or_default()
}

const Q_RANK: Size = |at| latent(at).q_rank.unwrap_or(0).into();
const KV_RANK: Size = |at| latent(at).kv_rank.into();
const ROPE: Size = |at| latent(at).rope_dim.into();
const VALUES: Size = |at| HEADS(at) * u64::from(latent(at).value_dim);
const FULL_QUERIES: Size = |at| QUERIES(at) + HEADS(at) * ROPE(at);

#[rustfmt::skip]
pub const ATTENTION: Module = group("self_attn", &[
    column("q_proj", &[FULL_QUERIES, HIDDEN]).heads(&[Query]).when(|at| Q_RANK(at) == 0).megatron("linear_q_proj"),
    copied("q_a_proj", &[Q_RANK, HIDDEN]).bias(QKV_BIAS).megatron("linear_q_down_proj"),
    copied("q_a_layernorm", &[Q_RANK]).megatron("q_layernorm"),
    column("q_b_proj", &[FULL_QUERIES, Q_RANK]).heads(&[Query]).megatron("linear_q_up_proj"),
    copied("kv_a_proj_with_mqa", &[|at| KV_RANK(at) + ROPE(at), HIDDEN]).bias(QKV_BIAS).megatron("linear_kv_down_proj"),
    copied("kv_a_layernorm", &[KV_RANK]).megatron("kv_layernorm"),
    column("kv_b_proj", &[|at| QUERIES(at) + VALUES(at), KV_RANK]).heads(&[Query]).megatron("linear_kv_up_proj"),
    attention::OUTPUT.shaped(&[HIDDEN, VALUES]),
]).megatron("self_attention");

fn sparse(at: &Sizes<'_>) -> SparseAttention {
    at.model.sparse_attention.unwrap_or_default()
}

pub const INDEX_HEADS: Size = |at| sparse(at).heads.into();
pub const INDEX_HEAD: Size = |at| sparse(at).head_dim.into();
pub const INDEX_QUERIES: Size = |at| INDEX_HEADS(at) * INDEX_HEAD(at);

/// Every rank must choose the same keys, so none of it is cut.
pub const fn indexer(modules: &'static [Module]) -> Module {
    group("self_attn.indexer", modules).when(|at| at.is(HAS_INDEXER))
}

pub const INDEXER: Module = indexer(&[
    copied("wq_b", &[INDEX_QUERIES, Q_RANK]),
    copied("wk", &[INDEX_HEAD, HIDDEN]),
    copied("k_norm", &[INDEX_HEAD]).bias(ALWAYS),
    copied("weights_proj", &[INDEX_HEADS, HIDDEN]),
]);

/// The key that counts the residual streams which hyper-connections mix.
pub const HC_MULT: &str = "hc_mult";
pub const STREAMS: Size = |at| at.fact(HC_MULT);
pub const ALL_STREAMS: Size = |at| STREAMS(at) * HIDDEN(at);
const MIXES: Size = |at| (2 + STREAMS(at)) * STREAMS(at);

const BASE: Module = copied("", &[MIXES]).bare().keeps_type();
const SCALE: Module = BASE.shaped(&[|_| 3]);
const FUNCTION: Module = copied("", &[MIXES, ALL_STREAMS]).bare();

/// How each of a layer's two blocks mixes the streams.
pub const HYPER_CONNECTIONS: Module = inline(&[
    BASE.named("hc_attn_base").live("attn_hc.base"),
    SCALE.named("hc_attn_scale").live("attn_hc.scale"),
    FUNCTION.named("hc_attn_fn").live("attn_hc.fn"),
    BASE.named("hc_ffn_base").live("ffn_hc.base"),
    SCALE.named("hc_ffn_scale").live("ffn_hc.scale"),
    FUNCTION.named("hc_ffn_fn").live("ffn_hc.fn"),
]);

pub fn sizes(config: &mut Reader) -> Done {
    let (usual, usual_head) = (config.defaults.latent, config.defaults.head_dim);
    config.model.head_dim = config.size(&["qk_nope_head_dim"], usual_head.unwrap_or(128))?;
    config.model.kv_heads = config.model.heads;
    let q_rank = config.nullable("q_lora_rank", usual.q_rank)?;
    config.model.latent = Some(Latent {
        q_rank: q_rank.filter(|&rank| rank > 0),
        kv_rank: config.size(&["kv_lora_rank"], usual.kv_rank)?,
        rope_dim: config.size(&["qk_rope_head_dim"], usual.rope_dim)?,
        value_dim: config.size(&["v_head_dim"], usual.value_dim)?,
    });
    Ok(())
}

/// Sparse attention, in which the layers that have an indexer choose their own keys.
pub fn indexed(
    config: &mut Reader,
    usual_heads: u32,
    usual_top_k: u32,
    has_indexer: &[bool],
) -> Done {
    let mut sparse = SparseAttention::default();
    sparse.top_k = config.size(&["index_topk"], usual_top_k)?;
    sparse.heads = config.size(&["index_n_heads"], usual_heads)?;
    sparse.head_dim = config.size(&["index_head_dim"], 128)?;
    sparse.indexers = how_many(has_indexer);
    config.model.sparse_attention = Some(sparse);
    config.state(HAS_INDEXER, has_indexer.iter().copied())
}
