//! One file of an output, while it is filled.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use super::disk;
use crate::chunks::CHUNK_BYTES;
use crate::error::{At, Result};
use crate::files::{self, Version};
use crate::state_dict::Sources;

/// A new, empty file of the output, or one that is there and must already have what is written.
pub struct Target {
    file: File,
    /// For one that is compared: where the bytes so far end.
    compared: Option<AtomicU64>,
    /// Where it will end up, for messages.
    pub path: PathBuf,
}

fn differs() -> io::Error {
    io::Error::other("it holds something else")
}

impl Target {
    /// One that writes to `file`, which is empty.
    pub fn new(file: File, path: PathBuf) -> Self {
        Self {
            file,
            compared: None,
            path,
        }
    }

    pub(super) fn to_compare(file: File, path: PathBuf) -> Self {
        Self {
            compared: Some(AtomicU64::new(0)),
            ..Self::new(file, path)
        }
    }

    /// Writes bytes at an offset. Each place is written once.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.write_all_at(bytes, offset).at(&self.path)
    }

    /// Saves one copy of the data. If it fails for any reason, the caller takes the plain way, which reports
    /// whatever is really wrong.
    #[cfg(target_os = "linux")]
    pub(crate) fn copy_in_kernel(
        &self,
        source: &File,
        mut from: u64,
        mut to: u64,
        len: u64,
    ) -> bool {
        use rustix::fs::copy_file_range;
        let len = len as usize;
        self.compared.is_none()
            && copy_file_range(source, Some(&mut from), &self.file, Some(&mut to), len) == Ok(len)
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn copy_in_kernel(&self, _: &File, _: u64, _: u64, _: u64) -> bool {
        false
    }

    /// Fills it from a file, unless that changes meanwhile or the `sources` are told to stop.
    pub(super) fn copy_whole(&self, original: &Path, sources: &Sources) -> Result<()> {
        const STEP: u64 = 4 * CHUNK_BYTES;
        let (file, len) = files::open(original)?;
        let version = Version::of(original, &file)?;
        let mut buffer = Vec::new();
        for at in (0..len).step_by(STEP as usize) {
            sources.check_not_stopped()?;
            let step = STEP.min(len - at);
            if !self.copy_in_kernel(&file, at, at, step) {
                buffer.resize(step as usize, 0);
                file.read_exact_at(&mut buffer, at).at(original)?;
                self.write_at(&buffer, at)?;
            }
        }
        version.check(original, &file)
    }

    /// Flushes it to disk, or checks that it has no more than was compared.
    pub(super) fn close(self) -> Result<()> {
        match &self.compared {
            None => disk::sync(&self.file),
            Some(end)
                if end.load(Ordering::Relaxed) == self.file.metadata().at(&self.path)?.len() =>
            {
                Ok(())
            }
            Some(_) => Err(differs()),
        }
        .at(&self.path)
    }
}

impl FileExt for Target {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        self.file.read_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
        let Some(end) = &self.compared else {
            return self.file.write_at(bytes, offset);
        };
        let mut found = vec![0; bytes.len()];
        self.file.read_exact_at(&mut found, offset)?;
        end.fetch_max(offset + bytes.len() as u64, Ordering::Relaxed);
        (found == bytes).then_some(bytes.len()).ok_or_else(differs)
    }
}
