//! The fastest layouts that fit and would start.

mod balance;
#[cfg(feature = "alloc")]
pub(crate) mod plan;
pub(crate) mod savings;

mod tune;
mod walk;

use core::cmp::Ordering;

use shardwright_topology::Bytes;

use crate::estimate::compute::seconds_per_layer_flop;
use crate::estimate::contents::Blocks;
use crate::estimate::split::Split;
use crate::{
    Constant, Estimate, Framework, GraphCapture, Planner, Recompute, Rejection, Space, Zero,
};
use tune::Tuner;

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

/// Faster first, then smaller. Of two equal ones the earlier find comes first. A search has no
/// memory but the caller's slice, so until it ends, `micro_batches` holds the number of each find.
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
    space: &'a Space,
    report: SearchReport,
    limit: Bytes,
    /// Seconds that the layers' products take in a step, however they are split.
    products: f64,
    any_fits: bool,
    finds: u32,
    /// The parameters and their state overflow as they now lie, so no micro-batch can help. It is
    /// worked out when first needed.
    state_overflows: Option<bool>,
    /// The layout just visited was too slow without recomputation, and so is with it.
    too_slow: bool,
}

impl Search<'_> {
    /// No step is shorter than its products or its launches, stretched by the pipeline's bubble.
    fn least_time(&self, split: &Split) -> f64 {
        let [pp, vpp, micro_batches] =
            [split.layout.pp, split.layout.vpp, split.micro_batches].map(f64::from);
        let capture = if split.may_capture(self.space) {
            GraphCapture::Layer
        } else {
            split.layout.graph_capture
        };
        let launches =
            micro_batches * f64::from(split.model().layers) / pp * split.launch_time(capture);
        let filled = f64::from(split.layout.is_folded()) / 3.0;
        self.products.max(launches) * (1.0 + (pp - 1.0 - filled) / vpp / micro_batches)
    }

    /// Whether a step of so many seconds can no longer be among the best.
    fn is_too_long(&self, seconds: f64) -> bool {
        let is_full = self.report.found == self.best.len();
        let worst = self.best.first().filter(|_| is_full);
        // The margin keeps rounding from pruning a tie.
        worst.is_some_and(|worst| seconds > key(worst).0 * (1.0 + 1e-9))
    }

    fn visit(&mut self, split: &Split, blocks: &Blocks, new_state: bool) {
        self.report.searched += 1;
        if new_state {
            self.state_overflows = None;
        }
        let is_plain = matches!(split.layout.recompute, Recompute::None);
        self.too_slow &= !is_plain;
        let only_counting = self.any_fits && self.best.is_empty();
        if only_counting || self.too_slow || self.is_too_long(self.least_time(split)) {
            return;
        }
        let (space, limit) = (self.space, self.limit);
        let overflows = || {
            let leaner = space.tune.then(|| split.with_reuse(space)).flatten();
            let (fullest, mean) = leaner.as_ref().unwrap_or(split).least_memory(blocks);
            // Tuning may move layers off the fullest stage.
            limit < if space.tune { mean } else { fullest }
        };
        if self.any_fits && *self.state_overflows.get_or_insert_with(overflows) {
            return;
        }

        let estimate = if space.tune {
            let tuner = Tuner::new(split, blocks, space, limit);
            if self.is_too_long(tuner.least_time()) {
                return;
            }
            tuner.run(self.any_fits)
        } else {
            let memory = split.peak_memory(blocks);
            (memory.total() <= limit || self.is_nearest(memory.total()))
                .then(|| split.planner.with_time(split, blocks, memory))
        };
        let Some(estimate) = estimate else { return };
        if estimate.memory.total() > limit {
            if self.is_nearest(estimate.memory.total()) {
                self.report.nearest_miss = Some(estimate);
            }
            return;
        }
        self.any_fits = true;
        self.report.nearest_miss = None;
        // Recomputing can save time only by leaving fewer activations to offload.
        self.too_slow =
            is_plain && !split.layout.offload.activations() && self.is_too_long(key(&estimate).0);
        self.keep(estimate);
    }

    /// Whether a layout that needs too much memory is the nearest miss so far.
    fn is_nearest(&self, memory: Bytes) -> bool {
        let nearest = self.report.nearest_miss.as_ref();
        !self.any_fits && nearest.is_none_or(|nearest| memory < nearest.memory.total())
    }

    fn keep(&mut self, mut estimate: Estimate) {
        estimate.micro_batches = self.finds;
        self.finds = self.finds.saturating_add(1);
        let room = self.best.len();
        if self.report.found < room {
            self.best[self.report.found] = estimate;
            self.report.found += 1;
            if self.report.found == room {
                for parent in (0..room / 2).rev() {
                    sift_down(self.best, parent);
                }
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
            space,
            report: SearchReport::default(),
            limit: self.limit(space),
            products: self.least_product_time(),
            any_fits: false,
            finds: 0,
            state_overflows: None,
            too_slow: false,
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

    /// Estimates every layout of `space` that would start, whether or not it fits. A tuned
    /// layout that cannot be made to fit comes in its smallest form.
    pub fn for_each_layout(&self, space: &Space, mut visit: impl FnMut(&Estimate)) {
        self.walk(space, |split, blocks, _| {
            let estimate = match space.tune {
                true => Tuner::new(split, blocks, space, self.limit(space)).run(false),
                false => Some(self.with_time(split, blocks, split.peak_memory(blocks))),
            };
            estimate.iter().for_each(&mut visit);
        });
    }

    /// MindSpeed-LLM does not load its adaptation of FSDP to NPUs, so only a user may ask for that.
    pub(crate) fn avoids(&self, zero: Zero, space: &Space) -> bool {
        self.rules == Framework::MindSpeed && zero > Zero::Optimizer && space.zero.is_none()
    }

    fn limit(&self, space: &Space) -> Bytes {
        Bytes(
            self.usable_memory()
                .0
                .saturating_sub(self.headroom(space).0),
        )
    }

    fn least_product_time(&self) -> f64 {
        let counts = &self.counts;
        let job = self.job();
        let shape = self.model().architecture();
        let tokens = f64::from(job.seq_len) * f64::from(job.global_batch) / f64::from(job.devices);
        // Norms and biases are among the weights but need no product, so all that is copied is left
        // out.
        let top_k = shape.experts.map_or(0, |experts| u64::from(experts.top_k));
        let copied =
            counts.mlp.copied + counts.beside_experts.copied + top_k * counts.expert.copied;
        let copied = counts.all_attention.copied as f64 + f64::from(shape.layers) * copied as f64;
        // Dropped tokens need no product, and a grouped one may be priced below a plain one.
        let kept = job.expert_capacity.unwrap_or(1.0).min(1.0);
        let quickest = kept / self.profile().get(Constant::GroupedEfficiency).max(1.0);
        let flops = 2.0 * counts.weight_passes * (counts.layer_weights - copied) * tokens;
        flops * seconds_per_layer_flop(self) * quickest
    }
}
