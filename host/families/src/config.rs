//! Hugging Face model configs.

use std::path::{Path, PathBuf};

use shardwright_cost_model::serving::ServedModel;
use shardwright_cost_model::{Job, Model, Precision};
use shardwright_input::{CONFIG_LIMIT, Error, Fields, parse_json, read_text};

use crate::Quantisation;
use crate::families::{LLAMA, families};
use crate::family::{Family, MegatronModel, Tying, Wrapper};
use crate::lookup::{family, family_named, wrapper};
use crate::reader::{self, Reader};
use crate::sizes::{Facts, HAS_EXPERTS, PREDICTION_LAYERS, Sizes};

/// The file that holds a model's config.
pub const CONFIG_NAME: &str = "config.json";

/// A model of a known family, read from a Hugging Face `config.json`. Of a multimodal model, only
/// the language model is read.
#[derive(Clone)]
pub struct ModelConfig {
    pub(crate) model: Model,
    pub(crate) family: &'static Family,
    pub(crate) setting: Setting,
    pub(crate) task: Task,
    facts: Facts,
    max_positions: Option<u32>,
    quantisation: Quantisation,
    warnings: Vec<String>,
}

/// What a language model is a part of.
#[derive(Clone, Copy)]
pub(crate) enum Setting {
    Alone,
    Inside(&'static Wrapper),
    InsideUnknown,
}

/// What follows a model's last layer, by the class that its config names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Task {
    NextToken,
    /// A head of its own, whose width the config need not give, as in a reward model.
    OwnHead,
    /// Nothing, and its names lack the part that tells the body from a head.
    Bare,
}

impl Task {
    fn of(top: &Fields) -> Self {
        let class = top.get("architectures").and_then(|all| all[0].as_str());
        match class.unwrap_or_default() {
            class if class.ends_with("Classification") || class.ends_with("QuestionAnswering") => {
                Self::OwnHead
            }
            class if class.ends_with("Model") && !class.contains("Head") => Self::Bare,
            _ => Self::NextToken,
        }
    }
}

impl std::fmt::Debug for ModelConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("ModelConfig");
        fields
            .field("model_type", &self.model_type())
            .field("model", &self.model);
        fields.finish_non_exhaustive()
    }
}

impl PartialEq for ModelConfig {
    fn eq(&self, other: &Self) -> bool {
        self.all_model_types().eq(other.all_model_types())
            && (&self.model, self.task, &self.facts) == (&other.model, other.task, &other.facts)
            && self.quantisation == other.quantisation
            && (self.max_positions, &self.warnings) == (other.max_positions, &other.warnings)
    }
}

impl Eq for ModelConfig {}

impl ModelConfig {
    /// Reads a `config.json`, or the one in a folder.
    ///
    /// # Errors
    /// If it cannot be read, or as [`ModelConfig::parse`].
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = Self::file(path.as_ref());
        let text = read_text(&file, CONFIG_LIMIT)?;
        Self::parse(&text, &file.display().to_string())
    }

    /// The config that `path` stands for: itself, or the one in it if it is a folder.
    pub fn file(path: &Path) -> PathBuf {
        if path.is_dir() {
            path.join(CONFIG_NAME)
        } else {
            path.into()
        }
    }

    /// Reads the text of a config. Errors name `place`.
    ///
    /// # Errors
    /// If it is not JSON, its architecture is unknown, or a size is missing or unsound.
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        Self::from_fields(&Fields::new(&parse_json(text, place)?, place)?)
    }

    /// Reads a model that is restated in a few keys, as in a table of runs. One of an unknown family that
    /// states every size of a dense model is taken for a Llama, with a warning.
    ///
    /// # Errors
    /// As [`ModelConfig::parse`].
    pub fn from_row(fields: &Fields) -> Result<Self, Error> {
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
                let mut config = Self::of_family(fields, fields, &LLAMA)?;
                config.warnings.push(format!(
                    "unknown architecture {name:?}: estimating it as a llama of the same sizes"
                ));
                Ok(config)
            }
            _ => Self::from_fields(fields),
        }
    }

    pub(crate) fn from_fields(top: &Fields) -> Result<Self, Error> {
        let text_config = top.object("text_config")?;
        let fields = text_config.as_ref().unwrap_or(top);
        Self::of_family(fields, top, family(fields, top)?)
    }

    fn of_family(fields: &Fields, top: &Fields, family: &'static Family) -> Result<Self, Error> {
        let is_nested = top.get("text_config").is_some();
        let mut reader = Reader::new(fields, family.name, family.defaults, is_nested);
        for step in [family.sizes].iter().chain(family.steps) {
            step(&mut reader)?;
        }
        let mut architecture = reader.model;
        let inner = fields.flag("tie_word_embeddings")?;
        let outer = top.flag("tie_word_embeddings")?;
        let usual = architecture.tied_embeddings;
        let wrapper = wrapper(top)?;
        architecture.tied_embeddings = match wrapper.map(|wrapper| wrapper.tying) {
            Some(Tying::Either) => outer == Some(true) || inner.unwrap_or(usual),
            Some(Tying::Outer(default)) => outer.or(inner).unwrap_or(default),
            Some(Tying::Inner) | None => inner.or(outer).unwrap_or(usual),
        };
        architecture.tied_embeddings &= reader.defaults.may_tie;
        architecture.fp8_block = fp8_block(top)?;
        reader.keep(PREDICTION_LAYERS, 0)?;
        reader.warn_of_unread_experts();
        reader.warnings.extend(family.caveat.map(String::from));
        let is_multimodal = is_nested || top.get("vision_config").is_some();
        let mut config = Self {
            model: Model::new(architecture).map_err(|error| fields.error(error))?,
            family,
            setting: match wrapper {
                _ if !is_multimodal => Setting::Alone,
                Some(wrapper) => Setting::Inside(wrapper),
                None => Setting::InsideUnknown,
            },
            task: Task::of(top),
            max_positions: reader.given(&reader::POSITIONS).ok().flatten(),
            quantisation: Quantisation::of(
                top.get("quantization_config")
                    .or(fields.get("quantization_config")),
            ),
            warnings: reader.warnings,
            facts: reader.facts,
        };
        if family.has_extras {
            architecture.extras = config.extras();
            config.model = Model::new(architecture).map_err(|error| fields.error(error))?;
        }
        Ok(config)
    }

    pub(crate) fn sizes(&self, layer: u32) -> Sizes<'_> {
        Sizes {
            model: self.model.architecture(),
            facts: &self.facts,
            layer,
            width: 0,
        }
    }

    /// Every family of language models that can be read. So can a multimodal model around one.
    pub fn model_types() -> impl Iterator<Item = &'static str> {
        families().map(|family| family.name)
    }

    /// The model. Its sizes are in [`Model::architecture`].
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The language model's family, as `model_type` spells it: `llama`, `qwen3_moe`, `deepseek_v3`,
    /// ...
    pub fn model_type(&self) -> &'static str {
        self.family.name
    }

    /// That, and the `model_type` of the multimodal model around it.
    pub fn all_model_types(&self) -> impl Iterator<Item = &'static str> {
        let outer = match self.setting {
            Setting::Inside(wrapper) => Some(wrapper.name),
            Setting::Alone | Setting::InsideUnknown => None,
        };
        outer.into_iter().chain([self.family.name])
    }

    /// What Megatron needs to know of the family `model_type`, if its names are mapped.
    pub fn megatron_model(model_type: &str) -> Option<MegatronModel> {
        family_named(model_type)?.megatron
    }

    /// A size that only this family has, by its key in the config.
    pub fn size(&self, key: &str) -> Option<u32> {
        self.sizes(0).stated(key)
    }

    /// Whether a layer has experts in place of an MLP.
    pub fn has_experts(&self, layer: u32) -> bool {
        layer < self.model.architecture().layers && self.sizes(layer).is(HAS_EXPERTS)
    }

    /// How its checkpoint stores the weights.
    pub fn quantisation(&self) -> Quantisation {
        self.quantisation
    }

    /// The model as an engine loads it.
    pub fn served(&self) -> ServedModel {
        let mut served = ServedModel::from(self.model);
        served.has_vision_tower = !matches!(self.setting, Setting::Alone);
        served.is_quantised = self.quantisation != Quantisation::None;
        served
    }

    /// The longest sequence that the config provides for.
    pub fn max_positions(&self) -> Option<u32> {
        self.max_positions
    }

    /// What had to be assumed. Show these to the user.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Those of the warnings that bear on its tensors, and not on estimates alone.
    pub fn warnings_on_tensors(&self) -> &[String] {
        &self.warnings[..self.warnings.len() - usize::from(self.family.caveat.is_some())]
    }

    /// The job that `plan` assumes on so many devices. Set the fields that differ.
    ///
    /// `precision` may be a `&ClusterConfig` of `shardwright-config-io`, which stands for bf16, or for fp16 on
    /// devices that lack it. Without `seq_len`, a sequence has 4,096 tokens, or the model's limit if that is
    /// less. The batch is [`Job::usual_batch`].
    pub fn usual_job(
        &self,
        precision: impl Into<Precision>,
        devices: u32,
        seq_len: Option<u32>,
    ) -> Job {
        const USUAL_SEQ_LEN: u32 = 4096;
        let limit = self.max_positions.filter(|&limit| limit > 0);
        let seq_len = seq_len.unwrap_or(limit.unwrap_or(u32::MAX).min(USUAL_SEQ_LEN));
        let mut job = Job::bf16(devices, seq_len, Job::usual_batch(devices, seq_len));
        job.precision = precision.into();
        job
    }
}

pub(crate) fn fp8_block(top: &Fields) -> Result<Option<[u32; 2]>, Error> {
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
