//! The calls that an executor queues, under the rule by which HCCL may run a batch.

use proptest::prelude::*;
use shardwright_det_pipeline::lowered::Action;
use shardwright_det_pipeline::queueing::{CallKind, CallListing, Queueing, Team};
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
        Job::all_reduce(shape, SUM, even).with_form(Form::Pipelined),
        Job::all_reduce(shape, SUM, 1).with_leaves(Partition::even(3 * even, ranks).unwrap()),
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
        let steps = (0..schedule.stage_count())
            .flat_map(|stage| schedule.calls(5, stage, Queueing::Collectives));
        steps
            .filter_map(|step| match step.action {
                Action::Exchange(call) => Some(call.kind),
                _ => None,
            })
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

/// The calls if every exchange among all ranks were an all-to-all, whatever lies between its receives.
fn ignoring_gaps(job: Job<'_>) -> CallListing {
    let mut calls = job
        .lower()
        .unwrap()
        .list()
        .calls(Queueing::OneBatch)
        .unwrap();
    let stages = calls.ranks.iter_mut().flat_map(|rank| &mut rank.stages);
    for step in stages.flatten() {
        if let Action::Exchange(call) = &mut step.action
            && call.transfers.len() == 2 * (job.shape().ranks() as usize - 1)
        {
            call.kind = CallKind::AllToAll(Team::World);
        }
    }
    calls
}

#[test]
fn an_all_to_all_overwrites_the_gaps_between_its_receives() {
    let shape = Shape::new(4, 1).unwrap();
    let leaves = Partition::even(24, 4).unwrap();

    // The second call spans partial sums that the first received.
    let sum = Job::all_reduce(shape, SUM, 1024).with_leaves(leaves);
    let unsound = ignoring_gaps(sum).verify().unwrap_err();
    assert!(matches!(unsound.flaw, Flaw::Uninitialised), "{unsound}");

    // A rank's own block lies in the gap, and is copied there on another stream.
    let swap = Job::all_to_all(shape, DType::F32, Partition::even(1024, 4).unwrap());
    let unsound = ignoring_gaps(swap).verify().unwrap_err();
    assert!(matches!(unsound.flaw, Flaw::Race { .. }), "{unsound}");

    for job in [sum, swap] {
        job.lower()
            .unwrap()
            .list()
            .verify_lockstep(Queueing::Collectives)
            .unwrap();
    }
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    #[test]
    fn the_calls_of_any_job_lose_nothing_to_a_gap(
        (servers, devices) in (1..5u32, 1..6u32),
        (each, extra) in (1..5u64, prop_oneof![Just(0u64), 0..4u64]),
        leaves_each in 0..7u64,
        (collective, form) in (0..5, 0..Form::ALL.len()),
        (piece_cap, is_wide, in_place) in (prop_oneof![Just(u64::MAX), 2..9u64], any::<bool>(), any::<bool>()),
    ) {
        let shape = Shape::new(servers, devices).unwrap();
        let ranks = shape.ranks();
        let elements = each * u64::from(ranks) + extra;
        let counts = Partition::even(elements, ranks).unwrap();
        let sizes: Vec<u64> = (0..u64::from(ranks * ranks)).map(|pair| each + pair * extra % 3).collect();
        let matrix_ends = crate::ends(&sizes);
        let leaves = Partition::even(leaves_each * u64::from(ranks), ranks).unwrap();
        let narrow = Reduction::sum(DType::Bf16);
        let sum = if is_wide { narrow.accumulate_in_f32().unwrap() } else { narrow };
        let job = match collective {
            0 => Job::all_reduce(shape, sum, elements),
            1 => Job::reduce_scatter(shape, sum, counts),
            2 => Job::all_gather(shape, DType::Bf16, counts),
            3 => Job::all_to_all(shape, DType::Bf16, counts),
            _ => Job::all_to_all_v(shape, DType::Bf16, Partition::from_ends(&matrix_ends).unwrap()),
        };
        let job = match collective {
            0 | 1 if leaves_each > 0 => job.with_leaves(leaves),
            0..=2 => job.with_in_place(in_place),
            _ => job,
        };
        let schedule = job.with_form(Form::ALL[form]).with_piece_cap(piece_cap).lower().unwrap();
        let calls = schedule.list().calls(Queueing::Collectives).unwrap();
        prop_assert_eq!(calls.verify(), Ok(()));
        for listed in &calls.ranks {
            for (stage, steps) in (0..).zip(&listed.stages) {
                // What an executor queues is what was proved.
                prop_assert_eq!(&schedule.calls(listed.rank, stage, Queueing::Collectives), steps);
            }
        }
    }
}
