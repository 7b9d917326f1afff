//! The time that communication takes, before any of it is hidden.

use shardwright_topology::ParallelAxis::{Cp, Ep, Pp, Tp};

use crate::estimate::network::{Price, Route};
use crate::estimate::split::{HALF, Replicas, Split};
use crate::{Experts, Precision, Zero};

/// Seconds of communication in one layer's forward pass. The backward pass repeats each, and the
/// ring twice.
#[derive(Clone, Copy, Default)]
pub(crate) struct LayerExchange {
    pub tp: f64,
    pub ring: f64,
    pub ulysses: f64,
    pub ep: f64,
}

/// What data parallelism costs for one kind of parameter.
#[derive(Clone, Copy, Default)]
pub(crate) struct DataParallel {
    /// For each parameter: seconds in every micro-batch, and once in a step.
    pub each: f64,
    pub once: f64,
    /// The latencies of one bucket of parameters, likewise.
    pub each_latency: f64,
    pub once_latency: f64,
}

impl Split<'_> {
    fn stream_bytes(&self) -> f64 {
        HALF * self.tokens * self.hidden()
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
            ..LayerExchange::default()
        };
        let (stride, ring) = (self.dense_stride(Cp), self.layout.cp / self.ulysses);
        let kv_bytes = HALF * self.tokens * self.exchanged_kv_width();
        if self.ulysses > 1 {
            let price = Route::new(self.planner, self.ulysses, stride).all_to_all(1.0);
            exchange.ulysses =
                3.0 * price.latency + price.of(HALF * self.tokens * self.query_width() + kv_bytes);
        }
        if ring > 1 {
            exchange.ring = f64::from(ring - 1)
                * Route::new(self.planner, ring, stride * self.ulysses)
                    .neighbour()
                    .of(kv_bytes);
        }
        exchange
    }

    pub fn expert_exchange(&self, dense: &LayerExchange, experts: &Experts) -> LayerExchange {
        let (ep, etp) = (self.layout.ep, self.layout.etp);
        let bytes = HALF * self.expert_rows * self.expert_input();
        let route = Route::new(self.planner, ep, self.expert_stride(Ep));
        // A token crosses the network once for each server that it visits, however many experts it
        // meets there.
        let (servers, top_k) = (
            f64::from(ep) / f64::from(route.per_server),
            f64::from(experts.top_k),
        );
        let missed = (0..experts.top_k).fold(1.0, |chance, _| chance * (1.0 - 1.0 / servers));
        let visited = servers * (1.0 - missed);
        let sent = if self.layout.sequence_parallel {
            bytes / f64::from(etp)
        } else {
            bytes
        };
        // Under fp8 the tokens go out in one byte each, and come back in two.
        let sent = if self.planner.job().precision == Precision::Fp8 {
            0.75 * sent
        } else {
            sent
        };
        // Attention and any shared experts keep their collectives over `tp`; routed experts have
        // theirs over `etp`.
        let over_tp = if experts.shared_width > 0 {
            dense.tp
        } else {
            dense.tp / 2.0
        };
        let inside_experts = if ep == 1 { bytes / top_k } else { bytes };
        LayerExchange {
            tp: over_tp
                + 2.0
                    * Route::new(self.planner, etp, self.expert_stride(Tp))
                        .ring()
                        .of(inside_experts),
            ep: 2.0 * route.all_to_all(visited / top_k).of(sent),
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
        let across = Route::new(
            self.planner,
            replicas.count / shards,
            replicas.stride * shards,
        );
        let scatters_each = zero == Zero::Gradients || self.regathers();

        let among_replicas = self.sum_gradients(&across, false, true);
        let mut cost = DataParallel {
            once: among_replicas.per_byte / f64::from(shards),
            once_latency: among_replicas.latency,
            ..DataParallel::default()
        };
        let mut add = |each: bool, times: f64, price: Price| {
            let (per_parameter, latency) = if each {
                (&mut cost.each, &mut cost.each_latency)
            } else {
                (&mut cost.once, &mut cost.once_latency)
            };
            *per_parameter += times * price.per_byte;
            *latency += times * price.latency;
        };
        add(
            scatters_each,
            1.0,
            self.sum_gradients(&inside, !scatters_each, zero == Zero::Off),
        );
        if zero != Zero::Off {
            add(
                self.regathers(),
                if self.regathers() { 2.0 } else { 1.0 },
                inside.ring().for_width(HALF),
            );
        }
        cost
    }

    /// A reduce-scatter of gradients, or an all-reduce if every rank needs them all, by their
    /// number.
    fn sum_gradients(&self, route: &Route, all_micro_batches: bool, to_all: bool) -> Price {
        let width = self.planner.profile().framework().gradient_width();
        let vendor = if to_all {
            route.all_reduce()
        } else {
            route.ring()
        };
        let Some(mode) = self.planner.job().determinism else {
            return vendor.for_width(width);
        };
        let leaves = if all_micro_batches {
            self.micro_batches
        } else {
            1
        };
        let own = mode.price(route, leaves, to_all, self.planner.cluster().device());
        // Nothing has shown ours to beat a vendor's library, so it is never priced lower.
        let price = Price {
            latency: own.latency.max(vendor.latency),
            per_byte: own.per_byte.max(vendor.per_byte),
        };
        price.for_width(if mode.wide { HALF } else { width })
    }
}
