//! Megatron-LM's flags for a layout.

use alloc::borrow::ToOwned;
use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use super::Flag;
use crate::{ContextExchange, Estimate, Layout, Offload, Planner, Precision, Recompute, Zero};

/// Such as `Et*2|(t*3|)*6t*2L`: the embedding, each chunk's layers, and the loss.
fn pipeline_layout(sizes: &[usize]) -> String {
    let layers = |count: usize| {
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
        "E{}|{}{}L",
        layers(*first),
        runs.collect::<String>(),
        layers(*last)
    )
}

pub fn flags(planner: &Planner, estimate: &Estimate) -> Vec<Flag> {
    let (layout, job, model) = (
        &estimate.layout,
        planner.job(),
        planner.model().architecture(),
    );
    let Layout {
        tp,
        cp,
        pp,
        vpp,
        ep,
        etp,
        zero,
        ..
    } = *layout;
    let mut flags = vec![
        flag!["--tensor-model-parallel-size", tp],
        flag!["--pipeline-model-parallel-size", pp],
    ];
    let mut add = |applies: bool, flag: Flag| flags.extend(applies.then_some(flag));
    let chunks = planner.chunks(layout).into_iter().flatten();
    let sizes: Vec<usize> = chunks.map(|layers| layers.len()).collect();
    let even = sizes.iter().all(|&size| size == sizes[0]);
    add(
        even && vpp > 1,
        flag!["--num-virtual-stages-per-pipeline-rank", vpp],
    );
    add(
        !even,
        flag!["--pipeline-model-parallel-layout", pipeline_layout(&sizes)],
    );
    let splits_tokens = tp > 1 && layout.sequence_parallel;
    add(splits_tokens, flag!["--sequence-parallel"]);
    add(splits_tokens && job.overlap, flag!["--tp-comm-overlap"]);

    let ulysses = planner.ulysses_degree(layout).unwrap_or(1);
    let exchange = match layout.cp_exchange {
        ContextExchange::Ulysses => "a2a",
        ContextExchange::Hybrid => "a2a+p2p",
        _ => "p2p",
    };
    add(
        cp > 1,
        flag!["--context-parallel-size", cp, "--cp-comm-type", exchange],
    );
    add(
        1 < ulysses && ulysses < cp,
        flag![
            "--hierarchical-context-parallel-sizes",
            ulysses,
            cp / ulysses
        ],
    );

    let sparse = model.experts.is_some();
    let leaves_server = planner
        .cluster()
        .machine()
        .levels()
        .per_server()
        .is_some_and(|devices| ep * etp > devices);
    add(
        sparse,
        flag![
            "--expert-model-parallel-size",
            ep,
            "--expert-tensor-parallel-size",
            etp
        ],
    );
    add(
        ep > 1,
        flag![
            "--moe-token-dispatcher-type",
            if leaves_server { "flex" } else { "alltoall" }
        ],
    );
    add(sparse, flag!["--moe-grouped-gemm"]);

    let replicas = estimate.dp * cp;
    let copies = replicas / layout.shard_group.unwrap_or(replicas);
    let strategy = if zero == Zero::Weights {
        "optim_grads_params"
    } else {
        "optim_grads"
    };
    add(zero > Zero::Off, flag!["--use-distributed-optimizer"]);
    add(
        zero > Zero::Optimizer,
        flag![
            "--use-megatron-fsdp",
            "--data-parallel-sharding-strategy",
            strategy
        ],
    );
    add(
        zero > Zero::Optimizer,
        flag!["--ckpt-format", "fsdp_dtensor"],
    );
    add(
        copies > 1,
        flag!["--num-distributed-optimizer-instances", copies],
    );
    add(job.overlap && replicas > 1, flag!["--overlap-grad-reduce"]);
    add(
        job.overlap && replicas > 1 && zero > Zero::Off,
        flag!["--overlap-param-gather"],
    );

    let (selective, full) = (
        layout.recompute == Recompute::Selective,
        layout.recompute == Recompute::Full,
    );
    let mut modules = flag!["--recompute-modules", "core_attn"];
    modules.extend(model.latent.map(|_| "mla_up_proj".to_owned()));
    modules.extend(model.experts.map(|_| "moe_act".to_owned()));
    add(
        selective || full,
        flag!["--recompute-granularity", layout.recompute],
    );
    add(selective, modules);
    add(
        full,
        flag!["--recompute-method", "uniform", "--recompute-num-layers", 1],
    );
    add(
        layout.offload == Offload::Activations,
        flag!["--cpu-offloading-num-layers", model.layers - 1],
    );
    add(
        layout.offload == Offload::Optimizer,
        flag!["--optimizer-cpu-offload", "--use-precision-aware-optimizer"],
    );

    add(
        true,
        flag![
            "--micro-batch-size",
            layout.micro_batch,
            "--global-batch-size",
            job.global_batch
        ],
    );
    add(
        true,
        flag![
            "--seq-length",
            job.seq_len,
            if job.precision == Precision::Fp16 {
                "--fp16"
            } else {
                "--bf16"
            }
        ],
    );
    add(
        job.precision == Precision::Fp8,
        flag!["--fp8-format", "hybrid"],
    );
    add(
        !job.flash_attention,
        flag!["--attention-backend", "unfused"],
    );
    flags
}
