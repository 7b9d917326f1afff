//! The calls that an executor queues, under the rule by which HCCL may run a batch.

use shardwright_det_pipeline::queueing::{CallKind, Queueing, Team};
use shardwright_det_pipeline::{DType, Flaw, Form, Job, Partition, Reduction, Shape};

const SUM: Reduction = Reduction::sum(DType::F32);

/// Returns how many schedules it proved.
fn prove(shape: Shape<'_>) -> usize {
    let ranks = shape.ranks();
    let (even, ragged) = (2 * u64::from(ranks), 2 * u64::from(ranks) - 1);
    let counts = Partition::even(even, ranks).unwrap();
    let jobs = [
        Job::all_reduce(shape, SUM, 1).with_form(Form::Small),
        Job::all_reduce(shape, SUM, even)
            .with_form(Form::Serial)
            .with_in_place(true),
        Job::all_reduce(shape, SUM, ragged)
            .with_form(Form::Pipelined)
            .with_leaves(Partition::even(3 * even, ranks).unwrap()),
        Job::all_reduce(shape, SUM, 1).with_form(Form::Doubling),
        Job::all_reduce(shape, SUM, ragged).with_form(Form::Halving),
        Job::reduce_scatter(shape, SUM, counts),
        Job::reduce(shape, SUM, ragged, ranks / 2),
        Job::all_gather(shape, DType::F32, counts),
        Job::broadcast(shape, DType::F32, ragged, ranks / 2),
        Job::all_to_all(shape, DType::F32, counts),
        Job::gather(shape, DType::F32, counts, ranks / 2),
        Job::scatter(shape, DType::F32, counts, ranks / 2),
    ];
    for job in jobs {
        let listing = job.lower().unwrap().list();
        for queueing in [Queueing::Collectives, Queueing::ByDistance] {
            listing
                .verify_lockstep(queueing)
                .unwrap_or_else(|flaw| panic!("{flaw}\nin {job:?}, {queueing:?}"));
        }
    }
    jobs.len()
}

/// Equal servers, and ones whose sizes fall from `devices` in steps that vary.
fn prove_equal_and_unequal(servers: u32, devices: u32) -> usize {
    let sizes: Vec<u64> = (0..servers)
        .map(|server| u64::from(devices - server * server * 3 % devices))
        .collect();
    prove(Shape::new(servers, devices).unwrap())
        + prove(Shape::from_ends(&crate::ends(&sizes)).unwrap())
}

#[test]
fn no_call_deadlocks_on_small_shapes() {
    for (servers, devices) in
        (1..=4).flat_map(|servers| (1..=5).map(move |devices| (servers, devices)))
    {
        prove_equal_and_unequal(servers, devices);
    }
}

#[test]
#[ignore = "takes minutes: `cargo xtask sweep`"]
fn no_call_deadlocks_on_any_shape_to_12_by_16() {
    let grid = (1..=12).flat_map(|servers| (1..=16).map(move |devices| (servers, devices)));
    let proved: usize = grid
        .map(|(servers, devices)| prove_equal_and_unequal(servers, devices))
        .sum();
    println!("proved {proved} schedules in lockstep");
}

#[test]
fn one_batch_for_each_exchange_deadlocks_on_two_servers_of_two() {
    let listing = Job::all_reduce(Shape::new(2, 2).unwrap(), SUM, 262_144)
        .lower()
        .unwrap()
        .list();
    let unsound = listing.verify_lockstep(Queueing::OneBatch).unwrap_err();
    assert!(
        matches!(unsound.flaw, Flaw::Deadlock { .. }) && unsound.at.stage == 1,
        "{unsound}"
    );
}

#[test]
fn dense_exchanges_become_collectives_of_a_server_a_rail_or_the_world() {
    let shape = Shape::new(3, 4).unwrap();
    let kinds = |job: Job<'_>| {
        let schedule = job.lower().unwrap();
        let calls = (0..schedule.stage_count())
            .flat_map(|stage| schedule.calls(5, stage, 0, Queueing::Collectives));
        calls
            .map(|call| call.kind)
            .filter(|&kind| kind != CallKind::Batch)
            .collect::<Vec<_>>()
    };
    let (spread, share) = (
        CallKind::AllToAll(Team::Server),
        CallKind::AllGather(Team::Server),
    );
    assert_eq!(
        kinds(Job::all_reduce(shape, SUM, 12 << 10)),
        [spread, spread, spread, share, share, share]
    );
    assert_eq!(
        kinds(Job::all_reduce(shape, SUM, 5)),
        [spread, CallKind::AllToAll(Team::Rail)]
    );
    assert_eq!(
        kinds(Job::all_to_all(
            shape,
            DType::U8,
            Partition::even(12, 12).unwrap()
        )),
        [CallKind::AllToAll(Team::World)]
    );
}

#[test]
fn one_peer_at_a_time_takes_longer_than_all_at_once() {
    let listing = Job::all_reduce(Shape::new(1, 8).unwrap(), SUM, 8 << 10)
        .lower()
        .unwrap()
        .list();
    let seconds = |queueing| {
        let spans = listing
            .queued(queueing)
            .unwrap()
            .timeline(|_, _, _| 1.0, |_| 0.0)
            .unwrap();
        spans
            .iter()
            .map(|span| span.end_seconds)
            .fold(0.0, f64::max)
    };
    assert_eq!(
        [Queueing::Collectives, Queueing::ByDistance].map(seconds),
        [2.0, 14.0]
    );
}
