//! The processes that play the ranks of `--backend shm`. None outlives the command.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Context, anyhow, ensure};
use shardwright_commands::Error;
use shardwright_det_runtime::{self as runtime, Communicator, Options, Shape};

/// Tells a process that we started its rank, its parent and its job.
const WORKER: &str = "SHARDWRIGHT_WORKER";
const MOST_RANKS: u32 = 1024;

/// Ranks 1 and up. They are static because the runtime asks about them through a plain function.
static WORKERS: Mutex<Vec<Child>> = Mutex::new(Vec::new());
static HAS_STARTED: AtomicBool = AtomicBool::new(false);

fn workers() -> MutexGuard<'static, Vec<Child>> {
    WORKERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The words that start this program again, if they are not its executable and its arguments.
pub static AGAIN: OnceLock<Vec<OsString>> = OnceLock::new();

/// This same command line, to be run in another process.
fn again() -> std::io::Result<Command> {
    let words = match AGAIN.get() {
        Some(words) => words.clone(),
        None => {
            let arguments = std::env::args_os().skip(1);
            [std::env::current_exe()?.into()]
                .into_iter()
                .chain(arguments)
                .collect()
        }
    };
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    Ok(command)
}

/// Ends the workers when it is dropped.
struct Reaper;

impl Drop for Reaper {
    fn drop(&mut self) {
        for mut worker in workers().drain(..) {
            // It may have ended by itself, and there is nothing else to do about a failure.
            let _ = worker.kill().and_then(|()| worker.wait());
        }
    }
}

/// The rank of a worker that has ended. One that a signal ended comes first, as the others may only
/// have left because of it.
fn ended_worker() -> Option<u32> {
    let mut workers = workers();
    let ended = (1..)
        .zip(workers.iter_mut())
        .filter_map(|(rank, worker)| Some((worker.try_wait().ok()??.code().is_some(), rank)));
    ended.min().map(|(_, rank)| rank)
}

/// Plays rank 0 and runs this same command line again for each other rank, or plays the rank that
/// this process was started for.
pub fn on_processes<R>(
    shape: Shape<'_>,
    options: Options,
    run_one: impl Fn(Communicator) -> Result<Option<R>, Error>,
) -> anyhow::Result<Option<R>> {
    let options = options.with_unique_job_name();
    if let Ok(worker) = std::env::var(WORKER) {
        let [rank, parent, job] = worker.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            anyhow::bail!("{WORKER} is malformed");
        };
        end_with_parent(parent.parse()?)?;
        let world = Communicator::shared_memory(job, rank.parse()?, shape, &options)?;
        return Ok(run_one(world)?);
    }
    let ranks = shape.ranks();
    ensure!(
        ranks <= MOST_RANKS,
        "{ranks} ranks are more than the {MOST_RANKS} processes that this command starts"
    );
    let job = format!("{:x}", RandomState::new().hash_one(0));
    let _reaper = Reaper;
    for rank in 1..ranks {
        let started = again()?
            .env(WORKER, format!("{rank} {} {job}", std::process::id()))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn();
        workers().push(started.with_context(|| format!("could not start rank {rank}"))?);
    }
    // The runtime cannot know of a rank that dies before it has said a word, but its parent can.
    let options = options.with_interrupt(|| !HAS_STARTED.load(Relaxed) && ended_worker().is_some());
    let world = Communicator::shared_memory(&job, 0, shape, &options);
    HAS_STARTED.store(true, Relaxed);
    world
        .map_err(Into::into)
        .and_then(run_one)
        .map_err(|error| {
            let rank = match error {
                Error::Runtime(runtime::Error::Interrupted) => ended_worker(),
                _ => error.culprit(),
            };
            rank.and_then(last_words).unwrap_or(error.into())
        })
}

/// Why a worker has failed, in its own words if it had time for any.
fn last_words(rank: u32) -> Option<anyhow::Error> {
    let worker = workers().swap_remove((rank as usize).checked_sub(1)?);
    let output = worker.wait_with_output().ok()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let status = output.status;
    Some(match said.trim().strip_prefix("error: ") {
        Some(cause) => anyhow!("rank {rank}: {cause}"),
        None => anyhow!("rank {rank} is gone: its process ended with {status}"),
    })
}

#[cfg(target_os = "linux")]
fn end_with_parent(parent: u32) -> anyhow::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // It may have ended before that took effect.
    ensure!(
        std::os::unix::process::parent_id() == parent,
        "the command that started this rank has ended"
    );
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn end_with_parent(_: u32) -> anyhow::Result<()> {
    Ok(())
}
