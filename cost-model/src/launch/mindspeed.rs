//! MindSpeed-LLM's flags for a layout.

use alloc::vec::Vec;

use super::TrainerJob;
use super::flags::{self as shared, Flag};
use crate::estimate::split::Split;
use crate::{
    ContextExchange, Dispatcher, ExpertOverlap, Layout, LoraTarget, Module, OffloadModule, Zero,
};

pub fn flags(split: &Split, trainer_job: &TrainerJob) -> Vec<Flag> {
    let mut flags = Vec::new();
    degrees(split, trainer_job, &mut flags);
    trainer_job.add_stages(&mut flags);
    experts(split, trainer_job, &mut flags);
    sharding(split, trainer_job, &mut flags);
    recomputation(split, &mut flags);
    trainer_job.add_split_projections(&mut flags);
    job(split, trainer_job, &mut flags);
    kernels(split, trainer_job, &mut flags);
    flags
}

fn degrees(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    let (layout, job) = (&split.layout, split.job());
    let Layout { tp, cp, .. } = *layout;
    trainer_job.add_degrees(flags);
    add!(flags if split.splits_tokens() => "--sequence-parallel");
    // CoC works on every machine and beside grouped experts, but not with LoRA.
    let overlap = job.lora.map_or("--use-ascend-coc", |_| "--use-ascend-mc2");
    add!(flags if tp > 1 && layout.tp_overlap && job.overlap => overlap);
    let exchange = match layout.cp_exchange {
        ContextExchange::Ring => "megatron_cp_algo",
        ContextExchange::Ulysses => "ulysses_cp_algo",
        ContextExchange::Hybrid => "hybrid_cp_algo",
    };
    add!(flags if cp > 1 => "--context-parallel-size", cp, "--context-parallel-algo", exchange);
    add!(flags if layout.is_hybrid() => "--ulysses-degree-in-cp", split.ulysses);
    add!(flags if cp > split.ulysses && job.overlap => "--use-cp-send-recv-overlap");
}

fn experts(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    if !split.has_experts() {
        return;
    }
    let (layout, job) = (&split.layout, split.job());
    let (dispatcher, overlap) = match split.dispatcher() {
        Dispatcher::AllGather => ("allgather", "--moe-allgather-overlap-comm"),
        // LoRA needs the older dispatcher.
        _ if job.lora.is_some() => ("alltoall_seq", "--moe-alltoall-overlap-comm"),
        _ => ("alltoall", "--moe-alltoall-overlap-comm"),
    };
    trainer_job.add_expert_degrees(flags);
    add!(flags => "--moe-token-dispatcher-type", dispatcher);
    trainer_job.add_grouping(flags);
    add!(flags => "--moe-permutation-async-comm");
    add!(flags if layout.expert_overlap == ExpertOverlap::WithinLayer => overlap);
    add!(flags if split.overlaps_micro_batches() => "--moe-fb-overlap");
    shared::expert_capacity(split, flags);
    add!(flags if job.forced_balance == Some(true) => "--fix-router");
}

fn sharding(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    let (layout, job) = (&split.layout, split.job());
    add!(flags if layout.zero > Zero::Off => "--use-distributed-optimizer");
    if layout.zero > Zero::Optimizer {
        add!(flags => "--use-custom-fsdp", "--no-gradient-accumulation-fusion");
        add!(flags => "--data-parallel-sharding-strategy", shared::sharding_strategy(layout.zero));
    }
    trainer_job.add_overlap(flags);
    add!(flags if trainer_job.overlaps_gradients && layout.zero > Zero::Off => "--overlap-param-gather");
    add!(flags if layout.reuse_fp32_param => "--reuse-fp32-param");
    add!(flags if layout.offload.optimizer() => "--swap-optimizer");
    add!(flags if job.bf16_moments => "--o2-optimizer");
    trainer_job.add_gradient_type(flags);
}

fn recomputation(split: &Split, flags: &mut Vec<Flag>) {
    let layout = &split.layout;
    let model = split.model();
    let modules = split.modules();
    let count = |module| layout.recompute.module_layers(module, 0);
    let mut layers = layout.recompute.layers();
    if split.recomputes_layers() {
        let method = if layers.is_some() { "block" } else { "uniform" };
        add!(flags => "--recompute-granularity", "full", "--recompute-method", method);
        add!(flags if layers.is_none() => "--recompute-num-layers", 1);
    }
    add!(flags if modules.contains(Module::Attention) => "--recompute-granularity", "selective");

    // With attention swapped, a recomputed layer repeats only its second half.
    let block = if model.experts.is_some() {
        Module::Moe
    } else {
        Module::Mlp
    };
    let swapped = split.offload_modules();
    if swapped.contains(OffloadModule::Attention) {
        add!(flags => "--swap-attention");
        layers = modules
            .contains(block)
            .then(|| count(block).unwrap_or(split.padded_chunk() * layout.vpp));
    } else {
        add!(flags if block == Module::Moe && modules.contains(block) => "--moe-layer-recompute");
    }
    add!(flags if layers.is_some() => "--recompute-num-layers", layers.unwrap_or(0));

    let swaps_inputs = swapped.contains(OffloadModule::ActivationInput);
    add!(flags if split.resends_tokens() => "--moe-zero-memory", if swaps_inputs { "level1" } else { "level0" });
    let mut is_counted = layers.is_some();
    let simple = [
        (Module::Activation, "--recompute-activation-function"),
        (Module::Norm, "--recompute-norm"),
    ];
    for (module, name) in simple {
        add!(flags if modules.contains(module) => name);
        if let Some(layers) = count(module) {
            add!(flags => alloc::format!("{name}-num-layers"), layers);
            is_counted = true;
        }
    }
    add!(flags if is_counted && layout.vpp > 1 => "--enable-recompute-layers-per-pp-rank");
    add!(flags if model.latent.is_some() && modules.contains(Module::MlaUp)
        => "--recompute-mla-up-proj", "--mla-up-proj-tp-overlap");
}

fn job(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    let job = split.job();
    shared::batch(split, flags);
    trainer_job.add_precision(flags);
    add!(flags if split.is_fp8() => "--fp8-format", "e4m3");
    add!(flags if job.fp8_weights => "--fp8-param-gather");
    trainer_job.add_prediction_layers(flags);
    add!(flags if job.packed => "--reset-attention-mask");
    if let Some(lora) = job.lora {
        let names = lora.targets.iter().map(|target| match target {
            LoraTarget::Qkv => "linear_qkv",
            LoraTarget::Out => "linear_proj",
            LoraTarget::MlpIn => "linear_fc1",
            LoraTarget::MlpOut => "linear_fc2",
        });
        add!(flags => "--lora-r", lora.rank, "--lora-alpha", 2 * lora.rank);
        add!(flags => "--lora-target-modules"; names);
    }
}

/// What most of Huawei's scripts pass, and so what the measured runs had.
fn kernels(split: &Split, trainer_job: &TrainerJob, flags: &mut Vec<Flag>) {
    let model = split.model();
    add!(flags => "--use-mcore-models");
    trainer_job.add_form(flags);
    add!(flags => "--no-masked-softmax-fusion");
    add!(flags if split.job().flash_attention => "--use-flash-attn");
    add!(flags if !model.biases.norm && !model.layer_norm => "--use-fused-rmsnorm");
    add!(flags if model.gated && !model.gelu_gate => "--use-fused-swiglu");
    let is_rotary =
        model.learned_positions == 0 && !model.alibi && model.attention_only_layers.is_none();
    add!(flags if is_rotary => "--use-fused-rotary-pos-emb");
}
