//! A checkpoint's `config.json`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;
use shardwright_families::{AnyConfig, CONFIG_NAME, ModelConfig, is_tower};
use shardwright_input::{self as input, CONFIG_LIMIT};

use crate::error::{At, Error, Result, shown};
use crate::torch::type_name;
use crate::{Checkpoint, Dtype};

/// The config that was given, or else the one in `folder`.
pub(crate) fn find(folder: &Path, given: Option<&Path>) -> Result<Option<PathBuf>> {
    let Some(path) = given.map(ModelConfig::file) else {
        return Ok(Some(folder.join(CONFIG_NAME)).filter(|path| path.is_file()));
    };
    path.metadata().at(&path).map(|_| Some(path))
}

pub(crate) fn text_of(json: &Json) -> String {
    format!("{json:#}\n")
}

/// transformers 5 and 4 call the weights' type this.
pub(crate) const TYPE_KEYS: [&str; 2] = ["dtype", "torch_dtype"];

/// Changes the type wherever a config, or that of one of its parts, states it.
fn set_type(config: &mut Json, kind: &str) {
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        if TYPE_KEYS.contains(&key.as_str()) {
            *value = kind.into();
        } else if key.ends_with("_config") && !key.contains("quant") && !key.contains("compression")
        {
            set_type(value, kind);
        }
    }
}

impl Checkpoint {
    /// Its config, with the name by which messages call it.
    pub(crate) fn config_json(&self) -> Result<Option<(Json, String)>> {
        Ok(match (&self.config_text, &self.config) {
            (Some(text), _) => Some((input::parse_json(text, CONFIG_NAME)?, CONFIG_NAME.into())),
            (None, Some(path)) => Some((input::read_json(path, CONFIG_LIMIT)?, shown(path))),
            (None, None) => None,
        })
    }

    pub(crate) fn read_config(&self) -> Result<Option<AnyConfig>> {
        let read = |(json, place): (Json, String)| AnyConfig::new(json, &place);
        Ok(self.config_json()?.map(read).transpose()?)
    }

    /// transformers loads a model in the type that its config names.
    pub(crate) fn set_config_dtype(&mut self, dtype: Dtype) -> Result<()> {
        if let (Some((mut json, _)), Some(kind)) = (self.config_json()?, type_name(dtype)) {
            let top = json.as_object_mut();
            if let Some(top) = top.filter(|top| !TYPE_KEYS.iter().any(|key| top.contains_key(*key)))
            {
                top.insert(TYPE_KEYS[0].into(), kind.into());
            }
            set_type(&mut json, kind);
            self.config_text = Some(text_of(&json));
        }
        Ok(())
    }

    /// Refuses shapes that were inferred from shards and are smaller than the config says. Returns whether it
    /// vouches for them, which it does if all its model's tensors are there.
    pub(crate) fn check_inferred_shapes(&self) -> Result<bool> {
        // Joining needs no config, so one that cannot be read only means that there is no check.
        let Ok(Some(AnyConfig {
            known: Some(config),
            ..
        })) = self.read_config()
        else {
            return Ok(false);
        };
        let mut listed = config.saved_tensors()?;
        let mut live = config.live_tensors()?;
        let fewest = listed.len().min(live.len());
        listed.append(&mut live);
        // The language model of a multimodal one may have been trained alone.
        let alone = listed.iter().filter_map(|(name, shape)| {
            Some((name.strip_prefix("language_model.")?.into(), shape.clone()))
        });
        listed.extend(Vec::from_iter(alone));
        let mut checked = HashSet::new();
        for tensor in self.tensors().filter(|tensor| !is_tower(tensor.name())) {
            let (name, found) = (tensor.name(), tensor.shape());
            // A state dict may have the model under keys of its own.
            let mut endings =
                std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1));
            let Some((own, expected)) = endings.find_map(|ending| listed.get_key_value(ending))
            else {
                continue;
            };
            checked.insert(own);
            // A quantised weight may pack several inputs into one element.
            let is_quantised = self.tensor(&format!("{name}_scale")).is_some();
            let dims = if is_quantised { 1 } else { found.len() };
            let sides = || found.iter().zip(expected);
            let is_within = sides().all(|(found, expected)| found <= expected);
            let is_smaller = sides().take(dims).any(|(found, expected)| found < expected);
            if found.len() == expected.len() && is_within && is_smaller {
                let problem = format!(
                    "the shards of tensor {name:?} make up {found:?}, and the config says {expected:?}"
                );
                return Err(Error::incomplete(self.path(), problem));
            }
        }
        Ok(checked.len() >= fewest)
    }
}
