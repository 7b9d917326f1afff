//! `reshard`, `inspect` and `diff`, run as a user runs them.

mod jobs;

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
        "ulps": 3, "max_ulps": 3, "elements": 1, "max_abs": 0.0234375, "max_rel": 0.0234375 / 1.0234375,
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
    assert_eq!(
        report(&folder, "diff llama out --atol 0.02", 1)["within_tolerance"],
        false
    );
    let close = report(&folder, "diff llama out --atol 0.02 --rtol 0.01", 0);
    assert_eq!(
        (&close["identical"], &close["differences"]),
        (&json!(false), &json!([]))
    );
    assert_eq!(close["tolerated"][0]["max_abs"], 0.0234375);
    assert_refused(&run(&folder, "diff llama out --rtol -1"), "0 or more");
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

#[test]
fn the_processes_of_a_launch_share_the_work_and_report_once() {
    let launchers = [
        ["RANK", "WORLD_SIZE"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ];
    for [rank_name, size_name] in launchers {
        let folder = scratch();
        let start = |rank: u32| {
            Command::new(BINARY)
                .args("reshard llama out --tp 2 --pp 2 --json".split(' '))
                .envs([(rank_name, rank.to_string()), (size_name, "3".into())])
                .current_dir(&folder)
                .stdout(std::process::Stdio::piped())
                .spawn()
                .unwrap()
        };
        let mut printed = Vec::new();
        for process in [0, 1, 2].map(start) {
            let output = process.wait_with_output().unwrap();
            assert!(output.status.success());
            printed.extend(output.stdout);
        }
        assert_eq!(
            serde_json::from_slice::<Value>(&printed).unwrap()["files"],
            4
        );
        assert_eq!(entries(&folder), [Path::new("llama"), Path::new("out")]);
        report(&folder, "diff llama out", 0);
    }
}

#[test]
fn a_folder_under_a_parent_that_is_not_writable_is_filled_in_place() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    use std::os::unix::process::CommandExt;

    let folder = TempDir::new().unwrap();
    let set_mode = |name: &str, mode| {
        fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
    };
    let copy = "cp -r \"$1\" llama && cp \"$0\" shardwright && mkdir -p locked/mine";
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/tiny-llama");
    let copied = Command::new("sh")
        .args(["-c", copy, BINARY, model])
        .current_dir(&folder)
        .status();
    assert!(copied.unwrap().success());
    for (name, mode) in [(".", 0o755), ("locked/mine", 0o777), ("locked", 0o555)] {
        set_mode(name, mode);
    }
    let as_user = |words: &str| {
        let mut command = Command::new(folder.path().join("shardwright"));
        // Permissions do not bind root.
        if folder.path().metadata().unwrap().uid() == 0 {
            command.uid(65534).gid(65534);
        }
        command
            .args(words.split(' '))
            .current_dir(&folder)
            .output()
            .unwrap()
    };
    assert_refused(
        &as_user("reshard llama locked/new --dry-run"),
        "Permission denied",
    );
    assert!(as_user("reshard llama locked/mine --tp 2").status.success());
    assert_refused(&as_user("reshard llama locked/mine"), "--force");
    assert!(
        as_user("reshard llama locked/mine --force")
            .status
            .success()
    );
    report(&folder, "diff llama locked/mine", 0);
    let count = |name: &str| fs::read_dir(folder.path().join(name)).unwrap().count();
    assert_eq!(count("locked/mine"), count("llama"));
    set_mode("locked", 0o755);
}

#[test]
fn a_conversion_is_proven_under_hugging_faces_names() {
    let folder = scratch();
    assert_eq!(
        report(
            &folder,
            "reshard llama legacy --to megatron-legacy --tp 2 --pp 2",
            0
        )["files"],
        4
    );
    assert_eq!(
        report(&folder, "inspect legacy", 0)["format"],
        "megatron-legacy"
    );
    assert_eq!(report(&folder, "diff llama legacy", 1)["identical"], false);
    assert_eq!(
        report(&folder, "diff llama legacy --as hf", 0)["identical"],
        true
    );

    report(
        &folder,
        "reshard legacy norm --to hf --only model.norm.* --dtype f32",
        0,
    );
    let tensors = json!({"model.norm.weight": {"dtype": "F32", "shape": [16]}});
    assert_eq!(report(&folder, "inspect norm", 0)["tensors"], tensors);

    report(
        &folder,
        "reshard llama padded --to megatron-legacy --tp 2 --pp 2 --vocab-multiple 256",
        0,
    );
    let found = report(&folder, "diff legacy padded", 1);
    let entry = json!({"tensor": "common_state.args.padded_vocab_size", "kind": "entry", "first": "256",
        "second": "512"});
    assert!(
        found["differences"].as_array().unwrap().contains(&entry),
        "{found}"
    );

    let misplaced = run(&folder, "reshard llama other --to hf --noop-layers 1");
    assert!(
        String::from_utf8_lossy(&misplaced.stderr).contains("--noop-layers needs --to mindspeed")
    );
}

#[test]
fn the_optimizer_can_be_left_out_of_plain_safetensors() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../reshard-io/tests/trainers");
    // It is packed, among the tensors, and in a file of its own.
    for sample in ["deepspeed-zero3", "dcp-appstate", "transformers-trainer"] {
        let folder = scratch();
        let source = samples.join(sample).join("checkpoint");
        std::os::unix::fs::symlink(source, folder.path().join("run")).unwrap();
        report(&folder, "reshard run whole", 0);
        report(&folder, "reshard run weights --optimizer none", 0);
        report(&folder, "diff run whole", 0);
        report(&folder, "diff run weights", 1);
        report(&folder, "diff run weights --skip *optim*", 0);
    }
}
