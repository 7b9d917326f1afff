//! Jobs on several servers, over a network that needs no MPI and fails on cue.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use super::suite;
use crate::network::loopback::{Hub, InjectedFault, Script};
use crate::protocol::startup::over_network;
use crate::{Communicator, Error, Op, Options, Shape};

/// Runs `work` on a thread for each rank. A rank that is killed gives `None`.
fn run<R: Send>(
    hub: &Arc<Hub>,
    hosts: &[u32],
    options: Options,
    work: impl Fn(Result<Communicator, Error>) -> R + Sync,
) -> Vec<Option<R>> {
    let one_rank = |rank: u32| {
        let joined = over_network(&hub.connect(rank), hosts[rank as usize].into(), 0, &options);
        work(joined.map(Communicator::new))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..hosts.len() as u32)
            .map(|rank| scope.spawn(move || one_rank(rank)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().ok())
            .collect()
    })
}

fn passes(hosts: &[u32], work: impl Fn(&mut Communicator) + Sync) {
    let outcomes = run(
        &Hub::new(hosts.to_vec(), None),
        hosts,
        suite::options(),
        |world| work(&mut world.unwrap()),
    );
    assert!(
        outcomes.iter().all(Option::is_some),
        "on the hosts {hosts:?}"
    );
}

#[test]
fn the_suite() {
    for ends in suite::SHAPES {
        let shape = Shape::from_ends(ends).unwrap();
        let hosts: Vec<u32> = (0..shape.ranks())
            .filter_map(|rank| shape.server_of(rank))
            .collect();
        passes(&hosts, |world| {
            assert_eq!(world.shape().servers(), shape.servers());
            suite::run(world);
        });
    }
}

#[test]
fn the_suite_with_ranks_dealt_to_hosts_in_turn() {
    passes(&[0, 1, 0, 1, 0, 1], suite::run);
}

#[test]
fn the_suite_where_servers_fold_and_halve() {
    passes(&[0, 1, 1, 2, 3, 3, 4, 5], suite::run);
}

#[test]
fn the_suite_with_one_rank_on_each_of_five_hosts() {
    passes(&[0, 1, 2, 3, 4], suite::run);
}

#[test]
fn a_call_that_differs_on_any_one_rank_fails_on_all_and_changes_nothing() {
    passes(&[0, 1, 1, 2, 3, 3, 4], |world| {
        for odd in 0..world.ranks() {
            // The odd call is small, or too large to travel with the agreement.
            for len in [6, 60_000] {
                let mut buffer = vec![1u32; if world.rank() == odd { len } else { 5 }];
                let error = world.all_reduce(&mut buffer, Op::Sum).unwrap_err();
                assert!(
                    error
                        .to_string()
                        .contains(&format!("rank {odd} called all-reduce of {len} ")),
                    "{error}"
                );
                assert!(buffer.iter().all(|&element| element == 1));
            }
            let mut sum = [1u32];
            world.all_reduce(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum, [7]);
        }
    });
}

#[test]
fn every_pair_of_different_calls_is_refused_on_both_sides() {
    passes(&[0, 1], suite::pairs::all_pairs);
}

#[test]
fn sequences_of_calls_never_mix() {
    passes(&[0, 1], suite::pairs::sequences);
}

#[test]
fn calls_on_one_server_allocate_nothing() {
    passes(
        &[0, 0],
        suite::calls::calls_allocate_nothing_after_the_first,
    );
}

/// One call of each way of using the network, with every success checked.
fn some_calls(world: &mut Communicator) -> Result<(), Error> {
    let (rank, ranks) = (world.rank(), world.ranks());
    for len in [3, 9000] {
        let mut buffer = vec![rank + 1; len];
        world.all_reduce(&mut buffer, Op::Sum)?;
        assert!(buffer == vec![ranks * (ranks + 1) / 2; len]);
    }
    let previous = (rank + ranks - 1) % ranks;
    let mut received = vec![0; 5000];
    world.send_receive(
        &vec![rank; 5000],
        (rank + 1) % ranks,
        &mut received,
        previous,
    )?;
    assert!(received == vec![previous; 5000]);
    world.subgroup(&(0..ranks).collect::<Vec<_>>())?.barrier()
}

/// Runs a job for each step of `rank`, start-up included, with the fault at that step.
fn at_every_step(
    hosts: &[u32],
    rank: u32,
    fault: InjectedFault,
    check: impl Fn(u32, Result<(), Error>) + Sync,
) {
    let options = suite::options().with_timeout(Duration::from_secs(4));
    let job = |step| {
        let hub = Hub::new(hosts.to_vec(), Some(Script { rank, step, fault }));
        let is_fatal = step != usize::MAX && !matches!(fault, InjectedFault::Delay(_));
        let outcomes = run(&hub, hosts, options, |world| {
            let mut world = world?;
            some_calls(&mut world)?;
            // A late fault may spare a rank, but not for long.
            // In a large call, every rank uses the network.
            let calls = if is_fatal { usize::MAX } else { 0 };
            (0..calls).try_for_each(|_| world.all_reduce(&mut vec![0u32; 9000], Op::Sum))
        });
        (hub.steps(), outcomes)
    };
    let (steps, _) = job(usize::MAX);
    assert!(steps > 20, "only {steps} steps");
    let (job, check) = (&job, &check);
    std::thread::scope(|scope| {
        for step in 0..steps {
            let thread = std::thread::Builder::new().name(format!("{fault:?} at step {step}"));
            let test = move || {
                for (other, outcome) in (0..).zip(job(step).1) {
                    match outcome {
                        Some(outcome) => check(other, outcome),
                        None => assert!(other == rank && matches!(fault, InjectedFault::Kill)),
                    }
                }
            };
            thread.spawn_scoped(scope, test).unwrap();
            // Starting all jobs at once would make them slow enough to time out by themselves.
            std::thread::sleep(Duration::from_millis(50));
        }
    });
}

#[test]
fn a_delay_at_any_step_changes_nothing() {
    at_every_step(
        &[0, 0, 1],
        2,
        InjectedFault::Delay(Duration::from_millis(120)),
        |_, outcome| outcome.unwrap(),
    );
}

#[test]
fn a_rank_that_is_killed_at_any_step_is_named_by_all() {
    for (hosts, victim) in [(&[0, 0, 1, 1][..], 3), (&[0, 1, 2], 1)] {
        at_every_step(hosts, victim, InjectedFault::Kill, |_, outcome| {
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(&format!("rank {victim} ")), "{error}");
        });
    }
}

#[test]
fn a_host_that_times_out_a_little_later_still_names_its_missing_rank_to_all() {
    let hosts = [0, 0, 1, 1];
    // It reports to rank 0, and then never comes to meet its neighbour.
    let script = Script {
        rank: 3,
        step: 1,
        fault: InjectedFault::Delay(Duration::from_secs(600)),
    };
    let hub = Hub::new(hosts.to_vec(), Some(script));
    let error_of = |rank: u32| {
        let host = u64::from(hosts[rank as usize]);
        let options = suite::options().with_timeout(Duration::from_millis(2000 + 200 * host));
        over_network(&hub.connect(rank), host, 0, &options).err()
    };
    std::thread::scope(|scope| {
        let [others @ .., _] = [0, 1, 2, 3].map(|rank| scope.spawn(move || error_of(rank)));
        for other in others {
            let error = other.join().unwrap();
            assert!(
                matches!(error, Some(Error::Timeout { rank: 3, .. })),
                "{error:?}"
            );
        }
    });
}

#[test]
fn a_partition_at_any_step_makes_each_side_name_the_other() {
    let hosts = [0, 0, 1, 1];
    at_every_step(
        &hosts,
        2,
        InjectedFault::Cut,
        |rank, outcome| match outcome {
            Err(Error::Timeout { rank: named, .. }) => {
                assert_ne!(hosts[named as usize], hosts[rank as usize])
            }
            other => panic!("rank {rank} got {other:?}"),
        },
    );
}

#[test]
fn a_chain_of_receives_across_servers_blames_its_end() {
    let hosts = [0, 0, 1, 2, 2];
    let all_failed = Barrier::new(hosts.len());
    let options = suite::options().with_timeout(Duration::from_secs(3));
    let errors = run(&Hub::new(hosts.to_vec(), None), &hosts, options, |world| {
        let mut world = world.unwrap();
        let next = world.rank() + 1;
        let error = (next < world.ranks())
            .then(|| world.receive(&mut [0u8], next).unwrap_err().to_string());
        all_failed.wait();
        error
    });
    let errors: Vec<String> = errors.into_iter().flatten().flatten().collect();
    assert_eq!(errors, ["rank 4 did not arrive within 3s"; 4]);
}

#[test]
fn a_rank_on_another_server_that_leaves_is_named_before_the_timeout() {
    passes(&[0, 1], |world| {
        let mut group = world.subgroup(&[0, 1]).unwrap();
        if world.rank() == 0 {
            assert!(matches!(group.barrier(), Err(Error::Gone { rank: 1, .. })));
        }
        drop(group);
        world.barrier().unwrap();
    });
}
