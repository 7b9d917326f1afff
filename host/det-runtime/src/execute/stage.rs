//! Turning the steps of one stage into copies, kernel calls and messages.

use shardwright_det_pipeline::lowered::Direction;
use shardwright_det_pipeline::schedule::{self, Publish, Step};
use shardwright_det_pipeline::{Buffer, Region, Schedule};

use super::buffers::Spans;
use crate::Error;
use crate::kernels::{Move, Source, Tree};
use crate::local::{Block, Span};
use crate::protocol::{Group, Roster};

/// The operands of one kernel call. They are kept between calls so that none allocates.
pub struct Operands {
    sources: Vec<Source>,
    targets: Vec<*mut u8>,
}

// SAFETY: the pointers are only followed within the step that stored them.
unsafe impl Send for Operands {}

impl Operands {
    pub fn new(roster: &Roster) -> Self {
        let members = roster.local.len();
        // A rank or a server has at most 64 partial sums.
        let most_sources = 64 * members.max(roster.shape().servers() as usize);
        Self {
            sources: Vec::with_capacity(most_sources),
            targets: Vec::with_capacity(members + 1),
        }
    }
}

/// Within a machine, passes take turns in two halves of the scratch, which saves a barrier. Beside a
/// network a barrier costs little, and the whole scratch makes messages twice as long.
pub fn scratch_parts(roster: &Roster) -> u64 {
    if roster.is_all_local() { 2 } else { 1 }
}

/// Finds the regions that steps name.
struct Memory<'a> {
    roster: &'a Roster,
    own: Spans,
    /// Empty before the ranks have agreed.
    neighbours: &'a [Spans],
    /// The size of one partial sum, which is the same on all ranks that have several.
    input_bytes: u64,
    /// How many passes before this one have ended without a barrier. They take turns in the [`scratch_parts`].
    turn: u64,
}

impl Memory<'_> {
    /// Panics unless the region lies within a buffer that this rank may reach.
    #[inline]
    fn span(&self, rank: u32, region: Region) -> Span {
        // Two ranks swap their halves at each use, so that each writes the cache lines that it has last read.
        let swaps =
            region.buffer == Buffer::Scratch && self.turn & 2 != 0 && self.roster.ranks() == 2;
        let rank = rank ^ u32::from(swaps);
        let spans = if rank == self.roster.rank {
            &self.own
        } else {
            let member = self.roster.local_index(rank);
            &self.neighbours[member.expect("a rank that shares our memory")]
        };
        let (buffer, skipped) = match region.buffer {
            Buffer::Input(part) => (spans.input, u64::from(part) * self.input_bytes),
            Buffer::Output => (spans.output, 0),
            Buffer::Scratch => {
                let half_bytes = spans.scratch.len() as u64 / scratch_parts(self.roster);
                let start = self.turn % 2 * half_bytes;
                (spans.scratch.slice(start..start + half_bytes), 0)
            }
        };
        let bytes = region.bytes();
        buffer.slice(skipped + bytes.start..skipped + bytes.end)
    }
}

/// What the stages of one call have in common.
pub struct Stage<'a> {
    pub group: &'a Group,
    /// The caller's buffers, which are borrowed for the whole call, and our scratch.
    pub own: Spans,
    pub scratch: &'a Block,
    pub operands: &'a mut Operands,
    /// Whether copies to the output go past the caches, as it is only written and would not fit them.
    pub bypasses_caches: bool,
}

impl<'a> Stage<'a> {
    fn memory<'n>(&self, schedule: &Schedule<'_>, neighbours: &'n [Spans], turn: u64) -> Memory<'n>
    where
        'a: 'n,
    {
        let job = schedule.job();
        Memory {
            roster: &self.group.roster,
            own: self.own,
            neighbours,
            input_bytes: job.elements() * job.reduction().partial_dtype().size(),
            turn,
        }
    }

    /// Runs the first stage of a staged schedule, which needs no agreement: it can reach no other
    /// rank, and cannot write to the caller's buffers.
    pub fn fill_scratch(&mut self, schedule: &Schedule<'_>) {
        let mut memory = self.memory(schedule, &[], 0);
        memory.own.output = memory.own.output.read_only();
        let steps = schedule.rank(self.group.roster.rank).expect("a member");
        for step in steps.stage(0) {
            let Step::Copy {
                from,
                source,
                target,
            } = step
            else {
                unreachable!("the first stage of a staged schedule only copies")
            };
            // SAFETY: the caller's buffers are borrowed, and no other rank knows of this scratch yet
            // or, after mixed routes, reads it before the next barrier.
            unsafe { self.copy(&memory, from, source, target) }
        }
    }

    /// Runs this rank's steps of one stage. `message` gets each that goes to or comes from a rank
    /// that does not share our memory, with that rank and our end's buffer and bytes.
    ///
    /// # Safety
    /// Every member of the shared state runs this stage of this schedule, in this `turn`, and a
    /// barrier parts it from any stage whose steps conflict with its own. `neighbours` are their
    /// buffers. The schedule, which the verifier proves, then keeps the steps free of races.
    pub unsafe fn run(
        &mut self,
        neighbours: &[Spans],
        schedule: &Schedule<'_>,
        index: u64,
        turn: u64,
        mut message: impl FnMut(Direction, u32, Buffer, Span) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let group = self.group;
        let me = group.roster.rank;
        let memory = self.memory(schedule, neighbours, turn);
        let is_remote = |rank| group.roster.local_index(rank).is_none();
        group.state.start_work(group.roster.own_index());
        group.check_fault()?;
        #[cfg(all(test, target_os = "linux"))]
        crate::tests::before_stage();
        let steps = schedule.rank(me)?;
        steps.stage(index).try_for_each(|step| {
            let mut post = |direction, peer, end: Region| {
                message(direction, peer, end.buffer, memory.span(me, end))
            };
            match step {
                Step::Send { to, source } if is_remote(to) => post(Direction::Send, to, source)?,
                Step::Receive { from, target, .. } if is_remote(from) => {
                    post(Direction::Receive, from, target)?
                }
                // Its receiver shares our memory, and copies it.
                Step::Send { .. } => {}
                Step::Copy {
                    from,
                    source,
                    target,
                }
                | Step::Receive {
                    from,
                    source,
                    target,
                } => {
                    // SAFETY: our caller promises that no step of this stage conflicts with this one. A
                    // thread that has failed keeps its buffers until we stop working.
                    unsafe { self.copy(&memory, from, source, target) };
                }
                Step::Reduce {
                    target,
                    operands,
                    finish,
                    publish,
                } => {
                    let mut tree = self
                        .operands
                        .collect(&memory, schedule, target, operands, publish);
                    tree.finish = finish.then(|| schedule.job().leaf_count());
                    // SAFETY: a schedule's operands form a tree, and `collect` checked every span for
                    // its length. Our caller promises that no other step conflicts with this one.
                    unsafe { group.options().simd.reduce(&tree) };
                }
            }
            Ok::<(), Error>(())
        })?;
        group.state.end_work(group.roster.own_index());
        Ok(())
    }

    /// # Safety
    /// Both regions are live, nothing else writes the source meanwhile, and nothing uses the target.
    #[inline]
    unsafe fn copy(&self, memory: &Memory<'_>, from: u32, source: Region, target: Region) {
        let source_span = memory.span(from, source);
        let target_span = memory.span(memory.roster.rank, target);
        assert_eq!(source_span.len(), target_span.len());
        let (to, from) = (target_span.as_mut_ptr(), source_span.as_ptr());
        let simd = self.group.options().simd;
        let bytes = source_span.len();
        // SAFETY: the spans have one length, and a schedule's copy never overlaps itself.
        unsafe {
            match (source.buffer, target.buffer) {
                (_, Buffer::Output) if self.bypasses_caches => {
                    simd.move_bytes(Move::Stream { to, from }, bytes)
                }
                (Buffer::Scratch, _) | (_, Buffer::Scratch) => {
                    simd.move_bytes(Move::Copy { to, from }, bytes)
                }
                _ => to.copy_from_nonoverlapping(from, bytes),
            }
        }
    }

    /// Runs stage `index` and the next as one, if each copy of the first empties the slot of our
    /// scratch that the matching copy of the second fills. Returns whether they do.
    ///
    /// # Safety
    /// As for [`run`](Self::run) on both stages, in the first half of the scratch.
    pub unsafe fn run_as_refills(
        &mut self,
        schedule: &Schedule<'_>,
        index: u64,
    ) -> Result<bool, Error> {
        let me = self.group.roster.rank;
        let steps = schedule.rank(me)?;
        let refills = || {
            let (mut emptying, mut filling) = (steps.stage(index), steps.stage(index + 1));
            std::iter::from_fn(move || match (emptying.next(), filling.next()) {
                (None, None) => None,
                (
                    Some(Step::Copy {
                        from: one,
                        source: slot,
                        target: to,
                    }),
                    Some(Step::Copy {
                        from: other,
                        source: from,
                        target,
                    }),
                ) if [one, other] == [me; 2]
                    && slot == target
                    && slot.buffer == Buffer::Scratch =>
                {
                    Some(Some([to, slot, from]))
                }
                _ => Some(None),
            })
        };
        if !refills().all(|refill| refill.is_some()) {
            return Ok(false);
        }
        let memory = self.memory(schedule, &[], 0);
        for regions in refills().flatten() {
            let [to, slot, from] = regions.map(|region| memory.span(me, region));
            assert!(to.len() == slot.len() && slot.len() == from.len());
            let refill = Move::Refill {
                to: to.as_mut_ptr(),
                slot: slot.as_mut_ptr(),
                from: from.as_ptr(),
            };
            // SAFETY: the spans have one length, and are a slot and pieces of two different passes.
            // Our caller promises that no other rank's step conflicts with them.
            unsafe { self.group.options().simd.move_bytes(refill, slot.len()) };
        }
        Ok(true)
    }
}

impl Operands {
    /// The tree of one reduction, with every source and target checked against its buffer.
    #[inline]
    fn collect(
        &mut self,
        memory: &Memory<'_>,
        schedule: &Schedule<'_>,
        target: Region,
        operands: schedule::Operands<'_>,
        publish: Option<Publish>,
    ) -> Tree<'_> {
        let me = memory.roster.rank;
        let span = |rank, region: Region| {
            assert_eq!(region.len, target.len);
            memory.span(rank, region)
        };
        let mut source_dtype = target.dtype;
        self.sources.clear();
        for operand in operands {
            let start = span(operand.rank, operand.region).as_ptr();
            self.sources.push(Source::new(start, operand.merges));
            source_dtype = operand.region.dtype;
        }
        self.targets.clear();
        match publish {
            Some(Publish::Neighbours(region)) => {
                let shape = schedule.job().shape();
                let others = shape
                    .ranks_of(shape.server_of(me).unwrap_or(0))
                    .filter(|&rank| rank != me);
                self.targets
                    .extend(others.map(|rank| span(rank, region).as_mut_ptr()));
            }
            Some(Publish::Own(region)) => self.targets.push(span(me, region).as_mut_ptr()),
            None => {}
        }
        self.targets.push(span(me, target).as_mut_ptr());
        Tree {
            reduction: schedule.job().reduction(),
            source_dtype,
            finish: None,
            sources: &self.sources,
            targets: &self.targets,
            len: target.len as usize,
        }
    }
}
