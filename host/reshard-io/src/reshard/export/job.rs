//! A whole model and its run, made ready for a Megatron or MindSpeed job of other degrees.

use std::path::Path;

use shardwright_cost_model::{JobOptimizer, TrainerJob};

use super::degrees::{Dealt, check_degrees, pad_vocabulary};
use super::run::{adopt, complete, generators};
use super::{ExportOptions, OptimizerForm, Trainer, setup};
use crate::conventions::settings::model_flags;
use crate::conventions::{self, Filter, Training};
use crate::error::{Error, Result};
use crate::megatron::flat::{self, Parameter};
use crate::megatron::names::{self, EMBEDDING, HEAD};
use crate::megatron::{self, Args, Dialect, Grid, Holder, Position, halves};
use crate::optimizer::{Optimizer, with_states};
use crate::pickle::{Array, Value};
use crate::publish::Output;
use crate::view::Views;
use crate::{Checkpoint, ReshardOptions};

/// The oldest `checkpoint_version` whose tensors lie as today's do.
const VERSION: f64 = 3.0;

#[derive(Debug)]
pub(super) struct MegatronJob {
    /// The weights, with the config and the notes.
    pub checkpoint: Checkpoint,
    pub weights: Views,
    pub optimizer: Option<Optimizer>,
    pub steps: f64,
    /// The checkpoint's top dict, without the model, the optimizer and the generators.
    pub common: Value,
    pub args: Args,
    /// The job that will load it, and the flags that it must have.
    pub setup: TrainerJob,
    pub flags: Vec<String>,
    /// Whether that job has the release of Megatron that saved the source.
    pub is_own_release: bool,
    pub grid: Grid,
    pub dialect: Dialect,
    pub experts: u32,
    pub dealt: Dealt,
    pub numbers_layers: bool,
    /// The generators' state for each stage and tensor-parallel rank, or for none.
    pub rng: Vec<Value>,
    /// `iter_0000100` or `release`.
    pub folder: String,
}

impl MegatronJob {
    pub fn new(
        source: &Checkpoint,
        options: &ExportOptions,
        layout: &ReshardOptions,
    ) -> Result<Self> {
        let is_mindspeed = options.trainer == Trainer::MindSpeed;
        check_options(options, layout)?;
        let filter = Filter::new(&options.selection)?;
        let mut training = Training::of(source, &filter, options.optimizer != OptimizerForm::None)?;
        let source_args = training.args();
        let was_megatron = training.names == conventions::Names::Megatron;
        let mut args = training.convert_to_megatron(is_mindspeed)?;
        filter.apply(source, None, &mut training.weights, &mut training.notes)?;
        if args.is_set("untie_embeddings_and_output_weights")
            && !training.weights.contains_key(HEAD)
        {
            let problem = "it is missing, and the model does not tie it to the embedding";
            return Err(Error::tensor(HEAD, problem));
        }

        let progress = Some(training.progress()).filter(Value::is_dict);
        let mut common = progress.unwrap_or_else(Value::empty_dict);
        let mut steps = 0.0;
        let mut run_flags = Vec::new();
        if let Some(optimizer) = &mut training.optimizer {
            steps = source.steps(optimizer)?.unwrap_or(0.0);
            if !was_megatron {
                run_flags = adopt(
                    source,
                    optimizer,
                    steps,
                    &mut common,
                    &mut args,
                    &mut training.notes,
                )?;
            }
        }

        let setup = setup::choose(&training, &args, &layout.to_sharding()?, options)?;
        let is_own_release = source_args.has("world_size")
            && source_args.is_mindspeed() == is_mindspeed
            && options.planned.is_none();
        let has_low_halves =
            training.optimizer.is_some() && setup.optimizer == JobOptimizer::LowHalves;
        if setup.has_rank_files || has_low_halves {
            if is_own_release {
                setup::check_packing(source, &filter, &args)?;
            }
            megatron::remove_all(&mut args.0, &setup::OTHER_PACKINGS);
        }
        let grid = Grid {
            tp: setup.tp,
            pp: setup.pp,
            ep: setup.ep,
            etp: setup.etp,
            tp_extends_ep: false,
        };
        let experts = names::count_experts(&training.weights);
        let dialect = Dialect {
            is_mindspeed,
            transformer_engine: setup.transformer_engine,
            is_latent: names::is_latent(&training.weights),
            grouped_gemm: setup.grouped_experts == Some(true),
            has_older_predictions: is_own_release && Dialect::of(&args).has_older_predictions,
            ..Dialect::of(&args)
        };
        check_degrees(&grid, &args, &dialect, experts, &training.weights)?;
        let rows = pad_vocabulary(&mut training, &args, setup.vocab_multiple, grid.tp)?;
        setup::record_layout(&mut args, &setup);
        setup::record_model(&mut args, &training, rows, is_mindspeed);
        let was_numbered = was_megatron
            && source.format() == crate::Format::TorchNative
            && !training.stacks_layers;
        let numbers_layers = number_layers(
            &training.weights,
            &setup,
            &mut args,
            options.numbered_layers || was_numbered,
        );
        for whole in training.all_views().filter(|_| is_mindspeed) {
            let fault = |problem| Error::invalid(source.path(), problem);
            conventions::megatron::to_mindspeed_latent(whole).map_err(fault)?;
            if setup.splits_up_projections {
                conventions::megatron::split_up_projections(whole, &args).map_err(fault)?;
            }
        }

        let mut optimizer = training.optimizer.take();
        if let Some(optimizer) = &mut optimizer {
            setup::check_optimizer(&setup)?;
            setup::record_optimizer(&mut args, &setup, options.planned.is_some());
            optimizer.is_distributed = setup.optimizer != JobOptimizer::Plain;
            complete(source, optimizer, &training.weights).map_err(Error::of_optimizer)?;
            if setup.optimizer == JobOptimizer::LowHalves {
                halves::split(source, &mut training.weights, optimizer)?;
            }
        }
        let rng = generators(source, &source_args, &grid, !setup.has_rank_files)?;
        args.set("no_save_rng", rng.is_empty());
        let iteration = iteration_of(source, &common, &source_args)
            .max((is_mindspeed || optimizer.is_some()).into());
        let version = common.get("checkpoint_version").number().unwrap_or(VERSION);
        common.set(
            "args",
            Value::instance("argparse", "Namespace", args.0.clone()),
        );
        common.set(
            "checkpoint_version",
            if is_own_release {
                version.max(VERSION)
            } else {
                VERSION
            },
        );
        common.set("iteration", iteration);

        let mut job = Self {
            checkpoint: training.checkpoint(training.weights.clone())?,
            weights: training.weights,
            optimizer,
            steps,
            common,
            args,
            dealt: Dealt::of(&setup),
            setup,
            flags: Vec::new(),
            is_own_release,
            grid,
            dialect,
            experts,
            numbers_layers,
            rng,
            folder: match iteration {
                0 => megatron::RELEASE.into(),
                _ => megatron::iteration_folder(iteration),
            },
        };
        job.flags = [job.own_flags(rows), run_flags].concat();
        Ok(job)
    }

    /// Megatron only prints the names that it misses, and trains on with random weights in their place.
    fn own_flags(&self, rows: u64) -> Vec<String> {
        let joined = |flags: Vec<Vec<String>>| flags.into_iter().map(|words| words.join(" "));
        let mut flags = Vec::from_iter(joined(self.setup.weight_flags()));
        flags.push(format!("--padded-vocab-size {rows}"));
        let counts_slots = !self.setup.empty_slots.is_empty();
        let model = model_flags(&self.args, self.setup.is_mindspeed).into_iter();
        flags.extend(model.filter(|flag| !(counts_slots && flag.starts_with("--num-layers "))));
        if self.folder == megatron::RELEASE {
            return flags;
        }
        if self.optimizer.is_none() {
            flags.push("--no-load-optim".into());
        } else {
            flags.extend(joined(self.setup.optimizer_flags()));
            let is_flat = match self.setup.optimizer {
                JobOptimizer::Plain => false,
                JobOptimizer::LowHalves => true,
                _ => self.setup.has_rank_files,
            };
            if is_flat && self.setup.overlaps_gradients {
                flags.push(format!(
                    "--ddp-bucket-size {}",
                    flat::bucket_size(&self.args)
                ));
            }
        }
        if self.rng.is_empty() && self.setup.has_rank_files {
            flags.push("--no-load-rng".into());
        }
        flags
    }

    /// Gives the last stage its own copy of a tied embedding, as rank files and flat buffers have it.
    pub fn copy_tied_head(&mut self) {
        for whole in with_states(&mut self.weights, &mut self.optimizer) {
            if self.grid.pp > 1 && !whole.contains_key(HEAD) {
                whole.insert(HEAD.into(), whole[EMBEDDING].clone());
            }
        }
    }

    /// A rank's tensors of one chunk, in the order in which it registers them. `modules` is that order in a layer.
    pub fn parameters(
        &self,
        holder: Holder,
        chunk: usize,
        modules: &[&str],
    ) -> Result<Vec<Parameter>, String> {
        let position = Position {
            grid: self.grid,
            holder,
            dialect: self.dialect,
            experts: self.experts,
        };
        let layers = self.dealt.chunks[chunk].iter().copied();
        let slots = position.chunk(
            &self.weights,
            chunk,
            self.dealt.chunks.len(),
            layers,
            modules,
        )?;
        let dtype = self.parameter_type();
        let parameter = |slot: megatron::Slot| {
            let Array { shape, .. } = slot.take(&self.weights)?;
            Ok(Parameter { slot, dtype, shape })
        };
        slots.into_iter().map(parameter).collect()
    }
}

/// Adds the file that names the iteration to load, which marks the checkpoint as complete.
pub(super) fn add_tracker<'a>(folder: &'a str, output: &mut Output<'a>) {
    let name = folder.trim_start_matches("iter_").trim_start_matches('0');
    output.add_text(megatron::TRACKER, name);
}

/// Refuses the options that mean nothing for Megatron's forms.
fn check_options(options: &ExportOptions, layout: &ReshardOptions) -> Result<()> {
    if layout.fsdp.is_some() {
        return Err(Error::options(
            "Megatron's forms do not depend on data parallelism, so they take no fsdp degree",
        ));
    }
    if !options.selection.only.is_empty() {
        return Err(Error::options(
            "Megatron's forms hold a whole model, so tensors can be skipped but not picked",
        ));
    }
    Ok(())
}

/// Whether `torch_dist` numbers the layers, as a job does whose layers may differ. The arguments then say so too.
fn number_layers(weights: &Views, job: &TrainerJob, args: &mut Args, is_wanted: bool) -> bool {
    let (routed, layers) = (
        names::layers_with_experts(weights),
        names::count_layers(weights),
    );
    let pattern = args.get("moe_layer_freq");
    let is_listed = pattern.is_sequence() || pattern.count() > Some(1);
    let is_numbered = is_wanted || is_listed || (1..layers as usize).contains(&routed.len());
    // MindSpeed-LLM may count its leading dense layers instead.
    if is_listed || (is_numbered && !job.is_mindspeed) {
        let layer_of =
            |slot: u32| slot - job.empty_slots.partition_point(|&empty| empty < slot) as u32;
        let has_experts = |slot| u32::from(routed.contains(&layer_of(slot))).into();
        args.set(
            "moe_layer_freq",
            Value::list((0..job.slots()).map(has_experts)),
        );
    }
    is_numbered
}

/// How far the source's run had come, or 0 if it is only a model.
fn iteration_of(source: &Checkpoint, common: &Value, source_args: &Args) -> u64 {
    let file = source.sources.paths().next().unwrap_or(Path::new(""));
    let mut folders = file.iter().rev().take(3);
    let was_release = folders.any(|part| part == megatron::RELEASE);
    // MindSpeed-LLM's converter calls its output iteration 1, from which Megatron would try to resume.
    let was_converted = source_args.get("model_type_hf").text().is_some()
        && source_args.get("consumed_train_samples").is_none();
    let stated = common.get("iteration").count().unwrap_or(0);
    if was_release || was_converted {
        0
    } else {
        stated
    }
}
