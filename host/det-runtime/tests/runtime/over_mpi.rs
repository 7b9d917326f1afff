//! The MPI back end, under Open MPI's `mpirun`, with one machine divided into servers.

use std::process::Command;
use std::time::Duration;

use shardwright_det_runtime::{Communicator, Op, Options, Shape};

use crate::processes::{Process, ROLE};
use crate::{Test, faults, suite};

pub const TESTS: &[Test] = &[
    ("the_suite", the_suite),
    ("interleaved_ranks_give_the_same_bits", interleaved_ranks),
    ("a_stalled_rank_is_named_on_every_server", a_stalled_rank),
    (
        "a_killed_rank_is_named_where_mpirun_lets_the_job_live",
        a_killed_rank,
    ),
    (
        "every_pair_of_different_calls_is_refused_on_both_sides",
        pairs,
    ),
    ("one_thread_may_start_mpi_and_another_end_it", other_threads),
    ("a_program_that_owns_mpi_gets_errors_and_no_abort", hosted),
    (
        "a_job_that_mpi_did_not_start_is_not_taken_for_a_job_of_one",
        under_another_launcher,
    ),
    ("counts_above_2_to_the_31_go_in_pieces", huge_counts),
];

pub fn play(role: &str) {
    let (role, argument) = role.split_once(' ').unwrap_or((role, ""));
    match role {
        "suite" => {
            let shape =
                Shape::from_ends(suite::SHAPES[argument.parse::<usize>().unwrap()]).unwrap();
            let mut world = Communicator::mpi_with_servers(&suite::options(), |rank| {
                shape.server_of(rank).unwrap()
            })
            .unwrap();
            assert_eq!(world.shape().servers(), shape.servers());
            suite::calls::calls_allocate_nothing_after_the_first(&mut world);
            suite::run(&mut world);
        }
        // The next two are also run between network namespaces, by the interop checks.
        "hosts" => {
            let mut world = Communicator::mpi(&suite::options()).unwrap();
            assert_eq!(world.shape().servers().to_string(), argument);
            suite::run(&mut world);
        }
        "until-cut" => {
            let (seconds, argument) = argument.split_once(' ').unwrap();
            let (kind, argument) = argument.split_once(' ').unwrap();
            let timeout = Duration::from_secs(seconds.parse().unwrap());
            let mut world = Communicator::mpi(&Options::default().with_timeout(timeout)).unwrap();
            let error = faults::sum_for_ever(&mut world, kind).unwrap_err();
            // A host that is cut off cannot send its output to `mpirun`.
            std::fs::write(format!("{argument}/{}", world.rank()), error.to_string()).unwrap();
            std::thread::sleep(Duration::from_secs(600));
        }
        "pairs" => {
            let mut world = Communicator::mpi_with_servers(&suite::options(), |rank| rank).unwrap();
            suite::pairs::all_pairs(&mut world);
        }
        "other-thread" => {
            let start = std::thread::spawn(|| {
                Communicator::mpi_with_servers(&suite::options(), |rank| rank)
            });
            start.join().unwrap().unwrap().barrier().unwrap();
        }
        "hosted" => in_a_program_that_owns_mpi(),
        "singleton" => return println!("{}", Communicator::mpi(&Options::default()).unwrap_err()),
        "interleaved" => {
            let mut world =
                Communicator::mpi_with_servers(&suite::options(), |rank| rank % 2).unwrap();
            assert_eq!(world.shape().servers(), 8);
            suite::run(&mut world);
        }
        "huge" => {
            const LEN: usize = (1 << 31) + 5;
            let mut world =
                Communicator::mpi_with_servers(&Options::default(), |rank| rank).unwrap();
            let (mut buffer, marks) = (vec![0u8; LEN], [0, 1 << 30, (1 << 31) - 1, LEN - 1]);
            if world.rank() == 0 {
                (1..)
                    .zip(marks)
                    .for_each(|(value, mark)| buffer[mark] = value);
            }
            world.broadcast(&mut buffer, 0).unwrap();
            world.all_reduce(&mut buffer, Op::Sum).unwrap();
            assert_eq!(marks.map(|mark| buffer[mark]), [2, 4, 6, 8]);
        }
        _ => {
            let options = Options::default()
                .with_timeout(Duration::from_secs(if role == "stall" { 2 } else { 600 }));
            let per_server: u32 = argument.parse().unwrap();
            let mut world =
                Communicator::mpi_with_servers(&options, |rank| rank / per_server).unwrap();
            world.barrier().unwrap();
            match (world.rank(), role) {
                (3, "stall") => std::thread::sleep(Duration::from_secs(600)),
                (3, _) => rustix::process::kill_process(
                    rustix::process::getpid(),
                    rustix::process::Signal::KILL,
                )
                .unwrap(),
                _ => println!(
                    "{}",
                    faults::sum_for_ever(&mut world, "private").unwrap_err()
                ),
            }
            // Until the test has heard all ranks, none may make `mpirun` end the job.
            std::thread::sleep(Duration::from_secs(600));
        }
    }
    println!("done");
}

/// The program has started MPI without support for threads, and ends it while we still need it.
fn in_a_program_that_owns_mpi() {
    let universe = mpi::initialize().unwrap();
    let mut world = Communicator::mpi_with_servers(&suite::options(), |rank| rank).unwrap();
    let error =
        std::thread::scope(|scope| scope.spawn(|| world.barrier()).join().unwrap()).unwrap_err();
    assert!(
        error.to_string().contains("this is not its main thread"),
        "{error}"
    );
    let peer = 1 - world.rank();
    let sending = world.start_send(vec![3u8; 100_000], peer, 0);
    assert!(
        world
            .start_receive(vec![0u8; 100_000], peer, 0)
            .wait()
            .unwrap()
            == [3; 100_000]
    );
    sending.wait().unwrap();
    drop(universe);
    let error = world.barrier().unwrap_err();
    assert!(
        error.to_string().contains("the program has ended MPI"),
        "{error}"
    );
}

fn mpirun(ranks: u64, flags: &[&str], role: &str) -> (Process, tempfile::TempDir) {
    let mut command = Command::new("mpirun");
    command.args(
        "--oversubscribe --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo".split(' '),
    );
    command
        .args(flags)
        .args(["-n", &ranks.to_string()])
        .arg(std::env::current_exe().unwrap());
    // Launchers that start at the same time race to make a shared session folder.
    let session = tempfile::tempdir().unwrap();
    command.env("TMPDIR", session.path());
    if rustix::process::geteuid().is_root() {
        command
            .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
            .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
    }
    (
        Process::start(command.env(ROLE, format!("mpi {role}"))),
        session,
    )
}

fn completes(ranks: u64, role: &str) {
    let (mut job, _session) = mpirun(ranks, &[], role);
    (0..ranks).for_each(|_| assert_eq!(job.line(), "done", "{role}"));
    assert!(job.succeeds());
}

fn the_suite() {
    for (index, ends) in suite::SHAPES.iter().enumerate() {
        completes(ends[ends.len() - 1], &format!("suite {index}"));
    }
}

fn interleaved_ranks() {
    completes(8, "interleaved");
}

fn pairs() {
    completes(2, "pairs");
}

fn other_threads() {
    completes(2, "other-thread");
}

fn hosted() {
    completes(2, "hosted");
}

fn under_another_launcher() {
    let (mut job, _session) = mpirun(1, &["-x", "RANK=1", "-x", "WORLD_SIZE=2"], "singleton");
    let line = job.line();
    assert!(
        line.starts_with("MPI sees a job of one rank, and RANK=1 WORLD_SIZE=2 says"),
        "{line}"
    );
    assert!(job.succeeds());
}

fn huge_counts() {
    completes(2, "huge");
}

fn three_ranks_say((mut job, _session): (Process, tempfile::TempDir), message: &str) {
    let lines = [(); 3].map(|()| job.line());
    // Unlike a kill, this lets `mpirun` end its ranks.
    job.signal(rustix::process::Signal::TERM);
    job.succeeds();
    assert!(
        lines.iter().all(|line| line.starts_with(message)),
        "{lines:?}"
    );
}

fn a_stalled_rank() {
    three_ranks_say(mpirun(4, &[], "stall 2"), "rank 3 did not arrive within 2s");
}

fn a_killed_rank() {
    for role in ["die 2", "die 1"] {
        three_ranks_say(mpirun(4, &["--enable-recovery"], role), "rank 3 is gone");
    }
}
