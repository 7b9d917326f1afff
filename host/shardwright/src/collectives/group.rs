//! The flags that make a collective run over one group of a saved layout.

use std::path::PathBuf;

use anyhow::Context;
use shardwright_comm_groups::{Members, Rank};
use shardwright_config_io::input::parse_count;
use shardwright_config_io::{ClusterConfig, Links, SavedLayout};

#[derive(clap::Args)]
pub struct GroupArgs {
    /// A layout that `plan --output` saved; the collective runs over one of its groups
    #[arg(long = "layout", value_name = "FILE", conflicts_with_all = ["ranks", "servers", "per_server", "load"])]
    saved_layout: Option<PathBuf>,
    /// Which of the layout's groups, by a name that `groups` knows
    #[arg(
        long,
        value_name = "NAME",
        default_value = "dp-cp",
        requires = "saved_layout"
    )]
    group: String,
    /// Take the group of that name that holds this rank of the job [default: the first group]
    #[arg(long, value_name = "R", value_parser = parse_count, requires = "saved_layout")]
    group_of: Option<u32>,
}

/// One group on its cluster. A rank of the collective is a position in the group.
#[derive(serde::Serialize)]
pub struct Group {
    pub name: String,
    #[serde(rename = "ranks")]
    pub members: Members<'static>,
    #[serde(skip)]
    pub server_ends: Vec<u64>,
    #[serde(skip)]
    pub cluster: ClusterConfig,
}

impl GroupArgs {
    /// The group on `cluster`, or else on the layout's own.
    pub fn load(&self, cluster: Option<&ClusterConfig>) -> anyhow::Result<Option<Group>> {
        let Some(path) = &self.saved_layout else {
            return Ok(None);
        };
        let saved = SavedLayout::read(path)?;
        let (meshes, name) = (saved.meshes(), &self.group);
        let family = meshes.family(name)?;
        let members = match self.group_of {
            None => family.get(0),
            Some(rank) => family.group_of(Rank(rank)).map(|(_, members)| members),
        };
        let members = members.with_context(|| {
            format!(
                "no {name} group of the layout's {} ranks holds rank {}",
                meshes.world(),
                self.group_of.unwrap_or(0)
            )
        })?;
        let cluster = cluster.unwrap_or(saved.cluster());
        let links = Links::in_order(meshes.world(), cluster.cluster())?;
        Ok(Some(Group {
            name: name.clone(),
            members,
            server_ends: links.server_ends(members)?,
            cluster: cluster.clone(),
        }))
    }
}
