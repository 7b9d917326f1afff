//! The executor's results against the oracle of `det-runtime`.

use hccl_sys::schedule::{Buffers, Error, HostKernels};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use shardwright_det_pipeline::conformance::Kit;
use shardwright_det_pipeline::{DType, Form, Job, Op, Order, Reduction, Shape};
use shardwright_det_runtime::{Element, Reduce, bf16, f16, oracle};

use crate::harness::{Report, StandIn, bytes, execute, values};

/// Whether every rank's all-reduce has the oracle's bits.
fn agrees<T: Element>(
    stand_in: &StandIn,
    job: Job<'_>,
    how: Reduce,
    kernels: Option<HostKernels>,
    from: fn(f32) -> T,
) -> bool {
    let (shape, schedule) = (job.shape(), job.lower().unwrap());
    let leaves: Vec<Vec<T>> = (0..shape.ranks())
        .map(|rank| values(rank, job.elements()).into_iter().map(from).collect())
        .collect();
    let expected = bytes(&oracle::reduce(&leaves, how, shape.ranks() / shape.servers()).unwrap());
    let outputs = stand_in.ranks(shape.ranks(), |device, mut world| {
        let leaf = bytes(&leaves[world.rank() as usize]);
        execute(device, &mut world, &schedule, &leaf, kernels)
    });
    outputs.iter().all(|output| *output == expected)
}

fn sum(servers: u32, devices: u32, elements: u64) -> Job<'static> {
    Job::all_reduce(
        Shape::new(servers, devices).unwrap(),
        Reduction::sum(DType::F32),
        elements,
    )
}

fn sums_right(stand_in: &StandIn, job: Job<'_>, order: Order) -> bool {
    agrees(
        stand_in,
        job.with_order(order),
        Reduce::from(Op::Sum).with_order(order),
        None,
        |x| x,
    )
}

#[test]
fn every_shape_up_to_4_by_8_in_both_orders_and_in_lockstep() {
    let stand_in = StandIn::new();
    for (servers, devices) in
        (1..=4).flat_map(|servers| (1..=8).map(move |devices| (servers, devices)))
    {
        for (turn, order) in [(0, Order::Canonical), (1, Order::Hccl)] {
            stand_in.set(c"lockstep", 1);
            let form = Form::ALL[(servers + devices + turn) as usize % 3];
            assert!(
                sums_right(&stand_in, sum(servers, devices, 67).with_form(form), order),
                "{servers} × {devices}, {order:?}, {form:?}"
            );
            stand_in.clean();
        }
    }
}

#[test]
fn random_jobs_under_random_interleavings() {
    let stand_in = StandIn::new();
    let jobs = (
        1..4u32,
        1..5u32,
        0..200u64,
        0..3usize,
        1..6u8,
        any::<(bool, bool, u64)>(),
    );
    let mut runner = TestRunner::new(Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        ..Config::default()
    });
    let outcome = runner.run(
        &jobs,
        |(servers, devices, elements, form, streams, (in_place, capped, seed))| {
            let job = sum(servers, devices, elements)
                .with_form(Form::ALL[form])
                .with_streams(streams)
                .with_in_place(in_place);
            stand_in.set(c"seed", seed);
            assert!(sums_right(
                &stand_in,
                if capped {
                    job.with_scratch_cap(512)
                } else {
                    job.with_alignment(64)
                },
                Order::Canonical
            ));
            stand_in.clean();
            Ok(())
        },
    );
    outcome.unwrap();
}

#[test]
fn every_type_and_operation_on_the_device_or_the_host() {
    fn check<T: Element>(
        stand_in: &StandIn,
        op: Op,
        wide: bool,
        kernels: Option<HostKernels>,
        from: fn(f32) -> T,
    ) -> bool {
        let (mut reduction, mut how) = (Reduction::new(T::DTYPE, op).unwrap(), Reduce::from(op));
        if wide {
            reduction = reduction.accumulate_in_f32().unwrap();
            how = how.accumulate_in_f32();
        }
        assert!(
            agrees(
                stand_in,
                Job::all_reduce(Shape::new(2, 3).unwrap(), reduction, 41),
                how,
                kernels,
                from
            ),
            "{reduction:?}"
        );
        stand_in.clean().count("aclrtReduceAsync") > 0
    }
    let (stand_in, fallback) = (&StandIn::new(), Some(HostKernels::Fallback));
    for op in [Op::Sum, Op::Min, Op::Max] {
        assert!(
            check(stand_in, op, false, None, f16::from_f32)
                && check(stand_in, op, false, None, bf16::from_f32)
        );
        assert!(check(stand_in, op, false, None, |x| (x * 1e7) as i32));
    }
    assert!(
        check(stand_in, Op::Mean, false, fallback, |x| x)
            && check(stand_in, Op::Mean, true, fallback, bf16::from_f32)
    );
    assert!(
        !check(stand_in, Op::Sum, false, fallback, f64::from)
            && !check(stand_in, Op::Sum, false, fallback, |x| x as i64)
    );
    assert!(!check(
        stand_in,
        Op::Sum,
        false,
        Some(HostKernels::Always),
        |x| if x > 50.0 { -f32::NAN } else { x }
    ));
    let old = StandIn::with(&["libascendcl.so"], Some("aclrtReduceAsync"));
    assert!(!check(&old, Op::Sum, false, fallback, |x| x));
}

/// Runs the kit on every rank, with `kernels` for what the device does not do.
fn passes(kit: Kit, ranks: u32, kernels: HostKernels) -> Report {
    let stand_in = StandIn::new();
    stand_in.set(c"lockstep", 1);
    stand_in.ranks(ranks, |device, mut world| {
        let stream = device.stream()?;
        let verdict = kit.check(world.rank(), |schedule, memory| {
            let inputs = memory.inputs.iter().map(|input| device.upload(input));
            let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
            let mut output = device.upload(&memory.output)?;
            let buffers = Buffers {
                inputs: &Vec::from_iter(&inputs),
                output: &mut output,
                scratch: &mut device.upload(&memory.scratch)?,
            };
            world.execute_with(schedule, buffers, &stream, &mut { kernels })?;
            memory.output = output.to_vec()?;
            memory.inputs = inputs
                .iter()
                .map(|input| input.to_vec())
                .collect::<Result<_, _>>()?;
            Ok::<_, Error>(())
        });
        verdict.unwrap_or_else(|failure| panic!("{failure}"));
        Ok(())
    });
    stand_in.clean()
}

#[test]
fn the_conformance_kit_passes_with_the_additions_of_the_device() {
    let report = passes(
        Kit::new(4).unwrap().with_own_nans(),
        4,
        HostKernels::Fallback,
    );
    assert!(report.count("aclrtReduceAsync") > 0 && report.count("HcclAlltoAllV") > 0);
}

#[test]
fn the_conformance_kit_passes_to_the_last_nan_with_those_of_the_host() {
    let report = passes(Kit::new(5).unwrap(), 5, HostKernels::Always);
    assert_eq!(report.count("aclrtReduceAsync"), 0);
}

#[test]
fn additions_run_beside_transfers() {
    let stand_in = StandIn::new();
    assert!(sums_right(
        &stand_in,
        sum(3, 4, 96).with_form(Form::Pipelined),
        Order::Canonical
    ));
    let report = stand_in.clean();
    assert!(2 * report.count("additions beside a transfer") > report.count("aclrtReduceAsync"));
}

#[test]
fn removing_an_event_wait_is_caught() {
    let (stand_in, job) = (StandIn::new(), sum(1, 4, 64).with_form(Form::Serial));
    assert!(sums_right(&stand_in, job, Order::Canonical));
    let waits = stand_in.clean().count("waits of device 0");
    let is_caught = |&wait: &u64| {
        stand_in.set(c"skip wait", wait);
        sums_right(&stand_in, job, Order::Canonical);
        stand_in
            .report()
            .violations
            .iter()
            .any(|violation| violation.starts_with("race on device 0"))
    };
    // The schedule's own waits and the last join are needed. Forks and joins between stages may happen to be idle.
    let schedule = job.lower().unwrap();
    let steps =
        (0..schedule.stage_count()).flat_map(|stage| schedule.rank(0).unwrap().stage(stage));
    let needed = 1 + steps.map(|step| step.after.iter().count()).sum::<usize>();
    assert!(needed > 3 && (1..=waits).filter(is_caught).count() >= needed);
    stand_in.set(c"skip all waits", 1);
    assert!(
        !sums_right(&stand_in, job, Order::Canonical),
        "without waits the bits are wrong too"
    );
}
