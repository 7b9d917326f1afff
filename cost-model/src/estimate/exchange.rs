//! The time that communication takes, before any of it is hidden.

use shardwright_topology::ParallelAxis::{Cp, Ep, Pp, Tp};

use crate::estimate::network::{Price, Route};
use crate::estimate::split::{BYTES_PER_BF16, Replicas, Split};
use crate::{Constant, Dispatcher, Experts, Zero};

/// Parameters that one collective of gradients covers, when it need not follow the layers.
pub(crate) const BUCKET: f64 = 250e6;

/// Seconds of communication in one layer's forward pass. The backward pass repeats each, and the
/// ring twice.
#[derive(Clone, Copy, Default)]
pub(crate) struct LayerExchange {
    pub tp: f64,
    pub ring: f64,
    pub ulysses: f64,
    pub ep: f64,
    /// The part of `tp` that belongs to the MLP or the mixture.
    pub block_tp: f64,
}

/// What data parallelism costs for one kind of parameter.
#[derive(Clone, Copy, Default)]
pub(crate) struct DataParallel {
    /// In every micro-batch, and once in a step: the time of a parameter, and the latency of a bucket of them.
    pub each: Price,
    pub once: Price,
    /// The part of `each` that gathers weights, which frozen ones need too.
    pub each_gather: f64,
}

impl Split<'_> {
    fn stream_bytes(&self) -> f64 {
        BYTES_PER_BF16 * self.tokens * self.hidden()
    }

    /// One all-reduce of the residual stream over `tp`, or a gather and a scatter.
    pub fn tp_all_reduce(&self) -> f64 {
        let route = Route::new(self.planner, self.layout.tp, self.dense_stride(Tp));
        if self.layout.sequence_parallel {
            2.0 * route.ring().of(self.stream_bytes())
        } else {
            route.all_reduce().of(self.stream_bytes())
        }
    }

    pub fn dense_exchange(&self, tp_all_reduce: f64) -> LayerExchange {
        let mut exchange = LayerExchange {
            tp: 2.0 * tp_all_reduce,
            block_tp: tp_all_reduce,
            ..LayerExchange::default()
        };
        let stride = self.dense_stride(Cp);
        let ring = self.layout.cp / self.ulysses;
        let kv_bytes = BYTES_PER_BF16 * self.tokens * self.exchanged_kv_width();
        if self.ulysses > 1 {
            let price = Route::new(self.planner, self.ulysses, stride).all_to_all(1.0, 1.0);
            exchange.ulysses = 3.0 * price.latency
                + price.of(BYTES_PER_BF16 * self.tokens * self.query_width() + kv_bytes);
        }
        if ring > 1 {
            let link = Route::new(self.planner, ring, stride * self.ulysses).neighbour();
            exchange.ring = f64::from(ring - 1) * link.of(kv_bytes);
        }
        exchange
    }

    /// The tokens of a whole expert group, which the all-gather dispatcher gives each rank.
    pub fn gathered_tokens(&self) -> f64 {
        self.own_tokens * f64::from(self.layout.ep) * self.token_sharers()
    }

    /// Sending a micro-batch's tokens to their experts, and back. `rows` reach the busiest rank.
    fn dispatch(&self, experts: &Experts, rows: f64) -> f64 {
        let (ep, dispatcher) = (self.layout.ep, self.dispatcher());
        // A fused dispatcher drives the links with kernels of its own, and not through the library.
        let stride = self.expert_stride(Ep);
        let route = match dispatcher {
            Dispatcher::Fused => {
                Route::reaching(self.planner, ep, stride, [Constant::FusedBandwidth; 2])
            }
            _ => Route::new(self.planner, ep, stride),
        };
        let per_row = BYTES_PER_BF16 * self.expert_input();
        if dispatcher == Dispatcher::AllGather {
            return 2.0 * route.ring().of(self.own_tokens * f64::from(ep) * per_row);
        }
        let sent = rows / self.token_sharers() * per_row;
        if dispatcher == Dispatcher::AllToAll {
            return 2.0 * route.all_to_all(1.0, 1.0).of(sent);
        }
        // A token travels once to each rank that it visits, and crosses the network once for each
        // server, however many experts it meets there.
        let copies = |places: f64| {
            let missed =
                (0..experts.top_k.min(64)).fold(1.0, |chance, _| chance * (1.0 - 1.0 / places));
            places * (1.0 - missed) / f64::from(experts.top_k)
        };
        let servers = f64::from(ep) / f64::from(route.per_server);
        // Under fp8 the tokens go out in one byte each, and come back in two.
        let narrowed = if self.is_fp8() { 0.75 } else { 1.0 };
        2.0 * route
            .all_to_all(copies(ep.into()), copies(servers))
            .of(narrowed * sent)
    }

    pub fn expert_exchange(
        &self,
        dense: &LayerExchange,
        experts: &Experts,
        rows: f64,
    ) -> LayerExchange {
        let inside_experts = match self.dispatcher() {
            Dispatcher::AllGather => self.gathered_tokens(),
            _ if self.layout.ep == 1 => rows / f64::from(experts.top_k),
            _ => rows,
        };
        let over_etp = Route::new(self.planner, self.layout.etp(), self.expert_stride(Tp)).ring();
        // Attention and any shared experts keep their collectives over `tp`; routed experts have
        // theirs over `etp`.
        let shared = f64::from(experts.shared_width > 0) * dense.block_tp;
        let block_tp =
            shared + 2.0 * over_etp.of(BYTES_PER_BF16 * inside_experts * self.expert_input());
        LayerExchange {
            tp: dense.tp - dense.block_tp + block_tp,
            block_tp,
            ep: self.dispatch(experts, rows),
            ..*dense
        }
    }

    /// The link between neighbouring stages.
    pub fn pipeline_link(&self) -> Price {
        Route::new(self.planner, self.layout.pp, self.dense_stride(Pp)).neighbour()
    }

    /// Passing one micro-batch to the next stage. Each `tp` rank sends its own slice.
    pub fn stage_transfer(&self, link: &Price) -> f64 {
        link.of(self.stream_bytes() / f64::from(self.layout.tp))
    }

    /// Whether ZeRO-3 frees weights after each use. Under a pipeline they stay gathered for the
    /// whole step.
    pub fn regathers(&self) -> bool {
        self.layout.zero == Zero::Weights && self.layout.pp == 1
    }

    pub fn data_parallel(&self, replicas: Replicas) -> DataParallel {
        if replicas.count == 1 {
            return DataParallel::default();
        }
        let zero = self.layout.zero;
        let shards = if zero == Zero::Off {
            replicas.count
        } else {
            replicas.shards
        };
        let inside = Route::new(self.planner, shards, replicas.stride);
        let copies = replicas.count / shards;
        let across = Route::new(self.planner, copies, replicas.stride * shards);
        let scatters_each = zero == Zero::Gradients || self.regathers();

        let among_copies = self.sum_gradients(&across, 1, true);
        let mut cost = DataParallel::default();
        cost.once.per_byte = among_copies.per_byte / f64::from(shards);
        cost.once.latency = among_copies.latency;
        if scatters_each {
            cost.each.add(1.0, self.sum_gradients(&inside, 1, false));
        } else {
            cost.once.add(
                1.0,
                self.sum_gradients(&inside, self.micro_batches, zero == Zero::Off),
            );
        }
        let is_narrow = self.job().fp8_weights;
        let gather = inside
            .ring()
            .for_width(if is_narrow { 1.0 } else { BYTES_PER_BF16 });
        if self.regathers() {
            cost.each.add(2.0, gather);
            cost.each_gather = 2.0 * gather.per_byte;
        } else if zero != Zero::Off {
            cost.once.add(1.0, gather);
        }
        cost
    }

    /// A reduce-scatter of gradients, or an all-reduce if every rank needs them all, by their
    /// number. Each rank brings the sum of so many `micro_batches`.
    fn sum_gradients(&self, route: &Route, micro_batches: u32, to_all: bool) -> Price {
        let width = self.gradient_width();
        let vendor = if to_all {
            route.all_reduce()
        } else {
            route.ring()
        };
        let Some(mode) = self.job().determinism else {
            return vendor.for_width(width);
        };
        let width = if mode.wide { BYTES_PER_BF16 } else { width };
        let own = mode.price(
            route,
            micro_batches,
            to_all,
            BUCKET * width,
            self.planner.cluster().device(),
        );
        // Nothing has shown ours to beat a vendor's library, so it is never priced lower.
        let price = own.max(vendor);
        price.for_width(width)
    }
}
