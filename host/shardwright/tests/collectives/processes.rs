//! The commands under limits and signals.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use shardwright_reshard_io::Dtype;

use crate::sum::{read, write};

const BINARY: &str = env!("CARGO_BIN_EXE_shardwright");

fn start(folder: &Path, line: &str) -> Child {
    let mut command = Command::new(BINARY);
    command
        .args(line.split(' '))
        .current_dir(folder)
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    command.spawn().unwrap()
}

/// Polls until `find` has an answer, for a minute at most.
fn eventually<T>(mut find: impl FnMut() -> Option<T>) -> T {
    let attempt = |_| {
        std::thread::sleep(Duration::from_millis(1));
        find()
    };
    (0..60_000)
        .find_map(attempt)
        .expect("an answer within a minute")
}

/// The state and the parent of a process, if there is one of that id.
fn status(process: &str) -> Option<(String, u32)> {
    let status = std::fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = status.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

fn children(parent: &Child) -> Vec<i32> {
    let ids = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<i32>().ok());
    ids.filter(|id| {
        status(&id.to_string()).is_some_and(|(_, its_parent)| its_parent == parent.id())
    })
    .collect()
}

/// A benchmark that would take minutes.
fn long_job(ranks: u32) -> Child {
    start(
        Path::new("."),
        &format!(
            "bench all-reduce --backend shm --ranks {ranks} --bytes {}",
            ["8"; 2000].join(",")
        ),
    )
}

#[test]
fn workers_end_with_the_command() {
    let mut command = long_job(3);
    let workers = eventually(|| Some(children(&command)).filter(|workers| workers.len() == 2));
    // Stopped, they cannot notice by themselves that rank 0 is gone.
    for &worker in &workers {
        eventually(|| {
            std::fs::read_to_string(format!("/proc/{worker}/maps"))
                .ok()
                .filter(|maps| maps.contains("memfd"))
        });
        kill_process(Pid::from_raw(worker).unwrap(), Signal::STOP).unwrap();
    }
    command.kill().and_then(|()| command.wait()).unwrap();
    for worker in workers {
        eventually(|| {
            status(&worker.to_string())
                .is_none_or(|(state, _)| state == "Z")
                .then_some(())
        });
    }
}

#[test]
fn a_worker_that_is_killed_as_it_starts_is_named() {
    let command = long_job(24);
    let worker = eventually(|| children(&command).pop());
    kill_process(Pid::from_raw(worker).unwrap(), Signal::KILL).unwrap();
    // The timeout is ten minutes, so this only ends if the death itself is noticed.
    let errors = String::from_utf8(command.wait_with_output().unwrap().stderr).unwrap();
    assert!(
        errors.contains("is gone: its process ended with signal: 9"),
        "{errors}"
    );
}

#[test]
fn sum_takes_more_files_than_it_may_open() {
    let folder = tempfile::tempdir().unwrap();
    let files: Vec<String> = (0..150).map(|leaf| leaf.to_string()).collect();
    for file in &files {
        write(
            &folder.path().join(file),
            &[
                ("a", Dtype::U8, &[1], &[1]),
                ("b", Dtype::U8, &[2], &[0, 1]),
            ],
        );
    }
    let limited = [
        "-c",
        "ulimit -n 64 && exec \"$@\"",
        "sh",
        BINARY,
        "sum",
        "--ranks=3",
        "--output=out",
    ];
    let output = Command::new("sh")
        .args(limited)
        .args(&files)
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(read(&folder.path().join("out"), "b"), [0, 150]);
}

#[test]
fn a_sum_that_is_killed_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    write(
        &folder.path().join("a"),
        &[("w", Dtype::F32, &[4 << 20], &vec![0; 16 << 20])],
    );
    let mut command = start(
        folder.path(),
        &format!("sum {} --ranks 1 --output out", ["a"; 2000].join(" ")),
    );
    let is_draft = |entry: std::fs::DirEntry| {
        entry
            .path()
            .read_link()
            .is_ok_and(|file| file.starts_with(&folder) && !file.ends_with("a"))
    };
    eventually(|| {
        std::fs::read_dir(format!("/proc/{}/fd", command.id()))
            .unwrap()
            .flatten()
            .any(is_draft)
            .then_some(())
    });
    command.kill().and_then(|()| command.wait()).unwrap();
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 1);
}
