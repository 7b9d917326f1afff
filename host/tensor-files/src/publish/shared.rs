//! Several processes filling one output, with nothing in common but the file system.
//!
//! No process is indispensable. Each takes whatever tasks are free, and gives the files that it finishes to the
//! [pool](super::pool). One then moves them into its own holder, and publishes that as a lone process does.
//! Nothing stays behind to say so: the others know the result by its files.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::destination::{POOL, digest};
use super::holder::Holder;
use super::pool::{self, IDLE, Pool};
use super::{Contribution, Output, Progress, create_folders_of, disk};
use crate::error::{At, Error, Result};
use crate::parallel;

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const MAX_CHECKS: usize = 256;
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

/// Whether the destination looks as if this process's peers had just written it.
pub(super) fn may_be_published(output: &Output<'_>) -> bool {
    let folder = output.destination.path();
    let is_new = |name: &&Path| {
        let written = stamp(&folder.join(name)).map(|stamp| stamp.modified);
        written.is_some_and(|time| time.elapsed().unwrap_or_default() < IDLE)
    };
    let names = output.names();
    let is_whole = names.iter().all(|name| folder.join(name).exists());
    (is_whole && names.iter().any(is_new)) || pool_of(output).exists()
}

fn pool_of(output: &Output<'_>) -> PathBuf {
    let identity = format!(
        "{} {:?} {:?} {}",
        env!("CARGO_PKG_VERSION"),
        (output.settings, output.names()),
        output.source.fingerprint(),
        output.source.sources.versions(),
    );
    let destination = output.destination;
    destination.hidden_folder(&format!("{POOL}{}", digest(&identity)))
}

pub(super) fn write(
    output: &Output<'_>,
    processes: Processes,
    progress: Progress<'_>,
) -> Result<Contribution> {
    let (destination, folder) = (output.destination, pool_of(output));
    destination.prepare(Some(&folder))?;
    let (pool, holder) = Pool::join(&folder, processes.rank, processes.patience).at(&folder)?;
    let mut share = Share {
        output,
        processes,
        progress,
        pool,
        holder,
        // A fixed number, so that what a killed launch did holds for one with other processes.
        checks: output.source.tensors().len().min(MAX_CHECKS),
        seen: HashMap::new(),
        done: Contribution::default(),
    };
    // A peer that publishes after this check also removes this process's holder, which ends its work.
    let checked = destination.check(&output.names());
    share.done.came_late = checked.is_err();
    let result = match checked.and_then(|_| share.work()) {
        Err(error) if !matches!(error, Error::Stopped) => {
            share.await_result().then_some(()).ok_or(error)
        }
        other => other,
    };
    let done = share.done;
    drop(share);
    // After a failure, the last process clears up. A peer that still has a holder may also be about to publish.
    pool::remove(&folder, |_| !done.published);
    if done.published {
        destination.remove_other_pools();
    }
    result.map(|()| done)
}

/// What a rename keeps of a file, and no other file has.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    len: u64,
    modified: SystemTime,
}

fn stamp(path: &Path) -> Option<Stamp> {
    let found = path.metadata().ok()?;
    Some(Stamp {
        inode: found.ino(),
        len: found.len(),
        modified: found.modified().ok()?,
    })
}

/// One process's view of the work. Its tasks are the large files, then the checks of each part of the
/// source, and last the publishing.
struct Share<'a, 'files> {
    output: &'a Output<'files>,
    processes: Processes,
    progress: Progress<'a>,
    pool: Pool,
    holder: Holder,
    checks: usize,
    /// Some of the files that were in the pool, by their tasks.
    seen: HashMap<usize, Stamp>,
    done: Contribution,
}

impl Share<'_, '_> {
    /// Ends once the output is in place, or with an error, which may be that a peer has published and cleared up.
    fn work(&mut self) -> Result<()> {
        let (output, started) = (self.output, Instant::now());
        let publishing = output.large.len() + self.checks;
        let mut pause = FIRST_PAUSE;
        let mut ready_since = None;
        output.source.leave_checksums_to_checks();
        loop {
            output.source.sources.check_not_stopped()?;
            self.pool.refresh();
            if !self.holder.output().exists() {
                let problem = "another run has written it meanwhile";
                return Err(Error::invalid(output.destination.given(), problem));
            }
            self.note_a_file();
            if self.check_source()? || self.write_files()? {
                continue;
            }
            let waiting = Vec::from_iter((0..publishing).filter(|&task| !self.pool.is_done(task)));
            if waiting.is_empty()
                && self.may_publish(started, *ready_since.get_or_insert_with(Instant::now))
            {
                if self.take(publishing)? {
                    return self.publish(publishing);
                }
                self.pool.watch(publishing);
            }
            waiting.into_iter().for_each(|task| self.pool.watch(task));
            std::thread::sleep(pause.min(self.processes.patience));
            pause = LONGEST_PAUSE.min(pause + pause / 4);
        }
    }

    /// The publisher reports the result. So a very short job waits a moment for processes that are still starting,
    /// and rank 0 goes first, since users look for the report in its output.
    fn may_publish(&self, started: Instant, ready: Instant) -> bool {
        let (
            Processes {
                rank,
                count,
                patience,
            },
            ranks,
        ) = (self.processes, self.pool.ranks());
        let are_all_here = ranks.len() >= count as usize || started.elapsed() >= patience / 10;
        are_all_here && (rank == 0 || !ranks.contains(&0) || ready.elapsed() >= patience / 4)
    }

    fn take(&mut self, task: usize) -> Result<bool> {
        self.pool.take(task).at(self.output.destination.given())
    }

    /// Remembers a finished file, by which to know the result.
    fn note_a_file(&mut self) {
        if self.seen.is_empty() {
            let mut done = (0..self.output.large.len()).filter(|&task| self.pool.is_done(task));
            let found = done.find_map(|task| Some((task, stamp(&self.pool.file(task))?)));
            self.seen.extend(found);
        }
    }

    /// Whether the destination has all its files, and among them one from this pool.
    fn is_published(&self) -> bool {
        let (folder, names) = (self.output.destination.path(), self.output.names());
        let is_there =
            |(&task, &seen): (&usize, &Stamp)| stamp(&folder.join(names[task])) == Some(seen);
        disk::look(|| {
            self.seen.iter().any(is_there) && names.iter().all(|name| folder.join(name).exists())
        })
    }

    /// After an error: whether the output is in place all the same. A process that came too late to see a file
    /// compares the destination with what it would have written.
    fn await_result(&self) -> bool {
        self.output.destination.await_turn(self.processes.patience);
        self.is_published()
            || (may_be_published(self.output) && disk::look(|| self.output.is_in_place()))
    }

    /// Checks one part of the source, if any is free.
    fn check_source(&mut self) -> Result<bool> {
        for part in self.processes.in_turn(self.checks) {
            let task = self.output.large.len() + part;
            if self.take(task)? {
                let source = self.output.source;
                self.pool
                    .holding(&[task], || source.verify_part(part, self.checks))?;
                self.pool.mark_done(task);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Writes a run of files, if any is free.
    fn write_files(&mut self) -> Result<bool> {
        let output = self.output;
        let fair_share = output.large.len() / self.processes.count as usize;
        let most = fair_share.clamp(1, parallel::threads());
        let mut tasks = Vec::new();
        for task in self.processes.in_turn(output.large.len()) {
            if tasks.len() < most && self.take(task)? {
                tasks.push(task);
            }
        }
        if tasks.is_empty() {
            return Ok(false);
        }
        let own = self.holder.output();
        self.pool.holding(&tasks, || {
            output.write_large(&tasks, &own, self.progress)?;
            // Others will trust these files, whatever becomes of this process.
            output.source.sources.check_all_that_was_read()
        })?;
        for &task in &tasks {
            let file = own.join(&output.large[task].0);
            self.seen.extend(stamp(&file).map(|stamp| (task, stamp)));
            disk::rename(&file, &self.pool.file(task)).at(output.destination.given())?;
            self.pool.mark_done(task);
        }
        self.done.files += tasks.len();
        Ok(true)
    }

    fn publish(&mut self, task: usize) -> Result<()> {
        // A publisher may have died before it cleared up.
        if self.is_published() {
            return Ok(());
        }
        let (output, own) = (self.output, self.holder.output());
        let written = self.pool.holding(&[task], || {
            let mut lost = Vec::new();
            for (task, (name, _)) in output.large.iter().enumerate() {
                create_folders_of(&own, name).at(output.destination.given())?;
                if disk::rename(&self.pool.file(task), &own.join(name)).is_err() {
                    lost.push(task);
                }
            }
            output
                .finish(&lost, &self.holder, self.progress)
                .map(|()| lost.len())
        })?;
        self.done.files += written;
        self.done.published = true;
        Ok(())
    }
}
