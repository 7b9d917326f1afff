//! What a Llama's config says about its arithmetic. Whatever this example does not compute is refused.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use shardwright_placement::ModelConfig;

pub struct Settings {
    pub config: ModelConfig,
    pub layers: usize,
    pub hidden: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    /// The module that gives the logits.
    pub output_layer: &'static str,
    pub epsilon: f32,
    /// The angle by which each pair of a head's elements turns from one position to the next.
    frequencies: Vec<f32>,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let config = ModelConfig::read(folder)?;
        let json: Value = serde_json::from_slice(&std::fs::read(ModelConfig::file(folder))?)?;
        let family = config.model_type();
        ensure!(family == "llama", "the model is a {family}, and no llama");
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "{activation} is not supported");
        for key in ["attention_bias", "mlp_bias"] {
            ensure!(json[key] != true, "{key} is not supported");
        }
        let sizes = *config.model().architecture();
        Ok(Self {
            config,
            layers: sizes.layers as usize,
            hidden: sizes.hidden as usize,
            head_dim: sizes.head_dim as usize,
            vocabulary: sizes.vocab as usize,
            output_layer: match sizes.tied_embeddings {
                true => "model.embed_tokens",
                false => "lm_head",
            },
            epsilon: json["rms_norm_eps"].as_f64().unwrap_or(1e-6) as f32,
            frequencies: frequencies(&json, sizes.head_dim)?,
        })
    }

    /// The sine and the cosine for each pair of a head's elements.
    pub fn rotation(&self, position: usize) -> Vec<(f32, f32)> {
        let turn = |frequency| f32::sin_cos(position as f32 * frequency);
        self.frequencies.iter().map(turn).collect()
    }
}

fn frequencies(json: &Value, head_dim: u32) -> Result<Vec<f32>> {
    let rope = match &json["rope_scaling"] {
        Value::Null => &json["rope_parameters"],
        older => older,
    };
    let find = |key: &str| rope[key].as_f64().or(json[key].as_f64());
    let number = |key: &str| find(key).with_context(|| format!("the config lacks {key}"));
    let is_whole = find("partial_rotary_factor").is_none_or(|part| part == 1.0);
    ensure!(is_whole, "partial_rotary_factor is not supported");
    let theta = find("rope_theta").unwrap_or(10_000.0);
    let frequency = |pair: u32| {
        let plain = theta.powf(-2.0 * f64::from(pair) / f64::from(head_dim));
        match rope["rope_type"].as_str().or(rope["type"].as_str()) {
            None | Some("default") => Ok(plain as f32),
            Some("llama3") => {
                // Pairs that turn seldom within the original context are slowed down, and a band is blended.
                let turns = number("original_max_position_embeddings")? * plain / TAU;
                let few = number("low_freq_factor")?;
                let kept = ((turns - few) / (number("high_freq_factor")? - few)).clamp(0.0, 1.0);
                Ok((plain * (kept + (1.0 - kept) / number("factor")?)) as f32)
            }
            Some(other) => bail!("rotary scaling of the type {other} is not supported"),
        }
    };
    (0..head_dim / 2).map(frequency).collect()
}
