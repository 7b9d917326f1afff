//! GPT-2 and its descendants: GPT-J, GPT-NeoX, BigCode and StarCoder2.

use super::prelude::*;
use crate::reader::POSITIONS;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("gpt2", &[gpt2], &[TOKENS, PLACES, layers("h.*", GPT2_LAYER), norm("ln_f")])
        .under("transformer", "transformer").layers(12).hidden(768).heads(12).vocab(50_257).tied(),
    family("gpt_bigcode", &[bigcode], &[TOKENS, PLACES, layers("h.*", BIGCODE_LAYER), norm("ln_f")])
        .under("transformer", "transformer").layers(12).hidden(768).heads(12).vocab(50_257).tied(),
    family("gptj", &[gptj], &[TOKENS, layers("h.*", GPTJ_LAYER), norm("ln_f")])
        .under("transformer", "transformer").layers(28).heads(16).vocab(50_400),
    family("gpt_neox", &[neox], NEOX_MODULES)
        .under("gpt_neox", "gpt_neox").head(LM_HEAD.named("embed_out").live("lm_head"))
        .layers(44).hidden(6144).heads(64).vocab(50_432).mlp(24_576),
    family("starcoder2", &[starcoder2], &decoder(&[ATTENTION, PLAIN_MLP, NORMS]))
        .layers(30).hidden(3072).heads(24).vocab(49_152).mlp(12_288).kv_heads(2).tied(),
];

pub const TOKENS: Module = EMBEDDING.named("wte");
pub const PLACES: Module = copied("wpe", &[|at| at.model.learned_positions.into(), HIDDEN]);
const MASKS: Module = inline(&[unused("bias"), unused("masked_bias")]);
const PLAIN_MLP: Module = mlp::dense("mlp", &[UP.named("c_fc"), DOWN.named("c_proj")]);

/// Its matrices are stored `[in, out]`.
#[rustfmt::skip]
const GPT2_LAYER: &[Module] = &[
    norm("ln_1"),
    group("attn", &[
        attention::fused("c_attn").shaped(&[HIDDEN, QKV]).dim(1).heads(&[Heads::Query; 3]),
        OUTPUT.named("c_proj").shaped(&[QUERIES, HIDDEN]).dim(0),
        MASKS,
    ]),
    norm("ln_2"),
    mlp::dense("mlp", &[
        UP.named("c_fc").shaped(&[HIDDEN, WIDTH]).dim(1),
        DOWN.named("c_proj").shaped(&[WIDTH, HIDDEN]).dim(0),
    ]),
];

#[rustfmt::skip]
const BIGCODE_LAYER: &[Module] = &[
    norm("ln_1"),
    group("attn", &[attention::fused("c_attn").grouped(), OUTPUT.named("c_proj"), MASKS]),
    norm("ln_2"),
    PLAIN_MLP,
];

#[rustfmt::skip]
const GPTJ_LAYER: &[Module] = &[
    norm("ln_1"),
    group("attn", &[QUERY.named("k_proj"), QUERY.named("v_proj"), QUERY, OUTPUT.named("out_proj"), MASKS]),
    mlp::dense("mlp", &[UP.named("fc_in"), DOWN.named("fc_out")]),
];

#[rustfmt::skip]
const NEOX_MODULES: &[Module] = &[
    EMBEDDING.named("embed_in"),
    layers("layers.*", &[NORMS, NEOX_ATTENTION, group("attention", &[MASKS, unused("rotary_emb.inv_freq")]), NEOX_MLP]),
    norm("final_layer_norm"),
];

/// Each KV head lies beside the queries that share it.
pub const NEOX_ATTENTION: Module = group(
    "attention",
    &[
        attention::fused("query_key_value").grouped(),
        OUTPUT.named("dense"),
    ],
);
pub const NEOX_MLP: Module = mlp::dense(
    "mlp",
    &[UP.named("dense_h_to_4h"), DOWN.named("dense_4h_to_h")],
);

fn gpt2(config: &mut Reader) -> Done {
    read::ungated(config, true);
    config.model.learned_positions = config.given(&POSITIONS)?.unwrap_or(1024);
    Ok(())
}

fn bigcode(config: &mut Reader) -> Done {
    let is_multi_query = config.flag("multi_query", true)?;
    config.model.kv_heads = if is_multi_query {
        1
    } else {
        config.model.heads
    };
    gpt2(config)
}

fn gptj(config: &mut Reader) -> Done {
    read::ungated(config, false);
    config.model.biases.mlp = true;
    config.model.biases.logits = true;
    config.model.norms_per_layer = 1;
    Ok(())
}

fn neox(config: &mut Reader) -> Done {
    read::ungated(config, config.flag("attention_bias", true)?);
    config.model.biases.mlp = true;
    Ok(())
}

fn starcoder2(config: &mut Reader) -> Done {
    read::ungated(config, config.flag("use_bias", true)?);
    windowed(config)
}
