//! Writing safetensors files, one cache-sized chunk at a time.

use shardwright_reshard_math::{Region, Shard, Window};

use super::header::{self, Metadata};
use crate::chunks::{bytes_of, corresponding, narrowed};
use crate::error::Result;
use crate::publish::{FileWriter, Target};
use crate::state_dict::{Buffers, StateDict};
use crate::view::flat_index;

/// Fills a file whose header is written. Each chunk of each tensor is one job.
pub struct ShardWriter<'a, F> {
    source: &'a StateDict,
    shard_of: F,
    has_own_thread: bool,
    slots: Vec<Slot>,
    jobs: usize,
}

struct Slot {
    tensor: usize,
    offset: u64,
    first_job: usize,
}

impl<'a, F: Fn(usize) -> Shard<'a> + Sync> FileWriter for ShardWriter<'a, F> {
    fn jobs(&self) -> usize {
        self.jobs
    }

    fn run(&self, target: &Target, job: usize, buffers: &mut Buffers) -> Result<u64> {
        let slot = &self.slots[self.slots.partition_point(|slot| slot.first_job <= job) - 1];
        let source = self.source;
        let tensor = &source.tensors[slot.tensor];
        let shard = (self.shard_of)(slot.tensor);
        let chunks = tensor.chunks(Region::whole(*shard.shape()));
        let chunk = chunks.get((job - slot.first_job) as u64);
        let bytes = |elements| bytes_of(tensor.info.dtype(), elements);
        let at = slot.offset + bytes(flat_index(shard.shape(), chunk.start()));
        let len = bytes(chunk.size().elements());
        let out = buffers.first.sized(len as usize);
        if shard.padding() > 0 {
            out.fill(0);
        }
        let whole = Window::whole(*chunk.size());
        for block in shard.blocks() {
            let Ok(Some(shared)) = block.window.region().intersect(&chunk) else {
                continue;
            };
            let region = corresponding(&shared, block.window.region(), &block.region);
            // A file takes one write at a time. Threads that share one should read while they wait,
            // which a copy within the kernel would not let them do.
            if shared == chunk
                && self.has_own_thread
                && let Some((file, offset)) = tensor.contiguous(&region)
                && !source.sources.has_checksums(file)
                && target.copy_in_kernel(&*source.sources.open(file)?, offset, at, len)
            {
                return Ok(len);
            }
            let window = narrowed(&whole, &shared, &chunk);
            source.read(tensor, &region, &window, out, &mut buffers.scratch)?;
        }
        target.write_at(out, at).map(|()| len)
    }
}

impl<'a, F: Fn(usize) -> Shard<'a>> ShardWriter<'a, F> {
    /// Writes the header of a file with a shard of each of `tensors`, which are numbers in `source`.
    /// `has_own_thread` says that there are files enough for no two threads to share one.
    ///
    /// # Errors
    /// If the header would be too large, or the write fails.
    pub fn start(
        source: &'a StateDict,
        target: &Target,
        metadata: &Metadata,
        mut tensors: Vec<usize>,
        shard_of: F,
        has_own_thread: bool,
    ) -> Result<Self> {
        let info = |tensor: usize| &source.tensors[tensor].info;
        tensors.sort_by_key(|&tensor| header::alignment_order(info(tensor).dtype()));
        let array = |&tensor: &usize| {
            let array = info(tensor).of_shard(&shard_of(tensor));
            array.expect("a part of a tensor that exists")
        };
        let arrays = tensors.iter().map(array);
        let mut offset = header::write(&target.path, target, metadata, arrays)?;
        let mut slots = Vec::with_capacity(tensors.len());
        let mut jobs = 0;
        for tensor in tensors {
            let array = array(&tensor);
            slots.push(Slot {
                tensor,
                offset,
                first_job: jobs,
            });
            offset += array.bytes();
            let chunks = source.tensors[tensor].chunks(Region::whole(array.dims()));
            jobs += chunks.count() as usize;
        }
        Ok(Self {
            source,
            shard_of,
            has_own_thread,
            slots,
            jobs,
        })
    }
}
