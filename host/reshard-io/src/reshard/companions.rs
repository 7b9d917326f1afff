//! The files that travel with the weights: configs, tokenizers, model code and licences.

use std::path::PathBuf;

use crate::error::Result;
use crate::model::CONFIG_NAME;
use crate::{Checkpoint, files, formats};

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
    pub files: Vec<(String, PathBuf)>,
    /// What would have come along, but cannot.
    pub notes: Vec<String>,
}

impl Companions {
    pub fn of(source: &Checkpoint) -> Result<Self> {
        let is_folder = source.path().is_dir();
        let folder = if is_folder {
            source.path()
        } else {
            files::parent(source.path())
        };
        let mut found = Self::default();
        for name in files::list(folder)? {
            let is_own = is_folder || MODEL_FILES.iter().any(|start| name.starts_with(start));
            let is_weights = formats::is_checkpoint_file(&name)
                || WEIGHT_ENDINGS.iter().any(|ending| name.ends_with(ending));
            let path = folder.join(&name);
            if !is_own || name.starts_with('.') {
                continue;
            }
            if path.is_symlink() && !path.exists() {
                let note =
                    format!("{name:?} is a link to a file that is not there, and is left out");
                found.notes.push(note);
            } else if !is_weights
                && name != CONFIG_NAME
                && path.is_file()
                && source.sources.paths().all(|data| data != path)
            {
                found.files.push((name, path));
            }
        }
        let config = source
            .config()
            .map(|path| (CONFIG_NAME.into(), path.into()));
        found.files.extend(config);
        Ok(found)
    }
}
