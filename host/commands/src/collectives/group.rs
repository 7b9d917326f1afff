//! The options that make a collective run over one group of a saved layout.

use shardwright_comm_groups::{Members, Rank};
#[cfg(feature = "clap")]
use shardwright_config_io::input::parse_count;
use shardwright_config_io::{ClusterConfig, Links, options};

use crate::request::needs;
use crate::{Error, Input};

options! {
    /// One group of a saved layout.
    pub struct GroupOptions {
        /// A layout that `plan --output` saved; the collective runs over one of its groups
        #[arg(long, value_name = "FILE")]
        pub layout: Option<Input>,
        /// Which of the layout's groups, by a name that `groups` knows [default: dp-cp]
        #[arg(long, value_name = "NAME")]
        pub group: Option<String>,
        /// Take the group of that name that holds this rank of the job [default: the first group]
        #[arg(long, value_name = "R", value_parser = parse_count)]
        pub group_of: Option<u32>,
    }
}

/// One group on its cluster. A rank of the collective is a position in the group.
#[derive(Clone, Debug, serde::Serialize)]
pub struct PlacedGroup {
    /// The name of its kind.
    pub name: String,
    /// Its ranks in the job.
    #[serde(rename = "ranks")]
    pub members: Members<'static>,
    #[serde(skip)]
    pub(crate) server_ends: Vec<u64>,
    #[serde(skip)]
    pub(crate) cluster: ClusterConfig,
}

impl GroupOptions {
    /// The group on `cluster`, or else on the layout's own.
    pub(crate) fn load(
        &self,
        cluster: Option<&ClusterConfig>,
    ) -> Result<Option<PlacedGroup>, Error> {
        let has_layout = ("--layout", self.layout.is_some());
        needs(("--group", self.group.is_some()), has_layout)?;
        needs(("--group-of", self.group_of.is_some()), has_layout)?;
        let Some(saved) = self.layout.as_ref().map(Input::layout).transpose()? else {
            return Ok(None);
        };
        let meshes = saved.meshes();
        let name = self.group.as_deref().unwrap_or("dp-cp");
        let family = meshes.family(name)?;
        let members = match self.group_of {
            None => family.get(0),
            Some(rank) => family.group_of(Rank(rank)).map(|(_, members)| members),
        };
        let members = members.ok_or_else(|| {
            let ranks = meshes.world();
            let rank = self.group_of.unwrap_or(0);
            Error::Invalid(format!(
                "no {name} group of the layout's {ranks} ranks holds rank {rank}"
            ))
        })?;
        let cluster = cluster.unwrap_or(saved.cluster());
        let links = Links::in_order(meshes.world(), cluster.cluster())?;
        Ok(Some(PlacedGroup {
            name: name.to_owned(),
            members,
            server_ends: links.server_ends(members)?,
            cluster: cluster.clone(),
        }))
    }
}
