//! What one rank of a worker holds: its weights, and its cache for a request.

use super::engine::Cuts;
use super::{CacheType, Deployment, Engine, WeightType, Worker};
use crate::estimate::split::BYTES_PER_BF16;
use crate::model::weights::Weights;
use crate::{Architecture, Model};

/// Bytes of an element of linear attention's state, which is kept in f32.
const STATE_BYTES: f64 = 4.0;
/// Latent elements that share an f32 scale in the fp8 cache of sparse attention.
const SCALED_TOGETHER: f64 = 128.0;

/// A block's parameters on one rank.
#[derive(Clone, Copy, Default)]
pub(super) struct Share {
    /// Those that it stores, and reads in every step.
    pub held: f64,
    /// Those that each token of its attention rank is multiplied by. A module that is cut across attention's
    /// replicas sees the tokens of all of them, so this does not depend on its own degree.
    pub applied: f64,
}

impl Share {
    fn of(weights: Weights, degree: u32, tp: u32) -> Self {
        let over = |degree: u32| weights.cut as f64 / f64::from(degree) + weights.copied as f64;
        Self {
            held: over(degree),
            applied: over(tp),
        }
    }
}

/// Bytes of one rank's cache, over all the model's layers.
#[derive(Clone, Copy, Default)]
pub(super) struct CacheBytes {
    /// For a token, in the layers that see all earlier ones.
    pub global: f64,
    /// For a token, in the layers with a window.
    pub windowed: f64,
    /// For a token, in sparse attention's indexers.
    pub index: f64,
    /// For a request, in the layers of linear attention.
    pub state: f64,
}

#[derive(Clone, Copy)]
pub(super) struct Holding {
    pub cuts: Cuts,
    /// The attention and norms of a mean layer.
    pub attention: Share,
    pub mlp: Share,
    /// The router and the shared experts.
    pub beside_experts: Share,
    /// The rank's part of one routed expert, and how many of those the fullest rank has.
    pub expert: f64,
    pub local_experts: f64,
    pub embedding: f64,
    pub head: Share,
    /// The type of all the layers' weights but the routed experts'.
    pub dense_type: WeightType,
    pub cache: CacheBytes,
}

impl Holding {
    pub fn new(model: &Model, deployment: &Deployment, worker: &Worker) -> Self {
        let shape = model.architecture();
        let cuts = deployment.engine.cuts(worker);
        let tp = worker.tp;
        let routed = shape.experts.map_or(0, |experts| experts.routed);
        let slots = routed.saturating_add(deployment.engine.redundant_experts(shape, worker));
        let expert_cuts = (f64::from(worker.stage()) / f64::from(worker.ep)).max(1.0);
        let expert = model.expert();
        Self {
            cuts,
            attention: attention(model, tp, cuts.o_proj),
            mlp: Share::of(model.mlp(shape.mlp_width), cuts.dense, tp),
            beside_experts: Share::of(model.beside_experts(), cuts.shared, tp),
            expert: expert.cut as f64 / expert_cuts + expert.copied as f64,
            local_experts: slots.div_ceil(worker.ep).into(),
            embedding: Share::of(model.input(), cuts.embed, tp).held,
            head: Share::of(model.output(), cuts.lmhead, tp),
            dense_type: match shape.experts {
                Some(_) => deployment.weights.beside_experts(),
                None => deployment.weights,
            },
            cache: cache_bytes(shape, deployment, tp),
        }
    }
}

fn attention(model: &Model, tp: u32, o_proj: u32) -> Share {
    let shape = model.architecture();
    let all = model.all_attention();
    let kv_share = f64::from(shape.kv_heads.div_ceil(tp)) / f64::from(shape.kv_heads);
    let applied = all.cut as f64 / f64::from(tp) + all.kv as f64 * kv_share + all.copied as f64;
    let value_dim = shape
        .latent
        .map_or(shape.head_dim, |latent| latent.value_dim);
    let outputs = f64::from(shape.softmax_layers())
        * f64::from(shape.heads * value_dim)
        * f64::from(shape.hidden);
    let held = applied + outputs * (1.0 / f64::from(o_proj) - 1.0 / f64::from(tp));
    let layers = f64::from(shape.layers);
    Share {
        held: held.max(0.0) / layers,
        applied: applied / layers,
    }
}

fn cache_bytes(shape: &Architecture, deployment: &Deployment, tp: u32) -> CacheBytes {
    let element = deployment.cache.bytes();
    let is_scaled = deployment.cache == CacheType::Fp8
        && shape.sparse_attention.is_some()
        && deployment.engine != Engine::TensorRtLlm;
    let of_layer = |head_dim: u32, kv_heads: u32| match shape.latent {
        // Here the rotary part keeps its 16 bits.
        Some(latent) if is_scaled => {
            f64::from(latent.kv_rank) * (1.0 + 4.0 / SCALED_TOGETHER)
                + f64::from(latent.rope_dim) * BYTES_PER_BF16
        }
        // Every head needs the whole latent, so `tp` only copies it.
        Some(latent) => f64::from(latent.kv_rank + latent.rope_dim) * element,
        None => 2.0 * f64::from(head_dim) * f64::from(kv_heads.div_ceil(tp)) * element,
    };
    let usual = of_layer(shape.head_dim, shape.kv_heads);
    let global = shape
        .global_heads
        .map_or(usual, |heads| of_layer(heads.head_dim, heads.kv_heads));
    let index = shape.sparse_attention.map_or(0.0, |sparse| {
        f64::from(sparse.indexers) * f64::from(sparse.head_dim) * (1.0 + 4.0 / SCALED_TOGETHER)
    });
    let state = shape.linear_attention.map_or(0.0, |linear| {
        let recurrent = linear.values() as f64 * f64::from(linear.key_dim) * STATE_BYTES;
        let convolved = linear.channels() as f64
            * f64::from(linear.convolution.saturating_sub(1))
            * BYTES_PER_BF16;
        f64::from(linear.layers) * (recurrent + convolved) / f64::from(tp)
    });
    CacheBytes {
        global: f64::from(shape.global_layers()) * global,
        windowed: f64::from(shape.softmax_layers() - shape.global_layers()) * usual,
        index,
        state,
    }
}
