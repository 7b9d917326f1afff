//! Megatron-LM's flags for a layout.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::TrainerJob;
use super::flags::{self as shared, Flag, Variable, is_blackwell, one_queue};
use crate::estimate::split::Split;
use crate::{
    ContextExchange, Dispatcher, ExpertOverlap, GraphCapture, Module, OffloadModule, Planner,
    Precision, Zero,
};

/// Whether the device is older than Ampere: slower than any since, bar those with fp8.
pub fn is_before_ampere(planner: &Planner) -> bool {
    let device = planner.cluster().device();
    device.peak_fp8().is_none() && device.peak().tflops() < 140.0
}

/// Such as `Et*2|(t*3|)*6t*2L`: the embedding, each chunk's layers, any prediction layers,
/// and the loss.
pub fn pipeline_layout(sizes: &[u32], predicted: u32) -> String {
    let layers = |count: u32| match count {
        0 => String::new(),
        _ => format!("t*{count}"),
    };
    let [first, middle @ .., last] = sizes else {
        return String::new();
    };
    let runs = middle.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => format!("{}|", layers(run[0])),
        times => format!("({}|)*{times}", layers(run[0])),
    });
    let (first, last) = (layers(*first), layers(*last));
    let predicted = "m".repeat(predicted as usize);
    format!("E{first}|{}{last}{predicted}L", runs.collect::<String>())
}

pub fn flags(split: &Split, trainer_job: &TrainerJob) -> Vec<Flag> {
    let mut flags = Vec::new();
    degrees(split, trainer_job, &mut flags);
    experts(split, trainer_job, &mut flags);
    sharding(split, trainer_job, &mut flags);
    recomputation(split, &mut flags);
    offloading(split, &mut flags);
    graphs(split, &mut flags);
    job(split, trainer_job, &mut flags);
    flags
}

pub fn environment(split: &Split) -> Vec<Variable> {
    let modules = split.offload_modules();
    // Without this, Transformer Engine would offload the weights along with a module's activations.
    let by_module = (!modules.is_empty() && !modules.contains(OffloadModule::All))
        .then_some(("NVTE_CPU_OFFLOAD_V1", "1"));
    let queue = one_queue(split).filter(|_| !is_blackwell(split.planner));
    queue.into_iter().chain(by_module).collect()
}

fn degrees(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    let layout = &split.layout;
    let job = split.job();
    let ulysses = split.ulysses;
    let cp = layout.cp;
    trainer_job.add_degrees(flags);
    trainer_job.add_stages(flags);
    add!(flags if split.splits_tokens() => "--sequence-parallel");
    add!(flags if split.splits_tokens() && layout.tp_overlap && job.overlap => "--tp-comm-overlap");
    let exchange = match layout.cp_exchange {
        ContextExchange::Ring => "p2p",
        ContextExchange::Ulysses => "a2a",
        ContextExchange::Hybrid => "a2a+p2p",
    };
    add!(flags if cp > 1 => "--context-parallel-size", cp, "--cp-comm-type", exchange);
    add!(flags if 1 < ulysses && ulysses < cp => "--hierarchical-context-parallel-sizes", ulysses, cp / ulysses);
}

fn experts(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    if !split.has_experts() {
        return;
    }
    let (layout, job) = (&split.layout, split.job());
    let dispatcher = match split.dispatcher() {
        Dispatcher::AllGather => "allgather",
        Dispatcher::AllToAll => "alltoall",
        Dispatcher::Fused => "flex",
    };
    trainer_job.add_expert_degrees(flags);
    add!(flags => "--moe-token-dispatcher-type", dispatcher);
    // DeepEP, the default, is made for servers of eight.
    add!(flags if dispatcher == "flex" && split.planner.has_racks() => "--moe-flex-dispatcher-backend", "hybridep");
    trainer_job.add_grouping(flags);
    add!(flags if layout.expert_overlap == ExpertOverlap::WithinLayer => "--moe-shared-expert-overlap");
    add!(flags if split.overlaps_micro_batches() => "--overlap-moe-expert-parallel-comm");
    shared::expert_capacity(split, flags);
    let is_static =
        job.expert_capacity.is_some() && split.layout.graph_capture == GraphCapture::Step;
    add!(flags if is_static && dispatcher != "flex" => "--moe-pad-expert-input-to-capacity");
    add!(flags if job.forced_balance == Some(true) => "--moe-router-force-load-balancing");
}

fn sharding(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    let (layout, job) = (&split.layout, split.job());
    let zero = layout.zero;
    let copies = split.dense.count / split.dense.shards;
    let strategy = shared::sharding_strategy(zero);
    add!(flags if zero > Zero::Off => "--use-distributed-optimizer");
    add!(flags if zero > Zero::Optimizer => "--use-megatron-fsdp", "--data-parallel-sharding-strategy", strategy);
    add!(flags if zero > Zero::Optimizer => "--ckpt-format", "fsdp_dtensor");
    add!(flags if copies > 1 => "--num-distributed-optimizer-instances", copies);
    trainer_job.add_overlap(flags);
    add!(flags if trainer_job.overlaps_gradients && zero > Zero::Off => "--overlap-param-gather");

    let is_lean = split.has_lean_optimizer();
    add!(flags if is_lean || layout.offload.optimizer() => "--use-precision-aware-optimizer");
    add!(flags if job.bf16_moments => "--exp-avg-dtype", "bf16", "--exp-avg-sq-dtype", "bf16");
    trainer_job.add_gradient_type(flags);
    let has_bf16_gradients = !trainer_job.f32_gradients && job.precision != Precision::Fp16;
    add!(flags if has_bf16_gradients && is_lean => "--main-grads-dtype", "bf16");
}

fn recomputation(split: &Split, flags: &mut Vec<Flag>) {
    if split.recomputes_layers() {
        let layers = split.layout.recompute.layers();
        let per_chunk = layers.map_or(1, |layers| layers / split.layout.vpp);
        let method = if layers.is_some() { "block" } else { "uniform" };
        add!(flags => "--recompute-granularity", "full");
        add!(flags => "--recompute-method", method, "--recompute-num-layers", per_chunk);
        return;
    }
    let model = split.model();
    let name = |module| match module {
        Module::Attention => Some("core_attn"),
        Module::Norm => Some("layernorm"),
        // It is a feature of the grouped product.
        Module::Activation if !is_before_ampere(split.planner) => model.experts.map(|_| "moe_act"),
        Module::Mlp => Some("mlp"),
        Module::Moe => model.experts.map(|_| "moe"),
        Module::MlaUp => model.latent.map(|_| "mla_up_proj"),
        Module::Activation | Module::Dispatch => None,
    };
    let names = split.modules().iter().filter_map(name);
    if names.clone().next().is_some() {
        add!(flags => "--recompute-granularity", "selective");
        add!(flags => "--recompute-modules"; names);
    }
}

fn offloading(split: &Split, flags: &mut Vec<Flag>) {
    let (layout, modules) = (&split.layout, split.offload_modules());
    add!(flags if layout.offload.optimizer() => "--optimizer-cpu-offload");
    if modules.contains(OffloadModule::All) {
        let most = split.model().layers - 1;
        add!(flags => "--cpu-offloading-num-layers", layout.offload_layers.unwrap_or(most).min(most));
    } else if !modules.is_empty() {
        let names = modules.iter().map(|module| match module {
            OffloadModule::All => "",
            OffloadModule::Attention => "attn_norm qkv_linear core_attn attn_proj mlp_norm",
            OffloadModule::ExpertInput => "expert_fc1",
            OffloadModule::ActivationInput => "moe_act",
        });
        let names = names.flat_map(str::split_whitespace);
        add!(flags => "--fine-grained-activation-offloading", "--offload-modules"; names);
    }
}

fn graphs(split: &Split, flags: &mut Vec<Flag>) {
    let capture = split.layout.graph_capture;
    add!(flags if capture == GraphCapture::Step
        => "--cuda-graph-impl", "full_iteration", "--no-check-for-nan-in-loss-and-grad");
    if capture == GraphCapture::Layer {
        let (block, name) = if split.has_experts() {
            (Module::Moe, "moe_router")
        } else {
            (Module::Mlp, "mlp")
        };
        let second_half = (!split.modules().contains(block)).then_some(name);
        add!(flags => "--cuda-graph-impl", "transformer_engine");
        add!(flags => "--cuda-graph-modules", "attn"; second_half.into_iter());
    }
}

fn job(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    let job = split.job();
    shared::batch(split, flags);
    trainer_job.add_precision(flags);
    // The default recipe, with delayed scaling, cannot recompute norms or the activation function.
    add!(flags if split.is_fp8() => "--fp8-format", "hybrid", "--fp8-recipe", "tensorwise");
    add!(flags if job.fp8_weights => "--fp8-param-gather");
    trainer_job.add_prediction_layers(flags);
    add!(flags if job.packed => "--dataloader-inter-document-masking");
    // Only Transformer Engine's kernel works in place; the native one makes a copy in f32.
    add!(flags if job.fused_loss => "--cross-entropy-loss-fusion", "--cross-entropy-fusion-impl", "te");
    add!(flags if !job.flash_attention => "--attention-backend", "unfused");
}
