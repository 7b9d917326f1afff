//! What every rank of every back end runs. All comparisons are of bits.

pub mod calls;
mod kit;
mod moves;
mod overlap;
pub mod pairs;

use std::time::Duration;

use bytemuck::cast_slice;
use sha2::{Digest, Sha256};
use shardwright_det_runtime::oracle::{self, awkward_leaf};
use shardwright_det_runtime::{
    Communicator, DType, Element, Error, Op, Options, Order, Partition, Reduce, bf16, with_element,
};

/// So little scratch that modest buffers take several passes.
pub fn options() -> Options {
    Options::default()
        .with_scratch_bytes(64 << 10)
        .with_timeout(Duration::from_secs(60))
}

/// The ends of the servers that the suite runs on.
pub const SHAPES: [&[u64]; 7] = [&[1], &[2], &[3], &[3, 6], &[1, 2, 3], &[3, 8], &[2, 3, 5]];

pub fn run(world: &mut Communicator) {
    fixed_reductions_keep_their_hashes(world);
    for &dtype in DType::ALL {
        with_element!(dtype, T => reductions_equal_the_oracle::<T>(world));
    }
    kit::the_conformance_kit_passes(world);
    every_kind_of_buffer_gives_the_same_bits(world);
    gathers_and_broadcasts_move_bits_unchanged(world);
    placement_and_transport_do_not_matter(world);
    calls::calls_in_a_row_never_mix(world);
    the_norm_does_not_depend_on_the_sharding(world);
    moves::only_the_root_gives_or_gets(world);
    moves::all_to_all_delivers_every_run(world);
    moves::sizes_around_those_that_travel_with_the_agreement_are_right(world);
    moves::booleans_and_complex_numbers_reduce_as_bytes(world);
    moves::leaves_dealt_round_robin_give_the_canonical_bits(world);
    if world.ranks() > 1 {
        calls::ranks_that_disagree_all_see_both_sides(world);
        calls::messages_arrive_whole_and_in_order(world);
        calls::subgroups_keep_their_order(world);
        pairs::deadlocks_are_refused_at_once(world);
        overlap::a_pipeline_runs_as_people_write_it(world);
        overlap::tags_keep_messages_apart_and_each_in_order(world);
        overlap::transfers_move_while_their_ranks_are_busy_elsewhere(world);
        overlap::several_groups_run_in_the_background_at_once(world);
    }
    world.barrier().unwrap();
}

#[track_caller]
pub fn assert_bits<T: Element>(found: &[T], expected: &[T], what: impl std::fmt::Debug) {
    assert!(
        cast_slice::<T, u8>(found) == cast_slice::<T, u8>(expected),
        "other bits: {} {what:?}",
        T::DTYPE
    );
}

/// The HCCL order needs them.
fn has_equal_servers(world: &Communicator) -> bool {
    let shape = world.shape();
    (0..shape.servers()).all(|server| shape.ranks_of(server).len() == shape.ranks_of(0).len())
}

/// One leaf for each rank, and their reduction.
fn leaves_and_result<T: Element>(
    world: &Communicator,
    len: usize,
    how: Reduce,
) -> (Vec<T>, Vec<T>) {
    let mut leaves: Vec<Vec<T>> = (0..world.ranks())
        .map(|rank| awkward_leaf(rank.into(), len))
        .collect();
    let result = oracle::reduce(&leaves, how, world.shape().ranks_of(0).len() as u32).unwrap();
    (leaves.swap_remove(world.rank() as usize), result)
}

/// Counts of which some are empty and one is much the longest.
fn uneven_ends(ranks: u32, len: usize) -> Vec<u64> {
    let end = |rank: u32| {
        if rank + 1 == ranks {
            len
        } else {
            len * (rank as usize & !1) / (3 * ranks as usize)
        }
    };
    (0..ranks).map(|rank| end(rank) as u64).collect()
}

fn own<'a, T>(world: &Communicator, counts: Partition<'_>, whole: &'a [T]) -> &'a [T] {
    let run = counts.range(world.rank());
    &whole[run.start as usize..run.end as usize]
}

/// Released bits never change: these hashes hold for any ranks, back end, processor and version.
fn fixed_reductions_keep_their_hashes(world: &mut Communicator) {
    let mut lines = String::new();
    for &dtype in DType::ALL {
        let modes = Op::ALL.iter().flat_map(|&op| [(op, false), (op, true)]);
        for (op, wide) in modes.filter(|&(op, wide)| {
            (dtype.is_float() || op != Op::Mean)
                && (!wide || matches!(dtype, DType::F16 | DType::Bf16))
        }) {
            let how = if wide {
                Reduce::new(op).accumulate_in_f32()
            } else {
                Reduce::new(op)
            };
            let hash = with_element!(dtype, T => {
                let mut sums = world.accumulator::<T>(Partition::even(23, world.ranks()).unwrap(), 333, how).unwrap();
                sums.leaves().for_each(|leaf| sums.push(&awkward_leaf(leaf, 333)).unwrap());
                let mut result = awkward_leaf::<T>(99, 333);
                world.all_reduce_leaves(&mut sums, &mut result).unwrap();
                Sha256::digest(cast_slice::<T, u8>(&result))
            });
            let hash: String = hash[..8].iter().map(|byte| format!("{byte:02x}")).collect();
            lines += &format!(
                "{dtype} {op} {} {hash}\n",
                if wide { "wide" } else { "plain" }
            );
        }
    }
    assert!(
        lines == include_str!("../../stored/reductions.txt"),
        "the bits have changed:\n{lines}"
    );
}

fn reductions_equal_the_oracle<T: Element>(world: &mut Communicator) {
    let mut modes = vec![
        Reduce::new(Op::Sum),
        Reduce::new(if T::DTYPE.size() % 4 == 0 {
            Op::Min
        } else {
            Op::Max
        }),
    ];
    modes.extend(T::DTYPE.is_float().then_some(Reduce::new(Op::Mean)));
    modes.extend(
        (T::DTYPE.is_float() && size_of::<T>() == 2)
            .then_some(Reduce::new(Op::Mean).accumulate_in_f32()),
    );
    modes.extend(
        (T::DTYPE.is_float() && has_equal_servers(world))
            .then_some(Reduce::new(Op::Sum).with_order(Order::Hccl)),
    );
    let lengths: &[usize] = if T::DTYPE.is_float() {
        &[0, 1, 2, 131, 9001]
    } else {
        &[3, 2111]
    };
    for (how, &len) in modes
        .into_iter()
        .flat_map(|how| lengths.iter().map(move |len| (how, len)))
    {
        let (leaf, expected) = leaves_and_result::<T>(world, len, how);
        let (mut buffer, mut output) = (leaf.clone(), vec![T::zeroed(); len]);
        world.all_reduce(&mut buffer, how).unwrap();
        assert_bits(&buffer, &expected, ("all_reduce", how, len));
        world.all_reduce_into(&leaf, &mut output, how).unwrap();
        assert_bits(&output, &expected, ("all_reduce_into", how, len));

        let ends = uneven_ends(world.ranks(), len);
        let (even, uneven) = (
            Partition::even(len as u64, world.ranks()).unwrap(),
            Partition::from_ends(&ends).unwrap(),
        );
        buffer.clone_from(&leaf);
        world.reduce_scatter(&mut buffer, even, how).unwrap();
        assert_bits(
            own(world, even, &buffer),
            own(world, even, &expected),
            ("reduce_scatter", how, len),
        );
        output.truncate(uneven.count(world.rank()) as usize);
        world
            .reduce_scatter_into(&leaf, &mut output, uneven, how)
            .unwrap();
        assert_bits(
            &output,
            own(world, uneven, &expected),
            ("reduce_scatter_into", how, len),
        );
    }
}

fn every_kind_of_buffer_gives_the_same_bits(world: &mut Communicator) {
    const LEN: usize = 40_009;
    let (leaf, expected) = leaves_and_result::<f32>(world, LEN, Op::Sum.into());
    let (mut input, mut output) = (
        world.allocate::<f32>(LEN + 3).unwrap(),
        world.allocate::<f32>(LEN).unwrap(),
    );
    input[3..].copy_from_slice(&leaf);
    world
        .all_reduce_into(&input[3..], &mut output, Op::Sum)
        .unwrap();
    assert_bits(&output, &expected, "registered");

    // Ranks need not pass the same kind of buffer, nor all work in place.
    for (round, mut private) in [leaf.clone(), leaf.clone()].into_iter().enumerate() {
        output.copy_from_slice(&leaf);
        let buffer = if world.rank() == 0 && round == 0 {
            &mut private[..]
        } else {
            &mut output[..]
        };
        match world.rank() == 0 && round == 1 {
            true => world.all_reduce_into(&input[3..], buffer, Op::Sum).unwrap(),
            false => world.all_reduce(buffer, Op::Sum).unwrap(),
        }
        assert_bits(buffer, &expected, ("mixed", round));
    }

    // Memory that is handed out again starts as zeros, also beyond what the neighbours had mapped.
    drop(input);
    assert!(
        world
            .allocate::<u8>(1000)
            .unwrap()
            .iter()
            .all(|&byte| byte == 0)
    );
    let mut far = world
        .allocate::<f32>(if world.rank() == 1 { 17 << 20 } else { LEN })
        .unwrap();
    let start = far.len() - LEN;
    far[start..].copy_from_slice(&leaf);
    world.all_reduce(&mut far[start..], Op::Sum).unwrap();
    assert_bits(&far[start..], &expected, "far into the heap");

    let (how, counts) = (
        Reduce::new(Op::Sum).accumulate_in_f32(),
        Partition::even(LEN as u64, world.ranks()).unwrap(),
    );
    let leaves: Vec<Vec<bf16>> = (0..5).map(|leaf| awkward_leaf(leaf, LEN)).collect();
    let expected = oracle::reduce(&leaves, how, 1).unwrap();
    let mut sums = world
        .accumulator(Partition::even(5, world.ranks()).unwrap(), LEN, how)
        .unwrap();
    for _step in 0..2 {
        let mut shard = vec![bf16::ZERO; counts.count(world.rank()) as usize];
        sums.leaves()
            .for_each(|leaf| sums.push(&leaves[leaf as usize]).unwrap());
        world
            .reduce_scatter_leaves(&mut sums, &mut shard, counts)
            .unwrap();
        assert_bits(
            &shard,
            own(world, counts, &expected),
            "reduce_scatter_leaves",
        );
    }
}

fn gathers_and_broadcasts_move_bits_unchanged(world: &mut Communicator) {
    for len in [0, 1, 50_021] {
        let (whole, ends) = (awkward_leaf::<f32>(7, len), uneven_ends(world.ranks(), len));
        let (counts, root) = (Partition::from_ends(&ends).unwrap(), world.ranks() / 2);
        let (mut private, mut registered) = (vec![0.0; len], world.allocate::<f32>(len).unwrap());
        for buffer in [&mut private[..], &mut registered[..]] {
            world
                .all_gather_into(own(world, counts, &whole), buffer, counts)
                .unwrap();
            assert_bits(buffer, &whole, "all_gather_into");
            let run = counts.range(world.rank());
            buffer[..run.start as usize].fill(1.0);
            buffer[run.end as usize..].fill(1.0);
            world.all_gather(buffer, counts).unwrap();
            assert_bits(buffer, &whole, "all_gather");

            if world.rank() != root {
                buffer.fill(2.0);
            }
            world.broadcast(buffer, root).unwrap();
            assert_bits(buffer, &whole, "broadcast");
            buffer.fill(3.0);
            let input: &[f32] = if world.rank() == 0 { &whole } else { &[] };
            let (input, output) = (
                bytemuck::cast_slice(input),
                bytemuck::cast_slice_mut(buffer),
            );
            let broadcast = shardwright_det_runtime::Operation::Broadcast { root: 0 };
            world
                .run_bytes(
                    broadcast,
                    shardwright_det_runtime::DType::F32,
                    Some(input),
                    output,
                )
                .unwrap();
            assert_bits(buffer, &whole, "broadcast out of place");
        }
    }
}

fn placement_and_transport_do_not_matter(world: &mut Communicator) {
    const B: f32 = 16_777_216.0;
    let (values, expected): (&[f32], f32) = match world.ranks() {
        8 => (&[B, 1.0, -B, 1.0, 1.0, 1.0, 1.0, 1.0], 5.0),
        6 => (&[B, 1.0, 1.0, -B, 1.0, 1.0], 3.0),
        _ => return,
    };
    let mut buffer = vec![values[world.rank() as usize]; 4099];
    std::thread::sleep(Duration::from_millis(u64::from(world.rank()) * 5 % 7));
    world.all_reduce(&mut buffer, Op::Sum).unwrap();
    assert_eq!(buffer, [expected; 4099]);
}

fn the_norm_does_not_depend_on_the_sharding(world: &mut Communicator) {
    let whole = oracle::sample_leaf::<f32>(5, 5 * 201);
    let squares: Vec<[f64; 1]> = whole
        .iter()
        .map(|&x| [f64::from(x) * f64::from(x)])
        .collect();
    let (ranks, ends) = (world.ranks(), uneven_ends(world.ranks(), whole.len()));
    for counts in [
        Partition::rows(5, 201, ranks),
        Partition::even(1005, ranks),
        Partition::from_ends(&ends),
    ] {
        let counts = counts.unwrap();
        let sum = world
            .sum_of_squares(own(world, counts, &whole), counts)
            .unwrap();
        assert_bits(
            &[sum],
            &oracle::reduce(&squares, Op::Sum, 1).unwrap(),
            counts,
        );
    }
    let nothing = Partition::even(0, ranks).unwrap();
    assert_eq!(world.sum_of_squares::<bf16>(&[], nothing).unwrap(), 0.0);
    assert!(matches!(
        world.sum_of_squares(&[1f32], nothing),
        Err(Error::Length { .. })
    ));
}
