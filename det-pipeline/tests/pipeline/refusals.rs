//! Bad input is an error that carries the numbers, and never a panic.

use proptest::prelude::*;
use proptest::sample::select;
use shardwright_det_pipeline::{
    Access, Accumulator, DType, Error, Form, Job, LeafRun, Op, Order, Partition, Reduction, Shape,
    execute,
};

use crate::cluster::Rendezvous;

const SUM: Reduction = Reduction::sum(DType::F32);

#[track_caller]
fn says<T>(result: Result<T, impl ToString>, message: &str) {
    assert_eq!(
        result.err().map(|error| error.to_string()).as_deref(),
        Some(message)
    );
}

#[test]
fn bad_shapes_and_partitions() {
    says(
        Partition::rows(1 << 40, 1 << 24, 2),
        "1099511627776 rows of 16777216 items overflow 64 bits",
    );
    says(
        Partition::rows(5, 1, 0),
        "a partition has 1 to 4294967295 parts, not 0",
    );
    says(
        Shape::new(0, 8),
        "0 servers of 8 devices is no cluster: it needs 1 to 4294967295 ranks",
    );
    assert!(matches!(
        Shape::new(1 << 16, 1 << 16),
        Err(Error::BadShape {
            servers: 65_536,
            ..
        })
    ));
    says(Shape::from_ends(&[3, 3]), "server 1 has no device");
    says(
        Shape::from_ends(&[1 << 32]),
        "4294967296 ranks are more than 4294967295",
    );
    assert_eq!(
        Shape::from_ends(&[u32::MAX.into()])
            .unwrap()
            .server_of(u32::MAX),
        None
    );
    says(
        Shape::from_ends(&[]),
        "a partition has 1 to 4294967295 parts, not 0",
    );
    says(
        Partition::even(5, 0),
        "a partition has 1 to 4294967295 parts, not 0",
    );
    says(
        Partition::from_ends(&[5, 3]),
        "part 1 starts at 5 and ends at 3: ends are running totals",
    );
}

#[test]
fn bad_jobs() {
    let shape = Shape::new(2, 2).unwrap();
    let (job, even) = (Job::all_reduce(shape, SUM, 1 << 20), |total, parts| {
        Partition::even(total, parts).unwrap()
    });
    says(
        job.with_scratch_cap(19).lower(),
        "a scratch of 19 bytes is too small: one element at a time needs 20",
    );
    assert_eq!(
        job.with_scratch_cap(20).lower().unwrap().scratch_bytes(),
        20
    );
    says(
        Job::all_reduce(shape, SUM, 1 << 61).lower(),
        "a job of 2305843009213693952 f32 elements overflows 63 bits",
    );
    says(
        job.with_alignment(24).lower(),
        "an alignment of 24 bytes is not a power of two",
    );
    says(
        job.with_streams(0).lower(),
        "reductions run on 1 to 31 streams, not 0",
    );
    says(
        job.lower().unwrap().rank(4),
        "there is no rank 4 in a job of 4",
    );
    says(
        Job::broadcast(shape, DType::U8, 1, 9).lower(),
        "there is no rank 9 in a job of 4",
    );
    says(
        Job::all_gather(shape, DType::U8, even(9, 3)).lower(),
        "3 counts were given for 4 ranks",
    );
    says(
        job.with_leaves(even(0, 4)).lower(),
        "a sum has 1 to 4294967295 leaves, not 0",
    );
    assert_eq!(
        job.with_leaves(even(8, 4))
            .with_in_place(true)
            .lower()
            .err(),
        Some(Error::LeavesUnusable)
    );
    says(
        job.with_leaves(even(5, 4)).with_order(Order::Hccl).lower(),
        "the hccl order needs one leaf on each rank, and there are 5 leaves on 4 ranks",
    );
    says(
        Job::all_reduce(Shape::from_ends(&[3, 8]).unwrap(), SUM, 1)
            .with_order(Order::Hccl)
            .lower(),
        "the hccl order needs equal servers, and these have 3 to 5 devices",
    );
    says(
        Reduction::new(DType::I32, Op::Mean),
        "i32 is an integer type and has no mean",
    );
    says(
        Reduction::sum(DType::F64).accumulate_in_f32(),
        "f64 cannot be accumulated in f32",
    );
}

#[test]
fn bad_buffers_and_transports() {
    let schedule = Job::all_reduce(Shape::new(1, 2).unwrap(), SUM, 1)
        .lower()
        .unwrap();
    let run = |input: usize, output: usize, scratch: usize| {
        execute(
            &schedule,
            0,
            &mut Rendezvous::default(),
            &vec![0; input],
            &mut vec![0; output],
            &mut vec![0; scratch],
        )
    };
    says(
        run(8, 4, 8),
        "the input buffer has 8 bytes where 4 are needed",
    );
    says(
        run(4, 3, 8),
        "the output buffer has 3 bytes where 4 are needed",
    );
    says(
        run(4, 4, 7),
        "the scratch buffer has 7 bytes where 8 are needed",
    );
    says(
        run(4, 4, 9),
        "a transfer with rank 1 failed in stage 0: gone",
    );
}

#[test]
fn bad_use_of_an_accumulator() {
    says(LeafRun::new(2..9, 8), "2..9 is not a run of the 8 leaves");
    let run = LeafRun::new(2..4, 8).unwrap();
    says(
        Accumulator::new(run, SUM, 1, &mut [0; 3]),
        "the scratch buffer has 3 bytes where 4 are needed",
    );
    let mut storage = [0; 4];
    let mut accumulator = Accumulator::new(run, SUM, 1, &mut storage).unwrap();
    accumulator.push(&1f32.to_ne_bytes()).unwrap();
    says(
        accumulator.push(&[0; 8]),
        "the input buffer has 8 bytes where 4 are needed",
    );
    says(
        accumulator.partial_sums(),
        "1 leaves were given to a run of 2",
    );
    accumulator.push(&2f32.to_ne_bytes()).unwrap();
    says(
        accumulator.push(&[0; 4]),
        "3 leaves were given to a run of 2",
    );
    assert_eq!(accumulator.partial_sums().unwrap(), 3f32.to_ne_bytes());
}

fn extremes() -> impl Strategy<Value = u64> {
    (0..64u32, 0..3u64, any::<u64>(), any::<bool>()).prop_map(|(bits, less, any, round)| {
        if round {
            (u64::MAX >> bits).wrapping_add(1).wrapping_sub(less)
        } else {
            any >> bits
        }
    })
}

proptest! {
    #![proptest_config(crate::seeded(3000))]

    #[test]
    fn extreme_jobs_are_refused_or_stay_in_bounds(
        servers in extremes(), devices in 1..12u32, elements in extremes(), cap in extremes(), leaves in extremes(),
        alignment in 0..32u32, kind in 0..5u8, dtype in select(DType::ALL), form in select(Form::ALL), pick: (u32, u64),
    ) {
        let Ok(shape) = Shape::new(servers as u32, devices) else { return Ok(()) };
        let sum = Reduction::sum(dtype).accumulate_in_f32().unwrap_or(Reduction::sum(dtype));
        let (even, rank) = (|total| Partition::even(total, shape.ranks()).unwrap(), pick.0 % shape.ranks());
        let job = match kind {
            0 => Job::all_reduce(shape, sum, elements),
            1 => Job::all_reduce(shape, sum, elements).with_leaves(even(leaves)),
            2 => Job::reduce_scatter(shape, sum, even(elements)),
            3 => Job::all_gather(shape, dtype, even(elements)),
            _ => Job::broadcast(shape, dtype, elements, rank / 2),
        };
        // The small form visits every rank in one stage.
        let form = if form == Form::Small && servers as u32 > 1000 { Form::Serial } else { form };
        let job = job.with_form(form).with_scratch_cap(cap).with_alignment(1 << alignment);
        if let Ok(schedule) = job.lower() {
            prop_assert!(schedule.scratch_bytes() <= cap);
            for step in schedule.rank(rank).unwrap().stage(pick.1 % schedule.stage_count().max(1)).take(20) {
                if let shardwright_det_pipeline::lowered::Action::Combine { target, .. } = step.action {
                    prop_assert!(target.bytes().end <= schedule.scratch_bytes());
                }
            }
        }
        if let Ok(schedule) = job.schedule(Access::ScratchOnly) {
            let steps = schedule.rank(rank).unwrap();
            steps.stage(pick.1 % schedule.stage_count().max(1)).take(20).for_each(drop);
            prop_assert_eq!(steps.stage(schedule.stage_count()).count(), 0);
        }
    }
}
