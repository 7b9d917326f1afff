//! The peak memory of the fullest stage.

use shardwright_topology::Bytes;

use crate::estimate::contents::{Blocks, Contents, Parameters};
use crate::estimate::split::{HALF, Split};
use crate::{Constant, MemoryUse, Offload, PipelineSchedule, Recompute, Zero};

/// Master weights and Adam's two moments, in f32.
const OPTIMIZER_BYTES: f64 = 12.0;
/// Working space for matrix kernels and collectives.
const WORKSPACE: f64 = (256u64 << 20) as f64;

/// Bytes of one layer's activations for one micro-batch.
#[derive(Clone, Copy, Default)]
pub(crate) struct LayerActivations {
    /// What the forward pass leaves for the backward one.
    pub stored: f64,
    /// What the backward pass needs while it is in this layer.
    whole: f64,
}

pub(crate) struct Activations {
    pub dense: LayerActivations,
    pub expert: LayerActivations,
}

impl Activations {
    /// The textbook count, after Korthikanti et al. (2022): the input of every product and
    /// nonlinearity.
    pub fn new(split: &Split) -> Self {
        let (model, job) = (split.model(), split.planner.job());
        let stream = HALF * split.own_tokens * split.hidden();
        let heads = HALF * split.tokens * (split.query_width() + split.exchanged_kv_width());
        let output = HALF * split.tokens * split.heads * split.value_dim;
        // Fused attention keeps one f32 for each query; otherwise each score has two values and a
        // dropout mask.
        let scores = split.tokens
            * split.heads
            * if job.flash_attention {
                4.0
            } else {
                5.0 * f64::from(job.seq_len)
            };
        let (latents, projected) = model.latent.map_or((0.0, 0.0), |latent| {
            let ranks = f64::from(latent.q_rank.unwrap_or(0) + latent.kv_rank);
            (2.0 * HALF * split.own_tokens * ranks, heads - output)
        });
        let traded = if split.ulysses > 1 { output } else { 0.0 };
        let framework = split.planner.profile().framework();
        let product_input = if framework.keeps_gathered_inputs() {
            HALF * split.tokens * split.hidden()
        } else {
            stream
        };
        let counts = &split.planner.counts;
        let blocks = if model.attention_only_layers.is_some() {
            1
        } else {
            2
        };
        let streams = f64::from(model.norms_per_layer.max(blocks)) * stream
            + f64::from(blocks) * product_input;
        let [heads, output, scores, latents, projected, traded] =
            [heads, output, scores, latents, projected, traded]
                .map(|size| size * counts.softmax_share);
        let others = HALF * split.tokens * counts.other_width / f64::from(split.layout.tp);
        let attention = streams + heads + scores + latents + traded + others;

        let factor = split.constant(Constant::ActivationFactor);
        let by_operator = framework.recomputes_by_operator();
        // `inner` is the output of the activation function, and `cheap` what Megatron would compute
        // again.
        let layer = |inner: f64, routed: f64, cheap: f64| {
            let whole = factor * (attention + (split.mlp_inputs() + 1.0) * inner + routed);
            let stored = match split.layout.recompute {
                Recompute::None => whole,
                Recompute::Selective if by_operator => {
                    factor * (2.0 * stream + (heads + output + routed) / 2.0 + inner)
                }
                Recompute::Selective => whole - factor * (scores + projected + cheap),
                Recompute::Full => stream,
            };
            LayerActivations {
                stored: stored.min(whole),
                whole,
            }
        };
        let expert = model
            .experts
            .map_or_else(LayerActivations::default, |experts| {
                let routed = HALF * split.expert_rows * split.expert_width();
                let shared = HALF * split.tokens * split.cut(experts.shared_width);
                layer(
                    routed + shared,
                    HALF * split.expert_rows * split.expert_input(),
                    routed,
                )
            });
        Self {
            dense: layer(
                HALF * split.tokens * counts.mlp_share * split.cut(model.mlp_width),
                0.0,
                0.0,
            ),
            expert,
        }
    }

    /// What a stage stores, and what its backward pass rebuilds of one layer.
    fn on(&self, stage: &Contents, in_flight: f64, offload: Offload) -> f64 {
        let (mut stored, mut rebuilt, mut largest) = (0.0, 0.0f64, 0.0f64);
        for (count, layer) in [
            (stage.dense_layers, self.dense),
            (stage.expert_layers, self.expert),
        ] {
            stored += in_flight * count * layer.stored;
            rebuilt = rebuilt.max(count.min(1.0) * (layer.whole - layer.stored));
            largest = largest.max(count.min(1.0) * layer.whole);
        }
        match offload {
            Offload::Activations => (stored + rebuilt).min(2.0 * largest),
            _ => stored + rebuilt,
        }
    }
}

fn bytes(size: f64) -> Bytes {
    // The signed conversion is one instruction, and saturates far above any memory.
    Bytes((size + 0.5) as i64 as u64)
}

impl Split<'_> {
    /// The parameters for which a rank keeps something that is sharded from ZeRO stage `from` up.
    pub fn sharded(&self, held: Parameters, from: Zero) -> f64 {
        if self.layout.zero < from {
            return held.dense + held.experts;
        }
        held.dense / f64::from(self.dense.shards) + held.experts / f64::from(self.experts.shards)
    }

    /// Micro-batches whose activations a stage holds at once, as a multiple of all its layers.
    fn in_flight(&self, stage: u32) -> f64 {
        let (pp, vpp, all) = (
            self.layout.pp,
            self.layout.vpp,
            f64::from(self.micro_batches),
        );
        match self.layout.schedule {
            _ if pp == 1 => 1.0,
            PipelineSchedule::GPipe => all,
            PipelineSchedule::OneFOneB if vpp == 1 => all.min(f64::from(pp - stage)),
            PipelineSchedule::OneFOneB => {
                all.min(f64::from(2 * (pp - stage - 1) + (vpp - 1) * pp + 1) / f64::from(vpp))
            }
        }
    }

    /// The parts that do not depend on the micro-batch or on recomputation.
    fn state(&self, blocks: &Blocks, stage: &Contents) -> MemoryUse {
        let (held, zero) = (blocks.on(stage), self.layout.zero);
        let gradient = self.constant(Constant::GradientBytes);
        let shared = |parameters: f64, shards: u32| if shards > 1 { parameters } else { 0.0 };
        let whole = |held: Parameters| {
            shared(held.dense, self.dense.shards) + shared(held.experts, self.experts.shards)
        };
        let dense_block = |dense| {
            whole(Parameters {
                dense,
                experts: 0.0,
            })
        };
        let present = |is: bool, block: f64| if is { block } else { 0.0 };
        let gathered = if zero < Zero::Gradients {
            0.0
        } else if zero == Zero::Weights && !self.regathers() {
            whole(held) * (HALF + 4.0)
        } else {
            let largest = present(stage.dense_layers > 0.0, dense_block(blocks.dense_layer))
                .max(present(
                    stage.expert_layers > 0.0,
                    whole(blocks.expert_layer),
                ))
                .max(present(stage.first, dense_block(blocks.input)))
                .max(present(stage.last, dense_block(blocks.output)));
            // One block's gradient is being reduced; under ZeRO-3 one block is in use and the next
            // is on its way.
            largest * (4.0 + present(zero == Zero::Weights, 2.0 * HALF))
        };
        let on_device = self.layout.offload != Offload::Optimizer;
        MemoryUse {
            weights: bytes(HALF * self.sharded(held, Zero::Weights)),
            gradients: bytes(gradient * self.sharded(held, Zero::Gradients)),
            optimizer: bytes(present(
                on_device,
                OPTIMIZER_BYTES * self.sharded(held, Zero::Optimizer),
            )),
            gathered: bytes(gathered),
            ..MemoryUse::default()
        }
    }

    /// No micro-batch or recomputation brings the peak below this.
    pub fn least_memory(&self, blocks: &Blocks) -> Bytes {
        self.stages()
            .map(|stages| self.state(blocks, &stages.contents).total())
            .max()
            .unwrap_or_default()
    }

    /// The gathered stream and its gradient, the blocks of a ring in transit, and tokens on their
    /// way to experts.
    fn exchange_buffers(&self) -> f64 {
        let streams = if self.layout.tp > 1 || self.layout.pp > 1 {
            2.0 * self.tokens
        } else {
            0.0
        };
        let dispatched = if self.layout.ep > 1 {
            2.0 * self.expert_rows
        } else {
            0.0
        };
        let blocks = if self.layout.cp > 1 {
            4.0 * self.tokens * self.exchanged_kv_width()
        } else {
            0.0
        };
        WORKSPACE + HALF * ((streams + dispatched) * self.hidden() + blocks)
    }

    /// The peak of any stage, from its index and its contents.
    pub fn stage_memory(&self, blocks: &Blocks) -> impl Fn(u32, &Contents) -> MemoryUse {
        let (layers, buffers) = (Activations::new(self), self.exchange_buffers());
        let logits =
            self.tokens * self.cut(self.model().vocab) * self.constant(Constant::LogitBytes);
        let determinism = self.planner.job().determinism;
        let partial_sums = determinism.map_or(0, |mode| {
            mode.extra_buffers(self.dense.count, self.micro_batches)
        });
        move |index, stage| {
            let (in_flight, state) = (self.in_flight(index), self.state(blocks, stage));
            let losses = if self.layout.schedule == PipelineSchedule::GPipe {
                in_flight
            } else {
                1.0
            };
            let partial_sums = f64::from(partial_sums) * state.gradients.0 as f64;
            MemoryUse {
                activations: bytes(layers.on(stage, in_flight, self.layout.offload)),
                logits: bytes(if stage.last { losses * logits } else { 0.0 }),
                buffers: bytes(buffers + self.hoarded(stage, in_flight) + partial_sums),
                ..state
            }
        }
    }

    /// Gathered streams that the allocator holds on to: three for each micro-batch in flight, and
    /// one for each layer if no pipeline makes the host wait for the device.
    fn hoarded(&self, stage: &Contents, in_flight: f64) -> f64 {
        if self.layout.tp == 1 || !self.planner.profile().framework().hoards_streams() {
            return 0.0;
        }
        let ahead = if self.layout.pp == 1 {
            stage.layers()
        } else {
            0.0
        };
        let stream = HALF * self.tokens * self.hidden();
        (3.0 * in_flight + ahead) * stream * self.constant(Constant::ActivationFactor)
    }

    pub fn peak_memory(&self, blocks: &Blocks) -> MemoryUse {
        let memory = self.stage_memory(blocks);
        let each = self
            .stages()
            .map(|stages| memory(stages.index, &stages.contents));
        each.max_by_key(MemoryUse::total).unwrap_or_default()
    }
}
