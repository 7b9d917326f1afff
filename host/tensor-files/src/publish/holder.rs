//! The hidden folder in which one process builds an output.
//!
//! ```text
//! output/     what becomes the destination
//! replaced/   what was at the destination, while the two change places; nobody else removes it
//! discarded/  what is being removed
//! ```
//!
//! Only its owner adds to it. Another process may take the output away, but only by renaming it, so the owner
//! either publishes all of it or fails.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::disk;

const OUTPUT: &str = "output";
const REPLACED: &str = "replaced";
const DISCARDED: &str = "discarded";

/// Dropping it removes all but a replaced checkpoint that could not be put back.
pub(super) struct Holder {
    path: PathBuf,
    /// It is released however the process ends, which marks the holder as abandoned.
    _lock: File,
}

impl Holder {
    /// A new one in `folder`, whose name starts with `prefix`.
    pub fn new(folder: &Path, prefix: &str) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(prefix);
        builder.permissions(fs::Permissions::from_mode(0o700));
        let path = builder.tempdir_in(folder)?.keep();
        let lock = File::open(&path)?;
        let _ = lock.try_lock();
        let holder = Self { path, _lock: lock };
        fs::create_dir(holder.output())?;
        Ok(holder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn output(&self) -> PathBuf {
        self.path.join(OUTPUT)
    }

    pub fn replaced(&self) -> PathBuf {
        self.path.join(REPLACED)
    }

    /// Lets go of what was replaced, once the output is in its place.
    pub fn discard_replaced(&self) {
        let _ = disk::rename(&self.replaced(), &self.path.join(DISCARDED));
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// Removes any process's holder, unless it has the only copy of a replaced checkpoint.
pub(super) fn remove(holder: &Path) {
    let discarded = holder.join(DISCARDED);
    if disk::rename(&holder.join(OUTPUT), &discarded).is_ok() {
        // Without its output, the owner will not begin to replace anything.
        let _ = disk::remove_empty_folder(&holder.join(REPLACED));
    }
    let _ = disk::remove_folder(&discarded);
    let _ = disk::remove_empty_folder(holder);
}

/// Frees the space that a killed run took. A holder without an output may be so new that it is not locked yet.
pub(super) fn remove_if_abandoned(holder: &Path) {
    let is_begun = [OUTPUT, DISCARDED]
        .iter()
        .any(|part| holder.join(part).exists());
    if (is_begun || super::pool::is_idle(holder)) && disk::is_locked(holder) == Some(false) {
        remove(holder);
    }
}
