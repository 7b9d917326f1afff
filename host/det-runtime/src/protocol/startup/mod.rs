//! Making a job's first group.

mod meeting;
#[cfg(any(feature = "mpi", all(test, target_os = "linux")))]
mod network;
#[cfg(target_os = "linux")]
mod rendezvous;
#[cfg(target_os = "linux")]
mod store;

use std::sync::Arc;

use shardwright_det_pipeline::Shape;

use super::group::Roster;
use super::links::{Links, Place};
use super::{Endpoint, Group, World};
use crate::local::{Machine, SharedState};
use crate::{Error, Options};
pub use meeting::{JobName, Store, Waiting};
#[cfg(any(feature = "mpi", all(test, target_os = "linux")))]
pub use network::over_network;
#[cfg(target_os = "linux")]
pub use store::from_store;

/// The places of the ranks of a shape that all run on one machine.
fn places_of(shape: Shape<'_>) -> Arc<[Place]> {
    let place = |rank| Place {
        server: shape.server_of(rank).unwrap_or(0),
        on_machine: Some(rank as usize),
    };
    (0..shape.ranks()).map(place).collect()
}

pub fn threads(shape: Shape<'_>, options: &Options) -> Result<Vec<Endpoint>, Error> {
    let machines = Machine::of_threads(shape.ranks() as usize, options.scratch_bytes)?;
    let state = SharedState::private(machines.len())?;
    let places = places_of(shape);
    let members: Arc<[u32]> = (0..shape.ranks()).collect();
    let endpoint = |(rank, machine)| {
        let links = Links {
            rank,
            machine,
            network: None,
            places: places.clone(),
        };
        let world = World::new(links, options, Some(std::thread::current().id()));
        let roster = Roster::new(&world, members.clone(), rank)?;
        let group = Group::new(world, Arc::default(), Group::THREADS, roster, state.clone());
        Ok(Endpoint::new(group))
    };
    (0..).zip(machines).map(endpoint).collect()
}

#[cfg(target_os = "linux")]
pub fn shared_memory(
    job: JobName<'_>,
    rank: u32,
    shape: Shape<'_>,
    options: &Options,
) -> Result<Endpoint, Error> {
    let ranks = shape.ranks();
    if rank >= ranks {
        return Err(Error::Setup(format!(
            "there is no rank {rank} in a job of {ranks}"
        )));
    }
    Machine::check_size(ranks as usize)?;
    let members: Vec<u32> = (0..ranks).collect();
    let links = Links {
        rank,
        machine: rendezvous::meet(job, &members, rank as usize, shape, options)?,
        network: None,
        places: places_of(shape),
    };
    bootstrap(links, options)?.subgroup(&members)
}

/// A group of all ranks that can only send packets. They make their first communicator in it, as
/// they would a subgroup.
#[cfg(target_os = "linux")]
fn bootstrap(links: Links, options: &Options) -> Result<Endpoint, Error> {
    let rank = links.rank;
    let state = SharedState::private(1)?;
    let members = (0..links.places.len() as u32).collect();
    let world = World::new(links, options, None);
    let mut roster = Roster::new(&world, members, rank)?;
    roster.local = rank..rank + 1;
    let group = Group::new(world, Arc::default(), Group::BOOTSTRAP, roster, state);
    Ok(Endpoint::new(group))
}

#[cfg(not(target_os = "linux"))]
pub fn shared_memory(_: JobName<'_>, _: u32, _: Shape<'_>, _: &Options) -> Result<Endpoint, Error> {
    Err(Error::Setup(
        "shared memory between processes needs Linux".into(),
    ))
}

#[cfg(not(target_os = "linux"))]
pub fn from_store(
    _: &dyn Store,
    rank: u32,
    ranks: u32,
    options: &Options,
) -> Result<Endpoint, Error> {
    shared_memory(JobName::unique(""), rank, Shape::new(1, ranks)?, options)
}
