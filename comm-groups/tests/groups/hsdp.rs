//! Shard groups and their replicas.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_comm_groups::{AxisOrder, LayoutError, Meshes, Parallelism, Plan};

use crate::lists;

fn meshes(world: u32, [tp, cp, pp, ep, etp]: [u32; 5], order: &str) -> Result<Meshes, LayoutError> {
    let etp = Some(etp);
    let degrees = Parallelism {
        tp,
        cp,
        pp,
        ep,
        etp,
    };
    Meshes::new(world, degrees, order.parse()?)
}

fn named(meshes: &Meshes, name: &str) -> Vec<Vec<u32>> {
    lists(&meshes.family(name).unwrap())
}

/// Runs of `shards` neighbours in each list, and the ranks at one place in those runs.
fn dealt(replicas: &[Vec<u32>], shards: u32) -> [Vec<Vec<u32>>; 2] {
    let shards = shards as usize;
    let runs = replicas.iter().flat_map(|list| list.chunks(shards));
    let copies = replicas.iter().flat_map(|list| {
        (0..shards).map(move |place| list[place..].iter().step_by(shards).copied().collect())
    });
    let mut both = [
        runs.map(<[u32]>::to_vec).collect::<Vec<_>>(),
        copies.collect(),
    ];
    both.iter_mut().for_each(|groups| groups.sort());
    both
}

#[test]
fn shard_groups_are_the_rows_of_pytorchs_mesh_and_replicas_its_columns() {
    let plain = Meshes::new(16, Parallelism::default(), AxisOrder::default()).unwrap();
    let hybrid = plain.with_shard_group(8).unwrap();
    let rows: [Vec<u32>; 2] = [(0..8).collect(), (8..16).collect()];
    assert_eq!(named(&hybrid, "dp-shard"), rows);
    let columns: Vec<_> = (0..8).map(|rank| vec![rank, rank + 8]).collect();
    assert_eq!(named(&hybrid, "dp-replicate"), columns);
    assert_eq!(named(&plain, "dp-shard"), named(&plain, "dp-cp"));
}

#[test]
fn a_plan_gains_the_names_of_hsdp_only_under_a_shard_group() {
    let added = |meshes: Meshes| {
        let mut plan = Plan::new(16).unwrap();
        plan.add_usual(&meshes).unwrap();
        let names = plan.families().skip(1 + Meshes::USUAL.len());
        names.map(|(name, ..)| name).collect::<Vec<_>>().join(" ")
    };
    let dense = meshes(16, [2, 1, 1, 1, 2], "tp-dp").unwrap();
    let sparse = meshes(16, [2, 1, 1, 4, 1], "tp-ep-dp").unwrap();
    assert_eq!(added(dense), "");
    assert_eq!(
        added(dense.with_shard_group(4).unwrap()),
        "dp-shard dp-replicate"
    );
    let sparse = sparse.with_shard_group(4).unwrap();
    assert_eq!(
        added(sparse),
        "dp-shard dp-replicate edp-shard edp-replicate"
    );
    // Ranks 0 to 7 hold one copy of the dense layers, and so they do of the experts.
    assert_eq!(named(&sparse, "edp-shard")[0], [0, 4]);
    assert_eq!(named(&sparse, "edp-replicate")[0], [0, 8]);
}

#[test]
fn a_shard_group_that_does_not_fit_is_refused_with_both_numbers() {
    let refusal = |order, shards| {
        let meshes = meshes(12, [2, 2, 1, 1, 2], order).unwrap();
        meshes.with_shard_group(shards).unwrap_err().to_string()
    };
    assert_eq!(
        refusal("tp-cp-dp", 4),
        "the shard group is 4, which does not divide the 6 replicas"
    );
    assert_eq!(refusal("tp-cp-dp", 0), "the shard group must be at least 1");
    assert!(refusal("cp-tp-dp", 3).contains("runs of 2, and a shard group of 3"));
}

#[cfg(feature = "serde")]
#[test]
fn shard_groups_are_stored() {
    let plain = meshes(16, [2, 1, 1, 2, 1], "tp-ep-dp").unwrap();
    let hybrid = plain.with_shard_group(4).unwrap();
    let hybrid = hybrid.with_expert_shard_group(2).unwrap();
    let text = serde_json::to_string(&hybrid).unwrap();
    assert_eq!(serde_json::from_str::<Meshes>(&text).unwrap(), hybrid);
    let damaged = text.replace("\"shard_group\":4", "\"shard_group\":3");
    let error = serde_json::from_str::<Meshes>(&damaged).unwrap_err();
    assert!(error.to_string().contains("the shard group is 3"));
}

proptest! {
    #![proptest_config(Config {
        cases: 300, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn shard_groups_are_runs_of_neighbouring_replicas_in_any_order(
        [tp, cp, dp, pp] in [1..=3u32, 1..=4, 1..=6, 1..=2],
        order in Just(vec!["tp", "cp", "ep", "dp"]).prop_shuffle(),
        pick in any::<prop::sample::Index>(),
        folds_experts in any::<bool>(),
    ) {
        let [ep, etp] = if folds_experts { [tp, 1] } else { [1, tp] };
        let order = order.join("-") + "-pp";
        let plain = meshes(tp * cp * dp * pp, [tp, cp, pp, ep, etp], &order).unwrap();
        let divisors: Vec<_> = (1..=cp * dp).filter(|shards| cp * dp % shards == 0).collect();
        let shards = *pick.get(&divisors);
        let hybrid = match plain.with_shard_group(shards) {
            Err(LayoutError::ShardGroupAcrossAxes { .. }) => {
                let at = |axis| order.find(axis).unwrap();
                prop_assert!(tp > 1 && (at("cp") < at("tp")) == (at("tp") < at("dp")), "{}", order);
                return Ok(());
            }
            other => other.unwrap(),
        };
        let expected = dealt(&named(&plain, "dp-cp"), shards);
        prop_assert_eq!([named(&hybrid, "dp-shard"), named(&hybrid, "dp-replicate")], expected);
        let expected = dealt(&named(&plain, "edp"), hybrid.expert_shard_group());
        prop_assert_eq!([named(&hybrid, "edp-shard"), named(&hybrid, "edp-replicate")], expected);
    }
}
