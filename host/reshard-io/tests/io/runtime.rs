//! Saving and loading from a running job.

use shardwright_reshard_io::math::Layout;
use shardwright_reshard_io::{Checkpoint, Dtype, Error, RankShards};
use tempfile::TempDir;

use crate::support::*;

#[test]
fn a_save_is_incomplete_until_even_the_idle_rank_has_written() {
    let (folder, rows) = (TempDir::new().unwrap(), Layout::rows(&[2], 3).unwrap());
    let save = |rank: u32, ranks| {
        let (mut shards, bytes) = (RankShards::new(rank, ranks)?, [rank as u8]);
        shards.add_shard(
            "m",
            Dtype::U8,
            &rows.shard(rank).unwrap(),
            &bytes[..usize::from(rank < 2)],
        )?;
        shards.save(&folder)
    };
    std::thread::scope(|scope| {
        [0, 1]
            .map(|rank| scope.spawn(move || save(rank, 3).unwrap()))
            .map(drop)
    });
    assert!(matches!(
        Checkpoint::open(&folder),
        Err(Error::Incomplete { .. })
    ));
    refused(save(1, 3), &["rank-00001-of-00003", "already exists"]);
    refused(save(2, 4), &["rank-00000-of-00003", "already exists"]);
    refused(save(3, 3), &["no rank 3"]);
    save(2, 3).unwrap();
    let mut whole = [9; 2];
    Checkpoint::open(&folder)
        .unwrap()
        .load("m", Dtype::U8, &mut whole)
        .unwrap();
    assert_eq!(whole, [0, 1]);
}

#[test]
fn a_wrong_request_is_refused() {
    let checkpoint = Checkpoint::open(fixture("dcp-native-2x2")).unwrap();
    let name = "model.norm.weight";
    refused(
        checkpoint.load("norm", Dtype::F32, &mut []),
        &["\"norm\"", "not in"],
    );
    refused(
        checkpoint.load(name, Dtype::I32, &mut [0; 64]),
        &["F32 [16]", "I32"],
    );
    refused(
        checkpoint.load(name, Dtype::F32, &mut [0; 60]),
        &["64 bytes", "has 60"],
    );
    let other_shape = Layout::rows(&[32], 2).unwrap();
    refused(
        checkpoint.load_shard(
            name,
            Dtype::F32,
            &other_shape.shard(0).unwrap(),
            &mut [0; 64],
        ),
        &["[16]", "[32]"],
    );

    let mut shards = RankShards::new(0, 1).unwrap();
    refused(
        shards.add("w", Dtype::F32, &[2], &[0; 4]),
        &["8 bytes", "has 4"],
    );
    shards.add("w", Dtype::F32, &[], &[0; 4]).unwrap();
    refused(shards.add("w", Dtype::F32, &[], &[0; 4]), &["twice"]);
}

#[test]
fn any_box_can_be_read_until_the_checkpoint_is_stopped() {
    use std::sync::atomic::{AtomicBool, Ordering};

    let folder = split(model(serde_json::Value::Null, &[("w", &[4, 3])]), "fsdp 2");
    let checkpoint = Checkpoint::open(&folder).unwrap();
    let stop = std::sync::Arc::new(AtomicBool::new(false));
    checkpoint.stop_when(stop.clone());
    let read = |row| {
        let mut bytes = [0; 8];
        let region = shardwright_reshard_io::math::Region::new(&[row, 2], &[2, 1]).unwrap();
        checkpoint
            .load_region("w", &region, &mut bytes)
            .map(|()| bytes)
    };
    assert_eq!(read(1).unwrap(), [6, 0, 0, 0, 9, 0, 0, 0]);
    refused(read(3), &["\"w\""]);
    stop.store(true, Ordering::Relaxed);
    refused(read(1), &["stopped"]);
}
