//! What each chip can add and move, and what happens where it cannot.

use std::ffi::CStr;

use hccl_sys::schedule::{Buffers, Error};
use shardwright_det_pipeline::{DType, Form, Job, Op, Reduction, Shape};

use crate::harness::{StandIn, bytes, execute};

/// Checks that all ranks refuse, and queue no more than making their communicator does.
#[track_caller]
fn assert_refused(stand_in: &StandIn, switch: &CStr, reduction: Reduction, cause: &str) {
    let queued = || {
        let report = stand_in.clean();
        [
            "HcclBatchSendRecv",
            "HcclAlltoAllV",
            "aclrtMemcpyAsync",
            "aclrtRecordEvent",
        ]
        .map(|call| report.count(call))
    };
    stand_in.set(switch, 1);
    stand_in.ranks(3, |_, _| Ok(()));
    let by_creation = queued();
    // One element leaves some ranks nothing to add, and they must refuse too.
    let schedule = Job::all_reduce(Shape::new(1, 3).unwrap(), reduction, 1)
        .with_form(Form::Serial)
        .lower()
        .unwrap();
    stand_in.set(switch, 1);
    stand_in.ranks(3, |device, mut world| {
        let error = execute(device, &mut world, &schedule, &[0; 8], None).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        Ok(())
    });
    assert_eq!(queued(), by_creation);
}

#[test]
fn what_the_device_cannot_do_is_refused_before_anything_is_queued() {
    let stand_in = StandIn::new();
    let (sum, of) = (Reduction::sum, |dtype, op| {
        Reduction::new(dtype, op).unwrap()
    });
    for (switch, reduction, cause) in [
        (c"seed", sum(DType::F64), "cannot add f64"),
        (
            c"seed",
            of(DType::I64, Op::Max),
            "cannot take the max of i64",
        ),
        (
            c"seed",
            of(DType::F32, Op::Mean),
            "cannot finish a mean of f32",
        ),
        (
            c"seed",
            sum(DType::F16).accumulate_in_f32().unwrap(),
            "cannot widen f16 to f32",
        ),
        (
            c"saturation",
            sum(DType::Bf16),
            "cannot add bf16 in saturation mode",
        ),
        (
            c"first generation",
            sum(DType::F32),
            "cannot add f32 in saturation mode",
        ),
        (c"first generation", sum(DType::I32), "cannot add i32"),
        (c"310P", sum(DType::F32), "Ascend310P3 has no batches"),
    ] {
        assert_refused(&stand_in, switch, reduction, cause);
    }
    let old = StandIn::with(&["libacl_rt.so"], Some("aclrtReduceAsync"));
    assert_refused(&old, c"seed", sum(DType::F32), "cannot add f32");
}

#[test]
fn the_one_call_form_keeps_infinities_on_a_device_that_saturates() {
    let stand_in = StandIn::new();
    let (largest, infinity) = (0x7f7f_u16, 0x7f80_u16);
    // The first 910 also takes no bf16 in a batch.
    for (switch, expected) in [
        (c"saturation", infinity),
        (c"first generation", infinity),
        (c"hidden saturation", largest),
    ] {
        stand_in.set(switch, 1);
        stand_in.ranks(2, |device, mut world| {
            let mut buffer = device.upload(&bytes(&[largest; 5]))?;
            let (shape, sum) = (Shape::new(1, 2).unwrap(), Reduction::sum(DType::Bf16));
            world.all_reduce_canonical(&mut buffer, shape, sum, &device.stream()?)?;
            assert_eq!(buffer.to_vec()?, bytes(&[expected; 5]), "{switch:?}");
            Ok(())
        });
        stand_in.clean();
    }
}

#[test]
fn an_addition_of_more_than_4_gib_is_split() {
    const BYTES: u64 = 10 << 30;
    let stand_in = StandIn::new();
    let job = Job::all_reduce(
        Shape::new(1, 2).unwrap(),
        Reduction::sum(DType::F32),
        BYTES / 4,
    );
    let schedule = job
        .with_form(Form::Serial)
        .with_in_place(true)
        .lower()
        .unwrap();
    stand_in.set(c"hollow memory", 1);
    stand_in.ranks(2, |device, mut world| -> Result<(), Error> {
        let (output, scratch) = (
            &mut device.allocate(BYTES)?,
            &mut device.allocate(schedule.scratch_bytes())?,
        );
        let stream = device.stream()?;
        world.execute(
            &schedule,
            Buffers {
                inputs: &[],
                output,
                scratch,
            },
            &stream,
        )?;
        world.confirm(&stream)
    });
    // Each rank adds 5 GiB, in three calls.
    let report = stand_in.clean();
    assert_eq!(
        (
            report.count("bytes added"),
            report.count("aclrtReduceAsync")
        ),
        (BYTES, 6)
    );
}
