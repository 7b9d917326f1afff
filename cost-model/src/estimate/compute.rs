//! The time that one device computes for one micro-batch.

use shardwright_topology::Device;

use crate::estimate::split::{HALF, Split};
use crate::{Constant, Precision, Recompute};

/// Seconds that a kernel takes to fill the device and drain again.
const KERNEL_RAMP: f64 = 5e-6;
/// The share of a product's operand traffic that its arithmetic does not hide.
const EXPOSED_TRAFFIC: f64 = 0.5;
/// Bytes moved for each attention score in an unfused forward pass: product, softmax, dropout,
/// product.
const UNFUSED_SCORE_BYTES: f64 = 9.0;
/// An A100's best product, in FLOP/s. Newer matrix units have outgrown the rest of their chips.
const A100_RATE: f64 = 271e12;
/// So faster devices throttle more: the sustained share of the best rate falls with this power of
/// the speed-up.
const THROTTLING: f64 = 0.1;
/// Bytes moved for each logit in the loss's forward pass.
const LOGIT_BYTES: f64 = 8.0;
/// Bytes moved to add one gradient into its fp32 sum.
const ACCUMULATE_BYTES: f64 = 6.0;

/// Seconds of a block's forward pass. The backward pass takes twice as long.
#[derive(Clone, Copy, Default)]
pub(crate) struct Forward {
    pub matmul: f64,
    pub attention: f64,
    pub elementwise: f64,
    /// The part of these that the backward pass repeats.
    pub repeated: f64,
}

pub(crate) struct Compute<'a> {
    split: &'a Split<'a>,
    per_flop: f64,
    per_layer_flop: f64,
    per_byte: f64,
    per_elementwise_byte: f64,
}

/// What a device sustains.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rates {
    /// Seconds for each FLOP of a large 16-bit product.
    per_flop: f64,
    /// The unit of what fused attention loses to its softmax, which runs on the vector units. Their
    /// speed has grown about as the square root of the matrix units'.
    per_vector_flop: f64,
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

/// Seconds for each FLOP of a large product in the layers, which alone may use fp8.
pub(crate) fn seconds_per_layer_flop(planner: &crate::Planner) -> f64 {
    let (device, profile) = (planner.cluster().device(), planner.profile());
    let gain = match device
        .peak_fp8()
        .filter(|_| planner.job().precision == Precision::Fp8)
    {
        Some(fp8) => {
            fp8.flops_per_s() / device.peak().flops_per_s() * profile.get(Constant::Fp8Efficiency)
        }
        None => 1.0,
    };
    planner.rates.per_flop / (gain * profile.get(Constant::MatmulEfficiency))
}

impl<'a> Compute<'a> {
    pub fn new(split: &'a Split<'a>) -> Self {
        let device = split.planner.cluster().device();
        let per_byte = 1.0 / device.memory_bandwidth().bytes_per_s();
        Self {
            split,
            per_flop: split.planner.rates.per_flop,
            per_layer_flop: seconds_per_layer_flop(split.planner),
            per_byte,
            per_elementwise_byte: per_byte * split.constant(Constant::ElementwiseTraffic),
        }
    }

    /// `count` products of `m × k` by `k × n`, in one kernel.
    fn products(&self, per_flop: f64, count: f64, [m, k, n]: [f64; 3]) -> f64 {
        let traffic = HALF * (m * k + k * n + m * n) * EXPOSED_TRAFFIC * self.per_byte;
        count * (2.0 * m * k * n * per_flop + traffic) + KERNEL_RAMP
    }

    fn linear(&self, rows: f64, inputs: f64, outputs: f64) -> f64 {
        self.products(self.per_layer_flop, 1.0, [rows, inputs, outputs])
    }

    /// The products of `count` MLPs that see `rows` each, and their activation function.
    fn mlp(&self, count: f64, rows: f64, hidden: f64, width: f64) -> (f64, f64) {
        let inputs = self.split.mlp_inputs();
        let up = self.products(self.per_layer_flop, count, [rows, hidden, inputs * width]);
        let down = self.products(self.per_layer_flop, count, [rows, width, hidden]);
        (
            up + down,
            count * rows * HALF * (3.0 * inputs - 1.0) * width * self.per_elementwise_byte,
        )
    }

    fn attention_core(&self) -> f64 {
        let split = self.split;
        let (job, widths) = (split.planner.job(), split.qk_dim + split.value_dim);
        let queries = split.tokens * split.heads;
        if job.flash_attention {
            let lost = 1.0 / split.constant(Constant::AttentionEfficiency) - 1.0;
            let per_score =
                2.0 * widths * (self.per_flop + lost * split.planner.rates.per_vector_flop);
            // Each further block of a ring is a kernel of its own, whose output is merged into the
            // rest in f32.
            let ring = f64::from(split.layout.cp / split.ulysses);
            let merging =
                (ring - 1.0) * queries * split.value_dim * 12.0 * self.per_elementwise_byte;
            // Tiles on the edge of each block are computed whole.
            queries * (split.planner.counts.keys_seen + 64.0 * ring) * per_score
                + ring * KERNEL_RAMP
                + merging
        } else {
            let per_flop = self.per_flop / split.constant(Constant::MatmulEfficiency);
            queries
                * f64::from(job.seq_len)
                * (2.0 * widths * per_flop + UNFUSED_SCORE_BYTES * self.per_byte)
        }
    }

    /// Attention with its projections, and the layer's norms and residuals.
    pub fn attention(&self) -> Forward {
        let split = self.split;
        let (hidden, tokens) = (split.hidden(), split.tokens);
        let queries = split.heads * split.qk_dim;
        let (down, up) = match split.model().latent {
            None => (self.linear(tokens, hidden, queries + split.kv_width()), 0.0),
            Some(latent) => {
                let (q_rank, kv_rank) = (latent.q_rank.map(f64::from), f64::from(latent.kv_rank));
                let compressed = q_rank.unwrap_or(0.0) + kv_rank + f64::from(latent.rope_dim);
                let keys_and_values = split.kv_width() - split.heads * f64::from(latent.rope_dim);
                let up = self.linear(tokens, q_rank.unwrap_or(hidden), queries)
                    + self.linear(tokens, kv_rank, keys_and_values);
                (self.linear(split.own_tokens, hidden, compressed), up)
            }
        };
        let output = self.linear(tokens, split.heads * split.value_dim, hidden);
        // A norm reads and writes the stream, and a residual addition reads it twice and writes it.
        let stream = split.own_tokens
            * hidden
            * (2.0 * f64::from(split.model().norms_per_layer.max(1)) + 6.0);
        let rotated = if split.model().learned_positions > 0 {
            0.0
        } else {
            split.heads + split.kv_heads
        };
        let rotary = 4.0 * tokens * rotated * split.qk_dim;
        let counts = &split.planner.counts;
        let (share, per_rank) = (counts.softmax_share, tokens / f64::from(split.layout.tp));
        let attention = share * self.attention_core()
            + 2.0 * per_rank * counts.other_scores * self.per_flop
                / split.constant(Constant::AttentionEfficiency);
        let others = 2.0 * per_rank * counts.other_matrices * self.per_layer_flop;
        let moved = stream + share * rotary + 2.0 * per_rank * counts.other_width;
        Forward {
            matmul: (share * (down + up + output) + others).max(0.0),
            attention,
            elementwise: HALF * moved * self.per_elementwise_byte,
            repeated: attention + share * up,
        }
    }

    /// Completes a layer, where `cheap` is what Megatron's selective recomputation repeats of its
    /// second half.
    fn layer(&self, attention: &Forward, matmul: f64, elementwise: f64, cheap: f64) -> Forward {
        let (matmul, elementwise) = (
            attention.matmul + matmul,
            attention.elementwise + elementwise,
        );
        let by_operator = self
            .split
            .planner
            .profile()
            .framework()
            .recomputes_by_operator();
        let repeated = match self.split.layout.recompute {
            Recompute::None => 0.0,
            Recompute::Selective if by_operator => matmul / 2.0 + elementwise,
            Recompute::Selective => attention.repeated + cheap,
            Recompute::Full => matmul + attention.attention + elementwise,
        };
        Forward {
            matmul,
            attention: attention.attention,
            elementwise,
            repeated,
        }
    }

    pub fn dense_layer(&self, attention: &Forward) -> Forward {
        let (matmul, activation) = self.mlp(
            1.0,
            self.split.tokens,
            self.split.hidden(),
            self.split.cut(self.split.model().mlp_width),
        );
        let share = self.split.planner.counts.mlp_share;
        self.layer(attention, share * matmul, share * activation, 0.0)
    }

    pub fn expert_layer(&self, attention: &Forward, experts: &crate::Experts) -> Forward {
        let split = self.split;
        let local = split.local_experts();
        let (routed, activation) = self.mlp(
            local,
            split.expert_rows / local,
            split.expert_input(),
            split.expert_width(),
        );
        let shared = match experts.shared_width {
            0 => (0.0, 0.0),
            width => self.mlp(1.0, split.tokens, split.hidden(), split.cut(width)),
        };
        let outputs = experts.routed + 2 * experts.latent_width.unwrap_or(0);
        let router = self.linear(split.own_tokens, split.hidden(), outputs.into());
        // Rows are sorted by rank and then by expert, and both are undone.
        let sorting =
            8.0 * HALF * split.expert_rows * split.expert_input() * self.per_elementwise_byte;
        self.layer(
            attention,
            routed + shared.0 + router,
            activation + shared.1 + sorting,
            activation,
        )
    }

    /// The projection to the vocabulary, and the loss.
    pub fn head(&self) -> Forward {
        let split = self.split;
        let (vocab, width) = (
            split.cut(split.model().vocab),
            split
                .model()
                .embedding_width
                .map_or(split.hidden(), f64::from),
        );
        let per_flop = self.per_flop / split.constant(Constant::MatmulEfficiency);
        Forward {
            matmul: self.products(per_flop, 1.0, [split.tokens, width, vocab]),
            elementwise: split.tokens * vocab * LOGIT_BYTES * self.per_elementwise_byte,
            ..Forward::default()
        }
    }

    /// Adding a micro-batch's gradients to their sums.
    pub fn accumulate(&self, parameters: f64) -> f64 {
        parameters * ACCUMULATE_BYTES * self.per_byte
    }

    /// One fused Adam step reads and writes 12 bytes of state, reads the gradient twice and writes
    /// the weight.
    pub fn optimizer(&self, parameters: f64) -> f64 {
        parameters * 34.0 * self.per_byte * self.split.constant(Constant::OptimizerTraffic)
    }
}
