//! ZeRO's partitions: each data-parallel rank has a slice of flat f32 vectors, and a model file lists what is in them.

use std::collections::{BTreeSet, HashMap, HashSet};

use shardwright_reshard_math::Dims;

use super::experts::{Experts, Stack};
use crate::optimizer::{Optimizer, STEP, name_members};
use crate::pickle::Value;
use crate::rows::concat;
use crate::view::{self, View, Views};

const STAGE_3_WEIGHTS: &str = "fp32_flat_groups";
const WEIGHTS: &str = "single_partition_of_fp32_groups";

/// The keys of a rank's state that are read here, or that only say how it is cut.
pub(super) const PARTITION_KEYS: [&str; 11] = [
    STAGE_3_WEIGHTS,
    WEIGHTS,
    "base_optimizer_state",
    "optimizer_state_dict",
    "partition_count",
    "param_alignment_paddings",
    "group_paddings",
    "param_slice_mappings",
    "universal_checkpoint_info",
    "zero_stage",
    "ds_version",
];

pub(super) type Parameters = Vec<(String, Dims)>;

/// The parameters of one flat vector, and the ranks that share it.
pub(super) struct Vector {
    /// Its place among a rank's vectors.
    pub number: usize,
    pub parameters: Parameters,
    /// Those that are some of the experts of a stack.
    pub stacks: HashMap<String, Stack>,
    pub ranks: Vec<usize>,
}

/// The optimizer of one model-parallel rank.
pub(super) struct Zero {
    vectors: Vec<Vector>,
    /// How many of them each rank has a slice of.
    count: usize,
    /// Each rank's `optimizer_state_dict`.
    pub ranks: Vec<Value>,
    /// In stage 3 every parameter is spread over all ranks. Before, a group's vector is cut as a whole.
    pub is_stage_3: bool,
}

pub(super) fn parameters(shapes: &Value) -> Result<Parameters, String> {
    let parameter = |(name, shape): &(Value, Value)| match name.text().zip(shape.counts()) {
        Some((name, shape)) => Ok((name.to_owned(), view::shape(&shape)?)),
        None => Err(format!("parameter {name} has no shape")),
    };
    shapes.pairs().iter().map(parameter).collect()
}

/// The elements of some tensors, one after another.
pub(super) fn join<'a>(tensors: impl IntoIterator<Item = &'a Value>) -> Result<View, String> {
    concat(tensors.into_iter().map(|tensor| match tensor.view() {
        Some(view) => view.reshaped(&[view.shape.elements()]),
        None => Err(format!("a partition is {tensor}, and not a tensor")),
    }))
}

/// The parameter that starts at an element of a vector.
pub(super) fn front(flat: &View, at: u64, shape: &Dims) -> Result<View, String> {
    flat.slice(0, at..at.saturating_add(shape.elements()))?
        .reshaped(shape)
}

/// The state dict of the optimizer that ZeRO wraps.
fn inner(rank: &Value) -> &Value {
    match rank.get("base_optimizer_state") {
        Value::None => rank.get("optimizer_state_dict"),
        state => state,
    }
}

/// Every count of steps in a rank's state.
pub(super) fn steps(rank: &Value) -> impl Iterator<Item = &Value> {
    let states = inner(rank).get("state").pairs().iter();
    let steps = states.map(|(_, state)| state.get(STEP));
    steps.filter(|steps| !steps.is_none())
}

fn left_over(used: u64, len: u64) -> String {
    format!("its parameters take {used} elements, and its partitions hold {len}")
}

fn add(found: &mut Views, name: &str, view: Result<View, String>) -> Result<(), String> {
    let fault = |problem| format!("its partitions do not hold tensor {name:?}: {problem}");
    match found.insert(name.into(), view.map_err(fault)?) {
        Some(_) => Err(format!("it lists tensor {name:?} twice")),
        None => Ok(()),
    }
}

impl Zero {
    pub fn new(model: &Value, ranks: Vec<Value>, experts: &Experts) -> Result<Self, String> {
        let listed = model.get("param_shapes").items();
        let counts = ranks[0].get("partition_count");
        let mut vectors = Vec::new();
        for (number, shapes) in listed.iter().enumerate() {
            let vector = Vector {
                number,
                parameters: parameters(shapes)?,
                stacks: HashMap::new(),
                ranks: Vec::from_iter(0..ranks.len()),
            };
            let sharers = counts.at(number).count().unwrap_or(ranks.len() as u64);
            vectors.extend(experts.vectors(vector, sharers, model)?);
        }
        Ok(Self {
            vectors,
            count: listed.len(),
            is_stage_3: !ranks[0].get(STAGE_3_WEIGHTS).is_none(),
            ranks,
        })
    }

    pub fn trained_weights(&self) -> Result<Views, String> {
        let key = if self.is_stage_3 {
            STAGE_3_WEIGHTS
        } else {
            WEIGHTS
        };
        self.unflatten(|rank| rank.get(key).items().iter().collect())
    }

    /// Cuts every parameter out of the slices that `slices` finds in a rank's state.
    fn unflatten(&self, slices: impl Fn(&Value) -> Vec<&Value>) -> Result<Views, String> {
        let slices = Vec::from_iter(self.ranks.iter().map(slices));
        if self.is_stage_3 {
            return self.unflatten_stage_3(slices);
        }
        let groups = self.count;
        if slices.iter().any(|own| own.len() != groups) {
            return Err(format!(
                "it lists {groups} groups of parameters, and a rank has another number of partitions"
            ));
        }
        let mut found = Views::new();
        for vector in self
            .vectors
            .iter()
            .filter(|vector| !vector.parameters.is_empty())
        {
            let flat = join(vector.ranks.iter().map(|&rank| slices[rank][vector.number]))?;
            let paddings = self.ranks[0]
                .get("param_alignment_paddings")
                .at(vector.number);
            let mut at = 0u64;
            for (index, (name, shape)) in vector.parameters.iter().enumerate() {
                let own = front(&flat, at, shape);
                match vector.stacks.get(name) {
                    Some(stack) => {
                        let known = found.remove(name);
                        let whole = own
                            .and_then(|own| stack.placed(&own))
                            .and_then(|mut whole| {
                                known
                                    .map_or(Ok(()), |known| whole.merge(known))
                                    .map(|()| whole)
                            });
                        add(&mut found, name, whole)?;
                    }
                    None => add(&mut found, name, own)?,
                }
                let padding = paddings.at(index).count().unwrap_or(0);
                at = (at + shape.elements()).saturating_add(padding);
            }
            // The vector is padded so that each rank has an even number of elements.
            let multiple = 2 * vector.ranks.len() as u64;
            if at.div_ceil(multiple) != flat.rows().div_ceil(multiple) {
                return Err(left_over(at, flat.rows()));
            }
        }
        Ok(found)
    }

    fn unflatten_stage_3(&self, slices: Vec<Vec<&Value>>) -> Result<Views, String> {
        let flats: Vec<_> = slices.into_iter().map(join).collect::<Result<_, _>>()?;
        let mut found = Views::new();
        let mut at = 0u64;
        for (name, shape) in self.vectors.iter().flat_map(|vector| &vector.parameters) {
            let end = at.saturating_add(shape.elements().div_ceil(flats.len() as u64));
            let shares = concat(flats.iter().map(|flat| flat.slice(0, at..end)));
            add(
                &mut found,
                name,
                shares.and_then(|shares| front(&shares, 0, shape)),
            )?;
            at = end;
        }
        match flats.iter().find(|flat| flat.rows() != at) {
            Some(flat) => Err(left_over(at, flat.rows())),
            None => Ok(found),
        }
    }

    pub fn optimizer(&self) -> Result<Optimizer, String> {
        let first = inner(&self.ranks[0]);
        let is_known = |key: &Value| matches!(key.text(), Some("state" | "param_groups"));
        if first.pairs().len() != 2 || !first.pairs().iter().all(|(key, _)| is_known(key)) {
            return Err(
                "it is not a state dict of state and param_groups, as after elastic_checkpoint"
                    .into(),
            );
        }
        let mut optimizer = Optimizer {
            step: steps(&self.ranks[0]).next().cloned().unwrap_or_default(),
            ..Optimizer::default()
        };
        let all = self
            .ranks
            .iter()
            .flat_map(|rank| inner(rank).get("state").pairs());
        let held = all.flat_map(|(_, states)| states.named());
        let held = held.filter(|(name, value)| *name != STEP && !value.is_none());
        for state in BTreeSet::from_iter(held.map(|(name, _)| name)) {
            let views = self.unflatten(|rank| {
                let mut vectors = Vec::from_iter(inner(rank).get("state").pairs());
                vectors.sort_by_key(|(number, _)| number.count());
                vectors
                    .iter()
                    .map(|(_, vector)| vector.get(state))
                    .collect()
            })?;
            optimizer.states.insert(state.into(), views);
        }
        // Stage 3 cuts a large group into several vectors, and lists those as its members.
        let mut numbers = 0..0;
        for group in first.get("param_groups").items() {
            let vectors = if self.is_stage_3 {
                group.get("params").items().len()
            } else {
                1
            };
            numbers = numbers.end..numbers.end + vectors;
            if optimizer.step.is_none() {
                optimizer.step = group.get(STEP).clone();
            }
            let place = |number| {
                self.vectors
                    .partition_point(|vector| vector.number < number)
            };
            let own = &self.vectors[place(numbers.start)..place(numbers.end)];
            let mut listed = HashSet::new();
            let members = own.iter().flat_map(|vector| &vector.parameters);
            let members = members.filter(|(name, _)| listed.insert(name));
            let mut group = group.clone();
            name_members(&mut group, members.map(|(name, _)| name));
            optimizer.groups.push(group);
        }
        if numbers.end != self.count {
            return Err(format!(
                "its groups have {} vectors, and the model file lists {}",
                numbers.end, self.count
            ));
        }
        Ok(optimizer)
    }
}
