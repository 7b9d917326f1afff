//! Hugging Face folders that hold more than their index says.

use std::fs;

use serde_json::{Value, json};
use shardwright_reshard_io::Checkpoint;
use tempfile::TempDir;

use crate::support::*;

const INDEX: &str = "model.safetensors.index.json";
const SHARD: &str = "model-00001-of-00001.safetensors";

fn folder(weight_map: Option<Value>, files: &[(&str, &[&str])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (file, names) in files {
        let tensors = Vec::from_iter(names.iter().map(|&name| (name, &[2][..])));
        let alone = model(Value::Null, &tensors);
        fs::copy(&tensor_files(&alone)[0], folder.path().join(file)).unwrap();
    }
    if let Some(weight_map) = weight_map {
        fs::write(
            folder.path().join(INDEX),
            json!({"weight_map": weight_map}).to_string(),
        )
        .unwrap();
    }
    folder
}

#[track_caller]
fn assert_reads(path: impl AsRef<std::path::Path>, tensors: &[&str], noted: &[&str]) {
    let checkpoint = Checkpoint::open(&path).unwrap();
    assert_eq!(
        Vec::from_iter(checkpoint.tensors().map(|tensor| tensor.name())),
        tensors
    );
    let notes = checkpoint.notes().join("\n");
    assert!(
        noted.iter().all(|word| notes.contains(word)) && notes.is_empty() == noted.is_empty(),
        "{notes}"
    );
}

#[test]
fn the_single_file_wins_over_an_index_as_in_transformers() {
    let single: (&str, &[&str]) = ("model.safetensors", &["new"]);
    let index = || Some(json!({"old": SHARD}));
    assert_reads(folder(index(), &[single]), &["new"], &[INDEX]);
    let both = folder(index(), &[single, (SHARD, &["old"])]);
    assert_reads(&both, &["new"], &[INDEX]);
    assert_reads(both.path().join(INDEX), &["old"], &[]);
    let listed = Some(json!({"new": single.0, "old": SHARD}));
    assert_reads(
        folder(listed, &[single, (SHARD, &["old"])]),
        &["new", "old"],
        &[],
    );
}

#[test]
fn weights_that_the_index_leaves_out_are_read() {
    let index = || Some(json!({"a": SHARD}));
    assert_reads(folder(index(), &[(SHARD, &["a", "b"])]), &["a", "b"], &[]);
    for (index, main) in [(index(), SHARD), (None, "model.safetensors")] {
        let files: [(&str, &[&str]); 4] = [
            (main, &["a"]),
            ("extra.safetensors", &["mtp.fc.weight"]),
            ("model-mtp.safetensors", &["layers.9.w"]),
            ("consolidated.safetensors", &["a_by_another_name"]),
        ];
        let noted = ["model-mtp.safetensors", "extra.safetensors"];
        assert_reads(
            folder(index, &files),
            &["a", "layers.9.w", "mtp.fc.weight"],
            &noted,
        );
    }
}
