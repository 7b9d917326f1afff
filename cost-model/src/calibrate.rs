//! Fitting a profile to measured runs.

use libm::{log, sqrt};
use shardwright_topology::{Bytes, Seconds};

use crate::fit::Fit;
use crate::{Constant, Estimate, Framework, Layout, Planner, Profile};

/// Errors up to about this size count as noise; larger ones count less and less.
const NOISE: f64 = 0.06;
/// How far on the right side of the memory limit a run must be predicted to cost nothing.
const MARGIN: f64 = 0.02;

/// One measured training run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Run {
    /// The model, cluster and job, with the profile of the framework that ran them.
    pub planner: Planner,
    /// The layout.
    pub layout: Layout,
    /// The time of a step.
    pub step_time: Option<Seconds>,
    /// The peak memory of a device.
    pub peak_memory: Option<Bytes>,
    /// Whether it ran, or ran out of memory.
    pub fitted: Option<bool>,
    /// The peak memory of a device in the first step, when Adam's moments do not yet exist.
    pub first_step_memory: Option<Bytes>,
}

impl Run {
    /// A run of which nothing is measured yet.
    pub fn unmeasured(planner: Planner, layout: Layout) -> Self {
        Self {
            planner,
            layout,
            step_time: None,
            peak_memory: None,
            fitted: None,
            first_step_memory: None,
        }
    }

    /// The logarithms of predicted over measured time and memory, and of predicted over usable
    /// memory.
    fn ratios(&self, profile: &Profile) -> [Option<f64>; 3] {
        let profile = profile.with_framework(self.planner.profile().framework());
        let Ok(estimate) = self.planner.with_profile(&profile).estimate(&self.layout) else {
            return [None; 3];
        };
        let memory = estimate.memory.total().0 as f64;
        [
            self.step_time
                .map(|measured| estimate.time.total().0 / measured.0),
            match (self.peak_memory, self.first_step_memory) {
                (Some(measured), _) => Some(memory / measured.0 as f64),
                (None, first) => {
                    first.map(|measured| self.first_step(&estimate) / measured.0 as f64)
                }
            },
            self.fitted
                .filter(|_| !estimate.empty_stages)
                .map(|_| memory / estimate.usable_memory.0 as f64),
        ]
        .map(|ratio| ratio.map(log).filter(|ratio| ratio.is_finite()))
    }

    /// The peak of the first step. Adam's moments are made only after its activations are freed, so it has
    /// one or the other.
    fn first_step(&self, estimate: &Estimate) -> f64 {
        let memory = &estimate.memory;
        let moments = self.planner.job().moment_bytes();
        let is_reused = self.layout.reuse_fp32_param;
        let master = if is_reused { 2.0 } else { 4.0 };
        let absent = memory.optimizer.0 as f64 * moments / (moments + master);
        let state = memory.weights.0 as f64 + memory.gradients.0 as f64 + memory.optimizer.0 as f64;
        (memory.total().0 as f64 - absent).max(state + memory.buffers.0 as f64)
    }

    fn residuals(&self, profile: &Profile) -> [f64; 3] {
        let [time, memory, fullness] = self.ratios(profile);
        // A run that fitted should be predicted below the limit, and any other above it.
        let sign = if self.fitted == Some(true) { 1.0 } else { -1.0 };
        let wrong_side = |fullness: f64| (MARGIN + sign * fullness).max(0.0);
        [time, memory, fullness.map(wrong_side)].map(|residual| residual.unwrap_or(0.0) / NOISE)
    }
}

/// How well a profile predicts some runs. Errors are fractions of the measured value.
#[cfg(feature = "alloc")]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Accuracy {
    /// The median error of the step time, if any was measured.
    pub time_median: Option<f64>,
    /// Its 90th percentile.
    pub time_p90: Option<f64>,
    /// The median error of the peak memory.
    pub memory_median: Option<f64>,
    /// The share of runs rightly judged to fit or not.
    pub judged_rightly: Option<f64>,
}

impl Profile {
    /// Fits this profile's constants, but for those in `held`, to measured runs. It allocates
    /// nothing.
    ///
    /// Each run is priced with the habits of its own framework. Constants on which the runs have no
    /// bearing keep their values, and runs that cannot be estimated are passed over.
    #[must_use]
    pub fn calibrate(&self, runs: &[Run], held: &[Constant]) -> Self {
        let mut counts = [0.0; Framework::ALL.len()];
        runs.iter()
            .for_each(|run| counts[run.planner.profile().framework() as usize] += 1.0);
        // A framework with many runs counts for more than one with few, but not in proportion.
        let weights = counts.map(|count| 1.0 / sqrt(1.0 + count / 30.0));
        let fit = Fit {
            start: self.values,
            priors: core::array::from_fn(|i| Constant::ALL[i].prior()),
            free: core::array::from_fn(|i| !held.contains(&Constant::ALL[i])),
            runs,
            weight: &|run| weights[run.planner.profile().framework() as usize],
            residuals: &|run, &values| run.residuals(&Self { values, ..*self }),
        };
        Self {
            values: fit.solve(),
            ..*self
        }
    }

    /// How well this profile predicts some runs.
    #[cfg(feature = "alloc")]
    pub fn accuracy(&self, runs: &[Run]) -> Accuracy {
        use alloc::vec::Vec;

        let ratios: Vec<_> = runs.iter().map(|run| run.ratios(self)).collect();
        let percentile = |measure: fn(&[Option<f64>; 3]) -> Option<f64>, percent: usize| {
            crate::fit::percentile(ratios.iter().filter_map(measure), percent)
        };
        let verdicts = runs
            .iter()
            .zip(&ratios)
            .filter_map(|(run, &[.., fullness])| Some(run.fitted? == (fullness? <= 0.0)));
        let (right, all) = verdicts.fold((0.0, 0.0), |(right, all), verdict| {
            (right + f64::from(verdict), all + 1.0)
        });
        Accuracy {
            time_median: percentile(|&[time, ..]| time, 50),
            time_p90: percentile(|&[time, ..]| time, 90),
            memory_median: percentile(|&[_, memory, _]| memory, 50),
            judged_rightly: (all > 0.0).then(|| right / all),
        }
    }
}
