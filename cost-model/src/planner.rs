//! One model, cluster, job and profile, ready to be asked about layouts.

use shardwright_topology::{Bytes, Cluster, Flops, Seconds};

use crate::estimate::compute::Rates;
use crate::estimate::contents::Blocks;
use crate::estimate::counts::Counts;
use crate::estimate::split::Split;
use crate::{
    Constant, Determinism, Estimate, Framework, Job, JobError, Layout, MemoryUse, Model, Precision,
    Profile, Rejection, Stages, StepTime,
};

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
        if let Some(present) = cluster.devices().filter(|&present| present < job.devices) {
            return Err(JobError::TooFewDevices {
                needed: job.devices,
                present,
            });
        }
        cluster
            .machine()
            .levels()
            .top_level(job.devices)
            .map_err(JobError::Levels)?;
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
        Bytes(
            (self.cluster.device().memory().0 as f64 * self.profile.get(Constant::UsableMemory))
                as u64,
        )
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

    /// The time and memory of a layout, whether or not it fits or would start.
    ///
    /// # Errors
    /// Only if the layout has no meaning: a count is 0, or the degrees do not divide the devices,
    /// the batch or the experts. [`Planner::check`] is stricter.
    pub fn estimate(&self, layout: &Layout) -> Result<Estimate, Rejection> {
        let split = Split::new(self, layout)?;
        let blocks = Blocks::new(&split);
        Ok(self.with_time(&split, &blocks, split.peak_memory(&blocks)))
    }

    pub(crate) fn with_time(&self, split: &Split, blocks: &Blocks, memory: MemoryUse) -> Estimate {
        self.assemble(split, split.step_time(blocks), memory)
    }

    pub(crate) fn assemble(&self, split: &Split, time: StepTime, memory: MemoryUse) -> Estimate {
        let Seconds(ideal) = self.cluster.device().peak().time_for(self.model_flops());
        Estimate {
            layout: split.layout,
            dp: split.dp,
            micro_batches: split.micro_batches,
            mfu: ideal / f64::from(self.job.devices) / time.total().0,
            time,
            memory,
            empty_stages: split.dealing().starves(),
            usable_memory: self.usable_memory(),
        }
    }

    /// Whether the profile's framework would start a layout. Memory is not judged.
    ///
    /// # Errors
    /// The first reason why it would not.
    pub fn check(&self, layout: &Layout) -> Result<(), Rejection> {
        Split::new(self, layout)?.check()
    }

    /// The layout's own stage sizes, or else those that the profile's framework deals.
    ///
    /// # Errors
    /// As [`Planner::estimate`].
    pub fn stages(&self, layout: &Layout) -> Result<Stages<'static>, Rejection> {
        Ok(Split::new(self, layout)?.dealing())
    }

    /// The tokens that the job trains on in a second, at an estimate's pace.
    pub fn tokens_per_second(&self, estimate: &Estimate) -> f64 {
        f64::from(self.job.seq_len) * f64::from(self.job.global_batch) / estimate.time.total().0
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

    /// The peak memory of one pipeline stage, or `None` past the last. An [`Estimate`] has that of
    /// the fullest.
    ///
    /// # Errors
    /// As [`Planner::estimate`].
    pub fn stage_memory(
        &self,
        layout: &Layout,
        stage: u32,
    ) -> Result<Option<MemoryUse>, Rejection> {
        let split = Split::new(self, layout)?;
        let blocks = Blocks::new(&split);
        let found = split
            .stages()
            .find(|stages| stage < stages.index + stages.count);
        Ok(found.map(|stages| split.stage_memory(&blocks)(stage, &stages.contents)))
    }

    /// The layout with every choice stated that it leaves to the framework, but for its stage sizes.
    /// It has the same estimate.
    ///
    /// # Errors
    /// As [`Planner::estimate`].
    pub fn settled(&self, layout: &Layout) -> Result<Layout, Rejection> {
        let split = Split::new(self, layout)?;
        Ok(Layout {
            offload_modules: split.offload_modules(),
            expert_dispatcher: split.model().experts.map(|_| split.dispatcher()),
            ulysses_degree: layout.is_hybrid().then_some(split.ulysses),
            loss_chunks: Some(split.loss_chunks()),
            ..*layout
        })
    }
}
