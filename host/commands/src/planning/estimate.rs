//! `estimate`: one layout, or a table of runs.

use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use shardwright_config_io::keys::{LayoutKeys, with_stage_layers};
use shardwright_config_io::options;
use shardwright_cost_model::{Estimate, Layout};

use super::runs;
use crate::request::excludes;
use crate::{
    Caller, Error, Figures, Input, JobOptions, ProfileOptions, RunReport, Setup, path_keyword,
};

options! {
    /// What [`estimate`] is asked.
    pub struct EstimateRequest {
        /// A Hugging Face config.json, or a folder that holds one
        #[arg(value_name = "MODEL")]
        pub model: Option<Input>,
        /// Estimate every row of a table of runs (JSON lines or CSV)
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE")]
        pub runs: Option<PathBuf>,
        /// A layout that `plan --output` saved, with its model and job; job flags amend that
        #[serde(rename = "layout")]
        #[arg(long = "layout", value_name = "FILE")]
        pub saved_layout: Option<Input>,
        /// Save the layout with its job, for the --layout of other commands
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, short, value_name = "FILE")]
        pub output: Option<PathBuf>,
        #[flatten = "..job"]
        pub job: JobOptions,
        #[flatten = "..layout"]
        pub layout: LayoutKeys,
        #[flatten = "..profile"]
        pub profile: ProfileOptions,
    }
}

/// What [`estimate`] answers.
#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a command makes only one")]
pub enum EstimateReport {
    /// One layout of a job. It serialises as its [`Figures`].
    Layout(Setup, Estimate),
    /// A table of runs. It serialises as a list.
    Runs(Vec<RunReport>),
}

impl EstimateReport {
    /// Checks that something was estimated.
    ///
    /// # Errors
    /// If every row of a table is bad, with the first one's cause.
    pub fn check(&self) -> Result<(), Error> {
        if let Self::Runs(rows) = self
            && let [
                RunReport {
                    answer: Err(first), ..
                },
                others @ ..,
            ] = &rows[..]
        {
            ensure!(
                others.iter().any(|row| row.answer.is_ok()),
                "no row could be estimated: {first}"
            );
        }
        Ok(())
    }
}

impl Serialize for EstimateReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Layout(setup, estimate) => {
                Figures::new(&setup.planner, estimate).serialize(serializer)
            }
            Self::Runs(rows) => rows.serialize(serializer),
        }
    }
}

/// Predicts the step time and memory of one layout, or of each row of a table of runs.
///
/// # Errors
/// If a file cannot be read or written, or the layout does not divide its job.
pub fn estimate(request: &EstimateRequest, caller: &dyn Caller) -> Result<EstimateReport, Error> {
    if let Some(path) = &request.runs {
        return request.table(path, caller);
    }
    let (setup, layout) = request.load(caller)?;
    let estimate = setup.planner.estimate(&layout).map_err(|rejection| {
        let mut unsplit = layout;
        unsplit.etp = layout.etp.or(Some(1));
        match setup.planner.estimate(&unsplit) {
            Ok(_) => Error::DefaultEtp(rejection),
            Err(_) => Error::Layout(rejection),
        }
    })?;
    if let Some(path) = &request.output {
        setup.write(path, &setup.saved(&layout)?.to_json(), caller)?;
    }
    Ok(EstimateReport::Layout(setup, estimate))
}

impl EstimateRequest {
    fn table(&self, path: &Path, caller: &dyn Caller) -> Result<EstimateReport, Error> {
        let others = [
            ("a model", self.model.is_some()),
            ("--layout", self.saved_layout.is_some()),
            ("--output", self.output.is_some()),
            ("a job's flags", self.job != JobOptions::default()),
            ("a layout's flags", self.layout != LayoutKeys::default()),
        ];
        excludes(("--runs", true), &others)?;
        let profile = self.profile.load()?;
        let rows = runs::read(path, caller)?.into_iter();
        Ok(EstimateReport::Runs(
            rows.map(|row| runs::estimate(row, profile.as_ref()))
                .collect(),
        ))
    }

    fn load(&self, caller: &dyn Caller) -> Result<(Setup, Layout), Error> {
        let Some(input) = &self.saved_layout else {
            let model = self
                .model
                .as_ref()
                .ok_or(Error::Missing("a model, --layout or --runs"))?;
            let setup = self.job.load(model, &self.profile, caller)?;
            return Ok((setup, self.layout.space()?.pinned_layout()));
        };
        excludes(
            ("--layout", true),
            &[("a layout's flags", self.layout != LayoutKeys::default())],
        )?;
        let saved = input.layout()?;
        let mut setup = self
            .job
            .load_over(&saved, self.model.as_ref(), &self.profile, caller)?;
        setup.inputs.extend(input.path().map(Path::to_owned));
        // Another profile may deal the layers in another way, so the file's sizes are stated again.
        let layout = with_stage_layers(&setup.planner, saved.layout(), saved.stage_layers())?;
        Ok((setup, layout))
    }
}
