//! The time of one layer: its arithmetic, its traffic, and how much of that is hidden.

use super::compute::Forward;
use super::exchange::LayerExchange;
use super::recipe::Shares;
use super::split::Split;
use crate::{Constant, Dispatcher, ExpertOverlap, GraphCapture, Module};

/// What sequence parallelism adds to a layer's launches. Ulysses, and each step of a ring, are
/// assumed to add as much.
const EXCHANGE_LAUNCHES: f64 = 0.5;
/// The share of a layer's launches that is left when its parts of fixed shape are captured.
const UNCAPTURED_LAUNCHES: f64 = 0.4;
/// The same for the host's work on experts. The router is captured, but their shapes are not fixed.
const UNCAPTURED_ROUTING: f64 = 0.7;
/// The share of that work that the device always waits for, because the host must first read how
/// many tokens each expert got. The rest runs ahead, as other launches do.
const ROUTING_WAIT: f64 = 0.3;
/// How much longer that work is under fp8, where each expert's rows are padded and cast apart.
const FP8_ROUTING: f64 = 2.0;
/// What overlap within a layer hides of the experts' traffic, over what another micro-batch does.
const WITHIN_LAYER: f64 = 0.5;
/// The processors that a fused dispatcher keeps for itself to feed the network, over those that are left
/// to compute: DeepEP takes 20 of an H100's 132.
const DISPATCH_PROCESSORS: f64 = 20.0 / 112.0;
/// The share of a ring's traffic that attention can hide.
const RING_OVERLAP: f64 = 0.9;

/// Seconds of one micro-batch in a block or a stage, forward and backward.
#[derive(Clone, Copy, Default)]
pub(crate) struct Work {
    pub matmul: f64,
    pub attention: f64,
    pub elementwise: f64,
    pub recompute: f64,
    pub launch: f64,
    pub tp: f64,
    pub cp: f64,
    pub ep: f64,
    pub pp: f64,
    pub dp: f64,
    pub offload: f64,
}

impl Work {
    pub fn total(&self) -> f64 {
        let computing =
            self.matmul + self.attention + self.elementwise + self.recompute + self.launch;
        computing + self.tp + self.cp + self.ep + self.pp + self.dp + self.offload
    }

    pub fn add(&mut self, times: f64, block: &Self) {
        self.matmul += times * block.matmul;
        self.attention += times * block.attention;
        self.elementwise += times * block.elementwise;
        self.recompute += times * block.recompute;
        self.launch += times * block.launch;
        self.tp += times * block.tp;
        self.cp += times * block.cp;
        self.ep += times * block.ep;
    }
}

/// What is left of `traffic` when a `share` of it can hide behind work that lasts `window`.
pub(crate) fn exposed(traffic: f64, window: f64, share: f64) -> f64 {
    traffic - share * traffic.min(window)
}

/// The longer of two times, rounded off because neither is even through a layer.
fn soft_max(a: f64, b: f64) -> f64 {
    let (long, short) = (a.max(b), a.min(b));
    let ratio = (short / long) * (short / long);
    long * libm::sqrt(libm::sqrt(1.0 + ratio * ratio))
}

/// One kind of layer, as it is and as it is when recomputed in full.
#[derive(Clone, Copy, Default)]
pub(crate) struct LayerTime {
    plain: Work,
    full: Work,
    forward: Forward,
    /// What is exposed of the forward pass's traffic in the MLP or the mixture.
    block_tp: f64,
    ep: f64,
    /// The wait for routing in the forward pass.
    routing: f64,
}

impl LayerTime {
    pub fn new(
        split: &Split,
        forward: &Forward,
        exchange: &LayerExchange,
        has_experts: bool,
    ) -> Self {
        let captured = match split.layout.graph_capture {
            GraphCapture::None => 1.0,
            GraphCapture::Layer => UNCAPTURED_ROUTING,
            GraphCapture::Step => 0.0,
        };
        let casts = if split.is_fp8() { FP8_ROUTING } else { 1.0 };
        // Each expert has kernels of its own. The constant is for eight, when they are half the work.
        let kernels = 0.5 + split.local_experts() / 16.0;
        let launch_us = split.constant(Constant::ExpertLaunchUs);
        // The forward pass takes a third.
        let routing = f64::from(has_experts) * captured * casts * kernels * launch_us * 1e-6 / 3.0;
        let price = |again: bool, is_used: bool| match is_used {
            true => split.layer(forward, exchange, routing, again),
            false => Work::default(),
        };
        Self {
            plain: price(false, !split.recomputes_all()),
            full: price(true, split.recomputes_layers()),
            forward: *forward,
            block_tp: exchange.block_tp * (1.0 - split.tp_hidden()),
            ep: exchange.ep * (1.0 - split.ep_hidden()),
            routing: ROUTING_WAIT * routing,
        }
    }

    /// Adds `count` such layers. `block` is the module that stands for their second half.
    pub fn add_to(&self, work: &mut Work, count: f64, shares: &Shares, block: Module) {
        if shares.full > 0.0 {
            work.add(count * shares.full, &self.full);
        }
        let others = count * (1.0 - shares.full);
        let forward = &self.forward;
        work.add(others, &self.plain);
        let whole = shares.of(block);
        let resent = shares.outside(Module::Dispatch, block) / 2.0;
        work.recompute += others
            * (shares.of(Module::Attention) * forward.attention
                + shares.of(Module::Norm) * forward.norms
                + shares.of(Module::MlaUp) * forward.up
                + shares.outside(Module::Activation, block) * forward.activation
                + resent * forward.sorting
                + whole * forward.block);
        work.tp += others * whole * self.block_tp;
        work.ep += others * (whole + resent) * self.ep;
        work.launch += others * whole * self.routing;
    }
}

impl Split<'_> {
    pub fn splits_tokens(&self) -> bool {
        self.layout.sequence_parallel && self.layout.tp > 1
    }

    /// A share of traffic that is hidden, unless the job hides none.
    pub fn hidden_share(&self, constant: Constant) -> f64 {
        f64::from(self.job().overlap) * self.constant(constant)
    }

    fn tp_hidden(&self) -> f64 {
        let unasked = self.hidden_share(Constant::LayerOverlap);
        let pipelined = f64::from(self.layout.tp_overlap) * self.hidden_share(Constant::TpOverlap);
        unasked + (1.0 - unasked) * pipelined
    }

    fn ep_hidden(&self) -> f64 {
        self.hidden_share(Constant::ExpertOverlap)
            * match self.layout.expert_overlap {
                ExpertOverlap::None => 0.0,
                ExpertOverlap::WithinLayer => WITHIN_LAYER,
                ExpertOverlap::AcrossMicroBatches => 1.0,
            }
    }

    /// The share by which a layer slows while its tokens cross the network beside it.
    fn taken_by_dispatch(&self) -> f64 {
        let span = self.layout.ep * self.layout.etp();
        let leaves_server = self
            .planner
            .per_server()
            .is_some_and(|devices| span > devices);
        let is_beside = self.job().overlap
            && self.overlaps_micro_batches()
            && self.dispatcher() == Dispatcher::Fused;
        f64::from(is_beside && leaves_server) * DISPATCH_PROCESSORS
    }

    /// Seconds that the host takes to launch one layer, forward and backward.
    pub fn launch_time(&self, capture: GraphCapture) -> f64 {
        let ring_steps = self.layout.cp / self.ulysses - 1;
        let exchanges = u32::from(self.splits_tokens()) + u32::from(self.ulysses > 1) + ring_steps;
        let left = match capture {
            GraphCapture::None => 1.0,
            GraphCapture::Layer => UNCAPTURED_LAUNCHES,
            GraphCapture::Step => 0.0,
        };
        left * self.constant(Constant::LayerLaunchUs)
            * 1e-6
            * (1.0 + EXCHANGE_LAUNCHES * f64::from(exchanges))
    }

    /// A block's arithmetic, forward and backward.
    pub fn computing(&self, forward: &Forward) -> Work {
        Work {
            matmul: self.planner.counts.weight_passes * forward.matmul,
            attention: 3.0 * forward.attention,
            elementwise: 3.0 * forward.elementwise,
            ..Work::default()
        }
    }

    /// One layer, whose forward pass may run `again`.
    fn layer(
        &self,
        forward: &Forward,
        exchange: &LayerExchange,
        routing: f64,
        again: bool,
    ) -> Work {
        let mut work = self.computing(forward);
        if again {
            work.recompute = forward.total();
        } else if self.recomputes_by_operator() {
            work.recompute = forward.matmul / 2.0 + forward.elementwise;
        }
        let again = f64::from(again);
        // Sequence parallelism gathers each product's input once more for its weight's gradient,
        // unless it was kept.
        let regathers = self.splits_tokens() && !self.framework().keeps_gathered_inputs();
        let tp = (2.0 + again + 0.5 * f64::from(regathers)) * exchange.tp;
        let ep = (2.0 + again) * exchange.ep;
        // A ring's next block travels while this one is attended to, except for the first.
        let ring = f64::from(self.layout.cp / self.ulysses);
        let ring_window = f64::from(self.job().overlap) * work.attention * (ring - 1.0) / ring;
        // The same work cannot hide two kinds of traffic.
        let window = work.total() - ring_window;
        work.tp = exposed(tp, window, self.tp_hidden());
        work.ep = exposed(ep, window - (tp - work.tp), self.ep_hidden());
        work.ep += self.taken_by_dispatch() * window;
        work.cp = exposed((3.0 + again) * exchange.ring, ring_window, RING_OVERLAP)
            + (2.0 + again) * exchange.ulysses;

        let device = work.total();
        let passes = 3.0 + again;
        let host = self.launch_time(self.layout.graph_capture) * passes / 3.0
            + (1.0 - ROUTING_WAIT) * routing * passes;
        work.launch = soft_max(device, host) - device + ROUTING_WAIT * routing * passes;
        work
    }
}
