//! A whole model and its run, made ready for a Megatron or MindSpeed job of other degrees.

use shardwright_cost_model::Stages;

use super::{ExportOptions, OptimizerForm, Trainer};
use crate::checkpoint::state::{MASTER, Optimizer};
use crate::conventions::state_dict::{MEGATRON_ENTRY, PROGRESS_ARGUMENTS};
use crate::conventions::{self, Filter, Training};
use crate::error::{Error, Result};
use crate::megatron::names::{self, EMBEDDING, HEAD, is_buffer};
use crate::megatron::{self, Args, Dialect, Grid};
use crate::pickle::Value;
use crate::view::Views;
use crate::{Checkpoint, Dtype, ReshardOptions};

const USUAL_VOCAB_MULTIPLE: u64 = 128;
/// Far above any model.
const MAX_LAYERS: u32 = 1 << 16;

#[derive(Debug)]
pub(super) struct Job {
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
    /// For each of the `pp × vpp` chunks: its layers' numbers there, and in the model.
    pub chunks: Vec<Vec<(u32, u32)>>,
    pub numbers_layers: bool,
    /// The generators' state for each stage and tensor-parallel rank, or for none.
    pub rng: Vec<Value>,
    /// `iter_0000100` or `release`.
    pub folder: String,
}

impl Job {
    pub fn new(
        source: &Checkpoint,
        options: &ExportOptions,
        layout: &ReshardOptions,
    ) -> Result<Self> {
        let is_mindspeed = options.trainer == Trainer::Mindspeed;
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
        let (source_args, was_megatron) = (
            training.args(),
            training.names == conventions::Names::Megatron,
        );
        let mut args = training.convert_to_megatron(is_mindspeed)?;
        let mut notes = Vec::new();
        filter.apply(source, &mut training.weights, &mut notes)?;

        let experts = names::count_experts(&training.weights);
        let is_latent = training
            .weights
            .keys()
            .any(|name| name.ends_with("linear_kv_down_proj.weight"));
        let transformer_engine = options
            .transformer_engine
            .unwrap_or(Dialect::of(&source_args).transformer_engine);
        let was_grouped = source_args.is_set("moe_grouped_gemm") && transformer_engine;
        let grouped_gemm =
            options.grouped_gemm.unwrap_or(is_mindspeed || was_grouped) && experts > 0;
        let dialect = Dialect {
            is_mindspeed,
            transformer_engine,
            is_latent,
            grouped_gemm,
            ..Dialect::of(&args)
        };
        if options.transformer_engine.is_none()
            && source_args.get("transformer_impl").is_none()
            && !is_mindspeed
        {
            notes.push("the norms are named for --transformer-impl local, and Megatron's own default is transformer_engine".into());
        }
        check_degrees(&grid, &args, &dialect, experts, &training.weights)?;
        if is_mindspeed {
            let fault = |problem| Error::invalid(source.path(), problem);
            training.for_each(|whole| {
                conventions::megatron::to_mindspeed_latent(whole).map_err(fault)
            })?;
        }

        let multiple = options.vocab_multiple.unwrap_or(if is_mindspeed {
            1
        } else {
            USUAL_VOCAB_MULTIPLE
        });
        let rows = pad_vocabulary(&mut training, &args, multiple, grid.tp, &mut notes)?;
        let layers = names::count_layers(&training.weights);
        let (sizes, chunks) = deal_layers(layers, &sharding, options)?;
        let is_uneven = sizes.iter().any(|size| *size != sizes[0]);
        let listed = |numbers: &[u32]| Vec::from_iter(numbers.iter().map(u32::to_string)).join(",");
        if is_uneven && options.trainer != Trainer::Megatron {
            let flag = if is_mindspeed {
                "--num-layer-list"
            } else {
                "--pipeline-model-parallel-layout"
            };
            notes.push(format!(
                "its stages have {} layers; give the job the same with {flag}",
                listed(&sizes)
            ));
        }

        megatron::LAYOUT_ARGUMENTS
            .iter()
            .for_each(|name| args.0.remove(name));
        if !is_mindspeed {
            args.0.remove("model_type_hf");
        }
        let is_dist = options.trainer == Trainer::Megatron;
        let has = |name: &str| training.weights.contains_key(name);
        let dtype = training
            .weights
            .get(EMBEDDING)
            .map_or(Dtype::F32, |view| view.dtype);
        let settings: [(&str, Value); 19] = [
            ("tensor_model_parallel_size", grid.tp.into()),
            ("pipeline_model_parallel_size", grid.pp.into()),
            ("transformer_pipeline_model_parallel_size", grid.pp.into()),
            (
                "virtual_pipeline_model_parallel_size",
                if sharding.vpp > 1 {
                    sharding.vpp.into()
                } else {
                    Value::None
                },
            ),
            ("expert_model_parallel_size", grid.ep.into()),
            ("expert_tensor_parallel_size", grid.etp.into()),
            ("num_layers", sizes.iter().sum::<u32>().into()),
            (
                "num_experts",
                if experts > 0 {
                    experts.into()
                } else {
                    Value::None
                },
            ),
            ("padded_vocab_size", rows.into()),
            ("make_vocab_size_divisible_by", multiple.into()),
            ("untie_embeddings_and_output_weights", has(HEAD).into()),
            ("multi_latent_attention", is_latent.into()),
            (
                "transformer_impl",
                if transformer_engine {
                    "transformer_engine"
                } else {
                    "local"
                }
                .into(),
            ),
            ("moe_grouped_gemm", grouped_gemm.into()),
            (
                "ckpt_format",
                if is_dist { "torch_dist" } else { "torch" }.into(),
            ),
            ("use_dist_ckpt", is_dist.into()),
            ("bf16", (dtype == Dtype::Bf16).into()),
            ("fp16", (dtype == Dtype::F16).into()),
            ("no_save_optim", training.optimizer.is_none().into()),
        ];
        settings
            .into_iter()
            .for_each(|(name, value)| args.0.set(name, value));
        if is_mindspeed {
            args.0.set("mla_mm_split", false);
            args.0.set("moe_tp_extend_ep", false);
            let lists = [
                ("num_layer_list", &sizes[..], is_uneven),
                (
                    "noop_layers",
                    &options.noop_layers,
                    !options.noop_layers.is_empty(),
                ),
            ];
            lists
                .into_iter()
                .filter(|list| list.2)
                .for_each(|(name, numbers, _)| args.0.set(name, listed(numbers).as_str()));
        }

        let mut common = Some(training.common.clone())
            .filter(Value::is_dict)
            .unwrap_or_else(Value::empty_dict);
        ["optimizer", "content_metadata", "rerun_state_machine"]
            .iter()
            .for_each(|key| common.remove(key));
        let (mut optimizer, mut steps) = (training.optimizer.take(), 0.0);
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
            complete(source, optimizer, &training.weights)?;
            args.0
                .set("use_distributed_optimizer", optimizer.is_distributed);
        }
        let rng = generators(source, &source_args, &grid, is_dist)?;
        args.0.set("no_save_rng", rng.is_empty());
        let was_release = source.sources.paths().next().is_some_and(|path| {
            path.iter()
                .rev()
                .take(3)
                .any(|part| part == megatron::RELEASE)
        });
        let iteration = common
            .get("iteration")
            .count()
            .filter(|_| !was_release)
            .unwrap_or(0);
        let iteration = iteration.max((is_mindspeed || optimizer.is_some()).into());
        if rng.is_empty() && optimizer.is_some() && !is_dist {
            notes.push("it has no state for the random generators of these ranks; resume with --no-load-rng".into());
        }
        common.set(
            "args",
            Value::instance("argparse", "Namespace", args.0.clone()),
        );
        common.set("checkpoint_version", 3.0);
        common.set("iteration", iteration);

        let routed = std::collections::BTreeSet::from_iter(
            names::experts(&training.weights).map(|(layer, _)| layer),
        );
        let was_numbered = was_megatron
            && source.format() == crate::Format::TorchNative
            && !training.stacks_layers;
        let is_mixed = (1..layers as usize).contains(&routed.len())
            || args.get("moe_layer_freq").is_sequence();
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
            chunks,
            numbers_layers: options.numbered_layers || was_numbered || is_mixed,
            rng,
            folder: if iteration > 0 {
                megatron::iteration_folder(iteration)
            } else {
                megatron::RELEASE.into()
            },
        })
    }
}

fn check_degrees(
    grid: &Grid,
    args: &Args,
    dialect: &Dialect,
    experts: u32,
    weights: &Views,
) -> Result<()> {
    let (tp, mut faults) = (grid.tp, Vec::new());
    let heads = args.count("num_attention_heads");
    faults.extend(
        heads
            .filter(|heads| !heads.is_multiple_of(tp))
            .map(|heads| format!("tp {tp} does not divide the {heads} attention heads")),
    );
    // Newer versions of Megatron spread one group over several ranks.
    let fits = |groups: &u32| {
        groups.is_multiple_of(tp) || (tp.is_multiple_of(*groups) && !dialect.is_mindspeed)
    };
    let groups = args
        .kv_heads()
        .filter(|groups| !dialect.is_latent && !fits(groups));
    faults.extend(
        groups.map(|groups| format!("tp {tp} does not divide the {groups} key-value heads")),
    );
    if experts == 0 && (grid.ep > 1 || grid.etp != tp) {
        faults.push("the model has no experts for ep or etp to deal out".into());
    } else if !experts.is_multiple_of(grid.ep) {
        faults.push(format!(
            "ep {} does not divide the {experts} experts",
            grid.ep
        ));
    }
    if dialect.is_mindspeed
        && tp > 1
        && weights
            .keys()
            .any(|name| name.ends_with("linear_q_proj.weight"))
    {
        faults.push("how MindSpeed-LLM cuts latent attention without q_lora_rank is not known, so tp must be 1".into());
    }
    let unknown = weights
        .keys()
        .filter(|name| tp > 1 && megatron::Cut::of(name, dialect).is_none());
    faults.extend(
        unknown
            .take(8)
            .map(|name| format!("how tp cuts tensor {name:?} is not known")),
    );
    if faults.is_empty() {
        Ok(())
    } else {
        Err(Error::options(faults.join("; ")))
    }
}

/// Padding rows are trained like any other, so those that the source has are kept where they fit.
fn pad_vocabulary(
    training: &mut Training<'_>,
    args: &Args,
    multiple: u64,
    tp: u32,
    notes: &mut Vec<String>,
) -> Result<u64> {
    let stored = training
        .weights
        .get(EMBEDDING)
        .ok_or_else(|| Error::tensor(EMBEDDING, "it is missing"))?
        .rows();
    let of_config = training
        .config
        .as_ref()
        .and_then(|config| config.known.as_ref())
        .map(|known| known.model().architecture().vocab);
    let words = args
        .count("vocab_size")
        .max(of_config)
        .map(u64::from)
        .filter(|&words| words <= stored);
    if words.is_none() {
        notes.push(format!("the vocabulary's size is not known, so all {stored} rows count as words; give the model's config if the job pads to fewer"));
    }
    let rows = multiple
        .checked_mul(tp.into())
        .and_then(|multiple| words.unwrap_or(stored).checked_next_multiple_of(multiple));
    let rows = rows.ok_or_else(|| {
        Error::options(format!(
            "the vocabulary cannot be padded to a multiple of {multiple}"
        ))
    })?;
    if let Some(before) = args
        .count("make_vocab_size_divisible_by")
        .filter(|&before| u64::from(before) != multiple && rows != stored)
    {
        notes.push(format!("the vocabulary has {rows} rows, for --make-vocab-size-divisible-by {multiple}; the run had {before}"));
    }
    training.for_each(|whole| {
        for name in [EMBEDDING, HEAD] {
            if let Some(view) = whole.get_mut(name) {
                *view = view
                    .with_rows(rows)
                    .map_err(|problem| Error::tensor(name, problem))?;
            }
        }
        Ok(())
    })?;
    Ok(rows)
}

type Dealt = (Vec<u32>, Vec<Vec<(u32, u32)>>);

/// The slots of each chunk, and its layers.
fn deal_layers(layers: u32, sharding: &crate::Sharding, options: &ExportOptions) -> Result<Dealt> {
    let empty = &options.noop_layers;
    if layers > MAX_LAYERS {
        return Err(Error::options(format!(
            "it has {layers} layers, and the limit is {MAX_LAYERS}"
        )));
    }
    let slots = layers + empty.len() as u32;
    if !empty.is_empty()
        && (options.trainer != Trainer::Mindspeed
            || (0..slots).filter(|slot| empty.contains(slot)).count() != empty.len())
    {
        return Err(Error::options(format!(
            "empty layers are MindSpeed-LLM's, and must be distinct numbers below {slots}"
        )));
    }
    if sharding.folded {
        return Err(Error::options(
            "a trainer's checkpoint cannot be written in DualPipeV's order of chunks",
        ));
    }
    let (pp, vpp) = (sharding.meshes.degrees().pp, sharding.vpp);
    let stages = match &sharding.stage_layers {
        Some(sizes) => Stages::listed(slots, pp, vpp, sizes),
        None => Stages::even(slots, pp, vpp),
    };
    let (stages, mut numbers) = (stages.map_err(Error::options)?, 0..);
    let chunks = stages.chunks().map(|own| {
        let filled = own.clone().filter(|slot| !empty.contains(slot));
        filled
            .map(|slot| slot - own.start)
            .zip(&mut numbers)
            .collect()
    });
    Ok((stages.sizes().collect(), chunks.collect()))
}

/// Gives another trainer's optimizer the groups and the schedule that Megatron looks for.
fn adopt(
    source: &Checkpoint,
    optimizer: &mut Optimizer,
    steps: f64,
    common: &mut Value,
    args: &mut Args,
    notes: &mut Vec<String>,
) -> Result<()> {
    if let Some(mut kept) = source.entry(MEGATRON_ENTRY)?.filter(Value::is_dict) {
        optimizer.groups = kept.get("param_groups").items().into();
        optimizer.scaler = kept.get("grad_scaler").clone();
        optimizer.is_distributed = kept.get("use_distributed_optimizer").is_true();
        PROGRESS_ARGUMENTS
            .iter()
            .for_each(|name| args.0.set(name, kept.get(name).count().unwrap_or(0)));
        ["param_groups", "grad_scaler", "use_distributed_optimizer"]
            .iter()
            .chain(&PROGRESS_ARGUMENTS)
            .for_each(|key| kept.remove(key));
        *common = kept;
        return Ok(());
    }
    let first = optimizer
        .groups
        .first()
        .cloned()
        .unwrap_or_else(Value::empty_dict);
    let peak = first
        .get("initial_lr")
        .number()
        .or(first.get("lr").number())
        .unwrap_or(0.0);
    let group = |decay: f64| {
        let mut group = first.clone();
        ["params", "param_names", "initial_lr"]
            .iter()
            .for_each(|key| group.remove(key));
        group.set(
            "weight_decay",
            decay * first.get("weight_decay").number().unwrap_or(0.0),
        );
        [
            ("wd_mult", decay),
            ("lr_mult", 1.0),
            ("max_lr", peak),
            ("min_lr", 0.0),
        ]
        .into_iter()
        .for_each(|(key, value)| group.set(key, value));
        [
            ("is_expert_parallel", false),
            ("is_decoupled_lr", false),
            ("default_config", true),
        ]
        .into_iter()
        .for_each(|(key, value)| group.set(key, value));
        group
    };
    (optimizer.groups, optimizer.is_distributed) = (vec![group(1.0), group(0.0)], true);
    let schedule = [
        ("max_lr", peak.into()),
        ("min_lr", 0.0.into()),
        ("lr_warmup_steps", Value::Int(0)),
        ("num_steps", Value::Int(0)),
        ("lr_decay_style", "constant".into()),
        ("lr_decay_steps", Value::Int(1)),
    ];
    common.set("opt_param_scheduler", Value::dict(schedule));
    common.set("iteration", steps as u64);
    notes.push(format!(
        "the optimizer's moments and step come along, but not its schedule or its place in the data; resume with --lr {peak} --min-lr 0 --override-opt-param-scheduler"
    ));
    Ok(())
}

/// Megatron needs every state of every parameter in f32, and the f32 weights too.
fn complete(source: &Checkpoint, optimizer: &mut Optimizer, weights: &Views) -> Result<()> {
    let parameters = || weights.iter().filter(|(name, _)| !is_buffer(name));
    let masters = optimizer.states.entry(MASTER.into()).or_default();
    for (name, weight) in parameters() {
        masters
            .entry(name.clone())
            .or_insert_with(|| weight.clone());
    }
    for (state, views) in &mut optimizer.states {
        views.retain(|name, _| weights.contains_key(name));
        for (name, weight) in parameters() {
            let view = views.get_mut(name).filter(|view| {
                view.shape == weight.shape && crate::checkpoint::can_round(view.dtype)
            });
            let lack = || {
                Error::invalid(
                    source.path(),
                    format!(
                        "its optimizer has no floating-point {state} in the shape of tensor {name:?}"
                    ),
                )
            };
            view.ok_or_else(lack)?.dtype = Dtype::F32;
        }
    }
    Ok(())
}

/// `torch_dist` restores generators only at the degrees that saved them, and otherwise seeds them
/// anew. The legacy form insists on a state for each rank. Two ranks may share one only if no
/// dropout draws from it.
fn generators(source: &Checkpoint, args: &Args, grid: &Grid, is_dist: bool) -> Result<Vec<Value>> {
    let before = Grid::of(args);
    let has_dropout = ["hidden_dropout", "attention_dropout"]
        .iter()
        .any(|name| args.get(name).number() != Some(0.0));
    let is_same = (grid.tp, grid.pp) == (before.tp, before.pp);
    if !is_same && (is_dist || (has_dropout && (grid.tp > before.tp || grid.pp > before.pp))) {
        return Ok(Vec::new());
    }
    let ranks = (0..grid.pp).flat_map(|stage| (0..grid.tp).map(move |tp| (stage, tp)));
    let states = ranks.map(|(stage, tp)| {
        source.entry(&megatron::rng_entry(
            stage % before.pp,
            tp % before.tp,
            &before,
        ))
    });
    let states = states.collect::<Result<Option<Vec<_>>>>()?;
    Ok(states
        .unwrap_or_default()
        .iter()
        .map(|state| state.at(0).clone())
        .collect())
}
