//! A collective call apart from its buffers: the job to run, and the description that ranks compare.
//!
//! Both come from the same values in one constructor, so nothing can shape the job and be left out
//! of the comparison.

use shardwright_det_pipeline::{Collective, Job, Op, Order, Partition, Reduction, Shape};

use crate::protocol::{Description, Kind, Route};
use crate::{ElementType, Error, Reduce, hash};

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub(super) description: Description,
    collective: Collective,
    /// In the parts that elements are stored as.
    counts: Partition<'a>,
    pub(super) reduction: Reduction,
    pub(super) order: Order,
    leaves: Option<Partition<'a>>,
}

fn hash_of(runs: Partition<'_>, earlier: u64) -> u64 {
    hash::of_words(runs.ends().chain([earlier]))
}

impl<'a> Request<'a> {
    /// `counts` is as for [`Job::new`].
    #[inline(always)]
    pub fn new(
        collective: Collective,
        counts: Partition<'a>,
        element: ElementType,
        how: Reduce,
    ) -> Result<Self, Error> {
        let elements = counts.total() / element.part_count();
        let mut description = Description::new(Kind::Collective(collective), element, elements);
        description.how = how;
        if collective.has_counts() {
            description.lists = hash_of(counts, 0);
        }
        let reduction = element.reduce_parts(how)?.of(element.part())?;
        Ok(Self {
            description,
            collective,
            counts,
            reduction,
            order: how.order,
            leaves: None,
        })
    }

    /// A collective that only moves data.
    pub fn moving(
        collective: Collective,
        counts: Partition<'a>,
        element: ElementType,
    ) -> Result<Self, Error> {
        Self::new(collective, counts, element, Reduce::default())
    }

    /// Gives each rank a run of leaves, whose partial sums are its input.
    pub fn with_leaves(mut self, leaves: Partition<'a>) -> Self {
        // A job refuses more leaves than 32 bits hold.
        self.description.leaves_or_tag = leaves.total() as u32;
        self.description.lists = hash_of(leaves, self.description.lists);
        self.leaves = Some(leaves);
        self
    }

    /// Makes this one step of a call that is built on it, which is what errors then show. Ranks must
    /// agree on both, and on the runs that `counts` lists.
    pub fn within(mut self, call: Description, counts: Option<Partition<'_>>) -> Self {
        let step = self.description.encode(Route::Staged).0;
        let both = hash::of_words(step.into_iter().chain([call.lists]));
        let lists = counts.map_or(both, |counts| hash_of(counts, both));
        self.description = Description { lists, ..call };
        self
    }

    pub(super) fn job(&self, shape: Shape<'a>) -> Job<'a> {
        let job =
            Job::new(self.collective, shape, self.reduction, self.counts).with_order(self.order);
        self.leaves.map_or(job, |leaves| job.with_leaves(leaves))
    }
}

impl ElementType {
    /// The reduction of the [`part`](Self::part)s that amounts to `how` on the elements. Use it to
    /// feed such elements to an [`Accumulator`](crate::Accumulator).
    ///
    /// # Errors
    /// Booleans have no mean, and complex numbers no minimum or maximum.
    #[inline]
    pub fn reduce_parts(self, how: Reduce) -> Result<Reduce, Error> {
        match (self, how.op) {
            (Self::Bool, Op::Mean) | (Self::Complex(_), Op::Min | Op::Max) => {
                Err(Error::Setup(format!("{self} has no {}", how.op)))
            }
            (Self::Bool, Op::Sum) => Ok(Reduce { op: Op::Max, ..how }),
            _ => Ok(how),
        }
    }
}
