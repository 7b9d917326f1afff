//! Writing a native PyTorch distributed checkpoint: `.distcp` files, and the `.metadata` that lists them.

use std::collections::BTreeMap;

use shardwright_reshard_math::{Region, Shape};

use super::write_metadata::{self as metadata, DataFile, Item, kind_of};
use crate::StateDict;
use crate::error::{Error, Result};
use crate::pickle::{Array, Value};
use crate::publish::{FileWriter, Output, OutputFile, Target};
use crate::state_dict::Buffers;
use crate::state_dict::Entry;
use crate::torch::archive::{Archive, Sink};
use crate::torch::state_file;

/// A rank's data is spread over files of about this size, so that threads and processes can share it.
const FILE_BYTES: u64 = 512 << 20;

/// Where each chunk and entry of a checkpoint goes.
#[derive(Debug)]
pub struct Native {
    /// Empty, or a subfolder and a slash.
    folder: String,
    by_rank: BTreeMap<u32, Vec<DataFile>>,
    entries: Vec<String>,
    /// Whether the keys that lead to each name are stored too.
    is_nested: bool,
}

fn chunk_archive(checkpoint: &StateDict, tensor: usize, region: &Region) -> Result<Archive> {
    let kind = kind_of(checkpoint, tensor)?;
    let array = Array {
        dtype: kind.dtype,
        shape: *region.size(),
        parts: Vec::new(),
        is_complex: kind.is_complex(),
    };
    Archive::new(&array.into())
        .map_err(|error| Error::tensor(checkpoint.tensors[tensor].info.name(), error))
}

fn entry_archive(checkpoint: &StateDict, name: &str, value: &Value) -> Result<Archive> {
    Archive::new(value)
        .map_err(|error| Error::invalid(checkpoint.path(), format!("entry {name:?}: {error}")))
}

impl Native {
    /// `chunks` gives the boxes that tile a tensor, each with the rank that would have saved it.
    pub fn new(
        checkpoint: &StateDict,
        folder: &str,
        is_nested: bool,
        chunks: impl Fn(usize) -> Result<Vec<(u32, Region)>>,
    ) -> Result<Self> {
        let entries = checkpoint.entries().map(str::to_owned).collect();
        let mut plan = Self {
            folder: folder.into(),
            by_rank: BTreeMap::new(),
            entries,
            is_nested,
        };
        for tensor in 0..checkpoint.tensors.len() {
            let mut last: Option<(Shape, u64, u64)> = None;
            for (rank, region) in chunks(tensor)? {
                let (_, len, bytes) = match last {
                    Some(known @ (size, ..)) if size == *region.size() => known,
                    _ => chunk_archive(checkpoint, tensor, &region)
                        .map(|archive| (*region.size(), archive.len(), archive.data_bytes()))?,
                };
                last = Some((*region.size(), len, bytes));
                let file = plan.add(
                    rank,
                    tensor,
                    Some([region.start(), region.size()].concat().into()),
                    len,
                )?;
                file.bytes += bytes;
                file.transfers += checkpoint.pieces_in(&checkpoint.tensors[tensor], &region) as u64;
            }
        }
        for (number, (name, entry)) in checkpoint.state.entries.iter().enumerate() {
            let len = match entry {
                Entry::Stored { len, .. } => *len,
                Entry::Parsed(value) => entry_archive(checkpoint, name, value)?.len(),
            };
            plan.add(0, number, None, len)?;
        }
        Ok(plan)
    }

    fn add(
        &mut self,
        rank: u32,
        number: usize,
        place: Option<Box<[u64]>>,
        len: u64,
    ) -> Result<&mut OutputFile> {
        let files = self.by_rank.entry(rank).or_default();
        let end = |file: &DataFile| file.items.last().map_or(0, |item| item.offset + item.len);
        if files.last().is_none_or(|file| end(file) >= FILE_BYTES) {
            let name = format!("__{rank}_{}.distcp", files.len());
            files.push(DataFile {
                summary: OutputFile::named(format!("{}{name}", self.folder), Some(rank)),
                name,
                items: Vec::new(),
            });
        }
        let file = files.last_mut().expect("one was pushed");
        let is_new = place.is_some()
            && file
                .items
                .last()
                .is_none_or(|last| last.number != number as u32);
        file.summary.tensors += u64::from(is_new);
        file.items.push(Item {
            number: number as u32,
            place,
            offset: end(file),
            len,
        });
        Ok(&mut file.summary)
    }

    fn data_files(&self) -> impl Iterator<Item = &DataFile> {
        self.by_rank.values().flatten()
    }

    /// Its files of data.
    pub fn files(&self) -> Vec<OutputFile> {
        self.data_files().map(|file| file.summary.clone()).collect()
    }

    /// Lists its files in `output`. `checkpoint` is the one that it was planned for.
    pub fn add_to<'a>(&'a self, checkpoint: &'a StateDict, output: &mut Output<'a>) {
        for file in self.data_files() {
            output.add_large(&file.summary.name, move |_| {
                Ok(Writer {
                    checkpoint,
                    entries: &self.entries,
                    items: &file.items,
                })
            });
        }
        output.add_small(&format!("{}.metadata", self.folder), move |target| {
            metadata::write(
                self.data_files().collect(),
                &self.entries,
                self.is_nested,
                checkpoint,
                target,
            )
        });
    }
}

struct Writer<'a> {
    checkpoint: &'a StateDict,
    entries: &'a [String],
    items: &'a [Item],
}

impl FileWriter for Writer<'_> {
    fn jobs(&self) -> usize {
        self.items.len()
    }

    fn run(&self, target: &Target, job: usize, buffers: &mut Buffers) -> Result<u64> {
        let (checkpoint, item) = (self.checkpoint, &self.items[job]);
        if let Some(region) = item.region() {
            let archive = chunk_archive(checkpoint, item.number as usize, &region)?;
            let mut sink = Sink::new(target, item.offset + archive.data(0).0);
            checkpoint.stream_region(
                &checkpoint.tensors[item.number as usize],
                &region,
                buffers,
                |bytes| sink.write(bytes),
            )?;
            let crc = sink.crc();
            return archive
                .write_frames(target, item.offset, |_| crc)
                .map(|()| archive.data_bytes());
        }
        let name = &self.entries[item.number as usize];
        match checkpoint.state.entries[name] {
            Entry::Parsed(ref value) => entry_archive(checkpoint, name, value)?.write(
                checkpoint,
                target,
                item.offset,
                buffers,
            )?,
            Entry::Stored { file, offset, len } => {
                let mut sink = Sink::new(target, item.offset);
                checkpoint.stream(
                    name,
                    state_file::bytes(file, offset, len),
                    buffers,
                    |bytes| sink.write(bytes),
                )?;
            }
        }
        Ok(0)
    }
}
