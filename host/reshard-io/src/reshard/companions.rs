//! What becomes of the files beside the tensors: each is carried, known to be dispensable, or left out at the
//! user's word.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use shardwright_families::CONFIG_NAME;

use crate::Checkpoint;
use crate::error::{Error, Result, shown};
use crate::folder::{Items, Role, TRAINER_FOLDER};
use crate::formats::index::{ADAPTER_CONFIG, ADAPTER_FILES};
use crate::publish::Output;

#[derive(Debug, Default)]
pub(super) struct Companions {
    /// Each one's path, by its name in the output.
    files: BTreeMap<PathBuf, PathBuf>,
    /// Those that are written, and not copied.
    texts: BTreeMap<String, String>,
    /// What is left out because the output has no use for it.
    pub notes: Vec<String>,
}

/// The first few of some names.
pub(super) fn listed(names: impl IntoIterator<Item = String>) -> String {
    const SHOWN: usize = 5;
    let mut names = Vec::from_iter(names);
    let more = names.len().saturating_sub(SHOWN);
    names.truncate(SHOWN);
    names.extend((more > 0).then(|| format!("and {more} more")));
    names.join(", ")
}

impl Companions {
    /// Those of the checkpoint that is written, perhaps `for_trainer`.
    pub fn of(written: &Checkpoint, for_trainer: bool) -> Result<Self> {
        let mut items = written.items()?;
        if written.is_converted {
            let has_tokenizer = items.values().any(|item| item.role == Role::Tokenizer);
            // The files of two tokenizers must not be mixed.
            for (name, item) in written.items_beside_config()? {
                if !(has_tokenizer && item.role == Role::Tokenizer) {
                    items.entry(name).or_insert(item);
                }
            }
        }
        refuse_doubts(written, &items)?;
        settle_adapter(written, &mut items, for_trainer)?;
        let mut found = Self::default();
        for (role, kind) in [
            (Role::OtherForm, "other forms of the same weights"),
            (Role::OtherStep, "other steps of the run"),
        ] {
            let names = items.iter().filter(|(_, item)| item.role == role);
            let names = listed(names.map(|(name, _)| shown(name)));
            found
                .notes
                .extend((!names.is_empty()).then(|| format!("{kind} stay behind: {names}")));
        }
        for (name, item) in items {
            let moves_aside =
                for_trainer && item.role.is_trainers() && !name.starts_with(TRAINER_FOLDER);
            let folder = Path::new(if moves_aside { TRAINER_FOLDER } else { "" });
            if !item.role.is_dispensable() && item.role != Role::Config {
                found.files.insert(folder.join(name), item.path);
            }
        }
        found.files.extend(
            written
                .config()
                .map(|path| (CONFIG_NAME.into(), path.into())),
        );
        found.texts.extend(
            written
                .config_text
                .clone()
                .map(|text| (CONFIG_NAME.into(), text)),
        );
        found.texts.extend(written.made_files.clone());
        found
            .files
            .retain(|name, _| !found.texts.keys().any(|made| name == Path::new(made)));
        Ok(found)
    }

    /// Each one's name in the output, and its path.
    pub fn files(&self) -> impl Iterator<Item = (&Path, &Path)> {
        self.files
            .iter()
            .map(|(name, path)| (name.as_path(), path.as_path()))
    }

    pub fn add_to<'a>(&'a self, output: &mut Output<'a>) {
        for (name, original) in self.files() {
            output.add_copy(name, original);
        }
        for (name, text) in &self.texts {
            output.add_text(name, text);
        }
    }
}

fn skip_flag(name: &Path) -> String {
    format!(
        "--skip '{}'",
        glob::Pattern::escape(&shown(name)).replace('\'', r"'\''")
    )
}

fn refuse_doubts(source: &Checkpoint, items: &Items) -> Result<()> {
    let doubts = items.iter().filter_map(|(name, item)| match item.role {
        Role::Refused(reason) => Some(format!(
            "{} {reason} ({} leaves it out)",
            shown(name),
            skip_flag(name)
        )),
        _ => None,
    });
    match listed(doubts) {
        doubts if doubts.is_empty() => Ok(()),
        doubts => Err(Error::invalid(
            source.path(),
            format!("not all of it can be carried over: {doubts}"),
        )),
    }
}

/// transformers loads a model with the adapter that lies beside it, and no trainer does.
fn settle_adapter(source: &Checkpoint, items: &mut Items, for_trainer: bool) -> Result<()> {
    let adapter_in = |items: &Items| {
        ADAPTER_FILES
            .into_iter()
            .find(|name| items.contains_key(Path::new(name)))
    };
    match adapter_in(items) {
        Some(name) if for_trainer => {
            let flag = skip_flag(Path::new(name));
            let problem = format!(
                "the job would load its model without the adapter in {name}; merge that with peft first, or leave \
                it out with {flag}"
            );
            return Err(Error::invalid(source.path(), problem));
        }
        // Without its weights, the config would make the output fail to load.
        None if source.is_converted || adapter_in(&source.all_items()?).is_some() => {
            _ = items.remove(Path::new(ADAPTER_CONFIG))
        }
        _ => {}
    }
    Ok(())
}

/// Refuses a carried file that has the name of one that is written, or of its folder.
pub(super) fn refuse_clashes(source: &Checkpoint, names: &[&Path]) -> Result<()> {
    let folders = names.iter().flat_map(|name| name.ancestors().skip(1));
    let mut taken: HashSet<&Path> = folders.collect();
    match names.iter().find(|name| !taken.insert(name)) {
        None => Ok(()),
        Some(name) => {
            let problem = format!(
                "the output needs the name of its {} ({} leaves that out)",
                shown(name),
                skip_flag(name)
            );
            Err(Error::invalid(source.path(), problem))
        }
    }
}
