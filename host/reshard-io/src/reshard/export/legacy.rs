//! Writing Megatron's legacy form and MindSpeed-LLM's: a folder for each model-parallel rank.

use super::super::plan::Form;
use super::job::{MegatronJob, add_tracker};
use crate::error::{Error, Result};
use crate::megatron::flat::Parameter;
use crate::megatron::names::{self, EMBEDDING, HEAD, LAYERS, MODULES};
use crate::megatron::{Holder, OPTIMIZER_FILE, Position, RANK_FILE};
use crate::parallel;
use crate::pickle::Value;
use crate::publish::Output;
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
        if job.grid.pp > 1 {
            let states = job
                .optimizer
                .iter_mut()
                .flat_map(|optimizer| optimizer.states.values_mut());
            for whole in std::iter::once(&mut job.weights)
                .chain(states)
                .filter(|whole| !whole.contains_key(HEAD))
            {
                whole.insert(HEAD.into(), whole[EMBEDDING].clone());
            }
        }
        let mut plan = Self {
            modules: module_order(&job).map_err(Error::of_optimizer)?,
            job,
            files: Vec::new(),
        };
        let is_distributed = plan
            .job
            .optimizer
            .as_ref()
            .is_some_and(|optimizer| optimizer.is_distributed);
        let mut files = Vec::new();
        for stage in 0..plan.job.grid.pp {
            for (rank, &holder) in (0..).zip(&holders) {
                let grid = &plan.job.grid;
                let is_first = [
                    rank < grid.tp,
                    plan.job.optimizers() == 2 && rank < grid.etp * grid.ep,
                ];
                files.push(RankFile {
                    stage,
                    holder,
                    flat: None,
                });
                files.extend(
                    (is_distributed && is_first.contains(&true)).then_some(RankFile {
                        stage,
                        holder,
                        flat: Some(is_first),
                    }),
                );
            }
        }
        plan.files = parallel::filter_map(&files, |&file, _| {
            let (job, archive) = (&plan.job, plan.archive(file)?);
            let name = format!(
                "{}/{}/{}",
                job.folder,
                job.grid.folder(file.stage, file.holder),
                file.flat.map_or(RANK_FILE, |_| OPTIMIZER_FILE)
            );
            let mut summary = OutputFile::named(name, None);
            (summary.tensors, summary.bytes) = (archive.arrays.len() as u64, archive.data_bytes());
            summary.transfers = archive
                .arrays
                .iter()
                .flat_map(|array| &array.parts)
                .map(|part| part.pieces.len() as u64)
                .sum();
            Ok(Some((file, summary)))
        })?;
        Ok(plan)
    }

    fn archive(&self, file: RankFile) -> Result<Archive> {
        Archive::new(&self.contents(file).map_err(Error::options)?)
            .map_err(|error| Error::invalid(self.job.checkpoint.path(), error))
    }

    fn contents(
        &self,
        RankFile {
            stage,
            holder,
            flat,
        }: RankFile,
    ) -> Result<Value, String> {
        let MegatronJob {
            weights,
            grid,
            dialect,
            experts,
            chunks,
            ..
        } = &self.job;
        let position = Position {
            grid: *grid,
            holder,
            dialect: *dialect,
            experts: *experts,
        };
        let modules = Vec::from_iter(self.modules.iter().map(String::as_str));
        let (mut saved, mut parameters) = (self.job.common.clone(), Vec::new());
        let is_here = |(chunk, _): &(usize, _)| self.job.stages[*chunk] == stage;
        for (chunk, layers) in chunks.iter().enumerate().filter(is_here) {
            let [first, last] = position.ends(weights)?;
            let mut slots = if chunk == 0 { first } else { Vec::new() };
            for &(local, layer) in layers {
                slots.append(&mut position.layer(weights, layer, local, &modules)?);
            }
            slots.extend(last.into_iter().filter(|_| chunk == chunks.len() - 1));
            let (mut tensors, mut own) = (Vec::new(), Vec::new());
            for slot in slots {
                let array = slot.take(weights)?;
                let (dtype, shape) = (array.dtype, array.shape);
                tensors.push((Value::from(slot.name.as_str()), Value::from(array)));
                let module = names::extra_state_of(&slot.name)
                    .or((slot.name == HEAD).then_some("output_layer"));
                let extra_state = module
                    .filter(|_| !dialect.is_mindspeed)
                    .map(|module| format!("{module}._extra_state"));
                tensors.extend(extra_state.map(|name| (name.as_str().into(), Value::None)));
                own.push(Parameter { slot, dtype, shape });
            }
            if !dialect.is_mindspeed && chunk == chunks.len() - 1 && !weights.contains_key(HEAD) {
                tensors.push(("output_layer._extra_state".into(), Value::None));
            }
            let key = if chunks.len() == grid.pp as usize {
                "model".into()
            } else {
                format!("model{}", parameters.len())
            };
            saved.set(&key, Value::dict(tensors));
            parameters.push(own);
        }
        match (&self.job.optimizer, flat) {
            (Some(optimizer), Some(is_first)) => {
                return self
                    .job
                    .flat_buffers(optimizer, &parameters, stage, is_first);
            }
            (Some(optimizer), None) => saved.set(
                "optimizer",
                self.job.rank_optimizer(optimizer, &parameters)?,
            ),
            (None, _) => {}
        }
        if let Some(state) = self.job.rng.get((stage * grid.tp + holder.tp) as usize) {
            saved.set("rng_state", state.clone());
        }
        Ok(saved)
    }
}

impl Form for Legacy {
    fn checkpoint(&self) -> &Checkpoint {
        &self.job.checkpoint
    }

    fn files(&self) -> Vec<OutputFile> {
        self.files
            .iter()
            .map(|(_, summary)| summary.clone())
            .collect()
    }

    fn add_to<'a>(&'a self, output: &mut Output<'a>) {
        for (file, summary) in &self.files {
            output.add_large(&summary.name, move |_| {
                Ok(ArchiveWriter::new(
                    &self.job.checkpoint,
                    self.archive(*file)?,
                ))
            });
        }
        add_tracker(&self.job.folder, output);
    }
}

/// The order of a layer's modules, by which the optimizer's state is matched to them. MindSpeed-LLM
/// has latent attention of its own, whose order is known only from a file that its trainer wrote.
fn module_order(job: &MegatronJob) -> Result<Vec<String>> {
    let Some(optimizer) = &job.optimizer else {
        return Ok(MODULES.map(String::from).into());
    };
    let is_own = job.dialect.is_mindspeed && job.dialect.is_latent;
    let modules = if is_own {
        optimizer.modules.clone()
    } else {
        MODULES.map(String::from).into()
    };
    let parts = job
        .weights
        .keys()
        .filter_map(|name| names::numbered(name, LAYERS));
    let mut used = parts.map(|(_, part)| {
        job.dialect
            .spelled(part, part.starts_with("pre_mlp") && is_own, false)
    });
    match used.find(|part| {
        modules
            .iter()
            .all(|module| module != names::module_of(part))
    }) {
        Some(part) => Err(Error::options(format!(
            "where the optimizer keeps the state of {part:?} is not known"
        ))),
        None if is_own && job.checkpoint.format() != crate::Format::MindSpeed => {
            Err(Error::options(
                "where MindSpeed-LLM's optimizer keeps the state of latent attention is not known",
            ))
        }
        None => Ok(modules),
    }
}
