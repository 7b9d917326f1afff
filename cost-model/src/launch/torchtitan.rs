//! torchtitan's flags for a layout.

use alloc::vec::Vec;

use super::flags::Flag;
use crate::estimate::split::Split;
use crate::{Dispatcher, Layout, PipelineSchedule, Precision, Recompute};

pub fn flags(split: &Split) -> Vec<Flag> {
    let mut flags = Vec::new();
    degrees(split, &mut flags);
    pipeline(split, &mut flags);
    job(split, &mut flags);
    flags
}

fn degrees(split: &Split, flags: &mut Vec<Flag>) {
    let Layout { tp, cp, ep, .. } = split.layout;
    // torchtitan shards over its cp ranks too, without counting them in this degree.
    let shards = split.dense.shards / cp;
    add!(flags => "--parallelism.data_parallel_shard_degree", shards);
    add!(flags => "--parallelism.data_parallel_replicate_degree", split.dp / shards);
    add!(flags => "--parallelism.tensor_parallel_degree", tp);
    add!(flags => "--parallelism.context_parallel_degree", cp);
    add!(flags if cp > 1 => "--parallelism.context_parallel_rotate_method", "alltoall");
    if split.has_experts() {
        let etp = if ep > 1 { split.layout.etp() } else { 1 };
        add!(flags => "--parallelism.expert_parallel_degree", ep);
        add!(flags => "--parallelism.expert_tensor_parallel_degree", etp);
        add!(flags if split.dispatcher() == Dispatcher::Fused
            => "--parallelism.expert_parallel_comm_backend", "deepep");
    }
}

fn pipeline(split: &Split, flags: &mut Vec<Flag>) {
    let Layout { pp, vpp, .. } = split.layout;
    add!(flags => "--parallelism.pipeline_parallel_degree", pp);
    if pp == 1 {
        return;
    }
    let schedule = match split.layout.schedule {
        PipelineSchedule::GPipe => "GPipe",
        PipelineSchedule::DualPipeV => "DualPipeV",
        _ if vpp > 1 => "Interleaved1F1B",
        _ => "1F1B",
    };
    add!(flags => "--parallelism.pipeline_parallel_schedule", schedule);
    add!(flags => "--parallelism.pipeline_parallel_microbatch_size", split.layout.micro_batch);
    // It deals layers evenly, counting the two ends as so many layers.
    let spare = split.dealing().shortfall();
    add!(flags => "--parallelism.pipeline_parallel_first_stage_less_layers", u32::from(spare > 1));
    add!(flags => "--parallelism.pipeline_parallel_last_stage_less_layers", u32::from(spare > 0));
    let per_chunk = split.model().layers.div_ceil(pp * vpp);
    add!(flags if vpp > 2 => "--parallelism.pipeline_parallel_layers_per_stage", per_chunk);
}

fn job(split: &Split, flags: &mut Vec<Flag>) {
    let (layout, job) = (&split.layout, split.job());
    // A pipeline takes all its micro-batches as one local batch; otherwise gradients accumulate
    // over local batches.
    let at_once = if layout.pp > 1 {
        split.micro_batches
    } else {
        1
    };
    let local_batch = layout.micro_batch * at_once;
    add!(flags => "--training.local_batch_size", local_batch, "--training.global_batch_size", job.global_batch);
    add!(flags => "--training.seq_len", job.seq_len, "--compile.enable");
    add!(flags if layout.tp > 1 && layout.tp_overlap && job.overlap => "--parallelism.enable_async_tensor_parallel");
    add!(flags if split.has_experts() && job.forced_balance == Some(true) => "--debug.moe_force_load_balance");
    add!(flags => "--activation_checkpoint.mode", layout.recompute.mode());
    add!(flags if layout.recompute == Recompute::Selective => "--activation_checkpoint.selective_ac_option", "op");
    add!(flags if job.precision == Precision::Fp8 => "--model.converters", "quantize.linear.float8");
}
