//! The flags that describe a job, and loading what they name.

use std::path::{Path, PathBuf};

use anyhow::Context;

use shardwright_config_io::{
    ClusterConfig, ModelConfig, SavedLayout, framework_named, read_profile,
};
use shardwright_cost_model::{
    Determinism, Framework, Job, Lora, LoraTarget, Planner, Precision, Profile,
};

use super::layout_args::{count, one_of, positive};
use super::report::warn;

#[derive(clap::Args)]
#[command(next_help_heading = "Constants")]
pub struct ProfileArgs {
    /// A built-in profile: default, megatron-core, megatron-lm, megatron-deepspeed, mindspeed,
    /// nanotron, torchtitan, composer-fsdp, mindformers or automodel [default: mindspeed on Ascend]
    #[arg(long, value_name = "NAME", value_parser = framework_named)]
    pub framework: Option<Framework>,
    /// A profile that `calibrate` wrote
    #[arg(long, value_name = "FILE", conflicts_with = "framework")]
    profile: Option<PathBuf>,
}

impl ProfileArgs {
    pub fn load(&self) -> anyhow::Result<Option<Profile>> {
        Ok(self
            .profile
            .as_ref()
            .map(read_profile)
            .transpose()?
            .or(self.framework.map(Profile::of)))
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Leaves {
    /// The bits do not depend on how ranks are placed on servers
    Ranks,
    /// Nor on the number of ranks
    MicroBatches,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub struct JobArgs {
    /// A preset (see `shardwright clusters`) or a TOML file
    #[arg(long, value_name = "CLUSTER")]
    cluster: Option<PathBuf>,
    /// Devices in the job; a cluster file may give them instead
    #[arg(long, value_name = "N", value_parser = positive)]
    devices: Option<u32>,
    /// Tokens in a sequence [default: 4096, or the model's limit if less]
    #[arg(long, value_name = "S", value_parser = positive)]
    seq_len: Option<u32>,
    /// Sequences in a step [default: a multiple of the devices that holds 4M tokens]
    #[arg(long, value_name = "B", value_parser = positive)]
    global_batch: Option<u32>,
    /// The type of the matrix products [default: bf16, or fp16 on v100]
    #[arg(long, value_name = "TYPE", value_parser = one_of(Precision::ALL, Precision::name))]
    precision: Option<Precision>,
    /// Tokens on the busiest rank of an expert group, over the mean [default: 1]
    #[arg(long, value_name = "RATIO")]
    expert_skew: Option<f64>,
    /// Attention writes its scores to memory
    #[arg(long)]
    no_flash_attention: bool,
    /// Communication never runs beside computation
    #[arg(long)]
    no_overlap: bool,
    /// Sum gradients with Shardwright's deterministic collectives, with these as the sum's leaves
    #[arg(long, value_name = "LEAVES", num_args = 0..=1, default_missing_value = "ranks")]
    deterministic: Option<Leaves>,
    /// With --deterministic: gradients are 16-bit, and their partial sums travel in this type
    #[arg(long, value_name = "TYPE", value_parser = ["f32"], requires = "deterministic")]
    accumulate: Option<String>,
    /// Layers of multi-token prediction
    #[arg(long, value_name = "N", value_parser = count)]
    mtp_layers: Option<u32>,
    /// Bytes of the optimizer's state for a parameter; 8 has bf16 moments [default: 12]
    #[arg(long, value_name = "BYTES", value_parser = ["12", "8"])]
    optimizer_state_bytes: Option<String>,
    /// Bytes of a summed gradient: 4 or 2 [default: the framework's]
    #[arg(long, value_name = "BYTES", value_parser = positive)]
    gradient_bytes: Option<u32>,
    /// With --precision fp8: the layers' weights are kept in fp8
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    fp8_weights: Option<bool>,
    /// An expert drops the tokens beyond this multiple of an even share
    #[arg(long, value_name = "FACTOR")]
    expert_capacity: Option<f64>,
    /// Whether routing is forced to be even, as in benchmarks; false prices a real router
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    forced_balance: Option<bool>,
    /// Attention stops at the boundaries of packed documents
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    packed: Option<bool>,
    /// Tokens in such a document; it implies --packed
    #[arg(long, value_name = "N", value_parser = positive)]
    document_len: Option<u32>,
    /// Train only LoRA adapters of this rank
    #[arg(long, value_name = "N", value_parser = positive)]
    lora_rank: Option<u32>,
    /// The matrices that have an adapter [default: all]
    #[arg(
        long,
        value_name = "A,B",
        value_delimiter = ',',
        requires = "lora_rank"
    )]
    #[arg(value_parser = one_of(LoraTarget::ALL, LoraTarget::name))]
    lora_targets: Vec<LoraTarget>,
}

/// A job with the names that its user knows it by.
pub struct Setup {
    pub planner: Planner,
    pub model_name: String,
    pub cluster: ClusterConfig,
    /// The files that it was read from, which no output may replace.
    pub inputs: Vec<PathBuf>,
}

impl JobArgs {
    pub fn load(&self, model: &Path, profile: &ProfileArgs) -> anyhow::Result<Setup> {
        let config = read_model(model)?;
        let cluster = self
            .cluster
            .as_ref()
            .context("--cluster is required; `shardwright clusters` lists the presets")?;
        let cluster = ClusterConfig::load(cluster)?;
        let devices = self
            .devices
            .or(cluster.cluster().devices())
            .context("--devices is required")?;
        let job = self.amend(config.usual_job(&cluster, devices, self.seq_len));
        if let Some(limit) = config.max_positions()
            && (1..job.seq_len).contains(&limit)
        {
            warn(format!(
                "the config provides for sequences of {limit} tokens, not {}",
                job.seq_len
            ));
        }
        let constants = profile.load()?.unwrap_or_else(|| cluster.usual_profile());
        Ok(Setup {
            planner: Planner::new(config.model(), cluster.cluster(), &job, &constants)?,
            model_name: model_name(model),
            cluster,
            inputs: self.inputs(Some(model), profile),
        })
    }

    /// The job of a saved layout, with whatever the flags say instead.
    pub fn load_over(
        &self,
        saved: &SavedLayout,
        model: Option<&Path>,
        profile: &ProfileArgs,
    ) -> anyhow::Result<Setup> {
        let planned = saved.planner();
        let config = model.map(read_model).transpose()?;
        let given = config.as_ref().map_or(planned.model(), ModelConfig::model);
        saved.check_model(given)?;
        if let Some(devices) = self.devices {
            saved.check_ranks(devices)?;
        }
        let cluster = self.cluster.as_ref().map(ClusterConfig::load).transpose()?;
        let cluster = cluster.unwrap_or_else(|| saved.cluster().clone());
        let job = self.amend(*planned.job());
        let constants = profile.load()?.unwrap_or(*planned.profile());
        Ok(Setup {
            planner: Planner::new(given, cluster.cluster(), &job, &constants)?,
            model_name: model.map_or_else(|| saved.model_name().to_owned(), model_name),
            cluster,
            inputs: self.inputs(model, profile),
        })
    }

    fn amend(&self, mut job: Job) -> Job {
        job.seq_len = self.seq_len.unwrap_or(job.seq_len);
        job.global_batch = self.global_batch.unwrap_or(job.global_batch);
        job.precision = self.precision.unwrap_or(job.precision);
        job.expert_skew = self.expert_skew.unwrap_or(job.expert_skew);
        job.flash_attention &= !self.no_flash_attention;
        job.overlap &= !self.no_overlap;
        if let Some(leaves) = self.deterministic {
            let mut mode = Determinism::default();
            mode.micro_batch_leaves = leaves == Leaves::MicroBatches;
            mode.wide = self.accumulate.is_some();
            job.determinism = Some(mode);
        }
        job.mtp_layers = self.mtp_layers.unwrap_or(job.mtp_layers);
        job.bf16_moments = self
            .optimizer_state_bytes
            .as_ref()
            .map_or(job.bf16_moments, |bytes| bytes == "8");
        job.gradient_bytes = self.gradient_bytes.or(job.gradient_bytes);
        job.fp8_weights = self.fp8_weights.unwrap_or(job.fp8_weights);
        job.expert_capacity = self.expert_capacity.or(job.expert_capacity);
        job.forced_balance = self.forced_balance.or(job.forced_balance);
        job.packed = self
            .packed
            .unwrap_or(job.packed || self.document_len.is_some());
        job.document_len = self
            .document_len
            .or(job.document_len.filter(|_| job.packed));
        if let Some(mut lora) = self.lora_rank.map(Lora::of_rank) {
            if !self.lora_targets.is_empty() {
                lora.targets = self.lora_targets.iter().copied().collect();
            }
            job.lora = Some(lora);
        }
        job
    }

    fn inputs(&self, model: Option<&Path>, profile: &ProfileArgs) -> Vec<PathBuf> {
        let config = model.map(|model| {
            if model.is_dir() {
                model.join("config.json")
            } else {
                model.to_owned()
            }
        });
        let inputs = [config, self.cluster.clone(), profile.profile.clone()];
        inputs.into_iter().flatten().collect()
    }
}

fn read_model(path: &Path) -> anyhow::Result<ModelConfig> {
    let config = ModelConfig::read(path)?;
    for warning in config.warnings() {
        warn(format!("{}: {warning}", path.display()));
    }
    Ok(config)
}

/// Its name in the Hugging Face cache, or else the file's, or the folder's for a plain `config.json`.
fn model_name(path: &Path) -> String {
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
