//! `schedule`: the steps of a collective, proven or traced if asked.

use std::ops::Range;
use std::path::PathBuf;

use shardwright_config_io::{ClusterConfig, options};
#[cfg(feature = "clap")]
use shardwright_config_io::{input::parse_count, input::parse_size, keys::flags::one_of};
use shardwright_det_pipeline::queueing::Queueing;
use shardwright_det_pipeline::{Access, DType, Form, Job, Partition, Shape};

use super::listing::{self, MOST_ITEMS, Whole};
use super::options::running_totals;
use super::trace;
use crate::request::{check_not_input, excludes};
use crate::{
    CollectiveKind, Error, GroupOptions, Input, Listed, PlacedGroup, ReduceOptions, ScheduleReport,
    ShapeOptions, Steps, path_keyword,
};

const USUAL_CLUSTER: &str = "ascend-a2";

/// How ranks reach each other's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    /// Sends and receives, as on HCCL
    #[default]
    Messages,
    /// The same with each tree as one step, as on NCCL
    Fused,
    /// Ranks of a server reach all of each other's memory
    Shared,
    /// Ranks of a server read only each other's scratch
    Staged,
}

options! {
    /// What [`schedule`] is asked.
    pub struct ScheduleRequest {
        /// The collective to show
        #[arg(value_enum)]
        pub collective: Option<CollectiveKind>,
        /// The length of the whole buffer, or of each rank's input to an all-to-all; it is split evenly
        #[arg(long, value_name = "N", value_parser = parse_size)]
        pub elements: Option<u64>,
        /// Unequal counts in place of --elements: one for each rank, or for an all-to-all, what rank 0
        /// sends to each rank, then rank 1, and so on
        #[arg(long, value_name = "N,N,...", value_parser = parse_size, value_delimiter = ',')]
        pub counts: Vec<u64>,
        /// The type of the elements [default: f32]
        #[arg(long, value_parser = one_of(DType::ALL, DType::name))]
        pub dtype: Option<DType>,
        /// Show only this rank, which also works for very large jobs
        #[arg(long, value_name = "R", value_parser = parse_count)]
        pub rank: Option<u32>,
        /// If all ranks are too many to write out, give the first and no error
        #[arg(skip)]
        pub may_abridge: bool,
        /// Prove that the steps of all ranks are sound and give the promised tree
        #[arg(long)]
        pub verify: bool,
        /// Write a timeline that Perfetto opens, with one lane for each stream
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE")]
        pub trace: Option<PathBuf>,
        /// The preset or TOML file whose links time the trace [default: the layout's, or ascend-a2]
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "CLUSTER")]
        pub cluster: Option<PathBuf>,
        /// How exchanges become calls of HCCL, as the trace shows them. When given, --verify also
        /// proves that they end under HCCL's operator retry [default: collectives]
        #[serde(skip)]
        #[arg(long, value_parser = one_of(Queueing::ALL, Queueing::name))]
        pub queueing: Option<Queueing>,
        /// How ranks reach each other's data
        #[arg(long, value_enum, default_value_t)]
        pub transport: Transport,
        /// The arrangement of stages; by default it follows the size
        #[arg(long, value_parser = one_of(Form::ALL, Form::name))]
        pub form: Option<Form>,
        /// Deal this many leaves to the ranks, instead of one each
        #[arg(long, value_name = "N", value_parser = parse_size)]
        pub leaves: Option<u64>,
        /// One buffer for input and output
        #[arg(long)]
        pub in_place: bool,
        /// The root of a broadcast, reduce, gather or scatter
        #[arg(long, value_name = "R", value_parser = parse_count, default_value_t)]
        pub root: u32,
        /// The most scratch of a rank, such as 64MiB
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        pub scratch: Option<u64>,
        /// Cut chunks at multiples of this many bytes [default: 1]
        #[arg(long, value_name = "BYTES", value_parser = parse_count)]
        pub alignment: Option<u32>,
        /// The most streams for additions [default: 4]
        #[arg(long, value_name = "N")]
        pub streams: Option<u8>,
        /// Take the steps from a file that --json wrote, perhaps edited, instead of making them
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE")]
        pub load: Option<PathBuf>,
        #[flatten = "..shape"]
        pub shape: ShapeOptions,
        #[flatten = "..saved"]
        pub saved: GroupOptions,
        #[flatten = "..reduce"]
        pub reduce: ReduceOptions,
    }
}

/// Makes or loads the steps of a collective, and proves or traces them if asked.
///
/// # Errors
/// If the collective has no schedule, its steps are too many, or a file cannot be read or written. An
/// unsound schedule is a report.
pub fn schedule(request: &ScheduleRequest) -> Result<ScheduleReport, Error> {
    request.check()?;
    if let Some(trace) = &request.trace {
        let layout = request.saved.layout.as_ref().and_then(Input::path);
        check_not_input(
            trace,
            [layout, request.cluster.as_deref(), request.load.as_deref()]
                .into_iter()
                .flatten(),
        )?;
    }
    let cluster = request
        .cluster
        .as_ref()
        .map(ClusterConfig::load)
        .transpose()?;
    let group = request.saved.load(cluster.as_ref())?;
    let cluster = cluster.or_else(|| Some(group.as_ref()?.cluster.clone()));
    let whole = match &request.load {
        Some(path) => listing::load(path)?,
        None => {
            let maker = Maker {
                request: request.clone(),
                group: group.clone(),
            };
            let ranks = maker.listed_ranks()?;
            // A proof, and so a trace, holds the steps of every rank at once.
            if !request.is_proven() {
                return Ok(ScheduleReport {
                    group,
                    verdict: None,
                    steps: maker.rank_by_rank(ranks)?,
                });
            }
            maker.list(ranks)?
        }
    };
    ensure!(
        request.trace.is_none() || matches!(whole, Whole::Lowered(_)),
        "--trace shows streams, which only `--transport messages` has"
    );
    let (verdict, steps) = match whole {
        Whole::Fused(listing) => {
            ensure!(
                request.queueing.is_none(),
                "--queueing is about HCCL, which runs `--transport messages`"
            );
            let verdict = request.verify.then(|| listing.verify());
            (verdict, Steps::Fused(Listed::whole(listing, request.rank)?))
        }
        Whole::Shared(listing) => {
            let verdict = request.verify.then(|| listing.verify());
            (
                verdict,
                Steps::Shared(Listed::whole(listing, request.rank)?),
            )
        }
        Whole::Lowered(listing) => {
            let verdict = match request.queueing {
                Some(queueing) if request.verify => Some(listing.verify_lockstep(queueing)),
                _ => request.is_proven().then(|| listing.verify()),
            };
            if let (Some(path), Some(Ok(()))) = (&request.trace, &verdict) {
                let cluster = cluster.map_or_else(|| ClusterConfig::load(USUAL_CLUSTER), Ok)?;
                let queued = listing.queued(request.queueing.unwrap_or_default());
                let queued = queued.map_err(|flaw| Error::Invalid(flaw.to_string()))?;
                trace::write(path, &queued, &cluster, request.rank)?;
            }
            (
                verdict,
                Steps::Lowered(Listed::whole(listing, request.rank)?),
            )
        }
    };
    Ok(ScheduleReport {
        group,
        verdict,
        steps,
    })
}

impl ScheduleRequest {
    fn check(&self) -> Result<(), Error> {
        let shape = ("--ranks, --servers or --per-server", self.shape.is_given());
        let layout = ("--layout", self.saved.layout.is_some());
        let elements = ("--elements", self.elements.is_some());
        let counts = ("--counts", !self.counts.is_empty());
        let collective = ("a collective", self.collective.is_some());
        excludes(
            ("--load", self.load.is_some()),
            &[collective, elements, counts, shape, layout],
        )?;
        excludes(layout, &[shape])?;
        excludes(counts, &[elements])?;
        excludes(
            ("--leaves", self.leaves.is_some()),
            &[("--in-place", self.in_place)],
        )
    }

    fn is_proven(&self) -> bool {
        self.verify || self.trace.is_some()
    }
}

/// Owns what a [`Job`] borrows, so that a report can make each rank's steps later.
struct Maker {
    request: ScheduleRequest,
    group: Option<PlacedGroup>,
}

impl Maker {
    fn with_job<T>(
        &self,
        use_job: impl FnOnce(Job<'_>, Option<Access>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let request = &self.request;
        let collective = request
            .collective
            .ok_or(Error::Missing("a collective or --load"))?;
        let mut server_ends = Vec::new();
        let shape = match &self.group {
            Some(group) => Shape::from_ends(&group.server_ends)?,
            None => request.shape.shape(&mut server_ends)?,
        };
        let dtype = request.dtype.unwrap_or(DType::F32);
        let root = request.root;
        let reduction = request.reduce.reduction(dtype)?;
        let count_ends = running_totals(request.counts.iter().copied());
        let counts = match request.elements {
            Some(elements) => Partition::even(elements, shape.ranks())?,
            None if count_ends.is_empty() => return Err(Error::Missing("--elements or --counts")),
            None => Partition::from_ends(&count_ends)?,
        };
        let no_counts =
            || Error::Invalid("this collective has no --counts: give --elements".to_owned());
        let whole = || request.elements.ok_or_else(no_counts);
        let mut job = match collective {
            CollectiveKind::AllReduce => Job::all_reduce(shape, reduction, whole()?),
            CollectiveKind::ReduceScatter => Job::reduce_scatter(shape, reduction, counts),
            CollectiveKind::Reduce => Job::reduce(shape, reduction, whole()?, root),
            CollectiveKind::AllGather => Job::all_gather(shape, dtype, counts),
            CollectiveKind::Broadcast => Job::broadcast(shape, dtype, whole()?, root),
            CollectiveKind::AllToAll if count_ends.is_empty() => {
                Job::all_to_all(shape, dtype, counts)
            }
            CollectiveKind::AllToAll => Job::all_to_all_v(shape, dtype, counts),
            CollectiveKind::Gather => Job::gather(shape, dtype, counts, root),
            CollectiveKind::Scatter => Job::scatter(shape, dtype, counts, root),
        };
        if let Some(leaves) = request.leaves {
            job = job.with_leaves(Partition::even(leaves, shape.ranks())?);
        }
        let job = (request.form.map_or(job, |form| job.with_form(form)))
            .with_order(request.reduce.order)
            .with_in_place(request.in_place)
            .with_streams(request.streams.unwrap_or(4))
            .with_alignment(request.alignment.unwrap_or(1))
            .with_scratch_cap(request.scratch.unwrap_or(u64::MAX));
        let access = match request.transport {
            Transport::Messages | Transport::Fused => None,
            Transport::Shared => Some(Access::Everything),
            Transport::Staged => Some(Access::ScratchOnly),
        };
        use_job(job, access)
    }

    fn list(&self, ranks: Range<u32>) -> Result<Whole, Error> {
        self.with_job(|job, access| {
            Ok(match access {
                Some(access) => Whole::Shared(job.schedule(access)?.list_ranks(ranks)),
                None if self.request.transport == Transport::Fused => {
                    Whole::Fused(job.lower()?.list_fused(ranks, usize::MAX))
                }
                None => Whole::Lowered(job.lower()?.list_ranks(ranks)),
            })
        })
    }

    fn rank_by_rank(self, ranks: Range<u32>) -> Result<Steps, Error> {
        let head = self.list(0..0)?;
        // The same job has given `head`, so listing a rank cannot fail.
        let nth = move |place: u32| {
            let rank = ranks.clone().nth(place as usize)?;
            self.list(rank..rank + 1).ok()
        };
        Ok(match head {
            Whole::Lowered(head) => {
                Steps::Lowered(Listed::new(head, move |place| match nth(place)? {
                    Whole::Lowered(mut listing) => listing.ranks.pop(),
                    _ => None,
                }))
            }
            Whole::Fused(head) => Steps::Fused(Listed::new(head, move |place| match nth(place)? {
                Whole::Fused(mut listing) => listing.ranks.pop(),
                _ => None,
            })),
            Whole::Shared(head) => {
                Steps::Shared(Listed::new(head, move |place| match nth(place)? {
                    Whole::Shared(mut listing) => listing.ranks.pop(),
                    _ => None,
                }))
            }
        })
    }

    /// The ranks whose steps are needed, if they are not too many.
    fn listed_ranks(&self) -> Result<Range<u32>, Error> {
        let request = &self.request;
        let (ranks, servers, stages) = self.with_job(|job, access| {
            let stages = match access {
                Some(access) => job.schedule(access)?.stage_count(),
                None => job.lower()?.stage_count(),
            };
            listing::check_leaves(&job)?;
            Ok((job.shape().ranks(), job.shape().servers(), stages))
        })?;
        // In these, a rank may have a transfer with every other.
        let is_pairwise = matches!(
            request.collective,
            Some(CollectiveKind::AllToAll | CollectiveKind::Gather | CollectiveKind::Scatter)
        );
        let peers = if is_pairwise {
            ranks
        } else {
            ranks.div_ceil(servers)
        };
        let per_rank = stages
            .saturating_mul(4 * u64::from(peers))
            .saturating_add(4 * u64::from(servers));
        let all = per_rank.saturating_mul(ranks.into());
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
        if let (Some(rank), false) = (request.rank, request.is_proven()) {
            ensure!(rank < ranks, "there is no rank {rank} in a job of {ranks}");
            return Ok(rank..rank + 1);
        }
        if all <= MOST_ITEMS {
            return Ok(0..ranks);
        }
        ensure!(
            !request.is_proven(),
            "--verify and --trace need all {ranks} ranks: {}",
            too_many(all)
        );
        ensure!(
            request.may_abridge,
            "choose one with --rank: for all {ranks} ranks, {}",
            too_many(all)
        );
        Ok(0..1)
    }
}
