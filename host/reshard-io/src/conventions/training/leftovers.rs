//! The tensors and entries of a checkpoint that are neither its model nor its optimizer's state.

use crate::Checkpoint;
use crate::conventions::state_dict::MEGATRON_ENTRY;
use crate::conventions::{Filter, nested};
use crate::error::{Error, Result};
use crate::megatron::COMMON_ENTRY;
use crate::view::Views;

/// How the keys start under which trainers count their steps, draw numbers, and keep their place in the data.
const RUN_KEYS: &str = "
    optim param_groups sched lr_sched scaler grad_scaler step global_step skipped_steps global_samples epoch iteration
    train_state trainer_state extra_state dataloader data_sampler rng random_ rerun_state_machine ds_config ds_version
    sparse_tensor_module_names";

fn is_the_runs(name: &str) -> bool {
    // A module may be called `step_embedding`.
    let is_parameter = name.ends_with(".weight") || name.ends_with(".bias");
    !is_parameter
        && name.split('.').any(|word| {
            RUN_KEYS
                .split_whitespace()
                .any(|start| word.starts_with(start))
        })
}

fn refuse(source: &Checkpoint, what: &str, names: &[&str]) -> Result<()> {
    const SHOWN: usize = 8;
    let Some(first) = names.first() else {
        return Ok(());
    };
    let mut listed = format!("{:?}", &names[..names.len().min(SHOWN)]);
    listed.extend((names.len() > SHOWN).then(|| format!(" and {} more", names.len() - SHOWN)));
    let problem =
        format!("it has {what}: {listed}; --skip leaves them out, as in --skip '{first}'");
    Err(Error::invalid(source.path(), problem))
}

/// Refuses tensors that would be dropped. `rest` is all that neither the model nor the optimizer took.
pub(super) fn check_tensors(
    source: &Checkpoint,
    filter: &Filter,
    rest: &Views,
    with_optimizer: bool,
) -> Result<()> {
    let kept = rest
        .keys()
        .map(String::as_str)
        .filter(|name| filter.keeps(name));
    let (states, mut others): (Vec<_>, Vec<_>) =
        kept.partition(|name| nested::is_optimizer_state(name));
    others.retain(|name| !is_the_runs(name));
    refuse(
        source,
        "tensors beside the model, for which the output has no place",
        &others,
    )?;
    // A scalar is a count or a hyperparameter.
    let is_state = |name: &&str| with_optimizer && !rest[*name].shape.is_empty();
    let states = Vec::from_iter(states.into_iter().filter(is_state));
    refuse(
        source,
        "optimizer state that belongs to no known parameter",
        &states,
    )
    .map_err(Error::of_optimizer)
}

/// Refuses entries that would be dropped. Without `with_run`, only those inside Megatron's model count.
pub(super) fn check_entries(source: &Checkpoint, filter: &Filter, with_run: bool) -> Result<()> {
    let is_in_model = |name: &str| {
        ["embedding.", "decoder.", "mtp.", "output_layer."]
            .iter()
            .any(|start| name.starts_with(start))
    };
    // An `_extra_state` is empty, or has the history of Transformer Engine's fp8 scales, which it measures again.
    let is_known = |name: &str| {
        [COMMON_ENTRY, MEGATRON_ENTRY].contains(&name)
            || name.contains("._extra_state")
            || is_the_runs(name)
    };
    let counts =
        |name: &&str| filter.keeps(name) && !is_known(name) && (with_run || is_in_model(name));
    let unknown = Vec::from_iter(source.entries().filter(counts));
    refuse(
        source,
        "entries that are not known, for which the output has no place",
        &unknown,
    )
}
