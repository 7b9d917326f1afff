//! DeepSeek V4: one head of keys that are also the values, a short window, and compressed keys beyond it.
//!
//! The planner prices every layer as sparse attention over the window and the keys that an indexer chooses.

use super::prelude::*;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("deepseek_v4", &[compression, mixture], MODULES).head(LM_HEAD.named("head").live("lm_head")).with_extras()
        .in_other_order()
        .layers(43).heads(64).vocab(129_280).kv_heads(1).head_dim(512).experts(256, 6)
        .mlp(2048).mlp_keys(&["moe_intermediate_size", "intermediate_size"]),
];

const Q_LORA_RANK: &str = "q_lora_rank";
const O_LORA_RANK: &str = "o_lora_rank";
const O_GROUPS: &str = "o_groups";
const COMPRESSION: &str = "the tokens in a compressed key";
const IS_HASHED: &str = "routes by token";

const Q_RANK: Size = |at| at.fact(Q_LORA_RANK);
const OUTPUT_RANKS: Size = |at| at.fact(O_GROUPS) * at.fact(O_LORA_RANK);
/// Where there is an indexer, each compressed key overlaps the one before.
const COMPRESSED: Size = |at| at.width * (1 + at.fact(HAS_INDEXER));

#[rustfmt::skip]
const MODULES: &[Module] = &[
    EMBEDDING.alias("embed"),
    layers("layers.*", &[
        norm("attn_norm").live("input_layernorm").keeps_type(),
        norm("ffn_norm").live("post_attention_layernorm").keeps_type(),
        latent::HYPER_CONNECTIONS.keeps_type(),
        COMPRESSED_ATTENTION,
        MIXTURE,
    ]),
    FINAL_NORM.keeps_type(),
    copied("hc_head.hc_fn", &[latent::STREAMS, latent::ALL_STREAMS]).bare().alias("hc_head_fn").keeps_type(),
    copied("hc_head.hc_base", &[latent::STREAMS]).bare().alias("hc_head_base").keeps_type(),
    copied("hc_head.hc_scale", &[ONE]).bare().alias("hc_head_scale").keeps_type(),
];

#[rustfmt::skip]
const COMPRESSED_ATTENTION: Module = group("attn", &[
    copied("wq_a", &[Q_RANK, HIDDEN]).live("q_a_proj"),
    copied("q_norm", &[Q_RANK]).live("q_a_norm").keeps_type(),
    column("wq_b", &[QUERIES, Q_RANK]).heads(&[Heads::Query]).live("q_b_proj"),
    copied("wkv", &[HEAD, HIDDEN]).live("kv_proj"),
    copied("norm", &[HEAD]).live("kv_norm").alias("kv_norm").keeps_type(),
    column("attn_sink", &[HEADS]).bare().live("sinks").keeps_type(),
    column("wo_a", &[OUTPUT_RANKS, |at| QUERIES(at) / at.fact(O_GROUPS).max(1)])
        .heads(&[Heads::Groups(O_GROUPS)]).live("o_a_proj"),
    row("wo_b", &[HIDDEN, OUTPUT_RANKS]).heads(&[Heads::Groups(O_GROUPS)]).live("o_b_proj"),
    group("compressor", COMPRESSOR).width(HEAD).when(|at| at.is(COMPRESSION)),
    group("indexer", &[
        group("compressor", COMPRESSOR).live("").width(latent::INDEX_HEAD),
        copied("wq_b", &[latent::INDEX_QUERIES, Q_RANK]).live("q_b_proj"),
        copied("weights_proj", &[latent::INDEX_HEADS, HIDDEN]).live("scorer.weights_proj"),
    ]).live("compressor.indexer").when(|at| at.is(HAS_INDEXER)),
]).live("self_attn");

#[rustfmt::skip]
const COMPRESSOR: &[Module] = &[
    copied("wkv", &[COMPRESSED, HIDDEN]).live("kv_proj"),
    copied("wgate", &[COMPRESSED, HIDDEN]).live("gate_proj"),
    copied("ape", &[|at| at.fact(COMPRESSION), COMPRESSED]).bare().live("position_bias").keeps_type(),
    copied("norm", &[WIDTH]).live("kv_norm").keeps_type(),
];

#[rustfmt::skip]
const MIXTURE: Module = mlp::sparse("ffn", &[
    ROUTER,
    ROUTER_BIAS.named("gate.bias").live("gate.e_score_correction_bias").keeps_type().when(|at| !at.is(IS_HASHED)),
    copied("gate.tid2eid", &[VOCAB, |at| at.mixture().top_k.into()]).buffer().when(|at| at.is(IS_HASHED)),
    experts(mlp::NUMBERED),
    mlp::shared("shared_experts", &[
        UP.named("w1").live("gate_proj"), UP.named("w3").live("up_proj"), DOWN.named("w2").live("down_proj"),
    ]),
]).live("mlp");

fn compression(config: &mut Reader) -> Done {
    config.keep(Q_LORA_RANK, 1024)?;
    config.keep(O_LORA_RANK, 1024)?;
    config.keep(O_GROUPS, 8)?;
    config.keep(latent::HC_MULT, 4)?;

    // Published configs list a ratio for each layer, and transformers saves their kinds.
    const SPARSE_KIND: &str = "compressed_sparse_attention";
    const HEAVY_KIND: &str = "heavily_compressed_attention";
    let ratios = config.fields.counts("compress_ratios")?;
    let ratio = |layer: u32| match &ratios {
        Some(ratios) => ratios.get(layer as usize).copied().unwrap_or(0),
        None if layer >= 2 && layer % 2 == 1 => 4,
        None => 128,
    };
    let has_indexer = config.layers_of("layer_types", &[SPARSE_KIND], |at| ratio(at) == 4)?;
    let is_heavy = config.layers_of("layer_types", &[HEAVY_KIND], |at| ratio(at) == 128)?;
    let rates = config.fields.object("compress_rates")?;
    let rate = |own_key, kind, usual| {
        let listed = rates.as_ref().map(|rates| rates.count(kind)).transpose()?;
        config.count(own_key, listed.flatten().unwrap_or(usual))
    };
    let sparse_rate = rate("compress_rate_csa", SPARSE_KIND, 4)?;
    let heavy_rate = rate("compress_rate_hca", HEAVY_KIND, 128)?;
    let rate = |(&sparse, heavy)| u32::from(sparse) * sparse_rate + u32::from(heavy) * heavy_rate;
    config.state(COMPRESSION, has_indexer.iter().zip(is_heavy).map(rate))?;
    latent::indexed(config, 64, 512, &has_indexer)?;
    let window = config.count("sliding_window", 128)?;
    if let Some(sparse) = &mut config.model.sparse_attention {
        sparse.top_k = sparse.top_k.saturating_add(window);
    }
    Ok(())
}

fn mixture(config: &mut Reader) -> Done {
    config.state(HAS_UNROUTED_BIAS, [config.flag("mlp_bias", false)?])?;
    let hashed = config.count("num_hash_layers", 3)?;
    let is_hashed = config.layers_of("mlp_layer_types", &["hash_moe"], |layer| layer < hashed)?;
    config.state(IS_HASHED, is_hashed)?;
    routed::sizes(config)?;
    config.experts.shared_width = config.experts.width;
    routed::place(config, |_| true)
}
