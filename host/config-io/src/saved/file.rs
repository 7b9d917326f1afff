//! The JSON form of a saved layout. Its keys are those of a table of runs, wherever that has one.

use serde_json::{Value, json};
use shardwright_cost_model::{Determinism, Job, Layout, Model, Planner, Profile, Zero};

use super::SavedLayout;
use crate::input::{Fields, parse_json, unknown_name};
use crate::{ClusterConfig, Error, choices, framework_named, profile};

const FORMAT: &str = "shardwright-layout";
const VERSION: u32 = 1;

impl SavedLayout {
    /// The text of its file.
    pub fn to_json(&self) -> String {
        let (layout, job, profile) = (self.layout(), self.planner.job(), self.planner.profile());
        let profile = if *profile == Profile::of(profile.framework()) {
            json!(profile.framework())
        } else {
            profile::to_value(profile)
        };
        let mut choices = choices::layout_keys(layout, self.estimate.dp);
        choices.insert("stage_layers".to_owned(), json!(self.stage_layers));
        let mut settings = json!({
            "devices": job.devices,
            "seq_len": job.seq_len,
            "global_batch": job.global_batch,
            "precision": job.precision,
            "flash_attention": job.flash_attention,
            "comm_overlap": job.overlap,
            "expert_skew": job.expert_skew,
            "determinism": job.determinism,
        });
        for (key, value) in choices::training_keys(job) {
            settings[key] = value;
        }
        let file = json!({
            "format": FORMAT,
            "version": VERSION,
            "layout": choices,
            "job": settings,
            "cluster": self.cluster.to_value(),
            "profile": profile,
            "model": {"name": self.model_name, "architecture": self.planner.model()},
        });
        format!("{file:#}\n")
    }

    /// Reads the text of a layout file. Errors name `place`.
    ///
    /// # Errors
    /// If the version or a key is unknown, or the layout does not suit its own model and job.
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        let value = parse_json(text, place)?;
        let file = Fields::new(&value, place)?;
        if file.get("format").and_then(Value::as_str) != Some(FORMAT) {
            return Err(file.error(format!(
                "this is not a saved layout, whose format is {FORMAT:?}; `shardwright plan --output FILE` writes one"
            )));
        }
        let version = file.required("version", Fields::count)?;
        if version != VERSION {
            return Err(file.error(format!(
                "this is a layout of version {version}; only version {VERSION} can be read"
            )));
        }
        file.only(&[
            "format", "version", "layout", "job", "cluster", "profile", "model",
        ])?;

        let chosen = file.required("layout", Fields::object)?;
        let layout = layout(&chosen)?;
        let job = job(&file.required("job", Fields::object)?, &layout)?;
        let cluster = match file.get("cluster") {
            Some(Value::String(name)) => {
                ClusterConfig::of_preset(name).map_err(|problem| file.error(problem))?
            }
            _ => ClusterConfig::from_fields(&file.required("cluster", Fields::object)?, place)?,
        };
        let described = file.required("model", Fields::object)?;
        described.only(&["name", "architecture"])?;
        let planner = Planner::new(
            &model(&described)?,
            cluster.cluster(),
            &job,
            &profile(&file)?,
        )
        .map_err(|error| file.error(error))?;

        let name = described.text("name")?.unwrap_or(place);
        let stage_layers = choices::counts(&chosen, "stage_layers")?;
        let saved = Self::checked(place, name, &cluster, &planner, &layout, stage_layers)?;
        match chosen.count("dp")? {
            Some(dp) if dp != saved.estimate.dp => Err(chosen.error(format!(
                "dp is {dp}, but {} devices over tp × cp × pp leave {}",
                job.devices, saved.estimate.dp
            ))),
            _ => Ok(saved),
        }
    }
}

fn layout(fields: &Fields) -> Result<Layout, Error> {
    let keys = choices::layout_keys(&Layout::default(), 1);
    fields.only(&keys.keys().map(String::as_str).collect::<Vec<_>>())?;
    let mut layout = choices::layout(fields)?;
    // A key that is left out means what leaving out its flag does, not what published runs imply.
    if fields.get("etp").is_none() {
        layout.etp = layout.tp;
    }
    if fields.get("zero").is_none() {
        layout.zero = Zero::Off;
    }
    Ok(layout)
}

fn job(fields: &Fields, layout: &Layout) -> Result<Job, Error> {
    let training = choices::training_keys(&Job::bf16(1, 1, 1));
    let sizes = [
        "devices",
        "seq_len",
        "global_batch",
        "precision",
        "flash_attention",
        "comm_overlap",
        "expert_skew",
        "determinism",
    ];
    let known = sizes.into_iter().chain(training.keys().map(String::as_str));
    fields.only(&known.collect::<Vec<_>>())?;
    let mut job = choices::job(fields, layout, None)?;
    if let Some(fields) = fields.object("determinism")? {
        fields.only(&["micro_batch_leaves", "wide"])?;
        let mut determinism = Determinism::default();
        determinism.micro_batch_leaves = fields.flag("micro_batch_leaves")?.unwrap_or(false);
        determinism.wide = fields.flag("wide")?.unwrap_or(false);
        job.determinism = Some(determinism);
    }
    Ok(job)
}

fn model(fields: &Fields) -> Result<Model, Error> {
    let architecture = fields.required("architecture", |fields, key| Ok(fields.get(key)))?;
    serde_json::from_value(architecture.clone())
        .map_err(|error| fields.error(format!("the architecture is unsound: {error}")))
}

fn profile(file: &Fields) -> Result<Profile, Error> {
    match file.get("profile") {
        None => Ok(Profile::default()),
        Some(Value::String(name)) => framework_named(name).map(Profile::of).ok_or_else(|| {
            let frameworks = shardwright_cost_model::Framework::ALL.iter();
            let known: Vec<_> = frameworks.map(|framework| framework.name()).collect();
            file.error(unknown_name("profile", name, &known))
        }),
        Some(_) => profile::from_fields(&file.required("profile", Fields::object)?),
    }
}
