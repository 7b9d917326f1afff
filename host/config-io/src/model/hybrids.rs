//! Families that mix linear attention with the softmax kind.

use shardwright_cost_model::{Architecture, LinearAttention, Recurrence};

use super::reader::{Reader, how_many};
use super::{latent, mixtures, modern};
use crate::Error;

const LINEAR: [&str; 2] = ["linear_attention", "mamba"];

/// Which layers have linear attention. Unless they are listed, all but every `period`th.
fn linear_layers(config: &Reader, period: u32) -> Result<Vec<bool>, Error> {
    config.layers_of("layer_types", &LINEAR, |layer| {
        !(layer + 1).is_multiple_of(period)
    })
}

/// Heads are given as their number and their width.
fn linear(
    kind: Recurrence,
    layers: u32,
    keys: [u32; 2],
    values: [u32; 2],
    convolution: u32,
) -> Option<LinearAttention> {
    let mut linear = LinearAttention::default();
    linear.kind = kind;
    linear.layers = layers;
    [linear.key_heads, linear.key_dim] = keys;
    [linear.value_heads, linear.value_dim] = values;
    linear.convolution = convolution;
    (layers > 0).then_some(linear)
}

pub fn qwen3_5(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = modern::qwen3(config)?;
    let layers = linear_layers(config, config.count("full_attention_interval", 4)?)?;
    let keys = [
        config.size(&["linear_num_key_heads"], 16)?,
        config.size(&["linear_key_head_dim"], 128)?,
    ];
    let values = [
        config.size(&["linear_num_value_heads"], 32)?,
        config.size(&["linear_value_head_dim"], 128)?,
    ];
    let convolution = config.count("linear_conv_kernel_dim", 4)?;
    model.gated_attention = true;
    model.linear_attention = linear(
        Recurrence::GatedDelta,
        how_many(&layers),
        keys,
        values,
        convolution,
    );
    Ok(model)
}

fn qwen_mixture(config: &mut Reader, count: u32, top_k: u32) -> Result<Architecture, Error> {
    let model = qwen3_5(config)?;
    let mut experts = mixtures::narrow(config, count, top_k, 512)?;
    experts.shared_width = config.size(&["shared_expert_intermediate_size"], 512)?;
    experts.shared_gate = true;
    mixtures::qwen(config, model, experts)
}

pub fn qwen3_next(config: &mut Reader) -> Result<Architecture, Error> {
    qwen_mixture(config, 512, 10)
}

pub fn qwen3_5_moe(config: &mut Reader) -> Result<Architecture, Error> {
    qwen_mixture(config, 256, 8)
}

pub fn minimax(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = mixtures::mixtral(config)?;
    let layers = config.layers_of("layer_types", &LINEAR, |layer| layer % 2 == 1)?;
    let heads = [model.heads, model.head_dim];
    model.linear_attention = linear(Recurrence::Lightning, how_many(&layers), heads, heads, 0);
    Ok(model)
}

pub fn glm5_next(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = latent::latent(config, [1536, 0, 256])?;
    let is_linear = linear_layers(config, 4)?;
    let nested = config.fields.object("linear_attn_config")?;
    let size = |inner, outer, default| {
        let stated = nested
            .as_ref()
            .map(|fields| fields.count(inner))
            .transpose()?;
        stated
            .flatten()
            .map_or_else(|| config.count(outer, default), Ok)
    };
    let heads = [
        size("num_heads", "linear_num_heads", 64)?,
        size("head_dim", "linear_head_dim", 128)?,
    ];
    let convolution = size("short_conv_kernel_size", "linear_conv_kernel_dim", 4)?;
    model.linear_attention = linear(
        Recurrence::ChannelDelta,
        how_many(&is_linear),
        heads,
        heads,
        convolution,
    );

    let chooses = latent::glm_indexers(config)?.into_iter().zip(is_linear);
    let indexers = chooses
        .filter(|&(own, is_linear)| own && !is_linear)
        .count();
    let sparse = latent::sparse(config, 32, indexers as u32)?;
    model.sparse_attention = Some(sparse);

    // An indexer pools its keys, and each of a layer's two blocks mixes several residual streams.
    let [hidden, streams, pool] = [
        model.hidden,
        config.count("hc_mult", 4)?,
        config.count("index_kpool", 16)?,
    ]
    .map(f64::from);
    let pooling = (pool + hidden) * f64::from(sparse.head_dim);
    let mixing = (2.0 + streams) * streams * (streams * hidden + 1.0) + 3.0;
    model.extras.layers =
        (indexers as f64 * pooling + 2.0 * f64::from(model.layers) * mixing) as i64;
    let experts = mixtures::narrow(config, 288, 8, 2048)?;
    mixtures::with_shared(config, model, experts, 1, 3)
}

/// Nemotron-H's layers, as the letters of its pattern: Mamba, attention (`*`), MLP (`-`) and experts.
fn nemotron_layers(config: &Reader) -> Result<Vec<char>, Error> {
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

pub fn nemotron_h(config: &mut Reader) -> Result<Architecture, Error> {
    let layers = nemotron_layers(config)?;
    let count = |kinds: &str| layers.iter().filter(|kind| kinds.contains(**kind)).count() as u32;
    let mut model = config.sizes_of(layers.len() as u32)?;
    if let Some(key) = ["use_bias", "mlp_bias"]
        .into_iter()
        .find(|key| config.flag(key, false).unwrap_or(false))
    {
        config
            .warnings
            .push(format!("the biases that {key} adds are not counted"));
    }
    model.gated = false;
    model.norms_per_layer = 1;
    model.attention_only_layers = Some(count("M*"));
    let keys = [
        config.size(&["mamba_n_groups", "n_groups"], 8)?,
        config.size(&["ssm_state_size"], 128)?,
    ];
    let values = [
        config.size(&["mamba_num_heads"], 128)?,
        config.size(&["mamba_head_dim"], 64)?,
    ];
    let taps = config.given(&["mamba_d_conv", "conv_kernel"])?.unwrap_or(4);
    let bias = config.flag("mamba_conv_bias", config.flag("use_conv_bias", true)?)?;
    model.linear_attention = linear(
        Recurrence::Mamba2,
        count("M"),
        keys,
        values,
        taps.saturating_add(bias.into()),
    );
    if count("E") == 0 {
        return Ok(model);
    }
    let mut experts = mixtures::narrow(config, 8, 2, 7688)?;
    experts.shared_width = config.size(&["moe_shared_expert_intermediate_size"], 7688)?;
    experts.latent_width = config.fields.count("moe_latent_size")?;
    Ok(mixtures::place(config, model, experts, |layer| {
        layers[layer as usize] == 'E'
    }))
}
