//! Finding the model among the dotted names of a nested state dict.

use std::collections::BTreeSet;

use shardwright_families::{embedding_names, is_tower};

use super::{Names, adapter, torchtitan};
use crate::error::{Error, Result};
use crate::view::Views;
use crate::{Checkpoint, megatron};

/// What compilation, activation checkpointing and FSDP put into a module's path.
const WRAPPERS: [&str; 3] = [
    "_orig_mod.",
    "_checkpoint_wrapped_module.",
    "_fsdp_wrapped_module.",
];

/// A name without those.
pub(crate) fn unwrapped(name: &str) -> String {
    let present = WRAPPERS.iter().filter(|wrapper| name.contains(*wrapper));
    present.fold(name.into(), |name, wrapper| name.replace(wrapper, ""))
}

/// The keys that an optimizer is saved under. A module may well be called `optimal_transport`.
pub(super) const OPTIMIZER_KEYS: [&str; 5] =
    ["optim", "optims", "optim_*", "optimizer*", "optimiser*"];

pub(crate) fn is_optimizer_state(name: &str) -> bool {
    name.split('.').any(|word| {
        OPTIMIZER_KEYS.iter().any(|key| {
            key.strip_suffix('*')
                .map_or(word == *key, |start| word.starts_with(start))
        }) || ["exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"].contains(&word)
    })
}

/// Whether a tensor beside the model's is one of those in which trainers count and draw.
pub(super) fn is_trainers_own(name: &str) -> bool {
    let first = name.split('.').next().unwrap_or_default();
    [
        "train_state",
        "dataloader",
        "lr_scheduler",
        "scheduler",
        "scaler",
        "step",
        "global_step",
        "epoch",
        "iteration",
        "rng",
        "rng_state",
    ]
    .contains(&first)
}

/// Each model among these names: what comes before its own names, and their convention.
pub(crate) fn models<'a>(names: impl Iterator<Item = &'a str>) -> BTreeSet<(String, Names)> {
    // The embedding's name tells the convention, and what comes before it is the model's place.
    let trainers = [
        (torchtitan::EMBEDDING, Names::Torchtitan),
        (megatron::names::EMBEDDING, Names::Megatron),
    ];
    let model = |name: String| {
        let families = embedding_names()
            .iter()
            .map(|name| (name.as_str(), Names::HuggingFace));
        families.chain(trainers).find_map(|(embedding, names)| {
            let prefix = name
                .strip_suffix(embedding)
                .filter(|prefix| prefix.is_empty() || prefix.ends_with('.'))?;
            Some((prefix.to_owned(), names))
        })
    };
    // A prediction layer or a tower may have an embedding of its own.
    names
        .filter(|name| !name.contains("layers.") && !is_optimizer_state(name) && !is_tower(name))
        .map(|name| adapter::base_name(&unwrapped(name)))
        .filter_map(model)
        .collect()
}

/// Takes the model's tensors out of `views`, under their own names.
pub(super) fn take_model(source: &Checkpoint, views: &mut Views) -> Result<(Names, Views)> {
    let mut found = models(views.keys().map(String::as_str));
    if found.len() > 1 {
        let places = Vec::from_iter(found.iter().map(|(prefix, _)| prefix));
        let problem = format!("it holds several models, under {places:?}; skip all but one");
        return Err(Error::invalid(source.path(), problem));
    }
    // Without its embedding, a model may still be told by the whole checkpoint, or by its layers.
    // OPT's published files start as Megatron's do.
    let is_megatrons = |name: &String| name.starts_with(megatron::names::LAYERS);
    let is_opts = |name: &String| name.contains(".self_attn.");
    let by_layers = if views.keys().any(is_megatrons) && !views.keys().any(is_opts) {
        Names::Megatron
    } else {
        Names::HuggingFace
    };
    let whole = || models(source.names()).pop_first();
    let found = found.pop_first().or_else(whole);
    let (prefix, names) = found.unwrap_or((String::new(), by_layers));
    let mut model = Views::new();
    for (name, view) in std::mem::take(views) {
        let is_weight = |own: &&str| !is_optimizer_state(&name) && !is_trainers_own(own);
        let path = adapter::base_name(&unwrapped(&name));
        let Some(own) = path.strip_prefix(&prefix).filter(is_weight) else {
            views.insert(name, view);
            continue;
        };
        if model.insert(own.into(), view).is_some() {
            let problem =
                format!("it has {own:?} twice, once as {name:?}; leave one out with --skip");
            return Err(Error::invalid(source.path(), problem));
        }
    }
    adapter::refuse_unmerged(source, &model)?;
    Ok((names, model))
}
