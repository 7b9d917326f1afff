//! Traffic, scratch, streams and overlap: the figures that the documentation gives.

use std::collections::BTreeSet;

use proptest::prelude::*;
use shardwright_det_pipeline::lowered::Action;
use shardwright_det_pipeline::{DType, Form, Job, LeafRun, Order, Partition, Reduction, Shape};

const SUM: Reduction = Reduction::sum(DType::F32);

fn all_reduce(servers: u32, devices: u32, elements: u64) -> Job<'static> {
    Job::all_reduce(Shape::new(servers, devices).unwrap(), SUM, elements)
}

/// The most elements that a rank sends within its server, and to others.
fn busiest(job: Job<'_>) -> (u64, u64) {
    let schedule = job.lower().unwrap();
    let ranks = (0..job.shape().ranks()).map(|rank| schedule.rank(rank).unwrap().traffic());
    ranks.fold((0, 0), |(within, between), sent| {
        (
            within.max(sent.within_server_bytes / 4),
            between.max(sent.between_servers_bytes / 4),
        )
    })
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    #[test]
    fn a_rank_sends_other_servers_its_subtrees_and_one_result_of_each_chunk(
        servers in 1..9u32, devices in 1..10u32, elements in 0..5000u64, pipelined: bool, hccl: bool,
    ) {
        let ranks = u64::from(servers * devices);
        let job = all_reduce(servers, devices, elements).with_scratch_cap(1 << 14);
        let job = job.with_form(if pipelined { Form::Pipelined } else { Form::Serial });
        let subtrees = |server: u64| {
            let leaves = server * u64::from(devices)..(server + 1) * u64::from(devices);
            LeafRun::new(leaves, ranks).unwrap().subtrees().count() as u64
        };
        let most = if hccl || devices.is_power_of_two() { 1 } else { (0..servers.into()).map(subtrees).max().unwrap() };
        let bound = (most + 1) * u64::from(servers - 1) * elements.div_ceil(ranks);
        let (_, sent) = busiest(job.with_order(if hccl { Order::Hccl } else { Order::Canonical }));
        prop_assert!(sent <= bound, "{sent} > {bound}");
        prop_assert!(elements % ranks != 0 || sent == bound);
    }

    #[test]
    fn a_run_needs_exactly_the_buffers_that_it_states(a in 0..200u64, b in 0..200u64, rest in 0..50u64) {
        let run = LeafRun::new(a.min(b)..a.max(b), (a.max(b) + rest).max(1)).unwrap();
        let used = run.leaves().map(|leaf| run.fold(leaf).unwrap().buffer + 1).max();
        prop_assert_eq!(used.unwrap_or(0), run.buffers());
        prop_assert!(run.fold(a.max(b)).is_none());
    }
}

#[test]
fn the_documented_cost_of_24_leaves() {
    let elements = 3 * 4 * 7 * 8 * 100;
    // Ranks; then the most partial sums and buffers of a rank, and the bytes that all ranks send
    // in per cent of a plain all-reduce.
    let table = [2, 3, 4, 6, 7, 8].map(|ranks| {
        let deal = Partition::even(24, ranks).unwrap();
        let runs = || (0..ranks).map(|rank| LeafRun::new(deal.range(rank), 24).unwrap());
        let sent = |job: Job<'_>| -> u64 {
            let schedule = job.lower().unwrap();
            (0..ranks)
                .map(|rank| schedule.rank(rank).unwrap().traffic().within_server_bytes)
                .sum()
        };
        let plain = all_reduce(1, ranks, elements);
        let partial_sums = runs().map(|run| run.subtrees().count()).max().unwrap();
        let buffers = runs().map(LeafRun::buffers).max().unwrap();
        (
            ranks,
            partial_sums,
            buffers,
            100 * sent(plain.with_leaves(deal)) / sent(plain),
        )
    });
    assert_eq!(
        table,
        [
            (2, 2, 4, 150),
            (3, 1, 3, 100),
            (4, 2, 3, 150),
            (6, 1, 2, 100),
            (7, 2, 2, 128),
            (8, 2, 2, 150)
        ]
    );
}

#[test]
fn the_small_form_has_two_exchanges_whatever_the_shape() {
    let schedule = all_reduce(9, 8, 16).lower().unwrap();
    assert_eq!(schedule.form(), Form::Small);
    assert_eq!(schedule.rank(20).unwrap().traffic().exchanges, 2);
    assert_eq!(busiest(all_reduce(9, 8, 16)), (7 * 16, 8 * 16));
}

#[test]
fn the_form_follows_the_size_of_a_piece() {
    let form = |job: Job<'_>| job.lower().unwrap().form();
    let large = 24 << 19;
    assert_eq!(form(all_reduce(3, 8, large)), Form::Pipelined);
    assert_eq!(form(all_reduce(3, 8, large - 24)), Form::Serial);
    assert_eq!(
        form(all_reduce(3, 8, large).with_scratch_cap(1 << 20)),
        Form::Serial
    );
    assert_eq!(form(all_reduce(2, 8, large)), Form::Serial);
    assert_eq!(form(all_reduce(2, 8, 512)), Form::Small);
    assert_eq!(form(all_reduce(2, 8, 513)), Form::Serial);
}

#[test]
fn additions_use_the_streams_that_they_are_given_and_regions_are_aligned() {
    for streams in [1, 2, 4] {
        let job = all_reduce(3, 8, 100_001)
            .with_streams(streams)
            .with_alignment(128)
            .with_scratch_cap(50_000);
        let schedule = job.lower().unwrap();
        let mut used = BTreeSet::new();
        for step in schedule.list().ranks[7].stages.iter().flatten() {
            used.insert(step.stream);
            if let Action::Exchange(transfers) = &step.action {
                assert!(
                    transfers
                        .iter()
                        .all(|transfer| transfer.region.bytes().start % 128 == 0)
                );
            }
        }
        assert!(used.into_iter().eq(0..schedule.stream_count()));
    }
}

#[test]
fn the_pipeline_hides_the_trees_behind_the_exchanges() {
    let seconds = |form| {
        let counts = Partition::even(12, 12).unwrap();
        let job = Job::reduce_scatter(Shape::new(6, 2).unwrap(), SUM, counts).with_form(form);
        // A transfer takes 10, and an addition 3 (its three operands) or a copy 2.
        let spans = job
            .lower()
            .unwrap()
            .list()
            .timeline(|_, _, _| 10.0, |bytes| bytes as f64 / 4.0)
            .unwrap();
        spans
            .iter()
            .map(|span| span.end_seconds)
            .fold(0.0, f64::max)
    };
    // The total of six takes three additions one after another, and the finish.
    let total = 3.0 * 3.0 + 2.0;
    assert_eq!(seconds(Form::Serial), 6.0 * (10.0 + 3.0) + total);
    assert_eq!(seconds(Form::Pipelined), 7.0 * 10.0 + total);
}

#[test]
fn a_million_ranks_need_no_table() {
    let job = all_reduce(131_072, 8, 1 << 32);
    assert_eq!(job.lower().unwrap().stage_count(), 35);
    let schedule = job.with_form(Form::Serial).lower().unwrap();
    assert_eq!(schedule.stage_count(), 2 * 131_072 + 1);
    let Action::Exchange(batch) = schedule
        .rank(8 * 131_071)
        .unwrap()
        .stage(2)
        .next()
        .unwrap()
        .action
    else {
        panic!("a stage starts with its exchange");
    };
    let peers: Vec<u32> = batch.transfers().map(|transfer| transfer.peer).collect();
    assert_eq!(
        (&peers[..2], peers.len()),
        (&[8, 8 * 131_069][..], 2 + 2 * 7)
    );
}

#[test]
fn handing_leading_subtrees_to_the_rank_before_leaves_one_subtree_on_each() {
    for (total, ranks) in (1..=100).flat_map(|total| (1..=17).map(move |ranks| (total, ranks))) {
        let deal = Partition::even(total, ranks).unwrap();
        let run = |leaves| LeafRun::new(leaves, total).unwrap();
        let leading = |rank| run(deal.range(rank)).leading();
        for rank in (0..ranks).filter(|&rank| deal.count(rank) > 0) {
            let kept = run(leading(rank).leaves().end..deal.range(rank).end);
            let joined = run(kept.leaves().start..leading(rank + 1).leaves().end);
            assert!(!kept.leaves().is_empty());
            assert_eq!(joined.subtrees().count(), 1, "{total} on {ranks}");
            let folds = leading(rank + 1).subtrees();
            let folds = folds.map(|leaves| joined.fold_subtree(leaves).unwrap());
            let depth = folds.fold(kept.subtrees().count(), |depth, fold| {
                depth + 1 - usize::from(fold.merges)
            });
            assert_eq!(depth, 1, "{total} on {ranks}");
        }
    }
    let run = LeafRun::new(2..8, 8).unwrap();
    for leaves in [0..2, 3..5, 4..7, 4..4, 8..9] {
        assert_eq!(run.fold_subtree(leaves), None);
    }
}
