//! Every call of a whole program fails in turn.

use std::collections::BTreeSet;

use hccl_sys::schedule::{
    Buffers, Communicator, Config, Device, Error, HostKernels, Kernel, Kernels, Launch,
};
use shardwright_comm_groups::{Mesh, Plan};
use shardwright_det_pipeline::{DType, Form, Job, Op, Reduction, Shape};
use shardwright_det_runtime::oracle;

use crate::harness::{StandIn, bytes, execute, values};

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[test]
fn a_failure_of_any_call_leaks_nothing_and_hangs_no_one() {
    let (stand_in, mut failed) = (StandIn::new(), BTreeSet::new());
    let mean = Reduction::new(DType::F32, Op::Mean).unwrap();
    let schedule = Job::all_reduce(Shape::new(1, 2).unwrap(), mean, 16)
        .with_form(Form::Serial)
        .with_streams(2)
        .lower()
        .unwrap();
    let plan = Plan::for_mesh(&Mesh::new(&[("dp", 2), ("tp", 2)]).unwrap()).unwrap();
    let root = Device::open(&stand_in.library, 0)
        .unwrap()
        .root_info()
        .unwrap();
    for calls_before in 0.. {
        let results = stand_in.threads(4, |rank| -> Result<Vec<u8>, Failure> {
            if rank == 1 {
                stand_in.set(c"fail after", calls_before);
            }
            let device = Device::open(&stand_in.library, rank)?;
            let mut groups = plan.realize(Communicator::from_root_info(
                &device,
                &root,
                rank,
                4,
                &Config::default(),
            )?)?;
            Ok(execute(
                &device,
                groups.get("dp")?,
                &schedule,
                &bytes(&values(rank, 16)),
                Some(HostKernels::Fallback),
            )?)
        });
        // A wait that could never end would be a violation.
        let injected = stand_in
            .clean()
            .counts
            .into_keys()
            .find_map(|key| Some(key.strip_prefix("failed ")?.to_owned()));
        for (rank, result) in (0..).zip(&results) {
            match result {
                Ok(found) => assert_eq!(
                    *found,
                    bytes(
                        &oracle::reduce(
                            &[values(rank % 2, 16), values(rank % 2 + 2, 16)],
                            Op::Mean,
                            1
                        )
                        .unwrap()
                    )
                ),
                Err(error) if rank == 1 => assert!(
                    error.to_string().starts_with(injected.as_deref().unwrap()),
                    "{error}"
                ),
                Err(error) => assert!(error.to_string().to_lowercase().contains("time"), "{error}"),
            }
        }
        let Some(function) = injected else {
            assert!(results.iter().all(Result::is_ok));
            break;
        };
        failed.insert(function);
    }
    for function in [
        "aclInit",
        "HcclCreateSubCommConfig",
        "HcclBatchSendRecv",
        "aclrtReduceAsync",
        "aclrtStreamWaitEvent",
        "aclrtFree",
        "HcclCommDestroy",
    ] {
        assert!(
            failed.contains(function),
            "{function} is not among {failed:?}"
        );
    }
}

#[test]
fn a_buffer_that_a_late_peer_may_write_to_is_neither_read_nor_reused_nor_freed() {
    let stand_in = StandIn::new();
    let has_given_up = std::sync::Barrier::new(2);
    stand_in.ranks(2, |device, mut world| {
        if world.rank() == 1 {
            has_given_up.wait();
            let stream = device.stream()?;
            world.send(&device.upload(&[1; 8])?, 0, &stream)?;
            world.send(&device.upload(&[2; 8])?, 0, &stream)?;
            stream.synchronize()?;
            has_given_up.wait();
            return Ok(());
        }
        device.set_timeout(std::time::Duration::from_millis(1));
        let (mut kept, mut dropped, stream) =
            (device.allocate(8)?, device.allocate(8)?, device.stream()?);
        world.receive(&mut kept, 1, &stream)?;
        world.receive(&mut dropped, 1, &stream)?;
        drop((stream, dropped));
        let outcomes = (
            kept.to_vec(),
            kept.write(&[7; 8]),
            world.barrier(&device.stream()?),
        );
        // The peer's sends arrive now, through the stream of our communicator.
        has_given_up.wait();
        has_given_up.wait();
        assert!(
            matches!(outcomes, (Err(_), Err(Error::Invalid { .. }), Err(_))),
            "{outcomes:?}"
        );
        drop(world);
        kept.write(&[7; 8])?;
        assert_eq!(kept.to_vec()?, [7; 8]);
        Ok(())
    });
    stand_in.clean();
}

#[test]
fn a_failed_addition_on_a_helper_stream_fails_every_rank() {
    let stand_in = StandIn::new();
    let sum_on_all = || {
        stand_in.ranks(4, |device, mut world| {
            let mut buffer = device.upload(&bytes(&values(world.rank(), 1 << 16)))?;
            let (shape, sum) = (Shape::new(2, 2).unwrap(), Reduction::sum(DType::F32));
            Ok(world
                .all_reduce_canonical(&mut buffer, shape, sum, &device.stream()?)
                .is_ok())
        })
    };
    assert_eq!(sum_on_all(), [true; 4]);
    let additions = stand_in.clean().count("additions of device 0");
    assert!(additions > 1);
    for addition in 1..=additions {
        stand_in.set(c"fail addition", addition);
        assert_eq!(sum_on_all(), [false; 4], "addition {addition}");
        stand_in.clean();
    }
}

#[test]
fn a_write_is_not_undone_by_an_earlier_stream_when_a_later_one_has_failed() {
    struct Failing;
    impl Kernels for Failing {
        fn takes(&self, _: Kernel, _: Reduction, _: bool) -> bool {
            true
        }
        fn launch(&mut self, _: &Launch<'_>) -> Result<(), Error> {
            Err(Error::Kernel("no".into()))
        }
    }
    let stand_in = StandIn::new();
    let job = Job::all_reduce(Shape::new(1, 1).unwrap(), Reduction::sum(DType::I8), 4);
    let schedule = job.with_in_place(true).lower().unwrap();
    stand_in.ranks(1, |device, mut world| {
        let (earlier, later) = (device.stream()?, device.stream()?);
        let (input, mut output) = (device.upload(&[1; 4])?, device.upload(&[0; 4])?);
        world.all_reduce_vendor_order(&input, &mut output, DType::I8, Op::Sum, &earlier)?;
        let scratch = &mut device.allocate(schedule.scratch_bytes())?;
        let buffers = Buffers {
            inputs: &[],
            output: &mut output,
            scratch,
        };
        assert!(
            world
                .execute_with(&schedule, buffers, &later, &mut Failing)
                .is_err()
        );
        drop(later);
        output.write(&[7; 4])?;
        earlier.synchronize()?;
        assert_eq!(output.to_vec()?, [7; 4]);
        Ok(())
    });
    stand_in.clean();
}
