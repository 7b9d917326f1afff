//! Writing a rank table as HCCL reads it.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::{PLACE, RankServer, RankTable, VERSIONS};
use crate::Error;

impl RankTable {
    /// The file for HCCL: of version 1.2 if it has anything of super-pods, and else 1.0.
    ///
    /// # Errors
    /// If HCCL would refuse it: servers interleave, a device has no address although it needs the network,
    /// or as [`check`](Self::check).
    pub fn to_json(&self) -> Result<String, Error> {
        self.server_ends()?;
        self.check()?;
        let first_pod = &self.servers[0].super_pod;
        let is_one_pod = first_pod.is_some()
            && self
                .servers
                .iter()
                .all(|server| server.super_pod == *first_pod);

        if let Some(device) = self
            .devices()
            .find(|device| device.ip.is_none() && self.servers.len() > 1 && !is_one_pod)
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
        let has_pods = !pods.is_empty()
            || self
                .devices()
                .any(|device| device.super_device_id.is_some());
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

/// HCCL wants numbers as strings, and absent keys left out.
fn format_server(server: &RankServer) -> Value {
    fn entry(key: &str, value: Option<impl ToString>) -> Option<(String, Value)> {
        Some((key.into(), value?.to_string().into()))
    }
    let devices = server.devices.iter().map(|device| {
        let entries = [
            entry("device_id", Some(device.device_id)),
            entry("super_device_id", device.super_device_id),
            entry("device_ip", with_commas(device.ips())),
            entry("device_port", device.port),
            entry("backup_device_ip", with_commas(device.backup_ips.iter())),
            entry("backup_device_port", device.backup_port),
            entry("host_port", device.host_port),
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

fn with_commas<'a>(addresses: impl Iterator<Item = &'a IpAddr>) -> Option<String> {
    addresses
        .map(IpAddr::to_string)
        .reduce(|list, next| format!("{list},{next}"))
}
