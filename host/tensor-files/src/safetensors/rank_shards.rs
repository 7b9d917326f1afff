//! One rank of a running job saving its own shards.

use std::fs;
use std::path::{Path, PathBuf};

use shardwright_reshard_math::{Layout, Shard};

use super::manifest::{self, Degrees, Manifest};
use crate::error::{At, Context, Error, Result};
use crate::{Dtype, TensorFileWriter, TensorInfo, files};

/// One rank's part of a checkpoint, gathered by reference and then saved as one file.
///
/// Each rank saves on its own, without talking to the others. A file appears whole or not at all
/// and records the number of ranks, so opening the folder gives
/// [`Error::Incomplete`] until every rank has saved, even one that has nothing to add.
pub struct RankShards<'a> {
    manifest: Manifest<'static>,
    arrays: Vec<(TensorInfo, &'a [u8])>,
}

impl std::fmt::Debug for RankShards<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RankShards")
            .field("rank", &self.manifest.rank)
            .field("ranks", &self.manifest.ranks)
            .finish_non_exhaustive()
    }
}

impl<'a> RankShards<'a> {
    /// Starts the part of rank `rank` of `ranks`.
    ///
    /// # Errors
    /// If `rank` is not below `ranks`.
    pub fn new(rank: u32, ranks: u32) -> Result<Self> {
        if rank >= ranks {
            let problem = format!("there is no rank {rank} among {ranks} ranks");
            return Err(Error::options(problem));
        }
        Ok(Self {
            manifest: Manifest::new(rank, ranks, Degrees::new()),
            arrays: Vec::new(),
        })
    }

    /// Adds this rank's shard of a tensor, as row-major little-endian bytes. It may be empty.
    ///
    /// # Errors
    /// If `bytes` is not the size of the shard, or the name was added before.
    pub fn add_shard(
        &mut self,
        name: &str,
        dtype: Dtype,
        shard: &Shard<'_>,
        bytes: &'a [u8],
    ) -> Result<()> {
        let array = TensorInfo::new(name, dtype, shard.layout().shape())?.of_shard(shard)?;
        array.check_buffer(bytes)?;
        if self.manifest.tensors.contains_key(name) {
            return Err(Error::tensor(name, "added twice"));
        }
        self.manifest.add(name.to_owned().into(), shard);
        self.arrays.push((array, bytes));
        Ok(())
    }

    /// Adds a whole tensor. One rank is enough; if several add it, every load compares their copies.
    ///
    /// # Errors
    /// As [`RankShards::add_shard`].
    pub fn add(&mut self, name: &str, dtype: Dtype, shape: &[u64], bytes: &'a [u8]) -> Result<()> {
        let layout = Layout::whole(shape).in_tensor(name)?;
        self.add_shard(name, dtype, &layout.shard(0).in_tensor(name)?, bytes)
    }

    /// Writes the rank's file into `folder`, which is created if need be, and returns its path.
    /// Give each save a folder of its own.
    ///
    /// # Errors
    /// [`Error::Exists`] if the folder holds this rank's file or another checkpoint's, or a write
    /// fails.
    pub fn save(self, folder: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = folder.as_ref();
        let own = manifest::file_name(self.manifest.rank, self.manifest.ranks);
        fs::create_dir_all(folder).at(folder)?;
        let series = &own[own.find("-of-").unwrap_or(0)..];
        let is_peer =
            |name: &str| name != own && name.starts_with("rank-") && name.ends_with(series);
        let is_foreign = |name: &String| files::is_checkpoint_file(name) && !is_peer(name);
        if let Some(name) = files::list(folder)?.into_iter().find(is_foreign) {
            return Err(Error::exists(&folder.join(name)));
        }
        let path = folder.join(&own);
        let tensors = self.arrays.iter().map(|(array, _)| array.clone()).collect();
        let metadata = self.manifest.into_metadata(true);
        let mut writer = TensorFileWriter::with_metadata(&path, tensors, &metadata)?;
        for (array, bytes) in self.arrays {
            writer.append(array.name(), bytes)?;
        }
        writer.finish().map(|()| path)
    }
}
