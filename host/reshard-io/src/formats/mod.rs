//! Telling the formats apart, and reading each into a catalog of pieces.

mod deepspeed;
pub(crate) mod index;
mod megatron_legacy;
mod megatron_optimizer;
pub(crate) mod optimizer_file;
mod torch_dist;
mod torch_save;
mod trainer_folder;
mod transformers;
mod verl;

use std::path::{Path, PathBuf};

use crate::error::{At, Error, Result};
use crate::files::{is_index, is_native_metadata, is_tensor_file};
use crate::folder::Folder;
use crate::format::Found;
use crate::safetensors::shards;
use crate::torch::{file as torch_file, state_file};
use crate::{Catalog, Checkpoint, Format, config, files, megatron};
pub(crate) use trainer_folder::is_trainer_file;
pub(crate) use transformers::TRAINER_STATE;

/// What this crate writes beside safetensors files.
pub(crate) const OWN_FILES: [&str; 2] = [state_file::NAME, optimizer_file::NAME];

/// Whether a folder has the name of one step of a run.
pub(crate) fn is_step(name: &str) -> bool {
    name == megatron::RELEASE || trainer_folder::step_of(name.trim_start_matches("tmp-")).is_some()
}

/// Whether a file is the index of a checkpoint of whole tensors. It is named as the files that it lists.
pub(crate) fn is_index_of(name: &str, checkpoint: &Checkpoint) -> bool {
    let named = name
        .strip_suffix(".index.json")
        .and_then(|name| name.rsplit_once('.'));
    let lists = |(stem, ending): (&str, &str)| {
        let mut read = checkpoint.sources.paths().map(files::name_of);
        read.any(|file| file.starts_with(stem) && file.ends_with(ending))
    };
    named.is_some_and(lists)
}

pub(crate) const INFERRED: &str = "shapes were inferred from the shards, as no file records them or the number of \
    ranks; a lost last file would look like smaller tensors";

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
            checkpoint.may_lack_shards =
                !checkpoint.check_inferred_shapes()? && options.ranks.is_none();
            checkpoint
                .notes
                .extend(checkpoint.may_lack_shards.then(|| INFERRED.into()));
        }
        Ok(checkpoint)
    }
}

fn open(path: &Path, ranks: Option<u32>) -> Result<Checkpoint> {
    let mut catalog = Catalog::new(path);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut folders = vec![files::parent(path).to_owned()];
    let mut optimizer = None;
    let is_folder = path.metadata().at(path)?.is_dir();
    let format = if is_folder {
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
    let inner = folders.last().filter(|_| {
        is_folder
            && matches!(
                format,
                Format::Safetensors | Format::TorchSave | Format::RankFiles
            )
    });
    let trainers_optimizer =
        inner.and_then(|folder| transformers::open_optimizer(&mut catalog, folder));
    Ok(Checkpoint {
        notes: std::mem::take(&mut catalog.notes),
        dict: catalog.finish()?,
        format,
        home: trainer_folder::home(&folders).unwrap_or_else(|| folders[0].clone()),
        folder: Folder {
            descent: if is_folder { folders } else { Vec::new() },
            ..Folder::default()
        },
        trainers_optimizer,
        may_lack_shards: false,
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
            if names.iter().any(|name| name == megatron::TRACKER) {
                let problem = "it holds both a model and a trainer's steps; name the step's folder, or the model's \
                    file or index";
                return Err(Error::invalid(folder, problem));
            }
            return with_own_files(catalog, folder, format);
        }
        if let Some(found) = trainer_folder::read(catalog, folder, &names)? {
            return Ok(found);
        }
        let inner =
            trainer_folder::latest(catalog, folder, &names)?.filter(|_| folders.len() < MAX_DEPTH);
        let is_tracked = names.iter().any(|name| is_trainer_file(name));
        let loose = Vec::from_iter(
            names
                .iter()
                .filter(|name| is_tensor_file(name))
                .map(|name| folder.join(name)),
        );
        match (inner, loose.first()) {
            (Some(inner), Some(file)) if !is_tracked => {
                let [file, inner] = [file, &inner].map(|path| files::name_of(path));
                let problem = format!(
                    "either {file:?} or its subfolder {inner:?} may be meant; name the one to read"
                );
                return Err(Error::invalid(folder, problem));
            }
            (Some(inner), _) => folders.push(inner),
            (None, Some(_)) => {
                let format = shards::read(catalog, &loose, ranks)?;
                return with_own_files(catalog, folder, format.into());
            }
            (None, None) => {
                let format = torch_save::read_only_file(catalog, folder, &names)?;
                return Ok(format
                    .ok_or_else(|| nothing_to_read(folder, &names))?
                    .into());
            }
        }
    }
}

/// Adds the trainer's state that an earlier conversion kept beside safetensors files.
fn with_own_files(catalog: &mut Catalog, folder: &Path, format: Format) -> Result<Found> {
    let mut found = Found::from(format);
    if matches!(format, Format::Safetensors | Format::RankFiles) {
        state_file::read(catalog, folder)?;
        found.optimizer = optimizer_file::read(catalog, folder)?;
    }
    Ok(found)
}

/// The formats that no one trainer owns, under their usual names.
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
    let usual_index = named(&|name| name == index::NAME);
    let is_shard = |name: &String| is_tensor_file(name) && shards::is_named_as_shard(name);
    let has_shards = names.iter().any(is_shard);
    if !metadata.is_empty() {
        let joint = named(&|name| name == ".metadata");
        return torch_dist::read(catalog, if joint.is_empty() { &metadata } else { &joint })
            .map(Some);
    }
    match (usual_index.first(), &indexes[..]) {
        (Some(index), _) | (None, [index]) => return index::read(catalog, index).map(Some),
        (None, []) => {}
        (None, _) => {
            let problem = "it has several indexes; name the one to read";
            return Err(Error::invalid(folder, problem));
        }
    }
    let is_numbered = |name: &str| {
        name.contains("-of-") || shards::is_named_as_shard(name) || name.starts_with("model-")
    };
    let is_part = |name: &str| {
        is_numbered(name)
            || name == index::SINGLE_FILE
            || (has_shards && index::is_one_ranks(&folder.join(name)))
    };
    let parts = named(&|name| is_tensor_file(name) && is_part(name));
    let only = |wanted: &str| named(&|name| name == wanted).pop();
    if let Some(single) = only(index::SINGLE_FILE).filter(|_| !has_shards) {
        return index::read_single(catalog, &single, ranks).map(Some);
    }
    if !parts.is_empty() {
        return Ok(Some(shards::read(catalog, &parts, ranks)?.into()));
    }
    match (
        torch_save::read_model(catalog, folder, names)?,
        index::ADAPTER_FILES.map(only),
    ) {
        (None, [Some(adapter), _]) => Ok(Some(shards::read(catalog, &[adapter], ranks)?.into())),
        (None, [_, Some(adapter)]) => torch_save::read(catalog, &adapter).map(Some),
        (format, _) => Ok(format),
    }
}

fn nothing_to_read(folder: &Path, names: &[String]) -> Error {
    let has = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    if has(".distcp") {
        let problem = "it has .distcp files but no .metadata, which is hidden and is written last";
        Error::incomplete(folder, problem)
    } else if has(".gguf") {
        Error::invalid(
            folder,
            "it has a GGUF file, which is not read; convert the model that it was made from",
        )
    } else if has(".partial") {
        Error::incomplete(folder, "no rank has finished saving")
    } else {
        let lacks = "it has no .safetensors file, no .metadata and no trainer's files";
        Error::invalid(folder, format!("no checkpoint here: {lacks}"))
    }
}
