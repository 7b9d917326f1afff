//! From a rank's shards to the arrays in which a framework keeps them.

use std::collections::BTreeMap;

use shardwright_placement::Dtype;

use crate::error::{Error, Result};

/// How a framework renames a rank's shards and joins them into arrays.
///
/// Rules apply in order, each to what the ones before it made. A pattern is a run of whole
/// dot-separated components, anywhere in a name. A rule that matches nothing in the model is an
/// error, as it is most likely misspelt.
///
/// Joining happens on each rank, after the cut, as it does in inference engines: a rank's
/// `qkv_proj` is its own query heads, then its key heads, then its value heads.
///
/// ```
/// use shardwright_weight_sync::Naming;
///
/// let engine = Naming::default()
///     .fuse(&["q_proj", "k_proj", "v_proj"], "qkv_proj", 0)
///     .fuse(&["gate_proj", "up_proj"], "gate_up_proj", 0)
///     .stack("experts.*.gate_up_proj.weight", "experts.w13_weight")
///     .stack("experts.*.down_proj.weight", "experts.w2_weight")
///     .rename("model", "language_model.model");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Naming(Vec<Rule>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Rule {
    patterns: Vec<String>,
    into: String,
    join: Join,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Join {
    None,
    Along(usize),
    Stacked,
}

/// An array on one rank, made of one shard or several.
pub(crate) struct Array {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// Each shard's tensor, and the index in the array of its first element.
    pub shards: Vec<(usize, Vec<u64>)>,
}

impl Naming {
    /// Replaces `from` with `to`. An empty `to` removes it, and an empty `from` puts `to` in front
    /// of every name.
    pub fn rename(self, from: &str, to: &str) -> Self {
        self.with(&[from], to, Join::None)
    }

    /// Joins, along `dim` and in this order, the arrays whose names differ only in `parts`. The
    /// result has `into` in their place. Scalars count as one element of dimension 0.
    pub fn fuse(self, parts: &[&str], into: &str, dim: usize) -> Self {
        self.with(parts, into, Join::Along(dim))
    }

    /// Stacks, along a new first dimension, the arrays whose names differ only in the number that
    /// the `*` of `pattern` stands for. A rank stacks those that it holds, lowest number first.
    pub fn stack(self, pattern: &str, into: &str) -> Self {
        self.with(&[pattern], into, Join::Stacked)
    }

    fn with(mut self, patterns: &[&str], into: &str, join: Join) -> Self {
        self.0.push(Rule {
            patterns: patterns.iter().map(|&pattern| pattern.into()).collect(),
            into: into.into(),
            join,
        });
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The arrays that `arrays` become, sorted by name. If they are the `whole_model`, every rule
    /// must match.
    pub(crate) fn apply(&self, mut arrays: Vec<Array>, whole_model: bool) -> Result<Vec<Array>> {
        for rule in &self.0 {
            arrays = rule.apply(arrays, whole_model)?;
        }
        arrays.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        match arrays.windows(2).find(|pair| pair[0].name == pair[1].name) {
            Some(pair) => Err(Error::tensor(
                &pair[0].name,
                "two arrays would have this name",
            )),
            None => Ok(arrays),
        }
    }
}

fn components(name: &str) -> Vec<&str> {
    name.split('.').filter(|_| !name.is_empty()).collect()
}

impl Rule {
    fn apply(&self, arrays: Vec<Array>, must_match: bool) -> Result<Vec<Array>> {
        let patterns = Vec::from_iter(self.patterns.iter().map(|pattern| components(pattern)));
        let stars = patterns.iter().flatten().filter(|&&part| part == "*");
        if stars.count() != usize::from(self.join == Join::Stacked) {
            return Err(Error::options(format!(
                "a pattern to stack has one *, and no other pattern has any, but this is {:?}",
                self.patterns
            )));
        }
        let mut result = Vec::new();
        let mut joined = BTreeMap::<String, Vec<(u64, Array)>>::new();
        for array in arrays {
            match self.new_name(&patterns, &array.name) {
                Some((name, place)) => joined.entry(name).or_default().push((place, array)),
                None => result.push(array),
            }
        }
        if must_match && joined.is_empty() {
            return Err(Error::options(format!(
                "no tensor's name has any of {:?} in it",
                self.patterns
            )));
        }
        for (name, mut parts) in joined {
            parts.sort_by_key(|&(place, _)| place);
            result.push(self.join(name, parts)?);
        }
        Ok(result)
    }

    /// The name of the array that this one becomes a part of, and its place among the parts.
    fn new_name(&self, patterns: &[Vec<&str>], name: &str) -> Option<(String, u64)> {
        let name = components(name);
        (0..).zip(patterns).find_map(|(index, pattern)| {
            (0..=name.len().checked_sub(pattern.len())?).find_map(|start| {
                let mut place = index;
                for (&wanted, &found) in pattern.iter().zip(&name[start..]) {
                    match wanted {
                        "*" => place = found.parse().ok()?,
                        _ if wanted == found => {}
                        _ => return None,
                    }
                }
                let after = &name[start + pattern.len()..];
                let renamed = [&name[..start], &components(&self.into), after].concat();
                Some((renamed.join("."), place))
            })
        })
    }

    fn join(&self, name: String, mut parts: Vec<(u64, Array)>) -> Result<Array> {
        if parts.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return Err(Error::tensor(&name, "two arrays would have this name"));
        }
        let dim = match self.join {
            Join::None => {
                return Ok(Array {
                    name,
                    ..parts.remove(0).1
                });
            }
            Join::Stacked => 0,
            Join::Along(dim) => {
                let is_there = |index: u64| parts.iter().any(|part| part.0 == index);
                if let Some((_, missing)) = (0..).zip(&self.patterns).find(|part| !is_there(part.0))
                {
                    let problem =
                        format!("its part {missing:?} is not beside {:?}", parts[0].1.name);
                    return Err(Error::tensor(&name, problem));
                }
                dim
            }
        };
        let mut parts = parts.into_iter().map(|(_, mut part)| {
            if self.join == Join::Stacked || part.shape.is_empty() {
                part.shape.insert(0, 1);
                part.shards
                    .iter_mut()
                    .for_each(|(_, start)| start.insert(0, 0));
            }
            part
        });
        let mut whole = parts.next().expect("a name comes from a part");
        if dim >= whole.shape.len() {
            let problem = format!("it has no dimension {dim} to be fused along");
            return Err(Error::tensor(&whole.name, problem));
        }
        for part in parts {
            whole.append(part, dim)?;
        }
        Ok(Array { name, ..whole })
    }
}

impl Array {
    fn append(&mut self, mut part: Self, dim: usize) -> Result<()> {
        let mut lengths = self.shape.iter().zip(&part.shape).enumerate();
        let fits = part.dtype == self.dtype
            && part.shape.len() == self.shape.len()
            && lengths.all(|(at, (ours, theirs))| at == dim || ours == theirs);
        let joined = part
            .shape
            .get(dim)
            .and_then(|len| len.checked_add(self.shape[dim]));
        let Some(joined) = joined.filter(|_| fits) else {
            let problem = format!(
                "its shard, {} {:?}, cannot be joined along dimension {dim} to {} {:?} of {:?}",
                part.dtype, part.shape, self.dtype, self.shape, self.name
            );
            return Err(Error::tensor(&part.name, problem));
        };
        for (_, start) in &mut part.shards {
            start[dim] += self.shape[dim];
        }
        self.shards.append(&mut part.shards);
        self.shape[dim] = joined;
        Ok(())
    }
}
