//! The time of one step through the whole model: a sum of rooflines, traffic and a floor.

use libm::{exp, log, pow, sqrt};
use shardwright_topology::{Maker, Seconds, Wiring};

use super::estimate::Priced;
use super::{Role, ServingConstant as Constant, Speculator, WeightType};
use crate::counts::{SCAN_CHUNK, mean_keys};
use crate::estimate::network::{Price, Reach, Route};
use crate::estimate::split::BYTES_PER_BF16;

/// How much longer experts of 4 bits take to read on a device that must widen them to 16.
const WIDENING: f64 = 1.5;
/// The standard deviation of an expert's load under real routing, over its mean.
const ROUTING_SPREAD: f64 = 0.3;
/// Times that a layer reads or writes the residual stream, in its norms and additions.
const STREAM_PASSES: f64 = 10.0;
/// Matrix units take so many rows at once, so latent attention costs no less with fewer heads.
const LEAST_ROWS: f64 = 64.0;
/// Latency between servers, over the link's own. It includes the wait for the slowest rank.
const NETWORK_LATENCY: f64 = 3.0;

/// Where the time of a decode step goes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct DecodeTime {
    /// Reading the dense weights, or multiplying by them.
    pub dense: Seconds,
    /// The same for the experts that are touched.
    pub experts: Seconds,
    /// Reading the cache, or attention's arithmetic.
    pub attention: Seconds,
    /// Norms, activations and sorting.
    pub elementwise: Seconds,
    /// Collectives.
    pub traffic: Seconds,
    /// The least time of the kernels, and the work for each request.
    pub floor: Seconds,
    /// Drafting tokens.
    pub drafts: Seconds,
}

impl DecodeTime {
    /// Each part, with its field's name.
    pub fn parts(&self) -> [(&'static str, Seconds); 7] {
        [
            ("dense", self.dense),
            ("experts", self.experts),
            ("attention", self.attention),
            ("elementwise", self.elementwise),
            ("traffic", self.traffic),
            ("floor", self.floor),
            ("drafts", self.drafts),
        ]
    }

    /// The whole step.
    pub fn total(&self) -> Seconds {
        Seconds(self.parts().iter().map(|(_, part)| part.0).sum())
    }
}

/// What one step holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Batch {
    /// Requests that decode, over all of attention's ranks, and the mean tokens that they have cached.
    pub requests: f64,
    pub context: f64,
    /// Prompt tokens on the busiest attention rank, and on all of them.
    pub prompt_tokens: f64,
    pub all_prompt_tokens: f64,
    /// The length of the prompts that those belong to.
    pub prompt_len: f64,
}

/// What does not depend on the batch.
#[derive(Clone, Copy, Default)]
pub(super) struct StepRates {
    per_byte: f64,
    per_wide_flop: f64,
    per_dense_flop: f64,
    per_expert_flop: f64,
    per_expert_weight: f64,
    /// The floor of all layers.
    floor: f64,
    /// How many deviations above the mean the busiest expert rank is.
    deviations: f64,
    all_reduce: Price,
    gather: Price,
    all_to_all: Option<Price>,
    /// All that modules with degrees of their own add, by the bytes of an attention rank's tokens.
    modules: Price,
    between_stages: Price,
}

/// The longer of two times, rounded off because kernels are least efficient where the two meet.
fn roofline(reading: f64, computing: f64) -> f64 {
    sqrt(reading * reading + computing * computing)
}

impl Priced<'_> {
    pub(super) fn step_rates(&self) -> StepRates {
        let (device, worker, model) = (self.device(), self.worker(), self.model());
        let shape = model.architecture();
        let per_flop = |of: WeightType| {
            let gain = of.peak(device).flops_per_s() / device.peak().flops_per_s();
            self.planner.rates.per_flop / gain / self.constant(Constant::MatmulEfficiency)
        };
        let special = shape.linear_layers() + shape.latent.map_or(0, |_| shape.softmax_layers());
        let floor_us = f64::from(shape.layers) * self.constant(Constant::LayerUs)
            + f64::from(model.expert_layers()) * self.constant(Constant::ExpertLayerUs)
            + f64::from(special) * self.constant(Constant::LatentLayerUs)
            + f64::from(shape.sparse_attention.map_or(0, |sparse| sparse.indexers))
                * self.constant(Constant::SparseLayerUs);
        let stage = self.route(worker.stage(), 1);
        let (weights, per_byte) = (
            self.deployment.weights,
            1.0 / device.memory_bandwidth().bytes_per_s(),
        );
        let is_widened = weights.bytes() < 1.0 && weights.peak(device) == device.peak();
        let read = weights.bytes() * if is_widened { WIDENING } else { 1.0 };
        StepRates {
            per_byte,
            per_expert_weight: read * per_byte / self.constant(Constant::WeightBandwidth),
            per_wide_flop: per_flop(WeightType::Bf16),
            per_dense_flop: per_flop(self.holding.dense_type),
            per_expert_flop: per_flop(weights) / self.constant(Constant::ExpertEfficiency),
            floor: floor_us * 1e-6,
            deviations: f64::from(!self.deployment.forced_balance)
                * sqrt(2.0 * log(worker.ep.into())),
            all_reduce: self.route(worker.tp, 1).all_reduce(),
            gather: stage.ring(),
            all_to_all: self.dispatches().then(|| stage.all_to_all(1.0, 1.0)),
            modules: self.module_traffic(),
            between_stages: self.route(worker.pp, worker.stage()).neighbour(),
        }
    }

    fn route(&self, size: u32, stride: u32) -> Route {
        let reach = Reach {
            bandwidth: [self.constant(Constant::LinkBandwidth); 2],
            latency: [self.constant(Constant::LinkLatency), NETWORK_LATENCY],
        };
        let devices = self.worker().devices().max(size * stride);
        Route::within(
            self.planner.cluster().machine(),
            devices,
            size,
            stride,
            reach,
        )
    }

    /// Whether tokens go only to their experts' ranks. Otherwise every rank gathers all of them.
    pub(super) fn dispatches(&self) -> bool {
        let worker = self.worker();
        let inside = self.planner.cluster().machine().links()[0];
        let is_a2 = self.device().maker() == Maker::Huawei && inside.wiring() == Wiring::FullMesh;
        let has_kernels = !is_a2 || (worker.ep >= 16 && self.holding.local_experts <= 24.0);
        worker.dp > 1 && worker.ep == worker.stage() && has_kernels
    }

    /// A module that is cut across attention's replicas gathers their tokens, and scatters its results.
    fn module_traffic(&self) -> Price {
        let (model, cuts, tp) = (self.model(), &self.holding.cuts, self.worker().tp);
        let stated = self.worker().modules;
        let modules = [
            (
                stated.o_proj,
                cuts.o_proj,
                model.architecture().softmax_layers(),
            ),
            (stated.dense, cuts.dense, model.mlp_layers()),
            (stated.shared, cuts.shared, model.expert_layers()),
            (stated.embed, cuts.embed, 1),
            (stated.lmhead, cuts.lmhead, 1),
        ];
        let mut price = Price::default();
        for (_, degree, layers) in modules
            .into_iter()
            .filter(|&(stated, ..)| stated > Some(tp))
        {
            let ring = self.route(degree, 1).ring();
            price.add(
                2.0 * f64::from(layers),
                ring.for_width(f64::from(degree) / f64::from(tp)),
            );
        }
        price
    }

    /// Tokens that a step verifies for each request.
    fn verified(&self) -> f64 {
        f64::from(1 + self.deployment.draft_tokens())
    }

    /// The experts of all layers, for so many tokens over the whole stage.
    fn experts(&self, tokens: f64) -> f64 {
        let Some(experts) = self.model().architecture().experts else {
            return 0.0;
        };
        let (rates, holding) = (&self.rates, &self.holding);
        let chance = f64::from(experts.top_k) / f64::from(experts.routed);
        let breadth = match self.deployment.forced_balance {
            true => 1.0,
            false => self.constant(Constant::RoutingBreadth),
        };
        let idle = exp(pow(tokens.max(1.0), breadth) * log(1.0 - chance));
        let mean = holding.local_experts * (1.0 - idle);
        // Every layer waits for the rank that has the most experts to read.
        let touched =
            (mean + rates.deviations * sqrt(mean * idle) / 2.0).min(holding.local_experts);
        let reading = touched * holding.expert * rates.per_expert_weight;
        let imbalance = 1.0 + ROUTING_SPREAD * rates.deviations / sqrt(holding.local_experts);
        let rows = tokens * f64::from(experts.top_k) / f64::from(self.worker().ep) * imbalance;
        let computing = 2.0 * rows * holding.expert * rates.per_expert_flop;
        f64::from(self.model().expert_layers()) * roofline(reading, computing)
    }

    /// The keys that a query meets in all softmax layers together, if it may meet `seen(most)` in one.
    fn keys(&self, seen: impl Fn(u32) -> f64) -> (f64, f64) {
        let shape = self.model().architecture();
        let most = shape
            .sparse_attention
            .map_or(u32::MAX, |sparse| sparse.top_k);
        let window = shape.window.map_or(most, |window| window.tokens.min(most));
        (seen(most), seen(window))
    }

    /// Attention in all layers, for the busiest rank's `requests` and prompt tokens.
    fn attention(&self, batch: &Batch, requests: f64) -> f64 {
        let (shape, cache) = (self.model().architecture(), &self.holding.cache);
        let heads = f64::from(shape.heads.div_ceil(self.worker().tp));
        let global_layers = f64::from(shape.global_layers());
        let window_layers = f64::from(shape.softmax_layers()) - global_layers;
        let per_flop = self.planner.rates.per_flop / self.constant(Constant::AttentionEfficiency);
        let indexer = shape.sparse_attention.map_or(0.0, |sparse| {
            f64::from(sparse.indexers) * f64::from(sparse.heads) * f64::from(sparse.head_dim)
        });
        // In decoding, and wherever it is sparse, latent attention works on the latents themselves.
        let (decode_width, prompt_width) = match shape.latent {
            None => (2 * shape.head_dim, 2 * shape.head_dim),
            Some(latent) => {
                let absorbed = 2 * latent.kv_rank + latent.rope_dim;
                let expanded = shape.head_dim + latent.rope_dim + latent.value_dim;
                (
                    absorbed,
                    shape.sparse_attention.map_or(expanded, |_| absorbed),
                )
            }
        };

        let (global, windowed) = self.keys(|most| batch.context.min(most.into()));
        let bytes = cache.global * global
            + cache.windowed * windowed
            + cache.index * batch.context
            + 2.0 * cache.state;
        let reading = bytes * self.rates.per_byte / self.constant(Constant::CacheBandwidth);
        let least = shape.latent.map_or(0.0, |_| LEAST_ROWS);
        let rows = (heads * self.verified()).max(least);
        let scores =
            rows * f64::from(decode_width) * (global_layers * global + window_layers * windowed);
        // A narrow cache is multiplied in its own type.
        let narrowed = self.deployment.cache.bytes() / BYTES_PER_BF16;
        let computing =
            (2.0 * scores * narrowed + self.verified() * indexer * batch.context) * per_flop;
        let decoding = requests * roofline(reading, computing);
        if batch.prompt_tokens == 0.0 {
            return decoding;
        }

        let (global, windowed) = self.keys(|most| mean_keys(batch.prompt_len, most));
        let scan = shape.linear_attention.map_or(0.0, |linear| {
            let [keys, values] = [linear.key_dim, linear.value_dim].map(f64::from);
            let per_head = SCAN_CHUNK * (keys + values) + 3.0 * keys * values;
            f64::from(linear.layers) * f64::from(linear.value_heads) / f64::from(self.worker().tp)
                * per_head
        });
        let scores =
            heads * f64::from(prompt_width) * (global_layers * global + window_layers * windowed);
        decoding
            + batch.prompt_tokens
                * (2.0 * (scores + scan) + indexer * batch.prompt_len / 2.0)
                * per_flop
    }

    /// The collectives of all layers, for the tokens of the busiest attention rank and of all of them.
    fn traffic(&self, tokens: f64, all_tokens: f64) -> f64 {
        let (model, worker, rates) = (self.model(), self.worker(), &self.rates);
        let shape = model.architecture();
        let row = f64::from(shape.hidden) * BYTES_PER_BF16;
        let blocks = shape.attention_only_layers.map_or(2, |_| 1) * shape.layers;
        let exchanges = if worker.dp > 1 {
            model.expert_layers()
        } else {
            0
        };
        let gathered = rates.gather.of(all_tokens * row);
        let sent = tokens / f64::from(worker.tp)
            * f64::from(shape.experts.map_or(0, |experts| experts.top_k));
        let exchange = rates
            .all_to_all
            .map_or(gathered, |price| price.of(sent * row).min(gathered));
        f64::from(blocks - exchanges) * rates.all_reduce.of(tokens * row)
            + 2.0 * f64::from(exchanges) * exchange
            + rates.modules.of(tokens * row)
            + f64::from(worker.pp - 1)
                * rates.between_stages.of(tokens * row / f64::from(worker.tp))
    }

    /// Elements that all layers read and write outside their products.
    fn moved(&self, tokens: f64, all_tokens: f64) -> f64 {
        let (model, worker) = (self.model(), self.worker());
        let shape = model.architecture();
        let hidden = f64::from(shape.hidden);
        let inner =
            f64::from(model.mlp_layers()) * 3.0 * f64::from(shape.mlp_width) / f64::from(worker.tp);
        // Each of a token's rows is sorted to its expert and back, whichever way the expert is cut.
        let rows = shape
            .experts
            .map_or(0.0, |experts| f64::from(experts.top_k))
            * all_tokens
            / f64::from(worker.ep);
        tokens * (f64::from(shape.layers) * STREAM_PASSES * hidden + inner)
            + f64::from(model.expert_layers()) * 2.0 * rows * hidden
    }

    pub(super) fn step(&self, batch: &Batch) -> DecodeTime {
        let (model, holding, rates) = (self.model(), &self.holding, &self.rates);
        let layers = f64::from(model.architecture().layers);
        let requests = (batch.requests / f64::from(self.worker().dp)).max(batch.requests.min(1.0));
        let tokens = requests * self.verified() + batch.prompt_tokens;
        let all_tokens = batch.requests * self.verified() + batch.all_prompt_tokens;
        let per_weight_byte = rates.per_byte / self.constant(Constant::WeightBandwidth);
        let blocks = [
            (layers, holding.attention),
            (f64::from(model.mlp_layers()), holding.mlp),
            (f64::from(model.expert_layers()), holding.beside_experts),
        ];
        let held: f64 = blocks.iter().map(|(count, block)| count * block.held).sum();
        let applied: f64 = blocks
            .iter()
            .map(|(count, block)| count * block.applied)
            .sum();
        let dense = roofline(
            held * holding.dense_type.bytes() * per_weight_byte,
            2.0 * tokens * applied * rates.per_dense_flop,
        );
        let head = |rows: f64| {
            let reading = holding.head.held * BYTES_PER_BF16 * per_weight_byte;
            roofline(
                reading,
                2.0 * rows * holding.head.applied * rates.per_wide_flop,
            )
        };
        let per_element =
            BYTES_PER_BF16 * rates.per_byte * self.constant(Constant::ElementwiseTraffic);
        let mut time = DecodeTime {
            dense: Seconds(dense),
            experts: Seconds(self.experts(all_tokens)),
            attention: Seconds(self.attention(batch, requests)),
            elementwise: Seconds(self.moved(tokens, all_tokens) * per_element),
            traffic: Seconds(self.traffic(tokens, all_tokens)),
            floor: Seconds(rates.floor),
            drafts: Seconds(0.0),
        };
        if let Some(drafts) = self.deployment.speculation {
            let passes = match (drafts.method, self.role) {
                (Speculator::Dflash, _) | (_, Role::Prefill) => 1.0,
                _ => f64::from(drafts.draft_tokens),
            };
            time.drafts = Seconds(passes * (time.total().0 / layers + head(requests)));
        }
        time.dense.0 += head(requests * self.verified());
        time.floor.0 += requests * self.constant(Constant::RequestUs) * 1e-6;
        time
    }

    /// A step with a prompt in it. No graph captures one, so the host may be what it waits for.
    pub(super) fn prompt_step(&self, batch: &Batch) -> f64 {
        let launching = self.rates.floor * self.constant(Constant::PromptLaunch);
        self.step(batch).total().0.max(launching)
    }
}
