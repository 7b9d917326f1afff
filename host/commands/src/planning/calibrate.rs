//! `calibrate`: a profile from a user's own runs.

use std::path::PathBuf;

use serde::{Serialize, Serializer};
#[cfg(feature = "clap")]
use shardwright_config_io::keys::flags::one_of;
use shardwright_config_io::{options, write_profile};
use shardwright_cost_model::{Accuracy, Constant, Framework, Profile, Run};

use super::runs;
use crate::request::{check_not_input, excludes};
use crate::{Caller, Error, ProfileOptions, Severity, path_keyword};

options! {
    /// What [`calibrate`] is asked.
    pub struct CalibrateRequest {
        /// Measured runs, as JSON lines or CSV
        #[serde(deserialize_with = "path_keyword")]
        #[arg(required = true)]
        pub runs: Option<PathBuf>,
        /// The profile to write: TOML, or JSON if the name ends in .json
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, short, value_name = "PROFILE", required = true)]
        pub output: Option<PathBuf>,
        /// Constants that keep their starting values
        #[arg(long, value_name = "NAMES", value_delimiter = ',', hide_possible_values = true)]
        #[arg(value_parser = one_of(Constant::ALL, Constant::name))]
        pub hold: Vec<Constant>,
        /// Start from round figures that were fitted to nothing
        #[arg(long)]
        pub from_textbook: bool,
        #[flatten = "..start"]
        pub start: ProfileOptions,
    }
}

/// What [`calibrate`] answers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CalibrateReport {
    /// The profile that the fit started from.
    #[serde(skip)]
    pub start: Profile,
    /// The fitted profile's framework.
    pub framework: Framework,
    /// How many runs bore on it.
    pub runs: usize,
    /// The fitted profile.
    #[serde(rename = "constants", serialize_with = "constants")]
    pub fitted: Profile,
    /// How well the starting profile predicts those runs.
    pub before: Accuracy,
    /// How well the fitted one does.
    pub after: Accuracy,
}

fn constants<S: Serializer>(profile: &Profile, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(Constant::ALL.iter().map(|&name| (name, profile.get(name))))
}

fn framework_of(run: &Run) -> Framework {
    run.planner.profile().framework()
}

/// Fits a profile to measured runs, and writes it if the request names an output.
///
/// # Errors
/// If a file cannot be read or written, a row is bad, or no row has a measurement.
pub fn calibrate(
    request: &CalibrateRequest,
    caller: &dyn Caller,
) -> Result<CalibrateReport, Error> {
    excludes(
        ("--from-textbook", request.from_textbook),
        &[("--profile", request.start.profile.is_some())],
    )?;
    let path = request
        .runs
        .as_ref()
        .ok_or(Error::Missing("a table of runs"))?;
    let rows = runs::read(path, caller)?;
    if let Some(output) = &request.output {
        let named = rows.iter().flat_map(|row| &row.files);
        check_not_input(output, named.chain([path]).chain(&request.start.profile))?;
    }
    let mut runs = rows
        .into_iter()
        .map(|row| row.run)
        .collect::<Result<Vec<_>, _>>()?;
    let shared = runs
        .iter()
        .map(framework_of)
        .reduce(|a, b| if a == b { a } else { Framework::Generic });
    let mut start = request
        .start
        .load()?
        .or(shared.map(Profile::of))
        .unwrap_or_default();
    let framework = start.framework();
    if framework != Framework::Generic {
        let all = runs.len();
        runs.retain(|run| [framework, Framework::Generic].contains(&framework_of(run)));
        runs.iter_mut()
            .for_each(|run| run.planner = run.planner.with_profile(&start));
        if let others @ 1.. = all - runs.len() {
            let warning = format!("leaving out {others} runs of frameworks other than {framework}");
            caller.say(Severity::Warning, warning);
        }
    }
    let is_measured = runs
        .iter()
        .any(|run| run.step_time.is_some() || run.peak_memory.is_some());
    ensure!(
        is_measured,
        "{} has no run with a step_seconds or a peak_memory_gib to fit",
        path.display()
    );
    if request.from_textbook {
        start = Profile::textbook().with_framework(framework);
    }

    let fitted = start.calibrate(&runs, &request.hold);
    if let Some(output) = &request.output {
        caller.check_not_stopped()?;
        write_profile(output, &fitted)?;
    }
    Ok(CalibrateReport {
        start,
        framework,
        runs: runs.len(),
        fitted,
        before: start.accuracy(&runs),
        after: fitted.accuracy(&runs),
    })
}
