//! Every family that the planner knows, against what `xtask/interop/families.py` recorded of transformers.

use std::collections::BTreeSet;

use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism};
use shardwright_config_io::ModelConfig;
use shardwright_reshard_io::{
    Checkpoint, Dtype, ExpertStorage, Export, ExportOptions, PlacedTensor, Placements, Rules,
    Sharding, TensorFile, TensorInfo, Trainer, model_tensors,
};
use tempfile::TempDir;

use crate::recorded::*;
use crate::support::*;

#[test]
fn the_record_has_a_tiny_model_of_every_family() {
    let recorded = BTreeSet::from_iter(tiny_models().map(|entry| entry.model().model_type()));
    let missing =
        Vec::from_iter(ModelConfig::model_types().filter(|family| !recorded.contains(family)));
    assert!(
        missing.is_empty(),
        "add {missing:?} to xtask/interop/_tiny.py, and run families.py --write"
    );
}

#[test]
fn a_config_has_the_parameters_and_the_tensors_that_transformers_builds() {
    for entry in record() {
        let model = entry.model();
        assert_eq!(
            model.model().parameters().0,
            entry.parameters,
            "{}",
            entry.config
        );
        for (storage, expected) in [
            (ExpertStorage::Separate, &entry.saved_list),
            (ExpertStorage::Stacked, &entry.live_list),
        ] {
            let tensors = model_tensors(&model, Dtype::F32, storage).unwrap();
            let lines = String::from_iter(
                tensors
                    .iter()
                    .map(|tensor| format!("{} {:?}\n", tensor.name(), tensor.shape())),
            );
            assert!(
                digest(&lines) == *expected,
                "{storage:?} of {}:\n{lines:.4000}",
                entry.config
            );
        }
    }
}

#[test]
fn every_family_goes_between_its_saved_names_and_its_live_ones() {
    for entry in tiny_models() {
        let live = entry.numbered_live();
        let [saved_folder, live_folder] =
            [&entry.saved, &live].map(|tensors| entry.folder(tensors, Dtype::U32));
        for folder in [&saved_folder, &live_folder] {
            let (source, output) = (Checkpoint::open(folder).unwrap(), TempDir::new().unwrap());
            assert_holds(&source.as_hf().unwrap(), &entry.saved, &entry.config);
            let plan = Export::new(
                &source,
                &output,
                &ExportOptions::new(Trainer::Dcp),
                &degrees(""),
            )
            .unwrap();
            assert_holds(plan.checkpoint(), &live, &entry.config);
        }
    }
}

#[test]
fn rounding_spares_what_transformers_keeps_in_f32() {
    let mut options = ExportOptions::new(Trainer::Dcp);
    options.selection.dtype = Some(Dtype::Bf16);
    for entry in tiny_models() {
        let (folder, output) = (
            entry.folder(&entry.saved, Dtype::F32),
            TempDir::new().unwrap(),
        );
        let source = Checkpoint::open(&folder).unwrap();
        let plan = Export::new(&source, &output, &options, &degrees("")).unwrap();
        for tensor in plan.checkpoint().tensors() {
            let name = tensor.name();
            let is_kept = entry.kept_in_f32.iter().any(|kept| kept == name);
            let is_spared_anywhere =
                name.ends_with("e_score_correction_bias") || name.contains("scale");
            assert!(
                is_spared_anywhere || (tensor.dtype() == Dtype::F32) == is_kept,
                "{name} of {}",
                entry.config
            );
        }
    }
}

#[test]
fn every_family_is_cut_into_the_shards_that_add_up_and_is_joined_again() {
    for entry in tiny_models() {
        let cut = reshard(
            entry.folder(&entry.saved, Dtype::U32),
            &degrees("tp 2 pp 2"),
        )
        .unwrap();
        assert_holds(
            &Checkpoint::open(&cut).unwrap(),
            &entry.saved,
            &entry.config,
        );
        let last = &tensor_files(&cut)[3];
        let file = TensorFile::open(last).unwrap();
        let shard = |name: &str| [name.as_bytes(), &stored(last, name).unwrap().1].concat();
        let shards = Vec::from_iter(file.tensors().flat_map(|tensor| shard(tensor.name())));
        assert_eq!(digest(shards), entry.last_rank, "{}", entry.config);
    }
}

fn place(config: &ModelConfig, shapes: &Shapes, degrees: Parallelism) -> Placements {
    let tensors = shapes
        .iter()
        .map(|(name, shape)| TensorInfo::new(name, Dtype::F32, shape).unwrap());
    let ranks = degrees.tp * degrees.pp * degrees.ep;
    let sharding = Sharding::new(Meshes::new(ranks, degrees, AxisOrder::default()).unwrap());
    Placements::of_tensors(tensors, Some(config), &sharding, &Rules::default())
        .unwrap_or_else(|error| panic!("{}: {error}", config.model_type()))
}

fn is_tower(name: &str) -> bool {
    [
        "vis",
        "audio",
        "multi_modal",
        "image_newline",
        "patch_merge",
    ]
    .iter()
    .any(|word| name.contains(word))
}

fn layer_of(name: &str) -> Option<u32> {
    name.split('.')
        .find_map(|part| part.parse().ok())
        .filter(|_| !is_tower(name) && !name.contains("projections"))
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
fn every_family_is_cut_by_tp_pp_and_ep() {
    for entry in tiny_models() {
        let (config, live) = (entry.model(), entry.live);
        let saved = Shapes::from_iter(
            entry
                .saved
                .into_iter()
                .map(|(name, (shape, _))| (name, shape)),
        );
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
                    (0.5..0.75).contains(&held),
                    "{family}: {held} of layer {layer}"
                );
            }

            for tensor in place(&config, &shapes, Parallelism { pp: 2, ..one }).tensors() {
                let name = tensor.info().name();
                let is_vocabulary = tensor.info().shape()
                    == [37, model.embedding_width.unwrap_or(24).into()]
                    && !name.contains("per_layer");
                let is_input = [
                    "embed",
                    "wte",
                    "wpe",
                    "per_layer",
                    "project_in",
                    "altup_proj",
                ]
                .iter()
                .any(|word| name.contains(word));
                let expected = match layer_of(name) {
                    Some(layer) => vec![2 * layer / model.layers],
                    None if is_tower(name) => vec![0],
                    None if is_vocabulary && model.tied_embeddings => vec![0, 1],
                    None => vec![u32::from(
                        !is_input || name.contains("embed_out") || name.contains("unembed"),
                    )],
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
fn parameters_are_listed_in_a_live_models_order() {
    let (mut checked, mut wrong) = (0, Vec::new());
    for entry in record() {
        let Some(parameters) = entry.model().live_parameters().unwrap() else {
            continue;
        };
        let names = Vec::from_iter(parameters.into_iter().map(|(name, _)| name)).join(" ");
        wrong.extend((digest(&names) != entry.parameter_order).then(|| entry.config.to_string()));
        checked += 1;
    }
    assert_eq!(wrong, [""; 0]);
    assert!(checked > 300, "{checked}");
}
