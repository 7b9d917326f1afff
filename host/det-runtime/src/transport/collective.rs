//! Running one collective: choosing how buffers are reached, and stepping through the stages.

use shardwright_det_pipeline::{
    Access, Collective, Form, Job, Order, Partition, Reduction, Schedule, Shape,
};

use super::board::NOTE_BYTES;
use super::stage::Buffers;
use super::{Endpoint, Neighbours};
use crate::{Call, DType, Error, Reduce};

/// No two ranks write to one cache line.
const ALIGNMENT: u32 = 64;

/// A collective call, apart from its buffers.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub collective: Collective,
    pub reduction: Reduction,
    pub order: Order,
    pub elements: u64,
    pub counts: Option<Partition<'a>>,
    pub leaves: Option<Partition<'a>>,
}

impl<'a> Request<'a> {
    /// An all-reduce, or with `counts` a reduce-scatter.
    pub fn reducing(
        dtype: DType,
        len: usize,
        counts: Option<Partition<'a>>,
        how: Reduce,
    ) -> Result<Self, Error> {
        let collective = if counts.is_some() {
            Collective::ReduceScatter
        } else {
            Collective::AllReduce
        };
        Ok(Self {
            reduction: how.of(dtype)?,
            order: how.order,
            ..Self::moving(collective, dtype, len, counts)
        })
    }

    pub fn moving(
        collective: Collective,
        dtype: DType,
        len: usize,
        counts: Option<Partition<'a>>,
    ) -> Self {
        let reduction = Reduction::sum(dtype);
        Self {
            collective,
            reduction,
            order: Order::Canonical,
            elements: len as u64,
            counts,
            leaves: None,
        }
    }

    fn call(&self) -> Call {
        let call = Call::collective(self.collective, self.reduction, self.order, self.elements);
        let call = self.counts.map_or(call, |counts| call.with_runs(counts));
        self.leaves.map_or(call, |leaves| call.with_leaves(leaves))
    }

    fn job(&self, shape: Shape<'a>) -> Job<'a> {
        let (reduction, dtype) = (self.reduction, self.reduction.dtype());
        let job = match (self.collective, self.counts) {
            (Collective::ReduceScatter, Some(counts)) => {
                Job::reduce_scatter(shape, reduction, counts)
            }
            (_, Some(counts)) => Job::all_gather(shape, dtype, counts),
            (Collective::Broadcast { root }, _) => {
                Job::broadcast(shape, dtype, self.elements, root)
            }
            _ => Job::all_reduce(shape, reduction, self.elements),
        };
        self.leaves
            .map_or(job, |leaves| job.with_leaves(leaves))
            .with_order(self.order)
    }
}

impl Endpoint {
    /// Runs an all-reduce of one leaf a rank; with no `input`, in place.
    ///
    /// A small one on one server takes well under a microsecond, so the two stages of its schedule
    /// are written out here, and the data travels in the barrier's own cache lines.
    #[inline]
    pub fn all_reduce(
        &mut self,
        dtype: DType,
        how: Reduce,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let leaf = input.unwrap_or(output);
        let len = leaf.len() / dtype.size() as usize;
        let is_small = self.is_one_server && leaf.len() <= NOTE_BYTES && leaf.len() == output.len();
        let (Ok(reduction), true) = (how.of(dtype), is_small) else {
            return self.run(Request::reducing(dtype, len, None, how), input, output);
        };
        self.check_alive()?;
        self.agree(
            Call::collective(Collective::AllReduce, reduction, how.order, len as u64),
            leaf,
        )?;
        // SAFETY: all ranks posted this call, and so as many bytes, with the barrier just passed.
        unsafe { self.reduce_posted(reduction, input, output) };
        Ok(())
    }

    /// Runs a collective; with no `input`, in place.
    pub fn run(
        &mut self,
        request: Result<Request<'_>, Error>,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        self.check_alive()?;
        let request = request.map_err(|why| self.refuse(why))?;
        let servers = self.servers.clone();
        let job = request.job(servers.shape()).with_in_place(input.is_none());
        let job = job
            .with_alignment(ALIGNMENT)
            .with_scratch_cap(self.board.half_bytes());
        // On one server, what is too large for a note is better split among the ranks.
        let job = if self.is_one_server {
            job.with_form(Form::Serial)
        } else {
            job
        };
        let addresses = self.addresses(input, output);
        let access = if addresses.is_some() {
            Access::Everything
        } else {
            Access::ScratchOnly
        };
        let checked = job
            .schedule(access)
            .map_err(Error::from)
            .and_then(|schedule| {
                Ok((schedule, Buffers::new(&schedule, self.rank, input, output)?))
            });
        let (schedule, buffers) = checked.map_err(|why| self.refuse(why))?;

        let Some(addresses) = addresses else {
            // The first stage only fills our scratch, so the agreement can be its barrier.
            self.run_stage(&schedule, 0, &buffers)?;
            if !self.agree(request.call(), &[])? {
                self.meet()?;
            }
            return self.run_staged(&schedule, &buffers);
        };
        let call = request.call().with_direct_access(input.is_none());
        if self.agree(call, bytemuck::bytes_of(&addresses))? {
            return self.run_direct(&schedule, &buffers);
        }
        // Some rank's buffers are out of reach, and it is a stage ahead.
        let schedule = job.schedule(Access::ScratchOnly)?;
        self.run_stage(&schedule, 0, &buffers)?;
        self.meet()?;
        self.run_staged(&schedule, &buffers)
    }

    /// How the others find these buffers, if they can: the input, the output, and for a process
    /// the extent of its heap.
    fn addresses(&self, input: Option<&[u8]>, output: &mut [u8]) -> Option<[u64; 3]> {
        let input = input.unwrap_or_default();
        match &self.neighbours {
            Neighbours::Threads(_) => {
                let (input, output) = (
                    input.as_ptr().expose_provenance(),
                    output.as_mut_ptr().expose_provenance(),
                );
                Some([input as u64, output as u64, 0])
            }
            #[cfg(target_os = "linux")]
            Neighbours::Processes(processes) => {
                let (input, output) = (
                    processes.heap.locate(input)?,
                    processes.heap.locate(output)?,
                );
                Some([input.start, output.start, input.end.max(output.end)])
            }
        }
    }

    /// All stages, each followed by a barrier: the last one gives the ranks their buffers back.
    fn run_direct(&mut self, schedule: &Schedule<'_>, buffers: &Buffers<'_>) -> Result<(), Error> {
        self.find_neighbours_buffers()?;
        for stage in 0..schedule.stage_count() {
            self.board.start_work().map_err(|fault| self.fail(fault))?;
            self.run_stage(schedule, stage, buffers)?;
            self.meet()?;
        }
        Ok(())
    }

    /// All stages after the first. A pass that others may still be reading is followed by one in
    /// the other half of the scratch, so that no barrier is needed between passes or at the end.
    fn run_staged(&mut self, schedule: &Schedule<'_>, buffers: &Buffers<'_>) -> Result<(), Error> {
        for stage in 1..schedule.stage_count() {
            self.run_stage(schedule, stage, buffers)?;
            if (stage + 1).is_multiple_of(schedule.stages_per_pass()) {
                self.half ^= usize::from(!schedule.passes_end_locally());
            } else {
                self.meet()?;
            }
        }
        Ok(())
    }
}
