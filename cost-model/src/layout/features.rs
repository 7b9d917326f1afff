//! The named values of a layout's choices.

use crate::Rejection;

named_enum! {
    /// What data parallelism shards. Each stage includes those before it.
    Zero {
        /// Nothing.
        Off = "0",
        /// The optimizer's state.
        Optimizer = "1",
        /// Gradients too.
        Gradients = "2",
        /// Weights too, as in FSDP.
        Weights = "3",
    }
}

impl Zero {
    /// The ZeRO stage, from 0 to 3.
    pub fn stage(self) -> u8 {
        self as u8
    }
}

impl TryFrom<u8> for Zero {
    type Error = Rejection;

    fn try_from(stage: u8) -> Result<Self, Rejection> {
        Self::ALL
            .get(usize::from(stage))
            .copied()
            .ok_or(Rejection::ZeroStage { stage })
    }
}

named_enum! {
    /// How context parallelism lets each token see the others.
    #[non_exhaustive]
    ContextExchange {
        /// Keys and values go round a ring.
        Ring = "ring",
        /// All-to-alls trade tokens for heads.
        Ulysses = "ulysses",
        /// Ulysses inside a server, and a ring between servers.
        Hybrid = "hybrid",
    }
}

named_enum! {
    /// The order of a pipeline's passes.
    #[non_exhaustive]
    PipelineSchedule {
        /// One forward, one backward; interleaved if `vpp` is above 1.
        OneFOneB = "1f1b",
        /// All forward passes, then all backward ones.
        GPipe = "gpipe",
        /// Two chunks on each stage, the second half running back to stage 0, with each forward
        /// pass beside a backward one. `vpp` must be 2.
        DualPipeV = "dualpipev",
    }
}

named_enum! {
    /// What is kept in the host's memory.
    #[non_exhaustive]
    Offload {
        /// Nothing.
        None = "none",
        /// Stored activations, but for two layers' worth.
        Activations = "activations",
        /// The optimizer's state. Megatron steps it on the CPU; MindSpeed swaps it in, slice by
        /// slice, and steps it on the device.
        Optimizer = "optimizer",
        /// Both.
        Both = "both",
    }
}

impl Offload {
    /// Whether activations are among what is offloaded.
    pub fn activations(self) -> bool {
        matches!(self, Self::Activations | Self::Both)
    }

    /// Whether the optimizer's state is.
    pub fn optimizer(self) -> bool {
        matches!(self, Self::Optimizer | Self::Both)
    }
}

named_enum! {
    /// A part of a layer that the backward pass can compute again on its own.
    #[non_exhaustive]
    Module {
        /// Attention's core. It frees next to nothing under flash attention.
        Attention = "attention",
        /// The outputs of both norms.
        Norm = "norm",
        /// The activation function: of routed experts, and in Huawei's frameworks of MLPs too.
        Activation = "activation",
        /// A dense layer's whole MLP.
        Mlp = "mlp",
        /// A layer's whole mixture of experts, with the exchange of its tokens.
        Moe = "moe",
        /// Latent attention's up-projections.
        MlaUp = "mla-up",
        /// The tokens sent to the experts, which are sent again. With [`Module::Activation`] it is
        /// MindSpeed's zero-memory level 0.
        Dispatch = "dispatch",
    }
}

named_set! {
    /// A set of [`Module`]s.
    Modules of Module
}

named_enum! {
    /// Activations that can wait in the host's memory.
    #[non_exhaustive]
    OffloadModule {
        /// All that a layer stores.
        All = "all",
        /// Those of attention and of the norms around it.
        Attention = "attention",
        /// The tokens sent to the experts.
        ExpertInput = "expert-input",
        /// The input of the activation function.
        ActivationInput = "activation-input",
    }
}

named_set! {
    /// A set of [`OffloadModule`]s.
    OffloadModules of OffloadModule
}

named_enum! {
    /// How tokens reach their experts.
    #[non_exhaustive]
    Dispatcher {
        /// Each rank receives every token of its group.
        AllGather = "all-gather",
        /// A token is sent once for each of its experts.
        AllToAll = "all-to-all",
        /// A token is sent once for each destination, by kernels that also sort it: DeepEP and
        /// HybridEP.
        Fused = "fused",
    }
}

named_enum! {
    /// What hides the exchange of tokens with experts.
    #[non_exhaustive]
    ExpertOverlap {
        /// Nothing.
        None = "none",
        /// The same layer's other products.
        WithinLayer = "within-layer",
        /// Another micro-batch's pass, in the opposite direction.
        AcrossMicroBatches = "across-micro-batches",
    }
}

named_enum! {
    /// What is replayed from a captured graph, and so needs no launching.
    #[non_exhaustive]
    GraphCapture {
        /// Nothing.
        None = "none",
        /// The parts of each layer whose shapes are fixed.
        Layer = "layer",
        /// The whole step.
        Step = "step",
    }
}
