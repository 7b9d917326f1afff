//! Saying where no published run backs an estimate.

use shardwright_cost_model::{ContextExchange, Estimate, Offload, PipelineSchedule, Zero};

use super::job_args::Setup;
use crate::output::printable;

/// The presets on which the runs behind the built-in profiles were measured.
const MEASURED_CLUSTERS: [&str; 7] = [
    "a100-40g",
    "a100-80g",
    "h100-sxm",
    "h100-96g-500w",
    "h200",
    "b200",
    "ascend-a2",
];

/// The features of these layouts that few or none of those runs have.
pub fn unmeasured(setup: &Setup, layouts: &[Estimate]) -> Vec<String> {
    let (planner, preset) = (&setup.planner, setup.cluster.preset());
    let measured = preset.is_some_and(|preset| {
        let (own, given) = (preset.cluster(), planner.cluster());
        MEASURED_CLUSTERS.contains(&preset.name())
            && (own.machine(), own.device()) == (given.machine(), given.device())
    });
    let cluster = format!("the cluster {}", printable(setup.cluster.name()));
    let any = |has: fn(&Estimate) -> bool| layouts.iter().any(has);
    let features = [
        (!measured, cluster.as_str()),
        (
            planner.model().architecture().experts.is_some(),
            "mixtures of experts",
        ),
        (planner.job().devices > 8192, "more than 8,192 devices"),
        (
            planner.job().determinism.is_some(),
            "deterministic collectives",
        ),
        (any(|e| e.layout.zero == Zero::Gradients), "ZeRO-2"),
        (any(|e| e.layout.shard_group.is_some()), "HSDP"),
        (
            any(|e| e.layout.cp > 1 && e.layout.cp_exchange == ContextExchange::Hybrid),
            "hybrid context parallelism",
        ),
        (
            any(|e| e.layout.pp > 1 && e.layout.schedule == PipelineSchedule::GPipe),
            "GPipe",
        ),
        (any(|e| e.layout.offload != Offload::None), "offloading"),
    ];
    features
        .into_iter()
        .filter(|feature| feature.0)
        .map(|feature| feature.1.to_owned())
        .collect()
}

pub fn line(unmeasured: &[String]) -> Option<String> {
    (!unmeasured.is_empty()).then(|| {
        format!(
            "Little or no measurement backs these estimates for: {}.",
            unmeasured.join(", ")
        )
    })
}
