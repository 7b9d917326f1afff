//! Proves an executor of your own against the canonical bits.
//!
//! Every rank runs the same [`Kit`], on threads or in processes. It hands the executor over a hundred jobs: all
//! collectives, types, operations and forms, on equal and unequal servers, in place, with several leaves a rank or
//! none, in several passes, and with signed zeros, subnormals, ties, overflow and NaNs. It compares each result with
//! the [`oracle`], which uses no schedule. Try an odd number of ranks, and 4 or more.
//!
//! ```
//! use shardwright_det_pipeline::conformance::Kit;
//! use shardwright_det_pipeline::execute;
//!
//! # struct Alone;
//! # impl shardwright_det_pipeline::Transport for Alone {
//! #     type Error = &'static str;
//! #     fn send(&mut self, _: u32, _: &[u8]) -> Result<(), Self::Error> { Err("no peer") }
//! #     fn receive(&mut self, _: u32, _: &mut [u8]) -> Result<(), Self::Error> { Err("no peer") }
//! # }
//! # let (rank, ranks, mut transport) = (0, 1, Alone);
//! let passed = Kit::new(ranks)?.check(rank, |schedule, memory| {
//!     let inputs = memory.inputs.concat();
//!     execute(schedule, rank, &mut transport, &inputs, &mut memory.output, &mut memory.scratch)
//! })?;
//! assert!(passed > 100);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # What an executor may assume
//!
//! - **Buffers.** Inputs, output and scratch are apart. In place there is no input, and the output starts with the
//!   rank's data. Inputs are never written, and nothing else is read before it is written.
//! - **Regions.** None is empty, each lies within its buffer, and each is aligned for its type if its buffer is.
//! - **A two-operand step.** Its source and its target never overlap.
//! - **A [fused](crate::fused) tree.** Its target is exactly one of its operands, or apart from all. So read all of an
//!   element's operands before writing it.
//! - **An exchange.** It has at most one send and one receive for each peer. A receive overlaps nothing else in it, but
//!   sends may overlap each other.
//! - **Messages.** Both ends have one size, and messages between two ranks match in their order.
//! - **Waiting.** Everything may run in the order given, even if a send blocks until it is received. All transfers of
//!   an exchange may also start together.
//!
//! An executor may not assume that the bytes between two regions are free: they may hold partial sums, or the caller's
//! data. It must round every addition to the partial type, keep subnormals, and never regroup a tree.

mod cases;
pub mod oracle;

use alloc::format;
use alloc::string::String;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt;

use crate::arithmetic::{Bf16, F16};
use crate::{Buffer, DType, Error, Job, Lowered, Op, Reduction, Shape};
use cases::Case;

/// What fills memory that holds nothing yet. It is a large finite number in most types, so that no sum hides it.
const FILLER: u8 = 0x5b;

/// One rank's buffers for one job, in the host's byte order. Copy all of them to the device, and all of them back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Memory {
    /// The rank's one leaf, its partial sums in leaf order, or nothing when the job is in place.
    pub inputs: Vec<Vec<u8>>,
    /// Where the result belongs.
    pub output: Vec<u8>,
    /// Working memory.
    pub scratch: Vec<u8>,
    /// The leaves of the rank, for an executor that makes the partial sums itself. Empty unless the job has
    /// [leaves](Job::with_leaves).
    pub leaves: Vec<Vec<u8>>,
}

/// The jobs that an executor must get right, and how strictly. Every rank makes the same.
#[derive(Clone, Debug)]
#[must_use]
pub struct Kit {
    /// The ends of the servers of each shape.
    shapes: Vec<Vec<u64>>,
    seed: u64,
    is_wanted: fn(&Job<'_>) -> bool,
    has_own_nans: bool,
}

impl Kit {
    /// For `ranks` ranks, taken as every shape of equal servers and as some of unequal ones.
    ///
    /// # Errors
    /// There is no rank.
    pub fn new(ranks: u32) -> Result<Self, Error> {
        Ok(Self {
            shapes: cases::shapes(Shape::new(1, ranks)?.ranks()),
            ..Self::of_shape(Shape::new(1, ranks)?)
        })
    }

    /// For an executor that knows its servers, and runs no job of another shape.
    pub fn of_shape(shape: Shape<'_>) -> Self {
        Self {
            shapes: vec![shape.0.ends().collect()],
            seed: 0,
            is_wanted: |_| true,
            has_own_nans: false,
        }
    }

    /// Chooses other values, and other combinations of settings.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Leaves out the jobs that the executor does not offer, such as those of a type that its device lacks.
    pub fn only(self, is_wanted: fn(&Job<'_>) -> bool) -> Self {
        Self { is_wanted, ..self }
    }

    /// Takes any NaN where a reduction gives one, and either zero from a minimum or a maximum. That suits an executor
    /// that leaves these to its device, and so does not keep that part of the promise.
    pub fn with_own_nans(self) -> Self {
        Self {
            has_own_nans: true,
            ..self
        }
    }

    /// Has `execute` run the part of `rank` in each job, and returns how many it got right, which is all.
    ///
    /// After a wrong result it still runs the other jobs, so that no rank is left waiting.
    ///
    /// # Errors
    /// The first wrong result, or else the error of `execute`. Also if there is no such rank, or no job is left.
    pub fn check<E>(
        &self,
        rank: u32,
        mut execute: impl FnMut(&Lowered<'_>, &mut Memory) -> Result<(), E>,
    ) -> Result<usize, Failure<E>> {
        let mut first_failure = None;
        let mut count = 0;
        for case in cases::all(&self.shapes, self.seed) {
            let refused = |error| Failure::new(rank, String::new(), Fault::Refused(error));
            let schedule = case.job().and_then(|job| job.lower()).map_err(refused)?;
            let job = schedule.job();
            if !(self.is_wanted)(job) {
                continue;
            }
            let fail = |fault| Failure::new(rank, describe(&schedule), fault);
            let (before, expected) = prepare(&case, &schedule, rank).map_err(refused)?;
            let mut memory = before.clone();
            if let Err(error) = execute(&schedule, &mut memory) {
                return Err(first_failure.unwrap_or_else(|| fail(Fault::Executor(error))));
            }
            if first_failure.is_none() {
                let fault = self.compare(job, &before, &memory, &expected);
                first_failure = fault.map(fail);
            }
            count += 1;
        }
        match first_failure {
            Some(failure) => Err(failure),
            None if count == 0 => Err(Failure::new(rank, String::new(), Fault::NoJob)),
            None => Ok(count),
        }
    }

    fn compare<E>(
        &self,
        job: &Job<'_>,
        before: &Memory,
        after: &Memory,
        expected: &[u8],
    ) -> Option<Fault<E>> {
        if after.inputs != before.inputs {
            return Some(Fault::InputChanged);
        }
        let sizes = (after.output.len() as u64, expected.len() as u64);
        if let Err(error) = Error::check_size(Buffer::Output, sizes.0, sizes.1) {
            return Some(Fault::Refused(error));
        }
        let size = job.reduction.dtype().size() as usize;
        let elements = |bytes| <[u8]>::chunks(bytes, size).map(oracle::to_bits);
        let is_lenient = self.has_own_nans && job.reduces();
        let is_right = |found, expected| {
            found == expected || (is_lenient && are_alike(job.reduction, found, expected))
        };
        let mut pairs = (0..).zip(elements(&after.output).zip(elements(expected)));
        let (element, (found, expected)) = pairs.find(|&(_, (a, b))| !is_right(a, b))?;
        Some(Fault::WrongBits {
            element,
            found,
            expected,
        })
    }
}

/// Whether both are NaNs, or zeros that a minimum or a maximum chose between.
fn are_alike(reduction: Reduction, found: u64, expected: u64) -> bool {
    let value = |bits: u64| match reduction.dtype() {
        DType::F64 => f64::from_bits(bits),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F16 => F16(bits as u16).to_f32().into(),
        DType::Bf16 => Bf16(bits as u16).to_f32().into(),
        _ => 1.0,
    };
    let (found, expected) = (value(found), value(expected));
    let chooses = matches!(reduction.op(), Op::Min | Op::Max);
    (found.is_nan() && expected.is_nan()) || (chooses && found == 0.0 && expected == 0.0)
}

/// The memory that `rank` starts with, and the output that it must end with.
fn prepare(case: &Case, schedule: &Lowered<'_>, rank: u32) -> Result<(Memory, Vec<u8>), Error> {
    let job = schedule.job();
    let sizes = schedule.rank(rank)?.buffer_sizes();
    let size = job.reduction.dtype().size() as usize;
    let mut memory = Memory {
        inputs: Vec::new(),
        output: vec![FILLER; sizes.output_bytes as usize],
        scratch: vec![FILLER; sizes.scratch_bytes as usize],
        leaves: Vec::new(),
    };
    let place = |buffer: &mut [u8], start: u64, bytes: &[u8]| {
        let start = if job.in_place { start as usize } else { 0 };
        buffer[start * size..][..bytes.len()].copy_from_slice(bytes);
    };
    if let Some(leaves) = job.leaves {
        let leaf = |leaf| case.values(leaf, 0..job.elements);
        memory.leaves = leaves.range(rank).map(leaf).collect();
        for subtree in job.input_subtrees(rank) {
            let leaves: Vec<_> = subtree.map(leaf).collect();
            memory
                .inputs
                .push(oracle::partial_sum(job.reduction, &leaves));
        }
    } else {
        let brought = job.brought(rank);
        let leaf = if job.reduces() { rank.into() } else { 0 };
        let own = case.values(leaf, brought.clone());
        if job.in_place {
            place(&mut memory.output, brought.start, &own);
        } else {
            memory.inputs.push(own);
        }
    }
    let received = job.received(rank);
    let result = if job.collective.is_all_to_all() {
        let from = |peer| case.values(0, job.segment(peer, rank));
        (0..job.shape.ranks()).flat_map(from).collect()
    } else if job.reduces() {
        let leaf = |leaf| case.values(leaf, received.clone());
        let leaves: Vec<_> = (0..job.leaf_count()).map(leaf).collect();
        let group = job.tree().group as usize;
        oracle::reduce(job.reduction, &leaves, group)?
    } else {
        case.values(0, received.clone())
    };
    let mut expected = memory.output.clone();
    place(&mut expected, received.start, &result);
    Ok((memory, expected))
}

/// All that is needed to make the job again.
fn describe(schedule: &Lowered<'_>) -> String {
    let job = schedule.job();
    let how = job.reduction;
    let servers = (0..job.shape.servers()).map(|server| job.shape.ranks_of(server).len());
    let mut text = format!(
        "{} of {} {} on servers of {:?}, in the {} form",
        job.collective,
        job.elements,
        how.dtype(),
        Vec::from_iter(servers),
        schedule.form(),
    );
    let mut add = |applies: bool, more: String| text.extend(applies.then(|| format!(", {more}")));
    let ends = |runs: Option<crate::Partition<'_>>| {
        Vec::from_iter(runs.into_iter().flat_map(|runs| runs.ends()))
    };
    let partial = how.partial_dtype();
    add(
        job.reduces(),
        format!("a {} in {partial} in the {} order", how.op(), job.order),
    );
    add(job.in_place, "in place".into());
    add(
        job.counts.is_some(),
        format!("with counts that end at {:?}", ends(job.counts)),
    );
    add(
        job.leaves.is_some(),
        format!("with leaves that end at {:?}", ends(job.leaves)),
    );
    add(
        job.piece_cap != u64::MAX,
        format!("in pieces of {} bytes", job.piece_cap),
    );
    add(
        job.alignment > 1,
        format!("aligned to {} bytes", job.alignment),
    );
    add(job.reduces(), format!("on {} streams", job.streams));
    text
}

/// Why an executor did not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Failure<E> {
    /// The rank that saw it.
    pub rank: u32,
    /// The job in words, or nothing if none is to blame.
    pub job: String,
    /// What went wrong.
    pub fault: Fault<E>,
}

impl<E> Failure<E> {
    fn new(rank: u32, job: String, fault: Fault<E>) -> Self {
        Self { rank, job, fault }
    }
}

/// What went wrong in one job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's line names its fields")]
pub enum Fault<E> {
    /// An `element` of the output has the bits `found`, and not those `expected`.
    #[non_exhaustive]
    WrongBits {
        element: u64,
        found: u64,
        expected: u64,
    },
    /// The executor wrote to an input.
    InputChanged,
    /// The executor reported this.
    Executor(E),
    /// The rank is not in the kit's shapes, or the executor changed the size of the output.
    Refused(Error),
    /// [`Kit::only`] left no job.
    NoJob,
}

impl<E: fmt::Display> fmt::Display for Failure<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}: ", self.rank)?;
        match &self.fault {
            Fault::WrongBits {
                element,
                found,
                expected,
            } => write!(
                f,
                "element {element} has the bits {found:#x} and not {expected:#x}"
            ),
            Fault::InputChanged => f.write_str("an input has changed"),
            Fault::Executor(error) => error.fmt(f),
            Fault::Refused(error) => error.fmt(f),
            Fault::NoJob => f.write_str("no job is left to check"),
        }?;
        match self.job.as_str() {
            "" => Ok(()),
            job => write!(f, " ({job})"),
        }
    }
}

impl<E: fmt::Display + fmt::Debug + 'static> core::error::Error for Failure<E> {
    fn source(&self) -> Option<&(dyn core::error::Error + 'static)> {
        match &self.fault {
            Fault::Executor(error) => crate::execute::as_source(error),
            _ => None,
        }
    }
}
