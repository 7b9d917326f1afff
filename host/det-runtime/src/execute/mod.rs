//! Running one collective: choosing how the ranks reach each other's data, and the loop over stages.
//!
//! Another rank's memory is only found through an [`Agreed`], every pointer is checked against the
//! length of its buffer, and a [`Call`](crate::Call) that ends early, by an error or a panic, first
//! makes sure that nobody will write to the caller's memory afterwards.

mod buffers;
mod carried;
mod inline;
mod request;
mod small;
mod stage;

use std::sync::Arc;

use shardwright_det_pipeline::{Access, Buffer, Collective, Form, Job, Partition, Schedule};

use crate::local::{Block, MAX_POSTED_BYTES};
use crate::protocol::{Agreed, Endpoint, Fault, Group, Route};
use crate::{ElementType, Error, Reduce, network};
use buffers::{Buffers, Neighbours, Spans};
pub use request::Request;
use small::SmallCalls;
use stage::{Operands, Stage, scratch_parts};

/// No two ranks write to one cache line.
const ALIGNMENT: u32 = 64;
/// A piece may be one message, and MPI counts its bytes in an `int`.
const MAX_PIECE_BYTES: u64 = 256 << 20;
const MIN_CACHED_PIECE_BYTES: u64 = 64 << 10;
const MAX_CACHED_PIECE_BYTES: u64 = 512 << 10;

pub struct Executor {
    pub endpoint: Endpoint,
    small: SmallCalls,
    operands: Operands,
    neighbours: Neighbours,
}

/// A call during which other ranks may reach this one's scratch and buffers.
///
/// Dropping it unfinished fails the group. The caller's buffers are then taken back from ranks that
/// may still be at work, and the scratch, which is all that a network touches, is retired.
struct Exposure<'g> {
    group: &'g Group,
    buffers: &'g Buffers<'g>,
    scratch: Option<Block>,
}

impl Exposure<'_> {
    /// Ends a call in which no rank will touch another's memory any more.
    fn finish(mut self) {
        if let Some(scratch) = self.scratch.take() {
            self.group.machine().return_scratch(scratch);
        }
    }
}

impl Drop for Exposure<'_> {
    fn drop(&mut self) {
        let Some(scratch) = self.scratch.take() else {
            return;
        };
        let group = self.group;
        group.state.end_work(group.roster.own_index());
        // The fault is recorded, and the buffers are safe, before anything that could panic.
        let fault = Fault::gone(group.own_world_rank());
        let is_first = group.state.record_fault(fault.encode());
        let output = self.buffers.writable_by_others();
        // SAFETY: this is the output as it was located, and the call still has it borrowed.
        unsafe { group.machine().take_back(&group.state, output) };
        group.machine().retire_scratch(scratch);
        group.announce_fault(is_first);
    }
}

impl Executor {
    pub fn new(endpoint: Endpoint) -> Self {
        let roster = &endpoint.group.roster;
        Self {
            small: SmallCalls::new(roster),
            operands: Operands::new(roster),
            neighbours: Neighbours::new(roster),
            endpoint,
        }
    }

    /// Runs an all-reduce of one leaf a rank; with no `input`, in place. The buffers hold whole elements.
    #[inline(always)]
    pub fn all_reduce(
        &mut self,
        element: ElementType,
        how: Reduce,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let bytes = input.unwrap_or(output).len();
        let is_small = bytes <= MAX_POSTED_BYTES && bytes == output.len();
        let whole = Partition::whole(bytes as u64 / element.part().size());
        // The fastest path builds a request of its own, which then stays in registers.
        if is_small
            && self.small.inline.is_available()
            && let Ok(request) = Request::new(Collective::AllReduce, whole, element, how)
        {
            let call = request.description.encode(Route::Inline);
            let (endpoint, inline) = (&mut self.endpoint, &mut self.small.inline);
            return inline.run(endpoint, call, request.reduction, input, output, 0..bytes);
        }
        let request = Request::new(Collective::AllReduce, whole, element, how);
        self.run(request, input, output)
    }

    /// Runs a collective; with no `input`, in place. A rank whose `request` is an error still takes
    /// part, so that the others learn of it.
    pub fn run(
        &mut self,
        request: Result<Request<'_>, Error>,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let group = self.endpoint.group.clone();
        let (small, endpoint) = (&mut self.small, &mut self.endpoint);
        if let Ok(request) = &request
            && let Some(result) = small.run(endpoint, &group, request, input, output)
        {
            return result;
        }
        group.check_usable()?;
        let prepared = request.and_then(|request| Prepared::new(&group, request, input, output));
        let prepared = prepared.map_err(|why| self.endpoint.refuse(why))?;
        let scratch = group
            .machine()
            .take_scratch()
            .map_err(|why| self.endpoint.refuse(why))?;
        let exposure = Exposure {
            group: &group,
            buffers: &prepared.buffers,
            scratch: Some(scratch.clone()),
        };
        let result = self.run_prepared(&group, &prepared, &scratch);
        // Without a fault, all ranks have either finished or refused the call before touching data.
        if result.is_ok() || group.state.fault() == 0 {
            exposure.finish();
        }
        result
    }

    fn run_prepared(
        &mut self,
        group: &Arc<Group>,
        prepared: &Prepared<'_>,
        scratch: &Block,
    ) -> Result<(), Error> {
        let Prepared { job, buffers, .. } = prepared;
        let is_staged = prepared.route == Route::Staged;
        let mut stage = Stage {
            group,
            own: Spans {
                input: buffers.input,
                output: buffers.output,
                scratch: scratch.span(),
            },
            scratch,
            operands: &mut self.operands,
            bypasses_caches: bypasses_caches(job, buffers, group),
        };
        let mut schedule = &prepared.schedule;
        // The first stage of a staged call only fills our scratch, so the agreement is its barrier.
        if is_staged {
            stage.fill_scratch(schedule);
        }
        let call = prepared.request.description.encode(prepared.route);
        let addresses = buffers.addresses(scratch);
        let mut agreed = self.endpoint.agree(call, bytemuck::bytes_of(&addresses))?;
        let is_direct = !is_staged && !agreed.routes_are_mixed();
        let found = self.neighbours.find(&agreed, group, is_direct);
        found.inspect_err(|_| group.fail_here())?;
        // A rank with private buffers has already copied its input to scratch. Do the same, then
        // continue on the staged path.
        let staged;
        if !is_direct && !is_staged {
            staged = schedule_for(job, Access::ScratchOnly, group)?;
            schedule = &staged;
            stage.fill_scratch(schedule);
        }
        if agreed.routes_are_mixed() {
            agreed.barrier()?;
        }
        run_stages(
            &mut stage,
            &mut agreed,
            &self.neighbours,
            schedule,
            is_direct,
        )
    }
}

/// A request that this rank has found valid.
struct Prepared<'a> {
    request: Request<'a>,
    job: Job<'a>,
    schedule: Schedule<'a>,
    buffers: Buffers<'a>,
    route: Route,
}

impl<'a> Prepared<'a> {
    fn new(
        group: &'a Group,
        request: Request<'a>,
        input: Option<&'a [u8]>,
        output: &'a mut [u8],
    ) -> Result<Self, Error> {
        let shape = group.roster.shape();
        let machine = group.machine();
        let mut job = request
            .job(shape)
            .with_in_place(input.is_none())
            .with_alignment(ALIGNMENT)
            .with_scratch_cap(machine.scratch_bytes() / scratch_parts(&group.roster));
        // On one server, what is too large to go with the agreement is better split among the ranks.
        if shape.servers() == 1 {
            job = job.with_form(Form::Serial);
        }
        // Only an all-reduce writes its result straight to the other ranks' outputs.
        let is_pushed_to = job.collective() == Collective::AllReduce;
        let buffers = Buffers::new(group, input, output, is_pushed_to);
        let (route, access) = match (buffers.are_reachable(), input) {
            (false, _) => (Route::Staged, Access::ScratchOnly),
            (true, Some(_)) => (Route::Direct, Access::Everything),
            (true, None) => (Route::DirectInPlace, Access::Everything),
        };
        let schedule = schedule_for(&job, access, group)?;
        buffers.check_lengths(&schedule, group.roster.rank)?;
        Ok(Self {
            request,
            job,
            schedule,
            buffers,
            route,
        })
    }
}

fn schedule_for<'a>(job: &Job<'a>, access: Access, group: &Group) -> Result<Schedule<'a>, Error> {
    let is_staged_locally = access == Access::ScratchOnly && group.roster.is_all_local();
    let piece_cap = if is_staged_locally {
        // A pass has a few pieces in use, which must still be cached when they are read again.
        (group.machine().caches().own_bytes / 4)
            .clamp(MIN_CACHED_PIECE_BYTES, MAX_CACHED_PIECE_BYTES)
    } else if access == Access::ScratchOnly && job.collective() == Collective::AllReduce {
        // A piece that fills the scratch saves rounds, but loses more by leaving the caches.
        (group.machine().scratch_bytes() / 2).min(MAX_PIECE_BYTES)
    } else {
        MAX_PIECE_BYTES
    };
    Ok(job.with_piece_cap(piece_cap).schedule(access)?)
}

/// Whether the output is only written, and the ranks of this machine write more than its caches keep.
fn bypasses_caches(job: &Job<'_>, buffers: &Buffers<'_>, group: &Group) -> bool {
    let written = buffers.output.len() as u64 * group.roster.local.len() as u64;
    !job.collective().reduces() && written > group.machine().caches().shared_bytes
}

/// Runs the stages, with a barrier between those of one pass. Unless the call `is_direct`, the first has run already.
///
/// A pass that others may still be reading is followed by one in the other half of the scratch, if it
/// has halves, and else by a barrier. So a barrier always lies between two uses of a half. If a pass
/// ends by touching other ranks, a last barrier tells each rank that the others are done with its
/// buffers and its scratch.
fn run_stages(
    stage: &mut Stage<'_>,
    agreed: &mut Agreed<'_>,
    neighbours: &Neighbours,
    schedule: &Schedule<'_>,
    is_direct: bool,
) -> Result<(), Error> {
    let stages = u64::from(!is_direct)..schedule.stage_count();
    let ends_remotely = is_direct || !schedule.passes_end_locally();
    let scratch = stage.scratch;
    let has_halves = scratch_parts(&stage.group.roster) == 2;
    let mut turn = 0;
    let mut indices = stages.clone();
    while let Some(index) = indices.next() {
        let ends_pass = |index: u64| (index + 1).is_multiple_of(schedule.stages_per_pass());
        let turns_locally = !ends_remotely && ends_pass(index) && !indices.is_empty();
        // SAFETY: as below; no barrier parts these two stages.
        if turns_locally && unsafe { stage.run_as_refills(schedule, index)? } {
            indices.next();
            agreed.barrier()?;
            continue;
        }
        let post = |direction, peer, buffer, span| {
            assert!(buffer == Buffer::Scratch, "a network only touches scratch");
            network::fragments(span).try_for_each(|fragment| {
                // SAFETY: the span is in our scratch, which no other step of this stage conflicts with,
                // and which is retired if the message does not complete.
                let fragment = unsafe { network::Buffer::in_scratch(fragment, scratch) };
                agreed.post(direction, peer, fragment)
            })
        };
        // SAFETY: all ranks agreed on the call and its route, so they run this same loop on this
        // same schedule, and `neighbours` was found through that agreement.
        unsafe { stage.run(neighbours.spans(), schedule, index, turn, post)? };
        agreed.wait_for_messages()?;
        if !ends_pass(index) || !has_halves && !indices.is_empty() {
            agreed.barrier()?;
        } else if ends_remotely {
            turn += 1;
        }
    }
    if ends_remotely && !stages.is_empty() {
        agreed.barrier()?;
    }
    Ok(())
}
