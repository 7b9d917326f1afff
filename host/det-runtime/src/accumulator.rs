//! A rank's micro-batches, added as they come in the order that keeps the bits.

use std::marker::PhantomData;
use std::ops::Range;

use shardwright_det_pipeline::{Accumulator as Portable, LeafRun, Partition, Reduction};

use crate::{Element, Error, Reduce, Simd};

/// Reduces the leaves of one rank, so that the sum over all ranks does not depend on how many
/// there are. It keeps O(log n) buffers.
///
/// [`Communicator::accumulator`](crate::Communicator::accumulator) makes one.
#[derive(Debug)]
pub struct Accumulator<T> {
    pub(crate) how: Reduce,
    pub(crate) reduction: Reduction,
    pub(crate) elements: usize,
    leaf_ends: Vec<u64>,
    pub(crate) run: LeafRun,
    next_leaf: u64,
    simd: Simd,
    /// The stack of partial sums. When leaves are widened, it has room for one more.
    stack: Vec<u8>,
    element: PhantomData<T>,
}

impl<T: Element> Accumulator<T> {
    pub(crate) fn new(
        leaves: Partition<'_>,
        rank: u32,
        elements: usize,
        how: Reduce,
        simd: Simd,
    ) -> Result<Self, Error> {
        let run = LeafRun::new(leaves.range(rank), leaves.total())?;
        let reduction = how.of(T::DTYPE)?;
        Ok(Self {
            how,
            reduction,
            elements,
            leaf_ends: leaves.ends().collect(),
            run,
            next_leaf: run.leaves().start,
            simd,
            stack: crate::local::zeroed(stack_bytes(run, reduction, elements)?)?,
            element: PhantomData,
        })
    }

    /// The leaves that this rank must push, in order. Key data and randomness by these numbers.
    pub fn leaves(&self) -> Range<u64> {
        self.run.leaves()
    }

    /// Adds the next leaf.
    ///
    /// # Errors
    /// The leaf has the wrong length, or all leaves are in. Nothing has changed then.
    pub fn push(&mut self, leaf: &[T]) -> Result<(), Error> {
        Error::check_length("leaf", leaf.len(), self.elements as u64)?;
        let fold = self
            .run
            .fold(self.next_leaf)
            .ok_or_else(|| self.miscount(self.next_leaf + 1))?;
        let size = self.buffer_size();
        let leaf = bytemuck::cast_slice(leaf);
        let stack = &mut self.stack[usize::from(fold.buffer) * size..];
        let (below, top) = stack.split_at_mut(usize::from(fold.merges) * size);
        if below.is_empty() || leaf.len() != size {
            self.simd.convert(self.reduction, top, leaf);
            self.simd.collapse(self.reduction, below, &top[..size]);
        } else {
            self.simd.collapse(self.reduction, below, leaf);
        }
        self.next_leaf += 1;
        Ok(())
    }

    /// Forgets the leaves, to start on the next step. A reduction does this by itself.
    pub fn clear(&mut self) {
        self.next_leaf = self.leaves().start;
    }

    /// Forgets the leaves, to start on a sum whose leaves have `len` elements, as when a batch changes. It allocates
    /// only for a greater length than it has ever had, so make it with the greatest.
    ///
    /// # Errors
    /// There is too little memory. Nothing has changed then.
    pub fn restart(&mut self, len: usize) -> Result<(), Error> {
        let needed = stack_bytes(self.run, self.reduction, len)?;
        if needed > self.stack.len() as u64 {
            self.stack = crate::local::zeroed(needed)?;
        }
        self.elements = len;
        self.clear();
        Ok(())
    }

    /// Writes the result of an accumulator that has been given all leaves of its sum.
    pub(crate) fn finish_alone(&self, target: &mut [T]) -> Result<(), Error> {
        let target = bytemuck::cast_slice_mut(target);
        let leaves = self.leaves().end;
        let sum = self.partial_sums()?;
        self.simd.finish(self.reduction, leaves, target, sum);
        Ok(())
    }

    pub(crate) fn all_runs(&self) -> Result<Partition<'_>, Error> {
        Ok(Partition::from_ends(&self.leaf_ends)?)
    }

    pub(crate) fn partial_sums(&self) -> Result<&[u8], Error> {
        if self.next_leaf < self.leaves().end {
            return Err(self.miscount(self.next_leaf));
        }
        Ok(&self.stack[..self.run.subtrees().count() * self.buffer_size()])
    }

    fn buffer_size(&self) -> usize {
        self.elements * self.reduction.partial_dtype().size() as usize
    }

    fn miscount(&self, end: u64) -> Error {
        let run = self.leaves();
        Error::Length {
            what: "run of leaves",
            given: end - run.start,
            needed: run.end - run.start,
        }
    }
}

fn stack_bytes(run: LeafRun, reduction: Reduction, elements: usize) -> Result<u64, Error> {
    let needed = Portable::storage_bytes(run, reduction, elements as u64)?;
    let widens = reduction.partial_dtype() != reduction.dtype();
    let spare = needed.checked_div(run.buffers().into()).filter(|_| widens);
    Ok(needed.saturating_add(spare.unwrap_or(0)))
}
