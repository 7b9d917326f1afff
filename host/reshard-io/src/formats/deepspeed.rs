//! DeepSpeed ZeRO: each rank has a slice of flat f32 vectors, and a model file lists what is in them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use shardwright_reshard_math::Dims;

use crate::error::{Error, Result};
use crate::format::Found;
use crate::megatron::remove_all;
use crate::optimizer::{Optimizer, STEP, name_members, unmatched};
use crate::pickle::Value;
use crate::rows::concat;
use crate::state_dict::{Catalog, can_round};
use crate::torch::{file as torch_file, nested};
use crate::view::{self, View, Views};
use crate::{Dtype, Format};

/// What the model file holds that describes the weights or the job, and not the run's progress.
const NOT_ENTRIES: [&str; 11] = [
    "module",
    "buffer_names",
    "optimizer",
    "param_shapes",
    "frozen_param_shapes",
    "shared_params",
    "frozen_param_fragments",
    "dp_world_size",
    "mp_world_size",
    "checkpoint_parallel_dimensions",
    "universal_checkpoint_info",
];

type Parameters = Vec<(String, Dims)>;

struct Zero {
    /// Those that are trained, for each of the optimizer's groups.
    groups: Vec<Parameters>,
    /// Each rank's `optimizer_state_dict`.
    ranks: Vec<Value>,
    /// In stage 3 every parameter is spread over all ranks. Before, a group's vector is cut as a whole.
    is_stage_3: bool,
}

pub(super) fn read(catalog: &mut Catalog, folder: &Path, names: &[String]) -> Result<Found> {
    let files = Files::list(folder, names)?;
    let model_path = files.first_model()?;
    let model = torch_file::open(&mut catalog.sources, &model_path, Some(0))?;
    let ranks = files.read_optimizers(catalog)?;

    let fault = |problem: String| Error::invalid(folder, problem);
    let groups = model.get("param_shapes").items().iter().map(parameters);
    let zero = Zero {
        groups: groups.collect::<Result<_, _>>().map_err(fault)?,
        is_stage_3: !ranks[0].get("fp32_flat_groups").is_none(),
        ranks,
    };
    let mut weights = zero.trained_weights().map_err(fault)?;
    weights.extend(files.read_frozen(catalog, &model, &zero)?);
    add_buffers_and_ties(&mut weights, &model);
    for (name, view) in weights {
        catalog.add(&model_path, &name, view)?;
    }

    let mut progress = model.clone();
    remove_all(&mut progress, &NOT_ENTRIES);
    nested::add_entries(catalog, &model_path, &[], &progress)?;
    let folder = folder.to_owned();
    let fault = move |problem| unmatched(&folder, problem);
    Ok(Format::Deepspeed.with_packed(move || zero.optimizer().map_err(&fault)))
}

/// The two kinds of file in a checkpoint's folder, by rank.
struct Files<'a> {
    folder: &'a Path,
    optimizers: BTreeMap<u32, PathBuf>,
    /// Only in stage 3 does each rank have one.
    models: BTreeMap<u32, PathBuf>,
}

impl<'a> Files<'a> {
    fn list(folder: &'a Path, names: &[String]) -> Result<Self> {
        let is_parallel = |name: &&String| {
            let is_part = name.starts_with("layer_") || name.starts_with("expp_");
            name.ends_with("_states.pt") && (is_part || !name.contains("mp_rank_00_"))
        };
        if let Some(name) = names.iter().find(is_parallel) {
            let problem = format!(
                "{name:?} comes from DeepSpeed's tensor, pipeline or expert parallelism, and only ZeRO is supported"
            );
            return Err(Error::invalid(folder, problem));
        }
        let by_rank = |ending: &str| {
            let numbered = |name: &String| {
                let (_, rest) = name.split_once("zero_pp_rank_")?;
                Some((rest.strip_suffix(ending)?.parse().ok()?, folder.join(name)))
            };
            names.iter().filter_map(numbered).collect()
        };
        Ok(Self {
            folder,
            optimizers: by_rank("_mp_rank_00_optim_states.pt"),
            models: by_rank("_mp_rank_00_model_states.pt"),
        })
    }

    fn missing(&self, rank: u32, kind: &str) -> Error {
        let problem = format!("rank {rank}'s file *_{kind}_states.pt is missing");
        Error::incomplete(self.folder, problem)
    }

    fn first_model(&self) -> Result<PathBuf> {
        let of_all_ranks = || self.folder.join("mp_rank_00_model_states.pt");
        Some(self.models.get(&0).cloned().unwrap_or_else(of_all_ranks))
            .filter(|path| path.exists())
            .ok_or_else(|| self.missing(0, "model"))
    }

    /// Each rank's `optimizer_state_dict`, which also says how many ranks there were.
    fn read_optimizers(&self, catalog: &mut Catalog) -> Result<Vec<Value>> {
        let mut ranks = Vec::new();
        let mut count = 1;
        while ranks.len() < count {
            let rank = ranks.len() as u32;
            let path = self.optimizers.get(&rank);
            let path = path.ok_or_else(|| self.missing(rank, "optim"))?;
            let saved = torch_file::open(&mut catalog.sources, path, Some(rank))?;
            let state = saved.get("optimizer_state_dict");
            let counts = state.get("partition_count");
            let by_group = counts.items().iter().filter_map(Value::count).max();
            let lack = || Error::invalid(path, "it has no partition_count");
            count = counts.count().or(by_group).ok_or_else(lack)? as usize;
            ranks.push(state.clone());
        }
        if self.optimizers.len() != count {
            let problem = format!(
                "it was saved by {count} ranks, and has {} optimizer files; remove the stale files",
                self.optimizers.len()
            );
            return Err(Error::invalid(self.folder, problem));
        }
        Ok(ranks)
    }

    /// The parameters that are not trained. The model files hold them, in stage 3 a fragment each.
    fn read_frozen(&self, catalog: &mut Catalog, model: &Value, zero: &Zero) -> Result<Views> {
        let frozen = parameters(model.get("frozen_param_shapes"))
            .map_err(|problem| Error::invalid(self.folder, problem))?;
        let mut fragments = vec![model.get("frozen_param_fragments").clone()];
        if zero.is_stage_3 && !frozen.is_empty() {
            for rank in 1..zero.ranks.len() as u32 {
                let path = self.models.get(&rank);
                let path = path.ok_or_else(|| self.missing(rank, "model"))?;
                let saved = torch_file::open(&mut catalog.sources, path, Some(rank))?;
                fragments.push(saved.get("frozen_param_fragments").clone());
            }
        }
        let whole = |(name, shape): (String, Dims)| {
            let view = join(fragments.iter().map(|rank| rank.get(&name)))
                .and_then(|flat| front(&flat, 0, &shape))
                .map_err(|problem| Error::invalid(self.folder, Error::tensor(&name, problem)))?;
            Ok((name, view))
        };
        frozen.into_iter().map(whole).collect()
    }
}

/// Buffers become f32 like the weights, and a tied parameter appears under each of its names.
fn add_buffers_and_ties(weights: &mut Views, model: &Value) {
    let buffers = model.get("buffer_names").items();
    for name in buffers.iter().filter_map(Value::text) {
        if let Some(mut view) = model.get("module").get(name).view().cloned() {
            if can_round(view.dtype) {
                view = view.cast(Dtype::F32);
            }
            weights.insert(name.into(), view);
        }
    }
    for (name, source) in model.get("shared_params").named() {
        if let Some(view) = source.text().and_then(|source| weights.get(source)) {
            weights.insert(name.into(), view.clone());
        }
    }
}

fn parameters(shapes: &Value) -> Result<Parameters, String> {
    let parameter = |(name, shape): (&str, &Value)| match shape.counts() {
        Some(shape) => Ok((name.to_owned(), view::shape(&shape)?)),
        None => Err(format!("parameter {name:?} has no shape")),
    };
    shapes.named().map(parameter).collect()
}

/// The elements of some tensors, one after another.
fn join<'a>(tensors: impl IntoIterator<Item = &'a Value>) -> Result<View, String> {
    concat(tensors.into_iter().map(|tensor| match tensor.view() {
        Some(view) => view.reshaped(&[view.shape.elements()]),
        None => Err(format!("a partition is {tensor}, and not a tensor")),
    }))
}

/// The parameter that starts at an element of a vector.
fn front(flat: &View, at: u64, shape: &Dims) -> Result<View, String> {
    flat.slice(0, at..at.saturating_add(shape.elements()))?
        .reshaped(shape)
}

impl Zero {
    fn trained_weights(&self) -> Result<Views, String> {
        let key = if self.is_stage_3 {
            "fp32_flat_groups"
        } else {
            "single_partition_of_fp32_groups"
        };
        self.unflatten(|rank| rank.get(key).items().iter().collect())
    }

    /// Cuts every parameter out of the vectors that `vectors` finds in a rank's state.
    fn unflatten(&self, vectors: impl Fn(&Value) -> Vec<&Value>) -> Result<Views, String> {
        let ranks = self.ranks.len() as u64;
        let mut found = Views::new();
        let mut add = |name: &String, view: Result<View, String>| {
            let fault = |problem| format!("its partitions do not hold tensor {name:?}: {problem}");
            found.insert(name.clone(), view.map_err(fault)?);
            Ok::<_, String>(())
        };
        let left_over = |used: u64, len: u64| {
            format!("its parameters take {used} elements, and its partitions hold {len}")
        };
        let vectors = Vec::from_iter(self.ranks.iter().map(vectors));
        if self.is_stage_3 {
            let flats: Vec<_> = vectors.into_iter().map(join).collect::<Result<_, _>>()?;
            let mut at = 0u64;
            for (name, shape) in self.groups.iter().flatten() {
                let end = at.saturating_add(shape.elements().div_ceil(ranks));
                let shares = concat(flats.iter().map(|flat| flat.slice(0, at..end)));
                add(name, shares.and_then(|shares| front(&shares, 0, shape)))?;
                at = end;
            }
            let len = flats[0].rows();
            return (at == len)
                .then_some(found)
                .ok_or_else(|| left_over(at, len));
        }
        let groups = self.groups.len();
        if vectors.iter().any(|own| own.len() != groups) {
            return Err(format!(
                "it lists {groups} groups of parameters, and a rank has another number of partitions"
            ));
        }
        for number in (0..groups).filter(|&number| !self.groups[number].is_empty()) {
            let flat = join(vectors.iter().map(|own| own[number]))?;
            let paddings = self.ranks[0].get("param_alignment_paddings").at(number);
            let mut at = 0u64;
            for (index, (name, shape)) in self.groups[number].iter().enumerate() {
                add(name, front(&flat, at, shape))?;
                let padding = paddings.at(index).count().unwrap_or(0);
                at = (at + shape.elements()).saturating_add(padding);
            }
            // The vector is padded so that each rank has an even number of elements.
            if at.div_ceil(2 * ranks) != flat.rows().div_ceil(2 * ranks) {
                return Err(left_over(at, flat.rows()));
            }
        }
        Ok(found)
    }

    fn optimizer(&self) -> Result<Optimizer, String> {
        fn inner(rank: &Value) -> &Value {
            match rank.get("base_optimizer_state") {
                Value::None => rank.get("optimizer_state_dict"),
                state => state,
            }
        }
        let first = inner(&self.ranks[0]);
        let mut optimizer = Optimizer::default();
        let states = first.get("state").pairs().first().map(|pair| &pair.1);
        for (state, example) in states.into_iter().flat_map(Value::named) {
            if state == STEP {
                optimizer.step = example.clone();
                continue;
            }
            let views = self.unflatten(|rank| {
                let groups = inner(rank).get("state").pairs();
                groups.iter().map(|(_, group)| group.get(state)).collect()
            })?;
            optimizer.states.insert(state.into(), views);
        }
        for (group, parameters) in first.get("param_groups").items().iter().zip(&self.groups) {
            if optimizer.step.is_none() {
                optimizer.step = group.get(STEP).clone();
            }
            let mut group = group.clone();
            name_members(&mut group, parameters.iter().map(|(name, _)| name));
            optimizer.groups.push(group);
        }
        Ok(optimizer)
    }
}
