//! Reducing a rank's leaves, one at a time, to the partial sums that a schedule takes.

use core::ops::Range;

use crate::tree::{Subtrees, check_leaf_count, left_siblings};
use crate::{Buffer, Error, Reduction, arithmetic};

/// The consecutive leaves that one rank holds, such as its micro-batches.
///
/// This is the bookkeeping of [`Accumulator`] without the arithmetic, for callers whose tensors
/// live on a device.
///
/// ```
/// use shardwright_det_pipeline::LeafRun;
///
/// let run = LeafRun::new(6..12, 24)?;
/// assert!(run.subtrees().eq([6..8, 8..12]));
/// assert_eq!(run.buffers(), 3);
/// # Ok::<(), shardwright_det_pipeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeafRun {
    start: u64,
    end: u64,
    total: u64,
}

/// What to do with one leaf, given buffers that are used as a stack.
///
/// With no `merges`, store the leaf in `buffer`. Otherwise add it to buffer
/// `buffer + merges - 1`, add that to the one below, and so on down to `buffer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fold {
    /// The buffer that ends up holding the leaf.
    pub buffer: u8,
    /// The number of additions.
    pub merges: u8,
}

impl LeafRun {
    /// The leaves `run` of a sum of `total`. The run may be empty.
    ///
    /// # Errors
    /// `total` is zero or more than `u32::MAX`, or `run` is not within it.
    pub const fn new(run: Range<u64>, total: u64) -> Result<Self, Error> {
        let Range { start, end } = run;
        if let Err(error) = check_leaf_count(total) {
            Err(error)
        } else if start > end || end > total {
            Err(Error::BadLeafRun {
                start,
                end,
                leaves: total,
            })
        } else {
            Ok(Self { start, end, total })
        }
    }

    /// The leaves themselves.
    pub const fn leaves(self) -> Range<u64> {
        self.start..self.end
    }

    /// The leaves of each partial sum that remains at the end, in buffers 0, 1 and so on.
    pub fn subtrees(self) -> impl Iterator<Item = Range<u64>> + Clone {
        Subtrees {
            run: self.leaves(),
            total: self.total,
        }
    }

    /// The most buffers in use at one time.
    pub fn buffers(self) -> u8 {
        let depth = |leaves: Range<u64>| (leaves.end - leaves.start).ilog2().max(1) as u8;
        let in_use = self
            .subtrees()
            .zip(0..)
            .map(|(leaves, done)| done + depth(leaves));
        in_use.max().unwrap_or(0)
    }

    /// What to do with `leaf`, once those before it are in; `None` outside the run.
    ///
    /// This gives the canonical order to a caller who has all the tensors at hand, and an addition of its own:
    ///
    /// ```
    /// use shardwright_det_pipeline::LeafRun;
    ///
    /// let add = |left: String, right: String| format!("({left}+{right})");
    /// let run = LeafRun::new(0..5, 5)?;
    /// let mut stack = Vec::new();
    /// for (leaf, tensor) in run.leaves().zip(["a", "b", "c", "d", "e"]) {
    ///     let mut sum = tensor.to_owned();
    ///     for _ in 0..run.fold(leaf).unwrap().merges {
    ///         sum = add(stack.pop().unwrap(), sum);
    ///     }
    ///     stack.push(sum);
    /// }
    /// assert_eq!(stack, ["(((a+b)+(c+d))+e)"]);
    /// # Ok::<(), shardwright_det_pipeline::Error>(())
    /// ```
    pub fn fold(self, leaf: u64) -> Option<Fold> {
        self.fold_subtree(leaf..leaf.checked_add(1)?)
    }

    /// As [`fold`](Self::fold), for the sum of a whole subtree; `None` unless `leaves` are one, within the run.
    pub fn fold_subtree(self, leaves: Range<u64>) -> Option<Fold> {
        let subtrees = |run| Subtrees {
            run,
            total: self.total,
        };
        let is_within = self.start <= leaves.start && leaves.end <= self.end;
        (is_within && subtrees(leaves.clone()).count() == 1).then(|| {
            let held = subtrees(self.start..leaves.start).count();
            let siblings = left_siblings(leaves, self.total);
            let merges = siblings.take_while(|&start| start >= self.start).count();
            Fold {
                buffer: (held - merges) as u8,
                merges: merges as u8,
            }
        })
    }

    /// The first leaves, whose subtrees are added to earlier runs' before they meet the rest of this one.
    ///
    /// They are finished before the last leaf. If every rank of an [even](crate::Partition::even) deal sends
    /// them to the rank before it meanwhile, each ends with a single subtree.
    ///
    /// ```
    /// use shardwright_det_pipeline::LeafRun;
    ///
    /// assert_eq!(LeafRun::new(12..24, 24)?.leading().leaves(), 12..16);
    /// assert!(LeafRun::new(0..12, 24)?.leading().leaves().is_empty());
    /// # Ok::<(), shardwright_det_pipeline::Error>(())
    /// ```
    #[must_use]
    pub fn leading(self) -> Self {
        let starts = self.subtrees().map(|leaves| leaves.start);
        let most_aligned = starts.max_by_key(|start| start.trailing_zeros());
        Self {
            end: most_aligned.unwrap_or(self.start),
            ..self
        }
    }
}

/// Adds a rank's leaves as they are produced, in O(log n) buffers of the caller's.
///
/// ```
/// use shardwright_det_pipeline::{Accumulator, DType, LeafRun, Reduction};
///
/// let (run, sum) = (LeafRun::new(1..4, 8)?, Reduction::sum(DType::U8));
/// let mut storage = [0; 4];
/// let mut accumulator = Accumulator::new(run, sum, 2, &mut storage)?;
/// for leaf in [[1, 10], [2, 20], [3, 30]] {
///     accumulator.push(&leaf)?;
/// }
/// // Leaf 1 waits for leaf 0, which another rank holds.
/// assert_eq!(accumulator.partial_sums()?, [1, 10, 5, 50]);
///
/// // The same storage serves any shorter sum.
/// assert!(accumulator.restart(3).is_err());
/// accumulator.restart(1)?;
/// (4..7).try_for_each(|leaf| accumulator.push(&[leaf]))?;
/// assert_eq!(accumulator.partial_sums()?, [4, 11]);
/// # Ok::<(), shardwright_det_pipeline::Error>(())
/// ```
#[derive(Debug)]
pub struct Accumulator<'a> {
    run: LeafRun,
    reduction: Reduction,
    next_leaf: u64,
    elements: u64,
    storage: &'a mut [u8],
}

impl<'a> Accumulator<'a> {
    /// The bytes of storage for leaves of `elements` each.
    ///
    /// # Errors
    /// The size overflows.
    pub fn storage_bytes(run: LeafRun, reduction: Reduction, elements: u64) -> Result<u64, Error> {
        let dtype = reduction.partial_dtype();
        let one = elements.checked_mul(dtype.size());
        let all = one.and_then(|one| one.checked_mul(run.buffers().into()));
        all.ok_or(Error::TooLong { elements, dtype })
    }

    /// An empty accumulator for leaves of `elements` each.
    ///
    /// # Errors
    /// `storage` is smaller than [`storage_bytes`](Self::storage_bytes).
    pub fn new(
        run: LeafRun,
        reduction: Reduction,
        elements: u64,
        storage: &'a mut [u8],
    ) -> Result<Self, Error> {
        let needed = Self::storage_bytes(run, reduction, elements)?;
        Error::check_size(Buffer::Scratch, needed.min(storage.len() as u64), needed)?;
        Ok(Self {
            run,
            reduction,
            next_leaf: run.start,
            elements,
            storage,
        })
    }

    /// Forgets the leaves, to start on a sum whose leaves have `elements` each.
    ///
    /// # Errors
    /// The storage is too small for those. Nothing has changed then.
    pub fn restart(&mut self, elements: u64) -> Result<(), Error> {
        Accumulator::new(self.run, self.reduction, elements, self.storage)?;
        self.elements = elements;
        self.next_leaf = self.run.start;
        Ok(())
    }

    /// Adds the next leaf.
    ///
    /// # Errors
    /// The leaf has the wrong size, or the run is complete. Nothing has changed then.
    pub fn push(&mut self, leaf: &[u8]) -> Result<(), Error> {
        let needed = self.elements * self.reduction.dtype().size();
        Error::check_size(Buffer::Input(0), leaf.len() as u64, needed)?;
        let fold = self
            .run
            .fold(self.next_leaf)
            .ok_or(self.miscount(self.next_leaf + 1))?;
        let size = self.buffer_size();
        let stack = &mut self.storage[usize::from(fold.buffer) * size..];
        match usize::from(fold.merges).checked_sub(1) {
            None => arithmetic::convert(self.reduction, stack, leaf),
            Some(top) => {
                arithmetic::combine_leaf(self.reduction, &mut stack[top * size..], leaf);
                for below in (0..top).rev() {
                    let (target, source) = stack[below * size..].split_at_mut(size);
                    arithmetic::combine(self.reduction, target, source);
                }
            }
        }
        self.next_leaf += 1;
        Ok(())
    }

    /// The rank's input to a job [with leaves](crate::Job::with_leaves): its partial sums, back
    /// to back.
    ///
    /// # Errors
    /// A leaf is still missing.
    pub fn partial_sums(&self) -> Result<&[u8], Error> {
        if self.next_leaf < self.run.end {
            return Err(self.miscount(self.next_leaf));
        }
        Ok(&self.storage[..self.run.subtrees().count() * self.buffer_size()])
    }

    fn buffer_size(&self) -> usize {
        (self.elements * self.reduction.partial_dtype().size()) as usize
    }

    fn miscount(&self, end: u64) -> Error {
        Error::LeavesDiffer {
            given: end - self.run.start,
            expected: self.run.end - self.run.start,
        }
    }
}
