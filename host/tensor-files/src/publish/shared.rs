//! Several processes filling one output, with nothing in common but the file system.
//!
//! No process is indispensable. Each takes whatever tasks are free, writes a file in a folder of
//! its own and renames it into the output, so a task that is done twice does no harm. An attempt
//! is a hidden folder, named for a digest of the source and the settings.
//!
//! What a killed attempt finished is as good as new, so the next launch goes on from there. If the
//! publisher dies with the output in its hands, the others start an attempt with the next number.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::attempt::{
    Attempt, DRAFTS, KIND, LEFT, RECEIPT, TASKS, WRITERS, is_idle, remove_attempts,
};
use super::destination::{OUTPUT, digest, is_not_empty};
use super::{Contribution, Output, Progress, access, create_folders_of, staging};
use crate::error::{At, Error, Result};
use crate::{files, parallel};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const DEFAULT_PATIENCE: Duration = Duration::from_secs(10);

/// This process's place among those that share one reshard on a common file system.
///
/// Every process plans and writes the same reshard, and each call returns once the whole output is
/// in place. The files are dealt out as processes come free, so one that dies, starts late or never
/// starts only costs time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processes {
    rank: u32,
    count: u32,
    patience: Duration,
}

impl Processes {
    /// Process `rank` of `count`.
    ///
    /// # Errors
    /// If `rank` is not below `count`.
    pub fn new(rank: u32, count: u32) -> Result<Self> {
        if rank >= count {
            let problem = format!("there is no rank {rank} among {count} processes");
            return Err(Error::options(problem));
        }
        Ok(Self {
            rank,
            count,
            patience: DEFAULT_PATIENCE,
        })
    }

    /// How long a process may give no sign of life before another takes over its files; 10 s by
    /// default. Give every process the same.
    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// `0..len`, starting at this process's own share, so that processes seldom want the same task.
    fn in_turn(self, len: usize) -> impl Iterator<Item = usize> {
        let first = (len as u128 * u128::from(self.rank) / u128::from(self.count)) as usize;
        (first..len).chain(0..first)
    }
}

/// Whether the destination is, or is just becoming, the work of this process's peers.
pub(super) fn is_published_by_peers(output: &Output<'_>, processes: Processes) -> bool {
    let share = Share::new(output, processes, &|_| {});
    let mut attempts = share.attempts().into_iter();
    attempts.any(|(_, folder)| folder.join(RECEIPT).exists() && !share.has_left(&folder))
}

pub(super) fn write(
    output: &Output,
    processes: Processes,
    progress: Progress,
) -> Result<Contribution> {
    let mut share = Share::new(output, processes, progress);
    staging::remove_abandoned(output.destination);
    let mut joined = None;
    // The publisher clears away unfinished work, which makes a slow process fail at it.
    let result = share.run(&mut joined);
    let published = result.or_else(|error| share.published().ok_or(error));
    match joined {
        Some(attempt) if published.is_err() => attempt.abandon(),
        // Its own folder goes before the attempt that holds it.
        other => drop(other),
    }
    let published = published?;
    let left = published.join(LEFT);
    let _ = File::create(left.join(processes.rank.to_string()));
    if files::list(&left).is_ok_and(|left| left.len() >= processes.count as usize) {
        let _ = fs::remove_dir_all(published);
    }
    Ok(share.done)
}

/// One process's view of the work. Its tasks are the large files, then the comparing of copies in
/// each part of the source, and last the publishing.
struct Share<'a, 'files> {
    output: &'a Output<'files>,
    processes: Processes,
    /// Starts the names of this work's attempts, after the destination's own prefix.
    kind: String,
    checks: usize,
    progress: Progress<'a>,
    done: Contribution,
}

impl<'a, 'files> Share<'a, 'files> {
    fn new(output: &'a Output<'files>, processes: Processes, progress: Progress<'a>) -> Self {
        let identity = format!(
            "{} {} {:?} {:?} {}",
            env!("CARGO_PKG_VERSION"),
            processes.count,
            (output.settings, output.names()),
            output.source.fingerprint(),
            output.source.sources.versions(),
        );
        Self {
            output,
            processes,
            kind: format!("{KIND}{}-", digest(&identity)),
            checks: output.source.tensors().len().min(processes.count as usize),
            progress,
            done: Contribution::default(),
        }
    }

    /// With their numbers, in order.
    fn attempts(&self) -> Vec<(u64, PathBuf)> {
        let numbered = |folder: PathBuf| {
            let number = folder.to_str()?.rsplit('-').next()?.parse().ok()?;
            Some((number, folder))
        };
        let folders = self.output.destination.hidden_folders(&self.kind);
        let mut attempts: Vec<_> = folders.into_iter().filter_map(numbered).collect();
        attempts.sort_unstable();
        attempts
    }

    /// If so, the attempt belongs to an earlier launch.
    fn has_left(&self, attempt: &Path) -> bool {
        let marker = attempt.join(LEFT).join(self.processes.rank.to_string());
        marker.exists()
    }

    /// The sizes and times of the output's files in `folder`, which a rename keeps.
    fn receipt(&self, folder: &Path) -> io::Result<String> {
        let mut listing = String::new();
        for name in self.output.names() {
            let file = folder.join(name).metadata()?;
            listing += &format!("{} {:?} ", file.len(), file.modified()?);
        }
        Ok(digest(&listing))
    }

    fn is_published(&self, attempt: &Path) -> bool {
        fs::read_to_string(attempt.join(RECEIPT)).is_ok_and(|receipt| {
            let found = self.receipt(self.output.destination.path());
            found.is_ok_and(|found| found == receipt)
        })
    }

    /// The attempt of this launch whose output is at the destination.
    fn published(&self) -> Option<PathBuf> {
        let mut folders = self.attempts().into_iter().map(|(_, folder)| folder);
        folders.find(|folder| !self.has_left(folder) && self.is_published(folder))
    }

    /// Returns the attempt that was published.
    fn run(&mut self, joined: &mut Option<Attempt>) -> Result<PathBuf> {
        let mut lowest = 0;
        loop {
            if let Some(published) = self.published() {
                return Ok(published);
            }
            let (number, folder) = self.latest_attempt(lowest)?;
            lowest = number + 1;
            if self.has_left(&folder) {
                continue;
            }
            let next = match Attempt::join(&folder, self.processes.rank, self.processes.patience) {
                // Its last process has just given it up.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                other => other.at(&folder)?,
            };
            if let Some(lost) = joined.take() {
                lost.abandon();
            }
            if self.work(joined.insert(next))? {
                return Ok(folder);
            }
        }
    }

    /// The latest attempt, or a new one if its number is below `lowest`.
    fn latest_attempt(&self, lowest: u64) -> Result<(u64, PathBuf)> {
        let latest = || self.attempts().pop().filter(|found| found.0 >= lowest);
        if let Some(found) = latest() {
            return Ok(found);
        }
        let destination = self.output.destination;
        self.output.source.sources.check_unchanged()?;
        if let Err(error) = destination.check(&self.output.names()) {
            return latest().ok_or(error);
        }
        remove_attempts(destination, is_idle);
        let workplace = destination.create_workplace()?;
        let prefix = destination.hidden_prefix(&self.kind);
        let folder = workplace.join(format!("{prefix}{lowest}"));
        // The attempt appears with all its parts, by a rename that only one process wins.
        let create = || {
            let mut draft = tempfile::Builder::new();
            let draft = draft.prefix(&prefix).suffix(".new");
            let draft = draft.permissions(access::private()).tempdir_in(workplace)?;
            for part in [TASKS, WRITERS, OUTPUT, LEFT] {
                fs::create_dir(draft.path().join(part))?;
            }
            fs::rename(draft.path(), &folder)
        };
        match create() {
            Err(error) if !is_not_empty(&error) => Err(error).at(destination.given()),
            _ => Ok((lowest, folder)),
        }
    }

    /// Returns whether the attempt was published; if not, its output was lost with its publisher.
    fn work(&mut self, attempt: &mut Attempt) -> Result<bool> {
        let publishing = self.output.large.len() + self.checks;
        let mut pause = FIRST_PAUSE;
        let mut ready_since = None;
        while !self.is_published(&attempt.folder) {
            self.output.source.sources.check_not_stopped()?;
            attempt.claims.refresh()?;
            if !attempt.folder.join(OUTPUT).exists() {
                if !attempt.claims.is_held(publishing) {
                    return Ok(self.is_published(&attempt.folder));
                }
            } else if self.check_copies(attempt)? || self.write_files(attempt)? {
                continue;
            } else if (0..publishing).all(|task| attempt.claims.is_done(task)) {
                // Rank 0 goes first, since users look for the report in its output.
                let waited = ready_since.get_or_insert_with(Instant::now).elapsed();
                let may_go = self.processes.rank == 0 || waited > self.processes.patience / 4;
                if may_go
                    && !attempt.claims.is_held(publishing)
                    && attempt.claims.take(publishing)?
                    && self.publish(attempt, publishing)?
                {
                    self.done.published = true;
                    return Ok(true);
                }
            } else {
                for task in 0..publishing {
                    if !attempt.claims.is_done(task) {
                        // This frees the tasks of dead processes.
                        attempt.claims.is_held(task);
                    }
                }
            }
            std::thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause + pause / 4);
        }
        Ok(true)
    }

    /// Compares the copies in one part of the source, if any is free.
    fn check_copies(&self, attempt: &mut Attempt) -> Result<bool> {
        for part in self.processes.in_turn(self.checks) {
            let task = self.output.large.len() + part;
            if attempt.claims.take(task)? {
                attempt.claims.holding(&[task], || {
                    self.output.source.verify_replicas_in(part, self.checks)?;
                    attempt.claims.mark_done(task)
                })?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes a run of files, if any is free.
    fn write_files(&mut self, attempt: &mut Attempt) -> Result<bool> {
        let large = &self.output.large;
        let fair_share = large.len() / self.processes.count as usize;
        let most = fair_share.clamp(1, parallel::threads());
        let mut tasks = Vec::new();
        for task in self.processes.in_turn(large.len()) {
            let follows = tasks.last().is_none_or(|last| task == last + 1);
            if tasks.len() == most || !follows {
                break;
            }
            if attempt.claims.take(task)? {
                tasks.push(task);
            }
        }
        let Some(&first) = tasks.first() else {
            return Ok(false);
        };
        let drafts = attempt.own.path().join(DRAFTS);
        let finished = attempt.folder.join(OUTPUT);
        attempt.claims.holding(&tasks, || {
            let numbers = first..first + tasks.len();
            self.output.write_large(numbers, &drafts, self.progress)?;
            tasks.iter().try_for_each(|&task| {
                let name = &large[task].0;
                create_folders_of(&finished, name)
                    .and_then(|()| fs::rename(drafts.join(name), finished.join(name)))
                    .or_else(|error| attempt.pass_over(error))
                    .at(&finished)?;
                attempt.claims.mark_done(task)
            })
        })?;
        self.done.files += tasks.len();
        Ok(true)
    }

    /// Returns `false` if another process has taken the output.
    fn publish(&self, attempt: &mut Attempt, task: usize) -> Result<bool> {
        let destination = self.output.destination;
        let folder = &attempt.folder;
        let published = attempt.claims.holding(&[task], || {
            let taken = attempt.own.path().join(OUTPUT);
            match fs::rename(folder.join(OUTPUT), &taken) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
                other => other.at(folder)?,
            }
            self.output.complete(&taken)?;
            let receipt = self.receipt(&taken).at(folder)?;
            fs::write(folder.join(RECEIPT), receipt).at(folder)?;
            destination.publish(&mut attempt.own, &self.output.names())?;
            Ok(true)
        })?;
        attempt.claims.release(task);
        if published {
            attempt.clear_writers();
            remove_attempts(destination, |other| other != folder);
        }
        Ok(published)
    }
}
