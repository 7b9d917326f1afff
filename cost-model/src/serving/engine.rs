//! The habits in which engines differ, from reading their sources and manuals.

use core::ops::Range;

use shardwright_topology::{Device, Maker};

use super::{Engine, Worker};
use crate::{Architecture, Stages};

/// How many ways each module of a worker is cut.
#[derive(Clone, Copy)]
pub(crate) struct Cuts {
    pub o_proj: u32,
    pub dense: u32,
    pub shared: u32,
    pub embed: u32,
    pub lmhead: u32,
}

impl Engine {
    /// The engines that a search tries on a maker's devices, the most common first.
    pub fn usual_on(maker: Maker) -> &'static [Self] {
        match maker {
            Maker::Huawei => &[Self::VllmAscend],
            Maker::Amd => &[Self::Vllm, Self::Sglang],
            _ => &[Self::Vllm, Self::Sglang, Self::TensorRtLlm],
        }
    }

    pub(super) fn runs_on(self, maker: Maker) -> bool {
        match self {
            Self::Sglang => true,
            Self::Vllm => maker != Maker::Huawei,
            Self::TensorRtLlm => maker == Maker::Nvidia,
            Self::Atom => maker == Maker::Amd,
            Self::VllmAscend | Self::MindIe | Self::OmniInfer | Self::CannRecipes => {
                maker == Maker::Huawei
            }
        }
    }

    /// Whether a search may give it a prefill pool unasked.
    pub(super) fn has_flags_for_pools(self) -> bool {
        matches!(
            self,
            Self::Vllm | Self::VllmAscend | Self::Sglang | Self::TensorRtLlm
        )
    }

    /// Whether prompts share a step with decoding.
    pub(super) fn mixes_prompts(self) -> bool {
        !matches!(self, Self::Sglang | Self::CannRecipes)
    }

    /// Whether a request is admitted only if its whole output will fit.
    pub(super) fn reserves_output(self) -> bool {
        matches!(self, Self::TensorRtLlm | Self::CannRecipes)
    }

    /// The default requests, and tokens, of one attention rank's step.
    pub(super) fn usual_batch(self, device: &Device, worker: &Worker) -> (u32, u32) {
        let gib = device.memory().gib();
        let is_a100 = device.peak_fp8().is_none();
        match self {
            Self::Sglang => {
                let chunk = if gib >= 160.0 {
                    16_384
                } else if gib >= 60.0 {
                    8192
                } else {
                    2048
                };
                // Its default is divided among attention's ranks, but recipes raise it again.
                (2048, (chunk / worker.dp).max(2048))
            }
            Self::TensorRtLlm => (2048, 8192),
            Self::CannRecipes => (256, 8192),
            _ if gib >= 160.0 => (1024, 16_384),
            _ if gib >= 70.0 && !is_a100 => (1024, 8192),
            _ => (256, 2048),
        }
    }

    /// The degrees that a worker states, and for the rest those that its launch flags give.
    pub(crate) fn cuts(self, worker: &Worker) -> Cuts {
        let Worker {
            tp,
            dp,
            ep,
            modules,
            ..
        } = *worker;
        let dispatches = dp > 1 && ep == worker.stage();
        let (dense, shared) = match self {
            Self::Sglang if dispatches => (1, 1),
            Self::Sglang if dp > 1 => (1, worker.stage()),
            // It splits the tokens among the tensor ranks before it sends them to their experts.
            Self::Vllm if dispatches => (tp, 1),
            _ => (tp, tp),
        };
        Cuts {
            o_proj: modules.o_proj.unwrap_or(tp),
            dense: modules.dense.unwrap_or(dense),
            shared: modules.shared.unwrap_or(shared),
            embed: modules.embed.unwrap_or(tp),
            lmhead: modules.lmhead.unwrap_or(tp),
        }
    }

    /// The further copies of experts in each layer. SGLang needs an equal number of experts on every rank.
    pub fn redundant_experts(self, model: &Architecture, worker: &Worker) -> u32 {
        let routed = model.experts.map_or(0, |experts| experts.routed);
        let needed = match (self, worker.ep) {
            (Self::Sglang, ep @ 1..) if ep <= routed => routed.next_multiple_of(ep) - routed,
            _ => 0,
        };
        worker.redundant_experts.unwrap_or(needed)
    }

    /// The layers of each of `pp` stages. Engines differ in which stages take the spare ones.
    pub fn stages(self, layers: u32, pp: u32) -> impl Iterator<Item = Range<u32>> + Clone {
        let pp = pp.clamp(1, layers.max(1));
        let spare = layers % pp;
        let even = Stages::dealt(layers, pp, 1, None);
        let start = move |stage: u32| match self {
            Self::Sglang => stage * (layers / pp) + stage.saturating_sub(pp - spare),
            Self::TensorRtLlm => stage * (layers / pp) + stage.min(spare),
            _ => even.start(stage),
        };
        (0..pp).map(move |stage| start(stage)..start(stage + 1))
    }
}
