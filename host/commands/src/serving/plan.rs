//! `serving plan`: the deployments that serve the most within limits on latency.

use std::path::PathBuf;

use serde::ser::{Serialize, SerializeMap, Serializer};
#[cfg(feature = "clap")]
use shardwright_config_io::keys::flags::{Switch, positive};
use shardwright_config_io::{ModelConfig, options};
use shardwright_cost_model::serving::{
    Bound, Load, Role, ServingEstimate, ServingRanking, ServingRejection, ServingSpace, Stack,
    WorkerLaunch,
};
use shardwright_topology::Seconds;

use super::figures::{launch_keys, launches};
use super::setup::warn_of_length;
use crate::request::needs;
use crate::{
    Caller, Error, Input, ServingFigures, ServingOptions, ServingSetup, Severity, Streamed,
    path_keyword,
};

options! {
    /// What [`serving_plan`] is asked.
    pub struct ServingPlanRequest {
        /// A Hugging Face config.json, or a folder that holds one
        #[arg(required = true)]
        pub model: Option<Input>,
        /// The longest time per output token, in milliseconds
        #[arg(long, value_name = "MS")]
        pub max_tpot_ms: Option<f64>,
        /// The longest time to the first token, in milliseconds
        #[arg(long, value_name = "MS")]
        pub max_ttft_ms: Option<f64>,
        /// Whether prompts have workers of their own [default: both are tried]
        #[arg(long, switch = true)]
        pub disaggregated: Option<bool>,
        /// How many deployments to show [default: 10]
        #[arg(long, value_name = "K", value_parser = positive)]
        pub top: Option<u32>,
        /// Save the best deployment, for the --layout of other commands
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, short, value_name = "FILE")]
        pub output: Option<PathBuf>,
        #[flatten = "..options"]
        pub options: ServingOptions,
    }
}

/// What [`serving_plan`] answers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServingPlanReport {
    /// The model and the cluster.
    pub setup: ServingSetup,
    /// The deployments that were open to the search.
    pub space: ServingSpace,
    /// The best that keep the limits, or else the nearest miss.
    pub found: ServingRanking,
    /// How to start a worker of each pool of the best.
    pub launches: Vec<(Role, WorkerLaunch)>,
}

/// Finds the deployments that serve the most on some devices.
///
/// # Errors
/// If a file cannot be read or written, or the pinned choices break an engine's rules. If nothing fits or keeps
/// the limits, the report says so.
pub fn serving_plan(
    request: &ServingPlanRequest,
    caller: &dyn Caller,
) -> Result<ServingPlanReport, Error> {
    let top = request.top.unwrap_or(10);
    ensure!(top > 0, "--top must be at least 1");
    let model = request.model.as_ref().ok_or(Error::Missing("a model"))?;
    let (setup, config, stack) = request.options.load(model, caller)?;
    let space = request.space(&setup, &config, stack)?;
    let found = setup
        .planner
        .plan(&space, top)
        .map_err(|rejection| match rejection {
            ServingRejection::OutOfRange { .. } => Error::Deployment(rejection),
            _ => Error::NoDeploymentStarts(rejection),
        })?;
    let best = found.deployments.first().map(|(estimate, _)| estimate);
    match (&request.output, best) {
        (Some(path), Some(best)) => setup.write(path, &setup.saved(best)?.to_json(), caller)?,
        (Some(_), None) => caller.say(
            Severity::Warning,
            "no deployment is saved, since none was found",
        ),
        (None, _) => {}
    }
    best.inspect(|best| warn_of_length(&config, &best.deployment, caller));
    Ok(ServingPlanReport {
        launches: best
            .map(|best| launches(&setup.planner, best))
            .transpose()?
            .unwrap_or_default(),
        setup,
        space,
        found,
    })
}

impl ServingPlanRequest {
    fn space(
        &self,
        setup: &ServingSetup,
        config: &ModelConfig,
        stack: Option<Stack>,
    ) -> Result<ServingSpace, Error> {
        let (keys, asked) = (&self.options.deployment, &self.options.workload);
        let devices = keys
            .devices
            .or(setup.cluster.cluster().devices())
            .ok_or(Error::Missing("--devices"))?;
        let workload = asked.workload().map_err(Error::Invalid)?;
        let workload = workload.ok_or(Error::Missing("--input-len, with --output-len,"))?;
        needs(
            ("a --load other than closed", workload.load != Load::Closed),
            ("--concurrency", asked.concurrency.is_some()),
        )?;
        needs(
            ("--engine-version", keys.engine_version.is_some()),
            ("--engine", keys.engine.is_some()),
        )?;
        let by_degrees = keys.is_disaggregated().map_err(Error::Invalid)?;
        ensure!(
            by_degrees
                .zip(self.disaggregated)
                .is_none_or(|(implied, stated)| implied == stated),
            "--disaggregated contradicts the flags for prefill workers"
        );
        let (engine, weights) = keys.usual(config, &setup.cluster).map_err(Error::Invalid)?;

        let mut space = ServingSpace::new(devices, workload.input_len, workload.output_len);
        let requests = workload.requests.or(space.workload.requests);
        space.workload = workload;
        space.workload.requests = requests;
        space.concurrency = asked.concurrency;
        space.fixed = keys.settings(engine, weights).map_err(Error::Invalid)?;
        // A profile that was fitted to one engine says nothing of the others.
        space.engine = keys.engine.or(stack.and_then(Stack::engine));
        space.disaggregated = self.disaggregated.or(by_degrees);
        space.decode.workers = keys.workers;
        space.decode.tp = keys.tp;
        space.decode.dp = keys.dp;
        space.decode.pp = keys.pp;
        space.decode.ep = keys.ep;
        space.prefill.workers = keys.prefill_workers.filter(|&workers| workers > 0);
        space.prefill.tp = keys.prefill_tp;
        space.prefill.dp = keys.prefill_dp;
        space.prefill.ep = keys.prefill_ep;
        space.max_tpot = self.max_tpot_ms.map(|ms| Seconds(ms / 1e3));
        space.max_ttft = self.max_ttft_ms.map(|ms| Seconds(ms / 1e3));
        Ok(space)
    }
}

impl Serialize for ServingPlanReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let found = &self.found;
        let figures = |(estimate, bound): &(ServingEstimate, Bound)| {
            let mut figures = ServingFigures::new(&self.setup, estimate);
            figures.bound = Some(*bound);
            figures
        };
        let best = found.deployments.first();
        let unmeasured = best.map(|(best, _)| self.setup.unmeasured(&best.deployment));
        let mut keys = serializer.serialize_map(None)?;
        keys.serialize_entry("searched", &found.searched)?;
        keys.serialize_entry(
            "deployments",
            &Streamed(found.deployments.iter().map(figures)),
        )?;
        keys.serialize_entry(
            "bound",
            &best.or(found.nearest_miss.as_ref()).map(|(_, bound)| bound),
        )?;
        keys.serialize_entry("nearest", &found.nearest_miss.as_ref().map(figures))?;
        keys.serialize_entry(
            "rejected",
            &found.too_large.map(|rejection| rejection.to_string()),
        )?;
        keys.serialize_entry("unmeasured", &unmeasured.unwrap_or_default())?;
        keys.serialize_entry("launch", &launch_keys(&self.launches))?;
        keys.end()
    }
}
