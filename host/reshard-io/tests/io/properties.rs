//! Random layouts against an element-by-element oracle, and random damage.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_reshard_io::math::{Layout, Mesh, Shard, Split};
use shardwright_reshard_io::{Checkpoint, Dtype, RankShards};
use tempfile::TempDir;

use crate::support::*;

fn layout(shape: Vec<u64>) -> impl Strategy<Value = Layout> {
    prop::collection::vec((1..4u32, 0..=shape.len(), 0..4), 0..3).prop_map(move |axes| {
        let splits = axes
            .iter()
            .enumerate()
            .filter(|(_, axis)| axis.1 < shape.len())
            .map(|(axis, &(_, dim, kind))| match kind {
                0 => Split::balanced(dim, axis),
                1 => Split::strided(dim, axis, 2),
                2 if axis == 0 => Split::padded(dim, axis, 4),
                _ => Split::chunks(dim, axis),
            });
        let sizes: Vec<_> = axes.iter().map(|axis| axis.0).collect();
        Layout::new(
            &shape,
            Mesh::new(&sizes).unwrap(),
            &splits.collect::<Vec<_>>(),
        )
        .unwrap()
    })
}

/// Some shapes pass the size of a chunk, in one row or in many.
fn two_layouts() -> impl Strategy<Value = (Layout, Layout)> {
    let large = prop::sample::select(vec![vec![2, 70_001], vec![61, 1500], vec![140_000]]);
    let shape = prop_oneof![8 => prop::collection::vec(0..7u64, 0..4), 1 => large];
    shape.prop_flat_map(|shape| (layout(shape.clone()), layout(shape)))
}

fn expected(shard: &Shard<'_>) -> Vec<u8> {
    let mut numbers = vec![Some(0)];
    for (dim, len) in shard.layout().shape().iter().enumerate() {
        let mut held: Vec<_> = shard.ranges(dim).flatten().map(Some).collect();
        held.resize(shard.shape()[dim] as usize, None);
        numbers = numbers
            .iter()
            .flat_map(|&outer| held.iter().map(move |&index| Some(outer? * len + index?)))
            .collect();
    }
    numbers
        .iter()
        .flat_map(|number| number.map_or(0, |number| number as u32 + 1).to_le_bytes())
        .collect()
}

proptest! {
    #![proptest_config(Config {
        cases: 100, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn what_any_layout_saves_any_other_loads((before, after) in two_layouts()) {
        let (folder, ranks) = (TempDir::new()?, before.mesh().positions());
        for rank in 0..ranks {
            let (shard, mut shards) = (before.shard(rank)?, RankShards::new(rank, ranks)?);
            let bytes = expected(&shard);
            shards.add_shard("w", Dtype::U32, &shard, &bytes)?;
            shards.save(&folder)?;
        }
        let checkpoint = Checkpoint::open(&folder)?;
        for rank in 0..after.mesh().positions() {
            let shard = after.shard(rank)?;
            let mut loaded = vec![0xff; shard.shape().elements() as usize * 4];
            checkpoint.load_shard("w", Dtype::U32, &shard, &mut loaded)?;
            prop_assert!(loaded == expected(&shard));
        }
        let rows = Layout::rows(before.shape(), 2)?;
        let halves = split(&folder, "fsdp 2");
        for (rank, file) in (0..).zip(tensor_files(halves.path())) {
            prop_assert!(stored(&file, "w").unwrap().1 == expected(&rows.shard(rank)?));
        }
    }

    #[test]
    fn boxes_open_only_if_they_cover_each_element_once(boxes in prop::collection::btree_set(([0..2u64, 0..2],
        [1..3u64, 1..3]), 1..4)) {
        let (folder, mut covered) = (TempDir::new()?, [[0; 3]; 3]);
        for (number, &(start, size)) in (1..).zip(&boxes) {
            torch_shard(folder.path(), number, &[("w", start, size)]);
            for row in &mut covered[start[0] as usize..][..size[0] as usize] {
                row[start[1] as usize..][..size[1] as usize].iter_mut().for_each(|count| *count += 1);
            }
        }
        let [rows, columns] =
            [0, 1].map(|dim| boxes.iter().map(|(start, size)| start[dim] + size[dim]).max().unwrap() as usize);
        let tiles = covered[..rows].iter().all(|row| row[..columns].iter().all(|&count| count == 1));
        prop_assert_eq!(Checkpoint::open(&folder).is_ok(), tiles);
    }

    #[test]
    fn damage_is_an_error_or_a_readable_checkpoint(
        (name, file) in prop::sample::select(vec![
            ("dcp-native-strided", ".metadata"),
            ("dcp-native-strided", "__0_0.distcp"),
            ("dcp-2x2", "shard-00002-model-00001-of-00001.safetensors"),
            ("rank-files-v1-tp", "rank-00001-of-00002.safetensors"),
        ]),
        changes in prop::collection::vec((any::<prop::sample::Index>(), -3..4i8), 20),
    ) {
        let folder = copy_of(name);
        let (path, sound) = (folder.path().join(file), fs::read(fixture(name).join(file))?);
        for (place, step) in changes {
            let mut bytes = sound.clone();
            let byte = place.get_mut(&mut bytes);
            *byte = byte.wrapping_add_signed(step);
            fs::write(&path, bytes)?;
            let hashed = |found: Checkpoint| Ok((found.sha256(|_| {})?.len(), found.tensors().len()));
            match Checkpoint::open(&folder).and_then(hashed) {
                Ok((hashes, tensors)) => prop_assert_eq!(hashes, tensors),
                Err(error) => prop_assert!(error.to_string().contains(folder.path().to_str().unwrap()), "{}", error),
            }
        }
    }
}
