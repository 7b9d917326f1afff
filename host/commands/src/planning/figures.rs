//! One layout's estimate, under the keys of the commands' JSON.

use serde::Serialize;
use shardwright_config_io::keys::{LayoutKeys, TrainingKeys};
use shardwright_cost_model::{Estimate, Planner, Saving, StepTime};
use shardwright_topology::Bytes;

use crate::report::as_object;

/// A layout with its estimate, as `estimate --json` prints it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Figures {
    /// Its choices, with those that it leaves to the framework filled in.
    #[serde(flatten)]
    pub layout: LayoutKeys,
    /// The job's settings that change what it computes.
    #[serde(flatten)]
    pub training: TrainingKeys,
    /// The model's parameters.
    pub parameters: u64,
    /// The time of a step.
    pub step_seconds: f64,
    /// The job's pace.
    pub tokens_per_second: f64,
    /// The peak of the fullest device.
    pub peak_memory_gib: f64,
    /// What that leaves of the usable memory.
    pub headroom_gib: f64,
    /// Whether it fits.
    pub fits: bool,
    /// Whether the peak is within the estimate's error of the limit, so that `fits` may be wrong either way.
    pub within_error: bool,
    /// The features that it needs to fit, each with the GiB that it saves.
    #[serde(serialize_with = "as_object")]
    pub fits_thanks_to: Vec<(Saving, f64)>,
    /// Why the framework would not start it.
    pub rejected: Option<String>,
    /// The model's arithmetic over what the devices' 16-bit peak could do.
    pub mfu: f64,
    /// The parts of `step_seconds`.
    pub time: StepTime,
    /// The parts of `peak_memory_gib`.
    #[serde(serialize_with = "as_object")]
    pub memory: Vec<(&'static str, f64)>,
}

impl Figures {
    /// For an estimate that `planner` made.
    pub fn new(planner: &Planner, estimate: &Estimate) -> Self {
        let layout = &estimate.layout;
        let keys = planner
            .settled(layout)
            .and_then(|settled| LayoutKeys::of(planner, &settled));
        let savings = planner.savings(layout, Bytes(0));
        Self {
            layout: LayoutKeys {
                sequence_parallel: Some(layout.sequence_parallel && layout.tp > 1),
                ..keys.unwrap_or_default()
            },
            training: TrainingKeys::of(planner.job()),
            parameters: planner.model().parameters().0,
            step_seconds: estimate.time.total().0,
            tokens_per_second: planner.tokens_per_second(estimate),
            peak_memory_gib: estimate.memory.total().gib(),
            headroom_gib: estimate.headroom_gib(),
            fits: estimate.fits(),
            within_error: estimate.is_within_error(),
            fits_thanks_to: savings.map(|(saving, size)| (saving, size.gib())).collect(),
            rejected: planner
                .check(layout)
                .err()
                .map(|rejection| rejection.to_string()),
            mfu: estimate.mfu,
            time: estimate.time,
            memory: estimate
                .memory
                .parts()
                .map(|(name, size)| (name, size.gib()))
                .collect(),
        }
    }
}
