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

/// The subtrees that the leaves `start..end` reduce to, in a tree of `total`.
fn subtrees(start: u64, end: u64, total: u64) -> u32 {
    // `peak` is the point of the run that the highest power of two divides. Each bit of the distance
    // from there to either end is one subtree, but all of the last run beyond its peak is one.
    let peak = end >> (start ^ end).ilog2() << (start ^ end).ilog2();
    let start_alignment = start & start.wrapping_neg();
    let is_one_block = start == 0 || end - start <= start_alignment;
    match end == total {
        true if is_one_block => 1,
        true => (peak - start).count_ones() + u32::from(end > peak),
        false => (peak - start).count_ones() + (end - peak).count_ones(),
    }
}

/// The most subtrees that any of `runs` equal runs of `length` leaves reduces to.
fn most_subtrees(runs: u64, length: u64) -> u32 {
    if length.is_power_of_two() {
        return 1;
    }
    let of_run = |run: u64| {
        subtrees(
            run * length,
            (run + 1) * length,
            runs.saturating_mul(length),
        )
    };
    // The pattern repeats, so the first few dozen runs give the most subtrees, or one fewer.
    (0..runs.min(64)).map(of_run).max().unwrap_or(1)
}

/// What halving sends beyond the rounds of a power of two of `servers`, as a share of a server's sums.
///
/// The first few pairs fold into one node each. Later runs of nodes then miss the tree's boundaries, and have more
/// subtrees. The run in which the pairs end, or the next, has the most.
fn cost_of_folding(servers: u32) -> f64 {
    let nodes = 1u64 << servers.ilog2();
    let folds = u64::from(servers) - nodes;
    let first_server = |node: u64| node + node.min(folds);
    let further_share = |run: u64| {
        let firsts = (folds / run * run..nodes).step_by(run as usize).take(2);
        let counts = firsts
            .map(|node| subtrees(first_server(node), first_server(node + run), servers.into()));
        f64::from(counts.max().unwrap_or(1) - 1) / (2 * run) as f64
    };
    let shares = (0..servers.ilog2()).map(|round| further_share(1 << round));
    f64::from(folds > 0) + shares.sum::<f64>()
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
    /// whole buffer. It takes the form that is quicker for a bucket of `bucket_bytes`.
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
        if servers < 4 {
            return in_form(false);
        }
        let (direct, halving) = (in_form(false), in_form(true));
        if halving.of(bucket_bytes) < direct.of(bucket_bytes) {
            halving
        } else {
            direct
        }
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
        if let Some(hop) = route
            .hops()
            .last()
            .filter(|_| halves && !servers.is_power_of_two())
        {
            let lanes = of_server * cost_of_folding(servers) + gathers;
            price.latency += (1.0 + gathers) * hop.link.latency;
            price.per_byte += lanes / f64::from(route.per_server) * hop.link.per_byte;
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

#[cfg(test)]
mod tests {
    use shardwright_det_pipeline::schedule::Step;
    use shardwright_det_pipeline::{Access, DType, Form, Job, Partition, Reduction, Shape};

    #[test]
    fn folding_costs_what_the_schedules_send() {
        const ELEMENTS: u64 = 1 << 24;
        for servers in [5, 6, 7, 8, 12, 21, 24, 48, 63, 100] {
            let counts = Partition::even(ELEMENTS, servers).unwrap();
            let job = Job::reduce_scatter(
                Shape::new(servers, 1).unwrap(),
                Reduction::sum(DType::U8),
                counts,
            );
            let schedule = job
                .with_form(Form::Halving)
                .schedule(Access::Everything)
                .unwrap();
            let sent = |rank, stage| -> u64 {
                let steps = schedule.rank(rank).unwrap().stage(stage);
                steps
                    .map(|step| {
                        if let Step::Send { source, .. } = step {
                            source.len
                        } else {
                            0
                        }
                    })
                    .sum()
            };
            let busiest = |stage| (0..servers).map(|rank| sent(rank, stage)).max().unwrap();
            let real =
                (0..schedule.stage_count()).map(busiest).sum::<u64>() as f64 / ELEMENTS as f64;
            let ours = 1.0 + super::cost_of_folding(servers);
            assert!(
                (ours / real - 1.0).abs() < 0.1,
                "{servers} servers: {ours} against {real}"
            );
        }
    }
}
