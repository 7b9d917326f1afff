//! Writing one safetensors file, tensor by tensor.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_atomic_file::Draft;

use super::header::{self, Metadata};
use crate::TensorInfo;
use crate::error::{At, Context, Error, Result};

/// Writes a safetensors file that appears whole or not at all. Dropping it leaves nothing.
#[derive(Debug)]
pub struct TensorFileWriter {
    path: PathBuf,
    draft: Draft,
    /// The bytes of the file that each tensor has yet to fill.
    unwritten: BTreeMap<Arc<str>, Range<u64>>,
}

impl TensorFileWriter {
    /// Starts a file that will hold these tensors. Their order does not change its bytes.
    ///
    /// # Errors
    /// If a name is repeated, the header would pass 100 MB, or the folder cannot be written.
    pub fn create(
        path: impl AsRef<Path>,
        tensors: impl IntoIterator<Item = TensorInfo>,
    ) -> Result<Self> {
        let tensors = Vec::from_iter(tensors);
        Self::with_metadata(path.as_ref(), tensors, &header::pytorch_metadata())
    }

    pub(crate) fn with_metadata(
        path: &Path,
        mut tensors: Vec<TensorInfo>,
        metadata: &Metadata,
    ) -> Result<Self> {
        tensors.sort_by(|a, b| a.name().cmp(b.name()));
        tensors.sort_by_key(|tensor| header::alignment_order(tensor.dtype()));
        let draft = Draft::new(path).at(path)?;
        let mut start = header::write(path, draft.file(), metadata, tensors.iter().cloned())?;
        let mut unwritten = BTreeMap::new();
        for tensor in &tensors {
            let name = tensor.shared_name().clone();
            let end = start + tensor.bytes();
            if unwritten.insert(name, start..end).is_some() {
                return Err(Error::tensor(tensor.name(), "given twice"));
            }
            start = end;
        }
        Ok(Self {
            path: path.into(),
            draft,
            unwritten,
        })
    }

    /// Adds to a tensor's row-major little-endian bytes. Tensors may be filled in any order.
    ///
    /// # Errors
    /// If the tensor was not announced, this would overfill it, or the write fails.
    pub fn append(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let room = self.unwritten.get_mut(name);
        let room = room.ok_or("not in the file's header").in_tensor(name)?;
        let (len, left) = (bytes.len() as u64, room.end - room.start);
        if len > left {
            let problem = format!("{len} bytes were given where {left} are left to write");
            return Err(Error::tensor(name, problem));
        }
        let file = self.draft.file();
        file.write_all_at(bytes, room.start).at(&self.path)?;
        room.start += len;
        Ok(())
    }

    /// Gives the file its name, unless one of that name exists.
    ///
    /// # Errors
    /// If a tensor is not full, the name is taken, or the data cannot be flushed to disk.
    pub fn finish(self) -> Result<()> {
        self.publish(false)
    }

    /// Gives the file its name, replacing any file of that name.
    ///
    /// # Errors
    /// If a tensor is not full, or the data cannot be flushed to disk.
    pub fn finish_replacing(self) -> Result<()> {
        self.publish(true)
    }

    fn publish(self, replace: bool) -> Result<()> {
        if let Some((name, room)) = self.unwritten.iter().find(|(_, room)| !room.is_empty()) {
            let problem = format!("{} bytes were never written", room.end - room.start);
            return Err(Error::tensor(name, problem));
        }
        match self.draft.publish(replace) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::exists(&self.path))
            }
            other => other.at(&self.path),
        }
    }
}
