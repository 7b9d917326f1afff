//! `serving calibrate`: a serving profile from a user's own runs.

use std::path::PathBuf;

use serde::ser::{Serialize, SerializeMap, Serializer};
#[cfg(feature = "clap")]
use shardwright_config_io::keys::flags::one_of;
use shardwright_config_io::{SavedServingProfile, is_serving_table, options};
use shardwright_cost_model::serving::{
    ServingAccuracy, ServingConstant, ServingProfile, ServingRun, Stack,
};

use super::estimate::read_rows;
use crate::request::{check_not_input, excludes};
use crate::{CalibrateRequest, Caller, Error, Severity, path_keyword};

options! {
    /// What [`serving_calibrate`] is asked.
    pub struct ServingCalibrateRequest {
        /// Measured serving runs, as JSON lines or CSV
        #[serde(deserialize_with = "path_keyword")]
        #[arg(required = true)]
        pub runs: Option<PathBuf>,
        /// The profile to write: TOML, or JSON if the name ends in .json
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, short, value_name = "PROFILE", required = true)]
        pub output: Option<PathBuf>,
        /// Constants that keep their starting values
        #[arg(long, value_name = "NAMES", value_delimiter = ',', hide_possible_values = true)]
        #[arg(value_parser = one_of(ServingConstant::ALL, ServingConstant::name))]
        pub hold: Vec<ServingConstant>,
        /// Start from round figures that were fitted to nothing
        #[arg(long)]
        pub from_textbook: bool,
        /// Start from this profile [default: the built-in one for the runs' engine and hardware]
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE")]
        pub profile: Option<PathBuf>,
    }
}

/// What [`serving_calibrate`] answers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServingCalibrateReport {
    /// The profile that the fit started from.
    pub start: ServingProfile,
    /// The fitted one.
    pub fitted: SavedServingProfile,
    /// How many runs bore on it.
    pub runs: usize,
    /// How well the starting profile predicts those runs.
    pub before: ServingAccuracy,
    /// How well the fitted one does.
    pub after: ServingAccuracy,
}

impl Serialize for ServingCalibrateReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut keys = serializer.serialize_map(None)?;
        keys.serialize_entry("stack", &self.fitted.stack)?;
        keys.serialize_entry("runs", &self.runs)?;
        keys.serialize_entry("constants", &self.fitted.to_keys()["constants"])?;
        keys.serialize_entry("before", &self.before)?;
        keys.serialize_entry("after", &self.after)?;
        keys.end()
    }
}

impl CalibrateRequest {
    /// The same request for [`serving_calibrate`], if its table is one of serving runs.
    ///
    /// # Errors
    /// If it also has options that only training runs can use.
    pub fn for_serving(&self) -> Result<Option<ServingCalibrateRequest>, Error> {
        if !self.runs.as_ref().is_some_and(is_serving_table) {
            return Ok(None);
        }
        let of_training = [
            ("--framework", self.start.framework.is_some()),
            ("this --hold", !self.hold.is_empty()),
        ];
        excludes(("a table of serving runs", true), &of_training)?;
        Ok(Some(ServingCalibrateRequest {
            runs: self.runs.clone(),
            output: self.output.clone(),
            hold: Vec::new(),
            from_textbook: self.from_textbook,
            profile: self.start.profile.clone(),
        }))
    }
}

fn stack_of(run: &ServingRun) -> Stack {
    Stack::of(
        run.deployment.engine,
        run.planner.cluster().device().maker(),
    )
}

/// Fits a serving profile to measured runs, and writes it if the request names an output.
///
/// # Errors
/// If a file cannot be read or written, a row is bad, or no row has a measurement.
pub fn serving_calibrate(
    request: &ServingCalibrateRequest,
    caller: &dyn Caller,
) -> Result<ServingCalibrateReport, Error> {
    excludes(
        ("--from-textbook", request.from_textbook),
        &[("--profile", request.profile.is_some())],
    )?;
    let path = request
        .runs
        .as_ref()
        .ok_or(Error::Missing("a table of runs"))?;
    let rows = read_rows(path, caller)?;
    if let Some(output) = &request.output {
        let named = rows.iter().flat_map(|row| &row.files);
        check_not_input(output, named.chain([path]).chain(&request.profile))?;
    }
    let mut runs = rows
        .into_iter()
        .map(|row| row.run)
        .collect::<Result<Vec<_>, _>>()?;
    runs.retain(ServingRun::is_measured);
    let count = |stack: &Stack| runs.iter().filter(|run| stack_of(run) == *stack).count();
    let Some(stack) = Stack::ALL
        .iter()
        .copied()
        .max_by_key(count)
        .filter(|_| !runs.is_empty())
    else {
        let measurements =
            "a load and a tpot_ms, ttft_ms or tokens_per_s_per_device, or with a kv_tokens";
        return Err(Error::Invalid(format!(
            "{} has no run with {measurements}",
            path.display()
        )));
    };
    if count(&stack) < runs.len() {
        caller.say(
            Severity::Warning,
            "the runs are of several engines or makers, and one profile is fitted to all",
        );
    }
    let start = match &request.profile {
        Some(path) => SavedServingProfile::read(path)?.profile,
        None if request.from_textbook => ServingProfile::textbook(),
        None => ServingProfile::of(stack),
    };
    let profile = start.calibrate(&runs, &request.hold);
    let fitted = SavedServingProfile { stack, profile };
    if let Some(output) = &request.output {
        caller.check_not_stopped()?;
        fitted.write(output)?;
    }
    Ok(ServingCalibrateReport {
        start,
        fitted,
        runs: runs.len(),
        before: start.accuracy(&runs),
        after: profile.accuracy(&runs),
    })
}
