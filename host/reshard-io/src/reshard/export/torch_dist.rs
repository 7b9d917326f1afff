//! Writing Megatron's `torch_dist`: a native checkpoint whose tensors stack the layers and the experts.

use std::collections::BTreeMap;

use shardwright_reshard_math::Region;

use super::super::plan::Form;
use super::job::{MegatronJob, add_tracker};
use crate::dcp::Native;
use crate::error::{Error, Result};
use crate::megatron::names::{self, EXPERTS, LAYERS, numbered};
use crate::megatron::{self, Cut};
use crate::pickle::Value;
use crate::publish::Output;
use crate::state_dict::Entry;
use crate::torch::archive;
use crate::view::{View, Views};
use crate::{Checkpoint, OutputFile};

const BACKEND: &str = concat!(
    r#"{"sharded_backend": "torch_dist", "sharded_backend_version": 1, "#,
    r#""common_backend": "torch", "common_backend_version": 1}"#,
);

#[derive(Debug)]
pub(super) struct TorchDist {
    stored: Checkpoint,
    native: Native,
    /// The top dict.
    common: Value,
    folder: String,
}

impl Form for TorchDist {
    fn checkpoint(&self) -> &Checkpoint {
        &self.stored
    }

    fn files(&self) -> Vec<OutputFile> {
        self.native.files()
    }

    fn add_to<'a>(&'a self, output: &mut Output<'a>) {
        self.native.add_to(&self.stored, output);
        output.add_small(
            &format!("{}/{}", self.folder, megatron::COMMON_FILE),
            |target| archive::write_value(&self.stored, target, &self.common),
        );
        output.add_text(
            &format!("{}/{}", self.folder, megatron::BACKEND_FILE),
            BACKEND,
        );
        add_tracker(&self.folder, output);
    }
}

/// A stored tensor.
struct Stack {
    /// Whole tensors by their layer and expert, in row-major order.
    members: BTreeMap<(Option<u32>, Option<u32>), String>,
    /// The dimensions that come before a member's own.
    outer: Vec<u64>,
}

fn stacks(job: &MegatronJob) -> Result<BTreeMap<String, Stack>> {
    let routed =
        std::collections::BTreeSet::from_iter(names::experts(&job.weights).map(|(layer, _)| layer));
    let (layers, mut stacks) = (names::count_layers(&job.weights), BTreeMap::new());
    for name in job.weights.keys() {
        let (mut key, mut place, mut outer) = (name.clone(), (None, None), Vec::new());
        if let Some((layer, part)) = numbered(name, LAYERS) {
            let expert = numbered(part, EXPERTS);
            let part = expert.map_or_else(
                || job.dialect.spelled(part, routed.contains(&layer), true),
                |(_, rest)| format!("{EXPERTS}experts.{rest}"),
            );
            key = if job.numbers_layers {
                names::in_layer(layer, &part)
            } else {
                format!("{LAYERS}{part}")
            };
            place = (Some(layer), expert.map(|(expert, _)| expert));
            outer.extend(
                (!job.numbers_layers)
                    .then_some(layers)
                    .into_iter()
                    .chain(expert.map(|_| job.experts))
                    .map(u64::from),
            );
        }
        stacks
            .entry(key)
            .or_insert(Stack {
                members: BTreeMap::new(),
                outer,
            })
            .members
            .insert(place, name.clone());
    }
    match stacks
        .iter()
        .find(|(_, stack)| stack.members.len() as u64 != stack.outer.iter().product::<u64>())
    {
        Some((key, _)) => Err(Error::tensor(
            key,
            "some layers or experts lack it, so they cannot be stacked; number the layers",
        )),
        None => Ok(stacks),
    }
}

impl Stack {
    /// `None` if the optimizer has no such state.
    fn view(&self, key: &str, whole: &Views) -> Result<Option<View>> {
        let Some(mut views) = self
            .members
            .values()
            .map(|name| whole.get(name).cloned())
            .collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        for &len in self.outer.iter().rev() {
            views = views
                .chunks(len as usize)
                .map(View::stack)
                .collect::<Result<_, _>>()
                .map_err(|problem| Error::tensor(key, problem))?;
        }
        Ok(views.pop())
    }

    /// Each member's index in the outer dimensions.
    fn indexes(&self) -> impl Iterator<Item = Vec<u64>> {
        self.members.keys().map(|&(layer, expert)| {
            let both = Vec::from_iter(layer.into_iter().chain(expert).map(u64::from));
            both[both.len() - self.outer.len()..].to_vec()
        })
    }

    /// The boxes that the job's ranks would save, so that each reads no more than it needs.
    fn chunks(
        &self,
        job: &MegatronJob,
        stage_of: &BTreeMap<u32, u32>,
    ) -> Result<Vec<(u32, Region)>> {
        let (grid, mut chunks) = (&job.grid, Vec::new());
        for ((&(layer, expert), name), outer) in self.members.iter().zip(self.indexes()) {
            let (shape, ranks) = (
                job.weights[name].shape,
                if expert.is_some() { grid.etp } else { grid.tp },
            );
            let outside = if name.starts_with("embedding.") {
                0
            } else {
                grid.pp - 1
            };
            let stage = layer.map_or(outside, |layer| stage_of[&layer]);
            let owner = expert.map_or(0, |expert| expert / (job.experts / grid.ep));
            let first_rank = stage * grid.tp.max(grid.etp * grid.ep) + owner * grid.etp;
            let cut = Cut::of(name, &job.dialect)
                .filter(|_| ranks > 1)
                .unwrap_or(Cut::Copy);
            for rank in 0..if cut == Cut::Copy { 1 } else { ranks } {
                let parts = cut.parts(rank.into(), ranks.into());
                for part in parts
                    .iter()
                    .map(Some)
                    .chain(parts.is_empty().then_some(None))
                {
                    let (mut start, mut size) = (vec![0; shape.len()], shape.to_vec());
                    if let Some(&(dim, index, count)) = part {
                        size[dim] = job.weights[name]
                            .part(dim, index, count)
                            .map_err(|problem| Error::tensor(name, problem))?
                            .shape[dim];
                        start[dim] = index * size[dim];
                    }
                    let region = Region::new(
                        &[&outer[..], &start].concat(),
                        &[vec![1; outer.len()], size].concat(),
                    );
                    chunks.push((
                        first_rank + rank,
                        region.map_err(|error| Error::tensor(name, error))?,
                    ));
                }
            }
        }
        Ok(chunks)
    }

    /// Megatron asks for an entry for every linear module, though the local ones keep nothing in it.
    fn extra_states(&self, key: &str, job: &MegatronJob) -> Vec<String> {
        let is_norm = key.ends_with("layernorm.weight") && job.dialect.transformer_engine;
        let Some(module) =
            names::extra_state_of(key).or(key.strip_suffix(".weight").filter(|_| is_norm))
        else {
            return Vec::new();
        };
        let dotted = |numbers: &[u64], scalar: &str| {
            Some(Vec::from_iter(numbers.iter().map(u64::to_string)).join("."))
                .filter(|text| !text.is_empty())
                .unwrap_or(scalar.into())
        };
        self.indexes()
            .map(|index| {
                format!(
                    "{module}._extra_state/shard_{}_{}",
                    dotted(&index, "0"),
                    dotted(&self.outer, "1")
                )
            })
            .collect()
    }
}

pub(super) fn plan(source: &Checkpoint, job: &MegatronJob) -> Result<TorchDist> {
    let stacks = stacks(job)?;
    let (mut views, mut stack_of) = (Views::new(), BTreeMap::new());
    let mut prefixed = vec![(String::new(), &job.weights)];
    let mut common = job.common.clone();
    if let Some(optimizer) = &job.optimizer {
        let states = optimizer
            .states
            .iter()
            .filter_map(|(state, views)| Some((job.state_name(optimizer, state)?, views)));
        prefixed.extend(states.map(|(state, views)| (format!("optimizer.state.{state}."), views)));
        common.set("optimizer", job.common_optimizer(optimizer));
        let mut content = Value::dict([
            ("singleton_local_shards", false.into()),
            ("chained_optim_avoid_prefix", true.into()),
        ]);
        if optimizer.is_distributed {
            content.set("distrib_optim_sharding_type", "fully_reshardable");
        }
        common.set("content_metadata", content);
    }
    for (prefix, whole) in prefixed {
        for (key, stack) in &stacks {
            let name = format!("{prefix}{key}");
            views.extend(stack.view(&name, whole)?.map(|view| (name.clone(), view)));
            stack_of.insert(name, stack);
        }
    }
    let mut stored = job.checkpoint.with_views(views)?;
    let kept = source
        .state
        .entries
        .iter()
        .filter(|(name, _)| name.contains("._extra_state/") && job.dialect.transformer_engine);
    let empty = stacks
        .iter()
        .flat_map(|(key, stack)| stack.extra_states(key, job));
    let entries = &mut stored.dict.state.entries;
    entries.extend(empty.map(|name| (name, Entry::Parsed(Value::list([Value::None])))));
    entries.extend(kept.map(|(name, entry)| (name.clone(), entry.clone())));
    for (rank, state) in (0..).zip(&job.rng) {
        entries.insert(
            megatron::rng_entry(rank / job.grid.tp, rank % job.grid.tp, &job.grid),
            Entry::Parsed(Value::list([state.clone()])),
        );
    }
    let stages = (0..).zip(&job.chunks).flat_map(|(chunk, layers)| {
        layers
            .iter()
            .map(move |&(_, layer)| (layer, chunk % job.grid.pp))
    });
    let stage_of = BTreeMap::from_iter(stages);
    let chunks =
        |tensor: usize| stack_of[stored.stored()[tensor].info.name()].chunks(job, &stage_of);
    let native = Native::new(&stored, &format!("{}/", job.folder), false, chunks)?;
    Ok(TorchDist {
        stored,
        native,
        common,
        folder: job.folder.clone(),
    })
}
