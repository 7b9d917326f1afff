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
        let servers = || self.servers.iter();
        let is_one_pod =
            first_pod.is_some() && servers().all(|server| server.super_pod == *first_pod);
        let needs_network = self.servers.len() > 1 && !is_one_pod;
        if needs_network && let Some(device) = self.devices().find(|device| device.ip.is_none()) {
            let rank = device.rank;
            let problem = format!("rank {rank} has no device_ip, which HCCL needs between servers");
            return Err(Error::invalid(PLACE, problem));
        }
        // The checks have shown that the servers of a super-pod are neighbours.
        let pods = self
            .servers
            .chunk_by(|a, b| a.super_pod == b.super_pod)
            .map(|pod| {
                let members =
                    Value::from_iter(pod.iter().map(|server| json!({"server_id": server.id})));
                json!({"super_pod_id": pod[0].super_pod, "server_list": members})
            });
        let mut super_ids = self.devices().map(|device| device.super_device_id);
        let has_pods = super_ids.any(|id| id.is_some());
        let mut table = json!({
            "status": "completed",
            "version": VERSIONS[usize::from(has_pods)],
            "server_count": self.servers.len().to_string(),
            "server_list": self.servers.iter().map(format_server).collect::<Value>(),
        });
        if first_pod.is_some() {
            table["super_pod_list"] = pods.collect();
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
