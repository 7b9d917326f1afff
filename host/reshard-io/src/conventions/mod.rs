//! Which boxes of which stored tensors make up each tensor of a model.
//!
//! Every convention maps to Hugging Face's names, and Megatron's also from them. Optimizer state
//! has the shapes of its parameters, so it goes through the same mapping.

pub(crate) mod adapter;
mod auto_ep;
mod bridged;
mod flat_state;
mod hugging_face;
mod mapping;
pub(crate) mod megatron;
mod named_state;
pub(crate) mod nested;
mod quantised;
mod selection;
pub(crate) mod settings;
pub(crate) mod state_dict;
mod torch_dist;
mod torchtitan;
mod training;

pub(crate) use selection::Filter;
pub use selection::Selection;
pub(crate) use training::Training;

use shardwright_families::{AnyConfig, ModelConfig};

use crate::Checkpoint;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Names {
    HuggingFace,
    Torchtitan,
    /// Those of a [whole](crate::megatron) model.
    Megatron,
}

/// The config's model, if it is a language model alone, of a family for which `whose` names are mapped.
fn require_family<'a>(
    config: &'a AnyConfig,
    whose: &str,
    is_mapped: impl Fn(&str) -> bool,
) -> Result<&'a ModelConfig> {
    let known = config.known.as_ref().filter(|_| !config.is_multimodal());
    known
        .filter(|known| is_mapped(known.model_type()))
        .ok_or_else(|| {
            let mapped = ModelConfig::model_types().filter(|family| is_mapped(family));
            let mapped = Vec::from_iter(mapped).join(", ");
            let model_type = config.outer_model_type();
            Error::options(format!(
                "{whose} names are not mapped for model type {model_type:?}; they are for {mapped}"
            ))
        })
}

/// Lists every fault, with those that differ only in a layer or an expert folded
/// into one once there are many.
fn refuse(source: &Checkpoint, heading: &str, faults: &[String]) -> Result<()> {
    const UNFOLDED: usize = 100;
    if faults.is_empty() {
        return Ok(());
    }
    let mut lines = std::collections::BTreeMap::<String, usize>::new();
    let is_folded = |word: &str| faults.len() > UNFOLDED && word.parse::<u32>().is_ok();
    for fault in faults {
        let words = fault.split('.');
        let words = words.map(|word| if is_folded(word) { "*" } else { word });
        *lines.entry(Vec::from_iter(words).join(".")).or_default() += 1;
    }
    let lines = lines.into_iter().map(|(line, count)| match count {
        1 => line,
        _ => format!("{line} ({count} tensors)"),
    });
    let problem = format!("{heading}: {}", Vec::from_iter(lines).join("; "));
    Err(Error::invalid(source.path(), problem))
}

impl Checkpoint {
    /// The model alone, under the names that transformers' `save_pretrained` writes, without
    /// padding, and checked against its config. Without a config, Megatron's arguments give one.
    ///
    /// Nothing is copied: the result reads boxes of this checkpoint's files.
    ///
    /// # Errors
    /// If there is no config, a setting of the trainer has no counterpart, or the tensors do not
    /// fit the config. The error lists all that does not.
    pub fn as_hf(&self) -> Result<Self> {
        self.as_hf_with(&Selection::default())
    }

    /// The same for some tensors. Patterns match Hugging Face's names, and those of
    /// [`Selection::skip`] also this checkpoint's own. If they keep only a LoRA adapter, that gets
    /// the names and the config that peft saves.
    ///
    /// # Errors
    /// As [`Checkpoint::as_hf`] and [`Checkpoint::selected`].
    pub fn as_hf_with(&self, selection: &Selection) -> Result<Self> {
        self.as_transformers(selection, false)
    }

    /// The model alone, as a live model of transformers 5 names and stacks its tensors. A tied head is
    /// under the embedding's name only.
    ///
    /// # Errors
    /// As [`Checkpoint::as_hf`], and if the family is not known and a live model may rename it.
    pub fn as_live(&self) -> Result<Self> {
        self.as_transformers(&Selection::default(), true)
    }

    fn as_transformers(&self, selection: &Selection, is_live: bool) -> Result<Self> {
        let filter = Filter::new(selection)?;
        if !is_live && let Some(adapter) = self.as_adapter(&filter)? {
            return Ok(adapter);
        }
        let mut training = Training::of(self, &filter, false)?;
        training.convert_to_hf()?;
        let config = training.config.as_ref().expect("checked just now");
        let mut weights = std::mem::take(&mut training.weights);
        if is_live || config.known.iter().any(ModelConfig::saves_live_names) {
            weights = hugging_face::live(self, weights, config)?;
        }
        filter.apply(self, Some(config), &mut weights, &mut training.notes)?;
        let mut model = training.checkpoint(weights)?;
        model.leave_out(&filter);
        model.folder.without_optimizer = true;
        model.folder.without_progress = true;
        Ok(model)
    }
}
