//! Damaged checkpoints are errors that name the file and the tensor.

use std::fs;

use shardwright_reshard_io::{Checkpoint, TensorFile};
use tempfile::TempDir;

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";
const SECOND: &str = "model-00002-of-00004.safetensors";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 34592\n";

#[test]
fn a_missing_truncated_or_unfetched_file() {
    for (name, file) in [
        ("hf-tiny-llama", SECOND),
        ("dcp-native-2x2", "__2_0.distcp"),
        ("rank-files-v1", "rank-00001-of-00003.safetensors"),
    ] {
        let folder = copy_of(name);
        let path = folder.path().join(file);
        edit(&path, |bytes| bytes.truncate(bytes.len() - 9));
        refused(Checkpoint::open(&folder), &[file, "truncated", "tensor \""]);
        fs::write(&path, LFS_POINTER).unwrap();
        refused(
            Checkpoint::open(&folder),
            &[file, "Git LFS pointer", "tensor \""],
        );
        fs::remove_file(&path).unwrap();
        refused(Checkpoint::open(&folder), &[file, "missing", "tensor \""]);
    }
}

#[test]
fn an_index_is_followed_and_distrusted() {
    let with_entry = |entry: &str| {
        let folder = copy_of("hf-tiny-llama");
        replace(
            &folder.path().join(INDEX),
            b"\"weight_map\": {",
            format!("\"weight_map\": {{{entry},").as_bytes(),
        );
        Checkpoint::open(&folder)
    };
    refused(
        with_entry(r#""w": "../model.safetensors""#),
        &[INDEX, "\"w\"", "outside the folder"],
    );
    refused(
        with_entry(r#""w": "/model.safetensors""#),
        &[INDEX, "\"w\"", "outside the folder"],
    );
    refused(
        with_entry(&format!(r#""w": "{SECOND}""#)),
        &[SECOND, "lacks tensor \"w\""],
    );

    let folder = copy_of("hf-tiny-llama");
    fs::write(folder.path().join("stale.safetensors"), "junk").unwrap();
    edit(&folder.path().join(INDEX), |bytes| {
        *bytes = ["\u{feff}".as_bytes(), bytes].concat()
    });
    replace(
        &folder.path().join(INDEX),
        b"\"metadata\": {",
        b"\"metadata\": {\"loss\": NaN, \"best\": -Infinity,",
    );
    // A download cache keeps links to files elsewhere.
    fs::remove_file(folder.path().join(SECOND)).unwrap();
    std::os::unix::fs::symlink(
        fixture("hf-tiny-llama").join(SECOND),
        folder.path().join(SECOND),
    )
    .unwrap();
    assert_eq!(Checkpoint::open(&folder).unwrap().tensors().len(), 21);

    for lost in [INDEX, "stale.safetensors", SECOND] {
        fs::remove_file(folder.path().join(lost)).unwrap();
    }
    refused(Checkpoint::open(&folder), &[SECOND, "missing"]);
}

#[test]
fn overlapping_and_stale_shards() {
    let folder = TempDir::new().unwrap();
    torch_shard(folder.path(), 1, &[("w", [0, 0], [3, 2])]);
    torch_shard(folder.path(), 2, &[("w", [2, 0], [2, 2])]);
    refused(
        Checkpoint::open(&folder),
        &["\"w\"", "overlap", "shard-00001", "shard-00002"],
    );

    let (ours, other) = (
        copy_of("rank-files-v1"),
        split(fixture("dcp-2x2"), "fsdp 2"),
    );
    for stale in [
        &tensor_files(&other)[0],
        &tensor_files(&ours)[0],
        &tensor_files(fixture("dcp-2x2"))[0],
    ] {
        fs::copy(stale, ours.path().join("stale.safetensors")).unwrap();
        refused(
            Checkpoint::open(&ours),
            &["stale.safetensors", "different saves"],
        );
    }
}

#[test]
fn a_newer_format_is_named() {
    let folder = copy_of("rank-files-v1");
    replace(
        &tensor_files(&folder)[0],
        br#"\"version\":1"#,
        br#"\"version\":2"#,
    );
    refused(Checkpoint::open(&folder), &["version 2", "reads version 1"]);
}

#[test]
fn headers_that_break_the_format() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("file");
    let entry = |name, start: u8| {
        format!(
            r#""{name}":{{"dtype":"U8","shape":[2],"data_offsets":[{start},{}],"later":1}}"#,
            start + 2
        )
    };
    let open = |header: String, bytes| {
        raw_file(&path, &header, &vec![0; bytes]);
        TensorFile::open(&path)
    };
    assert!(open(format!(" {{\"__metadata__\":null,{}}}", entry("a", 0)), 2).is_ok());
    assert_eq!(open("{}".into(), 0).unwrap().tensors().len(), 0);
    refused(
        open(format!("{{{},{}}}", entry("a", 0), entry("a", 2)), 4),
        &["\"a\" is listed twice"],
    );
    refused(
        open(format!("{{{},{}}}", entry("a", 0), entry("b", 1)), 3),
        &["\"b\" overlaps", "\"a\""],
    );
    refused(
        open(format!("{{{}}}", entry("a", 1)), 3),
        &["belong to no tensor"],
    );
    refused(open("{}\0\0".into(), 0), &["trailing"]);
    refused(
        open(
            format!(
                "{{{}}}",
                entry("a", 0).replace("[2]", "[4294967296,4294967296]")
            ),
            2,
        ),
        &["\"a\"", "too large"],
    );
    refused(
        open(format!("{{{}}}", entry("a", 0).replace("U8", "U7")), 2),
        &["\"a\"", "U7"],
    );
}

#[test]
fn a_pickle_is_never_run() {
    let folder = copy_of("dcp-native-2x2");
    let (metadata, marker) = (
        folder.path().join(".metadata"),
        folder.path().join("marker"),
    );
    let name = marker.to_str().unwrap().as_bytes();
    // Python would create the marker folder.
    fs::write(
        &metadata,
        [
            b"\x80\x02cos\nmkdir\nX",
            &(name.len() as u32).to_le_bytes()[..],
            name,
            b"\x85R.",
        ]
        .concat(),
    )
    .unwrap();
    refused(Checkpoint::open(&folder), &["not the metadata"]);
    assert!(!marker.exists());

    fs::write(
        &metadata,
        [&b"\x80\x04N"[..], &[0x85; 300_000], b"."].concat(),
    )
    .unwrap();
    refused(Checkpoint::open(&folder), &["100 nested values"]);
    fs::remove_file(&metadata).unwrap();
    refused(Checkpoint::open(&folder), &["incomplete", ".metadata"]);
}

#[test]
fn native_metadata_cannot_point_outside_its_folder() {
    let folder = copy_of("dcp-native-2x2");
    replace(
        &folder.path().join(".metadata"),
        b"__0_0.distcp",
        b"../_0.distcp",
    );
    refused(
        Checkpoint::open(&folder),
        &[".metadata", "outside the folder", "tensor \""],
    );
}
