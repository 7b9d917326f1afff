//! What fills a device, and how many requests the rest holds.

use core::ops::Range;

use shardwright_topology::{Bytes, Maker};

use super::estimate::Priced;
use super::{Engine, ServingConstant};
use crate::estimate::split::BYTES_PER_BF16;

const GIB: f64 = (1u64 << 30) as f64;
/// The driver's context and the kernels' code.
const RUNTIME: f64 = 0.25 * GIB;
/// Captured graphs, which vLLM's fraction has covered since 0.20.
const GRAPHS: f64 = 1.0 * GIB;
/// A vision tower's weights and its largest activations. Configs give no sizes that we read, so this is assumed.
const VISION_TOWER: f64 = 2.0 * GIB;
/// The most that recipes give SGLang.
const RAISED_FRACTION: f64 = 0.95;
/// The error of everything but the cache, as a share of the device's memory.
const MEMORY_ERROR: f64 = 0.02;

/// What fills a device of the stage with the least room.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ServingMemory {
    /// The weights, with any draft model's.
    pub weights: Bytes,
    /// The largest step's activations, or sampling's.
    pub activations: Bytes,
    /// The runtime, communication buffers, graphs and any vision tower.
    pub buffers: Bytes,
    /// What the engine then gives to the cache.
    pub cache: Bytes,
}

/// What the cache of one attention rank holds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Capacity {
    /// Tokens, as the engine logs them: in requests of the longest length, or for vLLM before 0.20 with
    /// every layer counted as full.
    pub tokens: u64,
    /// Requests of the longest length.
    pub requests: u64,
    /// Bytes left once it holds one such request. It is negative if the engine would not start.
    pub spare_bytes: f64,
    /// Whether that is within the estimate's error of 0, so that the verdict may be wrong either way.
    pub is_within_error: bool,
}

/// The stage whose cache holds the fewest tokens.
#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    pub memory: ServingMemory,
    /// Bytes for the cache. It is negative if the rest already overflows.
    cache: f64,
    /// The stage's share of a request's cache.
    share: f64,
}

impl Priced<'_> {
    /// What a process sees of the device.
    pub(super) fn visible_memory(&self) -> f64 {
        let device = self.device();
        let share = match device.maker() {
            Maker::Huawei => 60.96 / 64.0,
            _ => 79.19 / 80.0,
        };
        device.memory().0 as f64 * share
    }

    pub(super) fn memory_error(&self) -> f64 {
        MEMORY_ERROR * self.visible_memory()
    }

    fn weights(&self, layers: &Range<u32>, drafts: f64) -> f64 {
        let (model, holding) = (self.model(), &self.holding);
        let shape = model.architecture();
        let leading = shape
            .experts
            .map_or(0, |experts| experts.leading_dense_layers);
        let count = f64::from(layers.end - layers.start) + drafts;
        let later = f64::from(layers.end.max(leading) - layers.start.max(leading)) + drafts;
        let expert_layers =
            later * f64::from(model.expert_layers()) / f64::from(shape.layers - leading);
        let mlp_share = f64::from(model.mlp_layers())
            / f64::from(shape.layers - model.expert_layers()).max(1.0);
        let dense = count * holding.attention.held
            + (count - expert_layers) * mlp_share * holding.mlp.held
            + expert_layers * holding.beside_experts.held;
        let experts = expert_layers * holding.local_experts * holding.expert;
        let ends = match (layers.start == 0, layers.end == shape.layers) {
            (true, true) if shape.tied_embeddings => holding.embedding.max(holding.head.held),
            (first, last) => {
                f64::from(first) * holding.embedding + f64::from(last) * holding.head.held
            }
        };
        dense * holding.dense_type.bytes()
            + experts * self.deployment.weights.bytes()
            + ends * BYTES_PER_BF16
    }

    /// The engine measures the larger of a full step and of sampling a full batch.
    fn activations(&self, is_last: bool) -> f64 {
        let shape = self.model().architecture();
        let width = shape.experts.map_or(f64::from(shape.mlp_width), |experts| {
            f64::from(experts.top_k) * (f64::from(experts.width) + f64::from(shape.hidden) / 3.0)
        });
        let per_token = 3.0 * width / f64::from(self.worker().tp) + 6.0 * f64::from(shape.hidden);
        let step = f64::from(self.max_batched_tokens) * per_token * BYTES_PER_BF16;
        let logits =
            f64::from(is_last) * f64::from(self.max_num_seqs.min(1024)) * f64::from(shape.vocab);
        step.max(logits * self.constant(ServingConstant::LogitBytes))
    }

    fn buffers(&self) -> f64 {
        let library =
            f64::from(self.worker().stage() > 1) * self.constant(ServingConstant::LibraryGib) * GIB;
        let graphs = self.deployment.engine == Engine::Vllm && !self.deployment.is_before([0, 20]);
        RUNTIME
            + library
            + f64::from(graphs) * GRAPHS
            + f64::from(self.planner.served.has_vision_tower) * VISION_TOWER
    }

    /// The fraction that the launch flags state if the deployment does not: the engine's default.
    fn usual_fraction(&self) -> f64 {
        match self.deployment.engine {
            Engine::Sglang => {
                let mib = 1024.0
                    + 1.5 * f64::from(self.max_batched_tokens)
                    + 128.0 * f64::from(self.worker().tp);
                let least = if self.device().memory().gib() > 60.0 {
                    10.0
                } else {
                    0.0
                };
                let left = (mib / 1024.0).max(least) * GIB / self.visible_memory();
                (libm::floor(100.0 * (1.0 - left)) / 100.0).max(0.5)
            }
            Engine::CannRecipes => 1.0,
            Engine::Vllm if !self.deployment.is_before([0, 20]) => 0.92,
            _ => 0.9,
        }
    }

    /// Works out the room for the cache. SGLang's default leaves 10 GiB or more unused, so where a model needs
    /// that memory, the fraction is raised as recipes raise it.
    pub(super) fn share_out_memory(&mut self) {
        let stated = self.deployment.limits.memory_fraction;
        self.memory_fraction = stated.unwrap_or_else(|| self.usual_fraction());
        self.room = self.tightest_stage();
        if stated.is_none()
            && self.deployment.engine == Engine::Sglang
            && self.capacity().spare_bytes < 0.0
        {
            self.memory_fraction = self.memory_fraction.max(RAISED_FRACTION);
            self.room = self.tightest_stage();
        }
    }

    fn tightest_stage(&self) -> Room {
        let layers = self.model().architecture().layers;
        let (visible, fraction) = (self.visible_memory(), self.memory_fraction);
        let buffers = self.buffers();
        let room = |own: Range<u32>| {
            let is_last = own.end == layers;
            let drafts = f64::from(is_last && self.deployment.speculation.is_some());
            let weights = self.weights(&own, drafts);
            let activations = self.activations(is_last);
            let free = visible - weights - buffers - activations;
            let cache = match self.deployment.engine {
                Engine::Sglang => free.min(fraction * visible - weights - buffers),
                Engine::TensorRtLlm => free.min(fraction * free),
                _ => free - (1.0 - fraction) * visible,
            };
            let [weights, activations, buffers, kept] =
                [weights, activations, buffers, cache].map(|size| Bytes(size as u64));
            Room {
                memory: ServingMemory {
                    weights,
                    activations,
                    buffers,
                    cache: kept,
                },
                cache,
                share: (f64::from(own.end - own.start) + drafts) / f64::from(layers),
            }
        };
        let stages = self
            .deployment
            .engine
            .stages(layers, self.worker().pp)
            .map(room);
        stages
            .min_by(|a, b| (a.cache / a.share).total_cmp(&(b.cache / b.share)))
            .unwrap_or_default()
    }

    /// Bytes of a request of so many tokens, on the tightest stage.
    fn request_bytes(&self, tokens: f64) -> f64 {
        let cache = &self.holding.cache;
        let window = self
            .model()
            .architecture()
            .window
            .map_or(0, |window| window.tokens);
        // Each drafted token needs a state of its own, to go back to if it is the last accepted.
        let states = f64::from(1 + self.deployment.draft_tokens());
        let windowed = cache.windowed * tokens.min(window.into());
        self.room.share * ((cache.global + cache.index) * tokens + windowed + states * cache.state)
    }

    /// Beyond their windows, the requests together hold one step's prompt tokens.
    fn shared_cache(&self) -> f64 {
        let window = self
            .model()
            .architecture()
            .window
            .map_or(0, |window| window.tokens);
        let beyond = self
            .max_batched_tokens
            .min(self.max_model_len.saturating_sub(window));
        self.room.cache - self.room.share * self.holding.cache.windowed * f64::from(beyond)
    }

    /// The requests of so many tokens that an attention rank holds.
    pub(super) fn requests_held(&self, tokens: f64) -> f64 {
        self.shared_cache() / self.request_bytes(tokens).max(1.0)
    }

    pub(super) fn capacity(&self) -> Capacity {
        let longest = f64::from(self.max_model_len);
        let requests = self.requests_held(longest);
        let spare_bytes = self.shared_cache() - self.request_bytes(longest);
        let tokens = self.tokens_of_full_layers().unwrap_or(requests * longest);
        Capacity {
            tokens: tokens as u64,
            requests: requests as u64,
            spare_bytes,
            is_within_error: spare_bytes.abs() < self.memory_error(),
        }
    }

    /// What older releases of vLLM log for a model with windows. They deal the layers into groups as large as
    /// the rarer kind, pad the last group, and count every layer as full.
    fn tokens_of_full_layers(&self) -> Option<f64> {
        let shape = self.model().architecture();
        let is_old = self.deployment.engine == Engine::Vllm && self.deployment.is_before([0, 20]);
        let global = shape
            .window
            .filter(|_| is_old)
            .map(|_| shape.global_layers())?;
        let windowed = shape.softmax_layers() - global;
        let group = if global == 0 {
            windowed
        } else {
            global.min(windowed)
        }
        .max(1);
        let padded = global.next_multiple_of(group) + windowed.next_multiple_of(group);
        let cache = &self.holding.cache;
        let per_layer = (cache.global + cache.windowed) / f64::from(shape.softmax_layers().max(1));
        Some(self.room.cache / (self.room.share * per_layer * f64::from(padded)).max(1.0))
    }
}
