//! Gemma 4, whose layers differ in their heads, may reuse keys and values, and may have embeddings of their own.

use shardwright_cost_model::{GlobalHeads, Window};

use super::gemma;
use super::prelude::*;
use crate::reader::{MAX_LAYERS, how_many};

#[rustfmt::skip]
const TEXT: Family = family("gemma4_text", &[gemma::gemma, layers_differ, per_layer_inputs, mixture], MODULES)
    .with_extras().in_other_order()
    .layers(30).hidden(2304).heads(8).vocab(262_144).mlp(9216).kv_heads(4).head_dim(256).tied();

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    TEXT.window(512).experts(128, 8).expert_width(704),
    TEXT.relative("gemma4_unified_text").read_by(&[gemma::gemma, layers_differ]).window(1024),
];

#[rustfmt::skip]
pub static WRAPPERS: &[Wrapper] = &[
    wrapper("gemma4", "gemma4_text", Tying::Outer(true)),
    Wrapper {
        towers: &[
            renamed("model.vision_embedder", "model.embed_vision"),
            renamed(
                "model.embed_vision.embedding_projection",
                "model.embed_vision.multimodal_embedder.embedding_projection",
            ),
        ],
        ..wrapper("gemma4_unified", "gemma4_unified_text", Tying::Outer(true))
    },
];

const REUSES_KEYS: &str = "reuses keys and values";
const KEYS_ARE_VALUES: &str = "has keys that are its values";
const PER_LAYER_WIDTH: &str = "hidden_size_per_layer_input";
const PER_LAYER_VOCAB: &str = "vocab_size_per_layer_input";

const OWN_INPUT: Size = |at| at.fact(PER_LAYER_WIDTH);
const ALL_INPUTS: Size = |at| LAYERS(at) * OWN_INPUT(at);

#[rustfmt::skip]
const MODULES: &[Module] = &[
    EMBEDDING,
    PER_LAYER_EMBEDDING,
    layers("layers.*", &[
        gemma::FOUR_NORMS,
        SHARING_ATTENTION,
        // The dense MLP stays beside the experts.
        DENSE_MLP.when(ALWAYS),
        MIXTURE,
        PER_LAYER_INPUT,
        copied("layer_scalar", &[ONE]).buffer(),
    ]),
    FINAL_NORM,
];

/// Each layer has an embedding of its own, all of which are looked up at the start.
#[rustfmt::skip]
pub const PER_LAYER_EMBEDDING: Module = inline(&[
    vocabulary("embed_tokens_per_layer", &[|at| at.fact(PER_LAYER_VOCAB), ALL_INPUTS]).never_tied(),
    copied("per_layer_model_projection", &[ALL_INPUTS, HIDDEN]),
    copied("per_layer_projection_norm", &[OWN_INPUT]),
]);

#[rustfmt::skip]
pub const PER_LAYER_INPUT: Module = inline(&[
    copied("per_layer_input_gate", &[OWN_INPUT, HIDDEN]),
    copied("per_layer_projection", &[HIDDEN, OWN_INPUT]),
    norm("post_per_layer_input_norm"),
]).when(|at| OWN_INPUT(at) > 0);

#[rustfmt::skip]
pub const SHARING_ATTENTION: Module = group("self_attn", &[
    QUERY, QUERY_NORM, OUTPUT,
    inline(&[KEY, KEY_NORM, VALUE.when(|at| !at.is(KEYS_ARE_VALUES))]).used_when(|at| !at.is(REUSES_KEYS)),
]);

#[rustfmt::skip]
const MIXTURE: Module = mlp::sparse("", &[
    ROUTER.named("router.proj"),
    copied("router.scale", &[HIDDEN]).bare(),
    copied("router.per_expert_scale", &[EXPERTS]).bare(),
    mlp::STACKED_GATE_UP, mlp::STACKED_DOWN,
    norm("pre_feedforward_layernorm_2"), norm("post_feedforward_layernorm_1"), norm("post_feedforward_layernorm_2"),
]);

/// Reads which of the last layers take their keys and values from earlier ones.
pub fn reuse_keys(config: &mut Reader, usual: u32) -> Result<Vec<bool>, Error> {
    let layers = config.model.layers;
    let first = layers.saturating_sub(config.count("num_kv_shared_layers", usual)?);
    let reuses = Vec::from_iter((0..layers.min(MAX_LAYERS)).map(|layer| layer >= first));
    config.state(REUSES_KEYS, reuses.iter().copied())?;
    Ok(reuses)
}

/// Reads the layers' own embeddings.
pub fn per_layer_inputs(config: &mut Reader) -> Done {
    let width = config.nullable(PER_LAYER_WIDTH, Some(256))?.unwrap_or(0);
    config.model.norms_per_layer += u8::from(width > 0);
    config.keep(PER_LAYER_VOCAB, 262_144)?;
    config.state(PER_LAYER_WIDTH, [width])
}

/// The heads of the layers without a window. transformers saves them layer by layer.
fn global_heads(config: &Reader) -> Result<GlobalHeads, Error> {
    let mut heads = GlobalHeads::default();
    heads.keys_are_values = config.flag("attention_k_eq_v", false)?;
    heads.head_dim = config.model.head_dim;
    heads.kv_heads = config.model.kv_heads;
    let Some(layers) = config.fields.object("per_layer_config")? else {
        heads.head_dim = config.count("global_head_dim", 512)?;
        if heads.keys_are_values {
            heads.kv_heads = config.count("num_global_key_value_heads", heads.kv_heads)?;
        }
        return Ok(heads);
    };
    let first = layers.entries().keys().next();
    if let Some(layer) = first.map(|key| layers.object(key)).transpose()?.flatten() {
        heads.head_dim = layer.count(HEAD_DIM)?.unwrap_or(heads.head_dim);
        heads.kv_heads = layer.count(KV_HEADS)?.unwrap_or(heads.kv_heads);
    }
    Ok(heads)
}

fn layers_differ(config: &mut Reader) -> Done {
    config.model.norms_per_layer = 4;
    config.model.qk_norm = QkNorm::Shared;
    let mut windowed = config.layers_of("layer_types", &["sliding_attention"], |at| at % 6 != 5)?;
    if let Some(last) = windowed.last_mut() {
        *last = false;
    }
    let tokens = config.count("sliding_window", config.defaults.window.unwrap_or(0))?;
    let layers = how_many(&windowed);
    config.model.window = (layers > 0).then_some(Window { tokens, layers });
    let (model, global) = (config.model, global_heads(config)?);
    config.model.global_heads = Some(global);
    let by_layer = |usual: u32, own: u32| {
        let layers = windowed.iter();
        layers.map(move |&windowed| if windowed { usual } else { own })
    };
    config.state(HEAD_DIM, by_layer(model.head_dim, global.head_dim))?;
    config.state(KV_HEADS, by_layer(model.kv_heads, global.kv_heads))?;
    config.state(KEYS_ARE_VALUES, by_layer(0, global.keys_are_values.into()))?;

    // The layers that reuse keys and values may have a wider MLP instead.
    let reuses = reuse_keys(config, 0)?;
    if config.flag("use_double_wide_mlp", false)? {
        let width = |&reuses: &bool| model.mlp_width.saturating_mul(1 + u32::from(reuses));
        config.state(MLP_WIDTH, reuses.iter().map(width))?;
    }
    Ok(())
}

fn mixture(config: &mut Reader) -> Done {
    if !config.flag("enable_moe_block", false)? {
        return Ok(());
    }
    routed::sizes(config)?;
    config.experts.shared_width = config.model.mlp_width;
    config.model.norms_per_layer += 3;
    routed::place(config, |_| true)
}
