//! The fastest layouts that fit and would start.

use shardwright_topology::Bytes;

use crate::compute::seconds_per_layer_flop;
use crate::split::Split;
use crate::stages::Blocks;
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

struct Search<'a> {
    best: &'a mut [Estimate],
    report: SearchReport,
    limit: Bytes,
    /// Seconds that the layers' products take in a step, however they are split.
    products: f64,
    any_fits: bool,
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
            .last()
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
        if !self.best.is_empty() && to_beat.is_none_or(|worst| own < worst) {
            let place = self.best[..self.report.found].partition_point(|other| key(other) <= own);
            self.report.found = (self.report.found + 1).min(self.best.len());
            self.best
                .copy_within(place..self.report.found - 1, place + 1);
            self.best[place] = estimate;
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
            state_overflows: false,
            too_slow: None,
        };
        let rejection = self.walk(space, |split, blocks, new_state| {
            search.visit(split, blocks, new_state)
        });
        SearchReport {
            rejection: rejection.filter(|_| search.report.searched == 0),
            ..search.report
        }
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
        let copied = counts.attention.copied
            + counts.mlp.copied
            + counts.beside_experts.copied
            + top_k * counts.expert.copied;
        6.0 * (counts.layer_weights - f64::from(shape.layers) * copied as f64)
            * tokens
            * seconds_per_layer_flop(self)
    }
}
