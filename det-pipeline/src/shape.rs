//! Which ranks share a server.

use core::ops::Range;

use crate::{Error, Partition};

/// Servers of consecutive ranks. A server is any set of devices that reach each other directly.
#[derive(Clone, Copy, Debug)]
pub struct Shape<'a>(pub(crate) Partition<'a>);

impl<'a> Shape<'a> {
    /// `servers` servers of `devices` ranks each.
    ///
    /// # Errors
    /// There is no rank, or more than `u32::MAX`.
    pub const fn new(servers: u32, devices: u32) -> Result<Self, Error> {
        match servers.checked_mul(devices) {
            Some(1..) => Ok(Self(Partition::equal(servers, devices as u64))),
            _ => Err(Error::BadShape {
                servers: servers as u64,
                devices: devices as u64,
            }),
        }
    }

    /// Servers of any size. Server `s` ends before rank `ends[s]`: `[3, 8]` is 3 + 5 devices.
    ///
    /// # Errors
    /// There is no server, one is empty, or there are more than `u32::MAX` ranks.
    pub fn from_ends(ends: &'a [u64]) -> Result<Self, Error> {
        let servers = Partition::from_ends(ends)?;
        if let Some(server) = (0..servers.parts()).find(|&server| servers.count(server) == 0) {
            return Err(Error::EmptyServer { server });
        }
        match servers.total() {
            ranks if ranks > u32::MAX.into() => Err(Error::TooManyRanks { ranks }),
            _ => Ok(Self(servers)),
        }
    }

    /// The number of servers.
    pub const fn servers(&self) -> u32 {
        self.0.parts()
    }

    /// The number of ranks.
    pub const fn ranks(&self) -> u32 {
        self.0.total() as u32
    }

    /// The ranks of `server`; empty past the last one.
    #[inline]
    pub fn ranks_of(&self, server: u32) -> Range<u32> {
        let ranks = self.0.range(server);
        ranks.start as u32..ranks.end as u32
    }

    /// The server that holds `rank`.
    pub fn server_of(&self, rank: u32) -> Option<u32> {
        (rank < self.ranks()).then(|| self.0.owner(rank.into()))
    }

    pub(crate) const fn most_devices(&self) -> u32 {
        self.0.largest() as u32
    }

    pub(crate) const fn fewest_devices(&self) -> u32 {
        self.0.smallest() as u32
    }

    pub(crate) fn checked_seat(&self, rank: u32) -> Result<Seat, Error> {
        let ranks = self.ranks();
        if rank < ranks {
            Ok(self.seat(rank))
        } else {
            Err(Error::NoSuchRank { rank, ranks })
        }
    }

    #[inline]
    pub(crate) fn seat(&self, rank: u32) -> Seat {
        Seat {
            rank,
            ..self.first_seat(self.0.owner(rank.into()))
        }
    }

    #[inline]
    pub(crate) fn first_seat(&self, server: u32) -> Seat {
        let Range { start, end } = self.ranks_of(server);
        Seat {
            rank: start,
            server,
            first: start,
            devices: end - start,
        }
    }

    /// How many servers lie from `from` onwards to `to`, around the ring.
    #[inline]
    pub(crate) fn distance(&self, from: u32, to: u32) -> u32 {
        if to >= from {
            to - from
        } else {
            self.servers() - (from - to)
        }
    }

    /// The server `steps` after `server` around the ring; `steps` is at most one turn.
    #[inline]
    pub(crate) fn ahead(&self, server: u32, steps: u32) -> u32 {
        let to_wrap = self.servers() - server;
        if steps < to_wrap {
            server + steps
        } else {
            steps - to_wrap
        }
    }
}

/// A rank together with its server, so that neither is looked up twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Seat {
    pub rank: u32,
    pub server: u32,
    pub first: u32,
    pub devices: u32,
}

impl Seat {
    pub fn device(self) -> u32 {
        self.rank - self.first
    }

    /// Another device of the same server.
    pub fn beside(self, device: u32) -> Self {
        Self {
            rank: self.first + device,
            ..self
        }
    }

    pub fn server_ranks(self) -> Range<u32> {
        self.first..self.first + self.devices
    }
}
