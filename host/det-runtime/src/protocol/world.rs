//! What a rank has once, for all its groups.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use super::messages::{EVERY_GROUP, Messages, Packet};
use crate::local::{Machine, Owner};
use crate::network::Connection;
use crate::{Options, lock};

/// How long a rank that fails or leaves goes on trying to tell the others.
const FAREWELL: Duration = Duration::from_millis(200);

/// Where a rank is, as seen from this one.
#[derive(Clone, Copy)]
pub struct Place {
    /// Equal for ranks of one server.
    pub server: u32,
    /// Its number on this machine, if it is here.
    pub on_machine: Option<usize>,
}

/// The ways from this rank to the others.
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

pub struct World {
    pub links: Links,
    pub options: Options,
    pub owner: Owner,
    /// The thread that made all ranks of the job, if they are threads.
    pub creator: Option<ThreadId>,
    /// How many groups this rank has numbered.
    pub groups_led: AtomicU64,
    /// Whether the rank's inbox says why it last gave up on a group.
    pub shows_last_fault: AtomicBool,
    messages: Mutex<Messages>,
}

impl World {
    pub fn new(links: Links, options: &Options, creator: Option<ThreadId>) -> Arc<Self> {
        Arc::new(Self {
            messages: Mutex::new(Messages::new(&links)),
            links,
            options: *options,
            owner: Owner::this_process(),
            creator,
            groups_led: AtomicU64::new(0),
            shows_last_fault: AtomicBool::new(false),
        })
    }

    pub fn messages(&self) -> MutexGuard<'_, Messages> {
        lock(&self.messages)
    }

    /// Sends a packet about a group to some world ranks, and waits a little for it to leave.
    pub fn tell(&self, group: u64, ranks: impl Iterator<Item = u32>, packet: &Packet) {
        let mut ranks = ranks.peekable();
        if ranks.peek().is_none() {
            return;
        }
        let mut messages = self.messages();
        ranks.for_each(|rank| messages.send(rank, group, packet.clone()));
        drop(messages);
        let start = Instant::now();
        while !self.messages().flush(&self.links, group) && start.elapsed() < FAREWELL {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// What this rank says when it leaves a group, after so many collective calls.
    pub fn farewell(&self, collectives: u64) -> Packet {
        let own_index = self.links.place(self.links.rank).on_machine;
        Packet::Left {
            collectives,
            last_fault: own_index.map_or(0, |me| self.links.machine.last_fault(me)),
        }
    }
}

impl Drop for World {
    /// Other machines may count this rank into a group that it failed to join, and so never left.
    fn drop(&mut self) {
        if let Some(connection) = &self.links.network {
            let contacted = (0..connection.ranks()).filter(|&rank| connection.has_contacted(rank));
            self.tell(EVERY_GROUP, contacted, &self.farewell(0));
        }
    }
}
