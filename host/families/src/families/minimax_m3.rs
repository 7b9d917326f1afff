//! MiniMax-M3, some of whose layers attend to the blocks of keys that an indexer chooses.
//!
//! If any layer does, the planner prices all as doing so.

use shardwright_cost_model::SparseAttention;

use super::llava::LLAVA;
use super::prelude::*;
use crate::reader::how_many;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("minimax_m3_vl_text", &[shared_qk_norm, indexers, mixture], MODULES).saving_live_names().with_extras()
        .in_other_order()
        .layers(60).hidden(6144).heads(64).vocab(200_064).kv_heads(4).head_dim(128)
        .mlp(12_288).mlp_keys(&["dense_intermediate_size"]).experts(128, 4).expert_width(3072),
];

pub static WRAPPERS: &[Wrapper] = &[Wrapper {
    name: "minimax_m3_vl",
    language_model: "minimax_m3_vl_text",
    towers: &[
        renamed(
            "vision_tower.vision_model.embeddings.patch_embedding",
            "model.vision_tower.embeddings.proj",
        ),
        renamed(
            "vision_tower.vision_model.encoder.layers",
            "model.vision_tower.layers",
        ),
        renamed(
            "vision_tower.vision_model.pre_layrnorm",
            "model.vision_tower.pre_layrnorm",
        ),
        renamed("multi_modal_projector", "model.multi_modal_projector"),
        renamed(
            "patch_merge_mlp.linear_1",
            "model.multi_modal_projector.merge_linear_1",
        ),
        renamed(
            "patch_merge_mlp.linear_2",
            "model.multi_modal_projector.merge_linear_2",
        ),
    ],
    ..LLAVA
}];

const INDEX_N_HEADS: &str = "index_n_heads";
const INDEX_HEAD_DIM: &str = "index_head_dim";
const INDEX_HEAD: Size = |at| at.fact(INDEX_HEAD_DIM);

const MODULES: &[Module] = &decoder(&[
    NORMS,
    ATTENTION,
    INDEXER,
    mlp::dense("mlp", JOINED),
    MIXTURE,
]);

#[rustfmt::skip]
const INDEXER: Module = group("self_attn", &[
    copied("index_q_proj", &[|at| at.fact(INDEX_N_HEADS) * INDEX_HEAD(at), HIDDEN]).live("indexer.q_proj"),
    copied("index_k_proj", &[INDEX_HEAD, HIDDEN]).live("indexer.k_proj"),
    copied("index_q_norm", &[INDEX_HEAD]).live("indexer.q_norm"),
    copied("index_k_norm", &[INDEX_HEAD]).live("indexer.k_norm"),
]).when(|at| at.is(HAS_INDEXER));

const JOINED: &[Module] = &[
    mlp::GATE.live("gate_up_proj"),
    UP.live("gate_up_proj"),
    DOWN,
];

#[rustfmt::skip]
const MIXTURE: Module = mlp::sparse("block_sparse_moe", &[
    ROUTER,
    ROUTER_BIAS.named("e_score_correction_bias").live("gate.e_score_correction_bias"),
    experts(mlp::NUMBERED),
    mlp::shared("shared_experts", JOINED),
]).live("mlp");

/// Whether a layer is marked in a list of ones and zeros.
fn is_marked(marks: &[u32], layer: u32) -> bool {
    marks.get(layer as usize).is_some_and(|&mark| mark > 0)
}

fn indexers(config: &mut Reader) -> Done {
    const NEST: &str = "sparse_attention_config";
    let size = |inner, outer, usual| config.nested_count(NEST, inner, outer, usual);
    let mut sparse = SparseAttention::default();
    sparse.heads = size("sparse_num_index_heads", INDEX_N_HEADS, 4)?;
    sparse.head_dim = size("sparse_index_dim", INDEX_HEAD_DIM, 128)?;
    let blocks = size("sparse_topk_blocks", "index_topk_blocks", 16)?;
    sparse.top_k = blocks.saturating_mul(size("sparse_block_size", "index_block_size", 128)?);
    let marks = match config.fields.object(NEST)? {
        Some(nest) => nest.counts("sparse_attention_freq")?.unwrap_or_default(),
        None => Vec::new(),
    };
    let usual = |layer| is_marked(&marks, layer);
    let has_indexer = config.layers_of("layer_types", &["indexed_attention"], usual)?;
    sparse.indexers = how_many(&has_indexer);
    config.model.sparse_attention = (sparse.indexers > 0).then_some(sparse);
    config.state(HAS_INDEXER, has_indexer)?;
    config.state(INDEX_N_HEADS, [sparse.heads])?;
    config.state(INDEX_HEAD_DIM, [sparse.head_dim])
}

fn mixture(config: &mut Reader) -> Done {
    routed::sizes_by(config, &["intermediate_size"])?;
    config.experts.shared_width = config.size(&["shared_intermediate_size"], 3072)?;
    let marks = config.fields.counts("moe_layer_freq")?;
    let usual = |layer| marks.as_ref().is_none_or(|marks| is_marked(marks, layer));
    let is_sparse = config.layers_of("mlp_layer_types", &["sparse"], usual)?;
    routed::place(config, |layer| is_sparse[layer as usize])
}
