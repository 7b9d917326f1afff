//! Whole tensors and other values by name, whatever their container and sharding.

mod catalog;
mod checksums;
mod computed;
mod coverage;
mod entries;
mod read;
mod replicas;
mod round;
mod sources;
mod tensor;
mod transfer;
mod walk;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sha2::{Digest, Sha256};
use shardwright_reshard_math::{Layout, Region, Shard, Window};

pub use crate::parallel::Buffers;
pub use catalog::Catalog;
pub(crate) use catalog::{Extent, MAX_TENSORS};
pub use computed::ElementRule;
pub use entries::{Entry, TrainerState};
pub use round::can_round;
pub use sources::Sources;
pub use tensor::Tensor;

use crate::chunks::bytes_of;
use crate::error::{Context, Error, Result, shown};
use crate::view::Views;
use crate::{Dtype, TensorInfo, parallel};

/// Open files in which every element of every tensor is accounted for. Opening reads headers only, and
/// threads can share it.
#[derive(Clone, Debug)]
pub struct StateDict {
    path: PathBuf,
    /// The files that it reads from.
    pub sources: Arc<Sources>,
    /// Sorted by name.
    pub(crate) tensors: Vec<Tensor>,
    /// What it holds besides tensors.
    pub state: TrainerState,
}

impl StateDict {
    /// Other tensors from the same files, without the trainer's state.
    ///
    /// # Errors
    /// If a view has a hole or an overlap.
    pub fn derived(&self, views: Views) -> Result<Self> {
        let whole = |(name, view): (String, _)| Tensor::whole(&name, view);
        Ok(Self {
            path: self.path.clone(),
            sources: self.sources.clone(),
            tensors: views.into_iter().map(whole).collect::<Result<_>>()?,
            state: TrainerState::default(),
        })
    }

    /// The tensors with their pieces, in the order of [`StateDict::tensors`].
    pub fn stored(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Tells apart views of the same files, which may have other tensors or types.
    pub(crate) fn fingerprint(&self) -> [u8; 32] {
        let mut hasher = Sha256::new();
        for tensor in self.tensors() {
            hasher.update(format!("{tensor:?}"));
        }
        for name in self.entries() {
            hasher.update(format!("{name:?}"));
        }
        hasher.finalize().into()
    }

    /// Every tensor, to be rearranged.
    pub fn views(&self) -> Views {
        let named = |tensor: &Tensor| (tensor.info.name().into(), tensor.view());
        self.tensors.iter().map(named).collect()
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The whole tensors, without padding, sorted by name.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &TensorInfo> + Clone {
        self.tensors.iter().map(|tensor| &tensor.info)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.find(name).map(|tensor| &tensor.info)
    }

    /// The names of what a trainer saved besides tensors, such as its learning rate, sorted.
    pub fn entries(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.state.entries.keys().map(String::as_str)
    }

    /// The size of all whole tensors.
    pub fn bytes(&self) -> u64 {
        self.tensors().map(TensorInfo::bytes).sum()
    }

    /// Reads a whole tensor's row-major little-endian bytes into `buffer`.
    ///
    /// # Errors
    /// As [`StateDict::load_shard`].
    pub fn load(&self, name: &str, dtype: Dtype, buffer: &mut [u8]) -> Result<()> {
        let shape = self.require(name)?.info.shape();
        let layout = Layout::whole(shape).in_tensor(name)?;
        self.load_shard(name, dtype, &layout.shard(0).in_tensor(name)?, buffer)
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
        let stored = (tensor.info.dtype(), tensor.info.dims());
        let asked = (dtype, *shard.layout().shape());
        if stored != asked {
            let [stored, asked] = [stored, asked].map(|(dtype, dims)| format!("{dtype} {dims:?}"));
            let problem = format!("it is {stored}, but {asked} was asked for");
            return Err(Error::tensor(name, problem));
        }
        tensor.info.of_shard(shard)?.check_buffer(buffer)?;
        if shard.padding() > 0 {
            buffer.fill(0);
        }
        let blocks = shard.blocks().map(|block| (block.region, block.window));
        self.load_blocks(tensor, blocks, buffer)
    }

    /// Reads any box of a tensor into `buffer`, row-major, in the tensor's own type.
    ///
    /// # Errors
    /// If the box is not within the tensor, or as [`StateDict::load_shard`].
    pub fn load_region(&self, name: &str, region: &Region, buffer: &mut [u8]) -> Result<()> {
        let tensor = self.require(name)?;
        Window::new(tensor.info.dims(), *region).in_tensor(name)?;
        TensorInfo::new(name, tensor.info.dtype(), region.size())?.check_buffer(buffer)?;
        let window = Window::whole(*region.size());
        self.load_blocks(tensor, [(*region, window)], buffer)
    }

    /// Reads each region of the tensor into its window of the array `out`.
    fn load_blocks(
        &self,
        tensor: &Tensor,
        blocks: impl IntoIterator<Item = (Region, Window)>,
        out: &mut [u8],
    ) -> Result<()> {
        let mut buffers = Buffers::default();
        for (region, window) in blocks {
            self.compare_replicas(tensor, &region, &mut buffers)?;
            self.read(tensor, &region, &window, out, &mut buffers.scratch)?;
            for (piece, shared) in tensor
                .tiles_in(&region)
                .filter(|(piece, _)| computed::is_file(piece.file))
            {
                self.sources.check_file_unchanged(piece.file)?;
                // A rank that loads its own shard does not read a larger record just to check it.
                let bytes = bytes_of(piece.stored, shared.size().elements());
                let record = self.sources.checksums(piece.file).unverified(piece.offset);
                if record.is_some_and(|record| bytes >= record.end - record.start) {
                    self.sources
                        .verify_record(piece.file, piece.offset, &mut buffers.first)?;
                }
            }
        }
        Ok(())
    }

    /// Makes all reading of it, and of its views, fail with [`Error::Stopped`] once `stop` is set.
    /// A reshard then ends soon, and leaves nothing behind. Only the first flag that is given counts.
    pub fn stop_when(&self, stop: Arc<AtomicBool>) {
        self.sources.stop.get_or_init(|| stop);
    }

    /// Compares all copies of whatever is stored more than once.
    ///
    /// # Errors
    /// If two copies disagree, or a read fails.
    pub fn verify_replicas(&self) -> Result<()> {
        parallel::drain(&[self.tensors.len()], |_, index, buffers| {
            let tensor = &self.tensors[index];
            self.compare_replicas(tensor, &tensor.region(), buffers)
        })
    }

    /// The SHA-256 of each tensor's row-major little-endian bytes, in the order of
    /// [`StateDict::tensors`]. Threads call `progress` with the bytes done since their last call.
    ///
    /// # Errors
    /// As [`StateDict::verify_replicas`].
    pub fn sha256(&self, progress: impl Fn(u64) + Sync) -> Result<Vec<[u8; 32]>> {
        self.verify_replicas()?;
        let hashes = parallel::filter_map(&self.tensors, |tensor, buffers| {
            let mut hasher = Sha256::new();
            self.stream_region(tensor, &tensor.region(), buffers, |bytes| {
                hasher.update(bytes);
                progress(bytes.len() as u64);
                Ok(())
            })?;
            Ok(Some(hasher.finalize().into()))
        });
        self.sources.check_all_that_was_read().and(hashes)
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Tensor> {
        let by_name = |tensor: &Tensor| tensor.info.name().cmp(name);
        Some(&self.tensors[self.tensors.binary_search_by(by_name).ok()?])
    }

    fn require(&self, name: &str) -> Result<&Tensor> {
        self.find(name)
            .ok_or_else(|| Error::tensor(name, format!("not in {}", shown(&self.path))))
    }
}
