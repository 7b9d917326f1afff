//! A step's time: layers add up to stages, and stages to a pipeline.

use shardwright_topology::{Bytes, Seconds};

use crate::estimate::compute::{Compute, Forward};
use crate::estimate::contents::{Blocks, Contents, Parameters};
use crate::estimate::exchange::{DataParallel, LayerExchange};
use crate::estimate::memory::Activations;
use crate::estimate::split::{HALF, Split};
use crate::{Constant, Offload, Recompute, StepTime, Zero};

/// Parameters a second that Adam updates on one device's share of a host's cores. Assumed.
const HOST_ADAM_RATE: f64 = 1e9;
/// What sequence parallelism adds to a layer's launches. Ulysses, and each step of a ring, are
/// assumed to add as much.
const EXCHANGE_LAUNCHES: f64 = 0.5;
/// Parameters that one collective of gradients covers, when it need not follow the layers.
const BUCKET: f64 = 250e6;

/// Seconds of one micro-batch in a block or a stage, forward and backward.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    matmul: f64,
    attention: f64,
    elementwise: f64,
    pub recompute: f64,
    launch: f64,
    tp: f64,
    cp: f64,
    ep: f64,
    pp: f64,
    dp: f64,
    offload: f64,
}

impl Work {
    pub fn total(&self) -> f64 {
        let computing =
            self.matmul + self.attention + self.elementwise + self.recompute + self.launch;
        computing + self.tp + self.cp + self.ep + self.pp + self.dp + self.offload
    }

    fn add(&mut self, times: f64, block: &Self) {
        self.matmul += times * block.matmul;
        self.attention += times * block.attention;
        self.elementwise += times * block.elementwise;
        self.recompute += times * block.recompute;
        self.launch += times * block.launch;
        self.tp += times * block.tp;
        self.cp += times * block.cp;
        self.ep += times * block.ep;
        self.offload += times * block.offload;
    }

    fn computing(forward: &Forward) -> Self {
        Self {
            matmul: 3.0 * forward.matmul,
            attention: 3.0 * forward.attention,
            elementwise: 3.0 * forward.elementwise,
            recompute: forward.repeated,
            ..Self::default()
        }
    }
}

/// What is left of `traffic` when a `share` of it can hide behind work that lasts `window`.
fn exposed(traffic: f64, window: f64, share: f64) -> f64 {
    traffic - share * traffic.min(window)
}

/// The longer of two times, rounded off because neither is even through a layer.
fn soft_max(a: f64, b: f64) -> f64 {
    let (long, short) = (a.max(b), a.min(b));
    let ratio = (short / long) * (short / long);
    long * libm::sqrt(libm::sqrt(1.0 + ratio * ratio))
}

/// The prices of one layout's blocks.
pub(crate) struct Timer<'a> {
    split: &'a Split<'a>,
    blocks: &'a Blocks,
    compute: Compute<'a>,
    dense_layer: Work,
    expert_layer: Work,
    input: Work,
    head: Work,
    stage_transfer: f64,
    /// Adding up the two copies of a tied embedding's gradient.
    tied_sum: f64,
    dense_sync: DataParallel,
    expert_sync: DataParallel,
    layer_overlap: f64,
    gradient_overlap: f64,
}

impl<'a> Timer<'a> {
    pub fn new(split: &'a Split<'a>, blocks: &'a Blocks) -> Self {
        let overlap = |constant| {
            if split.planner.job().overlap {
                split.constant(constant)
            } else {
                0.0
            }
        };
        let (compute, all_reduce, link) = (
            Compute::new(split),
            split.tp_all_reduce(),
            split.pipeline_link(),
        );
        let (attention, exchange) = (compute.attention(), split.dense_exchange(all_reduce));
        let mut timer = Self {
            split,
            blocks,
            dense_layer: Work::default(),
            expert_layer: Work::default(),
            input: Work {
                tp: all_reduce,
                ..Work::default()
            },
            head: Work {
                tp: all_reduce,
                ..Work::computing(&compute.head())
            },
            compute,
            stage_transfer: split.stage_transfer(&link),
            tied_sum: blocks.tied()
                * split.planner.profile().framework().gradient_width()
                * link.per_byte,
            dense_sync: split.data_parallel(split.dense),
            expert_sync: DataParallel::default(),
            layer_overlap: overlap(Constant::LayerOverlap),
            gradient_overlap: overlap(Constant::GradientOverlap),
        };
        let offloaded =
            (split.layout.offload == Offload::Activations).then(|| Activations::new(split));
        let stored = offloaded.map_or([0.0; 2], |layers| {
            [layers.dense.stored, layers.expert.stored]
        });
        timer.dense_layer = timer.layer(
            &timer.compute.dense_layer(&attention),
            &exchange,
            0.0,
            stored[0],
        );
        if let Some(experts) = &split.model().experts {
            let (forward, exchange) = (
                timer.compute.expert_layer(&attention, experts),
                split.expert_exchange(&exchange, experts),
            );
            timer.expert_layer = timer.layer(
                &forward,
                &exchange,
                split.constant(Constant::ExpertLaunchUs),
                stored[1],
            );
            timer.expert_sync = split.data_parallel(split.experts);
        }
        timer
    }

    fn layer(
        &self,
        forward: &Forward,
        exchange: &LayerExchange,
        routing_us: f64,
        offloaded: f64,
    ) -> Work {
        let split = self.split;
        let mut work = Work::computing(forward);
        let again = if split.layout.recompute == Recompute::Full {
            1.0
        } else {
            0.0
        };
        // Sequence parallelism gathers each product's input once more for its weight's gradient,
        // unless it was kept.
        let keeps = split.planner.profile().framework().keeps_gathered_inputs();
        let regathered = if split.splits_tokens() && !keeps {
            0.5
        } else {
            0.0
        };
        let (tp, ep) = (
            (2.0 + again + regathered) * exchange.tp,
            (2.0 + again) * exchange.ep,
        );
        // A ring's next block travels while this one is attended to, except for the first.
        let ring = f64::from(split.layout.cp / split.ulysses);
        let window = if split.planner.job().overlap {
            work.attention * (ring - 1.0) / ring
        } else {
            0.0
        };
        // The same work cannot hide both the ring and the rest.
        if tp + ep > 0.0 {
            let left = exposed(tp + ep, work.total() - window, self.layer_overlap) / (tp + ep);
            (work.tp, work.ep) = (tp * left, ep * left);
        }
        work.cp =
            exposed((3.0 + again) * exchange.ring, window, 0.9) + (2.0 + again) * exchange.ulysses;

        let (device, passes) = (work.total(), (3.0 + again) / 3.0);
        let host = split.launch_time() * passes;
        work.launch = soft_max(device, host) - device + routing_us * 1e-6 * passes;
        if let Some(link) = split
            .planner
            .cluster()
            .machine()
            .host_link()
            .filter(|_| offloaded > 0.0)
        {
            let size = Bytes(offloaded as u64);
            let (copy, forward) = (link.copy_time(size).0, work.total() / 3.0 * link.overlap());
            work.offload = exposed(copy, forward, 1.0)
                + exposed(copy, 2.0 * forward, 1.0)
                + 2.0 * link.lost_time(size).0;
        }
        work
    }

    /// One micro-batch on a stage that holds these contents in `chunks` pieces.
    pub fn work(&self, stage: &Contents, chunks: u32) -> Work {
        let held = self.blocks.on(stage);
        let mut work = Work {
            elementwise: self.compute.accumulate(held.dense + held.experts),
            ..Work::default()
        };
        work.add(stage.dense_layers, &self.dense_layer);
        work.add(stage.expert_layers, &self.expert_layer);
        if stage.first {
            work.add(1.0, &self.input);
        }
        if stage.last {
            work.add(1.0, &self.head);
        }
        work.pp = exposed(
            2.0 * f64::from(chunks) * self.stage_transfer,
            work.total(),
            self.layer_overlap,
        );
        let (dense, experts) = (&self.dense_sync, &self.expert_sync);
        let latency = (stage.layers() + 1.0) * dense.each_latency
            + stage.expert_layers * experts.each_latency;
        let traffic = latency + held.dense * dense.each + held.experts * experts.each;
        // ZeRO-2 has only gradients to send, and so only the backward pass to hide them behind.
        let passes = if self.split.regathers() {
            1.0
        } else {
            2.0 / 3.0
        };
        work.dp = exposed(traffic, passes * work.total(), self.gradient_overlap);
        work
    }

    /// What follows a stage's last backward pass: data-parallel traffic, the optimizer, and its
    /// copies to the host.
    fn tail(&self, stage: &Contents) -> [f64; 3] {
        let (split, Parameters { dense, experts }) = (self.split, self.blocks.on(stage));
        let sync = |parameters: f64, price: &DataParallel| {
            parameters * price.once
                + (parameters / BUCKET).max(parameters.min(1.0)) * price.once_latency
        };
        let tied = if stage.first || stage.last {
            self.tied_sum
        } else {
            0.0
        };
        let dp = sync(dense, &self.dense_sync) + sync(experts, &self.expert_sync) + tied;

        let updated = split.sharded(Parameters { dense, experts }, Zero::Optimizer);
        match split
            .planner
            .cluster()
            .machine()
            .host_link()
            .filter(|_| split.layout.offload == Offload::Optimizer)
        {
            None => [dp, self.compute.optimizer(updated), 0.0],
            Some(link) => {
                let copied = Bytes((updated * (4.0 + HALF)) as u64);
                [
                    dp,
                    updated / HOST_ADAM_RATE,
                    link.copy_time(copied).0 + link.lost_time(copied).0,
                ]
            }
        }
    }
}

impl Split<'_> {
    fn splits_tokens(&self) -> bool {
        self.layout.sequence_parallel && self.layout.tp > 1
    }

    /// Seconds that the host takes to launch one layer, forward and backward.
    pub fn launch_time(&self) -> f64 {
        let ring_steps = self.layout.cp / self.ulysses - 1;
        let exchanges = u32::from(self.splits_tokens()) + u32::from(self.ulysses > 1) + ring_steps;
        self.constant(Constant::LayerLaunchUs)
            * 1e-6
            * (1.0 + EXCHANGE_LAUNCHES * f64::from(exchanges))
    }

    /// The slowest stage runs every micro-batch, and waits for one chunk of each other stage at
    /// either end.
    pub fn step_time(&self, blocks: &Blocks) -> StepTime {
        let timer = Timer::new(self, blocks);
        let (mut slowest, mut longest, mut all_stages, mut tail) =
            (Work::default(), 0.0, 0.0, [0.0; 3]);
        for stages in self.stages() {
            let work = timer.work(&stages.contents, self.layout.vpp);
            let total = work.total();
            all_stages += f64::from(stages.count) * total;
            if total > longest {
                (slowest, longest) = (work, total);
            }
            tail.iter_mut()
                .zip(timer.tail(&stages.contents))
                .for_each(|(most, own)| *most = own.max(*most));
        }
        let (micro_batches, vpp) = (f64::from(self.micro_batches), f64::from(self.layout.vpp));
        // With too few micro-batches to fill the pipeline, one of them passing through every chunk
        // takes longer.
        let one_pass = all_stages + (micro_batches - 1.0) * longest / vpp;
        let bubble = ((all_stages - longest) / vpp).max(one_pass - micro_batches * longest);
        // Gradients are finished only in the last backward passes, and weights are needed in the
        // first forward ones.
        let passes = if self.layout.zero == Zero::Off {
            2.0 / 3.0
        } else {
            1.0
        };
        // A full interleaved pipeline finishes its chunks in turn, `pp` micro-batches apart.
        let turn = if self.micro_batches >= self.layout.pp {
            self.layout.pp - 1
        } else {
            0
        };
        let in_turn = f64::from(turn) * (vpp - 1.0) / vpp;
        let last_traffic = exposed(
            tail[0],
            longest * passes * (1.0 + in_turn),
            timer.gradient_overlap,
        );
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
            optimizer: Seconds(tail[1]),
            offload: Seconds(micro_batches * slowest.offload + tail[2]),
        }
    }
}
