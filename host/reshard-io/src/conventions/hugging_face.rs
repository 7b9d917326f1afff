//! The two sets of names that transformers has: those of a live model, and those of its files.

use std::collections::BTreeMap;

use super::Config;
use super::selection::Filter;
use crate::error::{Error, Result};
use crate::megatron::names::numbered;
use crate::view::{View, Views};
use crate::{Checkpoint, Dtype, ExpertStorage, TensorInfo, model_tensors};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";
pub(super) const LAYERS: &str = "model.layers.";

/// The families whose experts are stacked in a live model, and stored one by one.
const STACKS_EXPERTS: [&str; 9] = [
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
    "olmoe",
    "deepseek_v2",
    "deepseek_v3",
    "kimi_k2",
    "glm4_moe",
];

/// For a family, parts of names in a live model and in its files. They are replaced in this order.
#[rustfmt::skip]
const RENAMED: [(&str, &[(&str, &str)]); 2] = [
    ("mixtral", &[(".mlp.", ".block_sparse_moe."), (".gate_proj.", ".w1."), (".up_proj.", ".w3."), (".down_proj.", ".w2.")]),
    ("gemma3", &[
        ("^model.language_model.", "^language_model.model."),
        ("^model.vision_tower.", "^vision_tower."),
        ("^model.multi_modal_projector.", "^multi_modal_projector."),
        ("^lm_head.", "^language_model.lm_head."),
    ]),
];

fn renamed(views: Views, config: &Config, to_files: bool) -> Views {
    let Some((_, pairs)) = RENAMED
        .iter()
        .find(|(family, _)| *family == config.model_type())
    else {
        return views;
    };
    let rename = |name: String| {
        let pairs = pairs.iter().map(|&(live, saved)| {
            if to_files {
                (live, saved)
            } else {
                (saved, live)
            }
        });
        pairs
            .fold(format!("^{name}"), |name, (from, to)| {
                name.replacen(from, to, 1)
            })
            .split_off(1)
    };
    views
        .into_iter()
        .map(|(name, view)| (rename(name), view))
        .collect()
}

/// Either set of names as a live model's, but with each expert on its own. Other conventions map
/// to and from these.
pub(super) fn plain(views: Views, config: &Config) -> Result<Views> {
    let mut plain = Views::new();
    for (name, view) in renamed(views, config, false) {
        let stacked = name
            .rsplit_once("experts.")
            .filter(|_| STACKS_EXPERTS.contains(&config.model_type()));
        let (at, projections): (_, &[_]) = match stacked {
            Some((at, "gate_up_proj")) => (at, &["gate_proj", "up_proj"]),
            Some((at, "down_proj")) => (at, &["down_proj"]),
            _ => {
                plain.insert(name, view);
                continue;
            }
        };
        let fault = |problem| Error::tensor(&name, problem);
        for (expert, fused) in view.unstack().map_err(fault)?.iter().enumerate() {
            for (index, projection) in (0..).zip(projections) {
                let part = fused
                    .part(0, index, projections.len() as u64)
                    .map_err(fault)?;
                plain.insert(format!("{at}experts.{expert}.{projection}.weight"), part);
            }
        }
    }
    Ok(plain)
}

/// From plain names to those that `save_pretrained` writes.
pub(super) fn saved(plain: Views, config: &Config) -> Views {
    renamed(plain, config, true)
}

/// From plain names to those of a live model of transformers 5.
pub(crate) fn live(plain: Views, config: &Config) -> Result<Views> {
    if !STACKS_EXPERTS.contains(&config.model_type())
        || config.json["quantization_config"].is_object()
    {
        return Ok(plain);
    }
    let (mut live, mut stacks) = (
        Views::new(),
        BTreeMap::<String, BTreeMap<u32, Vec<View>>>::new(),
    );
    // A gate sorts before its up projection.
    for (name, view) in plain {
        let expert = name
            .split_once(".experts.")
            .and_then(|(at, rest)| Some((at, numbered(rest, "")?)));
        let (at, expert, stack) = match expert {
            Some((at, (expert, "gate_proj.weight" | "up_proj.weight"))) => {
                (at, expert, "gate_up_proj")
            }
            Some((at, (expert, "down_proj.weight"))) => (at, expert, "down_proj"),
            _ => {
                live.insert(name, view);
                continue;
            }
        };
        stacks
            .entry(format!("{at}.experts.{stack}"))
            .or_default()
            .entry(expert)
            .or_default()
            .push(view);
    }
    for (name, experts) in stacks {
        let fused = experts
            .values()
            .map(|parts| View::concat(parts))
            .collect::<Result<Vec<_>, _>>();
        let stack = fused
            .and_then(|fused| View::stack(&fused))
            .map_err(|problem| Error::tensor(&name, problem))?;
        live.insert(name, stack);
    }
    Ok(live)
}

fn embedding_name(plain: &Views) -> Option<&'static str> {
    [
        EMBEDDING,
        "model.language_model.embed_tokens.weight",
        "transformer.wte.weight",
    ]
    .into_iter()
    .find(|name| plain.contains_key(*name))
}

/// A live model has a tied weight under both its names.
pub(crate) fn add_tied_head(plain: &mut Views, config: &Config) {
    if let Some(embedding) = embedding_name(plain).filter(|_| config.is_tied()) {
        plain.insert(HEAD.into(), plain[embedding].clone());
    }
}

/// Leaves a tied weight under the embedding's name alone.
pub(super) fn drop_tied_head(source: &Checkpoint, plain: &mut Views) -> Result<()> {
    let Some(head) = plain.remove(HEAD) else {
        return Ok(());
    };
    match embedding_name(plain) {
        None => drop(plain.insert(EMBEDDING.into(), head)),
        Some(name)
            if plain[name] == head || source.same_bits(HEAD, &head, source, &plain[name])? => {}
        Some(_) => {
            let problem = "the config ties it to the embedding, but it has other values; set tie_word_embeddings to false in the config";
            return Err(Error::tensor(HEAD, problem));
        }
    }
    Ok(())
}

/// Refuses plain weights that transformers would not load as the config's model.
pub(super) fn check(
    source: &Checkpoint,
    plain: &Views,
    config: &Config,
    filter: &Filter,
    mut faults: Vec<String>,
    notes: &mut Vec<String>,
) -> Result<()> {
    let listed = config
        .known
        .as_ref()
        .and_then(|known| model_tensors(known, Dtype::F32, ExpertStorage::Separate).ok());
    let Some(listed) = listed else {
        if embedding_name(plain).is_none() && !matches!(source.format(), crate::Format::Safetensors)
        {
            return Err(Error::invalid(
                source.path(),
                format!(
                    "it has no tensor {EMBEDDING:?}, and the names of model type {:?} are not known",
                    config.model_type()
                ),
            ));
        }
        notes.push(format!("the tensors of model type {:?} are not known, so they were not checked against the config", config.model_type()));
        return Ok(());
    };
    let expected = expected_tensors(&listed, plain, config)?;
    // Checks and messages go by the names in the files.
    let expected = saved(expected, config);
    let found = saved(plain.clone(), config);
    let is_quantised = config.json["quantization_config"].is_object();
    let is_allowed = |name: &str| {
        is_beside_the_decoder(name, config)
            || (is_quantised && (has_module(&expected, name) || name.contains("scale")))
    };

    for (name, view) in expected.iter().filter(|(name, _)| filter.keeps(name)) {
        match found.get(name) {
            // Packed weights have other names and shapes.
            None if is_quantised && has_module(&found, name) => {}
            Some(own)
                if own.shape == view.shape
                    || (is_quantised && own.dtype.name().starts_with(['I', 'U'])) => {}
            None => faults.push(format!("missing: {name:?} {:?}", view.shape)),
            Some(own) => faults.push(format!(
                "{name:?} is {:?}, and the config says {:?}",
                own.shape, view.shape
            )),
        }
    }
    let extra = found.iter().filter(|(name, _)| {
        !expected.contains_key(*name) && filter.keeps(name) && !is_allowed(name)
    });
    faults.extend(extra.map(|(name, view)| format!("not in the model: {name:?} {:?}", view.shape)));
    super::refuse(
        source,
        &format!(
            "its tensors do not fit the config of a {} model",
            config.model_type()
        ),
        &faults,
    )
}

/// Placeholders for the `listed` tensors of the config's model, named as in `plain`.
fn expected_tensors(listed: &[TensorInfo], plain: &Views, config: &Config) -> Result<Views> {
    let placeholder = |info: &TensorInfo| {
        (
            info.name().to_owned(),
            View::constant(Dtype::F32, info.shape, 0),
        )
    };
    let mut expected = self::plain(listed.iter().map(placeholder).collect(), config)?;
    if embedding_name(plain).is_some_and(|name| name.contains("language_model"))
        && embedding_name(&expected) == Some(EMBEDDING)
    {
        expected = expected
            .into_iter()
            .map(|(name, view)| (name.replacen("model.", "model.language_model.", 1), view))
            .collect();
    }
    if has_score(config) {
        expected.remove(HEAD);
    }
    Ok(expected)
}

/// A reward or value model has a head of its own, whose width the config need not give.
fn has_score(config: &Config) -> bool {
    let class = config.json["architectures"][0].as_str();
    class.is_some_and(|class| class.ends_with("Classification"))
}

/// Whether a tensor is of a prediction layer, a tower or a score, which the config allows and does not describe.
fn is_beside_the_decoder(name: &str, config: &Config) -> bool {
    let known = config.known.as_ref();
    let layers = known.map_or(0, |known| known.model().architecture().layers);
    let predicting = config.json["num_nextn_predict_layers"]
        .as_u64()
        .unwrap_or(0);
    let predicting = layers..layers.saturating_add(predicting as u32);
    let towers = ["vision", "visual", "projector", "audio"];
    numbered(name, LAYERS).is_some_and(|(layer, _)| predicting.contains(&layer))
        || name.starts_with("mtp.")
        || (has_score(config) && name.starts_with("score."))
        || (config.is_multimodal() && towers.iter().any(|word| name.contains(word)))
}

/// Whether some tensor belongs to the same module as `name`.
fn has_module(views: &Views, name: &str) -> bool {
    let module = name
        .rsplit_once('.')
        .map_or(String::new(), |(module, _)| format!("{module}."));
    let next = views.range(module.clone()..).next();
    next.is_some_and(|(next, _)| next.starts_with(&module))
}
