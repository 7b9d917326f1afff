//! Fitting a serving profile to measured runs.

use libm::{exp, log};
use shardwright_topology::Seconds;

use super::{Deployment, ServingConstant, ServingPlanner, ServingProfile, Workload};
use crate::fit::Fit;

/// Errors up to about these sizes count as noise: those of TPOT, TTFT, throughput and the cache's size.
const NOISE: [f64; 4] = [0.15, 0.4, 0.2, 0.03];

/// The constants that set the speed of a step, with the power by which its time follows each.
const OF_SPEED: [(ServingConstant, f64); 12] = [
    (ServingConstant::WeightBandwidth, -1.0),
    (ServingConstant::CacheBandwidth, -1.0),
    (ServingConstant::MatmulEfficiency, -1.0),
    (ServingConstant::AttentionEfficiency, -1.0),
    (ServingConstant::LinkBandwidth, -1.0),
    (ServingConstant::ElementwiseTraffic, 1.0),
    (ServingConstant::LinkLatency, 1.0),
    (ServingConstant::LayerUs, 1.0),
    (ServingConstant::ExpertLayerUs, 1.0),
    (ServingConstant::LatentLayerUs, 1.0),
    (ServingConstant::SparseLayerUs, 1.0),
    (ServingConstant::RequestUs, 1.0),
];

/// One measured deployment.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ServingRun {
    /// The model and the cluster.
    pub planner: ServingPlanner,
    /// The deployment.
    pub deployment: Deployment,
    /// Its requests, unless only its memory is asked about.
    pub workload: Option<Workload>,
    /// The time per output token.
    pub tpot: Option<Seconds>,
    /// The mean time to the first token.
    pub ttft: Option<Seconds>,
    /// Output tokens a second for each device.
    pub tokens_per_second_per_device: Option<f64>,
    /// The tokens of the cache, as the engine logged them.
    pub cache_tokens: Option<f64>,
}

/// How well a profile predicts some runs: each the median error and its 90th percentile, as fractions of the
/// measured value, if any run has that measurement.
#[cfg(feature = "alloc")]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ServingAccuracy {
    /// Of the time per output token.
    pub tpot: Option<[f64; 2]>,
    /// Of the time to the first token.
    pub ttft: Option<[f64; 2]>,
    /// Of the throughput.
    pub throughput: Option<[f64; 2]>,
    /// Of the cache's size.
    pub cache_tokens: Option<[f64; 2]>,
}

impl ServingRun {
    /// A run of which nothing is measured yet.
    pub fn unmeasured(
        planner: ServingPlanner,
        deployment: Deployment,
        workload: Option<Workload>,
    ) -> Self {
        Self {
            planner,
            deployment,
            workload,
            tpot: None,
            ttft: None,
            tokens_per_second_per_device: None,
            cache_tokens: None,
        }
    }

    /// Whether it has a measurement that an estimate can be compared with.
    pub fn is_measured(&self) -> bool {
        let is_timed =
            self.tpot.or(self.ttft).is_some() || self.tokens_per_second_per_device.is_some();
        (is_timed && self.workload.is_some()) || self.cache_tokens.is_some()
    }

    /// The logarithms of predicted over measured, in the order of [`NOISE`].
    fn ratios(&self, profile: &ServingProfile) -> [Option<f64>; 4] {
        let planner = self.planner.with_profile(Some(*profile));
        let Ok(estimate) = planner.estimate(&self.deployment, self.workload.as_ref()) else {
            return [None; 4];
        };
        let pairs = [
            estimate
                .pace
                .map(|pace| pace.tpot.0)
                .zip(self.tpot.map(|time| time.0)),
            estimate
                .pace
                .map(|pace| pace.ttft.0)
                .zip(self.ttft.map(|time| time.0)),
            estimate
                .tokens_per_second_per_device()
                .zip(self.tokens_per_second_per_device),
            Some(estimate.capacity.tokens as f64).zip(self.cache_tokens),
        ];
        pairs.map(|pair| {
            pair.map(|(ours, measured)| log(ours / measured))
                .filter(|ratio| ratio.is_finite())
        })
    }
}

impl ServingProfile {
    /// This profile, slowed down or sped up as a whole to meet the median run. Without that, a fit would take runs
    /// that are all far off for strays.
    fn at_speed_of(mut self, runs: &[ServingRun], held: &[ServingConstant]) -> Self {
        if OF_SPEED.iter().any(|(constant, _)| held.contains(constant)) {
            return self;
        }
        let slowdown = |run: &ServingRun| {
            let [tpot, _, throughput, _] = run.ratios(&self);
            tpot.map(|ratio| -ratio).or(throughput)
        };
        // The median of its logarithm, by halving, since a sort would allocate.
        let (mut median, mut reach) = (0.0, 2.0);
        for _ in 0..10 {
            let above: f64 = runs
                .iter()
                .filter_map(slowdown)
                .map(|own| f64::signum(own - median))
                .sum();
            median += reach * above.clamp(-1.0, 1.0);
            reach /= 2.0;
        }
        if median.abs() > NOISE[0] {
            for (constant, power) in OF_SPEED {
                let (value, prior) = (&mut self.0[constant as usize], constant.prior());
                *value = (*value * exp(power * median)).clamp(prior.min, prior.max);
            }
        }
        self
    }

    /// Fits this profile's constants, but for those in `held`, to measured runs. It allocates nothing.
    ///
    /// If most runs are much slower or faster than this profile says, and no constant of speed is held, all of those
    /// first move by that factor. Otherwise constants on which the runs have no bearing keep their values.
    #[must_use]
    pub fn calibrate(&self, runs: &[ServingRun], held: &[ServingConstant]) -> Self {
        // Runs of one benchmark share their errors, so a thousand do not count as a thousand.
        let weight = 1.0 / libm::sqrt(1.0 + runs.len() as f64 / 30.0);
        let fit = Fit {
            start: self.at_speed_of(runs, held).0,
            priors: core::array::from_fn(|i| ServingConstant::ALL[i].prior()),
            free: core::array::from_fn(|i| !held.contains(&ServingConstant::ALL[i])),
            runs,
            weight: &|_| weight,
            residuals: &|run, &values| -> [f64; 4] {
                let ratios = run.ratios(&Self(values));
                core::array::from_fn(|kind| ratios[kind].unwrap_or(0.0) / NOISE[kind])
            },
        };
        Self(fit.solve())
    }

    /// How well this profile predicts some runs.
    #[cfg(feature = "alloc")]
    pub fn accuracy(&self, runs: &[ServingRun]) -> ServingAccuracy {
        let ratios = alloc::vec::Vec::from_iter(runs.iter().map(|run| run.ratios(self)));
        let errors = |kind: usize| {
            let at = |percent| {
                crate::fit::percentile(ratios.iter().filter_map(|run| run[kind]), percent)
            };
            Some([at(50)?, at(90)?])
        };
        ServingAccuracy {
            tpot: errors(0),
            ttft: errors(1),
            throughput: errors(2),
            cache_tokens: errors(3),
        }
    }
}
