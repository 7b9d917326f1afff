//! The time of a collective, from the links that its group crosses.
//!
//! Every rank of a job runs its group's collective at the same moment, so each can count on only
//! its own share of a server's network. A group with several members in a server pools their
//! shares.

use shardwright_topology::factor::gcd;
use shardwright_topology::{Levels, Machine, Wiring};

use crate::{Constant, Planner};

/// A cost of the form `latency + bytes × per_byte`, in seconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Price {
    pub latency: f64,
    pub per_byte: f64,
}

impl Price {
    pub fn of(&self, bytes: f64) -> f64 {
        self.latency + bytes * self.per_byte
    }

    pub fn add(&mut self, times: f64, other: Self) {
        self.latency += times * other.latency;
        self.per_byte += times * other.per_byte;
    }

    /// The larger latency and the lower rate of the two.
    pub fn max(self, other: Self) -> Self {
        Self {
            latency: self.latency.max(other.latency),
            per_byte: self.per_byte.max(other.per_byte),
        }
    }

    /// The same cost by the number of elements, each of `width` bytes.
    pub fn for_width(self, width: f64) -> Self {
        Self {
            per_byte: self.per_byte * width,
            ..self
        }
    }
}

/// What software gets of the links, as multiples of their own figures: inside a server, and between servers.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    pub bandwidth: [f64; 2],
    pub latency: [f64; 2],
}

/// A group's use of one level.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hop {
    /// Members in one unit of the level below, and in one of this level.
    pub inner: u32,
    pub outer: u32,
    /// One device's share of the link.
    pub link: Price,
}

/// The levels at which the worst-placed of a family of groups has members meet.
#[derive(Default)]
pub(crate) struct Route {
    hops: [Hop; Levels::MAX],
    len: usize,
    pub size: u32,
    /// Members that share a server.
    pub per_server: u32,
}

/// Past a few dozen members, libraries leave the ring for algorithms whose latency grows with the
/// logarithm.
fn most_steps(members: u32) -> f64 {
    f64::from(6 * members.ilog2())
}

/// The devices that a job uses of each unit. A job that does not fill whole racks or supernodes is
/// given an equal block of each, such as 64 of a rack's 72, so that its groups stay inside them.
fn used_of(unit: u32, devices: u32) -> u32 {
    if unit <= 32 || devices.is_multiple_of(unit) {
        return unit;
    }
    gcd(devices, unit).max(gcd(devices, 1 << unit.ilog2()))
}

impl Route {
    /// For groups of `size` ranks, `stride` apart, that tile the job.
    pub fn new(planner: &Planner, size: u32, stride: u32) -> Self {
        let reached = [Constant::ServerBandwidth, Constant::NetworkBandwidth];
        Self::reaching(planner, size, stride, reached)
    }

    /// The same, with the constants for the bandwidth inside a server and between servers.
    pub fn reaching(planner: &Planner, size: u32, stride: u32, reached: [Constant; 2]) -> Self {
        let constant = |constant| planner.profile().get(constant);
        let reach = Reach {
            bandwidth: reached.map(constant),
            latency: [1.0, constant(Constant::NetworkLatency)],
        };
        Self::within(
            planner.cluster().machine(),
            planner.job().devices,
            size,
            stride,
            reach,
        )
    }

    /// For groups of `size` ranks, `stride` apart, that tile so many `devices`.
    pub fn within(machine: &Machine, devices: u32, size: u32, stride: u32, reached: Reach) -> Self {
        let mut route = Self {
            size,
            per_server: 1,
            ..Self::default()
        };
        let block = size * stride;
        let mut inner = 1;
        for (level, link) in machine.links().iter().enumerate() {
            if inner == size {
                break;
            }
            let unit = machine.levels().unit_size(level);
            let outer = match unit.filter(|&unit| unit < devices) {
                // Where blocks and units do not line up, some group has only this many members in
                // some unit.
                Some(unit) => (gcd(used_of(unit, devices), block) / stride).max(inner),
                None => size,
            };
            if outer == inner {
                continue;
            }
            let mut reach = reached.bandwidth[level.min(1)];
            let delay = reached.latency[level.min(1)];
            if let (Wiring::FullMesh, Some(Some(members @ 2..))) =
                (link.wiring(), machine.levels().bounds().nth(level))
            {
                reach *= (f64::from(outer.div_ceil(inner) - 1) / f64::from(members - 1)).min(1.0);
            }
            let per_byte = 1.0 / (link.bandwidth().bytes_per_s() * link.efficiency() * reach);
            let latency = link.latency().0 * delay;
            let link = Price { latency, per_byte };
            route.hops[route.len] = Hop { inner, outer, link };
            route.len += 1;
            if level == 0 {
                route.per_server = outer;
            }
            inner = outer;
        }
        route
    }

    pub fn hops(&self) -> &[Hop] {
        &self.hops[..self.len]
    }

    /// A ring all-gather or reduce-scatter, by the size of the whole buffer. Each step waits for
    /// the slowest link.
    pub fn ring(&self) -> Price {
        let steps = f64::from(self.size - 1);
        self.hops().iter().fold(Price::default(), |price, hop| {
            price.max(Price {
                latency: steps.min(most_steps(self.size)) * hop.link.latency,
                per_byte: steps / f64::from(self.size) * hop.link.per_byte / f64::from(hop.inner),
            })
        })
    }

    /// An all-reduce, which works level by level, so that only sums cross the outer links.
    pub fn all_reduce(&self) -> Price {
        self.hops().iter().fold(Price::default(), |price, hop| {
            let (inner, outer) = (f64::from(hop.inner), f64::from(hop.outer));
            let steps = (outer / inner - 1.0).min(most_steps(hop.outer / hop.inner + 1));
            let per_byte = 2.0 * (1.0 - inner / outer) * hop.link.per_byte / inner;
            Price {
                latency: price.latency + 2.0 * steps * hop.link.latency,
                per_byte: price.per_byte.max(per_byte),
            }
        })
    }

    /// An all-to-all, by the size of one rank's buffer. `staying` scales what stays in a server, and
    /// `leaving` what leaves it.
    pub fn all_to_all(&self, staying: f64, leaving: f64) -> Price {
        self.hops().iter().fold(Price::default(), |price, hop| {
            let share = f64::from(hop.outer - hop.inner) / f64::from(self.size);
            let leaves_server = hop.outer > self.per_server;
            let share = share * if leaves_server { leaving } else { staying };
            Price {
                latency: price.latency + 2.0 * hop.link.latency,
                per_byte: price.per_byte.max(share * hop.link.per_byte),
            }
        })
    }

    /// Every member sends to its neighbour, and all wait for the slowest link.
    pub fn neighbour(&self) -> Price {
        let links = self.hops().iter().map(|hop| hop.link);
        links.fold(Price::default(), Price::max)
    }
}
