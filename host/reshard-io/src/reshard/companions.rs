//! The files that travel with the weights: configs, tokenizers, model code and licences.

use std::path::Path;

use super::staging;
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
const MODEL_FILES: [&str; 8] = [
    "config.json",
    "generation_config",
    "tokenizer",
    "vocab",
    "merges",
    "special_tokens_map",
    "added_tokens",
    "chat_template",
];

pub(super) fn copy(source: &Checkpoint, destination: &Path) -> Result<()> {
    let is_folder = source.path().is_dir();
    let folder = if is_folder {
        source.path()
    } else {
        files::parent(source.path())
    };
    let belongs = |name: &&String| {
        let is_weights = formats::is_checkpoint_file(name)
            || WEIGHT_ENDINGS.iter().any(|ending| name.ends_with(ending));
        let is_own = is_folder || MODEL_FILES.iter().any(|start| name.starts_with(start));
        is_own && !is_weights && !name.starts_with('.') && *name != CONFIG_NAME
    };
    let names = files::list(folder)?;
    let companions = names
        .iter()
        .filter(belongs)
        .map(|name| (folder.join(name), name.as_str()));
    let config = source.config().map(|path| (path.to_owned(), CONFIG_NAME));
    for (path, name) in companions
        .filter(|(path, _)| path.is_file() && source.sources.paths().all(|data| data != path))
        .chain(config)
    {
        staging::write_file(&destination.join(name), files::open(&path)?.0)?;
    }
    Ok(())
}
