//! A model that peft has given a LoRA adapter, as the two things that transformers and peft save.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;
use shardwright_input::{self as input, CONFIG_LIMIT};

use super::Filter;
use super::nested::{is_optimizer_state, unwrapped};
use crate::error::{Error, Result};
use crate::formats::index::ADAPTER_CONFIG;
use crate::view::Views;
use crate::{Checkpoint, config, files};

/// What verl records of an adapter, in a JSON file of this name.
pub(crate) const LORA_ENTRY: &str = "lora_train_meta";
/// Where a `PeftModel` has the model.
const PEFT_PREFIX: &str = "base_model.model.";
/// A module that is trained whole beside the adapter has a copy under this name.
const TRAINED_COPY: &str = "modules_to_save";
/// Where peft keeps a module of the base model, within the one that takes its place.
const BASE_MODULES: [&str; 2] = [".base_layer.", ".original_module."];
/// The matrices of a plain adapter, as peft's files name them: the one with a row for each of its rank, and the other.
const MATRICES: [[&str; 2]; 2] = [
    [".lora_A.weight", ".lora_B.weight"],
    [".lora_embedding_A", ".lora_embedding_B"],
];

fn is_adapters_word(word: &str) -> bool {
    word.starts_with("lora_") || word == TRAINED_COPY
}

/// Whether a tensor is an adapter's, and not the base model's.
pub(crate) fn is_adapters(name: &str) -> bool {
    name.split('.').any(is_adapters_word)
}

/// The name that a tensor of the base model had before peft wrapped its module.
pub(super) fn base_name(name: &str) -> String {
    let mut name = name.to_owned();
    // An adapter on several of a module's parameters wraps it once for each.
    while let Some(module) = BASE_MODULES.iter().find(|module| name.contains(*module)) {
        name = name.replace(module, ".");
    }
    name
}

/// Refuses weights that still have an adapter. Without it they would pass for the model that was trained.
pub(super) fn refuse_unmerged(source: &Checkpoint, weights: &Views) -> Result<()> {
    let Some(name) = weights.keys().find(|name| is_adapters(name)) else {
        return Ok(());
    };
    let has_copies = source.names().any(|name| name.contains(TRAINED_COPY));
    let flags = |flag: &str| match has_copies {
        true => format!("{flag} '*lora_*' {flag} '*{TRAINED_COPY}*'"),
        false => format!("{flag} '*lora_*'"),
    };
    let problem = format!(
        "it holds a LoRA adapter, with tensors such as {name:?}; --to hf with {} writes the adapter, and {} leaves \
         the base model, which was not trained; peft's merge_and_unload() makes one model of the two",
        flags("--only"),
        flags("--skip"),
    );
    Err(Error::invalid(source.path(), problem))
}

/// A tensor's name in peft's files, and the adapter that a live model has it under.
fn saved_name(name: &str) -> (String, Option<String>) {
    let name = unwrapped(name);
    let own = name.split_once(PEFT_PREFIX).map_or(&*name, |(_, own)| own);
    let mut words = Vec::from_iter(own.split('.'));
    let mut adapter = None;
    if let Some(at) = words.iter().position(|word| is_adapters_word(word)) {
        if words
            .get(at + 1)
            .is_some_and(|next| !["weight", "bias"].contains(next))
        {
            adapter = Some(words.remove(at + 1).to_owned());
        }
        match words[at] {
            TRAINED_COPY => drop(words.remove(at)),
            "lora_magnitude_vector" => words.truncate(at + 1),
            _ => {}
        }
    }
    (format!("{PEFT_PREFIX}{}", words.join(".")), adapter)
}

impl Checkpoint {
    /// The adapter as peft saves it, if that is all of the model that `filter` keeps.
    pub(super) fn as_adapter(&self, filter: &Filter) -> Result<Option<Self>> {
        let is_taken = |name: &str| filter.keeps(name) && !is_optimizer_state(name);
        let mut taken = self.names().filter(|name| is_taken(name)).peekable();
        if taken.peek().is_none() || !taken.all(is_adapters) {
            return Ok(None);
        }
        let invalid = |problem: String| Error::invalid(self.path(), problem);
        let mut views = self.views();
        views.retain(|name, _| {
            is_adapters(name) && !is_optimizer_state(name) && !filter.skips(name)
        });
        if let Some(name) = views.keys().find(|name| !is_taken(name)) {
            return Err(invalid(format!(
                "the adapter also has {name:?}; take that with --only, or leave it out with --skip"
            )));
        }
        let mut notes = Vec::new();
        filter.apply(self, None, &mut views, &mut notes)?;
        let mut adapters = BTreeSet::new();
        let mut saved = Views::new();
        for (name, view) in views {
            let (own, adapter) = saved_name(&name);
            adapters.extend(adapter);
            if saved.insert(own, view).is_some() || adapters.len() > 1 {
                return Err(invalid(format!(
                    "it holds several adapters, one of them with {name:?}; leave out all but one with --skip"
                )));
            }
        }
        let config = match self.given_adapter_config()? {
            Some(given) => given,
            None => self.made_adapter_config(&saved)?,
        };
        let mut adapter = self.with_views(saved)?;
        adapter.is_converted = true;
        adapter.leave_out(filter);
        adapter.folder.without_optimizer = true;
        adapter.folder.without_progress = true;
        adapter.notes.append(&mut notes);
        adapter.made_files.insert(ADAPTER_CONFIG.into(), config);
        Ok(Some(adapter))
    }

    /// The text of an adapter's config beside the model's, or where verl has put one.
    fn given_adapter_config(&self) -> Result<Option<String>> {
        let own = [
            &self.home,
            self.path(),
            &files::parent(&self.home).join("lora_adapter"),
        ]
        .map(Path::to_owned);
        let folders = self.config().map(|config| files::parent(config).to_owned());
        let mut paths = folders
            .into_iter()
            .chain(own)
            .map(|folder| folder.join(ADAPTER_CONFIG));
        let Some(path) = paths.find(|path| path.is_file()) else {
            return Ok(None);
        };
        let json = input::read_json(&path, CONFIG_LIMIT)?;
        if json["bias"].as_str().is_some_and(|bias| bias != "none") {
            let problem =
                "its bias is not \"none\", so the adapter's tensors are not all that was trained";
            return Err(Error::invalid(&path, problem));
        }
        for (key, recorded) in ["r", "lora_alpha"].map(|key| (key, self.recorded(key))) {
            if let Some(recorded) = recorded?.filter(|&number| json[key].as_f64() != Some(number)) {
                let problem = format!(
                    "its {key} is {}, and the run recorded {recorded}",
                    json[key]
                );
                return Err(Error::invalid(&path, problem));
            }
        }
        Ok(Some(config::text_of(&json)))
    }

    /// A number that verl recorded. It writes 0 for one that it does not know.
    fn recorded(&self, key: &str) -> Result<Option<f64>> {
        let value = self.entry(&format!("{LORA_ENTRY}.{key}"))?;
        Ok(value
            .and_then(|value| value.number())
            .filter(|&number| number != 0.0))
    }

    /// The config of an adapter as verl makes them: of one rank, and scaled by `lora_alpha / r`.
    fn made_adapter_config(&self, saved: &Views) -> Result<String> {
        let ask = |lack: String| {
            let problem = format!(
                "{lack}; put the run's {ADAPTER_CONFIG} in this folder, or beside the file that --config names"
            );
            Error::invalid(self.path(), problem)
        };
        let alpha = self.recorded("lora_alpha")?;
        let alpha = alpha.ok_or_else(|| {
            ask(format!(
                "no {LORA_ENTRY}.json gives the adapter's lora_alpha"
            ))
        })?;
        let rank = self.recorded("r")?;
        let rank =
            rank.ok_or_else(|| ask(format!("no {LORA_ENTRY}.json gives the adapter's r")))? as u64;
        let mut targets = BTreeSet::new();
        for name in saved.keys() {
            let pair = |endings: &[&str; 2]| {
                let module = endings
                    .iter()
                    .find_map(|ending| name.strip_suffix(ending))?;
                let [first, second] = endings.map(|ending| saved.get(&format!("{module}{ending}")));
                let (&[rows, _], &[_, columns]) = (&first?.shape[..], &second?.shape[..]) else {
                    return None;
                };
                let has_rank = rows == rank && columns == rank;
                // An adapter on a stack of experts wraps the parameter, which its name does not give.
                let is_on_module =
                    !module.ends_with(".experts") && !module.ends_with(".base_layer");
                (has_rank && is_on_module).then_some(module)
            };
            let module = MATRICES.iter().find_map(pair);
            let module = module
                .ok_or_else(|| ask(format!("{name:?} is not of a plain adapter of rank {rank}")))?;
            targets.insert(&module[PEFT_PREFIX.len().min(module.len())..]);
        }
        let task = self
            .entry(&format!("{LORA_ENTRY}.task_type"))?
            .unwrap_or_default();
        Ok(config::text_of(&json!({
            "peft_type": "LORA",
            "task_type": task.text(),
            "r": rank,
            "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
            "target_modules": targets,
            "bias": "none",
            "inference_mode": true,
        })))
    }
}
