//! The choices that split a job over its devices.

pub(crate) mod features;
pub(crate) mod lists;
pub(crate) mod recompute;
pub(crate) mod stages;

use core::fmt;

use shardwright_topology::Bytes;

use crate::{
    ContextExchange, Dispatcher, ExpertOverlap, GraphCapture, Offload, OffloadModules,
    PipelineSchedule, Recompute, StageLayers, Zero,
};

/// Makes [`Layout`], its defaults and [`Space`] from one list of choices. An `optional` choice may be
/// left to the framework or to another choice, and so is an `Option` in both.
macro_rules! choices {
    (
        defaulted { $($(#[$doc:meta])* $choice:ident: $type:ty = $default:expr,)+ }
        optional { $($(#[$optional_doc:meta])* $optional:ident: $optional_type:ty,)+ }
    ) => {
        /// How a job is split. `dp` is what remains of the devices. The default is plain data
        /// parallelism, one sequence at a time.
        ///
        /// Ranks are numbered as in Megatron: `tp` fastest, then `cp`, `dp` and `pp`. Experts use a
        /// second mesh over each stage's ranks: `etp` fastest, then `ep`. A
        /// [`Planner`](crate::Planner) checks the values.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
        #[non_exhaustive]
        pub struct Layout {
            $($(#[$doc])* pub $choice: $type,)+
            $($(#[$optional_doc])* pub $optional: Option<$optional_type>,)+
        }

        impl Default for Layout {
            fn default() -> Self {
                Self { $($choice: $default,)+ $($optional: None,)+ }
            }
        }

        /// The layouts to search: each `Some` pins a choice of [`Layout`], and each `None` leaves it
        /// open. The default is what `plan` searches: all is open but `offload`, since the host's
        /// memory is not modelled.
        ///
        /// An open choice takes every value that makes a difference, up to these limits: `vpp` 16
        /// (8 if not tuned) with at most three chunks short of a layer, a micro-batch of 64, `cp` as
        /// far as is advised for the model's attention (or as leaves a rank 8,192 tokens), `etp` 1 or
        /// `tp`, and shard groups that are everything or one unit of a level. Sequence parallelism
        /// is on wherever the sequence divides.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
        #[non_exhaustive]
        pub struct Space {
            $(#[doc = concat!("Pins [`Layout::", stringify!($choice), "`].")] pub $choice: Option<$type>,)+
            $(
                #[doc = concat!("Pins the layout's `", stringify!($optional), "`.")]
                pub $optional: Option<$optional_type>,
            )+
            /// Usable memory that a layout must leave free.
            pub headroom: Bytes,
            /// A layout must also leave the [error of its estimate](crate::Estimate::memory_error) free, if
            /// that is more. It is on by default.
            pub margin: bool,
            /// Tunes each layout as vendors do by hand: it turns on the overlaps that the framework
            /// has, balances the stages, and saves just enough memory to fit, in the way that costs
            /// least time. It never tries GPipe, which is no faster and needs more memory. Without
            /// this, those finer choices keep their defaults.
            pub tune: bool,
            /// Leaves out the layouts that are not [backed](crate::Planner::is_backed) by published recipes.
            pub backed_only: bool,
        }

        impl Default for Space {
            fn default() -> Self {
                let open = Self {
                    $($choice: None,)+
                    $($optional: None,)+
                    headroom: Bytes(0),
                    margin: true,
                    tune: true,
                    backed_only: false,
                };
                Self { offload: Some(Offload::None), ..open }
            }
        }

        impl Space {
            fn pinned_or_default(&self) -> Layout {
                Layout { $($choice: self.$choice.unwrap_or($default),)+ $($optional: self.$optional,)+ }
            }
        }
    };
}

choices! {
    defaulted {
        /// The tensor-parallel degree.
        tp: u32 = 1,
        /// The context-parallel degree.
        cp: u32 = 1,
        /// Pipeline stages.
        pp: u32 = 1,
        /// Model chunks on each stage.
        vpp: u32 = 1,
        /// The expert-parallel degree.
        ep: u32 = 1,
        /// What data parallelism shards.
        zero: Zero = Zero::Off,
        /// Sequences in a micro-batch.
        micro_batch: u32 = 1,
        /// What is computed again.
        recompute: Recompute = Recompute::None,
        /// Whether `tp` also splits norms and residuals, by token. It is on by default.
        sequence_parallel: bool = true,
        /// How `cp` communicates.
        cp_exchange: ContextExchange = ContextExchange::Ring,
        /// The pipeline's order.
        schedule: PipelineSchedule = PipelineSchedule::OneFOneB,
        /// What is kept on the host.
        offload: Offload = Offload::None,
        /// Which activations are offloaded. If it is empty: attention's under MindSpeed, and else all.
        offload_modules: OffloadModules = OffloadModules::NONE,
        /// Whether the 16-bit weight serves as half of its 32-bit master copy.
        reuse_fp32_param: bool = false,
        /// What hides the exchange of tokens with experts.
        expert_overlap: ExpertOverlap = ExpertOverlap::None,
        /// Whether each of `tp`'s collectives is pipelined with the product beside it.
        tp_overlap: bool = false,
        /// What is replayed from a captured graph.
        graph_capture: GraphCapture = GraphCapture::None,
    }
    optional {
        /// The tensor-parallel degree inside a routed expert. `None` is `tp`. A dense model ignores it.
        etp: u32,
        /// Shards over this many neighbouring replicas and copies across the rest (HSDP). `None` shards
        /// over all `dp × cp` of them.
        shard_group: u32,
        /// The layers in each of the `pp × vpp` chunks. `None` deals them as the framework does.
        stage_layers: StageLayers,
        /// Offloads the activations of only this many layers of each stage.
        offload_layers: u32,
        /// How tokens reach their experts. `None` is a fused dispatcher where the framework and the
        /// device have one and the group has more than eight ranks, and otherwise all-to-all.
        expert_dispatcher: Dispatcher,
        /// The part of `cp` that uses all-to-alls under [`ContextExchange::Hybrid`]. `None` takes as
        /// much as a server and the KV heads allow.
        ulysses_degree: u32,
        /// The loss takes a micro-batch's tokens in this many pieces, and holds the logits of one.
        ///
        /// `None` is 1. But torchtitan now chunks its loss by default, so there it is 8 if whole logits
        /// would fill a third of the device.
        loss_chunks: u32,
    }
}

impl Space {
    /// The space that `plan` searches, in which every layout is [tuned](Space::tune). It is the default.
    ///
    /// ```
    /// use shardwright_cost_model::{Architecture, Framework, Job, Model, Planner, Profile, Space};
    /// use shardwright_topology::Preset;
    ///
    /// let model = Model::new(Architecture::dense(80, 8192, 64, 22_016, 32_000))?;
    /// let cluster = Preset::named("ascend-a2")?.cluster();
    /// let profile = Profile::of(Framework::MindSpeed);
    /// let planner = Planner::new(&model, &cluster, &Job::bf16(32, 4096, 256), &profile)?;
    /// let plain = planner.best(&Space::untuned()).ok_or("nothing fits")?;
    /// let tuned = planner.best(&Space::tuned()).ok_or("nothing fits")?;
    /// assert!(tuned.time.total() < plain.time.total());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn tuned() -> Self {
        Self::default()
    }

    /// A smaller space that is quicker to search: 1F1B alone, and no tuning.
    pub fn untuned() -> Self {
        Self {
            tune: false,
            schedule: Some(PipelineSchedule::OneFOneB),
            ..Self::default()
        }
    }

    /// The layout with the pinned choices, and defaults for the rest. `pp` and `vpp` default to what
    /// the stage sizes and the schedule call for.
    pub fn pinned_layout(&self) -> Layout {
        let layout = self.pinned_or_default();
        let chunks = self.stage_layers.map_or(1, |sizes| sizes.len() as u32);
        let chunks_over = |degree: u32| (chunks / degree.max(1)).max(1);
        let folded = layout.is_folded().then_some(2);
        let vpp = self
            .vpp
            .or(folded)
            .unwrap_or(self.pp.map_or(1, chunks_over));
        Layout {
            pp: self.pp.unwrap_or(chunks_over(vpp)),
            vpp,
            ..layout
        }
    }
}

impl Layout {
    /// The tensor-parallel degree inside a routed expert: `etp`, or else `tp`.
    pub fn etp(&self) -> u32 {
        self.etp.unwrap_or(self.tp)
    }

    /// Whether the second half of the chunks runs back through the stages, so that the last chunk
    /// is on stage 0.
    pub fn is_folded(&self) -> bool {
        self.schedule == PipelineSchedule::DualPipeV
    }

    pub(crate) fn is_gpipe(&self) -> bool {
        self.pp > 1 && self.schedule == PipelineSchedule::GPipe
    }

    /// Whether it has context parallelism of the hybrid kind.
    pub(crate) fn is_hybrid(&self) -> bool {
        self.cp > 1 && self.cp_exchange == ContextExchange::Hybrid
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
        if self.ep > 1 && self.etp() != self.tp {
            write!(f, ", etp {}", self.etp())?;
        }
        write!(f, ", zero {}", self.zero)?;
        if let Some(ranks) = self.shard_group {
            write!(f, " over {ranks}")?;
        }
        write!(f, ", micro-batch {}", self.micro_batch)?;
        match &self.recompute {
            Recompute::None => {}
            parts @ Recompute::Partial(_) => write!(f, ", recomputing {parts}")?,
            mode => write!(f, ", {mode} recompute")?,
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
