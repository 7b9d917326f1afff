//! A packed optimizer's state beside safetensors files, so that these hold the model alone and nothing is lost.
//!
//! It is a `torch.save` dict of `version` and the fields of an [`Optimizer`].

use std::path::Path;
use std::sync::Arc;

use crate::Catalog;
use crate::error::{Error, Result};
use crate::optimizer::{Optimizer, PackedOptimizer};
use crate::pickle::Value;
use crate::torch::state_file::open_versioned;

pub(crate) const NAME: &str = "shardwright-optimizer.pt";
const VERSION: u64 = 1;

pub(crate) fn encode(optimizer: Optimizer) -> Value {
    let Optimizer {
        states,
        groups,
        step,
        scaler,
        is_distributed,
        had_low_halves,
        is_from_unnamed_buffers,
        modules,
    } = optimizer;
    let states = states.iter().map(|(state, views)| {
        let views = views
            .iter()
            .map(|(name, view)| (name.as_str(), view.clone().into()));
        (state.as_str(), Value::dict(views))
    });
    Value::dict([
        ("version", VERSION.into()),
        ("states", Value::dict(states)),
        ("groups", Value::list(groups)),
        ("step", step),
        ("scaler", scaler),
        ("is_distributed", is_distributed.into()),
        ("had_low_halves", had_low_halves.into()),
        ("is_from_unnamed_buffers", is_from_unnamed_buffers.into()),
        (
            "modules",
            Value::list(modules.iter().map(|name| name.as_str().into())),
        ),
    ])
}

fn decode(saved: &Value) -> Result<Optimizer, String> {
    let modules = saved.get("modules").items().iter().filter_map(Value::text);
    let mut optimizer = Optimizer {
        states: Default::default(),
        groups: saved.get("groups").items().into(),
        step: saved.get("step").clone(),
        scaler: saved.get("scaler").clone(),
        had_low_halves: saved.get("had_low_halves").is_true(),
        is_distributed: saved.get("is_distributed").is_true(),
        is_from_unnamed_buffers: saved.get("is_from_unnamed_buffers").is_true(),
        modules: modules.map(String::from).collect(),
    };
    for (state, views) in saved.get("states").named() {
        for (name, value) in views.named() {
            let view = value
                .view()
                .ok_or_else(|| format!("{state} of {name:?} is {value}"))?;
            optimizer.add(state, name.into(), view.clone())?;
        }
    }
    Ok(optimizer)
}

/// Opens the file in `folder`, if there is one.
pub(super) fn read(catalog: &mut Catalog, folder: &Path) -> Result<Option<PackedOptimizer>> {
    let path = folder.join(NAME);
    let Some(saved) = open_versioned(catalog, &path, VERSION)? else {
        return Ok(None);
    };
    let unpack = move || decode(&saved).map_err(|problem| Error::invalid(&path, problem));
    Ok(Some(PackedOptimizer(Arc::new(unpack))))
}
