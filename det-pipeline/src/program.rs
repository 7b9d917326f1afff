//! A collective as one rank's flat list of instructions, for a library that starts transfers and waits for them later.
//!
//! A long all-reduce is cut into segments, each with a lowered schedule of its own. Several are in flight, so that one
//! travels while another is added. No bit depends on the cuts. Exchanges are queued
//! [by distance](crate::queueing::Queueing::ByDistance), and [`Job::verify_programs`] proves the result.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use crate::lowered::{Action, Transfer};
use crate::queueing::by_distance;
use crate::{Buffer, Collective, Error, Job, Lowered, Op, Region};

/// How many segments are in flight, each in a lane of the scratch.
const LANES: u64 = 4;
/// Segments are multiples of so many elements, and lanes of so many bytes.
const ALIGNMENT: u64 = 64;

/// What one rank does in a job, from [`Job::program`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Program {
    /// The scratch that it needs, which is the same on every rank.
    pub scratch_bytes: u64,
    /// To be carried out in this order.
    pub instructions: Vec<Instruction>,
}

/// One thing to do. Two regions of local work are either the same or apart.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's line names its fields")]
pub enum Instruction {
    /// Starts the `batches` in their order. A library that serves all peers of a batch at once may take them as one.
    Post { batches: Vec<Vec<Transfer>> },
    /// Waits for what the instruction with the index `post` started.
    Wait { post: usize },
    /// `target = source`, widened if the target has the partial type.
    Copy { source: Region, target: Region },
    /// `target = target ∘ source`, for all but sums of floating-point numbers.
    Combine { source: Region, target: Region },
    /// `target = left + right`, for floating-point numbers.
    Add {
        left: Region,
        right: Region,
        target: Region,
    },
    /// Writes the result from `source` to `target`, with a mean's `divisor`: [`finish`](crate::arithmetic::finish).
    Finish {
        source: Region,
        target: Region,
        divisor: Option<u64>,
    },
}

impl Job<'_> {
    /// The program of `rank`, in which an all-reduce has segments of about `segment_bytes`.
    ///
    /// ```
    /// use shardwright_det_pipeline::{DType, Job, Reduction, Shape};
    ///
    /// let job = Job::all_reduce(Shape::new(2, 2)?, Reduction::sum(DType::F32), 1 << 20);
    /// let programs = (0..4).map(|rank| job.program(rank, 1 << 20)).collect::<Result<Vec<_>, _>>()?;
    /// assert_eq!(job.verify_programs(&programs), Ok(()));
    /// # Ok::<(), shardwright_det_pipeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`lower`](Self::lower), or there is no such rank.
    pub fn program(&self, rank: u32, segment_bytes: u64) -> Result<Program, Error> {
        self.check()?;
        self.shape.checked_seat(rank)?;
        let length = self.segment_length(segment_bytes);
        let lower = |elements| Job { elements, ..*self }.lower();
        let full = lower(length.min(self.elements))?;
        let last = match self.elements % length {
            0 => full,
            rest => lower(rest)?,
        };
        let lane_bytes = full.scratch_bytes().max(last.scratch_bytes());
        let lane_bytes = lane_bytes.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT);
        let count = self.elements.div_ceil(length);
        let lanes = LANES.min(count);
        let scratch_bytes = lane_bytes.checked_mul(lanes).ok_or(self.too_long())?;

        let mut segments = (0..count).map(|index| Segment {
            lowered: if index + 1 == count { &last } else { &full },
            first_element: index * length,
            next_stage: 0,
        });
        let lane = |index| Lane {
            scratch_start: index * lane_bytes,
            segment: None,
            pending: Vec::new(),
        };
        let mut turns: VecDeque<Lane<'_>> = (0..lanes).map(lane).collect();
        let mut writer = Writer::default();
        // A lane's turn posts the exchanges of one stage. All ranks have as many stages, so all post in one order.
        while let Some(mut lane) = turns.pop_front() {
            let is_unfinished = |one: &Segment<'_>| one.next_stage < one.lowered.stage_count();
            // A stage in which no rank posts takes no turn, so it finds its operands still in the caches.
            while let Some(segment) = lane.segment.as_mut().filter(|one| is_unfinished(one))
                && segment.lowered.is_local(segment.next_stage)
            {
                lane.pending = writer.start_stage(segment, rank, lane.scratch_start, lane.pending);
            }
            let current = lane.segment.take().filter(is_unfinished);
            if let Some(mut segment) = current.or_else(|| segments.find(is_unfinished)) {
                lane.pending =
                    writer.start_stage(&mut segment, rank, lane.scratch_start, lane.pending);
                lane.segment = Some(segment);
                turns.push_back(lane);
            } else {
                writer.instructions.append(&mut lane.pending);
            }
        }
        writer.instructions.append(&mut writer.last_waits);
        Ok(Program {
            scratch_bytes,
            instructions: writer.instructions,
        })
    }

    /// The elements of every segment but the last; at least one.
    fn segment_length(&self, segment_bytes: u64) -> u64 {
        let bytes = self.elements * self.reduction.dtype().size();
        let count = bytes.div_ceil(segment_bytes.max(1));
        if self.collective == Collective::AllReduce && count > 1 {
            self.elements.div_ceil(count).next_multiple_of(ALIGNMENT)
        } else {
            self.elements.max(1)
        }
    }
}

struct Segment<'s> {
    lowered: &'s Lowered<'s>,
    first_element: u64,
    next_stage: u64,
}

struct Lane<'s> {
    scratch_start: u64,
    segment: Option<Segment<'s>>,
    /// The rest of the stage whose last exchange is under way.
    pending: Vec<Instruction>,
}

#[derive(Default)]
struct Writer {
    instructions: Vec<Instruction>,
    last_waits: Vec<Instruction>,
}

impl Writer {
    /// Writes the `rest` of the lane's last stage and the segment's next one, up to its last post, and returns what
    /// follows that.
    fn start_stage(
        &mut self,
        segment: &mut Segment<'_>,
        rank: u32,
        scratch: u64,
        mut rest: Vec<Instruction>,
    ) -> Vec<Instruction> {
        let job = segment.lowered.job();
        let is_sum =
            matches!(job.reduction.op(), Op::Sum | Op::Mean) && job.reduction.dtype().is_float();
        let place = |region: Region| {
            let offset = match region.buffer {
                Buffer::Scratch => scratch / region.dtype.size(),
                Buffer::Input(_) | Buffer::Output => segment.first_element,
            };
            let start = region.start + offset;
            Region { start, ..region }
        };
        let mut uses_scratch = true;
        for step in segment.lowered.listed_stage(rank, segment.next_stage) {
            let local = match step.action {
                Action::Exchange(mut transfers) => {
                    for transfer in &mut transfers {
                        transfer.region = place(transfer.region);
                    }
                    let mut buffers = transfers.iter().map(|transfer| transfer.region.buffer);
                    uses_scratch = buffers.any(|buffer| buffer == Buffer::Scratch);
                    let end = |transfer: &Transfer| (transfer.direction, transfer.peer);
                    let batches = by_distance(rank, job.shape.ranks(), transfers, end);
                    self.instructions.append(&mut rest);
                    let post = self.instructions.len();
                    self.instructions.push(Instruction::Post { batches });
                    Instruction::Wait { post }
                }
                Action::Copy { source, target } | Action::Convert { source, target } => {
                    Instruction::Copy {
                        source: place(source),
                        target: place(target),
                    }
                }
                Action::Combine { source, target } if is_sum => Instruction::Add {
                    left: place(target),
                    right: place(source),
                    target: place(target),
                },
                Action::Combine { source, target } => Instruction::Combine {
                    source: place(source),
                    target: place(target),
                },
                Action::Finish {
                    source,
                    target,
                    divisor,
                } => Instruction::Finish {
                    source: place(source),
                    target: place(target),
                    divisor,
                },
            };
            push_fused(&mut rest, local);
        }
        // The lane's next segment needs only the scratch, so it can start while the results are gathered.
        segment.next_stage += 1;
        let is_last = segment.next_stage == segment.lowered.stage_count();
        if is_last && !uses_scratch && matches!(rest[..], [Instruction::Wait { .. }]) {
            self.last_waits.append(&mut rest);
        }
        rest
    }
}

/// Saves passes over memory: an addition needs no copy before it, and the last one writes the result.
fn push_fused(earlier: &mut Vec<Instruction>, mut next: Instruction) {
    match (earlier.last_mut(), &mut next) {
        (Some(&mut Instruction::Copy { source, target }), Instruction::Add { left, .. })
            if target == *left && source.dtype == target.dtype =>
        {
            *left = source;
            earlier.pop();
        }
        (
            Some(Instruction::Add { target: total, .. }),
            Instruction::Finish { source, target, .. },
        ) if total == source && total.dtype == target.dtype => {
            *total = *target;
            *source = *target;
        }
        _ => {}
    }
    earlier.push(next);
}
