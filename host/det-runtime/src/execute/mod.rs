//! Running one collective: choosing how the ranks reach each other's data, and the loop over stages.
//!
//! Another rank's memory is only found through an [`Agreed`], every pointer is checked against the
//! length of its buffer, and a [`Call`](crate::Call) that ends early, by an error or a panic, first
//! makes sure that nobody will write to the caller's memory afterwards.

mod buffers;
mod carried;
mod inline;
mod request;
mod stage;

use std::sync::Arc;

use shardwright_det_pipeline::{Access, Buffer, Collective, Form, Job, Schedule};

use crate::local::Block;
use crate::protocol::{Agreed, Endpoint, Fault, Group, Route};
use crate::{Error, network};
use buffers::{Buffers, Neighbours, Spans};
use carried::CarriedSum;
use inline::InlineSum;
pub use request::{Pattern, Request};
use stage::{Operands, Stage, scratch_parts};

/// No two ranks write to one cache line.
const ALIGNMENT: u32 = 64;
/// A piece may be one message, and MPI counts its bytes in an `int`.
const MAX_PIECE_BYTES: u64 = 256 << 20;

pub struct Executor {
    pub endpoint: Endpoint,
    inline: InlineSum,
    carried: CarriedSum,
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
        self.scratch
            .take()
            .into_iter()
            .for_each(|scratch| self.group.machine().return_scratch(scratch));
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
        // SAFETY: this is the output as it was located, and the call still has it borrowed.
        unsafe {
            group
                .machine()
                .take_back(&group.state, self.buffers.writable_by_others())
        };
        group.machine().retire_scratch(scratch);
        group.announce_fault(is_first);
    }
}

impl Executor {
    pub fn new(endpoint: Endpoint) -> Self {
        let roster = &endpoint.group.roster;
        Self {
            inline: InlineSum::new(roster),
            carried: CarriedSum::new(roster),
            operands: Operands::new(roster),
            neighbours: Neighbours::new(roster),
            endpoint,
        }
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
        let Prepared {
            request,
            job,
            schedule,
            buffers,
            route,
        } = prepared;
        let Self {
            endpoint,
            operands,
            neighbours,
            ..
        } = self;
        let mut stage = Stage {
            group,
            own: Spans {
                input: buffers.input,
                output: buffers.output,
                scratch: scratch.span(),
            },
            operands,
            streams: streams(job, buffers, group),
        };
        // The first stage of a staged call only fills our scratch, so the agreement is its barrier.
        if *route == Route::Staged {
            stage.fill_scratch(schedule);
        }
        let addresses = buffers.addresses(scratch);
        let mut agreed = endpoint.agree(
            request.description.encode(*route),
            bytemuck::bytes_of(&addresses.encode()),
        )?;
        let is_direct = *route != Route::Staged && !agreed.routes_are_mixed();
        neighbours
            .find(&agreed, group, is_direct)
            .inspect_err(|_| drop(group.fail(Fault::gone(group.own_world_rank()))))?;
        if is_direct {
            return run_stages(
                &mut stage,
                &mut agreed,
                neighbours,
                scratch,
                schedule,
                0..schedule.stage_count(),
                true,
            );
        }
        // A rank with private buffers has already copied its input to scratch. Do the same, then
        // continue on the staged path.
        let staged = if *route == Route::Staged {
            *schedule
        } else {
            schedule_for(job, Access::ScratchOnly, group)?
        };
        if *route != Route::Staged {
            stage.fill_scratch(&staged);
        }
        if agreed.routes_are_mixed() {
            agreed.barrier()?;
        }
        run_stages(
            &mut stage,
            &mut agreed,
            neighbours,
            scratch,
            &staged,
            1..staged.stage_count(),
            !staged.passes_end_locally(),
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
        let buffers = Buffers::new(
            group,
            input,
            output,
            job.collective() == Collective::AllReduce,
        );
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
        (group.machine().caches().own_bytes / 4).clamp(64 << 10, 512 << 10)
    } else {
        MAX_PIECE_BYTES
    };
    Ok(job.with_piece_cap(piece_cap).schedule(access)?)
}

/// Whether the output is only written, and the ranks of this machine write more than its caches keep.
fn streams(job: &Job<'_>, buffers: &Buffers<'_>, group: &Group) -> bool {
    let written = buffers.output.len() as u64 * group.roster.local.len() as u64;
    !job.collective().reduces() && written > group.machine().caches().shared_bytes
}

/// Runs `stages`, with a barrier between those of one pass.
///
/// A pass that others may still be reading is followed by one in the other half of the scratch, if it
/// has halves, and else by a barrier. If `ends_remotely`, a last barrier tells each rank that the
/// others are done with its buffers and its scratch.
fn run_stages(
    stage: &mut Stage<'_>,
    agreed: &mut Agreed<'_>,
    neighbours: &Neighbours,
    scratch: &Block,
    schedule: &Schedule<'_>,
    stages: std::ops::Range<u64>,
    ends_remotely: bool,
) -> Result<(), Error> {
    let (mut half, has_halves) = (0, scratch_parts(&stage.group.roster) == 2);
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
        unsafe { stage.run(neighbours.spans(), schedule, index, half, post)? };
        agreed.wait_for_messages()?;
        if !ends_pass(index) || !has_halves && !indices.is_empty() {
            agreed.barrier()?;
        } else if ends_remotely {
            half ^= 1;
        }
    }
    if ends_remotely && !stages.is_empty() {
        agreed.barrier()?;
    }
    Ok(())
}
