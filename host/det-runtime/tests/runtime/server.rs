//! What a server needs: waits of its own length, and sums whose length follows the batch.

use std::thread::sleep;
use std::time::Duration;

use shardwright_det_runtime::{Error, Op, Options, Partition, Reduce, Shape, bf16, oracle};

use crate::Test;
use crate::suite::assert_bits;
use crate::threads::on_threads;

pub const TESTS: &[Test] = &[
    ("a_leaf_that_fails_leaves_no_rank_waiting", a_failing_leaf),
    (
        "an_idle_worker_outwaits_the_timeout_only_where_it_asks_to",
        an_idle_worker,
    ),
    (
        "a_wait_for_ever_ends_when_the_other_rank_leaves",
        the_driver_leaves,
    ),
    ("one_call_can_have_a_shorter_timeout", a_shorter_timeout),
    (
        "an_accumulator_changes_length_without_allocating",
        changing_lengths,
    ),
];

const SHORT: Duration = Duration::from_millis(100);

fn an_idle_worker() {
    let options = Options::default().with_timeout(SHORT);
    let done = std::sync::Barrier::new(4);
    on_threads(Shape::new(2, 2).unwrap(), options, |world| {
        let is_driver = world.rank() == 0;
        let idle = || sleep(if is_driver { 4 * SHORT } else { Duration::ZERO });
        let mut request = [world.rank() + 7];
        idle();
        let waited = world.with_timeout(Duration::MAX, |world| world.broadcast(&mut request, 0));
        waited.unwrap();
        assert_eq!(request, [7]);

        // A transfer keeps the timeout that it was started with.
        idle();
        let transfer = world.with_timeout(Duration::MAX, |world| match world.rank() {
            0 => Some(world.start_send(vec![9u8], 1, 0)),
            1 => Some(world.start_receive(vec![0u8], 0, 0)),
            _ => None,
        });
        if let Some(transfer) = transfer {
            assert_eq!(transfer.wait().unwrap(), [9]);
        }
        done.wait();

        // Rank 1 is back to the usual timeout, and ends the wait of the others.
        let (waited, within) = match world.rank() {
            0 => (Ok(()), ""),
            1 => (world.barrier(), "100ms"),
            _ => (
                world.with_timeout(Duration::MAX, |world| world.barrier()),
                "the timeout of another rank",
            ),
        };
        done.wait();
        if !is_driver {
            assert_eq!(
                waited.unwrap_err().to_string(),
                format!("rank 0 did not arrive within {within}")
            );
        }
    });
}

fn the_driver_leaves() {
    on_threads(Shape::new(1, 2).unwrap(), Options::default(), |world| {
        if world.rank() == 1 {
            let waited = world.with_timeout(Duration::MAX, |world| world.barrier());
            assert!(matches!(waited, Err(Error::Gone { rank: 0, .. })));
        }
    });
}

fn a_shorter_timeout() {
    let done = std::sync::Barrier::new(2);
    on_threads(Shape::new(1, 2).unwrap(), Options::default(), |world| {
        let waited =
            (world.rank() == 1).then(|| world.with_timeout(SHORT, |world| world.barrier()));
        done.wait();
        if let Some(waited) = waited {
            assert!(matches!(
                waited,
                Err(Error::Timeout {
                    rank: 0,
                    timeout: SHORT,
                    ..
                })
            ));
        }
    });
}

fn changing_lengths() {
    let how = Reduce::new(Op::Sum).accumulate_in_f32();
    let leaves = Vec::from_iter((0..7).map(|leaf| oracle::sample_leaf::<bf16>(leaf, 9000)));
    let expected = oracle::reduce(&leaves, how, 1).unwrap();
    on_threads(Shape::new(1, 3).unwrap(), Options::default(), |world| {
        let mut sum = world
            .accumulator(Partition::even(7, 3).unwrap(), 1, how)
            .unwrap();
        let mut result = vec![bf16::ZERO; 9000];
        let mut add = |len: usize| {
            sum.restart(len).unwrap();
            for leaf in sum.leaves() {
                sum.push(&leaves[leaf as usize][..len]).unwrap();
            }
            world
                .all_reduce_leaves(&mut sum, &mut result[..len])
                .unwrap();
            assert_bits(&result[..len], &expected[..len], len);
        };
        add(9000);
        add(2);
        let counted =
            allocation_counter::measure(|| [576, 1, 8999, 0, 9000].into_iter().for_each(add));
        assert_eq!(counted.count_total, 0);
    });
}

fn a_failing_leaf() {
    on_threads(Shape::new(1, 2).unwrap(), Options::default(), |world| {
        let leaves = Partition::even(4, 2).unwrap();
        let mut sum = [0];
        let failed = world.all_reduce_with(leaves, &mut sum, Op::Sum, |leaf| match leaf {
            3 => Err(Error::Forked),
            _ => Ok([leaf]),
        });
        match world.rank() {
            0 => assert!(matches!(failed, Err(Error::Refused { rank: 1, .. }))),
            _ => assert!(matches!(failed, Err(Error::Forked))),
        }
        let compute = |leaf| Ok::<_, Error>([leaf]);
        world
            .all_reduce_with(leaves, &mut sum, Op::Sum, compute)
            .unwrap();
        assert_eq!(sum, [6]);
    });
}
