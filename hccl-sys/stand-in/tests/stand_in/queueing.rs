//! How exchanges reach HCCL: batches in lockstep, its own collectives, and links.

use std::ptr::null_mut;

use hccl_sys::schedule::{Communicator, Device, Error, Queueing};
use hccl_sys::*;
use shardwright_det_pipeline::lowered::{Action, Direction};
use shardwright_det_pipeline::{
    Buffer, DType, Form, Job, LeafRun, Lowered, Op, Partition, Reduction, Region, Shape,
};
use shardwright_det_runtime::oracle;

use crate::harness::{StandIn, bytes, execute, values};

/// Whether all ranks get the oracle's bits. `late_rank` comes to the call long after the others.
fn ends_right(
    stand_in: &StandIn,
    job: Job<'_>,
    queueing: Queueing,
    late_rank: Option<u32>,
) -> bool {
    let (ranks, schedule) = (job.shape().ranks(), job.lower().unwrap());
    let leaves: Vec<_> = (0..ranks)
        .map(|rank| values(rank, job.elements()))
        .collect();
    let expected = bytes(&oracle::reduce(&leaves, Op::Sum, 1).unwrap());
    let outputs = stand_in.ranks(ranks, |device, mut world| {
        if late_rank == Some(world.rank()) {
            stand_in.set(c"be late", 1);
        }
        world.set_queueing(queueing);
        let leaf = bytes(&leaves[world.rank() as usize]);
        Ok(execute(device, &mut world, &schedule, &leaf, None).ok())
    });
    outputs
        .iter()
        .all(|output| output.as_ref() == Some(&expected))
}

fn sum(shape: Shape<'_>, elements: u64) -> Job<'_> {
    Job::all_reduce(shape, Reduction::sum(DType::F32), elements).with_form(Form::Pipelined)
}

#[test]
fn the_verifier_says_exactly_which_queueings_end_in_lockstep() {
    let (stand_in, mut deadlocks) = (StandIn::new(), Vec::new());
    for ends in [&[2, 4][..], &[4], &[3, 6], &[3, 6, 9], &[1, 4, 6]] {
        let job = sum(Shape::from_ends(ends).unwrap(), 180);
        for &queueing in Queueing::ALL {
            assert!(
                ends_right(&stand_in, job, queueing, None),
                "{ends:?} without retry"
            );
            stand_in.clean();
            stand_in.set(c"lockstep", 1);
            let has_ended = ends_right(&stand_in, job, queueing, None);
            stand_in.clean();
            let is_proven = job
                .lower()
                .unwrap()
                .list()
                .verify_lockstep(queueing)
                .is_ok();
            assert_eq!(has_ended, is_proven, "{ends:?}, {queueing:?}");
            deadlocks.extend((!has_ended).then_some(queueing));
        }
    }
    assert!(
        deadlocks.len() > 1
            && deadlocks
                .iter()
                .all(|&queueing| queueing == Queueing::OneBatch)
    );
}

#[test]
fn servers_and_rails_use_the_librarys_collectives_and_never_its_additions() {
    let stand_in = StandIn::new();
    let job = sum(Shape::new(3, 4).unwrap(), 96).with_form(Form::Serial);
    assert!(ends_right(&stand_in, job, Queueing::Collectives, None));
    let report = stand_in.clean();
    // Each of the 12 ranks is in a server and a rail, and scatters and gathers in both.
    assert_eq!(report.count("HcclCreateSubCommConfig"), 24);
    assert!(
        report.count("HcclAllGather") >= 12
            && report.count("HcclAlltoAllV") + report.count("HcclAllGather") >= 48
    );
    assert_eq!(
        report.count("HcclAllReduce") + report.count("HcclReduceScatter"),
        0
    );
}

#[test]
fn a_rank_may_come_to_its_first_call_later_than_a_link_would_wait() {
    let stand_in = StandIn::new();
    for &queueing in Queueing::ALL {
        assert!(
            ends_right(
                &stand_in,
                sum(Shape::new(2, 3).unwrap(), 60),
                queueing,
                Some(4)
            ),
            "{queueing:?}"
        );
        stand_in.clean();
    }
}

#[test]
fn so_may_one_of_a_job_too_large_to_link_every_pair() {
    let stand_in = StandIn::new();
    let job = sum(Shape::from_ends(&[14, 28, 42, 56, 65]).unwrap(), 200).with_form(Form::Serial);
    assert!(ends_right(&stand_in, job, Queueing::ByDistance, Some(60)));
    stand_in.clean();
}

/// Runs a schedule of f32 with each exchange as one `HcclAlltoAllV`, whatever lies between its receives. The steps
/// run in order on one stream, but the copies of an all-to-all's own block come first, as they may on a helper stream.
fn execute_ignoring_gaps(
    device: &Device,
    world: &Communicator,
    schedule: &Lowered<'_>,
    data: &[u8],
) -> Result<Vec<u8>, Error> {
    let steps = schedule.rank(world.rank()).unwrap();
    let sizes = steps.buffer_sizes();
    let (inputs, output) = (device.upload(data)?, device.allocate(sizes.output_bytes)?);
    let (scratch, stream) = (device.allocate(sizes.scratch_bytes)?, device.stream()?);
    let (library, lane) = (device.library(), stream.as_raw());
    let address = |region: Region| {
        let (buffer, skipped) = match region.buffer {
            Buffer::Input(part) => (&inputs, u64::from(part) * sizes.input_bytes),
            Buffer::Output => (&output, 0),
            Buffer::Scratch => (&scratch, 0),
        };
        buffer
            .as_raw()
            .wrapping_byte_add((skipped + region.bytes().start) as usize)
    };
    for stage in 0..schedule.stage_count() {
        let mut actions: Vec<_> = steps.stage(stage).map(|step| step.action).collect();
        if !schedule.job().collective().reduces() {
            actions.reverse();
        }
        for action in actions {
            // SAFETY: the stand-in checks device addresses and handles, and each list has an entry for each rank.
            let status = unsafe {
                match action {
                    Action::Exchange(batch) => {
                        let [from, to] = [Direction::Send, Direction::Receive].map(|direction| {
                            let transfers = || {
                                batch
                                    .transfers()
                                    .filter(|transfer| transfer.direction == direction)
                            };
                            let base = transfers()
                                .map(|transfer| address(transfer.region))
                                .min()
                                .unwrap();
                            let mut counts = vec![0u64; world.ranks() as usize];
                            let mut offsets = counts.clone();
                            for transfer in transfers() {
                                counts[transfer.peer as usize] = transfer.region.size();
                                offsets[transfer.peer as usize] =
                                    (address(transfer.region).addr() - base.addr()) as u64;
                            }
                            (base, counts, offsets)
                        });
                        let (byte, list) = (HCCL_DATA_TYPE_INT8, |numbers: &[u64]| {
                            numbers.as_ptr().cast()
                        });
                        library
                            .HcclAlltoAllV(
                                from.0,
                                list(&from.1),
                                list(&from.2),
                                byte,
                                to.0,
                                list(&to.1),
                                list(&to.2),
                                byte,
                                world.as_raw(),
                                lane,
                            )?
                            .0
                    }
                    Action::Combine { source, target } => library.aclrtReduceAsync(
                        address(target),
                        address(source),
                        source.size(),
                        ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM,
                        ACL_FLOAT,
                        lane,
                        null_mut(),
                    )?,
                    Action::Copy { source, target }
                    | Action::Convert { source, target }
                    | Action::Finish { source, target, .. } => {
                        let size = source.size() as usize;
                        library.aclrtMemcpyAsync(
                            address(target),
                            size,
                            address(source),
                            size,
                            ACL_MEMCPY_DEVICE_TO_DEVICE,
                            lane,
                        )?
                    }
                }
            };
            assert_eq!(status, 0);
        }
    }
    stream.synchronize()?;
    output.to_vec()
}

/// Which ranks get what is `expected` of them: first with gaps ignored, and then from the executor.
fn right_ranks(
    job: Job<'_>,
    data: impl Fn(u32) -> Vec<f32> + Sync,
    expected: impl Fn(u32) -> Vec<f32> + Sync,
) -> (Vec<bool>, Vec<bool>) {
    let (stand_in, schedule) = (StandIn::new(), job.lower().unwrap());
    let verdicts = stand_in.ranks(job.shape().ranks(), |device, mut world| {
        let (data, expected) = (bytes(&data(world.rank())), bytes(&expected(world.rank())));
        let careless = execute_ignoring_gaps(device, &world, &schedule, &data)?;
        let ours = execute(device, &mut world, &schedule, &data, None)?;
        Ok((careless == expected, ours == expected))
    });
    stand_in.clean();
    verdicts.into_iter().unzip()
}

#[test]
fn partial_sums_between_the_receives_of_an_exchange_survive_it() {
    let leaves = Partition::even(24, 4).unwrap();
    let all: Vec<_> = (0..24).map(|leaf| values(leaf, 1024)).collect();
    let sum_of = |run: std::ops::Range<u64>| {
        oracle::reduce(&all[run.start as usize..run.end as usize], Op::Sum, 1).unwrap()
    };
    let partial_sums = |rank| {
        LeafRun::new(leaves.range(rank), 24)
            .unwrap()
            .subtrees()
            .flat_map(sum_of)
            .collect()
    };
    let job = Job::all_reduce(Shape::new(4, 1).unwrap(), Reduction::sum(DType::F32), 1024)
        .with_leaves(leaves);
    assert_eq!(
        right_ranks(job, partial_sums, |_| sum_of(0..24)),
        (vec![false; 4], vec![true; 4])
    );
}

#[test]
fn so_does_the_own_block_of_an_all_to_all() {
    let job = Job::all_to_all(
        Shape::new(4, 1).unwrap(),
        DType::F32,
        Partition::even(32, 4).unwrap(),
    );
    let from_each = |rank: u32| {
        (0..4)
            .flat_map(|from| values(from, 32)[8 * rank as usize..][..8].to_vec())
            .collect()
    };
    assert_eq!(
        right_ranks(job, |rank| values(rank, 32), from_each),
        (vec![true, false, false, true], vec![true; 4])
    );
}
