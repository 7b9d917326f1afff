//! The files that travel with the weights: configs, tokenizers, model code and licences.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::publish::Output;
use crate::{Checkpoint, files, formats};
use shardwright_families::CONFIG_NAME;

/// The same weights in other formats, and their indexes.
const WEIGHT_ENDINGS: [&str; 13] = [
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".onnx",
    ".onnx_data",
    ".ot",
    ".tflite",
    ".gguf",
    ".npz",
    ".index.json",
];
/// Beside a lone file, only names that start like this are taken to belong to it.
const MODEL_FILES: [&str; 9] = [
    "config.json",
    "adapter_config.json",
    "generation_config",
    "tokenizer",
    "vocab",
    "merges",
    "special_tokens_map",
    "added_tokens",
    "chat_template",
];
/// What transformers, peft and the quantisers save beside a model, and what its repository holds.
/// `*` stands for any text.
const USUAL_FILES: [&str; 35] = [
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_model_description*.json",
    "configuration.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "tekken.json",
    "tiktoken.model",
    "*.tiktoken",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "README.md",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
    "USE_POLICY.md",
    ".gitattributes",
    ".DS_Store",
];

/// Whether a file of this name belongs to the model in its folder, whichever that is.
pub(super) fn is_usual(name: &str) -> bool {
    USUAL_FILES.iter().any(|usual| match usual.split_once('*') {
        Some((start, end)) => name.starts_with(start) && name.ends_with(end),
        None => name == *usual,
    })
}

#[derive(Debug, Default)]
pub(super) struct Companions {
    /// Each one's name in the output, and its path.
    files: Vec<(String, PathBuf)>,
    /// A config that is written, and not copied.
    config_text: Option<String>,
    made_files: Vec<(String, String)>,
    /// What would have come along, but cannot.
    pub notes: Vec<String>,
}

impl Companions {
    pub fn of(source: &Checkpoint) -> Result<Self> {
        let is_trainers = source.format().is_pickled();
        // A trainer's folder also has its logs and its own state, which a converted model must not take.
        let takes_all = source.home == source.path() && !(is_trainers && source.is_converted);
        let is_models = |name: &str| {
            MODEL_FILES.iter().any(|start| name.starts_with(start))
                || (is_usual(name) && (source.is_converted || source.path().is_dir()))
        };
        let mut found = Self {
            config_text: source.config_text.clone(),
            made_files: Vec::from_iter(source.made_files.clone()),
            ..Self::default()
        };
        found.add_from(source, &source.home, |name| {
            (takes_all || is_models(name)) && !(is_trainers && formats::is_trainer_file(name))
        })?;
        // A config that was given usually lies beside the tokenizer that the trainer did not save.
        let is_elsewhere = |config: &&Path| files::parent(config) != source.home;
        if let Some(config) = source
            .config()
            .filter(is_elsewhere)
            .filter(|_| source.is_converted)
        {
            let is_text = |name: &str| {
                !name.starts_with("README")
                    && !name.starts_with("adapter_")
                    && !name.contains("quant")
            };
            found.add_from(source, files::parent(config), |name| {
                config.ends_with(CONFIG_NAME) && is_usual(name) && is_text(name)
            })?;
        }
        let config = source.config().filter(|_| found.config_text.is_none());
        let config = config.map(|path| (CONFIG_NAME.into(), path.into()));
        found.files.extend(config);
        // A converted adapter has its config among the made files, and a base model must not have one.
        let is_stale = |name: &str| source.is_converted && name == formats::index::ADAPTER_CONFIG;
        found.files.retain(|(name, _)| !is_stale(name));
        Ok(found)
    }

    fn add_from(
        &mut self,
        source: &Checkpoint,
        folder: &Path,
        wanted: impl Fn(&str) -> bool,
    ) -> Result<()> {
        for name in files::list(folder)? {
            let is_weights = files::is_checkpoint_file(&name)
                || WEIGHT_ENDINGS.iter().any(|ending| name.ends_with(ending));
            let path = folder.join(&name);
            if !wanted(&name)
                || name.starts_with('.')
                || self.files.iter().any(|(taken, _)| *taken == name)
            {
                continue;
            }
            if path.is_symlink() && !path.exists() {
                self.notes.push(format!(
                    "{name:?} is a link to a file that is not there, and is left out"
                ));
            } else if !is_weights
                && name != CONFIG_NAME
                && path.is_file()
                && source.sources.paths().all(|data| data != path)
            {
                self.files.push((name, path));
            }
        }
        Ok(())
    }

    pub fn add_to<'a>(&'a self, output: &mut Output<'a>) {
        for (name, original) in &self.files {
            output.add_copy(name, original);
        }
        for (name, text) in &self.made_files {
            output.add_text(name, text);
        }
        if let Some(text) = &self.config_text {
            output.add_text(CONFIG_NAME, text);
        }
    }
}
