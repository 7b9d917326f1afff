//! Which elements each rank brings to a job, and which it gets.

use core::ops::Range;

use crate::tree::Subtrees;
use crate::{BufferSizes, Collective, DType, Error, Job, Order};

/// Which elements the ranks of a valid job bring and get, for a runtime that moves small buffers in a way of its own.
///
/// Elements are numbered by their place in the job's whole buffer. For an all-to-all, that is the inputs of all ranks
/// one after the other. A rank that the job does not have holds nothing.
///
/// ```
/// use shardwright_det_pipeline::{DType, Job, Partition, Shape};
///
/// let job = Job::all_to_all(Shape::new(1, 2)?, DType::F32, Partition::even(6, 2)?);
/// let holdings = job.holdings()?;
/// assert_eq!((holdings.brought(1), holdings.moved(1, 0)), (6..12, 6..9));
/// # Ok::<(), shardwright_det_pipeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Holdings<'j>(&'j Job<'j>);

impl Holdings<'_> {
    #[inline]
    fn has(&self, rank: u32) -> bool {
        rank < self.0.shape.ranks()
    }

    /// The number of elements in the whole buffer.
    #[inline]
    pub fn total(&self) -> u64 {
        self.0
            .elements
            .max(self.0.brought(self.0.shape.ranks() - 1).end)
    }

    /// The elements that `rank` brings.
    #[inline]
    pub fn brought(&self, rank: u32) -> Range<u64> {
        if self.has(rank) {
            self.0.brought(rank)
        } else {
            0..0
        }
    }

    /// The elements of the result that `rank` gets; for an all-to-all, their places in its output.
    #[inline]
    pub fn received(&self, rank: u32) -> Range<u64> {
        if self.has(rank) {
            self.0.received(rank)
        } else {
            0..0
        }
    }

    /// The elements that go unchanged `from` one rank `to` another. A rank gets them in the order of their senders.
    #[inline]
    pub fn moved(&self, from: u32, to: u32) -> Range<u64> {
        match self.0.collective {
            _ if !self.has(from) || !self.has(to) => 0..0,
            Collective::AllGather | Collective::Broadcast { .. } => self.0.brought(from),
            _ => self.0.segment(from, to),
        }
    }
}

impl Job<'_> {
    /// Which elements each rank brings and gets.
    ///
    /// # Errors
    /// The parts of the job do not fit together, or a size overflows.
    #[inline]
    pub fn holdings(&self) -> Result<Holdings<'_>, Error> {
        self.check().map(|()| Holdings(self))
    }

    /// The maximal subtrees of the leaves of some `ranks`.
    #[inline]
    pub(crate) fn subtrees_of_ranks(&self, ranks: Range<u32>) -> Subtrees {
        let leaves = self.leaves();
        Subtrees {
            run: leaves.start(ranks.start)..leaves.start(ranks.end),
            total: leaves.total(),
        }
    }

    /// The leaves of each input of `rank`.
    #[inline]
    pub(crate) fn input_subtrees(&self, rank: u32) -> Subtrees {
        self.subtrees_of_ranks(rank..rank + 1)
    }

    /// The maximal subtrees of a run of servers. In HCCL's order, a server is one leaf of the upper tree.
    pub(crate) fn subtrees_of_servers(&self, servers: Range<u32>) -> Subtrees {
        let shape = &self.shape;
        let first_rank = |server| shape.ranks_of(server).start;
        match self.order {
            Order::Canonical => {
                self.subtrees_of_ranks(first_rank(servers.start)..first_rank(servers.end))
            }
            Order::Hccl => Subtrees {
                run: servers.start.into()..servers.end.into(),
                total: shape.servers().into(),
            },
        }
    }

    pub(crate) const fn input_dtype(&self) -> DType {
        match self.leaves {
            Some(_) => self.reduction.partial_dtype(),
            None => self.reduction.dtype(),
        }
    }

    /// The elements that `rank` brings.
    #[inline]
    pub(crate) fn brought(&self, rank: u32) -> Range<u64> {
        use Collective::{AllGather, AllToAll, AllToAllV, Broadcast, Gather, Scatter};
        match (self.collective, &self.counts) {
            (AllGather | Gather { .. }, Some(counts)) => counts.range(rank),
            (Broadcast { root } | Scatter { root }, _) if root != rank => 0..0,
            (AllToAll | AllToAllV, _) => {
                self.segment(rank, 0).start..self.segment(rank, self.shape.ranks() - 1).end
            }
            _ => 0..self.elements,
        }
    }

    /// The elements that an all-to-all, a gather or a scatter moves between two ranks.
    #[inline]
    pub(crate) fn segment(&self, from: u32, to: u32) -> Range<u64> {
        match (self.collective, &self.counts) {
            (Collective::AllToAll, Some(counts)) => {
                let input_start = u64::from(from) * self.elements;
                input_start + counts.start(to)..input_start + counts.start(to + 1)
            }
            (Collective::AllToAllV, Some(matrix)) => matrix.range(from * self.shape.ranks() + to),
            (Collective::Gather { root }, Some(counts)) if to == root => counts.range(from),
            (Collective::Scatter { root }, Some(counts)) if from == root => counts.range(to),
            _ => 0..0,
        }
    }

    /// The elements of the result that `rank` gets. Those of an all-to-all are not consecutive, so
    /// for it these are their places in the output.
    #[inline]
    pub(crate) fn received(&self, rank: u32) -> Range<u64> {
        use Collective::{AllToAll, AllToAllV, Gather, Reduce, ReduceScatter, Scatter};
        let ranks = self.shape.ranks();
        match (self.collective, &self.counts) {
            (ReduceScatter | Scatter { .. }, Some(counts)) => counts.range(rank),
            (Reduce { root } | Gather { root }, _) if root != rank => 0..0,
            (AllToAll, Some(counts)) => 0..u64::from(ranks) * counts.count(rank),
            (AllToAllV, Some(matrix)) => {
                0..(0..ranks)
                    .map(|from| matrix.count(from * ranks + rank))
                    .sum()
            }
            _ => 0..self.elements,
        }
    }

    /// The elements that the output buffer of `rank` has room for.
    #[inline]
    pub(crate) fn output_elements(&self, rank: u32) -> Range<u64> {
        if self.in_place {
            0..self.elements
        } else {
            self.received(rank)
        }
    }

    pub(crate) fn buffer_sizes(&self, rank: u32, scratch_bytes: u64) -> BufferSizes {
        let (input, output) = (self.brought(rank), self.output_elements(rank));
        BufferSizes {
            inputs: if self.in_place {
                0
            } else {
                self.input_subtrees(rank).count() as u8
            },
            input_bytes: (input.end - input.start) * self.input_dtype().size(),
            output_bytes: (output.end - output.start) * self.reduction.dtype().size(),
            scratch_bytes,
        }
    }
}
