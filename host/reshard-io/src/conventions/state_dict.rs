//! A checkpoint as the nested dict that PyTorch's `get_state_dict` gives a live job.

use super::{Filter, Names, Selection, Training, hugging_face, nested};
use crate::error::Result;
use crate::megatron::optimizer::{is_decayed, is_for_experts};
use crate::optimizer::{Optimizer, STEP};
use crate::pickle::Value;
use crate::state_dict::{Entry, TrainerState};
use crate::view::{self, View, Views};
use crate::{Checkpoint, Dtype, Format};

/// The entry that keeps what Megatron needs to take a run back.
pub(crate) const MEGATRON_ENTRY: &str = "megatron";
/// The arguments that count what a run has consumed.
pub(crate) const PROGRESS_ARGUMENTS: [&str; 3] = [
    "consumed_train_samples",
    "consumed_valid_samples",
    "skipped_train_samples",
];

/// The dotted keys that the model and the optimizer lie under.
#[derive(Clone, Copy)]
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
        let keys = Vec::from_iter(
            under
                .split('.')
                .filter(|key| !key.is_empty())
                .map(Value::from)
                .chain(keys.iter().cloned()),
        );
        let name = Vec::from_iter(
            keys.iter()
                .map(|key| key.text().map_or_else(|| key.to_string(), str::to_owned)),
        )
        .join(".");
        self.state.nesting.insert(name.clone(), Value::tuple(keys));
        name
    }

    fn add_tensor(&mut self, under: &str, keys: &[&str], view: View) {
        let name = self.name(under, &Vec::from_iter(keys.iter().map(|&key| key.into())));
        self.views.insert(name, view);
    }

    fn add_optimizer(&mut self, under: &str, optimizer: Optimizer, step: Option<f64>) {
        let scalar = |step: f64| {
            View::constant(
                Dtype::F32,
                view::shape(&[]).expect("a scalar"),
                (step as f32).to_bits().into(),
            )
        };
        let step = step
            .map(scalar)
            .filter(|_| !optimizer.states.contains_key(STEP));
        for (state, views) in optimizer.states {
            for (parameter, view) in views {
                step.iter().for_each(|step| {
                    self.add_tensor(under, &["state", &parameter, STEP], step.clone())
                });
                self.add_tensor(under, &["state", &parameter, &state], view);
            }
        }
        for (number, group) in (0u64..).zip(&optimizer.groups) {
            for (key, value) in group.named() {
                let name = self.name(under, &["param_groups".into(), number.into(), key.into()]);
                self.state
                    .entries
                    .insert(name, Entry::Parsed(value.clone()));
            }
        }
    }
}

impl Checkpoint {
    /// How many steps an optimizer of this checkpoint has taken.
    pub(crate) fn steps(&self, optimizer: &Optimizer) -> Result<Option<f64>> {
        match optimizer
            .step
            .view()
            .filter(|view| view.shape.elements() == 1)
        {
            Some(view) => Ok(self.numbers(STEP, view)?.pop()),
            None => Ok(optimizer.step.number()),
        }
    }

    /// With the state of a packed optimizer among its tensors and entries.
    pub(crate) fn unpacked(&self) -> Result<Self> {
        self.nest(
            self.views(),
            self.optimizer
                .as_ref()
                .map(|packed| packed.unpack())
                .transpose()?,
            Keys {
                model: None,
                optimizer: None,
            },
        )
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
        let models = nested::models(self.tensors().map(|tensor| tensor.name()));
        let is_megatron = models.iter().any(|(_, names)| *names == Names::Megatron);
        let is_saved_model = matches!(
            self.format(),
            Format::Safetensors | Format::RankFiles | Format::TorchSave
        ) && self.has_config()
            && models
                .iter()
                .all(|model| *model == (String::new(), Names::HuggingFace))
            && self.state.entries.is_empty()
            && !self.tensors().any(|tensor| {
                nested::is_optimizer_state(tensor.name()) || tensor.name().contains(".lora_")
            });
        let nested = if is_megatron || is_saved_model {
            let mut training = Training::of(self, &filter, with_optimizer)?;
            training.convert_to_hf()?;
            training.into_live_model(keys)?
        } else {
            let packed = self
                .optimizer
                .as_ref()
                .filter(|_| with_optimizer && filter.keeps_optimizer());
            self.nest(
                self.views(),
                packed.map(|packed| packed.unpack()).transpose()?,
                keys,
            )?
        };
        let mut selection = selection.clone();
        if !with_optimizer
            && nested
                .tensors()
                .any(|tensor| nested::is_optimizer_state(tensor.name()))
        {
            selection.skip.extend(
                ["optim*", "*.optim*"]
                    .into_iter()
                    .filter(|pattern| nested.matches(pattern))
                    .map(str::to_owned),
            );
        }
        nested.selected(&selection)
    }

    fn matches(&self, pattern: &str) -> bool {
        glob::Pattern::new(pattern)
            .is_ok_and(|pattern| self.tensors().any(|tensor| pattern.matches(tensor.name())))
    }
}

impl Training<'_> {
    fn into_live_model(mut self, keys: Keys<'_>) -> Result<Checkpoint> {
        let config = self
            .config
            .take()
            .expect("Hugging Face's names come with a config");
        if let Some((embedding, head)) = hugging_face::tied_pair(&self.weights, &config) {
            // A live model has a tied weight under both its names.
            self.weights.extend(
                self.weights
                    .get(&embedding)
                    .cloned()
                    .map(|view| (head, view)),
            );
        }
        let source = self.source;
        self.for_each(|views| {
            *views = hugging_face::live(source, std::mem::take(views), &config)?;
            Ok(())
        })?;
        self.config = Some(config);
        let mut optimizer = self.optimizer.take();
        let mut progress = self.common.clone();
        if let Some(optimizer) = &mut optimizer {
            [
                "args",
                "optimizer",
                "content_metadata",
                "rerun_state_machine",
            ]
            .iter()
            .for_each(|key| progress.remove(key));
            PROGRESS_ARGUMENTS
                .iter()
                .for_each(|name| progress.set(name, self.args().get(name).clone()));
            progress.set("param_groups", Value::list(optimizer.groups.clone()));
            progress.set("grad_scaler", optimizer.scaler.clone());
            progress.set("use_distributed_optimizer", optimizer.is_distributed);
            // Megatron's groups are the matrices and the vectors, and do not list their members.
            optimizer.groups.retain(|group| !is_for_experts(group));
            let parameters = optimizer
                .states
                .values()
                .next()
                .cloned()
                .unwrap_or_default();
            for group in &mut optimizer.groups {
                let members = parameters
                    .iter()
                    .filter(|(_, view)| (view.shape.len() > 1) == is_decayed(group));
                let members = Value::list(members.map(|(name, _)| name.as_str().into()));
                group.set("params", members);
            }
        }
        let (has_optimizer, weights) = (optimizer.is_some(), std::mem::take(&mut self.weights));
        let mut live = self
            .checkpoint(Views::new())?
            .nest(weights, optimizer, keys)?;
        if has_optimizer && progress.is_dict() {
            live.dict
                .state
                .entries
                .insert(MEGATRON_ENTRY.into(), Entry::Parsed(progress));
        }
        Ok(live)
    }
}
