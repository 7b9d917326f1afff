//! Telling the formats apart, and reading each into a catalog of pieces.

pub(crate) mod index;
pub(crate) mod manifest;
mod native;
mod pickle;
mod shards;
mod torch_chunk;

use std::fmt;
use std::path::{Path, PathBuf};

use crate::checkpoint::Catalog;
use crate::error::{At, Error, Result};
use crate::{Checkpoint, files};

/// How a checkpoint is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Format {
    /// Whole tensors in one safetensors file, or in several with a Hugging Face index.
    Safetensors,
    /// One safetensors file for each rank, as this crate writes them.
    RankFiles,
    /// A PyTorch distributed checkpoint made of safetensors shards.
    TorchSafetensors,
    /// A PyTorch distributed checkpoint made of `.metadata` and `.distcp` files.
    TorchNative,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Safetensors => "whole tensors in safetensors",
            Self::RankFiles => "Shardwright rank files",
            Self::TorchSafetensors => "a PyTorch distributed checkpoint in safetensors",
            Self::TorchNative => "a native PyTorch distributed checkpoint",
        })
    }
}

/// Hidden names are drafts, or the `._` files that macOS scatters.
fn is_tensor_file(name: &str) -> bool {
    name.ends_with(".safetensors") && !name.starts_with('.')
}

fn is_index(name: &str) -> bool {
    name.ends_with(".safetensors.index.json") && !name.starts_with('.')
}

fn is_native_metadata(name: &str) -> bool {
    name == ".metadata" || (name.starts_with("__") && name.ends_with(".metadata"))
}

pub(crate) fn is_checkpoint_file(name: &str) -> bool {
    is_tensor_file(name) || is_index(name) || is_native_metadata(name) || name.ends_with(".distcp")
}

/// Opens a checkpoint, and also returns the folder that holds it.
pub(crate) fn open(path: &Path, ranks: Option<u32>) -> Result<(Checkpoint, PathBuf)> {
    let mut catalog = Catalog::new(path);
    let is_folder = path.metadata().at(path)?.is_dir();
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let format = if is_folder {
        read_folder(&mut catalog, path, ranks)?
    } else if is_index(&name) {
        index::read(&mut catalog, path)?
    } else if name == ".metadata" {
        native::read(&mut catalog, &[path.into()])?
    } else {
        shards::read_alone(&mut catalog, path)?
    };
    let folder = if is_folder { path } else { files::parent(path) };
    Ok((catalog.finish(format)?, folder.into()))
}

fn read_folder(catalog: &mut Catalog, folder: &Path, ranks: Option<u32>) -> Result<Format> {
    let names = files::list(folder)?;
    let named = |wanted: &dyn Fn(&str) -> bool| -> Vec<PathBuf> {
        names
            .iter()
            .filter(|name| wanted(name))
            .map(|name| folder.join(name))
            .collect()
    };
    let (metadata, indexes, tensor_files) = (
        named(&is_native_metadata),
        named(&is_index),
        named(&is_tensor_file),
    );
    let usual_index = named(&|name| name == index::NAME);
    let has_shards = names
        .iter()
        .any(|name| is_tensor_file(name) && shards::is_named_as_shard(name));
    if !metadata.is_empty() {
        if !tensor_files.is_empty() {
            catalog
                .notes
                .push("the folder's safetensors files were passed over for its .metadata".into());
        }
        let joint = named(&|name| name == ".metadata");
        return native::read(catalog, if joint.is_empty() { &metadata } else { &joint });
    }
    match (usual_index.first(), &indexes[..]) {
        (Some(index), _) | (None, [index]) => {
            if has_shards {
                catalog
                    .notes
                    .push("the folder's per-rank files were passed over for its index".into());
            }
            return index::read(catalog, index);
        }
        (None, []) => {}
        (None, _) => {
            return Err(Error::invalid(
                folder,
                "it has several indexes; name the one to read",
            ));
        }
    }
    match named(&|name| name == index::SINGLE_FILE).first() {
        Some(single) if !has_shards => {
            if tensor_files.len() > 1 {
                catalog.notes.push(format!(
                    "other safetensors files were passed over for {}",
                    index::SINGLE_FILE
                ));
            }
            shards::read(catalog, std::slice::from_ref(single), ranks)
        }
        _ if !tensor_files.is_empty() => shards::read(catalog, &tensor_files, ranks),
        _ => Err(nothing_to_read(folder, &names)),
    }
}

fn nothing_to_read(folder: &Path, names: &[String]) -> Error {
    let has = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    if has(".distcp") {
        Error::incomplete(
            folder,
            "it has .distcp files but no .metadata, which is hidden and is written last",
        )
    } else if has(".partial") {
        Error::incomplete(folder, "no rank has finished saving")
    } else if has(".bin") || has(".pt") || has(".pth") {
        Error::invalid(
            folder,
            "files from `torch.save` are not supported; save the model as safetensors",
        )
    } else {
        Error::invalid(
            folder,
            "no checkpoint here: it has no .safetensors file and no .metadata",
        )
    }
}
