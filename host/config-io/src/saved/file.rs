//! The JSON form of a saved layout. Its keys are those of a table of runs, wherever that has one.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwright_cost_model::{
    ContextExchange, Determinism, Model, Offload, Planner, Profile, RecomputeMode,
};

use super::SavedLayout;
use crate::input::{Fields, parse_json};
use crate::keys::{JobKeys, LayoutKeys, TrainingKeys, read_file};
use crate::{ClusterConfig, Error, SavedDeployment, profile};

const FORMAT: &str = "shardwright-layout";
const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
struct File<L, J> {
    format: String,
    version: u32,
    layout: L,
    job: J,
    /// A preset's name, or the keys of a cluster file.
    cluster: Value,
    /// A framework's name, or the keys of a profile.
    profile: Option<Value>,
    model: NamedModel,
}

#[derive(Serialize, Deserialize)]
struct NamedModel {
    name: Option<String>,
    architecture: Model,
}

#[derive(Deserialize)]
struct ReadLayout {
    dp: Option<u32>,
    #[serde(rename = "..keys")]
    keys: LayoutKeys,
}

#[derive(Deserialize)]
struct ReadJob {
    #[serde(rename = "..keys")]
    keys: JobKeys,
    determinism: Option<Determinism>,
    #[serde(rename = "..training")]
    training: TrainingKeys,
}

#[derive(Serialize)]
struct WrittenJob {
    #[serde(flatten)]
    keys: JobKeys,
    determinism: Option<Determinism>,
    #[serde(flatten)]
    training: TrainingKeys,
}

impl SavedLayout {
    /// The text of its file.
    pub fn to_json(&self) -> String {
        let job = self.planner.job();
        let file = File {
            format: FORMAT.to_owned(),
            version: VERSION,
            layout: &self.keys,
            job: WrittenJob {
                keys: JobKeys::of(job),
                determinism: job.determinism,
                training: TrainingKeys::of(job),
            },
            cluster: self.cluster.to_value(),
            profile: Some(profile::to_name_or_keys(self.planner.profile())),
            model: NamedModel {
                name: Some(self.model_name.clone()),
                architecture: *self.planner.model(),
            },
        };
        serde_json::to_string_pretty(&file).expect("every key is text") + "\n"
    }

    /// Reads the text of a layout file. Errors name `place`.
    ///
    /// # Errors
    /// If the version or a key is unknown, or the layout contradicts itself, its model or its job.
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        let value = parse_json(text, place)?;
        let top = Fields::new(&value, place)?;
        if value["format"] == SavedDeployment::FORMAT {
            return Err(top
                .error("this is a deployment for serving, where a layout for training is needed"));
        }
        if value["format"] != FORMAT {
            return Err(top.error(format!(
                "this is not a saved layout, whose format is {FORMAT:?}; `shardwright plan --output FILE` writes one"
            )));
        }
        let version = top.required("version", Fields::count)?;
        if !(1..=VERSION).contains(&version) {
            return Err(top.error(format!(
                "this is a layout of version {version}; only versions 1 to {VERSION} can be read"
            )));
        }
        let file: File<ReadLayout, ReadJob> = read_file(&value, place)?;
        let ReadLayout { dp, mut keys } = file.layout;
        if version == 1 {
            drop_overridden(&mut keys);
        }

        let job = file.job.keys.job(&file.job.training);
        let mut job = job.map_err(|problem| top.error(format!("in job, {problem}")))?;
        job.determinism = file.job.determinism;
        let cluster = ClusterConfig::from_name_or_keys(&file.cluster, place)?;
        let profile = match &file.profile {
            Some(stored) => profile::from_name_or_keys(stored, place)?,
            None => Profile::default(),
        };
        let planner = Planner::new(&file.model.architecture, cluster.cluster(), &job, &profile);
        let planner = planner.map_err(|error| top.error(error))?;
        let layout = keys.layout(&planner).map_err(|error| top.error(error))?;
        let name = file.model.name.as_deref().unwrap_or(place);
        let saved = Self::checked(place, name, &cluster, &planner, &layout)?;
        match (dp, saved.meshes.dp()) {
            (Some(dp), left) if dp != left => Err(top.error(format!(
                "dp is {dp}, but {} devices over tp × cp × pp leave {left}",
                job.devices
            ))),
            _ => Ok(saved),
        }
    }
}

/// In version 1, keys that contradict each other were no error, and one of them counted. This drops
/// the other.
fn drop_overridden(keys: &mut LayoutKeys) {
    match (keys.recompute, keys.recompute_layers) {
        (Some(RecomputeMode::Full), None) => {
            keys.recompute_modules = None;
            keys.recompute_module_layers.clear();
        }
        (Some(RecomputeMode::Selective), _) => {}
        _ => keys.recompute = None,
    }
    let offload = keys.offload.unwrap_or(Offload::None);
    if !offload.activations() || keys.offload_layers == Some(0) {
        keys.offload = offload.optimizer().then_some(Offload::Optimizer);
        keys.offload_modules = None;
        keys.offload_layers = None;
    }
    if keys.cp_exchange != Some(ContextExchange::Hybrid) {
        keys.ulysses_degree = None;
    }
}
