//! `serving`: its subcommands, and their reports for people.

mod calibrate;
mod estimate;
mod page;
pub mod plan;
mod words;

use clap::Subcommand;
use shardwright_commands::{
    ServingCalibrateRequest, ServingEstimateRequest, serving_calibrate, serving_estimate,
};

use crate::output::{Answer, Output};
use crate::terminal::Terminal;

#[derive(Subcommand)]
pub enum ServingCommand {
    /// Find the deployments that serve the most within limits on latency
    Plan(Box<plan::ServingPlanWithPage>),
    /// Predict the memory, latency and throughput of one deployment, or of a table of runs
    Estimate(Box<ServingEstimateRequest>),
    /// Fit a profile to measured serving runs
    Calibrate(ServingCalibrateRequest),
}

impl ServingCommand {
    pub fn run(&self, out: &mut Output) -> anyhow::Result<Answer> {
        Ok(match self {
            Self::Plan(request) => plan::show(request, &request.run(&Terminal)?, out)?,
            Self::Estimate(request) => estimate::show(&serving_estimate(request, &Terminal)?, out)?,
            Self::Calibrate(request) => {
                calibrate::show(request, &serving_calibrate(request, &Terminal)?, out)?
            }
        })
    }
}
