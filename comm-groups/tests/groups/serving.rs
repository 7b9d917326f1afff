//! The ranks of inference engines.

use shardwright_comm_groups::{EngineOrder, Rank, ServingDegrees, ServingMeshes};

use crate::lists;

fn degrees(workers: u32, [tp, dp, pp, ep]: [u32; 4], lmhead: u32) -> ServingDegrees {
    ServingDegrees {
        workers,
        tp,
        dp,
        pp,
        ep,
        o_proj: tp,
        dense: tp,
        shared: tp,
        embed: tp,
        lmhead,
    }
}

fn groups(degrees: ServingDegrees, order: EngineOrder, name: &str) -> Vec<Vec<u32>> {
    lists(
        &ServingMeshes::new(degrees, order)
            .unwrap()
            .family(name)
            .unwrap(),
    )
}

#[test]
fn each_engine_numbers_its_ranks_in_its_own_way() {
    let staged = degrees(1, [2, 2, 2, 4], 2);
    assert_eq!(
        groups(staged, EngineOrder::Vllm, "pp"),
        [[0, 2], [1, 3], [4, 6], [5, 7]]
    );
    assert_eq!(
        groups(staged, EngineOrder::Vllm, "dp"),
        [[0, 4], [1, 5], [2, 6], [3, 7]]
    );
    assert_eq!(
        groups(staged, EngineOrder::Sglang, "pp"),
        [[0, 4], [1, 5], [2, 6], [3, 7]]
    );

    let cut = degrees(1, [4, 1, 1, 2], 4);
    assert_eq!(groups(cut, EngineOrder::Sglang, "ep"), [[0, 2], [1, 3]]);
    assert_eq!(
        groups(cut, EngineOrder::TensorRtLlm, "ep"),
        [[0, 1], [2, 3]]
    );

    let head = degrees(2, [1, 4, 1, 4], 2);
    assert_eq!(
        groups(head, EngineOrder::VllmAscend, "lmhead"),
        [[0, 1], [2, 3], [4, 5], [6, 7]]
    );
}

#[test]
fn every_rank_has_one_seat() {
    for order in [EngineOrder::Vllm, EngineOrder::Sglang] {
        let meshes = ServingMeshes::new(degrees(3, [2, 3, 2, 6], 2), order).unwrap();
        for rank in (0..36).map(Rank) {
            assert_eq!(meshes.rank_at(meshes.seat_of(rank).unwrap()), Some(rank));
        }
        assert_eq!(meshes.seat_of(Rank(36)), None);
    }
}

#[test]
fn degrees_that_do_not_tile_a_stage_are_refused() {
    let faults = [
        ([2, 2, 1, 3], 2),
        ([2, 2, 1, 8], 2),
        ([2, 2, 1, 4], 0),
        ([0, 2, 1, 1], 1),
        ([u32::MAX, 2, 1, 1], 1),
    ];
    for (worker, lmhead) in faults {
        assert!(
            ServingMeshes::new(degrees(1, worker, lmhead), EngineOrder::Sglang).is_err(),
            "{worker:?}"
        );
    }
}
