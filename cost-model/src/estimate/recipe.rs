//! What a layout's finer choices come to under its framework.

use super::contents::Contents;
use super::split::{BYTES_PER_BF16, Split};
use crate::{
    Constant, Dispatcher, ExpertOverlap, Framework, Module, Modules, OffloadModule, OffloadModules,
    Precision, Recompute,
};

/// The chunks of torchtitan's loss, by default.
pub(crate) const USUAL_LOSS_CHUNKS: u32 = 8;

/// What Megatron means by selective recomputation.
const SELECTIVE_MODULES: Modules = Modules::NONE
    .with(Module::Attention)
    .with(Module::MlaUp)
    .with(Module::Activation);

/// How one stage's layers are treated, each as a share from 0 to 1.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shares {
    /// The layers that are recomputed in full.
    pub full: f64,
    /// Of the others, those that recompute each module.
    modules: [f64; Module::ALL.len()],
    /// The layers whose activations are offloaded.
    pub offloaded: f64,
}

impl Shares {
    pub fn of(&self, module: Module) -> f64 {
        self.modules[module as usize]
    }

    /// A layer that repeats its whole `block` has no use for repeating a `module` inside it.
    pub fn outside(&self, module: Module, block: Module) -> f64 {
        self.of(module).min(1.0 - self.of(block))
    }
}

impl Split<'_> {
    pub fn framework(&self) -> Framework {
        self.planner.profile().framework()
    }

    /// Whether some layer is recomputed in full.
    pub fn recomputes_layers(&self) -> bool {
        self.recomputes_all() || self.layout.recompute.layers().is_some()
    }

    /// Whether every layer is.
    pub fn recomputes_all(&self) -> bool {
        matches!(self.layout.recompute, Recompute::Full)
    }

    /// Whether selective recomputation is torchtitan's, which keeps every other product.
    pub fn recomputes_by_operator(&self) -> bool {
        self.layout.recompute.is_selective() && self.framework().recomputes_by_operator()
    }

    /// The modules that the other layers recompute.
    pub fn modules(&self) -> Modules {
        if self.layout.recompute.is_selective() && !self.framework().recomputes_by_operator() {
            return SELECTIVE_MODULES;
        }
        self.layout.recompute.modules()
    }

    pub fn shares(&self, index: u32, stage: &Contents) -> Shares {
        let layout = &self.layout;
        let layers = stage.layers();
        let share = |count: u32, of: f64| (f64::from(count) / of.max(1.0)).min(1.0);
        let mut shares = Shares::default();
        let all = f64::from(self.recomputes_all());
        shares.full = layout
            .recompute
            .layers()
            .map_or(all, |count| share(count, layers));
        let modules = self.modules();
        if !modules.is_empty() {
            let others = layers * (1.0 - shares.full);
            for module in modules.iter() {
                let count = layout.recompute.module_layers(module, index);
                shares.modules[module as usize] = count.map_or(1.0, |count| share(count, others));
            }
        }
        if layout.offload.activations() {
            shares.offloaded = layout
                .offload_layers
                .map_or(1.0, |count| share(count, layers));
        }
        shares
    }

    pub fn offload_modules(&self) -> OffloadModules {
        match self.layout.offload_modules {
            _ if !self.layout.offload.activations() => OffloadModules::NONE,
            OffloadModules::NONE if self.planner.rules == Framework::MindSpeed => {
                OffloadModules::NONE.with(OffloadModule::Attention)
            }
            OffloadModules::NONE => OffloadModules::NONE.with(OffloadModule::All),
            modules => modules,
        }
    }

    /// Whether a fused dispatcher is to be had. Their kernels are for Hopper and later, which are
    /// the devices with fp8.
    pub fn may_fuse_dispatch(&self) -> bool {
        let (rules, device) = (self.planner.rules, self.planner.cluster().device());
        (rules.has_transformer_engine() || rules == Framework::Automodel)
            && device.peak_fp8().is_some()
            && self.layout.ep > 1
    }

    pub fn dispatcher(&self) -> Dispatcher {
        self.layout.expert_dispatcher.unwrap_or_else(|| {
            if self.may_fuse_dispatch() && self.layout.ep * self.layout.etp() > 8 {
                Dispatcher::Fused
            } else {
                Dispatcher::AllToAll
            }
        })
    }

    pub fn overlaps_micro_batches(&self) -> bool {
        self.layout.expert_overlap == ExpertOverlap::AcrossMicroBatches && self.layout.ep > 1
    }

    /// Whether gradients travel while the backward pass still runs. MindSpeed's schedules that
    /// pair two passes leave it out.
    pub fn overlaps_gradients(&self) -> bool {
        let pairs_passes = self.layout.is_folded() || self.overlaps_micro_batches();
        self.job().overlap && !(pairs_passes && self.planner.rules == Framework::MindSpeed)
    }

    /// Bytes that the loss would hold for a whole micro-batch.
    pub fn whole_logits(&self) -> f64 {
        let usual = self.constant(Constant::LogitBytes);
        let bytes = match self.job().fused_loss {
            true => usual.min(BYTES_PER_BF16),
            false => usual,
        };
        self.tokens * self.cut(self.model().vocab) * bytes
    }

    pub fn loss_chunks(&self) -> u32 {
        self.layout.loss_chunks.unwrap_or_else(|| {
            let device = self.planner.cluster().device().memory().0 as f64;
            if self.framework() == Framework::Torchtitan && self.whole_logits() > device / 3.0 {
                USUAL_LOSS_CHUNKS
            } else {
                1
            }
        })
    }

    /// Bytes of a gradient on the wire.
    pub fn gradient_width(&self) -> f64 {
        let stated = self.job().gradient_bytes;
        stated.map_or(self.framework().gradient_width(), f64::from)
    }

    pub fn is_fp8(&self) -> bool {
        self.job().precision == Precision::Fp8
    }

    /// The tokens on the busiest rank of an expert group over those that `expert_rows` counts.
    ///
    /// Every layer waits for its own busiest rank, so imbalance costs time; but that rank differs
    /// from layer to layer, so it costs little memory. A rank's load varies less the more experts it
    /// has, and the largest of `ep` such loads is about `√(2 ln ep)` deviations above the mean.
    pub fn imbalance(&self) -> f64 {
        let job = self.job();
        let ep = f64::from(self.layout.ep);
        if job.forced_balance != Some(false) || job.expert_skew > 1.0 || self.layout.ep == 1 {
            return 1.0;
        }
        let deviations = libm::sqrt(2.0 * libm::log(ep) / self.local_experts());
        let most = job
            .expert_capacity
            .map_or(ep, |capacity| capacity.clamp(1.0, ep));
        (1.0 + self.constant(Constant::RoutingSpread) * deviations).min(most)
    }
}
