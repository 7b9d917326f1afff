//! Transfers that do not block, and collectives in the background.

use std::collections::VecDeque;
use std::time::Duration;

use shardwright_det_runtime::oracle::awkward_leaf;
use shardwright_det_runtime::{Communicator, Error, Op};

use super::assert_bits;

/// The one-forward-one-backward schedule, with nothing done to pair its sends and receives.
pub fn a_pipeline_runs_as_people_write_it(world: &mut Communicator) {
    const MICRO_BATCHES: u32 = 6;
    const LEN: usize = 20_000;
    const FORWARD: u32 = 1;
    const BACKWARD: u32 = 2;
    let (stage, stages) = (world.rank(), world.ranks());
    let warm_up = (stages - 1 - stage).min(MICRO_BATCHES);
    let mut sends = Vec::new();
    let mut activations = VecDeque::new();
    let mut gradients = Vec::new();
    for step in 0..MICRO_BATCHES + warm_up {
        if step < MICRO_BATCHES {
            let mut values = vec![step; LEN];
            if stage > 0 {
                values = world
                    .start_receive(values, stage - 1, FORWARD)
                    .wait()
                    .unwrap();
            }
            values.iter_mut().for_each(|value| *value += 10);
            activations.push_back(values.clone());
            sends
                .extend((stage + 1 < stages).then(|| world.start_send(values, stage + 1, FORWARD)));
        }
        if step >= warm_up {
            let mut values = activations.pop_front().unwrap();
            if stage + 1 < stages {
                values = world
                    .start_receive(values, stage + 1, BACKWARD)
                    .wait()
                    .unwrap();
            }
            assert!(values == [values[0]; LEN]);
            gradients.push(values[0]);
            sends.extend((stage > 0).then(|| world.start_send(values, stage - 1, BACKWARD)));
        }
    }
    sends
        .into_iter()
        .for_each(|send| drop(send.wait().unwrap()));
    assert!(
        gradients
            .into_iter()
            .eq((0..MICRO_BATCHES).map(|batch| batch + 10 * stages))
    );
}

pub fn tags_keep_messages_apart_and_each_in_order(world: &mut Communicator) {
    let (rank, ranks) = (world.rank(), world.ranks());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    let message = |rank: u32, number: u32| {
        awkward_leaf::<u16>((100 * rank + number).into(), 1 + number as usize * 997)
    };
    let sends: Vec<_> = (0..24)
        .map(|number| world.start_send(message(rank, number), next, number % 3))
        .collect();
    // The sends go on while this rank is in a collective, and their handles may be dropped.
    world.barrier().unwrap();
    drop(sends);
    for number in [2, 0, 1].into_iter().flat_map(|tag| (tag..24).step_by(3)) {
        let expected = message(previous, number);
        let received = world
            .start_receive(vec![0; expected.len()], previous, number % 3)
            .wait();
        assert_bits(&received.unwrap(), &expected, number);
    }

    let early = world.start_receive(vec![0u8; 2], previous, 9);
    assert!(!early.is_done() && !early.wait_timeout(Duration::from_millis(2)));
    world.barrier().unwrap();
    let failed = world.start_send(vec![5u8; 3], next, 9).wait().unwrap_err();
    assert!(matches!(failed.error, Error::Mismatch { .. }) && failed.buffer == [5; 3]);
    let failed = early.wait().unwrap_err();
    assert!(
        failed
            .error
            .to_string()
            .contains("a transfer of 3 u8 to rank")
            && failed.buffer == [0; 2]
    );
    let failed = world.start_send(vec![5u8], rank, 0).wait().unwrap_err();
    assert!(matches!(failed.error, Error::Setup { .. }) && failed.buffer == [5]);

    if rank == 0 {
        let receive = |_| {
            world
                .start_receive_any(vec![0u32], 4)
                .wait_with_peer()
                .unwrap()
        };
        let mut received: Vec<_> = (1..ranks).map(receive).collect();
        received.sort();
        assert!(
            received
                .into_iter()
                .eq((1..ranks).map(|rank| (vec![rank], rank)))
        );
    } else {
        world.start_send(vec![rank], 0, 4).wait().unwrap();
    }
    world.barrier().unwrap();
}

/// A message moves although neither end calls anything of its group.
pub fn transfers_move_while_their_ranks_are_busy_elsewhere(world: &mut Communicator) {
    let ranks = world.ranks();
    let mut other = world.subgroup(&(0..ranks).collect::<Vec<_>>()).unwrap();
    let (sender, receiver) = (0, ranks - 1);
    let sending =
        (world.rank() == sender).then(|| world.start_send(vec![3u64; 300_000], receiver, 0));
    if world.rank() == receiver {
        let mut buffer = vec![0u64; 300_000];
        world.receive(&mut buffer, sender).unwrap();
        assert!(buffer == [3; 300_000]);
    }
    other.barrier().unwrap();
    sending
        .into_iter()
        .for_each(|sending| drop(sending.wait().unwrap()));
}

/// Neighbouring ranks start their groups' calls in opposite orders, which would hang if they ran
/// one after the other.
pub fn several_groups_run_in_the_background_at_once(world: &mut Communicator) {
    let ranks = world.ranks();
    let everyone: Vec<u32> = (0..ranks).collect();
    let groups = [(); 2].map(|()| {
        world
            .subgroup(&everyone)
            .unwrap()
            .into_background()
            .unwrap()
    });
    let order = if world.rank().is_multiple_of(2) {
        [0, 1]
    } else {
        [1, 0]
    };
    let calls = order
        .into_iter()
        .flat_map(|group| (1..4).map(move |call| (group, 10 * call + group as u32)));
    let start = |(group, value): (usize, u32)| {
        (
            groups[group].start(vec![value; 30_000], |group, buffer| {
                group.all_reduce(buffer, Op::Sum)
            }),
            value,
        )
    };
    let pending: Vec<_> = calls.map(start).collect();
    world.barrier().unwrap();
    for (pending, value) in pending {
        assert!(pending.wait().unwrap() == vec![value * ranks; 30_000]);
    }
    let failed = groups[0]
        .start([7], |group, buffer| group.all_reduce(buffer, Op::Mean))
        .wait()
        .unwrap_err();
    assert!(matches!(failed.error, Error::Job(_)) && failed.buffer == [7]);
    groups
        .into_iter()
        .for_each(|group| group.into_inner().barrier().unwrap());
}
