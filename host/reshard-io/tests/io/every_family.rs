//! Every family that the planner knows, with the tensors that transformers saves and holds for it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism};
use shardwright_config_io::ModelConfig;
use shardwright_reshard_io::{
    Dtype, ExpertStorage, PlacedTensor, Placements, Rules, Sharding, TensorInfo, model_tensors,
};

use crate::support::*;

/// Families that transformers has under another name.
const ALIASES: [(&str, &str); 2] = [("kimi_k2", "deepseek_v3"), ("gemma3", "gemma3_text")];

struct Recorded {
    config: ModelConfig,
    is_multimodal: bool,
    saved: Value,
    live: Value,
}

fn record() -> Vec<Recorded> {
    let text = std::fs::read_to_string(fixture("tensors-by-family.jsonl")).unwrap();
    let mut entries = Vec::from_iter(
        text.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    for (alias, family) in ALIASES {
        let original = entries
            .iter()
            .find(|entry| entry["config"]["model_type"] == family);
        let mut entry = original.unwrap().clone();
        entry["config"]["model_type"] = alias.into();
        entries.push(entry);
    }
    let recorded = entries.iter().map(|entry| Recorded {
        config: ModelConfig::parse(&entry["config"].to_string(), "the record").unwrap(),
        is_multimodal: entry["config"].get("text_config").is_some(),
        saved: entry["saved"].clone(),
        live: entry.get("live").unwrap_or(&entry["saved"]).clone(),
    });
    recorded.collect()
}

fn place(config: &ModelConfig, shapes: &Value, degrees: Parallelism) -> Placements {
    let tensors = shapes.as_object().unwrap().iter().map(|(name, shape)| {
        let shape: Vec<u64> = serde_json::from_value(shape.clone()).unwrap();
        TensorInfo::new(name, Dtype::F32, &shape).unwrap()
    });
    let ranks = degrees.tp * degrees.pp * degrees.ep;
    let sharding = Sharding::new(Meshes::new(ranks, degrees, AxisOrder::default()).unwrap());
    Placements::of_tensors(tensors, Some(config), &sharding, &Rules::default())
        .unwrap_or_else(|error| panic!("{}: {error}", config.model_type()))
}

fn is_tower(name: &str) -> bool {
    ["vis", "multi_modal", "image_newline"]
        .iter()
        .any(|word| name.contains(word))
}

fn layer_of(name: &str) -> Option<u32> {
    name.split('.')
        .find_map(|part| part.parse().ok())
        .filter(|_| !is_tower(name))
}

/// The share of some tensors' elements that rank 1 holds.
fn share<'a>(tensors: impl Iterator<Item = PlacedTensor<'a>> + Clone) -> f64 {
    let whole = tensors
        .clone()
        .map(|tensor| tensor.layout().shape().elements());
    let held = tensors.filter_map(|tensor| Some(tensor.shard(1)?.shape().elements()));
    held.sum::<u64>() as f64 / whole.sum::<u64>() as f64
}

#[test]
fn the_record_has_every_family() {
    let recorded = BTreeSet::from_iter(record().iter().map(|entry| entry.config.model_type()));
    let missing =
        Vec::from_iter(ModelConfig::model_types().filter(|family| !recorded.contains(family)));
    assert!(
        missing.is_empty(),
        "give {missing:?} split rules, and add them to xtask/interop/_families.py"
    );
}

#[test]
fn every_family_is_cut_by_tp_pp_and_ep() {
    for Recorded {
        config,
        saved,
        live,
        ..
    } in record()
    {
        let family = config.model_type();
        let model = config.model().architecture();
        for shapes in [saved, live] {
            let one = Parallelism::default();
            let halves = place(&config, &shapes, Parallelism { tp: 2, ..one });
            for layer in 0..model.layers {
                let held = share(
                    halves
                        .tensors()
                        .filter(|tensor| layer_of(tensor.info().name()) == Some(layer)),
                );
                assert!(
                    (0.5..0.7).contains(&held),
                    "{family}: {held} of layer {layer}"
                );
            }

            for tensor in place(&config, &shapes, Parallelism { pp: 2, ..one }).tensors() {
                let name = tensor.info().name();
                let is_vocabulary =
                    tensor.info().shape() == [37, model.embedding_width.unwrap_or(24).into()];
                let is_input = ["embed", "wte", "wpe", "per_layer", "project_in"]
                    .iter()
                    .any(|word| name.contains(word));
                let expected = match layer_of(name) {
                    Some(layer) => vec![2 * layer / model.layers],
                    None if is_tower(name) => vec![0],
                    None if is_vocabulary && model.tied_embeddings => vec![0, 1],
                    None => vec![u32::from(!is_input || name.contains("embed_out"))],
                };
                assert_eq!(tensor.ranks(), expected, "{family}: {name}");
            }

            let Some(experts) = model.experts else {
                continue;
            };
            place(
                &config,
                &shapes,
                Parallelism {
                    tp: 2,
                    pp: 2,
                    ep: 2,
                    ..one
                },
            );
            let dealt = place(&config, &shapes, Parallelism { ep: 2, ..one });
            let is_routed = |tensor: &PlacedTensor<'_>| {
                [".experts.", "put_linear"]
                    .iter()
                    .any(|word| tensor.info().name().contains(word))
            };
            let expected = f64::from(experts.routed / 2) / f64::from(experts.routed);
            assert_eq!(
                share(dealt.tensors().filter(is_routed)),
                expected,
                "{family}"
            );
            assert_eq!(
                share(dealt.tensors().filter(|tensor| !is_routed(tensor))),
                1.0,
                "{family}"
            );
        }
    }
}

#[test]
fn a_config_lists_the_tensors_that_transformers_saves_and_holds() {
    let mut listed = BTreeSet::new();
    for entry in record().iter().filter(|entry| !entry.is_multimodal) {
        let family = entry.config.model_type();
        for (storage, expected) in [
            (ExpertStorage::Separate, &entry.saved),
            (ExpertStorage::Stacked, &entry.live),
        ] {
            match model_tensors(&entry.config, Dtype::F32, storage) {
                Ok(tensors) => {
                    let shapes = BTreeMap::from_iter(
                        tensors.iter().map(|tensor| (tensor.name(), tensor.shape())),
                    );
                    assert_eq!(json!(shapes), *expected, "{family}");
                    listed.insert(family);
                }
                refusal => refused(refusal, &[family, "llama"]),
            }
        }
    }
    assert!(listed.len() >= 38, "{listed:?}");
}
