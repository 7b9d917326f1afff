//! `groups`: a layout's process groups, their links and their communicators.

use std::path::PathBuf;

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};
use shardwright_comm_groups::{
    AxisOrder, BufferMemory, Family, Members, Meshes, Plan, Platform, Rank, ServingMeshes, Sharded,
};
use shardwright_config_io::keys::LayoutKeys;
#[cfg(feature = "clap")]
use shardwright_config_io::keys::flags::{one_of, positive};
use shardwright_config_io::{
    ClusterConfig, Links, RankTable, SavedDeployment, SavedLayout, options,
};
use shardwright_cost_model::serving::Role;

use crate::request::{excludes, needs};
use crate::{Caller, Error, Input, Severity, Streamed, path_keyword};

/// The groups are listed, so the output grows with the job.
const MOST_DEVICES: u32 = 1 << 24;

options! {
    /// What [`groups`] is asked.
    pub struct GroupsRequest {
        /// Devices in the job; a rank table or a cluster file may give them instead
        #[arg(long, value_name = "N", value_parser = positive)]
        pub devices: Option<u32>,
        /// A layout or a deployment that `--output` saved, with its devices and cluster
        #[serde(rename = "layout")]
        #[arg(long = "layout", value_name = "FILE")]
        pub saved_layout: Option<Input>,
        /// Which pool of a deployment [default: decode]
        #[arg(long, value_name = "POOL", value_parser = one_of(Role::ALL, Role::name))]
        pub pool: Option<Role>,
        /// An Ascend rank table, which says which server holds each rank
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE")]
        pub rank_table: Option<PathBuf>,
        /// A preset (see `shardwright clusters`) or a TOML file
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "CLUSTER")]
        pub cluster: Option<PathBuf>,
        /// The axes, fastest first [default: tp-cp-ep-dp-pp]
        #[arg(long, value_name = "ORDER")]
        pub axis_order: Option<AxisOrder>,
        /// Show only the groups that hold this rank
        #[arg(long, value_name = "R")]
        pub rank: Option<u32>,
        /// More groups to show, such as tp-pp, tp-ep or first-stage
        #[arg(long, value_name = "NAME", value_delimiter = ',')]
        pub also: Vec<String>,
        /// List every group in the table, and not only the first few of each kind
        #[arg(long)]
        pub all: bool,
        /// A communicator's buffer, as HCCL_BUFFSIZE sets it [default: 200]
        #[arg(long, value_name = "MIB", value_parser = positive)]
        pub buffer_mib: Option<u32>,
        /// It changes no group, and is taken so that the options of `estimate` can be pasted
        #[arg(long, hide = true)]
        pub framework: Option<String>,
        /// Likewise
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, hide = true)]
        pub profile: Option<PathBuf>,
        #[flatten = "..layout"]
        pub layout: LayoutKeys,
    }
}

/// The meshes of a training job, or of a pool of serving workers.
#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant, reason = "a command makes only one")]
pub enum AnyMeshes {
    /// In Megatron's order, or another that was asked for.
    Training(Meshes),
    /// In an engine's order.
    Serving(ServingMeshes),
}

impl AnyMeshes {
    /// The number of ranks.
    pub fn world(&self) -> u32 {
        match self {
            Self::Training(meshes) => meshes.world(),
            Self::Serving(meshes) => meshes.world(),
        }
    }

    /// The replicas of attention: in a job, or in one worker.
    pub fn dp(&self) -> u32 {
        match self {
            Self::Training(meshes) => meshes.dp(),
            Self::Serving(meshes) => meshes.degrees().dp,
        }
    }

    /// Adds its usual groups to a plan, and those of some more names.
    fn add_to(&self, plan: &mut Plan<'static>, also: &[String]) -> Result<(), Error> {
        let usual = match self {
            Self::Training(meshes) => plan.add_usual(meshes),
            Self::Serving(meshes) => plan.add_serving(meshes),
        };
        usual.map_err(Box::new)?;
        for name in also {
            let family = match self {
                Self::Training(meshes) => meshes.family(name),
                Self::Serving(meshes) => meshes.family(name),
            };
            plan.add(name, family?).map_err(Box::new)?;
        }
        Ok(())
    }

    /// The order of its axes, and their degrees.
    fn describe(&self) -> (String, Value) {
        match self {
            Self::Training(meshes) => {
                let chosen = meshes.degrees();
                let degrees = json!({
                    "tp": chosen.tp, "cp": chosen.cp, "dp": meshes.dp(), "pp": chosen.pp,
                    "ep": chosen.ep, "etp": chosen.etp, "edp": meshes.edp(),
                });
                (meshes.order().to_string(), degrees)
            }
            Self::Serving(meshes) => {
                let mut degrees = json!(meshes.degrees());
                degrees["etp"] = meshes.spread(Sharded::InsideExpert).size.into();
                (meshes.axis_order().to_owned(), degrees)
            }
        }
    }
}

/// What [`groups`] answers. Groups are worked out as they are asked for, since a job may have millions.
#[derive(Clone, Debug)]
pub struct GroupsReport {
    /// Where its ranks stand.
    pub meshes: AnyMeshes,
    /// Its groups by name, with their communicators.
    pub plan: Plan<'static>,
    /// The rank whose groups were asked for, if not all were.
    pub rank: Option<Rank>,
    table: Option<RankTable>,
    cluster: Option<ClusterConfig>,
}

/// Lists a layout's process groups.
///
/// # Errors
/// If a file cannot be read, the degrees do not divide the devices, or those do not fit the cluster.
pub fn groups(request: &GroupsRequest, caller: &dyn Caller) -> Result<GroupsReport, Error> {
    let table = request.rank_table.as_ref().map(RankTable::read);
    let table = table.transpose()?;
    table.as_ref().map(RankTable::check).transpose()?;
    let cluster = request.cluster.as_ref().map(ClusterConfig::load);
    let (saved, saved_cluster) = request.saved()?.unzip();
    let cluster = cluster.transpose()?.or(saved_cluster);
    let listed = table.as_ref().map(RankTable::ranks);
    let devices = (request.devices.or(listed))
        .or_else(|| Some(saved?.world()))
        .or_else(|| cluster.as_ref()?.cluster().devices())
        .ok_or(Error::Missing("--layout, --devices or --rank-table"))?;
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
    let meshes = saved.map_or_else(|| request.meshes(devices).map(AnyMeshes::Training), Ok)?;
    if let Some(input) = &request.saved_layout {
        let place = input.path().unwrap_or("the layout".as_ref()).display();
        ensure!(
            meshes.world() == devices,
            "{place}: it is for {} ranks, but there are {devices}",
            meshes.world()
        );
    }
    if let Some(rank) = request.rank {
        ensure!(
            rank < devices,
            "--rank is {rank}, but the ranks are 0 to {}",
            devices - 1
        );
    }
    let buffer_mib = request.buffer_mib.unwrap_or(Plan::DEFAULT_BUFFER_MIB);
    let mut plan =
        Plan::with_defaults(devices, buffer_mib, Platform::default()).map_err(Box::new)?;
    meshes.add_to(&mut plan, &request.also)?;
    let report = GroupsReport {
        meshes,
        plan,
        rank: request.rank.map(Rank),
        table,
        cluster,
    };
    report.placed()?;
    if let Some(Err(problem)) = report.table.as_ref().map(RankTable::server_ends) {
        caller.say(Severity::Warning, problem);
    }
    Ok(report)
}

impl GroupsRequest {
    /// The meshes and the cluster of the saved layout or deployment, if one is named.
    fn saved(&self) -> Result<Option<(AnyMeshes, ClusterConfig)>, Error> {
        let flags = ("a layout's flags", self.layout != LayoutKeys::default());
        let order = ("--axis-order", self.axis_order.is_some());
        excludes(("--layout", self.saved_layout.is_some()), &[flags, order])?;
        let file = self.saved_layout.as_ref().map(Input::text).transpose()?;
        let is_deployment = file
            .as_ref()
            .is_some_and(|(text, _)| SavedDeployment::is_in(text));
        needs(
            ("--pool", self.pool.is_some()),
            ("a deployment as --layout", is_deployment),
        )?;
        let Some((text, place)) = file else {
            return Ok(None);
        };
        Ok(Some(if is_deployment {
            let saved = SavedDeployment::parse(&text, &place)?;
            let meshes = saved.meshes(self.pool.unwrap_or(Role::Decode))?;
            (AnyMeshes::Serving(meshes), saved.cluster().clone())
        } else {
            let saved = SavedLayout::parse(&text, &place)?;
            (
                AnyMeshes::Training(*saved.meshes()),
                saved.cluster().clone(),
            )
        }))
    }

    fn meshes(&self, devices: u32) -> Result<Meshes, Error> {
        let layout = self.layout.space()?.pinned_layout();
        let meshes = Meshes::new(devices, layout.into(), self.axis_order.unwrap_or_default())?;
        Ok(layout
            .shard_group
            .map_or(Ok(meshes), |shards| meshes.with_shard_group(shards))?)
    }
}

impl GroupsReport {
    fn placed(&self) -> Result<Option<Links<'_>>, Error> {
        let cluster = self.cluster.as_ref().map(ClusterConfig::cluster);
        Ok(match (&self.table, cluster) {
            (Some(table), cluster) => Some(Links::of_table(table, cluster)?),
            (None, Some(cluster)) => Some(Links::in_order(self.meshes.world(), cluster)?),
            (None, None) => None,
        })
    }

    /// Where the ranks are, if a cluster or a rank table says.
    pub fn links(&self) -> Option<Links<'_>> {
        self.placed().ok()?
    }

    /// Each name but the world's, with those of its groups that were asked for.
    pub fn groups(
        &self,
    ) -> impl Iterator<Item = (&str, impl Iterator<Item = Members<'static>> + Clone)> {
        let shown = |family: &Family<'static>| {
            let own = self.rank.and_then(|rank| family.group_of(rank));
            let others = if self.rank.is_some() { 0 } else { usize::MAX };
            let own = own.map(|(_, members)| members).into_iter();
            own.chain(family.groups().take(others))
        };
        let families = self.plan.families().skip(1);
        families.map(move |(name, family, _)| (name, shown(family)))
    }

    /// The communicators of the rank asked for, or else of rank 0, which is in a group of each usual kind.
    pub fn buffers(&self) -> (Rank, BufferMemory) {
        let rank = self.rank.unwrap_or_default();
        (rank, self.plan.buffer_memory(rank))
    }
}

/// One value for each group, under each name.
struct PerGroup<'r, F>(&'r GroupsReport, F);

impl<T: Serialize, F: Fn(Members<'static>) -> T> Serialize for PerGroup<'_, F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(report, value) = self;
        let named = report.groups();
        serializer.collect_map(named.map(|(name, all)| (name, Streamed(all.map(value)))))
    }
}

#[derive(serde::Serialize)]
struct LinkKeys {
    level: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    gb_per_s: Option<f64>,
}

impl Serialize for GroupsReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let meshes = &self.meshes;
        let (axis_order, degrees) = meshes.describe();
        let (rank, memory) = self.buffers();
        let buffers = json!({
            "rank": rank,
            "communicators": memory.communicators,
            "bytes": memory.with_reuse,
            "bytes_without_reuse": memory.without_reuse,
        });
        let mut keys = serializer.serialize_map(None)?;
        keys.serialize_entry("devices", &meshes.world())?;
        keys.serialize_entry("axis_order", &axis_order)?;
        keys.serialize_entry("degrees", &degrees)?;
        keys.serialize_entry("fingerprint", &self.plan.fingerprint().to_string())?;
        keys.serialize_entry("buffers", &buffers)?;
        keys.serialize_entry("groups", &PerGroup(self, |members| members))?;
        if let Some(links) = self.links() {
            let crossed = |members| {
                let link = links.crossed_by(members)?;
                Some(LinkKeys {
                    level: link.level(),
                    gb_per_s: link.bandwidth().map(|rate| rate.gb_per_s()),
                })
            };
            keys.serialize_entry("links", &PerGroup(self, crossed))?;
        }
        keys.end()
    }
}
