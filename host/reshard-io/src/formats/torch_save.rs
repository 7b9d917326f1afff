//! Folders of `torch.save` files with whole tensors, such as Hugging Face's `.bin` files.

use std::path::Path;

use super::index;
use crate::error::{Error, Result};
use crate::folder::Role;
use crate::torch::{file as torch_file, nested};
use crate::{Catalog, Format, files};

const SINGLE_FILE: &str = "pytorch_model.bin";

pub(super) fn is_index(name: &str) -> bool {
    name.ends_with(".bin.index.json") && !name.starts_with('.')
}

pub(super) fn read(catalog: &mut Catalog, path: &Path) -> Result<Format> {
    nested::read(catalog, path).map(|()| Format::TorchSave)
}

pub(super) fn read_index(catalog: &mut Catalog, index_path: &Path) -> Result<Format> {
    for (relative, names) in index::tensors_by_file(index_path)? {
        let path = files::beside(index_path, &relative, &names[0])?;
        let value = torch_file::open(&mut catalog.sources, &path, None)
            .map_err(|error| error.while_seeking(&names[0]))?;
        // transformers loads all that a listed file holds.
        nested::add_all(catalog, &path, &value, |_| true)?;
        if let Some(name) = names.iter().find(|name| !catalog.has(name)) {
            let problem = format!("it lacks tensor {name:?}, which the index puts here");
            return Err(Error::invalid(&path, problem));
        }
    }
    Ok(Format::TorchSave)
}

/// The files that transformers wrote before safetensors.
pub(super) fn read_model(
    catalog: &mut Catalog,
    folder: &Path,
    names: &[String],
) -> Result<Option<Format>> {
    let indexes = Vec::from_iter(names.iter().filter(|name| is_index(name)));
    let usual = indexes.iter().find(|name| name.starts_with(SINGLE_FILE));
    match (usual, &indexes[..]) {
        (Some(index), _) | (None, [index]) => read_index(catalog, &folder.join(index)).map(Some),
        _ if names.iter().any(|name| name == SINGLE_FILE) => {
            read(catalog, &folder.join(SINGLE_FILE)).map(Some)
        }
        _ => Ok(None),
    }
}

/// A folder that is in no known format, but has one such file.
pub(super) fn read_only_file(
    catalog: &mut Catalog,
    folder: &Path,
    names: &[String],
) -> Result<Option<Format>> {
    let endings = [".bin", ".pt", ".pth", ".ckpt"];
    let mut saved = Vec::from_iter(names.iter().filter(|name| !name.starts_with('.')));
    saved.retain(|name| endings.iter().any(|ending| name.ends_with(ending)));
    if saved.iter().any(|name| !Role::of(name).is_trainers()) {
        saved.retain(|name| !Role::of(name).is_trainers());
    }
    match saved[..] {
        [] => Ok(None),
        [first, ..] if saved.iter().any(|name| name.contains("-of-")) => {
            let problem = format!("{first:?} is one of several files, and their index is missing");
            Err(Error::incomplete(folder, problem))
        }
        [only] => {
            let name = folder.file_name().unwrap_or_default();
            if name.to_string_lossy().starts_with("mp_rank_") {
                let note = "this is one rank's folder, whose shards are taken as whole tensors; name the folder above \
                    to join them";
                catalog.notes.push(note.into());
            }
            read(catalog, &folder.join(only)).map(Some)
        }
        [first, second, ..] => {
            let problem = format!(
                "it has several `torch.save` files, such as {first:?} and {second:?}; name the one to read"
            );
            Err(Error::invalid(folder, problem))
        }
    }
}
