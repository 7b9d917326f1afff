//! `schedule`, `sum` and `bench`, as a user runs them.

#[cfg(target_os = "linux")]
mod processes;
mod schedule;
mod sum;

use std::path::Path;

use serde_json::Value;

/// The exit status, standard output and standard error of a command line.
fn run(folder: &Path, line: &str) -> (i32, String, String) {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_shardwright"));
    let output = command
        .args(line.split_whitespace())
        .current_dir(folder)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

#[track_caller]
fn json_lines(folder: &Path, line: &str) -> Vec<Value> {
    let (status, output, errors) = run(folder, &format!("{line} --json"));
    assert_eq!((status, errors.as_str()), (0, ""), "{line}");
    output
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
fn refused(folder: &Path, line: &str, cause: &str) {
    let (status, output, errors) = run(folder, line);
    assert!(
        status == 2 && output.is_empty() && errors.contains(cause),
        "{line}: {status} {output} {errors}"
    );
    assert_eq!(errors.matches("error:").count(), 1, "{errors}");
}

#[test]
fn bench_checks_every_bit_on_both_back_ends() {
    for flags in [
        "all-reduce --servers 2 --per-server 3 --order hccl",
        "all-reduce --ranks 2 --backend shm --buffers registered --dtype bf16 --accumulate f32 --op mean",
        "reduce-scatter --per-server 1,2 --backend shm --dtype i64 --portable",
    ] {
        let rows = json_lines(Path::new("."), &format!("bench {flags} --bytes 0,8,600k"));
        let column = |key| {
            rows.iter()
                .map(|row| row[key].as_f64().unwrap())
                .collect::<Vec<_>>()
        };
        assert_eq!(
            (&column("bytes")[..2], column("wrong")),
            (&[0.0, 8.0][..], vec![0.0; 3]),
            "{flags}"
        );
        assert!(column("seconds")[0] > 0.0 && column("bus_gb_per_s")[2] > 0.0);
    }
}

#[test]
fn every_collective_can_be_timed_and_proved() {
    for name in [
        "reduce",
        "all-gather",
        "broadcast",
        "all-to-all",
        "gather",
        "scatter",
    ] {
        // Three ranks share the first size equally, and not the second.
        let rows = json_lines(
            Path::new("."),
            &format!("bench {name} --per-server 1,2 --backend shm --bytes 12,400004"),
        );
        assert!(
            rows.len() == 2 && rows.iter().all(|row| row["wrong"] == 0),
            "{name}"
        );
        for transport in ["messages", "fused", "shared", "staged"] {
            let line = format!(
                "schedule {name} --per-server 1,2 --elements 7 --root 2 --transport {transport} --verify"
            );
            let (status, output, errors) = run(Path::new("."), &line);
            assert!(
                status == 0 && output.starts_with(name),
                "{line}: {output} {errors}"
            );
        }
    }
}

#[test]
fn an_all_to_all_takes_a_matrix_of_counts() {
    let listing = &json_lines(
        Path::new("."),
        "schedule all-to-all --ranks 3 --counts 2,0,1,0,0,3,1,0,0 --verify",
    )[0];
    // Rank 1 sends its three elements to rank 2, and gets nothing.
    let transfers = listing["ranks"][1]["stages"][0][0]["action"]["exchange"]
        .as_array()
        .unwrap();
    let [only] = &transfers[..] else {
        panic!("{transfers:?}")
    };
    assert!(only["direction"] == "send" && only["peer"] == 2 && only["region"]["len"] == 3);
    refused(
        Path::new("."),
        "schedule all-to-all --ranks 3 --counts 2,0,1",
        "needs 3 x 3 counts, not 3",
    );
    refused(
        Path::new("."),
        "schedule all-reduce --ranks 2 --counts 2,1",
        "give --elements",
    );
}

#[test]
fn bench_refuses_bad_input() {
    for (flags, cause) in [
        ("", "--servers S --per-server D, or --ranks N"),
        ("--ranks 0", "0 devices is no cluster"),
        ("--servers 65536 --per-server 65536", "no cluster"),
        (
            "--servers 3 --per-server 1,2",
            "--servers is 3, and --per-server lists 2",
        ),
        ("--ranks 5000", "more than 4096"),
        ("--ranks 2 --bytes 6", "not a whole number of f32 elements"),
        ("--ranks 2 --dtype i32 --op mean", "has no mean"),
        ("--ranks 2 --dtype bf61", "bf16"),
        ("--ranks 2 --backend shm --bytes 4e18", "no memory"),
        (
            "--per-server 1,2 --order hccl --backend shm",
            "needs equal servers",
        ),
    ] {
        refused(Path::new("."), &format!("bench all-reduce {flags}"), cause);
    }
}
