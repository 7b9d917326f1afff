//! Placements without a checkpoint, and the degrees that planned layouts need.

use std::fs;

use serde_json::{Value, json};
use shardwright_comm_groups::{Meshes, Parallelism, Rank};
use shardwright_config_io::ModelConfig;
use shardwright_cost_model::Precision;
use shardwright_det_pipeline::DType;
use shardwright_reshard_io::math::Layout;
use shardwright_reshard_io::{
    Checkpoint, Dtype, ExpertStorage, Placements, Sharding, model_tensors,
};
use tempfile::TempDir;

use crate::support::{
    config, degrees, fixture, holders, model, refused, reshard, split, stored, tensor_files,
};

fn parsed(json: &Value) -> ModelConfig {
    ModelConfig::parse(&json.to_string(), "config.json").unwrap()
}

/// Five layers, of which all but the first have four experts.
fn glm() -> Value {
    let sizes = json!({
        "num_hidden_layers": 5, "hidden_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    });
    config("glm4_moe", sizes)
}

fn checkpoint_of(json: Value) -> TempDir {
    let tensors = model_tensors(&parsed(&json), Dtype::U32, ExpertStorage::Separate).unwrap();
    let shapes = tensors.iter().map(|tensor| (tensor.name(), tensor.shape()));
    model(json, &Vec::from_iter(shapes))
}

fn meshes(world: u32, [tp, cp, pp, ep, etp]: [u32; 5], order: &str) -> Meshes {
    let etp = Some(etp);
    Meshes::new(
        world,
        Parallelism {
            tp,
            cp,
            pp,
            ep,
            etp,
        },
        order.parse().unwrap(),
    )
    .unwrap()
}

fn stages_of_layers(output: &TempDir) -> Vec<usize> {
    let norm = |layer| format!("model.layers.{layer}.input_layernorm.weight");
    (0..5)
        .flat_map(|layer| holders(output, &norm(layer)))
        .collect()
}

#[test]
fn experts_without_tensor_parallelism_lie_whole_on_the_tp_ranks() {
    let output = split(checkpoint_of(glm()), "tp 2 pp 2 ep 4 etp 1");
    let files = tensor_files(&output);
    assert_eq!(files.len(), 8);
    for (rank, file) in files.iter().enumerate() {
        let layer = format!("model.layers.{}", [1, 4][rank / 4]);
        let expert = format!("{layer}.mlp.experts.{}.gate_proj.weight", rank % 4);
        assert_eq!(holders(&output, &expert), [rank]);
        assert_eq!(stored(file, &expert).unwrap().0, [8, 16]);
        for (name, shape) in [
            ("self_attn.q_proj", [2, 16]),
            ("mlp.shared_experts.up_proj", [4, 16]),
        ] {
            assert_eq!(
                stored(file, &format!("{layer}.{name}.weight")).unwrap().0,
                shape
            );
        }
    }
}

#[test]
fn the_ranks_are_the_fewest_that_hold_whole_copies_of_both_meshes() {
    let source = checkpoint_of(glm());
    let name = "model.layers.1.mlp.experts.3.up_proj.weight";
    for (words, ranks, expert_ranks, shape) in [
        ("tp 2 etp 1", 2, vec![0, 1], [8, 16]),
        ("etp 2", 2, vec![0, 1], [4, 16]),
        ("tp 2 etp 4 ep 2", 8, vec![4, 5, 6, 7], [2, 16]),
        ("tp 4 etp 1 ep 2 fsdp 2", 8, vec![1, 3, 5, 7], [2, 16]),
        ("tp 2 fsdp 3 etp 1 ep 4", 12, vec![3, 7, 11], [3, 16]),
    ] {
        let output = split(&source, words);
        let files = tensor_files(&output);
        assert_eq!(
            (files.len(), &holders(&output, name)),
            (ranks, &expert_ranks),
            "{words}"
        );
        assert_eq!(
            stored(&files[expert_ranks[0]], name).unwrap().0,
            shape,
            "{words}"
        );
    }
}

#[test]
fn chunks_go_round_the_stages_and_may_be_empty() {
    let source = checkpoint_of(glm());
    for (words, stages) in [
        ("pp 2 vpp 2", [0, 1, 0, 0, 1]),
        ("pp 2 vpp 3", [0, 1, 0, 1, 0]),
        ("pp 2 vpp 2 stage-layers 0,2,1,2", [1, 1, 0, 1, 1]),
        ("stage-layers 1,0,4,0", [0, 2, 2, 2, 2]),
    ] {
        let output = split(&source, words);
        assert_eq!(stages_of_layers(&output), stages, "{words}");
        assert_eq!(holders(&output, "model.embed_tokens.weight"), [0]);
        assert_eq!(
            holders(&output, "lm_head.weight"),
            [tensor_files(&output).len() - 1]
        );
    }
}

#[test]
fn files_of_two_ways_to_deal_the_layers_are_not_taken_for_one_checkpoint() {
    let source = checkpoint_of(glm());
    let [short, long] = ["stage-layers 1,4", "stage-layers 4,1"].map(|words| split(&source, words));
    fs::copy(&tensor_files(&long)[1], &tensor_files(&short)[1]).unwrap();
    refused(
        Checkpoint::open(&short),
        &["\"layers_0\": 1", "\"layers_0\": 4"],
    );
}

#[test]
fn degrees_that_do_not_suit_the_model_are_refused_with_both_figures() {
    let source = checkpoint_of(glm());
    for (words, cause) in [
        (
            "pp 2 stage-layers 2,2",
            "add up to 4, but the model has 5 layers",
        ),
        (
            "pp 2 stage-layers 1,2,2",
            "list 3 chunks, but pp 2 × vpp 1 is 2",
        ),
        (
            "pp 2 vpp 4",
            "pp × vpp is 8, but the layers can be dealt to at most 7",
        ),
        ("vpp 2", "vpp is 2, but there is no pipeline"),
        ("etp 3", "etp 3 cannot evenly split the 8 elements"),
        ("etp 0", "etp 0"),
        ("tp 65536 etp 65537", "limit of 65536 ranks"),
    ] {
        refused(reshard(&source, &degrees(words)), &[cause]);
    }
    let dense = reshard(fixture("hf-tiny-llama"), &degrees("tp 2 etp 1"));
    refused(dense, &["etp is 1, but no tensor belongs to an expert"]);
    let mut both = degrees("tp 2");
    both.sharding = Some(Sharding::new(meshes(2, [2, 1, 1, 1, 2], "tp")));
    refused(reshard(&source, &both), &["either degrees or a sharding"]);
}

#[test]
fn shards_follow_the_groups_in_any_order_of_axes() {
    for order in ["tp-cp-ep-dp-pp", "ep-cp-dp-tp-pp", "pp-cp-tp-dp-ep"] {
        let meshes = meshes(48, [2, 2, 2, 2, 1], order)
            .with_shard_group(4)
            .unwrap();
        let mut sharding = Sharding::new(meshes);
        sharding.fsdp = true;
        let placements = Placements::new(&parsed(&glm()), Dtype::Bf16, &sharding).unwrap();
        for (name, family) in [
            ("model.layers.4.self_attn.o_proj.weight", "dp-shard"),
            ("model.layers.0.mlp.up_proj.weight", "dp-shard"),
            ("model.layers.1.mlp.experts.2.up_proj.weight", "edp-shard"),
        ] {
            let tensor = placements.tensor(name).unwrap();
            let holding = (0..49).filter(|&rank| tensor.shard(rank).is_some());
            assert_eq!(holding.count(), tensor.ranks().len());
            for (position, rank) in (0..).zip(tensor.ranks()) {
                let shard = tensor.shard(rank).unwrap();
                assert_eq!(
                    shard.region(),
                    tensor.layout().shard(position).unwrap().region()
                );

                let (_, group) = meshes.family(family).unwrap().group_of(Rank(rank)).unwrap();
                let counts = tensor.partition(rank).unwrap();
                let own = counts.range(group.position(Rank(rank)).unwrap());
                assert_eq!(
                    (counts.parts(), own.end - own.start),
                    (group.size(), shard.shape().elements())
                );
                if own.is_empty() {
                    continue;
                }
                let first_row =
                    |rank: Rank| tensor.shard(rank.0).unwrap().region().unwrap().start()[0];
                let rows_before = first_row(Rank(rank)) - first_row(group.first());
                assert_eq!(
                    own.start,
                    rows_before * shard.shape()[1],
                    "{name} in {order}"
                );
            }
        }
    }
}

#[test]
fn leaving_out_the_replicas_keeps_every_shard() {
    let regions = |sharding: &Sharding| {
        let placements = Placements::new(&parsed(&glm()), Dtype::Bf16, sharding).unwrap();
        let held = (0..placements.ranks()).flat_map(|rank| placements.held_by(rank));
        let held = held.map(|(tensor, shard)| (tensor.info().name().to_owned(), shard.region()));
        (
            placements.ranks(),
            std::collections::BTreeSet::from_iter(held),
        )
    };
    for (fsdp, fewest) in [(false, 8), (true, 16)] {
        let meshes = meshes(48, [2, 2, 2, 4, 1], "tp-cp-ep-dp-pp");
        let mut sharding = Sharding::new(meshes.with_shard_group(4).unwrap());
        sharding.fsdp = fsdp;
        let all = regions(&sharding).1;
        assert_eq!(
            regions(&sharding.without_replicas().unwrap()),
            (fewest, all)
        );
    }
}

#[test]
fn a_frameworks_own_layouts_are_checked() {
    let rows = Layout::rows(&[4, 2], 2).unwrap();
    let of = |lists: &[&[u32]]| {
        Placements::of_layouts(
            4,
            lists
                .iter()
                .map(|ranks| ("w", Dtype::F32, rows, ranks.to_vec())),
        )
    };
    let placements = of(&[&[3, 1]]).unwrap();
    let first_row = |rank| Some(placements.held_by(rank).next()?.1.region()?.start()[0]);
    assert_eq!([0, 1, 3].map(first_row), [None, Some(2), Some(0)]);
    refused(of(&[&[0, 4]]), &["\"w\"", "no rank 4 among 4"]);
    refused(of(&[&[1, 1]]), &["\"w\"", "rank 1"]);
    refused(of(&[&[0, 1, 2]]), &["\"w\"", "3", "2"]);
    refused(of(&[&[0, 1], &[2, 3]]), &["given twice"]);
}

#[test]
fn element_types_convert_by_name_and_width() {
    for &reducible in DType::ALL {
        let stored = Dtype::try_from(reducible).unwrap();
        assert_eq!(stored.name().to_lowercase(), reducible.name());
        assert_eq!(stored.size(), reducible.into());
        assert_eq!(DType::try_from(stored).unwrap(), reducible);
    }
    refused(
        DType::try_from(Dtype::F8E4M3),
        &["F8_E4M3 cannot be reduced"],
    );
    let weights = [Precision::Fp16, Precision::Fp8].map(Dtype::from);
    assert_eq!(weights, [Dtype::F16, Dtype::Bf16]);
}
