//! A checkpoint's model and optimizer, on their way from one convention to another.

use shardwright_families::AnyConfig;
use shardwright_reshard_math::Region;

use super::{
    Filter, Names, arguments, hugging_face, made_config, megatron, named_state, nested, refuse,
    torch_dist, torchtitan,
};
use crate::Checkpoint;
use crate::error::{Error, Result};
use crate::megatron::names::{self, EMBEDDING, HEAD, LAYERS};
use crate::megatron::{Args, COMMON_ENTRY};
use crate::optimizer::{MASTER, Optimizer, STATE_PREFIX, STEP, unmatched, with_states};
use crate::pickle::Value;
use crate::state_dict::Tensor;
use crate::view::{View, Views};

/// A checkpoint taken apart into its model, its optimizer and Megatron's top dict.
pub(crate) struct Training<'a> {
    pub source: &'a Checkpoint,
    filter: &'a Filter,
    pub names: Names,
    pub weights: Views,
    pub optimizer: Option<Optimizer>,
    /// `None` unless Megatron saved it.
    pub common: Value,
    /// Whether the source is Megatron's with a dimension for the layers.
    pub stacks_layers: bool,
    pub config: Option<AnyConfig>,
    /// Whether that was made from the trainer's arguments.
    has_made_config: bool,
    pub notes: Vec<String>,
}

impl<'a> Training<'a> {
    pub fn of(source: &'a Checkpoint, filter: &'a Filter, with_optimizer: bool) -> Result<Self> {
        let mut rest = source.views();
        rest.retain(|name, _| !filter.skips(name));
        let (names, mut weights) = nested::take_model(source, &mut rest)?;
        let listed = source.entry(COMMON_ENTRY)?.unwrap_or_default();
        let common = listed.at(0).clone();
        let fault = |problem: String| Error::invalid(source.path(), problem);
        let mut optimizer = match (&source.optimizer, names) {
            _ if !with_optimizer || filter.skips(STATE_PREFIX) => None,
            (Some(packed), _) => Some(packed.unpack()?),
            (None, Names::Megatron) => {
                torch_dist::take_optimizer(source, &common, &mut rest, &weights)
                    .map_err(|problem| unmatched(source.path(), problem))?
            }
            (None, _) => named_state::take_optimizer(source, &mut rest, &weights)?,
        };
        if let Some(optimizer) = &mut optimizer {
            if names != Names::Megatron {
                named_state::require_one_adam(source, optimizer)?;
            }
            optimizer.states.remove(STEP);
        }
        let mut notes = Vec::new();
        rest.retain(|name, _| with_optimizer || !nested::is_optimizer_state(name));
        if let Some(name) = rest.keys().next() {
            notes.push(format!(
                "{} tensors, such as {name:?}, are not the model's and are left out",
                rest.len()
            ));
        }
        weights.retain(|name, _| {
            !name.ends_with("rotary_emb.inv_freq") && !name.ends_with("local_tokens_per_expert")
        });
        let is_stack =
            |name: &String| name.starts_with(LAYERS) && names::numbered(name, LAYERS).is_none();
        let stacks_layers = weights.keys().any(is_stack);
        if names == Names::Megatron {
            weights = torch_dist::whole(weights).map_err(fault)?;
        }
        let mut training = Self {
            source,
            filter,
            names,
            weights,
            optimizer,
            common,
            stacks_layers,
            config: source.read_config()?,
            has_made_config: false,
            notes,
        };
        if names == Names::Megatron {
            if let Some(optimizer) = &training.optimizer {
                check_optimizer(source, optimizer, &training.weights)
                    .map_err(Error::of_optimizer)?;
            }
            let args = training.args();
            for whole in training.all_views() {
                megatron::from_mindspeed_latent(whole, &args).map_err(fault)?;
            }
            if args.is_tied() {
                training.drop_last_stages_embedding()?;
            }
        }
        Ok(training)
    }

    pub fn args(&self) -> Args {
        Args::of(&self.common)
    }

    /// The weights and each of the optimizer's states, all of which are converted alike.
    pub fn all_views(&mut self) -> impl Iterator<Item = &mut Views> {
        with_states(&mut self.weights, &mut self.optimizer)
    }

    fn remove(&mut self, name: &str) {
        for views in self.all_views() {
            views.remove(name);
        }
    }

    /// Under pipeline parallelism, the legacy form has a tied embedding twice.
    fn drop_last_stages_embedding(&mut self) -> Result<()> {
        if let (Some(head), Some(embedding)) = (self.weights.get(HEAD), self.weights.get(EMBEDDING))
            && !self.source.same_bits(HEAD, head, self.source, embedding)?
        {
            let problem = "its args tie it to the embedding, but it has other values";
            return Err(Error::tensor(HEAD, problem));
        }
        self.remove(HEAD);
        Ok(())
    }

    /// Megatron's prediction layers and towers number their layers and experts in ways of their own.
    fn refuse_other_modules(&self) -> Result<()> {
        let known = [LAYERS, "decoder.final_", "embedding.", "output_layer."];
        let is_other = |name: &&String| !known.iter().any(|start| name.starts_with(start));
        let others = self.weights.keys().filter(is_other);
        let others = Vec::from_iter(others.map(|name| format!("{name:?}")));
        let heading = "only the embedding, the decoder and the output layer can be converted; skip these tensors";
        refuse(self.source, heading, &others)
    }

    /// To the names of Hugging Face's files, checked against the config.
    pub fn convert_to_hf(&mut self) -> Result<()> {
        let (source, args, names) = (self.source, self.args(), self.names);
        let mut faults = Vec::new();
        if names == Names::Megatron {
            self.refuse_other_modules()?;
            let heading = "Hugging Face's models have nothing for these of the trainer's settings";
            refuse(source, heading, &arguments::unmapped(&args))?;
            if let Some(config) = &self.config {
                arguments::compare(&args, config, &mut faults, &mut self.notes);
            } else {
                let made = made_config::config_from(&args, &self.weights, &mut self.notes)?;
                self.config = Some(made);
                self.has_made_config = true;
            }
        }
        let lack = || Error::no_config("which Hugging Face's names need");
        let config = self.config.take().ok_or_else(lack)?;
        if config.model_type.is_empty() {
            return Err(Error::options(
                "the config has no model_type; is it a Hugging Face config.json?",
            ));
        }
        for views in self.all_views() {
            let own = std::mem::take(views);
            *views = match names {
                Names::HuggingFace => {
                    hugging_face::saved(super::auto_ep::to_live(own), &config, &mut faults)
                }
                Names::Torchtitan => torchtitan::to_hf(own, &config, &mut faults)?,
                Names::Megatron => megatron::to_hf(own, &config, &mut faults)?,
            };
        }
        if let Some((embedding, head)) = hugging_face::tied_pair(&self.weights, &config) {
            hugging_face::drop_tied_head(source, &mut self.weights, &embedding, &head)?;
            self.remove(&head);
        }
        let notes = &mut self.notes;
        hugging_face::check(source, &self.weights, &config, self.filter, faults, notes)?;
        self.names = Names::HuggingFace;
        self.config = Some(config);
        Ok(())
    }

    /// To Megatron's names. A model that has them is left alone, whatever its settings.
    pub fn convert_to_megatron(&mut self, for_mindspeed: bool) -> Result<Args> {
        let mut args = self.args();
        let own = self.names == Names::Megatron;
        // MindSpeed-LLM's converter leaves out most of Megatron's arguments, and a bare save all of them.
        let is_sparse = args.count("num_query_groups").is_none() || for_mindspeed;
        let described = match &self.config {
            Some(config) if own && is_sparse => arguments::args_from(config, for_mindspeed).ok(),
            _ => None,
        };
        for (key, value) in described.iter().flat_map(|described| described.0.named()) {
            if args.get(key).is_none() {
                args.set(key, value.clone());
            }
        }
        if own {
            self.refuse_other_modules()?;
        } else {
            self.convert_to_hf()?;
            let config = self.config.take().expect("checked just now");
            let filter = self.filter;
            let mut faults = Vec::new();
            args = arguments::args_from(&config, for_mindspeed)?;
            for views in self.all_views() {
                views.retain(|name, _| !filter.skips(name));
                *views = megatron::from_hf(std::mem::take(views), &config, &mut faults)?;
            }
            let heading =
                "Megatron's model does not fit these tensors; skip those that it need not have";
            refuse(self.source, heading, &faults)?;
            self.names = Names::Megatron;
            self.config = Some(config);
        }
        Ok(args)
    }

    /// A checkpoint of these tensors, with the config and the notes so far.
    pub fn checkpoint(&self, views: Views) -> Result<Checkpoint> {
        let mut checkpoint = self.source.with_views(views)?;
        checkpoint.is_converted = true;
        checkpoint.notes.extend(self.notes.iter().cloned());
        if let Some(made) = self.config.as_ref().filter(|_| self.has_made_config) {
            checkpoint.config_text = Some(crate::config::text_of(&made.json));
        }
        if let Some(dtype) = self.filter.dtype {
            checkpoint.set_config_dtype(dtype)?;
        }
        Ok(checkpoint)
    }
}

/// Fails if a state has holes, as when a rank's file is lost.
///
/// Flat buffers name nothing, so a wrong guess at their order would go unnoticed. But they hold the
/// f32 weights too, which must be the model's own.
fn check_optimizer(source: &Checkpoint, optimizer: &Optimizer, weights: &Views) -> Result<()> {
    for (state, views) in &optimizer.states {
        for (name, view) in views {
            if let Err(error) = Tensor::whole(name, view.clone()) {
                let problem = format!("its optimizer lacks some of {state}: {error}");
                return Err(Error::incomplete(source.path(), problem));
            }
        }
    }
    let masters = optimizer.states.get(MASTER);
    for (name, master) in masters
        .filter(|_| optimizer.is_from_unnamed_buffers)
        .into_iter()
        .flatten()
    {
        let is_alike = |weight: &&View| weight.shape == master.shape && weight.shape.elements() > 0;
        if let Some(weight) = weights.get(name).filter(is_alike)
            && !has_the_ends_of(source, name, weight, master)?
        {
            let problem = format!(
                "its optimizer's flat buffers do not hold tensor {name:?} where Megatron's usual order has it"
            );
            return Err(Error::invalid(source.path(), problem));
        }
    }
    Ok(())
}

/// Whether the first and the last few elements of `weight` are those of `master`, rounded.
fn has_the_ends_of(source: &Checkpoint, name: &str, weight: &View, master: &View) -> Result<bool> {
    const SAMPLE: u64 = 16;
    let mut size = vec![1; weight.shape.len()];
    if let Some((size, &len)) = size.last_mut().zip(weight.shape.last()) {
        *size = SAMPLE.min(len);
    }
    let last = Vec::from_iter(weight.shape.iter().zip(&size).map(|(len, size)| len - size));
    // bf16 keeps 8 bits, and f16 nothing below 2^-24.
    let differ = |(ours, theirs): (f64, f64)| (ours - theirs).abs() > theirs.abs() / 128.0 + 1e-7;
    for start in [vec![0; size.len()], last] {
        let corner = Region::new(&start, &size).expect("a part of the tensor");
        let numbers = |view: &View| source.numbers(name, &view.crop(&corner));
        if std::iter::zip(numbers(weight)?, numbers(master)?).any(differ) {
            return Ok(false);
        }
    }
    Ok(true)
}
