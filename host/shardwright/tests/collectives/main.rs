//! `schedule`, `sum` and `bench`, as a user runs them.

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
