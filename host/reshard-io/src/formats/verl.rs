//! verl's FSDP checkpoint: for each rank, a `torch.save` file of DTensors for the model, one for
//! the optimizer and one for the rest.

use std::path::Path;
use std::sync::Arc;

use shardwright_reshard_math::Shape;

use crate::Catalog;
use crate::Format;
use crate::error::{Error, Result};
use crate::format::Found;
use crate::optimizer::{Optimizer, PackedOptimizer, STEP};
use crate::pickle::Value;
use crate::torch::{file as torch_file, nested};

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
        return Err(Error::invalid(
            folder,
            format!(
                "it has files from different saves ({ranks} and {other} ranks); remove the stale files"
            ),
        ));
    }
    let name_of = |kind: &str, rank: u32| format!("{kind}_world_size_{ranks}_rank_{rank}.pt");
    let (mut order, mut optimizers) = (Vec::new(), Vec::new());
    for rank in 0..ranks {
        let [model, optimizer, extra] =
            ["model", "optim", "extra_state"].map(|kind| folder.join(name_of(kind, rank)));
        if !model.exists() {
            return Err(Error::incomplete(
                folder,
                format!("{} is missing", name_of("model", rank)),
            ));
        }
        for (name, value) in torch_file::open(&mut catalog.sources, &model, Some(rank))?.named() {
            nested::refuse_unread_tensor(&model, name, value)?;
            if let Some(view) = value.view() {
                order.extend((rank == 0).then(|| (name.to_owned(), view.shape)));
                catalog.add(&model, name, view.clone())?;
            }
        }
        if optimizer.exists() {
            optimizers.push(torch_file::open(
                &mut catalog.sources,
                &optimizer,
                Some(rank),
            )?);
        }
        if extra.exists() {
            let mut value = torch_file::open(&mut catalog.sources, &extra, Some(rank))?;
            nested::add_entries(
                catalog,
                &extra,
                &["rng", &format!("rank_{rank}")],
                value.get("rng"),
            )?;
            value.remove("rng");
            nested::add_entries(catalog, &extra, &[], &value)?;
        }
    }
    if !optimizers.is_empty() {
        let folder = folder.to_owned();
        let optimizer = Some(PackedOptimizer(Arc::new(move || {
            if optimizers.len() != ranks as usize {
                return Err(Error::incomplete(
                    &folder,
                    format!(
                        "only {} of its {ranks} ranks have an optimizer file",
                        optimizers.len()
                    ),
                ));
            }
            unpack(&order, &optimizers).map_err(|problem| {
                Error::invalid(
                    &folder,
                    format!("its optimizer state cannot be matched to its parameters: {problem}"),
                )
            })
        })));
        return Ok(Found {
            format: Format::Verl,
            optimizer,
        });
    }
    Ok(Format::Verl.into())
}

/// PyTorch numbers the parameters in the order of the model's state dict, which also has buffers
/// and the second name of a tied weight.
fn parameter_names(order: &[(String, Shape)], groups: &[Value]) -> Result<Vec<String>, String> {
    let given = groups
        .iter()
        .flat_map(|group| group.get("param_names").items());
    let given = Vec::from_iter(given.filter_map(|name| Some(name.text()?.to_owned())));
    let count: usize = groups
        .iter()
        .map(|group| group.get("params").items().len())
        .sum();
    if given.len() == count {
        return Ok(given);
    }
    if groups.len() > 1 {
        return Err(format!(
            "it has {} groups, and does not name their parameters",
            groups.len()
        ));
    }
    let is_buffer =
        |name: &str| name.ends_with("e_score_correction_bias") || name.ends_with("inv_freq");
    let mut names = Vec::from_iter(
        order
            .iter()
            .map(|(name, _)| name.clone())
            .filter(|name| !is_buffer(name)),
    );
    if names.len() == count + 1 {
        names.retain(|name| name != "lm_head.weight");
    }
    (names.len() == count).then_some(names).ok_or_else(|| {
        format!(
            "it has {count} parameters, and the model {} tensors",
            order.len()
        )
    })
}

fn unpack(order: &[(String, Shape)], ranks: &[Value]) -> Result<Optimizer, String> {
    let groups = ranks[0].get("param_groups").items();
    let names = parameter_names(order, groups)?;
    let name_of = |index: &Value| {
        index
            .count()
            .and_then(|index| names.get(index as usize))
            .ok_or_else(|| format!("there is no parameter {index}"))
    };
    let shapes = std::collections::HashMap::<_, _>::from_iter(
        order.iter().map(|(name, shape)| (name, shape)),
    );
    let mut optimizer = Optimizer::default();
    for (index, states) in ranks.iter().flat_map(|rank| rank.get("state").pairs()) {
        let name = name_of(index)?;
        for (state, value) in states.named() {
            let view = value
                .view()
                .ok_or_else(|| format!("{state} of {name:?} is {value}"))?;
            if state == STEP {
                optimizer.step = value.clone();
            } else if shapes.get(name) != Some(&&view.shape) {
                return Err(format!("{state} of {name:?} is {:?}", view.shape));
            }
            optimizer.add(state, name.clone(), view.clone())?;
        }
    }
    for group in groups {
        let members = group
            .get("params")
            .items()
            .iter()
            .map(|index| Ok(name_of(index)?.as_str().into()));
        let mut named = group.clone();
        named.set(
            "params",
            Value::list(members.collect::<Result<Vec<_>, String>>()?),
        );
        optimizer.groups.push(named);
    }
    Ok(optimizer)
}
