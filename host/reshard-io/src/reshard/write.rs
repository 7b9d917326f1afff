//! Filling the output files, one cache-sized chunk at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use shardwright_reshard_math::{Shard, Window};

use super::{OutputFile, Reshard, staging};
use crate::checkpoint::{Buffers, Tensor};
use crate::chunks::{Chunk, Chunks, corresponding, narrowed};
use crate::error::{At, Result};
use crate::formats::index;
use crate::formats::manifest::Manifest;
use crate::parallel;
use crate::safetensors::header;

/// An output file whose header is written. Each chunk of each tensor is one job.
struct Output {
    file: File,
    /// Where it will end up, for messages.
    path: PathBuf,
    rank: u32,
    slots: Vec<Slot>,
    jobs: usize,
}

struct Slot {
    tensor: usize,
    offset: u64,
    first_job: usize,
}

impl Reshard<'_> {
    pub(super) fn write_tensors(
        &self,
        folder: &Path,
        progress: &(impl Fn(u64) + Sync),
    ) -> Result<()> {
        let for_torch = self.placements.suit_torch();
        for wave in self.files.chunks(parallel::threads()) {
            let outputs = wave
                .iter()
                .map(|file| self.start(folder, file, for_torch))
                .collect::<Result<Vec<_>>>()?;
            let jobs: Vec<_> = outputs.iter().map(|output| output.jobs).collect();
            parallel::drain(&jobs, |output, job, buffers| {
                self.run(&outputs[output], job, buffers).map(progress)
            })?;
            outputs
                .iter()
                .try_for_each(|output| output.file.sync_all().at(&output.path))?;
        }
        Ok(())
    }

    pub(super) fn write_index(&self, folder: &Path) -> Result<()> {
        if self.files.len() == 1 || self.files[0].rank.is_some() {
            return Ok(());
        }
        let of_file = |file: &'_ OutputFile| {
            self.source.tensors[file.candidates.clone()]
                .iter()
                .map(|tensor| tensor.info.name())
        };
        let weight_map = self
            .files
            .iter()
            .flat_map(|file| of_file(file).map(|name| (name, file.name.as_str())))
            .collect();
        staging::write_file(
            &folder.join(index::NAME),
            &index::encode(self.bytes(), &weight_map)[..],
        )
    }

    fn start(&self, folder: &Path, planned: &OutputFile, for_torch: bool) -> Result<Output> {
        let (tensors, rank) = (&self.source.tensors, planned.rank.unwrap_or(0));
        let metadata = if planned.rank.is_some() {
            let placements = &self.placements;
            let mut manifest = Manifest::new(rank, placements.ranks(), placements.degrees.clone());
            self.contents(planned).for_each(|(tensor, shard)| {
                manifest.add(tensors[tensor].info.name().into(), &shard)
            });
            manifest.into_metadata(for_torch)
        } else {
            header::pytorch_metadata()
        };
        let mut order: Vec<usize> = self.contents(planned).map(|(tensor, _)| tensor).collect();
        order.sort_by_key(|&tensor| header::alignment_order(tensors[tensor].info.dtype));
        let array = |&tensor: &usize| {
            tensors[tensor]
                .info
                .of_shard(&self.shard(tensor, rank))
                .expect("checked when planning")
        };

        let path = self.destination.join(&planned.name);
        let file = File::create_new(folder.join(&planned.name)).at(&path)?;
        let mut offset = header::write(&path, &file, &metadata, order.iter().map(array))?;
        let (mut slots, mut jobs) = (Vec::with_capacity(order.len()), 0);
        for tensor in order {
            let array = array(&tensor);
            slots.push(Slot {
                tensor,
                offset,
                first_job: jobs,
            });
            offset += array.bytes();
            jobs += Chunks::new(array.shape, array.dtype).count() as usize;
        }
        Ok(Output {
            file,
            path,
            rank,
            slots,
            jobs,
        })
    }

    fn shard(&self, tensor: usize, rank: u32) -> Shard<'_> {
        self.placements
            .on_rank(rank)
            .shard(tensor)
            .expect("a file lists only its own tensors")
    }

    /// Returns the bytes written.
    fn run(&self, output: &Output, job: usize, buffers: &mut Buffers) -> Result<u64> {
        let slot = &output.slots[output.slots.partition_point(|slot| slot.first_job <= job) - 1];
        let (tensor, shard) = (
            &self.source.tensors[slot.tensor],
            self.shard(slot.tensor, output.rank),
        );
        let chunk =
            Chunks::new(*shard.shape(), tensor.info.dtype).get((job - slot.first_job) as u64);
        self.write_chunk(
            output,
            slot.offset + chunk.offset,
            tensor,
            &shard,
            &chunk,
            buffers,
        )?;
        Ok(chunk.bytes as u64)
    }

    fn write_chunk(
        &self,
        output: &Output,
        at: u64,
        tensor: &Tensor,
        shard: &Shard<'_>,
        chunk: &Chunk,
        buffers: &mut Buffers,
    ) -> Result<()> {
        let (out, whole) = (
            buffers.first.sized(chunk.bytes),
            Window::whole(*chunk.region.size()),
        );
        if shard.padding() > 0 {
            out.fill(0);
        }
        for block in shard.blocks() {
            let Ok(Some(shared)) = block.window.region().intersect(&chunk.region) else {
                continue;
            };
            let region = corresponding(&shared, block.window.region(), &block.region);
            if shared == chunk.region
                && let Some((file, offset)) = self.source.contiguous(tensor, &region)
                && copy_in_kernel(
                    &*self.source.sources.open(file)?,
                    offset,
                    &output.file,
                    at,
                    chunk.bytes,
                )
            {
                return Ok(());
            }
            let window = narrowed(&whole, &shared, &chunk.region);
            self.source
                .read(tensor, &region, &window, out, &mut buffers.scratch)?;
        }
        output.file.write_all_at(out, at).at(&output.path)
    }
}

/// Saves one copy of the data. If it fails for any reason, the plain way is taken, and reports
/// whatever is really wrong.
#[cfg(target_os = "linux")]
fn copy_in_kernel(source: &File, mut from: u64, target: &File, mut to: u64, len: usize) -> bool {
    rustix::fs::copy_file_range(source, Some(&mut from), target, Some(&mut to), len) == Ok(len)
}

#[cfg(not(target_os = "linux"))]
fn copy_in_kernel(_: &File, _: u64, _: &File, _: u64, _: usize) -> bool {
    false
}
