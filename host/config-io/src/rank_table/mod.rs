//! Ascend rank tables, which tell HCCL where each rank is.

mod read;
mod rules;
mod write;

use std::collections::HashSet;
use std::net::IpAddr;

use shardwright_topology::Rank;

use crate::Error;

const VERSIONS: [&str; 2] = ["1.0", "1.2"];
const PLACE: &str = "rank table";

/// One device of a [`RankServer`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankDevice {
    /// Its rank in the job.
    pub rank: Rank,
    /// Its physical index in the server.
    pub device_id: u32,
    /// The address of its own network port.
    pub ip: Option<IpAddr>,
    /// Further addresses, which follow the first in `device_ip` after commas.
    pub more_ips: Vec<IpAddr>,
    /// The port that it listens on.
    pub port: Option<u16>,
    /// Its number within a super-pod.
    pub super_device_id: Option<u32>,
    /// The addresses that it fails over to: `backup_device_ip`.
    pub backup_ips: Vec<IpAddr>,
    /// The port that it listens on there.
    pub backup_port: Option<u16>,
    /// The port of the host that its process listens on.
    pub host_port: Option<u16>,
}

impl RankDevice {
    /// A device with no optional field set.
    pub fn new(rank: Rank, device_id: u32) -> Self {
        Self {
            rank,
            device_id,
            ip: None,
            port: None,
            super_device_id: None,
            more_ips: Vec::new(),
            backup_ips: Vec::new(),
            backup_port: None,
            host_port: None,
        }
    }

    fn ips(&self) -> impl Iterator<Item = &IpAddr> {
        self.ip.iter().chain(&self.more_ips)
    }
}

/// One server of a [`RankTable`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RankServer {
    /// Its name, of up to 64 characters.
    pub id: String,
    /// Its devices.
    pub devices: Vec<RankDevice>,
    /// The address of the host.
    pub host_ip: Option<IpAddr>,
    /// The name of its super-pod.
    pub super_pod: Option<String>,
}

impl RankServer {
    /// A server with no optional field set.
    pub fn new(id: impl Into<String>, devices: Vec<RankDevice>) -> Self {
        Self {
            id: id.into(),
            devices,
            host_ip: None,
            super_pod: None,
        }
    }
}

/// Which server holds each rank of an Ascend job: a rank table of version 1.0 or 1.2.
///
/// ```
/// use shardwright_config_io::{RankDevice, RankServer, RankTable};
/// use shardwright_topology::Rank;
///
/// let devices = (0..8).map(|index| RankDevice::new(Rank(index), index)).collect();
/// let table = RankTable::new(vec![RankServer::new("server-0", devices)])?;
/// assert_eq!(RankTable::parse(&table.to_json()?, "ranks.json")?, table);
/// assert_eq!(table.server_ends()?, [8]);
/// # Ok::<(), shardwright_config_io::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RankTable {
    servers: Vec<RankServer>,
    /// The index of each rank's server.
    homes: Vec<usize>,
}

impl RankTable {
    /// A table of these servers, in any order.
    ///
    /// # Errors
    /// If a server is empty or named twice, a device is listed twice, or the ranks are not `0..n` once each.
    pub fn new(servers: Vec<RankServer>) -> Result<Self, Error> {
        Self::checked(servers).map_err(|problem| Error::invalid(PLACE, problem))
    }

    fn checked(mut servers: Vec<RankServer>) -> Result<Self, String> {
        servers
            .iter_mut()
            .for_each(|server| server.devices.sort_by_key(|device| device.rank));
        servers.sort_by_key(|server| server.devices.first().map(|device| device.rank));
        let ranks: usize = servers.iter().map(|server| server.devices.len()).sum();
        let (mut homes, mut names) = (vec![None; ranks], HashSet::new());
        for (home, RankServer { id, devices, .. }) in servers.iter().enumerate() {
            if let length @ (0 | 65..) = id.chars().count() {
                return Err(format!("a server_id has 1 to 64 characters, not {length}"));
            }
            if !names.insert(id) {
                return Err(format!("server {id:?} is listed twice"));
            }
            if devices.is_empty() {
                return Err(format!("server {id:?} has no device"));
            }
            let mut indices = HashSet::new();
            for device in devices {
                let (rank, device_id) = (device.rank, device.device_id);
                let Some(place) = homes.get_mut(rank.0 as usize) else {
                    let last = ranks - 1;
                    return Err(format!(
                        "server {id:?} has rank {rank}, but {ranks} devices make ranks 0 to {last}"
                    ));
                };
                if let Some(other) = place.replace(home) {
                    let other = &servers[other].id;
                    return Err(format!(
                        "rank {rank} is listed twice, on servers {other:?} and {id:?}"
                    ));
                }
                if !indices.insert(device_id) {
                    return Err(format!("server {id:?} lists device {device_id} twice"));
                }
            }
        }
        if ranks == 0 {
            return Err("server_list is empty".into());
        }
        Ok(Self {
            servers,
            homes: homes.into_iter().flatten().collect(),
        })
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.homes.len() as u32
    }

    /// The servers by lowest rank, each with its devices by rank, however the file listed them.
    pub fn servers(&self) -> &[RankServer] {
        &self.servers
    }

    /// The index in [`servers`](Self::servers) of the server that holds a rank.
    pub fn server_of(&self, rank: Rank) -> Option<usize> {
        self.homes.get(rank.0 as usize).copied()
    }

    /// The rank after each server's last: the cluster's shape, as a schedule's `Shape::from_ends` takes it.
    ///
    /// # Errors
    /// If servers' ranks interleave, which neither HCCL nor a schedule accepts.
    pub fn server_ends(&self) -> Result<Vec<u64>, Error> {
        if let Some(rank) = self.homes.windows(2).position(|pair| pair[0] > pair[1]) {
            let [between, around] = [rank, rank + 1].map(|rank| &self.servers[self.homes[rank]].id);
            let problem = format!(
                "servers interleave: rank {rank} of {between:?} lies between ranks of {around:?}; \
                 HCCL needs consecutive ranks on each server"
            );
            return Err(Error::invalid(PLACE, problem));
        }
        let servers = self.servers.iter();
        let lasts = servers.filter_map(|server| server.devices.last());
        Ok(lasts.map(|device| u64::from(device.rank.0) + 1).collect())
    }

    fn devices(&self) -> impl Iterator<Item = &RankDevice> {
        self.servers.iter().flat_map(|server| &server.devices)
    }
}
