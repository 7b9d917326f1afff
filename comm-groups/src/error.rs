//! What can be wrong with a family, a layout or a plan.

use core::fmt;

use shardwright_topology::{MeshError, Rank};

use crate::{Fingerprint, Plan, Text};

/// Why some groups are not a [`Family`](crate::Family). Groups are numbered from 0, as listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
pub enum FamilyError {
    /// There is no group, or one has no rank.
    #[non_exhaustive]
    Empty { group: Option<u32> },
    /// A `rank` does not exceed the one `before` it. Order is part of a group's identity, so it is never sorted.
    #[non_exhaustive]
    NotAscending {
        group: u32,
        before: Rank,
        rank: Rank,
    },
    /// A rank is past the end of the job.
    #[non_exhaustive]
    OutOfRange { group: u32, rank: u64, world: u32 },
    /// A rank is in two groups.
    #[non_exhaustive]
    Overlap { rank: Rank, groups: [u32; 2] },
    /// Strided groups do not add up to the job.
    #[non_exhaustive]
    SizeMismatch { count: u32, size: u32, world: u32 },
    /// The number of groups, their size or their stride is 0.
    #[non_exhaustive]
    Zero { what: &'static str },
    /// No groups of this stride tile the job.
    #[non_exhaustive]
    BadStride { stride: u32, count: u32 },
    /// There is not one start for each group.
    #[non_exhaustive]
    StartCount { given: usize, count: u32 },
    /// The mesh lacks an axis, or one is named twice.
    Mesh(MeshError),
}

impl fmt::Display for FamilyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Empty { group: None } => f.write_str("no groups are given"),
            Self::Empty { group: Some(group) } => write!(f, "group {group} has no ranks"),
            Self::NotAscending {
                group,
                before,
                rank,
            } => write!(
                f,
                "group {group} lists rank {rank} after rank {before}, but a group's ranks must ascend"
            ),
            Self::OutOfRange { group, rank, world } => {
                write!(
                    f,
                    "group {group} holds rank {rank}, but the job has {world} ranks"
                )
            }
            Self::Overlap {
                rank,
                groups: [a, b],
            } => write!(f, "rank {rank} is in both group {a} and group {b}"),
            Self::SizeMismatch { count, size, world } => {
                write!(
                    f,
                    "{count} groups of {size} do not make the job's {world} ranks"
                )
            }
            Self::Zero { what } => write!(f, "the {what} must be at least 1"),
            Self::BadStride { stride, count } => write!(
                f,
                "stride {stride} does not divide the number of groups, {count}, so they cannot tile the job"
            ),
            Self::StartCount { given, count } => {
                write!(f, "{given} starts are given for {count} groups")
            }
            Self::Mesh(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for FamilyError {}

impl From<MeshError> for FamilyError {
    fn from(error: MeshError) -> Self {
        Self::Mesh(error)
    }
}

/// Why degrees and an axis order give no meshes, or a name no groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
pub enum LayoutError {
    /// An axis is not among those `known` here.
    #[non_exhaustive]
    UnknownAxis { axis: Text<24>, known: &'static str },
    /// An axis is named twice.
    #[non_exhaustive]
    RepeatedAxis { axis: &'static str },
    /// The order leaves out an axis that is larger than 1.
    #[non_exhaustive]
    AxisMissing { axis: &'static str, size: u32 },
    /// A degree or the number of ranks is 0.
    #[non_exhaustive]
    Zero { what: &'static str },
    /// The product of three named degrees does not divide the number of ranks.
    #[non_exhaustive]
    SizeMismatch {
        world: u32,
        factors: [(&'static str, u32); 3],
    },
    /// In this order, the dense and the expert mesh put a pipeline's stages on different ranks.
    #[non_exhaustive]
    PipelineMismatch {
        dense_stride: u32,
        expert_stride: u32,
    },
    /// The sizes multiply to more ranks than a `u32` counts.
    TooManyRanks,
    /// A shard group does not divide the replicas.
    #[non_exhaustive]
    ShardGroup { shards: u32, replicas: u32 },
    /// In this order, another axis lies between `cp` and `dp`, and a shard group would end inside a `run` of the faster.
    #[non_exhaustive]
    ShardGroupAcrossAxes { shards: u32, run: u32 },
}

impl fmt::Display for LayoutError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::UnknownAxis { axis, known } => {
                write!(f, "there is no axis {axis:?}; use {known}, joined by \"-\"")
            }
            Self::RepeatedAxis { axis } => write!(f, "axis {axis} is named twice"),
            Self::AxisMissing { axis, size } => {
                write!(f, "the axis order leaves out {axis}, whose size is {size}")
            }
            Self::Zero { what } => write!(f, "{what} must be at least 1"),
            Self::SizeMismatch {
                world,
                factors: [(a, x), (b, y), (c, z)],
            } => write!(
                f,
                "{a} {x} × {b} {y} × {c} {z} = {} does not divide {world} ranks",
                u128::from(x) * u128::from(y) * u128::from(z)
            ),
            Self::PipelineMismatch {
                dense_stride,
                expert_stride,
            } => write!(
                f,
                "pipeline stages are {dense_stride} ranks apart for dense layers and {expert_stride} for experts; \
                 put pp last in the axis order"
            ),
            Self::TooManyRanks => write!(f, "the mesh has more than {} ranks", u32::MAX),
            Self::ShardGroup { shards, replicas } => write!(
                f,
                "the shard group is {shards}, which does not divide the {replicas} replicas"
            ),
            Self::ShardGroupAcrossAxes { shards, run } => write!(
                f,
                "this axis order puts replicas in runs of {run}, and a shard group of {shards} neither divides those nor \
                 is a multiple of them; put cp and dp side by side"
            ),
        }
    }
}

impl core::error::Error for LayoutError {}

/// Why a [`Plan`] refuses a request or a look-up. The plan is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
#[allow(
    clippy::large_enum_variant,
    reason = "there is no heap to put the names on"
)]
pub enum PlanError {
    /// The name stands for other groups. The first `group` that differs holds `held` at `position`, where the request
    /// has `requested`; `None` is past the end.
    #[non_exhaustive]
    NameTaken {
        name: Text<48>,
        group: u32,
        position: u32,
        held: Option<Rank>,
        requested: Option<Rank>,
    },
    /// The name stands for the same groups with other options.
    #[non_exhaustive]
    OptionsDiffer { name: Text<48> },
    /// A name is empty, too long or has a control character.
    #[non_exhaustive]
    BadName { name: Text<48> },
    /// No family has this name.
    #[non_exhaustive]
    UnknownName { name: Text<48>, known: Text<256> },
    /// The rank is in no group of this name, alone in it, or in one that the back end does not serve.
    #[non_exhaustive]
    NoCommunicator { name: Text<48>, rank: Rank },
    /// The plan holds [`Plan::MAX_FAMILIES`] already.
    Full,
    /// The number of ranks, a buffer size or a degree is 0.
    #[non_exhaustive]
    Zero { what: &'static str },
    /// There is no such platform.
    #[non_exhaustive]
    UnknownPlatform { name: Text<48> },
    /// There is no such expansion mode.
    #[non_exhaustive]
    UnknownMode { code: u32 },
    /// The groups do not fit the job.
    Family(FamilyError),
}

impl fmt::Display for PlanError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        struct Member(Option<Rank>);
        impl fmt::Display for Member {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    Some(rank) => write!(f, "rank {rank}"),
                    None => f.write_str("no rank"),
                }
            }
        }
        match *self {
            Self::NameTaken {
                name,
                group,
                position,
                held,
                requested,
            } => write!(
                f,
                "{name:?} names other groups already: its group {group} has {} at position {position}, where the request has {}",
                Member(held),
                Member(requested)
            ),
            Self::OptionsDiffer { name } => {
                write!(f, "{name:?} names these groups already, with other options")
            }
            Self::BadName { name } => write!(
                f,
                "{name:?} is no name: use 1 to {} bytes and no control character",
                Plan::MAX_NAME_BYTES
            ),
            Self::UnknownName { name, known } => {
                write!(f, "no groups are named {name:?}; the plan has {known}")
            }
            Self::NoCommunicator { name, rank } => {
                write!(f, "rank {rank} has no communicator for {name:?}")
            }
            Self::Full => write!(f, "a plan holds at most {} names", Plan::MAX_FAMILIES),
            Self::Zero { what } => write!(f, "{what} must be at least 1"),
            Self::UnknownPlatform { name } => {
                write!(f, "there is no platform {name:?}; use A2, A3 or 950")
            }
            Self::UnknownMode { code } => {
                write!(f, "there is no expansion mode {code}; they are 0 to 7")
            }
            Self::Family(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for PlanError {}

impl From<FamilyError> for PlanError {
    fn from(error: FamilyError) -> Self {
        Self::Family(error)
    }
}

/// Why [`Plan::realize`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
pub enum RealizeError<E> {
    /// Another `rank` has another plan. Every rank gets this error, and nothing was created.
    #[non_exhaustive]
    PlansDiffer {
        rank: Rank,
        theirs: Fingerprint,
        ours: Fingerprint,
    },
    /// The plan is for another number of ranks than the job has.
    #[non_exhaustive]
    WorldMismatch { planned: u32, running: u32 },
    /// The back end failed.
    Backend(E),
}

impl<E: fmt::Display> fmt::Display for RealizeError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PlansDiffer { rank, theirs, ours } => write!(
                f,
                "ranks disagree about their groups: the plan is {ours} here and {theirs} on rank {rank}"
            ),
            Self::WorldMismatch { planned, running } => {
                write!(
                    f,
                    "the groups are planned for {planned} ranks, but the job has {running}"
                )
            }
            Self::Backend(error) => error.fmt(f),
        }
    }
}

impl<E: core::error::Error> core::error::Error for RealizeError<E> {
    fn source(&self) -> Option<&(dyn core::error::Error + 'static)> {
        match self {
            Self::Backend(error) => error.source(),
            _ => None,
        }
    }
}
