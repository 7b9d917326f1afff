//! What no layout changes, worked out once for a model, a job and a device.

use shardwright_topology::Device;

use crate::model::weights::Weights;
use crate::{Architecture, Job, Model};

/// Tokens that linear attention's kernels take at a time.
pub(crate) const SCAN_CHUNK: f64 = 64.0;
/// An A100's best product, in FLOP/s. Newer matrix units have outgrown the rest of their chips.
const A100_RATE: f64 = 271e12;
/// Faster devices throttle more. The share of its best rate that one sustains falls with this power of
/// its speed over an A100's.
const THROTTLING: f64 = 0.1;

/// What a device sustains.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rates {
    /// Seconds for each FLOP of a large 16-bit product.
    pub per_flop: f64,
    /// The unit of what fused attention loses to its softmax, which runs on the vector units. Their
    /// speed has grown about as the square root of the matrix units'.
    pub per_vector_flop: f64,
}

impl Rates {
    pub fn new(device: &Device) -> Self {
        let best = device.peak().flops_per_s() * device.matmul_efficiency();
        Self {
            per_flop: libm::pow((best / A100_RATE).max(1.0), THROTTLING) / best,
            per_vector_flop: 1.0 / libm::sqrt(best * best.min(A100_RATE)),
        }
    }
}

/// Layers of different kinds of attention are taken to be spread evenly, so each is priced as the
/// mean of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    /// The attention and norms of all layers together.
    pub all_attention: Weights,
    pub mlp: Weights,
    pub expert: Weights,
    pub beside_experts: Weights,
    pub input: Weights,
    pub output: Weights,
    pub tied: f64,
    /// The share of expert layers among those after the leading dense ones.
    pub expert_share: f64,
    /// The share of the other layers that have an MLP.
    pub mlp_share: f64,
    /// The share of all layers that have softmax attention.
    pub softmax_share: f64,
    /// A mean layer's weights in attention beyond the plain projections: gates, indexers and linear
    /// attention.
    pub other_matrices: f64,
    /// The width of what those leave for the backward pass.
    pub other_width: f64,
    /// A mean layer's multiply-adds for a token in scans and indexers.
    pub other_scores: f64,
    /// The work of the projection to the vocabulary, in mean layers.
    pub head_in_layers: f64,
    /// Keys that a query attends to, averaged over tokens and softmax layers. Wider heads count for
    /// more.
    pub keys_seen: f64,
    /// Weights in the layers that a token is multiplied by.
    pub layer_weights: f64,
    /// The products that a weight takes part in: forward, backward and, unless it is frozen, for its
    /// own gradient.
    pub weight_passes: f64,
}

/// The mean number of keys that a causal query sees, if it may see at most `most`.
pub(crate) fn mean_keys(length: f64, most: u32) -> f64 {
    let beyond = (length - f64::from(most)).max(0.0);
    length / 2.0 - beyond * beyond / (2.0 * length)
}

fn keys_seen(shape: &Architecture, length: f64) -> f64 {
    let most = shape
        .sparse_attention
        .map_or(u32::MAX, |sparse| sparse.top_k);
    let window = shape.window.map_or(most, |window| window.tokens.min(most));
    let global_dim = shape
        .global_heads
        .map_or(shape.head_dim, |heads| heads.head_dim);
    let wider = f64::from(global_dim) / f64::from(shape.head_dim);
    let global = f64::from(shape.global_layers()) / f64::from(shape.softmax_layers().max(1));
    global * wider * mean_keys(length, most) + (1.0 - global) * mean_keys(length, window)
}

impl Counts {
    pub fn new(model: &Model, job: &Job) -> Self {
        let shape = model.architecture();
        let all_attention = model.all_attention();
        let mlp = model.mlp(shape.mlp_width);
        let (expert, beside_experts) = (model.expert(), model.beside_experts());
        let experts = shape.experts.unwrap_or_default();
        let layers = f64::from(shape.layers);
        let sparse = f64::from(model.expert_layers());
        let mixture =
            beside_experts.total() as f64 + f64::from(experts.top_k) * expert.total() as f64;
        let layer_weights = all_attention.total() as f64
            + f64::from(model.mlp_layers()) * mlp.total() as f64
            + sparse * mixture;

        let length = f64::from(job.seq_len.min(job.document_len.unwrap_or(u32::MAX)));
        let softmax_share = f64::from(shape.softmax_layers()) / layers;
        let matrices = |weights: Weights| weights.cut as f64 + weights.kv as f64;
        let mut other_matrices =
            matrices(all_attention) / layers - softmax_share * matrices(model.plain_attention());
        let (mut other_width, mut other_scores) = (0.0, 0.0);
        if shape.gated_attention {
            other_width += 2.0 * softmax_share * f64::from(shape.heads * shape.head_dim);
        }
        if let Some(linear) = shape.linear_attention {
            let share = f64::from(linear.layers) / layers;
            let [keys, values] = [linear.key_dim, linear.value_dim].map(f64::from);
            // The convolution keeps its input and output; then come the scan's output, its gate,
            // and their product.
            other_width += share * (2 * linear.channels() + 3 * linear.values()) as f64;
            // Inside a chunk a scan works like attention, and between chunks it reads and updates
            // its state.
            let per_head = SCAN_CHUNK * (keys + values) + 3.0 * keys * values;
            other_scores += share * f64::from(linear.value_heads) * per_head;
        }
        if let Some(indexer) = shape.sparse_attention {
            let width =
                f64::from(indexer.indexers) / layers * f64::from(indexer.heads * indexer.head_dim);
            let queries = shape.latent.and_then(|latent| latent.q_rank);
            other_matrices += width * f64::from(queries.unwrap_or(shape.hidden));
            // It scores every key forward, but only the chosen ones have a backward pass.
            let keys = (length / 2.0 + 2.0 * mean_keys(length, indexer.top_k)) / 3.0;
            other_scores += width * keys;
        }
        Self {
            all_attention,
            mlp,
            expert,
            beside_experts,
            input: model.input(),
            output: model.output(),
            tied: model.tied() as f64,
            expert_share: sparse / f64::from(shape.layers - experts.leading_dense_layers),
            mlp_share: match shape.attention_only_layers {
                Some(_) => f64::from(model.mlp_layers()) / (layers - sparse).max(1.0),
                None => 1.0,
            },
            softmax_share,
            other_matrices,
            other_width,
            other_scores,
            head_in_layers: model.output().cut as f64 * layers / layer_weights.max(1.0),
            keys_seen: keys_seen(shape, length),
            layer_weights,
            weight_passes: if job.lora.is_some() { 2.0 } else { 3.0 },
        }
    }
}
