//! A checkpoint's model and optimizer, on their way from one convention to another.

mod leftovers;
mod optimizer;
mod progress;

use shardwright_families::AnyConfig;

use super::megatron::prediction;
use super::settings::{Settings, Unaccounted};
use super::{
    Filter, Names, hugging_face, megatron, named_state, nested, refuse, torch_dist, torchtitan,
};
use crate::Checkpoint;
use crate::error::{Error, Result};
use crate::megatron::Args;
use crate::megatron::names::{self, EMBEDDING, HEAD, LAYERS, Layer, PREDICTIONS};
use crate::optimizer::{Optimizer, STATE_PREFIX, STEP, unmatched, with_states};
use crate::pickle::Value;
use crate::view::Views;

/// The name by which the rows of a vocabulary past the config's are skipped.
const PADDING_ROWS: &str = "config.padding_rows";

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
    /// Whether that was made from the trainer's arguments, or changed.
    has_made_config: bool,
    pub notes: Vec<String>,
}

impl<'a> Training<'a> {
    pub fn of(source: &'a Checkpoint, filter: &'a Filter, with_optimizer: bool) -> Result<Self> {
        let mut rest = source.views();
        rest.retain(|name, _| !filter.skips(name));
        let (names, mut weights) = nested::take_model(source, &mut rest)?;
        let fault = |problem: String| Error::invalid(source.path(), problem);
        let with_optimizer = with_optimizer && !filter.skips(STATE_PREFIX);
        let common = progress::common_of(source, with_optimizer)?;
        let mut optimizer = match (&source.optimizer, names) {
            _ if !with_optimizer => None,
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
        leftovers::check_tensors(source, filter, &rest, with_optimizer)?;
        leftovers::check_entries(source, filter, with_optimizer)?;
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
            notes: Vec::new(),
        };
        if names == Names::Megatron {
            let args = training.args();
            if let Some(own) = &mut training.optimizer {
                optimizer::finish(source, &args, own, &training.weights)
                    .map_err(Error::of_optimizer)?;
            }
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

    /// Megatron's towers number their layers and experts in ways of their own.
    fn refuse_other_modules(&self) -> Result<()> {
        let known = ["decoder.final_", "embedding.", "output_layer."];
        let is_beside_prediction = |name: &str| {
            let modules = names::BESIDE_PREDICTION.map(names::module_of);
            names::numbered(name, PREDICTIONS)
                .is_some_and(|(_, part)| modules.contains(&names::module_of(part)))
        };
        let is_other = |name: &&String| {
            Layer::of(name).is_none()
                && !is_beside_prediction(name)
                && !known.iter().any(|start| name.starts_with(start))
        };
        let others = self.weights.keys().filter(is_other);
        let others = Vec::from_iter(others.map(|name| format!("{name:?}")));
        let heading = "only the embedding, the decoder, its prediction layers and the output layer can be converted; \
            --skip leaves out these tensors";
        refuse(self.source, heading, &others)
    }

    /// To the names of Hugging Face's files, checked against the config.
    pub fn convert_to_hf(&mut self) -> Result<()> {
        let (source, args, names) = (self.source, self.args(), self.names);
        let mut faults = Vec::new();
        if names == Names::Megatron {
            self.refuse_other_modules()?;
            let mut settings = Settings::new(source, self.filter, &self.weights);
            settings.account_for(&args, self.config.as_ref())?;
            if let Some(config) = &self.config {
                settings.compare(&args, config)?;
                if let Some(changed) = settings.without_skipped_keys(config)? {
                    self.config = Some(changed);
                    self.has_made_config = true;
                }
            } else {
                let made = settings.make_config(&args)?;
                self.notes.push(format!(
                    "its config was made from the trainer's arguments, as a {} model; it has no tokenizer",
                    made.model_type
                ));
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
        if names == Names::Torchtitan {
            torchtitan::compare(source, self.filter, &self.weights, &config)?;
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
        self.trim_vocabulary(&config)?;
        if let Some(known) = config.known.as_ref().filter(|_| names == Names::Megatron) {
            for (copy, original) in prediction::copies(&self.weights, known) {
                let view = self.weights.get(&original).cloned();
                self.weights.extend(view.map(|view| (copy, view)));
            }
        }
        let notes = &mut self.notes;
        hugging_face::check(source, &self.weights, &config, self.filter, faults, notes)?;
        self.names = Names::HuggingFace;
        self.config = Some(config);
        Ok(())
    }

    /// Only Megatron's arguments say which rows are padding. In any other state, they may be words that were added.
    fn trim_vocabulary(&mut self, config: &AnyConfig) -> Result<()> {
        let Some(known) = config
            .known
            .as_ref()
            .filter(|known| known.has_known_names())
        else {
            return Ok(());
        };
        let words = u64::from(known.model().architecture().vocab);
        let head_bias = known
            .head_name()
            .map(|head| head.replace(".weight", ".bias"));
        let mut padded = Vec::from_iter(
            [Some(known.embedding_name()), known.head_name(), head_bias]
                .into_iter()
                .flatten(),
        );
        padded.retain(|name| {
            self.filter.keeps(name)
                && self
                    .weights
                    .get(name)
                    .is_some_and(|view| view.rows() > words)
        });
        let mut left = Unaccounted::new(self.filter);
        for name in &padded {
            let rows = self.weights[name].rows();
            left.add(
                PADDING_ROWS,
                format!("{name:?} has {rows} rows, and the config says {words}"),
            );
        }
        let remedy = "if they are words, give a config that counts them; if they are padding to be dropped, ";
        left.refuse(
            self.source,
            "its vocabulary is longer than the config's",
            remedy,
        )?;
        for views in self.all_views() {
            for name in &padded {
                if let Some(view) = views.get_mut(name) {
                    *view = view
                        .with_rows(words)
                        .map_err(|problem| Error::tensor(name, problem))?;
                }
            }
        }
        Ok(())
    }

    /// To Megatron's names, with the arguments that describe the model to that trainer or to MindSpeed-LLM.
    pub fn convert_to_megatron(&mut self, for_mindspeed: bool) -> Result<Args> {
        if self.names == Names::Megatron {
            self.refuse_other_modules()?;
            return self.own_args(for_mindspeed);
        }
        self.convert_to_hf()?;
        let config = self.config.take().expect("checked just now");
        megatron::require(&config)?;
        if config.is_quantised() {
            return Err(Error::options(
                "Megatron's forms hold unquantised weights, and this config has a quantization_config",
            ));
        }
        let (source, filter) = (self.source, self.filter);
        for views in self.all_views() {
            views.retain(|name, _| !filter.skips(name));
        }
        for (copy, original) in prediction::copies(&self.weights, megatron::require(&config)?.0) {
            if let (Some(ours), Some(theirs)) =
                (self.weights.get(&copy), self.weights.get(&original))
                && !source.same_bits(&copy, ours, source, theirs)?
            {
                let problem = format!(
                    "Megatron has {original:?} in its place, which differs; --skip {copy} goes on"
                );
                return Err(Error::tensor(&copy, problem));
            }
            self.remove(&copy);
        }
        let mut faults = Vec::new();
        for views in self.all_views() {
            *views = megatron::from_hf(std::mem::take(views), &config, &mut faults)?;
        }
        let mut args = Args(Value::empty_dict());
        Settings::new(source, filter, &self.weights).describe(&config, for_mindspeed, &mut args)?;
        let heading = "Megatron's model does not fit these tensors; --skip leaves out those that it need not have";
        refuse(source, heading, &faults)?;
        prediction::check(source, &self.weights)?;
        self.names = Names::Megatron;
        self.config = Some(config);
        Ok(args)
    }

    /// A run that stays with its trainer keeps its arguments, whatever they are. The other trainer needs them in its
    /// own words, and a config completes those that MindSpeed-LLM's converter or a bare save left.
    fn own_args(&self, for_mindspeed: bool) -> Result<Args> {
        let mut args = self.args();
        let stays = args.is_complete() && args.is_mindspeed() == for_mindspeed;
        let mut settings = Settings::new(self.source, self.filter, &self.weights);
        match self
            .config
            .as_ref()
            .filter(|config| megatron::require(config).is_ok())
        {
            Some(config) if stays => settings.compare(&args, config)?,
            Some(config) => {
                settings.account_for(&args, Some(config))?;
                settings.compare(&args, config)?;
                settings.describe(config, for_mindspeed, &mut args)?;
            }
            None if args.is_complete() && !stays => settings.translate(for_mindspeed, &mut args)?,
            None => {}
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
