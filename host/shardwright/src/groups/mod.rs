//! `groups`.

mod report;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use shardwright_comm_groups::{AxisOrder, Meshes, Plan, Platform, Rank};
use shardwright_config_io::{ClusterConfig, Links, RankTable, SavedLayout};

use crate::output::{Answer, Output};
use crate::planning::layout_args::positive;
use report::Report;
use shardwright_config_io::keys::LayoutKeys;

/// The groups are listed, so the output grows with the job.
const MOST_DEVICES: u32 = 1 << 24;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List a layout's process groups, the links that they cross and the communicators that they need
    Groups(Args),
}

#[derive(clap::Args)]
pub struct Args {
    /// Devices in the job; a rank table or a cluster file may give them instead
    #[arg(long, value_name = "N", value_parser = positive)]
    devices: Option<u32>,
    /// A layout that `plan --output` saved, with its devices and cluster
    #[arg(long = "layout", value_name = "FILE", conflicts_with_all = ["LayoutKeys", "axis_order"])]
    saved_layout: Option<PathBuf>,
    /// An Ascend rank table, which says which server holds each rank
    #[arg(long, value_name = "FILE")]
    rank_table: Option<PathBuf>,
    /// A preset (see `shardwright clusters`) or a TOML file
    #[arg(long, value_name = "CLUSTER")]
    cluster: Option<PathBuf>,
    /// The axes, fastest first
    #[arg(long, value_name = "ORDER", default_value_t)]
    axis_order: AxisOrder,
    /// Show only the groups that hold this rank
    #[arg(long, value_name = "R")]
    rank: Option<u32>,
    /// More groups to show, such as tp-pp, tp-ep or first-stage
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    also: Vec<String>,
    /// List every group, and not only the first few of each kind
    #[arg(long)]
    all: bool,
    /// A communicator's buffer, as HCCL_BUFFSIZE sets it
    #[arg(long, value_name = "MIB", value_parser = positive, default_value_t = Plan::DEFAULT_BUFFER_MIB)]
    buffer_mib: u32,
    // These two change no group. They are accepted so that the flags of `estimate` can be pasted.
    #[arg(long, hide = true)]
    framework: Option<String>,
    #[arg(long, hide = true)]
    profile: Option<PathBuf>,
    #[command(flatten)]
    layout: LayoutKeys,
}

impl Args {
    fn meshes(&self, devices: u32, saved: Option<&SavedLayout>) -> anyhow::Result<Meshes> {
        if let Some(saved) = saved {
            saved.check_ranks(devices)?;
            return Ok(*saved.meshes());
        }
        let layout = self.layout.space()?.pinned_layout();
        let meshes = Meshes::new(devices, layout.into(), self.axis_order)?;
        Ok(match layout.shard_group {
            Some(shards) => meshes.with_shard_group(shards)?,
            None => meshes,
        })
    }
}

impl Command {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let Self::Groups(args) = self;
        let table = args.rank_table.as_ref().map(RankTable::read).transpose()?;
        table.as_ref().map(RankTable::check).transpose()?;
        let cluster = args.cluster.as_ref().map(ClusterConfig::load).transpose()?;
        let saved = args
            .saved_layout
            .as_ref()
            .map(SavedLayout::read)
            .transpose()?;
        let cluster = cluster
            .as_ref()
            .or(saved.as_ref().map(SavedLayout::cluster));
        let cluster = cluster.map(ClusterConfig::cluster);
        let listed = table.as_ref().map(RankTable::ranks);
        let devices = (args.devices.or(listed))
            .or(saved.as_ref().map(|saved| saved.meshes().world()))
            .or(cluster.and_then(|cluster| cluster.devices()))
            .context("--devices or --rank-table is required, or else --layout")?;
        if let Some(listed) = listed {
            ensure!(
                listed == devices,
                "--devices is {devices}, but the rank table has {listed}"
            );
        }
        ensure!(
            devices <= MOST_DEVICES,
            "groups are listed for at most {MOST_DEVICES} devices, not {devices}"
        );
        if let Some(rank) = args.rank {
            ensure!(
                rank < devices,
                "--rank is {rank}, but the ranks are 0 to {}",
                devices - 1
            );
        }
        let meshes = args.meshes(devices, saved.as_ref())?;
        let mut plan = Plan::with_defaults(devices, args.buffer_mib, Platform::default())?;
        plan.add_usual(&meshes)?;
        for name in &args.also {
            plan.add(name, meshes.family(name)?)?;
        }
        let links = match (&table, cluster) {
            (Some(table), _) => Some(Links::of_table(table, cluster)?),
            (None, Some(cluster)) => Some(Links::in_order(devices, cluster)?),
            (None, None) => None,
        };
        let report = Report {
            meshes,
            plan: &plan,
            links,
            rank: args.rank.map(Rank),
        };
        if let Some(problem) = table.as_ref().and_then(|table| table.server_ends().err()) {
            crate::caller::remark("warning", problem);
        }
        if out.wants_json() {
            report.json(out)?;
        } else {
            report.table(out, args.all)?;
        }
        Ok(Answer::Yes)
    }
}
