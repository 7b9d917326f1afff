//! Working out which modules the first FSDP wrapped, from the lengths of their flat parameters.
//!
//! A unit is a wrapped module. Its flat parameter has, in the model's order, the parameters below it that no inner
//! unit has, padded so that the ranks have equal shares. Units are numbered outermost first. No file names them, so
//! every outcome of verl's policies is tried, and exactly one must fit.

use std::collections::HashMap;
use std::ops::Range;

use super::optimizer::ModelTensor;

/// How many modules and parameters a search may look at. That is hundreds of times what the largest models need.
const MAX_VISITS: usize = 20_000_000;

/// The positions of each unit's parameters in the model's list.
type Units = Vec<Vec<usize>>;

/// Whether so many elements, once padded, make a flat parameter of this length.
pub(super) fn fills(elements: u64, length: u64, shares: u64) -> bool {
    elements > 0 && elements.checked_next_multiple_of(shares) == Some(length)
}

/// The list of parameters and its units that give these `lengths`. A unit that was never updated has no length.
pub(super) fn find<'a, 'b>(
    lists: &'a [Vec<&'b ModelTensor>],
    lengths: &[Option<u64>],
    shares: u64,
) -> Result<(&'a [&'b ModelTensor], Units), String> {
    let mut found: Option<(&[&ModelTensor], Units)> = None;
    for list in lists {
        let mut search = Search::new(list, lengths, shares)?;
        search.by_class(true)?;
        search.by_class(false)?;
        search.by_size()?;
        for units in search.fitting {
            let (known_list, known) = found.get_or_insert_with(|| (list, units.clone()));
            let is_same = |unit: usize| {
                let ours = units[unit].iter().map(|&at| &list[at].name);
                ours.eq(known[unit].iter().map(|&at| &known_list[at].name))
            };
            if !(0..lengths.len()).all(|unit| lengths[unit].is_none() || is_same(unit)) {
                return Err(
                    "its flat parameters fit more than one way to wrap the model in FSDP".into(),
                );
            }
        }
    }
    let count = lengths.len();
    found.ok_or_else(|| {
        format!("its {count} flat parameters fit no wrapping of the model by class or by size")
    })
}

struct Module {
    /// Equal for modules whose paths differ only in their numbers, and which are taken to be of one class.
    class: usize,
    parameters: Range<usize>,
    /// The first module that comes after those within it.
    next: usize,
    /// Whether its parts are numbered. FSDP never wraps a `ModuleList`.
    is_list: bool,
}

struct Search<'a> {
    /// Outermost first, without the model itself.
    modules: Vec<Module>,
    /// The elements before each parameter, and then those of all.
    before: Vec<u64>,
    lengths: &'a [Option<u64>],
    shares: u64,
    visits: usize,
    fitting: Vec<Units>,
}

impl<'a> Search<'a> {
    fn new(list: &[&ModelTensor], lengths: &'a [Option<u64>], shares: u64) -> Result<Self, String> {
        let mut search = Self {
            modules: Vec::new(),
            before: vec![0],
            lengths,
            shares,
            visits: 0,
            fitting: Vec::new(),
        };
        let mut classes = HashMap::new();
        // The modules around the last parameter, each with the last word of its path.
        let mut open: Vec<(&str, usize)> = Vec::new();
        for (at, parameter) in list.iter().enumerate() {
            let total = search.before[at].checked_add(parameter.elements());
            search.before.push(total.ok_or("the model is too large")?);
            let words = Vec::from_iter(parameter.name.split('.'));
            let path = &words[..words.len() - 1];
            search.visit(words.len())?;
            let pairs = open.iter().zip(path);
            open.truncate(pairs.take_while(|((own, _), word)| own == *word).count());
            for &word in &path[open.len()..] {
                let is_number = word.parse::<u32>().is_ok();
                let parent = open.last().map(|&(_, parent)| &mut search.modules[parent]);
                let parent = parent.map(|parent| {
                    parent.is_list |= is_number;
                    parent.class
                });
                let unused = classes.len();
                let class = classes.entry((parent, if is_number { "*" } else { word }));
                open.push((word, search.modules.len()));
                search.modules.push(Module {
                    class: *class.or_insert(unused),
                    parameters: at..at,
                    next: 0,
                    is_list: false,
                });
            }
            for &(_, module) in &open {
                search.modules[module].parameters.end = at + 1;
                search.modules[module].next = search.modules.len();
            }
        }
        Ok(search)
    }

    fn visit(&mut self, count: usize) -> Result<(), String> {
        self.visits += count;
        match self.visits {
            ..=MAX_VISITS => Ok(()),
            _ => {
                Err("there are too many ways to wrap the model in FSDP to tell which it was".into())
            }
        }
    }

    fn elements(&self, parameters: &Range<usize>) -> u64 {
        self.before[parameters.end] - self.before[parameters.start]
    }

    fn fits(&self, unit: usize, elements: u64) -> bool {
        let fits =
            |length: &Option<u64>| length.is_none_or(|length| fills(elements, length, self.shares));
        self.lengths.get(unit).is_some_and(fits)
    }

    /// Keeps the units of these modules and of the model around them, if they fit. `wrapped` is in order.
    fn offer(&mut self, wrapped: &[usize]) -> Result<(), String> {
        let mut owners = vec![0; self.before.len() - 1];
        self.visit(owners.len())?;
        for (unit, &module) in (1..).zip(wrapped) {
            let parameters = self.modules[module].parameters.clone();
            self.visit(parameters.len())?;
            owners[parameters].fill(unit);
        }
        let mut units = vec![Vec::new(); wrapped.len() + 1];
        for (at, unit) in owners.into_iter().enumerate() {
            units[unit].push(at);
        }
        units.retain(|unit| !unit.is_empty());
        let elements = |unit: &[usize]| unit.iter().map(|&at| self.elements(&(at..at + 1))).sum();
        let mut numbered = units.iter().enumerate();
        if units.len() == self.lengths.len()
            && numbered.all(|(number, unit)| self.fits(number, elements(unit)))
        {
            self.fitting.push(units);
        }
        Ok(())
    }

    /// Tries every choice of classes to wrap, none within another. `has_root` is whether any parameter is left over.
    fn by_class(&mut self, has_root: bool) -> Result<(), String> {
        // Each choice says, for the classes in the order in which they first might be wrapped, whether they are.
        let mut choices: Vec<Vec<bool>> = vec![Vec::new()];
        'choices: while let Some(mut choice) = choices.pop() {
            let mut decided = HashMap::new();
            let mut wrapped = Vec::new();
            let mut asked = 0;
            let mut at = 0;
            while at < self.modules.len() {
                self.visit(1)?;
                let module = &self.modules[at];
                let unit = usize::from(has_root) + wrapped.len();
                let fits = !module.is_list && self.fits(unit, self.elements(&module.parameters));
                let is_wrapped = *decided.entry(module.class).or_insert_with(|| {
                    if fits && asked == choice.len() {
                        choices.push([&choice[..], &[false]].concat());
                        choice.push(true);
                    }
                    asked += usize::from(fits);
                    fits && choice[asked - 1]
                });
                if is_wrapped && !fits {
                    continue 'choices;
                }
                wrapped.extend(is_wrapped.then_some(at));
                at = if is_wrapped { module.next } else { at + 1 };
                self.visit(if fits { choice.len() } else { 0 })?;
            }
            self.offer(&wrapped)?;
        }
        Ok(())
    }

    /// Tries every `min_num_params`: a module is wrapped if that many of its elements are in no inner unit.
    fn by_size(&mut self) -> Result<(), String> {
        let mut least = 1;
        loop {
            self.visit(self.modules.len())?;
            let mut wrapped = Vec::new();
            let mut smallest = None::<u64>;
            // The elements in the units from each module on.
            let mut taken = vec![0; self.modules.len() + 1];
            for (at, module) in self.modules.iter().enumerate().rev() {
                let own = self.elements(&module.parameters) - (taken[at + 1] - taken[module.next]);
                taken[at] = taken[at + 1];
                if own >= least && !module.is_list {
                    taken[at] += own;
                    wrapped.push(at);
                    smallest = Some(smallest.map_or(own, |known| known.min(own)));
                }
            }
            wrapped.reverse();
            self.offer(&wrapped)?;
            match smallest.and_then(|smallest| smallest.checked_add(1)) {
                Some(next) => least = next,
                None => return Ok(()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;
    use crate::pickle::Sharing;
    use crate::view::{self, View};

    fn parameter(name: &str, elements: u64) -> ModelTensor {
        ModelTensor {
            name: name.into(),
            view: View::constant(Dtype::F32, view::shape(&[elements]).unwrap(), 0),
            sharing: Sharing::Plain,
        }
    }

    fn units(model: &[ModelTensor], lengths: &[Option<u64>], shares: u64) -> Result<Units, String> {
        find(&[Vec::from_iter(model)], lengths, shares).map(|(_, units)| units)
    }

    #[test]
    fn lengths_that_fit_two_wrappings_or_none_are_refused() {
        let model = [parameter("embed.weight", 6), parameter("head.weight", 6)];
        assert_eq!(units(&model, &[Some(12)], 2).unwrap(), [[0, 1]]);
        assert!(
            units(&model, &[Some(6); 2], 2)
                .unwrap_err()
                .contains("more than one way")
        );
        assert!(
            units(&model, &[Some(14)], 2)
                .unwrap_err()
                .contains("fit no wrapping")
        );
    }

    #[test]
    fn a_large_model_with_a_tower_that_was_never_updated_is_told() {
        let mut model = vec![parameter("visual.patch.proj.weight", 1 << 20)];
        for block in 0..32 {
            for part in [
                "norm1",
                "norm2",
                "attn.qkv",
                "attn.proj",
                "mlp.gate",
                "mlp.up",
                "mlp.down",
            ] {
                model.push(parameter(
                    &format!("visual.blocks.{block}.{part}.weight"),
                    1 << 21,
                ));
            }
        }
        model.push(parameter("model.embed_tokens.weight", 1 << 29));
        let first_layer = model.len();
        for layer in 0..94 {
            model.push(parameter(
                &format!("model.layers.{layer}.norm.weight"),
                4100,
            ));
            for expert in 0..128 {
                for part in ["gate", "up", "down"] {
                    model.push(parameter(
                        &format!("model.layers.{layer}.mlp.experts.{expert}.{part}.weight"),
                        1 << 22,
                    ));
                }
            }
        }
        let mut lengths = vec![Some((1 << 20) + (1 << 29))];
        lengths.extend([None; 32]);
        lengths.extend([Some((384 << 22) + 5120); 94]);
        let found = units(&model, &lengths, 1024).unwrap();
        assert_eq!(found[0], [0, first_layer - 1]);
        assert_eq!(found[33], Vec::from_iter(first_layer..first_layer + 385));
    }
}
