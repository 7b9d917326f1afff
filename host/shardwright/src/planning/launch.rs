//! A trainer's flags, as text and as JSON.

use serde_json::{Value, json};
use shardwright_cost_model::Launch;

use super::report::{duration, estimate_json};

pub fn heading(launch: &Launch) -> String {
    let release = launch.trainer.release();
    match (&launch.obstacle, &launch.estimate) {
        (None, _) => format!("Flags for {release}:"),
        (Some(obstacle), None) => {
            format!("No flags for {release}: {obstacle}, and no other layout suits it.")
        }
        (Some(obstacle), Some(other)) => {
            let step = duration(other.time.total());
            format!(
                "Flags for {release}. As {obstacle},\nthese are for {} ({step}):",
                other.layout
            )
        }
    }
}

/// The environment, and then the flags.
pub fn lines(launch: &Launch) -> Vec<String> {
    [launch.shell_exports(), launch.shell_lines()].concat()
}

pub fn json(launch: &Launch) -> Value {
    json!({
        "release": launch.trainer.release(),
        "obstacle": launch.obstacle.map(|obstacle| obstacle.to_string()),
        "layout": launch.estimate.map(|estimate| estimate_json(&launch.planner, &estimate)),
        "arguments": launch.arguments(),
        "environment": launch.environment.iter().copied().collect::<Value>(),
    })
}
