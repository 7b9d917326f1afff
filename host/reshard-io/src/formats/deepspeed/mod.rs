//! DeepSpeed's checkpoint: for each model-parallel rank, a model file and [ZeRO's partitions](zero).

mod autotp;
mod experts;
mod files;
mod part;
mod zero;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use crate::error::{Error, Result};
use crate::format::Found;
use crate::optimizer::{Optimizer, unmatched};
use crate::pickle::Value;
use crate::{Catalog, Format};
use autotp::Cuts;
use part::{Part, Reader};

pub(super) fn read(catalog: &mut Catalog, folder: &Path, names: &[String]) -> Result<Found> {
    let invalid = |problem: String| Error::invalid(folder, problem);
    let listed = files::list(folder, names)?;
    let mut parts: Vec<Part> = Vec::new();
    let mut count = 1;
    while (parts.len() as u64) < count {
        let number = parts.len() as u32;
        let files = listed.get(&number);
        let reader = Reader {
            catalog,
            folder,
            files: files.ok_or_else(|| files::missing(folder, number, 0, "model"))?,
            number,
            parts: listed.len() as u32,
            first: parts.first().map(|first| &first.model),
        };
        let part = reader.read()?;
        if number == 0 {
            count = tensor_parallel_degree(&part.model);
        }
        parts.push(part);
    }
    if listed.len() as u64 != count {
        let files = listed.len();
        return Err(invalid(format!(
            "it was saved by {count} model-parallel ranks, and has files of {files}; remove the stale files"
        )));
    }
    let model = parts[0].model.clone();
    let cuts = match count {
        1 => Cuts::default(),
        _ => Cuts::of(&model).map_err(invalid)?,
    };
    let shards = parts
        .iter_mut()
        .map(|part| std::mem::take(&mut part.weights));
    let mut weights = cuts.join(shards.collect()).map_err(invalid)?;
    // A tied parameter appears under each of its names.
    let mut tied = Vec::from_iter(ties(&model));
    tied.sort_unstable();
    for (name, source) in tied {
        let lack = || {
            invalid(format!(
                "it ties {name:?} to {source:?}, which it does not hold"
            ))
        };
        let view = weights.get(source).ok_or_else(lack)?.clone();
        weights.insert(name.into(), view);
    }
    for (name, view) in weights {
        catalog.add(folder, &name, view)?;
    }

    if parts
        .iter()
        .all(|part| part.zero.is_none() && !part.has_other_optimizer)
    {
        return Ok(Format::Deepspeed.into());
    }
    let zeros = parts.iter().filter_map(|part| part.zero.as_ref());
    let steps = Vec::from_iter(zeros.flat_map(|zero| &zero.ranks).flat_map(zero::steps));
    let mut are_in_step = true;
    for other in steps.iter().skip(1) {
        are_in_step &= steps[0].is_same(other, &catalog.sources)?;
    }
    let folder = folder.to_owned();
    Ok(Format::Deepspeed.with_packed(move || {
        let optimizer = match are_in_step {
            true => joined_optimizer(&parts, &cuts),
            false => Err("its partitions have taken different numbers of steps".into()),
        };
        optimizer.map_err(|problem| unmatched(&folder, problem))
    }))
}

fn tensor_parallel_degree(model: &Value) -> u64 {
    let degree = model
        .get("checkpoint_parallel_dimensions")
        .get("tp_degree")
        .count();
    degree.or(model.get("mp_world_size").count()).unwrap_or(1)
}

/// Each second name of a parameter, with its first. The first rank lists them under ZeRO, though not all; the others
/// show by lying in one place.
fn ties(model: &Value) -> HashMap<&str, &str> {
    let listed = model.get("shared_params").named();
    let listed: HashMap<_, _> = listed
        .filter_map(|(name, source)| Some((name, source.text()?)))
        .collect();
    let mut first_names = HashMap::new();
    let mut ties = HashMap::new();
    for (name, value) in model.get("module").named() {
        if let Some(&source) = listed.get(name) {
            ties.insert(name, source);
        } else if let Some(piece) = value.view().and_then(|view| view.pieces.first()) {
            let first = *first_names
                .entry((piece.offset, piece.dims.clone()))
                .or_insert(name);
            ties.extend((first != name).then_some((name, first)));
        }
    }
    // AutoEP also has its router under the name of the gate that it replaced, and saves a copy for each.
    let layers = model.get("ds_autoep_layers").items().iter();
    let layers: HashSet<_> = layers
        .filter_map(|layer| layer.get("module_path").text())
        .collect();
    let names: HashSet<_> = model.get("module").named().map(|(name, _)| name).collect();
    for &name in &names {
        if let Some((layer, rest)) = name
            .split_once(".gate.")
            .filter(|(layer, _)| layers.contains(layer))
            && let Some(&source) = names.get(format!("{layer}.router.{rest}").as_str())
        {
            ties.insert(name, source);
        }
    }
    ties
}

fn joined_optimizer(parts: &[Part], cuts: &Cuts) -> Result<Optimizer, String> {
    let own = |part: &Part| match &part.zero {
        Some(zero) if !part.has_other_optimizer => zero.optimizer(),
        _ => Err(
            "without ZeRO, DeepSpeed does not record which parameter each state belongs to".into(),
        ),
    };
    let mut shards = parts.iter().map(own).collect::<Result<Vec<_>, String>>()?;
    let mut states = BTreeMap::new();
    for state in Vec::from_iter(shards[0].states.keys().cloned()) {
        let take = |shard: &mut Optimizer| shard.states.remove(&state).unwrap_or_default();
        let whole = cuts.join(shards.iter_mut().map(take).collect())?;
        states.insert(state, whole);
    }
    if let Some(state) = shards.iter().find_map(|shard| shard.states.keys().next()) {
        return Err(format!("only some model-parallel ranks have {state}"));
    }
    let first = shards.swap_remove(0);
    Ok(Optimizer { states, ..first })
}
