//! torchtitan's recipe for a layout. Its command line has no flags for any of this.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::flags::is_blackwell;
use crate::estimate::split::Split;
use crate::{Dispatcher, Job, Layout, Offload, PipelineSchedule, Recompute};

/// The function's first lines. The model is built again, since its config depends on the layout.
const HEAD: [&str; 6] = [
    "def planned(config, build_model_config, flavor):",
    "    from torchtitan.components import loss",
    "    from torchtitan.config import parallelism, transform",
    "    from torchtitan.distributed import activation_remat, context_parallel",
    "    from torchtitan.models.common import attention, moe",
    "",
];

/// Adds a line to the function's body, if it applies.
macro_rules! line {
    ($lines:ident $(if $applies:expr)? => $($text:tt)+) => {
        if true $(&& $applies)? {
            $lines.push(format!("    {}", format_args!($($text)+)));
        }
    };
}

/// What a job asks for that no recipe of ours says.
pub fn lacks_for_job(job: &Job) -> Option<&'static str> {
    first_of! {
        job.lora.is_some() => "LoRA",
        job.mtp_layers > 0 => "multi-token prediction",
        job.bf16_moments || job.gradient_bytes == Some(2) || job.fp8_weights
            => "leaner weights, gradients or optimizer states",
        job.expert_capacity.is_some() => "the experts' capacity",
        job.forced_balance == Some(true) => "forcing even routing",
        job.fused_loss => "a fused loss (--loss-chunks saves as much)",
        !job.flash_attention => "unfused attention",
    }
}

/// The same for a layout.
pub fn lacks(split: &Split) -> Option<&'static str> {
    let (layout, model) = (&split.layout, split.model());
    let is_fused = split.has_experts() && split.dispatcher() == Dispatcher::Fused;
    let is_unusual = model.linear_attention.is_some() || model.sparse_attention.is_some();
    first_of! {
        layout.offload != Offload::None => "offloading of this kind",
        is_fused && layout.ep == 1 => "a fused dispatcher without ep",
        split.is_fp8() && !is_blackwell(split.planner) => "fp8 before Blackwell",
        split.job().precision == crate::Precision::Fp16 => "fp16",
        layout.cp > 1 && is_unusual => "context parallelism through linear or sparse attention",
    }
}

/// The lines of a Python function that gives one of torchtitan's own configs this layout.
pub fn recipe(split: &Split) -> Vec<String> {
    let mut lines = Vec::from(HEAD.map(String::from));
    line!(lines => "config.parallelism = parallelism.ParallelismConfig(");
    degrees(split, &mut lines);
    pipeline(split, &mut lines);
    line!(lines => ")");
    model(split, &mut lines);
    job(split, &mut lines);
    transforms(split, &mut lines);
    lines
}

fn degrees(split: &Split, lines: &mut Vec<String>) {
    let Layout { tp, cp, ep, .. } = split.layout;
    // torchtitan shards over its cp ranks too, without counting them in this degree.
    let shards = split.dense.shards / cp;
    line!(lines => "    data_parallel_shard_degree={shards},");
    line!(lines => "    data_parallel_replicate_degree={},", split.dp / shards);
    line!(lines if tp > 1 => "    tensor_parallel_degree={tp},");
    line!(lines if cp > 1 => "    context_parallel_degree={cp},");
    line!(lines if cp > split.ulysses
        => "    context_parallel_load_balancer=context_parallel.HeadTailCPLoadBalancer.Config(),");
    line!(lines if ep > 1 => "    expert_parallel_degree={ep},");
}

fn pipeline(split: &Split, lines: &mut Vec<String>) {
    let Layout { pp, vpp, .. } = split.layout;
    if pp == 1 {
        return;
    }
    let schedule = match split.layout.schedule {
        PipelineSchedule::GPipe => "GPipe",
        PipelineSchedule::DualPipeV => "DualPipeV",
        _ if vpp > 1 => "Interleaved1F1B",
        _ => "1F1B",
    };
    line!(lines => "    pipeline_parallel_degree={pp},");
    line!(lines => "    pipeline_parallel_schedule=\"{schedule}\",");
    line!(lines => "    num_pp_microbatches={},", split.micro_batches);
    // It deals layers evenly, counting the two ends as so many layers.
    let spare = split.dealing().shortfall();
    line!(lines => "    pipeline_parallel_first_stage_less_layers={},", u32::from(spare > 1));
    line!(lines => "    pipeline_parallel_last_stage_less_layers={},", u32::from(spare > 0));
    let per_chunk = split.model().layers.div_ceil(pp * vpp);
    line!(lines if vpp > 2 => "    pipeline_parallel_layers_per_stage={per_chunk},");
}

fn model(split: &Split, lines: &mut Vec<String>) {
    line!(lines => "config.model = build_model_config(");
    line!(lines => "    flavor, seq_len={}, parallelism=config.parallelism,", split.job().seq_len);
    line!(lines if split.layout.cp > 1 => "    attn_backend=\"flex\",");
    if split.is_fp8() {
        let grouped = match split.has_experts() {
            true => ", transform.MXFP8GroupedLinearConverter.Config()",
            false => "",
        };
        line!(lines => "    converters=[transform.MXFP8LinearConverter.Config(){grouped}],");
    }
    line!(lines => ")");
}

fn micro_batch_tokens(split: &Split) -> u64 {
    u64::from(split.job().seq_len) * u64::from(split.layout.micro_batch)
}

fn job(split: &Split, lines: &mut Vec<String>) {
    let job = split.job();
    let step_tokens = u64::from(job.seq_len) * u64::from(job.global_batch);
    line!(lines => "config.training.max_context_length = {}", job.seq_len);
    line!(lines => "config.training.num_tokens_per_microbatch_per_dp_rank = {}", micro_batch_tokens(split));
    line!(lines => "config.training.num_tokens_per_train_step = {step_tokens}");
    // Captured graphs take memory that the estimate does not count, and need the bound on documents.
    line!(lines => "config.training.disable_cuda_graphs = True");
    line!(lines => "config.dataloader.max_num_documents = None");
    // Its default keeps every product of a dense layer, which is more than selective recomputation is priced at.
    let remat = match split.layout.recompute {
        Recompute::None => "None",
        Recompute::Full => "activation_remat.FullActivationRematConfig()",
        _ => {
            r#"activation_remat.ActivationRematConfig(save_regions=["*"], recompute_regions=["*w13.*"])"#
        }
    };
    line!(lines => "config.activation_remat = {remat}");
    line!(lines => "config.loss = loss.CrossEntropyLoss.Config(global_vocab_size=config.model.vocab_size)");
    let chunks = split.loss_chunks();
    line!(lines if chunks > 1
        => "config.loss = loss.ChunkedLossWrapper.Config(num_chunks={chunks}, loss_fn=config.loss)");
}

fn transforms(split: &Split, lines: &mut Vec<String>) {
    let Layout { tp, cp, .. } = split.layout;
    line!(lines => "transforms = []");
    if cp > 1 {
        let (plain, latent) = match split.ulysses {
            1 => ("AllGatherKV", "AllGatherKVMLAFlexAttention"),
            _ => ("Ulysses", "UlyssesMLAAttention"),
        };
        line!(lines => "from torchtitan.models.common.attention import cp_attention, cp_mla, mla");
        line!(lines => "kernels = {{");
        for kind in ["FlexInnerAttention", "SlidingWindowFlexInnerAttention"] {
            line!(lines => "    attention.{kind}: cp_attention.{plain}{kind},");
        }
        line!(lines => "    mla.MLAAttention: cp_mla.{latent},");
        line!(lines => "}}");
        line!(lines => "transforms.append(transform.ContextParallelTransform(inner_attention_map=kernels))");
    }
    if tp > 1 && split.layout.tp_overlap && split.job().overlap {
        line!(lines => "overlap = dict(enable_sequence_parallel=True, disable_inplace_wgrad_accum=True)");
        line!(lines => "transforms.append(transform.AsyncTensorParallelTransform(**overlap))");
    }
    if split.has_experts() && split.dispatcher() == Dispatcher::Fused {
        let name = if split.planner.has_racks() {
            "HybridEP"
        } else {
            "DeepEP"
        };
        let tokens = micro_batch_tokens(split) / u64::from(tp * cp);
        line!(lines => "fused = dict(dispatcher=moe.token_dispatcher.{name}TokenDispatcher)");
        line!(lines
            => "transforms.append(transform.TokenDispatcherTransform(**fused, num_max_tokens_per_rank={tokens}))");
    }
    line!(lines => "return transform.apply_transforms(config, transforms)");
}
