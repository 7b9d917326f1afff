//! Gemma 3n, which carries several residual streams and computes on one of them.

use shardwright_input::Fields;

use super::prelude::*;
use super::{gemma, gemma4};

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("gemma3n_text", &[read::attention_bias, shared_qk_norm, gemma3n], MODULES).sized_by(sizes).with_extras()
        .in_other_order()
        .layers(35).hidden(2048).heads(8).vocab(262_400).mlp(16_384).kv_heads(2).head_dim(256).tied().window(512),
];

pub static WRAPPERS: &[Wrapper] = &[wrapper("gemma3n", "gemma3n_text", Tying::Outer(true))];

const ALTUP_NUM_INPUTS: &str = "altup_num_inputs";
const LAUREL_RANK: &str = "laurel_rank";

const STREAMS: Size = |at| at.fact(ALTUP_NUM_INPUTS);
const OTHER_STREAMS: Size = |at| STREAMS(at).saturating_sub(1);
const LAUREL: Size = |at| at.fact(LAUREL_RANK);

#[rustfmt::skip]
const MODULES: &[Module] = &[
    EMBEDDING,
    gemma4::PER_LAYER_EMBEDDING,
    copied("altup_projections.*", &[HIDDEN, HIDDEN]).times(OTHER_STREAMS),
    layers("layers.*", &[
        gemma::FOUR_NORMS,
        gemma4::SHARING_ATTENTION,
        DENSE_MLP,
        gemma4::PER_LAYER_INPUT,
        group("altup", &[
            copied("correct_output_scale", &[HIDDEN]).bare(),
            copied("correction_coefs", &[STREAMS, STREAMS]),
            copied("prediction_coefs", &[|at| STREAMS(at) * STREAMS(at), STREAMS]),
            copied("modality_router", &[STREAMS, HIDDEN]),
            norm("router_norm"),
        ]),
        group("laurel", &[
            copied("linear_left", &[LAUREL, HIDDEN]),
            copied("linear_right", &[HIDDEN, LAUREL]),
            norm("post_laurel_norm"),
        ]),
    ]),
    copied("altup_unembed_projections.*", &[HIDDEN, HIDDEN]).times(OTHER_STREAMS),
    FINAL_NORM,
];

/// The MLP's width is given once, or for each layer. The planner takes the narrowest, and the rest are extras.
fn sizes(config: &mut Reader) -> Done {
    if config
        .fields
        .get(MLP_WIDTH)
        .is_some_and(|width| width.is_array())
    {
        let widths = config.fields.required(MLP_WIDTH, Fields::counts)?;
        let (listed, layers) = (widths.len(), config.layers()?);
        if listed != layers as usize {
            return config.refuse(format!(
                "{MLP_WIDTH} lists {listed} layers, but the model has {layers}"
            ));
        }
        config.defaults.mlp_width = widths.iter().copied().min();
        config.defaults.mlp_keys = &[];
        config.state(MLP_WIDTH, widths)?;
    }
    config.sizes()
}

fn gemma3n(config: &mut Reader) -> Done {
    config.model.gelu_gate = true;
    config.model.norms_per_layer = 6;
    config.window_except_every(5)?;
    gemma4::reuse_keys(config, 15)?;
    gemma4::per_layer_inputs(config)?;
    config.keep(ALTUP_NUM_INPUTS, 4)?;
    config.keep(LAUREL_RANK, 64)
}
