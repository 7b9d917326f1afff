//! Nemotron-H, each of whose layers is one mixer: Mamba, attention, an MLP or experts.

use shardwright_cost_model::Recurrence;

use super::prelude::*;
use crate::reader::how_many;

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("nemotron_h", &[nemotron_h], MODULES).under("backbone", "model")
        .sized_by(|config| config.sizes_with(kinds_of_layers(config)?.len() as u32))
        .layers(4).vocab(131_072).mlp(21_504).mlp_keys(&["intermediate_size"]).kv_heads(8).head_dim(128).never_tied()
        .experts(8, 2).expert_width(7688),
];

const IS_ATTENTION: &str = "is attention";
const IS_MLP: &str = "is an MLP";
const HAS_CONVOLUTION_BIAS: &str = "use_conv_bias";

const BY_HEAD: &[Heads] = &[Heads::LinearValue];
const LATENT: Size = |at| at.mixture().latent_width.unwrap_or(0).into();
const EXPERT_INPUT: Size = |at| at.mixture().latent_width.unwrap_or(at.model.hidden).into();

#[rustfmt::skip]
const MODULES: &[Module] = &[
    EMBEDDING.named("embeddings"),
    layers("layers.*", &[
        norm("norm"),
        // A prediction layer ends in one.
        norm("final_layernorm").used_when(NEVER),
        MAMBA,
        ATTENTION.named("mixer").when(|at| at.is(IS_ATTENTION)),
        mlp::dense("mixer", &[UP, DOWN]).when(|at| at.is(IS_MLP)),
        MIXTURE,
    ]),
    norm("norm_f"),
];

#[rustfmt::skip]
const MAMBA: Module = group("mixer", &[
    // It gives z, x, B, C and the step size.
    column("dt_bias", &[LINEAR_HEADS]).bare().heads(BY_HEAD),
    column("A_log", &[LINEAR_HEADS]).bare().heads(BY_HEAD),
    column("D", &[LINEAR_HEADS]).bare().heads(BY_HEAD),
    column("conv1d", &[LINEAR_QKV, ONE, |at| CONVOLUTION(at).saturating_sub(at.fact(HAS_CONVOLUTION_BIAS))]).dim(0)
        .heads(&[Heads::LinearValue, Heads::LinearKey, Heads::LinearKey]).bias(|at| at.is(HAS_CONVOLUTION_BIAS)),
    column("in_proj", &[|at| LINEAR_VALUES(at) + LINEAR_QKV(at) + LINEAR_HEADS(at), HIDDEN])
        .heads(&[Heads::LinearValue, Heads::LinearValue, Heads::LinearKey, Heads::LinearKey, Heads::LinearStep]),
    head_norm("norm", &[LINEAR_VALUES]).heads(BY_HEAD),
    row("out_proj", &[HIDDEN, LINEAR_VALUES]).heads(BY_HEAD),
]).when(LINEAR);

#[rustfmt::skip]
const MIXTURE: Module = mlp::sparse("mixer", &[
    experts(&[UP.shaped(&[WIDTH, EXPERT_INPUT]), DOWN.shaped(&[EXPERT_INPUT, WIDTH])]),
    ROUTER.keeps_type(), ROUTER_BIAS.keeps_type(),
    mlp::shared("shared_experts", &[UP, DOWN]),
    copied("fc1_latent_proj", &[LATENT, HIDDEN]),
    copied("fc2_latent_proj", &[HIDDEN, LATENT]),
]);

/// The layers, as the letters of its pattern: Mamba, attention (`*`), MLP (`-`) and experts.
fn kinds_of_layers(config: &Reader) -> Result<Vec<char>, Error> {
    let fields = config.fields;
    let listed = fields
        .texts("layers_block_type")?
        .or(fields.texts("layer_types")?);
    let Some(kinds) = listed else {
        let pattern = fields.required("hybrid_override_pattern", |fields, key| fields.text(key))?;
        return match pattern.chars().find(|letter| !"M*-E".contains(*letter)) {
            Some(letter) => Err(fields.error(format!(
                "hybrid_override_pattern has {letter:?}, and may have only M, *, - and E"
            ))),
            None => Ok(pattern.chars().collect()),
        };
    };
    let letter = |kind: &str| match kind {
        "linear_attention" | "mamba" => Ok('M'),
        "full_attention" | "attention" => Ok('*'),
        "mlp" => Ok('-'),
        "moe" => Ok('E'),
        _ => Err(fields.error(format!(
            "unknown kind of layer {kind:?}; expected mamba, attention, mlp or moe"
        ))),
    };
    kinds.into_iter().map(letter).collect()
}

fn nemotron_h(config: &mut Reader) -> Done {
    let kinds = kinds_of_layers(config)?;
    let are = |letters: &str| Vec::from_iter(kinds.iter().map(|kind| letters.contains(*kind)));
    let is_set = |key: &&str| config.flag(key, false).unwrap_or(false);
    if let Some(key) = ["use_bias", "mlp_bias"].into_iter().find(is_set) {
        let warning = format!("the biases that {key} adds are not counted");
        config.warnings.push(warning);
    }
    config.model.gated = false;
    config.model.norms_per_layer = 1;
    config.model.attention_only_layers = Some(how_many(&are("M*")));
    config.state(IS_ATTENTION, are("*"))?;
    config.state(IS_MLP, are("-"))?;

    let groups = config.size(&["mamba_n_groups", "n_groups"], 8)?;
    let state = config.size(&["ssm_state_size"], 128)?;
    let mut mamba = read::linear(Recurrence::Mamba2, groups, state);
    mamba.value_heads = config.size(&["mamba_num_heads"], 128)?;
    mamba.value_dim = config.size(&["mamba_head_dim"], 64)?;
    let taps = config.given(&["mamba_d_conv", "conv_kernel"])?.unwrap_or(4);
    let bias = config.flag("mamba_conv_bias", config.flag(HAS_CONVOLUTION_BIAS, true)?)?;
    config.state(HAS_CONVOLUTION_BIAS, [bias])?;
    mamba.convolution = taps.saturating_add(bias.into());
    read::place_linear(config, mamba, &are("M"))?;
    if !kinds.contains(&'E') {
        return Ok(());
    }
    routed::sizes(config)?;
    config.experts.shared_width = config.size(&["moe_shared_expert_intermediate_size"], 7688)?;
    config.experts.latent_width = config.fields.count("moe_latent_size")?;
    routed::place(config, |layer| kinds[layer as usize] == 'E')
}
