//! Writing a native PyTorch distributed checkpoint: `.distcp` files, and the `.metadata` that lists them.

use super::plan::{Item, Native, chunk_archive, entry_archive};
use super::write_metadata;
use crate::error::Result;
use crate::publish::{FileWriter, Output, Target};
use crate::state_dict::{Buffers, Entry, StateDict};
use crate::torch::archive::{ArchiveWriter, write_summed};
use crate::torch::state_file;

impl Native {
    /// Lists its files in `output`. `checkpoint` is the one that it was planned for.
    pub fn add_to<'a>(&'a self, checkpoint: &'a StateDict, output: &mut Output<'a>) {
        for file in self.data_files() {
            let writer = Writer {
                checkpoint,
                entries: &self.entries,
                items: &file.items,
            };
            output.add_large(&file.summary.name, move |_| Ok(writer));
        }
        let write = move |target: &Target| write_metadata::write(self, checkpoint, target);
        output.add_small(format!("{}.metadata", self.folder), write);
    }
}

#[derive(Clone, Copy)]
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
        let source = self.checkpoint;
        let item = &self.items[job];
        if let Some(region) = item.region() {
            let tensor = &source.tensors[item.number as usize];
            let archive = chunk_archive(source, &tensor.info, &region)?;
            let crc = write_summed(target, item.offset + archive.data(0).0, |sink| {
                source.stream_region(tensor, &region, buffers, sink)
            })?;
            archive.write_frames(target, item.offset, &[crc])?;
            return Ok(archive.data_bytes());
        }
        let name = &self.entries[item.number as usize];
        match source.state.entries[name] {
            Entry::Parsed(ref value) => {
                let archive = entry_archive(source, name, value)?;
                ArchiveWriter::new(source, archive).write(target, item.offset, buffers)?;
            }
            Entry::Stored { file, offset, len } => {
                write_summed(target, item.offset, |sink| {
                    source.stream(name, state_file::bytes(file, offset, len), buffers, sink)
                })?;
            }
        }
        Ok(0)
    }
}
