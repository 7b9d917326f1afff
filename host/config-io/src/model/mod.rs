//! Hugging Face model configs.

mod classic;
mod families;
mod gemma4;
mod hybrids;
mod latent;
mod mixtures;
mod modern;
mod names;
mod reader;

use std::path::Path;

use shardwright_cost_model::Model;

use crate::Error;
use crate::input::{CONFIG_LIMIT, Fields, parse_json, read_text};
use families::{FAMILIES, Family, Tying};
use names::{family, wrapper};
use reader::Reader;

/// A model read from a Hugging Face `config.json`. Of a multimodal model, only the language model
/// is read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelConfig {
    model: Model,
    model_type: &'static str,
    max_positions: Option<u32>,
    warnings: Vec<String>,
    expert_layers: Vec<u32>,
}

impl ModelConfig {
    /// Reads a `config.json`, or the one in a folder.
    ///
    /// # Errors
    /// If it cannot be read, or as [`ModelConfig::parse`].
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let file = if path.is_dir() {
            path.join("config.json")
        } else {
            path.to_owned()
        };
        Self::parse(
            &read_text(&file, CONFIG_LIMIT)?,
            &file.display().to_string(),
        )
    }

    /// Reads the text of a config. Errors name `place`.
    ///
    /// # Errors
    /// If it is not JSON, its architecture is unknown, or a size is missing or unsound.
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        Self::from_fields(&Fields::new(&parse_json(text, place)?, place)?)
    }

    /// A table of runs restates models in a few keys, so one of an unknown family that states every size of a dense
    /// model is read as a Llama, with a warning.
    pub(crate) fn from_row(fields: &Fields) -> Result<Self, Error> {
        let sizes = [
            "hidden_size",
            "num_hidden_layers",
            "num_attention_heads",
            "intermediate_size",
            "vocab_size",
        ];
        let dense = sizes.iter().all(|key| fields.get(key).is_some())
            && reader::EXPERTS.iter().all(|key| fields.get(key).is_none());
        match fields.text("model_type")? {
            Some(name) if dense && family(fields, fields).is_err() => {
                let mut config = Self::of_family(fields, fields, families::LLAMA)?;
                config.warnings.push(format!(
                    "unknown architecture {name:?}: estimating it as a llama of the same sizes"
                ));
                Ok(config)
            }
            _ => Self::from_fields(fields),
        }
    }

    fn from_fields(top: &Fields) -> Result<Self, Error> {
        let text_config = top.object("text_config")?;
        let fields = text_config.as_ref().unwrap_or(top);
        Self::of_family(fields, top, family(fields, top)?)
    }

    fn of_family(fields: &Fields, top: &Fields, family: &'static Family) -> Result<Self, Error> {
        let mut reader = Reader::new(fields, family, top.get("text_config").is_some());
        let mut architecture = (family.read)(&mut reader)?;
        let inner = fields.flag("tie_word_embeddings")?;
        let outer = top.flag("tie_word_embeddings")?;
        let usual = architecture.tied_embeddings;
        architecture.tied_embeddings = match wrapper(top)?.map(|wrapper| wrapper.tying) {
            Some(Tying::Either) => outer == Some(true) || inner.unwrap_or(usual),
            Some(Tying::Outer(default)) => outer.or(inner).unwrap_or(default),
            None => inner.or(outer).unwrap_or(usual),
        };
        architecture.tied_embeddings &= family.defaults.may_tie;
        architecture.fp8_block = fp8_block(top)?;
        reader.warn_of_unread_experts(&architecture);
        Ok(Self {
            model: Model::new(architecture).map_err(|error| fields.error(error))?,
            model_type: family.name,
            max_positions: reader.given(&reader::POSITIONS).ok().flatten(),
            warnings: reader.warnings,
            expert_layers: reader.expert_layers,
        })
    }

    /// Every family of language models that can be read. So can a multimodal model around one.
    pub fn model_types() -> impl Iterator<Item = &'static str> {
        FAMILIES.iter().map(|family| family.name)
    }

    /// The model. Its sizes are in [`Model::architecture`].
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The language model's family, as `model_type` spells it: `llama`, `qwen3_moe`, `deepseek_v3`,
    /// ...
    pub fn model_type(&self) -> &'static str {
        self.model_type
    }

    /// Whether a layer has experts in place of an MLP.
    pub fn has_experts(&self, layer: u32) -> bool {
        self.expert_layers.binary_search(&layer).is_ok()
    }

    /// The longest sequence that the config provides for.
    pub fn max_positions(&self) -> Option<u32> {
        self.max_positions
    }

    /// What had to be assumed. Show these to the user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn fp8_block(top: &Fields) -> Result<Option<[u32; 2]>, Error> {
    let Some(quantization) = top.object("quantization_config")? else {
        return Ok(None);
    };
    let sides = quantization
        .counts("weight_block_size")?
        .map(<[u32; 2]>::try_from);
    sides.transpose().map_err(|_| {
        quantization.error("weight_block_size must be two numbers, such as [128, 128]")
    })
}
