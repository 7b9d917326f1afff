//! One model, cluster, job and profile, ready to be asked about layouts.

use shardwright_topology::{Bytes, Cluster, Flops};

use crate::counts::{Counts, Rates};
use crate::{Constant, Determinism, Framework, Job, JobError, Model, Precision, Profile};

/// Estimates, checks and searches the layouts of one job.
#[derive(Clone, Copy, Debug)]
pub struct Planner {
    model: Model,
    cluster: Cluster,
    job: Job,
    profile: Profile,
    /// Whose rules a layout must meet. It is the profile's framework, except while looking for a
    /// layout that another trainer would start.
    pub(crate) rules: Framework,
    pub(crate) counts: Counts,
    pub(crate) rates: Rates,
}

impl Planner {
    /// Checks a job against its cluster.
    ///
    /// # Errors
    /// If a count is 0 or above 2^24, the cluster is too small or lacks fp8, the expert skew is
    /// below 1, or settings contradict each other.
    pub fn new(
        model: &Model,
        cluster: &Cluster,
        job: &Job,
        profile: &Profile,
    ) -> Result<Self, JobError> {
        job.check()?;
        if job.precision == Precision::Fp8 && cluster.device().peak_fp8().is_none() {
            return Err(JobError::NoFp8);
        }
        let needed = job.devices;
        if let Some(present) = cluster.devices().filter(|&present| present < needed) {
            return Err(JobError::TooFewDevices { needed, present });
        }
        let levels = cluster.machine().levels();
        levels.top_level(needed).map_err(JobError::Levels)?;
        Ok(Self {
            model: *model,
            cluster: *cluster,
            job: *job,
            profile: *profile,
            rules: profile.framework(),
            counts: Counts::new(model, job),
            rates: Rates::new(cluster.device()),
        })
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The cluster.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The job.
    pub fn job(&self) -> &Job {
        &self.job
    }

    /// The profile.
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    /// Devices in a server, or `None` for a machine of one unlimited level.
    pub(crate) fn per_server(&self) -> Option<u32> {
        self.cluster.machine().levels().per_server()
    }

    /// Whether a "server" is a whole rack, as on a GB200.
    pub(crate) fn has_racks(&self) -> bool {
        self.per_server() > Some(8)
    }

    /// The same job under another profile.
    #[must_use]
    pub fn with_profile(&self, profile: &Profile) -> Self {
        Self {
            profile: *profile,
            rules: profile.framework(),
            ..*self
        }
    }

    /// The memory that tensors can fill, after the runtime's own needs and fragmentation.
    pub fn usable_memory(&self) -> Bytes {
        let whole = self.cluster.device().memory().0 as f64;
        Bytes((whole * self.profile.get(Constant::UsableMemory)) as u64)
    }

    /// The arithmetic of one step, forward and backward, with causal attention and no
    /// recomputation.
    pub fn model_flops(&self) -> Flops {
        let shape = self.model.architecture();
        let widths = shape.latent.map_or(2 * shape.head_dim, |mla| {
            shape.head_dim + mla.rope_dim + mla.value_dim
        });
        let attention = f64::from(shape.softmax_layers())
            * f64::from(shape.heads)
            * f64::from(widths)
            * self.counts.keys_seen
            + f64::from(shape.layers) * self.counts.other_scores;
        let layers = self.counts.weight_passes / 3.0 * self.counts.layer_weights + attention;
        let head = self.counts.weight_passes / 3.0 * self.counts.output.cut as f64;
        let predicted = layers / f64::from(shape.layers) + head;
        let per_token = layers + head + f64::from(self.job.mtp_layers) * predicted;
        Flops(6.0 * per_token * f64::from(self.job.seq_len) * f64::from(self.job.global_batch))
    }

    /// The same job, with its gradients summed by the deterministic collectives, or by the vendor's.
    #[must_use]
    pub fn with_determinism(&self, determinism: Option<Determinism>) -> Self {
        self.with_job(Job {
            determinism,
            ..self.job
        })
    }

    /// For a job that differs only in what the counts do not depend on.
    pub(crate) fn with_job(&self, job: Job) -> Self {
        Self { job, ..*self }
    }
}
