//! One model on one cluster, ready to be asked about deployments.

use core::fmt;

use shardwright_topology::{Cluster, Device, Maker, Preset};

use super::holding::Holding;
use super::load::Loaded;
use super::memory::Room;
use super::step::StepRates;
use super::{
    Capacity, Deployment, Engine, Limits, Pace, Pool, Role, ServedModel, ServingConstant,
    ServingMemory, ServingProfile, ServingRejection, Stack, Worker, Workload,
};
use crate::Model;
use crate::counts::Rates;

/// The longest request of a deployment that has neither a limit nor a workload.
const USUAL_MODEL_LEN: u32 = 4096;

/// The presets on which the runs behind the built-in profiles were measured.
const MEASURED_CLUSTERS: &str = "a100-40g a100-80g h100-sxm h200 b200 b300 gb200 gb300 mi300x mi325x mi355x \
    rtx-pro-6000 ascend-a2 ascend-a3";

/// Estimates, checks and searches the deployments of one model on one kind of cluster.
#[derive(Clone, Copy, Debug)]
pub struct ServingPlanner {
    pub(super) served: ServedModel,
    cluster: Cluster,
    profile: Option<ServingProfile>,
    pub(super) rates: Rates,
}

/// The predicted memory and pace of one deployment.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ServingEstimate {
    /// The deployment, with the value of every limit that it left open.
    pub deployment: Deployment,
    /// The requests, if any were given.
    pub workload: Option<Workload>,
    /// What fills a device of a decode worker.
    pub memory: ServingMemory,
    /// What that worker's cache holds.
    pub capacity: Capacity,
    /// The same two for a prefill worker.
    pub prefill: Option<(ServingMemory, Capacity)>,
    /// Why the engine would not start it, for lack of memory or by a rule.
    pub rejection: Option<ServingRejection>,
    /// What clients see, if there is a workload.
    pub pace: Option<Pace>,
}

impl ServingEstimate {
    fn capacities(&self) -> impl Iterator<Item = Capacity> {
        let prefill = self.prefill.map(|(_, capacity)| capacity);
        prefill.into_iter().chain([self.capacity])
    }

    /// Whether every worker holds its weights and one request of the longest length.
    pub fn fits(&self) -> bool {
        self.spare_bytes() >= 0.0
    }

    /// What the fullest worker has left after those. It is negative if that does not fit.
    pub fn spare_bytes(&self) -> f64 {
        self.capacities()
            .map(|pool| pool.spare_bytes)
            .fold(f64::MAX, f64::min)
    }

    /// Whether [`fits`](Self::fits) is within the estimate's error, and so may be wrong either way.
    pub fn is_within_error(&self) -> bool {
        let tightest = self
            .capacities()
            .min_by(|a, b| a.spare_bytes.total_cmp(&b.spare_bytes));
        tightest.is_some_and(|pool| pool.is_within_error)
    }

    /// Whether it fits, and breaks none of the engine's rules.
    pub fn starts(&self) -> bool {
        self.rejection.is_none()
    }

    /// Output tokens a second for each device of both pools.
    pub fn tokens_per_second_per_device(&self) -> Option<f64> {
        Some(self.pace?.tokens_per_second / f64::from(self.deployment.devices()))
    }
}

/// Something about a deployment that few or none of the runs behind the built-in profiles have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ServingCaveat {
    /// The hardware is not that of a preset with measured runs.
    Cluster,
    /// The devices are Huawei's, for which most figures are floors of nightly tests.
    Ascend,
    /// It has a pipeline.
    Pipeline,
    /// Some modules have degrees of their own.
    Modules,
    /// Attention has replicas in a worker that also reads the prompts.
    MixedReplicas,
    /// Drafts are accepted at a guessed rate.
    Acceptance,
}

/// A few words that follow "little or no measurement backs the estimate for".
impl fmt::Display for ServingCaveat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cluster => "this cluster",
            Self::Ascend => "latency on Ascend",
            Self::Pipeline => "pipelines",
            Self::Modules => "modules with degrees of their own",
            Self::MixedReplicas => "data-parallel attention without a prefill pool",
            Self::Acceptance => "how many drafted tokens are accepted",
        })
    }
}

/// One pool of a deployment, with all that no load changes.
#[derive(Clone, Copy)]
pub(super) struct Priced<'a> {
    pub planner: &'a ServingPlanner,
    pub deployment: Deployment,
    pub role: Role,
    pub pool: Pool,
    profile: ServingProfile,
    pub max_num_seqs: u32,
    pub max_batched_tokens: u32,
    pub max_model_len: u32,
    pub memory_fraction: f64,
    pub holding: Holding,
    pub room: Room,
    pub rates: StepRates,
}

impl<'a> Priced<'a> {
    /// For a deployment whose numbers are in range.
    pub fn new(
        planner: &'a ServingPlanner,
        deployment: &Deployment,
        role: Role,
        workload: Option<&Workload>,
    ) -> Self {
        let pool = deployment.pool(role).unwrap_or(deployment.decode);
        let limits = deployment.limits;
        let (seqs, tokens) = deployment
            .engine
            .usual_batch(planner.cluster.device(), &pool.worker);
        let (max_num_seqs, max_batched_tokens) = match role {
            // A decode worker's limits would starve one that reads prompts.
            Role::Prefill => (seqs.min(64), tokens.max(8192)),
            Role::Decode => {
                let seqs = limits
                    .max_num_seqs
                    .unwrap_or(seqs.min(limits.max_batched_tokens.unwrap_or(seqs)));
                (seqs, limits.max_batched_tokens.unwrap_or(tokens.max(seqs)))
            }
        };
        let mut priced = Self {
            planner,
            deployment: *deployment,
            role,
            pool,
            profile: planner.profile_for(deployment.engine),
            max_num_seqs,
            max_batched_tokens,
            max_model_len: limits
                .max_model_len
                .or(workload.map(Workload::longest))
                .unwrap_or(USUAL_MODEL_LEN),
            memory_fraction: 1.0,
            holding: Holding::new(&planner.served.model, deployment, &pool.worker),
            room: Room::default(),
            rates: StepRates::default(),
        };
        priced.share_out_memory();
        priced.rates = priced.step_rates();
        priced
    }

    pub fn model(&self) -> &Model {
        &self.planner.served.model
    }

    pub fn device(&self) -> &Device {
        self.planner.cluster.device()
    }

    pub fn worker(&self) -> &Worker {
        &self.pool.worker
    }

    pub fn constant(&self, constant: ServingConstant) -> f64 {
        self.profile.get(constant)
    }
}

impl ServingPlanner {
    /// A planner that prices each engine with its built-in profile.
    pub fn new(served: ServedModel, cluster: &Cluster) -> Self {
        Self {
            served,
            cluster: *cluster,
            profile: None,
            rates: Rates::new(cluster.device()),
        }
    }

    /// The same with one profile for every engine, or with `None` the built-in ones again.
    #[must_use]
    pub fn with_profile(self, profile: Option<ServingProfile>) -> Self {
        Self { profile, ..self }
    }

    /// The model.
    pub fn served(&self) -> &ServedModel {
        &self.served
    }

    /// The cluster.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The profile that was set in place of the built-in ones.
    pub fn own_profile(&self) -> Option<&ServingProfile> {
        self.profile.as_ref()
    }

    /// The profile that an engine is priced with.
    pub fn profile_for(&self, engine: Engine) -> ServingProfile {
        self.profile
            .unwrap_or_else(|| ServingProfile::of(Stack::of(engine, self.cluster.device().maker())))
    }

    /// The memory of a deployment and, under a workload, its pace, whether or not it would start.
    ///
    /// # Errors
    /// Only if a number is out of its range, or the cluster has too few devices.
    pub fn estimate(
        &self,
        deployment: &Deployment,
        workload: Option<&Workload>,
    ) -> Result<ServingEstimate, ServingRejection> {
        self.check_ranges(deployment, workload)?;
        let decode = Priced::new(self, deployment, Role::Decode, workload);
        let prefill = deployment
            .prefill
            .map(|_| Priced::new(self, deployment, Role::Prefill, workload));
        let mut settled = *deployment;
        settled.limits = Limits {
            max_num_seqs: Some(decode.max_num_seqs),
            max_batched_tokens: Some(decode.max_batched_tokens),
            max_model_len: Some(decode.max_model_len),
            memory_fraction: match (deployment.engine, prefill) {
                // Its default differs between the two pools.
                (Engine::Sglang, Some(_)) => deployment.limits.memory_fraction,
                _ => Some(decode.memory_fraction),
            },
        };
        let mut pools = prefill.iter().chain([&decode]);
        let by_rule = pools.clone().find_map(|pool| pool.check(workload).err());
        let prefill = prefill.as_ref();
        Ok(ServingEstimate {
            deployment: settled,
            workload: workload.copied(),
            memory: decode.room.memory,
            capacity: decode.capacity(),
            prefill: prefill.map(|pool| (pool.room.memory, pool.capacity())),
            rejection: by_rule.or_else(|| pools.find_map(|pool| pool.check_memory().err())),
            pace: workload.map(|workload| {
                Loaded {
                    decode: &decode,
                    prefill,
                    workload,
                }
                .pace()
            }),
        })
    }

    /// The caveats of a deployment.
    pub fn caveats(
        &self,
        deployment: &Deployment,
    ) -> impl Iterator<Item = ServingCaveat> + Clone + use<> {
        let hardware = (self.cluster.machine(), self.cluster.device());
        let mut measured = MEASURED_CLUSTERS
            .split_whitespace()
            .filter_map(|name| Preset::named(name).ok());
        let is_measured = measured
            .any(|preset| (preset.cluster().machine(), preset.cluster().device()) == hardware);
        let worker = &deployment.decode.worker;
        let is_guessed =
            |drafts: super::Speculation| drafts.acceptance.or(drafts.tokens_per_step).is_none();
        let shares_experts = worker.dp > 1 && self.served.model.architecture().experts.is_some();
        [
            (ServingCaveat::Cluster, !is_measured),
            (
                ServingCaveat::Ascend,
                self.cluster.device().maker() == Maker::Huawei,
            ),
            (ServingCaveat::Pipeline, worker.pp > 1),
            (
                ServingCaveat::Modules,
                worker
                    .modules
                    .stated()
                    .any(|(_, degree)| degree != worker.tp),
            ),
            (
                ServingCaveat::MixedReplicas,
                shares_experts && deployment.prefill.is_none(),
            ),
            (
                ServingCaveat::Acceptance,
                deployment.speculation.is_some_and(is_guessed),
            ),
        ]
        .into_iter()
        .filter_map(|(caveat, applies)| applies.then_some(caveat))
    }
}
