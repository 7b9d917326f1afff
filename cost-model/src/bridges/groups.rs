//! From a layout to the meshes of `shardwright-comm-groups`.

use shardwright_comm_groups::{AxisOrder, LayoutError, Meshes, Parallelism};

use crate::{Estimate, Layout};

/// `etp` is always stated, so that it means the same on both sides.
impl From<Layout> for Parallelism {
    fn from(layout: Layout) -> Self {
        Self {
            tp: layout.tp,
            cp: layout.cp,
            pp: layout.pp,
            ep: layout.ep,
            etp: Some(layout.etp),
        }
    }
}

/// An `etp` that is left open becomes `tp`, and the other choices are the default ones.
impl From<Parallelism> for Layout {
    fn from(degrees: Parallelism) -> Self {
        Self {
            tp: degrees.tp,
            cp: degrees.cp,
            pp: degrees.pp,
            ep: degrees.ep,
            etp: degrees.etp.unwrap_or(degrees.tp),
            ..Self::default()
        }
    }
}

impl Layout {
    /// Its dense and expert meshes over `devices` ranks, with its shard group.
    ///
    /// # Errors
    /// If a degree is 0, or does not divide the ranks that it splits.
    #[allow(clippy::result_large_err, reason = "the error holds its names inline")]
    pub fn meshes(&self, devices: u32) -> Result<Meshes, LayoutError> {
        let meshes = Meshes::new(devices, (*self).into(), AxisOrder::default())?;
        self.shard_group
            .map_or(Ok(meshes), |shards| meshes.with_shard_group(shards))
    }
}

impl Estimate {
    /// The meshes that the estimate priced.
    ///
    /// ```
    /// use shardwright_cost_model::{Architecture, Job, Model, Planner, Profile, Space};
    /// use shardwright_topology::{Preset, Rank};
    ///
    /// let model = Model::new(Architecture::dense(32, 4096, 32, 11_008, 32_000))?;
    /// let cluster = Preset::named("ascend-a2")?.cluster();
    /// let planner = Planner::new(&model, &cluster, &Job::bf16(64, 4096, 256), &Profile::default())?;
    /// let best = planner.best(&Space::default()).ok_or("nothing fits")?;
    /// let (_, replicas) = best.meshes()?.family("dp")?.group_of(Rank(9)).ok_or("no such rank")?;
    /// assert_eq!(replicas.size(), best.dp);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Never for an estimate as a [`Planner`](crate::Planner) made it.
    #[allow(clippy::result_large_err, reason = "the error holds its names inline")]
    pub fn meshes(&self) -> Result<Meshes, LayoutError> {
        let mut layout = self.layout;
        let stage = [self.dp, layout.tp, layout.cp]
            .into_iter()
            .try_fold(1, u32::checked_mul)
            .ok_or(LayoutError::TooManyRanks)?;
        // A dense model ignores `etp`, which then need not divide anything.
        if layout.ep == 1 && !stage.is_multiple_of(layout.etp) {
            layout.etp = layout.tp;
        }
        let devices = stage.checked_mul(layout.pp);
        layout.meshes(devices.ok_or(LayoutError::TooManyRanks)?)
    }
}
