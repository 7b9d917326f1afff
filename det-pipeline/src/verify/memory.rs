//! Memory that holds, for each run of elements, which leaves were added to make it.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use super::{Flaw, Position, Unsound};
use crate::{Buffer, DType, Job, Region};

/// Consecutive elements with one history.
#[derive(Clone, Debug)]
pub(super) struct Run {
    len: u64,
    dtype: DType,
    /// The index, in the whole buffer of the job, of the first.
    element: u64,
    /// The subtree that they sum, or `None` for the result itself.
    leaves: Option<Range<u64>>,
    writer: Option<Position>,
}

impl Run {
    fn size(&self) -> u64 {
        self.len * self.dtype.size()
    }

    fn part(&self, skip: u64, len: u64) -> Self {
        Self {
            len,
            element: self.element + skip,
            ..self.clone()
        }
    }
}

/// What a region holds.
pub(super) type Value = Vec<Run>;

pub(super) struct Memory<'j> {
    job: Job<'j>,
    scratch_bytes: u64,
    /// For each rank, the runs by buffer and first byte.
    ranks: Vec<BTreeMap<(Buffer, u64), Run>>,
}

impl<'j> Memory<'j> {
    /// Memory with every rank's inputs in place.
    pub fn new(job: Job<'j>, scratch_bytes: u64) -> Self {
        let inputs = |rank| {
            let elements = job.brought(rank);
            let dtype = job.input_dtype();
            let subtrees = job.input_subtrees(rank).filter(|_| !elements.is_empty());
            let runs = (0..).zip(subtrees).map(|(part, leaves)| {
                let place = match job.in_place {
                    true => (Buffer::Output, elements.start * dtype.size()),
                    false => (Buffer::Input(part), 0),
                };
                let run = Run {
                    len: elements.end - elements.start,
                    dtype,
                    element: elements.start,
                    leaves: job.reduces().then_some(leaves),
                    writer: None,
                };
                (place, run)
            });
            runs.collect()
        };
        Self {
            job,
            scratch_bytes,
            ranks: (0..job.shape.ranks()).map(inputs).collect(),
        }
    }

    fn check_bounds(&self, at: Position, rank: u32, region: Region) -> Result<(), Unsound> {
        at.require(region.len > 0, region, "no region is empty")?;
        let sizes = self
            .job
            .buffer_sizes(rank, self.scratch_bytes.min(u64::MAX - 1));
        let size = match region.buffer {
            Buffer::Input(part) if part < sizes.inputs => sizes.input_bytes,
            Buffer::Input(_) => 0,
            Buffer::Output => sizes.output_bytes,
            Buffer::Scratch => sizes.scratch_bytes,
        };
        if region.bytes().end > size {
            Err(at.blame(region, Flaw::OutOfBounds { size }))
        } else {
            Ok(())
        }
    }

    pub fn read(&self, at: Position, rank: u32, region: Region) -> Result<Value, Unsound> {
        self.check_bounds(at, rank, region)?;
        let size = region.dtype.size();
        let mut missing = region.bytes();
        let mut value = Vec::new();
        while !missing.is_empty() {
            let before = self.ranks[rank as usize]
                .range((region.buffer, 0)..=(region.buffer, missing.start));
            let found = before
                .map(|(&(_, start), run)| (run, (missing.start - start) / size))
                .next_back();
            let (run, skip) = found
                .filter(|(run, skip)| run.dtype == region.dtype && *skip < run.len)
                .ok_or_else(|| at.blame(region, Flaw::Uninitialised))?;
            let len = (run.len - skip).min((missing.end - missing.start) / size);
            value.push(run.part(skip, len));
            missing.start += len * size;
        }
        Ok(value)
    }

    pub fn write(
        &mut self,
        at: Position,
        rank: u32,
        region: Region,
        value: Value,
    ) -> Result<(), Unsound> {
        self.check_bounds(at, rank, region)?;
        let is_input = matches!(region.buffer, Buffer::Input(_));
        at.require(!is_input, region, "inputs are only read")?;
        let fits = value.iter().all(|run| run.dtype == region.dtype)
            && value.iter().map(|run| run.len).sum::<u64>() == region.len;
        let rule = "a target has the type and length of what is written to it";
        at.require(fits, region, rule)?;

        self.erase(rank, region);
        let mut start = region.bytes().start;
        for mut run in value {
            let size = run.size();
            run.writer = Some(at);
            self.ranks[rank as usize].insert((region.buffer, start), run);
            start += size;
        }
        Ok(())
    }

    /// Forgets every element that lies in `region`, whole or in part.
    pub fn erase(&mut self, rank: u32, region: Region) {
        let runs = &mut self.ranks[rank as usize];
        let (buffer, bytes) = (region.buffer, region.bytes());
        while let Some((&(_, start), run)) =
            runs.range((buffer, 0)..(buffer, bytes.end)).next_back()
            && start + run.size() > bytes.start
        {
            let (run, size) = (run.clone(), run.dtype.size());
            runs.remove(&(buffer, start));
            let kept = bytes.start.saturating_sub(start) / size;
            if kept > 0 {
                runs.insert((buffer, start), run.part(0, kept));
            }
            let resumes = (bytes.end - start).div_ceil(size);
            if resumes < run.len {
                runs.insert(
                    (buffer, start + resumes * size),
                    run.part(resumes, run.len - resumes),
                );
            }
        }
    }

    /// The value in the partial type, which widens a leaf and leaves a partial sum as it is.
    pub fn widen(&self, at: Position, region: Region, mut value: Value) -> Result<Value, Unsound> {
        for run in &mut value {
            let is_sum = run.leaves.is_some();
            at.require(is_sum, region, "only leaves and partial sums are widened")?;
            run.dtype = self.job.reduction.partial_dtype();
        }
        Ok(value)
    }

    pub fn add(
        &self,
        at: Position,
        region: Region,
        a: &Value,
        b: &Value,
    ) -> Result<Value, Unsound> {
        let len = |value: &Value| value.iter().map(|run| run.len).sum::<u64>();
        at.require(len(a) == len(b), region, "operands have one length")?;
        let mut sum = Vec::new();
        let mut rest = b.iter().cloned();
        let mut other = rest.next();
        for run in a {
            let mut done = 0;
            while let Some(right) = other.take_if(|_| done < run.len) {
                let len = right.len.min(run.len - done);
                sum.push(self.add_runs(at, region, &run.part(done, len), &right)?);
                other = if len < right.len {
                    Some(right.part(len, right.len - len))
                } else {
                    rest.next()
                };
                done += len;
            }
        }
        Ok(sum)
    }

    fn add_runs(&self, at: Position, region: Region, a: &Run, b: &Run) -> Result<Run, Unsound> {
        let partial = self.job.reduction.partial_dtype();
        let are_partial = a.dtype == partial && b.dtype == partial;
        at.require(are_partial, region, "additions are in the partial type")?;
        if a.element != b.element {
            let (found, expected) = (b.element, a.element);
            return Err(at.blame(region, Flaw::Misplaced { found, expected }));
        }
        let (Some(one), Some(other)) = (a.leaves.clone(), b.leaves.clone()) else {
            return Err(at.breaks(region, "nothing is added to a result"));
        };
        let (left, right) = if one.start <= other.start {
            (one, other)
        } else {
            (other, one)
        };
        let tree = self.job.tree();
        let both = left.start..right.end;
        let mut node = 0..tree.leaves;
        while node.end - node.start > 1 {
            let middle = tree.split(&node);
            if node == both && (left.end, right.start) == (middle, middle) {
                return Ok(Run {
                    leaves: Some(both),
                    ..a.clone()
                });
            }
            node = if both.start < middle {
                node.start..middle
            } else {
                middle..node.end
            };
        }
        Err(at.blame(region, Flaw::Regrouped { left, right }))
    }

    pub fn finish(&self, at: Position, region: Region, mut value: Value) -> Result<Value, Unsound> {
        let reduction = self.job.reduction;
        for run in &mut value {
            let is_partial = run.dtype == reduction.partial_dtype();
            at.require(is_partial, region, "a partial sum is finished")?;
            match run.leaves.take() {
                Some(leaves) if leaves == (0..self.job.leaf_count()) => {
                    run.dtype = reduction.dtype()
                }
                Some(leaves) => return Err(at.blame(region, Flaw::Incomplete { leaves })),
                None => return Err(at.breaks(region, "a sum is finished once")),
            }
        }
        Ok(value)
    }

    /// Checks that every rank has its result, after `stages` stages.
    pub fn check_results(&self, stages: usize) -> Result<(), Unsound> {
        let job = &self.job;
        for rank in 0..job.shape.ranks() {
            let end = Position {
                rank,
                stage: stages,
                step: 0,
            };
            if job.collective.is_all_to_all() {
                let mut start = 0;
                for segment in (0..job.shape.ranks()).map(|from| job.segment(from, rank)) {
                    self.check_output(end, start, segment.clone())?;
                    start += segment.end - segment.start;
                }
            } else {
                let elements = job.received(rank);
                let start = elements.start - job.output_elements(rank).start;
                self.check_output(end, start, elements)?;
            }
        }
        Ok(())
    }

    /// Checks that a rank's output holds the finished `elements`, from `start` on.
    fn check_output(&self, end: Position, start: u64, elements: Range<u64>) -> Result<(), Unsound> {
        if elements.is_empty() {
            return Ok(());
        }
        let mut region = Region {
            buffer: Buffer::Output,
            dtype: self.job.reduction.dtype(),
            start,
            len: elements.end - elements.start,
        };
        let mut expected = elements.start;
        for run in self.read(end, end.rank, region)? {
            region.len = run.len;
            let at = run.writer.unwrap_or(end);
            if let Some(leaves) = run.leaves {
                return Err(at.blame(region, Flaw::Incomplete { leaves }));
            }
            if run.element != expected {
                let found = run.element;
                return Err(at.blame(region, Flaw::Misplaced { found, expected }));
            }
            expected += run.len;
            region.start += run.len;
        }
        Ok(())
    }
}
