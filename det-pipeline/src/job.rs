//! What a collective is asked to do.

use core::fmt;

use crate::tree::{Tree, check_leaf_count};
use crate::{Collective, DType, Error, Order, Partition, Reduction, Shape};

named_enum! {
    /// How the work is arranged in stages. No form changes a bit of the result.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    #[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
    #[non_exhaustive]
    pub enum Form {
        /// Every rank reduces the whole buffer: two exchanges, the second with every server.
        /// Only an all-reduce has this form; the others fall back to `Serial`.
        Small = "small",
        /// A block's all-to-all runs beside the previous block's exchange, and its tree follows.
        Serial = "serial",
        /// All-to-all, tree and exchange run side by side on three consecutive blocks.
        Pipelined = "pipelined",
        /// Recursive doubling: one rank of each server swaps the whole buffer with another in each of
        /// about log₂ S rounds, for S servers. Only an all-reduce over several servers has this form.
        Doubling = "doubling",
        /// Recursive halving and doubling: about 2 log₂ S rounds, in which all ranks share the work. It
        /// moves no more than `Serial` if the servers are a power of two. A reduce-scatter or an
        /// all-gather takes ⌈log₂ S⌉ rounds, and falls back to `Serial` unless the caps allow one pass.
        /// So do the other collectives, and jobs on one server.
        Halving = "halving",
    }
}

/// Which of a rank's buffers the others can reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
pub enum Access {
    /// All of them, as between threads. Nothing is copied before it is reduced.
    Everything,
    /// Only its scratch, as between processes that share one segment. The first stage of a pass
    /// then touches nothing of another rank.
    ScratchOnly,
}

/// One collective on one cluster. Every rank builds the same job and takes its own steps.
///
/// [`schedule`](Self::schedule) and [`lower`](Self::lower) check it. By default it is out of
/// place, in the canonical order, with one leaf a rank and no cap on scratch.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Job<'a> {
    pub(crate) collective: Collective,
    pub(crate) shape: Shape<'a>,
    pub(crate) reduction: Reduction,
    pub(crate) elements: u64,
    pub(crate) counts: Option<Partition<'a>>,
    pub(crate) leaves: Option<Partition<'a>>,
    pub(crate) order: Order,
    pub(crate) in_place: bool,
    pub(crate) form: Option<Form>,
    pub(crate) scratch_cap: u64,
    pub(crate) alignment: u32,
    pub(crate) streams: u8,
    pub(crate) piece_cap: u64,
}

impl<'a> Job<'a> {
    /// The most streams for reductions.
    pub const MAX_STREAMS: u8 = crate::streams::MAX_STREAMS;

    /// Any collective, as the constructor of its name describes it. One that [has no counts](Collective::has_counts)
    /// takes only their total, and one that adds nothing only the type of the `reduction`.
    pub const fn new(
        collective: Collective,
        shape: Shape<'a>,
        reduction: Reduction,
        counts: Partition<'a>,
    ) -> Self {
        Self {
            collective,
            shape,
            reduction: if collective.reduces() {
                reduction
            } else {
                Reduction::sum(reduction.dtype())
            },
            elements: counts.total(),
            counts: if collective.has_counts() {
                Some(counts)
            } else {
                None
            },
            leaves: None,
            order: Order::Canonical,
            in_place: false,
            form: None,
            scratch_cap: u64::MAX,
            alignment: 1,
            streams: 4,
            piece_cap: u64::MAX,
        }
    }

    /// Reduces buffers of `elements` and gives every rank the result.
    pub const fn all_reduce(shape: Shape<'a>, reduction: Reduction, elements: u64) -> Self {
        let whole = Partition::whole(elements);
        Self::new(Collective::AllReduce, shape, reduction, whole)
    }

    /// Reduces buffers of `elements` and gives the result to `root`, which alone has an output.
    /// The bits are those of an all-reduce.
    pub const fn reduce(shape: Shape<'a>, reduction: Reduction, elements: u64, root: u32) -> Self {
        let whole = Partition::whole(elements);
        Self::new(Collective::Reduce { root }, shape, reduction, whole)
    }

    /// Reduces buffers of `counts.total()` elements and gives each rank its run of the result.
    pub const fn reduce_scatter(
        shape: Shape<'a>,
        reduction: Reduction,
        counts: Partition<'a>,
    ) -> Self {
        Self::new(Collective::ReduceScatter, shape, reduction, counts)
    }

    /// Joins each rank's run of `counts` on every rank. Bits move unchanged, NaNs too.
    pub const fn all_gather(shape: Shape<'a>, dtype: DType, counts: Partition<'a>) -> Self {
        Self::moving(Collective::AllGather, shape, dtype, counts)
    }

    /// Joins each rank's run of `counts` on `root`, which alone has an output.
    pub const fn gather(shape: Shape<'a>, dtype: DType, counts: Partition<'a>, root: u32) -> Self {
        Self::moving(Collective::Gather { root }, shape, dtype, counts)
    }

    /// Gives each rank its run of `counts` from `root`, which alone has an input.
    pub const fn scatter(shape: Shape<'a>, dtype: DType, counts: Partition<'a>, root: u32) -> Self {
        Self::moving(Collective::Scatter { root }, shape, dtype, counts)
    }

    /// Every rank cuts its input by `counts`, and sends run `r` to rank `r`. An output holds what
    /// came from rank 0, then from rank 1, and so on. It is never in place.
    pub const fn all_to_all(shape: Shape<'a>, dtype: DType, counts: Partition<'a>) -> Self {
        Self::moving(Collective::AllToAll, shape, dtype, counts)
    }

    /// An all-to-all in which each rank cuts its input in its own way. Part `s × ranks + r` of
    /// `matrix` is what rank `s` sends to rank `r`, and may be empty.
    ///
    /// ```
    /// use shardwright_det_pipeline::{DType, Job, Partition, Shape};
    ///
    /// // Rank 0 keeps 2 elements and sends 1. Rank 1 sends nothing and keeps 4.
    /// let matrix = Partition::from_ends(&[2, 3, 3, 7])?;
    /// let schedule = Job::all_to_all_v(Shape::new(1, 2)?, DType::U8, matrix).lower()?;
    /// assert_eq!(schedule.rank(1)?.buffer_sizes().output_bytes, 1 + 4);
    /// # Ok::<(), shardwright_det_pipeline::Error>(())
    /// ```
    pub const fn all_to_all_v(shape: Shape<'a>, dtype: DType, matrix: Partition<'a>) -> Self {
        Self::moving(Collective::AllToAllV, shape, dtype, matrix)
    }

    const fn moving(
        collective: Collective,
        shape: Shape<'a>,
        dtype: DType,
        counts: Partition<'a>,
    ) -> Self {
        Self::new(collective, shape, Reduction::sum(dtype), counts)
    }

    /// Copies the `elements` of `root` to every rank. Only the root has an input.
    pub const fn broadcast(shape: Shape<'a>, dtype: DType, elements: u64, root: u32) -> Self {
        let whole = Partition::whole(elements);
        Self::moving(Collective::Broadcast { root }, shape, dtype, whole)
    }

    /// Chooses one buffer of the whole length for both input and output. A rank's own run of a
    /// reduce-scatter, all-gather, gather or scatter then sits at its place in that buffer.
    pub const fn with_in_place(self, in_place: bool) -> Self {
        Self { in_place, ..self }
    }

    /// Chooses the bracketing.
    pub const fn with_order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Gives each rank a run of leaves. Its inputs are then the partial sums of its
    /// [`Accumulator`](crate::Accumulator), in the reduction's partial type.
    pub const fn with_leaves(self, leaves: Partition<'a>) -> Self {
        Self {
            leaves: Some(leaves),
            ..self
        }
    }

    /// Fixes the form. Otherwise it is the first of these that applies:
    ///
    /// | Form | When |
    /// |---|---|
    /// | small | all-reduce, up to 16 servers; the buffer, times the servers or the devices of one, is within 16 KiB |
    /// | doubling | all-reduce, from four servers; the buffer is within 16 KiB |
    /// | pipelined | from three servers and pieces of 2 MiB |
    /// | halving | from four servers, if it saves more rounds than it adds bytes. An all-reduce stops at 32 KiB |
    /// | serial | |
    pub const fn with_form(self, form: Form) -> Self {
        Self {
            form: Some(form),
            ..self
        }
    }

    /// Limits a rank's scratch. The schedule then makes several passes over the buffer.
    pub const fn with_scratch_cap(self, bytes: u64) -> Self {
        Self {
            scratch_cap: bytes,
            ..self
        }
    }

    /// Limits what a rank handles of one chunk in one pass, so that data which one stage writes is
    /// still in a cache when the next reads it. A piece always has at least one element.
    pub const fn with_piece_cap(self, bytes: u64) -> Self {
        Self {
            piece_cap: bytes,
            ..self
        }
    }

    /// Cuts chunks and scratch slots at multiples of `bytes`, a power of two, as far as the
    /// counts and the cap on scratch allow.
    pub const fn with_alignment(self, bytes: u32) -> Self {
        Self {
            alignment: bytes,
            ..self
        }
    }

    /// Spreads the additions of a lowered schedule over at most `streams` streams; 4 by default.
    pub const fn with_streams(self, streams: u8) -> Self {
        Self { streams, ..self }
    }

    /// The kind of job.
    pub const fn collective(&self) -> Collective {
        self.collective
    }

    /// The cluster.
    pub const fn shape(&self) -> Shape<'a> {
        self.shape
    }

    /// The types and the operation. A job that only moves data reports a sum.
    pub const fn reduction(&self) -> Reduction {
        self.reduction
    }

    /// The length of the whole buffer: for an all-to-all, of one rank's input, or with a matrix of
    /// counts, of all inputs together.
    pub const fn elements(&self) -> u64 {
        self.elements
    }

    /// How the buffer is cut among the ranks, if the collective [has counts](Collective::has_counts).
    pub const fn counts(&self) -> Option<Partition<'a>> {
        self.counts
    }

    /// Each rank's run of leaves, if the job was [given any](Self::with_leaves).
    pub const fn dealt_leaves(&self) -> Option<Partition<'a>> {
        self.leaves
    }

    /// Which bracketing it has.
    pub const fn order(&self) -> Order {
        self.order
    }

    /// Whether one buffer is both input and output.
    pub const fn is_in_place(&self) -> bool {
        self.in_place
    }

    /// The number of leaves, by which a mean divides.
    pub const fn leaf_count(&self) -> u64 {
        self.leaves().total()
    }

    /// The bracketing of every element of the result, such as `((0+1)+2)`; `None` for a job that
    /// only moves data or that has no leaf.
    pub fn bracketing(&self) -> Option<impl fmt::Display + use<>> {
        (self.reduces() && self.check().is_ok()).then(|| self.tree())
    }

    pub(crate) fn tree(&self) -> Tree {
        let group = match self.order {
            Order::Canonical => 1,
            Order::Hccl => self.shape.most_devices().into(),
        };
        Tree {
            leaves: self.leaf_count(),
            group,
        }
    }

    pub(crate) const fn reduces(&self) -> bool {
        self.collective.reduces()
    }

    #[inline]
    pub(crate) const fn leaves(&self) -> Partition<'a> {
        match self.leaves {
            Some(leaves) => leaves,
            None => Partition::equal(self.shape.ranks(), 1),
        }
    }

    pub(crate) fn too_long(&self) -> Error {
        Error::TooLong {
            elements: self.elements,
            dtype: self.reduction.dtype(),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let ranks = self.shape.ranks();
        let matrix = self
            .counts
            .filter(|_| self.collective == Collective::AllToAllV);
        if let Some(parts) = matrix.map(|matrix| matrix.parts())
            && ranks.checked_mul(ranks) != Some(parts)
        {
            return Err(Error::MatrixSize { parts, ranks });
        }
        if self.in_place && self.collective.is_all_to_all() {
            return Err(Error::AllToAllInPlace);
        }
        let counts = self.counts.filter(|_| matrix.is_none());
        for given in [&counts, &self.leaves].into_iter().flatten() {
            if given.parts() != ranks {
                return Err(Error::PartsDiffer {
                    parts: given.parts(),
                    ranks,
                });
            }
        }
        if let Some(root) = self.collective.root() {
            self.shape.checked_seat(root)?;
        }
        if self.leaves.is_some() && (self.in_place || !self.reduces()) {
            return Err(Error::LeavesUnusable);
        }
        let leaves = self.leaves();
        check_leaf_count(leaves.total())?;
        if self.order == Order::Hccl && self.reduces() {
            let (smallest, largest) = (self.shape.fewest_devices(), self.shape.most_devices());
            if smallest != largest {
                return Err(Error::HcclUnequalServers { smallest, largest });
            }
            if (leaves.smallest(), leaves.largest()) != (1, 1) {
                return Err(Error::HcclLeaves {
                    leaves: leaves.total(),
                    ranks,
                });
            }
        }
        if !self.alignment.is_power_of_two() {
            return Err(Error::BadAlignment {
                bytes: self.alignment,
            });
        }
        if !(1..=Self::MAX_STREAMS).contains(&self.streams) {
            return Err(Error::BadStreamCount {
                streams: self.streams,
            });
        }
        // Each rank of an all-to-all brings other elements, and one rank may get them all.
        let is_all_to_all = self.collective == Collective::AllToAll;
        let buffers = if is_all_to_all { ranks.into() } else { 1 };
        let bytes_each = buffers * self.reduction.partial_dtype().size();
        match self.elements.checked_mul(bytes_each) {
            Some(bytes) if bytes <= i64::MAX as u64 => Ok(()),
            _ => Err(self.too_long()),
        }
    }
}
