//! A checkpoint as the nested dict that PyTorch's `get_state_dict` gives a live job.

use glob::Pattern;

use super::{Filter, Names, Selection, Training, hugging_face, nested};
use crate::error::Result;
use crate::megatron::flat::is_decayed;
use crate::megatron::optimizer::is_for_experts;
use crate::megatron::remove_all;
use crate::optimizer::{Optimizer, PackedOptimizer, STEP, name_members, step_tensor};
use crate::pickle::Value;
use crate::state_dict::{Entry, TrainerState};
use crate::view::{View, Views};
use crate::{Checkpoint, Format};

/// The entry that keeps what Megatron needs to take a run back.
pub(crate) const MEGATRON_ENTRY: &str = "megatron";
/// The arguments that count what a run has consumed.
pub(crate) const PROGRESS_ARGUMENTS: [&str; 3] = [
    "consumed_train_samples",
    "consumed_valid_samples",
    "skipped_train_samples",
];

/// The dotted keys that the model and the optimizer lie under.
#[derive(Clone, Copy, Default)]
pub(crate) struct Keys<'a> {
    pub model: Option<&'a str>,
    pub optimizer: Option<&'a str>,
}

#[derive(Default)]
struct Nested {
    views: Views,
    state: TrainerState,
}

impl Nested {
    fn name(&mut self, under: &str, keys: &[Value]) -> String {
        let outer = under.split('.').filter(|key| !key.is_empty());
        let keys = Vec::from_iter(outer.map(Value::from).chain(keys.iter().cloned()));
        let word = |key: &Value| key.text().map_or_else(|| key.to_string(), str::to_owned);
        let name = Vec::from_iter(keys.iter().map(word)).join(".");
        self.state.nesting.insert(name.clone(), Value::tuple(keys));
        name
    }

    fn add_tensor(&mut self, under: &str, keys: &[&str], view: View) {
        let name = self.name(under, &Vec::from_iter(keys.iter().map(|&key| key.into())));
        self.views.insert(name, view);
    }

    fn add_optimizer(&mut self, under: &str, optimizer: Optimizer, step: Option<f64>) {
        let step = step.filter(|_| !optimizer.states.contains_key(STEP));
        for (state, views) in optimizer.states {
            for (parameter, view) in views {
                if let Some(step) = step {
                    self.add_tensor(under, &["state", &parameter, STEP], step_tensor(step));
                }
                self.add_tensor(under, &["state", &parameter, &state], view);
            }
        }
        for (number, mut group) in (0u64..).zip(optimizer.groups) {
            complete_for_pytorch(&mut group);
            for (key, value) in group.named() {
                let name = self.name(under, &["param_groups".into(), number.into(), key.into()]);
                let entry = Entry::Parsed(value.clone());
                self.state.entries.insert(name, entry);
            }
        }
    }
}

/// Gives a group of a fused Adam the keys that PyTorch's has besides, all of which a strict load asks for.
fn complete_for_pytorch(group: &mut Value) {
    let has = |group: &Value, key| group.named().any(|(own, _)| own == key);
    if !has(group, "betas") || has(group, "maximize") {
        return;
    }
    for (key, usual) in [
        ("amsgrad", false.into()),
        ("maximize", false.into()),
        ("foreach", Value::None),
        ("capturable", false.into()),
        ("differentiable", false.into()),
        ("fused", Value::None),
        // The fused optimizers decay weights as AdamW does.
        ("decoupled_weight_decay", true.into()),
    ] {
        if !has(group, key) {
            group.set(key, usual);
        }
    }
}

impl Checkpoint {
    /// How many steps an optimizer of this checkpoint has taken.
    pub(crate) fn steps(&self, optimizer: &Optimizer) -> Result<Option<f64>> {
        match optimizer.step.view() {
            Some(view) if view.shape.elements() == 1 => Ok(self.numbers(STEP, view)?.pop()),
            _ => Ok(optimizer.step.number()),
        }
    }

    /// With the state of a packed optimizer among its tensors and entries.
    pub(crate) fn unpacked(&self, keys: Keys<'_>) -> Result<Self> {
        let optimizer = self.optimizer.as_ref().map(|packed| packed.unpack());
        self.nest(self.views(), optimizer.transpose()?, keys)
    }

    fn nest(&self, weights: Views, optimizer: Option<Optimizer>, keys: Keys<'_>) -> Result<Self> {
        let mut dict = Nested {
            state: self.state.clone(),
            ..Nested::default()
        };
        match keys.model {
            Some(under) => weights
                .into_iter()
                .for_each(|(name, view)| dict.add_tensor(under, &[&name], view)),
            None => dict.views = weights,
        }
        if let Some(optimizer) = optimizer {
            let steps = self.steps(&optimizer)?;
            dict.add_optimizer(keys.optimizer.unwrap_or("optimizer"), optimizer, steps);
        }
        let mut nested = self.with_views(dict.views)?;
        nested.dict.state = dict.state;
        Ok(nested)
    }

    /// What `--to dcp` writes. A state dict that PyTorch saved keeps its names. Megatron's tensors,
    /// and those of transformers' files, get the names of a live model.
    pub(crate) fn as_state_dict(
        &self,
        selection: &Selection,
        with_optimizer: bool,
        keys: Keys<'_>,
    ) -> Result<Self> {
        let filter = Filter::new(selection)?;
        let models = nested::models(self.names());
        let is_megatron = models.iter().any(|(_, names)| *names == Names::Megatron);
        let (whole, ours) = (Format::Safetensors, Format::RankFiles);
        let is_weight = |name: &str| !nested::is_optimizer_state(name) && !name.contains(".lora_");
        let is_alone =
            |(prefix, names): &(String, _)| prefix.is_empty() && *names == Names::HuggingFace;
        let is_saved_model = [whole, ours, Format::TorchSave].contains(&self.format)
            && self.has_config()
            && models.iter().all(is_alone)
            && self.state.entries.is_empty()
            && self.names().all(is_weight);
        let nested = if is_megatron || is_saved_model {
            let mut training = Training::of(self, &filter, with_optimizer && is_megatron)?;
            training.convert_to_hf()?;
            // The optimizer beside a saved model has a live one's names already.
            let beside = self
                .optimizer
                .as_ref()
                .filter(|_| !is_megatron && with_optimizer && filter.keeps_optimizer());
            training.into_live_model(beside.map(PackedOptimizer::unpack).transpose()?, keys)?
        } else if with_optimizer && filter.keeps_optimizer() {
            self.unpacked(keys)?
        } else {
            self.nest(self.views(), None, keys)?
        };
        let mut selection = selection.clone();
        for key in nested::OPTIMIZER_KEYS.iter().filter(|_| !with_optimizer) {
            // A pattern that matches nothing would get a note.
            let is_used = |text: &String| {
                let pattern = Pattern::new(text).expect("a sound pattern");
                nested
                    .names()
                    .chain(nested.entries())
                    .any(|name| pattern.matches(name))
            };
            selection.skip.extend(
                [format!("{key}.*"), format!("*.{key}.*")]
                    .into_iter()
                    .filter(is_used),
            );
        }
        nested.selected(&selection)
    }
}

impl Training<'_> {
    fn into_live_model(mut self, beside: Option<Optimizer>, keys: Keys<'_>) -> Result<Checkpoint> {
        let config = self.config.take().expect("converting found one");
        // A live model has a tied weight under both its names.
        if let Some((embedding, head)) = hugging_face::tied_pair(&self.weights, &config)
            && let Some(view) = self.weights.get(&embedding).cloned()
        {
            self.weights.insert(head, view);
        }
        let source = self.source;
        for views in self.all_views() {
            *views = hugging_face::live(source, std::mem::take(views), &config)?;
        }
        let mut optimizer = self.optimizer.take();
        let mut progress = Value::None;
        if let Some(optimizer) = &mut optimizer {
            progress = self.progress();
            progress.remove("args");
            for name in PROGRESS_ARGUMENTS {
                progress.set(name, self.args().get(name).clone());
            }
            progress.set("param_groups", Value::list(optimizer.groups.clone()));
            progress.set("grad_scaler", optimizer.scaler.clone());
            progress.set("use_distributed_optimizer", optimizer.is_distributed);
            // Megatron's groups are the matrices and the vectors, and do not list their members.
            optimizer.groups.retain(|group| !is_for_experts(group));
            for group in &mut optimizer.groups {
                let has_matrices = is_decayed(group);
                let parameters = optimizer.states.values().take(1).flatten();
                let members = parameters.filter(|(_, view)| (view.shape.len() > 1) == has_matrices);
                // A live model has no prediction layers.
                let is_live = |name: &&String| {
                    !config
                        .known
                        .iter()
                        .any(|known| known.is_beside_the_decoder(name))
                };
                name_members(group, members.map(|(name, _)| name).filter(is_live));
            }
        }
        self.config = Some(config);
        let weights = std::mem::take(&mut self.weights);
        let empty = self.checkpoint(Views::new())?;
        let mut live = empty.nest(weights, optimizer.or(beside), keys)?;
        if progress.is_dict() {
            let entries = &mut live.dict.state.entries;
            entries.insert(MEGATRON_ENTRY.into(), Entry::Parsed(progress));
        }
        Ok(live)
    }

    /// Megatron's top dict, without what only fits the optimizer and the ranks that saved it.
    pub fn progress(&self) -> Value {
        let mut progress = self.common.clone();
        let stale = ["optimizer", "content_metadata", "rerun_state_machine"];
        remove_all(&mut progress, &stale);
        progress
    }
}
