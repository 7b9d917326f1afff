//! The constants of the built-in serving profiles.
//! Written by `xtask/accuracy/serving.py --fitted`; do not edit.

use super::ServingConstant::{self, *};
use super::Stack;

#[rustfmt::skip]
#[allow(clippy::approx_constant)]
pub(super) fn by_stack(constant: ServingConstant) -> [f64; Stack::ALL.len()] {
    match constant {
        //                        Vllm, Sglang, TensorRtLlm, Amd, Ascend
        WeightBandwidth =>       [0.8064, 0.8064, 0.8064, 0.8064, 0.8064],
        CacheBandwidth =>        [0.741,  0.741,  0.741,  0.741,  0.741],
        MatmulEfficiency =>      [0.9639, 0.9639, 0.9639, 0.9639, 0.9639],
        ExpertEfficiency =>      [0.3971, 0.3971, 0.3971, 0.2852, 0.3146],
        AttentionEfficiency =>   [0.6131, 0.6131, 0.6131, 0.6131, 0.6131],
        ElementwiseTraffic =>    [2.163,  2.163,  2.163,  2.163,  4.326],
        LinkBandwidth =>         [0.8644, 0.8644, 0.8644, 0.8644, 0.3232],
        LinkLatency =>           [0.2942, 0.2942, 0.2942, 0.2942, 0.2942],
        LayerUs =>               [59.41,  50.43,  50.36,  54.41,  237.1],
        ExpertLayerUs =>         [22.55,  22.55,  22.55,  22.55,  45.1],
        LatentLayerUs =>         [20.15,  20.15,  20.15,  20.15,  40.3],
        SparseLayerUs =>         [81.13,  81.13,  81.13,  81.13,  162.3],
        PromptLaunch =>          [7.947,  6.292,  18.52,  10.2,   10.2],
        RequestUs =>             [14.73,  26.6,   16.99,  17.49,  35.48],
        RoutingBreadth =>        [0.851,  0.851,  0.851,  0.851,  0.851],
        Acceptance =>            [0.6364, 0.5621, 0.66,   0.6364, 0.6364],
        WaitSteps =>             [4.064,  21.46,  2.298,  13.91,  4.66],
        WaitPrompts =>           [0.7729, 2.0,    0.4378, 0.8057, 0.8635],
        RushShare =>             [0.1423, 0.1423, 0.1423, 0.1423, 0.1423],
        HandOverMs =>            [231.9,  269.4,  200.3,  213.7,  227.8],
        LogitBytes =>            [14.77,  14.77,  14.77,  14.77,  14.77],
        LibraryGib =>            [2.029,  2.029,  2.029,  2.029,  2.029],
    }
}
