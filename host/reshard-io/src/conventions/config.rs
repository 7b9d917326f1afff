//! The model's `config.json`, as conversions need it.

use serde_json::Value as Json;
use shardwright_config_io::ModelConfig;
use shardwright_config_io::input::{self, CONFIG_LIMIT};
use shardwright_cost_model::Architecture;

use crate::error::{Error, Result, shown};
use crate::formats::torch_tensor::TorchType;
use crate::model::CONFIG_NAME;
use crate::{Checkpoint, Dtype};

pub(crate) struct Config {
    pub json: Json,
    /// `None` if the family is not known.
    pub known: Option<ModelConfig>,
    /// Whether it was made from the trainer's arguments.
    pub is_made: bool,
}

fn json_of(checkpoint: &Checkpoint) -> Result<Option<(Json, String)>> {
    Ok(match (&checkpoint.config_text, checkpoint.config()) {
        (Some(text), _) => Some((input::parse_json(text, CONFIG_NAME)?, CONFIG_NAME.into())),
        (None, Some(path)) => Some((input::read_json(path, CONFIG_LIMIT)?, shown(path))),
        (None, None) => None,
    })
}

fn text_of(json: &Json) -> String {
    format!("{json:#}\n")
}

/// transformers loads a model in the type that its config names.
pub(super) fn set_dtype(checkpoint: &mut Checkpoint, dtype: Dtype) -> Result<()> {
    if let (Some((Json::Object(mut json), _)), Some(kind)) =
        (json_of(checkpoint)?, TorchType::of(dtype, false))
    {
        // transformers 4 calls it torch_dtype.
        let keys = Vec::from_iter(
            ["dtype", "torch_dtype"]
                .into_iter()
                .filter(|key| json.contains_key(*key)),
        );
        for key in if keys.is_empty() { vec!["dtype"] } else { keys } {
            json.insert(key.into(), kind.name.into());
        }
        checkpoint.config_text = Some(text_of(&Json::Object(json)));
    }
    Ok(())
}

impl Config {
    pub fn of(checkpoint: &Checkpoint) -> Result<Option<Self>> {
        json_of(checkpoint)?
            .map(|(json, place)| Self::new(json, &place, false))
            .transpose()
    }

    pub fn new(json: Json, place: &str, is_made: bool) -> Result<Self> {
        let stated = json["text_config"]["model_type"]
            .as_str()
            .or(json["model_type"].as_str());
        let known = match ModelConfig::parse(&json.to_string(), place) {
            Ok(known) => Some(known),
            Err(_)
                if stated.is_some_and(|stated| {
                    ModelConfig::model_types().all(|known| known != stated)
                }) =>
            {
                None
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Self {
            json,
            known,
            is_made,
        })
    }

    /// The text to write, unless the source's own file will do.
    pub fn made_text(&self) -> Option<String> {
        self.is_made.then(|| text_of(&self.json))
    }

    /// Of the whole model, vision tower and all.
    pub fn model_type(&self) -> &str {
        let known = self.known.as_ref().map(ModelConfig::model_type);
        known
            .filter(|_| !self.is_multimodal())
            .or(self.json["model_type"].as_str())
            .unwrap_or_default()
    }

    pub fn is_multimodal(&self) -> bool {
        self.json["text_config"].is_object() || self.json["vision_config"].is_object()
    }

    pub fn is_tied(&self) -> bool {
        let known = self
            .known
            .as_ref()
            .map(|known| known.model().architecture().tied_embeddings);
        known
            .or(self.json["tie_word_embeddings"].as_bool())
            .unwrap_or(false)
    }

    /// The sizes of a model of one of these families.
    pub fn require(&self, families: &[&str], whose: &str) -> Result<&Architecture> {
        let known = self
            .known
            .as_ref()
            .filter(|_| families.contains(&self.model_type()));
        known
            .map(|known| known.model().architecture())
            .ok_or_else(|| {
                Error::options(format!(
                    "{whose} names are not mapped for model type {:?}; they are for {}",
                    self.model_type(),
                    families.join(", ")
                ))
            })
    }

    /// A setting of the rotary embedding, wherever this version of transformers keeps it.
    pub fn rope(&self, key: &str) -> &Json {
        let places = [
            &self.json["rope_parameters"][key],
            &self.json["rope_scaling"][key],
            &self.json[key],
        ];
        places
            .into_iter()
            .find(|value| !value.is_null())
            .unwrap_or(&Json::Null)
    }
}
