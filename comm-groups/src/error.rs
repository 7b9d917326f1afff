//! What can be wrong with a family, a layout or a plan.

use core::fmt;

use shardwright_topology::{MeshError, Rank, error_enum};

use crate::Text;

pub(crate) const MAX_FAMILIES: usize = 64;
pub(crate) const MAX_NAME_BYTES: usize = 48;

error_enum! {
    /// Why some groups are not a [`Family`](crate::Family). Groups are numbered from 0, as listed.
    #[derive(Eq)]
    pub enum FamilyError {
        /// There is no group.
        NoGroups => "no groups are given";
        /// A group has no rank.
        #[non_exhaustive]
        Empty { group: u32 } => "group {group} has no ranks";
        /// A `rank` does not exceed the one `before` it. Order is part of a group's identity, so it is never sorted.
        #[non_exhaustive]
        NotAscending { group: u32, before: Rank, rank: Rank }
            => "group {group} lists rank {rank} after rank {before}, but a group's ranks must ascend";
        /// A rank is past the end of the job.
        #[non_exhaustive]
        OutOfRange { group: u32, rank: u64, world: u32 }
            => "group {group} holds rank {rank}, but the job has {world} ranks";
        /// A rank is in two groups.
        #[non_exhaustive]
        Overlap { rank: Rank, groups: [u32; 2] }
            => "rank {rank} is in both group {} and group {}", groups[0], groups[1];
        /// Strided groups do not add up to the job.
        #[non_exhaustive]
        SizeMismatch { count: u32, size: u32, world: u32 }
            => "{count} groups of {size} do not make the job's {world} ranks";
        /// The number of groups, their size or their stride is 0.
        #[non_exhaustive]
        Zero { what: &'static str } => "the {what} must be at least 1";
        /// No groups of this stride tile the job.
        #[non_exhaustive]
        BadStride { stride: u32, count: u32 }
            => "stride {stride} does not divide the number of groups, {count}, so they cannot tile the job";
        /// There is not one start for each group.
        #[non_exhaustive]
        StartCount { given: usize, count: u32 } => "{given} starts are given for {count} groups";
        /// The mesh lacks an axis, or one is named twice.
        Mesh(error: MeshError) => "{error}";
    }
}

impl From<MeshError> for FamilyError {
    fn from(error: MeshError) -> Self {
        Self::Mesh(error)
    }
}

error_enum! {
    /// Why degrees and an axis order give no meshes, or a name no groups.
    #[derive(Eq)]
    pub enum LayoutError {
        /// An axis is not among those `known` here.
        #[non_exhaustive]
        UnknownAxis { axis: Text<24>, known: &'static str }
            => "there is no axis {axis:?}; use {known}, joined by \"-\"";
        /// A pool of workers has no groups of this name.
        #[non_exhaustive]
        UnknownGroups { name: Text<24> }
            => "there are no groups {name:?}; use tp, dp, pp, ep, etp, a module's name, stage or worker";
        /// The groups of a degree do not tile a stage in the engine's order.
        #[non_exhaustive]
        Untiled { name: &'static str, size: u32, stage: u32 }
            => "{name} is {size}, and this engine cannot lay such groups over a stage of {stage} ranks";
        /// An axis is named twice.
        #[non_exhaustive]
        RepeatedAxis { axis: &'static str } => "axis {axis} is named twice";
        /// The order leaves out an axis that is larger than 1.
        #[non_exhaustive]
        AxisMissing { axis: &'static str, size: u32 }
            => "the axis order leaves out {axis}, whose size is {size}";
        /// A degree or the number of ranks is 0.
        #[non_exhaustive]
        Zero { what: &'static str } => "{what} must be at least 1";
        /// The product of three named degrees does not divide the number of ranks.
        #[non_exhaustive]
        SizeMismatch { world: u32, factors: [(&'static str, u32); 3] }
            => "{} does not divide {world} ranks", Product(factors);
        /// In this order, the dense and the expert mesh put a pipeline's stages on different ranks.
        #[non_exhaustive]
        PipelineMismatch { dense_stride: u32, expert_stride: u32 }
            => "pipeline stages are {dense_stride} ranks apart for dense layers and {expert_stride} for experts; \
                put pp last in the axis order";
        /// The sizes multiply to more ranks than a `u32` counts.
        TooManyRanks => "the mesh has more than {} ranks", u32::MAX;
        /// A shard group does not divide the replicas.
        #[non_exhaustive]
        ShardGroup { shards: u32, replicas: u32 }
            => "the shard group is {shards}, which does not divide the {replicas} replicas";
        /// In this order, another axis lies between `cp` and `dp`, and a shard group would end inside a
        /// `run` of the faster.
        #[non_exhaustive]
        ShardGroupAcrossAxes { shards: u32, run: u32 }
            => "this axis order puts replicas in runs of {run}, and a shard group of {shards} neither divides \
                those nor is a multiple of them; put cp and dp side by side";
    }
}

error_enum! {
    /// Why a [`Plan`](crate::Plan) refuses a request or a look-up. The plan is unchanged.
    #[derive(Eq)]
    #[allow(clippy::large_enum_variant, reason = "there is no heap to put the names on")]
    pub enum PlanError {
        /// The name stands for other groups. The first `group` that differs holds `held` at `position`,
        /// where the request has `requested`; `None` is past the end.
        #[non_exhaustive]
        NameTaken { name: Text<48>, group: u32, position: u32, held: Option<Rank>, requested: Option<Rank> }
            => "{name:?} names other groups already: its group {group} has {} at position {position}, \
                where the request has {}", Member(held), Member(requested);
        /// The name stands for the same groups with other options.
        #[non_exhaustive]
        OptionsDiffer { name: Text<48> } => "{name:?} names these groups already, with other options";
        /// A name is empty, too long or has a control character.
        #[non_exhaustive]
        BadName { name: Text<48> }
            => "{name:?} is no name: use 1 to {MAX_NAME_BYTES} bytes and no control character";
        /// No family has this name.
        #[non_exhaustive]
        UnknownName { name: Text<48>, known: Text<256> }
            => "no groups are named {name:?}; the plan has {known}";
        /// The rank is in no group of this name, alone in it, or in one that the back end does not serve.
        #[non_exhaustive]
        NoCommunicator { name: Text<48>, rank: Rank } => "rank {rank} has no communicator for {name:?}";
        /// The plan holds [`Plan::MAX_FAMILIES`](crate::Plan::MAX_FAMILIES) already.
        Full => "a plan holds at most {MAX_FAMILIES} names";
        /// The number of ranks, a buffer size or a degree is 0.
        #[non_exhaustive]
        Zero { what: &'static str } => "{what} must be at least 1";
        /// There is no such platform.
        #[non_exhaustive]
        UnknownPlatform { name: Text<48> } => "there is no platform {name:?}; use A2, A3 or 950";
        /// There is no such expansion mode.
        #[non_exhaustive]
        UnknownMode { code: u32 } => "there is no expansion mode {code}; they are 0 to 7";
        /// The groups do not fit the job.
        Family(error: FamilyError) => "{error}";
    }
}

/// Shown as `tp 2 × cp 1 × pp 3 = 6`.
struct Product([(&'static str, u32); 3]);

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [(a, x), (b, y), (c, z)] = self.0.map(|(name, degree)| (name, u128::from(degree)));
        write!(f, "{a} {x} × {b} {y} × {c} {z} = {}", x * y * z)
    }
}

/// Shown as `rank 3` or `no rank`.
struct Member(Option<Rank>);

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(rank) => write!(f, "rank {rank}"),
            None => f.write_str("no rank"),
        }
    }
}

impl From<FamilyError> for PlanError {
    fn from(error: FamilyError) -> Self {
        Self::Family(error)
    }
}
