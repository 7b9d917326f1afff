//! One deployment's estimate and its launch flags, under the keys of the commands' JSON.

use serde::Serialize;
use serde_json::{Value, json};
use shardwright_config_io::keys::{DeploymentKeys, WorkloadKeys};
use shardwright_cost_model::serving::{
    Bound, Capacity, Pace, Role, ServingEstimate, ServingMemory, ServingPlanner, WorkerLaunch,
};
use shardwright_topology::Bytes;

use crate::{Error, ServingSetup};

/// A deployment with its estimate, as `serving estimate --json` prints it. Without a workload, its times are null.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ServingFigures {
    /// The model, as it was named.
    pub model: Value,
    /// The cluster, likewise.
    pub hardware: Value,
    /// Its choices, with the engine's limits filled in.
    #[serde(flatten)]
    pub deployment: DeploymentKeys,
    /// Its requests.
    #[serde(flatten)]
    pub workload: WorkloadKeys,
    /// The mean time for each output token after the first.
    pub tpot_ms: Option<f64>,
    /// The mean time to the first token that a benchmark would report.
    pub ttft_ms: Option<f64>,
    /// The same without the benchmark's opening rush.
    pub steady_ttft_ms: Option<f64>,
    /// Output tokens a second for each device.
    pub tokens_per_s_per_device: Option<f64>,
    /// The same for all devices.
    pub tokens_per_s: Option<f64>,
    /// The requests that decode at once.
    pub running: Option<f64>,
    /// What keeps it from serving more.
    pub bound: Option<Bound>,
    /// The parts of a decode step.
    pub step_ms: Value,
    /// The memory of a decode worker.
    #[serde(flatten)]
    pub memory: MemoryFigures,
    /// That of a prefill worker.
    pub prefill_memory: Option<MemoryFigures>,
    /// Whether every worker holds its weights and one request of the longest length.
    pub fits: bool,
    /// Whether that verdict is within the estimate's error.
    pub within_error: bool,
    /// Why the engine would not start it.
    pub rejected: Option<String>,
}

/// The memory of one device, under the names that engines log.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryFigures {
    /// The weights.
    pub weights_gib: f64,
    /// The largest step's activations.
    pub activations_gib: f64,
    /// The runtime and its buffers.
    pub non_torch_gib: f64,
    /// The cache.
    pub kv_gib: f64,
    /// The tokens that it holds.
    pub kv_tokens: u64,
    /// The requests of the longest length that it holds.
    pub kv_requests: u64,
    /// What is left once it holds one of those.
    pub spare_gib: f64,
}

impl MemoryFigures {
    fn new((memory, capacity): (ServingMemory, Capacity)) -> Self {
        Self {
            weights_gib: memory.weights.gib(),
            activations_gib: memory.activations.gib(),
            non_torch_gib: memory.buffers.gib(),
            kv_gib: memory.cache.gib(),
            kv_tokens: capacity.tokens,
            kv_requests: capacity.requests,
            spare_gib: capacity.spare_bytes / Bytes::from_gib(1).0 as f64,
        }
    }
}

impl ServingFigures {
    /// `names` are those of the model, the cluster and the engine's version.
    pub(super) fn named(
        [model, hardware, version]: [Value; 3],
        estimate: &ServingEstimate,
    ) -> Self {
        let pace = estimate.pace;
        let parts = |pace: Pace| {
            Value::from_iter(pace.step.parts().map(|(name, part)| (name, part.0 * 1e3)))
        };
        let mut deployment = DeploymentKeys::of(&estimate.deployment);
        deployment.engine_version = version
            .as_str()
            .map(str::to_owned)
            .or(deployment.engine_version);
        Self {
            model,
            hardware,
            deployment,
            workload: estimate
                .workload
                .as_ref()
                .map(WorkloadKeys::of)
                .unwrap_or_default(),
            tpot_ms: pace.map(|pace| pace.tpot.0 * 1e3),
            ttft_ms: pace.map(|pace| pace.ttft.0 * 1e3),
            steady_ttft_ms: pace.map(|pace| pace.steady_ttft.0 * 1e3),
            tokens_per_s_per_device: estimate.tokens_per_second_per_device(),
            tokens_per_s: pace.map(|pace| pace.tokens_per_second),
            running: pace.map(|pace| pace.running),
            bound: pace.map(|pace| pace.bound),
            step_ms: pace.map(parts).unwrap_or_default(),
            memory: MemoryFigures::new((estimate.memory, estimate.capacity)),
            prefill_memory: estimate.prefill.map(MemoryFigures::new),
            fits: estimate.fits(),
            within_error: estimate.is_within_error(),
            rejected: estimate.rejection.map(|rejection| rejection.to_string()),
        }
    }

    /// For an estimate that the setup's planner made.
    pub fn new(setup: &ServingSetup, estimate: &ServingEstimate) -> Self {
        Self::named(
            [
                json!(setup.model_path),
                json!(setup.cluster.name()),
                json!(setup.engine_version),
            ],
            estimate,
        )
    }
}

/// How to start a worker of each pool. It is empty if the engine's flags are not known.
pub(super) fn launches(
    planner: &ServingPlanner,
    estimate: &ServingEstimate,
) -> Result<Vec<(Role, WorkerLaunch)>, Error> {
    let mut launches = Vec::new();
    for (role, _) in estimate.deployment.pools() {
        launches.extend(
            planner
                .launch(&estimate.deployment, role)?
                .map(|launch| (role, launch)),
        );
    }
    Ok(launches)
}

/// The keys of the one worker, or those of each under its role.
pub(super) fn launch_keys(launches: &[(Role, WorkerLaunch)]) -> Value {
    let keys = |launch: &WorkerLaunch| {
        json!({
            "release": launch.release,
            "command": launch.command,
            "arguments": launch.arguments(0),
            "other_hosts": Vec::from_iter((1..launch.host_flags.len()).map(|host| launch.arguments(host))),
            "environment": Value::from_iter(launch.environment.iter().copied()),
            "files": Value::from_iter(launch.file.clone()),
        })
    };
    match launches {
        [] => Value::Null,
        [(_, only)] => keys(only),
        both => both
            .iter()
            .map(|(role, launch)| (role.name(), keys(launch)))
            .collect(),
    }
}
