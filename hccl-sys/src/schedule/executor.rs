//! Queues a lowered schedule on several streams.

use std::ffi::c_void;
use std::ptr::null_mut;

use shardwright_det_pipeline::lowered::{Action, Batch, Direction, EXCHANGE_STREAM, Step, Streams};
use shardwright_det_pipeline::{Buffer, BufferSizes, Job, Lowered, Op, Region};

use super::stream::Queue;
use super::types::{hccl_type, reduce_kind, reducible_type};
use super::{Communicator, Device, DeviceBuffer, Error, Kernel, Kernels, Launch, Stream};
use crate::abi::*;

/// A rank's memory for one schedule, of the sizes that its
/// [`buffer_sizes`](shardwright_det_pipeline::lowered::RankLowered::buffer_sizes) gives.
#[derive(Debug)]
pub struct Buffers<'b> {
    /// The rank's one leaf, its partial sums in leaf order, or nothing when the job is in place.
    pub inputs: &'b [&'b DeviceBuffer],
    /// The result.
    pub output: &'b mut DeviceBuffer,
    /// Working memory, which may be larger than needed.
    pub scratch: &'b mut DeviceBuffer,
}

impl Buffers<'_> {
    fn check(&self, sizes: BufferSizes) -> Result<(), Error> {
        if self.inputs.len() != usize::from(sizes.inputs) {
            return Err(Error::Invalid(format!(
                "{} inputs are given where {} are needed",
                self.inputs.len(),
                sizes.inputs
            )));
        }
        self.inputs
            .iter()
            .try_for_each(|input| input.expect("input", sizes.input_bytes))?;
        if self.scratch.size() < sizes.scratch_bytes {
            return self.scratch.expect("scratch", sizes.scratch_bytes);
        }
        self.output.expect("output", sizes.output_bytes)
    }

    /// The address and size of a region.
    fn locate(&self, region: Region) -> (*mut c_void, usize) {
        let buffer: &DeviceBuffer = match region.buffer {
            Buffer::Input(part) => self.inputs[usize::from(part)],
            Buffer::Output => self.output,
            Buffer::Scratch => self.scratch,
        };
        let bytes = region.bytes();
        assert!(
            bytes.end <= buffer.size(),
            "the schedule names {region}, outside its buffer"
        );
        (
            buffer.as_raw().wrapping_byte_add(bytes.start as usize),
            region.size() as usize,
        )
    }
}

impl Communicator {
    /// Queues this rank's part of `schedule`, and returns without waiting.
    ///
    /// Exchanges run on `stream`, one batch each. Additions run beside them on helper streams, and whatever is queued on
    /// `stream` afterwards sees the result. NaNs, and the sign of a zero minimum or maximum, are the device's.
    ///
    /// # Errors
    /// Before anything is queued, if the schedule is for another number of ranks, a buffer has the wrong size, or the
    /// reduction needs arithmetic that the device lacks: a mean, a wide sum, or a type that
    /// [`Device::can_reduce`] denies. Later, if a call fails.
    pub fn execute(
        &mut self,
        schedule: &Lowered<'_>,
        buffers: Buffers<'_>,
        stream: &Stream,
    ) -> Result<(), Error> {
        self.run(schedule, &buffers, stream, None)
    }

    /// As [`execute`](Self::execute), with `kernels` for the steps that they take.
    ///
    /// # Errors
    /// Also, if a kernel fails.
    pub fn execute_with(
        &mut self,
        schedule: &Lowered<'_>,
        buffers: Buffers<'_>,
        stream: &Stream,
        kernels: &mut dyn Kernels,
    ) -> Result<(), Error> {
        self.run(schedule, &buffers, stream, Some(kernels))
    }

    fn run(
        &self,
        schedule: &Lowered<'_>,
        buffers: &Buffers<'_>,
        stream: &Stream,
        kernels: Option<&mut dyn Kernels>,
    ) -> Result<(), Error> {
        let job = schedule.job();
        let steps = schedule
            .rank(self.rank())
            .ok()
            .filter(|_| job.shape().ranks() == self.ranks())
            .ok_or_else(|| {
                Error::Invalid(format!(
                    "the schedule is for {} ranks, and the communicator has {}",
                    job.shape().ranks(),
                    self.ranks()
                ))
            })?;
        buffers.check(steps.buffer_sizes())?;
        hccl_type(job.reduction().dtype())?;
        let taken = assign(job, &self.handle.device, kernels.as_deref())?;
        stream.0.grow(schedule.stream_count())?;
        let used = [buffers.inputs, &[buffers.output, buffers.scratch]].concat();
        self.enqueue(&used, stream, |_, queue| {
            let mut run = Run {
                comm: self.as_raw(),
                job,
                buffers,
                queue,
                kernels,
                taken,
                items: Vec::new(),
            };
            (0..schedule.stage_count()).try_for_each(|stage| run.stage(steps.stage(stage)))
        })
    }
}

/// Which kernels the caller runs, indexed by `Kernel`. This looks at the job and not at one rank's steps, so all ranks refuse alike.
fn assign(
    job: &Job<'_>,
    device: &Device,
    kernels: Option<&dyn Kernels>,
) -> Result<[bool; 3], Error> {
    let (reduction, mut taken) = (job.reduction(), [false; 3]);
    if !job.collective().reduces() {
        return Ok(taken);
    }
    let is_wide = reduction.dtype() != reduction.partial_dtype();
    let needs = [
        Some((
            Kernel::Combine,
            device.can_reduce(reduction.partial_dtype()),
        )),
        is_wide.then_some((Kernel::Convert, false)),
        Some((Kernel::Finish, !is_wide && reduction.op() != Op::Mean)),
    ];
    for (kernel, device_can) in needs.into_iter().flatten() {
        taken[kernel as usize] =
            kernels.is_some_and(|kernels| kernels.takes(kernel, reduction, device_can));
        if !taken[kernel as usize] && !device_can {
            return Err(Error::NoKernel { kernel, reduction });
        }
    }
    Ok(taken)
}

/// One call's state. The queue holds the communicator and the buffers.
struct Run<'r, 'k> {
    comm: HcclComm,
    job: &'r Job<'r>,
    buffers: &'r Buffers<'r>,
    queue: &'r Queue,
    kernels: Option<&'k mut dyn Kernels>,
    taken: [bool; 3],
    items: Vec<HcclSendRecvItem>,
}

impl Run<'_, '_> {
    /// Helpers start where the exchange stream stood before the stage, so that they overlap its exchanges, and it joins them at the end.
    fn stage<'s>(&mut self, steps: impl Iterator<Item = Step<Batch<'s>>>) -> Result<(), Error> {
        let mut steps = steps.peekable();
        if steps.peek().is_some() {
            self.queue.mark_fork()?;
        }
        // The helpers that have started, and those that no other stream has waited for since their last step.
        let (mut started, mut open) = (1u32 << EXCHANGE_STREAM, 0u32);
        for Step {
            stream,
            after,
            action,
        } in steps
        {
            // Every started stream is past the fork, so waiting for one is enough.
            let after = after.0 & started;
            if started >> stream & 1 == 0 && after == 0 {
                self.queue.fork(stream)?;
            }
            Streams(after)
                .iter()
                .try_for_each(|other| self.queue.follow(stream, other))?;
            started |= 1 << stream;
            open = open & !after | 1 << stream;
            let lane = self.queue.lane(stream);
            match action {
                Action::Exchange(batch) => self.exchange(&batch, lane),
                Action::Copy { source, target } => self.copy(source, target, lane),
                Action::Combine { source, target } => {
                    self.compute(Kernel::Combine, source, target, lane)
                }
                Action::Convert { source, target } => {
                    self.compute(Kernel::Convert, source, target, lane)
                }
                Action::Finish { source, target, .. } => {
                    self.compute(Kernel::Finish, source, target, lane)
                }
            }?;
        }
        Streams(open & !(1 << EXCHANGE_STREAM))
            .iter()
            .try_for_each(|helper| self.queue.follow(EXCHANGE_STREAM, helper))
    }

    fn exchange(&mut self, batch: &Batch<'_>, lane: aclrtStream) -> Result<(), Error> {
        self.items.clear();
        for transfer in batch.transfers() {
            self.items.push(HcclSendRecvItem {
                sendRecvType: if transfer.direction == Direction::Send {
                    HCCL_SEND
                } else {
                    HCCL_RECV
                },
                buf: self.buffers.locate(transfer.region).0,
                count: transfer.region.len,
                dataType: hccl_type(transfer.region.dtype)?,
                remoteRank: transfer.peer,
            });
        }
        let (items, count) = (self.items.as_mut_ptr(), self.items.len() as u32);
        // SAFETY: each item lies within a held buffer, and the list is read before the call returns.
        unsafe {
            call!(
                self.queue.device.library(),
                HcclBatchSendRecv(items, count, self.comm, lane)
            )
        }
    }

    fn copy(&self, source: Region, target: Region, lane: aclrtStream) -> Result<(), Error> {
        let ((from, size), (to, room)) = (self.buffers.locate(source), self.buffers.locate(target));
        // SAFETY: both regions lie within held buffers.
        unsafe {
            call!(
                self.queue.device.library(),
                aclrtMemcpyAsync(to, room, from, size, ACL_MEMCPY_DEVICE_TO_DEVICE, lane)
            )
        }
    }

    fn compute(
        &mut self,
        kernel: Kernel,
        source: Region,
        target: Region,
        lane: aclrtStream,
    ) -> Result<(), Error> {
        let ((from, size), to) = (self.buffers.locate(source), self.buffers.locate(target));
        let (device, reduction) = (&self.queue.device, self.job.reduction());
        if let Some(kernels) = self
            .kernels
            .as_deref_mut()
            .filter(|_| self.taken[kernel as usize])
        {
            let (leaves, elements, source) =
                (self.job.leaf_count(), source.len, (from.cast_const(), size));
            return kernels.launch(&Launch {
                kernel,
                reduction,
                leaves,
                elements,
                source,
                target: to,
                stream: lane,
                device,
            });
        }
        match (kernel, reducible_type(target.dtype)) {
            (Kernel::Finish, _) => self.copy(source, target, lane),
            // SAFETY: both regions lie within held buffers and have `size` bytes, which is what this function counts.
            (Kernel::Combine, Some(dtype)) => unsafe {
                call!(
                    device.library(),
                    aclrtReduceAsync(
                        to.0,
                        from,
                        size as u64,
                        reduce_kind(reduction.op()),
                        dtype,
                        lane,
                        null_mut()
                    )
                )
            },
            _ => Err(Error::NoKernel { kernel, reduction }),
        }
    }
}
