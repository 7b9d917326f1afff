//! What a rank file records about itself, in its `__metadata__`.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use shardwright_reshard_math::{Dims, LayoutError, Region, Shard, Window};

use super::header::{self, Entry, Metadata};
use crate::error::unknown_version;
use crate::view::{Piece, flat_index};

pub(crate) const KEY: &str = "shardwright";
pub(crate) const TORCH_KEY: &str = "DCP_SHARDING_INFO";
const VERSION: u32 = 1;

pub(crate) type Degrees = BTreeMap<String, u32>;

/// Which rank's file it is, and where each of its shards belongs.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest<'a> {
    version: u32,
    pub(crate) rank: u32,
    pub(crate) ranks: u32,
    /// For people and for telling saves apart; reading needs only the boxes.
    pub(crate) degrees: Degrees,
    /// Tensors that are cut alike share an entry.
    pub(crate) shards: Vec<ShardEntry>,
    /// Each tensor's place in `shards`.
    pub(crate) tensors: BTreeMap<Cow<'a, str>, usize>,
    #[serde(skip)]
    known: HashMap<ShardEntry, usize>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShardEntry {
    /// Of the whole tensor, without padding.
    pub shape: Dims,
    pub blocks: Vec<BlockEntry>,
    /// For PyTorch's record, if the shard is one unpadded box.
    #[serde(skip)]
    region: Option<Region>,
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BlockEntry {
    /// In the whole tensor.
    start: Vec<u64>,
    size: Vec<u64>,
    /// In the stored array.
    at: Vec<u64>,
}

impl BlockEntry {
    /// The piece that this block of a stored array is.
    pub fn piece(&self, file: u32, array: &Entry) -> Result<Piece, LayoutError> {
        Window::new(array.info.dims(), Region::new(&self.at, &self.size)?)?;
        let region = Region::new(&self.start, &self.size)?;
        let piece = Piece::of_array(file, &array.info, array.offset, &region);
        if region.is_empty() {
            return Ok(piece);
        }
        Ok(piece.advanced(flat_index(array.info.shape(), &self.at)))
    }
}

/// One tensor's entry in PyTorch's own record.
#[derive(Serialize, Deserialize)]
pub(crate) struct TorchEntry<'a> {
    pub saved_offsets: Cow<'a, [u64]>,
    #[serde(skip_serializing)]
    pub global_shape: Option<Dims>,
}

/// Names sort in rank order.
pub fn file_name(rank: u32, ranks: u32) -> String {
    let width = ranks.to_string().len().max(5);
    format!("rank-{rank:0width$}-of-{ranks:0width$}.safetensors")
}

/// The box that PyTorch's loader would take a shard for, if that is right.
pub fn torch_region(shard: &Shard<'_>) -> Option<Region> {
    shard.region().filter(|own| own.size() == shard.shape())
}

impl<'a> Manifest<'a> {
    /// One without shards. Files with other `degrees` are not of the same checkpoint.
    pub fn new(rank: u32, ranks: u32, degrees: Degrees) -> Self {
        Self {
            version: VERSION,
            rank,
            ranks,
            degrees,
            shards: Vec::new(),
            tensors: BTreeMap::new(),
            known: HashMap::new(),
        }
    }

    /// Records a shard.
    pub fn add(&mut self, name: Cow<'a, str>, shard: &Shard<'_>) {
        let blocks = shard.blocks().map(|block| BlockEntry {
            start: block.region.start().into(),
            size: block.region.size().to_vec(),
            at: block.window.region().start().into(),
        });
        let entry = ShardEntry {
            shape: *shard.layout().shape(),
            blocks: blocks.collect(),
            region: torch_region(shard),
        };
        let number = *self.known.entry(entry).or_insert_with_key(|entry| {
            self.shards.push(entry.clone());
            self.shards.len() - 1
        });
        self.tensors.insert(name, number);
    }

    /// With `for_torch`, also PyTorch's record, if every shard here can be told in it.
    pub fn into_metadata(self, for_torch: bool) -> Metadata {
        let mut metadata = header::pytorch_metadata();
        metadata.insert(KEY.into(), to_json(&self));
        let offsets = self.tensors.iter().map(|(name, &number)| {
            let entry = TorchEntry {
                saved_offsets: self.shards[number].region.as_ref()?.start().into(),
                global_shape: None,
            };
            Some((name, entry))
        });
        if for_torch && let Some(offsets) = offsets.collect::<Option<BTreeMap<_, _>>>() {
            metadata.insert(TORCH_KEY.into(), to_json(&offsets));
            metadata.insert("DCP_VERSION".into(), "1.0".into());
        }
        metadata
    }

    pub(crate) fn parse(json: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let damaged = |error| format!("its layout record is damaged: {error}");
        let Versioned { version } = serde_json::from_str(json).map_err(damaged)?;
        if version != u64::from(VERSION) {
            return Err(unknown_version(version, VERSION.into()));
        }
        let manifest: Self = serde_json::from_str(json).map_err(damaged)?;
        let Self { rank, ranks, .. } = manifest;
        if rank >= ranks {
            return Err(format!("it claims to be rank {rank} of {ranks}"));
        }
        Ok(manifest)
    }
}

fn to_json(record: &impl Serialize) -> String {
    serde_json::to_string(record).expect("numbers and strings")
}
