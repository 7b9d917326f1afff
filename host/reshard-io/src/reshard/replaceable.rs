//! What replacing a checkpoint removes: its own files, and nothing else.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::companions::listed;
use crate::error::{At, Error, Result, shown};
use crate::folder::Role;
use crate::publish::Destination;
use crate::{Checkpoint, Format, files, formats};

/// The role of a file, or of the folder that it lies in.
fn role_of(name: &Path) -> Role {
    Role::of(&name.iter().next().unwrap_or_default().to_string_lossy())
}

/// Refuses a destination that holds more than one checkpoint and its model's card, code and tokenizer. Returns
/// those of the three that stay, since `names`, the files of the new output, have no such file.
pub(super) fn check(destination: &Destination, names: &[&Path]) -> Result<Vec<PathBuf>> {
    let refusal = |reason: &str| {
        let problem = format!("it is not a checkpoint folder{reason}, so it will not be replaced");
        Err(Error::invalid(destination.given(), problem))
    };
    let root = destination.path();
    if !root.is_dir() {
        return refusal("");
    }
    // Any files of whole tensors open as a checkpoint, and a damaged one does not. Both are known by their names.
    let is_joined =
        |old: &Checkpoint| !matches!(old.format(), Format::Safetensors | Format::TorchSave);
    let old = Checkpoint::open(root).ok().filter(is_joined);
    let old_data = old.iter().flat_map(|old| old.sources.paths());
    let old_data = old_data.filter_map(|path| path.strip_prefix(root).ok());
    let known: HashSet<&Path> = names.iter().copied().chain(old_data).collect();
    let known_folders: HashSet<&Path> = known
        .iter()
        .flat_map(|path| path.ancestors().skip(1))
        .collect();
    let brings_tokenizer = names.iter().any(|name| role_of(name) == Role::Tokenizer);

    let contents = destination.contents().at(destination.given())?;
    let mut waiting: Vec<PathBuf> = contents.into_iter().map(PathBuf::from).collect();
    let is_trainers = old.as_ref().is_some_and(|old| old.format().is_pickled());
    let mut has_weights = old.is_some();
    let (mut kept, mut strangers) = (Vec::new(), Vec::new());
    while let Some(entry) = waiting.pop() {
        let (path, name) = (root.join(&entry), files::name_of(&entry).into_owned());
        let is_folder = fs::symlink_metadata(&path).at(&path)?.is_dir();
        let role = role_of(&entry);
        if is_folder && (known_folders.contains(entry.as_path()) || role.describes()) {
            for inner in fs::read_dir(&path).at(&path)? {
                waiting.push(entry.join(inner.at(&path)?.file_name()));
            }
            continue;
        }
        let is_top = entry.iter().count() == 1;
        let is_own = (is_usual_checkpoint_file(&name)
            && (is_top || files::is_checkpoint_file(&name) && is_trainers))
            || (is_trainers && formats::is_trainer_file(&name));
        match role {
            _ if is_folder => strangers.push(shown(&entry) + "/"),
            _ if is_own => has_weights = true,
            _ if known.contains(entry.as_path()) => {}
            Role::Config | Role::Settings => {}
            Role::Tokenizer if brings_tokenizer => {
                strangers.push(shown(&entry) + " of another tokenizer")
            }
            Role::Tokenizer | Role::Code | Role::Card | Role::Clutter
                if is_top || role.describes() =>
            {
                kept.push(entry)
            }
            _ => strangers.push(shown(&entry)),
        }
    }
    strangers.sort_unstable();
    match listed(strangers) {
        strangers if !strangers.is_empty() => refusal(&format!(" alone (it holds {strangers})")),
        _ if !has_weights => refusal(""),
        _ => Ok(kept),
    }
}

/// A file of weights with any other name may be a second model that is kept in the same folder.
fn is_usual_checkpoint_file(name: &str) -> bool {
    let stem = name.strip_suffix(".index.json").unwrap_or(name);
    let Some(stem) = stem
        .strip_suffix(".safetensors")
        .or(stem.strip_suffix(".bin"))
    else {
        return files::is_checkpoint_file(name) || formats::OWN_FILES.contains(&name);
    };
    let is_count =
        |count: &str| !count.is_empty() && count.bytes().all(|digit| digit.is_ascii_digit());
    let is_numbered = stem
        .rsplit_once("-of-")
        .is_some_and(|(_, count)| is_count(count));
    let starts = ["model-", "pytorch_model-", "rank-", "shard-"];
    ["model", "adapter_model", "pytorch_model"].contains(&stem)
        || (is_numbered && starts.iter().any(|start| stem.starts_with(start)))
}
