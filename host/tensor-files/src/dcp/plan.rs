//! Which `.distcp` file each chunk and entry of a native checkpoint goes to, and where in it.

use std::collections::BTreeMap;

use shardwright_reshard_math::Region;

use crate::error::{Context, Result};
use crate::pickle::{Array, Value};
use crate::publish::OutputFile;
use crate::state_dict::Entry;
use crate::torch::archive::Archive;
use crate::{StateDict, TensorInfo};

/// A rank's data is spread over files of about this size, so that threads and processes can share it.
const FILE_BYTES: u64 = 512 << 20;

/// Where each chunk and entry of a checkpoint goes.
#[derive(Debug)]
pub struct Native {
    /// Empty, or a subfolder and a slash.
    pub(super) folder: String,
    by_rank: BTreeMap<u32, Vec<DataFile>>,
    /// The names that items without a box stand for.
    pub(super) entries: Vec<String>,
    /// Whether the keys that lead to each name are stored too.
    pub(super) is_nested: bool,
}

#[derive(Debug)]
pub(super) struct DataFile {
    pub summary: OutputFile,
    pub items: Vec<Item>,
}

/// A chunk of a tensor, or an entry.
#[derive(Debug)]
pub(super) struct Item {
    /// Its place among the checkpoint's tensors, or with no box, among its entries.
    pub number: u32,
    /// The start and then the size.
    pub place: Option<Box<[u64]>>,
    pub offset: u64,
    pub len: u64,
}

impl Item {
    pub fn region(&self) -> Option<Region> {
        let place = self.place.as_ref()?;
        let (start, size) = place.split_at(place.len() / 2);
        Region::new(start, size).ok()
    }
}

pub(super) fn chunk_archive(
    source: &StateDict,
    info: &TensorInfo,
    part: &Region,
) -> Result<Archive> {
    let array = Array {
        dtype: info.dtype(),
        shape: *part.size(),
        parts: Vec::new(),
        is_complex: source.state.complex.contains(info.name()),
        sharing: Default::default(),
    };
    Archive::new(&array.into()).in_tensor(info.name())
}

pub(super) fn entry_archive(checkpoint: &StateDict, name: &str, value: &Value) -> Result<Archive> {
    let archive = Archive::new(value).map_err(|error| format!("entry {name:?}: {error}"));
    archive.in_file(checkpoint.path())
}

impl Native {
    /// `chunks` gives the boxes that tile a tensor, each with the rank that would have saved it.
    pub fn new(
        checkpoint: &StateDict,
        folder: &str,
        is_nested: bool,
        chunks: impl Fn(usize) -> Result<Vec<(u32, Region)>>,
    ) -> Result<Self> {
        let mut plan = Self {
            folder: folder.into(),
            by_rank: BTreeMap::new(),
            entries: checkpoint.entries().map(str::to_owned).collect(),
            is_nested,
        };
        for (number, tensor) in checkpoint.tensors.iter().enumerate() {
            for alike in chunks(number)?.chunk_by(|a, b| a.1.size() == b.1.size()) {
                let archive = chunk_archive(checkpoint, &tensor.info, &alike[0].1)?;
                let len = archive.len();
                for (rank, region) in alike {
                    let file = plan.add(*rank, number as u32, Some(region), len);
                    file.bytes += archive.data_bytes();
                    file.transfers += checkpoint.pieces_in(tensor, region) as u64;
                }
            }
        }
        for (number, (name, entry)) in (0..).zip(&checkpoint.state.entries) {
            let len = match entry {
                Entry::Stored { len, .. } => *len,
                Entry::Parsed(value) => entry_archive(checkpoint, name, value)?.len(),
            };
            plan.add(0, number, None, len);
        }
        Ok(plan)
    }

    fn add(&mut self, rank: u32, number: u32, chunk: Option<&Region>, len: u64) -> &mut OutputFile {
        let files = self.by_rank.entry(rank).or_default();
        let end = |file: &DataFile| file.items.last().map_or(0, |item| item.offset + item.len);
        if files.last().is_none_or(|file| end(file) >= FILE_BYTES) {
            let name = format!("{}__{rank}_{}.distcp", self.folder, files.len());
            files.push(DataFile {
                summary: OutputFile::named(name, Some(rank)),
                items: Vec::new(),
            });
        }
        let file = files.last_mut().expect("one was pushed");
        let is_new = file.items.last().is_none_or(|last| last.number != number);
        file.summary.tensors += u64::from(chunk.is_some() && is_new);
        file.items.push(Item {
            number,
            place: chunk.map(|chunk| [chunk.start(), chunk.size()].concat().into()),
            offset: end(file),
            len,
        });
        &mut file.summary
    }

    pub(super) fn data_files(&self) -> impl Iterator<Item = &DataFile> {
        self.by_rank.values().flatten()
    }

    /// Its files of data.
    pub fn files(&self) -> Vec<OutputFile> {
        self.data_files().map(|file| file.summary.clone()).collect()
    }
}
