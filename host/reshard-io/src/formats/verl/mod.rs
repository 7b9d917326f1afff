//! verl's FSDP checkpoint: for each rank, a `torch.save` file of sharded tensors for the model, one for
//! the optimizer and one for the rest.

pub(super) mod megatron;
mod optimizer;
mod units;

use std::path::Path;

use serde_json::Value as Json;
use shardwright_input::{self as input, CONFIG_LIMIT};

use crate::conventions::adapter::LORA_ENTRY;
use crate::error::{Error, Result};
use crate::format::Found;
use crate::optimizer::unmatched;
use crate::pickle::{Sharing, Value};
use crate::torch::{file as torch_file, nested};
use crate::{Catalog, Format, files};
use optimizer::{ModelTensor, Rank};

/// The number of ranks and the rank of a model file.
pub(super) fn rank_of(name: &str) -> Option<(u32, u32)> {
    let (ranks, rank) = name
        .strip_prefix("model_world_size_")?
        .strip_suffix(".pt")?
        .split_once("_rank_")?;
    ranks.parse().ok().zip(rank.parse().ok())
}

pub(super) fn read(catalog: &mut Catalog, folder: &Path, names: &[String]) -> Result<Found> {
    let mut sizes = names.iter().filter_map(|name| Some(rank_of(name)?.0));
    let ranks = sizes.next().unwrap_or(1).max(1);
    if let Some(other) = sizes.find(|&other| other != ranks) {
        let problem = format!(
            "it has files from different saves ({ranks} and {other} ranks); remove the stale files"
        );
        return Err(Error::invalid(folder, problem));
    }
    let name_of = |kind: &str, rank: u32| format!("{kind}_world_size_{ranks}_rank_{rank}.pt");
    let mut model = Vec::new();
    let mut optimizers = Vec::new();
    let mut without_extra = Vec::new();
    for rank in 0..ranks {
        let path = folder.join(name_of("model", rank));
        if !path.exists() {
            let problem = format!("{} is missing", name_of("model", rank));
            return Err(Error::incomplete(folder, problem));
        }
        let tensors = read_model(catalog, &path, rank)?;
        let path = folder.join(name_of("optim", rank));
        if path.exists() {
            let saved = torch_file::open(&mut catalog.sources, &path, Some(rank))?;
            let sharing = common_sharing(&tensors);
            optimizers.push(Rank { saved, sharing });
        }
        let path = folder.join(name_of("extra_state", rank));
        if path.exists() {
            read_extra(catalog, &path, rank)?;
        } else {
            without_extra.push(rank);
        }
        if rank == 0 {
            model = tensors;
        }
    }
    let path = folder.join(format!("{LORA_ENTRY}.json"));
    let lora = read_json(catalog, &path)?;
    if !lora.is_none() {
        nested::add_entries(catalog, &path, &[LORA_ENTRY], &lora)?;
    }

    let groups = optimizers.first().map(Rank::groups).unwrap_or_default();
    // A scheduler leaves its mark in the optimizer.
    let had_scheduler = groups
        .iter()
        .any(|group| !group.get("initial_lr").is_none());
    let has_some_extra = without_extra.len() < ranks as usize;
    for rank in without_extra {
        let file = name_of("extra_state", rank);
        if rank == 0 && had_scheduler {
            catalog
                .state
                .lost
                .insert("lr_scheduler".into(), file.clone());
        }
        if has_some_extra {
            catalog.state.lost.insert(format!("rng.rank_{rank}"), file);
        }
    }
    if optimizers.is_empty() {
        return Ok(Format::Verl.into());
    }
    let mut are_groups_alike = true;
    for other in &optimizers[1..] {
        let [first, other] = [&optimizers[0], other].map(|rank| rank.saved.get("param_groups"));
        are_groups_alike &= first.is_same(other, &catalog.sources)?;
    }
    let folder = folder.to_owned();
    Ok(Format::Verl.with_packed(move || {
        let files = optimizers.len();
        if files != ranks as usize {
            let problem = format!("only {files} of its {ranks} ranks have an optimizer file");
            return Err(Error::incomplete(&folder, problem));
        }
        if !are_groups_alike {
            return Err(unmatched(
                &folder,
                "its ranks have different param_groups".into(),
            ));
        }
        optimizer::unpack(&model, &optimizers).map_err(|problem| unmatched(&folder, problem))
    }))
}

/// Adds a rank's part of the model, and returns its tensors in the model's order.
fn read_model(catalog: &mut Catalog, path: &Path, rank: u32) -> Result<Vec<ModelTensor>> {
    let saved = torch_file::open(&mut catalog.sources, path, Some(rank))?;
    if !saved.is_dict() {
        return Err(Error::invalid(
            path,
            format!("it holds {saved}, and not a state dict"),
        ));
    }
    let mut tensors = Vec::new();
    // A module's `get_extra_state` may give anything.
    let mut others = Vec::new();
    for (key, value) in saved.pairs() {
        let Some((name, view)) = key.text().zip(value.view()) else {
            nested::refuse_unread_tensor(path, key.text().unwrap_or_default(), value)?;
            others.push((key.clone(), value.clone()));
            continue;
        };
        if matches!(value, Value::Tensor(array) if array.is_complex) {
            catalog.state.complex.insert(name.into());
        }
        catalog.add(path, name, view.clone())?;
        tensors.push(ModelTensor {
            name: name.into(),
            view: view.clone(),
            sharing: value.sharing(),
        });
    }
    nested::add_entries_of_rank(catalog, path, rank, &[], &Value::dict(others))?;
    Ok(tensors)
}

/// How a rank shares all its parameters, if that is alike for all.
fn common_sharing(tensors: &[ModelTensor]) -> Option<Sharing> {
    let all = tensors.iter().map(|tensor| tensor.sharing);
    let mut shared = all.filter(|&sharing| sharing != Sharing::Plain);
    let first = shared.next().unwrap_or_default();
    shared.all(|other| other == first).then_some(first)
}

fn read_extra(catalog: &mut Catalog, path: &Path, rank: u32) -> Result<()> {
    let mut value = torch_file::open(&mut catalog.sources, path, Some(rank))?;
    let owner = format!("rank_{rank}");
    nested::add_entries(catalog, path, &["rng", &owner], value.get("rng"))?;
    value.remove("rng");
    nested::add_entries_of_rank(catalog, path, rank, &[], &value)
}

/// What a JSON file holds, or `None` if it is not there.
fn read_json(catalog: &mut Catalog, path: &Path) -> Result<Value> {
    if !path.exists() {
        return Ok(Value::None);
    }
    let (file, _) = files::open(path)?;
    catalog.sources.add(path, file, None)?;
    Ok(pickled(&input::read_json(path, CONFIG_LIMIT)?))
}

fn pickled(json: &Json) -> Value {
    match json {
        Json::Null => Value::None,
        Json::Bool(flag) => Value::Bool(*flag),
        Json::Number(number) => match number.as_i64() {
            Some(whole) => Value::Int(whole),
            None => number.as_f64().map_or(Value::None, Value::Float),
        },
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => Value::list(items.iter().map(pickled)),
        Json::Object(pairs) => Value::dict(
            pairs
                .iter()
                .map(|(key, json)| (key.as_str(), pickled(json))),
        ),
    }
}
