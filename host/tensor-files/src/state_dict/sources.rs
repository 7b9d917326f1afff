//! The data files of a checkpoint, which may outnumber the descriptors that a process can hold.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::checksums::{Checksums, Stretch};
use crate::chunks::CHUNK_BYTES;
use crate::error::{At, Error, Result};
use crate::files::{self, Version};
use crate::parallel::{self, Buffer};

/// Two open checkpoints stay within the 256 descriptors that macOS allows by default.
const KEPT_OPEN: usize = 96;

#[derive(Debug)]
struct Source {
    path: PathBuf,
    rank: Option<u32>,
    version: Version,
    kept: Option<Arc<File>>,
    checksums: Checksums,
}

/// The open files, by number.
#[derive(Debug, Default)]
pub struct Sources {
    files: Vec<Source>,
    pub(super) computed: super::computed::ComputedArrays,
    pub(super) stop: OnceLock<Arc<AtomicBool>>,
}

impl Sources {
    /// Returns the file's number.
    pub fn add(&mut self, path: &Path, file: File, rank: Option<u32>) -> Result<u32> {
        let version = Version::of(path, &file)?;
        let kept = (self.files.len() < KEPT_OPEN).then(|| Arc::new(file));
        self.files.push(Source {
            path: path.into(),
            rank,
            version,
            kept,
            checksums: Checksums::default(),
        });
        Ok(self.files.len() as u32 - 1)
    }

    /// The path of a file, by its number.
    pub fn path(&self, file: u32) -> &Path {
        &self.files[file as usize].path
    }

    /// Those of all.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|source| source.path.as_path())
    }

    /// The file's name and rank, for messages.
    pub fn label(&self, file: u32) -> String {
        let Source { path, rank, .. } = &self.files[file as usize];
        let name_of = |path: &Path| files::name_of(path).escape_debug().to_string();
        // Megatron's ranks have a folder each, and files of one name.
        let folder = name_of(files::parent(path));
        let is_ranks = folder.starts_with("mp_rank_");
        let name = if is_ranks { folder } else { name_of(path) };
        match rank {
            Some(rank) => format!("{name} (rank {rank})"),
            None => name,
        }
    }

    pub(crate) fn check_not_stopped(&self) -> Result<()> {
        match self.stop.get() {
            Some(stop) if stop.load(Ordering::Relaxed) => Err(Error::Stopped),
            _ => Ok(()),
        }
    }

    pub(crate) fn open(&self, file: u32) -> Result<Arc<File>> {
        self.check_not_stopped()?;
        let source = &self.files[file as usize];
        if let Some(kept) = &source.kept {
            return Ok(kept.clone());
        }
        let reopened = File::open(&source.path).at(&source.path)?;
        source.version.check(&source.path, &reopened)?;
        Ok(Arc::new(reopened))
    }

    /// Refuses a file that was written to since it was opened, so that what was read from it may
    /// be a mix of old and new data.
    pub fn check_file_unchanged(&self, file: u32) -> Result<()> {
        let source = &self.files[file as usize];
        if source.kept.is_some() && source.path.is_file() {
            // NFS answers from its cache until the file is opened again.
            let _ = File::open(&source.path);
        }
        source.version.check(&source.path, &*self.open(file)?)
    }

    /// The same for every file.
    pub fn check_unchanged(&self) -> Result<()> {
        (0..self.files.len() as u32).try_for_each(|file| self.check_file_unchanged(file))
    }

    /// Text that is equal for two processes if they opened the same files in the same state.
    pub fn versions(&self) -> String {
        let line = |Source { path, version, .. }: &Source| {
            format!("{:?} {}\n", path.file_name(), version.portable())
        };
        self.files.iter().map(line).collect()
    }

    /// A function that fills a buffer from an offset in the file.
    pub fn reader(&self, file: u32) -> Result<impl Fn(&mut [u8], u64) -> Result<()>> {
        let opened = self.open(file)?;
        let checksums = Some(self.checksums(file)).filter(|checksums| !checksums.is_empty());
        Ok(move |buffer: &mut [u8], offset| {
            opened.read_exact_at(buffer, offset).at(self.path(file))?;
            let summed = checksums.map_or(Ok(()), |checksums| checksums.saw(buffer, offset));
            summed.map_err(|bytes| self.damaged(file, bytes))
        })
    }

    pub(super) fn checksums(&self, file: u32) -> &Checksums {
        &self.files[file as usize].checksums
    }

    /// Records the CRC that some bytes of a file must have.
    pub(crate) fn expect_checksum(&self, file: u32, bytes: Range<u64>, crc: u32) {
        self.checksums(file).add(bytes, crc);
    }

    /// Whether a file's bytes must pass through this process, to be summed.
    pub(crate) fn has_checksums(&self, file: u32) -> bool {
        !self.checksums(file).is_empty()
    }

    fn damaged(&self, file: u32, bytes: Range<u64>) -> Error {
        let problem =
            format!("it is damaged: the record in bytes {bytes:?} does not match its checksum");
        Error::invalid(self.path(file), problem)
    }

    /// Checks the record that holds this offset, if it has a checksum. It reads only what has not been summed.
    pub(super) fn verify_record(&self, file: u32, offset: u64, buffer: &mut Buffer) -> Result<()> {
        let checksums = self.checksums(file);
        let Some(record) = checksums.unverified(offset) else {
            return Ok(());
        };
        let opened = self.open(file)?;
        let mut whole = Stretch::of(&[], record.start);
        let end = Stretch::of(&[], record.end);
        for next in checksums.take_summed(record.start).iter().chain([&end]) {
            while whole.bytes.end < next.bytes.start {
                self.check_not_stopped()?;
                let at = whole.bytes.end;
                let bytes = buffer.sized(CHUNK_BYTES.min(next.bytes.start - at) as usize);
                opened.read_exact_at(bytes, at).at(self.path(file))?;
                whole.extend(&Stretch::of(bytes, at));
            }
            whole.extend(next);
        }
        checksums
            .settle(&whole)
            .map_err(|bytes| self.damaged(file, bytes))
    }

    /// Refuses files that have changed, and records that were read from and do not match their checksums.
    /// Call it after the last read.
    pub fn check_all_that_was_read(&self) -> Result<()> {
        let of_file = |file| {
            let starts = self.checksums(file).read_in_part();
            starts.into_iter().map(move |start| (file, start))
        };
        let records = Vec::from_iter((0..self.files.len() as u32).flat_map(of_file));
        let verified = parallel::drain(&[records.len()], |_, index, buffers| {
            let (file, start) = records[index];
            self.verify_record(file, start, &mut buffers.first)
        });
        self.check_unchanged().and(verified)
    }
}
