//! Every file of a checkpoint's folder, and what it is. Conversions and `diff` both go by this list.

mod roles;

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use glob::Pattern;
use shardwright_families::CONFIG_NAME;

use crate::error::{At, Error, Result};
use crate::formats::{self, index};
use crate::safetensors::shards;
use crate::{Checkpoint, Format, files, megatron};
pub(crate) use roles::{Role, TRAINER_FOLDER, is_clutter};

/// Far more than lie beside any model, and few enough to list at once.
const MAX_FILES: usize = 100_000;

/// Where a checkpoint's other files are, and which of them the user has left out.
#[derive(Clone, Debug, Default)]
pub(crate) struct Folder {
    /// The folder that was given, and those in it that led to the tensors. None, if a file was given.
    pub descent: Vec<PathBuf>,
    pub skip: Vec<Pattern>,
    pub without_optimizer: bool,
    pub without_progress: bool,
}

/// A file, or a folder that is not gone into.
#[derive(Clone, Debug)]
pub(crate) struct Item {
    pub path: PathBuf,
    pub role: Role,
}

/// By the names that they have in an output.
pub(crate) type Items = BTreeMap<PathBuf, Item>;

struct Lister<'a> {
    checkpoint: &'a Checkpoint,
    /// The files that the tensors were read from, and the folders on the way to them.
    read: HashSet<&'a Path>,
    items: Items,
}

impl Checkpoint {
    /// Its files, without those that the user has left out.
    pub(crate) fn items(&self) -> Result<Items> {
        let mut items = self.all_items()?;
        let Folder {
            skip,
            without_optimizer,
            without_progress,
            ..
        } = &self.folder;
        items.retain(|name, item| match item.role {
            Role::Optimizer if *without_optimizer => false,
            Role::Progress if *without_progress => false,
            _ => !skip.iter().any(|pattern| is_named(name, pattern)),
        });
        Ok(items)
    }

    pub(crate) fn all_items(&self) -> Result<Items> {
        let mut lister = Lister::new(self);
        let descent = &self.folder.descent;
        let is_inside = descent
            .first()
            .is_some_and(|given| self.home.starts_with(given));
        // Of two files with one name, the one beside the config wins, and then the one nearer to the tensors.
        if is_inside {
            lister.add_own(&self.home, Path::new(""))?;
        } else {
            lister.borrow(&self.home, Role::describes)?;
        }
        for folder in descent.iter().rev().filter(|folder| **folder != self.home) {
            lister.add_own(folder, Path::new(""))?;
        }
        Ok(lister.items)
    }

    /// The tokenizer and the code beside a config that was given, which a trainer does not save.
    pub(crate) fn items_beside_config(&self) -> Result<Items> {
        let mut lister = Lister::new(self);
        let config = self.config().filter(|config| config.ends_with(CONFIG_NAME));
        if let Some(folder) = config
            .map(files::parent)
            .filter(|folder| *folder != self.home)
        {
            lister.borrow(folder, Role::describes)?;
        }
        // These describe the weights that lie there.
        let is_theirs = |name: &str| {
            name.starts_with("README") || name.starts_with("adapter_") || name.contains("quant")
        };
        lister.items.retain(|name, _| {
            !is_theirs(&name.to_string_lossy())
                && !self
                    .folder
                    .skip
                    .iter()
                    .any(|pattern| is_named(name, pattern))
        });
        Ok(lister.items)
    }
}

/// Whether a pattern names a file, or a folder that holds it.
pub(crate) fn is_named(name: &Path, pattern: &Pattern) -> bool {
    let folders = name.ancestors().filter(|path| path.parent().is_some());
    let mut names = folders.map(Path::to_string_lossy);
    // A pattern for tensors, such as `*lora*` or `model.*`, must not take the tokenizer too.
    let is_for_files =
        !pattern.as_str().contains(['*', '?', '[']) || !Role::of(&files::name_of(name)).describes();
    is_for_files && names.any(|name| pattern.matches(&name) || pattern.matches(&format!("{name}/")))
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).at(folder)?.take(MAX_FILES + 1);
    let mut paths = listed
        .map(|entry| Ok(entry.at(folder)?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.sort_unstable();
    Ok(paths)
}

impl<'a> Lister<'a> {
    fn new(checkpoint: &'a Checkpoint) -> Self {
        let inner = checkpoint.folder.descent.iter().chain([&checkpoint.home]);
        let read = checkpoint
            .sources
            .paths()
            .chain(inner.map(PathBuf::as_path));
        Self {
            checkpoint,
            read: read.flat_map(Path::ancestors).collect(),
            items: Items::new(),
        }
    }

    /// Lists a folder of the checkpoint's own, whose files go under `prefix` in an output.
    fn add_own(&mut self, folder: &Path, prefix: &Path) -> Result<()> {
        let checkpoint = self.checkpoint;
        for entry in fs::read_dir(folder).at(folder)? {
            let path = entry.at(folder)?.path();
            let name = prefix.join(path.file_name().unwrap_or_default());
            if self.read.contains(path.as_path()) && path.is_dir() {
                if path != checkpoint.home && !checkpoint.folder.descent.contains(&path) {
                    self.add_own(&path, &name)?;
                }
                continue;
            }
            match self.role(&path) {
                Role::Storage => {}
                // Only files that nobody knows can have the same name and another purpose.
                Role::Other if self.items.contains_key(&name) => {
                    self.add(Path::new("outer").join(name), path, Role::Other)?;
                }
                role => self.add(name, path, role)?,
            }
        }
        Ok(())
    }

    /// Lists only some kinds of file, from a folder that is not part of the source.
    fn borrow(&mut self, folder: &Path, wanted: fn(Role) -> bool) -> Result<()> {
        for entry in fs::read_dir(folder).at(folder)? {
            let entry = entry.at(folder)?;
            let role = Role::of(&entry.file_name().to_string_lossy());
            // A file that was named alone may be any model's, in a folder about something else.
            let is_unrelated = self.checkpoint.folder.descent.is_empty() && role == Role::Card;
            if wanted(role) && !is_unrelated {
                self.add(entry.file_name().into(), entry.path(), role)?;
            }
        }
        Ok(())
    }

    fn role(&self, path: &Path) -> Role {
        const RIVAL: Role = Role::Refused("belongs to a second checkpoint in the folder");
        let (format, name) = (self.checkpoint.format, &*files::name_of(path));
        let is_whole = matches!(format, Format::Safetensors | Format::TorchSave);
        let is_models = is_whole || format == Format::RankFiles;
        let folder = files::parent(path);
        let is_beside_tensors = self
            .checkpoint
            .folder
            .descent
            .last()
            .is_some_and(|last| last == folder);
        // verl's Megatron engine has such folders whatever the form of its model.
        let is_verls_part = folder.ends_with("dist_ckpt") && self.read.contains(folder);
        let is_beside_metadata = || {
            (format == Format::TorchNative || is_verls_part) && folder.join(".metadata").exists()
        };
        match Role::of(name) {
            // A `Trainer` has its optimizer in DeepSpeed's form beside the whole model.
            Role::Optimizer if is_models => Role::Optimizer,
            _ if is_models
                && name.starts_with("global_step")
                && folder.join(formats::TRAINER_STATE).exists() =>
            {
                Role::Optimizer
            }
            _ if self.read.contains(path) => Role::Storage,
            Role::Clutter => Role::Clutter,
            _ if formats::is_step(name) && path.is_dir() => Role::OtherStep,
            _ if formats::is_index_of(name, self.checkpoint) => Role::Storage,
            _ if [".metadata", megatron::COMMON_FILE, megatron::BACKEND_FILE].contains(&name)
                && is_beside_metadata() =>
            {
                Role::Storage
            }
            Role::Optimizer if name == "latest" || name.starts_with("zero_to_") => Role::Storage,
            _ if format == Format::Deepspeed && name.ends_with("_model_states.pt") => Role::Storage,
            _ if name == ".metadata"
                || (files::is_tensor_file(name) && shards::is_named_as_shard(name)) =>
            {
                RIVAL
            }
            _ if !is_whole
                && is_beside_tensors
                && [index::SINGLE_FILE, index::NAME].contains(&name) =>
            {
                RIVAL
            }
            role => role,
        }
    }

    /// Adds a file, or all the files in a folder.
    fn add(&mut self, name: PathBuf, path: PathBuf, role: Role) -> Result<()> {
        if self.items.len() == MAX_FILES {
            let problem = format!(
                "it has more than the limit of {MAX_FILES} other files; name the checkpoint's own folder"
            );
            return Err(Error::invalid(self.checkpoint.path(), problem));
        }
        let is_skipped = || {
            self.checkpoint
                .folder
                .skip
                .iter()
                .any(|pattern| is_named(&name, pattern))
        };
        let role = match path.metadata() {
            _ if role.is_dispensable() || matches!(role, Role::Refused(_)) || is_skipped() => role,
            Ok(found) if found.is_file() => role,
            Ok(found) if found.is_dir() && path.is_symlink() => self.role_of_link(&path),
            Ok(found) if found.is_dir() && !self.items.contains_key(&name) => {
                for inner in entries(&path)? {
                    let own = inner.file_name().unwrap_or_default();
                    if !is_clutter(&own.to_string_lossy()) {
                        self.add(name.join(own), inner, role)?;
                    }
                }
                return Ok(());
            }
            Ok(_) => Role::Refused("is not a regular file"),
            Err(_) => Role::Refused("is a link to a file that is not there"),
        };
        self.items.entry(name).or_insert(Item { path, role });
        Ok(())
    }

    /// Trainers link a name such as `last` to one of their steps. Any other link may lead anywhere.
    fn role_of_link(&self, link: &Path) -> Role {
        match link.canonicalize() {
            Ok(target) if formats::is_step(&files::name_of(&target)) => Role::OtherStep,
            _ => Role::Refused("is a link to a folder"),
        }
    }
}
