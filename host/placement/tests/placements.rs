//! Placements from a config alone.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism, Rank};
use shardwright_cost_model::Precision;
use shardwright_det_pipeline::DType;
use shardwright_placement::math::Layout;
use shardwright_placement::{Dtype, Error, ModelConfig, Placements, Rules, Sharding, TensorInfo};

fn parsed(json: &Value) -> ModelConfig {
    ModelConfig::parse(&json.to_string(), "config.json").unwrap()
}

/// Five layers, of which all but the first have four experts.
fn glm() -> Value {
    json!({
        "model_type": "glm4_moe", "num_hidden_layers": 5, "hidden_size": 16, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 1, "intermediate_size": 4, "vocab_size": 5, "n_routed_experts": 4,
        "num_experts_per_tok": 2, "moe_intermediate_size": 8,
    })
}

#[track_caller]
fn refused<T>(result: Result<T, Error>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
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

proptest! {
    #![proptest_config(Config {
        cases: 32, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn some_rank_holds_each_element(tp in 0..3u32, pp in 1..4u32, ep in 0..3u32, etp in 0..3u32, fsdp: bool) {
        let mut sharding = Sharding::new(meshes(16 * pp, [1 << tp, 1, pp, 1 << ep, 1 << etp], "tp-cp-ep-dp-pp"));
        sharding.fsdp = fsdp;
        let placements = Placements::new(&parsed(&glm()), Dtype::F32, &sharding).unwrap();
        for tensor in placements.tensors() {
            let mut held = BTreeSet::new();
            for block in (0..placements.ranks()).filter_map(|rank| tensor.shard(rank))
                .flat_map(|shard| shard.blocks()) {
                let mut ranges = block.region.ranges();
                let (rows, columns) = (ranges.next().unwrap(), ranges.next().unwrap_or(0..1));
                held.extend(rows.flat_map(|row| columns.clone().map(move |column| (row, column))));
            }
            prop_assert_eq!(4 * held.len() as u64, tensor.info().bytes(), "{:?}", tensor);
        }
    }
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

#[test]
fn fp8_weights_are_not_cut_inside_a_block_even_without_their_scales() {
    let mut config = glm();
    config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [4, 4]});
    let at = |dtype, etp| {
        let degrees = Parallelism {
            etp: Some(etp),
            ..Parallelism::default()
        };
        let meshes = Meshes::new(etp, degrees, AxisOrder::default()).unwrap();
        Placements::new(&parsed(&config), dtype, &Sharding::new(meshes))
    };
    at(Dtype::F8E4M3, 2).unwrap();
    refused(
        at(Dtype::F8E4M3, 4),
        &["etp 4 gives each rank 2 of 8", "fp8 blocks of 4"],
    );
    // A trainer's copy has no blocks.
    at(Dtype::Bf16, 4).unwrap();
}

#[test]
fn some_of_a_models_tensors_need_not_include_its_experts() {
    let degrees = Parallelism {
        ep: 2,
        ..Parallelism::default()
    };
    let sharding = Sharding::new(Meshes::new(2, degrees, AxisOrder::default()).unwrap());
    let place = |config: Option<&ModelConfig>| {
        let norm = TensorInfo::new("model.norm.weight", Dtype::F32, &[16]).unwrap();
        Placements::of_tensors([norm], config, &sharding, &Rules::default())
    };
    for config in [Some(&parsed(&glm())), None] {
        assert_eq!(
            place(config)
                .unwrap()
                .tensor("model.norm.weight")
                .unwrap()
                .ranks(),
            [0, 1]
        );
    }
    let mut dense = glm();
    dense["model_type"] = "llama".into();
    refused(
        place(Some(&parsed(&dense))),
        &["no tensor belongs to an expert"],
    );
}
