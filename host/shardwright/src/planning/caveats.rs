//! Saying where no published run backs an estimate.

use shardwright_cost_model::{Caveat, Estimate};

use super::job_args::Setup;
use crate::output::printable;

/// The features of these layouts that few or no measured runs have.
pub fn unmeasured(setup: &Setup, layouts: &[Estimate]) -> Vec<String> {
    let in_words = |caveat| match caveat {
        Caveat::Cluster => format!("the cluster {}", printable(setup.cluster.name())),
        other => other.to_string(),
    };
    setup.planner.caveats(layouts).map(in_words).collect()
}

pub fn line(unmeasured: &[String]) -> Option<String> {
    (!unmeasured.is_empty()).then(|| {
        format!(
            "Little or no measurement backs these estimates for: {}.",
            unmeasured.join(", ")
        )
    })
}
