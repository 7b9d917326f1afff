//! What HCCL demands of a table's addresses and super-pods.

use std::collections::{HashMap, HashSet};

use super::{PLACE, RankTable};
use crate::Error;

impl RankTable {
    /// Checks the addresses and the super-pods as HCCL does. Reading a table does not, so that a faulty
    /// one can be opened and mended.
    ///
    /// # Errors
    /// If a `device_ip` is repeated, or IPv4 and IPv6 are mixed. With super-pods, also if a server is in none,
    /// the ranks of two interleave, or a `super_device_id` is missing or repeated within one.
    pub fn check(&self) -> Result<(), Error> {
        let checked = self
            .check_addresses()
            .and_then(|()| self.check_super_pods());
        checked.map_err(|problem| Error::invalid(PLACE, format!("HCCL would refuse it: {problem}")))
    }

    fn check_addresses(&self) -> Result<(), String> {
        let addresses = || {
            self.devices()
                .flat_map(|device| device.ips().map(|ip| (device.rank, ip)))
        };
        let mut owners = HashMap::new();
        for (rank, ip) in addresses() {
            if let Some(other) = owners.insert(ip, rank) {
                return Err(format!(
                    "device_ip {ip} is repeated, for ranks {other} and {rank}"
                ));
            }
        }
        match (
            addresses().find(|(_, ip)| ip.is_ipv4()),
            addresses().find(|(_, ip)| ip.is_ipv6()),
        ) {
            (Some((one, v4)), Some((other, v6))) => Err(format!(
                "IPv4 and IPv6 are mixed: rank {one} has {v4}, and rank {other} has {v6}"
            )),
            _ => Ok(()),
        }
    }

    fn check_super_pods(&self) -> Result<(), String> {
        if self.servers.iter().all(|server| server.super_pod.is_none()) {
            return Ok(());
        }
        let mut owners = HashMap::new();
        let mut pods = Vec::new();
        for server in &self.servers {
            let pod = server
                .super_pod
                .as_ref()
                .ok_or_else(|| format!("server {:?} is in no super-pod", server.id))?;
            pods.push(pod);
            for device in &server.devices {
                let rank = device.rank;
                let id = device.super_device_id.ok_or_else(|| {
                    format!("rank {rank} is in a super-pod and has no super_device_id")
                })?;
                if let Some(other) = owners.insert((pod, id), rank) {
                    return Err(format!(
                        "super_device_id {id} is repeated in super-pod {pod:?}, for ranks {other} and {rank}"
                    ));
                }
            }
        }
        let mut left = HashSet::new();
        for (rank, pair) in (1..).zip(self.homes.windows(2)) {
            let (before, here) = (pods[pair[0]], pods[pair[1]]);
            if before != here && left.contains(here) {
                return Err(format!(
                    "super-pods interleave: rank {rank} returns to {here:?} after ranks of {before:?}"
                ));
            }
            left.insert(before);
        }
        Ok(())
    }
}
