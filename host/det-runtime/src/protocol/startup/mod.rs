//! Making a job's first group.

#[cfg(any(feature = "mpi", all(test, target_os = "linux")))]
mod network;
#[cfg(target_os = "linux")]
mod rendezvous;
#[cfg(target_os = "linux")]
mod store;

use std::sync::Arc;

use shardwright_det_pipeline::Shape;

use super::group::Roster;
use super::world::{Links, Place};
use super::{Endpoint, Group, World};
use crate::local::{Machine, SharedState};
use crate::{Error, Options};
#[cfg(any(feature = "mpi", all(test, target_os = "linux")))]
pub use network::over_network;
#[cfg(target_os = "linux")]
pub use store::from_store;

/// A job's name, and what is known about it.
#[derive(Clone, Copy)]
pub struct JobName<'a> {
    pub text: &'a str,
    /// Whether an earlier launch may have used it, and left a rank behind.
    pub may_be_reused: bool,
    /// Asked again and again during the rendezvous. An error says why it can never succeed.
    pub check: &'a dyn Fn(Waiting) -> Result<(), Error>,
}

#[derive(Clone, Copy)]
pub enum Waiting {
    /// This is the first rank, and it is listening.
    ForOthers,
    /// This rank has found nobody listening, for so long.
    ForFirstRank(std::time::Duration),
}

impl<'a> JobName<'a> {
    /// A name that was made for this launch alone.
    pub fn unique(text: &'a str) -> Self {
        Self {
            text,
            may_be_reused: false,
            check: &|_| Ok(()),
        }
    }
}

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
        Ok(Endpoint::new(Group::new(
            world,
            Arc::default(),
            1,
            roster,
            state.clone(),
        )))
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
    let settings = rendezvous::Settings::new(shape, options);
    let machine = rendezvous::meet(
        job,
        &members,
        rank as usize,
        settings,
        &mut options.deadline(),
    )?;
    bootstrap(
        Links {
            rank,
            machine,
            network: None,
            places: places_of(shape),
        },
        options,
    )?
    .subgroup(&members)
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
    Ok(Endpoint::new(Group::new(
        world,
        Arc::default(),
        Group::BOOTSTRAP,
        roster,
        state,
    )))
}

#[cfg(not(target_os = "linux"))]
pub fn shared_memory(_: JobName<'_>, _: u32, _: Shape<'_>, _: &Options) -> Result<Endpoint, Error> {
    Err(Error::Setup(
        "shared memory between processes needs Linux".into(),
    ))
}

#[cfg(not(target_os = "linux"))]
pub fn from_store(_: &dyn crate::Store, _: u32, _: u32, _: &Options) -> Result<Endpoint, Error> {
    Err(Error::Setup(
        "shared memory between processes needs Linux".into(),
    ))
}
