//! Opening inputs, and finding files and folders.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

pub use shardwright_atomic_file::folder_of as parent;
pub(crate) use shardwright_atomic_file::sync_folder;

use crate::error::{At, Error, Result};

/// How the ZIP archives of `torch.save` start.
pub(crate) const ZIP_MAGIC: &[u8] = b"PK\x03\x04";
/// Enough of a file's start to tell its format.
pub(crate) const START_BYTES: usize = 32;

/// Opens a regular file, with its length. A named pipe would block for ever.
pub fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).at(path)?;
    if !metadata.is_file() {
        return Err(Error::invalid(path, "not a regular file"));
    }
    Ok((File::open(path).at(path)?, metadata.len()))
}

/// The same for a file of data, which must not be a Git LFS pointer.
pub(crate) fn open_data(path: &Path) -> Result<(File, u64)> {
    let (file, len) = open(path)?;
    start(path, &file, len).map(|_| (file, len))
}

/// What tells a file from another that has taken its name, and from itself after a write.
#[derive(Debug)]
pub(crate) struct Version {
    inode: u64,
    len: u64,
    modified: (i64, i64),
    /// Unlike the time of modification, a writer cannot set this back.
    changed: (i64, i64),
    links: u64,
}

impl Version {
    pub fn of(path: &Path, file: &File) -> Result<Self> {
        let metadata = file.metadata().at(path)?;
        Ok(Self {
            inode: metadata.ino(),
            len: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            links: metadata.nlink(),
        })
    }

    /// Refuses a `file` that is no longer this version. Call it after reading, since a write
    /// changes the times before the data.
    pub fn check(&self, path: &Path, file: &File) -> Result<()> {
        let now = Self::of(path, file)?;
        // Deleting or linking a file counts as a change too, but leaves its data alone.
        let is_untouched = now.changed == self.changed || now.links != self.links;
        let seen = |version: &Self| (version.inode, version.len, version.modified);
        if is_untouched && seen(&now) == seen(self) {
            return Ok(());
        }
        let problem =
            "it has changed since its header was read; wait until whatever writes it has finished";
        Err(Error::invalid(path, problem))
    }

    /// The part that every machine sees alike on a shared file system.
    pub fn portable(&self) -> String {
        format!("{} {:?} {:?}", self.len, self.modified, self.changed)
    }
}

/// The first few bytes of a data file of `len` bytes. It refuses the text that Git leaves in place
/// of a large file.
pub fn start(path: &Path, file: &File, len: u64) -> Result<Vec<u8>> {
    let mut start = vec![0; len.min(START_BYTES as u64) as usize];
    file.read_exact_at(&mut start, 0).at(path)?;
    if start.starts_with(b"version https://git-lfs") {
        let problem = "this is a Git LFS pointer, not the data; run `git lfs pull`";
        return Err(Error::invalid(path, problem));
    }
    Ok(start)
}

/// Writes a file in order from some offset on, whatever else is written to it.
pub(crate) struct Appender<'a, F> {
    file: &'a F,
    pub offset: u64,
}

impl<'a, F> Appender<'a, F> {
    pub fn new(file: &'a F, offset: u64) -> Self {
        Self { file, offset }
    }
}

impl<F: FileExt> Write for Appender<'_, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write_at(bytes, self.offset)?;
        self.offset += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The last part of a path, or nothing.
pub fn name_of(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// The names in a folder, sorted. Those that are not UTF-8 are no part of any format.
pub fn list(folder: &Path) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).at(folder)? {
        names.extend(entry.at(folder)?.file_name().into_string());
    }
    names.sort_unstable();
    Ok(names)
}

/// Joins a path that `listing` gives for a tensor, if it stays inside the listing's folder. The
/// file itself may be a link to anywhere, as in a download cache.
pub fn beside(listing: &Path, relative: &str, tensor: &str) -> Result<PathBuf> {
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(relative).components().all(stays) || relative.contains('\\') {
        let problem = format!("tensor {tensor:?} is in {relative:?}, which is outside the folder");
        return Err(Error::invalid(listing, problem));
    }
    Ok(parent(listing).join(relative))
}

/// Whether a name is that of a safetensors file. Hidden names are drafts, or the `._` files that macOS scatters.
pub fn is_tensor_file(name: &str) -> bool {
    name.ends_with(".safetensors") && !name.starts_with('.')
}

/// Whether it is that of an index of such files.
pub fn is_index(name: &str) -> bool {
    name.ends_with(".safetensors.index.json") && !name.starts_with('.')
}

/// Whether it is that of the list of chunks in a native distributed checkpoint.
pub fn is_native_metadata(name: &str) -> bool {
    name == ".metadata" || (name.starts_with("__") && name.ends_with(".metadata"))
}

/// Whether it is any of those, or a native checkpoint's data.
pub fn is_checkpoint_file(name: &str) -> bool {
    is_tensor_file(name) || is_index(name) || is_native_metadata(name) || name.ends_with(".distcp")
}
