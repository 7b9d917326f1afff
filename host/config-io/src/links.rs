//! Where the ranks of a group are, and the slowest link between them.

use std::fmt;

use shardwright_comm_groups::Members;
use shardwright_topology::{Bandwidth, Cluster, Rank};

use crate::{Error, RankTable};

/// The slowest link that a group crosses. It displays as `between servers, 25 GB/s`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossedLink {
    level: usize,
    bandwidth: Option<Bandwidth>,
    has_several_networks: bool,
}

impl CrossedLink {
    /// Its level in the network: 0 joins the devices of a server.
    pub fn level(&self) -> usize {
        self.level
    }

    /// One device's share of it, if a cluster was given.
    pub fn bandwidth(&self) -> Option<Bandwidth> {
        self.bandwidth
    }
}

impl fmt::Display for CrossedLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.level {
            0 => f.write_str("in a server"),
            level if self.has_several_networks => write!(f, "between servers, level {level}"),
            _ => f.write_str("between servers"),
        }?;
        self.bandwidth.map_or(Ok(()), |rate| {
            write!(f, ", {} GB/s", (rate.gb_per_s() * 10.0).round() / 10.0)
        })
    }
}

/// Where a job's ranks are. A rank table places them. A cluster has the speeds, and places them in
/// order if there is no table.
///
/// ```
/// use shardwright_comm_groups::{Family, Rank};
/// use shardwright_config_io::{ClusterConfig, Links, RankDevice, RankServer, RankTable};
///
/// let server = |name, ranks: [u32; 2]| {
///     RankServer::new(name, ranks.map(|rank| RankDevice::new(Rank(rank), rank % 2)).into())
/// };
/// let table = RankTable::new(vec![server("a", [0, 1]), server("b", [2, 3])])?;
/// let cluster = ClusterConfig::load("ascend-a2")?;
/// let links = Links::of_table(&table, Some(cluster.cluster()))?;
/// let even_ranks = Family::strided(4, 2, 2, 2)?.get(0).unwrap();
/// assert_eq!(links.crossed_by(even_ranks).unwrap().to_string(), "between servers, 25 GB/s");
/// assert_eq!(links.server_ends(even_ranks)?, [1, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Links<'a> {
    devices: u32,
    table: Option<&'a RankTable>,
    cluster: Option<&'a Cluster>,
}

impl<'a> Links<'a> {
    /// A job of so many devices, whose ranks fill the cluster's servers in order.
    ///
    /// # Errors
    /// If there are no devices, or more than the machine has.
    pub fn in_order(devices: u32, cluster: &'a Cluster) -> Result<Self, Error> {
        let levels = cluster.machine().levels();
        levels.top_level(devices).map_err(does_not_fit)?;
        Ok(Self {
            devices,
            table: None,
            cluster: Some(cluster),
        })
    }

    /// The ranks of a table. Its servers stand on the cluster's, in the order of their ranks.
    ///
    /// # Errors
    /// If the table has more servers than the cluster, or a larger one.
    pub fn of_table(table: &'a RankTable, cluster: Option<&'a Cluster>) -> Result<Self, Error> {
        let links = Self {
            devices: table.ranks(),
            table: Some(table),
            cluster,
        };
        let Some(levels) = cluster.map(|cluster| cluster.machine().levels()) else {
            return Ok(links);
        };
        levels.top_level(table.ranks()).map_err(does_not_fit)?;
        let room = levels.per_server().unwrap_or(u32::MAX) as usize;
        if let Some(server) = table.servers().iter().find(|s| s.devices.len() > room) {
            return Err(does_not_fit(format!(
                "server {:?} has {} devices, but the cluster's have {room}",
                server.id,
                server.devices.len()
            )));
        }
        let last = links.first_device(table.servers().len().saturating_sub(1));
        levels.level_between(Rank(0), last).map_err(does_not_fit)?;
        Ok(links)
    }

    fn per_server(&self) -> Option<u32> {
        self.cluster?.machine().levels().per_server()
    }

    /// Where a server of the table starts in the cluster.
    fn first_device(&self, server: usize) -> Rank {
        Rank((server as u32).saturating_mul(self.per_server().unwrap_or(0)))
    }

    /// The slowest link between a group's members. `None` for a lone rank, or a group that reaches
    /// outside the job.
    pub fn crossed_by(&self, group: Members<'_>) -> Option<CrossedLink> {
        if group.size() == 1 || group.last().0 >= self.devices {
            return None;
        }
        let mut ends = (group.first(), group.last());
        let mut level = 0;
        let mut has_super_pods = false;
        if let Some(table) = self.table {
            let homes = || group.ranks().filter_map(|rank| table.server_of(rank));
            let (first, last) = (homes().min()?, homes().max()?);
            let pod = |server: usize| &table.servers()[server].super_pod;
            ends = (self.first_device(first), self.first_device(last));
            level = usize::from(first != last)
                + usize::from(homes().any(|home| pod(home) != pod(first)));
            has_super_pods = pod(first).is_some();
        }
        let Some(machine) = self.cluster.map(Cluster::machine) else {
            return Some(CrossedLink {
                level,
                bandwidth: None,
                has_several_networks: has_super_pods,
            });
        };
        // If the table has super-pods, they give the level. Otherwise the cluster's units do.
        if !has_super_pods {
            level = machine.levels().level_between(ends.0, ends.1).ok()?;
        }
        let top = machine.links().len() - 1;
        let level = level.min(top);
        Some(CrossedLink {
            level,
            bandwidth: Some(machine.links()[level].bandwidth()),
            has_several_networks: top > 1,
        })
    }

    /// The position in a group at which each of its servers ends, which is what a schedule's
    /// `Shape::from_ends` takes.
    ///
    /// # Errors
    /// If the group reaches outside the job, or the table's servers interleave.
    pub fn server_ends(&self, group: Members<'_>) -> Result<Vec<u64>, Error> {
        if group.last().0 >= self.devices {
            let last = group.last();
            let devices = self.devices;
            let problem = format!("it holds rank {last}, but the job has {devices} ranks");
            return Err(Error::invalid("the group", problem));
        }
        let server_of = |rank: Rank| match self.table {
            Some(table) => table.server_of(rank),
            None => self.per_server().map(|size| (rank.0 / size) as usize),
        };
        self.table.map(RankTable::server_ends).transpose()?;
        let homes: Vec<_> = group.ranks().map(server_of).collect();
        let ends = homes.chunk_by(|a, b| a == b).scan(0, |end, run| {
            *end += run.len() as u64;
            Some(*end)
        });
        Ok(ends.collect())
    }
}

fn does_not_fit(problem: impl ToString) -> Error {
    Error::invalid("the job does not fit the cluster", problem)
}
