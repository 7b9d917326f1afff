//! Reading the forms of a rank table.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use serde_json::Value;
use shardwright_topology::{Bytes, Rank};

use super::{RankDevice, RankServer, RankTable, VERSIONS};
use crate::Error;
use crate::input::{Fields, parse_json, read_text};

const FILE_LIMIT: Bytes = Bytes(256 << 20);

impl RankTable {
    /// Reads a file of up to 256 MiB.
    ///
    /// # Errors
    /// If it cannot be read, or as [`parse`](Self::parse).
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::parse(&read_text(path, FILE_LIMIT)?, &path.display().to_string())
    }

    /// Reads the text of a table, also of the older template with a `group_list`. Unknown keys are ignored, and
    /// errors name `place`.
    ///
    /// # Errors
    /// If its version is unknown, its status is not `completed`, its counts disagree, or as [`new`](Self::new).
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        let value = parse_json(text, place)?;
        let table = Fields::new(&value, place)?;
        let has_instead = |key| table.get("server_list").is_none() && table.get(key).is_some();
        if has_instead("prefill_device_list") || has_instead("decode_device_list") {
            return Err(table.error(
                "this is vllm-ascend's table of prefill and decode devices, which gives no ranks; \
                 use HCCL's rank table, which has a server_list",
            ));
        }
        let is_older_template = has_instead("group_list");
        if !is_older_template {
            check_version(&table)?;
        }
        let status = table.required("status", name)?;
        if !status.eq_ignore_ascii_case("completed") {
            return Err(table.error(format!(
                "status is {status:?}, and the table is ready only when it is \"completed\""
            )));
        }
        let servers = if is_older_template {
            servers_of_instances(&table)
        } else {
            listed_servers(&table)
        }?;
        Self::checked(servers).map_err(|problem| table.error(problem))
    }
}

fn check_version(table: &Fields<'_>) -> Result<(), Error> {
    let version = table.required("version", name)?;
    let is_this = |known: &&str| known.parse::<f64>() == version.parse();
    if VERSIONS.iter().any(is_this) {
        return Ok(());
    }
    let known = VERSIONS.join(" and ");
    Err(table.error(format!("version {version:?} is not supported; {known} are")))
}

/// The objects in `list`, which must be as many as `count` says, if that is given.
fn counted<'a>(fields: &Fields<'a>, list: &str, count: &str) -> Result<Vec<Fields<'a>>, Error> {
    let objects = fields.required(list, Fields::objects)?;
    match fields.count(count)? {
        Some(stated) if stated as usize != objects.len() => Err(fields.error(format!(
            "{count} is {stated}, but {list} has {}",
            objects.len()
        ))),
        _ => Ok(objects),
    }
}

fn listed_servers(table: &Fields<'_>) -> Result<Vec<RankServer>, Error> {
    let mut pods = BTreeMap::new();
    for pod in table.objects("super_pod_list")?.unwrap_or_default() {
        for server in pod.required("server_list", Fields::objects)? {
            let id = server.required("server_id", name)?;
            let pod_id = pod.required("super_pod_id", name)?;
            if pods.insert(id.clone(), pod_id).is_some() {
                return Err(pod.error(format!("server {id:?} is in a super-pod already")));
            }
        }
    }
    let mut servers = Vec::new();
    for server in counted(table, "server_list", "server_count")? {
        let id = server.required("server_id", name)?;
        let devices = server.required("device", Fields::objects)?;
        let devices = devices
            .iter()
            .map(|fields| device(fields, fields))
            .collect::<Result<_, _>>()?;
        let host_ip = addresses(&server, "host_ip")?.first().copied();
        servers.push(RankServer {
            super_pod: pods.remove(&id),
            id,
            devices,
            host_ip,
        });
    }
    match pods.keys().next() {
        Some(id) => Err(table.error(format!(
            "super_pod_list names server {id:?}, which server_list lacks"
        ))),
        None => Ok(servers),
    }
}

/// The older template lists instances, each of which names its server. One with a single device has the rank.
fn servers_of_instances(table: &Fields<'_>) -> Result<Vec<RankServer>, Error> {
    let mut servers = BTreeMap::<String, Vec<RankDevice>>::new();
    for group in counted(table, "group_list", "group_count")? {
        for instance in counted(&group, "instance_list", "instance_count")? {
            let id = instance.required("server_id", name)?;
            let devices = instance.required("devices", Fields::objects)?;
            for fields in &devices {
                let has_own_rank = devices.len() > 1 || fields.get("rank_id").is_some();
                let device = device(fields, if has_own_rank { fields } else { &instance })?;
                servers.entry(id.clone()).or_default().push(device);
            }
        }
    }
    let servers = servers.into_iter();
    Ok(servers
        .map(|(id, devices)| RankServer::new(id, devices))
        .collect())
}

fn device(fields: &Fields<'_>, has_rank: &Fields<'_>) -> Result<RankDevice, Error> {
    let optional = |key| match fields.get(key) {
        Some(value) if value == "" => Ok(None),
        _ => fields.count(key),
    };
    let port = |key| {
        let too_high = |port| fields.error(format!("{key} is {port}, and must be below 65536"));
        optional(key)?
            .map(|port| u16::try_from(port).map_err(|_| too_high(port)))
            .transpose()
    };
    let mut ips = addresses(fields, "device_ip")?.into_iter();
    Ok(RankDevice {
        rank: Rank(has_rank.required("rank_id", Fields::count)?),
        device_id: fields.required("device_id", Fields::count)?,
        ip: ips.next(),
        more_ips: ips.collect(),
        port: port("device_port")?,
        super_device_id: optional("super_device_id")?,
        backup_ips: addresses(fields, "backup_device_ip")?,
        backup_port: port("backup_device_port")?,
        host_port: port("host_port")?,
    })
}

/// Text, which may have been written as a number.
fn name(fields: &Fields<'_>, key: &str) -> Result<Option<String>, Error> {
    match fields.get(key) {
        Some(Value::Number(number)) => Ok(Some(number.to_string())),
        _ => Ok(fields.text(key)?.map(|text| text.trim().to_owned())),
    }
}

/// Addresses between commas. The vendor's tools write an empty string, or `reserve`, where there is none.
fn addresses(fields: &Fields<'_>, key: &str) -> Result<Vec<IpAddr>, Error> {
    let list = name(fields, key)?.unwrap_or_default();
    let texts = list.split(',').map(str::trim);
    let refused = |text| fields.error(format!("{key} has {text:?}, which is no IP address"));
    let given = texts.filter(|text| !matches!(*text, "" | "reserve"));
    given
        .map(|text| text.parse().map_err(|_| refused(text)))
        .collect()
}
