//! Which of DeepSpeed's files a folder has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// The files of one model-parallel rank.
#[derive(Default)]
pub(super) struct Files {
    /// By data-parallel rank. Only in stage 3 does each have one.
    pub models: BTreeMap<u32, PathBuf>,
    /// By data-parallel rank.
    pub optimizers: BTreeMap<u32, PathBuf>,
    /// By the number of the layer among those with experts, and of the expert.
    pub experts: BTreeMap<(u32, u32), PathBuf>,
    /// What an optimizer without ZeRO saves on each expert-parallel rank.
    pub expert_optimizers: Vec<PathBuf>,
}

/// The number that follows `marker` in a file's name.
fn number_after(name: &str, marker: &str) -> Option<u32> {
    let (_, rest) = name.split_once(marker)?;
    rest.split('_').next()?.parse().ok()
}

/// The files by model-parallel rank.
pub(super) fn list(folder: &Path, names: &[String]) -> Result<BTreeMap<u32, Files>> {
    let mut ranks = BTreeMap::<u32, Files>::new();
    for name in names.iter().filter(|name| !name.starts_with('.')) {
        let is_model = name.ends_with("model_states.pt");
        if !is_model && !name.ends_with("_optim_states.pt") {
            continue;
        }
        let refuse = |problem: &str| Error::invalid(folder, format!("{name:?} {problem}"));
        if name.starts_with("layer_") && !name.contains("_expert_") {
            return Err(refuse(
                "comes from DeepSpeed's pipeline parallelism, which is not supported",
            ));
        }
        let unknown = || refuse("is not named as DeepSpeed names its files");
        let files = ranks
            .entry(number_after(name, "mp_rank_").ok_or_else(unknown)?)
            .or_default();
        let path = folder.join(name);
        let expert = number_after(name, "layer_").zip(number_after(name, "_expert_"));
        let twin = match (is_model, expert, number_after(name, "zero_pp_rank_")) {
            (true, Some(expert), _) => files.experts.insert(expert, path),
            (true, None, Some(rank)) => files.models.insert(rank, path),
            (true, None, None) if name.starts_with("mp_rank_") => files.models.insert(0, path),
            (false, _, Some(rank)) => files.optimizers.insert(rank, path),
            (false, _, None) if name.starts_with("expp_rank_") => {
                files.expert_optimizers.push(path);
                None
            }
            _ => return Err(unknown()),
        };
        if twin.is_some() {
            return Err(refuse(
                "and another file are of the same rank; remove the stale one",
            ));
        }
    }
    Ok(ranks)
}

/// The error for a file that a rank must have. `kind` is `model` or `optim`.
pub(super) fn missing(folder: &Path, part: u32, rank: u32, kind: &str) -> Error {
    let problem = format!("rank {rank}'s file *mp_rank_{part:02}_{kind}_states.pt is missing");
    Error::incomplete(folder, problem)
}
