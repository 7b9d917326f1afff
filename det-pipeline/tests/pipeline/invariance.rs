//! The same leaves give the same bits, however the job is laid out.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use shardwright_det_pipeline::{
    Access, DType, Error, Form, Job, Op, Order, Partition, Reduction, Shape,
};

use crate::cluster::{run, run_dealt, run_leaves};
use crate::ends;
use crate::oracle::{awkward_leaves, reduce, rounded, to_bytes, value};

pub fn reductions() -> impl Strategy<Value = Reduction> {
    let dtypes = prop_oneof![3 => select(&DType::ALL[..4]), 1 => select(DType::ALL)];
    let ops = prop_oneof![Just(Op::Sum), select(Op::ALL)];
    (dtypes, ops, any::<bool>()).prop_map(|(dtype, op, wide)| {
        let plain = Reduction::new(dtype, op).unwrap_or(Reduction::sum(dtype));
        plain
            .accumulate_in_f32()
            .ok()
            .filter(|_| wide)
            .unwrap_or(plain)
    })
}

/// Settings that may change the steps and never the bits.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    form: Form,
    alignment: u32,
    streams: u8,
    elements_per_pass: u64,
    piece_cap: u64,
}

pub fn tunings() -> impl Strategy<Value = Tuning> {
    (
        select(Form::ALL),
        select(&[1, 8, 64][..]),
        1..6u8,
        select(&[1, 2, 7, 1000][..]),
        select(&[0, 24, u64::MAX, u64::MAX][..]),
    )
        .prop_map(
            |(form, alignment, streams, elements_per_pass, piece_cap)| Tuning {
                form,
                alignment,
                streams,
                elements_per_pass,
                piece_cap,
            },
        )
}

impl Tuning {
    /// The tuned job, once the verifier has accepted it in all three of its forms.
    pub fn proven<'a>(self, job: Job<'a>) -> Job<'a> {
        let job = job
            .with_form(self.form)
            .with_alignment(self.alignment)
            .with_piece_cap(self.piece_cap)
            .with_streams(self.streams);
        let capped = |least: Option<Error>| match least {
            Some(Error::ScratchTooSmall { needed, .. }) => (
                job.with_scratch_cap(needed * self.elements_per_pass),
                needed * self.elements_per_pass,
            ),
            _ => (job, 0),
        };
        for access in [Access::Everything, Access::ScratchOnly] {
            let (job, cap) = capped(job.with_scratch_cap(0).schedule(access).err());
            let schedule = job.schedule(access).unwrap();
            assert!(schedule.scratch_bytes() <= cap);
            schedule
                .list()
                .verify()
                .unwrap_or_else(|flaw| panic!("{access:?}: {flaw}"));
        }
        let (job, cap) = capped(job.with_scratch_cap(0).lower().err());
        assert!(job.lower().unwrap().scratch_bytes() <= cap);
        job.lower()
            .unwrap()
            .list()
            .verify()
            .unwrap_or_else(|flaw| panic!("lowered: {flaw}"));
        job
    }
}

/// Server sizes, and for each rank a small count.
fn clusters() -> impl Strategy<Value = (Vec<u64>, Vec<u64>)> {
    let servers = prop_oneof![
        vec(1..6u64, 1..5),
        (1..7u64, 1..5usize).prop_map(|(size, n)| vec![size; n])
    ];
    servers.prop_flat_map(|sizes| {
        (
            Just(ends(&sizes)),
            vec(0..8u64, sizes.iter().sum::<u64>() as usize),
        )
    })
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn any_grouping_of_leaves_into_ranks_and_servers_gives_the_oracles_bits(
        (servers, mut held) in clusters(), reduction in reductions(), tuning in tunings(),
        len in 0..40usize, rule in 0..3u8, seed: u64,
    ) {
        held[0] += u64::from(held.iter().all(|&count| count == 0));
        let (shape, held) = (Shape::from_ends(&servers).unwrap(), ends(&held));
        let mut deal = Partition::from_ends(&held).unwrap();
        match rule {
            0 => deal = Partition::even(deal.total(), deal.parts()).unwrap(),
            1 => deal = Partition::rows(deal.total().div_ceil(2), 2, deal.parts()).unwrap(),
            _ => {}
        }
        let leaves = awkward_leaves(reduction.dtype(), deal.total() as usize, len, seed);
        let expected = to_bytes(reduction.dtype(), &reduce(reduction, &leaves, 1));

        let job = tuning.proven(Job::all_reduce(shape, reduction, len as u64).with_leaves(deal));
        prop_assert_eq!(run_dealt(job, deal, &leaves), vec![expected.clone(); held.len()]);
        let counts = Partition::even(len as u64, shape.ranks()).unwrap();
        let job = tuning.proven(Job::reduce_scatter(shape, reduction, counts).with_leaves(deal));
        prop_assert_eq!(run_dealt(job, deal, &leaves).concat(), expected);
    }

    #[test]
    fn reductions_of_one_leaf_a_rank_give_the_oracles_bits_at_any_position(
        (servers, counts) in clusters(), reduction in reductions(), tuning in tunings(),
        in_place: bool, hccl: bool, shift in 0..9usize, seed: u64,
    ) {
        let (shape, count_ends) = (Shape::from_ends(&servers).unwrap(), ends(&counts));
        let (counts, dtype) = (Partition::from_ends(&count_ends).unwrap(), reduction.dtype());
        let equal = servers.iter().zip(1..).all(|(&end, n)| end == n * servers[0]);
        let (order, group) = if hccl && equal { (Order::Hccl, servers[0]) } else { (Order::Canonical, 1) };
        let mut leaves = awkward_leaves(dtype, count_ends.len(), counts.total() as usize, seed);
        let mut expected = reduce(reduction, &leaves, group as usize);
        let shift = shift.min(expected.len());
        leaves.iter_mut().chain([&mut expected]).for_each(|elements| elements.rotate_left(shift));
        let run = |job: Job<'_>| run_leaves(tuning.proven(job.with_order(order).with_in_place(in_place)), &leaves);

        let sums = run(Job::all_reduce(shape, reduction, counts.total()));
        prop_assert_eq!(sums, vec![to_bytes(dtype, &expected); leaves.len()]);
        for (rank, output) in (0..).zip(run(Job::reduce_scatter(shape, reduction, counts))) {
            let own = counts.range(rank).start as usize..counts.range(rank).end as usize;
            let mut wanted = expected[own.clone()].to_vec();
            if in_place {
                // The rest of the buffer is left as it was.
                wanted = leaves[rank as usize].clone();
                wanted[own.clone()].copy_from_slice(&expected[own]);
            }
            prop_assert_eq!(output, to_bytes(dtype, &wanted));
        }
    }

    #[test]
    fn gathers_and_broadcasts_move_bits_unchanged(
        (servers, counts) in clusters(), dtype in select(DType::ALL), tuning in tunings(),
        in_place: bool, root: u32, seed: u64,
    ) {
        let (shape, count_ends) = (Shape::from_ends(&servers).unwrap(), ends(&counts));
        let (counts, root) = (Partition::from_ends(&count_ends).unwrap(), root % shape.ranks());
        let whole = to_bytes(dtype, &awkward_leaves(dtype, 1, counts.total() as usize, seed)[0]);
        let bringing = |elements: std::ops::Range<u64>| {
            let bytes = (elements.start * dtype.size()) as usize..(elements.end * dtype.size()) as usize;
            let mut buffer = vec![0x33; whole.len()];
            buffer[bytes.clone()].copy_from_slice(&whole[bytes.clone()]);
            if in_place { buffer } else { buffer[bytes].to_vec() }
        };
        let everywhere = vec![whole.clone(); count_ends.len()];

        let job = tuning.proven(Job::all_gather(shape, dtype, counts).with_in_place(in_place));
        let brought: Vec<_> = (0..shape.ranks()).map(|rank| bringing(counts.range(rank))).collect();
        prop_assert_eq!(&run(job, &brought), &everywhere);
        let job = tuning.proven(Job::broadcast(shape, dtype, counts.total(), root).with_in_place(in_place));
        let brought: Vec<_> =
            (0..shape.ranks()).map(|rank| bringing(0..counts.total() * u64::from(rank == root))).collect();
        prop_assert_eq!(&run(job, &brought), &everywhere);
    }
}

#[test]
fn control_a_left_to_right_sum_of_the_same_data_differs() {
    for &dtype in &DType::ALL[..4] {
        let leaves = awkward_leaves(dtype, 12, 400, 1);
        let tree = reduce(Reduction::sum(dtype), &leaves, 1);
        let add = |sum, leaf| rounded(dtype, value(dtype, sum) + value(dtype, leaf));
        let fold = |index: usize| leaves.iter().map(|leaf| leaf[index]).reduce(add).unwrap();
        let changed = (0..400).filter(|&index| fold(index) != tree[index]).count();
        assert!(
            changed > 60,
            "{dtype}: only {changed} of 400 elements tell the two orders apart"
        );
    }
}
