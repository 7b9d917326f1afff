//! What a run needs besides its weights to go on under Megatron.

use crate::conventions::state_dict::{MEGATRON_ENTRY, PROGRESS_ARGUMENTS};
use crate::error::{Error, Result};
use crate::megatron::names::is_buffer;
use crate::megatron::{self, Args, Grid};
use crate::optimizer::{MASTER, Optimizer};
use crate::pickle::Value;
use crate::state_dict::can_round;
use crate::view::{View, Views};
use crate::{Checkpoint, Dtype};

/// Gives another trainer's optimizer the groups and the schedule that Megatron looks for. Returns the flags that the
/// job needs to take them.
pub(super) fn adopt(
    source: &Checkpoint,
    optimizer: &mut Optimizer,
    steps: f64,
    common: &mut Value,
    args: &mut Args,
    notes: &mut Vec<String>,
) -> Result<Vec<String>> {
    if let Some(mut kept) = source.entry(MEGATRON_ENTRY)?.filter(Value::is_dict) {
        optimizer.groups = kept.get("param_groups").items().into();
        optimizer.scaler = kept.get("grad_scaler").clone();
        optimizer.is_distributed = kept.get("use_distributed_optimizer").is_true();
        for name in PROGRESS_ARGUMENTS {
            args.set(name, kept.get(name).count().unwrap_or(0));
            kept.remove(name);
        }
        let taken = ["param_groups", "grad_scaler", "use_distributed_optimizer"];
        megatron::remove_all(&mut kept, &taken);
        *common = kept;
        return Ok(Vec::new());
    }
    let first = optimizer.groups.first().cloned();
    let first = first.unwrap_or_else(Value::empty_dict);
    let number = |key| first.get(key).number();
    let peak = ["max_lr", "initial_lr", "lr"].into_iter().find_map(number);
    let moments = optimizer.states.keys().filter(|state| *state != MASTER);
    let is_adam = moments.eq(["exp_avg", "exp_avg_sq"])
        && first.get("betas").is_sequence()
        && number("eps").is_some();
    let Some(peak) = peak.filter(|_| is_adam && !optimizer.step.is_none()) else {
        let problem = format!(
            "Megatron's Adam needs exp_avg and exp_avg_sq alone, with their step, lr, betas and eps; its optimizer has \
             the states {:?} and the settings {:?}",
            Vec::from_iter(optimizer.states.keys()),
            Vec::from_iter(first.named().map(|(key, _)| key)),
        );
        return Err(Error::invalid(source.path(), problem).of_optimizer());
    };
    let decays = optimizer
        .groups
        .iter()
        .filter_map(|group| group.get("weight_decay").number());
    let weight_decay = decays.fold(0.0, f64::max);
    let group = |decay: f64| {
        let mut group = first.clone();
        megatron::remove_all(&mut group, &["params", "param_names", "initial_lr"]);
        group.set("weight_decay", decay * weight_decay);
        group.set("wd_mult", decay);
        group.set("lr_mult", 1.0);
        group.set("max_lr", peak);
        group.set("min_lr", 0.0);
        group.set("is_expert_parallel", false);
        group.set("is_decoupled_lr", false);
        group.set("default_config", true);
        group
    };
    optimizer.groups = vec![group(1.0), group(0.0)];
    optimizer.is_distributed = true;
    let schedule = [
        ("max_lr", peak.into()),
        ("min_lr", 0.0.into()),
        ("lr_warmup_steps", Value::Int(0)),
        ("num_steps", Value::Int(0)),
        ("lr_decay_style", "constant".into()),
        ("lr_decay_steps", Value::Int(1)),
    ];
    common.set("opt_param_scheduler", Value::dict(schedule));
    common.set("iteration", steps as u64);
    notes.push(
        "the optimizer's moments and step come along; the schedule, the generators and the place in the data are the \
         new job's"
            .into(),
    );
    Ok(vec![
        format!("--lr {peak}"),
        "--min-lr 0".into(),
        format!("--weight-decay {weight_decay}"),
        // The release of Megatron that MindSpeed-LLM builds on has another spelling.
        format!(
            "--override-opt{}param-scheduler",
            if args.is_mindspeed() { '_' } else { '-' }
        ),
    ])
}

/// Megatron needs every state of every parameter in f32, and the f32 weights too.
pub(super) fn complete(
    source: &Checkpoint,
    optimizer: &mut Optimizer,
    weights: &Views,
) -> Result<()> {
    let parameters = || weights.iter().filter(|(name, _)| !is_buffer(name));
    let masters = optimizer.states.entry(MASTER.into()).or_default();
    for (name, weight) in parameters() {
        masters.entry(name.clone()).or_insert(weight.clone());
    }
    for (state, views) in &mut optimizer.states {
        views.retain(|name, _| weights.contains_key(name));
        for (name, weight) in parameters() {
            let fits = |view: &&mut View| view.shape == weight.shape && can_round(view.dtype);
            let Some(view) = views.get_mut(name).filter(fits) else {
                let problem = format!(
                    "its optimizer has no floating-point {state} in the shape of tensor {name:?}"
                );
                return Err(Error::invalid(source.path(), problem));
            };
            view.dtype = Dtype::F32;
        }
    }
    Ok(())
}

/// `torch_dist` restores generators only at the degrees that saved them, and otherwise seeds them
/// anew. The legacy form insists on a state for each rank. Two ranks may share one only if no
/// dropout draws from it.
pub(super) fn generators(
    source: &Checkpoint,
    args: &Args,
    grid: &Grid,
    is_dist: bool,
) -> Result<Vec<Value>> {
    let before = Grid::of(args);
    let has_dropout = ["hidden_dropout", "attention_dropout"]
        .iter()
        .any(|name| args.get(name).number() != Some(0.0));
    let is_same = (grid.tp, grid.pp) == (before.tp, before.pp);
    if !is_same && (is_dist || (has_dropout && (grid.tp > before.tp || grid.pp > before.pp))) {
        return Ok(Vec::new());
    }
    let mut states = Vec::new();
    for (stage, tp) in (0..grid.pp).flat_map(|stage| (0..grid.tp).map(move |tp| (stage, tp))) {
        let name = megatron::rng_entry(stage % before.pp, tp % before.tp, &before);
        let Some(listed) = source.entry(&name)? else {
            return Ok(Vec::new());
        };
        states.push(listed.at(0).clone());
    }
    Ok(states)
}
