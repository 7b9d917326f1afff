//! Finding the checkpoint in the folder that a trainer was told to save to.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use shardwright_input::{self as input, CONFIG_LIMIT};

use super::{deepspeed, megatron_legacy, torch_dist, verl};
use crate::error::{Error, Result};
use crate::format::Found;
use crate::torch::{file as torch_file, nested, state_file};
use crate::{Catalog, Checkpoint, Format, files, megatron};
use shardwright_families::CONFIG_NAME;

/// DeepSpeed's name for its newest subfolder.
const LATEST: &str = "latest";
/// The files that name the subfolder to resume from.
const TRACKERS: [&str; 2] = [megatron::TRACKER, LATEST];
const ACCELERATE_MODEL: &str = "pytorch_model_fsdp_0";
const ACCELERATE_OPTIMIZER: &str = "optimizer_0";
const GENERATORS: &str = "random_states_";
const ACCELERATE_STATES: [&str; 6] = [
    "scheduler",
    "scaler",
    GENERATORS,
    "custom_checkpoint_",
    "sampler",
    "dl_state_dict",
];
/// Subfolders that are named for their step, by Megatron, verl, DeepSpeed, torchtitan, transformers and accelerate.
const STEP_PREFIXES: [&str; 6] = [
    "iter_",
    "global_step_",
    "global_step",
    "step-",
    "checkpoint-",
    "checkpoint_",
];

/// Whether a file is part of a trainer's checkpoint, and so means nothing beside another format.
pub(crate) fn is_trainer_file(name: &str) -> bool {
    let own = [
        megatron::TRACKER,
        megatron::COMMON_FILE,
        megatron::BACKEND_FILE,
        megatron::RANK_FILE,
        megatron::OPTIMIZER_FILE,
        LATEST,
        state_file::NAME,
        "fsdp_config.json",
        "zero_to_fp32.py",
    ];
    own.contains(&name) || name.starts_with("random_states_")
}

pub(super) fn step_of(name: &str) -> Option<u64> {
    STEP_PREFIXES
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix)?.parse().ok())
}

/// Reads a folder that is one trainer's checkpoint.
pub(super) fn read(
    catalog: &mut Catalog,
    folder: &Path,
    names: &[String],
) -> Result<Option<Found>> {
    let has = |wanted: &dyn Fn(&str) -> bool| names.iter().any(|name| wanted(name));
    if has(&|name| name.starts_with("mp_rank_") && folder.join(name).is_dir()) {
        megatron_legacy::read(catalog, folder, names).map(Some)
    } else if has(&|name| name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt"))
    {
        deepspeed::read(catalog, folder, names).map(Some)
    } else if has(&|name| verl::rank_of(name).is_some()) {
        verl::read(catalog, folder, names).map(Some)
    } else if has(&|name| name == ACCELERATE_MODEL) {
        Ok(Some(accelerate(catalog, folder, names)?.into()))
    } else if verl::megatron::is_one(folder) {
        verl::megatron::read(catalog, folder).map(Some)
    } else {
        Ok(None)
    }
}

impl Checkpoint {
    /// Refuses to write a run's state of which a file is missing, as it would pass for all of it.
    pub(crate) fn refuse_lost_state(&self) -> Result<()> {
        const SHOWN: usize = 8;
        let Some(file) = self.state.lost.values().next() else {
            return Ok(());
        };
        let names = self.state.lost.keys().take(SHOWN);
        let mut flags = String::from_iter(names.map(|name| format!(" --skip {name}")));
        let unlisted = self.state.lost.len().saturating_sub(SHOWN);
        flags.extend((unlisted > 0).then(|| format!(" and {unlisted} more like them")));
        let problem = format!(
            "{file} is missing, with a part of the run's state; to go on without it, add{flags}"
        );
        Err(Error::incomplete(self.path(), problem))
    }
}

/// The model and the optimizer are a native checkpoint each, and the rest are small files.
fn accelerate(catalog: &mut Catalog, folder: &Path, names: &[String]) -> Result<Format> {
    let parts = [ACCELERATE_MODEL, ACCELERATE_OPTIMIZER].map(|name| folder.join(name));
    for part in parts.iter().filter(|part| part.is_dir()) {
        let metadata = part.join(".metadata");
        if !metadata.exists() {
            let problem = "it has no .metadata, which is hidden and is written last";
            return Err(Error::incomplete(part, problem));
        }
        torch_dist::read(catalog, &[metadata])?;
    }
    for name in names {
        let stem = name.split('.').next().unwrap_or_default();
        if ACCELERATE_STATES
            .iter()
            .any(|start| stem.starts_with(start))
        {
            let path = folder.join(name);
            let value = torch_file::open(&mut catalog.sources, &path, None)?;
            nested::add_entries(catalog, &path, &[stem], &value)?;
        }
    }
    find_lost_states(catalog, &parts[0], names)?;
    Ok(Format::TorchNative)
}

/// A scheduler leaves its mark in the optimizer, and each rank that saved some of the `model` has its generators.
fn find_lost_states(catalog: &mut Catalog, model: &Path, names: &[String]) -> Result<()> {
    let stems: HashSet<_> = names
        .iter()
        .filter_map(|name| name.split('.').next())
        .collect();
    let state = &mut catalog.state;
    if state
        .entries
        .keys()
        .any(|name| name.ends_with(".initial_lr"))
        && !stems.contains("scheduler")
    {
        state
            .lost
            .insert("scheduler".into(), "the scheduler's file".into());
    }
    let has_generators = stems.iter().any(|stem| stem.starts_with(GENERATORS));
    if !has_generators || !model.is_dir() {
        return Ok(());
    }
    for file in files::list(model)? {
        let rank = file
            .strip_prefix("__")
            .and_then(|rest| rest.strip_suffix("_0.distcp"));
        let stem = rank.map(|rank| format!("{GENERATORS}{rank}"));
        if let Some(stem) = stem.filter(|stem| !stems.contains(stem.as_str())) {
            state.lost.insert(stem.clone(), format!("{stem}.pkl"));
        }
    }
    Ok(())
}

/// The subfolder that the trainer would resume from.
pub(super) fn latest(
    catalog: &mut Catalog,
    folder: &Path,
    names: &[String],
) -> Result<Option<PathBuf>> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    let is_folder = |name: &&str| folder.join(name).is_dir();
    if let Some(tracker) = TRACKERS.iter().find(|name| has(name) && !is_folder(name)) {
        let candidates = named_by(&folder.join(tracker))?;
        let Some(name) = candidates.iter().find(|name| has(name)) else {
            let name = format!("{:.80}", candidates[0]);
            let problem = format!("{tracker} names {name:?}, which is missing");
            return Err(Error::incomplete(folder, problem));
        };
        return Ok(Some(folder.join(name)));
    }
    let subfolders = names.iter().map(String::as_str).filter(is_folder);
    let steps = subfolders.filter_map(|name| Some((step_of(name)?, name)));
    let usual = ["actor", "checkpoints", megatron::RELEASE];
    let newest = steps.max().map(|(_, name)| name);
    let inner = newest.or(usual.into_iter().find(is_folder));
    let note = |name| format!("reading its subfolder {name:?}; name another to read that");
    catalog.notes.extend(inner.map(note));
    Ok(inner.map(|name| folder.join(name)))
}

/// The subfolders that one of the [`TRACKERS`] may mean.
fn named_by(tracker: &Path) -> Result<Vec<String>> {
    files::open(tracker)?;
    let text = input::read_text(tracker, CONFIG_LIMIT)?;
    let text = text.trim();
    if tracker.ends_with(LATEST) || text == megatron::RELEASE {
        return Ok(vec![text.into()]);
    }
    let Ok(step) = text.parse() else {
        let text = format!("{text:.40}");
        let problem = format!("it should hold an iteration or the word release, not {text:?}");
        return Err(Error::invalid(tracker, problem));
    };
    let of_verl = format!("global_step_{step}");
    Ok(vec![megatron::iteration_folder(step), of_verl])
}

/// The folder with the model's config, among those that led to a checkpoint.
pub(super) fn home(folders: &[PathBuf]) -> Option<PathBuf> {
    let first = folders[0].canonicalize().ok();
    let above = first.as_deref().and_then(Path::parent);
    let root = above.filter(|above| TRACKERS.iter().any(|name| above.join(name).is_file()));
    let with_verls = |folder: &PathBuf| {
        let inner = ["huggingface", verl::megatron::HF_MODEL].map(|inner| folder.join(inner));
        [folder.clone()].into_iter().chain(inner)
    };
    let candidates = folders.iter().rev().flat_map(with_verls);
    let mut candidates = candidates.chain(root.map(Path::to_owned));
    candidates.find(|folder| folder.join(CONFIG_NAME).is_file())
}
