//! Giving what `optimizer.state_dict()` returns on each rank back to the model's parameters.
//!
//! It numbers what it updates, in the order of `model.parameters()`. Those are sharded tensors under FSDP2. Under
//! the first FSDP they are a rank's run of each parameter's elements with `use_orig_params`, and otherwise a rank's
//! share of each [unit](super::units)'s flat parameter.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::units;
use crate::conventions::adapter::is_adapters;
use crate::conventions::nested::unwrapped;
use crate::optimizer::{Optimizer, STEP, name_members, step_tensor};
use crate::pickle::{Sharing, Value};
use crate::view::View;

/// The buffers that are known by name, for a job on one rank whose parameters are plain tensors too.
const BUFFERS: [&str; 3] = ["e_score_correction_bias", "inv_freq", "layer_scalar"];

/// A tensor of the first rank's model file.
pub(super) struct ModelTensor {
    pub name: String,
    pub view: View,
    pub sharing: Sharing,
}

impl ModelTensor {
    pub fn elements(&self) -> u64 {
        self.view.shape.elements()
    }
}

/// One rank's optimizer.
pub(super) struct Rank {
    pub saved: Value,
    /// How it shares the model's parameters, if that is alike for all.
    pub sharing: Option<Sharing>,
}

impl Rank {
    pub fn groups(&self) -> &[Value] {
        self.saved.get("param_groups").items()
    }

    /// Which share of a flat parameter it has, and how many there are.
    fn share(&self) -> Result<(u64, u64), String> {
        match self.sharing {
            Some(Sharing::Plain) => Ok((0, 1)),
            Some(Sharing::Among { index, count }) => Ok((index, count)),
            _ => Err("it is flat, and the model is cut by more than FSDP".into()),
        }
    }
}

/// One state of one of the things that the optimizer updates, joined over the ranks.
enum State {
    /// A count that holds for all its elements, with each rank's copy.
    Scalar(View),
    /// It has its parameter's shape.
    Whole(View),
    /// Its elements in a row, with this many shares.
    Flat(View, u64),
}

/// The states of each thing by its number, and then by their names.
type States<'a> = BTreeMap<usize, BTreeMap<&'a str, State>>;
/// The parameters that each numbered thing is made of, if it has a state.
type Owners<'a> = BTreeMap<usize, Vec<&'a ModelTensor>>;

pub(super) fn unpack(model: &[ModelTensor], ranks: &[Rank]) -> Result<Optimizer, String> {
    let groups = ranks[0].groups();
    let count = groups
        .iter()
        .map(|group| group.get("params").items().len())
        .sum();
    let states = joined_states(ranks, count)?;
    let (parameters, owners) = match named_parameters(model, groups, count) {
        Some(named) => {
            let owners = one_each(&named, &states)?;
            (named, owners)
        }
        None if groups.len() > 1 => {
            let groups = groups.len();
            return Err(format!(
                "it has {groups} groups, and does not name their parameters"
            ));
        }
        None => unnamed_parameters(model, count, &states)?,
    };

    let mut optimizer = Optimizer::default();
    for (number, own) in &owners {
        for (&name, state) in &states[number] {
            let mut at = 0;
            for parameter in own {
                let end = at + parameter.elements();
                let view = match state {
                    State::Scalar(view) | State::Whole(view) => view.clone(),
                    State::Flat(flat, _) => {
                        flat.slice(0, at..end)?.reshaped(&parameter.view.shape)?
                    }
                };
                if name == STEP {
                    optimizer.step = view.clone().into();
                }
                optimizer.add(name, parameter.name.clone(), view)?;
                at = end;
            }
        }
    }
    let mut members = parameters.iter().map(|parameter| &parameter.name);
    for mut group in groups.iter().cloned() {
        let own = match groups {
            [_] => parameters.len(),
            _ => group.get("params").items().len(),
        };
        name_members(&mut group, members.by_ref().take(own));
        if !group.get("param_names").is_none() {
            group.set("param_names", group.get("params").clone());
        }
        optimizer.groups.push(group);
    }
    Ok(optimizer)
}

fn joined_states(ranks: &[Rank], count: usize) -> Result<States<'_>, String> {
    let numbers = ranks[0]
        .groups()
        .iter()
        .flat_map(|group| group.get("params").items());
    if !numbers.map(Value::count).eq((0..count as u64).map(Some)) {
        return Err("its groups do not number their parameters from 0".into());
    }
    let mut parts = BTreeMap::<(usize, &str), Vec<(&Rank, &Value)>>::new();
    for rank in ranks {
        let is_known = |key: &Value| matches!(key.text(), Some("state" | "param_groups"));
        if let Some((key, _)) = rank.saved.pairs().iter().find(|(key, _)| !is_known(key)) {
            return Err(format!("it has {key} besides state and param_groups"));
        }
        if !rank.saved.get("state").is_dict() {
            return Err("it is not the state dict of one of PyTorch's optimizers".into());
        }
        for (key, states) in rank.saved.get("state").pairs() {
            let number = key
                .count()
                .filter(|&number| number < count as u64 && states.is_dict());
            let number = number.ok_or_else(|| format!("there is no parameter {key}"))?;
            for (name, value) in states.pairs().iter().filter(|(_, value)| !value.is_none()) {
                let name = name
                    .text()
                    .ok_or_else(|| format!("a state is called {name}"))?;
                parts
                    .entry((number as usize, name))
                    .or_default()
                    .push((rank, value));
            }
        }
    }
    let mut states = States::new();
    for ((number, name), parts) in parts {
        let fault = |problem| format!("{name} of parameter {number}: {problem}");
        let state = join(name, &parts).map_err(fault)?;
        states.entry(number).or_default().insert(name, state);
    }
    Ok(states)
}

fn join(name: &str, parts: &[(&Rank, &Value)]) -> Result<State, String> {
    let (rank, value) = parts[0];
    // Some optimizers count their steps in a plain number.
    if let Some(steps) = value.number().filter(|_| name == STEP) {
        return match parts
            .iter()
            .find(|(_, other)| other.number() != Some(steps))
        {
            Some((_, other)) => Err(format!("it is {value} on one rank and {other} on another")),
            None => Ok(State::Scalar(step_tensor(steps))),
        };
    }
    let view_of = |value: &Value| {
        value
            .view()
            .cloned()
            .ok_or_else(|| format!("it is {value}"))
    };
    let mut whole = view_of(value)?;
    let is_scalar = whole.shape.is_empty() || name == STEP;
    let is_flat = value.sharing() == Sharing::Plain && whole.shape.len() == 1 && !is_scalar;
    if !is_flat {
        for (_, value) in &parts[1..] {
            whole.merge(view_of(value)?)?;
        }
        return Ok(match is_scalar {
            true => State::Scalar(whole),
            false => State::Whole(whole),
        });
    }
    // Under HSDP several ranks have each share.
    let mut shares = BTreeMap::<u64, View>::new();
    for (rank, value) in parts {
        let (index, _) = rank.share()?;
        let view = view_of(value)?;
        match shares.get_mut(&index) {
            Some(known) => known.merge(view)?,
            None => drop(shares.insert(index, view)),
        }
    }
    let flat = View::concat(&Vec::from_iter(shares.into_values()))?;
    Ok(State::Flat(flat, rank.share()?.1))
}

/// An optimizer that was given `named_parameters()` keeps the names.
fn named_parameters<'a>(
    model: &'a [ModelTensor],
    groups: &[Value],
    count: usize,
) -> Option<Vec<&'a ModelTensor>> {
    let by_name: HashMap<_, _> = model.iter().map(|one| (one.name.clone(), one)).collect();
    let find = |name: &Value| by_name.get(&unwrapped(name.text()?)).copied();
    let names = groups
        .iter()
        .flat_map(|group| group.get("param_names").items());
    let named: Vec<_> = names.map(find).collect::<Option<_>>()?;
    (named.len() == count).then_some(named)
}

/// If the optimizer updates each of these parameters by itself.
fn one_each<'a>(parameters: &[&'a ModelTensor], states: &States<'_>) -> Result<Owners<'a>, String> {
    let mut owners = Owners::new();
    for (&number, own) in states {
        let parameter = parameters[number];
        for (name, state) in own {
            let shape = match state {
                State::Whole(view) if view.shape != parameter.view.shape => view.shape,
                State::Flat(view, _) if view.rows() != parameter.elements() => view.shape,
                _ => continue,
            };
            return Err(format!("{name} of {:?} is {shape:?}", parameter.name));
        }
        owners.insert(number, vec![parameter]);
    }
    Ok(owners)
}

/// The lists that `model.parameters()` may have given. The state dict also has buffers, which are the tensors that
/// FSDP leaves plain, and the second name of a tied weight.
fn possible_parameters(model: &[ModelTensor]) -> Vec<Vec<&ModelTensor>> {
    let is_sharded = |tensor: &ModelTensor| tensor.sharing != Sharing::Plain;
    let any_is_sharded = model.iter().any(is_sharded);
    let mut stored = HashSet::new();
    let mut all = Vec::from_iter(model);
    all.retain(|tensor| match any_is_sharded {
        true => is_sharded(tensor),
        false => !BUFFERS.iter().any(|buffer| tensor.name.ends_with(buffer)),
    });
    // A tied weight lies in one place, unless saving it made a copy for each name.
    all.retain(|tensor| {
        let piece = tensor.view.pieces.first();
        piece.is_none_or(|piece| stored.insert((piece.offset, piece.dims.clone())))
    });
    let mut lists = vec![all.clone()];
    let is_head = |tensor: &&ModelTensor| tensor.name.ends_with("lm_head.weight");
    if let Some(head) = all.iter().position(is_head)
        && all[..head]
            .iter()
            .any(|other| other.view.shape == all[head].view.shape)
    {
        all.remove(head);
        lists.push(all);
    }
    lists
}

/// The one list of parameters that the states fit, and which of them each state belongs to.
fn unnamed_parameters<'a>(
    model: &'a [ModelTensor],
    count: usize,
    states: &States<'_>,
) -> Result<(Vec<&'a ModelTensor>, Owners<'a>), String> {
    let mut lists = possible_parameters(model);
    let mut problem = format!(
        "it has {count} parameters, and the model {}",
        lists[0].len()
    );
    // Beside an adapter the model is frozen, and the optimizer may not have been given it.
    let mut adapter = lists[0].clone();
    adapter.retain(|tensor| is_adapters(&tensor.name));
    lists.extend((!adapter.is_empty()).then(|| adapter.clone()));
    for list in lists.iter().filter(|list| list.len() == count) {
        match one_each(list, states) {
            Ok(owners) => return Ok((list.clone(), owners)),
            Err(misfit) => problem = misfit,
        }
    }
    // verl may save the adapter alone, and wraps each of its matrices by itself.
    if !adapter.is_empty() && adapter.len() == states.len() {
        let mut owners = Owners::new();
        for ((&number, own), &parameter) in states.iter().zip(&adapter) {
            let fits = |state: &State| match state {
                State::Scalar(_) => true,
                State::Whole(view) => view.shape == parameter.view.shape,
                State::Flat(view, shares) => {
                    view.rows() == parameter.elements()
                        || units::fills(parameter.elements(), view.rows(), *shares)
                }
            };
            owners.extend(own.values().all(fits).then(|| (number, vec![parameter])));
        }
        if owners.len() == states.len() {
            return Ok((adapter, owners));
        }
    }
    let Some((lengths, shares)) = flat_lengths(count, states) else {
        return Err(problem);
    };
    let (list, units) = units::find(&lists, &lengths, shares)?;
    let members = |number: &usize| Vec::from_iter(units[*number].iter().map(|&at| list[at]));
    let owners = states
        .keys()
        .map(|number| (*number, members(number)))
        .collect();
    Ok((list.to_vec(), owners))
}

/// If all states are flat: the length of each flat parameter that has one, and the number of its shares.
fn flat_lengths(count: usize, states: &States<'_>) -> Option<(Vec<Option<u64>>, u64)> {
    let mut lengths = vec![None; count];
    let mut all_shares = None;
    for (&number, own) in states {
        for state in own.values() {
            match state {
                State::Scalar(_) => {}
                State::Whole(_) => return None,
                State::Flat(view, shares) => {
                    let is_alike = *lengths[number].get_or_insert(view.rows()) == view.rows()
                        && all_shares.get_or_insert(*shares) == shares;
                    is_alike.then_some(())?;
                }
            }
        }
        lengths[number]?;
    }
    Some((lengths, all_shares?))
}
