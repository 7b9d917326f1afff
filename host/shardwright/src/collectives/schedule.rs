//! `schedule`: the steps of a collective as a table, as JSON, proven or as a trace.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use shardwright_config_io::ClusterConfig;
use shardwright_config_io::input::{parse_count, parse_size, read_json};
use shardwright_det_pipeline::{
    Access, DType, Form, Job, Listing, LoweredListing, Partition, ScheduleListing, Unsound,
};
use shardwright_topology::Bytes;

use super::args::{self, ReduceArgs, ShapeArgs};
use super::steps::{self, Describe};
use super::trace;
use crate::output::{Answer, Output};
use crate::planning::layout_args::one_of;

/// The most steps, transfers and operands that are written out at once: about 2 GB.
const MOST_ITEMS: u64 = 30_000_000;
/// A table of more steps shows one rank.
const MOST_STEPS_OF_ALL_RANKS: usize = 400;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Collective {
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Transport {
    /// Sends and receives, as on HCCL
    Messages,
    /// Ranks of a server reach all of each other's memory
    Shared,
    /// Ranks of a server read only each other's scratch
    Staged,
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(required_unless_present = "load")]
    collective: Option<Collective>,
    #[command(flatten)]
    shape: ShapeArgs,
    /// The length of the whole buffer, which a reduce-scatter or all-gather splits evenly
    #[arg(long, value_name = "N", value_parser = parse_size, required_unless_present = "load")]
    elements: Option<u64>,
    /// The type of the elements
    #[arg(long, default_value = "f32", value_parser = args::dtype())]
    dtype: DType,
    #[command(flatten)]
    reduce: ReduceArgs,
    /// Show only this rank, which also works for very large jobs
    #[arg(long, value_name = "R", value_parser = parse_count)]
    rank: Option<u32>,
    /// Prove that the steps of all ranks are sound and give the promised tree
    #[arg(long)]
    verify: bool,
    /// Write a timeline that Perfetto opens, with one lane for each stream
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The preset or TOML file whose links time the trace
    #[arg(long, value_name = "CLUSTER", default_value = "ascend-a2")]
    cluster: PathBuf,
    /// How ranks reach each other's data
    #[arg(long, value_enum, default_value = "messages")]
    transport: Transport,
    /// The arrangement of stages; by default it follows the size
    #[arg(long, value_parser = one_of(Form::ALL, Form::name))]
    form: Option<Form>,
    /// Deal this many leaves to the ranks, instead of one each
    #[arg(long, value_name = "N", value_parser = parse_size, conflicts_with = "in_place")]
    leaves: Option<u64>,
    /// One buffer for input and output
    #[arg(long)]
    in_place: bool,
    /// The root of a broadcast
    #[arg(long, value_name = "R", default_value = "0", value_parser = parse_count)]
    root: u32,
    /// The most scratch of a rank, such as 64MiB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    scratch: Option<u64>,
    /// Cut chunks at multiples of this many bytes
    #[arg(long, value_name = "BYTES", default_value = "1", value_parser = parse_count)]
    alignment: u32,
    /// The most streams for additions
    #[arg(long, value_name = "N", default_value = "4")]
    streams: u8,
    /// Take the steps from a file that --json wrote, perhaps edited, instead of making them
    #[arg(long, value_name = "FILE", conflicts_with_all = ["collective", "elements", "ranks", "servers", "per_server"])]
    load: Option<PathBuf>,
}

/// What `--json` prints: a listing, and what was found out about it.
#[derive(Serialize)]
struct Report<'a, S> {
    tree: Option<String>,
    verified: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    unsound: Option<String>,
    #[serde(flatten)]
    listing: &'a Listing<S>,
}

impl Args {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let cluster = ClusterConfig::load(&self.cluster)?;
        let lowered = match &self.load {
            Some(path) => match load(path)? {
                Stored::Lowered(lowered) => lowered,
                Stored::Shared(shared) => return self.show_shared(out, shared),
            },
            None => {
                let job = self.job()?;
                let access = match self.transport {
                    Transport::Messages => None,
                    Transport::Shared => Some(Access::Everything),
                    Transport::Staged => Some(Access::ScratchOnly),
                };
                if let Some(access) = access {
                    let schedule = job.schedule(access)?;
                    let ranks = self.listed_ranks(out, &job, schedule.stage_count())?;
                    return self.show_shared(out, schedule.list_ranks(ranks));
                }
                let schedule = job.lower()?;
                schedule.list_ranks(self.listed_ranks(out, &job, schedule.stage_count())?)
            }
        };
        let verdict = (self.verify || self.trace.is_some()).then(|| lowered.verify());
        if let (Some(path), Some(Ok(()))) = (&self.trace, &verdict) {
            trace::write(path, &lowered, &cluster, self.rank)
                .with_context(|| path.display().to_string())?;
        }
        self.show(out, lowered, verdict)
    }

    fn job(&self) -> anyhow::Result<Job<'_>> {
        let (shape, reduction) = (self.shape.shape()?, self.reduce.reduction(self.dtype)?);
        let elements = self.elements.unwrap_or(0);
        let counts = Partition::even(elements, shape.ranks())?;
        let mut job = match self.collective {
            Some(Collective::AllReduce) | None => Job::all_reduce(shape, reduction, elements),
            Some(Collective::ReduceScatter) => Job::reduce_scatter(shape, reduction, counts),
            Some(Collective::AllGather) => Job::all_gather(shape, self.dtype, counts),
            Some(Collective::Broadcast) => Job::broadcast(shape, self.dtype, elements, self.root),
        };
        if let Some(leaves) = self.leaves {
            job = job.with_leaves(Partition::even(leaves, shape.ranks())?);
        }
        let job = self.form.map_or(job, |form| job.with_form(form));
        let job = job
            .with_order(self.reduce.order)
            .with_in_place(self.in_place)
            .with_streams(self.streams);
        Ok(job
            .with_alignment(self.alignment)
            .with_scratch_cap(self.scratch.unwrap_or(u64::MAX)))
    }

    /// The ranks whose steps are needed, if they fit in memory.
    fn listed_ranks(
        &self,
        out: &Output,
        job: &Job<'_>,
        stages: u64,
    ) -> anyhow::Result<std::ops::Range<u32>> {
        let (shape, needs_all) = (job.shape(), self.verify || self.trace.is_some());
        let per_stage = 4 * u64::from(shape.ranks().div_ceil(shape.servers()));
        let per_rank = stages
            .saturating_mul(per_stage)
            .saturating_add(4 * u64::from(shape.servers()));
        let all = per_rank.saturating_mul(shape.ranks().into());
        let too_many = |items| {
            format!(
                "that is about {items} steps and transfers, and at most {MOST_ITEMS} are written out"
            )
        };
        ensure!(
            per_rank <= MOST_ITEMS,
            "even for one rank, {}",
            too_many(per_rank)
        );
        ensure!(
            job.leaf_count() <= MOST_ITEMS,
            "a tree of {} leaves is too large to write out",
            job.leaf_count()
        );
        Ok(match self.rank {
            Some(rank) if !needs_all => rank..rank.saturating_add(1),
            _ if all <= MOST_ITEMS => 0..shape.ranks(),
            _ if needs_all => bail!(
                "--verify and --trace need all {} ranks: {}",
                shape.ranks(),
                too_many(all)
            ),
            _ if out.wants_json() => bail!(
                "choose one with --rank: for all {} ranks, {}",
                shape.ranks(),
                too_many(all)
            ),
            _ => 0..1,
        })
    }

    fn show_shared(&self, out: &mut Output, listing: ScheduleListing) -> anyhow::Result<Answer> {
        ensure!(
            self.trace.is_none(),
            "--trace shows streams, which only `--transport messages` has"
        );
        let verdict = self.verify.then(|| listing.verify());
        self.show(out, listing, verdict)
    }

    fn show<S: Serialize + Describe>(
        &self,
        out: &mut Output,
        mut listing: Listing<S>,
        verdict: Option<Result<(), Unsound>>,
    ) -> anyhow::Result<Answer> {
        if let Some(rank) = self.rank {
            let ranks = listing.job().shape().ranks();
            listing.ranks.retain(|listed| listed.rank == rank);
            ensure!(
                !listing.ranks.is_empty(),
                "there is no rank {rank} in a job of {ranks}"
            );
        }
        let tree = listing.job().bracketing().map(|tree| tree.to_string());
        let unsound = verdict
            .clone()
            .and_then(Result::err)
            .map(|flaw| flaw.to_string());
        let (verified, answer) = (
            verdict == Some(Ok(())),
            if unsound.is_some() {
                Answer::No
            } else {
                Answer::Yes
            },
        );
        if out.wants_json() {
            out.json(&Report {
                tree,
                verified,
                unsound,
                listing: &listing,
            })?;
            return Ok(answer);
        }

        let rows: usize = listing
            .ranks
            .iter()
            .flat_map(|rank| &rank.stages)
            .map(Vec::len)
            .sum();
        if rows > MOST_STEPS_OF_ALL_RANKS {
            listing.ranks.truncate(1);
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
        if let Some(tree) = tree {
            writeln!(
                out,
                "tree: {}",
                if tree.len() <= 1000 {
                    &tree
                } else {
                    "too long for a table; --json has it"
                }
            )?;
        }
        writeln!(out, "scratch: {} a rank\n", Bytes(listing.scratch_bytes))?;
        steps::table(out, &listing)?;
        if self.rank.is_none() && listing.ranks.len() < shape.ranks() as usize {
            writeln!(
                out,
                "\nThat is one rank of {}; --rank shows another.",
                shape.ranks()
            )?;
        }
        match unsound {
            Some(flaw) => writeln!(out, "\nunsound: {flaw}")?,
            None if verified => writeln!(
                out,
                "\nverified: no deadlock, race or bad read, and every element is as promised"
            )?,
            None => {}
        }
        Ok(answer)
    }
}

enum Stored {
    Lowered(LoweredListing),
    Shared(ScheduleListing),
}

fn load(path: &Path) -> anyhow::Result<Stored> {
    let stored = read_json(path, Bytes(1 << 30))?;
    let listing = match stored
        .pointer("/job/access")
        .is_none_or(serde_json::Value::is_null)
    {
        true => serde_json::from_value(stored).map(Stored::Lowered),
        false => serde_json::from_value(stored).map(Stored::Shared),
    };
    listing.with_context(|| format!("{} is not a schedule", path.display()))
}
