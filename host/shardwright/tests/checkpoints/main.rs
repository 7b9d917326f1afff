//! `reshard`, `inspect` and `diff`, run as a user runs them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_shardwright");

/// A scratch folder that holds the example model as `llama`.
fn scratch() -> TempDir {
    let (folder, model) = (
        TempDir::new().unwrap(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/tiny-llama"),
    );
    std::os::unix::fs::symlink(model, folder.path().join("llama")).unwrap();
    folder
}

fn run(folder: &TempDir, words: &str) -> Output {
    Command::new(BINARY)
        .args(words.split(' '))
        .current_dir(folder)
        .output()
        .unwrap()
}

#[track_caller]
fn report(folder: &TempDir, words: &str, status: i32) -> Value {
    let output = run(folder, &format!("{words} --json"));
    assert_eq!(
        output.status.code(),
        Some(status),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(output: &Output, words: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(2) && message.contains(words) && output.stdout.is_empty(),
        "{message}"
    );
}

fn entries(folder: &TempDir) -> Vec<PathBuf> {
    let mut names: Vec<PathBuf> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into())
        .collect();
    names.sort();
    names
}

#[test]
fn inspect_and_diff_see_through_any_sharding() {
    let folder = scratch();
    let written = report(&folder, "reshard llama out --tp 4 --pp 2", 0);
    let whole = report(&folder, "inspect llama --sha256", 0);
    assert_eq!(
        (&written["tensors"], &written["bytes"], &written["files"]),
        (&json!(21), &whole["bytes"], &json!(8))
    );
    assert_eq!(
        report(&folder, "inspect out --sha256", 0)["tensors"],
        whole["tensors"]
    );
    assert_eq!(
        whole["tensors"]["lm_head.weight"]["sha256"]
            .as_str()
            .unwrap()
            .len(),
        64
    );
    assert_eq!(
        report(&folder, "inspect out", 0)["tensors"]["lm_head.weight"],
        json!({"dtype": "BF16", "shape": [100, 16]})
    );
    assert_eq!(
        report(&folder, "diff llama out", 0),
        json!({"identical": true, "differences": []})
    );
}

#[test]
fn diff_gives_the_index_and_the_distance() {
    let folder = scratch();
    report(&folder, "reshard llama out --fsdp 2", 0);
    let file = folder.path().join("out/rank-00001-of-00002.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    // The file ends with the last element of the final norm, which is 1.0.
    let low_byte = bytes.len() - 2;
    bytes[low_byte] += 3;
    fs::write(file, bytes).unwrap();
    let expected = json!({
        "tensor": "model.norm.weight", "kind": "values", "index": [15], "first": "1.0", "second": "1.0234375",
        "ulps": 3, "max_ulps": 3, "elements": 1,
    });
    assert_eq!(
        report(&folder, "diff llama out", 1),
        json!({"identical": false, "differences": [expected]})
    );
    let shown = String::from_utf8(run(&folder, "diff llama out").stdout).unwrap();
    assert!(
        shown.contains("first at [15]: 1.0 and 1.0234375, 3 ULP apart"),
        "{shown}"
    );
}

#[test]
fn a_dry_run_counts_transfers_and_writes_nothing() {
    let folder = scratch();
    assert_eq!(
        report(&folder, "reshard llama deep/out --tp 2 --dry-run", 0)["transfers"],
        42
    );
    let shown =
        String::from_utf8(run(&folder, "reshard llama out --tp 2 --dry-run").stdout).unwrap();
    let row = shown
        .lines()
        .find(|line| line.starts_with("model.layers.*.mlp.down_proj.weight"))
        .unwrap();
    assert!(row.ends_with("tp cuts dim 1"), "{shown}");
    assert_eq!(entries(&folder), [Path::new("llama")]);
}

#[test]
fn bad_input_has_status_2_and_replacing_needs_force() {
    let folder = scratch();
    assert_refused(&run(&folder, "reshard llama out --tp 3"), "tp 3");
    assert_refused(&run(&folder, "inspect nowhere"), "nowhere");
    assert_refused(&run(&folder, "diff llama ."), "no checkpoint here");
    assert_eq!(
        report(&folder, "reshard llama out --max-file-size 8KiB", 0)["files"],
        3
    );
    assert_refused(&run(&folder, "reshard llama out --tp 2"), "--force");
    report(&folder, "reshard llama out --tp 2 --force", 0);
    assert_eq!(report(&folder, "inspect out", 0)["format"], "rank-files");
    assert_eq!(entries(&folder), [Path::new("llama"), Path::new("out")]);
}

/// A limit on file size stops the command in mid-write: by killing it, or with the signal ignored,
/// by failing the write as a full disk does.
fn reshard_with_little_room(folder: &TempDir, prelude: &str) -> Output {
    let script = format!("{prelude} ulimit -c 0; ulimit -f 8; exec \"$0\" reshard llama out");
    Command::new("sh")
        .args(["-c", &script, BINARY])
        .current_dir(folder)
        .output()
        .unwrap()
}

#[test]
fn a_failed_write_leaves_nothing() {
    let folder = scratch();
    assert_refused(
        &reshard_with_little_room(&folder, "trap '' XFSZ;"),
        "model.safetensors",
    );
    assert_eq!(entries(&folder), [Path::new("llama")]);
}

#[test]
fn a_kill_leaves_no_output_and_the_next_run_clears_up() {
    let folder = scratch();
    assert_eq!(reshard_with_little_room(&folder, "").status.code(), None);
    assert!(!folder.path().join("out").exists());
    assert_eq!(entries(&folder).len(), 2);
    report(&folder, "reshard llama out", 0);
    assert_eq!(entries(&folder), [Path::new("llama"), Path::new("out")]);
}
