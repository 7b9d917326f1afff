//! Finding the checkpoint in the folder that a trainer was told to save to.

use std::path::{Path, PathBuf};

use shardwright_input::{self as input, CONFIG_LIMIT};

use super::{deepspeed, megatron_legacy, torch_dist, verl};
use crate::Catalog;
use crate::error::{Error, Result};
use crate::format::Found;
use crate::torch::{file as torch_file, nested, state_file};
use crate::{Format, files, megatron};
use shardwright_families::CONFIG_NAME;

/// DeepSpeed's name for its newest subfolder.
const LATEST: &str = "latest";
const ACCELERATE_MODEL: &str = "pytorch_model_fsdp_0";
const ACCELERATE_OPTIMIZER: &str = "optimizer_0";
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
    ];
    own.contains(&name)
        || [
            LATEST,
            state_file::NAME,
            "fsdp_config.json",
            "zero_to_fp32.py",
        ]
        .contains(&name)
        || name.starts_with("random_states_")
}

fn step_of(name: &str) -> Option<u64> {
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
    Ok(Some(
        if has(&|name| name.starts_with("mp_rank_") && folder.join(name).is_dir()) {
            megatron_legacy::read(catalog, folder, names)?
        } else if has(&|name| {
            name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt")
        }) {
            deepspeed::read(catalog, folder, names)?
        } else if has(&|name| verl::rank_of(name).is_some()) {
            verl::read(catalog, folder, names)?
        } else if has(&|name| name == ACCELERATE_MODEL) {
            accelerate(catalog, folder, names)?.into()
        } else {
            return Ok(None);
        },
    ))
}

/// The model and the optimizer are a native checkpoint each, and the rest are small files.
fn accelerate(catalog: &mut Catalog, folder: &Path, names: &[String]) -> Result<Format> {
    let parts = [ACCELERATE_MODEL, ACCELERATE_OPTIMIZER].map(|name| folder.join(name));
    for part in parts.iter().filter(|part| part.is_dir()) {
        let metadata = part.join(".metadata");
        if !metadata.exists() {
            return Err(Error::incomplete(
                part,
                "it has no .metadata, which is hidden and is written last",
            ));
        }
        torch_dist::read(catalog, &[metadata])?;
    }
    for name in names {
        let stem = name.split('.').next().unwrap_or_default();
        if [
            "scheduler",
            "scaler",
            "random_states_",
            "custom_checkpoint_",
        ]
        .iter()
        .any(|start| stem.starts_with(start))
        {
            let path = folder.join(name);
            let value = torch_file::open(&mut catalog.sources, &path, None)?;
            nested::add_entries(catalog, &path, &[stem], &value)?;
        }
    }
    Ok(Format::TorchNative)
}

/// The subfolder that the trainer would resume from.
pub(super) fn latest(
    catalog: &mut Catalog,
    folder: &Path,
    names: &[String],
) -> Result<Option<PathBuf>> {
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if let Some(tracker) = [megatron::TRACKER, LATEST]
        .into_iter()
        .find(|name| has(name) && !folder.join(name).is_dir())
    {
        let path = folder.join(tracker);
        files::open(&path)?;
        let text = input::read_text(&path, CONFIG_LIMIT)?;
        let candidates = match (text.trim(), text.trim().parse::<u64>()) {
            (_, Ok(step)) if tracker != LATEST => vec![
                megatron::iteration_folder(step),
                format!("global_step_{step}"),
            ],
            (name, _) if tracker == LATEST || name == megatron::RELEASE => vec![name.to_owned()],
            (other, _) => {
                return Err(Error::invalid(
                    &path,
                    format!(
                        "it should hold an iteration or the word release, not {:?}",
                        format!("{other:.40}")
                    ),
                ));
            }
        };
        let missing = || {
            Error::incomplete(
                folder,
                format!(
                    "{tracker} names {:?}, which is missing",
                    format!("{:.80}", candidates[0])
                ),
            )
        };
        return candidates
            .iter()
            .find(|name| has(name))
            .map(|name| Some(folder.join(name)))
            .ok_or_else(missing);
    }
    let steps = names
        .iter()
        .filter(|name| folder.join(name).is_dir())
        .filter_map(|name| Some((step_of(name)?, name.as_str())));
    let newest = steps.max().map(|(_, name)| name);
    let inner = newest.or(["actor", "checkpoints", megatron::RELEASE]
        .into_iter()
        .find(|name| folder.join(name).is_dir()));
    catalog.notes.extend(
        inner.map(|name| format!("reading its subfolder {name:?}; name another to read that")),
    );
    Ok(inner.map(|name| folder.join(name)))
}

/// The folder with the model's config, among those that led to a checkpoint.
pub(super) fn home(folders: &[PathBuf]) -> Option<PathBuf> {
    let above = folders[0]
        .canonicalize()
        .ok()
        .and_then(|first| Some(first.parent()?.to_owned()));
    let root = above.filter(|above| {
        [megatron::TRACKER, LATEST]
            .iter()
            .any(|name| above.join(name).is_file())
    });
    let mut candidates = folders
        .iter()
        .rev()
        .flat_map(|folder| [folder.clone(), folder.join("huggingface")])
        .chain(root);
    candidates.find(|folder| folder.join(CONFIG_NAME).is_file())
}
