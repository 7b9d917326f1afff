//! Which job a checkpoint is written for, and how its arguments record that job.

use shardwright_cost_model::{self as cost_model, JobOptimizer, Precision, TrainerJob};

use super::degrees::deal_layers;
use super::{ExportOptions, OptimizerForm, Trainer};
use crate::conventions::settings::Unaccounted;
use crate::conventions::{Filter, Training};
use crate::error::{Error, Result};
use crate::megatron::names::{self, EMBEDDING, HEAD};
use crate::megatron::{self, Args};
use crate::optimizer::Optimizer;
use crate::pickle::Value;
use crate::{Checkpoint, Dtype, Sharding};

/// The arguments under which Megatron's layers have other names or fewer tensors.
pub(super) const OTHER_PACKINGS: [&str; 6] = [
    "mla_down_proj_fusion",
    "use_transformer_engine_op_fuser",
    "use_grouped_gemm_for_dense_mlp",
    "use_grouped_gemm_for_shared_expert",
    "moe_single_grouped_weight",
    "moe_use_legacy_grouped_gemm",
];

/// The job that `plan` printed, or else the source's own if that was this trainer's, or else the trainer's usual
/// one; with what the options say in place of either. `args` describe the model.
pub(super) fn choose(
    training: &Training<'_>,
    args: &Args,
    sharding: &Sharding,
    options: &ExportOptions,
) -> Result<TrainerJob> {
    let mut job = match &options.planned {
        Some((planner, layout)) => planned(training, args, planner, layout, options)?,
        None => unplanned(training, args, sharding, options)?,
    };
    job.has_rank_files = options.trainer != Trainer::Megatron;
    job.vocab_multiple = options.vocab_multiple.unwrap_or(job.vocab_multiple);
    if let Some(transformer_engine) = options.transformer_engine {
        if transformer_engine != job.transformer_engine && !job.is_mindspeed {
            job.grouped_experts = job.grouped_experts.and(Some(transformer_engine));
        }
        job.transformer_engine = transformer_engine;
    }
    let before = training.args();
    let is_older_job =
        options.planned.is_none() && !before.is_mindspeed() && before.groups_local_experts();
    let can_group = job.is_mindspeed || job.transformer_engine || is_older_job;
    if let Some(grouped) = &mut job.grouped_experts {
        if options.grouped_gemm == Some(true) && !can_group {
            return Err(Error::options(
                "Megatron's local layers have had no grouped experts since Megatron-Core 0.17, and would keep random \
                 ones; take Transformer Engine's layers, or leave the experts apart",
            ));
        }
        *grouped = can_group && options.grouped_gemm.unwrap_or(*grouped);
    }
    let has_up_projections =
        names::in_layers(&training.weights).any(|(_, part)| part.contains("linear_q_up_proj"));
    job.splits_up_projections = options.mla_mm_split.unwrap_or(job.splits_up_projections);
    if job.splits_up_projections && !(job.is_mindspeed && has_up_projections) {
        return Err(Error::options(
            "only MindSpeed-LLM splits up projections, in latent attention with a q_lora_rank",
        ));
    }
    job.optimizer = match options.optimizer {
        OptimizerForm::Distributed => JobOptimizer::Distributed,
        OptimizerForm::PrecisionAware => JobOptimizer::LowHalves,
        OptimizerForm::Plain => JobOptimizer::Plain,
        OptimizerForm::Same | OptimizerForm::None => job.optimizer,
    };
    if options.optimizer == OptimizerForm::PrecisionAware {
        job.precision = Some(Precision::Bf16);
    }
    Ok(job)
}

fn planned(
    training: &Training<'_>,
    args: &Args,
    planner: &cost_model::Planner,
    layout: &cost_model::Layout,
    options: &ExportOptions,
) -> Result<TrainerJob> {
    let trainer = match options.trainer {
        Trainer::MindSpeed => cost_model::Trainer::MindSpeed,
        _ => cost_model::Trainer::Megatron,
    };
    let (job, obstacle) = planner
        .trainer_job(trainer, layout)
        .map_err(Error::options)?;
    let (release, framework) = (trainer.release(), trainer.framework().name());
    if job.has_fsdp {
        return Err(Error::options(format!(
            "this layout has {release} cut its weights or gradients, and such a job loads only a form of its own; plan \
             with --zero 1"
        )));
    }
    // Only `torch_dist` loads at the degrees of a substitute too, and only with whole f32 weights.
    let has_low_halves = job.optimizer == JobOptimizer::LowHalves && training.optimizer.is_some();
    if let Some(obstacle) =
        obstacle.filter(|_| options.trainer != Trainer::Megatron || has_low_halves)
    {
        return Err(Error::options(format!(
            "{release} cannot run this layout ({obstacle}); save one that `plan --framework {framework}` finds, or \
             give the degrees of the job that you will start"
        )));
    }
    if !options.noop_layers.is_empty() {
        return Err(Error::options("a planned layout has its own empty layers"));
    }
    let (model, weights) = (planner.model().architecture(), &training.weights);
    for (what, planned, found) in [
        ("layers", model.layers, Some(names::count_layers(weights))),
        (
            "experts",
            model.experts.map_or(0, |experts| experts.routed),
            Some(names::count_experts(weights)),
        ),
        ("hidden features", model.hidden, args.count("hidden_size")),
        (
            "attention heads",
            model.heads,
            args.count("num_attention_heads"),
        ),
    ] {
        if let Some(found) = found.filter(|&found| found != planned) {
            return Err(Error::options(format!(
                "the layout is for a model of {planned} {what}, and this has {found}"
            )));
        }
    }
    let found = names::count_predictions(weights);
    if job.prediction_layers != found {
        return Err(Error::options(format!(
            "the planned job has {} prediction layers, and the checkpoint {found}; plan with --mtp-layers {found}, or \
             leave out those that the job lacks with --skip",
            job.prediction_layers
        )));
    }
    Ok(job)
}

fn unplanned(
    training: &Training<'_>,
    args: &Args,
    sharding: &Sharding,
    options: &ExportOptions,
) -> Result<TrainerJob> {
    let is_mindspeed = options.trainer == Trainer::MindSpeed;
    let (weights, before) = (&training.weights, training.args());
    let degrees = sharding.meshes.degrees();
    let mut job = TrainerJob::usual(is_mindspeed, names::count_experts(weights) > 0);
    job.tp = degrees.tp;
    job.pp = degrees.pp;
    job.ep = degrees.ep;
    job.etp = sharding.etp();
    job.is_folded = sharding.folded;
    deal_layers(&mut job, names::count_layers(weights), sharding, options)?;
    job.prediction_layers = names::count_predictions(weights);
    if job.prediction_layers == 1 && args.is_set("mtp_use_repeated_layer") {
        job.prediction_layers = args.count("mtp_num_layers").unwrap_or(1);
    }
    job.precision = match weights.get(EMBEDDING).map(|embedding| embedding.dtype) {
        Some(Dtype::Bf16) => Some(Precision::Bf16),
        Some(Dtype::F16) => Some(Precision::Fp16),
        _ => None,
    };
    job.f32_gradients = args.is_set("accumulate_allreduce_grads_in_fp32")
        || (job.precision != Some(Precision::Fp16) && !args.is_set("grad_reduce_in_bf16"));
    job.overlaps_gradients = args.is_set("overlap_grad_reduce");
    job.optimizer = match &training.optimizer {
        Some(Optimizer {
            had_low_halves: true,
            ..
        }) if job.precision == Some(Precision::Bf16) && !is_mindspeed => JobOptimizer::LowHalves,
        Some(Optimizer {
            is_distributed: false,
            ..
        }) => JobOptimizer::Plain,
        _ => JobOptimizer::Distributed,
    };
    if before.is_mindspeed() == is_mindspeed {
        if let Some(layers) = before.get("transformer_impl").text() {
            job.transformer_engine = layers == "transformer_engine";
            job.grouped_experts = job
                .grouped_experts
                .and(before.flag("moe_grouped_gemm"))
                .or(job.grouped_experts);
        }
        job.splits_up_projections = before.is_set("mla_mm_split") && names::is_latent(weights);
        job.vocab_multiple = before
            .count("make_vocab_size_divisible_by")
            .map_or(job.vocab_multiple, u64::from);
    }
    Ok(job)
}

/// Refuses an optimizer that the job could not resume.
pub(super) fn check_optimizer(job: &TrainerJob) -> Result<()> {
    let problem = match job.optimizer {
        JobOptimizer::ReusedWeights => {
            "the planned job has --reuse-fp32-param, under which MindSpeed packs the f32 weights in a way that is not \
             known; plan with --reuse-fp32-param false to keep the optimizer's state"
        }
        JobOptimizer::LowHalves if job.has_rank_files => {
            "a job with --use-precision-aware-optimizer resumes only from Megatron's torch_dist; write that, or take \
             --optimizer distributed for a job without the flag"
        }
        _ => return Ok(()),
    };
    Err(Error::options(problem).of_optimizer())
}

/// Refuses a run whose own job packs a rank's tensors in a way that is not written here. `torch_dist` hides that from
/// all but the flat buffers.
pub(super) fn check_packing(source: &Checkpoint, filter: &Filter, args: &Args) -> Result<()> {
    let mut left = Unaccounted::new(filter);
    for name in OTHER_PACKINGS.into_iter().filter(|name| args.is_set(name)) {
        left.add(&format!("args.{name}"), name.into());
    }
    let heading = "the run's own job would not find its tensors in this form, because it has";
    left.refuse(
        source,
        heading,
        "write torch_dist with whole f32 weights, or for a job without that, ",
    )
}

fn listed(numbers: &[u32]) -> Value {
    Vec::from_iter(numbers.iter().map(u32::to_string))
        .join(",")
        .as_str()
        .into()
}

/// Replaces the arguments that say how the checkpoint is laid out.
pub(super) fn record_layout(Args(args): &mut Args, job: &TrainerJob) {
    megatron::remove_all(args, &megatron::LAYOUT_ARGUMENTS);
    args.set("tensor_model_parallel_size", job.tp);
    args.set("pipeline_model_parallel_size", job.pp);
    args.set("transformer_pipeline_model_parallel_size", job.pp);
    // DualPipeV implies its two chunks.
    let is_folded = job.is_folded && job.is_mindspeed;
    let vpp = Some(job.vpp()).filter(|&vpp| vpp > 1 && !is_folded);
    args.set(
        "virtual_pipeline_model_parallel_size",
        vpp.map_or(Value::None, Value::from),
    );
    args.set("expert_model_parallel_size", job.ep);
    args.set("expert_tensor_parallel_size", job.etp);
    args.set("num_layers", job.slots());
    let predictions = Some(job.prediction_layers).filter(|&count| count > 0);
    args.set(
        "mtp_num_layers",
        predictions.map_or(Value::None, Value::from),
    );
    args.set("moe_grouped_gemm", job.grouped_experts == Some(true));
    args.set("transformer_impl", job.transformer_impl());
    args.set("ckpt_format", job.checkpoint_format());
    args.set("use_dist_ckpt", !job.has_rank_files);
    args.set("make_vocab_size_divisible_by", job.vocab_multiple);
    args.set("bf16", job.precision == Some(Precision::Bf16));
    args.set("fp16", job.precision == Some(Precision::Fp16));
    if !job.is_mindspeed {
        return args.remove("model_type_hf");
    }
    args.set("mla_mm_split", job.splits_up_projections);
    args.set("moe_tp_extend_ep", false);
    if job.is_uneven() {
        args.set("num_layer_list", listed(&job.chunk_slots));
    }
    if !job.empty_slots.is_empty() {
        args.set("noop_layers", listed(&job.empty_slots));
    }
    if is_folded {
        args.set("schedules_method", "dualpipev");
    }
}

/// Replaces those that say how the optimizer's state is. A planned job brings its own buckets.
pub(super) fn record_optimizer(args: &mut Args, job: &TrainerJob, is_planned: bool) {
    args.set(
        "use_distributed_optimizer",
        job.optimizer != JobOptimizer::Plain,
    );
    args.set(
        "use_precision_aware_optimizer",
        job.optimizer == JobOptimizer::LowHalves,
    );
    args.set("overlap_grad_reduce", job.overlaps_gradients);
    args.set("accumulate_allreduce_grads_in_fp32", job.f32_gradients);
    args.set(
        "grad_reduce_in_bf16",
        !job.f32_gradients && job.precision == Some(Precision::Bf16),
    );
    if is_planned {
        let own = [
            "ddp_bucket_size",
            "ddp_num_buckets",
            "overlap_param_gather_with_optimizer_step",
        ];
        megatron::remove_all(&mut args.0, &own);
        args.set("data_parallel_size", job.replicas);
        args.set("context_parallel_size", 1u32);
    }
}

/// Sets those that say what the checkpoint holds.
pub(super) fn record_model(
    Args(args): &mut Args,
    training: &Training<'_>,
    rows: u64,
    is_mindspeed: bool,
) {
    let weights = &training.weights;
    let experts = Some(names::count_experts(weights)).filter(|&experts| experts > 0);
    args.set("num_experts", experts.map_or(Value::None, Value::from));
    args.set("multi_latent_attention", names::is_latent(weights));
    if names::in_layers(weights).any(|(_, part)| part == "mlp.shared_experts.gate_weight") {
        let name = if is_mindspeed {
            "shared_expert_gate"
        } else {
            "moe_shared_expert_gate"
        };
        args.set(name, true);
    }
    args.set("padded_vocab_size", rows);
    args.set(
        "untie_embeddings_and_output_weights",
        weights.contains_key(HEAD),
    );
    args.set("no_save_optim", training.optimizer.is_none());
}
