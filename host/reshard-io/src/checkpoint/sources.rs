//! The data files of a checkpoint, which may outnumber the descriptors that a process can hold.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{At, Error, Result};

/// Two open checkpoints stay within the 256 descriptors that macOS allows by default.
const KEPT_OPEN: usize = 96;

#[derive(Debug)]
struct Source {
    path: PathBuf,
    rank: Option<u32>,
    identity: Identity,
    kept: Option<Arc<File>>,
}

type Identity = (u64, i64, i64);

fn identity(metadata: &Metadata) -> Identity {
    (metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

#[derive(Debug, Default)]
pub(crate) struct Sources(Vec<Source>);

impl Sources {
    /// Returns the file's number.
    pub fn add(&mut self, path: &Path, file: File, rank: Option<u32>) -> Result<u32> {
        let identity = identity(&file.metadata().at(path)?);
        let kept = (self.0.len() < KEPT_OPEN).then(|| Arc::new(file));
        self.0.push(Source {
            path: path.into(),
            rank,
            identity,
            kept,
        });
        Ok(self.0.len() as u32 - 1)
    }

    pub fn path(&self, file: u32) -> &Path {
        &self.0[file as usize].path
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|source| source.path.as_path())
    }

    /// The file's name and rank, for messages.
    pub fn label(&self, file: u32) -> String {
        let Source { path, rank, .. } = &self.0[file as usize];
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let rank = rank
            .map(|rank| format!(" (rank {rank})"))
            .unwrap_or_default();
        format!("{}{rank}", name.escape_debug())
    }

    pub fn open(&self, file: u32) -> Result<Arc<File>> {
        let source = &self.0[file as usize];
        if let Some(kept) = &source.kept {
            return Ok(kept.clone());
        }
        let reopened = File::open(&source.path).at(&source.path)?;
        if identity(&reopened.metadata().at(&source.path)?) != source.identity {
            return Err(Error::invalid(
                &source.path,
                "it changed while the checkpoint was being read",
            ));
        }
        Ok(Arc::new(reopened))
    }

    /// A function that fills a buffer from an offset in the file.
    pub fn reader(&self, file: u32) -> Result<impl Fn(&mut [u8], u64) -> Result<()>> {
        let (opened, path) = (self.open(file)?, self.path(file));
        Ok(move |buffer: &mut [u8], offset| opened.read_exact_at(buffer, offset).at(path))
    }
}
