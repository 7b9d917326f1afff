//! The constants that say how near an engine comes to the hardware's limits.

use shardwright_topology::Maker;

use super::{Engine, ServingRejection, fitted};

constants! {
    /// One constant of a [`ServingProfile`].
    ServingConstant:
    WeightBandwidth = "weight_bandwidth", 0.1..=1.0, textbook 0.8, spread 0.1,
        "speed of reading weights, over the memory's bandwidth";
    CacheBandwidth = "cache_bandwidth", 0.05..=1.0, textbook 0.7, spread 0.2,
        "speed of reading the cache, over the memory's bandwidth";
    MatmulEfficiency = "matmul_efficiency", 0.05..=1.25, textbook 0.85, spread 0.15,
        "speed of a large matrix product, over the device's best";
    ExpertEfficiency = "expert_efficiency", 0.05..=1.2, textbook 0.6, spread 0.2,
        "speed of the experts' grouped product, over a plain one";
    AttentionEfficiency = "attention_efficiency", 0.02..=1.2, textbook 0.6, spread 0.2,
        "speed of attention's arithmetic, over the device's best product";
    ElementwiseTraffic = "elementwise_traffic", 0.1..=30.0, textbook 1.5, spread 0.4,
        "memory traffic of norms, activations and sorting, over the least needed";
    LinkBandwidth = "link_bandwidth", 0.05..=1.5, textbook 0.9, spread 0.2,
        "bandwidth reached between devices, over a collective benchmark's";
    LinkLatency = "link_latency", 0.05..=20.0, textbook 0.5, spread 0.4,
        "latency of a collective inside a server, over the library's";
    LayerUs = "layer_us", 1.0..=5000.0, textbook 45.0, spread 0.3,
        "least time of a layer's kernels, in microseconds";
    ExpertLayerUs = "expert_layer_us", 1.0..=5000.0, textbook 15.0, spread 0.4,
        "what experts add to that";
    LatentLayerUs = "latent_layer_us", 1.0..=5000.0, textbook 20.0, spread 0.4,
        "what latent or linear attention adds";
    SparseLayerUs = "sparse_layer_us", 1.0..=5000.0, textbook 80.0, spread 0.4,
        "what sparse attention adds";
    PromptLaunch = "prompt_launch", 1.0..=100.0, textbook 8.0, spread 0.5,
        "least time of a step with a prompt, which no graph captures, over that of one without";
    RequestUs = "request_us", 0.1..=2000.0, textbook 10.0, spread 0.5,
        "time to schedule and sample one request in a step, in microseconds";
    RoutingBreadth = "routing_breadth", 0.4..=1.0, textbook 0.85, spread 0.05,
        "T tokens touch as many experts as T to this power would at random";
    Acceptance = "acceptance", 0.1..=0.95, textbook 0.62, spread 0.1,
        "chance that a drafted token is accepted";
    WaitSteps = "wait_steps", 0.1..=100.0, textbook 4.0, spread 0.6,
        "decode steps that pass before and after a prompt is read";
    WaitPrompts = "wait_prompts", 0.05..=2.0, textbook 1.0, spread 0.5,
        "steps with others' prompts that a request waits for, on a worker that does nothing else";
    RushShare = "rush_share", 0.01..=1.0, textbook 0.1, spread 0.4,
        "share of a benchmark's requests that are in its opening rush";
    HandOverMs = "hand_over_ms", 1.0..=5000.0, textbook 200.0, spread 0.5,
        "time to route a request from a prefill worker to a decode worker, in milliseconds";
    LogitBytes = "logit_bytes", 2.0..=64.0, textbook 12.0, spread 0.3,
        "bytes that sampling holds for each logit";
    LibraryGib = "library_gib", 0.1..=16.0, textbook 1.5, spread 0.4,
        "memory of the communication library's buffers, in GiB";
}

pub(super) const CONSTANTS: usize = ServingConstant::ALL.len();

named_enum! {
    /// Software and hardware that share a built-in profile.
    #[non_exhaustive]
    Stack {
        /// vLLM on NVIDIA's devices.
        Vllm = "vllm",
        /// SGLang on them.
        Sglang = "sglang",
        /// TensorRT-LLM.
        TensorRtLlm = "tensorrt-llm",
        /// Any engine on AMD's devices.
        Amd = "amd",
        /// Any engine on Huawei's.
        Ascend = "ascend",
    }
}

impl Stack {
    /// Its engine, if it has only one.
    pub fn engine(self) -> Option<Engine> {
        match self {
            Self::Vllm => Some(Engine::Vllm),
            Self::Sglang => Some(Engine::Sglang),
            Self::TensorRtLlm => Some(Engine::TensorRtLlm),
            Self::Amd | Self::Ascend => None,
        }
    }

    /// That of an engine on a maker's devices.
    pub fn of(engine: Engine, maker: Maker) -> Self {
        match (maker, engine) {
            (Maker::Huawei, _) => Self::Ascend,
            (Maker::Amd, _) => Self::Amd,
            (_, Engine::Sglang) => Self::Sglang,
            (_, Engine::TensorRtLlm) => Self::TensorRtLlm,
            _ => Self::Vllm,
        }
    }
}

/// A value for each [`ServingConstant`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ServingProfile(pub(super) [f64; CONSTANTS]);

impl ServingProfile {
    /// A built-in profile, fitted to published runs.
    pub fn of(stack: Stack) -> Self {
        Self(core::array::from_fn(|i| {
            fitted::by_stack(ServingConstant::ALL[i])[stack as usize]
        }))
    }

    /// Round figures that were fitted to nothing. The built-in profiles start from them.
    pub fn textbook() -> Self {
        Self(core::array::from_fn(|i| {
            ServingConstant::ALL[i].prior().textbook
        }))
    }

    /// One constant.
    pub fn get(&self, constant: ServingConstant) -> f64 {
        self.0[constant as usize]
    }

    /// Sets one constant.
    ///
    /// # Errors
    /// If the value is outside [`ServingConstant::range`].
    pub fn with(mut self, constant: ServingConstant, value: f64) -> Result<Self, ServingRejection> {
        ServingRejection::unless_within(constant.name(), value, constant.range())?;
        self.0[constant as usize] = value;
        Ok(self)
    }
}
