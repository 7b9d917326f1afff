//! `serving estimate`: one deployment, or a table of runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use serde_json::Value;
use shardwright_config_io::keys::{DeploymentKeys, WorkloadKeys};
use shardwright_config_io::{ServingRow, options, read_serving_runs};
use shardwright_cost_model::serving::{Role, ServingEstimate, ServingRun, WorkerLaunch};

use super::figures::{launch_keys, launches};
use super::setup::warn_of_length;
use crate::request::excludes;
use crate::{
    Caller, Error, Input, ServingFigures, ServingOptions, ServingSetup, Severity, path_keyword,
};

options! {
    /// What [`serving_estimate`] is asked.
    pub struct ServingEstimateRequest {
        /// A Hugging Face config.json, or a folder that holds one
        #[arg(value_name = "MODEL")]
        pub model: Option<Input>,
        /// Estimate every row of a table of serving runs (JSON lines or CSV)
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE")]
        pub runs: Option<PathBuf>,
        /// A deployment that `serving plan --output` saved; a workload's flags amend its own
        #[serde(rename = "layout")]
        #[arg(long = "layout", value_name = "FILE")]
        pub saved: Option<Input>,
        /// Save the deployment, for the --layout of other commands
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, short, value_name = "FILE")]
        pub output: Option<PathBuf>,
        #[flatten = "..options"]
        pub options: ServingOptions,
    }
}

/// What [`serving_estimate`] answers.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a command makes only one")]
pub enum ServingEstimateReport {
    /// One deployment, with the launch of each of its pools if it would start. It serialises as its
    /// [`ServingFigures`], and those.
    Deployment(ServingSetup, ServingEstimate, Vec<(Role, WorkerLaunch)>),
    /// A table of runs. It serialises as a list.
    Runs(Vec<ServingRunReport>),
}

/// One row of a table of serving runs. A bad row spoils no other.
#[derive(Debug)]
#[non_exhaustive]
pub struct ServingRunReport {
    /// Its `id`, or else its position from 1.
    pub id: Value,
    /// The run with its estimate, or why it has none.
    pub answer: Result<(ServingRun, ServingFigures), Error>,
    /// What had to be assumed.
    pub warnings: Vec<String>,
}

impl ServingEstimateReport {
    /// Checks that something was estimated.
    ///
    /// # Errors
    /// If every row of a table is bad, with the first one's cause.
    pub fn check(&self) -> Result<(), Error> {
        if let Self::Runs(rows) = self
            && let Some(Err(first)) = rows.first().map(|row| &row.answer)
        {
            ensure!(
                rows.iter().any(|row| row.answer.is_ok()),
                "no row could be estimated: {first}"
            );
        }
        Ok(())
    }
}

impl Serialize for ServingEstimateReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Keys {
            #[serde(flatten)]
            figures: ServingFigures,
            unmeasured: Vec<String>,
            launch: Value,
        }
        match self {
            Self::Deployment(setup, estimate, launches) => {
                let keys = Keys {
                    figures: ServingFigures::new(setup, estimate),
                    unmeasured: setup.unmeasured(&estimate.deployment),
                    launch: launch_keys(launches),
                };
                keys.serialize(serializer)
            }
            Self::Runs(rows) => rows.serialize(serializer),
        }
    }
}

impl Serialize for ServingRunReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Keys<'a> {
            id: &'a Value,
            #[serde(flatten)]
            figures: Option<&'a ServingFigures>,
            #[serde(skip_serializing_if = "Option::is_none")]
            error: Option<String>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            warnings: &'a Vec<String>,
        }
        let keys = Keys {
            id: &self.id,
            figures: self.answer.as_ref().ok().map(|(_, figures)| figures),
            error: self.answer.as_ref().err().map(Error::to_string),
            warnings: &self.warnings,
        };
        keys.serialize(serializer)
    }
}

/// Predicts the memory, latency and throughput of one deployment, or of each row of a table of runs.
///
/// # Errors
/// If a file cannot be read or written, or the options contradict each other.
pub fn serving_estimate(
    request: &ServingEstimateRequest,
    caller: &dyn Caller,
) -> Result<ServingEstimateReport, Error> {
    let (setup, estimate) = match (&request.runs, &request.saved) {
        (Some(path), _) => return request.table(path, caller),
        (None, Some(saved)) => request.of_saved(saved)?,
        (None, None) => request.of_flags(caller)?,
    };
    if let Some(path) = &request.output {
        setup.write(path, &setup.saved(&estimate)?.to_json(), caller)?;
    }
    let launches = match estimate.starts() {
        true => launches(&setup.planner, &estimate)?,
        false => Vec::new(),
    };
    Ok(ServingEstimateReport::Deployment(setup, estimate, launches))
}

/// Reads a table, and gives each distinct warning once, however many rows raise it.
pub(super) fn read_rows(path: &Path, caller: &dyn Caller) -> Result<Vec<ServingRow>, Error> {
    let rows = read_serving_runs(path)?;
    for warning in BTreeSet::from_iter(rows.iter().flat_map(|row| &row.warnings)) {
        caller.say(Severity::Warning, warning);
    }
    Ok(rows)
}

impl ServingEstimateRequest {
    fn states_deployment(&self) -> [(&'static str, bool); 3] {
        [
            ("a model", self.model.is_some()),
            ("--cluster", self.options.cluster.is_some()),
            (
                "a deployment's flags",
                self.options.deployment != DeploymentKeys::default(),
            ),
        ]
    }

    fn table(&self, path: &Path, caller: &dyn Caller) -> Result<ServingEstimateReport, Error> {
        let others = [
            ("--layout", self.saved.is_some()),
            ("--output", self.output.is_some()),
            (
                "a workload's flags",
                self.options.workload != WorkloadKeys::default(),
            ),
        ];
        excludes(
            ("--runs", true),
            &[self.states_deployment(), others].concat(),
        )?;
        let profile = self.options.load_profile()?.map(|own| own.profile);
        let report = |row: ServingRow| ServingRunReport {
            answer: row.run.map_err(Error::from).and_then(|run| {
                let estimate = run
                    .planner
                    .with_profile(profile)
                    .estimate(&run.deployment, run.workload.as_ref())?;
                Ok((run, ServingFigures::named(row.names, &estimate)))
            }),
            id: row.id,
            warnings: row.warnings,
        };
        Ok(ServingEstimateReport::Runs(
            read_rows(path, caller)?.into_iter().map(report).collect(),
        ))
    }

    fn of_flags(&self, caller: &dyn Caller) -> Result<(ServingSetup, ServingEstimate), Error> {
        let model = self
            .model
            .as_ref()
            .ok_or(Error::Missing("a model, --layout or --runs"))?;
        let (setup, config, stack) = self.options.load(model, caller)?;
        let keys = &self.options.deployment;
        let (engine, weights) = keys
            .usual(&config, &setup.cluster)
            .map_err(Error::Invalid)?;
        let engine = stack.and_then(|stack| stack.engine()).unwrap_or(engine);
        let deployment = keys.deployment(engine, weights).map_err(Error::Invalid)?;
        let workload = self.options.workload.workload().map_err(Error::Invalid)?;
        let estimate = setup.planner.estimate(&deployment, workload.as_ref())?;
        warn_of_length(&config, &estimate.deployment, caller);
        Ok((setup, estimate))
    }

    fn of_saved(&self, input: &Input) -> Result<(ServingSetup, ServingEstimate), Error> {
        excludes(("--layout", true), &self.states_deployment())?;
        let saved = input.deployment()?;
        let planner = match self.options.load_profile()? {
            Some(own) => saved.planner().with_profile(Some(own.profile)),
            None => *saved.planner(),
        };
        let (given, own) = (
            &self.options.workload,
            saved.workload().map(WorkloadKeys::of).unwrap_or_default(),
        );
        let keys = WorkloadKeys {
            load: given.load.or(own.load),
            input_len: given.input_len.or(own.input_len),
            output_len: given.output_len.or(own.output_len),
            concurrency: given.concurrency.or(own.concurrency),
            lengths_vary: given.lengths_vary.or(own.lengths_vary),
            requests: given.requests.or(own.requests),
            request_rate: given.request_rate.or(own.request_rate),
        };
        let estimate = planner.estimate(
            saved.deployment(),
            keys.workload().map_err(Error::Invalid)?.as_ref(),
        )?;
        let inputs = [
            input.path().map(Path::to_owned),
            self.options.profile.clone(),
        ];
        let setup = ServingSetup {
            planner,
            model_name: saved.model_name().to_owned(),
            model_path: saved.model_name().to_owned(),
            cluster: saved.cluster().clone(),
            engine_version: None,
            inputs: inputs.into_iter().flatten().collect(),
        };
        Ok((setup, estimate))
    }
}
