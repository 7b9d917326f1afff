//! What appears at the destination, and what never does.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;
use shardwright_reshard_io::{
    Checkpoint, Difference, Dtype, Reshard, TensorFileWriter, TensorInfo,
};
use tempfile::TempDir;

use crate::support::*;

fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn a_whole_checkpoint_has_an_index_and_its_companions() {
    let source = copy_of("hf-tiny-llama");
    for name in ["tokenizer.json", "pytorch_model.bin", ".gitattributes"] {
        fs::write(source.path().join(name), name).unwrap();
    }
    let mut options = degrees("");
    options.max_file_bytes = 80_000;
    let whole = reshard(split(&source, "tp 2"), &options).unwrap();
    let files = [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ];
    let expected = [
        "config.json",
        "generation_config.json",
        files[0],
        files[1],
        "model.safetensors.index.json",
        "tokenizer.json",
    ];
    assert_eq!(names(whole.path()), expected);
    let index = |folder: &TempDir| {
        serde_json::from_slice::<Value>(&fs::read(folder.path().join(expected[4])).unwrap())
            .unwrap()
    };
    assert_eq!(
        index(&whole)["metadata"]["total_size"],
        index(&source)["metadata"]["total_size"]
    );
    assert_eq!(
        Checkpoint::open(&whole)
            .unwrap()
            .diff(&Checkpoint::open(&source).unwrap(), |_| {})
            .unwrap(),
        []
    );
}

#[test]
fn the_destination_is_replaced_only_if_asked_and_never_is_the_source() {
    let parent = TempDir::new().unwrap();
    let (inside, taken) = (parent.path().join("source"), copy_of("rank-files-v1"));
    fs::rename(copy_of("dcp-2x2").keep(), &inside).unwrap();
    let (source, mut options) = (Checkpoint::open(&inside).unwrap(), degrees(""));
    refused(Reshard::new(&source, &taken, &options), &["already exists"]);

    options.replace = true;
    std::os::unix::fs::symlink(&inside, taken.path().join("link")).unwrap();
    for overlap in [
        inside.clone(),
        inside.join("new"),
        inside.join("new/.."),
        parent.path().into(),
        taken.path().join("link"),
    ] {
        refused(
            Reshard::new(&source, overlap, &options),
            &["overlaps the source"],
        );
    }
    let notes = TempDir::new().unwrap();
    fs::write(notes.path().join("thesis.txt"), "years of work").unwrap();
    refused(
        Reshard::new(&source, &notes, &options),
        &["not a checkpoint folder"],
    );

    let (plan, written) = (
        Reshard::new(&source, &taken, &options).unwrap(),
        AtomicU64::new(0),
    );
    plan.write(|bytes| _ = written.fetch_add(bytes, Ordering::Relaxed))
        .unwrap();
    assert_eq!(names(taken.path()), ["model.safetensors"]);
    assert_eq!(written.into_inner(), plan.bytes());
    assert_eq!(names(&inside), names(&fixture("dcp-2x2")));
}

#[test]
fn a_failure_while_writing_leaves_nothing() {
    let (folder, parent) = (copy_of("hf-tiny-llama"), TempDir::new().unwrap());
    let source = Checkpoint::open(&folder).unwrap();
    let plan = Reshard::new(&source, parent.path().join("out"), &degrees("tp 2")).unwrap();
    edit(&tensor_files(&folder)[3], |bytes| bytes.truncate(2000));
    refused(plan.write(|_| {}), &["model-00004"]);
    assert_eq!(names(parent.path()), [""; 0]);
}

#[test]
fn more_ranks_than_files_kept_open() {
    let source = model(Value::Null, &[("w", &[130, 3])]);
    assert_shards(
        &split(split(&source, "fsdp 130"), "fsdp 1"),
        "w",
        0,
        &[Vec::from_iter(0..130)],
    );
}

#[test]
fn a_single_file_is_published_only_when_full() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("w.safetensors");
    let with = |bytes: &[u8]| {
        let mut writer =
            TensorFileWriter::create(&path, [TensorInfo::new("w", Dtype::U8, &[2]).unwrap()])?;
        writer.append("w", bytes).map(|()| writer)
    };
    refused(with(&[1, 2, 3]), &["3 bytes", "2 are left"]);
    refused(with(&[1]).unwrap().finish(), &["never written"]);
    assert_eq!(names(folder.path()), [""; 0]);
    with(&[1, 2]).unwrap().finish().unwrap();
    refused(with(&[3, 4]).unwrap().finish(), &["already exists"]);
    with(&[5, 6]).unwrap().finish_replacing().unwrap();
    assert_eq!(stored(&path, "w").unwrap().1, [5, 6]);
}

#[test]
fn diff_finds_the_first_element_in_any_chunk() {
    let first = model(
        Value::Null,
        &[("big", &[300, 500]), ("gone", &[1]), ("shape", &[2, 3])],
    );
    let second = model(
        Value::Null,
        &[("big", &[300, 500]), ("new", &[1]), ("shape", &[3, 2])],
    );
    for (old, new) in [(140_003u32, 140_000u32), (149_999, 150_009)] {
        let with_next = |value: u32| [value.to_le_bytes(), (old + 1).to_le_bytes()].concat();
        replace(&tensor_files(&second)[0], &with_next(old), &with_next(new));
    }
    let differences = Checkpoint::open(&first)
        .unwrap()
        .diff(&Checkpoint::open(split(&second, "fsdp 7")).unwrap(), |_| {})
        .unwrap();
    let [
        Difference::Values(_, values),
        Difference::OnlyInFirst(_),
        Difference::OnlyInSecond(_),
        Difference::Description(..),
    ] = &differences[..]
    else {
        panic!("{differences:?}");
    };
    assert_eq!(
        (
            &values.index[..],
            values.first.as_str(),
            values.second.as_str()
        ),
        (&[280, 2][..], "140003", "140000")
    );
    assert_eq!(
        (values.ulps, values.max_ulps, values.elements),
        (Some(3), Some(10), 2)
    );
}
