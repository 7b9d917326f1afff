//! The shared-memory back end, with ranks that die, stall, never come or lack memory.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use shardwright_det_runtime::{Communicator, Error, Launch, Op, Options, Shape};

use crate::processes::{Process, new_job};
use crate::{Test, start_up, suite};

pub const TESTS: &[Test] = &[
    ("the_suite", the_suite),
    (
        "every_pair_of_different_calls_is_refused_on_both_sides",
        pairs,
    ),
    ("a_chain_of_receives_blames_its_end", a_chain),
    (
        "a_rank_that_dies_before_a_subgroup_is_named",
        death_before_a_subgroup,
    ),
    ("a_killed_rank_is_named_by_all_others", a_killed_rank),
    (
        "a_stalled_rank_is_named_at_the_timeout_and_fails_when_it_wakes",
        a_stalled_rank,
    ),
    ("a_rank_that_exits_is_named", a_rank_that_exits),
    (
        "a_rank_that_never_arrives_is_named",
        a_rank_that_never_arrives,
    ),
    (
        "a_kill_during_start_up_is_named_and_leaves_nothing",
        a_kill_during_start_up,
    ),
    ("segments_are_anonymous_and_private", segments_are_private),
    ("two_jobs_never_meet", two_jobs),
    ("ranks_that_do_not_fit_together_are_refused", misfits),
    ("too_little_memory_is_an_error", too_little_memory),
];

/// A rank's part. It prints what the test needs to know, and last its error or "done".
pub fn play(role: &str) {
    let (role, argument) = role.split_once(' ').unwrap_or((role, ""));
    let launch = Launch::from_env().unwrap().unwrap();
    // Only the ranks that just add up their process ids start apart, as a leftover would.
    let patient = if role == "sum" {
        Options::default()
    } else {
        Options::default().with_unique_job_name()
    };
    let impatient = patient.with_timeout(Duration::from_secs(3));
    let options = if argument.contains("impatient") {
        impatient
    } else {
        patient
    };
    if argument.contains("poor") {
        setrlimit(
            Resource::Fsize,
            Rlimit {
                current: Some(1 << 20),
                maximum: Some(1 << 20),
            },
        )
        .unwrap();
    }
    let outcome = (|| match role {
        "suite" => {
            let shape = Shape::from_ends(suite::SHAPES[argument.parse::<usize>().unwrap()])?;
            let mut world = Communicator::shared_memory(
                &launch.job.unwrap(),
                launch.rank,
                shape,
                &suite::options(),
            )?;
            suite::calls::calls_allocate_nothing_after_the_first(&mut world);
            suite::run(&mut world);
            Ok(())
        }
        "pairs" => Communicator::from_launcher(&options).map(|mut world| {
            suite::pairs::all_pairs(&mut world);
            suite::pairs::sequences(&mut world);
        }),
        "chain" => {
            let mut world = Communicator::from_launcher(&options)?;
            if launch.rank + 1 == launch.ranks {
                std::thread::sleep(Duration::from_secs(600));
            }
            world.receive(&mut [0u8], launch.rank + 1)
        }
        "subgroup" => Communicator::from_launcher(&options)?
            .subgroup(&[0, 1, 2])
            .map(drop),
        "sum" => {
            if argument == "announced" {
                println!("joining");
            }
            let mut id = [u64::from(std::process::id())];
            Communicator::from_launcher(&options)?
                .all_reduce(&mut id, Op::Sum)
                .map(|()| println!("{}", id[0]))
        }
        "exit" => Communicator::from_launcher(&options).map(|_world| std::process::exit(0)),
        "allocate" => Communicator::from_launcher(&options)?
            .allocate::<u8>(1 << 50)
            .map(drop),
        _ => start_up::play(role)
            .unwrap_or_else(|| sum_for_ever(&mut Communicator::from_launcher(&options)?, argument)),
    })();
    println!(
        "{}",
        outcome.map_or_else(|error| error.to_string(), |()| "done".into())
    );
}

/// Checks every result that is returned as a success.
pub fn sum_for_ever(world: &mut Communicator, kind: &str) -> Result<(), Error> {
    let (rank, ranks) = (world.rank(), world.ranks());
    let (mut private, mut registered) = (
        vec![0; if kind.contains("small") { 3 } else { 1 << 20 }],
        world.allocate(1 << 20)?,
    );
    let buffer: &mut [u32] = if kind.contains("registered") {
        &mut registered
    } else {
        &mut private
    };
    for round in 0u32.. {
        buffer.fill(round + rank);
        if kind.contains("ring") {
            let mut received = [0];
            world.send_receive(
                &buffer[..1],
                (rank + 1) % ranks,
                &mut received,
                (rank + ranks - 1) % ranks,
            )?;
            assert_eq!(received[0], round + (rank + ranks - 1) % ranks);
        } else {
            world
                .all_reduce(buffer, Op::Sum)
                .inspect_err(|_| buffer.fill(0))?;
            assert!(
                buffer
                    .iter()
                    .all(|&sum| sum == round * ranks + ranks * (ranks - 1) / 2)
            );
        }
        if round == 0 {
            println!("running");
        }
    }
    Ok(())
}

fn running(role: &str, ranks: u32) -> Vec<Process> {
    let mut job = Process::job(role, ranks);
    job.iter_mut()
        .for_each(|rank| assert_eq!(rank.line(), "running"));
    job
}

#[track_caller]
pub fn all_say(ranks: &mut [Process], message: &str) {
    for rank in ranks {
        let line = rank.line();
        assert!(
            line.starts_with(message) && rank.succeeds(),
            "{line:?} instead of {message:?}"
        );
    }
}

fn the_suite() {
    for (index, ends) in suite::SHAPES.iter().enumerate() {
        all_say(
            &mut Process::job(&format!("suite {index}"), ends[ends.len() - 1] as u32),
            "done",
        );
    }
}

fn pairs() {
    all_say(&mut Process::job("pairs", 2), "done");
}

fn a_chain() {
    all_say(
        &mut Process::job("chain impatient", 5)[..4],
        "rank 4 did not arrive within 3s",
    );
}

fn death_before_a_subgroup() {
    for victim in [0, 2] {
        let job = new_job();
        let role = |rank| if rank == victim { "exit" } else { "subgroup" };
        let mut ranks: Vec<_> = (0..3)
            .map(|rank| Process::rank(role(rank), &job, rank, 3))
            .collect();
        let _victim = ranks.remove(victim as usize);
        all_say(&mut ranks, &format!("rank {victim} is gone"));
    }
}

fn a_killed_rank() {
    // The timeout is ten minutes, so this only ends if the death itself is noticed.
    for (kind, victim) in [
        ("small", 2),
        ("private", 0),
        ("registered", 1),
        ("ring small", 2),
    ] {
        let mut job = running(&format!("loop {kind}"), 4);
        job.remove(victim).signal(Signal::KILL);
        all_say(&mut job, &format!("rank {victim} is gone"));
    }
}

fn a_stalled_rank() {
    let mut jobs = ["small", "private", "registered"].map(|kind| {
        let job = running(&format!("loop impatient {kind}"), 3);
        job[1].signal(Signal::STOP);
        job
    });
    for job in &mut jobs {
        let stalled = job.remove(1);
        all_say(job, "rank 1 did not arrive within 3s");
        stalled.signal(Signal::CONT);
        all_say(&mut [stalled], "rank 1 did not arrive within 3s");
    }
}

fn a_rank_that_exits() {
    let job = new_job();
    let _leaver = Process::rank("exit", &job, 1, 3);
    all_say(
        &mut [0, 2].map(|rank| Process::rank("sum", &job, rank, 3)),
        "rank 1 is gone",
    );
}

fn a_rank_that_never_arrives() {
    let jobs = [(0, [1, 2]), (1, [0, 2])].map(|(absent, present)| {
        let job = new_job();
        (
            absent,
            present.map(|rank| Process::rank("sum impatient", &job, rank, 3)),
        )
    });
    for (absent, mut present) in jobs {
        all_say(
            &mut present,
            &format!("rank {absent} did not arrive within 3s"),
        );
    }
}

/// The descriptors of a process that are our segments.
pub fn segments(process: u32) -> Vec<std::path::PathBuf> {
    let descriptors = std::fs::read_dir(format!("/proc/{process}/fd"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let is_segment = |path: &std::path::PathBuf| {
        path.read_link()
            .is_ok_and(|to| to.as_os_str() == "/memfd:shardwright (deleted)")
    };
    descriptors.filter(is_segment).collect()
}

fn a_kill_during_start_up() {
    let job = new_job();
    for victim in [0, 1] {
        let mut waiting = vec![
            Process::rank("sum", &job, 0, 3),
            Process::rank("sum", &job, 1, 3),
        ];
        // The second rank has the job's memory once the first has heard from it.
        while segments(waiting[1].id()).is_empty() {
            std::thread::sleep(Duration::from_millis(5));
        }
        drop(waiting.remove(victim));
        all_say(&mut waiting, &format!("rank {victim} is gone"));
    }
    // Nothing is left that a job of the same name could trip over.
    for mut rank in [0, 1, 2].map(|rank| Process::rank("sum", &job, rank, 3)) {
        assert!(rank.line().parse::<u64>().is_ok());
    }
}

fn segments_are_private() {
    let job = running("loop registered", 2);
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", job[1].id())).unwrap();
    let shared: Vec<&str> = maps
        .lines()
        .filter(|line| line.contains(" rw-s "))
        .collect();
    assert!(
        shared.len() >= 3
            && shared
                .iter()
                .all(|line| line.ends_with("/memfd:shardwright (deleted)")),
        "{shared:#?}"
    );
    let modes: Vec<u32> = segments(job[1].id())
        .iter()
        .map(|path| path.metadata().unwrap().permissions().mode() & 0o777)
        .collect();
    assert_eq!(modes, [0o600; 2]);
}

fn two_jobs() {
    let names = [new_job(), new_job()];
    let mut ranks = [(0, 0), (1, 0), (1, 1), (0, 1)]
        .map(|(job, rank)| Process::rank("sum", &names[job], rank, 2));
    for [a, b] in [[0, 3], [1, 2]] {
        let ids = (u64::from(ranks[a].id()) + u64::from(ranks[b].id())).to_string();
        assert_eq!([ranks[a].line(), ranks[b].line()], [ids.as_str(); 2]);
    }
}

fn misfits() {
    let job = new_job();
    all_say(
        &mut [0, 1, 1].map(|rank| Process::rank("sum", &job, rank, 3)),
        "two processes of job",
    );
    let mut differing =
        [(0, 2), (1, 3)].map(|(rank, ranks)| Process::rank("sum", &job, rank, ranks));
    all_say(
        &mut differing,
        "ranks differ in their shape, scratch or version: rank 0 has 2 ranks",
    );
    all_say(
        &mut [Process::rank("sum", "none", 0, 2)],
        "the launcher does not identify its job",
    );
}

fn too_little_memory() {
    all_say(&mut Process::job("sum poor", 3), "too little shared memory");
    all_say(
        &mut Process::job("allocate", 2),
        "too little shared memory: 1125899906842624 bytes are needed",
    );
}
