//! Comparing the configs, and the other files beside the tensors.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::Value as Json;
use shardwright_families::CONFIG_NAME;
use shardwright_input::{self as input, CONFIG_LIMIT};

use crate::config::TYPE_KEYS;
use crate::error::{At, Result, shown};
use crate::folder::{Item, Items, Role, is_named};
use crate::{Checkpoint, Comparison, DiffOptions, EntryDifference, EntryKind, Format, files};

/// These say where a config has been, and nothing about the model.
const PROVENANCE: [&str; 4] = [
    "transformers_version",
    "_name_or_path",
    "_commit_hash",
    "_from_model_config",
];

pub(super) fn compare(
    sides: [&Checkpoint; 2],
    options: &DiffOptions,
    found: &mut Comparison,
) -> Result<()> {
    // To name a file is to ask about what it holds.
    if sides.iter().any(|side| side.folder.descent.is_empty()) {
        return Ok(());
    }
    let mut items = [sides[0].items()?, sides[1].items()?];
    for items in &mut items {
        items.retain(|_, item| !item.role.is_dispensable() && item.role != Role::Config);
    }
    let mut settings = Settings {
        compares_types: options.tolerance.is_none(),
        found: Vec::new(),
    };
    let is_skipped = |side: &&Checkpoint| {
        side.folder
            .skip
            .iter()
            .any(|one| is_named(Path::new(CONFIG_NAME), one))
    };
    match [sides[0].config_json()?, sides[1].config_json()?] {
        _ if sides.iter().any(is_skipped) => {}
        [Some((first, _)), Some((second, _))] => settings.compare("config", &first, &second),
        [None, None] => {}
        [first, _]
            if is_bare(
                sides[usize::from(first.is_some())],
                &items[usize::from(first.is_some())],
            ) =>
        {
            found.not_compared.push(CONFIG_NAME.into());
        }
        configs => found.entries.push(file_difference(
            CONFIG_NAME.into(),
            configs.map(|one| one.map(|_| "a file".into())),
        )),
    }
    for name in BTreeSet::from_iter(items.iter().flat_map(Items::keys)) {
        let pair = items.each_ref().map(|items| items.get(name));
        match pair {
            [Some(first), Some(second)] if are_alike(first, second)? => continue,
            [Some(first), Some(second)] if shown(name).ends_with("config.json") => {
                let read = |item: &Item| input::read_json(&item.path, CONFIG_LIMIT);
                if let (Ok(first), Ok(second)) = (read(first), read(second)) {
                    settings.compare(shown(name).trim_end_matches(".json"), &first, &second);
                    continue;
                }
            }
            [Some(only), None] | [None, Some(only)] if only.role.describes() => {
                let lacking = usize::from(pair[0].is_some());
                if is_bare(sides[lacking], &items[lacking]) {
                    found.not_compared.push(shown(name));
                    continue;
                }
            }
            _ => {}
        }
        found.entries.push(file_difference(
            shown(name),
            pair.map(|item| item.map(described)),
        ));
    }
    let is_kept = |one: &EntryDifference| {
        !sides[0]
            .folder
            .skip
            .iter()
            .any(|skip| skip.matches(&one.name))
    };
    found
        .entries
        .extend(settings.found.into_iter().filter(is_kept));
    Ok(())
}

/// Whether it is tensors alone, as a trainer saves them, perhaps with their config. It then says nothing about a
/// tokenizer or a card, and so does not disagree with the other's.
fn is_bare(side: &Checkpoint, items: &Items) -> bool {
    let is_models_folder = matches!(
        side.format,
        Format::Safetensors | Format::RankFiles | Format::TorchSave
    );
    let has_config = side.home.join(CONFIG_NAME).exists();
    let is_described = items.values().any(|item| item.role.describes());
    !(is_described || is_models_folder && has_config)
}

fn file_difference(name: String, [first, second]: [Option<String>; 2]) -> EntryDifference {
    EntryDifference {
        kind: EntryKind::File,
        name,
        first,
        second,
    }
}

fn described(item: &Item) -> String {
    match item.path.metadata() {
        Ok(found) if found.is_file() => format!("a file of {} bytes", found.len()),
        _ => "no regular file".into(),
    }
}

/// Whether two files have the same bytes, or the same tensors and values in another arrangement.
fn are_alike(first: &Item, second: &Item) -> Result<bool> {
    let paths = [&first.path, &second.path];
    if !paths.iter().all(|path| path.is_file()) {
        return Ok(
            matches!(paths.map(|path| path.read_link()), [Ok(first), Ok(second)] if first == second),
        );
    }
    if have_same_bytes(paths[0], paths[1])? {
        return Ok(true);
    }
    let [Ok(first), Ok(second)] = paths.map(Checkpoint::open) else {
        return Ok(false);
    };
    // An index or a list of chunks would open the files that it names.
    let is_alone = |side: &Checkpoint| side.sources.paths().eq([side.path()]);
    Ok(is_alone(&first) && is_alone(&second) && first.diff(&second, |_| {})?.is_empty())
}

fn have_same_bytes(first: &Path, second: &Path) -> Result<bool> {
    const STEP: u64 = 256 << 10;
    let ((ours, len), (theirs, other_len)) = (files::open(first)?, files::open(second)?);
    let (mut a, mut b) = (Vec::new(), Vec::new());
    for at in (0..len).step_by(STEP as usize).filter(|_| len == other_len) {
        a.resize(STEP.min(len - at) as usize, 0);
        b.resize(a.len(), 0);
        ours.read_exact_at(&mut a, at).at(first)?;
        theirs.read_exact_at(&mut b, at).at(second)?;
        if a != b {
            return Ok(false);
        }
    }
    Ok(len == other_len)
}

struct Settings {
    /// A tolerance compares values whatever their types.
    compares_types: bool,
    found: Vec<EntryDifference>,
}

impl Settings {
    fn compare(&mut self, name: &str, first: &Json, second: &Json) {
        self.compare_values(name, [Some(first), Some(second)]);
    }

    fn compare_values(&mut self, name: &str, values: [Option<&Json>; 2]) {
        match values {
            [Some(Json::Object(first)), Some(Json::Object(second))] => {
                let keys = first.keys().chain(second.keys()).map(String::as_str);
                let is_setting = |key: &&str| !PROVENANCE.contains(key) && !TYPE_KEYS.contains(key);
                for key in BTreeSet::from_iter(keys.filter(is_setting)) {
                    self.compare_values(
                        &format!("{name}.{key}"),
                        [first.get(key), second.get(key)],
                    );
                }
                // Where the type is not stated it is that of the tensors, which are compared.
                let stated = |key: &&str, object: &'_ serde_json::Map<_, _>| {
                    object.get(*key).is_some_and(Json::is_string)
                };
                let types = [first, second].map(|one| {
                    TYPE_KEYS
                        .iter()
                        .find(|key| stated(key, one))
                        .map(|key| &one[*key])
                });
                if self.compares_types && types.iter().all(Option::is_some) {
                    self.compare_values(&format!("{name}.dtype"), types);
                }
            }
            [Some(first), Some(second)] if are_equal(first, second) => {}
            _ => {
                let [first, second] = values.map(|value| value.map(Json::to_string));
                self.found.push(EntryDifference {
                    kind: EntryKind::Setting,
                    name: name.into(),
                    first,
                    second,
                });
            }
        }
    }
}

/// A number may be written with or without a point.
fn are_equal(first: &Json, second: &Json) -> bool {
    match (first, second) {
        (Json::Array(a), Json::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| are_equal(a, b))
        }
        (Json::Number(a), Json::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        _ => first == second,
    }
}
