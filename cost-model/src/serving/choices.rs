//! The named values of a deployment's choices.

use shardwright_topology::{Device, FlopRate};

named_enum! {
    /// The software that serves a model. It decides which deployments start, how ranks are numbered,
    /// and what its memory fraction covers.
    #[non_exhaustive]
    Engine {
        /// vLLM.
        Vllm = "vllm",
        /// SGLang.
        Sglang = "sglang",
        /// NVIDIA's TensorRT-LLM.
        TensorRtLlm = "tensorrt-llm",
        /// AMD's ATOM. It is taken to have vLLM's habits.
        Atom = "atom",
        /// vLLM's port to Ascend.
        VllmAscend = "vllm-ascend",
        /// Huawei's MindIE. It is taken to have vLLM's habits.
        MindIe = "mindie",
        /// Huawei's Omni-Infer, which is built on vLLM.
        OmniInfer = "omni-infer",
        /// Huawei's cann-recipes-infer.
        CannRecipes = "cann-recipes-infer",
    }
}

named_enum! {
    /// How the layers' weights are stored. Embeddings always have 16 bits. In a model with experts, a
    /// 4-bit type covers only the routed experts.
    #[non_exhaustive]
    WeightType {
        /// bfloat16.
        Bf16 = "bf16",
        /// IEEE half precision.
        Fp16 = "fp16",
        /// fp8 weights and products.
        Fp8 = "fp8",
        /// int8 weights and products.
        Int8 = "int8",
        /// 4-bit weights in int8 products. Beside experts, the other weights are int8.
        W4A8 = "w4a8",
        /// 4-bit weights in 16-bit products.
        Int4 = "int4",
        /// 4-bit floats, with a scale for every 16.
        Nvfp4 = "nvfp4",
        /// 4-bit floats, with a scale for every 32.
        Mxfp4 = "mxfp4",
    }
}

impl WeightType {
    /// Bytes of a weight, with its share of the scales.
    pub(super) fn bytes(self) -> f64 {
        match self {
            Self::Bf16 | Self::Fp16 => 2.0,
            Self::Fp8 | Self::Int8 => 1.0,
            Self::W4A8 | Self::Int4 | Self::Mxfp4 => 17.0 / 32.0,
            Self::Nvfp4 => 9.0 / 16.0,
        }
    }

    /// The type of the other weights of a model whose routed experts have this one.
    pub(super) fn beside_experts(self) -> Self {
        match self {
            Self::W4A8 => Self::Int8,
            Self::Int4 | Self::Nvfp4 | Self::Mxfp4 => Self::Bf16,
            wide => wide,
        }
    }

    /// The peak rate of its products. A device that lacks the type widens the weights to 16 bits.
    pub(super) fn peak(self, device: &Device) -> FlopRate {
        let own = match self {
            Self::Bf16 | Self::Fp16 | Self::Int4 => None,
            Self::Fp8 => device.peak_fp8(),
            Self::Int8 | Self::W4A8 => device.peak_int8(),
            Self::Nvfp4 | Self::Mxfp4 => device.peak_fp4(),
        };
        own.unwrap_or(device.peak())
    }

    /// Whether it has fewer than 16 bits.
    pub fn is_quantised(self) -> bool {
        !matches!(self, Self::Bf16 | Self::Fp16)
    }
}

named_enum! {
    /// How keys and values are cached.
    #[non_exhaustive]
    CacheType {
        /// bfloat16.
        Bf16 = "bf16",
        /// IEEE half precision.
        Fp16 = "fp16",
        /// fp8.
        Fp8 = "fp8",
        /// int8.
        Int8 = "int8",
    }
}

impl CacheType {
    pub(super) fn bytes(self) -> f64 {
        match self {
            Self::Bf16 | Self::Fp16 => 2.0,
            Self::Fp8 | Self::Int8 => 1.0,
        }
    }
}

named_enum! {
    /// What drafts tokens. Each is priced as one more layer of the model, and its head.
    #[non_exhaustive]
    Speculator {
        /// The model's own layer of multi-token prediction.
        Mtp = "mtp",
        /// An EAGLE-3 draft model.
        Eagle3 = "eagle3",
        /// A DFlash draft model, which drafts all its tokens in one pass.
        Dflash = "dflash",
    }
}

named_enum! {
    /// How requests arrive.
    #[non_exhaustive]
    Load {
        /// Each client sends its next request when its last ends.
        Closed = "closed",
        /// All requests arrive at once, and no more follow.
        Burst = "burst",
        /// A fixed batch decodes at a context of the input's length.
        DecodeOnly = "decode_only",
        /// A fixed batch of prompts is read.
        PrefillOnly = "prefill_only",
    }
}
