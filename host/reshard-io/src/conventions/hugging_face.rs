//! The two sets of names that transformers has: those of its files, and those of a live model.
//!
//! Every other convention maps to and from the first.

use std::collections::BTreeMap;

use shardwright_families::{AnyConfig, ModelConfig, embedding_names};

use super::mapping::Mapping;
use super::quantised;
use super::selection::Filter;
use crate::error::{Error, Result};
use crate::view::{View, Views};
use crate::{Checkpoint, Format};

/// The config's model, if the names of all its tensors are known.
fn known(config: &AnyConfig) -> Option<&ModelConfig> {
    config.known.as_ref().filter(|one| one.has_known_names())
}

fn mapping(known: &ModelConfig) -> Mapping<'_> {
    Mapping {
        names: known.live_names(),
        model: known.model().architecture(),
    }
}

/// From any names that transformers loads to those of its files.
pub(super) fn saved(views: Views, config: &AnyConfig, faults: &mut Vec<String>) -> Views {
    let Some(known) = known(config) else {
        return views;
    };
    let saved = mapping(known).to_saved(views, faults);
    // What a quantiser keeps for a stack of experts would stay behind when they are parted.
    let is_experts =
        |name: &&String| name.contains(".experts.") && !known.is_beside_the_decoder(name);
    let is_numbered = |name: &&String| {
        let rest = name.rsplit(".experts.").next().unwrap_or_default();
        rest.starts_with(char::is_numeric)
    };
    let (parted, stranded): (Vec<_>, Vec<_>) =
        saved.keys().filter(is_experts).partition(is_numbered);
    for name in stranded.iter().filter(|_| !parted.is_empty()) {
        faults.push(format!("{name:?} cannot be parted by expert"));
    }
    saved
}

/// From the names of its files to those of a live model of transformers 5.
pub(super) fn live(source: &Checkpoint, saved: Views, config: &AnyConfig) -> Result<Views> {
    let Some(known) = known(config) else {
        return refuse_unknown_renames(&saved, config).map(|()| saved);
    };
    let mut faults = Vec::new();
    let (mut live, unlinked) = mapping(known).to_wholes(saved, &mut faults);
    live.extend(unlinked);
    for (name, shape) in known.transposable_tensors()? {
        match live.get_mut(&name).filter(|view| *view.shape != *shape) {
            Some(_) if config.is_quantised() => {
                faults.push(format!("{name:?} is quantised, and cannot be transposed"))
            }
            Some(view) => {
                let fault = |problem| Error::tensor(&name, problem);
                let experts = view.unstack().map_err(fault)?;
                let experts = Vec::from_iter(experts.iter().map(View::transposed));
                *view = View::stack(&experts).map_err(fault)?;
            }
            None => {}
        }
    }
    super::refuse(source, "a live model cannot hold its tensors", &faults).map(|()| live)
}

/// transformers stacks the experts of most families when it loads them, and moves the parts of most
/// multimodal ones. For one that is not known, the files' names would be a guess.
fn refuse_unknown_renames(saved: &Views, config: &AnyConfig) -> Result<()> {
    let is_expert = |name: &String| name.contains(".experts.0.");
    let is_moved = |name: &String| name.starts_with("model.language_model.");
    let doubt = if saved.keys().any(is_expert) {
        "how it stacks its experts"
    } else if config.is_multimodal() && !saved.keys().any(is_moved) {
        "where it puts its parts"
    } else if config.tied_embeddings.is_none()
        && embedding(saved, config).is_some()
        && !saved.contains_key(USUAL_HEAD)
    {
        "whether it ties its embeddings"
    } else {
        return Ok(());
    };
    Err(Error::options(format!(
        "model type {:?} is not known, and neither is {doubt} in a live model; if it is built like a known one, \
         give a copy of its config with that model_type",
        config.outer_model_type()
    )))
}

const USUAL_HEAD: &str = "lm_head.weight";

fn embedding(saved: &Views, config: &AnyConfig) -> Option<String> {
    let mut any = embedding_names().iter();
    match known(config) {
        Some(known) => Some(known.embedding_name()),
        None => any.find(|name| saved.contains_key(*name)).cloned(),
    }
}

/// The saved names of the embedding and the head, if the config ties them.
pub(super) fn tied_pair(saved: &Views, config: &AnyConfig) -> Option<(String, String)> {
    config.tied_embeddings.filter(|&is_tied| is_tied)?;
    let embedding = embedding(saved, config)?;
    let head = match known(config) {
        Some(known) => known.head_name()?,
        None if embedding.starts_with("language_model.") => format!("language_model.{USUAL_HEAD}"),
        None => USUAL_HEAD.into(),
    };
    Some((embedding, head))
}

/// Leaves a tied weight under the embedding's name alone.
pub(super) fn drop_tied_head(
    source: &Checkpoint,
    saved: &mut Views,
    embedding: &str,
    head: &str,
) -> Result<()> {
    let Some(copy) = saved.remove(head) else {
        return Ok(());
    };
    let kept = saved.entry(embedding.into()).or_insert(copy.clone());
    if *kept == copy || source.same_bits(head, &copy, source, kept)? {
        return Ok(());
    }
    let problem = "the config ties it to the embedding, but it has other values; set tie_word_embeddings to false in \
        the config";
    Err(Error::tensor(head, problem))
}

/// Refuses saved weights that transformers would not load as the config's model.
pub(super) fn check(
    source: &Checkpoint,
    saved: &Views,
    config: &AnyConfig,
    filter: &Filter,
    mut faults: Vec<String>,
    notes: &mut Vec<String>,
) -> Result<()> {
    let model_type = config.outer_model_type();
    let Some(known) = known(config) else {
        if embedding(saved, config).is_none() && source.format() != Format::Safetensors {
            let problem = format!(
                "it has no embedding of any known name, and the names of model type {model_type:?} are not known"
            );
            return Err(Error::invalid(source.path(), problem));
        }
        notes.push(format!("the tensors of model type {model_type:?} are not known, so they were neither renamed nor \
            checked against the config"));
        return Ok(());
    };
    let (expected, transposable) = (known.parted_tensors()?, known.transposable_tensors()?);
    let is_quantised = config.is_quantised();
    for (name, shape) in expected.iter().filter(|(name, _)| filter.keeps(name)) {
        let is_transposed = |own: &View| {
            transposable.contains_key(name) && *own.shape == [shape[0], shape[2], shape[1]]
        };
        if let Some(lacking) = is_quantised
            .then(|| quantised::missing(saved, name))
            .flatten()
        {
            faults.push(format!("missing: {lacking:?}"));
            continue;
        }
        match saved.get(name) {
            Some(own) if *own.shape == **shape || is_transposed(own) => {}
            // Packed weights have other names and shapes.
            None if is_quantised => {}
            Some(own) if is_quantised && own.dtype.name().starts_with(['I', 'U']) => {}
            None => faults.push(format!("missing: {name:?} {shape:?}")),
            Some(own) => faults.push(format!(
                "{name:?} is {:?}, and the config says {shape:?}",
                own.shape
            )),
        }
    }
    let unused = known.unused_tensors()?;
    let is_allowed = |name: &str, view: &View| {
        expected.contains_key(name)
            || unused.contains_key(name)
            || view.shape.elements() == 0
            || known.is_beside_the_decoder(name)
            || (is_quantised && (has_module(&expected, name) || name.contains("scale")))
    };
    for (name, view) in saved {
        if filter.keeps(name) && !is_allowed(name, view) {
            faults.push(format!("not in the model: {name:?} {:?}", view.shape));
        }
    }
    let heading = format!("its tensors do not fit the config of a {model_type} model");
    super::refuse(source, &heading, &faults)
}

/// Whether some tensor belongs to the same module as `name`.
fn has_module<T>(tensors: &BTreeMap<String, T>, name: &str) -> bool {
    let module = name.trim_end_matches(|letter| letter != '.');
    let next = tensors.range(module.to_owned()..).next();
    next.is_some_and(|(next, _)| next.starts_with(module))
}
