//! A state dict, with what its folder and its trainer add to it.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::folder::Folder;
use crate::megatron::COMMON_ENTRY;
use crate::optimizer::PackedOptimizer;
use crate::pickle::Value;
use crate::view::Views;
use crate::{Format, StateDict};

/// An open checkpoint in which every element of every tensor is accounted for. It lists, loads and hashes
/// them as the [`StateDict`] that it dereferences to.
///
/// Opening reads headers only. Threads can share it. A converted checkpoint, such as
/// [`Checkpoint::as_hf`] gives, is one too, and reads from the same files.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) dict: StateDict,
    pub(crate) format: Format,
    /// The folder of its tokenizer and the like.
    pub(crate) home: PathBuf,
    pub(crate) folder: Folder,
    pub(crate) config: Option<PathBuf>,
    /// A config that was given as text, or that a conversion made or changed, which stands in for the file's.
    pub(crate) config_text: Option<String>,
    /// The text of each other file that a conversion made, by name.
    pub(crate) made_files: BTreeMap<String, String>,
    /// Whether its names are those of another convention than its files'.
    pub(crate) is_converted: bool,
    /// For the formats whose optimizer state is not among their tensors.
    pub(crate) optimizer: Option<PackedOptimizer>,
    /// What a `Trainer` saved in `optimizer.pt`, or why that cannot be read. It is a file like any other, until
    /// another trainer needs the state.
    pub(crate) trainers_optimizer: Option<Result<Value, String>>,
    /// Whether nothing vouches for shapes that were inferred from shards.
    pub(crate) may_lack_shards: bool,
    pub(crate) notes: Vec<String>,
}

impl Deref for Checkpoint {
    type Target = StateDict;

    fn deref(&self) -> &StateDict {
        &self.dict
    }
}

impl Checkpoint {
    /// Other tensors from the same files, without the trainer's state.
    pub(crate) fn with_views(&self, views: Views) -> Result<Self> {
        Ok(Self {
            dict: self.dict.derived(views)?,
            format: self.format,
            home: self.home.clone(),
            folder: self.folder.clone(),
            config: self.config.clone(),
            config_text: self.config_text.clone(),
            made_files: self.made_files.clone(),
            is_converted: self.is_converted,
            optimizer: None,
            trainers_optimizer: self.trainers_optimizer.clone(),
            may_lack_shards: self.may_lack_shards,
            notes: self.notes.clone(),
        })
    }

    /// How it is stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Warnings for the user: what was inferred, and what was passed over.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Takes `other`'s config, if it has none of its own.
    pub fn share_config(&mut self, other: &Self) {
        if !self.has_config() {
            self.config.clone_from(&other.config);
            self.config_text.clone_from(&other.config_text);
        }
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors().map(|tensor| tensor.name())
    }

    pub(crate) fn has_config(&self) -> bool {
        self.config.is_some() || self.config_text.is_some()
    }

    pub(crate) fn config(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    /// An entry's value. Megatron's top dict is always in a list, though it is not as a file of its own.
    pub(crate) fn entry(&self, name: &str) -> Result<Option<Value>> {
        let listed = |value: Value| {
            if name == COMMON_ENTRY && value.is_dict() {
                Value::list([value])
            } else {
                value
            }
        };
        Ok(self.dict.read_entry(name)?.map(listed))
    }
}
