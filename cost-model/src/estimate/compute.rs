//! The time that one device computes for one micro-batch.

use crate::estimate::split::{BYTES_PER_BF16, Split};
use crate::{Constant, Dispatcher, Experts, Planner, Precision};

/// Seconds that a kernel takes to fill the device and drain again.
const KERNEL_RAMP: f64 = 5e-6;
/// The share of a product's operand traffic that its arithmetic does not hide.
const EXPOSED_TRAFFIC: f64 = 0.5;
/// Bytes moved for each attention score in an unfused forward pass: product, softmax, dropout,
/// product.
const UNFUSED_SCORE_BYTES: f64 = 9.0;
/// Bytes moved for each logit in the loss's forward pass.
const LOGIT_BYTES: f64 = 8.0;
/// The same for a fused loss, which reads each logit and writes its gradient.
const FUSED_LOGIT_BYTES: f64 = 4.0;
/// Bytes moved to cast an element to fp8: it is read, and written by rows and by columns.
const CAST_BYTES: f64 = 4.0;
/// How much more those casts cost in routed experts. A dense layer casts inside its norms and activation
/// function, while an expert's rows are padded, cast and unpadded in passes of their own.
const UNFUSED_CASTS: f64 = 3.0;
/// Rows that a grouped product computes for each expert beyond its tokens: half a tile, on average.
const PADDING_ROWS: f64 = 64.0;
/// Bytes moved to add one gradient into its fp32 sum.
const ACCUMULATE_BYTES: f64 = 6.0;
/// Bytes moved to merge an element of a ring's block into the output: two f32 are read, and one written.
const MERGE_BYTES: f64 = 12.0;
/// Keys that a query meets beyond those of each block, since tiles on a block's edge are computed whole.
const EDGE_KEYS: f64 = 64.0;
/// Bytes moved by a fused Adam step: it reads and writes 12 of state, reads the gradient twice and writes
/// the weight.
const ADAM_BYTES: f64 = 34.0;

/// Seconds of a block's forward pass. The backward pass takes twice as long.
#[derive(Clone, Copy, Default)]
pub(crate) struct Forward {
    pub matmul: f64,
    pub attention: f64,
    pub elementwise: f64,
    /// The parts of these that a module can repeat: the norms, latent attention's up-projections,
    /// the activation function, the sorting of tokens, and the whole MLP or mixture.
    pub norms: f64,
    pub up: f64,
    pub activation: f64,
    pub sorting: f64,
    pub block: f64,
}

impl Forward {
    pub fn total(&self) -> f64 {
        self.matmul + self.attention + self.elementwise
    }

    /// A layer's first half, completed by an MLP or a mixture.
    fn and_block(&self, matmul: f64, elementwise: f64) -> Self {
        Self {
            matmul: self.matmul + matmul,
            elementwise: self.elementwise + elementwise,
            block: matmul + elementwise,
            ..*self
        }
    }
}

pub(crate) struct Compute<'a> {
    split: &'a Split<'a>,
    per_flop: f64,
    per_layer_flop: f64,
    per_byte: f64,
    per_elementwise_byte: f64,
    /// Seconds for each element that is cast to fp8, shared among a product's three passes.
    per_cast: f64,
}

/// Seconds for each FLOP of a large product in the layers, which alone may use fp8.
pub(crate) fn seconds_per_layer_flop(planner: &Planner) -> f64 {
    let (device, profile) = (planner.cluster().device(), planner.profile());
    let is_fp8 = planner.job().precision == Precision::Fp8;
    let gain = device.peak_fp8().filter(|_| is_fp8).map_or(1.0, |fp8| {
        fp8.flops_per_s() / device.peak().flops_per_s() * profile.get(Constant::Fp8Efficiency)
    });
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
            per_cast: f64::from(split.is_fp8()) * CAST_BYTES / 3.0
                * per_byte
                * split.constant(Constant::Fp8CastTraffic),
            per_elementwise_byte: per_byte * split.constant(Constant::ElementwiseTraffic),
        }
    }

    /// `count` products of `m × k` by `k × n`, in one kernel.
    fn products(&self, per_flop: f64, count: f64, [m, k, n]: [f64; 3]) -> f64 {
        let traffic = BYTES_PER_BF16 * (m * k + k * n + m * n) * EXPOSED_TRAFFIC * self.per_byte;
        count * (2.0 * m * k * n * per_flop + traffic) + KERNEL_RAMP
    }

    /// The same in a layer, where under fp8 the input and the output's gradient are cast first. That
    /// takes much of the gain from a thin product, such as a small expert's.
    fn layer_products(&self, per_flop: f64, count: f64, [m, k, n]: [f64; 3]) -> f64 {
        self.products(per_flop, count, [m, k, n]) + count * m * (k + n) * self.per_cast
    }

    fn linear(&self, rows: f64, inputs: f64, outputs: f64) -> f64 {
        self.layer_products(self.per_layer_flop, 1.0, [rows, inputs, outputs])
    }

    /// The products of `count` MLPs that see `rows` each, and their activation function.
    fn mlp(&self, per_flop: f64, count: f64, rows: f64, hidden: f64, width: f64) -> (f64, f64) {
        let inputs = self.split.mlp_inputs();
        let up = self.layer_products(per_flop, count, [rows, hidden, inputs * width]);
        let down = self.layer_products(per_flop, count, [rows, width, hidden]);
        let activation_bytes = count * rows * BYTES_PER_BF16 * (3.0 * inputs - 1.0) * width;
        (up + down, activation_bytes * self.per_elementwise_byte)
    }

    fn attention_core(&self) -> f64 {
        let split = self.split;
        let job = split.job();
        let widths = split.qk_dim + split.value_dim;
        let queries = split.tokens * split.heads;
        if job.flash_attention {
            let lost = 1.0 / split.constant(Constant::AttentionEfficiency) - 1.0;
            let per_score =
                2.0 * widths * (self.per_flop + lost * split.planner.rates.per_vector_flop);
            // Each further block of a ring is a kernel of its own, whose output is merged into the
            // rest in f32.
            let ring = f64::from(split.layout.cp / split.ulysses);
            let merging =
                (ring - 1.0) * queries * split.value_dim * MERGE_BYTES * self.per_elementwise_byte;

            queries * (split.planner.counts.keys_seen + EDGE_KEYS * ring) * per_score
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
                let q_rank = latent.q_rank.map(f64::from);
                let kv_rank = f64::from(latent.kv_rank);
                let compressed = q_rank.unwrap_or(0.0) + kv_rank + f64::from(latent.rope_dim);
                let keys_and_values = split.kv_width() - split.heads * f64::from(latent.rope_dim);
                let up = self.linear(tokens, q_rank.unwrap_or(hidden), queries)
                    + self.linear(tokens, kv_rank, keys_and_values);
                (self.linear(split.own_tokens, hidden, compressed), up)
            }
        };
        let output = self.linear(tokens, split.heads * split.value_dim, hidden);
        // A norm reads and writes the stream, and a residual addition reads it twice and writes it.
        let norms = f64::from(split.model().norms_per_layer.max(1));
        let stream = split.own_tokens * hidden * (2.0 * norms + 6.0);
        let rotated =
            f64::from(split.model().learned_positions == 0) * (split.heads + split.kv_heads);
        let rotary = 4.0 * tokens * rotated * split.qk_dim;
        let counts = &split.planner.counts;
        let share = counts.softmax_share;
        let per_rank = tokens / f64::from(split.layout.tp);
        let attention = share * self.attention_core()
            + 2.0 * per_rank * counts.other_scores * self.per_flop
                / split.constant(Constant::AttentionEfficiency);
        let others = 2.0 * per_rank * counts.other_matrices * self.per_layer_flop;
        let moved = stream + share * rotary + 2.0 * per_rank * counts.other_width;
        Forward {
            matmul: (share * (down + up + output) + others).max(0.0),
            attention,
            elementwise: BYTES_PER_BF16 * moved * self.per_elementwise_byte,
            norms: BYTES_PER_BF16 * 4.0 * split.own_tokens * hidden * self.per_elementwise_byte,
            up: share * up,
            ..Forward::default()
        }
    }

    /// A dense MLP, or the shared experts.
    fn plain_mlp(&self, width: u32) -> (f64, f64) {
        let split = self.split;
        if width == 0 {
            return (0.0, 0.0);
        }
        let hidden = split.hidden();
        let width = split.cut(width);
        self.mlp(self.per_layer_flop, 1.0, split.tokens, hidden, width)
    }

    /// What recomputing the activation function repeats of a dense MLP's.
    fn plain_activation(&self, seconds: f64) -> f64 {
        f64::from(self.split.framework().is_for_ascend()) * seconds
    }

    pub fn dense_layer(&self, attention: &Forward) -> Forward {
        let (matmul, activation) = self.plain_mlp(self.split.model().mlp_width);
        let share = self.split.planner.counts.mlp_share;
        Forward {
            activation: self.plain_activation(share * activation),
            ..attention.and_block(share * matmul, share * activation)
        }
    }

    /// `rows` are those of the busiest rank.
    pub fn expert_layer(&self, attention: &Forward, experts: &Experts, rows: f64) -> Forward {
        let split = self.split;
        let (local, input) = (split.local_experts(), split.expert_input());
        let per_flop = self.per_layer_flop / split.constant(Constant::GroupedEfficiency);
        let rows_each = rows / local + PADDING_ROWS;
        let grouped = Self {
            per_cast: self.per_cast * UNFUSED_CASTS,
            ..*self
        };
        let (routed, activation) =
            grouped.mlp(per_flop, local, rows_each, input, split.expert_width());
        let (shared, shared_activation) = self.plain_mlp(experts.shared_width);
        let outputs = experts.routed + 2 * experts.latent_width.unwrap_or(0);
        let router = self.linear(split.own_tokens, split.hidden(), outputs.into());
        // Each sort reads and writes the rows, and is undone on their way back. An all-to-all sorts
        // by rank and again by expert, and a fused dispatcher only by expert. All-gather picks its
        // rows from the whole group's tokens, and adds them back into a zeroed buffer of that size.
        let moved = match split.dispatcher() {
            Dispatcher::AllToAll if split.layout.ep > 1 && local > 1.0 => 8.0 * rows,
            // Huawei's does so with plain gathers and scatters, which read an 8-byte index for
            // every element.
            Dispatcher::AllGather if split.framework().is_for_ascend() => {
                // Their backward passes are atomic scatters, which cost as much again.
                2.0 * (28.0 * rows + 6.0 * split.gathered_tokens())
            }
            Dispatcher::AllGather => 8.0 * rows + 4.0 * split.gathered_tokens(),
            _ => 4.0 * rows,
        };
        let sorting = BYTES_PER_BF16
            * moved
            * input
            * self.per_byte
            * split.constant(Constant::SortingTraffic);
        Forward {
            activation: activation + self.plain_activation(shared_activation),
            sorting,
            ..attention.and_block(
                routed + shared + router,
                activation + shared_activation + sorting,
            )
        }
    }

    /// The projection to the vocabulary, and the loss.
    pub fn head(&self) -> Forward {
        let split = self.split;
        let vocab = split.cut(split.model().vocab);
        let width = split
            .model()
            .embedding_width
            .map_or(split.hidden(), f64::from);
        let per_flop = self.per_flop / split.constant(Constant::MatmulEfficiency);
        let moved = match split.job().fused_loss {
            true => FUSED_LOGIT_BYTES,
            false => LOGIT_BYTES,
        };
        Forward {
            matmul: self.products(per_flop, 1.0, [split.tokens, width, vocab]),
            elementwise: split.tokens * vocab * moved * self.per_elementwise_byte,
            ..Forward::default()
        }
    }

    /// The projection that joins the stream to the next token's embedding, for multi-token
    /// prediction.
    pub fn prediction(&self) -> f64 {
        let split = self.split;
        let outputs = split.cut(split.model().hidden);
        self.linear(split.tokens, 2.0 * split.hidden(), outputs)
    }

    /// All passes through adapters of so many parameters, which see `rows` each. Their products are
    /// too thin to be bound by arithmetic, so they cost the traffic of their inputs and outputs.
    pub fn adapters(&self, parameters: f64, rows: f64, rank: u32) -> f64 {
        let per_width = 3.0 * BYTES_PER_BF16 * self.per_elementwise_byte;
        rows * parameters * (6.0 * self.per_flop + per_width / f64::from(rank))
    }

    /// Adding a micro-batch's gradients to their sums.
    pub fn accumulate(&self, parameters: f64) -> f64 {
        let bytes = self.split.job().gradient_bytes;
        let narrowed = bytes.map_or(1.0, |bytes| f64::from(bytes) / 4.0);
        parameters * ACCUMULATE_BYTES * narrowed * self.per_byte
    }

    /// The optimizer's step.
    pub fn optimizer(&self, parameters: f64) -> f64 {
        parameters * ADAM_BYTES * self.per_byte * self.split.constant(Constant::OptimizerTraffic)
    }
}
