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

    /// Bytes of a gradient on the wire.
    pub(crate) fn gradient_width(self) -> f64 {
        match self {
            Self::MegatronLm | Self::MegatronDeepSpeed | Self::ComposerFsdp => 2.0,
            _ => 4.0,
        }
    }
}
