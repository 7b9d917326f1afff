//! The constants of the built-in profiles, in the order of `Constant::ALL`.
//! Written by `xtask/accuracy/measure.py --fitted`; do not edit.

use crate::Framework;
use crate::profile::CONSTANTS;

#[rustfmt::skip]
#[allow(clippy::approx_constant)]
pub(crate) fn values(framework: Framework) -> [f64; CONSTANTS] {
    match framework {
        Framework::Generic => [0.9083, 1.0, 0.3353, 1.74, 1.851, 2623.0, 1233.0, 0.7173, 0.6119, 8.312, 0.3875, 0.7018, 1.461, 6.0, 4.0, 0.92],
        Framework::MegatronCore => [0.7912, 1.0, 0.713, 1.2, 2.084, 2852.0, 4327.0, 0.6758, 0.8436, 7.022, 0.9184, 0.95, 1.056, 4.546, 4.093, 0.92],
        Framework::MegatronLm => [0.8516, 1.0, 0.3353, 2.756, 2.17, 2625.0, 1233.0, 0.7568, 0.6118, 8.34, 0.5153, 0.6631, 1.461, 6.0, 4.0, 0.92],
        Framework::MegatronDeepSpeed => [0.9171, 1.0, 0.3353, 1.873, 1.345, 2580.0, 1233.0, 0.8128, 0.4445, 19.79, 0.3682, 0.5047, 1.461, 6.0, 4.0, 0.92],
        Framework::MindSpeed => [0.8683, 1.0, 0.4202, 1.694, 1.881, 2683.0, 1233.0, 0.7499, 0.5705, 8.433, 0.4097, 0.7178, 1.305, 6.0, 3.974, 0.9226],
        Framework::Nanotron => [0.8796, 1.0, 0.334, 1.932, 2.068, 2823.0, 1233.0, 0.6446, 0.5779, 8.511, 0.618, 0.3452, 1.421, 9.349, 5.952, 0.9312],
        Framework::Torchtitan => [0.9824, 1.0, 0.3623, 1.291, 1.781, 2625.0, 1233.0, 0.7209, 0.5734, 8.632, 0.3731, 0.8162, 1.068, 12.34, 4.653, 0.92],
        Framework::ComposerFsdp => [0.9799, 0.8555, 0.3084, 1.794, 2.014, 2628.0, 1233.0, 0.6426, 0.5748, 4.493, 0.3875, 0.5236, 1.045, 4.576, 3.658, 0.9392],
    }
}
