//! The optimizer of transformers' `Trainer`, which numbers its parameters and does not name them.

use std::path::Path;
use std::sync::Arc;

use crate::error::Result;
use crate::folder::Role;
use crate::optimizer::{Optimizer, PackedOptimizer, STEP, name_members, unmatched};
use crate::pickle::Value;
use crate::torch::file as torch_file;
use crate::{Catalog, Checkpoint};

pub(crate) const TRAINER_STATE: &str = "trainer_state.json";
/// The second is what accelerate saves, and the `Trainer` under FSDP.
const OPTIMIZER_FILES: [&str; 2] = ["optimizer.pt", "optimizer.bin"];

/// A file that cannot be read can still be carried, so that is no error yet.
pub(super) fn open_optimizer(
    catalog: &mut Catalog,
    folder: &Path,
) -> Option<Result<Value, String>> {
    let mut paths = OPTIMIZER_FILES.iter().map(|name| folder.join(name));
    let path = paths.find(|path| path.is_file())?;
    Some(torch_file::open(&mut catalog.sources, &path, None).map_err(|error| error.to_string()))
}

impl Checkpoint {
    /// The same, with the state in a `Trainer`'s files as its optimizer, in place of those files.
    pub(crate) fn with_trainers_optimizer(mut self) -> Result<Self> {
        let mut items = self.items()?;
        items.retain(|_, item| item.role == Role::Optimizer);
        let Some(last) = items.keys().next_back() else {
            return Ok(self);
        };
        let saved = match &self.trainers_optimizer {
            Some(saved) if items.len() == 1 => saved.clone(),
            _ => Err(format!(
                "it lies in files such as {last:?}; name the subfolder that has them, if there is one"
            )),
        };
        let config = self.read_config()?;
        let known = config.and_then(|config| config.known);
        let order = known
            .map(|known| known.live_parameters())
            .transpose()?
            .flatten();
        let optimizer = saved.and_then(|saved| unpack(&saved, order.as_deref()));
        let optimizer = optimizer.map_err(|problem| unmatched(self.path(), problem))?;
        self.optimizer = Some(PackedOptimizer(Arc::new(move || Ok(optimizer.clone()))));
        self.folder.without_optimizer = true;
        Ok(self)
    }
}

/// The shape of a parameter, if its state shows that.
fn shape_of(states: &Value) -> Option<&[u64]> {
    let views = states.named().filter(|(state, _)| *state != STEP);
    views
        .filter_map(|(_, value)| value.view())
        .map(|view| &*view.shape)
        .next()
}

/// The names of each group's members. A group has its parameters in the model's order, so each of the model's is
/// the next of one group, and its shape says which.
fn members(
    groups: &[Vec<&Value>],
    order: &[(String, Vec<u64>)],
) -> Result<Vec<Vec<String>>, String> {
    let count: usize = groups.iter().map(Vec::len).sum();
    if count != order.len() {
        return Err(format!(
            "it has {count} parameters, and the model {}",
            order.len()
        ));
    }
    let mut names = vec![Vec::new(); groups.len()];
    for (name, shape) in order {
        let is_next = |&group: &usize| {
            let next = groups[group].get(names[group].len());
            next.and_then(|states| shape_of(states)) == Some(shape)
        };
        match Vec::from_iter((0..groups.len()).filter(is_next))[..] {
            [group] => names[group].push(name.clone()),
            [] => {
                return Err(format!(
                    "no group has a state of shape {shape:?} where the model has {name:?}"
                ));
            }
            _ => return Err(format!("several groups may have {name:?}")),
        }
    }
    Ok(names)
}

fn unpack(saved: &Value, order: Option<&[(String, Vec<u64>)]>) -> Result<Optimizer, String> {
    if let Some((key, _)) = saved
        .named()
        .find(|(key, _)| !["state", "param_groups"].contains(key))
    {
        return Err(format!("{key:?} is no part of a PyTorch optimizer's state"));
    }
    let groups = saved.get("param_groups").items();
    let by_key = saved.get("state").pairs().iter();
    let by_key: std::collections::HashMap<_, _> = by_key
        .map(|(key, states)| (key.to_string(), states))
        .collect();
    let states_of = |key: &Value| {
        by_key
            .get(&key.to_string())
            .copied()
            .unwrap_or(&Value::None)
    };
    let states = groups
        .iter()
        .map(|group| Vec::from_iter(group.get("params").items().iter().map(states_of)));
    let states = Vec::from_iter(states);
    // FSDP's keys are the names, and PyTorch records them if it was given any.
    let stated = |group: &Value| {
        let key = if group.get("param_names").is_none() {
            "params"
        } else {
            "param_names"
        };
        let names = group
            .get(key)
            .items()
            .iter()
            .map(|name| name.text().map(String::from));
        names
            .collect::<Option<Vec<_>>>()
            .filter(|names| names.len() == group.get("params").items().len())
    };
    let names = match groups.iter().map(stated).collect() {
        Some(names) => names,
        None => members(
            &states,
            order.ok_or("it does not name them, and their order in this model is not known")?,
        )?,
    };
    let mut optimizer = Optimizer::default();
    for ((group, names), states) in groups.iter().zip(&names).zip(states) {
        for (name, states) in names.iter().zip(states) {
            for (state, value) in states.named() {
                let view = value
                    .view()
                    .ok_or_else(|| format!("{state} of {name:?} is {value}"))?;
                if state == STEP {
                    optimizer.step = value.clone();
                }
                optimizer.add(state, name.clone(), view.clone())?;
            }
        }
        let mut group = group.clone();
        name_members(&mut group, names.iter());
        optimizer.groups.push(group);
    }
    Ok(optimizer)
}
