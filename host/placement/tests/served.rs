//! Where an inference engine's ranks hold weights and caches.

use std::collections::BTreeSet;

use serde_json::json;
use shardwright_cost_model::serving::{Deployment, Engine, Role, Worker};
use shardwright_placement::{Dtype, ModelConfig, Placements, Sharding};

const EXPERT: &str = "model.layers.1.mlp.experts.1.up_proj.weight";

/// Four layers, of which all but the first have six experts and a shared one.
fn glm() -> ModelConfig {
    let keys = json!({
        "model_type": "glm4_moe", "num_hidden_layers": 4, "hidden_size": 8, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 2, "intermediate_size": 8, "vocab_size": 16, "n_routed_experts": 6,
        "num_experts_per_tok": 2, "moe_intermediate_size": 4,
    });
    ModelConfig::parse(&keys.to_string(), "config.json").unwrap()
}

fn sharding(
    engine: Engine,
    [tp, dp, pp, ep]: [u32; 4],
    change: impl FnOnce(&mut Worker),
) -> Sharding {
    let mut deployment = Deployment::of(engine);
    deployment.decode.workers = 2;
    let worker = &mut deployment.decode.worker;
    (worker.tp, worker.dp, worker.pp, worker.ep) = (tp, dp, pp, ep);
    change(worker);
    Sharding::served(glm().model(), &deployment, Role::Decode).unwrap()
}

fn weights(sharding: &Sharding) -> Placements {
    Placements::new(&glm(), Dtype::F32, sharding).unwrap()
}

fn region(placements: &Placements, name: &str, rank: u32) -> Option<String> {
    let shard = placements.tensor(name).unwrap().shard(rank)?;
    Some(format!("{:?}", shard.region().unwrap()))
}

#[test]
fn every_worker_holds_each_element() {
    let shardings = [
        sharding(Engine::Vllm, [2, 3, 2, 6], |_| {}),
        sharding(Engine::Vllm, [2, 2, 1, 1], |_| {}),
        sharding(Engine::Vllm, [2, 2, 1, 4], |_| {}),
        sharding(Engine::Sglang, [4, 1, 3, 2], |_| {}),
        sharding(Engine::Sglang, [1, 4, 1, 4], |_| {}),
        sharding(Engine::TensorRtLlm, [4, 1, 2, 2], |_| {}),
        sharding(Engine::VllmAscend, [1, 4, 1, 4], |worker| {
            (worker.modules.o_proj, worker.redundant_experts) = (Some(2), Some(6));
        }),
    ];
    for placements in shardings.iter().map(weights) {
        let (ranks, half) = (placements.ranks(), placements.ranks() / 2);
        for tensor in placements.tensors() {
            let holders = Vec::from_iter((0..ranks).filter(|&rank| tensor.shard(rank).is_some()));
            assert_eq!(
                BTreeSet::from_iter(tensor.ranks()),
                BTreeSet::from_iter(holders),
                "{tensor:?}"
            );
            for worker in [0..half, half..ranks] {
                let mut held = BTreeSet::new();
                for block in worker
                    .filter_map(|rank| tensor.shard(rank))
                    .flat_map(|shard| shard.blocks())
                {
                    let mut ranges = block.region.ranges();
                    let (rows, columns) = (ranges.next().unwrap(), ranges.next().unwrap_or(0..1));
                    held.extend(
                        rows.flat_map(|row| columns.clone().map(move |column| (row, column))),
                    );
                }
                assert_eq!(4 * held.len() as u64, tensor.info().bytes(), "{tensor:?}");
            }
        }
    }
}

#[test]
fn each_module_is_cut_by_its_own_degree() {
    let placements = weights(&sharding(Engine::CannRecipes, [1, 4, 1, 2], |worker| {
        (worker.modules.o_proj, worker.modules.dense) = (Some(2), Some(4));
    }));
    let on_third =
        |name: &str| region(&placements, &format!("model.layers.{name}.weight"), 3).unwrap();
    assert_eq!(on_third("0.self_attn.q_proj"), "[0..8, 0..8]");
    assert_eq!(on_third("0.self_attn.o_proj"), "[0..8, 4..8]");
    assert_eq!(on_third("0.mlp.up_proj"), "[6..8, 0..8]");
    assert_eq!(on_third("1.mlp.experts.5.up_proj"), "[2..4, 0..8]");
    assert_eq!(region(&placements, EXPERT, 3), None);
}

#[test]
fn redundant_experts_start_where_the_engine_puts_them() {
    let start = |engine| {
        let sharding = sharding(engine, [1, 2, 1, 2], |worker| {
            worker.redundant_experts = Some(2)
        });
        let slots = [0, 1].map(|rank| Vec::from_iter(sharding.expert_slots(rank).unwrap()));
        (
            slots,
            weights(&sharding).tensor(EXPERT).unwrap().ranks().len(),
        )
    };
    assert_eq!(
        start(Engine::Vllm),
        ([vec![0, 1, 2, 3], vec![4, 5, 0, 1]], 4)
    );
    assert_eq!(
        start(Engine::VllmAscend),
        ([vec![0, 1, 2, 3], vec![3, 4, 5, 0]], 2)
    );
}

#[test]
fn a_cache_lies_on_its_replica_by_heads_and_stages() {
    let sharding = sharding(Engine::Vllm, [4, 2, 2, 1], |_| {});
    let cache = |replica| Placements::of_cache(&glm(), Dtype::Bf16, &sharding, replica, 5);
    let second = cache(1).unwrap();
    assert_eq!(
        second.tensor("layers.3.keys").unwrap().ranks(),
        [12, 13, 14, 15]
    );
    let heads = [9, 10].map(|rank| region(&second, "layers.0.values", rank).unwrap());
    assert_eq!(heads, ["[0..1, 0..5, 0..2]", "[1..2, 0..5, 0..2]"]);
    assert!(
        cache(4).is_err_and(|error| error.to_string().contains("no attention replica 4 among 4"))
    );
}
