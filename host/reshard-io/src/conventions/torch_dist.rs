//! Megatron's `torch_dist` tensors as a whole model, and its optimizer's three forms.

use std::collections::BTreeMap;

use crate::Checkpoint;
use crate::checkpoint::state::Optimizer;
use crate::megatron::flat::{self, Parameter};
use crate::megatron::names::{self, EMBEDDING, EXPERTS, HEAD, LAYERS, MODULES, in_layer, numbered};
use crate::megatron::optimizer::{chained, state_name};
use crate::megatron::{Args, Dialect, Grid, Holder, Position, Slot};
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

/// By optimizer and model-parallel rank, by buffer and its types, by bucket, and by state.
type Flat = BTreeMap<(u32, u32), BTreeMap<(u32, String), BTreeMap<u32, Views>>>;

/// Takes the optimizer's tensors out of `rest`. `stored` is the model as it is stored.
pub(super) fn take_optimizer(
    source: &Checkpoint,
    common: &Value,
    rest: &mut Views,
    stored: &Views,
) -> Result<Option<Optimizer>, String> {
    let (mut optimizer, mut flat) = (Optimizer::default(), Flat::new());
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
        from_flat(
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

fn parameters(slots: Vec<Slot>, whole: &Views) -> Result<Vec<Parameter>, String> {
    slots
        .into_iter()
        .map(|slot| {
            slot.take(whole).map(|array| Parameter {
                slot,
                dtype: array.dtype,
                shape: array.shape,
            })
        })
        .collect()
}

/// Nothing names what is in the buffers, so each rank's parameters are worked out from the model.
/// Megatron has many ways to deal out layers; the lengths of a chunk's buffers tell how many it has.
fn from_flat(
    optimizer: &mut Optimizer,
    flat: &Flat,
    mut whole: Views,
    args: &Args,
) -> Result<(), String> {
    let grid = Grid::of(args);
    if grid.pp > 1 && !whole.contains_key(HEAD) {
        whole.extend(
            whole
                .get(EMBEDDING)
                .cloned()
                .map(|embedding| (HEAD.into(), embedding)),
        );
    }
    let is_chained = flat.keys().any(|(number, _)| *number == 1);
    let (vpp, layers) = (
        args.count("virtual_pipeline_model_parallel_size")
            .unwrap_or(1),
        names::count_layers(&whole),
    );
    let chunks = grid
        .pp
        .checked_mul(vpp)
        .filter(|&chunks| chunks <= 1 << 16)
        .ok_or("its args have too many stages")?;
    let position = |holder| Position {
        grid,
        holder,
        dialect: Dialect::of(args),
        experts: names::count_experts(&whole),
    };
    let chunk_of = |holder, chunk: u32, own: std::ops::Range<u32>| {
        let (position, mut slots) = (position(holder), Vec::new());
        let [mut first, mut last] = position.ends(&whole)?;
        slots.extend(first.drain(..).filter(|_| chunk == 0));
        for layer in own {
            slots.append(&mut position.layer(&whole, layer, layer, &MODULES)?);
        }
        slots.extend(last.drain(..).filter(|_| chunk == chunks - 1));
        parameters(slots, &whole)
    };
    let stored_buffers = |number: u32, rank: u32| {
        Vec::from_iter(
            flat.get(&(number, rank))
                .into_iter()
                .flat_map(BTreeMap::values),
        )
    };
    let lengths = |buckets: &BTreeMap<u32, Views>| {
        Vec::from_iter(
            buckets
                .values()
                .map(|states| states.values().next().map_or(0, View::rows)),
        )
    };
    let is_own = |number: u32| {
        move |parameter: &Parameter| !is_chained || parameter.slot.is_expert == (number == 1)
    };

    let mut dealt: Vec<std::ops::Range<u32>> = Vec::new();
    let mut used = vec![0; grid.pp as usize];
    for chunk in 0..chunks {
        let (stage, first) = (chunk % grid.pp, dealt.last().map_or(0, |last| last.end));
        let stored = stored_buffers(0, stage.saturating_mul(grid.tp));
        let mut found = None;
        for end in first..=layers {
            let own = [chunk_of(Holder::default(), chunk, first..end)?];
            let buffers = flat::buffers(&own, is_own(0));
            let next = stored.get(used[stage as usize]..).unwrap_or_default();
            if !buffers.is_empty()
                && next.len() >= buffers.len()
                && buffers
                    .iter()
                    .zip(next)
                    .all(|(own, stored)| flat::fit(own, &lengths(stored)).is_some())
            {
                found = Some((end, buffers.len()));
                break;
            }
        }
        let (end, buffers) = found
            .ok_or_else(|| format!("no run of layers fills the flat buffers of stage {stage}"))?;
        used[stage as usize] += buffers;
        dealt.push(first..end);
    }

    for &(number, rank) in flat.keys() {
        let (width, owners) = if number == 1 {
            (grid.etp, grid.owners())
        } else {
            (grid.tp, 1)
        };
        let (index, owner, stage) = (rank % width, rank / width % owners, rank / width / owners);
        let holder = Holder {
            tp: index % grid.tp,
            etp: index % grid.etp,
            owner,
        };
        let own = (stage..chunks)
            .step_by(grid.pp as usize)
            .map(|chunk| chunk_of(holder, chunk, dealt[chunk as usize].clone()));
        let own = own.collect::<Result<Vec<_>, _>>()?;
        let (buffers, stored) = (
            flat::buffers(&own, is_own(number)),
            stored_buffers(number, rank),
        );
        let misfit =
            || format!("the flat buffers of model-parallel rank {rank} do not fit its parameters");
        if buffers.len() != stored.len() {
            return Err(misfit());
        }
        for (buffer, buckets) in buffers.iter().zip(stored) {
            let places = flat::fit(buffer, &lengths(buckets)).ok_or_else(misfit)?;
            let buckets = Vec::from_iter(buckets.values());
            for (parameter, (bucket, start)) in buffer.iter().zip(places) {
                for (state, vector) in buckets[bucket] {
                    optimizer.add_local(
                        state,
                        parameter,
                        &vector.slice(0, start..start + parameter.shape.elements())?,
                    )?;
                }
            }
        }
    }
    Ok(())
}
