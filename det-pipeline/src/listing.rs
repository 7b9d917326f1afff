//! A whole job's steps written out, to store, change, verify or time.

use alloc::vec::Vec;
use core::ops::Range;

use crate::algorithm::{Algorithm, Medium};
use crate::fused;
use crate::lowered::{self, Action, Transfer};
use crate::schedule::{self, Operand};
use crate::{
    Access, Collective, Error, Job, Lowered, Order, Partition, Reduction, Schedule, Shape,
};

/// The steps of a [`Schedule`], written out.
pub type ScheduleListing = Listing<schedule::Step<Vec<Operand>>>;

/// The steps of a [`Lowered`] schedule, written out.
pub type LoweredListing = Listing<lowered::Step<Vec<Transfer>>>;

/// The [fused] steps of a [`Lowered`] schedule, written out.
pub type FusedListing = Listing<fused::Step<Vec<Transfer>, Vec<Operand>>>;

/// What a job promises, and steps of type `S` that claim to achieve it.
///
/// The steps are open to change, so that the verifier can judge a schedule of your own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Listing<S> {
    version: Version,
    pub(crate) job: StoredJob,
    /// The scratch of each rank.
    pub scratch_bytes: u64,
    /// The steps of each rank, in rank order.
    pub ranks: Vec<RankListing<S>>,
}

/// The steps of one rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct RankListing<S> {
    /// The rank.
    pub rank: u32,
    /// Its stages, each a list of steps.
    pub stages: Vec<Vec<S>>,
}

/// The version of the stored form, which is 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(into = "u64", try_from = "u64"))]
struct Version;

impl From<Version> for u64 {
    fn from(_: Version) -> Self {
        1
    }
}

impl TryFrom<u64> for Version {
    type Error = alloc::string::String;

    fn try_from(found: u64) -> Result<Self, Self::Error> {
        match found {
            1 => Ok(Self),
            _ => Err(alloc::format!(
                "the schedule has version {found}, and only version 1 is known"
            )),
        }
    }
}

/// The part of a job that decides its result. Only a valid one can be built or read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(remote = "Self", deny_unknown_fields))]
pub(crate) struct StoredJob {
    collective: Collective,
    reduction: Reduction,
    order: Order,
    elements: u64,
    in_place: bool,
    server_ends: Vec<u64>,
    count_ends: Option<Vec<u64>>,
    leaf_ends: Option<Vec<u64>>,
    /// `None` for message passing.
    pub access: Option<Access>,
    /// Whether the steps of message passing are the fused ones. Only their files have the key.
    #[cfg_attr(
        feature = "serde",
        serde(default, skip_serializing_if = "core::ops::Not::not")
    )]
    fused: bool,
}

#[cfg(feature = "serde")]
impl serde::Serialize for StoredJob {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for StoredJob {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::Error as _;
        let stored = Self::deserialize(deserializer)?;
        let job = stored.checked_job().map_err(D::Error::custom)?;
        if job.counts.map(|counts| counts.total())
            != job.collective.has_counts().then_some(job.elements)
        {
            return Err(D::Error::custom(
                "count_ends do not fit the collective and its elements",
            ));
        }
        Ok(stored)
    }
}

impl StoredJob {
    fn new(job: &Job<'_>, medium: Medium) -> Self {
        Self {
            collective: job.collective,
            reduction: job.reduction,
            order: job.order,
            elements: job.elements,
            in_place: job.in_place,
            server_ends: job.shape.0.ends().collect(),
            count_ends: job.counts.map(|counts| counts.ends().collect()),
            leaf_ends: job.leaves.map(|leaves| leaves.ends().collect()),
            access: match medium {
                Medium::Memory(access) => Some(access),
                Medium::Messages => None,
            },
            fused: false,
        }
    }

    fn checked_job(&self) -> Result<Job<'_>, Error> {
        let shape = Shape::from_ends(&self.server_ends)?;
        let counts = self.count_ends.as_deref().map(Partition::from_ends);
        let leaves = self.leaf_ends.as_deref().map(Partition::from_ends);
        let whole = Partition::whole(self.elements);
        let job = Job {
            reduction: self.reduction,
            counts: counts.transpose()?,
            leaves: leaves.transpose()?,
            order: self.order,
            in_place: self.in_place,
            ..Job::new(self.collective, shape, self.reduction, whole)
        };
        job.check().map(|()| job)
    }
}

impl<S> Listing<S> {
    fn new<I: Iterator<Item = S>>(
        algorithm: &Algorithm<'_>,
        ranks: Range<u32>,
        steps: impl Fn(u32, u64) -> I,
    ) -> Self {
        let ranks =
            (ranks.start..ranks.end.min(algorithm.job.shape.ranks())).map(|rank| RankListing {
                rank,
                stages: (0..algorithm.stage_count)
                    .map(|stage| steps(rank, stage).collect())
                    .collect(),
            });
        Self {
            version: Version,
            job: StoredJob::new(&algorithm.job, algorithm.medium),
            scratch_bytes: algorithm.scratch_bytes,
            ranks: ranks.collect(),
        }
    }

    /// The stages of each rank in turn, for a checked `job` whose ranks pass messages.
    pub(crate) fn of_messages(
        job: &Job<'_>,
        scratch_bytes: u64,
        ranks: impl Iterator<Item = Vec<Vec<S>>>,
    ) -> Self {
        let listed = |(rank, stages)| RankListing { rank, stages };
        Self {
            version: Version,
            job: StoredJob::new(job, Medium::Messages),
            scratch_bytes,
            ranks: (0..).zip(ranks).map(listed).collect(),
        }
    }

    /// The same job with other steps, which `f` makes from a rank, the number of a stage and its steps.
    pub(crate) fn map_stages<T>(&self, f: impl Fn(u32, usize, &[S]) -> Vec<T>) -> Listing<T> {
        let map_rank = |&RankListing { rank, ref stages }: &RankListing<S>| RankListing {
            rank,
            stages: stages
                .iter()
                .enumerate()
                .map(|(stage, steps)| f(rank, stage, steps))
                .collect(),
        };
        Listing {
            version: Version,
            job: self.job.clone(),
            scratch_bytes: self.scratch_bytes,
            ranks: self.ranks.iter().map(map_rank).collect(),
        }
    }

    /// The job that the steps are for, without the settings that only shaped them.
    #[allow(
        clippy::missing_panics_doc,
        reason = "the job is checked when it is built or read"
    )]
    pub fn job(&self) -> Job<'_> {
        self.job.checked_job().expect("a checked job")
    }
}

impl Schedule<'_> {
    /// Every step of every rank. The memory grows with the square of the number of ranks.
    pub fn list(&self) -> ScheduleListing {
        self.list_ranks(0..u32::MAX)
    }

    /// Every step of those `ranks` that exist. Only a listing of all ranks can be verified.
    pub fn list_ranks(&self, ranks: Range<u32>) -> ScheduleListing {
        Listing::new(&self.0, ranks, |rank, stage| {
            let steps = self
                .rank(rank)
                .into_iter()
                .flat_map(move |rank| rank.stage(stage));
            steps.map(|step| step.map_operands(Iterator::collect))
        })
    }
}

impl Lowered<'_> {
    /// Every step of every rank. The memory grows with the square of the number of ranks.
    pub fn list(&self) -> LoweredListing {
        self.list_ranks(0..u32::MAX)
    }

    /// Every step of those `ranks` that exist. Only a listing of all ranks can be verified.
    pub fn list_ranks(&self, ranks: Range<u32>) -> LoweredListing {
        Listing::new(&self.0, ranks, |rank, stage| self.listed_stage(rank, stage))
    }

    /// Every [fused] step of those `ranks` that exist, for trees of up to `most_operands`.
    pub fn list_fused(&self, ranks: Range<u32>, most_operands: usize) -> FusedListing {
        let mut listing = Listing::new(&self.0, ranks, |rank, stage| {
            let ranks = self.rank(rank).into_iter();
            let steps = ranks.flat_map(move |rank| rank.fused_stage(stage, most_operands));
            steps.map(|step| match step {
                fused::Step::Exchange(batch) => fused::Step::Exchange(batch.transfers().collect()),
                fused::Step::Copy { source, target } => fused::Step::Copy { source, target },
                fused::Step::Reduce {
                    target,
                    operands,
                    finish,
                } => fused::Step::Reduce {
                    target,
                    operands: operands.collect(),
                    finish,
                },
            })
        });
        listing.job.fused = true;
        listing
    }

    /// Whether no rank sends anything in `stage`.
    pub(crate) fn is_local(&self, stage: u64) -> bool {
        self.0.rounds(&self.0.stage(stage)) == 0
    }

    /// The steps of `rank` in `stage`, with their transfers written out.
    pub(crate) fn listed_stage(
        &self,
        rank: u32,
        stage: u64,
    ) -> impl Iterator<Item = lowered::Step<Vec<Transfer>>> {
        let steps = self
            .rank(rank)
            .into_iter()
            .flat_map(move |rank| rank.stage(stage));
        steps.map(|step| step.map_batch(|batch| batch.transfers().collect()))
    }
}

impl<O> schedule::Step<O> {
    /// The same step with its operands in another container.
    fn map_operands<T>(self, f: impl FnOnce(O) -> T) -> schedule::Step<T> {
        use schedule::Step;
        match self {
            Self::Reduce {
                target,
                operands,
                finish,
                publish,
            } => Step::Reduce {
                target,
                operands: f(operands),
                finish,
                publish,
            },
            Self::Copy {
                from,
                source,
                target,
            } => Step::Copy {
                from,
                source,
                target,
            },
            Self::Send { to, source } => Step::Send { to, source },
            Self::Receive {
                from,
                source,
                target,
            } => Step::Receive {
                from,
                source,
                target,
            },
        }
    }
}

impl<B> lowered::Step<B> {
    /// The same step with its transfers in another container.
    pub(crate) fn map_batch<T>(self, f: impl FnOnce(B) -> T) -> lowered::Step<T> {
        let action = match self.action {
            Action::Exchange(batch) => Action::Exchange(f(batch)),
            Action::Copy { source, target } => Action::Copy { source, target },
            Action::Combine { source, target } => Action::Combine { source, target },
            Action::Convert { source, target } => Action::Convert { source, target },
            Action::Finish {
                source,
                target,
                divisor,
            } => Action::Finish {
                source,
                target,
                divisor,
            },
        };
        lowered::Step {
            stream: self.stream,
            after: self.after,
            action,
        }
    }
}
