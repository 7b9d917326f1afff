//! Telling the formats apart, and reading each into a catalog of pieces.

mod deepspeed;
pub(crate) mod index;
mod megatron_legacy;
mod megatron_optimizer;
mod torch_dist;
mod torch_save;
mod trainer_folder;
mod verl;

use std::path::{Path, PathBuf};

use crate::error::{At, Error, Result};
use crate::files::{is_index, is_native_metadata, is_tensor_file};
use crate::format::Found;
use crate::safetensors::shards;
use crate::torch::{file as torch_file, state_file};
use crate::{Catalog, Checkpoint, Format, config, files};
pub(crate) use trainer_folder::is_trainer_file;

/// What is known about a checkpoint beyond its own files.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The model's `config.json`, if it is not the one in the checkpoint's folder.
    pub config: Option<PathBuf>,
    /// What that file would hold, in place of any file.
    pub config_text: Option<String>,
    /// How many ranks saved it. PyTorch's safetensors shards do not record that, so without it
    /// the loss of the last files can pass for smaller tensors.
    pub ranks: Option<u32>,
}

impl Checkpoint {
    /// Opens a folder in any supported [`Format`], the folder that a trainer saves them to, or one
    /// safetensors or `torch.save` file.
    ///
    /// # Errors
    /// [`Error::Incomplete`] if a file or shard is missing, as after a save that did not finish;
    /// [`Error::Invalid`] if one is damaged or overlaps another.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &OpenOptions::default())
    }

    /// Opens a checkpoint about which more is known.
    ///
    /// # Errors
    /// As [`Checkpoint::open`].
    pub fn open_with(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        let mut checkpoint = open(path.as_ref(), options.ranks)?;
        checkpoint.config = config::find(&checkpoint.home, options.config.as_deref())?;
        checkpoint.config_text.clone_from(&options.config_text);
        if checkpoint.format() == Format::TorchSafetensors {
            checkpoint.check_inferred_shapes()?;
            if options.ranks.is_none() {
                let note = "shapes were inferred from the shards, as no file records them or the number of ranks; \
                    a lost last file would look like smaller tensors";
                checkpoint.notes.push(note.into());
            }
        }
        Ok(checkpoint)
    }
}

fn open(path: &Path, ranks: Option<u32>) -> Result<Checkpoint> {
    let mut catalog = Catalog::new(path);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut folders = vec![files::parent(path).to_owned()];
    let mut optimizer = None;
    let format = if path.metadata().at(path)?.is_dir() {
        folders = vec![path.into()];
        let found = descend(&mut catalog, &mut folders, ranks)?;
        optimizer = found.optimizer;
        found.format
    } else if is_index(&name) {
        index::read(&mut catalog, path)?
    } else if torch_save::is_index(&name) {
        torch_save::read_index(&mut catalog, path)?
    } else if name == ".metadata" {
        torch_dist::read(&mut catalog, &[path.into()])?
    } else if !is_tensor_file(&name) && torch_file::is_one(path)? {
        torch_save::read(&mut catalog, path)?
    } else {
        shards::read_alone(&mut catalog, path).map(|()| Format::Safetensors)?
    };
    if !catalog.state.complex.is_empty() {
        let names = Vec::from_iter(&catalog.state.complex);
        let note = format!(
            "complex128 is seen as F64 with a last dimension of 2, as safetensors has no such type: {names:?}"
        );
        catalog.notes.push(note);
    }
    Ok(Checkpoint {
        notes: std::mem::take(&mut catalog.notes),
        dict: catalog.finish()?,
        format,
        home: trainer_folder::home(&folders).unwrap_or_else(|| folders.swap_remove(0)),
        config: None,
        config_text: None,
        made_files: Default::default(),
        is_converted: false,
        optimizer,
    })
}

/// Reads the checkpoint in the last of `folders`, or in the subfolder that it leads to, which is added.
fn descend(catalog: &mut Catalog, folders: &mut Vec<PathBuf>, ranks: Option<u32>) -> Result<Found> {
    /// More than any trainer nests, in case links make a circle.
    const MAX_DEPTH: usize = 4;
    loop {
        let folder = folders.last().expect("the folder that was given");
        let names = files::list(folder)?;
        if let Some(format) = read_folder(catalog, folder, &names, ranks)? {
            if matches!(format, Format::Safetensors | Format::RankFiles) {
                state_file::read(catalog, folder)?;
            }
            return Ok(format.into());
        }
        if let Some(found) = trainer_folder::read(catalog, folder, &names)? {
            return Ok(found);
        }
        match trainer_folder::latest(catalog, folder, &names)?.filter(|_| folders.len() < MAX_DEPTH)
        {
            Some(inner) => folders.push(inner),
            None => {
                return torch_save::read_only_file(catalog, folder, &names)?
                    .map(Found::from)
                    .ok_or_else(|| nothing_to_read(folder, &names));
            }
        }
    }
}

/// The formats that no one trainer owns.
fn read_folder(
    catalog: &mut Catalog,
    folder: &Path,
    names: &[String],
    ranks: Option<u32>,
) -> Result<Option<Format>> {
    let named = |wanted: &dyn Fn(&str) -> bool| {
        let names = names.iter().filter(|name| wanted(name));
        Vec::from_iter(names.map(|name| folder.join(name)))
    };
    let metadata = named(&is_native_metadata);
    let indexes = named(&is_index);
    let tensor_files = named(&is_tensor_file);
    let usual_index = named(&|name| name == index::NAME);
    let is_shard = |name: &String| is_tensor_file(name) && shards::is_named_as_shard(name);
    let has_shards = names.iter().any(is_shard);
    if !metadata.is_empty() {
        if !tensor_files.is_empty() {
            catalog
                .notes
                .push("the folder's safetensors files were passed over for its .metadata".into());
        }
        let joint = named(&|name| name == ".metadata");
        return torch_dist::read(catalog, if joint.is_empty() { &metadata } else { &joint })
            .map(Some);
    }
    match (usual_index.first(), &indexes[..]) {
        (Some(index), _) | (None, [index]) => {
            if has_shards {
                catalog
                    .notes
                    .push("the folder's per-rank files were passed over for its index".into());
            }
            return index::read(catalog, index).map(Some);
        }
        (None, []) => {}
        (None, _) => {
            let problem = "it has several indexes; name the one to read";
            return Err(Error::invalid(folder, problem));
        }
    }
    match named(&|name| name == index::SINGLE_FILE).first() {
        Some(single) if !has_shards => index::read_single(catalog, single, ranks).map(Some),
        _ if !tensor_files.is_empty() => {
            Ok(Some(shards::read(catalog, &tensor_files, ranks)?.into()))
        }
        _ => torch_save::read_model(catalog, folder, names),
    }
}

fn nothing_to_read(folder: &Path, names: &[String]) -> Error {
    let has = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    if has(".distcp") {
        let problem = "it has .distcp files but no .metadata, which is hidden and is written last";
        Error::incomplete(folder, problem)
    } else if has(".partial") {
        Error::incomplete(folder, "no rank has finished saving")
    } else {
        let lacks = "it has no .safetensors file, no .metadata and no trainer's files";
        Error::invalid(folder, format!("no checkpoint here: {lacks}"))
    }
}
