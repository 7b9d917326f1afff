//! Fitting a profile to measured runs.
//!
//! The fit is Levenberg-Marquardt on the logarithms of the constants. Errors are logarithms of
//! ratios under a robust loss, so that a stray run does little harm, and each constant is tied to
//! its starting value as firmly as frameworks are alike in it, so that a few runs move only what
//! they can show.

use libm::{exp, log, sqrt};
use shardwright_topology::{Bytes, Seconds};

use crate::profile::constants::CONSTANTS;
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

type Vector = [f64; CONSTANTS];

/// Solves `matrix × x = right` for a symmetric positive definite matrix.
fn solve(mut matrix: [Vector; CONSTANTS], mut right: Vector) -> Vector {
    for pivot in 0..CONSTANTS {
        let (pivot_row, pivot_right) = (matrix[pivot], right[pivot]);
        for row in (0..CONSTANTS).filter(|&row| row != pivot) {
            let factor = matrix[row][pivot] / pivot_row[pivot];
            matrix[row]
                .iter_mut()
                .zip(pivot_row)
                .for_each(|(cell, above)| *cell -= factor * above);
            right[row] -= factor * pivot_right;
        }
    }
    core::array::from_fn(|i| right[i] / matrix[i][i])
}

struct Fit<'a> {
    start: &'a Profile,
    runs: &'a [Run],
    /// By framework: one with many runs counts for more than one with few, but not in proportion.
    weights: [f64; Framework::ALL.len()],
    free: [bool; CONSTANTS],
}

impl Fit<'_> {
    fn weighted(&self) -> impl Iterator<Item = (&Run, f64)> {
        let weight = |run: &Run| self.weights[run.planner.profile().framework() as usize];
        self.runs.iter().map(move |run| (run, weight(run)))
    }

    /// How far a constant has strayed, and how firmly it is tied.
    fn strayed(&self, profile: &Profile, i: usize) -> (f64, f64) {
        let spread = Constant::ALL[i].prior().spread;
        let far = log(profile.values[i] / self.start.values[i]);
        (far, 1.0 / (spread * spread))
    }

    /// The Cauchy loss of the residuals, and the squares of how far the constants have strayed.
    fn loss(&self, profile: &Profile) -> f64 {
        let cauchy = |residual: f64| log(1.0 + residual * residual);
        let misfit = |run: &Run| run.residuals(profile).map(cauchy).iter().sum::<f64>();
        let misfits: f64 = self
            .weighted()
            .map(|(run, weight)| weight * misfit(run))
            .sum();
        let strayed = (0..CONSTANTS).map(|i| self.strayed(profile, i));
        misfits + strayed.map(|(far, tie)| tie * far * far).sum::<f64>() / 2.0
    }

    /// The loss's curvature and downhill slope.
    fn normal_equations(&self, profile: &Profile) -> ([Vector; CONSTANTS], Vector) {
        const NUDGE: f64 = 1e-4;
        let (mut matrix, mut right) = ([[0.0; CONSTANTS]; CONSTANTS], [0.0; CONSTANTS]);
        for (run, weight) in self.weighted() {
            let here = run.residuals(profile);
            let nudged: [[f64; 3]; CONSTANTS] = core::array::from_fn(|i| {
                let mut nudged = *profile;
                nudged.values[i] *= 1.0 - NUDGE;
                if self.free[i] {
                    run.residuals(&nudged)
                } else {
                    here
                }
            });
            for (kind, residual) in here.into_iter().enumerate() {
                let slopes = nudged.map(|there| (residual - there[kind]) / NUDGE);
                let weight = 2.0 * weight / (1.0 + residual * residual);
                for (i, slope) in slopes.into_iter().enumerate() {
                    right[i] -= weight * slope * residual;
                    matrix[i]
                        .iter_mut()
                        .zip(slopes)
                        .for_each(|(cell, other)| *cell += weight * slope * other);
                }
            }
        }
        for i in 0..CONSTANTS {
            let (far, tie) = self.strayed(profile, i);
            matrix[i][i] += tie;
            right[i] -= tie * far;
            // A constant that presses on the end of its range sits this step out.
            let prior = Constant::ALL[i].prior();
            let value = profile.values[i];
            if (value >= prior.max && right[i] > 0.0) || (value <= prior.min && right[i] < 0.0) {
                matrix[i][i] *= 1e9;
            }
        }
        (matrix, right)
    }

    /// A step downhill, with as little damping as gives one.
    fn step(&self, profile: &Profile, loss: f64, damping: &mut f64) -> Option<(Profile, f64)> {
        let (matrix, right) = self.normal_equations(profile);
        for _ in 0..8 {
            let mut damped = matrix;
            (0..CONSTANTS).for_each(|i| damped[i][i] *= 1.0 + *damping);
            let mut next = *profile;
            for (i, step) in solve(damped, right).into_iter().enumerate() {
                let prior = Constant::ALL[i].prior();
                let moved = next.values[i] * exp(step.clamp(-1.0, 1.0));
                next.values[i] = moved.clamp(prior.min, prior.max);
            }
            let next_loss = self.loss(&next);
            if next_loss < loss {
                *damping /= 4.0;
                return Some((next, next_loss));
            }
            *damping = (*damping * 8.0).max(0.01);
        }
        None
    }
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
        let weights = counts.map(|count| 1.0 / sqrt(1.0 + count / 30.0));
        let fit = Fit {
            start: self,
            runs,
            weights,
            free: core::array::from_fn(|i| !held.contains(&Constant::ALL[i])),
        };
        let mut profile = *self;
        let mut loss = fit.loss(self);
        let mut damping = 0.01;
        for _ in 0..100 {
            let Some((next, next_loss)) = fit.step(&profile, loss, &mut damping) else {
                break;
            };
            let gain = loss - next_loss;
            profile = next;
            loss = next_loss;
            if gain < 1e-5 * loss {
                break;
            }
        }
        profile
    }

    /// How well this profile predicts some runs.
    #[cfg(feature = "alloc")]
    pub fn accuracy(&self, runs: &[Run]) -> Accuracy {
        use alloc::vec::Vec;

        let ratios: Vec<_> = runs.iter().map(|run| run.ratios(self)).collect();
        let percentile = |measure: fn(&[Option<f64>; 3]) -> Option<f64>, percent: usize| {
            let mut errors = Vec::from_iter(
                ratios
                    .iter()
                    .filter_map(measure)
                    .map(|ratio| (exp(ratio) - 1.0).abs()),
            );
            errors.sort_by(f64::total_cmp);
            errors.get(errors.len() * percent / 100).copied()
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
