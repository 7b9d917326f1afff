//! An optimizer's state, whichever trainer packed it.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::pickle::Value;
use crate::view::{View, Views};

/// The f32 copy of a weight that the optimizer updates.
pub(crate) const MASTER: &str = "master_weight";
/// PyTorch's optimizers count the steps of each parameter in a scalar.
pub(crate) const STEP: &str = "step";

/// An optimizer's state, with a whole tensor for each parameter however it was packed.
#[derive(Clone, Debug, Default)]
pub(crate) struct Optimizer {
    /// By the state's name, such as `exp_avg` or [`MASTER`], and then by the parameter's.
    pub states: BTreeMap<String, Views>,
    /// Dicts of hyperparameters. `params`, if a group has it, lists names.
    pub groups: Vec<Value>,
    /// A number or a scalar tensor.
    pub step: Value,
    /// Megatron's loss scaler, under fp16.
    pub scaler: Value,
    /// Whether it comes from Megatron's distributed optimizer.
    pub is_distributed: bool,
    /// Whether it was cut out of flat buffers that do not name their parameters.
    pub is_from_unnamed_buffers: bool,
    /// The modules of a Megatron layer in the order of their parameters, if the files showed it.
    pub modules: Vec<String>,
}

impl Optimizer {
    /// Adds all or a part of one parameter's state.
    pub fn add(&mut self, state: &str, parameter: String, view: View) -> Result<(), String> {
        let views = self.states.entry(state.into()).or_default();
        if let Some(known) = views.get_mut(&parameter) {
            return known
                .merge(view)
                .map_err(|problem| format!("{state} of {parameter:?}: {problem}"));
        }
        views.insert(parameter, view);
        Ok(())
    }
}

/// Unpacks an optimizer's state. That takes more memory than the weights do, and can fail where
/// they are sound, so it waits until the state is needed.
#[derive(Clone)]
pub(crate) struct PackedOptimizer(
    pub Arc<dyn Fn() -> Result<Optimizer> + Send + Sync + RefUnwindSafe>,
);

impl PackedOptimizer {
    pub fn unpack(&self) -> Result<Optimizer> {
        self.0().map_err(Error::of_optimizer)
    }
}

impl fmt::Debug for PackedOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PackedOptimizer")
    }
}
