//! Writing Megatron's legacy form and MindSpeed-LLM's: a folder for each model-parallel rank.

use super::job::{MegatronJob, add_tracker};
use crate::error::{Error, Result};
use crate::megatron::flat::Parameter;
use crate::megatron::names::{self, HEAD, MODULES};
use crate::megatron::{Holder, OPTIMIZER_FILE, RANK_FILE};
use crate::parallel;
use crate::pickle::Value;
use crate::publish::Output;
use crate::reshard::plan::Form;
use crate::torch::archive::{Archive, ArchiveWriter};
use crate::{Checkpoint, OutputFile};

#[derive(Clone, Copy, Debug)]
struct RankFile {
    stage: u32,
    holder: Holder,
    /// For the distributed optimizer's file: whether it has the dense layers' buffers, and the experts'.
    flat: Option<[bool; 2]>,
}

/// A file's contents are worked out again when it is written, so that a large job's need not all be held.
#[derive(Debug)]
pub(super) struct Legacy {
    job: MegatronJob,
    modules: Vec<String>,
    files: Vec<(RankFile, OutputFile)>,
}

impl Legacy {
    pub fn new(mut job: MegatronJob) -> Result<Self> {
        let holders = job.grid.holders().map_err(Error::options)?;
        let grid = job.grid;
        job.copy_tied_head();
        let is_distributed = job.optimizer.iter().any(|one| one.is_distributed);
        let mut files = Vec::new();
        for stage in 0..grid.pp {
            for (rank, &holder) in (0..).zip(&holders) {
                let has_experts = job.optimizers() == 2 && rank < grid.etp * grid.ep;
                let is_first = [rank < grid.tp, has_experts];
                let file = |flat| RankFile {
                    stage,
                    holder,
                    flat,
                };
                files.push(file(None));
                if is_distributed && is_first.contains(&true) {
                    files.push(file(Some(is_first)));
                }
            }
        }
        let mut plan = Self {
            modules: module_order(&job).map_err(Error::of_optimizer)?,
            job,
            files: Vec::new(),
        };
        plan.files =
            parallel::filter_map(&files, |&file, _| Ok(Some((file, plan.summary(file)?))))?;
        Ok(plan)
    }

    fn summary(&self, file: RankFile) -> Result<OutputFile> {
        let archive = self.archive(file)?;
        let subfolder = self.job.grid.folder(file.stage, file.holder);
        let name = file.flat.map_or(RANK_FILE, |_| OPTIMIZER_FILE);
        let mut summary =
            OutputFile::named(format!("{}/{subfolder}/{name}", self.job.folder), None);
        summary.tensors = archive.arrays.len() as u64;
        summary.bytes = archive.data_bytes();
        let parts = archive.arrays.iter().flat_map(|array| &array.parts);
        summary.transfers = parts.map(|part| part.pieces.len() as u64).sum();
        Ok(summary)
    }

    fn archive(&self, file: RankFile) -> Result<Archive> {
        Archive::new(&self.contents(file).map_err(Error::options)?)
            .map_err(|error| Error::invalid(self.job.checkpoint.path(), error))
    }

    fn contents(&self, file: RankFile) -> Result<Value, String> {
        let job = &self.job;
        let mut saved = job.common.clone();
        let mut parameters = Vec::new();
        let chunks = job.dealt.chunks.len();
        for chunk in job.dealt.chunks_of(file.stage) {
            let key = if chunks == job.grid.pp as usize {
                "model".into()
            } else {
                format!("model{}", parameters.len())
            };
            let (tensors, own) = self.chunk(file.holder, chunk)?;
            saved.set(&key, tensors);
            parameters.push(own);
        }
        if let Some(optimizer) = &job.optimizer {
            if let Some(is_first) = file.flat {
                return job.flat_buffers(optimizer, &parameters, file.stage, is_first);
            }
            saved.set("optimizer", job.rank_optimizer(optimizer, &parameters)?);
        }
        if let Some(state) = job
            .rng
            .get((file.stage * job.grid.tp + file.holder.tp) as usize)
        {
            saved.set("rng_state", state.clone());
        }
        Ok(saved)
    }

    /// A rank's state dict of one chunk, and the parameters in it.
    fn chunk(&self, holder: Holder, chunk: usize) -> Result<(Value, Vec<Parameter>), String> {
        let job = &self.job;
        let modules = Vec::from_iter(self.modules.iter().map(String::as_str));
        let parameters = job.parameters(holder, chunk, &modules)?;
        let chunks = job.dealt.chunks.len();
        let extra_state = |module: &str| {
            let name = format!("{module}._extra_state");
            (!job.dialect.is_mindspeed).then(|| (name.as_str().into(), Value::None))
        };
        let mut tensors = Vec::new();
        for Parameter { slot, .. } in &parameters {
            tensors.push((
                Value::from(slot.name.as_str()),
                Value::from(slot.take(&job.weights)?),
            ));
            let mut modules = names::extra_states_of(&slot.name, job.dialect.transformer_engine);
            modules.extend((slot.name == HEAD).then(|| "output_layer".into()));
            tensors.extend(modules.iter().filter_map(|module| extra_state(module)));
        }
        if chunk == chunks - 1 && !job.weights.contains_key(HEAD) {
            tensors.extend(extra_state("output_layer"));
        }
        Ok((Value::dict(tensors), parameters))
    }
}

impl Form for Legacy {
    fn checkpoint(&self) -> &Checkpoint {
        &self.job.checkpoint
    }

    fn files(&self) -> Vec<OutputFile> {
        self.files.iter().map(|file| file.1.clone()).collect()
    }

    fn job_flags(&self) -> &[String] {
        &self.job.flags
    }

    fn add_to<'a>(&'a self, output: &mut Output<'a>) {
        for (file, summary) in &self.files {
            output.add_large(&summary.name, move |_| {
                let archive = self.archive(*file)?;
                Ok(ArchiveWriter::new(&self.job.checkpoint, archive))
            });
        }
        add_tracker(&self.job.folder, output);
    }
}

/// The order of a layer's modules, by which the optimizer's state is matched to them. MindSpeed-LLM
/// has latent attention of its own, whose order is known only from a file that its trainer wrote.
fn module_order(job: &MegatronJob) -> Result<Vec<String>> {
    let usual = MODULES.map(String::from).into();
    let Some(optimizer) = &job.optimizer else {
        return Ok(usual);
    };
    if job.dialect.is_mindspeed && job.setup.prediction_layers > 0 {
        return Err(Error::options(
            "where MindSpeed-LLM's optimizer keeps the state of prediction layers is not known",
        ));
    }
    let is_own = job.dialect.is_mindspeed && job.dialect.is_latent;
    let modules = if is_own {
        optimizer.modules.clone()
    } else {
        usual
    };
    for (_, part) in names::in_layers(&job.weights) {
        let is_apart = is_own && part.starts_with("pre_mlp");
        let part = job.dialect.spelled(part, is_apart, false);
        if modules.iter().all(|known| known != names::module_of(&part)) {
            let problem = format!("where the optimizer keeps the state of {part:?} is not known");
            return Err(Error::options(problem));
        }
    }
    if is_own && job.checkpoint.format() != crate::Format::MindSpeed {
        return Err(Error::options(
            "where MindSpeed-LLM's optimizer keeps the state of latent attention is not known",
        ));
    }
    Ok(modules)
}
