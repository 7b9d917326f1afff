//! The combinations that each framework lacks. Every rule is a condition, and the words that follow
//! "it does not start".

use crate::estimate::split::Split;
use crate::{
    Dispatcher, ExpertOverlap, Framework, GraphCapture, Layout, Module, Offload, OffloadModule,
    Precision, Zero,
};

type Lack = Option<&'static str>;

impl Split<'_> {
    pub(super) fn is_hsdp(&self) -> bool {
        self.dense.shards < self.dense.count
    }

    /// The first feature of the layout that the framework lacks. None depends on the micro-batch.
    pub(super) fn unsupported(&self, framework: Framework) -> Lack {
        let Layout { tp, cp, pp, .. } = self.layout;
        let Layout { vpp, zero, .. } = self.layout;
        let offloads = self.layout.offload != Offload::None;
        self.anywhere().or_else(|| match framework {
            Framework::Generic if self.layout.is_gpipe() || self.layout.is_folded() || offloads => {
                None
            }
            Framework::Generic => self.megatron().filter(|_| self.torchtitan().is_some()),
            Framework::MegatronCore => self.megatron(),
            Framework::MindSpeed => self.mindspeed(),
            Framework::Torchtitan => self.torchtitan(),
            Framework::MegatronLm | Framework::MegatronDeepSpeed => {
                let is_even = self.model().layers.is_multiple_of(pp * vpp)
                    && self.layout.stage_layers.is_none();
                let uneven = (!is_even).then_some("uneven pipeline stages");
                self.basic().or(uneven).or_else(|| self.megatron())
            }
            Framework::Nanotron => self.basic().or_else(|| {
                first_of! {
                    vpp > 1 => "an interleaved pipeline",
                    self.dealing().has_empty_stage() => "a pipeline with empty stages",
                    self.layout.recompute.layers().is_some() => "recomputing only some layers",
                }
            }),
            Framework::ComposerFsdp => first_of! {
                tp > 1 || pp > 1 || cp > 1 => "tp, pp or cp",
                zero == Zero::Optimizer => "ZeRO-1",
                offloads => "offloading",
                self.layout.recompute.layers().is_some() => "recomputing only some layers",
            }
            .or_else(|| self.without_recipes()),
            Framework::MindFormers => first_of! {
                self.layout.is_gpipe() || self.layout.is_folded() => "any schedule but 1F1B",
                zero == Zero::Gradients => "ZeRO-2",
                tp > self.model().kv_heads => "tp above the number of KV heads",
                self.layout.reuse_fp32_param => "reusing the weights in their master copy",
                self.layout.graph_capture != GraphCapture::None => "captured graphs",
                self.has_experts() && self.dispatcher() == Dispatcher::Fused => "a fused dispatcher",
                self.overlaps_micro_batches() => "expert overlap across micro-batches",
            },
            Framework::Automodel => first_of! {
                zero != Zero::Weights && self.dense.count > 1 => "any ZeRO stage but 3",
                tp > self.model().kv_heads => "tp above the number of KV heads",
                self.layout.recompute.layers().is_some() => "recomputing only some layers",
                offloads => "offloading of this kind",
            }
            .or_else(|| self.without_recipes()),
        })
    }

    pub(super) fn too_few_micro_batches(&self) -> Lack {
        let (pp, count) = (self.layout.pp, self.micro_batches);
        let pairs = self.planner.rules == Framework::MindSpeed && self.overlaps_micro_batches();
        first_of! {
            self.layout.is_folded() && count < 2 * pp - 1 => "DualPipeV with fewer than 2 × pp - 1 micro-batches",
            pairs && !self.layout.is_folded() && self.layout.vpp > 1 && count < 2 * pp
                => "expert overlap under interleaving with fewer than 2 × pp micro-batches",
            self.overlaps_micro_batches() && count < 2 => "expert overlap across a single micro-batch",
        }
    }

    fn anywhere(&self) -> Lack {
        let Layout { tp, cp, pp, .. } = self.layout;
        let Layout { vpp, ep, zero, .. } = self.layout;
        first_of! {
            self.layout.is_folded() && pp == 1 => "DualPipeV without a pipeline",
            vpp > 1 && pp == 1 => "interleaving without a pipeline",
            vpp > 1 && self.layout.is_gpipe() => "an interleaved GPipe schedule",
            zero == Zero::Gradients && pp > 1 => "ZeRO-2 under a pipeline",
            zero == Zero::Off && self.is_hsdp() => "a shard group with nothing sharded",
            self.has_experts() && tp > 1 && !self.layout.sequence_parallel
                => "experts under tp without sequence parallelism",
            cp > 1 && !self.job().flash_attention => "context parallelism without flash attention",
            self.layout.is_hybrid() && (self.ulysses == 1 || self.ulysses == cp)
                => "hybrid context parallelism with only one of its two parts",
            cp > self.ulysses && self.model().linear_attention.is_some()
                => "ring attention through layers of linear attention",
            ep == 1 && self.layout.expert_overlap != ExpertOverlap::None && self.dispatcher() != Dispatcher::AllGather
                => "expert overlap without ep",
            self.layout.stage_layers.is_some() && self.dealing().has_empty_stage() => "a pipeline with empty stages",
        }
    }

    fn megatron(&self) -> Lack {
        let Layout { tp, pp, vpp, .. } = self.layout;
        let Layout { zero, offload, .. } = self.layout;
        let captures_layers = self.layout.graph_capture == GraphCapture::Layer;
        let (job, modules) = (self.job(), self.modules());
        let (full, across) = (self.recomputes_layers(), self.overlaps_micro_batches());
        let offloads_layers = self.offload_modules().contains(OffloadModule::All);
        let offloads_experts = [OffloadModule::ExpertInput, OffloadModule::ActivationInput]
            .into_iter()
            .any(|module| self.offload_modules().contains(module));
        let shared = self.model().experts.unwrap_or_default().shared_width;
        first_of! {
            zero > Zero::Optimizer && pp > 1 => "FSDP under a pipeline",
            self.layout.is_gpipe() => "the GPipe schedule",
            self.layout.is_folded() => "DualPipeV",
            self.is_hsdp() && self.has_experts() => "a shard group for a model with experts",
            offload.optimizer() && zero != Zero::Optimizer => "an offloaded optimizer without ZeRO-1",
            offloads_layers && (pp > 1 || full || !modules.is_empty())
                => "offloaded activations with a pipeline or recomputation",
            offloads_layers && captures_layers => "offloaded layers with their graphs captured",
            !offloads_layers && self.layout.offload_layers.is_some() => "offloading modules in only some layers",
            offloads_experts && modules.contains(Module::Moe) => "offloading inside a recomputed mixture",
            full && !modules.is_empty() => "recomputing both whole layers and modules",
            self.layout.recompute.layers().is_some_and(|layers| !layers.is_multiple_of(vpp))
                => "recomputing a number of layers that vpp does not divide",
            modules.iter().any(|module| self.layout.recompute.module_layers(module, 0).is_some())
                => "recomputing a module in only some layers",
            modules.contains(Module::Dispatch) => "sending tokens to experts again",
            zero == Zero::Off && (self.layout.reuse_fp32_param || job.bf16_moments || job.fp8_weights)
                => "lean weights or optimizer states without ZeRO",
            self.layout.reuse_fp32_param && job.precision == Precision::Fp16
                => "reusing fp16 weights in their master copy",
            self.layout.tp_overlap && tp > 1 && !self.layout.sequence_parallel
                => "tp overlap without sequence parallelism",
            across && pp > 1 && vpp == 1 => "expert overlap in a pipeline that is not interleaved",
            across && (full || modules.contains(Module::Moe)) => "expert overlap with recomputed layers or mixtures",
            self.layout.expert_overlap != ExpertOverlap::None && self.dispatcher() == Dispatcher::AllGather
                => "expert overlap with the all-gather dispatcher",
            self.layout.expert_overlap == ExpertOverlap::WithinLayer && shared == 0
                => "overlap within a layer that has no shared experts",
            self.has_experts() && self.layout.ep * self.layout.etp() == 1 && self.dispatcher() == Dispatcher::Fused
                => "a fused dispatcher with nowhere to send",
            captures_layers && full => "graphs of layers that are recomputed in full",
        }
    }

    fn torchtitan(&self) -> Lack {
        let Layout { tp, cp, pp, .. } = self.layout;
        let Layout { vpp, ep, zero, .. } = self.layout;
        let etp = self.layout.etp();
        let model = self.model();
        let own = first_of! {
            zero != Zero::Weights && self.dense.count > 1 => "any ZeRO stage but 3",
            tp > model.kv_heads => "tp above the number of KV heads",
            tp > 1 && !self.layout.sequence_parallel => "tp without sequence parallelism",
            self.layout.is_hybrid() => "hybrid context parallelism",
            pp > 1 && model.tied_embeddings => "a pipeline with tied embeddings",
            !self.job().seq_len.is_multiple_of(2 * tp * cp) => "a sequence that 2 × tp × cp does not divide",
            self.has_experts() && (etp > 1 || ep < tp) => "an etp above 1, or an ep below tp",
            ep > 1 && !(self.dense.shards * tp).is_multiple_of(ep * etp) => "an ep beyond the shard group",
            !self.dense.shards.is_multiple_of(cp) => "a shard group that cp does not divide",
            self.layout.stage_layers.is_some() => "chosen stage sizes",
            vpp > 2 && self.dealing().shortfall() > 1 + model.layers.div_ceil(pp * vpp)
                => "so uneven an interleaved pipeline",
            self.layout.offload.activations() => "offloading of this kind",
            self.layout.recompute.layers().is_some() => "recomputing only some layers",
            self.has_experts() && self.dispatcher() == Dispatcher::AllGather => "the all-gather dispatcher",
        };
        own.or_else(|| self.without_recipes())
    }

    /// The features that only Megatron-Core and Huawei's frameworks have.
    fn without_recipes(&self) -> Lack {
        let layout = &self.layout;
        first_of! {
            !layout.recompute.modules().is_empty() => "recomputing chosen modules",
            layout.reuse_fp32_param => "reusing the weights in their master copy",
            layout.expert_overlap != ExpertOverlap::None => "expert overlap",
            layout.graph_capture != GraphCapture::None => "captured graphs",
        }
    }

    fn basic(&self) -> Lack {
        let own = first_of! {
            self.layout.cp > 1 => "context parallelism",
            self.layout.zero > Zero::Optimizer || self.is_hsdp() => "FSDP",
            self.layout.tp > self.model().kv_heads => "tp above the number of KV heads",
            self.layout.offload != Offload::None => "offloading",
            self.layout.tp_overlap => "tp overlap",
        };
        own.or_else(|| self.without_recipes())
    }
}
