//! What identical bits cost: the traffic of Shardwright's deterministic collectives.
//!
//! Each rank, and then each server, reduces its run of leaves to the few subtrees of one fixed tree
//! that it covers, and passes those on. A run that is a power of two long gives one; others give
//! several, and pay in traffic.

use shardwright_topology::Device;

use crate::Determinism;
use crate::estimate::network::{Price, Route};
use crate::volume::Volume;

/// What the busiest rank sends in a deterministic all-reduce of a large buffer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Traffic {
    /// To ranks of its own server.
    pub within_server: Volume,
    /// To ranks of other servers.
    pub between_servers: Volume,
}

/// The most subtrees that any of `runs` equal runs of `length` leaves reduces to.
fn most_subtrees(runs: u64, length: u64) -> u32 {
    if length.is_power_of_two() {
        return 1;
    }
    let subtrees = |run: u64| {
        let start = run * length;
        let end = (run + 1) * length;
        // `peak` is the point of the run that the highest power of two divides. Each bit of the distance
        // from there to either end is one subtree, but all of the last run beyond its peak is one.
        let peak = end >> (start ^ end).ilog2() << (start ^ end).ilog2();
        match (run + 1 == runs, start) {
            (true, 0) => 1,
            (true, _) => (peak - start).count_ones() + u32::from(end > peak),
            (false, _) => (peak - start).count_ones() + (end - peak).count_ones(),
        }
    };
    // The pattern repeats, so the first few dozen runs give the most subtrees, or one fewer.
    (0..runs.min(64)).map(subtrees).max().unwrap_or(1)
}

impl Determinism {
    fn leaves(self, micro_batches: u32) -> u64 {
        if self.micro_batch_leaves {
            micro_batches.max(1).into()
        } else {
            1
        }
    }

    /// Buffers' worth that a rank contributes, and that a server does.
    fn partial_sums(self, servers: u32, per_server: u32, micro_batches: u32) -> (f64, f64) {
        let servers = u64::from(servers);
        let per_server = u64::from(per_server);
        let leaves = self.leaves(micro_batches);
        let width = if self.wide { 2.0 } else { 1.0 };
        let sums = |runs, leaves| f64::from(most_subtrees(runs, leaves)) * width;
        (
            sums(servers * per_server, leaves),
            sums(servers, per_server * leaves),
        )
    }

    /// The traffic of all-reducing a buffer of `size` over `servers × per_server` ranks with
    /// `micro_batches` each.
    ///
    /// Returns `None` if there are no ranks, or more than `u32` counts.
    pub fn all_reduce_traffic(
        self,
        servers: u32,
        per_server: u32,
        micro_batches: u32,
        size: Volume,
    ) -> Option<Traffic> {
        servers.checked_mul(per_server).filter(|&ranks| ranks > 0)?;
        let (of_rank, of_server) = self.partial_sums(servers, per_server, micro_batches);
        let (servers, per_server) = (f64::from(servers), f64::from(per_server));
        Some(Traffic {
            within_server: Volume(size.0 * (per_server - 1.0) / per_server * (of_rank + 1.0)),
            between_servers: Volume(
                size.0 * (servers - 1.0) / servers / per_server * (of_server + 1.0),
            ),
        })
    }

    /// The reduce-scatter, and the all-gather too if the sum goes `to_all`, by the size of the
    /// whole buffer. A reduce-scatter takes the form that is quicker for a bucket of `bucket_bytes`.
    pub(crate) fn price(
        self,
        route: &Route,
        micro_batches: u32,
        to_all: bool,
        bucket_bytes: f64,
        device: &Device,
    ) -> Price {
        if route.size == 1 {
            return Price::default();
        }
        let servers = route.size.div_ceil(route.per_server);
        let in_form = |halves| self.price_of_form(route, micro_batches, to_all, halves, device);
        // Recursive halving about doubles the bytes unless the servers are a power of two, so they then go directly.
        let can_halve = servers >= 4 && servers.is_power_of_two();
        in_form(
            can_halve
                && (to_all || in_form(true).of(bucket_bytes) < in_form(false).of(bucket_bytes)),
        )
    }

    fn price_of_form(
        self,
        route: &Route,
        micro_batches: u32,
        to_all: bool,
        halves: bool,
        device: &Device,
    ) -> Price {
        let servers = route.size.div_ceil(route.per_server);
        let (of_rank, of_server) = self.partial_sums(servers, route.per_server, micro_batches);
        let mut price = Price::default();
        let gathers = f64::from(to_all);
        for hop in route.hops() {
            // The direct exchange has a round for each other server, and halving one for each doubling
            // of them. An executor queues all exchanges on one stream, so the levels take turns.
            let inside = hop.outer <= route.per_server;
            let peers =
                f64::from(hop.outer - hop.inner) / f64::from(hop.inner.min(route.per_server));
            let (share, sums) = match inside {
                true => (peers / f64::from(hop.outer), of_rank),
                false => (peers / f64::from(route.size), of_server),
            };
            // In the last round of a reduce-scatter by halving, a rank's own chunk arrives too.
            let is_last = halves && !to_all && hop.outer == route.size;
            let share = share + f64::from(is_last) / f64::from(route.size);
            let rounds = match (inside, halves) {
                (true, true) => 1.0,
                (true, false) => f64::from(servers),
                (false, true) => f64::from(hop.outer.ilog2() - hop.inner.ilog2()),
                (false, false) => peers,
            };
            price.latency += (1.0 + gathers) * rounds * hop.link.latency;
            price.per_byte += (sums + gathers) * share * hop.link.per_byte;
        }
        // Operands land in scratch and are added in a pass of their own, which a ring folds into
        // its transfers.
        price.per_byte += 3.0 * of_rank / device.memory_bandwidth().bytes_per_s();
        price
    }

    /// Partial sums that a rank holds beside its gradients, at the most.
    pub(crate) fn extra_buffers(self, ranks: u32, micro_batches: u32) -> u32 {
        let leaves = self.leaves(micro_batches);
        leaves.ilog2() + most_subtrees(ranks.into(), leaves) / 2
    }
}
