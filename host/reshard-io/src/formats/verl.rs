//! verl's FSDP checkpoint: for each rank, a `torch.save` file of DTensors for the model, one for
//! the optimizer and one for the rest.

use std::collections::HashMap;
use std::path::Path;

use shardwright_reshard_math::Dims;

use crate::error::{Error, Result};
use crate::format::Found;
use crate::optimizer::{Optimizer, STEP, name_members, unmatched};
use crate::pickle::Value;
use crate::torch::{file as torch_file, nested};
use crate::{Catalog, Format};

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
    let (mut order, mut optimizers) = (Vec::new(), Vec::new());
    for rank in 0..ranks {
        let [model, optimizer, extra] =
            ["model", "optim", "extra_state"].map(|kind| folder.join(name_of(kind, rank)));
        if !model.exists() {
            let problem = format!("{} is missing", name_of("model", rank));
            return Err(Error::incomplete(folder, problem));
        }
        for (name, value) in torch_file::open(&mut catalog.sources, &model, Some(rank))?.named() {
            nested::refuse_unread_tensor(&model, name, value)?;
            if let Some(view) = value.view() {
                order.extend((rank == 0).then(|| (name.to_owned(), view.shape)));
                catalog.add(&model, name, view.clone())?;
            }
        }
        let mut open = |path| torch_file::open(&mut catalog.sources, path, Some(rank));
        if optimizer.exists() {
            optimizers.push(open(&optimizer)?);
        }
        if extra.exists() {
            let mut value = open(&extra)?;
            let owner = format!("rank_{rank}");
            nested::add_entries(catalog, &extra, &["rng", &owner], value.get("rng"))?;
            value.remove("rng");
            nested::add_entries(catalog, &extra, &[], &value)?;
        }
    }
    if optimizers.is_empty() {
        return Ok(Format::Verl.into());
    }
    let folder = folder.to_owned();
    Ok(Format::Verl.with_packed(move || {
        let files = optimizers.len();
        if files != ranks as usize {
            let problem = format!("only {files} of its {ranks} ranks have an optimizer file");
            return Err(Error::incomplete(&folder, problem));
        }
        unpack(&order, &optimizers).map_err(|problem| unmatched(&folder, problem))
    }))
}

/// PyTorch numbers the parameters in the order of the model's state dict, which also has buffers
/// and the second name of a tied weight.
fn parameter_names(order: &[(String, Dims)], groups: &[Value]) -> Result<Vec<String>, String> {
    let all = |key| groups.iter().flat_map(move |group| group.get(key).items());
    let given = Vec::from_iter(all("param_names").filter_map(Value::text).map(String::from));
    let count = all("params").count();
    if given.len() == count {
        return Ok(given);
    }
    if let groups @ 2.. = groups.len() {
        return Err(format!(
            "it has {groups} groups, and does not name their parameters"
        ));
    }
    let mut names = Vec::from_iter(order.iter().map(|(name, _)| name.clone()));
    names.retain(|name| !name.ends_with("e_score_correction_bias") && !name.ends_with("inv_freq"));
    if names.len() == count + 1 {
        names.retain(|name| name != "lm_head.weight");
    }
    let tensors = order.len();
    let misfit = || format!("it has {count} parameters, and the model {tensors} tensors");
    (names.len() == count).then_some(names).ok_or_else(misfit)
}

fn unpack(order: &[(String, Dims)], ranks: &[Value]) -> Result<Optimizer, String> {
    let groups = ranks[0].get("param_groups").items();
    let names = parameter_names(order, groups)?;
    let name_of = |index: &Value| {
        let name = index.count().and_then(|index| names.get(index as usize));
        name.ok_or_else(|| format!("there is no parameter {index}"))
    };
    let shapes: HashMap<_, _> = order.iter().cloned().collect();
    let mut optimizer = Optimizer::default();
    for (index, states) in ranks.iter().flat_map(|rank| rank.get("state").pairs()) {
        let name = name_of(index)?;
        for (state, value) in states.named() {
            let no_tensor = || format!("{state} of {name:?} is {value}");
            let view = value.view().ok_or_else(no_tensor)?;
            if state == STEP {
                optimizer.step = value.clone();
            } else if shapes.get(name) != Some(&view.shape) {
                return Err(format!("{state} of {name:?} is {:?}", view.shape));
            }
            optimizer.add(state, name.clone(), view.clone())?;
        }
    }
    for mut group in groups.iter().cloned() {
        let members = group.get("params").items().iter().map(name_of);
        let members = members.collect::<Result<Vec<_>, _>>()?;
        name_members(&mut group, members.into_iter());
        optimizer.groups.push(group);
    }
    Ok(optimizer)
}
