//! The verifier: runs a listing on symbols instead of numbers.
//!
//! It shares no arithmetic with the planner. The planner builds trees from the leaves up, with bit
//! tricks; this checks each addition against the promised tree from the root down.

mod fused;
mod lockstep;
mod memory;
mod messages;
mod programs;
mod races;
mod shared;

use core::fmt;
use core::ops::Range;

use crate::lowered::Transfer;
use crate::{Listing, Region};

/// A step in a listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Position {
    /// Whose step it is.
    pub rank: u32,
    /// The stage, from 0.
    pub stage: usize,
    /// The step within that stage, from 0.
    pub step: usize,
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, stage, step } = self;
        write!(f, "rank {rank}, stage {stage}, step {step}")
    }
}

/// The first fault that the verifier found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unsound {
    /// The step at fault. For a wrong result, it is the step that wrote it, or else one past the
    /// rank's last stage.
    pub at: Position,
    /// The region at fault, if the step has one.
    pub region: Option<Region>,
    /// What is wrong.
    pub flaw: Flaw,
}

/// A way in which a schedule can be unsound.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's line names its fields")]
pub enum Flaw {
    /// A region reaches past the `size` in bytes of its buffer.
    #[non_exhaustive]
    OutOfBounds { size: u64 },
    /// A region is read before anything of its type is written there.
    Uninitialised,
    /// Nothing orders the step and the one it races `with`, and one of them writes the region.
    #[non_exhaustive]
    Race { with: Position },
    /// A transfer waits for ever for `peer`.
    #[non_exhaustive]
    Deadlock { peer: u32 },
    /// The two ends of a message with `peer` differ; `other` is its end.
    #[non_exhaustive]
    Unmatched { peer: u32, other: Region },
    /// The sums of the leaves `left` and `right` are added, and are not siblings in the tree.
    #[non_exhaustive]
    Regrouped { left: Range<u64>, right: Range<u64> },
    /// Element `found` of the buffer is where element `expected` belongs.
    #[non_exhaustive]
    Misplaced { found: u64, expected: u64 },
    /// What should be the result is an unfinished sum of these `leaves`.
    #[non_exhaustive]
    Incomplete { leaves: Range<u64> },
    /// The step breaks a `rule` of its form.
    #[non_exhaustive]
    Malformed { rule: &'static str },
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfBounds { size } => write!(f, "it reaches past the buffer's {size} bytes"),
            Self::Uninitialised => f.write_str("nothing of that type was written there"),
            Self::Race { with } => write!(f, "it races with {with}"),
            Self::Deadlock { peer } => write!(f, "it waits for ever for rank {peer}"),
            Self::Unmatched { peer, other } => write!(f, "its other end on rank {peer} is {other}"),
            Self::Regrouped { left, right } => write!(
                f,
                "it adds leaves {left:?} to leaves {right:?}, which the promised tree does not"
            ),
            Self::Misplaced { found, expected } => {
                write!(
                    f,
                    "it has element {found} in the place of element {expected}"
                )
            }
            Self::Incomplete { leaves } => {
                write!(f, "it has an unfinished sum of leaves {leaves:?}")
            }
            Self::Malformed { rule } => write!(f, "it breaks the rule that {rule}"),
        }
    }
}

impl fmt::Display for Unsound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.region {
            Some(region) => write!(f, "{}, {region}: {}", self.at, self.flaw),
            None => write!(f, "{}: {}", self.at, self.flaw),
        }
    }
}

impl core::error::Error for Unsound {}

impl Position {
    fn blame(self, region: impl Into<Option<Region>>, flaw: Flaw) -> Unsound {
        Unsound {
            at: self,
            region: region.into(),
            flaw,
        }
    }

    fn require(
        self,
        holds: bool,
        region: impl Into<Option<Region>>,
        rule: &'static str,
    ) -> Result<(), Unsound> {
        if holds {
            Ok(())
        } else {
            Err(self.breaks(region, rule))
        }
    }

    fn breaks(self, region: impl Into<Option<Region>>, rule: &'static str) -> Unsound {
        self.blame(region, Flaw::Malformed { rule })
    }
}

/// Fails on the earliest of the transfers that are `stuck`, if there is any.
fn first_deadlock(stuck: impl Iterator<Item = (Position, Transfer)>) -> Result<(), Unsound> {
    match stuck.min_by_key(|(at, _)| at.stage) {
        Some((at, Transfer { peer, region, .. })) => Err(at.blame(region, Flaw::Deadlock { peer })),
        None => Ok(()),
    }
}

impl<S> Listing<S> {
    /// The steps of a rank in a stage, with their positions.
    fn steps(&self, rank: u32, stage: usize) -> impl Iterator<Item = (Position, &S)> + Clone {
        let steps = self.ranks[rank as usize]
            .stages
            .get(stage)
            .into_iter()
            .flatten();
        steps
            .enumerate()
            .map(move |(step, what)| (Position { rank, stage, step }, what))
    }

    fn all_steps(&self, rank: u32) -> impl Iterator<Item = (Position, &S)> {
        let stages = 0..self.ranks[rank as usize].stages.len();
        stages.flat_map(move |stage| self.steps(rank, stage))
    }

    /// The most stages of any rank, once it is known that all ranks are there.
    fn checked_stage_count(&self, ranks: u32) -> Result<usize, Unsound> {
        let listed = (0..ranks)
            .zip(&self.ranks)
            .take_while(|(rank, listed)| listed.rank == *rank);
        let rank = listed.count() as u32;
        let complete = rank == ranks && self.ranks.len() == ranks as usize;
        Position {
            rank,
            stage: 0,
            step: 0,
        }
        .require(complete, None, "every rank is listed once, in order")?;
        let stages = self.ranks.iter().map(|rank| rank.stages.len());
        Ok(stages.max().unwrap_or(0))
    }
}
