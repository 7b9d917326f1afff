//! Which of a layout's features make it fit.

use shardwright_topology::Bytes;

use crate::{Job, Layout, Modules, Offload, Planner, Recompute};

named_enum! {
    /// A feature that saves memory. Its name is the key that asks for it.
    #[non_exhaustive]
    Saving {
        /// Recomputation of the framework's selective kind, or of every layer.
        Recompute = "recompute",
        /// Recomputing some layers.
        RecomputeLayers = "recompute_layers",
        /// Recomputing chosen modules.
        RecomputeModules = "recompute_modules",
        /// Chosen stage sizes.
        StageLayers = "stage_layers",
        /// Weights that serve as half of their master copy.
        ReuseFp32Param = "reuse_fp32_param",
        /// Offloading.
        Offload = "offload",
        /// A chunked loss.
        LossChunks = "loss_chunks",
        /// A fused loss.
        FusedLoss = "fused_loss",
        /// bf16 moments.
        Bf16Moments = "optimizer_state_bytes",
        /// Two-byte gradients.
        GradientBytes = "gradient_bytes",
        /// fp8 weights.
        Fp8Weights = "fp8_weights",
    }
}

impl Saving {
    /// A few words that follow "it fits thanks to".
    pub fn description(self) -> &'static str {
        match self {
            Self::Recompute => "recomputation",
            Self::RecomputeLayers => "recomputing some layers",
            Self::RecomputeModules => "recomputing some modules",
            Self::StageLayers => "its stage sizes",
            Self::ReuseFp32Param => "reusing the weights in their master copy",
            Self::Offload => "offloading",
            Self::LossChunks => "a chunked loss",
            Self::FusedLoss => "a fused loss",
            Self::Bf16Moments => "bf16 moments",
            Self::GradientBytes => "two-byte gradients",
            Self::Fp8Weights => "fp8 weights",
        }
    }

    fn remove(self, job: &mut Job, layout: &mut Layout) {
        let recompute = &mut layout.recompute;
        match self {
            Self::Recompute if matches!(recompute, Recompute::Partial(_)) => {}
            Self::Recompute => *recompute = Recompute::None,
            Self::RecomputeLayers if recompute.layers().is_none() => {}
            Self::RecomputeLayers => *recompute = recompute.with_layers(0),
            Self::RecomputeModules if recompute.modules().is_empty() => {}
            Self::RecomputeModules => *recompute = recompute.with_modules(Modules::NONE),
            Self::StageLayers => layout.stage_layers = None,
            Self::ReuseFp32Param => layout.reuse_fp32_param = false,
            Self::Offload => layout.offload = Offload::None,
            Self::LossChunks => layout.loss_chunks = Some(1),
            Self::FusedLoss => job.fused_loss = false,
            Self::Bf16Moments => job.bf16_moments = false,
            Self::GradientBytes => job.gradient_bytes = None,
            Self::Fp8Weights => job.fp8_weights = false,
        }
    }
}

impl Planner {
    /// The features that make a layout fit and leave `headroom`, each with the memory that it alone
    /// saves.
    ///
    /// It is empty if the layout does not fit, or would fit without any of them.
    pub fn savings(
        &self,
        layout: &Layout,
        headroom: Bytes,
    ) -> impl Iterator<Item = (Saving, Bytes)> + Clone + use<> {
        let peak = |removed: &mut dyn Iterator<Item = Saving>| {
            let mut job = *self.job();
            let mut layout = *layout;
            removed.for_each(|saving| saving.remove(&mut job, &mut layout));
            Some(self.with_job(job).estimate(&layout).ok()?.memory.total().0)
        };
        let limit = self.usable_memory().0.saturating_sub(headroom.0);
        let own = peak(&mut core::iter::empty()).filter(|&own| own <= limit);
        let saved: [_; Saving::ALL.len()] = core::array::from_fn(|index| {
            let own = own?;
            let saving = Saving::ALL[index];
            let size = peak(&mut core::iter::once(saving))?.saturating_sub(own);
            (size > 0).then_some((saving, Bytes(size)))
        });
        let saved = saved.into_iter().flatten();
        let are_needed = peak(&mut saved.clone().map(|(saving, _)| saving)) > Some(limit);
        saved.filter(move |_| are_needed)
    }
}
