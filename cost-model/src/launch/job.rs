//! The one description of a Megatron or MindSpeed job, from which its flags and its checkpoint's form both follow.

use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::Trainer;
use super::flags::Flag;
use super::megatron::{is_before_ampere, pipeline_layout};
use crate::estimate::split::Split;
use crate::{Module, Precision, Zero};

/// What `--make-vocab-size-divisible-by` is unless it is given.
const USUAL_VOCAB_MULTIPLE: u64 = 128;

/// Which optimizer a job has, as far as its saved state goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobOptimizer {
    /// Every replica keeps all of the state.
    Plain,
    /// `--use-distributed-optimizer`, with whole f32 weights.
    Distributed,
    /// The same with `--use-precision-aware-optimizer` in bf16, which keeps only the low half of each f32 weight.
    LowHalves,
    /// The same with MindSpeed's `--reuse-fp32-param`, whose f32 weights share memory with the model's.
    ReusedWeights,
}

/// All that decides which checkpoint a job of Megatron or MindSpeed-LLM loads.
///
/// [`Planner::trainer_job`](crate::Planner::trainer_job) gives that of a planned layout.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TrainerJob {
    /// Whether it is MindSpeed-LLM's.
    pub is_mindspeed: bool,
    /// Tensor-parallel degree.
    pub tp: u32,
    /// Pipeline-parallel degree.
    pub pp: u32,
    /// Expert-parallel degree.
    pub ep: u32,
    /// Tensor-parallel degree inside an expert.
    pub etp: u32,
    /// The ranks that hold the same dense weights, by which the optimizer's buckets grow.
    pub replicas: u32,
    /// The places for layers in each of the `pp × vpp` chunks.
    pub chunk_slots: Vec<u32>,
    /// The places that MindSpeed-LLM fills with layers that do nothing.
    pub empty_slots: Vec<u32>,
    /// Whether the second round of chunks runs back through the stages, as in DualPipeV.
    pub is_folded: bool,
    /// Layers that predict further tokens.
    pub prediction_layers: u32,
    /// Whether it saves a file for each rank, in place of `torch_dist`.
    pub has_rank_files: bool,
    /// Whether FSDP cuts its gradients or weights, which takes a form of its own.
    pub has_fsdp: bool,
    /// Whether its layers are Transformer Engine's.
    pub transformer_engine: bool,
    /// Whether a rank's experts make one grouped product; `None` without experts.
    pub grouped_experts: Option<bool>,
    /// Whether MindSpeed-LLM parts each up projection of latent attention in two.
    pub splits_up_projections: bool,
    /// The vocabulary is padded to a multiple of this times `tp`.
    pub vocab_multiple: u64,
    /// The type of its weights; `None` for f32.
    pub precision: Option<Precision>,
    /// Whether gradients are summed in f32, whatever that type.
    pub f32_gradients: bool,
    /// Whether gradients are reduced a bucket at a time, during the backward pass.
    pub overlaps_gradients: bool,
    /// Its optimizer.
    pub optimizer: JobOptimizer,
}

fn with_commas(numbers: &[u32]) -> String {
    Vec::from_iter(numbers.iter().map(ToString::to_string)).join(",")
}

impl TrainerJob {
    /// A usual job on one device. Set the fields that differ, and then [`deal`](Self::deal) its layers.
    pub fn usual(is_mindspeed: bool, has_experts: bool) -> Self {
        Self {
            is_mindspeed,
            tp: 1,
            pp: 1,
            ep: 1,
            etp: 1,
            replicas: 1,
            chunk_slots: Vec::new(),
            empty_slots: Vec::new(),
            is_folded: false,
            prediction_layers: 0,
            has_rank_files: is_mindspeed,
            has_fsdp: false,
            transformer_engine: !is_mindspeed,
            grouped_experts: has_experts.then_some(true),
            splits_up_projections: false,
            // Its converter does not pad, and so its scripts do not.
            vocab_multiple: if is_mindspeed {
                1
            } else {
                USUAL_VOCAB_MULTIPLE
            },
            precision: None,
            f32_gradients: true,
            overlaps_gradients: false,
            optimizer: JobOptimizer::Plain,
        }
    }

    pub(super) fn planned(trainer: Trainer, split: &Split) -> Self {
        let (layout, job) = (&split.layout, split.job());
        let is_mindspeed = trainer == Trainer::MindSpeed;
        let is_fp16 = job.precision == Precision::Fp16;
        let overlaps = if is_mindspeed {
            split.overlaps_gradients()
        } else {
            job.overlap
        };
        let can_group = is_mindspeed || !is_before_ampere(split.planner);
        let recomputes_up =
            split.model().latent.is_some() && split.modules().contains(Module::MlaUp);
        // Under plan's fp8 recipe, or on the CPU, the precision-aware optimizer keeps whole f32 weights.
        let has_low_halves = split.has_lean_optimizer()
            && !is_fp16
            && !split.is_fp8()
            && !layout.offload.optimizer();
        let mut planned = Self {
            tp: layout.tp,
            pp: layout.pp,
            ep: layout.ep,
            etp: layout.etp(),
            replicas: split.dense.count,
            is_folded: layout.is_folded(),
            prediction_layers: job.mtp_layers,
            has_fsdp: layout.zero > Zero::Optimizer,
            grouped_experts: split.has_experts().then_some(can_group),
            splits_up_projections: is_mindspeed && recomputes_up,
            precision: Some(if is_fp16 {
                Precision::Fp16
            } else {
                Precision::Bf16
            }),
            f32_gradients: job.gradient_bytes.map_or(!is_fp16, |bytes| bytes == 4),
            overlaps_gradients: overlaps && split.dense.count > 1,
            optimizer: match layout.zero {
                _ if is_mindspeed && layout.reuse_fp32_param => JobOptimizer::ReusedWeights,
                Zero::Off => JobOptimizer::Plain,
                _ if !is_mindspeed && has_low_halves => JobOptimizer::LowHalves,
                _ => JobOptimizer::Distributed,
            },
            ..Self::usual(is_mindspeed, split.has_experts())
        };
        planned.deal(&Vec::from_iter(split.dealing().sizes()));
        planned
    }

    /// Gives each chunk so many layers. MindSpeed-LLM takes a list of sizes only without virtual or empty stages.
    /// Otherwise its chunks are all alike, and a short one ends in empty slots.
    pub fn deal(&mut self, layers: &[u32]) {
        self.chunk_slots = layers.into();
        self.empty_slots.clear();
        if self.is_mindspeed && (self.vpp() > 1 || layers.contains(&0)) {
            let longest = layers.iter().copied().max().unwrap_or(0);
            let mut start = 0u32;
            for &size in layers {
                let end = start.saturating_add(longest);
                self.empty_slots.extend(start.saturating_add(size)..end);
                start = end;
            }
            self.chunk_slots.fill(longest);
        }
    }

    /// The chunks on each stage.
    pub fn vpp(&self) -> u32 {
        self.chunk_slots.len() as u32 / self.pp.max(1)
    }

    /// Its `--num-layers`, which counts the empty slots.
    pub fn slots(&self) -> u32 {
        self.chunk_slots
            .iter()
            .copied()
            .fold(0, u32::saturating_add)
    }

    /// Whether some chunks have more slots than others.
    pub fn is_uneven(&self) -> bool {
        self.chunk_slots.windows(2).any(|pair| pair[0] != pair[1])
    }

    /// The value of `--ckpt-format`.
    pub fn checkpoint_format(&self) -> &'static str {
        if self.has_rank_files {
            "torch"
        } else {
            "torch_dist"
        }
    }

    /// The value of `--transformer-impl`.
    pub fn transformer_impl(&self) -> &'static str {
        if self.transformer_engine {
            "transformer_engine"
        } else {
            "local"
        }
    }

    /// The flags by which it looks for weights, each with its values.
    pub fn weight_flags(&self) -> Vec<Vec<String>> {
        let mut flags = Vec::new();
        self.add_degrees(&mut flags);
        self.add_stages(&mut flags);
        self.add_expert_degrees(&mut flags);
        self.add_grouping(&mut flags);
        self.add_split_projections(&mut flags);
        self.add_prediction_layers(&mut flags);
        self.add_form(&mut flags);
        flags
    }

    /// Those by which it looks for the optimizer's state.
    pub fn optimizer_flags(&self) -> Vec<Vec<String>> {
        let mut flags = Vec::new();
        self.add_precision(&mut flags);
        self.add_gradient_type(&mut flags);
        add!(flags if self.optimizer != JobOptimizer::Plain => "--use-distributed-optimizer");
        add!(flags if self.optimizer == JobOptimizer::LowHalves => "--use-precision-aware-optimizer");
        add!(flags if self.optimizer == JobOptimizer::ReusedWeights => "--reuse-fp32-param");
        self.add_overlap(&mut flags);
        flags
    }

    pub(super) fn add_degrees(&self, flags: &mut Vec<Flag>) {
        add!(flags => "--tensor-model-parallel-size", self.tp);
        add!(flags => "--pipeline-model-parallel-size", self.pp);
    }

    pub(super) fn add_stages(&self, flags: &mut Vec<Flag>) {
        let (slots, vpp) = (&self.chunk_slots, self.vpp());
        if !self.is_mindspeed {
            add!(flags if !self.is_uneven() && vpp > 1 => "--num-virtual-stages-per-pipeline-rank", vpp);
            add!(flags if self.is_uneven()
                => "--pipeline-model-parallel-layout", pipeline_layout(slots, self.prediction_layers));
            return;
        }
        add!(flags if self.is_uneven() => "--num-layer-list", with_commas(slots));
        add!(flags if !self.empty_slots.is_empty()
            => "--num-layers", self.slots(), "--noop-layers", with_commas(&self.empty_slots));
        add!(flags if self.is_folded => "--schedules-method", "dualpipev");
        add!(flags if !self.is_folded && vpp > 1 => "--num-layers-per-virtual-pipeline-stage", slots[0]);
    }

    pub(super) fn add_expert_degrees(&self, flags: &mut Vec<Flag>) {
        add!(flags if self.grouped_experts.is_some()
            => "--expert-model-parallel-size", self.ep, "--expert-tensor-parallel-size", self.etp);
    }

    pub(super) fn add_grouping(&self, flags: &mut Vec<Flag>) {
        add!(flags if self.grouped_experts == Some(true) => "--moe-grouped-gemm");
        add!(flags if self.grouped_experts == Some(false) && !self.is_mindspeed => "--no-moe-grouped-gemm");
    }

    pub(super) fn add_split_projections(&self, flags: &mut Vec<Flag>) {
        add!(flags if self.splits_up_projections => "--mla-mm-split");
    }

    pub(super) fn add_prediction_layers(&self, flags: &mut Vec<Flag>) {
        add!(flags if self.prediction_layers > 0 => "--mtp-num-layers", self.prediction_layers);
    }

    pub(super) fn add_form(&self, flags: &mut Vec<Flag>) {
        add!(flags => "--transformer-impl", self.transformer_impl());
        add!(flags => "--ckpt-format", self.checkpoint_format());
        add!(flags => "--make-vocab-size-divisible-by", self.vocab_multiple);
    }

    pub(super) fn add_precision(&self, flags: &mut Vec<Flag>) {
        let is_fp16 = self.precision == Some(Precision::Fp16);
        add!(flags if self.precision.is_some() => if is_fp16 { "--fp16" } else { "--bf16" });
    }

    pub(super) fn add_gradient_type(&self, flags: &mut Vec<Flag>) {
        let is_fp16 = self.precision == Some(Precision::Fp16);
        add!(flags if !self.f32_gradients && !is_fp16 => "--grad-reduce-in-bf16");
        add!(flags if self.f32_gradients && is_fp16 => "--accumulate-allreduce-grads-in-fp32");
    }

    pub(super) fn add_overlap(&self, flags: &mut Vec<Flag>) {
        add!(flags if self.overlaps_gradients => "--overlap-grad-reduce");
    }
}

impl Split<'_> {
    /// Whether Megatron needs its precision-aware optimizer to keep as little as the estimate counts.
    pub(super) fn has_lean_optimizer(&self) -> bool {
        let job = self.job();
        let has_short_gradients = job.gradient_bytes == Some(2);
        self.layout.reuse_fp32_param || job.bf16_moments || (job.fp8_weights && has_short_gradients)
    }
}
