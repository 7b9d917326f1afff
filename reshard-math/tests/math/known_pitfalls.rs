//! Cases modelled on failures of other systems.

use shardwright_reshard_math::{
    CopyError, ElementSize, Layout, Part, Plan, Ranks, SourceChoice, Split,
};

use crate::layout;

/// The rows of each position.
fn rows(layout: &Layout) -> Vec<Vec<u64>> {
    (0..layout.mesh().positions())
        .map(|at| layout.shard(at).unwrap().ranges(0).flatten().collect())
        .collect()
}

fn fused(parts: &[Part]) -> Split {
    Split::fused(0, 0, parts).unwrap()
}

#[test]
fn an_uneven_split_follows_either_rule() {
    let cut = |len, shards, split| rows(&layout(&[len], &[shards], &[split]));
    assert_eq!(
        cut(7, 3, Split::chunks(0, 0)),
        [vec![0, 1, 2], vec![3, 4, 5], vec![6]]
    );
    assert_eq!(
        cut(5, 4, Split::chunks(0, 0)),
        [vec![0, 1], vec![2, 3], vec![4], vec![]]
    );
    assert_eq!(
        cut(7, 3, Split::balanced(0, 0)),
        [vec![0, 1, 2], vec![3, 4], vec![5, 6]]
    );
    assert_eq!(
        cut(5, 4, Split::balanced(0, 0)),
        [vec![0, 1], vec![2], vec![3], vec![4]]
    );
}

#[test]
fn two_axes_on_one_dimension_nest() {
    let (dp, tp) = (Split::chunks(0, 0), Split::chunks(0, 1));
    assert_eq!(
        rows(&layout(&[6], &[2, 2], &[dp, tp])),
        [vec![0, 1], vec![2], vec![3, 4], vec![5]]
    );
    assert_eq!(
        rows(&layout(&[6], &[2, 2], &[tp, dp])),
        [vec![0, 1], vec![3, 4], vec![2], vec![5]]
    );
}

#[test]
fn a_fused_gate_and_up_projection_is_cut_half_by_half() {
    let halves = [fused(&[Part::even(4); 2])];
    assert_eq!(
        rows(&layout(&[8], &[2], &halves)),
        [[0, 1, 4, 5], [2, 3, 6, 7]]
    );
    assert_eq!(
        rows(&layout(&[8], &[4], &halves)),
        [[0, 4], [1, 5], [2, 6], [3, 7]]
    );
}

#[test]
fn fused_qkv_is_cut_as_vllm_and_megatron_cut_it() {
    let qkv = fused(&[Part::even(4), Part::heads(2, 2), Part::heads(2, 2)]);
    assert_eq!(
        rows(&layout(&[8], &[2], &[qkv])),
        [[0, 1, 4, 6], [2, 3, 5, 7]]
    );
    assert_eq!(
        rows(&layout(&[8], &[4], &[qkv])),
        [[0, 4, 6], [1, 4, 6], [2, 5, 7], [3, 5, 7]]
    );
    // Megatron groups by KV head, then cuts through the groups.
    let megatron = layout(&[8], &[2, 2], &[qkv, Split::chunks(0, 1)]);
    assert_eq!(rows(&megatron), [[0, 1], [4, 6], [2, 3], [5, 7]]);
}

#[test]
fn kv_heads_are_repeated_where_ranks_outnumber_them() {
    let keys = layout(&[512, 2048], &[8], &[fused(&[Part::heads(512, 4)])]);
    assert_eq!(rows(&keys)[5], (256..384).collect::<Vec<_>>());
    assert_eq!(keys.shard(5).unwrap().shape().elements(), 262_144);
    let whole = Layout::whole(&[512, 2048]).unwrap();
    let merged = Plan::new(&keys, &whole).unwrap().receives(0).unwrap();
    assert!(
        merged
            .map(|piece| (piece.from, piece.region.size()[0]))
            .eq([(0, 128), (2, 128), (4, 128), (6, 128)])
    );
}

#[test]
fn a_padded_vocabulary_keeps_its_real_rows() {
    for (tp, multiple, per_rank, padding) in [
        (2, 256, 25_216, 175),
        (8, 1024, 6_400, 943),
        (2, 64, 25_152, 47),
    ] {
        let padded = layout(&[50_257], &[tp], &[Split::padded(0, 0, multiple)]);
        let last = padded.shard(tp - 1).unwrap();
        assert_eq!((last.shape()[0], last.padding()), (per_rank, padding));
    }
}

#[test]
fn weight_sync_moves_only_what_is_missing() {
    let byte = ElementSize::from_bytes(1);
    let inference = layout(&[8, 1000], &[8], &[Split::chunks(0, 0)]);
    let trainers = layout(&[8, 1000], &[2], &[Split::chunks(0, 0)]);
    let apart = [
        Ranks::starting_at(trainers.mesh(), 8).unwrap(),
        Ranks::starting_at(inference.mesh(), 0).unwrap(),
    ];
    let totals = Plan::new(&trainers, &inference)
        .unwrap()
        .with_ranks(apart[0], apart[1])
        .unwrap()
        .totals(byte)
        .unwrap();
    assert_eq!((totals.transfers, totals.moved_bytes), (8, 8000));

    let colocated = layout(&[8, 1000], &[4, 2], &[Split::chunks(0, 1)]);
    let plan = Plan::new(&colocated, &inference)
        .unwrap()
        .with_choice(SourceChoice::Spread);
    let local = (0..8).filter(|&rank| {
        plan.receives(rank)
            .unwrap()
            .all(|transfer| transfer.is_local())
    });
    assert!(local.eq([0, 2, 5, 7]));
    let totals = plan.totals(byte).unwrap();
    assert_eq!(
        (totals.moved_bytes, totals.busiest_sender.unwrap().bytes),
        (4000, 1000)
    );
}

#[test]
fn packed_elements_are_cut_only_at_whole_bytes() {
    let bytes_of = |columns, rank| {
        let (whole, cut) = (
            Layout::whole(&[2, columns]).unwrap(),
            layout(&[2, columns], &[2], &[Split::chunks(1, 0)]),
        );
        let transfer = Plan::new(&whole, &cut)
            .unwrap()
            .receives(rank)
            .unwrap()
            .next()
            .unwrap();
        transfer
            .runs(ElementSize::from_bits(4))
            .map(|runs| runs.map(|run| (run.source, run.len)).collect::<Vec<_>>())
    };
    assert_eq!(bytes_of(4, 0), Ok(vec![(0, 1), (2, 1)]));
    assert_eq!(bytes_of(4, 1), Ok(vec![(1, 1), (3, 1)]));
    assert_eq!(bytes_of(6, 0), Err(CopyError::InsideByte));
}
