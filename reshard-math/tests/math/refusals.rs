//! Bad input gets an error with the numbers in it, and extreme input never panics.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_reshard_math::{
    Dims, ElementSize, Layout, Mesh, Part, Plan, Ranks, Region, Runs, SourceChoice, Split, Window,
};

#[track_caller]
fn refused<T>(result: Result<T, impl ToString>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn layouts() {
    let mesh = Mesh::new(&[4, 2]).unwrap();
    let cut = |splits: &[Split]| Layout::new(&[12], mesh, splits);
    let fused = |parts: &[Part]| Split::fused(0, 0, parts).unwrap();
    refused(cut(&[Split::chunks(1, 0)]), "no dimension 1");
    refused(cut(&[Split::strided(0, 0, 0)]), "at least 1");
    let nested = |groups| cut(&[Split::strided(0, 0, 1024), Split::strided(0, 1, groups)]);
    assert!(nested(1024).is_ok());
    refused(
        nested(1025),
        "1049600 strided groups exceed the limit of 1048576",
    );
    refused(cut(&[Split::padded(0, 0, 0)]), "at least 1");
    refused(cut(&[Split::padded(0, 0, u64::MAX)]), "too large");
    refused(
        cut(&[Split::chunks(0, 1), Split::padded(0, 0, 8)]),
        "first split",
    );
    refused(cut(&[fused(&[Part::even(8)])]), "add up to 8");
    refused(
        cut(&[fused(&[Part::even(6); 2])]),
        "4 shards cannot split 6",
    );
    refused(cut(&[fused(&[Part::heads(12, 3)])]), "3 heads");
    refused(cut(&[fused(&[Part::heads(12, 0)])]), "at least 1");
    refused(Split::fused(0, 0, &[Part::even(1); 9]), "9 fused parts");
    refused(Layout::from_placements(&[12], mesh, &[]), "0 placements");
    refused(Layout::whole(&[1; 9]), "9 dimensions");
    refused(Layout::whole(&[1 << 32; 2]), "too large");
    refused(Mesh::new(&[0]), "at least 1");
    refused(Mesh::new(&[1 << 16; 2]), "too large");
}

#[test]
fn ranks_and_plans() {
    let (mesh, four) = (Mesh::new(&[4]).unwrap(), Layout::whole(&[4]).unwrap());
    refused(
        Ranks::listed(&mesh, &[900_000, 5, 20_000, 900_000]),
        "rank 900000",
    );
    refused(Ranks::starting_at(&mesh, u32::MAX - 2), "too large");
    let strided = Ranks::strided(&mesh, 3, 8).unwrap();
    assert_eq!(
        [2, 11, 12, 35].map(|rank| strided.position(rank)),
        [None, Some(1), None, None]
    );
    assert_eq!(
        [3, 4].map(|position| strided.rank(position)),
        [Some(27), None]
    );
    refused(
        Plan::new(&four, &Layout::whole(&[5]).unwrap()),
        "4 elements in the source and 5",
    );
    refused(
        Plan::new(&four, &four)
            .unwrap()
            .with_ranks(strided, strided),
        "4 ranks",
    );
    refused(
        Plan::new(&four, &four).unwrap().sends(1),
        "not in the source",
    );
}

#[test]
fn copies() {
    let (byte, shape) = (ElementSize::from_bytes(1), Dims::new(&[4]).unwrap());
    let (all, half) = (
        Window::whole(shape),
        Window::new(shape, Region::new(&[2], &[2]).unwrap()).unwrap(),
    );
    refused(
        Window::new(shape, Region::new(&[3], &[2]).unwrap()),
        "ends at 5",
    );
    refused(Runs::new(byte, &all, &half), "differ in size");
    refused(
        Runs::new(byte, &half, &half)
            .unwrap()
            .copy(&[0; 4], &mut [0; 2]),
        "2 bytes where 4",
    );
}

fn extreme() -> impl Strategy<Value = u64> {
    prop_oneof![
        0..9u64,
        (0..9u64).prop_map(|below| u64::MAX - below),
        (0..64).prop_map(|bit| 1u64 << bit),
        any::<u64>()
    ]
}

fn extreme_layout(len: u64) -> impl Strategy<Value = Option<Layout>> {
    let size = prop_oneof![1..5u32, 1..65_536u32];
    prop::collection::vec((size, 0..5, extreme()), 0..3).prop_map(move |axes| {
        let splits = axes
            .iter()
            .enumerate()
            .filter_map(|(axis, &(_, kind, k))| match kind {
                0 => Some(Split::chunks(0, axis)),
                1 => Some(Split::balanced(0, axis)),
                2 => Some(Split::strided(0, axis, k % 64)),
                3 => Some(Split::padded(0, axis, k)),
                _ => None,
            });
        let sizes: Vec<_> = axes.iter().map(|axis| axis.0).collect();
        Layout::new(&[len], Mesh::new(&sizes).ok()?, &splits.collect::<Vec<_>>()).ok()
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 2000, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn extreme_lengths_stay_in_bounds(
        layouts in extreme().prop_flat_map(|len| (extreme_layout(len), extreme_layout(len))),
        seed: u32,
    ) {
        let (Some(source), Some(target)) = layouts else { return Ok(()) };
        let plan = Plan::new(&source, &target)?.with_choice(SourceChoice::Spread);
        for transfer in plan.receives(seed % target.mesh().positions())?.take(4) {
            let shape = *plan.source_shard(transfer.from).unwrap().shape();
            prop_assert_eq!(Window::new(shape, *transfer.source.region()), Ok(transfer.source));
            prop_assert!(Window::new(*target.shape(), transfer.region).is_ok());
            if !transfer.is_local() {
                prop_assert!(plan.sends(transfer.from)?.next().is_some());
            }
        }
    }
}
