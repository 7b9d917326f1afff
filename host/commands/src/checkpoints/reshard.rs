//! `reshard`: a checkpoint in another layout or form.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
#[cfg(feature = "clap")]
use shardwright_config_io::input::parse_size;
use shardwright_config_io::options;
use shardwright_det_runtime::Launch;
use shardwright_reshard_io::{Checkpoint, Export, OutputFile, Processes, Reshard};

use super::layout::ShardOptions;
use super::source::{SourceOptions, converted, pass_on};
use super::target::{Target, TargetOptions};
use crate::request::excludes;
use crate::{Caller, Error, Input, path_keyword};

options! {
    /// What [`reshard`] is asked.
    pub struct ReshardRequest {
        /// A checkpoint folder, or one safetensors or torch.save file
        #[serde(deserialize_with = "path_keyword")]
        #[arg(required = true)]
        pub src: PathBuf,
        /// The folder to create; with no degree and no --to, it gets whole tensors in safetensors
        #[serde(deserialize_with = "path_keyword")]
        #[arg(required = true)]
        pub dst: PathBuf,
        /// Show the plan and write nothing
        #[arg(long)]
        pub dry_run: bool,
        /// The most data in one file of a whole checkpoint [default: 50GB]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        pub max_file_size: Option<u64>,
        /// Replace the checkpoint that is already at DST; a folder that holds anything else is refused
        #[arg(long)]
        pub force: bool,
        /// Do all the work in this process, even under srun, mpirun or torchrun
        #[arg(long)]
        pub alone: bool,
        #[flatten = "..shards"]
        pub shards: ShardOptions,
        #[flatten = "..source"]
        pub source: SourceOptions,
        #[flatten = "..target"]
        pub target: TargetOptions,
    }
}

/// What [`reshard`] answers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ReshardReport {
    /// How many whole tensors are written.
    pub tensors: usize,
    /// Their size.
    pub bytes: u64,
    /// How many files hold them.
    pub files: usize,
    /// The data in those, with copies and padding.
    pub output_bytes: u64,
    /// Each of those files.
    pub outputs: Vec<OutputFile>,
    /// The source's other files that come along.
    pub carried: Vec<String>,
    /// What was inferred or passed over.
    pub notes: Vec<String>,
    /// For Megatron and MindSpeed-LLM: the flags that the job must have to load it, each with its values.
    pub job_flags: Vec<String>,
    /// For a dry run: how many boxes would be copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transfers: Option<u64>,
    /// For a dry run into safetensors files: each kind of cut, and how many tensors get it.
    #[serde(skip)]
    pub cuts: BTreeMap<CutKind, u64>,
    /// Whether another of the processes that shared the work put the result in place.
    #[serde(skip)]
    pub is_published_by_another: bool,
}

/// How some tensors are cut, which differ only in their layer or expert.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct CutKind {
    /// Their name, with `*` for each number.
    pub name: String,
    /// The shape of each.
    pub shape: Vec<u64>,
    /// The shape of its largest shard.
    pub largest_shard: Vec<u64>,
    /// How it is dealt out, in a few words.
    pub placement: String,
}

/// Writes a checkpoint again in another parallel layout, whole, or for a trainer.
///
/// # Errors
/// If the options contradict each other, and as [`Reshard::new`], [`Export::new`] and [`Reshard::write`].
pub fn reshard(request: &ReshardRequest, caller: &dyn Caller) -> Result<ReshardReport, Error> {
    let ReshardRequest {
        shards,
        target,
        dst,
        ..
    } = request;
    let limits_files = ("--max-file-size", request.max_file_size.is_some());
    excludes(limits_files, &shards.degrees())?;
    excludes(limits_files, &[("--layout", shards.layout.is_some())])?;
    let (mut options, saved) = shards.read_for_trainer(target.to.is_some())?;
    options.max_file_bytes = request.max_file_size.unwrap_or(options.max_file_bytes);
    options.replace = request.force;
    options.inputs.clone_from(&shards.rules);
    options.inputs.extend(
        shards
            .layout
            .as_ref()
            .and_then(Input::path)
            .map(Path::to_owned),
    );
    if !request.alone && !request.dry_run {
        options.processes = launched_processes(dst, caller)?;
    }
    let export = target.export(shards.vocab_multiple, saved.as_ref())?;
    ensure!(
        export.is_none() || request.max_file_size.is_none(),
        "--max-file-size goes with safetensors files"
    );

    let mut source = request.source.open(&request.src, caller)?;
    let plan = if let Some(export) = export {
        Export::new(&source, dst, &export, &options)?
    } else {
        let selection = target.selection();
        if target.to == Some(Target::Hf) {
            source = converted(&source, caller, |source| source.as_hf_with(&selection))?;
        } else if target.selects() {
            source = converted(&source, caller, |source| source.selected(&selection))?;
        }
        Reshard::new(&source, dst, &options)?
    };
    pass_on(&request.src, plan.notes(), caller);
    let mut report = report(&source, &plan);
    if request.dry_run {
        report.transfers = Some(plan.files().iter().map(|file| file.transfers).sum());
        report.cuts = cut_kinds(&plan);
    } else {
        let part = plan.write(caller.progress(plan.bytes()))?;
        report.is_published_by_another = !part.published && !part.came_late;
        if part.came_late {
            pass_on(dst, &["it already holds this very output".into()], caller);
        }
    }
    Ok(report)
}

/// The processes that a launcher started with this one, if there are several.
fn launched_processes(dst: &Path, caller: &dyn Caller) -> Result<Option<Processes>, Error> {
    match Launch::from_env() {
        Ok(Some(launch)) if launch.ranks > 1 => {
            return Ok(Some(Processes::new(launch.rank, launch.ranks)?));
        }
        Ok(_) => {}
        Err(error) => pass_on(
            dst,
            &[format!("this process writes it alone, since {error}")],
            caller,
        ),
    }
    Ok(None)
}

fn report(source: &Checkpoint, plan: &Reshard<'_>) -> ReshardReport {
    ReshardReport {
        tensors: plan.checkpoint().tensors().len(),
        bytes: plan.checkpoint().bytes(),
        files: plan.files().len(),
        output_bytes: plan.bytes(),
        outputs: plan.files().into(),
        carried: plan
            .carried()
            .map(|name| name.to_string_lossy().into())
            .collect(),
        notes: [source.notes(), plan.notes()].concat(),
        job_flags: plan.job_flags().into(),
        transfers: None,
        cuts: BTreeMap::new(),
        is_published_by_another: false,
    }
}

fn cut_kinds(plan: &Reshard<'_>) -> BTreeMap<CutKind, u64> {
    let mut kinds = BTreeMap::new();
    for (tensor, largest_shard, placement) in plan.cuts() {
        let parts = tensor.name().split('.');
        let parts = parts.map(|part| part.parse::<u32>().map_or(part, |_| "*"));
        let kind = CutKind {
            name: Vec::from_iter(parts).join("."),
            shape: tensor.shape().into(),
            largest_shard,
            placement,
        };
        *kinds.entry(kind).or_default() += 1;
    }
    kinds
}
