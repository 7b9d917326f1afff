//! The options that say what is served and where, and loading what they name.

use std::path::{Path, PathBuf};

use shardwright_config_io::keys::{DeploymentKeys, WorkloadKeys};
use shardwright_config_io::{
    ClusterConfig, ModelConfig, SavedDeployment, SavedServingProfile, options,
};
use shardwright_cost_model::serving::{
    Deployment, ServingCaveat, ServingEstimate, ServingPlanner, Stack,
};

use crate::planning::setup::{model_name, read_model};
use crate::{Caller, Error, Input, Severity, path_keyword, write_output};

options! {
    /// Where a model is served, how, and for what requests.
    pub struct ServingOptions {
        /// A preset (see `shardwright clusters`) or a TOML file
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "CLUSTER")]
        pub cluster: Option<PathBuf>,
        /// A profile that `serving calibrate` wrote
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE")]
        pub profile: Option<PathBuf>,
        #[flatten = "..workload"]
        pub workload: WorkloadKeys,
        #[flatten = "..deployment"]
        pub deployment: DeploymentKeys,
    }
}

/// A served model with the names that its user knows it by.
#[derive(Clone, Debug)]
pub struct ServingSetup {
    /// The model, cluster and profile.
    pub planner: ServingPlanner,
    /// The model's name, from its path.
    pub model_name: String,
    /// That path, or the name where there is none.
    pub model_path: String,
    /// The cluster as it was named.
    pub cluster: ClusterConfig,
    /// The engine's version as it was given.
    pub engine_version: Option<String>,
    /// The files that it was read from, which no output may replace.
    pub inputs: Vec<PathBuf>,
}

impl ServingOptions {
    pub(super) fn load_profile(&self) -> Result<Option<SavedServingProfile>, Error> {
        Ok(self
            .profile
            .as_ref()
            .map(SavedServingProfile::read)
            .transpose()?)
    }

    /// The setup, the model's config, and the software that the profile was fitted to.
    pub(super) fn load(
        &self,
        model: &Input,
        caller: &dyn Caller,
    ) -> Result<(ServingSetup, ModelConfig, Option<Stack>), Error> {
        let config = read_model(model, caller)?;
        let cluster = self
            .cluster
            .as_ref()
            .ok_or(Error::Missing("--cluster (see `shardwright clusters`)"))?;
        let cluster = ClusterConfig::load(cluster)?;
        let profile = self.load_profile()?;
        let inputs = [
            model.path().map(ModelConfig::file),
            self.cluster.clone(),
            self.profile.clone(),
        ];
        let setup = ServingSetup {
            planner: ServingPlanner::new(config.served(), cluster.cluster())
                .with_profile(profile.map(|own| own.profile)),
            model_name: model_name(model),
            model_path: model
                .path()
                .map_or_else(|| model_name(model), |path| path.display().to_string()),
            cluster,
            engine_version: self.deployment.engine_version.clone(),
            inputs: inputs.into_iter().flatten().collect(),
        };
        Ok((setup, config, profile.map(|own| own.stack)))
    }
}

/// Warns of requests that are longer than the model provides for, which engines refuse by default.
pub(super) fn warn_of_length(config: &ModelConfig, deployment: &Deployment, caller: &dyn Caller) {
    if let Some((limit, tokens)) = config.max_positions().zip(deployment.limits.max_model_len)
        && (1..tokens).contains(&limit)
    {
        caller.say(
            Severity::Warning,
            format!("the config provides for requests of {limit} tokens, not {tokens}"),
        );
    }
}

impl ServingSetup {
    /// The features of a deployment that few or no measured runs have.
    pub fn unmeasured(&self, deployment: &Deployment) -> Vec<String> {
        let in_words = |caveat| match caveat {
            ServingCaveat::Cluster => format!("the cluster {}", self.cluster.name()),
            other => other.to_string(),
        };
        self.planner.caveats(deployment).map(in_words).collect()
    }

    /// An estimate's deployment, as `--output` saves it.
    ///
    /// # Errors
    /// Never for an estimate that this setup's planner made.
    pub fn saved(&self, estimate: &ServingEstimate) -> Result<SavedDeployment, Error> {
        let ServingEstimate {
            deployment,
            workload,
            ..
        } = estimate;
        Ok(SavedDeployment::new(
            &self.model_name,
            &self.cluster,
            &self.planner,
            deployment,
            workload.as_ref(),
        )?)
    }

    /// Writes something that was made from this setup. The file appears whole or not at all.
    ///
    /// # Errors
    /// If it is one of the setup's own files, the caller has stopped the command, or the writing fails.
    pub fn write(&self, path: &Path, text: &str, caller: &dyn Caller) -> Result<(), Error> {
        caller.check_not_stopped()?;
        write_output(path, text, &self.inputs)
    }
}
