//! The hidden folder in which several processes fill one output.
//!
//! ```text
//! tasks/     the claims
//! writers/   each process's unfinished files
//! output/    finished files; the process that publishes them first moves the folder to its own
//! receipt    what the published files look like, by which a late process knows them as its own
//! left/      the ranks that have seen the result; the last one removes the attempt
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use super::Destination;
use super::claims::Claims;
use super::destination::{OUTPUT, REPLACED};

pub(super) const KIND: &str = "shared-";
pub(super) const TASKS: &str = "tasks";
pub(super) const WRITERS: &str = "writers";
pub(super) const RECEIPT: &str = "receipt";
pub(super) const LEFT: &str = "left";
/// In a writer's folder: the files that it is writing.
pub(super) const DRAFTS: &str = "drafts";
/// An attempt that has not changed for this long has no live process.
const IDLE: Duration = Duration::from_secs(600);

/// An attempt that this process has joined.
pub(super) struct Attempt {
    pub folder: PathBuf,
    pub claims: Claims,
    /// This process's folder among the writers.
    pub own: TempDir,
    /// A lock on that folder, which tells other runs that the attempt is alive.
    _lock: File,
}

impl Attempt {
    pub fn join(folder: &Path, rank: u32, patience: Duration) -> io::Result<Self> {
        let prefix = format!("{rank}-");
        let own = TempDir::with_prefix_in(prefix, folder.join(WRITERS))?;
        let lock = File::open(own.path())?;
        let _ = lock.try_lock();
        fs::create_dir(own.path().join(DRAFTS))?;
        Ok(Self {
            folder: folder.into(),
            claims: Claims::new(folder.join(TASKS), patience),
            own,
            _lock: lock,
        })
    }

    /// A process that was taken for dead finds the output gone to the publisher, with a copy of
    /// its file that another wrote.
    pub fn pass_over(&self, error: io::Error) -> io::Result<()> {
        if self.folder.join(OUTPUT).exists() {
            return Err(error);
        }
        Ok(())
    }

    /// Removes every process's unfinished files, once the output is in place.
    pub fn clear_writers(&self) {
        for writer in entries(&self.folder.join(WRITERS)) {
            let _ = remove_writer(&writer);
        }
    }

    /// Leaves an attempt that failed. The last process to do so removes it.
    pub fn abandon(self) {
        drop(self.own);
        if fs::remove_dir(self.folder.join(WRITERS)).is_ok() {
            let _ = fs::remove_dir_all(self.folder);
        }
    }
}

/// Removes the chosen attempts, except those in which another run is at work, and one that holds
/// the only copy of a replaced checkpoint.
pub(super) fn remove_attempts(destination: &Destination, chosen: impl Fn(&Path) -> bool) {
    let is_locked = |writer: &Path| {
        let locked = File::open(writer).map(|folder| folder.try_lock());
        matches!(locked, Ok(Err(TryLockError::WouldBlock)))
    };
    for attempt in destination.hidden_folders(KIND) {
        let mut writers = entries(&attempt.join(WRITERS));
        if chosen(&attempt)
            && !writers.any(|writer| is_locked(&writer) || writer.join(REPLACED).exists())
            && withdraw_output(&attempt).is_ok()
            && entries(&attempt.join(WRITERS)).all(|writer| remove_writer(&writer).is_ok())
        {
            let _ = fs::remove_dir_all(attempt);
        }
    }
}

fn remove_writer(writer: &Path) -> io::Result<()> {
    withdraw_output(writer).and_then(|()| fs::remove_dir_all(writer))
}

/// Takes an output from whoever might still publish it, since a lock may not show on another
/// machine. Removing a folder goes on inside it after it is renamed, and would empty the destination.
fn withdraw_output(holder: &Path) -> io::Result<()> {
    match fs::rename(holder.join(OUTPUT), holder.join("withdrawn")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

/// Whether a killed launch left it. Its space is freed before more is needed.
pub(super) fn is_idle(attempt: &Path) -> bool {
    let age = |path: PathBuf| path.metadata().ok()?.modified().ok()?.elapsed().ok();
    let mut signs = entries(&attempt.join(TASKS)).chain([attempt.into()]);
    signs.all(|path| age(path).is_some_and(|age| age > IDLE))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}
