//! The choices that split a job over its devices.

pub(crate) mod stages;

use core::fmt;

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
        /// The optimizer's state, with its step on the CPU.
        Optimizer = "optimizer",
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
        if self.recompute != Recompute::None {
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
        Ok(())
    }
}
