//! The optimizer state of Megatron's legacy form, which names no parameter.

use std::collections::HashMap;

use crate::megatron::flat::{self, Buckets, Parameter};
use crate::megatron::names::{self, LAYERS, numbered};
use crate::megatron::optimizer::{chained, inner};
use crate::megatron::{Args, Grid, OPTIMIZER_FILE};
use crate::optimizer::{MASTER, Optimizer, STEP};
use crate::pickle::Value;

pub(super) struct RankState {
    pub stage: u32,
    /// The tensors of each virtual stage, in the order of its state dict.
    pub chunks: Vec<Vec<Parameter>>,
    pub optimizer: Value,
    /// What the distributed optimizer's own file holds.
    pub flat: Value,
}

pub(super) fn unpack(ranks: &[RankState], args: &Args) -> Result<Optimizer, String> {
    let mut optimizer = Optimizer::default();
    for rank in ranks {
        let saved = chained(&rank.optimizer);
        let flat = chained(&rank.flat);
        for (number, own) in saved.iter().enumerate().filter(|(_, own)| !own.is_none()) {
            optimizer.add_settings(own);
            let wanted = |parameter: &Parameter| {
                saved.len() == 1 || parameter.slot.is_expert == (number == 1)
            };
            if !inner(own).get("state").is_none() {
                by_index(&mut optimizer, own, &rank.chunks, wanted)?;
            } else if let Some(flat) = flat.get(number).filter(|flat| !flat.is_none()) {
                let buckets = Buckets::of(args, rank.stage, Grid::of(args).pp);
                let buffers = flat::buffers(&rank.chunks, wanted);
                from_flat(&mut optimizer, flat, &buffers, buckets)?;
            }
        }
        for parameter in rank.chunks.iter().flatten() {
            let module =
                numbered(&parameter.slot.name, LAYERS).map(|(_, part)| names::module_of(part));
            let is_new = |module: &&str| !optimizer.modules.iter().any(|known| known == module);
            let new = module.filter(is_new).map(str::to_owned);
            optimizer.modules.extend(new);
        }
    }
    if optimizer.states.is_empty() {
        return Err(format!("no rank has any state, or a file {OPTIMIZER_FILE}"));
    }
    Ok(optimizer)
}

fn from_flat(
    optimizer: &mut Optimizer,
    saved: &Value,
    buffers: &[flat::Buffer<'_>],
    buckets: Buckets,
) -> Result<(), String> {
    let numbered = saved.pairs().iter().filter(|(key, _)| key.int().is_some());
    // A buffer has one type, which may be there in both of Megatron's spellings.
    let stored = Vec::from_iter(numbered.filter_map(|(_, by_type)| by_type.pairs().first()));
    if !saved.get("buckets_coalesced").is_true() || stored.len() != buffers.len() {
        return Err(format!(
            "{OPTIMIZER_FILE} does not have the {} joined buffers that its model needs",
            buffers.len()
        ));
    }
    optimizer.is_distributed = true;
    optimizer.is_from_unnamed_buffers = true;
    for ((_, vectors), buffer) in stored.into_iter().zip(buffers) {
        let (starts, len) = buckets.pack(buffer).joined();
        for (state, value) in vectors.named() {
            let Some(vector) = value.view() else { continue };
            if vector.shape[..] != [len] {
                return Err(format!(
                    "a buffer of {state} is {:?}, and its parameters take {len} elements",
                    vector.shape
                ));
            }
            for (parameter, &start) in buffer.parameters.iter().zip(&starts) {
                let own = vector.slice(0, start..start + parameter.shape.elements())?;
                optimizer.add_local(state, parameter, &own)?;
            }
        }
    }
    Ok(())
}

/// PyTorch's state dict numbers the parameters group by group, each in the model's order.
fn by_index(
    optimizer: &mut Optimizer,
    saved: &Value,
    chunks: &[Vec<Parameter>],
    wanted: impl Fn(&Parameter) -> bool,
) -> Result<(), String> {
    let states = inner(saved).get("state").pairs().iter();
    let states = states.filter_map(|(index, state)| Some((index.int()?, state)));
    let states: HashMap<_, _> = states.collect();
    for (number, group) in inner(saved).get("param_groups").items().iter().enumerate() {
        let indexes = group.get("params").items();
        let belongs = |parameter: &&Parameter| wanted(parameter) && parameter.is_in(group);
        let members = Vec::from_iter(chunks.iter().flatten().filter(belongs));
        if !indexes.is_empty() && members.len() != indexes.len() {
            return Err(format!(
                "group {number} has {} parameters where Megatron's usual groups would have {}",
                indexes.len(),
                members.len()
            ));
        }
        let masters = saved.get("fp32_from_fp16_params").at(number).items();
        let has_masters = masters.len() == indexes.len();
        for (position, (index, parameter)) in indexes.iter().zip(members).enumerate() {
            let own = index.int().and_then(|index| states.get(&index));
            let own = own.into_iter().flat_map(|state| state.named());
            let master = has_masters.then(|| (MASTER, &masters[position]));
            for (state, value) in own.chain(master).filter(|(state, _)| *state != STEP) {
                let view = value.view().filter(|view| view.shape == parameter.shape);
                let view =
                    view.ok_or_else(|| format!("{state} of {:?} is {value}", parameter.slot.name))?;
                optimizer.add_local(state, parameter, view)?;
            }
        }
    }
    Ok(())
}
