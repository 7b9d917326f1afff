//! The ways to stretch a rotary embedding to longer sequences.

use std::fmt;

use serde_json::{Value, json};

use crate::AnyConfig;

/// A way to stretch the rotary embedding.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "the fields are transformers' keys")]
pub enum Scaling {
    /// It is not stretched.
    None,
    /// Positions are divided by the factor.
    Linear { factor: f64 },
    /// Llama 3's, which slows only the low frequencies.
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_positions: f64,
    },
    /// YaRN.
    Yarn(Yarn),
    /// One of another name.
    Other(String),
}

/// YaRN's parameters, as DeepSeek defined them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// How many times longer sequences get.
    pub factor: f64,
    /// How long they were.
    pub original_positions: f64,
    /// The frequencies with more turns than this are left alone.
    pub beta_fast: f64,
    /// Those with fewer are slowed by the whole factor.
    pub beta_slow: f64,
    /// Whether the ends of the range between are rounded to whole dimensions.
    pub truncate: bool,
    /// The rotated parts grow by the gain of this, over that of `mscale_all_dim`.
    pub mscale: f64,
    /// Latent attention's scores grow by the square of its gain.
    pub mscale_all_dim: f64,
}

impl Yarn {
    fn gain(&self, mscale: f64) -> f64 {
        1.0 + 0.1 * mscale * self.factor.ln()
    }

    /// transformers' `attention_factor`.
    fn attention_factor(&self) -> f64 {
        self.gain(self.mscale) / self.gain(self.mscale_all_dim)
    }
}

impl Scaling {
    /// The same, unless its factor changes nothing.
    #[must_use]
    pub fn simplified(self) -> Self {
        match self {
            Self::Linear { factor: 1.0 }
            | Self::Llama3 { factor: 1.0, .. }
            | Self::Yarn(Yarn { factor: 1.0, .. }) => Self::None,
            other => other,
        }
    }

    /// As a config's `rope_scaling`.
    pub fn to_json(&self) -> Value {
        match *self {
            Self::None => Value::Null,
            Self::Linear { factor } => json!({"rope_type": "linear", "factor": factor}),
            Self::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_positions,
            } => json!({
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low_freq_factor,
                "high_freq_factor": high_freq_factor,
                "original_max_position_embeddings": original_positions as u64,
            }),
            Self::Yarn(yarn) => {
                let mut keys = json!({
                    "rope_type": "yarn",
                    "factor": yarn.factor,
                    "original_max_position_embeddings": yarn.original_positions as u64,
                    "beta_fast": yarn.beta_fast,
                    "beta_slow": yarn.beta_slow,
                });
                if yarn.mscale_all_dim != 0.0 {
                    keys["mscale"] = yarn.mscale.into();
                    keys["mscale_all_dim"] = yarn.mscale_all_dim.into();
                }
                // transformers reads the pair only if neither is 0.
                if yarn.mscale == 0.0 || (yarn.mscale_all_dim == 0.0 && yarn.mscale != 1.0) {
                    keys["attention_factor"] = yarn.attention_factor().into();
                }
                if !yarn.truncate {
                    keys["truncate"] = false.into();
                }
                keys
            }
            Self::Other(ref kind) => json!({"rope_type": kind}),
        }
    }

    pub(crate) fn of(config: &AnyConfig, is_latent: bool) -> Self {
        let number = |key| config.rope(key).as_f64();
        let positions = config.json["max_position_embeddings"].as_f64();
        let outer = config.json["original_max_position_embeddings"].as_f64();
        let original = outer
            .or(number("original_max_position_embeddings"))
            .or(positions);
        let kind = config
            .rope("rope_type")
            .as_str()
            .or(config.rope("type").as_str());
        let kind = kind.unwrap_or("default");
        let known = || match kind {
            "default" => Some(Self::None),
            "linear" => Some(Self::Linear {
                factor: number("factor")?,
            }),
            "llama3" => Some(Self::Llama3 {
                factor: number("factor")?,
                low_freq_factor: number("low_freq_factor")?,
                high_freq_factor: number("high_freq_factor")?,
                original_positions: original?,
            }),
            "yarn" => {
                let given = |key| number(key).filter(|&value| value != 0.0);
                let mut yarn = Yarn {
                    factor: number("factor").or_else(|| Some(positions? / original?))?,
                    original_positions: original?,
                    beta_fast: given("beta_fast").unwrap_or(32.0),
                    beta_slow: given("beta_slow").unwrap_or(1.0),
                    truncate: *config.rope("truncate") != false,
                    mscale: 1.0,
                    mscale_all_dim: 0.0,
                };
                let pair = given("mscale").zip(given("mscale_all_dim"));
                let stated = number("attention_factor");
                if let (Some(pair), None) = (pair, stated) {
                    (yarn.mscale, yarn.mscale_all_dim) = pair;
                } else if stated.is_some() || (is_latent && given("mscale_all_dim").is_some()) {
                    yarn.mscale_all_dim =
                        given("mscale_all_dim").filter(|_| is_latent).unwrap_or(0.0);
                    let gain = stated.unwrap_or(yarn.gain(1.0)) * yarn.gain(yarn.mscale_all_dim);
                    yarn.mscale = (gain - 1.0) / (yarn.gain(1.0) - 1.0);
                }
                let changes_nothing =
                    yarn.factor == 1.0 && stated.is_none_or(|stated| stated == 1.0);
                (yarn.factor > 1.0 || changes_nothing).then_some(Self::Yarn(yarn))
            }
            _ => None,
        };
        known().map_or_else(|| Self::Other(kind.into()), Self::simplified)
    }

    /// What becomes of a frequency of the embedding. `None` for YaRN and others, which do more than change those.
    pub fn stretched(&self, frequency: f64) -> Option<f64> {
        match *self {
            Self::None => Some(frequency),
            Self::Linear { factor } => Some(frequency / factor),
            Self::Llama3 {
                factor,
                low_freq_factor,
                high_freq_factor,
                original_positions,
            } => {
                let turns = original_positions * frequency / std::f64::consts::TAU;
                let kept = ((turns - low_freq_factor) / (high_freq_factor - low_freq_factor))
                    .clamp(0.0, 1.0);
                Some(frequency * (kept + (1.0 - kept) / factor))
            }
            Self::Yarn(_) | Self::Other(_) => None,
        }
    }

    /// Whether the two compute the same.
    pub fn is_like(&self, other: &Self, is_latent: bool) -> bool {
        let (Self::Yarn(ours), Self::Yarn(theirs)) = (self, other) else {
            return self == other;
        };
        let with_our_gains = Yarn {
            mscale: ours.mscale,
            mscale_all_dim: ours.mscale_all_dim,
            ..*theirs
        };
        *ours == with_our_gains
            && (ours.attention_factor() - theirs.attention_factor()).abs() < 1e-9
            && (!is_latent || ours.mscale_all_dim == theirs.mscale_all_dim)
    }
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            _ => self.to_json().fmt(f),
        }
    }
}
