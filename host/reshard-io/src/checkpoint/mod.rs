//! A checkpoint as logical tensors, whatever its format and sharding.

mod catalog;
mod coverage;
mod read;
mod replicas;
mod sources;

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use shardwright_reshard_math::{Layout, Region, Shard, Window};

pub(crate) use catalog::{Catalog, Extent, MAX_TENSORS};
pub(crate) use read::Buffers;
pub(crate) use sources::Sources;

use crate::chunks::Chunks;
use crate::error::{Error, Result, shown};
use crate::{Dtype, Format, TensorInfo, formats, model, parallel};

/// In elements, if an array is not row-major.
pub(crate) type Strides = Option<Box<[u64]>>;

/// Where a box of a tensor lies in a stored array. Pieces share these, since most layers are alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Geometry {
    pub region: Region,
    pub stored: Window,
    pub strides: Strides,
}

impl Geometry {
    /// A row-major array that holds exactly `region`.
    pub fn plain(region: Region) -> Self {
        Self {
            region,
            stored: Window::whole(*region.size()),
            strides: None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    file: u32,
    geometry: u32,
    /// Of the stored array in its file.
    offset: u64,
}

#[derive(Debug)]
pub(crate) struct Tensor {
    pub info: TensorInfo,
    /// First the pieces that tile the tensor, sorted by region, then further copies of them.
    pieces: Vec<Piece>,
    tiles: usize,
    /// The most rows in any piece, which bounds the search for those that meet a region.
    tallest: u64,
}

/// What is known about a checkpoint beyond its own files.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// The model's `config.json`, if it is not the one in the checkpoint's folder.
    pub config: Option<PathBuf>,
    /// How many ranks saved it. PyTorch's safetensors shards do not record that, so without it
    /// the loss of the last files can pass for smaller tensors.
    pub ranks: Option<u32>,
}

/// An open checkpoint in which every element of every tensor is accounted for.
///
/// Opening reads headers only. Threads can share it.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    config: Option<PathBuf>,
    format: Format,
    notes: Vec<String>,
    pub(crate) sources: Sources,
    geometries: Vec<Geometry>,
    /// Sorted by name.
    pub(crate) tensors: Vec<Tensor>,
}

impl Checkpoint {
    /// Opens a folder in any supported [`Format`], or one safetensors file.
    ///
    /// # Errors
    /// [`Error::Incomplete`] if a file or shard is missing, as after a save that did not finish;
    /// [`Error::Invalid`] if one is damaged or overlaps another.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &OpenOptions::default())
    }

    /// Opens a checkpoint about which more is known.
    ///
    /// # Errors
    /// As [`Checkpoint::open`].
    pub fn open_with(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self> {
        let (mut checkpoint, folder) = formats::open(path.as_ref(), options.ranks)?;
        checkpoint.config = model::find_config(&folder, options.config.as_deref())?;
        if checkpoint.format == Format::TorchSafetensors {
            model::check_inferred_shapes(&checkpoint)?;
            if options.ranks.is_none() {
                let note = "shapes were inferred from the shards, as no file records them or the number of ranks; \
                    a lost last file would look like smaller tensors";
                checkpoint.notes.push(note.into());
            }
        }
        Ok(checkpoint)
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// How it is stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Warnings for the user: what was inferred, and what was passed over.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The whole tensors, without padding, sorted by name.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &TensorInfo> + Clone {
        self.tensors.iter().map(|tensor| &tensor.info)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.find(name).map(|tensor| &tensor.info)
    }

    /// The size of all whole tensors.
    pub fn bytes(&self) -> u64 {
        self.tensors().map(TensorInfo::bytes).sum()
    }

    /// Reads a whole tensor's row-major little-endian bytes into `buffer`.
    ///
    /// # Errors
    /// As [`Checkpoint::load_shard`].
    pub fn load(&self, name: &str, dtype: Dtype, buffer: &mut [u8]) -> Result<()> {
        let shape = self.require(name)?.info.shape();
        let layout = Layout::whole(shape).map_err(|error| Error::tensor(name, error))?;
        self.load_shard(
            name,
            dtype,
            &layout
                .shard(0)
                .map_err(|error| Error::tensor(name, error))?,
            buffer,
        )
    }

    /// Reads one rank's shard of a tensor into `buffer`, however the tensor was cut when saved.
    /// Padding is zeroed. If what it needs is stored more than once, the copies are compared.
    ///
    /// # Errors
    /// If the tensor is not there, `dtype` or the layout's shape is not the tensor's, `buffer` is
    /// not the size of the shard, copies disagree, or a read fails.
    pub fn load_shard(
        &self,
        name: &str,
        dtype: Dtype,
        shard: &Shard<'_>,
        buffer: &mut [u8],
    ) -> Result<()> {
        let tensor = self.require(name)?;
        let (stored, shape) = (&tensor.info, shard.layout().shape());
        if (stored.dtype, &stored.shape) != (dtype, shape) {
            let problem = format!(
                "it is {} {:?}, but {dtype} {shape:?} was asked for",
                stored.dtype, stored.shape
            );
            return Err(Error::tensor(name, problem));
        }
        stored.of_shard(shard)?.check_buffer(buffer)?;
        if shard.padding() > 0 {
            buffer.fill(0);
        }
        let mut buffers = Buffers::default();
        for block in shard.blocks() {
            self.compare_replicas(tensor, &block.region, &mut buffers)?;
            self.read(
                tensor,
                &block.region,
                &block.window,
                buffer,
                &mut buffers.scratch,
            )?;
        }
        Ok(())
    }

    /// Compares all copies of whatever is stored more than once.
    ///
    /// # Errors
    /// If two copies disagree, or a read fails.
    pub fn verify_replicas(&self) -> Result<()> {
        parallel::drain(&[self.tensors.len()], |_, index, buffers| {
            let tensor = &self.tensors[index];
            self.compare_replicas(tensor, &Region::whole(tensor.info.shape), buffers)
        })
    }

    /// The SHA-256 of each tensor's row-major little-endian bytes, in the order of
    /// [`Checkpoint::tensors`]. Threads call `progress` with the bytes done since their last call.
    ///
    /// # Errors
    /// As [`Checkpoint::verify_replicas`].
    pub fn sha256(&self, progress: impl Fn(u64) + Sync) -> Result<Vec<[u8; 32]>> {
        self.verify_replicas()?;
        parallel::filter_map(&self.tensors, |tensor, buffers| {
            let mut hasher = Sha256::new();
            for chunk in Chunks::new(tensor.info.shape, tensor.info.dtype).iter() {
                hasher.update(self.read_chunk(
                    tensor,
                    &chunk,
                    &mut buffers.first,
                    &mut buffers.scratch,
                )?);
                progress(chunk.bytes as u64);
            }
            Ok(Some(hasher.finalize().into()))
        })
    }

    pub(crate) fn config(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Tensor> {
        self.tensors
            .binary_search_by(|tensor| tensor.info.name().cmp(name))
            .ok()
            .map(|found| &self.tensors[found])
    }

    fn require(&self, name: &str) -> Result<&Tensor> {
        self.find(name)
            .ok_or_else(|| Error::tensor(name, format!("not in {}", shown(&self.path))))
    }

    fn geometry(&self, piece: &Piece) -> &Geometry {
        &self.geometries[piece.geometry as usize]
    }
}
