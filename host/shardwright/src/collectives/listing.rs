//! Printing a schedule one rank at a time, and reading one back.

use std::fmt::Display;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Map, Value};
use shardwright_config_io::input::read_text;
use shardwright_det_pipeline::{
    Job, Listing, LoweredListing, RankListing, ScheduleListing, Unsound,
};
use shardwright_topology::Bytes;

use super::args;
use super::group::Group;
use super::steps::{self, Describe};
use crate::output::{Answer, Output, Streamed, printable};

/// The most steps, transfers and operands that are written out, or leaves in a tree.
pub const MOST_ITEMS: u64 = 30_000_000;
/// The largest file that `--load` reads.
const FILE_LIMIT: Bytes = Bytes(1 << 30);
/// A table of more steps shows one rank.
const MOST_STEPS_OF_ALL_RANKS: usize = 400;
const LONGEST_TREE_IN_A_TABLE: usize = 1000;

pub fn check_leaves(job: &Job<'_>) -> anyhow::Result<()> {
    let leaves = job.leaf_count();
    ensure!(
        leaves <= MOST_ITEMS,
        "a tree of {leaves} leaves is too large to write out; the limit is {MOST_ITEMS}"
    );
    Ok(())
}

/// What is printed besides the steps.
pub struct Findings<'a> {
    pub group: Option<&'a Group>,
    pub verdict: Option<Result<(), Unsound>>,
    /// The rank that the user chose.
    pub only_rank: Option<u32>,
}

/// What `--json` prints: a listing, and what was found out about it.
#[derive(Serialize)]
#[serde(bound = "T: Display, R: Serialize")]
struct Report<'a, T, R> {
    tree: Option<AsText<T>>,
    verified: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    unsound: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<&'a Group>,
    /// The listing without its ranks.
    #[serde(flatten)]
    head: Map<String, Value>,
    ranks: R,
}

struct AsText<T>(T);

impl<T: Display> Serialize for AsText<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl Findings<'_> {
    /// Prints a listing that is in memory.
    pub fn show_whole<S: Serialize + Describe + Clone>(
        &self,
        out: &mut Output,
        mut listing: Listing<S>,
    ) -> anyhow::Result<Answer> {
        let ranks = std::mem::take(&mut listing.ranks);
        let chosen = |listed: &&RankListing<S>| self.only_rank.is_none_or(|r| r == listed.rank);
        self.show(out, listing, ranks.iter().filter(chosen).cloned())
    }

    /// Prints `ranks`, of which `list` writes out one at a time.
    pub fn show_each<S: Serialize + Describe>(
        &self,
        out: &mut Output,
        ranks: Range<u32>,
        list: impl Fn(Range<u32>) -> Listing<S>,
    ) -> anyhow::Result<Answer> {
        let listed = ranks.filter_map(|rank| list(rank..rank + 1).ranks.pop());
        self.show(out, list(0..0), listed)
    }

    fn show<S: Serialize + Describe>(
        &self,
        out: &mut Output,
        head: Listing<S>,
        ranks: impl Iterator<Item = RankListing<S>> + Clone,
    ) -> anyhow::Result<Answer> {
        if let Some(rank) = self.only_rank {
            ensure!(
                ranks.clone().next().is_some(),
                "there is no rank {rank} in a job of {}",
                head.job().shape().ranks()
            );
        }
        let unsound = self.verdict.as_ref().and_then(|found| found.as_ref().err());
        if out.wants_json() {
            let mut fields: Map<String, Value> =
                serde_json::from_value(serde_json::to_value(&head)?)?;
            fields.shift_remove("ranks");
            out.json(&Report {
                tree: head.job().bracketing().map(AsText),
                verified: self.verdict == Some(Ok(())),
                unsound: unsound.map(Unsound::to_string),
                group: self.group,
                head: fields,
                ranks: Streamed(ranks),
            })?;
        } else {
            self.table(out, head, ranks)?;
        }
        Ok(unsound.map_or(Answer::Yes, |_| Answer::No))
    }

    fn table<S: Describe>(
        &self,
        out: &mut Output,
        mut listing: Listing<S>,
        ranks: impl Iterator<Item = RankListing<S>>,
    ) -> std::io::Result<()> {
        let mut rows = 0;
        for listed in ranks {
            rows += listed.stages.iter().map(Vec::len).sum::<usize>();
            listing.ranks.push(listed);
            if rows > MOST_STEPS_OF_ALL_RANKS {
                listing.ranks.truncate(1);
                break;
            }
        }
        let job = listing.job();
        let (dtype, shape) = (job.reduction().dtype(), job.shape());
        writeln!(
            out,
            "{} of {} {dtype} on {}",
            job.collective(),
            job.elements(),
            args::describe(&shape)
        )?;
        if let Some(Group { name, members, .. }) = self.group {
            let name = printable(name);
            writeln!(out, "group: {name}, of the job's ranks [{members}]")?;
        }
        if let Some(tree) = job.bracketing() {
            let mut text = std::io::Cursor::new([0; LONGEST_TREE_IN_A_TABLE]);
            match write!(text, "{tree}") {
                Ok(()) => writeln!(out, "tree: {tree}")?,
                Err(_) => writeln!(out, "tree: too long for a table; --json has it")?,
            }
        }
        writeln!(out, "scratch: {} a rank\n", Bytes(listing.scratch_bytes))?;
        steps::table(out, &listing)?;
        if self.only_rank.is_none() && listing.ranks.len() < shape.ranks() as usize {
            writeln!(
                out,
                "\nThat is one rank of {}; --rank shows another.",
                shape.ranks()
            )?;
        }
        match &self.verdict {
            Some(Err(flaw)) => writeln!(out, "\nunsound: {flaw}"),
            Some(Ok(())) => writeln!(
                out,
                "\nverified: no deadlock, race or bad read, and every element is as promised"
            ),
            None => Ok(()),
        }
    }
}

pub enum Stored {
    Lowered(LoweredListing),
    Shared(ScheduleListing),
}

/// Reads straight into steps: a tree of JSON values would take many times the file's size.
pub fn load(path: &Path) -> anyhow::Result<Stored> {
    #[derive(Deserialize)]
    struct Kind {
        job: Access,
    }
    #[derive(Deserialize)]
    struct Access {
        access: Option<IgnoredAny>,
    }
    let text = read_text(path, FILE_LIMIT)?;
    let stored = serde_json::from_str(&text).and_then(|kind: Kind| match kind.job.access {
        None => serde_json::from_str(&text).map(Stored::Lowered),
        Some(_) => serde_json::from_str(&text).map(Stored::Shared),
    });
    let stored = stored.with_context(|| format!("{} is not a schedule", path.display()))?;
    // A few bytes can promise any number of leaves, and the tree is as long as that number.
    let checked = match &stored {
        Stored::Lowered(listing) => check_leaves(&listing.job()),
        Stored::Shared(listing) => check_leaves(&listing.job()),
    };
    checked.with_context(|| path.display().to_string())?;
    Ok(stored)
}
