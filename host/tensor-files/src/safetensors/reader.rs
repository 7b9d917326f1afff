//! One safetensors file, as it is stored.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::header::Header;
use crate::error::{At, Error, Result, shown};
use crate::files::Version;
use crate::{TensorInfo, files};

/// An open safetensors file whose header has been checked. Threads can share it.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    /// `None` if each read opens it anew.
    file: Option<File>,
    version: Version,
    header: Header,
}

impl TensorFile {
    /// Opens a file and reads its header.
    ///
    /// # Errors
    /// If it cannot be read, or is not a whole and valid safetensors file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, len) = files::open(path)?;
        Ok(Self {
            version: Version::of(path, &file)?,
            header: Header::read(path, &file, len)?,
            file: Some(file),
            path: path.into(),
        })
    }

    /// Closes the file and keeps its header, for a caller with more files than it may hold open.
    /// Each [`read`](Self::read) then opens it again.
    #[must_use]
    pub fn without_descriptor(self) -> Self {
        Self { file: None, ..self }
    }

    /// The tensors, sorted by name.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &TensorInfo> + Clone {
        self.header.entries.iter().map(|entry| &entry.info)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.header.find(name).map(|entry| &entry.info)
    }

    /// The header's `__metadata__`.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.header.metadata
    }

    /// Fills `buffer` from a tensor's row-major little-endian bytes, starting at byte `offset`.
    ///
    /// # Errors
    /// If there is no such tensor, the range passes its end, the read fails, or the file has
    /// changed since it was opened.
    pub fn read(&self, name: &str, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let missing = || Error::tensor(name, format!("not in {}", shown(&self.path)));
        let entry = self.header.find(name).ok_or_else(missing)?;
        let (len, bytes) = (buffer.len() as u64, entry.info.bytes());
        if offset.saturating_add(len) > bytes {
            let problem = format!("{len} bytes from byte {offset} pass its end, at {bytes}");
            return Err(Error::tensor(name, problem));
        }
        let file = match &self.file {
            Some(file) => file,
            None => &files::open(&self.path)?.0,
        };
        let result = file.read_exact_at(buffer, entry.offset + offset);
        self.version.check(&self.path, file)?;
        result.at(&self.path)
    }
}
