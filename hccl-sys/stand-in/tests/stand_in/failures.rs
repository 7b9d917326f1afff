//! Every call of a whole program fails in turn.

use std::collections::BTreeSet;

use hccl_sys::schedule::{Communicator, Config, Device, HostKernels};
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
fn abandoned_work_is_never_read_as_a_result() {
    let stand_in = StandIn::new();
    stand_in.ranks(2, |device, mut world| {
        if world.rank() == 0 {
            let mut buffer = device.allocate(8)?;
            world.receive(&mut buffer, 1, &device.stream()?)?;
            assert!(buffer.to_vec().is_err() && world.barrier(&device.stream()?).is_err());
            buffer.write(&[7; 8])?;
            assert_eq!(buffer.to_vec()?, [7; 8]);
        }
        Ok(())
    });
    stand_in.clean();
}
