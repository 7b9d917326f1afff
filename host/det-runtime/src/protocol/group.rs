//! One rank's membership of one group: who the others are, and whether the group has failed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use shardwright_det_pipeline::Shape;

use super::fault::Cause;
use super::messages::{Packet, ProgressThread};
use super::{Fault, World};
use crate::local::{Machine, SharedState};
use crate::options::{Deadline, FOR_EVER};
use crate::{Error, Options};

/// The members of a group, and which of them share a server or memory with this rank.
pub struct Roster {
    /// Their world ranks.
    pub members: Arc<[u32]>,
    /// This rank, in the group.
    pub rank: u32,
    /// The ranks that share this one's [`SharedState`].
    pub local: Range<u32>,
    servers: Servers,
}

/// An owned [`Shape`].
enum Servers {
    Equal(Shape<'static>),
    Unequal(Box<[u64]>),
}

impl Roster {
    /// Each run of members that are on one server is a server of the group.
    pub(super) fn new(world: &World, members: Arc<[u32]>, rank: u32) -> Result<Self, Error> {
        let server = |member: &u32| world.links.place(*member).server;
        let runs = members.chunk_by(|a, b| server(a) == server(b));
        let ends: Box<[u64]> = runs
            .scan(0, |end, run| {
                *end += run.len() as u64;
                Some(*end)
            })
            .collect();
        let shape = Shape::from_ends(&ends)?;
        let local = match world.links.network {
            Some(_) => shape.ranks_of(shape.server_of(rank).unwrap_or(0)),
            None => 0..shape.ranks(),
        };
        let are_equal = (1..).zip(&ends).all(|(count, &end)| end == count * ends[0]);
        let servers = if are_equal {
            Servers::Equal(Shape::new(ends.len() as u32, ends[0] as u32)?)
        } else {
            Servers::Unequal(ends)
        };
        Ok(Self {
            members,
            rank,
            local,
            servers,
        })
    }

    #[inline]
    pub fn shape(&self) -> Shape<'_> {
        match &self.servers {
            Servers::Equal(shape) => *shape,
            Servers::Unequal(ends) => Shape::from_ends(ends).expect("the ends of a shape"),
        }
    }

    #[inline]
    pub fn ranks(&self) -> u32 {
        self.members.len() as u32
    }

    #[inline]
    pub fn is_all_local(&self) -> bool {
        self.local.len() == self.members.len()
    }

    /// The place of a rank in the shared state, if it has one.
    #[inline]
    pub fn local_index(&self, rank: u32) -> Option<usize> {
        self.local
            .contains(&rank)
            .then(|| (rank - self.local.start) as usize)
    }

    #[inline]
    pub fn own_index(&self) -> usize {
        (self.rank - self.local.start) as usize
    }

    /// The first of the ranks that share a state with `rank`.
    pub fn first_local_to(&self, rank: u32) -> u32 {
        let shape = self.shape();
        let server = shape.server_of(rank).filter(|_| !self.is_all_local());
        server.map_or(0, |server| shape.ranks_of(server).start)
    }

    pub fn world_rank(&self, rank: u32) -> u32 {
        self.members[rank as usize]
    }

    pub fn rank_of(&self, world_rank: u32) -> Option<u32> {
        self.members
            .iter()
            .position(|&member| member == world_rank)
            .map(|rank| rank as u32)
    }

    /// The world ranks that do not see this one's shared state.
    fn distant_members(&self) -> impl Iterator<Item = u32> {
        let ranks = (0..self.local.start).chain(self.local.end..self.ranks());
        ranks.map(|rank| self.world_rank(rank))
    }
}

/// The rank leaves the group when this is dropped: with its communicator and its last transfer.
pub struct Group {
    /// It comes first so that the thread has ended before the world is dropped.
    pub(super) progress: Arc<ProgressThread>,
    pub(super) world: Arc<World>,
    /// The same on all members, and never that of another group. It is also the group's channel.
    pub(super) id: u64,
    pub roster: Roster,
    pub state: SharedState,
    /// How many collective calls this rank has started.
    pub(super) collectives: AtomicU64,
    has_announced: AtomicBool,
    /// The timeout of the calls that start now, in nanoseconds.
    timeout: AtomicU64,
}

impl Group {
    /// The id of the group in which a job's ranks make their first communicator.
    pub(super) const BOOTSTRAP: u64 = 0;
    /// The id of the first group of a job of threads, which needs no such start.
    pub(super) const THREADS: u64 = 1;

    pub(super) fn new(
        world: Arc<World>,
        progress: Arc<ProgressThread>,
        id: u64,
        roster: Roster,
        state: SharedState,
    ) -> Arc<Self> {
        Arc::new(Self {
            timeout: AtomicU64::new(world.options.timeout.as_nanos() as u64),
            progress,
            world,
            id,
            roster,
            state,
            collectives: AtomicU64::new(0),
            has_announced: AtomicBool::new(false),
        })
    }

    #[inline]
    pub fn options(&self) -> &Options {
        &self.world.options
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_nanos(self.timeout.load(Relaxed))
    }

    pub fn set_timeout(&self, timeout: Duration) {
        let nanoseconds = timeout.min(FOR_EVER).as_nanos() as u64;
        self.timeout.store(nanoseconds, Relaxed);
    }

    /// Starts the clock for one wait.
    pub(super) fn deadline(&self, timeout: Duration) -> Deadline {
        let options = self.options().with_timeout(timeout);
        // The ranks of another host may still be waiting for each other, out of the network's reach.
        if self.id == Self::BOOTSTRAP && self.world.links.network.is_some() {
            return options.later_deadline();
        }
        options.deadline()
    }

    pub fn machine(&self) -> &Machine {
        &self.world.links.machine
    }

    /// Whether some rank of the job is on another machine.
    #[cfg(feature = "mpi")]
    pub fn spans_hosts(&self) -> bool {
        self.world
            .links
            .places
            .iter()
            .any(|place| place.on_machine.is_none())
    }

    pub fn own_world_rank(&self) -> u32 {
        self.world.links.rank
    }

    #[inline]
    pub fn check_owner(&self) -> Result<(), Error> {
        if self.world.owner.is_forked() {
            Err(Error::Forked)
        } else {
            Ok(())
        }
    }

    /// Whether a call may start.
    #[inline]
    pub fn check_usable(&self) -> Result<(), Error> {
        self.check_owner()?;
        self.check_fault()?;
        if let Some(connection) = &self.world.links.network {
            connection
                .network
                .check_thread()
                .map_err(|why| Error::Setup(why.into()))?;
        }
        // The rank carries on in another group, so an old failure would not explain its end.
        if self.world.shows_last_fault.load(Relaxed) {
            self.world.shows_last_fault.store(false, Relaxed);
            self.machine().set_last_fault(0);
        }
        Ok(())
    }

    #[inline]
    pub fn check_fault(&self) -> Result<(), Error> {
        match self.state.fault() {
            0 => Ok(()),
            _ => Err(self.give_up()),
        }
    }

    /// Ends the group for all its members, and returns the first fault that any of them met.
    #[cold]
    pub fn fail(&self, fault: Fault) -> Error {
        let is_first = self.state.record_fault(fault.encode());
        self.announce_fault(is_first);
        self.give_up()
    }

    /// Ends the group because this rank cannot go on.
    #[cold]
    pub fn fail_here(&self) {
        self.fail(Fault::gone(self.own_world_rank()));
    }

    /// Tells the members that do not see our shared state of the fault that is recorded there. The
    /// rank that `is_first` to record it tells all. It may die meanwhile, so the others pass it on.
    pub fn announce_fault(&self, is_first: bool) {
        if self.has_announced.swap(true, Relaxed) {
            return;
        }
        if let Some(connection) = &self.world.links.network {
            connection.network.note_failure();
        }
        let members = self
            .roster
            .distant_members()
            .filter(|&rank| is_first || self.world.links.is_open_to(rank));
        self.world
            .tell(self.id, members, &Packet::Fault(self.state.fault()));
    }

    /// Ends the group because the network failed on the way to a world rank.
    #[cold]
    pub(super) fn fail_in_network(&self, peer: u32, cause: &dyn std::fmt::Display) -> Error {
        self.fail(Fault::gone(peer));
        let cause =
            std::io::Error::other(format!("rank {peer} of the job is out of reach: {cause}"));
        Error::System {
            doing: "exchange a message",
            cause,
        }
    }

    /// Notes that this rank has seen the recorded fault, and returns it as an error.
    #[cold]
    pub(super) fn give_up(&self) -> Error {
        let word = self.state.fault();
        self.machine().set_last_fault(word);
        self.world.shows_last_fault.store(true, Relaxed);
        self.announce_fault(false);
        self.describe(Fault::decode(word).expect("a recorded fault"))
    }

    fn describe(&self, fault: Fault) -> Error {
        let culprit = fault.culprit;
        let (rank, note) = match self.roster.rank_of(culprit) {
            Some(rank) if rank == culprit => (rank, String::new()),
            Some(rank) => (rank, format!(" (it is rank {culprit} of the whole job)")),
            None => {
                let note = format!(
                    ", because of rank {culprit} of the whole job, which it waited for in another group"
                );
                let member = self.roster.rank_of(fault.member);
                (member.unwrap_or(self.roster.rank), note)
            }
        };
        match fault.cause {
            Cause::Interrupted if culprit == self.own_world_rank() => Error::Interrupted,
            Cause::Interrupted | Cause::Gone => Error::Gone { rank, note },
            Cause::Timeout => Error::Timeout {
                rank,
                timeout: self.timeout(),
                note,
            },
        }
    }

    fn say_farewell(&self) {
        let links = &self.world.links;
        if self.state.fault() != 0 {
            self.announce_fault(false);
        } else if std::thread::panicking() && links.network.is_some() {
            self.fail_here();
        } else if self.id != Self::BOOTSTRAP {
            let left = self.world.farewell(self.collectives.load(Relaxed));
            let members = self.roster.distant_members();
            let reachable = members.filter(|&rank| links.is_open_to(rank));
            self.world.tell(self.id, reachable, &left);
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.world.owner.is_forked() {
            // What these would do when dropped is the parent's business.
            return std::mem::forget((self.world.clone(), self.progress.clone()));
        }
        self.state.leave(self.roster.own_index());
        self.say_farewell();
        let unfinished = self.world.messages().forget_group(self.id);
        // These hold callers' buffers, whose destructors must not run under our lock.
        drop(unfinished);
    }
}
