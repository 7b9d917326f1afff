//! The slowest link that a group crosses.

use std::fmt;

use anyhow::ensure;
use shardwright_comm_groups::{Members, Rank};
use shardwright_config_io::RankTable;
use shardwright_topology::Cluster;

/// A level of the network: 0 joins the devices of a server.
#[derive(Clone, Copy, PartialEq, serde::Serialize)]
pub struct Link {
    level: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    gb_per_s: Option<f64>,
    #[serde(skip)]
    has_several_networks: bool,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.level {
            0 => f.write_str("in a server"),
            level if self.has_several_networks => write!(f, "between servers, level {level}"),
            _ => f.write_str("between servers"),
        }?;
        self.gb_per_s.map_or(Ok(()), |rate| {
            write!(f, ", {} GB/s", (rate * 10.0).round() / 10.0)
        })
    }
}

/// Where ranks are. A rank table places them; a cluster has the speeds, and places them in order if there is no table.
pub struct Links<'a> {
    table: Option<&'a RankTable>,
    cluster: Option<&'a Cluster>,
}

impl<'a> Links<'a> {
    /// `None` if neither is given.
    pub fn new(
        devices: u32,
        table: Option<&'a RankTable>,
        cluster: Option<&'a Cluster>,
    ) -> anyhow::Result<Option<Self>> {
        let links = Self { table, cluster };
        if let Some(levels) = cluster.map(|cluster| cluster.machine().levels()) {
            levels.top_level(devices)?;
            let (room, servers) = (
                levels.per_server().unwrap_or(u32::MAX),
                table.map_or(&[][..], RankTable::servers),
            );
            for server in servers {
                let held = server.devices.len();
                ensure!(
                    held as u32 <= room,
                    "server {:?} has {held} devices, but the cluster's have {room}",
                    server.id
                );
            }
            levels.level_between(Rank(0), links.first_device(servers.len().saturating_sub(1)))?;
        }
        Ok((table.is_some() || cluster.is_some()).then_some(links))
    }

    /// Where a server of the table starts in the cluster.
    fn first_device(&self, server: usize) -> Rank {
        let room = self
            .cluster
            .and_then(|cluster| cluster.machine().levels().per_server());
        Rank((server as u32).saturating_mul(room.unwrap_or(0)))
    }

    /// `None` for a lone rank.
    pub fn crossed_by(&self, group: Members<'_>) -> Option<Link> {
        if group.size() == 1 {
            return None;
        }
        let (mut ends, mut level, mut has_several_networks) =
            ((group.first(), group.last()), 0, false);
        if let Some(table) = self.table {
            let homes = || group.ranks().filter_map(|rank| table.server_of(rank));
            let (first, last) = (homes().min()?, homes().max()?);
            let pod = |server: usize| &table.servers()[server].super_pod;
            ends = (self.first_device(first), self.first_device(last));
            level = usize::from(first != last)
                + usize::from(homes().any(|home| pod(home) != pod(first)));
            has_several_networks = pod(first).is_some();
        }
        let Some(machine) = self.cluster.map(Cluster::machine) else {
            return Some(Link {
                level,
                gb_per_s: None,
                has_several_networks,
            });
        };
        let top = machine.links().len() - 1;
        // Super-pods are the table's word; without them, the cluster's units decide.
        if !has_several_networks {
            level = machine.levels().level_between(ends.0, ends.1).ok()?;
        }
        let level = level.min(top);
        Some(Link {
            level,
            gb_per_s: Some(machine.links()[level].bandwidth().gb_per_s()),
            has_several_networks: top > 1,
        })
    }
}
