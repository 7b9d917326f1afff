//! `schedule`: the steps of a collective as a table, as JSON, proven or as a trace.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use shardwright_config_io::ClusterConfig;
use shardwright_config_io::input::{parse_count, parse_size};
use shardwright_det_pipeline::queueing::Queueing;
use shardwright_det_pipeline::{
    Access, DType, Form, Job, LoweredListing, Partition, ScheduleListing, Shape,
};

use super::args::{self, Collective, ReduceArgs, ShapeArgs};
use super::group::{Group, GroupArgs};
use super::listing::{self, Findings, MOST_ITEMS, Stored};
use super::trace;
use crate::output::{Answer, Output};
use crate::planning::layout_args::one_of;

const USUAL_CLUSTER: &str = "ascend-a2";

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
    #[command(flatten)]
    saved: GroupArgs,
    /// The length of the whole buffer, or of each rank's input to an all-to-all; it is split evenly
    #[arg(long, value_name = "N", value_parser = parse_size, required_unless_present_any = ["load", "counts"])]
    elements: Option<u64>,
    /// Unequal counts in place of --elements: one for each rank, or for an all-to-all, what rank 0
    /// sends to each rank, then rank 1, and so on
    #[arg(long, value_name = "N,N,...", value_parser = parse_size, value_delimiter = ',', conflicts_with = "elements")]
    counts: Vec<u64>,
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
    /// The preset or TOML file whose links time the trace [default: the layout's, or ascend-a2]
    #[arg(long, value_name = "CLUSTER")]
    cluster: Option<PathBuf>,
    /// How exchanges become calls of HCCL, as the trace shows them. When given, --verify also
    /// proves that they end under HCCL's operator retry [default: collectives]
    #[arg(long, value_parser = one_of(Queueing::ALL, Queueing::name))]
    queueing: Option<Queueing>,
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
    /// The root of a broadcast, reduce, gather or scatter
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
    #[arg(long, value_name = "FILE", conflicts_with_all = ["collective", "elements", "counts", "ranks", "servers", "per_server"])]
    load: Option<PathBuf>,
}

impl Args {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let cluster = self.cluster.as_ref().map(ClusterConfig::load).transpose()?;
        let group = self.saved.load(cluster.as_ref())?;
        let group = group.as_ref();
        let cluster = cluster.as_ref().or(group.map(|group| &group.cluster));
        if let Some(path) = &self.load {
            return match listing::load(path)? {
                Stored::Lowered(lowered) => self.show_lowered(out, lowered, cluster, None),
                Stored::Shared(shared) => self.show_shared(out, shared, None),
            };
        }

        let shape = match group {
            Some(group) => Shape::from_ends(&group.server_ends)?,
            None => self.shape.shape()?,
        };
        let ends = args::running_totals(self.counts.iter().copied());
        let job = self.job(shape, &ends)?;
        let access = match self.transport {
            Transport::Messages => None,
            Transport::Shared => Some(Access::Everything),
            Transport::Staged => Some(Access::ScratchOnly),
        };
        let findings = self.findings(group);
        if let Some(access) = access {
            let schedule = job.schedule(access)?;
            let ranks = self.listed_ranks(out, &job, schedule.stage_count())?;
            if self.needs_all_ranks() {
                return self.show_shared(out, schedule.list_ranks(ranks), group);
            }
            return findings.show_each(out, ranks, |ranks| schedule.list_ranks(ranks));
        }
        let schedule = job.lower()?;
        let ranks = self.listed_ranks(out, &job, schedule.stage_count())?;
        if self.needs_all_ranks() {
            return self.show_lowered(out, schedule.list_ranks(ranks), cluster, group);
        }
        findings.show_each(out, ranks, |ranks| schedule.list_ranks(ranks))
    }

    /// A proof, and so a trace, holds the steps of every rank at once.
    fn needs_all_ranks(&self) -> bool {
        self.verify || self.trace.is_some()
    }

    fn findings<'a>(&self, group: Option<&'a Group>) -> Findings<'a> {
        Findings {
            group,
            verdict: None,
            only_rank: self.rank,
        }
    }

    /// `ends` are the running totals of `--counts`.
    fn job<'a>(&self, shape: Shape<'a>, ends: &'a [u64]) -> anyhow::Result<Job<'a>> {
        let Self { dtype, root, .. } = *self;
        let reduction = self.reduce.reduction(dtype)?;
        let counts = match self.elements {
            Some(elements) => Partition::even(elements, shape.ranks())?,
            None => Partition::from_ends(ends)?,
        };
        let whole = || {
            self.elements
                .context("this collective has no --counts: give --elements")
        };
        let mut job = match self.collective.unwrap_or(Collective::AllReduce) {
            Collective::AllReduce => Job::all_reduce(shape, reduction, whole()?),
            Collective::ReduceScatter => Job::reduce_scatter(shape, reduction, counts),
            Collective::Reduce => Job::reduce(shape, reduction, whole()?, root),
            Collective::AllGather => Job::all_gather(shape, dtype, counts),
            Collective::Broadcast => Job::broadcast(shape, dtype, whole()?, root),
            Collective::AllToAll if ends.is_empty() => Job::all_to_all(shape, dtype, counts),
            Collective::AllToAll => Job::all_to_all_v(shape, dtype, counts),
            Collective::Gather => Job::gather(shape, dtype, counts, root),
            Collective::Scatter => Job::scatter(shape, dtype, counts, root),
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

    /// The ranks whose steps are needed, if they are not too many.
    fn listed_ranks(&self, out: &Output, job: &Job<'_>, stages: u64) -> anyhow::Result<Range<u32>> {
        let (shape, needs_all) = (job.shape(), self.needs_all_ranks());
        // In these, a rank may have a transfer with every other.
        let is_pairwise = matches!(
            self.collective,
            Some(Collective::AllToAll | Collective::Gather | Collective::Scatter)
        );
        let servers = if is_pairwise { 1 } else { shape.servers() };
        let per_stage = 4 * u64::from(shape.ranks().div_ceil(servers));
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
        listing::check_leaves(job)?;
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

    fn show_lowered(
        &self,
        out: &mut Output,
        listing: LoweredListing,
        cluster: Option<&ClusterConfig>,
        group: Option<&Group>,
    ) -> anyhow::Result<Answer> {
        let mut findings = self.findings(group);
        findings.verdict = match self.queueing {
            Some(queueing) if self.verify => Some(listing.verify_lockstep(queueing)),
            _ => self.needs_all_ranks().then(|| listing.verify()),
        };
        if let (Some(path), Some(Ok(()))) = (&self.trace, &findings.verdict) {
            let usual = ClusterConfig::load(USUAL_CLUSTER)?;
            let queued = listing.queued(self.queueing.unwrap_or_default())?;
            trace::write(path, &queued, cluster.unwrap_or(&usual), self.rank)
                .with_context(|| path.display().to_string())?;
        }
        findings.show_whole(out, listing)
    }

    fn show_shared(
        &self,
        out: &mut Output,
        listing: ScheduleListing,
        group: Option<&Group>,
    ) -> anyhow::Result<Answer> {
        ensure!(
            self.trace.is_none(),
            "--trace shows streams, which only `--transport messages` has"
        );
        let mut findings = self.findings(group);
        findings.verdict = self.verify.then(|| listing.verify());
        findings.show_whole(out, listing)
    }
}
