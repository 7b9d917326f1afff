//! What a rank has once, for all its groups.

use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use super::links::Links;
use super::messages::{EVERY_GROUP, Farewell, Messages, Packet};
use crate::local::Owner;
use crate::{Options, lock};

/// How long a rank that fails or leaves goes on trying to tell the others.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);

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
        while !self.messages().flush(&self.links, group) && start.elapsed() < FLUSH_TIMEOUT {
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// What this rank says when it leaves a group, after so many collective calls.
    pub fn farewell(&self, collectives: u64) -> Packet {
        let own_index = self.links.place(self.links.rank).on_machine;
        Packet::Left(Farewell {
            collectives,
            last_fault: own_index.map_or(0, |me| self.links.machine.last_fault(me)),
        })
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
