//! What MindSpeed-LLM insists on, from reading its release 26.1.

use super::frameworks::first_of;
use crate::estimate::split::Split;
use crate::{
    Dispatcher, ExpertOverlap, GraphCapture, Layout, Module, OffloadModule, Precision, Zero,
};

impl Split<'_> {
    /// The layers of each chunk once no-op layers have made all as long as the longest.
    pub fn padded_chunk(&self) -> u32 {
        match &self.layout.stage_layers {
            Some(sizes) => sizes.iter().max().unwrap_or(0),
            None => self
                .model()
                .layers
                .div_ceil(self.layout.pp * self.layout.vpp),
        }
    }

    /// Whether stage sizes are given to it as a list, which needs no padding.
    pub fn lists_stage_sizes(&self) -> bool {
        let has_empty = self
            .layout
            .stage_layers
            .is_some_and(|sizes| sizes.as_slice().contains(&0));
        self.layout.vpp == 1 && !has_empty
    }

    fn pads_before_last_chunk(&self) -> bool {
        let (longest, chunks) = (self.padded_chunk(), self.layout.pp * self.layout.vpp);
        self.dealing().start(chunks - 1) < longest * (chunks - 1)
    }

    pub(super) fn mindspeed(&self) -> Option<&'static str> {
        let Layout {
            tp,
            cp,
            pp,
            vpp,
            zero,
            offload,
            ..
        } = self.layout;
        let etp = self.layout.etp();
        let (model, job, modules) = (self.model(), self.planner.job(), self.modules());
        let (folded, across, lora) = (
            self.layout.is_folded(),
            self.overlaps_micro_batches(),
            job.lora.is_some(),
        );
        let (fsdp, reuses) = (zero > Zero::Optimizer, self.layout.reuse_fp32_param);
        let swaps_attention = self.offload_modules().contains(OffloadModule::Attention);
        let resends = self.is_sparse() && modules.contains(Module::Dispatch);
        let leading = model
            .experts
            .map_or(0, |experts| experts.leading_dense_layers);
        let per_stage = || match self.lists_stage_sizes() {
            true => model.layers / pp,
            false => self.padded_chunk() * vpp,
        };
        first_of! {
            tp > model.kv_heads => "tp above the number of KV heads",
            self.layout.is_gpipe() => "the GPipe schedule",
            self.is_hsdp() => "a shard group",
            fsdp && (pp > 1 || self.is_sparse() || reuses || lora || offload.activations())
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
            resends && self.layout.expert_overlap == ExpertOverlap::None => "sending tokens again without expert overlap",
            resends && self.dispatcher() != Dispatcher::AllToAll => "sending tokens again without the all-to-all dispatcher",
            self.is_sparse() && self.dispatcher() == Dispatcher::Fused => "a fused dispatcher",
            across && (self.dispatcher() != Dispatcher::AllToAll || etp > 1)
                => "expert overlap across micro-batches without all-to-all and an etp of 1",
            across && pp > 1 && vpp == 1 => "expert overlap in a pipeline that is not interleaved",
            across && (swaps_attention || lora) => "expert overlap across micro-batches with swapped attention or LoRA",
            across && vpp > 1 && !folded && self.pads_before_last_chunk() => "expert overlap with a short chunk before the last",
            self.layout.graph_capture != GraphCapture::None => "captured graphs",
            lora && swaps_attention => "LoRA with swapped attention",
            lora && self.is_sparse() && (etp != tp || self.dispatcher() != Dispatcher::AllToAll)
                => "LoRA on experts without all-to-all and an etp of tp",
            lora && tp > 1 && self.layout.expert_overlap != ExpertOverlap::None => "expert overlap for LoRA under tp",
            lora && self.layout.tp_overlap && tp > 1 && (self.is_sparse() || !self.splits_tokens())
                => "tp overlap for LoRA with experts or without sequence parallelism",
        }
    }

    /// What a layout asks for that none of its documented flags says.
    pub fn mindspeed_lacks_flag(&self) -> Option<&'static str> {
        let (modules, swapped, across) = (
            self.modules(),
            self.offload_modules(),
            self.overlaps_micro_batches(),
        );
        let swaps_attention = swapped.contains(OffloadModule::Attention);
        let resends = self.is_sparse() && modules.contains(Module::Dispatch);
        first_of! {
            swapped.contains(OffloadModule::All)
                || swapped.contains(OffloadModule::ExpertInput)
                || (swapped.contains(OffloadModule::ActivationInput) && !resends)
                => "offloading any activations but attention's",
            swaps_attention && self.layout.offload_layers.is_some() => "swapping attention in only some layers",
            swaps_attention && self.recomputes_layers() => "swapped attention with layers recomputed in full",
            modules.contains(Module::Mlp) && !swaps_attention => "recomputing the MLP without swapping attention",
            modules.contains(Module::Attention) && self.recomputes_layers() => "recomputing both whole layers and attention",
            self.layout.recompute.uneven_lists().next().is_some()
                => "recomputing a module in different numbers of layers on different stages",
            [Module::Attention, Module::MlaUp].into_iter().any(|module| self.layout.recompute.module_layers(module, 0).is_some())
                => "recomputing attention or its up-projections in only some layers",
            !swaps_attention && self.layout.recompute.module_layers(Module::Moe, 0).is_some()
                => "recomputing only some mixtures without swapping attention",
            modules.contains(Module::Moe) && (across || resends) => "recomputing whole mixtures with their exchange overlapped or repeated",
        }
    }
}
