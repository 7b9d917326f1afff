//! Queues a lowered schedule on several streams.

use std::ptr::null_mut;

use shardwright_det_pipeline::lowered::{Action, EXCHANGE_STREAM, Streams};
use shardwright_det_pipeline::{Job, Lowered, Op, Reduction, Region, Shape};

use super::stream::Queue;
use super::types::{reduce_kind, reducible_type};
use super::{
    Buffers, Communicator, Device, DeviceBuffer, Error, HostKernels, Kernel, Kernels, Launch,
    Stream,
};
use crate::abi::*;

/// The runtime refuses more than 4 GiB in one call.
const MOST_BYTES_IN_AN_ADDITION: usize = 2 << 30;

impl Communicator {
    /// Queues this rank's part of `schedule`, and returns before it has run. The first schedule of a shape may wait for
    /// the other ranks, to make its links, and so may any `HcclAlltoAllV`, to gather its counts. Call
    /// [`confirm`](Self::confirm) before trusting the result.
    ///
    /// Exchanges run on `stream`, as [`set_queueing`](Self::set_queueing) says. Additions run beside them on helper
    /// streams, and whatever is queued on `stream` afterwards sees the result.
    /// NaNs, and the sign of a zero minimum or maximum, are the device's.
    ///
    /// # Errors
    /// Before anything is queued, if the schedule is for another number of ranks, a buffer has the wrong size, or the
    /// reduction needs arithmetic that the device lacks: a mean, a wide sum, or a step that
    /// [`Device::can_combine`] denies. Later, if a call fails.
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
        &mut self,
        schedule: &Lowered<'_>,
        buffers: &Buffers<'_>,
        stream: &Stream,
        kernels: Option<&mut dyn Kernels>,
    ) -> Result<(), Error> {
        let job = schedule.job();
        let (ranks, ours) = (job.shape().ranks(), self.ranks());
        let Some(steps) = schedule.rank(self.rank()).ok().filter(|_| ranks == ours) else {
            return Err(Error::Invalid(format!(
                "the schedule is for {ranks} ranks, and the communicator has {ours}"
            )));
        };
        buffers.check(steps.buffer_sizes())?;
        let device = &self.handle.device;
        if self.ranks() > 1 && !device.has_batches() {
            return Err(Error::Invalid(format!(
                "{} has no batches of sends and receives, which schedules need",
                device.chip()
            )));
        }
        let taken = assign(job, device, kernels.as_deref())?;
        self.prepare(job)?;
        stream.0.grow(schedule.stream_count())?;
        let used = [buffers.inputs, &[buffers.output, buffers.scratch]].concat();
        self.enqueue(&used, stream, |queue| {
            let mut run = Run {
                communicator: self,
                schedule,
                buffers,
                queue,
                kernels,
                taken,
            };
            (0..schedule.stage_count()).try_for_each(|stage| run.stage(stage))
        })
    }

    /// Waits for `stream`, and then for all ranks to say that their work has succeeded too.
    ///
    /// A device carries on after a failed addition and sends its wrong sum on, which only its own
    /// rank learns of. So a result of [`execute`](Self::execute) is known to be right after this.
    ///
    /// # Errors
    /// This rank's failure; or a timeout, as a rank that has failed stays away.
    pub fn confirm(&mut self, stream: &Stream) -> Result<(), Error> {
        stream.synchronize()?;
        self.barrier(stream)?;
        stream.synchronize()
    }

    /// Replaces `buffer` by its reduction over all ranks in the canonical order, whose bits do not
    /// depend on the cluster, and [confirms](Self::confirm) it. `shape` says which ranks share a server.
    ///
    /// It takes up to 256 MiB of scratch, and does on the host what the device cannot. To avoid
    /// either, or the wait, use [`execute`](Self::execute).
    ///
    /// # Errors
    /// As for those two calls.
    pub fn all_reduce_canonical(
        &mut self,
        buffer: &mut DeviceBuffer,
        shape: Shape<'_>,
        reduction: Reduction,
        stream: &Stream,
    ) -> Result<(), Error> {
        let job = Job::all_reduce(shape, reduction, buffer.elements(reduction.dtype())?);
        let job = job
            .with_in_place(true)
            .with_alignment(64)
            .with_scratch_cap(256 << 20);
        let schedule = job.lower().map_err(|why| Error::Invalid(why.to_string()))?;
        let scratch = &mut self.handle.device.allocate(schedule.scratch_bytes())?;
        let buffers = Buffers {
            inputs: &[],
            output: buffer,
            scratch,
        };
        self.execute_with(&schedule, buffers, stream, &mut HostKernels::Fallback)?;
        self.confirm(stream)
    }
}

/// The kernels that the caller runs. This looks at the job and not at one rank's steps, so all ranks refuse alike.
fn assign(
    job: &Job<'_>,
    device: &Device,
    kernels: Option<&dyn Kernels>,
) -> Result<Vec<Kernel>, Error> {
    let reduction = job.reduction();
    let mut taken = Vec::new();
    if !job.collective().reduces() {
        return Ok(taken);
    }
    let is_wide = reduction.dtype() != reduction.partial_dtype();
    let can_combine = device.can_combine(reduction.partial_dtype(), reduction.op());
    let needs = [
        Some((Kernel::Combine, can_combine)),
        is_wide.then_some((Kernel::Convert, false)),
        Some((Kernel::Finish, !is_wide && reduction.op() != Op::Mean)),
    ];
    for (kernel, device_can) in needs.into_iter().flatten() {
        if kernels.is_some_and(|kernels| kernels.takes(kernel, reduction, device_can)) {
            taken.push(kernel);
        } else if !device_can {
            let saturates =
                kernel == Kernel::Combine && reduction.dtype().is_float() && device.saturates();
            return Err(Error::NoKernel {
                kernel,
                reduction,
                saturates,
            });
        }
    }
    Ok(taken)
}

/// One call's state. The queue holds the communicator and the buffers.
struct Run<'r, 'k> {
    communicator: &'r Communicator,
    schedule: &'r Lowered<'r>,
    buffers: &'r Buffers<'r>,
    queue: &'r Queue,
    kernels: Option<&'k mut dyn Kernels>,
    taken: Vec<Kernel>,
}

impl Run<'_, '_> {
    /// Helpers start where the exchange stream stood before the stage, so that they overlap its exchanges. It joins
    /// them at the end.
    fn stage(&mut self, index: u64) -> Result<(), Error> {
        let communicator = self.communicator;
        let steps = self
            .schedule
            .calls(communicator.rank(), index, communicator.queueing);
        if !steps.is_empty() {
            self.queue.mark_fork()?;
        }
        // The helpers that have started, and those that no other stream has waited for since their last step.
        let (mut started, mut open) = (1u32 << EXCHANGE_STREAM, 0u32);
        for step in steps {
            let stream = step.stream;
            // Every started stream is past the fork, so waiting for one is enough.
            let after = step.after.0 & started;
            if started >> stream & 1 == 0 && after == 0 {
                self.queue.fork(stream)?;
            }
            Streams(after)
                .iter()
                .try_for_each(|other| self.queue.follow(stream, other))?;
            started |= 1 << stream;
            open = open & !after | 1 << stream;
            let lane = self.queue.lane(stream);
            match step.action {
                Action::Exchange(call) => communicator.queue_call(
                    &call,
                    &self.schedule.job().shape(),
                    self.buffers,
                    self.queue,
                ),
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

    fn copy(&self, source: Region, target: Region, lane: aclrtStream) -> Result<(), Error> {
        let [from, to] = [source, target].map(|region| self.buffers.locate(region));
        let kind = ACL_MEMCPY_DEVICE_TO_DEVICE;
        // SAFETY: both regions lie within held buffers.
        unsafe {
            call!(
                self.queue.device.library(),
                aclrtMemcpyAsync(to.start, to.size, from.start, from.size, kind, lane)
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
        let [from, to] = [source, target].map(|region| self.buffers.locate(region));
        let device = &self.queue.device;
        let reduction = self.schedule.job().reduction();
        if let Some(kernels) = &mut self.kernels
            && self.taken.contains(&kernel)
        {
            return kernels.launch(&Launch {
                kernel,
                reduction,
                leaves: self.schedule.job().leaf_count(),
                elements: source.len,
                source: from,
                target: to,
                stream: lane,
                device,
            });
        }
        let (Kernel::Combine, Some(dtype)) = (kernel, reducible_type(target.dtype)) else {
            assert!(
                kernel == Kernel::Finish,
                "`assign` found a kernel for every other step"
            );
            return self.copy(source, target, lane);
        };
        let kind = reduce_kind(reduction.op());
        for done in (0..from.size).step_by(MOST_BYTES_IN_AN_ADDITION) {
            let bytes = MOST_BYTES_IN_AN_ADDITION.min(from.size - done) as u64;
            let [to, from] = [to, from].map(|span| span.start.wrapping_byte_add(done));
            // SAFETY: both parts lie within held buffers and have so many bytes, which is what this function counts.
            unsafe {
                call!(
                    device.library(),
                    aclrtReduceAsync(to, from, bytes, kind, dtype, lane, null_mut())
                )
            }?;
        }
        Ok(())
    }
}
