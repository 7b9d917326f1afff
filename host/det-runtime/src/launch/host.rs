//! What a process can find out about its host, and about who started it.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, hash};

/// A job name that no other launch has.
pub fn fresh_name() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::process::id()))
}

/// The error for a job that shared memory cannot serve, with the `evidence` for that.
pub fn several_hosts(evidence: &str) -> Error {
    Error::Setup(format!(
        "{evidence}: shared memory does not reach other hosts, \
         so start the job with mpirun or srun and use the MPI back end"
    ))
}

/// Whether a host name or an address is known to be that of another machine.
pub fn is_elsewhere(address: &str) -> bool {
    // Only an address of this machine can be bound. Nothing is sent.
    let bound = std::net::UdpSocket::bind((address, 0));
    bound.is_err_and(|error| error.kind() == std::io::ErrorKind::AddrNotAvailable)
}

fn read_proc(file: &str) -> String {
    std::fs::read_to_string(format!("/proc/{file}"))
        .unwrap_or_default()
        .trim()
        .to_owned()
}

#[derive(Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    /// Equal where processes reach each other's sockets, and so can share memory: under one running
    /// kernel, in one network namespace.
    pub id: u64,
}

impl Host {
    pub fn this_one() -> Self {
        let name = read_proc("sys/kernel/hostname");
        let boot = read_proc("sys/kernel/random/boot_id");
        let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let id = hash::of_text(&format!("{name} {boot} {}", namespace.display()));
        Self { name, id }
    }
}

/// The parent of a process, and its start since the machine booted.
fn parent_and_start(process: &str) -> Option<(u32, Duration)> {
    const PARENT_FIELD: usize = 1;
    const START_FIELD: usize = 19;
    let status = read_proc(&format!("{process}/stat"));
    // The fields follow the program's name, which is in brackets and may hold anything.
    let fields: Vec<&str> = status.rsplit_once(')')?.1.split_whitespace().collect();
    let hundredths: u64 = fields.get(START_FIELD)?.parse().ok()?;
    Some((
        fields.get(PARENT_FIELD)?.parse().ok()?,
        Duration::from_millis(10 * hundredths),
    ))
}

/// Times since the machine booted, or zero where the system does not say.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProcessTimes {
    pub started: Duration,
    pub now: Duration,
}

impl ProcessTimes {
    pub fn now() -> Self {
        let uptime = read_proc("uptime")
            .split(' ')
            .next()
            .and_then(|seconds| seconds.parse().ok());
        Self {
            started: parent_and_start("self")
                .map(|(_, started)| started)
                .unwrap_or_default(),
            now: uptime.map(Duration::from_secs_f64).unwrap_or_default(),
        }
    }
}

/// Identifies the launcher that set `variable`: the nearest ancestor that does not have it itself.
pub fn launcher_process(variable: &str) -> Option<String> {
    let assignment = format!("{variable}=");
    let (mut ancestor, _) = parent_and_start("self")?;
    loop {
        let (parent, started) = parent_and_start(&ancestor.to_string())?;
        let environment = std::fs::read(format!("/proc/{ancestor}/environ")).ok()?;
        if !environment
            .split(|&byte| byte == 0)
            .any(|entry| entry.starts_with(assignment.as_bytes()))
        {
            return Some(format!("process {ancestor} of {started:?}"));
        }
        ancestor = parent;
    }
}
