//! One rank's program as plain Python values, for an executor that works on tensors.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use shardwright_det_pipeline::conformance::{Fault, Kit};
use shardwright_det_pipeline::lowered::{Direction, Transfer};
use shardwright_det_pipeline::program::Instruction;
use shardwright_det_pipeline::{Buffer, Job, Order, Partition, Reduction, Region, Shape, queueing};

use crate::arguments::{Request, ends, value_error};

/// Chunks start on cache lines, and so at addresses that any device's kernels accept.
const ALIGNMENT_BYTES: u32 = 64;

/// A buffer's place in `[output, scratch, *inputs]`, the first byte, the bytes, and the type.
type Span = (usize, u64, u64, &'static str);

/// An instruction, which starts with its name and gives memory by its place among the spans.
#[derive(IntoPyObject)]
pub enum Plain {
    /// Its own index, and for each transfer of each batch: whether it is a send, the peer, and the memory.
    Post(&'static str, usize, Vec<Vec<(bool, u32, usize)>>),
    /// The index of the post.
    Wait(&'static str, usize),
    /// The target and the two terms.
    Add(&'static str, usize, usize, usize),
    /// The target, the source, and what a mean divides by.
    Local(&'static str, usize, usize, Option<u64>),
}

/// The bytes of scratch that `rank` needs, the spans that it uses, and its instructions.
#[pyfunction]
pub fn program(
    py: Python<'_>,
    job: Request,
    servers: Vec<u64>,
    rank: u32,
    segment_bytes: u64,
) -> PyResult<(u64, Vec<Span>, Vec<Plain>)> {
    py.detach(|| {
        let server_ends = ends(&servers);
        let count_ends = ends(job.counts.as_deref().unwrap_or_default());
        let leaf_ends = job.leaves.as_deref().map(ends);
        let shape = Shape::from_ends(&server_ends).map_err(value_error)?;
        let mut built = job.build(shape, &count_ends)?;
        if let Some(leaf_ends) = &leaf_ends {
            built = built.with_leaves(Partition::from_ends(leaf_ends).map_err(value_error)?);
        }
        let program = built
            .with_in_place(job.in_place)
            .with_alignment(ALIGNMENT_BYTES)
            .with_scratch_cap(segment_bytes.saturating_mul(2))
            .program(rank, segment_bytes)
            .map_err(value_error)?;
        let mut spans = Vec::new();
        let mut places = HashMap::new();
        let mut place = |region| {
            *places.entry(region).or_insert_with(|| {
                spans.push(span(region));
                spans.len() - 1
            })
        };
        let numbered = program.instructions.into_iter().enumerate();
        let instructions = numbered
            .map(|(index, instruction)| plain(index, instruction, &mut place))
            .collect();
        Ok((program.scratch_bytes, spans, instructions))
    })
}

/// The batches in which `rank` posts one exchange. A message says whether it is a send, and names its peer.
#[pyfunction]
pub fn by_distance(rank: u32, ranks: u32, messages: Vec<(bool, u32)>) -> Vec<Vec<(bool, u32)>> {
    let end = |&(is_send, peer): &(bool, u32)| match is_send {
        true => (Direction::Send, peer),
        false => (Direction::Receive, peer),
    };
    queueing::by_distance(rank, ranks, messages, end)
}

/// Runs the conformance kit on `execute`, which takes a request's keywords and the bytes of the inputs and the output,
/// and gives those of the result. Returns the number of jobs.
#[pyfunction]
pub fn conformance(servers: Vec<u64>, rank: u32, execute: &Bound<'_, PyAny>) -> PyResult<usize> {
    let py = execute.py();
    let server_ends = ends(&servers);
    let kit = Kit::of_shape(Shape::from_ends(&server_ends).map_err(value_error)?);
    let has_program =
        |job: &Job<'_>| job.order() == Order::Canonical && job.collective().name() != "all-to-all";
    let verdict = kit.only(has_program).check(rank, |schedule, memory| {
        let inputs = Vec::from_iter(memory.inputs.iter().map(|input| PyBytes::new(py, input)));
        let output = PyBytes::new(py, &memory.output);
        let request = keywords(py, schedule.job())?;
        memory.output = execute.call1((request, inputs, output))?.extract()?;
        Ok::<_, PyErr>(())
    });
    verdict.map_err(|failure| match failure.fault {
        Fault::Executor(error) => error,
        _ => value_error(failure),
    })
}

/// The request that would [build](Request::build) a job.
fn keywords<'py>(py: Python<'py>, job: &Job<'_>) -> PyResult<Bound<'py, PyDict>> {
    let counts =
        |runs: Partition<'_>| Vec::from_iter((0..runs.parts()).map(|part| runs.count(part)));
    let reduction = job.reduction();
    let keywords = PyDict::new(py);
    keywords.set_item("collective", job.collective().name().replace('-', "_"))?;
    keywords.set_item("dtype", reduction.dtype().name())?;
    keywords.set_item("elements", job.elements())?;
    keywords.set_item("op", reduction.op().name())?;
    keywords.set_item("wide", reduction.partial_dtype() != reduction.dtype())?;
    keywords.set_item("in_place", job.is_in_place())?;
    keywords.set_item("root", job.collective().root().unwrap_or(0))?;
    keywords.set_item("counts", job.counts().map(counts))?;
    keywords.set_item("leaves", job.dealt_leaves().map(counts))?;
    Ok(keywords)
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

fn plain(index: usize, instruction: Instruction, mut place: impl FnMut(Region) -> usize) -> Plain {
    match instruction {
        Instruction::Post { batches } => {
            let mut end = |one: &Transfer| {
                (
                    one.direction == Direction::Send,
                    one.peer,
                    place(one.region),
                )
            };
            let batches = batches
                .iter()
                .map(|batch| batch.iter().map(&mut end).collect());
            Plain::Post("post", index, batches.collect())
        }
        Instruction::Wait { post } => Plain::Wait("wait", post),
        Instruction::Add {
            left,
            right,
            target,
        } => Plain::Add("add", place(target), place(left), place(right)),
        Instruction::Copy { source, target } => {
            Plain::Local("copy", place(target), place(source), None)
        }
        Instruction::Combine { source, target } => {
            Plain::Local("combine", place(target), place(source), None)
        }
        Instruction::Finish {
            source,
            target,
            divisor,
        } => Plain::Local("finish", place(target), place(source), divisor),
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
