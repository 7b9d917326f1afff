//! What MindSpeed-LLM insists on, from reading its release 26.1.

use crate::estimate::split::Split;
use crate::{
    Dispatcher, ExpertOverlap, GraphCapture, Layout, Module, OffloadModule, Precision, Zero,
};

impl Split<'_> {
    /// The layers of each chunk once no-op layers have made all as long as the longest.
    pub fn padded_chunk(&self) -> u32 {
        let Layout { pp, vpp, .. } = self.layout;
        let longest = self
            .layout
            .stage_layers
            .and_then(|sizes| sizes.iter().max());
        longest.unwrap_or(self.model().layers.div_ceil(pp * vpp))
    }

    /// Whether stage sizes are given to it as a list, which needs no padding.
    pub fn lists_stage_sizes(&self) -> bool {
        let sizes = self.layout.stage_layers.as_ref();
        self.layout.vpp == 1 && sizes.is_none_or(|sizes| !sizes.as_slice().contains(&0))
    }

    /// Whether the backward pass sends tokens to their experts again.
    pub fn resends_tokens(&self) -> bool {
        self.has_experts() && self.modules().contains(Module::Dispatch)
    }

    fn pads_before_last_chunk(&self) -> bool {
        let longest = self.padded_chunk();
        let chunks = self.layout.pp * self.layout.vpp;
        self.dealing().start(chunks - 1) < longest * (chunks - 1)
    }

    pub(super) fn mindspeed(&self) -> Option<&'static str> {
        let Layout { tp, cp, pp, .. } = self.layout;
        let Layout { vpp, zero, .. } = self.layout;
        let offload = self.layout.offload;
        let etp = self.layout.etp();
        let (model, job, modules) = (self.model(), self.job(), self.modules());
        let folded = self.layout.is_folded();
        let across = self.overlaps_micro_batches();
        let lora = job.lora.is_some();
        let fsdp = zero > Zero::Optimizer;
        let reuses = self.layout.reuse_fp32_param;
        let swaps_attention = self.offload_modules().contains(OffloadModule::Attention);
        let resends = self.resends_tokens();
        let leading = model.experts.unwrap_or_default().leading_dense_layers;
        let per_stage = || match self.lists_stage_sizes() {
            true => model.layers / pp,
            false => self.padded_chunk() * vpp,
        };
        first_of! {
            tp > model.kv_heads => "tp above the number of KV heads",
            self.layout.is_gpipe() => "the GPipe schedule",
            self.is_hsdp() => "a shard group",
            fsdp && (pp > 1 || self.has_experts() || reuses || lora || offload.activations())
                => "FSDP with a pipeline, experts, LoRA or other savings of memory",
            leading > 0 && leading >= per_stage() => "a stage with no more layers than the leading dense ones",
            folded && model.tied_embeddings => "DualPipeV with tied embeddings",
            folded && (cp > 1 || swaps_attention) => "DualPipeV with context parallelism or swapped attention",
            cp > 1 && model.window.is_some_and(|window| window.tokens < job.seq_len)
                => "context parallelism with a sliding window",
            cp > 1 && job.packed && job.mtp_layers > 0 => "multi-token prediction with both cp and packing",
            reuses && job.precision == Precision::Fp16 => "reusing fp16 weights in their master copy",
            offload.optimizer() && zero != Zero::Optimizer => "a swapped optimizer without ZeRO-1",
            offload.optimizer() && reuses => "a swapped optimizer that also reuses the weights",
            modules.contains(Module::MlaUp) && model.latent.is_some() && !self.splits_tokens()
                => "recomputing the up-projections without sequence parallelism",
            resends && self.layout.expert_overlap == ExpertOverlap::None
                => "sending tokens again without expert overlap",
            resends && self.dispatcher() != Dispatcher::AllToAll
                => "sending tokens again without the all-to-all dispatcher",
            self.has_experts() && self.dispatcher() == Dispatcher::Fused => "a fused dispatcher",
            across && (self.dispatcher() != Dispatcher::AllToAll || etp > 1)
                => "expert overlap across micro-batches without all-to-all and an etp of 1",
            across && pp > 1 && vpp == 1 => "expert overlap in a pipeline that is not interleaved",
            across && (swaps_attention || lora) => "expert overlap across micro-batches with swapped attention or LoRA",
            across && vpp > 1 && !folded && self.pads_before_last_chunk()
                => "expert overlap with a short chunk before the last",
            self.layout.graph_capture != GraphCapture::None => "captured graphs",
            lora && swaps_attention => "LoRA with swapped attention",
            lora && self.has_experts() && (etp != tp || self.dispatcher() != Dispatcher::AllToAll)
                => "LoRA on experts without all-to-all and an etp of tp",
            lora && tp > 1 && self.layout.expert_overlap != ExpertOverlap::None => "expert overlap for LoRA under tp",
            lora && self.layout.tp_overlap && tp > 1 && (self.has_experts() || !self.splits_tokens())
                => "tp overlap for LoRA with experts or without sequence parallelism",
            // Its only tp overlap for LoRA is MC2, which the A3, with its servers of sixteen, lacks.
            lora && self.layout.tp_overlap && tp > 1 && self.planner.has_racks() => "tp overlap for LoRA on an A3",
        }
    }

    /// What a layout asks for that none of its documented flags says.
    pub fn mindspeed_lacks_flag(&self) -> Option<&'static str> {
        let modules = self.modules();
        let swapped = self.offload_modules();
        let across = self.overlaps_micro_batches();
        let swaps_attention = swapped.contains(OffloadModule::Attention);
        let resends = self.resends_tokens();
        let is_counted = |module| self.layout.recompute.module_layers(module, 0).is_some();
        first_of! {
            swapped.contains(OffloadModule::All)
                || swapped.contains(OffloadModule::ExpertInput)
                || (swapped.contains(OffloadModule::ActivationInput) && !resends)
                => "offloading any activations but attention's",
            swaps_attention && self.layout.offload_layers.is_some() => "swapping attention in only some layers",
            swaps_attention && self.recomputes_layers() => "swapped attention with layers recomputed in full",
            modules.contains(Module::Mlp) && !swaps_attention => "recomputing the MLP without swapping attention",
            modules.contains(Module::Attention) && self.recomputes_layers()
                => "recomputing both whole layers and attention",
            self.layout.recompute.differs_by_stage()
                => "recomputing a module in different numbers of layers on different stages",
            is_counted(Module::Attention) || is_counted(Module::MlaUp)
                => "recomputing attention or its up-projections in only some layers",
            !swaps_attention && is_counted(Module::Moe)
                => "recomputing only some mixtures without swapping attention",
            modules.contains(Module::Moe) && (across || resends)
                => "recomputing whole mixtures with their exchange overlapped or repeated",
        }
    }
}
