//! Bad arguments, failing calls, timeouts and aborts.

use std::ffi::{c_int, c_long, c_void};
use std::ptr::null_mut;
use std::sync::Barrier;
use std::time::Duration;

use shardwright_nccl::{
    Buffers, Communicator, DType, Error, Job, Partition, Reduction, Shape, Span, UniqueId,
};

use crate::bits::span;
use crate::harness::{
    PATIENT, SUM, calls, fail_after, function, new_device, on_devices, on_ranks, sum,
};

const BRIEF: Duration = Duration::from_millis(30);

#[test]
fn bad_arguments_queue_nothing_and_leave_the_communicator_working() {
    on_ranks(2, |world, stream| {
        let memory = stream.alloc_zeros::<u8>(64).unwrap();
        let at = |offset, bytes| Span {
            address: span(&memory).address + offset,
            bytes,
        };
        let job = |ranks| {
            Job::all_reduce(Shape::new(1, ranks).unwrap(), SUM, 2)
                .lower()
                .unwrap()
        };
        let execute = |ranks, inputs: &[Span], output, scratch| {
            let buffers = Buffers {
                inputs,
                output,
                scratch,
            };
            // SAFETY: all spans lie in `memory`, and every one of these calls is refused.
            unsafe { world.execute(&job(ranks), buffers, &stream) }
        };
        let (input, output, scratch) = (at(0, 8), at(8, 8), at(16, 48));
        let floats = stream.alloc_zeros::<f32>(2).unwrap();
        let mut result = stream.alloc_zeros::<f32>(2).unwrap();
        let result = &mut result.as_view_mut();
        let elsewhere = new_device().default_stream();
        let distant = elsewhere.alloc_zeros::<f32>(2).unwrap();
        let four = Partition::even(4, 2).unwrap();
        for (refused, cause) in [
            (execute(3, &[input], output, scratch), "is for 3 ranks"),
            (execute(2, &[], output, scratch), "0 inputs are given"),
            (
                execute(2, &[input], at(8, 4), scratch),
                "the output buffer has 4 bytes",
            ),
            (
                execute(2, &[input], output, at(16, 1)),
                "the scratch buffer has 1 bytes",
            ),
            (execute(2, &[input], input, scratch), "the buffers overlap"),
            (
                execute(2, &[input], at(9, 8), at(20, 44)),
                "not aligned to 4 bytes",
            ),
            (
                world.all_reduce(
                    &floats.as_view(),
                    result,
                    Reduction::sum(DType::I32),
                    &stream,
                ),
                "holds f32",
            ),
            (
                world.all_reduce(&floats.as_view(), result, SUM, &elsewhere),
                "the stream belongs to",
            ),
            (
                world.all_reduce(&distant.as_view(), result, SUM, &stream),
                "the slice belongs to",
            ),
            (
                world.all_reduce_leaves(four, &[floats.as_view()], result, SUM, &stream),
                "must give 2 leaves",
            ),
        ] {
            let error = refused.unwrap_err();
            assert!(
                matches!(error, Error::Invalid { .. } | Error::Job(_)),
                "{error}"
            );
            assert!(error.to_string().contains(cause), "{error}");
        }
        // cudarc frees on the default stream of whichever context is current.
        elsewhere.context().bind_to_thread().unwrap();
        drop(distant);
        assert_eq!([c"ncclGroupStart", c"cuLaunchKernel"].map(calls), [0, 0]);
        assert_eq!(sum(&world, 2, &stream, PATIENT).unwrap(), 4);
    });
}

#[test]
fn joining_ends_if_a_rank_never_comes() {
    on_devices(1, |_, context, id| {
        let absent = Communicator::join(&context, id, 2, 2, BRIEF);
        assert!(matches!(absent, Err(Error::Invalid { .. })));
        let alone = Communicator::join(&context, id, 0, 2, BRIEF);
        assert!(matches!(alone, Err(Error::Timeout { timeout: BRIEF, .. })));
        assert_eq!(calls(c"ncclCommAbort"), 1);
    });
}

#[test]
fn a_wait_that_times_out_aborts_and_frees_the_stream() {
    let done = Barrier::new(2);
    on_ranks(2, |world, stream| {
        sum(&world, 1, &stream, PATIENT).unwrap();
        done.wait();
        if world.rank() == 0 {
            assert!(matches!(
                sum(&world, 1, &stream, BRIEF),
                Err(Error::Timeout { .. })
            ));
            stream.synchronize().unwrap();
            // The stream is idle, and what it computed is still wrong.
            assert!(matches!(world.wait(&stream, None), Err(Error::Aborted)));
            assert!(matches!(
                sum(&world, 1, &stream, PATIENT),
                Err(Error::Aborted)
            ));
        }
        done.wait();
        world.abort();
        drop(world);
        assert_eq!([c"ncclCommAbort", c"ncclCommDestroy"].map(calls), [1, 0]);
    });
}

#[test]
fn another_thread_ends_a_wait_for_ever_and_a_first_connection() {
    for is_connected in [false, true] {
        let done = Barrier::new(2);
        on_ranks(2, |world, stream| {
            if is_connected {
                sum(&world, 1, &stream, PATIENT).unwrap();
            }
            done.wait();
            if world.rank() == 0 {
                std::thread::scope(|scope| {
                    let waiting = scope.spawn(|| sum(&world, 1, &stream, Duration::MAX));
                    std::thread::sleep(BRIEF);
                    world.abort();
                    assert!(matches!(waiting.join().unwrap(), Err(Error::Aborted)));
                });
            }
            done.wait();
            world.abort();
        });
    }
}

#[test]
fn each_call_of_a_sum_fails_in_turn_and_no_rank_takes_a_wrong_result() {
    let fails_at = |call| {
        let done = Barrier::new(3);
        let has_failed = on_ranks(3, |world, stream| {
            sum(&world, 1, &stream, PATIENT).unwrap();
            let input = stream.clone_htod(&[1f32]).unwrap();
            let mut output = stream.alloc_zeros::<f32>(1).unwrap();
            done.wait();
            fail_after(if world.rank() == 1 { call } else { -1 });
            let queued =
                world.all_reduce(&input.as_view(), &mut output.as_view_mut(), SUM, &stream);
            let has_failed = fail_after(-1) && world.rank() == 1;
            assert_eq!(queued.is_err(), has_failed);
            assert_eq!(calls(c"ncclCommAbort"), c_long::from(has_failed));
            done.wait();
            if world.wait(&stream, Some(BRIEF)).is_ok() {
                assert_eq!(stream.clone_dtoh(&output).unwrap(), [3.0]);
            }
            done.wait();
            world.abort();
            has_failed
        });
        has_failed[1]
    };
    // The scratch, the group's two ends, its four transfers, and the kernel.
    assert_eq!((0..).take_while(|&call| fails_at(call)).count(), 8);
}

#[test]
fn dropping_waits_for_the_work_that_is_queued() {
    on_ranks(3, |world, stream| {
        let input = stream.clone_htod(&[1f32]).unwrap();
        let mut output = stream.alloc_zeros::<f32>(1).unwrap();
        world
            .all_reduce(&input.as_view(), &mut output.as_view_mut(), SUM, &stream)
            .unwrap();
        drop(world);
        assert_eq!(stream.clone_dtoh(&output).unwrap(), [3.0]);
        assert_eq!([c"ncclCommAbort", c"ncclCommDestroy"].map(calls), [0, 1]);
    });
}

#[test]
fn a_borrowed_communicator_reports_failures_and_is_left_to_its_owner() {
    type Init =
        unsafe extern "C" fn(*mut *mut c_void, c_int, UniqueId, c_int, *mut c_void) -> c_int;
    on_devices(3, |rank, context, id| {
        let mut raw = null_mut();
        // SAFETY: that is its type. With no configuration, it makes a blocking communicator, as frameworks do.
        unsafe {
            function::<Init>("ncclCommInitRankConfig")(&mut raw, 3, id, rank as c_int, null_mut())
        };
        // SAFETY: it is live and of this device, and has no work left when it is broken below.
        let world = unsafe { Communicator::borrow_raw(&context, raw, PATIENT) }.unwrap();
        assert_eq!((world.rank(), world.ranks()), (rank, 3));
        let stream = context.default_stream();
        assert_eq!(sum(&world, rank, &stream, PATIENT).unwrap(), 3);
        // SAFETY: that is its type, and the communicator is live.
        unsafe { function::<unsafe extern "C" fn(*mut c_void)>("StandInBreak")(raw) };
        assert!(matches!(
            world.wait(&stream, None),
            Err(Error::Nccl { code: 2, .. })
        ));
        drop(world);
        assert_eq!([c"ncclCommAbort", c"ncclCommDestroy"].map(calls), [0, 0]);
    });
}
