//! A step's time: layers add up to stages, and stages to a pipeline.

use shardwright_topology::{Bytes, Seconds};

use super::activations::Activations;
use super::compute::Compute;
use super::contents::{Blocks, Contents};
use super::exchange::{BUCKET, DataParallel};
use super::layer::{LayerTime, Work, exposed};
use super::recipe::Shares;
use super::split::{BYTES_PER_BF16, Split};
use crate::{Constant, Layout, Module, StepTime, Zero};

/// Parameters a second that Adam updates on one device's share of a host's cores. Assumed.
const HOST_ADAM_RATE: f64 = 1e9;
/// The prices of one layout's blocks.
pub(crate) struct Timer<'a> {
    split: &'a Split<'a>,
    blocks: &'a Blocks,
    compute: Compute<'a>,
    dense_layer: LayerTime,
    expert_layer: LayerTime,
    /// One all-reduce over `tp`, which the embedding and each head add.
    all_reduce: f64,
    /// The output layer and the loss, with those of multi-token prediction.
    head: Work,
    stage_transfer: f64,
    /// Adding up the two copies of a tied embedding's gradient.
    tied_sum: f64,
    dense_sync: DataParallel,
    expert_sync: DataParallel,
    gradient_overlap: f64,
}

impl<'a> Timer<'a> {
    pub fn new(split: &'a Split<'a>, blocks: &'a Blocks) -> Self {
        let compute = Compute::new(split);
        let (all_reduce, link) = (split.tp_all_reduce(), split.pipeline_link());
        let attention = compute.attention();
        let exchange = split.dense_exchange(all_reduce);
        let (mut expert_layer, mut expert_sync) = Default::default();
        if let Some(experts) = &split.model().experts {
            let rows = split.expert_rows * split.imbalance();
            let forward = compute.expert_layer(&attention, experts, rows);
            let exchange = split.expert_exchange(&exchange, experts, rows);
            expert_layer = LayerTime::new(split, &forward, &exchange, true);
            expert_sync = split.data_parallel(split.experts);
        }
        let predicted = f64::from(split.job().mtp_layers);
        let mut head = Work {
            matmul: 3.0 * predicted * compute.prediction(),
            tp: (1.0 + 2.0 * predicted) * all_reduce,
            ..Work::default()
        };
        head.add(1.0 + predicted, &split.computing(&compute.head()));
        Self {
            split,
            blocks,
            dense_layer: LayerTime::new(split, &compute.dense_layer(&attention), &exchange, false),
            expert_layer,
            all_reduce,
            head,
            compute,
            stage_transfer: split.stage_transfer(&link),
            tied_sum: blocks.tied() * split.gradient_width() * link.per_byte,
            dense_sync: split.data_parallel(split.dense),
            expert_sync,
            gradient_overlap: f64::from(split.overlaps_gradients())
                * split.constant(Constant::GradientOverlap),
        }
    }

    /// One micro-batch on a stage that holds these contents in `chunks` pieces.
    pub fn work(&self, stage: &Contents, shares: &Shares, chunks: u32) -> Work {
        let split = self.split;
        let trained = self.blocks.trained_on(stage);
        let mut work = Work {
            elementwise: self.compute.accumulate(trained.dense + trained.experts),
            tp: f64::from(stage.first) * self.all_reduce,
            ..Work::default()
        };
        if stage.dense_layers > 0.0 {
            self.dense_layer
                .add_to(&mut work, stage.dense_layers, shares, Module::Mlp);
        }
        if stage.expert_layers > 0.0 {
            self.expert_layer
                .add_to(&mut work, stage.expert_layers, shares, Module::Moe);
        }
        if stage.last {
            work.add(1.0, &self.head);
        }
        let (dense, experts) = (&self.dense_sync, &self.expert_sync);
        let latency = (stage.layers() + 1.0) * dense.each.latency
            + stage.expert_layers * experts.each.latency;
        let mut traffic =
            latency + trained.dense * dense.each.per_byte + trained.experts * experts.each.per_byte;
        if let Some(lora) = split.job().lora {
            let rows = split.expert_rows / split.local_experts().max(1.0);
            work.matmul += self
                .compute
                .adapters(trained.dense, split.tokens, lora.rank)
                + self.compute.adapters(trained.experts, rows, lora.rank);
            let held = self.blocks.on(stage);
            traffic += held.dense * dense.each_gather + held.experts * experts.each_gather;
        }
        if shares.offloaded > 0.0 {
            work.offload = self.offloading(stage, shares, work.total());
        }
        let transfers = 2.0 * f64::from(chunks) * self.stage_transfer;
        let hidden_share = split.hidden_share(Constant::LayerOverlap);
        work.pp = exposed(transfers, work.total(), hidden_share);
        // ZeRO-2 has only gradients to send, and so only the backward pass to hide them behind.
        let passes = if split.regathers() { 1.0 } else { 2.0 / 3.0 };
        work.dp = exposed(traffic, passes * work.total(), self.gradient_overlap);
        work
    }

    /// What copying activations out and back adds to passes that last `seconds`.
    fn offloading(&self, stage: &Contents, shares: &Shares, seconds: f64) -> f64 {
        let Some(link) = self.split.planner.cluster().machine().host_link() else {
            return 0.0;
        };
        let size = Bytes(Activations::new(self.split).offloaded(stage, shares) as u64);
        let copy = link.copy_time(size).0;
        let forward = seconds / 3.0 * link.overlap();
        exposed(copy, forward, 1.0)
            + exposed(copy, 2.0 * forward, 1.0)
            + 2.0 * link.lost_time(size).0
    }

    /// What follows a stage's last backward pass.
    fn tail(&self, stage: &Contents) -> Tail {
        let split = self.split;
        let trained = self.blocks.trained_on(stage);
        let sync = |parameters: f64, price: &DataParallel| {
            parameters * price.once.per_byte
                + (parameters / BUCKET).max(parameters.min(1.0)) * price.once.latency
        };
        let tied = f64::from(stage.first != stage.last) * self.tied_sum;
        let dp =
            sync(trained.dense, &self.dense_sync) + sync(trained.experts, &self.expert_sync) + tied;

        let updated = split.sharded(trained, Zero::Optimizer);
        let host_link = split.planner.cluster().machine().host_link();
        let (optimizer, offload) = match host_link.filter(|_| split.layout.offload.optimizer()) {
            None => (self.compute.optimizer(updated), 0.0),
            Some(link) if split.framework().swaps_optimizer() => {
                // Each slice comes in and goes out again.
                let copying = link.copy_time(Bytes((updated * split.optimizer_bytes()) as u64));
                (self.compute.optimizer(updated), 2.0 * copying.0)
            }
            Some(link) => {
                // An f32 gradient goes out, and a weight comes back.
                let copied = Bytes((updated * (4.0 + BYTES_PER_BF16)) as u64);
                let copying = link.copy_time(copied).0 + link.lost_time(copied).0;
                (updated / HOST_ADAM_RATE, copying)
            }
        };
        Tail {
            dp,
            optimizer,
            offload,
        }
    }
}

/// Seconds of data-parallel traffic, of the optimizer's step, and of its copies to the host.
#[derive(Default)]
struct Tail {
    dp: f64,
    optimizer: f64,
    offload: f64,
}

impl Split<'_> {
    /// The slowest stage runs every micro-batch, and waits for one chunk of each other stage at
    /// either end.
    pub fn step_time(&self, blocks: &Blocks) -> StepTime {
        let timer = Timer::new(self, blocks);
        let mut slowest = Work::default();
        let mut longest = 0.0;
        let mut all_stages = 0.0;
        let mut tail = Tail::default();
        for stages in self.stages() {
            let shares = self.shares(stages.index, &stages.contents);
            let work = timer.work(&stages.contents, &shares, self.layout.vpp);
            let total = work.total();
            all_stages += f64::from(stages.count) * total;
            if total > longest {
                slowest = work;
                longest = total;
            }
            let own = timer.tail(&stages.contents);
            tail.dp = own.dp.max(tail.dp);
            tail.optimizer = own.optimizer.max(tail.optimizer);
            tail.offload = own.offload.max(tail.offload);
        }
        let micro_batches = f64::from(self.micro_batches);
        let vpp = f64::from(self.layout.vpp);
        // With too few micro-batches to fill the pipeline, one of them passing through every chunk
        // takes longer.
        let one_pass = all_stages + (micro_batches - 1.0) * longest / vpp;
        // DualPipeV fills a forward pass of that wait with the weights' gradients, which it defers.
        let filled = f64::from(self.layout.is_folded()) * longest / 6.0;
        let bubble = ((all_stages - longest) / vpp - filled)
            .max(one_pass - micro_batches * longest)
            .max(0.0);
        // Gradients are finished only in the last backward passes, and weights are needed in the
        // first forward ones.
        let Layout { pp, zero, .. } = self.layout;
        let passes = if zero == Zero::Off { 2.0 / 3.0 } else { 1.0 };
        // A full interleaved pipeline finishes its chunks in turn, `pp` micro-batches apart.
        let turn = if self.micro_batches >= pp { pp - 1 } else { 0 };
        let in_turn = f64::from(turn) * (vpp - 1.0) / vpp;
        let window = longest * passes * (1.0 + in_turn);
        let last_traffic = exposed(tail.dp, window, timer.gradient_overlap);
        let every = |seconds: f64| Seconds(micro_batches * seconds);
        StepTime {
            matmul: every(slowest.matmul),
            attention: every(slowest.attention),
            elementwise: every(slowest.elementwise),
            recompute: every(slowest.recompute),
            launch: every(slowest.launch),
            tp: every(slowest.tp),
            cp: every(slowest.cp),
            ep: every(slowest.ep),
            pp: every(slowest.pp),
            bubble: Seconds(if self.layout.pp > 1 { bubble } else { 0.0 }),
            dp: Seconds(micro_batches * slowest.dp + last_traffic),
            optimizer: Seconds(tail.optimizer + self.constant(Constant::StepOverheadMs) * 1e-3),
            offload: Seconds(micro_batches * slowest.offload + tail.offload),
        }
    }
}
