//! Ascend rank tables, which tell HCCL where each rank is.

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;
use std::path::Path;

use serde_json::{Value, json};
use shardwright_topology::{Bytes, Rank};

use crate::Error;
use crate::input::{Fields, parse_json, read_text};

const FILE_LIMIT: Bytes = Bytes(256 << 20);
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
    /// The port that it listens on.
    pub port: Option<u16>,
    /// Its number within a super-pod.
    pub super_device_id: Option<u32>,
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
        }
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
            if !(1..=64).contains(&id.chars().count()) {
                return Err(format!(
                    "a server_id has 1 to 64 characters, not {}",
                    id.chars().count()
                ));
            }
            if !names.insert(id) {
                return Err(format!("server {id:?} is listed twice"));
            }
            if devices.is_empty() {
                return Err(format!("server {id:?} has no device"));
            }
            let mut indices = HashSet::new();
            for &RankDevice {
                rank, device_id, ..
            } in devices
            {
                let outside = || {
                    format!(
                        "server {id:?} has rank {rank}, but {ranks} devices make ranks 0 to {}",
                        ranks - 1
                    )
                };
                if let Some(other) = homes
                    .get_mut(rank.0 as usize)
                    .ok_or_else(outside)?
                    .replace(home)
                {
                    return Err(format!(
                        "rank {rank} is listed twice, on servers {:?} and {id:?}",
                        servers[other].id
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

    /// Reads a file of up to 256 MiB.
    ///
    /// # Errors
    /// If it cannot be read, or as [`parse`](Self::parse).
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::parse(
            &read_text(path.as_ref(), FILE_LIMIT)?,
            &path.as_ref().display().to_string(),
        )
    }

    /// Reads the text of a table. Unknown keys are ignored, and errors name `place`.
    ///
    /// # Errors
    /// If its version is unknown, its status is not `completed`, its counts disagree, or as [`new`](Self::new).
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        let value = parse_json(text, place)?;
        let table = Fields::new(&value, place)?;
        let version = table.required("version", name)?;
        if !VERSIONS
            .iter()
            .any(|known| known.parse::<f64>() == version.parse())
        {
            return Err(table.error(format!(
                "version {version:?} is not supported; {} are",
                VERSIONS.join(" and ")
            )));
        }
        let status = table.required("status", name)?;
        if !status.eq_ignore_ascii_case("completed") {
            return Err(table.error(format!(
                "status is {status:?}, and the table is ready only when it is \"completed\""
            )));
        }
        let mut pods = BTreeMap::new();
        for pod in table.objects("super_pod_list")?.unwrap_or_default() {
            for server in pod.required("server_list", Fields::objects)? {
                let id = server.required("server_id", name)?;
                if pods
                    .insert(id.clone(), pod.required("super_pod_id", name)?)
                    .is_some()
                {
                    return Err(pod.error(format!("server {id:?} is in a super-pod already")));
                }
            }
        }
        let mut servers = Vec::new();
        for server in table.required("server_list", Fields::objects)? {
            let id = server.required("server_id", name)?;
            let devices = server
                .required("device", Fields::objects)?
                .iter()
                .map(device)
                .collect::<Result<_, _>>()?;
            servers.push(RankServer {
                super_pod: pods.remove(&id),
                id,
                devices,
                host_ip: address(&server, "host_ip")?,
            });
        }
        if let Some(id) = pods.keys().next() {
            return Err(table.error(format!(
                "super_pod_list names server {id:?}, which server_list lacks"
            )));
        }
        if let Some(count) = table
            .count("server_count")?
            .filter(|&count| count as usize != servers.len())
        {
            return Err(table.error(format!(
                "server_count is {count}, but server_list has {}",
                servers.len()
            )));
        }
        Self::checked(servers).map_err(|problem| table.error(problem))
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

    /// All ranks, server by server. Unless servers interleave, they ascend.
    pub fn rank_order(&self) -> impl Iterator<Item = Rank> + Clone {
        self.servers
            .iter()
            .flat_map(|server| &server.devices)
            .map(|device| device.rank)
    }

    /// The rank after each server's last: the cluster's shape, as a schedule's `Shape::from_ends` takes it.
    ///
    /// # Errors
    /// If servers' ranks interleave, which neither HCCL nor a schedule accepts.
    pub fn server_ends(&self) -> Result<Vec<u64>, Error> {
        if let Some(rank) = self.homes.windows(2).position(|pair| pair[0] > pair[1]) {
            let [between, around] = [rank, rank + 1].map(|rank| &self.servers[self.homes[rank]].id);
            let problem = format!(
                "servers interleave: rank {rank} of {between:?} lies between ranks of {around:?}; HCCL needs consecutive ranks on each server"
            );
            return Err(Error::invalid(PLACE, problem));
        }
        let lasts = self
            .servers
            .iter()
            .filter_map(|server| server.devices.last());
        Ok(lasts.map(|device| u64::from(device.rank.0) + 1).collect())
    }

    /// The file for HCCL: of version 1.2 if it has anything of super-pods, and else 1.0.
    ///
    /// # Errors
    /// If HCCL would refuse it: servers interleave, or a device has no address although it needs the network.
    pub fn to_json(&self) -> Result<String, Error> {
        self.server_ends()?;
        let first_pod = &self.servers[0].super_pod;
        let is_one_pod = first_pod.is_some()
            && self
                .servers
                .iter()
                .all(|server| server.super_pod == *first_pod);
        let devices = || self.servers.iter().flat_map(|server| &server.devices);
        if let Some(device) =
            devices().find(|device| device.ip.is_none() && self.servers.len() > 1 && !is_one_pod)
        {
            let problem = format!(
                "rank {} has no device_ip, which HCCL needs between servers",
                device.rank
            );
            return Err(Error::invalid(PLACE, problem));
        }
        let mut pods = Vec::<(&str, Vec<Value>)>::new();
        for (pod, id) in self
            .servers
            .iter()
            .filter_map(|server| Some((server.super_pod.as_deref()?, &server.id)))
        {
            match pods.iter_mut().find(|(name, _)| *name == pod) {
                Some((_, members)) => members.push(json!({"server_id": id})),
                None => pods.push((pod, vec![json!({"server_id": id})])),
            }
        }
        let has_pods = !pods.is_empty() || devices().any(|device| device.super_device_id.is_some());
        let mut table = json!({
            "status": "completed",
            "version": VERSIONS[usize::from(has_pods)],
            "server_count": self.servers.len().to_string(),
            "server_list": self.servers.iter().map(format_server).collect::<Value>(),
        });
        if !pods.is_empty() {
            table["super_pod_list"] = pods
                .into_iter()
                .map(|(id, members)| json!({"super_pod_id": id, "server_list": members}))
                .collect();
        }
        Ok(format!("{table:#}\n"))
    }
}

/// Text, which may have been written as a number.
fn name(fields: &Fields<'_>, key: &str) -> Result<Option<String>, Error> {
    match fields.get(key) {
        Some(Value::Number(number)) => Ok(Some(number.to_string())),
        _ => Ok(fields.text(key)?.map(|text| text.trim().to_owned())),
    }
}

/// The vendor's tools write an empty string, or `reserve`, where there is no address.
fn address(fields: &Fields<'_>, key: &str) -> Result<Option<IpAddr>, Error> {
    let given = name(fields, key)?.filter(|text| !matches!(text.as_str(), "" | "reserve"));
    given
        .map(|text| {
            text.parse()
                .map_err(|_| fields.error(format!("{key} is {text:?}, which is no IP address")))
        })
        .transpose()
}

fn device(fields: &Fields<'_>) -> Result<RankDevice, Error> {
    let optional = |key| {
        if fields.get(key).is_some_and(|value| value == "") {
            Ok(None)
        } else {
            fields.count(key)
        }
    };
    let port = |port| {
        u16::try_from(port)
            .map_err(|_| fields.error(format!("device_port is {port}, and must be below 65536")))
    };
    Ok(RankDevice {
        rank: Rank(fields.required("rank_id", Fields::count)?),
        device_id: fields.required("device_id", Fields::count)?,
        ip: address(fields, "device_ip")?,
        port: optional("device_port")?.map(port).transpose()?,
        super_device_id: optional("super_device_id")?,
    })
}

/// HCCL wants numbers as strings, and absent keys left out.
fn format_server(server: &RankServer) -> Value {
    fn entry(key: &str, value: Option<impl ToString>) -> Option<(String, Value)> {
        Some((key.into(), value?.to_string().into()))
    }
    let devices = server.devices.iter().map(|device| {
        let entries = [
            entry("device_id", Some(device.device_id)),
            entry("super_device_id", device.super_device_id),
            entry("device_ip", device.ip),
            entry("device_port", device.port),
            entry("rank_id", Some(device.rank)),
        ];
        entries.into_iter().flatten().collect::<Value>()
    });
    let entries = [
        entry("server_id", Some(&server.id)),
        entry("host_ip", server.host_ip),
        Some(("device".into(), devices.collect())),
    ];
    entries.into_iter().flatten().collect()
}
