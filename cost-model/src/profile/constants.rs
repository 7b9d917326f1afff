//! The constants of a profile, and what is known of each before any measurement.

constants! {
    /// One constant of a [`Profile`](crate::Profile).
    Constant:
    MatmulEfficiency = "matmul_efficiency", 0.1..=1.25, textbook 0.9, spread 0.1,
        "speed of a large matrix product, over the device's best";
    Fp8Efficiency = "fp8_efficiency", 0.3..=1.0, textbook 0.75, spread 0.15,
        "share of fp8's peak gain that is left after scaling and casts";
    AttentionEfficiency = "attention_efficiency", 0.05..=1.0, textbook 0.6, spread 0.3,
        "speed of fused attention over the best matrix product, on a device as fast as an A100";
    ElementwiseTraffic = "elementwise_traffic", 0.1..=20.0, textbook 1.5, spread 0.5,
        "memory traffic of norms, activations and the loss, over the least needed";
    OptimizerTraffic = "optimizer_traffic", 0.5..=50.0, textbook 2.0, spread 0.6,
        "memory traffic of the optimizer's step, over one fused pass";
    LayerLaunchUs = "layer_launch_us", 10.0..=50_000.0, textbook 1500.0, spread 0.7,
        "host time to launch a layer's forward and backward kernels, in microseconds";
    ExpertLaunchUs = "expert_launch_us", 10.0..=50_000.0, textbook 1500.0, spread 0.7,
        "host time to route tokens and launch the kernels of eight experts, in microseconds";
    ServerBandwidth = "server_bandwidth", 0.05..=1.5, textbook 1.0, spread 0.3,
        "bandwidth reached inside a server, over a collective benchmark's";
    NetworkBandwidth = "network_bandwidth", 0.02..=1.1, textbook 0.8, spread 0.5,
        "bandwidth reached between servers, over a collective benchmark's";
    NetworkLatency = "network_latency", 0.2..=500.0, textbook 2.0, spread 1.2,
        "latency of a hop between servers, over the link's own";
    LayerOverlap = "layer_overlap", 0.01..=0.95, textbook 0.3, spread 0.7,
        "share of tp and pipeline traffic that computation hides unasked";
    GradientOverlap = "gradient_overlap", 0.01..=0.95, textbook 0.7, spread 0.5,
        "share of data-parallel traffic that computation hides";
    ActivationFactor = "activation_factor", 0.3..=5.0, textbook 1.1, spread 0.3,
        "stored activations, over the textbook count";
    LogitBytes = "logit_bytes", 0.5..=32.0, textbook 6.0, spread 0.5,
        "bytes held for each logit";
    GradientBytes = "gradient_bytes", 1.0..=12.0, textbook 4.0, spread 0.25,
        "bytes held for each parameter's gradient";
    UsableMemory = "usable_memory", 0.5..=0.96, textbook 0.92, spread 0.04,
        "share of the device's memory that tensors can fill";
    TpOverlap = "tp_overlap", 0.01..=0.98, textbook 0.6, spread 0.4,
        "share of the remaining tp traffic that pipelining it with its products hides";
    ExpertOverlap = "expert_overlap", 0.01..=0.98, textbook 0.7, spread 0.3,
        "share of the experts' traffic that another micro-batch hides";
    GroupedEfficiency = "grouped_efficiency", 0.1..=1.2, textbook 0.85, spread 0.2,
        "speed of the experts' grouped product, over a plain one";
    SortingTraffic = "sorting_traffic", 0.1..=20.0, textbook 1.5, spread 0.5,
        "memory traffic of sorting tokens by expert, over the least needed";
    FusedBandwidth = "fused_bandwidth", 0.1..=1.4, textbook 1.0, spread 0.2,
        "bandwidth that a fused dispatcher reaches, over a collective benchmark's";
    Fp8CastTraffic = "fp8_cast_traffic", 0.02..=10.0, textbook 0.5, spread 0.7,
        "memory traffic of casting a product's operands to fp8, over one pass for each";
    RoutingSpread = "routing_spread", 0.01..=2.0, textbook 0.3, spread 0.5,
        "standard deviation of an expert's load under real routing, over its mean";
    StepOverheadMs = "step_overhead_ms", 0.1..=5000.0, textbook 10.0, spread 1.2,
        "time of a step outside the model, as for data and logging, in milliseconds";
}

pub(crate) const CONSTANTS: usize = Constant::ALL.len();
