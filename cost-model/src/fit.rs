//! Fitting constants to measurements.
//!
//! The fit is Levenberg-Marquardt on the logarithms of the constants. Errors are logarithms of
//! ratios under a robust loss, so that a stray run does little harm, and each constant is tied to
//! its starting value as firmly as programs are alike in it, so that a few runs move only what
//! they can show.

use libm::{exp, log};

/// What is known of a constant before any measurement.
pub(crate) struct Prior {
    pub min: f64,
    pub textbook: f64,
    pub max: f64,
    /// The standard deviation of its logarithm between programs.
    pub spread: f64,
    pub meaning: &'static str,
}

/// Solves `matrix × x = right` for a symmetric positive definite matrix.
fn solve<const N: usize>(mut matrix: [[f64; N]; N], mut right: [f64; N]) -> [f64; N] {
    for pivot in 0..N {
        let (pivot_row, pivot_right) = (matrix[pivot], right[pivot]);
        for row in (0..N).filter(|&row| row != pivot) {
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

/// `N` constants to fit to runs, each of which has `K` kinds of measurement.
pub(crate) struct Fit<'a, Run, const N: usize, const K: usize> {
    pub start: [f64; N],
    pub priors: [Prior; N],
    pub free: [bool; N],
    pub runs: &'a [Run],
    pub weight: &'a dyn Fn(&Run) -> f64,
    /// A run's errors under some constants, in units of their noise. What was not measured is 0.
    pub residuals: &'a dyn Fn(&Run, &[f64; N]) -> [f64; K],
}

impl<Run, const N: usize, const K: usize> Fit<'_, Run, N, K> {
    /// The constants that fit best.
    pub fn solve(&self) -> [f64; N] {
        let mut values = self.start;
        let mut loss = self.loss(&values);
        let mut damping = 0.01;
        for _ in 0..100 {
            let Some((next, next_loss)) = self.step(&values, loss, &mut damping) else {
                break;
            };
            let gain = loss - next_loss;
            values = next;
            loss = next_loss;
            if gain < 1e-5 * loss {
                break;
            }
        }
        values
    }

    fn weighted(&self) -> impl Iterator<Item = (&Run, f64)> {
        self.runs.iter().map(|run| (run, (self.weight)(run)))
    }

    /// How far a constant has strayed, and how firmly it is tied.
    fn strayed(&self, values: &[f64; N], i: usize) -> (f64, f64) {
        let spread = self.priors[i].spread;
        let far = log(values[i] / self.start[i]);
        (far, 1.0 / (spread * spread))
    }

    /// The Cauchy loss of the residuals, and the squares of how far the constants have strayed.
    fn loss(&self, values: &[f64; N]) -> f64 {
        let cauchy = |residual: f64| log(1.0 + residual * residual);
        let misfit = |run: &Run| {
            (self.residuals)(run, values)
                .map(cauchy)
                .iter()
                .sum::<f64>()
        };
        let misfits: f64 = self
            .weighted()
            .map(|(run, weight)| weight * misfit(run))
            .sum();
        let strayed = (0..N).map(|i| self.strayed(values, i));
        misfits + strayed.map(|(far, tie)| tie * far * far).sum::<f64>() / 2.0
    }

    /// The loss's curvature and downhill slope.
    fn normal_equations(&self, values: &[f64; N]) -> ([[f64; N]; N], [f64; N]) {
        const NUDGE: f64 = 1e-4;
        let (mut matrix, mut right) = ([[0.0; N]; N], [0.0; N]);
        for (run, weight) in self.weighted() {
            let here = (self.residuals)(run, values);
            let nudged: [[f64; K]; N] = core::array::from_fn(|i| {
                let mut nudged = *values;
                nudged[i] *= 1.0 - NUDGE;
                if self.free[i] {
                    (self.residuals)(run, &nudged)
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
        for i in 0..N {
            let (far, tie) = self.strayed(values, i);
            matrix[i][i] += tie;
            right[i] -= tie * far;
            // A constant that presses on the end of its range sits this step out.
            let prior = &self.priors[i];
            let value = values[i];
            if (value >= prior.max && right[i] > 0.0) || (value <= prior.min && right[i] < 0.0) {
                matrix[i][i] *= 1e9;
            }
        }
        (matrix, right)
    }

    /// A step downhill, with as little damping as gives one.
    fn step(&self, values: &[f64; N], loss: f64, damping: &mut f64) -> Option<([f64; N], f64)> {
        let (matrix, right) = self.normal_equations(values);
        for _ in 0..8 {
            let mut damped = matrix;
            (0..N).for_each(|i| damped[i][i] *= 1.0 + *damping);
            let mut next = *values;
            for (i, step) in solve(damped, right).into_iter().enumerate() {
                let prior = &self.priors[i];
                let moved = next[i] * exp(step.clamp(-1.0, 1.0));
                next[i] = moved.clamp(prior.min, prior.max);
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

/// The error that so many `percent` of some logarithms of ratios stay below, as a fraction.
#[cfg(feature = "alloc")]
pub(crate) fn percentile(ratios: impl Iterator<Item = f64>, percent: usize) -> Option<f64> {
    let mut errors = alloc::vec::Vec::from_iter(ratios.map(|ratio| (exp(ratio) - 1.0).abs()));
    errors.sort_by(f64::total_cmp);
    errors.get(errors.len() * percent / 100).copied()
}
