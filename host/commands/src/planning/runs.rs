//! The rows of a table of runs, each with its estimate.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Serialize, Serializer};
use serde_json::Value;
use shardwright_config_io::{RunRow, read_runs};
use shardwright_cost_model::{Estimate, Profile, Run};

use crate::{Caller, Error, Figures, Severity};

/// One row of a table of runs. A bad row spoils no other.
#[derive(Debug)]
#[non_exhaustive]
pub struct RunReport {
    /// Its `id`, or else its position from 1.
    pub id: Value,
    /// The run with its estimate, or why it has none.
    pub answer: Result<(Run, Estimate), Error>,
    /// What had to be assumed.
    pub warnings: Vec<String>,
}

impl Serialize for RunReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Keys<'a> {
            id: &'a Value,
            #[serde(flatten)]
            figures: Option<Figures>,
            #[serde(skip_serializing_if = "Option::is_none")]
            error: Option<String>,
            #[serde(skip_serializing_if = "Vec::is_empty")]
            warnings: &'a Vec<String>,
        }
        let answer = self.answer.as_ref();
        let keys = Keys {
            id: &self.id,
            figures: answer
                .ok()
                .map(|(run, estimate)| Figures::new(&run.planner, estimate)),
            error: answer.err().map(Error::to_string),
            warnings: &self.warnings,
        };
        keys.serialize(serializer)
    }
}

/// Reads a table, and gives each distinct warning once, however many rows raise it.
pub(crate) fn read(path: &Path, caller: &dyn Caller) -> Result<Vec<RunRow>, Error> {
    let rows = read_runs(path)?;
    for warning in BTreeSet::from_iter(rows.iter().flat_map(|row| &row.warnings)) {
        caller.say(Severity::Warning, warning);
    }
    Ok(rows)
}

/// Prices a row under `profile`, or else under its own framework's.
pub(crate) fn estimate(row: RunRow, profile: Option<&Profile>) -> RunReport {
    let answer = row.run.map_err(Error::from).and_then(|mut run| {
        run.planner = run
            .planner
            .with_profile(profile.unwrap_or(run.planner.profile()));
        Ok((run, run.planner.estimate(&run.layout)?))
    });
    RunReport {
        id: row.id,
        answer,
        warnings: row.warnings,
    }
}
