//! `plan`: the best layouts for a job.

use std::path::PathBuf;

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};
#[cfg(feature = "clap")]
use shardwright_config_io::input::parse_size;
use shardwright_config_io::keys::LayoutKeys;
#[cfg(feature = "clap")]
use shardwright_config_io::keys::flags::positive;
use shardwright_config_io::options;
use shardwright_cost_model::{Launch, Ranking, Space};
use shardwright_topology::Bytes;

use crate::request::excludes;
use crate::{
    Caller, Error, Figures, Input, JobOptions, ProfileOptions, Setup, Severity, Streamed,
    path_keyword,
};

options! {
    /// What [`plan`] is asked.
    pub struct PlanRequest {
        /// A Hugging Face config.json, or a folder that holds one
        #[arg(required = true)]
        pub model: Option<Input>,
        /// How many layouts to show [default: 10]
        #[arg(long, value_name = "K", value_parser = positive)]
        pub top: Option<u32>,
        /// Save the best layout with its job, for the --layout of other commands
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, short, value_name = "FILE")]
        pub output: Option<PathBuf>,
        /// Offer only layouts that leave this much usable memory free, such as 4GiB [default: the estimate's error]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        pub headroom: Option<u64>,
        /// Also try keeping activations or the optimizer in the host's memory
        #[arg(long)]
        pub allow_offload: bool,
        /// Leave out what no published recipe uses, such as ZeRO-2
        #[arg(long)]
        pub backed_only: bool,
        #[flatten = "..job"]
        pub job: JobOptions,
        #[flatten = "..layout"]
        pub layout: LayoutKeys,
        #[flatten = "..profile"]
        pub profile: ProfileOptions,
    }
}

/// What [`plan`] answers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanReport {
    /// The job.
    pub setup: Setup,
    /// The layouts that were open to the search.
    pub space: Space,
    /// The fastest that fit, or else the nearest miss.
    pub found: Ranking,
}

/// Finds the fastest layouts that fit a model on a cluster.
///
/// # Errors
/// If a file cannot be read or written, or no layout would start. If none fits, the report says so.
pub fn plan(request: &PlanRequest, caller: &dyn Caller) -> Result<PlanReport, Error> {
    let top = request.top.unwrap_or(10);
    let headroom = request.headroom.unwrap_or(0);
    ensure!(top > 0, "--top must be at least 1");
    ensure!(
        !(1..1024).contains(&headroom),
        "--headroom is {headroom} bytes; give it a unit, as in {headroom}GiB"
    );
    excludes(
        ("--allow-offload", request.allow_offload),
        &[("--offload", request.layout.offload.is_some())],
    )?;
    let model = request.model.as_ref().ok_or(Error::Missing("a model"))?;
    let setup = request.job.load(model, &request.profile, caller)?;
    let mut space = request.layout.space()?;
    space.headroom = Bytes(headroom);
    space.margin = request.headroom.is_none();
    space.backed_only = request.backed_only;
    space.offload = space.offload.filter(|_| !request.allow_offload);

    let found = setup
        .planner
        .plan(&space, top)
        .map_err(Error::NoLayoutStarts)?;
    ensure!(
        !found.layouts.is_empty() || found.nearest_miss.is_some(),
        "no layout agrees with these flags"
    );
    match (&request.output, found.layouts.first()) {
        (Some(path), Some(best)) => {
            setup.write(path, &setup.saved(&best.layout)?.to_json(), caller)?
        }
        (Some(_), None) => caller.say(Severity::Warning, "no layout is saved, since nothing fits"),
        (None, _) => {}
    }
    Ok(PlanReport {
        setup,
        space,
        found,
    })
}

impl PlanReport {
    /// The usable memory that a layout had to leave free.
    pub fn headroom(&self) -> Bytes {
        self.setup.planner.headroom(&self.space)
    }

    /// If nothing fits, by how many GiB the nearest layout misses.
    pub fn misses_by_gib(&self) -> Option<f64> {
        Some(self.headroom().gib() - self.found.nearest_miss?.headroom_gib())
    }
}

impl Serialize for PlanReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (planner, found) = (&self.setup.planner, &self.found);
        let figures = |estimate| Figures::new(planner, estimate);
        let mut keys = serializer.serialize_map(None)?;
        keys.serialize_entry("parameters", &planner.model().parameters())?;
        keys.serialize_entry("seq_len", &planner.job().seq_len)?;
        keys.serialize_entry("global_batch", &planner.job().global_batch)?;
        keys.serialize_entry("margin_gib", &self.headroom().gib())?;
        keys.serialize_entry("searched", &found.searched)?;
        keys.serialize_entry("layouts", &Streamed(found.layouts.iter().map(figures)))?;
        keys.serialize_entry("unmeasured", &self.setup.unmeasured(&found.layouts))?;
        if let Some(nearest) = &found.nearest_miss {
            keys.serialize_entry("nearest", &figures(nearest))?;
            keys.serialize_entry("misses_by_gib", &self.misses_by_gib())?;
        } else {
            keys.serialize_entry("backed", &found.backed.as_ref().map(figures))?;
            keys.serialize_entry(
                "launch",
                &Value::from_iter(found.launches.iter().map(launch_entry)),
            )?;
        }
        keys.end()
    }
}

fn launch_entry(launch: &Launch) -> (&'static str, Value) {
    let keys = json!({
        "release": launch.trainer.release(),
        "obstacle": launch.obstacle.map(|obstacle| obstacle.to_string()),
        "layout": launch.estimate.map(|estimate| Figures::new(&launch.planner, &estimate)),
        "arguments": launch.arguments(),
        "recipe": (!launch.recipe.is_empty()).then(|| launch.recipe.join("\n") + "\n"),
        "environment": Value::from_iter(launch.environment.iter().copied()),
    });
    (launch.trainer.name(), keys)
}
