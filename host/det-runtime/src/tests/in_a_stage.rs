//! A rank that panics or stalls while others hold the addresses of its buffers, and it of theirs.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::BEFORE_STAGE;
use crate::{Communicator, Error, Op, Options, Shape};

const LEN: usize = 1 << 16;

fn two_threads(options: &Options) -> [Communicator; 2] {
    Communicator::threads(Shape::new(1, 2).unwrap(), options)
        .unwrap()
        .try_into()
        .unwrap()
}

#[test]
fn a_panic_frees_no_buffer_that_another_thread_is_using() {
    let [mut steady, mut doomed] = two_threads(&Options::default());
    let (is_working, has_started) = channel();
    let (has_freed, was_freed) = channel::<()>();
    let (verdict, waited) = channel();
    let doomed = std::thread::spawn(move || {
        // Locals are dropped last to first, so this reports once the buffer is gone.
        let _report = has_freed;
        let mut buffer = vec![1.0f32; LEN];
        BEFORE_STAGE.set(Some(Box::new(move || {
            has_started.recv().unwrap();
            std::panic::resume_unwind(Box::new("in a kernel"));
        })));
        doomed.all_reduce(&mut buffer, Op::Sum)
    });
    BEFORE_STAGE.set(Some(Box::new(move || {
        is_working.send(()).unwrap();
        // If the buffer is freed meanwhile, the stage goes on to use it, which a sanitizer sees.
        verdict
            .send(was_freed.recv_timeout(Duration::from_millis(300)))
            .unwrap();
    })));
    let error = steady
        .all_reduce(&mut vec![1.0f32; LEN], Op::Sum)
        .unwrap_err();
    assert!(matches!(error, Error::Gone { rank: 1, .. }), "{error}");
    assert!(doomed.join().is_err());
    assert_eq!(waited.recv().unwrap(), Err(RecvTimeoutError::Timeout));
}

#[test]
fn a_thread_that_times_out_keeps_its_buffer_until_the_slow_one_is_done_with_it() {
    let [mut quick, mut slow] =
        two_threads(&Options::default().with_timeout(Duration::from_millis(300)));
    let slow = std::thread::spawn(move || {
        BEFORE_STAGE.set(Some(Box::new(|| {
            std::thread::sleep(Duration::from_secs(1))
        })));
        slow.all_reduce(&mut vec![1.0f32; LEN], Op::Sum)
    });
    let mut buffer = vec![1.0f32; LEN];
    assert!(matches!(
        quick.all_reduce(&mut buffer, Op::Sum),
        Err(Error::Timeout { rank: 1, .. })
    ));
    buffer.fill(0.0);
    assert!(matches!(
        slow.join().unwrap(),
        Err(Error::Timeout { rank: 1, .. })
    ));
    assert!(buffer == [0.0; LEN]);
}

/// The slow rank of a job on shared memory goes on with its stage only after the quick one has
/// given up and taken new memory.
#[test]
fn a_process_that_wakes_after_a_timeout_writes_to_nothing_that_is_in_use() {
    for (is_registered, is_kept) in [(true, true), (true, false), (false, true)] {
        let job = format!(
            "late writer {} {is_registered} {is_kept}",
            std::process::id()
        );
        let join = |rank, seconds| {
            let options = Options::default().with_timeout(Duration::from_secs(seconds));
            let world =
                Communicator::shared_memory(&job, rank, Shape::new(1, 2).unwrap(), &options)
                    .unwrap();
            let mut registered = world.allocate::<u32>(LEN).unwrap();
            registered.fill(7);
            (world, registered)
        };
        let sum = |world: &mut Communicator, registered: &mut [u32]| match is_registered {
            true => world.all_reduce(registered, Op::Sum),
            false => world.all_reduce(&mut vec![7u32; LEN], Op::Sum),
        };
        let (wake, is_woken) = channel();
        std::thread::scope(|scope| {
            let slow = scope.spawn(|| {
                let (mut world, mut registered) = join(1, 60);
                BEFORE_STAGE.set(Some(Box::new(move || is_woken.recv().unwrap())));
                sum(&mut world, &mut registered)
            });
            let (mut world, mut registered) = join(0, 2);
            let mut alone = world.subgroup(&[0]).unwrap();
            let next_scratch = |alone: &Communicator| {
                let scratch = alone.group().machine().take_scratch().unwrap();
                alone.group().machine().return_scratch(scratch.clone());
                scratch.handle
            };
            let exposed = next_scratch(&alone);
            assert!(matches!(
                sum(&mut world, &mut registered),
                Err(Error::Timeout { rank: 1, .. })
            ));
            registered.fill(0);
            drop(world);
            assert_ne!(next_scratch(&alone), exposed);
            let mut fresh = Vec::from_iter(Some(registered).filter(|_| is_kept));
            fresh.push(alone.allocate(LEN).unwrap());
            wake.send(()).unwrap();
            assert!(matches!(
                slow.join().unwrap(),
                Err(Error::Timeout { rank: 1, .. })
            ));
            assert!(fresh.iter().all(|buffer| **buffer == [0; LEN]));
            fresh[0][1] = 5;
            alone.all_reduce(&mut fresh[0], Op::Sum).unwrap();
            assert_eq!(fresh[0][..3], [0, 5, 0]);
        });
    }
}
