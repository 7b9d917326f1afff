//! The type in which a checkpoint's config says that its weights are stored.

use serde_json::Value;
use shardwright_cost_model::serving::WeightType;

/// What a config's `quantization_config` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantisation {
    /// There is none.
    None,
    /// The weights have this type.
    Known(WeightType),
    /// They are quantised in some other way.
    Other,
}

impl Quantisation {
    pub(crate) fn of(config: Option<&Value>) -> Self {
        match config.filter(|config| config.is_object()) {
            Some(config) => weight_type(config).map_or(Self::Other, Self::Known),
            None => Self::None,
        }
    }
}

fn weight_type(config: &Value) -> Option<WeightType> {
    let method = config["quant_algo"]
        .as_str()
        .or(config["quant_method"].as_str())?;
    match method.to_lowercase().as_str() {
        "fp8" | "fbgemm_fp8" => Some(WeightType::Fp8),
        "nvfp4" => Some(WeightType::Nvfp4),
        "mxfp4" => Some(WeightType::Mxfp4),
        "awq" | "gptq" => (config["bits"] == 4).then_some(WeightType::Int4),
        "compressed-tensors" => {
            let mut groups = config["config_groups"].as_object()?.values().map(of_group);
            let first = groups.next()?;
            first.filter(|_| groups.all(|other| other == first))
        }
        _ => None,
    }
}

/// The type of one group of layers under compressed-tensors.
fn of_group(group: &Value) -> Option<WeightType> {
    let weights = &group["weights"];
    let has_narrow_inputs = group["input_activations"]["num_bits"] == 8;
    match (weights["type"].as_str()?, weights["num_bits"].as_u64()?) {
        ("float", 8) => Some(WeightType::Fp8),
        ("float", 4) if weights["group_size"] == 32 => Some(WeightType::Mxfp4),
        ("float", 4) => Some(WeightType::Nvfp4),
        ("int", 8) if has_narrow_inputs => Some(WeightType::Int8),
        ("int", 4) if has_narrow_inputs => Some(WeightType::W4A8),
        ("int", 4) => Some(WeightType::Int4),
        _ => None,
    }
}
