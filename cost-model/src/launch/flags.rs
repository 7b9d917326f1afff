//! Flags as words, and those that Megatron-LM and MindSpeed-LLM share.

use alloc::string::String;
use alloc::vec::Vec;

use crate::estimate::split::Split;
use crate::{Layout, Planner, Zero};

/// A flag with its values, one word each.
pub type Flag = Vec<String>;

/// An environment variable, and its value.
pub type Variable = (&'static str, &'static str);

/// Adds a flag with its values, if it applies. An iterator of more words may follow after `;`.
macro_rules! add {
    ($flags:ident $(if $applies:expr)? => $($word:expr),+ $(; $more:expr)?) => {
        if true $(&& $applies)? {
            let words = [$(alloc::string::ToString::to_string(&$word)),+].into_iter();
            $flags.push(words $(.chain($more.map(alloc::string::String::from)))? .collect());
        }
    };
}

/// Whether the device is a Blackwell or later, which no earlier one comes near in speed.
pub fn is_blackwell(planner: &Planner) -> bool {
    planner.cluster().device().peak().tflops() > 1500.0
}

/// With one queue of kernels, a collective starts before the product that should hide it. FSDP needs
/// several queues, and forbids this.
pub fn one_queue(split: &Split) -> Option<Variable> {
    let Layout { tp, cp, zero, .. } = split.layout;
    ((tp > 1 || cp > 1) && zero <= Zero::Optimizer).then_some(("CUDA_DEVICE_MAX_CONNECTIONS", "1"))
}

pub fn expert_capacity(split: &Split, flags: &mut Vec<Flag>) {
    if let Some(factor) = split.job().expert_capacity {
        add!(flags => "--moe-expert-capacity-factor", factor);
    }
}

pub fn sharding_strategy(zero: Zero) -> &'static str {
    match zero {
        Zero::Weights => "optim_grads_params",
        _ => "optim_grads",
    }
}

pub fn batch(split: &Split, flags: &mut Vec<Flag>) {
    let job = split.job();
    add!(flags => "--micro-batch-size", split.layout.micro_batch, "--global-batch-size", job.global_batch);
    add!(flags => "--seq-length", job.seq_len);
}
