//! The finer choices with which vendors' recipes save memory and hide communication.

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
