//! Reduce, gather, scatter and all-to-all: proved by the verifier, and run against plain slicing.

use proptest::collection::vec;
use proptest::prelude::*;
use shardwright_det_pipeline::lowered::Action;
use shardwright_det_pipeline::{DType, Error, Flaw, Job, Partition, Shape};

use crate::cluster::{run, run_dealt, run_leaves};
use crate::ends;
use crate::invariance::{reductions, tunings};
use crate::oracle::{awkward_leaves, reduce, to_bytes};

/// Bytes that say which rank they came from, and from where in its buffer.
fn marked(rank: usize, len: u64) -> Vec<u8> {
    (0..len)
        .map(|place| (rank as u64 * 37 + place) as u8)
        .collect()
}

fn piece(buffer: &[u8], counts: &[u64], part: usize) -> Vec<u8> {
    let start: u64 = counts[..part].iter().sum();
    buffer[start as usize..][..counts[part] as usize].to_vec()
}

/// Runs an all-to-all in which `rows[s][r]` bytes go from rank `s` to rank `r`.
fn check_all_to_all(job: Job<'_>, rows: &[&[u64]]) {
    let inputs: Vec<_> = (0..rows.len())
        .map(|rank| marked(rank, rows[rank].iter().sum()))
        .collect();
    for (to, output) in run(job, &inputs).into_iter().enumerate() {
        let pieces = (0..rows.len()).flat_map(|from| piece(&inputs[from], rows[from], to));
        assert_eq!(output, pieces.collect::<Vec<_>>(), "rank {to}");
    }
}

proptest! {
    #![proptest_config(crate::seeded(96))]

    #[test]
    fn every_segment_reaches_its_receiver(
        servers in vec(1..4u64, 1..4),
        counts in vec(prop_oneof![Just(0), 0..9u64], 81),
        root in any::<u32>(),
        tuning in tunings(),
    ) {
        let server_ends = ends(&servers);
        let shape = Shape::from_ends(&server_ends).unwrap();
        let ranks = shape.ranks() as usize;
        let root = root % shape.ranks();

        let rows: Vec<&[u64]> = counts.chunks(ranks).take(ranks).collect();
        let matrix_ends = ends(&rows.concat());
        let matrix = Partition::from_ends(&matrix_ends).unwrap();
        check_all_to_all(tuning.proven(Job::all_to_all_v(shape, DType::U8, matrix)), &rows);

        let row = rows[0];
        let runs = Partition::from_ends(&matrix_ends[..ranks]).unwrap();
        check_all_to_all(tuning.proven(Job::all_to_all(shape, DType::U8, runs)), &vec![row; ranks]);

        let whole = marked(1, runs.total());
        let pieces: Vec<_> = (0..ranks).map(|rank| piece(&whole, row, rank)).collect();
        let mut only_at_root = vec![Vec::new(); ranks];
        only_at_root[root as usize] = whole;
        let gather = Job::gather(shape, DType::U8, runs, root);
        let scatter = Job::scatter(shape, DType::U8, runs, root);
        prop_assert_eq!(&run(tuning.proven(gather), &pieces), &only_at_root);
        prop_assert_eq!(run(tuning.proven(scatter), &only_at_root), pieces);
        for job in [gather, scatter] {
            let _ = tuning.proven(job.with_in_place(true));
        }
    }

    #[test]
    fn a_reduce_gives_its_root_the_canonical_bits(
        servers in vec(1..5u64, 1..5),
        reduction in reductions(),
        (len, leaf_count, root) in (0..40usize, 1..20usize, any::<u32>()),
        tuning in tunings(),
    ) {
        let server_ends = ends(&servers);
        let shape = Shape::from_ends(&server_ends).unwrap();
        let ranks = shape.ranks() as usize;
        let job = Job::reduce(shape, reduction, len as u64, root % shape.ranks());
        let root = root as usize % ranks;
        let dtype = reduction.dtype();

        let leaves = awkward_leaves(dtype, ranks, len, 1);
        let result = to_bytes(dtype, &reduce(reduction, &leaves, 1));
        let mut expected = vec![Vec::new(); ranks];
        expected[root] = result.clone();
        prop_assert_eq!(run_leaves(tuning.proven(job), &leaves), expected.clone());

        // In place, the other ranks keep their leaves.
        let mut kept: Vec<_> = leaves.iter().map(|leaf| to_bytes(dtype, leaf)).collect();
        kept[root] = result;
        prop_assert_eq!(run_leaves(tuning.proven(job.with_in_place(true)), &leaves), kept);

        let leaves = awkward_leaves(dtype, leaf_count, len, 2);
        let deal = Partition::even(leaf_count as u64, shape.ranks()).unwrap();
        expected[root] = to_bytes(dtype, &reduce(reduction, &leaves, 1));
        prop_assert_eq!(run_dealt(tuning.proven(job.with_leaves(deal)), deal, &leaves), expected);
    }
}

#[test]
fn the_verifier_sees_segments_that_land_in_each_others_place() {
    let shape = Shape::new(1, 3).unwrap();
    let job = Job::all_to_all(shape, DType::F32, Partition::even(6, 3).unwrap());
    let mut listing = job.lower().unwrap().list();
    let Action::Exchange(transfers) = &mut listing.ranks[0].stages[0][0].action else {
        panic!("the first step is the exchange");
    };
    (transfers[1].region, transfers[3].region) = (transfers[3].region, transfers[1].region);
    assert!(matches!(
        listing.verify().unwrap_err().flaw,
        Flaw::Misplaced { .. }
    ));
}

#[test]
fn jobs_that_cannot_be_are_refused() {
    let shape = Shape::new(1, 3).unwrap();
    let three = Partition::even(6, 3).unwrap();
    let refusal = |job: Job<'_>| job.lower().unwrap_err();
    assert_eq!(
        refusal(Job::all_to_all_v(shape, DType::U8, three)).to_string(),
        "an all-to-all among 3 ranks needs 3 x 3 counts, not 3"
    );
    assert_eq!(
        refusal(Job::all_to_all(shape, DType::U8, three).with_in_place(true)),
        Error::AllToAllInPlace
    );
    assert!(matches!(
        refusal(Job::gather(shape, DType::U8, three, 3)),
        Error::NoSuchRank { rank: 3, .. }
    ));
    let huge = Partition::even(1 << 62, 3).unwrap();
    assert!(matches!(
        refusal(Job::all_to_all(shape, DType::U8, huge)),
        Error::TooLong { .. }
    ));
}
