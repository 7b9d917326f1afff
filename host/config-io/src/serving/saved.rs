//! A deployment with its model and cluster, as `serving plan --output` saves it.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwright_comm_groups::ServingMeshes;
use shardwright_cost_model::Model;
use shardwright_cost_model::serving::{
    Deployment, Pool, Role, ServedModel, ServingPlanner, Stack, Workload,
};

use super::SavedServingProfile;
use crate::input::{CONFIG_LIMIT, Fields, parse_json, read_text};
use crate::keys::{DeploymentKeys, WorkloadKeys, read_file};
use crate::{ClusterConfig, Error, output};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct File {
    format: String,
    version: u32,
    deployment: DeploymentKeys,
    workload: Option<WorkloadKeys>,
    /// A preset's name, or the keys of a cluster file.
    cluster: Value,
    /// The keys of a profile, if it is not a built-in one.
    profile: Option<Value>,
    model: NamedModel,
}

#[derive(Serialize, Deserialize)]
struct NamedModel {
    name: Option<String>,
    #[serde(default)]
    has_vision_tower: bool,
    #[serde(default)]
    is_quantised: bool,
    architecture: Model,
}

/// A deployment together with the model, cluster and workload that it was made for. Its file needs no other.
/// Opening one checks its arithmetic, and never whether it fits or its engine would start it.
#[derive(Clone, Debug)]
pub struct SavedDeployment {
    /// What errors call it.
    place: String,
    model_name: String,
    cluster: ClusterConfig,
    planner: ServingPlanner,
    deployment: Deployment,
    workload: Option<Workload>,
}

impl SavedDeployment {
    /// The value of its file's `format` key.
    pub const FORMAT: &str = "shardwright-deployment";

    /// A deployment of the planner's model. `model_name` is for people.
    ///
    /// # Errors
    /// If the planner is for another cluster, or a number is out of range.
    pub fn new(
        model_name: &str,
        cluster: &ClusterConfig,
        planner: &ServingPlanner,
        deployment: &Deployment,
        workload: Option<&Workload>,
    ) -> Result<Self, Error> {
        let saved = Self {
            place: "the deployment".to_owned(),
            model_name: model_name.to_owned(),
            cluster: cluster.clone(),
            planner: *planner,
            deployment: *deployment,
            workload: workload.copied(),
        };
        saved.checked()
    }

    fn checked(self) -> Result<Self, Error> {
        let (named, planned) = (self.cluster.cluster(), self.planner.cluster());
        if (named.machine(), named.device()) != (planned.machine(), planned.device()) {
            let problem = format!(
                "its planner is not for the cluster {:?}",
                self.cluster.name()
            );
            return Err(Error::invalid(&self.place, problem));
        }
        let estimate = self
            .planner
            .estimate(&self.deployment, self.workload.as_ref());
        estimate.map_err(|error| Error::invalid(&self.place, error))?;
        Ok(self)
    }

    /// Reads a deployment's file.
    ///
    /// # Errors
    /// If it cannot be read, or as [`SavedDeployment::parse`].
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::parse(&read_text(path, CONFIG_LIMIT)?, &path.display().to_string())
    }

    /// Whether some text is that of a deployment's file, sound or not.
    pub fn is_in(text: &str) -> bool {
        parse_json(text, "").is_ok_and(|value| value["format"] == Self::FORMAT)
    }

    /// Reads the text of a deployment's file. Errors name `place`.
    ///
    /// # Errors
    /// If the version or a key is unknown, or the deployment contradicts itself.
    pub fn parse(text: &str, place: &str) -> Result<Self, Error> {
        let value = parse_json(text, place)?;
        let top = Fields::new(&value, place)?;
        if value["format"] != Self::FORMAT {
            return Err(top.error(format!(
                "this is not a saved deployment, whose format is {:?}; \
                 `shardwright serving plan --output FILE` writes one",
                Self::FORMAT
            )));
        }
        let version = top.required("version", Fields::count)?;
        if version != VERSION {
            let problem = format!(
                "this is a deployment of version {version}; only version {VERSION} can be read"
            );
            return Err(top.error(problem));
        }
        let file: File = read_file(&value, place)?;
        let keys = &file.deployment;
        let (Some(engine), Some(weights)) = (keys.engine, keys.weight_dtype) else {
            return Err(top.error("in deployment, engine and weight_dtype must both be given"));
        };
        let deployment = keys.deployment(engine, weights);
        let workload = file.workload.unwrap_or_default().workload();
        let cluster = ClusterConfig::from_name_or_keys(&file.cluster, place)?;
        let in_profile = format!("{place}, in profile");
        let profile = file
            .profile
            .map(|keys| SavedServingProfile::from_keys(&keys, &in_profile))
            .transpose()?;
        let mut served = ServedModel::from(file.model.architecture);
        served.has_vision_tower = file.model.has_vision_tower;
        served.is_quantised = file.model.is_quantised;
        let saved = Self {
            place: place.to_owned(),
            model_name: file.model.name.unwrap_or_else(|| place.to_owned()),
            planner: ServingPlanner::new(served, cluster.cluster())
                .with_profile(profile.map(|own| own.profile)),
            cluster,
            deployment: deployment
                .map_err(|problem| top.error(format!("in deployment, {problem}")))?,
            workload: workload.map_err(|problem| top.error(format!("in workload, {problem}")))?,
        };
        saved.checked()
    }

    /// The text of its file.
    pub fn to_json(&self) -> String {
        let served = self.planner.served();
        let stack = Stack::of(
            self.deployment.engine,
            self.planner.cluster().device().maker(),
        );
        let file = File {
            format: Self::FORMAT.to_owned(),
            version: VERSION,
            deployment: DeploymentKeys::of(&self.deployment),
            workload: self.workload.as_ref().map(WorkloadKeys::of),
            cluster: self.cluster.to_value(),
            profile: self
                .planner
                .own_profile()
                .map(|&profile| SavedServingProfile { stack, profile }.to_keys()),
            model: NamedModel {
                name: Some(self.model_name.clone()),
                has_vision_tower: served.has_vision_tower,
                is_quantised: served.is_quantised,
                architecture: served.model,
            },
        };
        serde_json::to_string_pretty(&file).expect("every key is text") + "\n"
    }

    /// Writes its file, which appears whole or not at all.
    ///
    /// # Errors
    /// If the operating system refuses.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        output::write_text(path.as_ref(), &self.to_json())
    }

    /// What its model was called.
    pub fn model_name(&self) -> &str {
        &self.model_name
    }

    /// Its cluster.
    pub fn cluster(&self) -> &ClusterConfig {
        &self.cluster
    }

    /// Its model, cluster and profile.
    pub fn planner(&self) -> &ServingPlanner {
        &self.planner
    }

    /// The deployment.
    pub fn deployment(&self) -> &Deployment {
        &self.deployment
    }

    /// The requests that it was made for.
    pub fn workload(&self) -> Option<&Workload> {
        self.workload.as_ref()
    }

    /// One of its pools.
    ///
    /// # Errors
    /// If it has no such pool.
    pub fn pool(&self, role: Role) -> Result<Pool, Error> {
        let missing = || Error::invalid(&self.place, format!("it has no {role} pool"));
        self.deployment.pool(role).ok_or_else(missing)
    }

    /// The ranks of one pool in its engine's order, and so their groups.
    ///
    /// # Errors
    /// If it has no such pool, or a degree does not divide a stage.
    pub fn meshes(&self, role: Role) -> Result<ServingMeshes, Error> {
        self.pool(role)?
            .meshes(self.deployment.engine)
            .map_err(|error| Error::invalid(&self.place, error))
    }

    /// Checks that a model has the sizes that the deployment was made for. The vocabulary may differ.
    ///
    /// # Errors
    /// If not, with both figures of every size that differs.
    pub fn check_model(&self, model: &Model) -> Result<(), Error> {
        crate::saved::check_sizes(&self.place, &self.planner.served().model, model)
    }
}
