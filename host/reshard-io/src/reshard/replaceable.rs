//! Which folders may be replaced: those that are wholly one checkpoint and its companions.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::companions;
use crate::error::{At, Error, Result, shown};
use crate::publish::Destination;
use crate::{Checkpoint, files, formats};

/// How many of the entries that stand in the way are named.
const SHOWN: usize = 5;

/// Refuses a destination that holds anything else. `names` are the files of the new output.
pub(super) fn check(destination: &Destination, names: &[&str]) -> Result<()> {
    let refusal = |reason: &str| {
        let problem = format!("it is not a checkpoint folder{reason}, so it will not be replaced");
        Err(Error::invalid(destination.given(), problem))
    };
    let root = destination.path();
    if !root.is_dir() {
        return refusal("");
    }
    // A damaged checkpoint does not open, and is then known by the names of its files alone.
    let old = Checkpoint::open(root).ok();
    let old_data = old.iter().flat_map(|old| old.sources.paths());
    let old_data: Vec<_> = old_data
        .filter_map(|path| path.strip_prefix(root).ok())
        .collect();
    let known: HashSet<&Path> = names.iter().map(Path::new).chain(old_data).collect();
    let known_folders: HashSet<&Path> = known
        .iter()
        .flat_map(|path| path.ancestors().skip(1))
        .collect();

    let contents = destination.contents().at(destination.given())?;
    let mut waiting: Vec<PathBuf> = contents.into_iter().map(PathBuf::from).collect();
    let is_trainers = old.as_ref().is_some_and(|old| old.format().is_pickled());
    let mut has_weights = old.is_some();
    let mut strangers = Vec::new();
    while let Some(entry) = waiting.pop() {
        let path = root.join(&entry);
        let name = entry.file_name().unwrap_or_default().to_string_lossy();
        let is_folder = fs::symlink_metadata(&path).at(&path)?.is_dir();
        if is_folder && known_folders.contains(entry.as_path()) {
            for inner in fs::read_dir(&path).at(&path)? {
                waiting.push(entry.join(inner.at(&path)?.file_name()));
            }
        } else if !is_folder
            && (is_usual_checkpoint_file(&name) || (is_trainers && formats::is_trainer_file(&name)))
        {
            has_weights = true;
        } else if is_folder || !(known.contains(entry.as_path()) || companions::is_usual(&name)) {
            strangers.push(shown(&entry) + if is_folder { "/" } else { "" });
        }
    }
    if strangers.is_empty() {
        return if has_weights { Ok(()) } else { refusal("") };
    }
    strangers.sort_unstable();
    let more = strangers.len().saturating_sub(SHOWN);
    strangers.truncate(SHOWN);
    strangers.extend((more > 0).then(|| format!("and {more} more")));
    refusal(&format!(" alone (it holds {})", strangers.join(", ")))
}

/// A safetensors file of any other name may be a second model that is kept in the same folder.
fn is_usual_checkpoint_file(name: &str) -> bool {
    let is_usual = match name.strip_suffix(".safetensors") {
        Some("model" | "adapter_model") | None => true,
        Some(stem) => stem.rsplit_once("-of-").is_some_and(|(_, count)| {
            !count.is_empty() && count.bytes().all(|digit| digit.is_ascii_digit())
        }),
    };
    is_usual && files::is_checkpoint_file(name)
}
