//! Megatron's `torch_dist` tensors as a whole model, and its optimizer's three forms.

use super::flat_state::{self, Flat};
use crate::Checkpoint;
use crate::megatron::Args;
use crate::megatron::names::{self, EXPERTS, LAYERS, in_layer, numbered};
use crate::megatron::optimizer::{chained, state_name};
use crate::optimizer::Optimizer;
use crate::pickle::Value;
use crate::view::{View, Views};

/// Unstacks layers and experts. Tensors that are already numbered stay so.
pub(super) fn whole(stored: Views) -> Result<Views, String> {
    let mut whole = Views::new();
    for (name, view) in stored {
        let unstack = |view: &View| {
            view.unstack()
                .map_err(|problem| format!("tensor {name:?}: {problem}"))
        };
        let layers = match (numbered(&name, LAYERS), name.strip_prefix(LAYERS)) {
            (Some((layer, part)), _) => vec![(layer, part, view)],
            (None, Some(part)) => (0..)
                .zip(unstack(&view)?)
                .map(|(layer, view)| (layer, part, view))
                .collect(),
            (None, None) => {
                whole.insert(name, view);
                continue;
            }
        };
        for (layer, part, view) in layers {
            match part.strip_prefix("mlp.experts.experts.") {
                Some(rest) => whole.extend((0..).zip(unstack(&view)?).map(|(expert, view)| {
                    (in_layer(layer, &format!("{EXPERTS}{expert}.{rest}")), view)
                })),
                None => drop(whole.insert(in_layer(layer, &names::unfused(part)), view)),
            }
        }
    }
    Ok(whole)
}

/// Which of the chained optimizers a tensor or entry belongs to, and the rest of its name.
fn unchained(name: &str) -> (u32, &str) {
    numbered(name, "chained_").unwrap_or((0, name))
}

/// Takes the optimizer's tensors out of `rest`. `stored` is the model as it is stored.
pub(super) fn take_optimizer(
    source: &Checkpoint,
    common: &Value,
    rest: &mut Views,
    stored: &Views,
) -> Result<Option<Optimizer>, String> {
    let mut optimizer = Optimizer::default();
    let mut flat = Flat::new();
    for (name, view) in std::mem::take(rest) {
        let (number, own) = unchained(&name);
        let bucket = || {
            let (rank, rest) = numbered(own, "optimizer.distributed.dp_group_idx_")?;
            let (buffer, rest) = numbered(rest, "gbuf_idx_")?;
            let (types, rest) = rest.split_once(").")?;
            Some((rank, buffer, types, numbered(rest, "bucket_idx_")?))
        };
        if let Some((state, parameter)) = own
            .strip_prefix("optimizer.state.")
            .and_then(|rest| rest.split_once('.'))
        {
            let model = stored
                .get(parameter)
                .ok_or_else(|| format!("tensor {name:?} is the state of no parameter"))?;
            let view = in_model_shape(view, model)
                .map_err(|problem| format!("tensor {name:?}: {problem}"))?;
            optimizer.add(state_name(state), parameter.into(), view)?;
        } else if let Some((rank, buffer, types, (bucket, state))) = bucket() {
            let buffers = flat.entry((number, rank)).or_default();
            buffers
                .entry((buffer, types.into()))
                .or_default()
                .entry(bucket)
                .or_default()
                .insert(state.into(), view);
        } else {
            rest.insert(name, view);
        }
    }
    for views in optimizer.states.values_mut() {
        *views = whole(std::mem::take(views))?;
    }
    if !flat.is_empty() {
        optimizer.is_from_unnamed_buffers = true;
        flat_state::unpack(
            &mut optimizer,
            &flat,
            whole(stored.clone())?,
            &Args::of(common),
        )?;
    }
    let saved = chained(common.get("optimizer"));
    let form = saved
        .first()
        .and_then(|saved| saved.get("param_state_sharding_type").text());
    if form == Some("dp_zero_gather_scatter") {
        return Err("the form dp_zero_gather_scatter is not supported".into());
    }
    optimizer.is_distributed = form.is_some() || !flat.is_empty();
    saved.iter().for_each(|saved| optimizer.add_settings(saved));
    for name in source
        .entries()
        .filter(|name| unchained(name).1.starts_with("optimizer.distributed."))
    {
        for key in ["optimizer", "grad_scaler"]
            .into_iter()
            .filter(|key| name.ends_with(&format!(".{key}/shard_0_1")))
        {
            let value = source
                .entry(name)
                .map_err(|error| error.to_string())?
                .unwrap_or_default();
            optimizer.add_settings(&Value::dict([(key, value.at(0).clone())]));
        }
    }
    Ok(Some(optimizer).filter(|optimizer| !optimizer.states.is_empty()))
}

/// Before 0.14, a state is stored as a grid of flattened blocks.
fn in_model_shape(state: View, model: &View) -> Result<View, String> {
    if state.shape == model.shape {
        return Ok(state);
    }
    let grid = &state.shape[..state.shape.len().saturating_sub(1)];
    let fits = grid.len() == model.shape.len() && state.shape.elements() == model.shape.elements();
    if !fits
        || grid
            .iter()
            .zip(model.shape.iter())
            .any(|(&blocks, len)| blocks == 0 || !len.is_multiple_of(blocks))
    {
        return Err(format!(
            "it is {:?}, and its parameter {:?}",
            state.shape, model.shape
        ));
    }
    let block = Vec::from_iter(
        model
            .shape
            .iter()
            .zip(grid)
            .map(|(len, blocks)| len / blocks),
    );
    let mut blocks = vec![(Vec::new(), state.clone())];
    for &len in &block {
        let mut inner = Vec::new();
        for (start, view) in blocks {
            inner.extend(
                (0..)
                    .zip(view.unstack()?)
                    .map(|(index, view)| ([&start[..], &[index * len]].concat(), view)),
            );
        }
        blocks = inner;
    }
    let mut joined = View {
        pieces: Vec::new(),
        shape: model.shape,
        ..state
    };
    for (start, view) in blocks {
        joined.merge(view.reshaped(&block)?.placed(model.shape, &start))?;
    }
    Ok(joined)
}
