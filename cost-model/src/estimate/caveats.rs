//! What a reader should know before trusting an estimate.

use core::fmt;

use shardwright_topology::{Bytes, Preset};

use crate::{Estimate, Framework, Layout, Offload, Planner, Space, Zero};

/// The presets on which the runs behind the built-in profiles were measured.
const MEASURED_CLUSTERS: [&str; 10] = [
    "a100-40g",
    "a100-80g",
    "h100-sxm",
    "h100-96g-500w",
    "h200",
    "b200",
    "gb200",
    "ascend-a2",
    "atlas-800t-a2",
    "atlas-900-a2",
];

/// The largest of those runs.
const MOST_MEASURED_DEVICES: u32 = 8192;

/// The error of the memory estimate, as a share of it: the cross-validated median, rounded up. Of the
/// measured runs that leave less room than this, about three times as many fail as of those that leave more.
const MEMORY_ERROR: f64 = 0.06;

/// Something about a job or a layout that few or none of the runs behind the built-in profiles have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Caveat {
    /// The hardware is not that of a preset with measured runs.
    Cluster,
    /// The model is a mixture of experts, under a framework other than Megatron-Core or MindSpeed.
    Experts,
    /// The job is larger than any measured one.
    Scale,
    /// Gradients are summed by the deterministic collectives.
    Determinism,
    /// A layout uses ZeRO-2.
    Zero2,
    /// A layout has a shard group.
    Hsdp,
    /// A layout mixes Ulysses and ring attention.
    HybridContext,
    /// A pipeline runs in GPipe's order.
    GPipe,
    /// A layout keeps something in the host's memory.
    Offload,
    /// A layout shards weights where its framework's recipes never do: under MindSpeed, or with
    /// experts under Megatron.
    Fsdp,
    /// The model has linear or sparse attention.
    Attention,
    /// Only adapters are trained.
    Lora,
    /// A layout uses ZeRO-2 or ZeRO-3 under MindSpeed-LLM, which does not load their adaptation to NPUs.
    UnadaptedFsdp,
}

/// A few words that follow "little or no measurement backs the estimate for".
impl fmt::Display for Caveat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cluster => "this cluster",
            Self::Experts => "mixtures of experts",
            Self::Scale => "more than 8,192 devices",
            Self::Determinism => "deterministic collectives",
            Self::Zero2 => "ZeRO-2",
            Self::Hsdp => "HSDP",
            Self::HybridContext => "hybrid context parallelism",
            Self::GPipe => "GPipe",
            Self::Offload => "offloading",
            Self::Fsdp => "ZeRO-3 in this framework",
            Self::Attention => "linear or sparse attention",
            Self::Lora => "LoRA",
            Self::UnadaptedFsdp => {
                "ZeRO-2 or 3 under MindSpeed-LLM (it runs Megatron's CUDA code for them, which may not start)"
            }
        })
    }
}

impl Planner {
    fn has_unusual_fsdp(&self, layout: &Layout) -> bool {
        let has_experts = self.model().architecture().experts.is_some();
        layout.zero == Zero::Weights
            && match self.profile().framework() {
                Framework::MindSpeed => true,
                Framework::MegatronCore => has_experts,
                _ => false,
            }
    }

    pub(crate) fn tp_leaves_server(&self, layout: &Layout) -> bool {
        self.per_server().is_some_and(|devices| layout.tp > devices)
    }

    /// Whether published recipes use everything that a layout rests on. They do not use ZeRO-2,
    /// shard groups, GPipe or a `tp` beyond one server, nor ZeRO-3 in every framework.
    pub fn is_backed(&self, layout: &Layout) -> bool {
        layout.zero != Zero::Gradients
            && layout.shard_group.is_none()
            && !layout.is_gpipe()
            && !self.tp_leaves_server(layout)
            && !self.has_unusual_fsdp(layout)
    }

    /// The usable memory that the layouts of `space` must leave free.
    pub fn headroom(&self, space: &Space) -> Bytes {
        let usable = self.usable_memory().0 as f64;
        let error = usable - usable / (1.0 + MEMORY_ERROR);
        let margin = if space.margin {
            libm::ceil(error) as u64
        } else {
            0
        };
        Bytes(margin).max(space.headroom)
    }

    /// The caveats of this job, and of any of these estimates, each once.
    pub fn caveats(&self, estimates: &[Estimate]) -> impl Iterator<Item = Caveat> + Clone + use<> {
        let hardware = (self.cluster().machine(), self.cluster().device());
        let is_measured = MEASURED_CLUSTERS
            .iter()
            .filter_map(|name| Some(Preset::named(name).ok()?.cluster()))
            .any(|preset| (preset.machine(), preset.device()) == hardware);
        let model = self.model().architecture();
        let framework = self.profile().framework();
        let is_for_experts = matches!(framework, Framework::MegatronCore | Framework::MindSpeed);
        let is_unusual = model.linear_attention.is_some() || model.sparse_attention.is_some();
        let any = |has: &dyn Fn(&Layout) -> bool| estimates.iter().any(|e| has(&e.layout));
        let offloads = any(&|layout| layout.offload != Offload::None);
        let is_unadapted =
            framework == Framework::MindSpeed && any(&|layout| layout.zero > Zero::Optimizer);
        [
            (Caveat::Cluster, !is_measured),
            (Caveat::Experts, model.experts.is_some() && !is_for_experts),
            (Caveat::Scale, self.job().devices > MOST_MEASURED_DEVICES),
            (Caveat::Determinism, self.job().determinism.is_some()),
            (Caveat::Zero2, any(&|layout| layout.zero == Zero::Gradients)),
            (Caveat::Hsdp, any(&|layout| layout.shard_group.is_some())),
            (Caveat::HybridContext, any(&Layout::is_hybrid)),
            (Caveat::GPipe, any(&Layout::is_gpipe)),
            (Caveat::Offload, offloads),
            (Caveat::Fsdp, any(&|layout| self.has_unusual_fsdp(layout))),
            (Caveat::Attention, is_unusual),
            (Caveat::Lora, self.job().lora.is_some()),
            (Caveat::UnadaptedFsdp, is_unadapted),
        ]
        .into_iter()
        .filter_map(|(caveat, applies)| applies.then_some(caveat))
    }
}

impl Estimate {
    /// The usual error of its peak memory.
    pub fn memory_error(&self) -> Bytes {
        Bytes((self.memory.total().0 as f64 * MEMORY_ERROR) as u64)
    }

    /// Whether the peak is so near the usable memory, on either side, that [`Estimate::fits`] may well be wrong.
    pub fn is_within_error(&self) -> bool {
        self.memory.total().0.abs_diff(self.usable_memory.0) < self.memory_error().0
    }
}
