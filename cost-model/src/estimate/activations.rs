//! What the forward pass leaves for the backward one.

use super::contents::Contents;
use super::recipe::Shares;
use super::split::{BYTES_PER_BF16, Split};
use crate::{Constant, Module, OffloadModule, OffloadModules};

/// Bytes of one layer's activations for one micro-batch.
#[derive(Clone, Copy, Default)]
struct Layer {
    /// The residual stream where the norms read it.
    streams: f64,
    /// The norms' outputs.
    normed: f64,
    /// All of attention's own, and the parts of it that two modules free.
    attention: f64,
    scores: f64,
    projected: f64,
    /// The tokens sent to experts.
    dispatched: f64,
    /// The input and output of the activation function, and the part of the output that its module
    /// frees.
    inner_input: f64,
    inner_output: f64,
    cheap_output: f64,
    /// What recomputation by operator keeps, if it is in use.
    by_operator: Option<f64>,
}

/// What a stage needs for one micro-batch, in bytes.
#[derive(Clone, Copy, Default)]
struct Stored {
    device: f64,
    host: f64,
    /// The most that one layer needs beyond that while the backward pass is in it.
    rebuilt: f64,
    /// The same, with two layers' worth on its way to or from the host.
    moving: f64,
}

impl Layer {
    fn whole(&self) -> f64 {
        self.streams
            + self.normed
            + self.attention
            + self.dispatched
            + self.inner_input
            + self.inner_output
    }

    /// What a layer stores if it is not recomputed in full, and how much of that can be offloaded.
    /// `block` is the module that stands for its second half.
    fn stored(&self, shares: &Shares, block: Module, offload: OffloadModules) -> (f64, f64) {
        let normed = self.normed * (1.0 - shares.of(Module::Norm));
        let attention = self.attention
            - self.scores * shares.of(Module::Attention)
            - self.projected * shares.of(Module::MlaUp);
        let kept = 1.0 - shares.of(block);
        let dispatched = self.dispatched * (kept - shares.outside(Module::Dispatch, block));
        let inner_input = self.inner_input * kept;
        let inner_output = self.inner_output * kept
            - self.cheap_output * shares.outside(Module::Activation, block);
        let all = self.streams + normed + attention + dispatched + inner_input + inner_output;
        let all = self.by_operator.map_or(all, |kept| kept.min(all));
        if offload.is_empty() {
            return (all, 0.0);
        }
        let size = |module| match module {
            OffloadModule::All => all,
            OffloadModule::Attention => self.streams + normed / 2.0 + attention,
            OffloadModule::ExpertInput => dispatched,
            OffloadModule::ActivationInput => inner_input,
        };
        (all, offload.iter().map(size).sum::<f64>().min(all))
    }
}

pub(crate) struct Activations {
    dense: Layer,
    expert: Layer,
    /// A layer's input, which is all that full recomputation keeps.
    input: f64,
    offload: OffloadModules,
}

impl Activations {
    /// The textbook count, after Korthikanti et al. (2022): the input of every product and
    /// nonlinearity.
    pub fn new(split: &Split) -> Self {
        let model = split.model();
        let job = split.job();
        let counts = &split.planner.counts;
        let framework = split.framework();
        let factor = split.constant(Constant::ActivationFactor);
        let per_token = factor * BYTES_PER_BF16 * split.tokens;
        let per_own_token = factor * BYTES_PER_BF16 * split.own_tokens;
        let stream = per_own_token * split.hidden();
        let softmax = per_token * counts.softmax_share;
        let heads = softmax * (split.query_width() + split.exchanged_kv_width());
        let output = softmax * split.heads * split.value_dim;
        // Fused attention keeps one f32 for each query; otherwise each score has two values and a
        // dropout mask.
        let unfused = 2.5 * f64::from(job.seq_len);
        let per_query = if job.flash_attention { 2.0 } else { unfused };
        let scores = softmax * split.heads * per_query;
        let (latents, projected) = model.latent.map_or((0.0, 0.0), |latent| {
            let ranks = f64::from(latent.q_rank.unwrap_or(0) + latent.kv_rank);
            let latents = 2.0 * per_own_token * counts.softmax_share * ranks;
            (latents, heads - output)
        });
        let traded = if split.ulysses > 1 { output } else { 0.0 };
        let others = per_token * counts.other_width / f64::from(split.layout.tp);

        // What only a product needs is kept in that product's type.
        let is_narrow = split.is_fp8() && framework.has_transformer_engine();
        let narrowed = if is_narrow { 0.5 } else { 1.0 };
        let product_input = if framework.keeps_gathered_inputs() {
            per_token * split.hidden()
        } else {
            stream
        };
        let blocks = model.attention_only_layers.map_or(2, |_| 1);
        let first_half = Layer {
            streams: f64::from(model.norms_per_layer.max(blocks)) * stream,
            normed: f64::from(blocks) * product_input * narrowed,
            attention: heads + scores + latents + traded + others,
            scores,
            projected,
            ..Layer::default()
        };
        // `plain` and `routed` are the outputs of the activation functions.
        let layer = |plain: f64, routed: f64, dispatched: f64| {
            let cheap = routed + f64::from(framework.is_for_ascend()) * plain;
            // Grouped products are not among the operators whose output is kept, but all-to-alls are.
            let exchanged = if split.layout.ep > 1 { dispatched } else { 0.0 };
            let kept = 2.0 * stream + (heads + output) / 2.0 + plain + exchanged;
            Layer {
                dispatched: dispatched * narrowed,
                inner_input: split.mlp_inputs() * (plain + routed),
                inner_output: (plain + routed) * narrowed,
                cheap_output: cheap * narrowed,
                by_operator: split.recomputes_by_operator().then_some(kept),
                ..first_half
            }
        };
        let per_row = factor * BYTES_PER_BF16 * split.expert_rows;
        let mlp = per_token * counts.mlp_share * split.cut(model.mlp_width);
        Self {
            dense: layer(mlp, 0.0, 0.0),
            expert: model.experts.map_or_else(Layer::default, |experts| {
                layer(
                    per_token * split.cut(experts.shared_width),
                    per_row * split.expert_width(),
                    per_row * split.expert_input(),
                )
            }),
            input: BYTES_PER_BF16 * split.own_tokens * split.hidden(),
            offload: split.offload_modules(),
        }
    }

    fn stored(&self, stage: &Contents, shares: &Shares) -> Stored {
        let mut stored = Stored::default();
        let kinds = [
            (stage.dense_layers, &self.dense, Module::Mlp),
            (stage.expert_layers, &self.expert, Module::Moe),
        ];
        for (count, layer, block) in kinds.into_iter().filter(|kind| kind.0 > 0.0) {
            let (partial, movable) = layer.stored(shares, block, self.offload);
            let input = self.input.min(partial);
            let mean = shares.full * input + (1.0 - shares.full) * partial;
            let moves_all = self.offload.contains(OffloadModule::All);
            let some = (1.0 - shares.full) * movable;
            let host = shares.offloaded * if moves_all { mean } else { some };
            stored.device += count * (mean - host);
            stored.host += count * host;
            let least = if shares.full > 0.0 { input } else { partial };
            let rebuilt = count.min(1.0) * (layer.whole() - least);
            stored.rebuilt = stored.rebuilt.max(rebuilt);
            let in_transit = 2.0 * host / shares.offloaded.max(1e-9);
            stored.moving = stored.moving.max(rebuilt + in_transit);
        }
        stored
    }

    /// The peak on a stage's device.
    pub fn on(&self, stage: &Contents, shares: &Shares, in_flight: f64) -> f64 {
        let stored = self.stored(stage, shares);
        in_flight * stored.device + stored.moving.min(in_flight * stored.host + stored.rebuilt)
    }

    /// What a stage sends to the host for each micro-batch.
    pub fn offloaded(&self, stage: &Contents, shares: &Shares) -> f64 {
        self.stored(stage, shares).host
    }
}
