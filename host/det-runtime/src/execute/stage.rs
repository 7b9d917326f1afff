//! Turning the steps of one stage into copies, kernel calls and messages.

use shardwright_det_pipeline::schedule::{self, Publish, Step};
use shardwright_det_pipeline::{Buffer, Region, Schedule};

use super::buffers::{Buffers, Neighbours, Spans};
use crate::Error;
use crate::kernels::{Source, Tree};
use crate::local::{Block, Span};
use crate::network;
use crate::protocol::{Agreed, Group, Roster};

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

/// Finds the regions that steps name.
struct Memory<'a> {
    roster: &'a Roster,
    own: Spans,
    /// Empty before the ranks have agreed.
    neighbours: &'a [Spans],
    /// The size of one partial sum, which is the same on all ranks that have several.
    input_bytes: u64,
    /// Which half of every scratch the current pass uses.
    half: u64,
}

impl Memory<'_> {
    /// Panics unless the region lies within a buffer that this rank may reach.
    #[inline]
    fn span(&self, rank: u32, region: Region) -> Span {
        let spans = if rank == self.roster.rank {
            &self.own
        } else {
            &self.neighbours[self
                .roster
                .local_index(rank)
                .expect("a rank that shares our memory")]
        };
        let (buffer, skipped) = match region.buffer {
            Buffer::Input(part) => (spans.input, u64::from(part) * self.input_bytes),
            Buffer::Output => (spans.output, 0),
            Buffer::Scratch => {
                let half_bytes = spans.scratch.len() as u64 / 2;
                (
                    spans
                        .scratch
                        .slice(self.half * half_bytes..(self.half + 1) * half_bytes),
                    0,
                )
            }
        };
        let bytes = region.bytes();
        buffer.slice(skipped + bytes.start..skipped + bytes.end)
    }
}

/// What the stages of one call have in common.
pub struct Stage<'a> {
    pub group: &'a Group,
    pub buffers: &'a Buffers<'a>,
    pub scratch: &'a Block,
    pub operands: &'a mut Operands,
}

impl<'a> Stage<'a> {
    fn memory<'n>(&self, schedule: &Schedule<'_>, neighbours: &'n [Spans], half: u64) -> Memory<'n>
    where
        'a: 'n,
    {
        let job = schedule.job();
        Memory {
            roster: &self.group.roster,
            own: Spans {
                input: self.buffers.input,
                output: self.buffers.output,
                scratch: self.scratch.span(),
            },
            neighbours,
            input_bytes: job.elements() * job.reduction().partial_dtype().size(),
            half,
        }
    }

    /// Runs the first stage of a staged schedule, which needs no agreement: it can reach no other
    /// rank, and cannot write to the caller's buffers.
    pub fn fill_scratch(&mut self, schedule: &Schedule<'_>) {
        let mut memory = self.memory(schedule, &[], 0);
        memory.own.output = memory.own.output.read_only();
        for step in schedule
            .rank(self.group.roster.rank)
            .iter()
            .flat_map(|steps| steps.stage(0))
        {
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

    /// Runs this rank's steps of one stage, and waits for its messages.
    ///
    /// # Safety
    /// Every member of the shared state runs this stage of this schedule, in this `half`, and a
    /// barrier parts it from any stage whose steps conflict with its own. `neighbours` was found
    /// through `agreed`. The schedule, which the verifier proves, then keeps the steps free of races.
    pub unsafe fn run(
        &mut self,
        agreed: &mut Agreed<'_>,
        neighbours: &Neighbours,
        schedule: &Schedule<'_>,
        index: u64,
        half: u64,
    ) -> Result<(), Error> {
        let group = self.group;
        let me = group.roster.rank;
        let memory = self.memory(schedule, neighbours.spans(), half);
        let is_remote = |rank| group.roster.local_index(rank).is_none();
        let message = |stage: &Self, region: Region| {
            assert!(
                region.buffer == Buffer::Scratch,
                "a network only touches scratch"
            );
            // SAFETY: the span is in our scratch, which no other step of this stage conflicts with,
            // and which is retired if the message does not complete.
            unsafe { network::Buffer::in_scratch(memory.span(me, region), stage.scratch) }
        };
        group.state.start_work(group.roster.own_index());
        group.check_fault()?;
        #[cfg(all(test, target_os = "linux"))]
        crate::tests::before_stage();
        schedule
            .rank(me)?
            .stage(index)
            .try_for_each(|step| match step {
                Step::Send { to, source } if is_remote(to) => {
                    agreed.send(to, message(self, source))
                }
                Step::Receive { from, target, .. } if is_remote(from) => {
                    agreed.receive(from, message(self, target))
                }
                // Its receiver shares our memory, and copies it.
                Step::Send { .. } => Ok(()),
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
                    Ok(())
                }
                Step::Reduce {
                    target,
                    operands,
                    finish,
                    publish,
                } => {
                    let tree = self
                        .operands
                        .collect(&memory, schedule, target, operands, publish);
                    let finish = finish.then(|| schedule.job().leaf_count());
                    // SAFETY: a schedule's operands form a tree, and `collect` checked every span for
                    // its length. Our caller promises that no other step conflicts with this one.
                    unsafe { group.options().simd.reduce(&Tree { finish, ..tree }) };
                    Ok(())
                }
            })?;
        group.state.end_work(group.roster.own_index());
        agreed.wait_for_messages()
    }

    /// # Safety
    /// Both regions are live, nothing else writes the source meanwhile, and nothing uses the target.
    #[inline]
    unsafe fn copy(&self, memory: &Memory<'_>, from: u32, source: Region, target: Region) {
        let is_staged = [source.buffer, target.buffer].contains(&Buffer::Scratch);
        let source = memory.span(from, source);
        let target = memory.span(memory.roster.rank, target);
        assert_eq!(source.len(), target.len());
        // SAFETY: the spans have one length, and a schedule's copy never overlaps itself.
        unsafe {
            if is_staged {
                self.group
                    .options()
                    .simd
                    .copy(target.as_mut_ptr(), source.as_ptr(), source.len());
            } else {
                target
                    .as_mut_ptr()
                    .copy_from_nonoverlapping(source.as_ptr(), source.len());
            }
        }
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
            self.sources.push(Source {
                start,
                merges: operand.merges,
            });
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
