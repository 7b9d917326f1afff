//! `plan`, `estimate`, `calibrate` and `clusters`.

mod calibrate;
mod caveats;
mod clusters;
mod estimate;
mod job_args;
mod launch;
pub mod layout_args;
mod page;
mod plan;
mod report;
mod save;

use crate::output::{Answer, Output};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Find the fastest layouts that fit a model on a cluster
    Plan(plan::Args),
    /// Predict the step time and memory of one layout, or of a table of runs
    Estimate(estimate::Args),
    /// Fit a profile to measured runs
    Calibrate(calibrate::Args),
    /// List the built-in clusters, and where their figures come from
    Clusters,
}

impl Command {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        match self {
            Self::Plan(args) => plan::run(&args, out),
            Self::Estimate(args) => estimate::run(&args, out),
            Self::Calibrate(args) => calibrate::run(&args, out),
            Self::Clusters => clusters::run(out),
        }
    }
}
