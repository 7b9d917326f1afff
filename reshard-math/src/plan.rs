//! The transfers between two layouts of one tensor.

use core::iter;

use crate::mesh::Coords;
use crate::region::same_dim_count;

use crate::walk::Walk;
use crate::{Layout, LayoutError, MAX_DIMS, Ranks, Shard, Transfer};

/// Which of several ranks that hold the same elements sends them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum SourceChoice {
    /// Always the holder at the lowest position.
    #[default]
    FirstReplica,
    /// The receiver itself if it holds them. Otherwise the replicas take even shares of the
    /// transfers out of their shard; a transfer is never cut up to share it.
    Spread,
}

/// How a tensor gets from one layout to another. It holds no table: each rank computes its own
/// part, and all agree as long as they build the same plan.
#[derive(Clone, Copy, Debug)]
pub struct Plan<'a> {
    pub(crate) source: &'a Layout,
    pub(crate) target: &'a Layout,
    pub(crate) source_ranks: Ranks<'a>,
    pub(crate) target_ranks: Ranks<'a>,
    pub(crate) choice: SourceChoice,
    /// To share out work, a source shard is seen as a grid of slots, about one for each target
    /// shard within it. This is the grid's size in each dimension.
    pub(crate) slots: [u64; MAX_DIMS],
    pub(crate) target_replicas: u64,
}

impl<'a> Plan<'a> {
    /// A plan in which position `p` of either mesh is rank `p`, and first replicas send.
    ///
    /// # Errors
    /// If the layouts are of different shapes.
    pub fn new(source: &'a Layout, target: &'a Layout) -> Result<Self, LayoutError> {
        same_dim_count(target.shape().len(), source.shape().len())?;
        let mut slots = [1; MAX_DIMS];
        for (dim, (&from, &to)) in source.shape().iter().zip(target.shape().iter()).enumerate() {
            if from != to {
                return Err(LayoutError::ShapeMismatch {
                    dim,
                    source: from,
                    target: to,
                });
            }
            let shards = |layout: &Layout| {
                layout
                    .splits_of(dim)
                    .map(|split| layout.shards(split))
                    .product::<u32>()
            };
            slots[dim] = shards(target).div_ceil(shards(source)).into();
        }
        Ok(Self {
            source,
            target,
            source_ranks: Ranks::identity(source.mesh()),
            target_ranks: Ranks::identity(target.mesh()),
            choice: SourceChoice::default(),
            slots,
            target_replicas: target.replicas().into(),
        })
    }

    /// Puts other ranks on the two meshes. They may share all, some or none.
    ///
    /// # Errors
    /// If either was made for a mesh of another size.
    pub fn with_ranks(self, source: Ranks<'a>, target: Ranks<'a>) -> Result<Self, LayoutError> {
        self.source
            .mesh()
            .check_rank_count(source.count() as usize)?;
        self.target
            .mesh()
            .check_rank_count(target.count() as usize)?;
        Ok(Self {
            source_ranks: source,
            target_ranks: target,
            ..self
        })
    }

    /// Chooses which replicas send.
    #[must_use]
    pub fn with_choice(self, choice: SourceChoice) -> Self {
        Self { choice, ..self }
    }

    /// What a rank holds before, or `None` if it is not in the source layout.
    pub fn source_shard(&self, rank: u32) -> Option<Shard<'a>> {
        Some(Shard::new(self.source, self.source_ranks.position(rank)?))
    }

    /// What a rank holds after, or `None` if it is not in the target layout.
    pub fn target_shard(&self, rank: u32) -> Option<Shard<'a>> {
        Some(Shard::new(self.target, self.target_ranks.position(rank)?))
    }

    /// The transfers that fill a rank's target shard, each element once, in the order of the
    /// tensor. Those with `from == to` are local copies.
    ///
    /// # Errors
    /// If the rank is not in the target layout.
    pub fn receives(
        &self,
        rank: u32,
    ) -> Result<impl Iterator<Item = Transfer> + Clone + use<'a>, LayoutError> {
        let shard = self
            .target_shard(rank)
            .ok_or(LayoutError::NotATarget { rank })?;
        Ok(self.receives_of(shard))
    }

    pub(crate) fn receives_of(
        &self,
        shard: Shard<'a>,
    ) -> impl Iterator<Item = Transfer> + Clone + use<'a> {
        let plan = *self;
        let own = self.own_source(&shard.coords);
        let mut walk = Walk::new(shard, self.source, self.target);
        iter::from_fn(move || {
            walk.advance().then(|| {
                let sender = plan.sender(&walk, &shard.coords, own);
                plan.transfer(&walk, &sender, &shard.coords)
            })
        })
    }

    /// Where a receiver stands in the source mesh, if it may serve itself from there.
    pub(crate) fn own_source(&self, receiver: &Coords) -> Option<Coords> {
        if self.choice == SourceChoice::FirstReplica {
            return None;
        }
        let rank = self.target_ranks.at(self.target.mesh().position(receiver));
        Some(self.source.mesh().coords(self.source_ranks.position(rank)?))
    }

    /// The source position that sends the walk's piece to `receiver`. Both sides decide by this.
    pub(crate) fn sender(&self, walk: &Walk<'_>, receiver: &Coords, own: Option<Coords>) -> Coords {
        let mut sender = walk.source.first;
        if self.choice == SourceChoice::FirstReplica {
            return sender;
        }
        if let Some(own) = own.filter(|own| walk.source.include(self.source, own)) {
            return own;
        }
        let slot = self.slot(walk, self.source.shape().len());
        let job = slot * self.target_replicas + u64::from(self.target.replica(receiver));
        let replica = job * u64::from(self.source.replicas()) / self.jobs_from(0);
        self.source.move_to_replica(&mut sender, replica as u32);
        let position = self.target.mesh().position(receiver);
        for (coord, copies) in sender.iter_mut().zip(walk.source.copies) {
            *coord += position % copies;
        }
        sender
    }

    /// The row-major number, over the first `dims` dimensions, of the slot where the piece starts.
    pub(crate) fn slot(&self, walk: &Walk<'_>, dims: usize) -> u64 {
        (0..dims).fold(0, |outer, dim| {
            let scaled = u128::from(walk.source.start[dim]) * u128::from(self.slots[dim]);
            outer * self.slots[dim] + (scaled / u128::from(walk.source.shape[dim])) as u64
        })
    }

    /// A job is one slot going to one target replica. This counts them over dimensions `dim..`;
    /// there are never more than target positions, so products with a rank count fit `u64`.
    pub(crate) fn jobs_from(&self, dim: usize) -> u64 {
        self.slots[dim..].iter().product::<u64>() * self.target_replicas
    }

    pub(crate) fn transfer(&self, walk: &Walk<'_>, sender: &Coords, receiver: &Coords) -> Transfer {
        Transfer {
            from: self.source_ranks.at(self.source.mesh().position(sender)),
            to: self.target_ranks.at(self.target.mesh().position(receiver)),
            region: walk.region,
            source: walk.source.window(&walk.region),
            target: walk.target.window(&walk.region),
        }
    }
}
