//! Gemma 3n, which carries several residual streams and computes on one of them.

use shardwright_input::Fields;

use super::prelude::*;
use super::{gemma, gemma4};

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("gemma3n_text", gemma3n, MODULES).with_extras()
        .layers(35).hidden(2048).heads(8).vocab(262_400).mlp(16_384).kv_heads(2).head_dim(256).tied(),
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

fn gemma3n(config: &mut Reader) -> Result<Architecture, Error> {
    // The MLP's width is given once, or for each layer. The planner takes the narrowest, and the rest are extras.
    let layers = config.layers()?;
    let mut model = match config
        .fields
        .get(MLP_WIDTH)
        .filter(|width| width.is_array())
    {
        None => config.sizes()?,
        Some(_) => {
            let widths = config.fields.required(MLP_WIDTH, Fields::counts)?;
            if widths.len() != layers as usize {
                let problem = format!(
                    "{MLP_WIDTH} lists {} layers, but the model has {layers}",
                    widths.len()
                );
                return Err(config.fields.error(problem));
            }
            config.defaults.mlp_width = widths.iter().copied().min();
            config.state(MLP_WIDTH, widths)?;
            config.sizes_of(layers, &[])?
        }
    };
    model.biases.qkv = config.flag("attention_bias", false)?;
    model.biases.attention_output = model.biases.qkv;
    model.gelu_gate = true;
    model.norms_per_layer = 6;
    model.qk_norm = QkNorm::Shared;
    model.window = config.window(Some(512), layers - layers / 5)?;
    gemma4::reuse_keys(config, layers, 15)?;
    gemma4::per_layer_inputs(config, &mut model)?;
    config.keep(ALTUP_NUM_INPUTS, 4)?;
    config.keep(LAUREL_RANK, 64)?;
    Ok(model)
}
