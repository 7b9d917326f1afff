//! Gemma 4, whose layers differ in their heads, may reuse keys and values, and may have embeddings
//! of their own.

use shardwright_cost_model::{Architecture, GlobalHeads, QkNorm, Window};

use super::reader::{Reader, how_many};
use super::{mixtures, modern};
use crate::Error;

/// The heads of the layers without a window. transformers saves them layer by layer.
fn global_heads(config: &Reader, model: &Architecture) -> Result<GlobalHeads, Error> {
    let mut heads = GlobalHeads::default();
    heads.keys_are_values = config.flag("attention_k_eq_v", false)?;
    let (head_dim, kv_heads) = match config.fields.object("per_layer_config")? {
        Some(layers) => {
            let first = layers.entries().keys().next();
            match first.map(|key| layers.object(key)).transpose()?.flatten() {
                Some(layer) => (
                    layer.count("head_dim")?,
                    layer.count("num_key_value_heads")?,
                ),
                None => (None, None),
            }
        }
        None => (
            Some(config.count("global_head_dim", 512)?),
            config
                .fields
                .count("num_global_key_value_heads")?
                .filter(|_| heads.keys_are_values),
        ),
    };
    heads.head_dim = head_dim.unwrap_or(model.head_dim);
    heads.kv_heads = kv_heads.unwrap_or(model.kv_heads);
    Ok(heads)
}

fn dense(config: &mut Reader, window: u32) -> Result<Architecture, Error> {
    let mut model = modern::gemma(config)?;
    model.norms_per_layer = 4;
    model.qk_norm = QkNorm::Shared;
    let mut windowed = config.layers_of("layer_types", &["sliding_attention"], |layer| {
        layer % 6 != 5
    })?;
    if let Some(last) = windowed.last_mut() {
        *last = false;
    }
    let (tokens, layers) = (config.count("sliding_window", window)?, how_many(&windowed));
    model.window = (layers > 0).then_some(Window { tokens, layers });
    let global = global_heads(config, &model)?;
    model.global_heads = Some(global);

    // The last layers may take their keys and values from earlier ones, and have a wider MLP instead.
    let input = f64::from(model.hidden) + f64::from(model.biases.qkv);
    let keys_and_values = |projections: f64, heads: u32, width: u32| {
        (projections * f64::from(heads) * input + 1.0) * f64::from(width)
    };
    let wider = f64::from(config.flag("use_double_wide_mlp", false)?)
        * 3.0
        * f64::from(model.hidden)
        * f64::from(model.mlp_width);
    let sharing = config.count("num_kv_shared_layers", 0)? as usize;
    let change = windowed.iter().rev().take(sharing).map(|&windowed| {
        wider
            - match windowed {
                true => keys_and_values(2.0, model.kv_heads, model.head_dim),
                false => keys_and_values(
                    2.0 - f64::from(global.keys_are_values),
                    global.kv_heads,
                    global.head_dim,
                ),
            }
    });
    model.extras.layers = change.sum::<f64>() as i64;
    Ok(model)
}

pub fn unified(config: &mut Reader) -> Result<Architecture, Error> {
    dense(config, 1024)
}

pub fn text(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = dense(config, 512)?;
    let [layers, hidden] = [model.layers, model.hidden].map(f64::from);
    let mut in_each_layer = 0.0;
    let width = f64::from(
        config
            .nullable("hidden_size_per_layer_input", Some(256))?
            .unwrap_or(0),
    );
    if width > 0.0 {
        let rows = f64::from(config.count("vocab_size_per_layer_input", 262_144)?);
        model.extras.embedding = ((rows + hidden) * layers * width + width) as u64;
        model.norms_per_layer += 1;
        in_each_layer += 2.0 * hidden * width;
    }
    if config.flag("enable_moe_block", false)? {
        // The dense MLP stays beside the experts, and the router scales its input and each expert.
        let mut experts = mixtures::narrow(config, 128, 8, 704)?;
        experts.shared_width = model.mlp_width;
        model.norms_per_layer += 3;
        in_each_layer += hidden + f64::from(experts.routed);
        model = mixtures::place(config, model, experts, |_| true);
    }
    model.extras.layers = model
        .extras
        .layers
        .saturating_add((layers * in_each_layer) as i64);
    Ok(model)
}
