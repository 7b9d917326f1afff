//! Recursive halving and doubling: sound for any servers and leaves, in few rounds of large messages.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_det_pipeline::lowered::{Action, Direction};
use shardwright_det_pipeline::{Access, DType, Form, Job, Partition, Reduction, Shape};

use crate::ends;

const SUM: Reduction = Reduction::sum(DType::F32);

fn prove(job: Job<'_>) {
    let shared = [Access::Everything, Access::ScratchOnly]
        .map(|access| job.schedule(access).unwrap().list().verify());
    for verdict in shared
        .into_iter()
        .chain([job.lower().unwrap().list().verify()])
    {
        verdict.unwrap_or_else(|flaw| panic!("{flaw}\nin {job:?}"));
    }
}

/// The bytes of each message that rank 0 sends to another server.
fn messages(job: Job<'_>) -> Vec<u64> {
    let schedule = job.lower().unwrap();
    let steps =
        (0..schedule.stage_count()).flat_map(|stage| schedule.rank(0).unwrap().stage(stage));
    let batches = steps.filter_map(|step| match step.action {
        Action::Exchange(batch) => Some(batch.transfers()),
        _ => None,
    });
    let leaving = batches.flatten().filter(|transfer| {
        transfer.direction == Direction::Send && job.shape().server_of(transfer.peer) != Some(0)
    });
    leaving.map(|transfer| transfer.region.size()).collect()
}

fn all_reduce(servers: u32, devices: u32, bytes: u64) -> Job<'static> {
    Job::all_reduce(Shape::new(servers, devices).unwrap(), SUM, bytes / 4)
}

proptest! {
    #![proptest_config(Config {
        cases: 300, rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn any_servers_and_leaves_give_the_canonical_tree(
        servers in vec(vec(0..6u64, 1..4), 2..20), elements in 1..300u64, halves: bool, wide: bool,
        cap in 1000..20_000u64,
    ) {
        let server_ends = ends(&servers.iter().map(|ranks| ranks.len() as u64).collect::<Vec<_>>());
        let leaf_ends = ends(&servers.concat());
        prop_assume!(leaf_ends.last() != Some(&0));
        let sum = if wide { Reduction::sum(DType::Bf16).accumulate_in_f32().unwrap() } else { SUM };
        let job = Job::all_reduce(Shape::from_ends(&server_ends).unwrap(), sum, elements);
        let job = job.with_form(if halves { Form::Halving } else { Form::Doubling }).with_scratch_cap(cap);
        prove(job.with_leaves(Partition::from_ends(&leaf_ends).unwrap()));
    }
}

#[test]
fn the_bound_on_subtrees_holds_where_they_are_not_counted() {
    for (servers, devices, leaves) in [
        (257, 1, 257),
        (300, 1, 900),
        (259, 2, 1000),
        (512, 1, 3 * 512),
    ] {
        let job = all_reduce(servers, devices, 4).with_form(Form::Doubling);
        prove(job.with_leaves(Partition::even(leaves, servers * devices).unwrap()));
    }
}

#[test]
fn halving_stops_at_32_kib_and_doubles_from_there() {
    let job = all_reduce(16, 2, 256 << 10);
    prove(job);
    assert_eq!(messages(job), [64, 32, 32, 32, 32, 64].map(|kib| kib << 10));
}

#[test]
fn rounds_grow_with_the_logarithm_of_the_servers() {
    for servers in [32u32, 256, 2048] {
        let rounds = servers.ilog2() as usize;
        assert_eq!(messages(all_reduce(servers, 8, 8)), vec![8; rounds]);
        let large = messages(all_reduce(servers, 8, 256 << 20));
        assert!(
            large.len() <= 2 * rounds && large.iter().all(|&bytes| bytes >= 32 << 10),
            "{large:?}"
        );
        // The least that an all-reduce can send is just under twice a rank's share.
        assert!(large.iter().sum::<u64>() <= 2 * (32 << 20));
    }
    for servers in [33u32, 255, 1500] {
        let most = 2 * (servers.ilog2() + 1).pow(2) as usize;
        assert!(messages(all_reduce(servers, 8, 8)).len() <= most);
        assert!(
            all_reduce(servers, 8, 1 << 20)
                .lower()
                .unwrap()
                .stage_count()
                <= 2 * u64::from(servers.ilog2()) + 4
        );
    }
}

#[test]
fn messages_stay_large_when_scratch_is_short() {
    let sizes = messages(all_reduce(256, 8, 256 << 20).with_scratch_cap(16 << 20));
    assert!(sizes.iter().all(|&bytes| bytes >= 32 << 10), "{sizes:?}");
}

#[test]
fn the_direct_exchange_stays_where_folding_would_cost_more_than_it_saves() {
    let form = |servers, bytes| all_reduce(servers, 8, bytes).lower().unwrap().form();
    assert_eq!(
        [form(6, 64 << 20), form(6, 256 << 10), form(8, 64 << 20)],
        [Form::Serial, Form::Halving, Form::Halving]
    );
}
