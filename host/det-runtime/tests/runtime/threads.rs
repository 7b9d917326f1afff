//! The thread back end.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use shardwright_det_runtime::{Communicator, Error, Op, Options, Shape, Simd, oracle};

use crate::{Test, suite};

pub const TESTS: &[Test] = &[
    ("the_suite", the_suite),
    (
        "the_suite_on_portable_kernels",
        the_suite_on_portable_kernels,
    ),
    (
        "all_reduce_equals_the_oracle_on_every_shape_to_5_by_9",
        every_shape,
    ),
    (
        "every_pair_of_different_calls_is_refused_on_both_sides",
        pairs,
    ),
    (
        "one_odd_call_among_three_is_refused_on_all",
        pairs_among_three,
    ),
    ("sequences_of_calls_never_mix", sequences),
    (
        "one_thread_can_cut_the_subgroups_of_all_ranks",
        subgroups_on_one_thread,
    ),
    (
        "a_timeout_follows_waits_through_other_groups",
        a_chain_through_groups,
    ),
    ("every_kind_of_wait_can_be_interrupted", interruptions),
    (
        "work_whose_handle_is_forgotten_still_ends_well",
        forgotten_handles,
    ),
    ("a_rank_that_leaves_is_named_at_once", a_rank_that_leaves),
    (
        "a_late_rank_finds_the_job_failed_and_touches_nothing",
        a_late_rank,
    ),
    ("impossible_settings_are_errors", impossible_settings),
];

pub fn on_threads<R: Send>(
    shape: Shape<'_>,
    options: Options,
    work: impl Fn(&mut Communicator) -> R + Sync,
) -> Vec<R> {
    Communicator::on_threads(shape, &options, |mut world| work(&mut world)).unwrap()
}

fn the_suite() {
    for ends in suite::SHAPES {
        on_threads(Shape::from_ends(ends).unwrap(), suite::options(), |world| {
            suite::calls::calls_allocate_nothing_after_the_first(world);
            suite::run(world);
        });
    }
}

fn pairs() {
    on_threads(
        Shape::new(1, 2).unwrap(),
        suite::options(),
        suite::pairs::all_pairs,
    );
}

fn pairs_among_three() {
    on_threads(
        Shape::new(1, 3).unwrap(),
        suite::options(),
        suite::pairs::all_pairs,
    );
}

fn sequences() {
    on_threads(
        Shape::new(1, 2).unwrap(),
        suite::options(),
        suite::pairs::sequences,
    );
}

fn subgroups_on_one_thread() {
    let mut ranks = Communicator::threads(Shape::new(1, 2).unwrap(), &suite::options()).unwrap();
    let groups: Vec<_> = ranks
        .iter_mut()
        .map(|world| world.subgroup(&[1, 0]).unwrap())
        .collect();
    assert_eq!([groups[0].rank(), groups[1].rank()], [1, 0]);
    std::thread::scope(|scope| {
        for mut group in groups {
            scope.spawn(move || group.barrier().unwrap());
        }
    });
}

/// Rank 0 waits for rank 1, which waits in another group for rank 2, which does nothing.
fn a_chain_through_groups() {
    let all_failed = std::sync::Barrier::new(3);
    let options = Options::default().with_timeout(Duration::from_secs(3));
    let errors = on_threads(Shape::new(1, 3).unwrap(), options, |world| {
        let lists = [[0, 1], [1, 2]]
            .into_iter()
            .filter(|list| list.contains(&world.rank()));
        let mut groups: Vec<_> = lists
            .collect::<Vec<_>>()
            .iter()
            .map(|list| world.subgroup(list).unwrap())
            .collect();
        let error = (world.rank() < 2).then(|| {
            // The rank that is further from the culprit is the first to give up.
            std::thread::sleep(Duration::from_millis(500) * world.rank());
            groups
                .last_mut()
                .unwrap()
                .barrier()
                .unwrap_err()
                .to_string()
        });
        all_failed.wait();
        error.unwrap_or_default()
    });
    assert_eq!(
        errors[0],
        "rank 1 did not arrive within 3s, because of rank 2 of the whole job, which it waited for in another group"
    );
    assert_eq!(
        errors[1],
        "rank 1 did not arrive within 3s (it is rank 2 of the whole job)"
    );
}

fn interruptions() {
    let waits: [fn(Communicator) -> Result<(), Error>; 4] = [
        |mut world| world.all_reduce(&mut [0; 9000], Op::Sum),
        |mut world| world.receive(&mut [0u8], 1),
        |mut world| Ok(world.start_send(vec![0u8], 1, 0).wait().map(drop)?),
        |world| {
            Ok(world
                .into_background()?
                .start((), |world, ()| world.barrier())
                .wait()?)
        },
    ];
    for (wait, by_handle) in waits
        .into_iter()
        .flat_map(|wait| [(wait, false), (wait, true)])
    {
        let options = if by_handle {
            Options::default()
        } else {
            Options::default().with_interrupt(|| true)
        };
        let [waiting, mut idle] = Communicator::threads(Shape::new(1, 2).unwrap(), &options)
            .unwrap()
            .try_into()
            .unwrap();
        let interrupter = waiting.interrupter();
        let waiter = std::thread::spawn(move || wait(waiting));
        if by_handle {
            std::thread::sleep(Duration::from_millis(30));
            interrupter.interrupt();
        }
        assert!(matches!(waiter.join().unwrap(), Err(Error::Interrupted)));
        assert!(matches!(idle.barrier(), Err(Error::Gone { rank: 0, .. })));
    }
}

fn forgotten_handles() {
    on_threads(Shape::new(1, 2).unwrap(), suite::options(), |world| {
        let background = world.subgroup(&[0, 1]).unwrap().into_background().unwrap();
        std::mem::forget(background.start(vec![1u32; 9000], |group, buffer| {
            group.all_reduce(buffer, Op::Sum)
        }));
        std::mem::forget(world.start_send(vec![5u8; 100_000], 1 - world.rank(), 0));
        let mut received = vec![0u8; 100_000];
        world.receive(&mut received, 1 - world.rank()).unwrap();
        assert!(received == [5; 100_000]);
        background.into_inner().barrier().unwrap();
    });
}

fn the_suite_on_portable_kernels() {
    on_threads(
        Shape::new(1, 3).unwrap(),
        suite::options().with_simd(Simd::PORTABLE),
        suite::run,
    );
}

fn every_shape() {
    let config = Config {
        cases: 2,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Config::default()
    };
    for (servers, devices) in
        (1..=5).flat_map(|servers| (1..=9).map(move |devices| (servers, devices)))
    {
        let (shape, ranks) = (
            Shape::new(servers, devices).unwrap(),
            (servers * devices) as usize,
        );
        let outcome =
            TestRunner::new(config.clone()).run(&(any::<u32>(), 0..3000usize), |(seed, half)| {
                let len = 2 * half + 1;
                let leaves: Vec<Vec<f32>> = (0..ranks as u64)
                    .map(|rank| oracle::awkward_leaf(u64::from(seed) + rank, len + ranks))
                    .collect();
                let expected = oracle::reduce(&leaves, Op::Sum, devices).unwrap();
                on_threads(shape, suite::options(), |world| {
                    for len in [0, 1, ranks - 1, len] {
                        let mut buffer = leaves[world.rank() as usize][..len].to_vec();
                        world.all_reduce(&mut buffer, Op::Sum).unwrap();
                        suite::assert_bits(&buffer, &expected[..len], (servers, devices, len));
                    }
                });
                Ok(())
            });
        outcome.unwrap();
    }
}

fn a_rank_that_leaves() {
    on_threads(Shape::new(1, 3).unwrap(), Options::default(), |world| {
        for _and_ever_after in 0..if world.rank() == 1 { 0 } else { 2 } {
            assert!(matches!(
                world.all_reduce(&mut [1.0; 9000], Op::Sum),
                Err(Error::Gone { rank: 1, .. })
            ));
        }
    });
}

fn a_late_rank() {
    let options = Options::default().with_timeout(Duration::from_millis(100));
    let [mut early, mut late] = Communicator::threads(Shape::new(1, 2).unwrap(), &options)
        .unwrap()
        .try_into()
        .unwrap();
    let (mut first, mut second) = (vec![1.0f32; 9000], vec![2.0f32; 9000]);
    let error = early.all_reduce(&mut first, Op::Sum).unwrap_err();
    assert_eq!(error.to_string(), "rank 1 did not arrive within 100ms");
    // The early rank's arrival is still posted, with the address of its buffer.
    assert!(matches!(
        late.all_reduce(&mut second, Op::Sum),
        Err(Error::Timeout { rank: 1, .. })
    ));
    assert!(first == [1.0; 9000] && second == [2.0; 9000]);
}

fn impossible_settings() {
    let start = |ranks, scratch| {
        Communicator::threads(
            Shape::new(1, ranks).unwrap(),
            &Options::default().with_scratch_bytes(scratch),
        )
    };
    assert_eq!(
        start(4097, 0).unwrap_err().to_string(),
        "4097 ranks on one machine are more than 4096"
    );
    assert!(start(2, u64::MAX).is_err() && start(2, 1 << 62).is_err());
    assert!(
        start(1, 0).unwrap()[0]
            .allocate::<f64>(usize::MAX / 4)
            .is_err()
    );
    let errors = on_threads(
        Shape::new(2, 2).unwrap(),
        Options::default().with_scratch_bytes(0),
        |world| {
            world
                .all_reduce(&mut [1.0f32; 9], Op::Sum)
                .unwrap_err()
                .to_string()
        },
    );
    assert!(
        errors
            .iter()
            .all(|error| error.starts_with("a scratch of 0 bytes is too small")),
        "{errors:?}"
    );
}

// Programs may rely on these, and a change of the fields could lose them unnoticed.
const _: fn() = || {
    use std::panic::{RefUnwindSafe, UnwindSafe};
    fn has_auto_traits<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}
    has_auto_traits::<shardwright_det_runtime::Registered<f32>>();
};
