//! Megatron's `torch_dist` tensors as a whole model, and its optimizer's three forms.

use super::flat_state::{self, Flat};
use crate::Checkpoint;
use crate::megatron::names::{self, EXPERTS, LAYERS, Layer, numbered};
use crate::megatron::optimizer::{chained, state_name};
use crate::megatron::{Args, OPTIMIZER_PREFIX};
use crate::optimizer::{Optimizer, STATE_PREFIX};
use crate::pickle::Value;
use crate::view::{View, Views};

/// Unstacks layers and experts. Tensors that are already numbered stay so.
pub(super) fn whole(stored: Views) -> Result<Views, String> {
    let mut whole = Views::new();
    for (name, view) in stored {
        let unstack = |view: &View| match view.unstack() {
            Ok(members) => Ok((0..).zip(members)),
            Err(problem) => Err(format!("tensor {name:?}: {problem}")),
        };
        let (part, layers) = match (Layer::of(&name), name.strip_prefix(LAYERS)) {
            (Some((layer, part)), _) => (part, vec![(layer, view)]),
            (None, Some(part)) => (
                part,
                unstack(&view)?
                    .map(|(layer, view)| (Layer::Decoder(layer), view))
                    .collect(),
            ),
            (None, None) => {
                whole.insert(names::outside_layers(&name), view);
                continue;
            }
        };
        for (layer, view) in layers {
            let Some(rest) = part.strip_prefix("mlp.experts.experts.") else {
                whole.insert(layer.name(&names::unfused(part)), view);
                continue;
            };
            for (expert, view) in unstack(&view)? {
                whole.insert(layer.name(&format!("{EXPERTS}{expert}.{rest}")), view);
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
            let (rank, rest) = numbered(own, OPTIMIZER_PREFIX)?;
            let (buffer, rest) = numbered(rest, "gbuf_idx_")?;
            let (types, rest) = rest.split_once(".bucket_idx_")?;
            Some((rank, buffer, types, numbered(rest, "")?))
        };
        let named = own.strip_prefix(STATE_PREFIX);
        if let Some((state, parameter)) = named.and_then(|rest| rest.split_once('.')) {
            let orphan = || format!("tensor {name:?} is the state of no parameter");
            let view = in_model_shape(view, stored.get(parameter).ok_or_else(orphan)?);
            let view = view.map_err(|problem| format!("tensor {name:?}: {problem}"))?;
            optimizer.add(state_name(state), parameter.into(), view)?;
        } else if let Some((rank, buffer, types, (bucket, state))) = bucket() {
            let buffers = flat.entry((number, rank)).or_default();
            let buckets = buffers.entry((buffer, types.into())).or_default();
            let states = buckets.entry(bucket).or_default();
            states.insert(state.into(), view);
        } else {
            rest.insert(name, view);
        }
    }
    for views in optimizer.states.values_mut() {
        *views = whole(std::mem::take(views))?;
    }
    if !flat.is_empty() {
        optimizer.is_from_unnamed_buffers = true;
        let args = Args::of(common);
        flat_state::unpack(&mut optimizer, &flat, whole(stored.clone())?, &args)?;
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
    for name in source.entries() {
        let is_distributed = unchained(name).1.starts_with("optimizer.distributed.");
        let leaf = name.rsplit('.').next().unwrap_or_default();
        let key = leaf.strip_suffix("/shard_0_1").filter(|_| is_distributed);
        if let Some(key @ ("optimizer" | "grad_scaler")) = key {
            let value = source.entry(name).map_err(|error| error.to_string())?;
            let value = value.unwrap_or_default().at(0).clone();
            optimizer.add_settings(&Value::dict([(key, value)]));
        }
    }
    Ok(Some(optimizer).filter(|optimizer| !optimizer.states.is_empty()))
}

/// Before 0.14, a state is stored as a grid of flattened blocks.
fn in_model_shape(state: View, model: &View) -> Result<View, String> {
    if state.shape == model.shape {
        return Ok(state);
    }
    let (stored, wanted) = (state.shape, model.shape);
    let grid = &stored[..stored.len().saturating_sub(1)];
    let sides = || wanted.iter().zip(grid);
    let is_even = sides().all(|(len, &blocks)| blocks > 0 && len.is_multiple_of(blocks));
    if !is_even || grid.len() != wanted.len() || stored.elements() != wanted.elements() {
        return Err(format!("it is {stored:?}, and its parameter {wanted:?}"));
    }
    let block = Vec::from_iter(sides().map(|(len, blocks)| len / blocks));
    let mut blocks = vec![(Vec::new(), state.clone())];
    for &len in &block {
        for (start, view) in std::mem::take(&mut blocks) {
            for (index, inner) in (0..).zip(view.unstack()?) {
                blocks.push(([&start[..], &[index * len]].concat(), inner));
            }
        }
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
