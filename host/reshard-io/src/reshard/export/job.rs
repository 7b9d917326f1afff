//! A whole model and its run, made ready for a Megatron or MindSpeed job of other degrees.

use std::path::Path;

use super::degrees::{Dealt, check_degrees, deal_layers, pad_vocabulary};
use super::run::{adopt, complete, generators};
use super::{ExportOptions, OptimizerForm, Trainer};
use crate::conventions::{self, Filter, Training};
use crate::error::{Error, Result};
use crate::megatron::names::{self, EMBEDDING, HEAD};
use crate::megatron::{self, Args, Dialect, Grid};
use crate::optimizer::Optimizer;
use crate::pickle::Value;
use crate::publish::Output;
use crate::view::Views;
use crate::{Checkpoint, Dtype, ReshardOptions};

const USUAL_VOCAB_MULTIPLE: u64 = 128;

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
        let sharding = layout.to_sharding()?;
        let degrees = sharding.meshes.degrees();
        let grid = Grid {
            tp: degrees.tp,
            pp: degrees.pp,
            ep: degrees.ep,
            etp: sharding.etp(),
            tp_extends_ep: false,
        };

        let filter = Filter::new(&options.selection)?;
        let mut training = Training::of(source, &filter, options.optimizer != OptimizerForm::None)?;
        let source_args = training.args();
        let was_megatron = training.names == conventions::Names::Megatron;
        let mut args = training.convert_to_megatron(is_mindspeed)?;
        let mut notes = Vec::new();
        filter.apply(source, None, &mut training.weights, &mut notes)?;

        if args.is_set("untie_embeddings_and_output_weights")
            && !training.weights.contains_key(HEAD)
        {
            let problem = "it is missing, and the model does not tie it to the embedding";
            return Err(Error::tensor(HEAD, problem));
        }
        let experts = names::count_experts(&training.weights);
        let dialect = choose_dialect(options, &source_args, &args, &training.weights)?;
        notes.push(note_on_flags(options.trainer, &dialect, experts));
        check_degrees(&grid, &args, &dialect, experts, &training.weights)?;
        if is_mindspeed {
            let fault = |problem| Error::invalid(source.path(), problem);
            for whole in training.all_views() {
                conventions::megatron::to_mindspeed_latent(whole).map_err(fault)?;
            }
        }

        let usual = if is_mindspeed {
            1
        } else {
            USUAL_VOCAB_MULTIPLE
        };
        let multiple = options.vocab_multiple.unwrap_or(usual);
        let rows = pad_vocabulary(&mut training, &args, multiple, grid.tp, &mut notes)?;
        let layers = names::count_layers(&training.weights);
        let dealt = deal_layers(layers, &sharding, options)?;
        notes.extend(note_on_uneven_stages(&dealt.sizes, options.trainer));

        record_layout(&mut args, options, &grid, &dialect, &dealt.sizes);
        if sharding.folded && is_mindspeed {
            // The schedule implies its two chunks.
            args.set("schedules_method", "dualpipev");
            args.set("virtual_pipeline_model_parallel_size", Value::None);
        }
        record_model(&mut args, &training, rows, multiple);
        let is_dist = options.trainer == Trainer::Megatron;

        let progress = Some(training.progress()).filter(Value::is_dict);
        let mut common = progress.unwrap_or_else(Value::empty_dict);
        let mut optimizer = training.optimizer.take();
        let mut steps = 0.0;
        if let Some(optimizer) = &mut optimizer {
            steps = source.steps(optimizer)?.unwrap_or(0.0);
            if !was_megatron {
                adopt(source, optimizer, steps, &mut common, &mut args, &mut notes)?;
            }
            optimizer.is_distributed = match options.optimizer {
                OptimizerForm::Distributed => true,
                OptimizerForm::Plain => false,
                _ => optimizer.is_distributed,
            };
            complete(source, optimizer, &training.weights).map_err(Error::of_optimizer)?;
            args.set("use_distributed_optimizer", optimizer.is_distributed);
        }
        let rng = generators(source, &source_args, &grid, is_dist)?;
        args.set("no_save_rng", rng.is_empty());
        let iteration = iteration_of(source, &common, &source_args)
            .max((is_mindspeed || optimizer.is_some()).into());
        if rng.is_empty() && optimizer.is_some() && !is_dist {
            notes.push("it has no state for the random generators of these ranks; resume with --no-load-rng".into());
        }
        let namespace = Value::instance("argparse", "Namespace", args.0.clone());
        common.set("args", namespace);
        common.set("checkpoint_version", 3.0);
        common.set("iteration", iteration);

        let was_numbered = was_megatron
            && source.format() == crate::Format::TorchNative
            && !training.stacks_layers;
        let numbers_layers =
            options.numbered_layers || was_numbered || has_mixed_layers(&training.weights, &args);
        training.notes.append(&mut notes);
        Ok(Self {
            checkpoint: training.checkpoint(training.weights.clone())?,
            weights: training.weights,
            optimizer,
            steps,
            common,
            args,
            grid,
            dialect,
            experts,
            dealt,
            numbers_layers,
            rng,
            folder: match iteration {
                0 => megatron::RELEASE.into(),
                _ => megatron::iteration_folder(iteration),
            },
        })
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

/// How the output names and packs its tensors: as the options say, or else as the source's job did
/// if it was this trainer's, or else as the trainer does by default.
fn choose_dialect(
    options: &ExportOptions,
    source_args: &Args,
    args: &Args,
    weights: &Views,
) -> Result<Dialect> {
    let is_mindspeed = options.trainer == Trainer::MindSpeed;
    let is_own_job = source_args.is_mindspeed() == is_mindspeed
        && (is_mindspeed || source_args.get("transformer_impl").text().is_some());
    let before = Some(Dialect::of(source_args)).filter(|_| is_own_job);
    let transformer_engine = options
        .transformer_engine
        .or(before.map(|before| before.transformer_engine))
        .unwrap_or(!is_mindspeed);
    let was_grouped = before
        .filter(|before| is_mindspeed || before.transformer_engine == transformer_engine)
        .and(source_args.flag("moe_grouped_gemm"));
    let can_group = is_mindspeed || transformer_engine;
    let has_experts = names::count_experts(weights) > 0;
    if options.grouped_gemm == Some(true) && !can_group && has_experts {
        return Err(Error::options(
            "Megatron's local layers have had no grouped experts since Megatron-Core 0.17, and would keep random ones; \
             take Transformer Engine's layers, or leave the experts apart",
        ));
    }
    Ok(Dialect {
        is_mindspeed,
        transformer_engine,
        is_latent: weights
            .keys()
            .any(|name| name.ends_with("linear_kv_down_proj.weight")),
        grouped_gemm: has_experts
            && can_group
            && options.grouped_gemm.or(was_grouped).unwrap_or(true),
        ..Dialect::of(args)
    })
}

/// The flags that decide which names a job looks for. Megatron only prints the names that it
/// misses, and trains on with random weights in their place.
fn note_on_flags(trainer: Trainer, dialect: &Dialect, experts: u32) -> String {
    let (layers, format) = (dialect.layers(), file_format(trainer));
    let grouping = match (experts, dialect.grouped_gemm) {
        (0, _) => "",
        (_, true) => " --moe-grouped-gemm",
        (_, false) if dialect.is_mindspeed => ", and without --moe-grouped-gemm",
        (_, false) => {
            " --no-moe-grouped-gemm (in releases that lack this flag, leave out --moe-grouped-gemm)"
        }
    };
    format!("start the job with --ckpt-format {format} --transformer-impl {layers}{grouping}")
}

/// The value of `--ckpt-format`.
fn file_format(trainer: Trainer) -> &'static str {
    match trainer {
        Trainer::Megatron => "torch_dist",
        _ => "torch",
    }
}

/// Whether the job would not take all layers for alike, and so could not stack them.
fn has_mixed_layers(weights: &Views, args: &Args) -> bool {
    let routed = names::layers_with_experts(weights);
    (1..names::count_layers(weights) as usize).contains(&routed.len())
        || args.get("moe_layer_freq").is_sequence()
}

/// The legacy forms only load in a job that deals its layers in the same way.
fn note_on_uneven_stages(sizes: &[u32], trainer: Trainer) -> Option<String> {
    let flag = match trainer {
        Trainer::Megatron => return None,
        Trainer::MindSpeed => "--num-layer-list",
        _ => "--pipeline-model-parallel-layout",
    };
    let layers = listed(sizes);
    is_uneven(sizes)
        .then(|| format!("its stages have {layers} layers; give the job the same with {flag}"))
}

fn is_uneven(sizes: &[u32]) -> bool {
    sizes.iter().any(|size| *size != sizes[0])
}

fn listed(numbers: &[u32]) -> String {
    Vec::from_iter(numbers.iter().map(u32::to_string)).join(",")
}

/// Replaces the arguments that say how the checkpoint is laid out. `sizes` are the chunks' slots.
fn record_layout(
    Args(args): &mut Args,
    options: &ExportOptions,
    grid: &Grid,
    dialect: &Dialect,
    sizes: &[u32],
) {
    megatron::remove_all(args, &megatron::LAYOUT_ARGUMENTS);
    let vpp = sizes.len() as u32 / grid.pp;
    args.set("tensor_model_parallel_size", grid.tp);
    args.set("pipeline_model_parallel_size", grid.pp);
    args.set("transformer_pipeline_model_parallel_size", grid.pp);
    let vpp = if vpp > 1 { vpp.into() } else { Value::None };
    args.set("virtual_pipeline_model_parallel_size", vpp);
    args.set("expert_model_parallel_size", grid.ep);
    args.set("expert_tensor_parallel_size", grid.etp);
    args.set("num_layers", sizes.iter().sum::<u32>());
    args.set("multi_latent_attention", dialect.is_latent);
    args.set("moe_grouped_gemm", dialect.grouped_gemm);
    args.set("transformer_impl", dialect.layers());
    args.set("ckpt_format", file_format(options.trainer));
    args.set("use_dist_ckpt", options.trainer == Trainer::Megatron);
    if !dialect.is_mindspeed {
        return args.remove("model_type_hf");
    }
    args.set("mla_mm_split", false);
    args.set("moe_tp_extend_ep", false);
    if is_uneven(sizes) {
        args.set("num_layer_list", listed(sizes).as_str());
    }
    if !options.noop_layers.is_empty() {
        args.set("noop_layers", listed(&options.noop_layers).as_str());
    }
}

/// Sets the arguments that say what the checkpoint holds.
fn record_model(Args(args): &mut Args, training: &Training<'_>, rows: u64, multiple: u64) {
    let weights = &training.weights;
    let experts = Some(names::count_experts(weights)).filter(|&experts| experts > 0);
    args.set("num_experts", experts.map_or(Value::None, Value::from));
    args.set("padded_vocab_size", rows);
    args.set("make_vocab_size_divisible_by", multiple);
    let has_head = weights.contains_key(HEAD);
    args.set("untie_embeddings_and_output_weights", has_head);
    args.set("bf16", weights[EMBEDDING].dtype == Dtype::Bf16);
    args.set("fp16", weights[EMBEDDING].dtype == Dtype::F16);
    args.set("no_save_optim", training.optimizer.is_none());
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
