//! torchtitan's flags for a layout.

use alloc::string::ToString;
use alloc::vec::Vec;
use alloc::{format, vec};

use super::Flag;
use crate::estimate::split::Split;
use crate::{Dispatcher, Layout, PipelineSchedule, Precision, Recompute};

pub fn flags(split: &Split) -> Vec<Flag> {
    let (layout, job, model) = (&split.layout, split.planner.job(), split.model());
    let Layout {
        tp,
        cp,
        pp,
        vpp,
        ep,
        ..
    } = *layout;
    let mut flags = Vec::new();
    let mut parallelism = |applies: bool, key: &str, value: &dyn ToString| {
        flags.extend(applies.then(|| vec![format!("--parallelism.{key}"), value.to_string()]));
    };
    // torchtitan shards over its cp ranks too, without counting them in this degree.
    let shards = layout.shard_group.map_or(split.dp, |ranks| ranks / cp);
    parallelism(true, "data_parallel_shard_degree", &shards);
    parallelism(true, "data_parallel_replicate_degree", &(split.dp / shards));
    parallelism(true, "tensor_parallel_degree", &tp);
    parallelism(true, "context_parallel_degree", &cp);
    parallelism(cp > 1, "context_parallel_rotate_method", &"alltoall");
    parallelism(model.experts.is_some(), "expert_parallel_degree", &ep);
    parallelism(
        model.experts.is_some(),
        "expert_tensor_parallel_degree",
        &if ep > 1 { layout.etp() } else { 1 },
    );
    let is_fused = model.experts.is_some() && split.dispatcher() == Dispatcher::Fused;
    parallelism(is_fused, "expert_parallel_comm_backend", &"deepep");
    parallelism(true, "pipeline_parallel_degree", &pp);
    let schedule = match layout.schedule {
        PipelineSchedule::GPipe => "GPipe",
        PipelineSchedule::DualPipeV => "DualPipeV",
        _ if vpp > 1 => "Interleaved1F1B",
        _ => "1F1B",
    };
    // It deals layers evenly, counting the two ends as so many layers.
    let spare = split.dealing().shortfall();
    parallelism(pp > 1, "pipeline_parallel_schedule", &schedule);
    parallelism(
        pp > 1,
        "pipeline_parallel_microbatch_size",
        &layout.micro_batch,
    );
    parallelism(
        pp > 1,
        "pipeline_parallel_first_stage_less_layers",
        &u32::from(spare > 1),
    );
    parallelism(
        pp > 1,
        "pipeline_parallel_last_stage_less_layers",
        &u32::from(spare > 0),
    );
    parallelism(
        vpp > 2,
        "pipeline_parallel_layers_per_stage",
        &model.layers.div_ceil(pp * vpp),
    );

    // A pipeline takes all its micro-batches as one local batch; otherwise gradients accumulate
    // over local batches.
    let local_batch = layout.micro_batch * if pp > 1 { split.micro_batches } else { 1 };
    flags.push(flag![
        "--training.local_batch_size",
        local_batch,
        "--training.global_batch_size",
        job.global_batch
    ]);
    flags.push(flag!["--training.seq_len", job.seq_len, "--compile.enable"]);
    add!(flags if tp > 1 && layout.tp_overlap && job.overlap => "--parallelism.enable_async_tensor_parallel");
    add!(flags if model.experts.is_some() && job.forced_balance == Some(true) => "--debug.moe_force_load_balance");
    flags.push(flag![
        "--activation_checkpoint.mode",
        layout.recompute.mode()
    ]);
    flags.extend(
        (layout.recompute == Recompute::Selective)
            .then(|| flag!["--activation_checkpoint.selective_ac_option", "op"]),
    );
    flags.extend(
        (job.precision == Precision::Fp8)
            .then(|| flag!["--model.converters", "quantize.linear.float8"]),
    );
    flags
}
