//! Start-up over a network: finding out which ranks share a machine, and joining them.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use shardwright_det_pipeline::Shape;

use super::meeting::{decode, encode};
use super::{JobName, bootstrap, rendezvous};
use crate::launch::host::fresh_name;
use crate::local::Machine;
use crate::network::{Connection, End};
use crate::options::{Deadline, pause_polling};
use crate::protocol::fault::Cause;

use crate::protocol::links::{Links, Place};
use crate::protocol::{Endpoint, Fault, channel};
use crate::{Error, Options};

/// More than an encoded `Report` takes.
const REPORT_BYTES: usize = 32;

/// What each rank says about itself.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Report {
    host: u64,
    /// Ranks of one host only share memory if this is equal too.
    label: u32,
    scratch_bytes: u64,
}

/// What rank 0 makes of the reports.
#[derive(Serialize, Deserialize)]
enum Survey {
    Complete { job: String, reports: Vec<Report> },
    Late(u32),
    Gone(u32),
}

/// Sends or receives one message. The inner error is what to make of the rank at the other end.
fn transfer(
    connection: &Arc<Connection>,
    end: fn(u32) -> End,
    peer: u32,
    bytes: Vec<u8>,
    deadline: &mut Deadline,
) -> Result<Result<Vec<u8>, Survey>, Error> {
    let Ok(mut request) = connection.post(end(peer), channel::START_UP, bytes.into()) else {
        return Ok(Err(Survey::Gone(peer)));
    };
    loop {
        match request.is_complete() {
            Ok(true) => return Ok(Ok(request.into_bytes().unwrap_or_default())),
            Ok(false) if deadline.has_passed()? => return Ok(Err(Survey::Late(peer))),
            Ok(false) => pause_polling(deadline.waited()),
            Err(_) => return Ok(Err(Survey::Gone(peer))),
        }
    }
}

fn collect(
    connection: &Arc<Connection>,
    own: Report,
    deadline: &mut Deadline,
) -> Result<Survey, Error> {
    let mut reports = vec![own];
    for rank in 1..connection.ranks() {
        let room = vec![0; REPORT_BYTES];
        match transfer(connection, End::ReceiveFrom, rank, room, deadline)? {
            Ok(bytes) => reports.push(decode(&bytes)?),
            Err(failure) => return Ok(failure),
        }
    }
    Ok(Survey::Complete {
        job: fresh_name(),
        reports,
    })
}

fn survey(connection: &Arc<Connection>, own: Report, options: &Options) -> Result<Survey, Error> {
    if connection.rank != 0 {
        // Only rank 0 knows who is missing.
        let mut deadline = options.later_deadline();
        let room = vec![0; REPORT_BYTES * (2 + connection.ranks() as usize)];
        if let Err(failure) = transfer(connection, End::SendTo, 0, encode(&own), &mut deadline)? {
            return Ok(failure);
        }
        return transfer(connection, End::ReceiveFrom, 0, room, &mut deadline)?
            .map_or_else(Ok, |bytes| decode(&bytes));
    }
    let survey = collect(connection, own, &mut options.deadline())?;
    let bytes = encode(&survey);
    let mut deadline = options.deadline();
    // A rank that does not take its copy is named in the next step.
    for rank in 1..connection.ranks() {
        let _ = transfer(connection, End::SendTo, rank, bytes.clone(), &mut deadline)?;
    }
    Ok(survey)
}

/// Joins all ranks of a network. `host` is equal where ranks can share memory.
pub fn over_network(
    connection: &Arc<Connection>,
    host: u64,
    label: u32,
    options: &Options,
) -> Result<Endpoint, Error> {
    let own = Report {
        host,
        label,
        scratch_bytes: options.scratch_bytes,
    };
    let joined = survey(connection, own, options).and_then(|survey| match survey {
        Survey::Complete { job, reports } => join(connection, &job, &reports, options),
        Survey::Late(rank) => Err(Error::timeout(rank, options.timeout)),
        Survey::Gone(rank) => Err(Error::gone(rank)),
    });
    joined.inspect_err(|_| connection.network.note_failure())
}

fn join(
    connection: &Arc<Connection>,
    job: &str,
    reports: &[Report],
    options: &Options,
) -> Result<Endpoint, Error> {
    let first = reports[0].scratch_bytes;
    if let Some(rank) = reports
        .iter()
        .position(|report| report.scratch_bytes != first)
    {
        let second = reports[rank].scratch_bytes;
        return Err(Error::Setup(format!(
            "rank 0 has {first} bytes of scratch, and rank {rank} has {second}"
        )));
    }
    let rank = connection.rank;
    let host = reports[rank as usize].host;
    let members: Vec<u32> = (0..connection.ranks()).collect();
    let here: Vec<u32> = members
        .iter()
        .copied()
        .filter(|&other| reports[other as usize].host == host)
        .collect();
    let links = |machine, here: &[u32]| {
        let mut servers = HashMap::new();
        let places = members.iter().zip(reports).map(|(&other, report)| Place {
            server: *servers.entry((report.host, report.label)).or_insert(other),
            on_machine: here.binary_search(&other).ok(),
        });
        Links {
            rank,
            machine,
            network: Some(connection.clone()),
            places: places.collect(),
        }
    };
    let alone = |scratch_bytes| Ok(Machine::of_threads(1, scratch_bytes)?.remove(0));

    // Ranks of one host meet even if their labels differ, so that they notice each other's death.
    let machine = match here.binary_search(&rank) {
        Ok(me) if here.len() > 1 => {
            let name = format!("{job} {host:x}");
            let shape = Shape::new(1, here.len() as u32)?;
            rendezvous::meet(JobName::unique(&name), &here, me, shape, options)
        }
        _ => alone(options.scratch_bytes),
    };
    match machine {
        Ok(machine) => bootstrap(links(machine, &here), options)?.subgroup(&members),
        Err(error) => {
            // The other hosts are waiting for this one, and only the network reaches them.
            let fault = match error {
                Error::Gone { rank, .. } => Fault::gone(rank),
                Error::Timeout { rank, .. } => Fault::new(Cause::Timeout, rank),
                _ => Fault::gone(rank),
            };
            bootstrap(links(alone(0)?, &[rank]), options)?
                .group
                .fail(fault);
            Err(error)
        }
    }
}
