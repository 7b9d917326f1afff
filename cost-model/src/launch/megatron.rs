//! Megatron-LM's flags for a layout.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::{Flag, Variable, one_queue};
use crate::estimate::split::Split;
use crate::{
    ContextExchange, Dispatcher, ExpertOverlap, GraphCapture, Layout, Module, OffloadModule,
    Planner, Precision, Zero,
};

/// Whether the device is a Blackwell or later, which no earlier one comes near in speed.
fn is_blackwell(planner: &Planner) -> bool {
    planner.cluster().device().peak().tflops() > 1500.0
}

/// Whether the device is older than Ampere: slower than any since, bar those with fp8.
fn is_before_ampere(planner: &Planner) -> bool {
    let device = planner.cluster().device();
    device.peak_fp8().is_none() && device.peak().tflops() < 140.0
}

/// Such as `Et*2|(t*3|)*6t*2L`: the embedding, each chunk's layers, any prediction layers,
/// and the loss.
fn pipeline_layout(sizes: &[u32], predicted: u32) -> String {
    let layers = |count: u32| {
        if count == 0 {
            String::new()
        } else {
            format!("t*{count}")
        }
    };
    let [first, middle @ .., last] = sizes else {
        return String::new();
    };
    let runs = middle.chunk_by(|a, b| a == b).map(|run| match run.len() {
        1 => format!("{}|", layers(run[0])),
        times => format!("({}|)*{times}", layers(run[0])),
    });
    format!(
        "E{}|{}{}{}L",
        layers(*first),
        runs.collect::<String>(),
        layers(*last),
        "m".repeat(predicted as usize)
    )
}

pub fn flags(split: &Split) -> Vec<Flag> {
    let mut flags = Vec::new();
    for part in [
        degrees,
        experts,
        sharding,
        recomputation,
        offloading,
        graphs,
        job,
    ] {
        part(split, &mut flags);
    }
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

fn degrees(split: &Split, flags: &mut Vec<Flag>) {
    let (layout, job, ulysses) = (&split.layout, split.planner.job(), split.ulysses);
    let Layout {
        tp, cp, pp, vpp, ..
    } = *layout;
    flags.push(flag!["--tensor-model-parallel-size", tp]);
    flags.push(flag!["--pipeline-model-parallel-size", pp]);
    let sizes: Vec<u32> = split.dealing().sizes().collect();
    let even = sizes.iter().all(|&size| size == sizes[0]);
    add!(flags if even && vpp > 1 => "--num-virtual-stages-per-pipeline-rank", vpp);
    add!(flags if !even => "--pipeline-model-parallel-layout", pipeline_layout(&sizes, job.mtp_layers));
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

fn experts(split: &Split, flags: &mut Vec<Flag>) {
    if split.model().experts.is_none() {
        return;
    }
    let (layout, job) = (&split.layout, split.planner.job());
    flags.push(flag![
        "--expert-model-parallel-size",
        layout.ep,
        "--expert-tensor-parallel-size",
        layout.etp()
    ]);
    let dispatcher = match split.dispatcher() {
        Dispatcher::AllGather => "allgather",
        Dispatcher::AllToAll => "alltoall",
        Dispatcher::Fused => "flex",
    };
    flags.push(flag!["--moe-token-dispatcher-type", dispatcher]);
    // DeepEP, the default, is made for servers of eight.
    let is_rack = split.planner.cluster().machine().levels().per_server() > Some(8);
    add!(flags if dispatcher == "flex" && is_rack => "--moe-flex-dispatcher-backend", "hybridep");
    flags.push(flag![if is_before_ampere(split.planner) {
        "--no-moe-grouped-gemm"
    } else {
        "--moe-grouped-gemm"
    }]);
    add!(flags if layout.expert_overlap == ExpertOverlap::WithinLayer => "--moe-shared-expert-overlap");
    add!(flags if split.overlaps_micro_batches() => "--overlap-moe-expert-parallel-comm");
    flags.extend(
        job.expert_capacity
            .map(|factor| flag!["--moe-expert-capacity-factor", factor]),
    );
    let is_static =
        job.expert_capacity.is_some() && split.layout.graph_capture == GraphCapture::Step;
    add!(flags if is_static && dispatcher != "flex" => "--moe-pad-expert-input-to-capacity");
    add!(flags if job.forced_balance == Some(true) => "--moe-router-force-load-balancing");
}

fn sharding(split: &Split, flags: &mut Vec<Flag>) {
    let (layout, job) = (&split.layout, split.planner.job());
    let (zero, copies) = (layout.zero, split.dense.count / split.dense.shards);
    let strategy = if zero == Zero::Weights {
        "optim_grads_params"
    } else {
        "optim_grads"
    };
    add!(flags if zero > Zero::Off => "--use-distributed-optimizer");
    add!(flags if zero > Zero::Optimizer => "--use-megatron-fsdp", "--data-parallel-sharding-strategy", strategy);
    add!(flags if zero > Zero::Optimizer => "--ckpt-format", "fsdp_dtensor");
    add!(flags if copies > 1 => "--num-distributed-optimizer-instances", copies);
    let overlaps = job.overlap && split.dense.count > 1;
    add!(flags if overlaps => "--overlap-grad-reduce");
    add!(flags if overlaps && zero > Zero::Off => "--overlap-param-gather");

    let two_bytes = job.gradient_bytes == Some(2);
    let is_lean = layout.reuse_fp32_param || job.bf16_moments || (job.fp8_weights && two_bytes);
    add!(flags if is_lean || layout.offload.optimizer() => "--use-precision-aware-optimizer");
    add!(flags if job.bf16_moments => "--exp-avg-dtype", "bf16", "--exp-avg-sq-dtype", "bf16");
    let is_fp16 = job.precision == Precision::Fp16;
    add!(flags if two_bytes && !is_fp16 => "--grad-reduce-in-bf16");
    add!(flags if two_bytes && !is_fp16 && is_lean => "--main-grads-dtype", "bf16");
    add!(flags if job.gradient_bytes == Some(4) && is_fp16 => "--accumulate-allreduce-grads-in-fp32");
}

fn recomputation(split: &Split, flags: &mut Vec<Flag>) {
    if split.recomputes_layers() {
        let per_chunk = split
            .layout
            .recompute
            .layers()
            .map(|layers| layers / split.layout.vpp);
        let method = if per_chunk.is_some() {
            "block"
        } else {
            "uniform"
        };
        flags.push(flag!["--recompute-granularity", "full"]);
        flags.push(flag![
            "--recompute-method",
            method,
            "--recompute-num-layers",
            per_chunk.unwrap_or(1)
        ]);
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
    let mut modules = flag!["--recompute-modules"];
    modules.extend(split.modules().iter().filter_map(name).map(String::from));
    if modules.len() > 1 {
        flags.extend([flag!["--recompute-granularity", "selective"], modules]);
    }
}

fn offloading(split: &Split, flags: &mut Vec<Flag>) {
    let (layout, modules) = (&split.layout, split.offload_modules());
    add!(flags if layout.offload.optimizer() => "--optimizer-cpu-offload");
    if modules.contains(OffloadModule::All) {
        let layers = layout
            .offload_layers
            .unwrap_or(u32::MAX)
            .min(split.model().layers - 1);
        flags.push(flag!["--cpu-offloading-num-layers", layers]);
    } else if !modules.is_empty() {
        let names = modules.iter().flat_map(|module| match module {
            OffloadModule::All => &[][..],
            OffloadModule::Attention => &[
                "attn_norm",
                "qkv_linear",
                "core_attn",
                "attn_proj",
                "mlp_norm",
            ],
            OffloadModule::ExpertInput => &["expert_fc1"],
            OffloadModule::ActivationInput => &["moe_act"],
        });
        let mut flag = flag!["--fine-grained-activation-offloading", "--offload-modules"];
        flag.extend(names.copied().map(String::from));
        flags.push(flag);
    }
}

fn graphs(split: &Split, flags: &mut Vec<Flag>) {
    match split.layout.graph_capture {
        GraphCapture::None => {}
        GraphCapture::Step => flags.push(flag![
            "--cuda-graph-impl",
            "full_iteration",
            "--no-check-for-nan-in-loss-and-grad"
        ]),
        GraphCapture::Layer => {
            let (modules, is_sparse) = (split.modules(), split.model().experts.is_some());
            let mut captured = flag!["--cuda-graph-modules", "attn"];
            captured.extend((!is_sparse && !modules.contains(Module::Mlp)).then(|| "mlp".into()));
            captured
                .extend((is_sparse && !modules.contains(Module::Moe)).then(|| "moe_router".into()));
            flags.extend([flag!["--cuda-graph-impl", "transformer_engine"], captured]);
        }
    }
}

fn job(split: &Split, flags: &mut Vec<Flag>) {
    let job = split.planner.job();
    flags.push(flag![
        "--micro-batch-size",
        split.layout.micro_batch,
        "--global-batch-size",
        job.global_batch
    ]);
    let half = if job.precision == Precision::Fp16 {
        "--fp16"
    } else {
        "--bf16"
    };
    flags.push(flag!["--seq-length", job.seq_len, half]);
    // The default recipe, with delayed scaling, cannot recompute norms or the activation function.
    add!(flags if split.is_fp8() => "--fp8-format", "hybrid", "--fp8-recipe", "tensorwise");
    add!(flags if job.fp8_weights => "--fp8-param-gather");
    add!(flags if job.mtp_layers > 0 => "--mtp-num-layers", job.mtp_layers);
    add!(flags if job.packed => "--reset-position-ids", "--reset-attention-mask");
    add!(flags if !job.flash_attention => "--attention-backend", "unfused");
}
