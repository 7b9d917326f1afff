//! The collectives with a root, the all-to-alls, the types that only bytes have, and rounds of leaves.

use bytemuck::{cast_slice, cast_slice_mut};
use shardwright_det_runtime::oracle::{self, awkward_leaf};
use shardwright_det_runtime::{
    Communicator, DType, ElementType, Error, Op, Operation, Partition, Reduce, bf16,
};

use super::{assert_bits, leaves_and_result, own, uneven_ends};

/// Runs `check` on ordinary buffers and on registered ones, of these lengths.
fn on_both_kinds(
    world: &mut Communicator,
    input: &[f32],
    output_len: usize,
    check: impl Fn(&mut Communicator, &[f32], &mut [f32]),
) {
    check(world, input, &mut vec![0.0; output_len]);
    let mut registered = world.allocate(input.len()).unwrap();
    registered.copy_from_slice(input);
    let mut output = world.allocate(output_len).unwrap();
    check(world, &registered, &mut output);
}

pub fn only_the_root_gives_or_gets(world: &mut Communicator) {
    let root = world.ranks() - 1;
    let is_root = world.rank() == root;
    for len in [0, 1, 20_011] {
        let whole = awkward_leaf::<f32>(3, len);
        let ends = uneven_ends(world.ranks(), len);
        let counts = Partition::from_ends(&ends).unwrap();
        let run = own(world, counts, &whole);
        let untouched = vec![0.0; len];
        on_both_kinds(world, run, len, |world, input, output| {
            world.gather(input, output, counts, root).unwrap();
            assert_bits(output, if is_root { &whole } else { &untouched }, "gather");
        });
        on_both_kinds(
            world,
            if is_root { &whole } else { &[] },
            run.len(),
            |world, input, output| {
                world.scatter(input, output, counts, root).unwrap();
                assert_bits(output, run, "scatter");
            },
        );
        let (leaf, mean) = leaves_and_result::<f32>(world, len, Op::Mean.into());
        on_both_kinds(world, &leaf, len, |world, input, output| {
            let reduce = Operation::Reduce {
                root,
                how: Op::Mean.into(),
            };
            let (from, to) = (
                bytemuck::cast_slice(input),
                bytemuck::cast_slice_mut(output),
            );
            world.run_bytes(reduce, DType::F32, Some(from), to).unwrap();
            assert_bits(
                output,
                if is_root { &mean } else { &untouched },
                "reduce out of place",
            );
            output.copy_from_slice(input);
            world.reduce(output, root, Op::Mean).unwrap();
            assert_bits(output, if is_root { &mean } else { &leaf }, "reduce");
        });
    }
}

pub fn all_to_all_delivers_every_run(world: &mut Communicator) {
    let (rank, ranks) = (world.rank() as usize, world.ranks() as usize);
    let equal = |_, _| 3001;
    // Rank 1 gets nothing, and rank 2 sends nothing.
    let unequal = |from: usize, to: usize| {
        if to == 1 || from == 2 {
            0
        } else {
            (from * 7 + to * 3 + 1) % 5 * 2003
        }
    };
    type Count = fn(usize, usize) -> usize;
    let cases: [(Count, bool); 3] = [(equal, true), (unequal, false), (|_, _| 0, false)];
    for (count, is_equal) in cases {
        let run = |from, to| awkward_leaf::<f32>((from * ranks + to) as u64, count(from, to));
        let input: Vec<f32> = (0..ranks).flat_map(|to| run(rank, to)).collect();
        let expected: Vec<f32> = (0..ranks).flat_map(|from| run(from, rank)).collect();
        let send_counts: Vec<usize> = (0..ranks).map(|to| count(rank, to)).collect();
        let receive_counts: Vec<usize> = (0..ranks).map(|from| count(from, rank)).collect();
        on_both_kinds(world, &input, expected.len(), |world, input, output| {
            match is_equal {
                true => world.all_to_all(input, output).unwrap(),
                false => world
                    .all_to_all_v(input, &send_counts, output, &receive_counts)
                    .unwrap(),
            }
            assert_bits(output, &expected, ("all-to-all", is_equal));
        });
    }
    if ranks == 1 {
        return;
    }

    let mut receive_counts = vec![1; ranks];
    receive_counts[0] += usize::from(rank == 1);
    let mut output = vec![0u8; receive_counts.iter().sum()];
    let error = world
        .all_to_all_v(
            &vec![9; ranks],
            &vec![1; ranks],
            &mut output,
            &receive_counts,
        )
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "ranks disagree: rank 0 called a transfer of 1 u8 to rank 1, and rank 1 called a transfer of 2 u8 from rank 0"
    );
    assert!(output.iter().all(|&byte| byte == 0));
    let error = world
        .all_to_all(&vec![0; ranks + 1], &mut vec![0; ranks + 1])
        .unwrap_err();
    assert!(
        error.to_string().contains("cannot be cut into equal runs"),
        "{error}"
    );
}

pub fn booleans_and_complex_numbers_reduce_as_bytes(world: &mut Communicator) {
    let (rank, ranks) = (world.rank(), world.ranks());
    let all_reduce = |op: Op| Operation::AllReduce { how: op.into() };
    for (op, expected) in [
        (Op::Sum, [1, 0, 1]),
        (Op::Max, [1, 0, 1]),
        (Op::Min, [1, 0, u8::from(ranks == 1)]),
    ] {
        let mut flags = [1, 0, u8::from(rank == 0)];
        world
            .run_bytes(all_reduce(op), ElementType::Bool, None, &mut flags)
            .unwrap();
        assert_eq!(flags, expected, "{op}");
    }

    // The bytes start at an odd address, and seven numbers do not split evenly.
    let complex = ElementType::Complex(DType::F64);
    let (leaf, mean) = leaves_and_result::<f64>(world, 2 * 7, Op::Mean.into());
    let bytes = [&[0], cast_slice::<f64, u8>(&leaf)].concat();
    let counts = Partition::even(7, ranks).unwrap();
    let run = counts.range(rank);
    let mut shard = vec![0.0; 2 * counts.count(rank) as usize];
    let scatter = Operation::ReduceScatter {
        counts,
        how: Op::Mean.into(),
    };
    world
        .run_bytes(
            scatter,
            complex,
            Some(&bytes[1..]),
            cast_slice_mut(&mut shard),
        )
        .unwrap();
    assert_bits(
        &shard,
        &mean[2 * run.start as usize..2 * run.end as usize],
        "complex",
    );

    let mut refusal = |op, element, len| {
        world
            .run_bytes(all_reduce(op), element, None, &mut vec![0; len])
            .unwrap_err()
            .to_string()
    };
    assert_eq!(refusal(Op::Max, complex, 16), "complex f64 has no max");
    assert_eq!(refusal(Op::Mean, ElementType::Bool, 1), "bool has no mean");
    assert_eq!(
        refusal(Op::Sum, complex, 24),
        "the 24 bytes of the output are not a whole number of complex f64 elements"
    );
}

pub fn leaves_dealt_round_robin_give_the_canonical_bits(world: &mut Communicator) {
    let how = Reduce::new(Op::Mean).accumulate_in_f32();
    for (leaf_count, len) in [(1, 5), (7, 0), (23, 333), (3, 300_001)] {
        // One long random leaf is cut at different places, as making each anew would be slow.
        let values = awkward_leaf::<bf16>(4, len + 13 * leaf_count);
        let leaves: Vec<&[bf16]> = (0..leaf_count)
            .map(|leaf| &values[13 * leaf..][..len])
            .collect();
        let ends = uneven_ends(world.ranks(), len);
        let counts = Partition::from_ends(&ends).unwrap();
        let shards: Vec<&[bf16]> = leaves.iter().map(|leaf| own(world, counts, leaf)).collect();
        let expected = oracle::reduce(&shards, how, 1).unwrap();
        let mut sum = world.round_robin(leaf_count as u64, counts, how).unwrap();
        let mut shard = vec![bf16::ONE; expected.len()];
        for _step in 0..if len < 1000 { 2 } else { 1 } {
            assert!(matches!(
                sum.finish(&mut shard),
                Err(Error::Length {
                    what: "run of rounds",
                    ..
                })
            ));
            for leaf in sum.rounds() {
                world
                    .reduce_round(&mut sum, leaf.map(|leaf| leaves[leaf as usize]))
                    .unwrap();
            }
            assert!(matches!(
                world.reduce_round(&mut sum, None),
                Err(Error::Length {
                    what: "run of rounds",
                    ..
                })
            ));
            sum.finish(&mut shard).unwrap();
            assert_bits(&shard, &expected, ("round robin", leaf_count, len));
        }
    }
}

pub fn sizes_around_those_that_travel_with_the_agreement_are_right(world: &mut Communicator) {
    let (rank, ranks) = (world.rank() as usize, world.ranks() as usize);
    let of = |rank: usize, len: usize| Vec::from_iter((0..len).map(|at| (rank << 16 | at) as u32));
    // The limits are 16 KiB from one rank, and 16 or 32 KiB from all.
    let longest_runs = [4096 / ranks, 4096 / ranks / ranks, 8192 / ranks / ranks];
    for run in longest_runs.into_iter().flat_map(|run| [run, run + 1]) {
        let len = run * ranks;
        let counts = Partition::even(len as u64, world.ranks()).unwrap();
        let runs_of_all = |run_of: &dyn Fn(usize) -> usize| {
            let runs = (0..ranks).map(|from| of(from, len)[run_of(from) * run..][..run].to_vec());
            runs.collect::<Vec<_>>().concat()
        };
        let mut output = vec![0; len];
        world.all_to_all(&of(rank, len), &mut output).unwrap();
        assert_bits(&output, &runs_of_all(&|_| rank), ("all_to_all", run));

        let mut buffer = of(rank, len);
        world.all_gather(&mut buffer, counts).unwrap();
        assert_bits(&buffer, &runs_of_all(&|from| from), ("all_gather", run));

        let (mut buffer, mut expected) = (of(rank, len), of(rank, len));
        world.reduce_scatter(&mut buffer, counts, Op::Sum).unwrap();
        for (at, sum) in expected.iter_mut().enumerate().skip(rank * run).take(run) {
            *sum = (0..ranks).map(|from| (from << 16 | at) as u32).sum();
        }
        assert_bits(&buffer, &expected, ("reduce_scatter", run));
    }
}
