//! The steps on the file system that other processes can see, or that see theirs.
//!
//! The protocol takes no other, so a test can run processes a step at a time, in any order, and end one anywhere.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

#[cfg(test)]
use super::interleavings::{can_exchange, has_locks, is_durable, step};

#[cfg(not(test))]
use real::{can_exchange, has_locks, is_durable, step};

#[cfg(not(test))]
mod real {
    pub fn step() -> std::io::Result<()> {
        Ok(())
    }

    pub fn can_exchange() -> bool {
        true
    }

    pub fn has_locks() -> bool {
        true
    }

    pub fn is_durable() -> bool {
        true
    }
}

/// Runs something that only looks.
pub(super) fn look<T>(at: impl FnOnce() -> T) -> T {
    let _ = step();
    at()
}

pub(super) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    step()?;
    fs::rename(from, to)
}

/// Swaps two names at once. Some file systems, such as NFS, cannot.
pub(super) fn exchange(first: &Path, second: &Path) -> io::Result<()> {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    if can_exchange() {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        step()?;
        return Ok(renameat_with(
            CWD,
            first,
            CWD,
            second,
            RenameFlags::EXCHANGE,
        )?);
    }
    Err(ErrorKind::Unsupported.into())
}

/// Makes a folder that only this user may enter.
pub(super) fn create_private_folder(path: &Path) -> io::Result<()> {
    step()?;
    DirBuilder::new().mode(0o700).create(path)
}

pub(super) fn create_file(path: &Path) -> io::Result<File> {
    step()?;
    File::create_new(path)
}

pub(super) fn remove_file(path: &Path) -> io::Result<()> {
    step()?;
    fs::remove_file(path)
}

pub(super) fn remove_empty_folder(path: &Path) -> io::Result<()> {
    step()?;
    fs::remove_dir(path)
}

/// Removes a folder with all that it holds. One that is not there is no error.
pub(super) fn remove_folder(path: &Path) -> io::Result<()> {
    if !path.exists() {
        return Ok(());
    }
    for entry in entries(path) {
        step()?;
        fs::remove_file(&entry).or_else(|_| fs::remove_dir_all(&entry))?;
    }
    remove_empty_folder(path)
}

/// What a folder holds, sorted, or nothing if it is not there.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = look(|| fs::read_dir(folder))
        .into_iter()
        .flatten()
        .flatten();
    let mut paths = Vec::from_iter(entries.map(|entry| entry.path()));
    paths.sort_unstable();
    paths
}

/// Whether a live process has locked this folder, if that can be known. A lock may not show on another machine.
pub(super) fn is_locked(folder: &Path) -> Option<bool> {
    match File::open(folder).ok()?.try_lock() {
        Err(fs::TryLockError::WouldBlock) => Some(has_locks()),
        Err(fs::TryLockError::Error(_)) => None,
        Ok(()) => Some(false),
    }
}

pub(super) fn sync(file: &File) -> io::Result<()> {
    if is_durable() {
        file.sync_all()
    } else {
        Ok(())
    }
}

pub(super) fn sync_folder(folder: &Path) {
    if is_durable() {
        crate::files::sync_folder(folder);
    }
}

pub(super) fn is_not_empty(error: &io::Error) -> bool {
    [ErrorKind::DirectoryNotEmpty, ErrorKind::AlreadyExists].contains(&error.kind())
}
