//! Comparing the values that are not tensors.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::megatron::{COMMON_ENTRY, LAYOUT_ARGUMENTS, RNG_ENTRIES};
use crate::pickle::Value;
use crate::state_dict::Entry;
use crate::torch::state_file;
use crate::view::View;
use crate::{Checkpoint, EntryDifference, EntryKind};

/// Within one entry, more than these say nothing new.
const MAX_PER_ENTRY: usize = 32;

struct Comparer<'a> {
    sides: [&'a Checkpoint; 2],
    is_megatrons_top: bool,
    found: Vec<EntryDifference>,
}

/// An entry's archive. Equal ones need not be parsed.
fn unread(side: &Checkpoint, name: &str) -> Option<View> {
    match *side.state.entries.get(name)? {
        Entry::Stored { file, offset, len } => Some(state_file::bytes(file, offset, len)),
        Entry::Parsed(_) => None,
    }
}

pub(super) fn compare(first: &Checkpoint, second: &Checkpoint) -> Result<Vec<EntryDifference>> {
    let mut differences = Vec::new();
    for name in BTreeSet::from_iter(first.entries().chain(second.entries())) {
        if let [Some(ours), Some(theirs)] = [first, second].map(|side| unread(side, name))
            && first.same_bits(name, &ours, second, &theirs)?
        {
            continue;
        }
        let values = [first.entry(name)?, second.entry(name)?];
        // Megatron has these for each rank or module, so which there are depends on the layout.
        if values.iter().any(Option::is_none)
            && (name.starts_with(RNG_ENTRIES) || name.contains("._extra_state/"))
        {
            continue;
        }
        let mut comparer = Comparer {
            sides: [first, second],
            is_megatrons_top: name == COMMON_ENTRY,
            found: Vec::new(),
        };
        comparer.compare(name, values.each_ref().map(Option::as_ref))?;
        differences.append(&mut comparer.found);
    }
    Ok(differences)
}

impl Comparer<'_> {
    fn compare(&mut self, name: &str, values: [Option<&Value>; 2]) -> Result<()> {
        if self.found.len() == MAX_PER_ENTRY {
            return Ok(());
        }
        let is_same = match values {
            [Some(Value::Tensor(a)), Some(Value::Tensor(b))] => {
                self.sides[0].same_bits(name, &a.parts[0], self.sides[1], &b.parts[0])?
            }
            [Some(a @ Value::Node(_)), Some(b @ Value::Node(_))] => {
                self.compare_parts(name, a, b)?
            }
            [Some(Value::Float(a)), Some(Value::Float(b))] => a.to_bits() == b.to_bits(),
            [Some(Value::Text(a)), Some(Value::Text(b))] => a == b,
            [
                Some(Value::Bytes(a) | Value::LongInt(a)),
                Some(Value::Bytes(b) | Value::LongInt(b)),
            ] => a == b,
            [Some(a), Some(b)] => a.to_string() == b.to_string(),
            _ => false,
        };
        if !is_same {
            let [first, second] = values.map(|value| value.map(Value::to_string));
            self.found.push(EntryDifference {
                kind: EntryKind::Entry,
                name: name.into(),
                first,
                second,
            });
        }
        Ok(())
    }

    /// Returns whether the two are of one kind, and then compares what they hold.
    fn compare_parts(&mut self, name: &str, a: &Value, b: &Value) -> Result<bool> {
        let is_same_kind = a.form() == b.form()
            && a.name().or(a.class()) == b.name().or(b.class())
            && a.items().len() == b.items().len()
            && a.arguments().len() == b.arguments().len();
        let are_dicts = a.is_dict() && b.is_dict();
        if !are_dicts && !is_same_kind {
            return Ok(false);
        }
        for (index, (a, b)) in a.items().iter().zip(b.items()).enumerate() {
            let name = if name == COMMON_ENTRY {
                "common_state".into()
            } else {
                format!("{name}.{index}")
            };
            self.compare(&name, [Some(a), Some(b)])?;
        }
        for (a, b) in a
            .arguments()
            .iter()
            .zip(b.arguments())
            .filter(|_| !are_dicts)
        {
            self.compare(name, [Some(a), Some(b)])?;
        }
        let mut keyed = BTreeMap::<String, [Vec<&(Value, Value)>; 2]>::new();
        for (side, dict) in [a, b].into_iter().enumerate() {
            for pair @ (key, _) in dict.pairs() {
                let key = key.text().map_or_else(|| key.to_string(), str::to_owned);
                keyed.entry(key).or_default()[side].push(pair);
            }
        }
        keyed.retain(|key, _| !(self.is_megatrons_top && LAYOUT_ARGUMENTS.contains(&key.as_str())));
        // Several keys may print alike, as 1 and "1" do, so the keys themselves are compared too.
        for (key, [ours, theirs]) in keyed {
            let name = format!("{name}.{key}");
            for index in 0..ours.len().max(theirs.len()) {
                let pairs = [ours.get(index), theirs.get(index)];
                if let [Some((a, _)), Some((b, _))] = pairs {
                    self.compare(&name, [Some(a), Some(b)])?;
                }
                self.compare(&name, pairs.map(|pair| pair.map(|pair| &pair.1)))?;
            }
        }
        if !are_dicts {
            self.compare(name, [Some(a.state()), Some(b.state())])?;
        }
        Ok(true)
    }
}
