//! The part of the suite that is about calls and not sums: their order, mismatches, messages and groups.

use std::time::Duration;

use shardwright_det_runtime::oracle::awkward_leaf;
use shardwright_det_runtime::{Communicator, Error, Op, Order, Partition, Reduce};

use super::{assert_bits, has_equal_servers};

pub fn calls_in_a_row_never_mix(world: &mut Communicator) {
    let (rank, ranks) = (world.rank(), world.ranks());
    for (k, len) in (1..).zip([5, 2, 5, 9000, 5, 9000, 9001].into_iter().cycle().take(70)) {
        if k < 8 && rank == ranks - 1 {
            std::thread::sleep(Duration::from_millis(3));
        }
        let mut buffer = vec![k * (rank + 1); len];
        world.all_reduce(&mut buffer, Op::Sum).unwrap();
        assert!(buffer == vec![k * ranks * (ranks + 1) / 2; len], "call {k}");
    }
}

pub fn ranks_that_disagree_all_see_both_sides(world: &mut Communicator) {
    let last = world.ranks() - 1;
    type Call = fn(&mut Communicator, &mut [f32]) -> Result<(), Error>;
    let odd_calls: [(Call, &str); 7] = [
        (
            |world, data| world.all_reduce(&mut data[..4], Op::Sum),
            "all-reduce of 4 f32 (sum, canonical order)",
        ),
        (
            |world, data| world.all_reduce(data, Op::Sum),
            "all-reduce of 9000 f32 (sum, canonical order)",
        ),
        (
            |world, _| world.all_reduce(&mut [0; 5], Op::Sum),
            "all-reduce of 5 i32 (sum, canonical order)",
        ),
        (
            |world, data| world.all_reduce(&mut data[..5], Op::Max),
            "all-reduce of 5 f32 (max, canonical order)",
        ),
        (
            |world, data| world.broadcast(&mut data[..5], 1),
            "broadcast of 5 f32 from rank 1",
        ),
        (|world, _| world.barrier(), "a barrier"),
        (
            |world, data| {
                world.all_reduce(&mut data[..5], Reduce::new(Op::Sum).with_order(Order::Hccl))
            },
            "all-reduce of 5 f32 (sum, hccl order)",
        ),
    ];
    for (odd_call, description) in &odd_calls[..if has_equal_servers(world) { 7 } else { 6 }] {
        let mut data = vec![1.0; 9000];
        let result = if world.rank() == last {
            odd_call(world, &mut data)
        } else {
            world.all_reduce(&mut data[..5], Op::Sum)
        };
        let usual = "rank 0 called all-reduce of 5 f32 (sum, canonical order)";
        assert_eq!(
            result.unwrap_err().to_string(),
            format!("ranks disagree: {usual}, and rank {last} called {description}")
        );
        assert_eq!(data, [1.0; 9000]);
    }

    let ends: Vec<u64> = (0..world.ranks())
        .map(|rank| {
            if rank == last {
                6
            } else {
                (world.rank() == 0).into()
            }
        })
        .collect();
    let error = world
        .all_gather(&mut [0u8; 6], Partition::from_ends(&ends).unwrap())
        .unwrap_err();
    assert!(
        matches!(error, Error::Mismatch { .. }) && error.to_string().contains("counts"),
        "{error}"
    );

    let mut output = vec![0.0f32; if world.rank() == last { 4 } else { 5 }];
    let error = world
        .all_reduce_into(&[1.0; 5], &mut output, Op::Sum)
        .unwrap_err()
        .to_string();
    match world.rank() == last {
        true => assert_eq!(error, "the output has 4 elements where 5 are needed"),
        false => assert_eq!(
            error,
            format!("rank {last} refused its own arguments to this call")
        ),
    }
    let mut unfilled = world
        .accumulator::<f32>(Partition::even(1, world.ranks()).unwrap(), 5, Op::Sum)
        .unwrap();
    let error = world
        .all_reduce_leaves(&mut unfilled, &mut [0.0; 5])
        .unwrap_err();
    assert!(
        matches!(
            (world.rank(), &error),
            (0, Error::Length { .. }) | (1.., Error::Refused { rank: 0, .. })
        ),
        "{error}"
    );
    assert!(matches!(
        world.all_reduce(&mut [1], Op::Mean),
        Err(Error::Job(_))
    ));
}

pub fn messages_arrive_whole_and_in_order(world: &mut Communicator) {
    let (rank, ranks) = (world.rank(), world.ranks());
    let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    for len in [0, 3, 100_001] {
        let mut received = vec![0u32; len];
        world
            .send_receive(
                &awkward_leaf(rank.into(), len),
                next,
                &mut received,
                previous,
            )
            .unwrap();
        assert_bits(&received, &awkward_leaf(previous.into(), len), "ring");
    }
    let last = ranks - 1;
    let mut buffer = [0u16; 3];
    if rank == 0 {
        // The peer serves the two halves of this call one after the other.
        world
            .send_receive(&[1u16, 2, 3], last, &mut buffer, last)
            .unwrap();
        assert_eq!(buffer, [3, 2, 1]);
        let error = world.send(&[0u16; 4], last).unwrap_err().to_string();
        assert!(
            error.contains("a transfer of 4 u16") && error.contains("a transfer of 3 u16"),
            "{error}"
        );
    } else if rank == last {
        world.receive(&mut buffer, 0).unwrap();
        buffer.reverse();
        world.send(&buffer, 0).unwrap();
        assert!(matches!(
            world.receive(&mut buffer, 0),
            Err(Error::Mismatch { other_rank: 0, .. })
        ));
        assert_eq!(buffer, [3, 2, 1]);
    }
    assert!(matches!(
        world.send(&buffer, rank),
        Err(Error::Setup { .. })
    ));
    assert!(matches!(
        world.receive(&mut buffer, ranks),
        Err(Error::Setup { .. })
    ));
}

pub fn subgroups_keep_their_order(world: &mut Communicator) {
    let members: Vec<u32> = (0..world.ranks())
        .rev()
        .filter(|rank| rank % 2 == world.rank() % 2)
        .collect();
    let mut ids = world.allocate::<u32>(members.len()).unwrap();
    for _again in 0..2 {
        let mut group = world.subgroup(&members).unwrap();
        ids.fill(world.rank());
        group
            .all_gather(
                &mut ids,
                Partition::even(members.len() as u64, group.ranks()).unwrap(),
            )
            .unwrap();
        assert_eq!(*ids, members);
    }
    let (rank, ranks) = (world.rank(), world.ranks());
    for bad in [
        &[rank, rank][..],
        &[rank, ranks],
        &[(rank + 1) % ranks],
        &[],
    ] {
        assert!(
            matches!(world.subgroup(bad), Err(Error::Setup { .. })),
            "{bad:?}"
        );
    }
}

pub fn calls_allocate_nothing_after_the_first(world: &mut Communicator) {
    let (mut private, mut registered) =
        (vec![1.0f32; 30_000], world.allocate::<f32>(30_000).unwrap());
    let counts = Partition::even(30_000, world.ranks()).unwrap();
    let mut sums = world
        .accumulator::<f32>(Partition::even(11, world.ranks()).unwrap(), 30_000, Op::Sum)
        .unwrap();
    let mut calls = |buffer: &mut [f32]| {
        world.all_reduce(&mut buffer[..2], Op::Sum).unwrap();
        world.all_reduce(buffer, Op::Sum).unwrap();
        world.reduce_scatter(buffer, counts, Op::Max).unwrap();
        world.all_gather(buffer, counts).unwrap();
        world.broadcast(buffer, 0).unwrap();
        world.reduce(buffer, 0, Op::Min).unwrap();
        let (input, output) = buffer[..8400].split_at_mut(4200);
        world.all_to_all(input, output).unwrap();
        sums.leaves().for_each(|_| sums.push(buffer).unwrap());
        world.all_reduce_leaves(&mut sums, buffer).unwrap();
    };
    let mut both = || {
        [&mut private[..], &mut registered[..]]
            .into_iter()
            .for_each(&mut calls)
    };
    both();
    assert_eq!(allocation_counter::measure(both).count_total, 0);
}
