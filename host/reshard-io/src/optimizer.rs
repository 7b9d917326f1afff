//! An optimizer's state, whichever trainer packed it.

use std::collections::BTreeMap;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::path::Path;
use std::sync::Arc;

use crate::Dtype;
use crate::error::{Error, Result};
use crate::pickle::Value;
use crate::view::{self, View, Views};

/// The f32 copy of a weight that the optimizer updates.
pub(crate) const MASTER: &str = "master_weight";
/// PyTorch's optimizers count the steps of each parameter in a scalar.
pub(crate) const STEP: &str = "step";

/// What the names of an optimizer's tensors start with, whether or not they are packed.
pub(crate) const STATE_PREFIX: &str = "optimizer.state.";

/// A count of steps as PyTorch's optimizers hold it.
pub(crate) fn step_tensor(steps: f64) -> View {
    let scalar = view::shape(&[]).expect("a scalar");
    View::constant(Dtype::F32, scalar, (steps as f32).to_bits().into())
}

/// The error for a state that the checkpoint at `path` holds, but not in a way that fits its model.
pub(crate) fn unmatched(path: &Path, problem: String) -> Error {
    let problem = format!("its optimizer state cannot be matched to its parameters: {problem}");
    Error::invalid(path, problem).of_optimizer()
}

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
    /// Whether that kept only the low halves of the f32 weights, which are whole here.
    pub had_low_halves: bool,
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

/// Makes a group of hyperparameters list its members by name.
pub(crate) fn name_members<'a>(group: &mut Value, names: impl Iterator<Item = &'a String>) {
    let names = names.map(|name| name.as_str().into());
    group.set("params", Value::list(names));
}

/// The weights, and then each of the optimizer's states, which have the same names and shapes.
pub(crate) fn with_states<'a>(
    weights: &'a mut Views,
    optimizer: &'a mut Option<Optimizer>,
) -> impl Iterator<Item = &'a mut Views> {
    let states = optimizer.iter_mut().flat_map(|one| one.states.values_mut());
    std::iter::once(weights).chain(states)
}
