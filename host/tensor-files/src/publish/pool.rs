//! The hidden folder through which several processes share the work on one output.
//!
//! ```text
//! N.claim   a process is at task N, and keeps rewriting this; one that stops changing is a dead process's
//! N.done    task N is finished
//! N.file    the whole file that task N wrote, until the publisher moves it into its own output
//! RANK-…/   each process's holder
//! ```
//!
//! It is a cache, named for a digest of the source and the settings. Claims only spare work, and the publisher
//! writes any file that it does not find, so nothing goes wrong if a claim misleads or the pool is removed.
//! Only a watcher's own clock times a claim, since machines disagree about the time.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::disk;
use super::holder::{self, Holder};
use crate::files;

/// How many signs of life a process gives within the time that the others wait for one.
const BEATS: u32 = 10;
/// A hidden folder that has not changed for this long has no live process.
pub(super) const IDLE: Duration = Duration::from_secs(600);

pub(super) struct Pool {
    folder: PathBuf,
    patience: Duration,
    /// Its names, when it was last listed.
    listed: HashSet<String>,
    /// The tasks that were ever seen to be finished.
    done: HashSet<usize>,
    /// What each watched claim held, and since when.
    watched: HashMap<usize, (Vec<u8>, Instant)>,
}

impl Pool {
    /// Makes the pool if it is not there, and a holder in it.
    pub fn join(folder: &Path, rank: u32, patience: Duration) -> io::Result<(Self, Holder)> {
        let holder = loop {
            match disk::create_private_folder(folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
            match disk::look(|| Holder::new(folder, &format!("{rank}-"))) {
                // Its last process has just removed it.
                Err(error) if error.kind() == ErrorKind::NotFound && !folder.is_symlink() => {}
                other => break other?,
            }
        };
        // Its name can be foreseen, so someone else might have put files there.
        if folder.symlink_metadata()?.uid() != holder.path().metadata()?.uid() {
            return Err(io::Error::other("it belongs to another user"));
        }
        let pool = Self {
            folder: folder.into(),
            patience,
            listed: HashSet::new(),
            done: HashSet::new(),
            watched: HashMap::new(),
        };
        Ok((pool, holder))
    }

    pub fn refresh(&mut self) {
        let entries = disk::entries(&self.folder);
        let names = entries.iter().map(|path| files::name_of(path).into_owned());
        self.listed = names.collect();
        let done = self
            .listed
            .iter()
            .filter_map(|name| name.strip_suffix(".done"));
        self.done
            .extend(done.filter_map(|task| task.parse::<usize>().ok()));
    }

    /// The ranks that have a holder, as of the last [`refresh`](Self::refresh).
    pub fn ranks(&self) -> HashSet<u32> {
        let rank = |name: &String| name.split_once('-')?.0.parse().ok();
        self.listed.iter().filter_map(rank).collect()
    }

    pub fn file(&self, task: usize) -> PathBuf {
        self.folder.join(format!("{task}.file"))
    }

    fn claim(&self, task: usize) -> PathBuf {
        self.folder.join(format!("{task}.claim"))
    }

    pub fn is_done(&self, task: usize) -> bool {
        self.done.contains(&task)
    }

    pub fn mark_done(&mut self, task: usize) {
        let _ = disk::create_file(&self.folder.join(format!("{task}.done")));
        self.done.insert(task);
    }

    /// Takes a task that is not finished, and that no live process has.
    pub fn take(&mut self, task: usize) -> io::Result<bool> {
        if self.is_done(task) || !self.listed.insert(format!("{task}.claim")) {
            return Ok(false);
        }
        match disk::create_file(&self.claim(task)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            created => created.map(|_| true),
        }
    }

    /// Frees a task if its claim has stayed as it is for too long.
    pub fn watch(&mut self, task: usize) {
        let Ok(content) = fs::read(self.claim(task)) else {
            self.watched.remove(&task);
            return;
        };
        match self.watched.get(&task) {
            Some((before, since)) if *before == content => {
                if since.elapsed() >= self.patience {
                    let _ = disk::remove_file(&self.claim(task));
                    self.watched.remove(&task);
                }
            }
            _ => _ = self.watched.insert(task, (content, Instant::now())),
        }
    }

    /// Runs `work` while a thread keeps the claims alive. If it fails, they are released.
    pub fn holding<T, E>(
        &self,
        tasks: &[usize],
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let (finished, waiting) = mpsc::channel::<()>();
        let result = std::thread::scope(|scope| {
            let keep_alive = move || {
                let mut beat = 0;
                while waiting.recv_timeout(self.patience / BEATS) == Err(RecvTimeoutError::Timeout)
                {
                    beat += 1;
                    tasks
                        .iter()
                        .for_each(|&task| touch(&self.claim(task), beat));
                }
            };
            if !self.patience.is_zero() {
                scope.spawn(keep_alive);
            }
            let _finished = finished;
            work()
        });
        for &task in tasks.iter().filter(|_| result.is_err()) {
            let _ = disk::remove_file(&self.claim(task));
        }
        result
    }
}

/// Closing the file is what shows the change to other NFS clients. If the write fails, the worst
/// result is that another process repeats the task.
fn touch(claim: &Path, beat: u64) {
    let opened = File::options().write(true).open(claim);
    let _ = opened.and_then(|mut file| file.write_all(&beat.to_le_bytes()));
}

/// Removes a pool, unless `stays` holds for one of its holders. They go first, which is how their owners learn of it.
pub(super) fn remove(pool: &Path, stays: impl Fn(&Path) -> bool) {
    let entries = disk::entries(pool).into_iter();
    let (holders, others): (Vec<_>, Vec<_>) = entries.partition(|path| path.is_dir());
    if holders.iter().any(|holder| stays(holder)) {
        return;
    }
    holders.iter().for_each(|holder| holder::remove(holder));
    for path in others {
        let _ = disk::remove_file(&path);
    }
    let _ = disk::remove_empty_folder(pool);
}

/// Whether a folder, and all that lies directly in it, has long stayed as it is.
pub(super) fn is_idle(folder: &Path) -> bool {
    let age = |path: PathBuf| path.metadata().ok()?.modified().ok()?.elapsed().ok();
    let is_old = |path| age(path).is_some_and(|age| age > IDLE);
    is_old(folder.into()) && disk::entries(folder).into_iter().all(is_old)
}
