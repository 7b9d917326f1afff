//! Starting processes as an ordinary user: many ranks, leftovers, other hosts, stores and forks.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};
use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism, Plan, Rank};
use shardwright_det_runtime::{Communicator, Error, Op, Options, Store};

use crate::Test;
use crate::faults::{all_say, segments};
use crate::processes::{Process, new_job};

pub const TESTS: &[Test] = &[
    (
        "an_ordinary_user_starts_256_ranks_with_1024_descriptors",
        many_ranks,
    ),
    (
        "128_ranks_make_the_usual_groups_in_under_1_gib",
        usual_groups,
    ),
    ("groups_come_and_go_without_using_anything_up", many_groups),
    ("a_forked_child_changes_nothing_of_its_parent", forked_child),
    (
        "a_rank_left_over_from_an_earlier_launch_does_not_join",
        leftovers,
    ),
    (
        "a_job_on_several_hosts_is_refused_with_that_reason",
        several_hosts,
    ),
    (
        "a_store_names_who_is_missing_and_cannot_be_used_twice",
        stores,
    ),
];

/// A rank's part, if `role` is one of this file's.
pub fn play(role: &str) -> Option<Result<(), Error>> {
    let work = match role {
        "many-ranks" => sum_ranks,
        "usual-groups" => use_the_usual_groups,
        "many-groups" => make_many_groups,
        "fork" => fork_between_calls,
        _ => return None,
    };
    let limit = Some(1024);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit,
            maximum: limit,
        },
    )
    .unwrap();
    Some(Communicator::from_launcher(&Options::default()).and_then(work))
}

fn sum_ranks(mut world: Communicator) -> Result<(), Error> {
    let mut buffer = vec![world.rank(); 5000];
    world.all_reduce(&mut buffer, Op::Sum)?;
    assert!(buffer == vec![world.ranks() * (world.ranks() - 1) / 2; 5000]);
    Ok(())
}

fn shared_bytes() -> u64 {
    segments(std::process::id())
        .iter()
        .map(|path| 512 * path.metadata().unwrap().blocks())
        .sum()
}

fn use_the_usual_groups(mut world: Communicator) -> Result<(), Error> {
    let rank = Rank(world.rank());
    let degrees = Parallelism {
        tp: 4,
        cp: 2,
        pp: 4,
        ep: 4,
        ..Default::default()
    };
    let mut plan = Plan::new(world.ranks()).unwrap();
    plan.add_usual(&Meshes::new(world.ranks(), degrees, AxisOrder::default()).unwrap())
        .unwrap();
    let mut everyone = world.subgroup(&(0..world.ranks()).collect::<Vec<_>>())?;
    let mut groups = plan.realize(world).unwrap();
    let mut buffer = vec![0u8; 1 << 20];
    for place in plan.memberships(rank) {
        buffer.fill(1);
        groups
            .get(place.family)
            .unwrap()
            .all_reduce(&mut buffer, Op::Sum)?;
        assert_eq!(usize::from(buffer[777]), place.members.ranks().count());
    }
    everyone.barrier()?;
    let bytes = shared_bytes();
    assert!((128 << 22..1 << 30).contains(&bytes), "{bytes} bytes");
    everyone.barrier()
}

fn make_many_groups(mut world: Communicator) -> Result<(), Error> {
    let everyone: Vec<u32> = (0..world.ranks()).collect();
    let before = shared_bytes();
    world.barrier()?;
    let mut groups = (0..300)
        .map(|_| world.subgroup(&everyone))
        .collect::<Result<Vec<_>, _>>()?;
    groups.iter_mut().try_for_each(Communicator::barrier)?;
    drop(groups);
    world.barrier()?;
    assert_eq!(shared_bytes(), before);
    world.barrier()
}

#[allow(unsafe_code)]
fn fork_between_calls(mut world: Communicator) -> Result<(), Error> {
    let mut gradients = world.allocate::<u32>(100_000)?;
    gradients.fill(1);
    let background = world.subgroup(&[0, 1])?.into_background()?;
    let receiving = world.start_receive(vec![0u32], 1 - world.rank(), 0);
    // SAFETY: the child only uses this library, which is the point, and ends without returning.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let sees_its_copy = gradients[5] == 1;
        gradients.fill(9);
        let is_refused = matches!(world.barrier(), Err(Error::Forked))
            && matches!(
                background
                    .start((), |group, ()| group.barrier())
                    .wait()
                    .unwrap_err()
                    .error,
                Error::Forked
            );
        drop((gradients, receiving, background, world));
        // SAFETY: this ends the child without running the parent's handlers.
        unsafe { libc::_exit(i32::from(!(sees_its_copy && is_refused))) };
    }
    let mut status = -1;
    // SAFETY: the pointer is to an integer.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!(status, 0);
    // The other rank waits long enough to look for signs that this one has gone.
    std::thread::sleep(Duration::from_millis(400 * u64::from(world.rank())));
    world.all_reduce(&mut gradients, Op::Sum)?;
    assert!(*gradients == [2; 100_000]);
    world.send(&[7u32], 1 - world.rank())?;
    assert_eq!(receiving.wait()?, [7]);
    background.into_inner().barrier()
}

fn many_ranks() {
    all_say(&mut Process::job("many-ranks", 256), "done");
}

fn usual_groups() {
    all_say(&mut Process::job("usual-groups", 128), "done");
}

fn many_groups() {
    all_say(&mut Process::job("many-groups", 8), "done");
}

fn forked_child() {
    all_say(&mut Process::job("fork", 2), "done");
}

fn leftovers() {
    for leftover in [0, 1] {
        let job = new_job();
        let mut old = Process::rank("sum announced", &job, leftover, 2);
        assert_eq!(old.line(), "joining");
        std::thread::sleep(Duration::from_millis(300));
        // The rank that completes the job comes first, and the leftover's rival a little later.
        let first = Process::rank("sum", &job, 1 - leftover, 2);
        std::thread::sleep(Duration::from_millis(200));
        all_say(
            &mut [old, first, Process::rank("sum", &job, leftover, 2)],
            "two processes of job",
        );
    }
}

fn several_hosts() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let table = folder.path().join("table.json");
    std::fs::write(
        &table,
        r#"{"server_list": [{"device": [{}, {}]}, {"device": [{}, {}]}]}"#,
    )
    .unwrap();
    let torch = [("RANK", "1"), ("WORLD_SIZE", "4"), ("MASTER_PORT", "1")];
    let ascend = [
        ("RANK_ID", "0"),
        ("RANK_SIZE", "4"),
        ("RANK_TABLE_FILE", table.to_str().unwrap()),
    ];
    for (variables, more, reason) in [
        (
            &torch,
            ("LOCAL_WORLD_SIZE", "2"),
            "2 of the job's 4 ranks are on this machine",
        ),
        (
            &torch,
            ("GROUP_RANK", "1"),
            "GROUP_RANK=1 says that the job is on several hosts",
        ),
        // This address is reserved for documentation. It is only compared with the machine's own.
        (
            &torch,
            ("MASTER_ADDR", "192.0.2.1"),
            "rank 0 is at \"192.0.2.1\", which is not this host",
        ),
        (&ascend, ("JOB_ID", "1"), "no server of the rank table"),
    ] {
        let line = Process::with_variables("sum", variables.iter().copied().chain([more])).line();
        assert!(
            line.starts_with(reason) && line.contains("other hosts"),
            "{line}"
        );
    }
    let line = Process::rank("sum impatient", &new_job(), 0, 2).line();
    assert!(
        line.starts_with("rank 1 did not arrive within 3s on this host")
            && line.contains("other hosts"),
        "{line}"
    );
}

#[derive(Default)]
struct Table(Mutex<HashMap<String, Vec<u8>>>);

impl Store for Table {
    fn set(&self, key: &str, value: &[u8]) -> std::io::Result<()> {
        self.0.lock().unwrap().insert(key.into(), value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> std::io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().get(key).cloned())
    }
}

fn stores() {
    let start = |table: &Table, present: &[u32], options: Options| -> Vec<String> {
        let join =
            |rank| match Communicator::from_store(table, rank, 3, &options).and_then(sum_ranks) {
                Ok(()) => "done".into(),
                Err(error) => error.to_string(),
            };
        std::thread::scope(|scope| {
            let threads: Vec<_> = present
                .iter()
                .map(|&rank| scope.spawn(move || join(rank)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .collect()
        })
    };
    let table = Table::default();
    assert_eq!(start(&table, &[0, 1, 2], Options::default()), ["done"; 3]);
    assert!(start(&table, &[1], Options::default())[0].contains("a prefix of its own"));
    let impatient = Options::default().with_timeout(Duration::from_secs(1));
    let errors = start(&Table::default(), &[0, 1], impatient);
    assert!(
        errors
            .iter()
            .all(|error| error.starts_with("rank 2 did not arrive within 1s")),
        "{errors:?}"
    );
    // Rank 1 gives up while rank 2 is still to come, and rank 0 does not wait ten minutes for that.
    let table = Table::default();
    std::thread::scope(|scope| {
        let first = scope.spawn(|| start(&table, &[0], Options::default()));
        while table.get("shardwright/job").unwrap().is_none() {
            std::thread::yield_now();
        }
        start(&table, &[1], Options::default().with_interrupt(|| true));
        assert!(first.join().unwrap()[0].starts_with("rank 1 is gone"));
    });
    assert!(start(&table, &[2], Options::default())[0].starts_with("rank 0 is gone"));
    let interrupted = Options::default().with_interrupt(|| true);
    assert_eq!(
        start(&Table::default(), &[1], interrupted),
        ["the call was interrupted"]
    );
}
