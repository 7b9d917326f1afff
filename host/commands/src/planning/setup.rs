//! The options that describe a job, and loading what they name.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use shardwright_config_io::keys::{JobKeys, TrainingKeys};
use shardwright_config_io::output::write_whole;
use shardwright_config_io::{
    ClusterConfig, ModelConfig, SavedLayout, framework_named, options, read_profile,
};
use shardwright_cost_model::{Caveat, Determinism, Estimate, Job, Layout, Planner, Profile};

use crate::request::{check_not_input, needs};
use crate::{Accumulate, Caller, Error, Input, Severity, path_keyword};

options! {
    /// Which constants describe the training software.
    #[heading = "Constants"]
    pub struct ProfileOptions {
        /// A built-in profile: default, megatron-core, megatron-lm, megatron-deepspeed, mindspeed,
        /// nanotron, torchtitan, composer-fsdp, mindformers or automodel [default: mindspeed on Ascend]
        #[arg(long, value_name = "NAME")]
        pub framework: Option<String>,
        /// A profile that `calibrate` wrote
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE")]
        pub profile: Option<PathBuf>,
    }
}

impl ProfileOptions {
    pub(crate) fn load(&self) -> Result<Option<Profile>, Error> {
        Ok(match (&self.profile, &self.framework) {
            (Some(_), Some(_)) => return Err(Error::Conflict("--profile", "--framework")),
            (Some(path), None) => Some(read_profile(path)?),
            (None, Some(name)) => Some(Profile::of(framework_named(name).map_err(Error::Invalid)?)),
            (None, None) => None,
        })
    }
}

/// The leaves of a deterministic sum of gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Leaves {
    /// The bits do not depend on how ranks are placed on servers
    Ranks,
    /// Nor on the number of ranks
    MicroBatches,
}

options! {
    /// What is trained, and where.
    #[heading = "Job"]
    pub struct JobOptions {
        /// A preset (see `shardwright clusters`) or a TOML file
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "CLUSTER")]
        pub cluster: Option<PathBuf>,
        /// Sum gradients with Shardwright's deterministic collectives, with these as the sum's leaves
        #[arg(long, value_name = "LEAVES", num_args = 0..=1, default_missing_value = "ranks")]
        pub deterministic: Option<Leaves>,
        /// With --deterministic: gradients are 16-bit, and their partial sums travel in this type
        #[arg(long, value_name = "TYPE")]
        pub accumulate: Option<Accumulate>,
        #[flatten = "..keys"]
        pub keys: JobKeys,
        #[flatten = "..training"]
        pub training: TrainingKeys,
    }
}

/// A job with the names that its user knows it by.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The model, cluster, job and profile.
    pub planner: Planner,
    /// The model's name, from its path.
    pub model_name: String,
    /// The cluster as it was named.
    pub cluster: ClusterConfig,
    /// The files that it was read from, which no output may replace.
    pub inputs: Vec<PathBuf>,
}

impl Setup {
    /// The features of the job and of these layouts that few or no measured runs have.
    pub fn unmeasured(&self, layouts: &[Estimate]) -> Vec<String> {
        let in_words = |caveat| match caveat {
            Caveat::Cluster => format!("the cluster {}", self.cluster.name()),
            other => other.to_string(),
        };
        self.planner.caveats(layouts).map(in_words).collect()
    }

    /// A layout of this job, as `--output` saves it.
    ///
    /// # Errors
    /// If it does not divide the job.
    pub fn saved(&self, layout: &Layout) -> Result<SavedLayout, Error> {
        Ok(SavedLayout::new(
            &self.model_name,
            &self.cluster,
            &self.planner,
            layout,
        )?)
    }

    /// Writes something that was made from this job. The file appears whole or not at all.
    ///
    /// # Errors
    /// If it is one of the job's own files, the caller has stopped the command, or the writing fails.
    pub fn write(&self, path: &Path, text: &str, caller: &dyn Caller) -> Result<(), Error> {
        caller.check_not_stopped()?;
        write_output(path, text, &self.inputs)
    }
}

/// Writes a file whole or not at all.
///
/// # Errors
/// If it is one of the `inputs` that it was made from, or the writing fails.
pub fn write_output(path: &Path, text: &str, inputs: &[PathBuf]) -> Result<(), Error> {
    check_not_input(path, inputs)?;
    write_whole(path, |file| file.write_all(text.as_bytes())).map_err(Error::on_file("write", path))
}

impl JobOptions {
    pub(crate) fn load(
        &self,
        model: &Input,
        profile: &ProfileOptions,
        caller: &dyn Caller,
    ) -> Result<Setup, Error> {
        let config = read_model(model, caller)?;
        let cluster = self
            .cluster
            .as_ref()
            .ok_or(Error::Missing("--cluster (see `shardwright clusters`)"))?;
        let cluster = ClusterConfig::load(cluster)?;
        let devices = self.keys.devices.or(cluster.cluster().devices());
        let devices = devices.ok_or(Error::Missing("--devices"))?;
        let job = self.amend(config.usual_job(&cluster, devices, self.keys.seq_len))?;
        if let Some(limit) = config.max_positions()
            && (1..job.seq_len).contains(&limit)
        {
            let warning = format!(
                "the config provides for sequences of {limit} tokens, not {}",
                job.seq_len
            );
            caller.say(Severity::Warning, warning);
        }
        let constants = profile.load()?.unwrap_or_else(|| cluster.usual_profile());
        Ok(Setup {
            planner: Planner::new(config.model(), cluster.cluster(), &job, &constants)?,
            model_name: model_name(model),
            cluster,
            inputs: self.inputs(Some(model), profile),
        })
    }

    /// The job of a saved layout, with whatever the options say instead.
    pub(crate) fn load_over(
        &self,
        saved: &SavedLayout,
        model: Option<&Input>,
        profile: &ProfileOptions,
        caller: &dyn Caller,
    ) -> Result<Setup, Error> {
        let planned = saved.planner();
        let config = model.map(|model| read_model(model, caller)).transpose()?;
        let given = config.as_ref().map_or(planned.model(), ModelConfig::model);
        saved.check_model(given)?;
        let job = self.amend(*planned.job())?;
        saved.check_ranks(job.devices)?;
        let cluster = self.cluster.as_ref().map(ClusterConfig::load).transpose()?;
        let cluster = cluster.unwrap_or_else(|| saved.cluster().clone());
        let constants = profile.load()?.unwrap_or(*planned.profile());
        Ok(Setup {
            planner: Planner::new(given, cluster.cluster(), &job, &constants)?,
            model_name: model.map_or_else(|| saved.model_name().to_owned(), model_name),
            cluster,
            inputs: self.inputs(model, profile),
        })
    }

    fn amend(&self, job: Job) -> Result<Job, Error> {
        let TrainingKeys {
            lora_rank,
            lora_targets,
            ..
        } = &self.training;
        needs(
            ("--lora-targets", lora_targets.is_some()),
            ("--lora-rank", *lora_rank > Some(0)),
        )?;
        needs(
            ("--accumulate", self.accumulate.is_some()),
            ("--deterministic", self.deterministic.is_some()),
        )?;
        let mut job = self
            .keys
            .amend(&self.training, job)
            .map_err(Error::Invalid)?;
        if let Some(leaves) = self.deterministic {
            let mode = job.determinism.insert(Determinism::default());
            mode.micro_batch_leaves = leaves == Leaves::MicroBatches;
            mode.wide = self.accumulate.is_some();
        }
        Ok(job)
    }

    fn inputs(&self, model: Option<&Input>, profile: &ProfileOptions) -> Vec<PathBuf> {
        let config = model.and_then(Input::path).map(ModelConfig::file);
        let inputs = [config, self.cluster.clone(), profile.profile.clone()];
        inputs.into_iter().flatten().collect()
    }
}

pub(crate) fn read_model(model: &Input, caller: &dyn Caller) -> Result<ModelConfig, Error> {
    let config = model.model()?;
    let place = model.path().unwrap_or(Path::new("the model")).display();
    for warning in config.warnings() {
        caller.say(Severity::Warning, format_args!("{place}: {warning}"));
    }
    Ok(config)
}

/// Its name in the Hugging Face cache, or else the file's, or the folder's for a plain `config.json`.
pub(crate) fn model_name(model: &Input) -> String {
    let path = model.path().unwrap_or(Path::new("model"));
    if let Some(cached) = path
        .iter()
        .find_map(|part| part.to_str()?.strip_prefix("models--"))
    {
        return cached.replace("--", "/");
    }
    let name = match path.file_name() {
        Some(name) if name == "config.json" => path.parent().and_then(Path::file_name),
        name if path.is_dir() => name,
        _ => path.file_stem(),
    };
    name.unwrap_or(path.as_os_str())
        .to_string_lossy()
        .into_owned()
}
