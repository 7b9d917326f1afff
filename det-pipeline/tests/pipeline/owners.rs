//! Reduce-scatter and all-gather by halving: sound for any servers, counts and leaves, in ⌈log₂ S⌉ rounds.

use proptest::collection::vec;
use proptest::prelude::*;
use shardwright_det_pipeline::queueing::Queueing;
use shardwright_det_pipeline::schedule::Step;
use shardwright_det_pipeline::{Access, DType, Form, Job, Partition, Reduction, Shape};

use crate::ends;

const SUM: Reduction = Reduction::sum(DType::F32);

fn prove(job: Job<'_>) {
    let lowered = job.lower().unwrap();
    assert_eq!(lowered.form(), Form::Halving);
    let listing = lowered.list();
    let shared = [Access::Everything, Access::ScratchOnly]
        .map(|access| job.schedule(access).unwrap().list().verify());
    let queued = [Queueing::Collectives, Queueing::ByDistance]
        .map(|queueing| listing.verify_lockstep(queueing));
    let fused = lowered
        .list_fused(0..job.shape().ranks(), usize::MAX)
        .verify();
    for verdict in shared.into_iter().chain(queued).chain([fused]) {
        verdict.unwrap_or_else(|flaw| panic!("{flaw}\nin {job:?}"));
    }
}

fn both(servers: u32, devices: u32, elements: u64) -> [Job<'static>; 2] {
    let shape = Shape::new(servers, devices).unwrap();
    let counts = Partition::even(elements, shape.ranks()).unwrap();
    [
        Job::reduce_scatter(shape, SUM, counts),
        Job::all_gather(shape, DType::F32, counts),
    ]
}

/// The stages in which any rank sends to another server.
fn rounds(job: Job<'_>) -> u32 {
    let schedule = job.schedule(Access::ScratchOnly).unwrap();
    let sends = |stage, rank| {
        schedule
            .rank(rank)
            .unwrap()
            .stage(stage)
            .any(|step| matches!(step, Step::Send { .. }))
    };
    let crossing = (0..schedule.stage_count())
        .filter(|&stage| (0..job.shape().ranks()).any(|rank| sends(stage, rank)));
    crossing.count() as u32
}

proptest! {
    #![proptest_config(crate::seeded(150))]

    #[test]
    fn any_servers_counts_and_leaves_give_the_canonical_tree(
        servers in vec(vec((0..5u64, prop_oneof![4 => 0..9u64, 1 => 0..200u64]), 1..4), 2..14),
        wide: bool, in_place: bool, aligned: bool,
    ) {
        let server_ends = ends(&Vec::from_iter(servers.iter().map(|ranks| ranks.len() as u64)));
        let (leaves, counts): (Vec<u64>, Vec<u64>) = servers.concat().into_iter().unzip();
        let leaf_ends = ends(&leaves);
        let count_ends = ends(&counts);
        prop_assume!(leaf_ends.last() != Some(&0));
        let shape = Shape::from_ends(&server_ends).unwrap();
        let counts = Partition::from_ends(&count_ends).unwrap();
        let sum = if wide { Reduction::sum(DType::Bf16).accumulate_in_f32().unwrap() } else { SUM };
        let scatter = Job::reduce_scatter(shape, sum, counts);
        for job in [
            scatter.with_in_place(in_place),
            scatter.with_leaves(Partition::from_ends(&leaf_ends).unwrap()),
            Job::all_gather(shape, sum.dtype(), counts).with_in_place(in_place),
        ] {
            prove(job.with_form(Form::Halving).with_alignment(if aligned { 16 } else { 1 }));
        }
    }
}

#[test]
fn small_buffers_take_a_round_for_each_doubling_of_the_servers() {
    for servers in (2..=70u32).chain([255, 1024]) {
        for job in both(servers, 2, 7 * u64::from(servers)) {
            assert_eq!(rounds(job), servers.next_power_of_two().ilog2(), "{job:?}");
        }
    }
}

#[test]
fn sixty_four_servers_take_six_rounds_and_send_one_more_chunk() {
    for job in both(64, 2, 128 << 10) {
        prove(job);
        assert_eq!(rounds(job), 6);
        let schedule = job.lower().unwrap();
        let sent =
            (0..128).map(|rank| schedule.rank(rank).unwrap().traffic().between_servers_bytes);
        assert_eq!(sent.max(), Some(64 * 4096));
    }
}

#[test]
fn the_direct_exchange_stays_where_folding_costs_more_or_scratch_is_short() {
    let short = both(8, 2, 1 << 16).map(|job| job.with_form(Form::Halving).with_scratch_cap(4096));
    for job in both(6, 8, 16 << 20).into_iter().chain(short) {
        assert_eq!(
            job.schedule(Access::ScratchOnly).unwrap().form(),
            Form::Serial
        );
    }
}
