//! Every entry point against every other: ranks that make different calls must all be refused,
//! with no buffer changed, and go on working.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use shardwright_det_runtime::{
    Communicator, DType, ElementType, Error, Op, Operation, Order, Partition, Reduce,
};

/// Too long to travel with the agreement, and a multiple of every number of ranks in the suite.
const LEN: usize = 4200;

/// A call on a buffer of `LEN` elements.
type Call = fn(&mut Communicator, &mut [f32]) -> Result<(), Error>;

fn even(world: &Communicator, len: usize) -> Partition<'static> {
    Partition::even(len as u64, world.ranks()).unwrap()
}

fn share(world: &Communicator) -> usize {
    LEN / world.ranks() as usize
}

fn sum_bytes(world: &mut Communicator, element: ElementType, op: Op) -> Result<(), Error> {
    world.run_bytes(
        Operation::AllReduce { how: op.into() },
        element,
        None,
        &mut [0; 8],
    )
}

fn leaves(
    world: &mut Communicator,
    count: u32,
    counts: Option<Partition<'_>>,
    output: &mut [f32],
) -> Result<(), Error> {
    let mut sums = world.accumulator(even(world, count as usize), LEN, Op::Sum)?;
    sums.leaves().try_for_each(|_| sums.push(&[1.0; LEN]))?;
    match counts {
        Some(counts) => world.reduce_scatter_leaves(&mut sums, &mut output[..share(world)], counts),
        None => world.all_reduce_leaves(&mut sums, output),
    }
}

fn round(world: &mut Communicator, leaves: u64, data: &[f32]) -> Result<(), Error> {
    let mut sum = world.round_robin(leaves, even(world, LEN), Op::Sum)?;
    world.reduce_round(&mut sum, Some(data))
}

/// Many of these run the same schedule on the same number of bytes.
const COLLECTIVES: &[Call] = &[
    |world, _| world.barrier(),
    |world, data| world.all_reduce(&mut data[..0], Op::Sum),
    |world, data| world.all_reduce(&mut data[..2], Op::Sum),
    |world, data| world.all_reduce(&mut data[..2], Op::Max),
    |world, data| world.all_reduce(data, Op::Sum),
    |world, _| world.all_reduce(&mut world.allocate::<f32>(LEN + 1)?, Op::Sum),
    |world, _| world.all_reduce_into(&[0.0f64], &mut [0.0], Op::Sum),
    |world, _| world.all_reduce(&mut [0u8; 8], Op::Max),
    |world, _| sum_bytes(world, ElementType::Bool, Op::Max),
    |world, _| sum_bytes(world, ElementType::Complex(DType::F32), Op::Sum),
    |world, _| sum_bytes(world, DType::F16.into(), Op::Sum),
    |world, _| {
        world.all_reduce(
            &mut [half::f16::ONE; 4],
            Reduce::new(Op::Sum).accumulate_in_f32(),
        )
    },
    |world, _| world.sum_of_squares::<f64>(&[], even(world, 0)).map(drop),
    |world, _| {
        world
            .sum_of_squares(&[1.0f64], even(world, world.ranks() as usize))
            .map(drop)
    },
    |world, _| {
        let mut sums = world.accumulator(even(world, world.ranks() as usize), 1, Op::Sum)?;
        sums.push(&[1.0f64])?;
        world.all_reduce_leaves(&mut sums, &mut [0.0])
    },
    |world, data| leaves(world, world.ranks(), None, data),
    |world, data| leaves(world, world.ranks(), Some(even(world, LEN)), data),
    |world, data| world.reduce_scatter(data, even(world, LEN), Op::Sum),
    |world, data| world.reduce_scatter(&mut data[..2], even(world, 2), Op::Sum),
    |world, data| world.all_gather(&mut data[..2], even(world, 2)),
    |world, data| world.reduce(data, 0, Op::Sum),
    |world, data| world.reduce(data, 1, Op::Sum),
    |world, data| world.all_gather(data, even(world, LEN)),
    |world, data| world.broadcast(data, 0),
    |world, data| world.broadcast(data, 1),
    |world, data| world.gather(&vec![0.0; share(world)], data, even(world, LEN), 0),
    |world, data| world.scatter(&[0.0; LEN], &mut data[..share(world)], even(world, LEN), 0),
    |world, data| world.all_to_all(&[0.0; LEN], data),
    |world, data| {
        let counts = vec![share(world); world.ranks() as usize];
        world.all_to_all_v(&[0.0; LEN], &counts, data, &counts)
    },
    |world, _| {
        let len = 2 * (world.ranks() as usize).pow(2);
        world.all_gather(&mut vec![0u64; len], even(world, len))
    },
    |world, data| round(world, 20, data),
    |world, data| round(world, 21, data),
];

/// The other rank of two; among more, rank 0.
fn peer(world: &Communicator) -> u32 {
    u32::from(world.rank() == 0)
}

const SEND: usize = 0;
const RECEIVE: usize = 1;
const SWAP: usize = 2;

/// The calls that only some ranks take part in.
const OTHERS: &[Call] = &[
    |world, data| world.send(data, peer(world)),
    |world, data| world.receive(data, peer(world)),
    |world, data| world.send_receive(&[0.0; LEN], peer(world), data, peer(world)),
    |world, _| world.subgroup(&[0, world.ranks() - 1])?.barrier(),
    |world, _| world.subgroup(&[world.ranks() - 1, 0])?.barrier(),
];

/// The last rank makes call number `odd`, and the others `usual`.
fn check(world: &mut Communicator, usual: usize, odd: usize) {
    let mut calls = OTHERS.iter().chain(COLLECTIVES);
    let number = if world.rank() + 1 == world.ranks() {
        odd
    } else {
        usual
    };
    let fits = match (usual.min(odd), usual.max(odd)) {
        (SEND, RECEIVE) => true,
        (SEND | RECEIVE, SEND | RECEIVE) => false,
        // A swap may be served by two calls, so one of them alone is no mistake yet.
        (SEND | RECEIVE, SWAP) => return,
        _ => usual == odd,
    };
    let mut data = vec![1.0; LEN];
    match calls.nth(number).unwrap()(world, &mut data) {
        Ok(()) if fits => {}
        Err(Error::Mismatch {
            rank, other_rank, ..
        }) if !fits && rank != other_rank => {
            assert!(
                data == [1.0; LEN],
                "calls {usual} and {odd} changed a buffer"
            );
        }
        outcome => panic!(
            "calls {usual} and {odd} gave {outcome:?} on rank {}",
            world.rank()
        ),
    }
}

/// On two ranks. Among more, only the last makes calls that not all take part in.
pub fn all_pairs(world: &mut Communicator) {
    let count = OTHERS.len() + COLLECTIVES.len();
    let first_usual = if world.ranks() == 2 { 0 } else { OTHERS.len() };
    for (usual, odd) in
        (first_usual..count).flat_map(|usual| (0..count).map(move |odd| (usual, odd)))
    {
        check(world, usual, odd);
    }
    let hccl = Reduce::new(Op::Sum).with_order(Order::Hccl);
    let how = if world.rank() == 0 {
        hccl
    } else {
        Op::Sum.into()
    };
    assert!(matches!(
        world.all_reduce(&mut [1.0f32], how),
        Err(Error::Mismatch { .. })
    ));
}

/// On two ranks, which draw the same sequences and so cannot shrink them.
pub fn sequences(world: &mut Communicator) {
    let call = || prop_oneof![0..OTHERS.len(), 0..OTHERS.len() + COLLECTIVES.len()];
    let step = prop_oneof![call().prop_map(|call| (call, call)), (call(), call())];
    let sequence = proptest::collection::vec(step, 1..12);
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(11),
        ..Config::default()
    });
    for round in 0..24 {
        for (usual, odd) in sequence.new_tree(&mut runner).unwrap().current() {
            check(world, usual, odd);
        }
        let mut buffer = vec![round + world.rank(); LEN];
        world.all_reduce(&mut buffer, Op::Sum).unwrap();
        assert!(buffer == [2 * round + 1; LEN]);
    }
}

/// Calls that wait for each other among any number of ranks.
pub fn deadlocks_are_refused_at_once(world: &mut Communicator) {
    let (rank, ranks) = (world.rank(), world.ranks());
    let next = (rank + 1) % ranks;
    let error = world.send(&[1u8], next).unwrap_err().to_string();
    let expected = format!(
        "rank {rank} called a transfer of 1 u8 to rank {next}, and rank {next} called a transfer"
    );
    assert!(error.contains(&expected), "{error}");

    // Each rank waits for the one before it, and the first is in a collective.
    let outcome = if rank == 0 {
        world.barrier()
    } else {
        world.receive(&mut [0u8], rank - 1)
    };
    assert!(
        matches!(outcome, Err(Error::Mismatch { rank: 0, .. })),
        "{outcome:?}"
    );

    if rank == 0 {
        world.refuse();
    } else {
        assert!(matches!(
            world.barrier(),
            Err(Error::Refused { rank: 0, .. })
        ));
    }
}
