//! From a layout to the meshes of `shardwright-comm-groups`.

#![allow(clippy::result_large_err, reason = "the error holds its names inline")]

use shardwright_comm_groups::{AxisOrder, LayoutError, Meshes, Parallelism};

use crate::{Estimate, Layout, Planner};

impl From<Layout> for Parallelism {
    fn from(layout: Layout) -> Self {
        Self {
            tp: layout.tp,
            cp: layout.cp,
            pp: layout.pp,
            ep: layout.ep,
            etp: layout.etp,
        }
    }
}

/// The other choices are the default ones.
impl From<Parallelism> for Layout {
    fn from(degrees: Parallelism) -> Self {
        Self {
            tp: degrees.tp,
            cp: degrees.cp,
            pp: degrees.pp,
            ep: degrees.ep,
            etp: degrees.etp,
            ..Self::default()
        }
    }
}

impl Layout {
    /// Its dense and expert meshes over `devices` ranks, with its shard group.
    ///
    /// # Errors
    /// If a degree is 0, or does not divide the ranks that it splits.
    pub fn meshes(&self, devices: u32) -> Result<Meshes, LayoutError> {
        let meshes = Meshes::new(devices, (*self).into(), AxisOrder::default())?;
        self.shard_group
            .map_or(Ok(meshes), |shards| meshes.with_shard_group(shards))
    }

    /// A dense model ignores `etp`, so in a sound layout only that may fail to divide the devices.
    fn meshes_of_sound(&self, devices: u32) -> Result<Meshes, LayoutError> {
        self.meshes(devices).or_else(|error| match self.ep {
            1 => Self { etp: None, ..*self }.meshes(devices),
            _ => Err(error),
        })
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
    /// Never for an estimate as a [`Planner`] made it.
    pub fn meshes(&self) -> Result<Meshes, LayoutError> {
        let Layout { tp, cp, pp, .. } = self.layout;
        let devices = [tp, cp, pp].into_iter().try_fold(self.dp, u32::checked_mul);
        self.layout
            .meshes_of_sound(devices.ok_or(LayoutError::TooManyRanks)?)
    }
}

impl Planner {
    /// The meshes of a layout that [`Planner::stages`] accepts, over the job's devices.
    ///
    /// # Errors
    /// As [`Layout::meshes`].
    pub fn meshes(&self, layout: &Layout) -> Result<Meshes, LayoutError> {
        layout.meshes_of_sound(self.job().devices)
    }
}
