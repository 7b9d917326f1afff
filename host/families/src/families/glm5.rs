//! GLM-5, with sparse latent attention, and its successor, most of whose layers use a delta rule.

use shardwright_cost_model::{Latent, Recurrence};

use super::deepseek;
use super::prelude::*;
use crate::reader::DEEPSEEK_LATENT;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("glm_moe_dsa", &[biases, latent::sizes, glm5, routed::with_shared], deepseek::MODULES)
        .layers(78).hidden(6144).heads(64).vocab(154_880).mlp(12_288).head_dim(192)
        .latent(Latent { q_rank: Some(2048), value_dim: 256, ..DEEPSEEK_LATENT })
        .experts(256, 8).expert_width(2048).dense_layers(3),
    family("glm5_next_text", &[biases, latent::sizes, glm5_next, routed::with_shared], NEXT_MODULES).with_extras()
        .in_other_order()
        .layers(45).heads(64).vocab(154_880).mlp(12_288).head_dim(256)
        .latent(Latent { rope_dim: 0, value_dim: 256, ..DEEPSEEK_LATENT })
        .experts(288, 8).expert_width(2048).dense_layers(3),
];

pub static WRAPPERS: &[Wrapper] = &[wrapper("glm5_next", "glm5_next_text", Tying::Outer(false))];

const INDEX_KPOOL: &str = "index_kpool";
const BY_HEAD: &[Heads] = &[Heads::LinearValue];

#[rustfmt::skip]
const NEXT_MODULES: &[Module] = &decoder(&[
    NORMS,
    latent::HYPER_CONNECTIONS,
    latent::ATTENTION.when(SOFTMAX),
    latent::INDEXER,
    latent::indexer(&[
        copied("index_kpool_compress_ape", &[|at| at.fact(INDEX_KPOOL), latent::INDEX_HEAD]).bare(),
        copied("index_kpool_compress_gate", &[latent::INDEX_HEAD, HIDDEN]).bare(),
    ]),
    DELTA_RULE,
    DENSE_MLP,
    mlp::DEEPSEEK_MIXTURE,
]);

const INPUT: Module = column("q_proj", &[LINEAR_VALUES, HIDDEN]).heads(BY_HEAD);
const FILTER: Module = column("q_conv1d", &[LINEAR_VALUES, ONE, CONVOLUTION])
    .dim(0)
    .heads(BY_HEAD)
    .live("conv1d")
    .keeps_type();

/// It shares the name `self_attn` with latent attention, so the cut of `o_proj` serves both.
#[rustfmt::skip]
const DELTA_RULE: Module = group("self_attn", &[
    INPUT, INPUT.named("k_proj"), INPUT.named("v_proj"),
    FILTER, FILTER.named("k_conv1d"), FILTER.named("v_conv1d"),
    column("b_proj", &[LINEAR_HEADS, HIDDEN]).heads(BY_HEAD),
    inline(&[
        copied("f_a_proj", &[LINEAR_HEAD, HIDDEN]),
        column("f_b_proj", &[LINEAR_VALUES, LINEAR_HEAD]).heads(BY_HEAD),
        column("A_log", &[LINEAR_HEADS]).bare().heads(BY_HEAD).keeps_type(),
        column("dt_bias", &[LINEAR_VALUES]).bare().heads(BY_HEAD).keeps_type(),
    ]).live("forget_gate"),
    copied("g_a_proj", &[LINEAR_HEAD, HIDDEN]),
    column("g_b_proj", &[LINEAR_VALUES, LINEAR_HEAD]).heads(BY_HEAD),
    copied("o_norm", &[LINEAR_HEAD]),
    row("o_proj", &[HIDDEN, LINEAR_VALUES]),
]).when(LINEAR);

/// The layers that choose their own keys. A config has three ways to list them.
fn indexers(config: &Reader) -> Result<Vec<bool>, Error> {
    let pattern = config.fields.get("index_topk_pattern");
    if config.fields.get("indexer_types").is_none() && pattern.is_some_and(|value| value.is_array())
    {
        return config.layers_of("index_topk_pattern", &["full"], |_| true);
    }
    let letters = pattern.and_then(|value| value.as_str());
    let period = config.count("index_topk_freq", 1)?.max(1);
    let offset = config.count("index_skip_topk_offset", 2)?;
    config.layers_of("indexer_types", &["full"], |layer| match letters {
        Some(letters) => letters.as_bytes().get(layer as usize) != Some(&b'S'),
        None => (layer + 1).saturating_sub(offset).is_multiple_of(period),
    })
}

fn glm5(config: &mut Reader) -> Done {
    latent::indexed(config, 32, 2048, &indexers(config)?)
}

fn glm5_next(config: &mut Reader) -> Done {
    let is_linear = read::linear_layers(config, |layer| layer % 4 != 3)?;
    let size = |inner, outer, usual| config.nested_count("linear_attn_config", inner, outer, usual);
    let heads = size("num_heads", "linear_num_heads", 64)?;
    let width = size("head_dim", "linear_head_dim", 128)?;
    let mut linear = read::linear(Recurrence::ChannelDelta, heads, width);
    linear.convolution = size("short_conv_kernel_size", "linear_conv_kernel_dim", 4)?;
    read::place_linear(config, linear, &is_linear)?;

    let kinds = indexers(config)?.into_iter().zip(is_linear);
    let has_indexer = Vec::from_iter(kinds.map(|(chooses, is_linear)| chooses && !is_linear));
    latent::indexed(config, 32, 2048, &has_indexer)?;
    config.keep(latent::HC_MULT, 4)?;
    config.keep(INDEX_KPOOL, 16)
}
