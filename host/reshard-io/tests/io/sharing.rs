//! Several processes sharing one reshard. Threads stand for them, since they share only files.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Barrier, Once};
use std::time::Duration;

use serde_json::Value;
use shardwright_reshard_io::{Checkpoint, Contribution, Error, Processes, Reshard};
use tempfile::TempDir;

use crate::support::*;

const DEGREES: &str = "fsdp 6";
const PATIENT: Duration = Duration::from_secs(60);
const HASTY: Duration = Duration::from_millis(200);

struct Job {
    source: TempDir,
    parent: TempDir,
    count: u32,
    patience: Duration,
    replace: bool,
}

impl Job {
    fn new(count: u32, patience: Duration) -> Self {
        Self {
            source: model(
                config("llama", serde_json::json!({})),
                &[("a", &[12, 5]), ("b", &[])],
            ),
            parent: TempDir::new().unwrap(),
            count,
            patience,
            replace: false,
        }
    }

    fn output(&self) -> PathBuf {
        self.parent.path().join("out")
    }

    fn run(&self, rank: u32, progress: impl Fn(u64) + Sync) -> Result<Contribution, Error> {
        self.run_into(&self.output(), rank, progress)
    }

    fn run_into(
        &self,
        output: &Path,
        rank: u32,
        progress: impl Fn(u64) + Sync,
    ) -> Result<Contribution, Error> {
        let mut options = degrees(DEGREES);
        options.processes = Some(Processes::new(rank, self.count)?.with_patience(self.patience));
        options.replace = self.replace;
        let source = Checkpoint::open(&self.source)?;
        Reshard::new(&source, output, &options)?.write(progress)
    }

    /// Each process waits in its first file until all have one.
    fn run_all(&self) -> Vec<Contribution> {
        let all_busy = &Barrier::new(self.count as usize);
        let one = |rank| {
            let first = Once::new();
            self.run(rank, |_| first.call_once(|| _ = all_busy.wait()))
                .unwrap()
        };
        std::thread::scope(|scope| {
            let threads =
                Vec::from_iter((0..self.count).map(|rank| scope.spawn(move || one(rank))));
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .collect()
        })
    }

    /// Leaves its claims behind, as a killed process does.
    fn die(&self, rank: u32) {
        std::thread::scope(|scope| {
            let dying = scope.spawn(|| self.run(rank, |_| std::panic::resume_unwind(Box::new(()))));
            assert!(dying.join().is_err());
        });
    }

    #[track_caller]
    fn assert_same_bytes_as_one_process(&self) {
        let contents = |folder: &Path| {
            let read = |name: String| (fs::read(folder.join(&name)).unwrap(), name);
            Vec::from_iter(names(folder).into_iter().map(read))
        };
        assert!(contents(&self.output()) == contents(split(&self.source, DEGREES).path()));
    }
}

#[test]
fn each_file_is_written_once_and_rank_0_publishes() {
    let mut job = Job::new(3, PATIENT);
    for _ in 0..2 {
        let done = job.run_all();
        assert_eq!(done.iter().map(|part| part.files).sum::<usize>(), 6);
        assert!(done.iter().all(|part| part.files > 0));
        assert_eq!(
            Vec::from_iter(done.iter().map(|part| part.published)),
            [true, false, false]
        );
        job.assert_same_bytes_as_one_process();
        assert_eq!(names(job.parent.path()), ["out"]);
        job.replace = true;
    }
}

#[test]
fn a_lone_rank_leaves_nothing_behind_and_a_late_one_finds_the_work_done() {
    let job = Job::new(3, HASTY);
    assert!(job.run(1, |_| {}).unwrap().published);
    job.assert_same_bytes_as_one_process();
    for rank in [0, 2] {
        assert_eq!(names(job.parent.path()), ["out"]);
        let part = job.run(rank, |_| {}).unwrap();
        assert!(part.came_late && !part.published);
    }
}

#[test]
fn a_late_process_does_not_take_other_files_for_the_result() {
    let job = Job::new(2, HASTY);
    job.run(0, |_| {}).unwrap();
    edit(&tensor_files(job.output())[0], |bytes| {
        *bytes.last_mut().unwrap() ^= 1
    });
    refused(job.run(1, |_| {}), &["already exists"]);
    fs::remove_dir_all(job.output()).unwrap();
    assert!(job.run(1, |_| {}).unwrap().published);
    job.assert_same_bytes_as_one_process();
}

#[test]
fn the_files_of_a_dead_process_are_taken_over() {
    let job = Job::new(2, HASTY);
    job.die(0);
    assert!(!job.output().exists());
    assert_eq!(job.run(1, |_| {}).unwrap().files, 6);
    job.assert_same_bytes_as_one_process();
}

#[test]
fn a_slow_process_keeps_its_files() {
    let job = Job::new(2, Duration::from_secs(1));
    let (started, first) = (Barrier::new(2), Once::new());
    let dawdle = || {
        started.wait();
        std::thread::sleep(2 * job.patience);
    };
    std::thread::scope(|scope| {
        let slow = scope.spawn(|| job.run(1, |_| first.call_once(dawdle)).unwrap());
        started.wait();
        assert_eq!(
            job.run(0, |_| {}).unwrap().files + slow.join().unwrap().files,
            6
        );
    });
}

#[test]
fn what_an_attempt_on_other_weights_left_is_never_used() {
    let job = Job::new(2, HASTY);
    // The process dies in its last file, with others finished.
    let written = std::sync::atomic::AtomicU32::new(0);
    let die_late = |_| {
        if written.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 11 {
            std::panic::resume_unwind(Box::new(()));
        }
    };
    std::thread::scope(|scope| assert!(scope.spawn(|| job.run(0, die_late)).join().is_err()));
    std::thread::sleep(Duration::from_millis(20));
    replace(&tensor_files(&job.source)[0], &numbered(2), &[9; 8]);
    job.run_all();
    job.assert_same_bytes_as_one_process();
    assert_eq!(names(job.parent.path()), ["out"]);
}

#[test]
fn copies_that_disagree_fail_every_process_and_leave_nothing() {
    let mut job = Job::new(3, PATIENT);
    job.source = split(model(Value::Null, &[("a", &[]), ("b", &[])]), "fsdp 2");
    edit(&tensor_files(&job.source)[1], |bytes| {
        *bytes.last_mut().unwrap() ^= 1
    });
    std::thread::scope(|scope| {
        for rank in 0..3 {
            let job = &job;
            scope.spawn(move || refused(job.run(rank, |_| {}), &["disagree"]));
        }
    });
    assert_eq!(names(job.parent.path()), [""; 0]);
}

#[test]
fn a_forced_run_leaves_a_rival_that_is_at_work_alone() {
    let (mut slow, mut quick) = (Job::new(2, HASTY), Job::new(2, HASTY));
    quick.source = model(Value::Null, &[("other", &[6])]);
    for job in [&mut slow, &mut quick] {
        job.replace = true;
    }
    let (output, first) = (slow.output(), Once::new());
    let overtake = || assert!(quick.run_into(&output, 0, |_| {}).unwrap().published);
    let done = slow.run(0, |_| first.call_once(overtake)).unwrap();
    assert!(done.published);
    slow.assert_same_bytes_as_one_process();
}

#[test]
fn two_forced_runs_at_once_leave_one_whole_checkpoint() {
    let mut rivals = [Job::new(2, HASTY), Job::new(2, HASTY)];
    rivals[1].source = model(Value::Null, &[("other", &[6])]);
    rivals.iter_mut().for_each(|job| job.replace = true);
    let sources = rivals
        .each_ref()
        .map(|job| Checkpoint::open(&job.source).unwrap());
    for _ in 0..40 {
        let parent = TempDir::new().unwrap();
        let output = &parent.path().join("out");
        let succeeded = std::thread::scope(|scope| {
            let start = |job: &'_ Job| job.run_into(output, 0, |_| {}).is_ok();
            let runs = rivals.each_ref().map(|job| scope.spawn(move || start(job)));
            runs.map(|run| run.join().unwrap())
        });
        let found = Checkpoint::open(output).unwrap();
        let is_there = |source: &Checkpoint| source.diff(&found, |_| {}).unwrap().is_empty();
        assert!((0..2).any(|run| succeeded[run] && is_there(&sources[run])));
    }
}
