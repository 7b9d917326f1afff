//! The layouts open to a search.

use shardwright_topology::Bytes;

use crate::{
    ContextExchange, Dispatcher, ExpertOverlap, GraphCapture, Layout, ModuleLayers, Modules,
    Offload, OffloadModules, PipelineSchedule, Recompute, StageLayers, Zero,
};

/// The layouts to search: each `Some` pins a choice, and each `None` leaves it open.
///
/// An open choice takes every value that makes a difference, up to these limits: `vpp` 8 (16 if tuned) with at
/// most three chunks short of a layer, a micro-batch of 64, `cp` as far as is advised for the
/// model's attention (or as leaves a rank 8,192 tokens), `etp` 1 or `tp`, and shard groups that are
/// everything or one unit of a level. The choices from `stage_layers` on are searched only if `tune`
/// is set, and otherwise keep their defaults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(default, deny_unknown_fields)
)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are those of `Layout`")]
pub struct Space {
    pub tp: Option<u32>,
    pub cp: Option<u32>,
    pub pp: Option<u32>,
    pub vpp: Option<u32>,
    pub ep: Option<u32>,
    pub etp: Option<u32>,
    pub zero: Option<Zero>,
    pub shard_group: Option<u32>,
    pub micro_batch: Option<u32>,
    pub recompute: Option<Recompute>,
    /// If open, it is on wherever the sequence divides.
    pub sequence_parallel: Option<bool>,
    pub cp_exchange: Option<ContextExchange>,
    /// 1F1B by default. GPipe is no faster and needs more memory, so tuning never tries it.
    pub schedule: Option<PipelineSchedule>,
    /// [`Offload::None`] by default, since the host's memory is not modelled.
    pub offload: Option<Offload>,
    /// Usable memory that a layout must leave free.
    pub headroom: Bytes,
    pub stage_layers: Option<StageLayers>,
    pub recompute_layers: Option<u32>,
    pub recompute_modules: Option<Modules>,
    pub reuse_fp32_param: Option<bool>,
    pub offload_layers: Option<u32>,
    pub expert_dispatcher: Option<Dispatcher>,
    pub expert_overlap: Option<ExpertOverlap>,
    pub tp_overlap: Option<bool>,
    pub graph_capture: Option<GraphCapture>,
    pub ulysses_degree: Option<u32>,
    pub loss_chunks: Option<u32>,
    pub recompute_module_layers: ModuleLayers,
    pub offload_modules: OffloadModules,
    /// Tunes each layout as vendors do by hand: it turns on the overlaps that the framework has,
    /// balances the stages, and saves just enough memory to fit, in the way that costs least time.
    pub tune: bool,
    /// Leaves out the layouts that are not [backed](crate::Planner::is_backed) by published recipes.
    pub backed_only: bool,
}

impl Default for Space {
    fn default() -> Self {
        Self {
            tp: None,
            cp: None,
            pp: None,
            vpp: None,
            ep: None,
            etp: None,
            zero: None,
            shard_group: None,
            micro_batch: None,
            recompute: None,
            sequence_parallel: None,
            cp_exchange: None,
            schedule: Some(PipelineSchedule::OneFOneB),
            offload: Some(Offload::None),
            headroom: Bytes(0),
            stage_layers: None,
            recompute_layers: None,
            recompute_modules: None,
            reuse_fp32_param: None,
            offload_layers: None,
            expert_dispatcher: None,
            expert_overlap: None,
            tp_overlap: None,
            graph_capture: None,
            ulysses_degree: None,
            loss_chunks: None,
            recompute_module_layers: ModuleLayers::default(),
            offload_modules: OffloadModules::NONE,
            tune: false,
            backed_only: false,
        }
    }
}

impl Space {
    /// The space that `plan` searches: every layout is [tuned](Space::tune), and the schedule may
    /// be DualPipeV.
    ///
    /// ```
    /// use shardwright_cost_model::{Architecture, Framework, Job, Model, Planner, Profile, Space};
    /// use shardwright_topology::Preset;
    ///
    /// let model = Model::new(Architecture::dense(80, 8192, 64, 22_016, 32_000))?;
    /// let cluster = Preset::named("ascend-a2")?.cluster();
    /// let profile = Profile::of(Framework::MindSpeed);
    /// let planner = Planner::new(&model, &cluster, &Job::bf16(32, 4096, 256), &profile)?;
    /// let plain = planner.best(&Space::default()).ok_or("nothing fits")?;
    /// let tuned = planner.best(&Space::tuned()).ok_or("nothing fits")?;
    /// assert!(tuned.time.total() < plain.time.total());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn tuned() -> Self {
        Self {
            tune: true,
            schedule: None,
            ..Self::default()
        }
    }

    /// Whether anything about recomputation is pinned.
    pub(crate) fn pins_recomputation(&self) -> bool {
        self.recompute.is_some()
            || self.recompute_layers.is_some()
            || self.recompute_modules.is_some()
    }

    /// The layout with the pinned choices, and defaults for the rest. `etp` defaults to `tp`, and
    /// `pp` and `vpp` to what the stage sizes and the schedule call for.
    pub fn pinned_layout(&self) -> Layout {
        let usual = Layout::default();
        let chunks = self.stage_layers.map_or(1, |sizes| sizes.len() as u32);
        let rest = |part: u32| (chunks / part.max(1)).max(1);
        let folded = (self.schedule == Some(PipelineSchedule::DualPipeV)).then_some(2);
        let vpp = self.vpp.or(folded).unwrap_or(self.pp.map_or(1, rest));
        Layout {
            tp: self.tp.unwrap_or(1),
            cp: self.cp.unwrap_or(1),
            pp: self.pp.unwrap_or(rest(vpp)),
            vpp,
            ep: self.ep.unwrap_or(1),
            etp: self.etp.or(self.tp).unwrap_or(1),
            zero: self.zero.unwrap_or(usual.zero),
            shard_group: self.shard_group,
            micro_batch: self.micro_batch.unwrap_or(1),
            recompute: self.recompute.unwrap_or(usual.recompute),
            sequence_parallel: self.sequence_parallel.unwrap_or(usual.sequence_parallel),
            cp_exchange: self.cp_exchange.unwrap_or(usual.cp_exchange),
            schedule: self.schedule.unwrap_or(usual.schedule),
            offload: self.offload.unwrap_or(usual.offload),
            stage_layers: self.stage_layers,
            recompute_layers: self.recompute_layers,
            recompute_modules: self.recompute_modules.unwrap_or(usual.recompute_modules),
            reuse_fp32_param: self.reuse_fp32_param.unwrap_or(usual.reuse_fp32_param),
            offload_layers: self.offload_layers,
            expert_dispatcher: self.expert_dispatcher,
            expert_overlap: self.expert_overlap.unwrap_or(usual.expert_overlap),
            tp_overlap: self.tp_overlap.unwrap_or(usual.tp_overlap),
            graph_capture: self.graph_capture.unwrap_or(usual.graph_capture),
            ulysses_degree: self.ulysses_degree,
            loss_chunks: self.loss_chunks,
            recompute_module_layers: self.recompute_module_layers,
            offload_modules: self.offload_modules,
        }
    }
}
