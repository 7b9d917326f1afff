//! A schedule that is written out one rank at a time, and reading one back.

use std::fmt::Display;
use std::path::Path;

use serde::de::IgnoredAny;
use serde::ser::{Error as _, SerializeMap};
use serde::{Deserialize, Serialize, Serializer};
use shardwright_config_io::input::read_text;
use shardwright_det_pipeline::fused;
use shardwright_det_pipeline::lowered::{self, Transfer};
use shardwright_det_pipeline::schedule::{Operand, Step};
use shardwright_det_pipeline::{
    FusedListing, Job, Listing, LoweredListing, RankListing, ScheduleListing, Unsound,
};
use shardwright_topology::Bytes;

use crate::{Error, PlacedGroup, Streamed};

/// The most steps, transfers and operands that are written out, or leaves in a tree.
pub(crate) const MOST_ITEMS: u64 = 30_000_000;
/// The largest file that `--load` reads.
const FILE_LIMIT: Bytes = Bytes(1 << 30);

/// What [`schedule`](crate::schedule) answers.
#[non_exhaustive]
pub struct ScheduleReport {
    /// The group of a saved layout that the collective runs over.
    pub group: Option<PlacedGroup>,
    /// What the proof found, if one was asked for.
    pub verdict: Option<Result<(), Unsound>>,
    /// The steps.
    pub steps: Steps,
}

/// The steps of a schedule, by how ranks reach each other's data.
pub enum Steps {
    /// With sends and receives.
    Lowered(Listed<lowered::Step<Vec<Transfer>>>),
    /// The same, with each tree as one step.
    Fused(Listed<fused::Step<Vec<Transfer>, Vec<Operand>>>),
    /// With shared memory inside a server.
    Shared(Listed<Step<Vec<Operand>>>),
}

/// The steps of some ranks. They may be too many to hold, so each rank's are made when asked for.
pub struct Listed<S> {
    /// The job and its scratch, as a listing of no ranks.
    pub head: Listing<S>,
    nth: Box<dyn Fn(u32) -> Option<RankListing<S>> + Send + Sync>,
}

impl<S> Listed<S> {
    pub(crate) fn new(
        head: Listing<S>,
        nth: impl Fn(u32) -> Option<RankListing<S>> + Send + Sync + 'static,
    ) -> Self {
        let nth = Box::new(nth);
        Self { head, nth }
    }

    /// Each rank's steps.
    pub fn ranks(&self) -> impl Iterator<Item = RankListing<S>> + Clone {
        (0..).map_while(&self.nth)
    }
}

impl<S: Clone + Send + Sync + 'static> Listed<S> {
    /// The ranks of a listing that is in memory, or only one of them.
    pub(crate) fn whole(mut listing: Listing<S>, only_rank: Option<u32>) -> Result<Self, Error> {
        let mut ranks = std::mem::take(&mut listing.ranks);
        if let Some(rank) = only_rank {
            ranks.retain(|listed| listed.rank == rank);
            ensure!(
                !ranks.is_empty(),
                "there is no rank {rank} in a job of {}",
                listing.job().shape().ranks()
            );
        }
        Ok(Self::new(listing, move |place| {
            ranks.get(place as usize).cloned()
        }))
    }
}

/// Text that is written as it is made.
struct AsText<T>(T);

impl<T: Display> Serialize for AsText<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl Serialize for ScheduleReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.steps {
            Steps::Lowered(listed) => self.serialize_with(listed, serializer),
            Steps::Fused(listed) => self.serialize_with(listed, serializer),
            Steps::Shared(listed) => self.serialize_with(listed, serializer),
        }
    }
}

impl ScheduleReport {
    /// What was found out, and then the keys of a listing, so that `--load` reads it back.
    fn serialize_with<S: Serializer>(
        &self,
        listed: &Listed<impl Serialize>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let mut keys = serializer.serialize_map(None)?;
        keys.serialize_entry("tree", &listed.head.job().bracketing().map(AsText))?;
        keys.serialize_entry("verified", &(self.verdict == Some(Ok(()))))?;
        if let Some(Err(flaw)) = &self.verdict {
            keys.serialize_entry("unsound", &AsText(flaw))?;
        }
        if let Some(group) = &self.group {
            keys.serialize_entry("group", group)?;
        }
        let head = serde_json::to_value(&listed.head).map_err(S::Error::custom)?;
        for (key, value) in head
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| *key != "ranks")
        {
            keys.serialize_entry(key, value)?;
        }
        keys.serialize_entry("ranks", &Streamed(listed.ranks()))?;
        keys.end()
    }
}

pub(crate) fn check_leaves(job: &Job<'_>) -> Result<(), Error> {
    let leaves = job.leaf_count();
    ensure!(
        leaves <= MOST_ITEMS,
        "a tree of {leaves} leaves is too large to write out; the limit is {MOST_ITEMS}"
    );
    Ok(())
}

/// The steps of every rank, in memory.
pub(crate) enum Whole {
    Lowered(LoweredListing),
    Fused(FusedListing),
    Shared(ScheduleListing),
}

/// Reads straight into steps: a tree of JSON values would take many times the file's size.
pub(crate) fn load(path: &Path) -> Result<Whole, Error> {
    #[derive(Deserialize)]
    struct Kind {
        job: Access,
    }
    #[derive(Deserialize)]
    struct Access {
        access: Option<IgnoredAny>,
        #[serde(default)]
        fused: bool,
    }
    let text = read_text(path, FILE_LIMIT)?;
    let stored = serde_json::from_str(&text).and_then(|kind: Kind| match kind.job.access {
        None if kind.job.fused => serde_json::from_str(&text).map(Whole::Fused),
        None => serde_json::from_str(&text).map(Whole::Lowered),
        Some(_) => serde_json::from_str(&text).map(Whole::Shared),
    });
    let stored = stored.map_err(|error| {
        Error::Invalid(format!("{} is not a schedule: {error}", path.display()))
    })?;
    // A few bytes can promise any number of leaves, and the tree is as long as that number.
    let checked = match &stored {
        Whole::Lowered(listing) => check_leaves(&listing.job()),
        Whole::Fused(listing) => check_leaves(&listing.job()),
        Whole::Shared(listing) => check_leaves(&listing.job()),
    };
    checked.map_err(|error| Error::Invalid(format!("{}: {error}", path.display())))?;
    Ok(stored)
}
