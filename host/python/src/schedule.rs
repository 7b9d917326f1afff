//! One rank's lowered schedule as plain Python values, for an executor that works on tensors.

use pyo3::prelude::*;
use shardwright_det_pipeline::lowered::{Action, Batch, Direction};
use shardwright_det_pipeline::{Buffer, Job, Partition, Reduction, Region, Shape};

use crate::arguments::{Request, ends, value_error};

/// Chunks start on cache lines, and so at addresses that any device's kernels accept.
const ALIGNMENT_BYTES: u32 = 64;

/// A buffer's place in `[output, scratch, *inputs]`, the first byte, the bytes, and the type.
type Span = (usize, u64, u64, &'static str);

#[derive(IntoPyObject)]
pub enum Step {
    /// For each transfer: whether it is a send, the peer, and the memory.
    Exchange(Vec<(bool, u32, Span)>),
    /// The action, its target, its source, and what a mean divides by.
    Local((&'static str, Span, Span, Option<u64>)),
}

/// The bytes of scratch that `rank` needs, and the steps of each stage in an order that cannot
/// deadlock. All ranks have as many stages.
#[pyfunction]
pub fn lower(
    py: Python<'_>,
    job: Request,
    servers: Vec<u64>,
    rank: u32,
    scratch_cap: u64,
) -> PyResult<(u64, Vec<Vec<Step>>)> {
    py.detach(|| {
        let server_ends = ends(&servers);
        let count_ends = ends(job.counts.as_deref().unwrap_or_default());
        let leaf_ends = job.leaves.as_deref().map(ends);
        let shape = Shape::from_ends(&server_ends).map_err(value_error)?;
        let mut built = job.build(shape, &count_ends)?;
        if let Some(leaf_ends) = &leaf_ends {
            built = built.with_leaves(Partition::from_ends(leaf_ends).map_err(value_error)?);
        }
        let lowered = built
            .with_in_place(job.in_place)
            .with_alignment(ALIGNMENT_BYTES)
            .with_scratch_cap(scratch_cap)
            .lower()
            .map_err(value_error)?;
        let own = lowered.rank(rank).map_err(value_error)?;
        let stage = |index| own.stage(index).map(|step| plain(step.action)).collect();
        let stages = (0..lowered.stage_count()).map(stage).collect();
        Ok((lowered.scratch_bytes(), stages))
    })
}

impl Request {
    fn build<'a>(&self, shape: Shape<'a>, count_ends: &'a [u64]) -> PyResult<Job<'a>> {
        let Self { dtype, root, .. } = *self;
        let mut reduction = Reduction::new(dtype, self.op).map_err(value_error)?;
        if self.wide {
            reduction = reduction.accumulate_in_f32().map_err(value_error)?;
        }
        let counts = || Partition::from_ends(count_ends).map_err(value_error);
        match self.collective.as_str() {
            "all_reduce" => Ok(Job::all_reduce(shape, reduction, self.elements)),
            "reduce_scatter" => Ok(Job::reduce_scatter(shape, reduction, counts()?)),
            "all_gather" => Ok(Job::all_gather(shape, dtype, counts()?)),
            "broadcast" => Ok(Job::broadcast(shape, dtype, self.elements, root)),
            "reduce" => Ok(Job::reduce(shape, reduction, self.elements, root)),
            "gather" => Ok(Job::gather(shape, dtype, counts()?, root)),
            "scatter" => Ok(Job::scatter(shape, dtype, counts()?, root)),
            other => Err(value_error(format!("there is no collective {other:?}"))),
        }
    }
}

fn plain(action: Action<Batch<'_>>) -> Step {
    let local =
        |name, target, source, divisor| Step::Local((name, span(target), span(source), divisor));
    match action {
        Action::Exchange(batch) => {
            let transfers = batch.transfers().map(|transfer| {
                let is_send = transfer.direction == Direction::Send;
                (is_send, transfer.peer, span(transfer.region))
            });
            Step::Exchange(transfers.collect())
        }
        // A tensor's copy widens by itself.
        Action::Copy { source, target } | Action::Convert { source, target } => {
            local("copy", target, source, None)
        }
        Action::Combine { source, target } => local("combine", target, source, None),
        Action::Finish {
            source,
            target,
            divisor,
        } => local("finish", target, source, divisor),
    }
}

fn span(region: Region) -> Span {
    let buffer = match region.buffer {
        Buffer::Output => 0,
        Buffer::Scratch => 1,
        Buffer::Input(part) => 2 + usize::from(part),
    };
    let start = region.bytes().start;
    (buffer, start, region.size(), region.dtype.name())
}
