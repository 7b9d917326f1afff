//! How exchanges reach HCCL: batches in lockstep, its own collectives, and links.

use hccl_sys::schedule::Queueing;
use shardwright_det_pipeline::{DType, Form, Job, Op, Reduction, Shape};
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
