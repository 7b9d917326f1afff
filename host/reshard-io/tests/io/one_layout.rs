//! A planner's estimate, a layout's groups and its rank files must tell one story.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};
use shardwright_comm_groups::{Meshes, Rank};
use shardwright_config_io::{ClusterConfig, ModelConfig, SavedLayout};
use shardwright_cost_model::{Estimate, Framework, Job, Planner, Profile, Space, Zero};
use shardwright_reshard_io::{
    Checkpoint, Dtype, ExpertStorage, Placements, ReshardOptions, Rules, Sharding, TensorFile,
    model_tensors,
};

use crate::support::{model, reshard, tensor_files};

/// What one rank's file holds: each tensor's elements, in which 0 is padding.
type RankFile = BTreeMap<String, Vec<u32>>;

fn configs() -> impl Strategy<Value = Value> {
    let families = [
        "llama",
        "qwen2",
        "olmo2",
        "mixtral",
        "qwen2_moe",
        "qwen3_moe",
        "deepseek_v3",
    ];
    let sizes = (
        2..=5u32,
        select(&[1, 2, 4][..]),
        select(&[61, 128][..]),
        select(&[2, 4, 6][..]),
    );
    (select(families.to_vec()), sizes, any::<bool>()).prop_map(|(family, sizes, tied)| {
        let (layers, kv_heads, vocab, experts) = sizes;
        json!({
            "model_type": family, "num_hidden_layers": layers, "hidden_size": 24, "vocab_size": vocab,
            "num_attention_heads": 4, "num_key_value_heads": kv_heads, "head_dim": 6, "intermediate_size": 16,
            "tie_word_embeddings": tied, "num_local_experts": experts, "num_experts_per_tok": 2,
            "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12, "first_k_dense_replace": 1,
            "q_lora_rank": 6, "kv_lora_rank": 4, "qk_rope_head_dim": 2, "qk_nope_head_dim": 4, "v_head_dim": 3,
        })
    })
}

/// One of the layouts that `plan` offers. The micro-batch and recomputation move no weight, so they
/// are pinned. Some kinds of layout are rare, so a kind is drawn first.
fn offered(planner: &Planner, [kind, which]: [Index; 2]) -> Option<Estimate> {
    let mut all = vec![Estimate::default(); 4000];
    let mut space = Space::untuned();
    space.micro_batch = Some(1);
    space.recompute = Some(shardwright_cost_model::Recompute::None);
    let found = planner.search(&space, &mut all).found;
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for estimate in &all[..found] {
        let layout = estimate.layout;
        let sharding = (layout.zero == Zero::Weights, layout.shard_group.is_some());
        let kind = (
            sharding,
            layout.vpp > 1,
            layout.etp() != layout.tp,
            layout.ep > 1,
        );
        kinds.entry(kind).or_default().push(*estimate);
    }
    let kinds = Vec::from_iter(kinds.into_values());
    (found > 0).then(|| *which.get(&kinds[kind.index(kinds.len())]))
}

fn read(path: &std::path::Path) -> RankFile {
    let file = TensorFile::open(path).unwrap();
    let elements = |tensor: &shardwright_reshard_io::TensorInfo| {
        let mut bytes = vec![0; tensor.bytes() as usize];
        file.read(tensor.name(), 0, &mut bytes).unwrap();
        let numbers = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        (tensor.name().to_owned(), numbers.collect())
    };
    file.tensors().map(elements).collect()
}

fn group(meshes: &Meshes, name: &str, rank: u32) -> Vec<u32> {
    let (_, members) = meshes.family(name).unwrap().group_of(Rank(rank)).unwrap();
    members.ranks().map(|rank| rank.0).collect()
}

/// The ranks that should hold the same elements of a tensor as `rank`, from the named groups alone.
fn matching_group(saved: &SavedLayout, name: &str, rank: u32) -> BTreeSet<u32> {
    let (meshes, model) = (saved.meshes(), saved.planner().model().architecture());
    let is_sharded = saved.layout().zero == Zero::Weights;
    let replicas = match (name.contains(".experts."), is_sharded) {
        (true, true) => "edp-replicate",
        (true, false) => "edp",
        (false, true) => "dp-replicate",
        (false, false) => "dp-cp",
    };
    let is = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
    let has_norms_by_head = model.qk_norm == shardwright_cost_model::QkNorm::PerHead;
    let tp = group(meshes, "tp", rank);
    let tp_copies = if is(&["k_proj", "v_proj"]) || (has_norms_by_head && is(&["k_norm"])) {
        (tp.len() / model.kv_heads as usize).max(1)
    } else if has_norms_by_head && is(&["q_norm"]) {
        1
    } else if is(&["norm", "gate.", "_a_proj"]) {
        tp.len()
    } else {
        1
    };
    let mut ranks = tp
        .chunks(tp_copies)
        .find(|run| run.contains(&rank))
        .unwrap()
        .to_vec();
    if model.tied_embeddings && is(&["embed_tokens"]) {
        ranks = ranks
            .iter()
            .flat_map(|&rank| group(meshes, "embedding", rank))
            .collect();
    }
    ranks
        .iter()
        .flat_map(|&rank| group(meshes, replicas, rank))
        .collect()
}

fn assert_copies_are_groups(saved: &SavedLayout, files: &[RankFile]) {
    for (rank, file) in (0..).zip(files) {
        for (name, elements) in file.iter().filter(|(_, held)| held.iter().any(|&n| n > 0)) {
            let holds_copy = |(_, other): &(u32, &RankFile)| other.get(name) == Some(elements);
            let copies: BTreeSet<u32> = (0..)
                .zip(files)
                .filter(holds_copy)
                .map(|(at, _)| at)
                .collect();
            assert_eq!(
                copies,
                matching_group(saved, name, rank),
                "{name} on rank {rank}"
            );
        }
    }
}

/// Over a stage's ranks the counts agree exactly. One rank's may differ by its padding, and by as much
/// as a tensor's shards differ, which is what FSDP pads.
fn assert_parameters_are_estimated(saved: &SavedLayout, files: &[RankFile]) {
    let real = |elements: &Vec<u32>| elements.iter().filter(|&&number| number > 0).count();
    let parameters = |file: &'_ RankFile| -> Vec<(String, usize)> {
        let trained = file
            .iter()
            .filter(|(name, _)| !name.ends_with("correction_bias"));
        trained
            .map(|(name, elements)| (name.clone(), real(elements)))
            .collect()
    };
    let meshes = saved.meshes();
    for (stage, first) in (0..).zip(group(meshes, "pp", 0)) {
        let memory = saved
            .planner()
            .stage_memory(saved.layout(), stage)
            .unwrap()
            .unwrap();
        let estimated = memory.weights.0 as f64 / 2.0;
        let ranks = group(meshes, "tp-cp-dp", first);
        let mut total = 0;
        for &rank in &ranks {
            let (mut count, mut slack) = (0, 0);
            for (name, held) in parameters(&files[rank as usize]) {
                let others = || files.iter().filter_map(|file| file.get(&name)).map(real);
                count += held;
                slack += others().max().unwrap() - others().min().unwrap();
            }
            let error = (count as f64 - estimated).abs();
            assert!(
                error <= slack as f64 + 0.25,
                "rank {rank} holds {count}, not {estimated}"
            );
            total += count;
        }
        let mean = total as f64 / ranks.len() as f64;
        assert!(
            (mean - estimated).abs() <= 0.25,
            "stage {stage} holds {mean}, not {estimated}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: proptest::test_runner::RngSeed::Fixed(13),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn rank_files_hold_the_estimated_parameters_and_copies_lie_on_the_matching_group(
        json in configs(),
        devices in select(&[4u32, 8, 12, 16][..]),
        framework in select(&[Framework::Generic, Framework::MegatronCore, Framework::Torchtitan,
            Framework::Nanotron][..]),
        storage in select(&[ExpertStorage::Separate, ExpertStorage::Stacked][..]),
        picks in any::<[Index; 2]>(),
    ) {
        let config = ModelConfig::parse(&json.to_string(), "config.json").unwrap();
        let cluster = ClusterConfig::parse("base = 'h100-sxm'\n[[level]]\nsize = 4", "lab").unwrap();
        let job = Job::bf16(devices, 96, 48);
        let planner = Planner::new(config.model(), cluster.cluster(), &job, &Profile::of(framework)).unwrap();
        let layout = offered(&planner, picks).expect("a tiny model always fits").layout;
        let text = SavedLayout::new("tiny", &cluster, &planner, &layout).unwrap().to_json();
        let saved = SavedLayout::parse(&text, "layout.json").unwrap();

        let tensors = model_tensors(&config, Dtype::U32, storage).unwrap();
        let shapes = Vec::from_iter(tensors.iter().map(|tensor| (tensor.name(), tensor.shape())));
        let source = model(json, &shapes);
        let mut options = ReshardOptions::default();
        options.sharding = Some(Sharding::saved(&saved));
        let output = reshard(&source, &options).unwrap();
        let files: Vec<_> = tensor_files(&output).iter().map(|path| read(path)).collect();
        prop_assert_eq!(files.len(), devices as usize);
        assert_parameters_are_estimated(&saved, &files);
        assert_copies_are_groups(&saved, &files);

        // Placements, which saw no file, load from the whole checkpoint just what the rank files hold.
        let sharding = Sharding::planned(&planner, &layout).unwrap();
        let placements = Placements::of_tensors(tensors, Some(&config), &sharding, &Rules::default()).unwrap();
        let whole = Checkpoint::open(&source).unwrap();
        for (rank, file) in (0..).zip(&files) {
            let loaded: RankFile = placements.held_by(rank).map(|(tensor, shard)| {
                let (name, mut bytes) = (tensor.info().name(), vec![1; 4 * shard.shape().elements() as usize]);
                whole.load_shard(name, Dtype::U32, &shard, &mut bytes).unwrap();
                (name.to_owned(), bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
            }).collect();
            prop_assert!(loaded == *file, "rank {} of {}", rank, layout);
        }
        prop_assert_eq!(whole.diff(&Checkpoint::open(&output).unwrap(), |_| {}).unwrap().differences, []);
    }
}
