//! Writing Megatron's `torch_dist`: a native checkpoint whose tensors stack the layers and the experts.

use std::collections::BTreeMap;

use shardwright_cost_model::JobOptimizer;
use shardwright_reshard_math::Region;

use super::dcp::Dcp;
use super::job::MegatronJob;
use crate::Checkpoint;
use crate::dcp::Native;
use crate::error::{Error, Result};
use crate::megatron::names::{self, EXPERTS, LAYERS, Layer, numbered};
use crate::megatron::{self, Cut};
use crate::optimizer::STATE_PREFIX;
use crate::pickle::Value;
use crate::state_dict::Entry;
use crate::view::{View, Views};

/// A rank reads all of each chunk that it needs a part of, so a flat buffer is cut into chunks of at most this length.
const FLAT_CHUNK_ELEMENTS: u64 = 1 << 24;

/// A stored tensor.
#[derive(Default)]
struct Stack {
    /// Whole tensors by their layer in the decoder and their expert, in row-major order.
    members: BTreeMap<(Option<u32>, Option<u32>), String>,
    /// The dimensions that come before a member's own.
    outer: Vec<u64>,
}

fn stacks(job: &MegatronJob) -> Result<BTreeMap<String, Stack>> {
    let layers = names::count_layers(&job.weights);
    let mut stacks = BTreeMap::<_, Stack>::new();
    for name in job.weights.keys() {
        let Some((layer, part)) = Layer::of(name) else {
            let alone = stacks.entry(name.clone()).or_default();
            alone.members.insert((None, None), name.clone());
            continue;
        };
        let (expert, rest) = numbered(part, EXPERTS).unzip();
        let part = match rest {
            Some(rest) => format!("{EXPERTS}experts.{rest}"),
            None => job
                .dialect
                .spelled(part, names::has_experts(&job.weights, layer), true),
        };
        let number = numbered(name, LAYERS).map(|(number, _)| number);
        let (key, mut outer) = if job.numbers_layers || number.is_none() {
            (layer.name(&part), Vec::new())
        } else {
            (format!("{LAYERS}{part}"), vec![layers.into()])
        };
        outer.extend(expert.map(|_| u64::from(job.experts)));
        let stack = stacks.entry(key).or_default();
        stack.outer = outer;
        stack.members.insert((number, expert), name.clone());
    }
    for (key, stack) in &stacks {
        if stack.members.len() as u64 != stack.outer.iter().product::<u64>() {
            let problem =
                "some layers or experts lack it, so they cannot be stacked; number the layers";
            return Err(Error::tensor(key, problem));
        }
    }
    Ok(stacks)
}

impl Stack {
    /// `None` if the optimizer has no such state.
    fn view(&self, key: &str, whole: &Views) -> Result<Option<View>> {
        let members = self.members.values().map(|name| whole.get(name).cloned());
        let Some(mut views) = members.collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        for &len in self.outer.iter().rev() {
            let stacked: Result<_, _> = views.chunks(len as usize).map(View::stack).collect();
            views = stacked.map_err(|problem| Error::tensor(key, problem))?;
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
        let grid = &job.grid;
        let mut chunks = Vec::new();
        for ((&(layer, expert), name), outer) in self.members.iter().zip(self.indexes()) {
            let weight = &job.weights[name];
            let ranks = if expert.is_some() { grid.etp } else { grid.tp };
            let stage = match layer {
                Some(layer) => stage_of[&layer],
                None if name.starts_with("embedding.") => 0,
                None => grid.pp - 1,
            };
            let owner = expert.map_or(0, |expert| expert / (job.experts / grid.ep));
            let first_rank = stage * grid.tp.max(grid.etp * grid.ep) + owner * grid.etp;
            let start = [outer, vec![0; weight.shape.len()]].concat();
            let size = [vec![1; self.outer.len()], weight.shape.to_vec()].concat();
            let region = |start: &[u64], size: &[u64]| {
                Region::new(start, size).map_err(|error| Error::tensor(name, error))
            };
            let cut = Cut::of(name, &job.dialect).unwrap_or(Cut::Copy);
            if ranks == 1 || cut == Cut::Copy {
                chunks.push((first_rank, region(&start, &size)?));
            }
            for rank in 0..ranks {
                for (dim, index, count) in cut.parts(rank.into(), ranks.into()) {
                    let part = weight.part(dim, index, count);
                    let len = part.map_err(|problem| Error::tensor(name, problem))?.shape[dim];
                    let (mut start, mut size) = (start.clone(), size.clone());
                    start[self.outer.len() + dim] = index * len;
                    size[self.outer.len() + dim] = len;
                    chunks.push((first_rank + rank, region(&start, &size)?));
                }
            }
        }
        Ok(chunks)
    }

    /// Megatron stops at an entry that it misses, even an empty one, and passes over those that it does not want. Which
    /// it wants depends on its release and on what is installed, so all are written.
    fn extra_states(&self, key: &str) -> Vec<String> {
        let dotted = |numbers: &[u64], scalar: &str| match numbers {
            [] => scalar.into(),
            _ => Vec::from_iter(numbers.iter().map(u64::to_string)).join("."),
        };
        let all = dotted(&self.outer, "1");
        let of_module = |module: String| {
            let all = &all;
            self.indexes()
                .map(move |at| format!("{module}._extra_state/shard_{}_{all}", dotted(&at, "0")))
        };
        names::extra_states_of(key, true)
            .into_iter()
            .flat_map(of_module)
            .collect()
    }
}

pub(super) fn plan(source: &Checkpoint, mut job: MegatronJob) -> Result<Dcp> {
    let stacks = stacks(&job)?;
    let (mut views, mut stack_of) = (Views::new(), BTreeMap::new());
    let is_flat = job.setup.optimizer == JobOptimizer::LowHalves;
    let mut prefixed = vec![(String::new(), &job.weights)];
    let mut common = job.common.clone();
    if let Some(optimizer) = &job.optimizer {
        for (state, views) in optimizer.states.iter().filter(|_| !is_flat) {
            let state = job.state_name(optimizer, state);
            prefixed.extend(state.map(|state| (format!("{STATE_PREFIX}{state}."), views)));
        }
        common.set("optimizer", job.common_optimizer(optimizer));
        let mut content = Value::dict([
            ("singleton_local_shards", false.into()),
            ("chained_optim_avoid_prefix", true.into()),
        ]);
        if optimizer.is_distributed {
            content.set("distrib_optim_sharding_type", job.sharding_type());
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
    job.copy_tied_head();
    let flat = job
        .optimizer
        .as_ref()
        .filter(|_| is_flat)
        .map(|optimizer| job.bucketed(optimizer));
    let flat = flat.transpose()?.unwrap_or_default();
    views.extend(flat.vectors);

    let mut stored = job.checkpoint.with_views(views)?;
    let entries = &mut stored.dict.state.entries;
    let listed = |value| Entry::Parsed(Value::list([value]));
    let empty = listed(Value::None);
    for (key, stack) in &stacks {
        entries.extend(
            stack
                .extra_states(key)
                .into_iter()
                .map(|name| (name, empty.clone())),
        );
    }
    for (name, entry) in &source.state.entries {
        if job.dialect.transformer_engine
            && name.contains("._extra_state/")
            && entries.contains_key(name)
        {
            entries.insert(name.clone(), entry.clone());
        }
    }
    entries.extend(
        flat.entries
            .into_iter()
            .map(|(name, value)| (name, listed(value))),
    );
    for (rank, state) in (0..).zip(&job.rng) {
        let name = megatron::rng_entry(rank / job.grid.tp, rank % job.grid.tp, &job.grid);
        entries.insert(name, listed(state.clone()));
    }
    let mut stage_of = BTreeMap::new();
    for (layers, &stage) in job.dealt.chunks.iter().zip(&job.dealt.stages) {
        stage_of.extend(layers.iter().map(|&(_, layer)| (layer, stage)));
    }
    let chunks = |tensor: usize| {
        let info = &stored.stored()[tensor].info;
        match flat.ranks.get(info.name()) {
            Some(&rank) => Ok(flat_chunks(rank, info.shape()[0])),
            None => stack_of[info.name()].chunks(&job, &stage_of),
        }
    };
    let native = Native::new(&stored, &format!("{}/", job.folder), false, chunks)?;
    Ok(Dcp {
        stored,
        native,
        megatron: Some((job.folder, common)),
        job_flags: job.flags,
    })
}

fn flat_chunks(rank: u32, len: u64) -> Vec<(u32, Region)> {
    let chunk = |start: u64| {
        Region::new(&[start], &[FLAT_CHUNK_ELEMENTS.min(len - start)]).expect("a part of a vector")
    };
    (0..len)
        .step_by(FLAT_CHUNK_ELEMENTS as usize)
        .map(|start| (rank, chunk(start)))
        .collect()
}
