//! The peak memory of the fullest stage.

use shardwright_topology::Bytes;

use crate::estimate::activations::Activations;
use crate::estimate::contents::{Blocks, Contents, Parameters};
use crate::estimate::split::{BYTES_PER_BF16, Split};
use crate::{Constant, Dispatcher, Layout, MemoryUse, PipelineSchedule, Zero};

/// Working space for matrix kernels and collectives.
const WORKSPACE: f64 = (256u64 << 20) as f64;
/// The share of a swapped optimizer's state that is on the device at once: one slice of sixteen.
const SWAPPED_SLICE: f64 = 1.0 / 16.0;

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
        let Layout { pp, vpp, .. } = self.layout;
        let all = f64::from(self.micro_batches);
        match self.layout.schedule {
            _ if pp == 1 => 1.0,
            PipelineSchedule::GPipe => all,
            PipelineSchedule::OneFOneB if vpp == 1 => all.min(f64::from(pp - stage)),
            PipelineSchedule::OneFOneB => {
                let paired = u32::from(self.overlaps_micro_batches());
                let chunks = 2 * (pp - stage - 1) + (vpp - 1) * pp + 1 + paired;
                all.min(f64::from(chunks) / f64::from(vpp))
            }
            PipelineSchedule::DualPipeV => all.min(f64::from(2 * pp + 1) / 2.0),
        }
    }

    /// Bytes of the optimizer's state for a parameter, beyond its 16-bit weight.
    pub fn optimizer_bytes(&self) -> f64 {
        let (job, framework) = (self.job(), self.framework());
        let shares_weight =
            framework.keeps_f32_weights() || (self.layout.reuse_fp32_param && !job.fp8_weights);
        job.moment_bytes() + if shares_weight { 2.0 } else { 4.0 }
    }

    /// Bytes of a parameter's gradient, and of the sharded copy in f32 that the optimizer reads.
    fn gradient_bytes(&self) -> (f64, f64) {
        let (job, framework) = (self.job(), self.framework());
        let held = if framework.keeps_f32_weights() {
            4.0
        } else {
            self.constant(Constant::GradientBytes)
        };
        if job.gradient_bytes != Some(2) {
            return (held, 0.0);
        }
        let is_lean = job.bf16_moments || job.fp8_weights || self.layout.reuse_fp32_param;
        let reads_halves =
            framework.keeps_f32_weights() || (framework.has_transformer_engine() && is_lean);
        (held / 2.0, if reads_halves { 0.0 } else { 4.0 })
    }

    /// The parts that do not depend on the micro-batch or on recomputation.
    fn state(&self, blocks: &Blocks, stage: &Contents) -> MemoryUse {
        let held = blocks.on(stage);
        let zero = self.layout.zero;
        let trained = blocks.trained_on(stage);
        let (gradient, copy) = self.gradient_bytes();
        // Bytes of a gradient while it is being reduced. Frozen weights have none.
        let reduced = if self.job().lora.is_some() { 0.0 } else { 4.0 };
        let present = |is: bool, size: f64| if is { size } else { 0.0 };
        let dense_block = |dense| present(self.dense.shards > 1, dense);
        let whole = |held: Parameters| {
            dense_block(held.dense) + present(self.experts.shards > 1, held.experts)
        };
        let gathered = if zero < Zero::Gradients {
            0.0
        } else if zero == Zero::Weights && !self.regathers() {
            whole(held) * (BYTES_PER_BF16 + reduced)
        } else {
            let expert_layer = whole(blocks.expert_layer);
            let largest = present(stage.dense_layers > 0.0, dense_block(blocks.dense_layer))
                .max(present(stage.expert_layers > 0.0, expert_layer))
                .max(present(stage.first, dense_block(blocks.input)))
                .max(present(stage.last, dense_block(blocks.output)));
            // One block's gradient is being reduced; under ZeRO-3 one block is in use and the next
            // is on its way.
            largest * (reduced + present(zero == Zero::Weights, 2.0 * BYTES_PER_BF16))
        };
        let on_device = match self.layout.offload.optimizer() {
            true => present(self.framework().swaps_optimizer(), SWAPPED_SLICE),
            false => 1.0,
        };
        let mut weights = BYTES_PER_BF16 * self.sharded(held, Zero::Weights);
        if self.job().fp8_weights {
            let layers = Contents {
                first: false,
                last: false,
                ..*stage
            };
            weights -= self.sharded(blocks.on(&layers), Zero::Weights);
        }
        let updated = self.sharded(trained, Zero::Optimizer);
        MemoryUse {
            weights: bytes(weights),
            gradients: bytes(gradient * self.sharded(trained, Zero::Gradients)),
            optimizer: bytes(on_device * (self.optimizer_bytes() + copy) * updated),
            gathered: bytes(gathered),
            ..MemoryUse::default()
        }
    }

    /// Two lower bounds on the peak, from the parameters and their state alone: the fullest stage's,
    /// and the mean stage's, which also holds if layers move between stages.
    pub fn least_memory(&self, blocks: &Blocks) -> (Bytes, Bytes) {
        let mut most = Bytes(0);
        let mut all = 0.0;
        for stages in self.stages() {
            let state = self.state(blocks, &stages.contents);
            most = most.max(state.total());
            all += f64::from(stages.count) * (state.total().0 - state.gathered.0) as f64;
        }
        // The margin keeps rounding from lifting the mean above a real peak.
        (most, bytes(all / f64::from(self.layout.pp) * 0.999))
    }

    /// The gathered stream and its gradient, the blocks of a ring in transit, and tokens on their
    /// way to experts.
    fn exchange_buffers(&self) -> f64 {
        let Layout { tp, cp, pp, .. } = self.layout;
        let streams = f64::from(tp > 1 || pp > 1) * 2.0 * self.tokens;
        let dispatched = match self.dispatcher() {
            _ if self.layout.ep == 1 => 0.0,
            Dispatcher::AllGather => 2.0 * self.gathered_tokens(),
            _ => 2.0 * self.expert_rows,
        };
        let blocks = f64::from(cp > 1) * 4.0 * self.tokens * self.exchanged_kv_width();
        WORKSPACE + BYTES_PER_BF16 * ((streams + dispatched) * self.hidden() + blocks)
    }

    /// The peak of any stage, from its index and its contents.
    pub fn stage_memory(&self, blocks: &Blocks) -> impl Fn(u32, &Contents) -> MemoryUse {
        let layers = Activations::new(self);
        let buffers = self.exchange_buffers();
        let heads = f64::from(1 + self.job().mtp_layers);
        let logits = heads * self.whole_logits() / f64::from(self.loss_chunks());
        let determinism = self.job().determinism;
        let partial_sums = determinism.map_or(0, |mode| {
            mode.extra_buffers(self.dense.count, self.micro_batches)
        });
        move |index, stage| {
            let in_flight = self.in_flight(index);
            let state = self.state(blocks, stage);
            let is_gpipe = self.layout.schedule == PipelineSchedule::GPipe;
            let losses = if is_gpipe { in_flight } else { 1.0 };
            let partial_sums = f64::from(partial_sums) * state.gradients.0 as f64;
            MemoryUse {
                activations: bytes(layers.on(stage, &self.shares(index, stage), in_flight)),
                logits: bytes(if stage.last { losses * logits } else { 0.0 }),
                buffers: bytes(buffers + self.hoarded(stage, in_flight) + partial_sums),
                ..state
            }
        }
    }

    /// Gathered streams that the allocator holds on to: three for each micro-batch in flight, and
    /// one for each layer if no pipeline makes the host wait for the device.
    fn hoarded(&self, stage: &Contents, in_flight: f64) -> f64 {
        if self.layout.tp == 1 || !self.framework().hoards_streams() {
            return 0.0;
        }
        let ahead = f64::from(self.layout.pp == 1) * stage.layers();
        let stream = BYTES_PER_BF16 * self.tokens * self.hidden();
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
