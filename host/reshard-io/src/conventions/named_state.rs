//! An optimizer whose state names its parameters, as PyTorch's `get_optimizer_state_dict` gives it.

use std::collections::{BTreeMap, HashSet};

use super::nested::{is_optimizer_state, unwrapped};
use super::state_dict::MEGATRON_ENTRY;
use crate::Checkpoint;
use crate::error::{Error, Result};
use crate::megatron::flat::is_decayed;
use crate::optimizer::{Optimizer, STEP, step_tensor, unmatched};
use crate::pickle::Value;
use crate::state_dict::can_round;
use crate::view::Views;

const GROUPS: &str = "param_groups.";
/// More keys than any job puts around its model or its optimizer. It keeps the time linear in a name's length.
const MAX_NESTING: usize = 16;
/// The settings that Megatron's Adam has too.
const SHARED_SETTINGS: [&str; 6] = ["lr", "initial_lr", "max_lr", "min_lr", "betas", "eps"];
/// The keys of a group that say who is in it, or how the same update is computed.
const HARMLESS_SETTINGS: [&str; 9] = [
    "params",
    "param_names",
    "name",
    "moe",
    STEP,
    "foreach",
    "fused",
    "capturable",
    "differentiable",
];
/// The switches of other trainers' Adam, and how Megatron's has them.
const SWITCHES: [(&str, bool); 4] = [
    ("amsgrad", false),
    ("maximize", false),
    ("bias_correction", true),
    ("correct_bias", true),
];

/// The parameter and the state in a name like `optimizer.state.PARAMETER.exp_avg`.
fn parameter_and_state(name: &str, is_parameter: impl Fn(&str) -> bool) -> Option<(&str, &str)> {
    let (owner, state) = name.rsplit_once('.')?;
    let mut rests = owner
        .match_indices("state.")
        .take(MAX_NESTING)
        .map(|(at, word)| &owner[at + word.len()..]);
    Some((rests.find(|rest| is_parameter(rest))?, state))
}

/// Takes the optimizer's tensors out of `rest`, and refuses those that belong to none of the source's weights.
pub(super) fn take_optimizer(
    source: &Checkpoint,
    rest: &mut Views,
    weights: &Views,
) -> Result<Option<Optimizer>> {
    let fault = |problem: String| unmatched(source.path(), problem);
    // The state of a weight that was skipped goes with it.
    let model = Vec::from_iter(
        source
            .names()
            .filter(|name| !is_optimizer_state(name))
            .map(unwrapped),
    );
    let endings = |name| {
        std::iter::successors(Some(name), |name: &&str| Some(name.split_once('.')?.1))
            .take(MAX_NESTING)
    };
    let stored: HashSet<_> = model.iter().map(String::as_str).flat_map(endings).collect();

    let mut optimizer = Optimizer::default();
    let mut groups = BTreeMap::<String, Value>::new();
    let mut add = |name: String, value: Value| {
        let own = unwrapped(&name);
        if let Some((parameter, state)) =
            parameter_and_state(&own, |name| weights.contains_key(name))
        {
            let steps = value.number().filter(|_| state == STEP).map(step_tensor);
            let Some(view) = value.view().cloned().or(steps) else {
                return value
                    .is_none()
                    .then_some(true)
                    .ok_or_else(|| format!("{name:?} is {value}"));
            };
            if state == STEP {
                optimizer.step = view.clone().into();
            }
            let views = optimizer.states.entry(state.into()).or_default();
            return match views.insert(parameter.into(), view) {
                Some(_) => Err(format!(
                    "several optimizers have {state} of {parameter:?}; skip all but one"
                )),
                None => Ok(true),
            };
        }
        // A group goes by its number, or in the flattened form, by the name of each of its parameters.
        let group = own.rsplit_once('.').filter(|_| own.contains(GROUPS));
        if let Some((group, key)) = group {
            groups
                .entry(group.into())
                .or_insert_with(Value::empty_dict)
                .set(key, value);
            return Ok(true);
        }
        let is_skipped = parameter_and_state(&own, |name| stored.contains(name)).is_some();
        if !is_skipped && is_optimizer_state(&name) && value.view().is_some() {
            return Err(format!(
                "tensor {name:?} names no parameter; --skip leaves it out"
            ));
        }
        Ok(is_skipped)
    };
    for (name, view) in std::mem::take(rest) {
        if !add(name.clone(), view.clone().into()).map_err(fault)? {
            rest.insert(name, view);
        }
    }
    let is_optimizers = |name: &&str| {
        name.contains(GROUPS)
            || parameter_and_state(&unwrapped(name), |name| weights.contains_key(name)).is_some()
    };
    for name in source.entries().filter(is_optimizers) {
        add(name.into(), source.entry(name)?.unwrap_or_default()).map_err(fault)?;
    }
    optimizer.groups.extend(groups.into_values());
    Ok(Some(optimizer).filter(|optimizer| !optimizer.states.is_empty()))
}

/// Megatron counts the steps of all parameters together, and has one group with weight decay and one without.
/// Refuses another trainer's optimizer that is not like that, and puts a group with weight decay first.
pub(super) fn require_one_adam(source: &Checkpoint, optimizer: &mut Optimizer) -> Result<()> {
    let refuse = |problem: String| {
        let problem = format!("its optimizer {problem}, which Megatron's cannot take over");
        Err(Error::invalid(source.path(), problem).of_optimizer())
    };
    let mut first = None;
    for (name, view) in optimizer.states.get(STEP).into_iter().flatten() {
        if view.shape.elements() != 1 || !can_round(view.dtype) {
            return refuse(format!(
                "counts the steps of {name:?} in {} {:?}",
                view.dtype, view.shape
            ));
        }
        let steps = source.numbers(name, view)?[0];
        let (other, known) = *first.get_or_insert((name, steps));
        if steps != known {
            return refuse(format!(
                "has taken {known} steps for {other:?} and {steps} for {name:?}"
            ));
        }
    }
    // Megatron's own groups come back from this entry.
    if source.entries().any(|name| name == MEGATRON_ENTRY) {
        return Ok(());
    }
    optimizer.groups.sort_by_key(|group| !is_decayed(group));
    for group in &optimizer.groups {
        for (key, value) in group.named() {
            let is_shared =
                SHARED_SETTINGS.contains(&key) || (key == "weight_decay" && is_decayed(group));
            let first = optimizer.groups[0].get(key);
            if is_shared && !first.is_same(value, &source.sources)? {
                return refuse(format!("has groups whose {key} is {first} and {value}"));
            }
            let is_usual = match key {
                "weight_decay" => true,
                "decoupled_weight_decay" => value.is_true() || !is_decayed(group),
                _ => SWITCHES.contains(&(key, value.is_true())) || HARMLESS_SETTINGS.contains(&key),
            };
            if !is_shared && !is_usual {
                return refuse(format!("has the setting {key} = {value}"));
            }
        }
    }
    Ok(())
}
