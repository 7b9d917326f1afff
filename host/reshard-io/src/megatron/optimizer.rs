//! What the state dicts of Megatron's optimizers have in common.

use super::flat::Parameter;
use crate::optimizer::{MASTER, Optimizer, STEP};
use crate::pickle::Value;
use crate::view::View;

/// With expert parallelism there are two optimizers, for the dense layers and for the experts: a
/// list in the legacy form, and a dict by their numbers in `torch_dist`.
pub(crate) fn chained(saved: &Value) -> Vec<&Value> {
    match saved.pairs() {
        _ if saved.is_sequence() => saved.items().iter().collect(),
        all @ [(key, _), ..] if key.int().is_some() => all.iter().map(|pair| &pair.1).collect(),
        _ => vec![saved],
    }
}

/// PyTorch's own state dict, which every optimizer but the plain f32 one wraps.
pub(crate) fn inner(saved: &Value) -> &Value {
    Some(saved.get("optimizer"))
        .filter(|inner| inner.is_dict())
        .unwrap_or(saved)
}

pub(crate) fn is_for_experts(group: &Value) -> bool {
    group.get("is_expert_parallel").is_true()
}

/// Megatron has two names for the f32 weights.
pub(crate) fn state_name(stored: &str) -> &str {
    match stored {
        "param" | "fp32_param" => MASTER,
        other => other,
    }
}

impl Optimizer {
    /// Takes the groups that are new, the step and the loss scaler from one optimizer's state dict.
    pub(crate) fn add_settings(&mut self, saved: &Value) {
        let identity = |group: &Value| {
            let keys = [
                "wd_mult",
                "lr_mult",
                "is_expert_parallel",
                "is_decoupled_lr",
                "max_lr",
                "min_lr",
            ];
            keys.map(|key| group.get(key).to_string())
        };
        let states = inner(saved).get("state");
        let of_parameter = states.pairs().iter().map(|(_, state)| state.get(STEP));
        let groups = inner(saved).get("param_groups").items();
        let steps = groups.iter().map(|group| group.get(STEP));
        let mut steps = steps.chain([states.get("common_step")]).chain(of_parameter);
        if let Some(step) = steps.find(|step| !step.is_none() && self.step.is_none()) {
            self.step = step.clone();
        }
        if self.scaler.is_none() {
            self.scaler = saved.get("grad_scaler").clone();
        }
        for group in groups {
            let own = identity(group);
            if self.groups.iter().all(|known| identity(known) != own) {
                let mut group = group.clone();
                group.remove("params");
                self.groups.push(group);
            }
        }
    }

    /// Adds one rank's state of a parameter, in its shape or flattened.
    pub(crate) fn add_local(
        &mut self,
        state: &str,
        parameter: &Parameter,
        stored: &View,
    ) -> Result<(), String> {
        let Parameter { slot, shape, .. } = parameter;
        let fault = |problem| format!("{state} of {:?}: {problem}", slot.name);
        for (whole, part) in slot.give(stored, shape).map_err(fault)? {
            self.add(state_name(state), whole, part)?;
        }
        Ok(())
    }
}
