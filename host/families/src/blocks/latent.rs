//! Multi-head latent attention, its sparse form, and the residual streams that came with them.

use shardwright_cost_model::{Architecture, Latent, SparseAttention};
use shardwright_input::Error;

use super::{attention, read};
use crate::cut::Heads::Query;
use crate::module::{Module, column, copied, group};
use crate::reader::{Reader, how_many};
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

pub const INDEX_HEADS: Size = |at| at.model.sparse_attention.unwrap_or_default().heads.into();
pub const INDEX_HEAD: Size = |at| {
    at.model
        .sparse_attention
        .unwrap_or_default()
        .head_dim
        .into()
};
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

/// How each of a layer's two blocks mixes the streams.
pub const HYPER_CONNECTIONS: Module = group(
    "",
    &[
        copied("hc_attn_base", &[MIXES])
            .bare()
            .live("attn_hc.base")
            .keeps_type(),
        copied("hc_attn_scale", &[|_| 3])
            .bare()
            .live("attn_hc.scale")
            .keeps_type(),
        copied("hc_attn_fn", &[MIXES, ALL_STREAMS])
            .bare()
            .live("attn_hc.fn"),
        copied("hc_ffn_base", &[MIXES])
            .bare()
            .live("ffn_hc.base")
            .keeps_type(),
        copied("hc_ffn_scale", &[|_| 3])
            .bare()
            .live("ffn_hc.scale")
            .keeps_type(),
        copied("hc_ffn_fn", &[MIXES, ALL_STREAMS])
            .bare()
            .live("ffn_hc.fn"),
    ],
);

/// The defaults of DeepSeek's latent attention.
pub const DEEPSEEK: Latent = Latent {
    q_rank: Some(1536),
    kv_rank: 512,
    rope_dim: 64,
    value_dim: 128,
};

pub fn with_latent(
    config: &mut Reader,
    mut model: Architecture,
    usual: Latent,
) -> Result<Architecture, Error> {
    model.head_dim = config.size(
        &["qk_nope_head_dim"],
        config.defaults.head_dim.unwrap_or(128),
    )?;
    model.kv_heads = model.heads;
    model.latent = Some(Latent {
        q_rank: config
            .nullable("q_lora_rank", usual.q_rank)?
            .filter(|&rank| rank > 0),
        kv_rank: config.size(&["kv_lora_rank"], usual.kv_rank)?,
        rope_dim: config.size(&["qk_rope_head_dim"], usual.rope_dim)?,
        value_dim: config.size(&["v_head_dim"], usual.value_dim)?,
    });
    Ok(model)
}

pub fn llama_with_latent(config: &mut Reader, usual: Latent) -> Result<Architecture, Error> {
    read::llama(config).and_then(|model| with_latent(config, model, usual))
}

/// Sparse attention, in which the layers that have an indexer choose their own keys.
pub fn sparse(
    config: &mut Reader,
    usual_heads: u32,
    usual_top_k: u32,
    has_indexer: &[bool],
) -> Result<SparseAttention, Error> {
    config.state(HAS_INDEXER, has_indexer.iter().copied())?;
    let mut sparse = SparseAttention::default();
    sparse.top_k = config.size(&["index_topk"], usual_top_k)?;
    sparse.heads = config.size(&["index_n_heads"], usual_heads)?;
    sparse.head_dim = config.size(&["index_head_dim"], 128)?;
    sparse.indexers = how_many(has_indexer);
    Ok(sparse)
}
