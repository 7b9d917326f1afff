//! Training frameworks, and the habits in which they differ.

named_enum! {
    /// The software that runs a job. It decides which layouts start, how layers are dealt to
    /// stages, what selective recomputation keeps, and the type that gradients travel in.
    #[non_exhaustive]
    Framework {
        /// Any other. It has Megatron's habits, and starts what Megatron-Core or torchtitan would.
        Generic = "default",
        /// NVIDIA's Megatron-Core with Transformer Engine.
        MegatronCore = "megatron-core",
        /// Megatron-LM as it was in 2021.
        MegatronLm = "megatron-lm",
        /// Megatron-DeepSpeed.
        MegatronDeepSpeed = "megatron-deepspeed",
        /// Huawei's MindSpeed-LLM.
        MindSpeed = "mindspeed",
        /// Hugging Face's nanotron.
        Nanotron = "nanotron",
        /// PyTorch's torchtitan, compiled.
        Torchtitan = "torchtitan",
        /// MosaicML's Composer with FSDP.
        ComposerFsdp = "composer-fsdp",
        /// Huawei's MindFormers, on MindSpore's compiled graphs.
        MindFormers = "mindformers",
        /// NVIDIA's NeMo Automodel, on FSDP2.
        Automodel = "automodel",
    }
}

impl Framework {
    /// Whether the projection to the vocabulary counts as layers when they are dealt to stages.
    pub(crate) fn balances_stages(self) -> bool {
        self == Self::Nanotron
    }

    /// Whether sequence parallelism keeps a product's gathered input for the backward pass, or
    /// gathers it again.
    pub(crate) fn keeps_gathered_inputs(self) -> bool {
        self == Self::Torchtitan
    }

    /// Whether the allocator holds on to gathered residual streams that are no longer needed.
    pub(crate) fn hoards_streams(self) -> bool {
        self == Self::Nanotron
    }

    pub(crate) fn recomputes_by_operator(self) -> bool {
        self == Self::Torchtitan
    }

    /// Whether the weights are kept only in f32, as their own master copy, and cast for each use.
    pub(crate) fn keeps_f32_weights(self) -> bool {
        matches!(
            self,
            Self::Torchtitan | Self::ComposerFsdp | Self::Automodel
        )
    }

    /// Whether it is one of Huawei's, which can recompute the activation function of a dense MLP
    /// and have no fused dispatcher.
    pub fn is_for_ascend(self) -> bool {
        matches!(self, Self::MindSpeed | Self::MindFormers)
    }

    /// Whether an offloaded optimizer comes back to the device for its step. torchtitan's does in
    /// its port to Ascend, the only one that is known to offload it.
    pub(crate) fn swaps_optimizer(self) -> bool {
        self.is_for_ascend() || self == Self::Torchtitan
    }

    /// Whether it runs on Transformer Engine, which under fp8 keeps a product's input in one byte,
    /// and has an optimizer that reads 16-bit gradients.
    pub(crate) fn has_transformer_engine(self) -> bool {
        matches!(self, Self::MegatronCore | Self::Generic)
    }

    /// Bytes of a gradient on the wire.
    pub(crate) fn gradient_width(self) -> f64 {
        match self {
            Self::MegatronLm | Self::MegatronDeepSpeed | Self::ComposerFsdp => 2.0,
            _ => 4.0,
        }
    }
}
