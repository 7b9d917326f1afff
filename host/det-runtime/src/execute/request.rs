//! A collective call apart from its buffers: the job to run, and the description that ranks compare.
//!
//! Both come from the same values in one constructor, so nothing can shape the job and be left out
//! of the comparison.

use shardwright_det_pipeline::{Job, Order, Partition, Reduction, Shape};

use crate::protocol::{Description, Kind, Route};
use crate::{ElementType, Error, Reduce, hash};

/// How data moves. Counts are of the parts that elements are stored as.
#[derive(Clone, Copy)]
pub enum Pattern<'a> {
    AllReduce { len: u64 },
    ReduceScatter { counts: Partition<'a> },
    Reduce { len: u64, root: u32 },
    AllGather { counts: Partition<'a> },
    Broadcast { len: u64, root: u32 },
    Gather { counts: Partition<'a>, root: u32 },
    Scatter { counts: Partition<'a>, root: u32 },
    AllToAll { counts: Partition<'a> },
    AllToAllV { matrix: Partition<'a> },
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub(super) description: Description,
    pattern: Pattern<'a>,
    pub(super) reduction: Reduction,
    pub(super) order: Order,
    leaves: Option<Partition<'a>>,
}

fn hash_of(runs: Partition<'_>, earlier: u64) -> u64 {
    hash::of_words(
        (0..runs.parts())
            .map(|part| runs.count(part))
            .chain([earlier]),
    )
}

impl<'a> Request<'a> {
    /// A pattern that only moves data is given the default for `how`.
    pub fn new(pattern: Pattern<'a>, element: ElementType, how: Reduce) -> Result<Self, Error> {
        let (kind, len, root, counts) = match pattern {
            Pattern::AllReduce { len } => (Kind::AllReduce, len, 0, None),
            Pattern::ReduceScatter { counts } => {
                (Kind::ReduceScatter, counts.total(), 0, Some(counts))
            }
            Pattern::Reduce { len, root } => (Kind::Reduce, len, root, None),
            Pattern::AllGather { counts } => (Kind::AllGather, counts.total(), 0, Some(counts)),
            Pattern::Broadcast { len, root } => (Kind::Broadcast, len, root, None),
            Pattern::Gather { counts, root } => (Kind::Gather, counts.total(), root, Some(counts)),
            Pattern::Scatter { counts, root } => {
                (Kind::Scatter, counts.total(), root, Some(counts))
            }
            Pattern::AllToAll { counts } => (Kind::AllToAll, counts.total(), 0, Some(counts)),
            Pattern::AllToAllV { matrix } => (Kind::AllToAllV, matrix.total(), 0, Some(matrix)),
        };
        let parts_per_element = element.size() / element.part().size();
        let description = Description {
            how,
            rank: root,
            lists: counts.map_or(0, |counts| hash_of(counts, 0)),
            ..Description::new(kind, element, len / parts_per_element)
        };
        let reduction = element.reduce_parts(how)?.of(element.part())?;
        Ok(Self {
            description,
            pattern,
            reduction,
            order: how.order,
            leaves: None,
        })
    }

    /// Gives each rank a run of leaves, whose partial sums are its input.
    pub fn with_leaves(mut self, leaves: Partition<'a>) -> Self {
        // A job refuses more leaves than 32 bits hold.
        self.description.leaves_or_tag = leaves.total() as u32;
        self.description.lists = hash_of(leaves, self.description.lists);
        Self {
            leaves: Some(leaves),
            ..self
        }
    }

    /// Makes this one step of a call that is built on it, which is what errors then show. Ranks must
    /// agree on both, and on the runs that `counts` lists.
    pub fn within(self, call: Description, counts: Option<Partition<'_>>) -> Self {
        let step = self.description.encode(Route::Staged).0;
        let both = hash::of_words(step.into_iter().chain([call.lists]));
        let lists = counts.map_or(both, |counts| hash_of(counts, both));
        Self {
            description: Description { lists, ..call },
            ..self
        }
    }

    pub(super) fn job(&self, shape: Shape<'a>) -> Job<'a> {
        let reduction = self.reduction;
        let dtype = reduction.dtype();
        let job = match self.pattern {
            Pattern::AllReduce { len } => Job::all_reduce(shape, reduction, len),
            Pattern::ReduceScatter { counts } => Job::reduce_scatter(shape, reduction, counts),
            Pattern::Reduce { len, root } => Job::reduce(shape, reduction, len, root),
            Pattern::AllGather { counts } => Job::all_gather(shape, dtype, counts),
            Pattern::Broadcast { len, root } => Job::broadcast(shape, dtype, len, root),
            Pattern::Gather { counts, root } => Job::gather(shape, dtype, counts, root),
            Pattern::Scatter { counts, root } => Job::scatter(shape, dtype, counts, root),
            Pattern::AllToAll { counts } => Job::all_to_all(shape, dtype, counts),
            Pattern::AllToAllV { matrix } => Job::all_to_all_v(shape, dtype, matrix),
        };
        let job = job.with_order(self.order);
        self.leaves.map_or(job, |leaves| job.with_leaves(leaves))
    }
}
