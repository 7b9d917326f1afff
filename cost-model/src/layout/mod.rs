//! The choices that split a job over its devices.

pub(crate) mod features;
pub(crate) mod lists;
pub(crate) mod stages;

use core::fmt;

use crate::{
    Dispatcher, ExpertOverlap, GraphCapture, ModuleLayers, Modules, OffloadModules, StageLayers,
};

named_enum! {
    /// What data parallelism shards. Each stage includes those before it.
    Zero {
        /// Nothing.
        Off = "0",
        /// The optimizer's state.
        Optimizer = "1",
        /// Gradients too.
        Gradients = "2",
        /// Weights too, as in FSDP.
        Weights = "3",
    }
}

impl Zero {
    /// The ZeRO stage, from 0 to 3.
    pub fn stage(self) -> u8 {
        self as u8
    }
}

named_enum! {
    /// Which activations the backward pass computes again.
    #[non_exhaustive]
    Recompute {
        /// None.
        None = "none",
        /// What the [`Framework`](crate::Framework) means by it. As a rule that is Megatron's: the
        /// attention scores, MLA's up-projections and the experts' activation function. torchtitan
        /// keeps only the output of attention and of every other matrix product.
        Selective = "selective",
        /// All but each layer's input.
        Full = "full",
    }
}

named_enum! {
    /// How context parallelism lets each token see the others.
    #[non_exhaustive]
    ContextExchange {
        /// Keys and values go round a ring.
        Ring = "ring",
        /// All-to-alls trade tokens for heads.
        Ulysses = "ulysses",
        /// Ulysses inside a server, and a ring between servers.
        Hybrid = "hybrid",
    }
}

named_enum! {
    /// The order of a pipeline's passes.
    #[non_exhaustive]
    PipelineSchedule {
        /// One forward, one backward; interleaved if `vpp` is above 1.
        OneFOneB = "1f1b",
        /// All forward passes, then all backward ones.
        GPipe = "gpipe",
        /// Two chunks on each stage, the second half running back to stage 0, with each forward
        /// pass beside a backward one. `vpp` must be 2.
        DualPipeV = "dualpipev",
    }
}

named_enum! {
    /// What is kept in the host's memory.
    #[non_exhaustive]
    Offload {
        /// Nothing.
        None = "none",
        /// Stored activations, but for two layers' worth.
        Activations = "activations",
        /// The optimizer's state. Megatron steps it on the CPU; MindSpeed swaps it in, slice by
        /// slice, and steps it on the device.
        Optimizer = "optimizer",
        /// Both.
        Both = "both",
    }
}

impl Offload {
    pub(crate) fn activations(self) -> bool {
        matches!(self, Self::Activations | Self::Both)
    }

    pub(crate) fn optimizer(self) -> bool {
        matches!(self, Self::Optimizer | Self::Both)
    }
}

/// How a job is split. `dp` is what remains of the devices.
///
/// Ranks are numbered as in Megatron: `tp` fastest, then `cp`, `dp` and `pp`. Experts use a second
/// mesh over each stage's ranks: `etp` fastest, then `ep`. A [`Planner`](crate::Planner) checks the
/// values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(default, deny_unknown_fields)
)]
#[non_exhaustive]
pub struct Layout {
    /// The tensor-parallel degree.
    pub tp: u32,
    /// The context-parallel degree.
    pub cp: u32,
    /// Pipeline stages.
    pub pp: u32,
    /// Model chunks on each stage.
    pub vpp: u32,
    /// The expert-parallel degree.
    pub ep: u32,
    /// The tensor-parallel degree inside a routed expert. A dense model ignores it.
    ///
    /// It is a degree like the others, and 1 by default. [`Space::pinned_layout`](crate::Space::pinned_layout)
    /// and the conversion from `Parallelism` make one that is left open equal to `tp`.
    pub etp: u32,
    /// What data parallelism shards.
    pub zero: Zero,
    /// Shards over this many neighbouring replicas and copies across the rest (HSDP). `None` shards
    /// over all `dp × cp` of them.
    pub shard_group: Option<u32>,
    /// Sequences in a micro-batch.
    pub micro_batch: u32,
    /// What is computed again.
    pub recompute: Recompute,
    /// Whether `tp` also splits norms and residuals, by token.
    pub sequence_parallel: bool,
    /// How `cp` communicates.
    pub cp_exchange: ContextExchange,
    /// The pipeline's order.
    pub schedule: PipelineSchedule,
    /// What is kept on the host.
    pub offload: Offload,
    /// The layers in each of the `pp × vpp` chunks. `None` deals them as the framework does.
    pub stage_layers: Option<StageLayers>,
    /// Recomputes only this many layers of each stage in full, whether `recompute` is none or full.
    pub recompute_layers: Option<u32>,
    /// What is computed again in the layers that are not recomputed in full. If it is not empty, it
    /// replaces the meaning of [`Recompute::Selective`].
    pub recompute_modules: Modules,
    /// Limits some of those modules to so many layers of a stage.
    pub recompute_module_layers: ModuleLayers,
    /// Whether the 16-bit weight serves as half of its 32-bit master copy.
    pub reuse_fp32_param: bool,
    /// Which activations are offloaded. If it is empty: attention's under MindSpeed, and else all.
    pub offload_modules: OffloadModules,
    /// Offloads the activations of only this many layers of each stage.
    pub offload_layers: Option<u32>,
    /// How tokens reach their experts. `None` is a fused dispatcher where the framework and the
    /// device have one and the group has more than eight ranks, and otherwise all-to-all.
    pub expert_dispatcher: Option<Dispatcher>,
    /// What hides that exchange.
    pub expert_overlap: ExpertOverlap,
    /// Whether each of `tp`'s collectives is pipelined with the product beside it.
    pub tp_overlap: bool,
    /// What is replayed from a captured graph.
    pub graph_capture: GraphCapture,
    /// The part of `cp` that uses all-to-alls under [`ContextExchange::Hybrid`]. `None` takes as
    /// much as a server and the KV heads allow.
    pub ulysses_degree: Option<u32>,
    /// The loss takes a micro-batch's tokens in this many pieces, and holds the logits of one.
    ///
    /// `None` is 1. But torchtitan now chunks its loss by default, so there it is 8 if whole logits
    /// would fill a third of the device.
    pub loss_chunks: Option<u32>,
}

impl Layout {
    /// Whether the second half of the chunks runs back through the stages, so that the last chunk
    /// is on stage 0.
    pub fn is_folded(&self) -> bool {
        self.schedule == PipelineSchedule::DualPipeV
    }

    /// What it computes again, in a few words, such as `norm,activation + 3 layers`.
    pub fn recomputation(&self) -> impl fmt::Display + use<> {
        Recomputation(
            self.recompute,
            self.recompute_modules,
            self.recompute_layers,
        )
    }
}

struct Recomputation(Recompute, Modules, Option<u32>);

impl fmt::Display for Recomputation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(mode, modules, layers) = *self;
        let Some(layers @ 1..) = layers else {
            return match mode {
                Recompute::Full if layers.is_none() => mode.fmt(f),
                _ if !modules.is_empty() => modules.fmt(f),
                Recompute::Selective => mode.fmt(f),
                _ => Recompute::None.fmt(f),
            };
        };
        if !modules.is_empty() {
            write!(f, "{modules} + ")?;
        }
        write!(f, "{layers} layer{}", if layers > 1 { "s" } else { "" })
    }
}

impl Default for Layout {
    /// Plain data parallelism, one sequence at a time. Sequence parallelism is on, for when `tp` is
    /// raised.
    fn default() -> Self {
        Self {
            tp: 1,
            cp: 1,
            pp: 1,
            vpp: 1,
            ep: 1,
            etp: 1,
            zero: Zero::Off,
            shard_group: None,
            micro_batch: 1,
            recompute: Recompute::None,
            sequence_parallel: true,
            cp_exchange: ContextExchange::Ring,
            schedule: PipelineSchedule::OneFOneB,
            offload: Offload::None,
            stage_layers: None,
            recompute_layers: None,
            recompute_modules: Modules::NONE,
            recompute_module_layers: ModuleLayers::default(),
            reuse_fp32_param: false,
            offload_modules: OffloadModules::NONE,
            offload_layers: None,
            expert_dispatcher: None,
            expert_overlap: ExpertOverlap::None,
            tp_overlap: false,
            graph_capture: GraphCapture::None,
            ulysses_degree: None,
            loss_chunks: None,
        }
    }
}

impl fmt::Display for Layout {
    /// Such as `tp 8, pp 4, zero 1, micro-batch 2`, leaving out most defaults.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tp {}, pp {}", self.tp, self.pp)?;
        for (name, degree) in [("vpp", self.vpp), ("cp", self.cp), ("ep", self.ep)] {
            if degree > 1 {
                write!(f, ", {name} {degree}")?;
            }
        }
        if self.ep > 1 && self.etp != self.tp {
            write!(f, ", etp {}", self.etp)?;
        }
        write!(f, ", zero {}", self.zero)?;
        if let Some(ranks) = self.shard_group {
            write!(f, " over {ranks}")?;
        }
        write!(f, ", micro-batch {}", self.micro_batch)?;
        if self.recompute_layers.is_some() || !self.recompute_modules.is_empty() {
            write!(f, ", recomputing {}", self.recomputation())?;
        } else if self.recompute != Recompute::None {
            write!(f, ", {} recompute", self.recompute)?;
        }
        if self.cp > 1 {
            write!(f, ", {} attention", self.cp_exchange)?;
        }
        if self.schedule != PipelineSchedule::OneFOneB {
            write!(f, ", {}", self.schedule)?;
        }
        if self.offload != Offload::None {
            write!(f, ", {} offloaded", self.offload)?;
        }
        if self.expert_overlap != ExpertOverlap::None {
            write!(f, ", expert overlap {}", self.expert_overlap)?;
        }
        if self.graph_capture != GraphCapture::None {
            write!(f, ", {} graphs", self.graph_capture)?;
        }
        let switches = [
            (self.stage_layers.is_some(), "chosen stage sizes"),
            (self.tp_overlap, "tp overlap"),
            (self.reuse_fp32_param, "fp32 reuse"),
            (self.loss_chunks > Some(1), "chunked loss"),
        ];
        for (_, name) in switches.into_iter().filter(|(is_on, _)| *is_on) {
            write!(f, ", {name}")?;
        }
        Ok(())
    }
}
