//! Who does which task, settled through files in one folder.
//!
//! Creating `N.claim` takes task `N`, and `N.done` says that it is finished. The holder keeps
//! rewriting its claim, so one that stops changing belongs to a dead process. Only a watcher's own
//! clock is used, and no lock, since machines disagree about both.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::error::{At, Result};
use crate::files;

/// How many signs of life a holder gives within the time that the others wait for one.
const BEATS: u32 = 10;

pub(super) struct Claims {
    folder: PathBuf,
    patience: Duration,
    /// The folder's names, when it was last listed.
    listed: HashSet<String>,
    /// What each watched claim held, and since when.
    watched: HashMap<usize, (Vec<u8>, Instant)>,
}

impl Claims {
    pub fn new(folder: PathBuf, patience: Duration) -> Self {
        Self {
            folder,
            patience,
            listed: HashSet::new(),
            watched: HashMap::new(),
        }
    }

    pub fn refresh(&mut self) -> Result<()> {
        self.listed = files::list(&self.folder)?.into_iter().collect();
        Ok(())
    }

    fn claim(&self, task: usize) -> PathBuf {
        self.folder.join(format!("{task}.claim"))
    }

    /// As of the last [`refresh`](Self::refresh).
    pub fn is_done(&self, task: usize) -> bool {
        self.listed.contains(&format!("{task}.done"))
    }

    /// Takes a task that nobody has.
    pub fn take(&mut self, task: usize) -> Result<bool> {
        if self.is_done(task) || !self.listed.insert(format!("{task}.claim")) {
            return Ok(false);
        }
        match File::create_new(self.claim(task)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
            created => created.map(|_| true).at(&self.folder),
        }
    }

    /// Whether a live process has the task. The claim of a dead one is removed.
    pub fn is_held(&mut self, task: usize) -> bool {
        let Ok(content) = fs::read(self.claim(task)) else {
            self.watched.remove(&task);
            return false;
        };
        match self.watched.get(&task) {
            Some((before, since)) if *before == content => {
                if since.elapsed() > self.patience {
                    self.release(task);
                    self.watched.remove(&task);
                    return false;
                }
            }
            _ => {
                self.watched.insert(task, (content, Instant::now()));
            }
        }
        true
    }

    pub fn release(&self, task: usize) {
        let _ = fs::remove_file(self.claim(task));
    }

    pub fn mark_done(&self, task: usize) -> Result<()> {
        File::create(self.folder.join(format!("{task}.done"))).at(&self.folder)?;
        Ok(())
    }

    /// Runs `work` while a thread keeps the claims alive. If it fails, they are released.
    pub fn holding<T>(&self, tasks: &[usize], work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (finished, waiting) = mpsc::channel::<()>();
        let result = std::thread::scope(|scope| {
            scope.spawn(move || {
                let pause = self.patience / BEATS;
                let mut beat = 0;
                while waiting.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                    beat += 1;
                    for &task in tasks {
                        touch(&self.claim(task), beat);
                    }
                }
            });
            let _finished = finished;
            work()
        });
        if result.is_err() {
            for &task in tasks {
                self.release(task);
            }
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
