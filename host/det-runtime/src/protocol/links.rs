//! The ways from this rank to the others.

use std::sync::Arc;

use crate::local::Machine;
use crate::network::Connection;

/// Where a rank is, as seen from this one.
#[derive(Clone, Copy)]
pub struct Place {
    /// Equal for ranks of one server.
    pub server: u32,
    /// Its number on this machine, if it is here.
    pub on_machine: Option<usize>,
}

pub struct Links {
    pub rank: u32,
    pub machine: Machine,
    /// Without a network, all ranks share memory, whatever their servers.
    pub network: Option<Arc<Connection>>,
    /// By world rank.
    pub places: Arc<[Place]>,
}

impl Links {
    pub fn place(&self, rank: u32) -> Place {
        self.places[rank as usize]
    }

    /// A rank's number on this machine, if data goes to it through shared memory.
    pub fn through_memory(&self, rank: u32) -> Option<usize> {
        let place = self.place(rank);
        let is_near = self.network.is_none() || place.server == self.place(self.rank).server;
        place.on_machine.filter(|_| is_near)
    }

    /// Whether a packet for a rank needs no new connection. Opening one to every rank, only to say
    /// that we are leaving, would not scale.
    pub fn is_open_to(&self, rank: u32) -> bool {
        let has_contacted = self
            .network
            .as_ref()
            .is_some_and(|connection| connection.has_contacted(rank));
        has_contacted || self.through_memory(rank).is_some()
    }
}
