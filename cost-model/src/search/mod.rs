//! The fastest layouts that fit and would start.

pub(crate) mod space;

use core::cmp::Ordering;

use shardwright_topology::Bytes;

use crate::estimate::compute::seconds_per_layer_flop;
use crate::estimate::contents::Blocks;
use crate::estimate::split::Split;
use crate::{Estimate, Layout, Offload, Planner, Recompute, Rejection, Space};

/// How a search went.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SearchReport {
    /// Entries written to the start of the caller's slice, fastest first.
    pub found: usize,
    /// Layouts that would start, whether or not they fit.
    pub searched: u64,
    /// If some would start but none fits, the one that needs the least memory.
    pub nearest_miss: Option<Estimate>,
    /// If none would start, why not, for one that came nearest.
    pub rejection: Option<Rejection>,
}

fn key(estimate: &Estimate) -> (f64, Bytes) {
    (estimate.time.total().0, estimate.memory.total())
}

/// Faster first, then smaller. Of two equal ones the earlier find comes first: a search has no
/// memory but the caller's slice, so it borrows `micro_batches` to number its finds.
fn compare(a: &Estimate, b: &Estimate) -> Ordering {
    let ((a_time, a_memory), (b_time, b_memory)) = (key(a), key(b));
    let by_cost = a_time.total_cmp(&b_time).then(a_memory.cmp(&b_memory));
    by_cost.then(a.micro_batches.cmp(&b.micro_batches))
}

/// Moves the entry at `parent` down a heap whose slowest entry is on top.
fn sift_down(heap: &mut [Estimate], mut parent: usize) {
    loop {
        let children = 2 * parent + 1..heap.len().min(2 * parent + 3);
        match children.max_by(|&a, &b| compare(&heap[a], &heap[b])) {
            Some(child) if compare(&heap[child], &heap[parent]).is_gt() => {
                heap.swap(parent, child);
                parent = child;
            }
            _ => return,
        }
    }
}

struct Search<'a> {
    /// In the order found until it is full, and from then on a heap with the slowest first.
    best: &'a mut [Estimate],
    report: SearchReport,
    limit: Bytes,
    /// Seconds that the layers' products take in a step, however they are split.
    products: f64,
    any_fits: bool,
    finds: u32,
    /// The parameters and their state overflow as they now lie, so no micro-batch can help.
    state_overflows: bool,
    /// A layout that was too slow without recomputation, and so is with it.
    too_slow: Option<Layout>,
}

impl Search<'_> {
    /// No step is shorter than its products or its launches, stretched by the pipeline's bubble.
    fn least_time(&self, split: &Split) -> f64 {
        let [pp, vpp, micro_batches] =
            [split.layout.pp, split.layout.vpp, split.micro_batches].map(f64::from);
        let launches = micro_batches * f64::from(split.model().layers) / pp * split.launch_time();
        self.products.max(launches) * (1.0 + (pp - 1.0) / vpp / micro_batches)
    }

    fn visit(&mut self, split: &Split, blocks: &Blocks, new_state: bool) {
        self.report.searched += 1;
        if new_state {
            self.state_overflows = self.any_fits && split.least_memory(blocks) > self.limit;
        }
        let to_beat = self
            .best
            .first()
            .filter(|_| self.report.found == self.best.len())
            .map(key);
        // The margin keeps rounding from pruning a tie.
        let too_long = |seconds: f64| to_beat.is_some_and(|worst| seconds > worst.0 * (1.0 + 1e-9));
        let plain = Layout {
            recompute: Recompute::None,
            ..split.layout
        };
        if self.state_overflows || self.too_slow == Some(plain) || too_long(self.least_time(split))
        {
            return;
        }

        let memory = split.peak_memory(blocks);
        if memory.total() > self.limit {
            let nearest = &mut self.report.nearest_miss;
            if !self.any_fits
                && nearest.is_none_or(|nearest| memory.total() < nearest.memory.total())
            {
                *nearest = Some(split.planner.with_time(split, blocks, memory));
            }
            return;
        }
        (self.any_fits, self.report.nearest_miss) = (true, None);
        let estimate = split.planner.with_time(split, blocks, memory);
        let own = key(&estimate);
        // Recomputing can save time only by leaving fewer activations to offload.
        if too_long(own.0) && split.layout == plain && plain.offload != Offload::Activations {
            self.too_slow = Some(plain);
        }
        self.keep(estimate);
    }

    fn keep(&mut self, mut estimate: Estimate) {
        estimate.micro_batches = self.finds;
        self.finds = self.finds.saturating_add(1);
        let room = self.best.len();
        if self.report.found < room {
            self.best[self.report.found] = estimate;
            self.report.found += 1;
            if self.report.found == room {
                (0..room / 2)
                    .rev()
                    .for_each(|parent| sift_down(self.best, parent));
            }
        } else if room > 0 && compare(&estimate, &self.best[0]).is_lt() {
            self.best[0] = estimate;
            sift_down(self.best, 0);
        }
    }
}

impl Planner {
    /// Fills `best` with the fastest layouts that fit and would start. It allocates nothing.
    ///
    /// The result is that of sorting what [`Planner::for_each_layout`] visits, by time and then
    /// memory.
    pub fn search(&self, space: &Space, best: &mut [Estimate]) -> SearchReport {
        let mut search = Search {
            best,
            report: SearchReport::default(),
            limit: Bytes(self.usable_memory().0.saturating_sub(space.headroom.0)),
            products: self.least_product_time(),
            any_fits: false,
            finds: 0,
            state_overflows: false,
            too_slow: None,
        };
        let rejection = self.walk(space, |split, blocks, new_state| {
            search.visit(split, blocks, new_state)
        });
        let found = &mut search.best[..search.report.found];
        found.sort_unstable_by(compare);
        for estimate in found {
            estimate.micro_batches =
                self.job().global_batch / estimate.dp / estimate.layout.micro_batch;
        }
        SearchReport {
            rejection: rejection.filter(|_| search.report.searched == 0),
            ..search.report
        }
    }

    /// The fastest layout that fits and would start. If there is none, [`Planner::search`] says why.
    pub fn best(&self, space: &Space) -> Option<Estimate> {
        let mut best = [Estimate::default()];
        (self.search(space, &mut best).found == 1).then_some(best[0])
    }

    /// Estimates every layout of `space` that would start, whether or not it fits.
    pub fn for_each_layout(&self, space: &Space, mut visit: impl FnMut(&Estimate)) {
        self.walk(space, |split, blocks, _| {
            visit(&self.with_time(split, blocks, split.peak_memory(blocks)))
        });
    }

    fn least_product_time(&self) -> f64 {
        let (counts, job, shape) = (&self.counts, self.job(), self.model().architecture());
        let tokens = f64::from(job.seq_len) * f64::from(job.global_batch) / f64::from(job.devices);
        // Norms and biases are among the weights but need no product, so all that is copied is left
        // out.
        let top_k = shape.experts.map_or(0, |experts| u64::from(experts.top_k));
        let copied =
            counts.mlp.copied + counts.beside_experts.copied + top_k * counts.expert.copied;
        let copied = counts.all_attention.copied as f64 + f64::from(shape.layers) * copied as f64;
        6.0 * (counts.layer_weights - copied) * tokens * seconds_per_layer_flop(self)
    }
}
