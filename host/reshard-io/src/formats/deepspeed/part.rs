//! Reading the files of one model-parallel rank.

use std::collections::HashSet;
use std::path::Path;

use super::experts::Experts;
use super::files::{self, Files};
use super::zero::{self, Zero};
use super::{tensor_parallel_degree, ties};
use crate::Dtype;
use crate::error::{Error, Result};
use crate::megatron::remove_all;
use crate::pickle::Value;
use crate::state_dict::{Catalog, can_round};
use crate::torch::{file as torch_file, nested};
use crate::view::Views;

/// What the model file holds that is read here, or that only says how the job was cut. The rest become entries.
const NOT_ENTRIES: [&str; 13] = [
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
    "num_experts",
    "ds_autoep_layers",
];
/// What the entries from the optimizer's files lie under, such as the loss scale.
const ZERO_ENTRIES: &str = "optimizer";

/// What one model-parallel rank saved.
pub(super) struct Part {
    pub model: Value,
    /// Without the second names of tied ones.
    pub weights: Views,
    pub zero: Option<Zero>,
    /// Whether it has the state of an optimizer that is not ZeRO's.
    pub has_other_optimizer: bool,
}

pub(super) struct Reader<'a> {
    pub catalog: &'a mut Catalog,
    pub folder: &'a Path,
    pub files: &'a Files,
    /// The model-parallel rank.
    pub number: u32,
    /// The model file of the first of them, unless this is that one.
    pub first: Option<&'a Value>,
    /// How many of them have files.
    pub parts: u32,
}

impl Reader<'_> {
    fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        Error::invalid(self.folder, problem)
    }

    pub fn read(mut self) -> Result<Part> {
        let lack = || files::missing(self.folder, self.number, 0, "model");
        let path = self.files.models.get(&0).ok_or_else(lack)?;
        let model = self.open_model(path, 0)?;
        let first = self.first.unwrap_or(&model);
        let stages = model.get("checkpoint_parallel_dimensions").get("pp_degree");
        if stages.count().is_some_and(|stages| stages > 1) || !model.get("module").is_dict() {
            return Err(self.invalid(
                "it has no state dict of the whole model, as under pipeline parallelism",
            ));
        }
        let experts = Experts::read(self.catalog, self.folder, self.files, &model)?;
        if tensor_parallel_degree(first) > 1 && !experts.saved.is_empty() {
            return Err(
                self.invalid("it has both experts and tensor parallelism, which is not supported")
            );
        }
        let mut has_other_optimizer = !model.get("optimizer").is_none();
        for path in &self.files.expert_optimizers {
            let saved = torch_file::open(&mut self.catalog.sources, path, None)?;
            has_other_optimizer |= saved.pairs().iter().any(|(_, state)| !state.is_none());
        }
        let mut weights = Views::new();
        let mut zero = None;
        if !model.get("param_shapes").is_none() {
            let ranks = self.read_optimizers()?;
            let found =
                Zero::new(&model, ranks, &experts).map_err(|problem| self.invalid(problem))?;
            weights = found
                .trained_weights()
                .map_err(|problem| self.invalid(problem))?;
            zero = Some(found);
        }
        let stage_3 = zero.as_ref().filter(|zero| zero.is_stage_3);
        if let Some(zero) = stage_3 {
            weights.extend(self.read_other_models(&model, zero.ranks.len() as u32)?);
        }
        let module = model.get("module").pairs().iter().chain(&experts.saved);
        let others = add_untrained(&mut weights, module, first, zero.as_ref());
        let others = others.map_err(|problem| self.invalid(problem))?;
        for (name, value) in others.named() {
            nested::refuse_unread_tensor(path, name, value)?;
        }
        self.add_entries(path, 0, &[], &others)?;
        Ok(Part {
            model,
            weights,
            zero,
            has_other_optimizer,
        })
    }

    /// Keeps a value as entries. What differs from the first rank's goes under the rank in the job.
    fn add_entries(
        &mut self,
        path: &Path,
        data_rank: u32,
        under: &[&str],
        value: &Value,
    ) -> Result<()> {
        let rank = data_rank
            .saturating_mul(self.parts)
            .saturating_add(self.number);
        nested::add_entries_of_rank(self.catalog, path, rank, under, value)
    }

    /// Opens a model file, and keeps the run's progress and the client's state.
    fn open_model(&mut self, path: &Path, data_rank: u32) -> Result<Value> {
        let model = torch_file::open(&mut self.catalog.sources, path, Some(data_rank))?;
        let mut progress = model.clone();
        remove_all(&mut progress, &NOT_ENTRIES);
        self.add_entries(path, data_rank, &[], &progress)?;
        Ok(model)
    }

    /// Each rank's `optimizer_state_dict`, which also says how many ranks there were.
    fn read_optimizers(&mut self) -> Result<Vec<Value>> {
        let mut ranks = Vec::new();
        let mut count = 1;
        while ranks.len() < count {
            let rank = ranks.len() as u32;
            let path = self.files.optimizers.get(&rank);
            let path =
                path.ok_or_else(|| files::missing(self.folder, self.number, rank, "optim"))?;
            let mut saved = torch_file::open(&mut self.catalog.sources, path, Some(rank))?;
            let state = saved.get("optimizer_state_dict").clone();
            let counts = state.get("partition_count");
            let by_group = counts.items().iter().filter_map(Value::count).max();
            let lack = || Error::invalid(path, "it has no partition_count");
            count = count.max(counts.count().or(by_group).ok_or_else(lack)? as usize);

            let mut rest = state.clone();
            remove_all(&mut rest, &zero::PARTITION_KEYS);
            // Its attributes can be loaded without DeepSpeed.
            let scaler = state.get("loss_scaler").state();
            if scaler.is_dict() {
                rest.set("loss_scaler", scaler.clone());
            }
            self.add_entries(path, rank, &[ZERO_ENTRIES], &rest)?;
            // The model file has these two as well.
            remove_all(
                &mut saved,
                &["optimizer_state_dict", "ds_config", "ds_version"],
            );
            self.add_entries(path, rank, &[ZERO_ENTRIES], &saved)?;
            ranks.push(state);
        }
        if self.files.optimizers.len() != count {
            let files = self.files.optimizers.len();
            return Err(self.invalid(format!(
                "it was saved by {count} ranks, and has {files} optimizer files; remove the stale files"
            )));
        }
        Ok(ranks)
    }

    /// In stage 3 each rank has a model file, with its fragment of the frozen parameters, which are returned.
    fn read_other_models(&mut self, first: &Value, ranks: u32) -> Result<Views> {
        let frozen = zero::parameters(first.get("frozen_param_shapes"));
        let frozen = frozen.map_err(|problem| self.invalid(problem))?;
        let mut fragments = vec![first.get("frozen_param_fragments").clone()];
        for rank in 1..ranks {
            let Some(path) = self.files.models.get(&rank) else {
                if !frozen.is_empty() {
                    return Err(files::missing(self.folder, self.number, rank, "model"));
                }
                let file = format!(
                    "zero_pp_rank_{rank}_mp_rank_{:02}_model_states.pt",
                    self.number
                );
                self.catalog.state.lost.insert(format!("rank_{rank}"), file);
                continue;
            };
            let model = self.open_model(path, rank)?;
            fragments.push(model.get("frozen_param_fragments").clone());
            // DeepSpeed takes the first rank's buffers for the model's.
            let mut own = Vec::new();
            for (index, (name, value)) in model.get("module").pairs().iter().enumerate() {
                let same_place = first.get("module").pairs().get(index);
                if !same_place
                    .map_or(&Value::None, |pair| &pair.1)
                    .is_same(value, &self.catalog.sources)?
                {
                    own.push((name.clone(), value.clone()));
                }
            }
            self.add_entries(path, rank, &["module"], &Value::dict(own))?;
        }
        let whole = |(name, shape): (String, _)| {
            let view = zero::join(fragments.iter().map(|rank| rank.get(&name)))
                .and_then(|flat| zero::front(&flat, 0, &shape))
                .map_err(|problem| self.invalid(Error::tensor(&name, problem)))?;
            Ok((name, view))
        };
        frozen.into_iter().map(whole).collect()
    }
}

/// Adds the tensors of the model's state dict that ZeRO has no f32 copy of, and returns what is not a tensor.
fn add_untrained<'a>(
    weights: &mut Views,
    module: impl Iterator<Item = &'a (Value, Value)>,
    model: &Value,
    zero: Option<&Zero>,
) -> Result<Value, String> {
    let buffers: HashSet<_> = model
        .get("buffer_names")
        .items()
        .iter()
        .filter_map(Value::text)
        .collect();
    let tied = ties(model);
    let mut others = Vec::new();
    for (key, value) in module {
        let Some((name, view)) = key.text().zip(value.view()) else {
            others.push((key.clone(), value.clone()));
            continue;
        };
        if tied.contains_key(name) || weights.contains_key(name) {
            continue;
        }
        let is_buffer = buffers.contains(name);
        if zero.is_some_and(|zero| zero.is_stage_3) && !is_buffer && view.shape.elements() == 0 {
            return Err(format!("no partition holds its tensor {name:?}"));
        }
        // Buffers become f32 like the weights, as in DeepSpeed's own conversion.
        let is_widened =
            zero.is_some() && is_buffer && can_round(view.dtype) && view.dtype != Dtype::F64;
        weights.insert(
            name.into(),
            view.cast(if is_widened { Dtype::F32 } else { view.dtype }),
        );
    }
    Ok(Value::dict(others))
}
