//! Writing safetensors files, one cache-sized chunk at a time.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use shardwright_reshard_math::{Shard, Window};

use super::output::{FileWriter, Output, Target};
use super::{OutputFile, Reshard};
use crate::checkpoint::{Buffers, Tensor};
use crate::chunks::{Chunk, corresponding, narrowed};
use crate::error::{At, Result};
use crate::formats::index;
use crate::formats::manifest::{Manifest, torch_region};
use crate::safetensors::header;

/// A file whose header is written. Each chunk of each tensor is one job.
struct Writer<'a> {
    plan: &'a Reshard<'a>,
    rank: u32,
    slots: Vec<Slot>,
    jobs: usize,
}

struct Slot {
    tensor: usize,
    offset: u64,
    first_job: usize,
}

impl FileWriter for Writer<'_> {
    fn jobs(&self) -> usize {
        self.jobs
    }

    fn run(&self, target: &Target, job: usize, buffers: &mut Buffers) -> Result<u64> {
        let slot = &self.slots[self.slots.partition_point(|slot| slot.first_job <= job) - 1];
        let tensor = &self.plan.source.tensors[slot.tensor];
        let shard = self.plan.shard(slot.tensor, self.rank);
        let chunk = tensor
            .chunks(*shard.shape())
            .get((job - slot.first_job) as u64);
        let at = slot.offset + chunk.offset;
        self.plan
            .write_chunk(target, at, tensor, &shard, &chunk, buffers)?;
        Ok(chunk.bytes as u64)
    }
}

impl Reshard<'_> {
    pub(super) fn add_safetensors<'a>(&'a self, output: &mut Output<'a>) {
        let for_torch = self
            .placements
            .shards()
            .all(|shard| torch_region(&shard).is_some());
        for file in &self.files {
            output.add_large(&file.name, move |target| {
                self.start(target, file, for_torch)
            });
        }
        if self.files.len() > 1 && self.files[0].rank.is_none() {
            output.add_small(index::NAME, |target| self.write_index(target));
        }
    }

    fn write_index(&self, target: &Target) -> Result<()> {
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
        let index = index::encode(self.bytes(), &weight_map);
        (&target.file).write_all(&index).at(&target.path)
    }

    fn start(&self, target: &Target, planned: &OutputFile, for_torch: bool) -> Result<Writer<'_>> {
        let (tensors, rank) = (&self.source.tensors, planned.rank.unwrap_or(0));
        let metadata = if planned.rank.is_some() {
            let placements = &self.placements;
            let mut manifest =
                Manifest::new(rank, placements.ranks(), placements.degrees().clone());
            self.contents(planned).for_each(|(tensor, shard)| {
                manifest.add(tensors[tensor].info.name().into(), &shard)
            });
            manifest.into_metadata(for_torch)
        } else {
            header::pytorch_metadata()
        };
        let mut order: Vec<usize> = self.contents(planned).map(|(tensor, _)| tensor).collect();
        order.sort_by_key(|&tensor| header::alignment_order(tensors[tensor].info.dtype()));
        let array = |&tensor: &usize| {
            tensors[tensor]
                .info
                .of_shard(&self.shard(tensor, rank))
                .expect("checked when planning")
        };

        let arrays = order.iter().map(array);
        let mut offset = header::write(&target.path, &target.file, &metadata, arrays)?;
        let (mut slots, mut jobs) = (Vec::with_capacity(order.len()), 0);
        for tensor in order {
            let array = array(&tensor);
            slots.push(Slot {
                tensor,
                offset,
                first_job: jobs,
            });
            offset += array.bytes();
            jobs += tensors[tensor].chunks(array.dims()).count() as usize;
        }
        Ok(Writer {
            plan: self,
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

    fn write_chunk(
        &self,
        target: &Target,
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
        // A file takes one write at a time. Threads that share one should read while they wait,
        // which a copy within the kernel would not let them do.
        let has_own_file = self.files.len() >= self.threads;
        if shard.padding() > 0 {
            out.fill(0);
        }
        for block in shard.blocks() {
            let Ok(Some(shared)) = block.window.region().intersect(&chunk.region) else {
                continue;
            };
            let region = corresponding(&shared, block.window.region(), &block.region);
            if shared == chunk.region
                && has_own_file
                && let Some((file, offset)) = self.source.contiguous(tensor, &region)
                && copy_in_kernel(
                    &*self.source.sources.open(file)?,
                    offset,
                    &target.file,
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
        target.file.write_all_at(out, at).at(&target.path)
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
