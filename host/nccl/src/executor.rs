//! Queues the fused steps of a schedule on one stream.

use std::ffi::c_int;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaStream, result as driver};
use shardwright_det_pipeline::fused::Step;
use shardwright_det_pipeline::lowered::{Batch, Direction, RankLowered};
use shardwright_det_pipeline::{Buffer, Lowered, Region};

use crate::communicator::Link;
use crate::kernel::{MOST_OPERANDS, Tree, type_code};
use crate::library::{UINT8, call};
use crate::{Communicator, Error};

/// Some memory of a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// Its device pointer.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
}

/// A rank's memory for one schedule, of the sizes that its [`buffer_sizes`](RankLowered::buffer_sizes) gives.
#[derive(Clone, Copy, Debug)]
pub struct Buffers<'b> {
    /// The rank's one leaf, its partial sums in leaf order, or nothing when the job is in place.
    pub inputs: &'b [Span],
    /// The result.
    pub output: Span,
    /// Working memory, which may be larger than needed.
    pub scratch: Span,
}

impl Span {
    fn overlaps(self, other: Self) -> bool {
        let end = |span: Self| span.address.saturating_add(span.bytes);
        self.address.max(other.address) < end(self).min(end(other))
    }

    /// A kernel that meets a misaligned address ends the whole context.
    pub(crate) fn check_alignment(self, what: &str, size: u64) -> Result<(), Error> {
        if self.bytes == 0 || self.address.is_multiple_of(size) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "the {what} is not aligned to {size} bytes"
        )))
    }
}

impl Buffers<'_> {
    fn address(&self, region: Region) -> u64 {
        let buffer = match region.buffer {
            Buffer::Input(part) => self.inputs[usize::from(part)],
            Buffer::Output => self.output,
            Buffer::Scratch => self.scratch,
        };
        buffer.address + region.bytes().start
    }

    fn check(&self, schedule: &Lowered<'_>, own: &RankLowered<'_>) -> Result<(), Error> {
        let inputs = self.inputs.iter().map(|input| input.bytes);
        own.buffer_sizes()
            .check(inputs, self.output.bytes, self.scratch.bytes)?;
        let is_written = |input: &Span| input.overlaps(self.output) || input.overlaps(self.scratch);
        if self.inputs.iter().any(is_written) || self.output.overlaps(self.scratch) {
            let why =
                "the buffers overlap; to use one as both input and output, make the job in place";
            return Err(Error::Invalid(why.into()));
        }
        let job = schedule.job();
        if !job.collective().reduces() {
            return Ok(());
        }
        let (leaf, partial) = (job.reduction().dtype(), job.reduction().partial_dtype());
        type_code(leaf)?;
        let brought = job.dealt_leaves().map_or(leaf, |_| partial);
        for input in self.inputs {
            input.check_alignment("input", brought.size())?;
        }
        self.output.check_alignment("output", leaf.size())?;
        self.scratch.check_alignment("scratch", partial.size())
    }
}

impl Communicator {
    /// Queues this rank's part of `schedule` on `stream`, on the caller's device pointers. It allocates nothing. It
    /// returns before the work has run, but may wait for a peer to make their first connection, under the timeout.
    ///
    /// # Safety
    /// Each span is memory of this communicator's device. Until the stream has run this, nothing frees any of it,
    /// writes to an input, or uses the output or the scratch.
    ///
    /// # Errors
    /// Before anything is queued, if the schedule is for another number of ranks, the stream is of another device, or a
    /// buffer has the wrong size, is misaligned or overlaps another. Later, if a call fails or times out.
    pub unsafe fn execute(
        &self,
        schedule: &Lowered<'_>,
        buffers: Buffers<'_>,
        stream: &CudaStream,
    ) -> Result<(), Error> {
        let job = schedule.job();
        let (ranks, ours) = (job.shape().ranks(), self.ranks());
        if ranks != ours {
            let why = format!("the schedule is for {ranks} ranks, and the communicator has {ours}");
            return Err(Error::Invalid(why));
        }
        let own = schedule.rank(self.rank)?;
        buffers.check(schedule, &own)?;
        let stages = 0..schedule.stage_count();
        let mut steps = stages.flat_map(|stage| own.fused_stage(stage, MOST_OPERANDS));
        self.enqueue(stream, |link, lane| {
            steps.try_for_each(|step| match step {
                // SAFETY: the transfers lie within the buffers, whose sizes were checked, and the caller keeps those.
                Step::Exchange(batch) => unsafe { self.exchange(link, batch, &buffers, lane) },
                Step::Copy { source, target } => {
                    let [from, to] = [source, target].map(|region| buffers.address(region));
                    // SAFETY: both regions lie within the caller's buffers, and a schedule keeps them apart.
                    Ok(unsafe {
                        driver::memcpy_dtod_async(to, from, target.size() as usize, lane)
                    }?)
                }
                Step::Reduce {
                    target,
                    operands,
                    finish,
                } => {
                    let mut tree = Tree::new(job.reduction(), buffers.address(target), target.len)?;
                    if finish {
                        tree.finish(target.dtype, job.leaf_count())?;
                    }
                    for one in operands {
                        tree.push(buffers.address(one.region), one.region.dtype, one.merges)?;
                    }
                    // SAFETY: a schedule's operands make one tree, in the caller's aligned buffers.
                    unsafe { self.kernel.launch(tree, lane) }
                }
            })
        })
    }

    /// One group of sends and receives of bytes. NCCL adds nothing.
    ///
    /// # Safety
    /// The transfers lie within the buffers, which stay until `lane` has run them.
    unsafe fn exchange(
        &self,
        link: &Link,
        batch: Batch<'_>,
        buffers: &Buffers<'_>,
        lane: CUstream,
    ) -> Result<(), Error> {
        let (nccl, handle) = (self.nccl, link.handle);
        // SAFETY: it takes nothing, and the group is ended below on every path.
        unsafe { call!(nccl, ncclGroupStart()) }?;
        let posted = batch.transfers().try_for_each(|transfer| {
            let address = buffers.address(transfer.region);
            let (bytes, peer) = (transfer.region.size() as usize, transfer.peer as c_int);
            // SAFETY: the caller vouches for the memory, and a communicator with a peer has a live handle.
            let posted = unsafe {
                match transfer.direction {
                    Direction::Send => {
                        call!(nccl, ncclSend(address, bytes, UINT8, peer, handle, lane))
                    }
                    Direction::Receive => {
                        call!(nccl, ncclRecv(address, bytes, UINT8, peer, handle, lane))
                    }
                }
            };
            posted.map(drop)
        });
        // SAFETY: this thread began a group above.
        let ended = unsafe { call!(nccl, ncclGroupEnd()) };
        posted.and(ended)?;
        self.settle(link, "ncclGroupEnd", self.timeout)
    }
}
