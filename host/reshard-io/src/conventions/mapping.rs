//! A convention as a table between its modules and Hugging Face's, which serves both directions.

use std::collections::BTreeMap;

use shardwright_cost_model::Architecture;

use super::hugging_face;
use crate::megatron::names::numbered;
use crate::view::{Mismatch, View, Views};

/// How the rows of Hugging Face's modules make up one of the trainer's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fused {
    /// One below another, all of one height.
    Rows,
    /// Along a new first dimension.
    Stacked,
    /// For each key-value head: its query heads, the key and the value.
    Groups,
    /// The same, with each rotated pair of a query or key side by side, where Hugging Face has all
    /// the first halves and then all the second.
    GroupsOfPairs,
}

/// The trainer's module or tensor, and Hugging Face's. `{}` stands for an expert's number.
pub(super) type Rule = (&'static str, &'static [&'static str], Fused);

pub(super) struct Mapping<'a> {
    /// What comes before a layer's number.
    pub layers: &'static str,
    pub outside_layers: &'a [Rule],
    pub in_layers: &'a [Rule],
    pub model: &'a Architecture,
}

/// A name as what comes before its module, the module with `{}` for its expert, and that number.
struct Parsed<'a> {
    layer: Option<u32>,
    expert: u32,
    part: std::borrow::Cow<'a, str>,
}

fn parse<'a>(name: &'a str, layers: &str) -> Parsed<'a> {
    let Some((layer, part)) = numbered(name, layers) else {
        return Parsed {
            layer: None,
            expert: 0,
            part: name.into(),
        };
    };
    match numbered(part, "mlp.experts.") {
        Some((expert, rest)) => Parsed {
            layer: Some(layer),
            expert,
            part: format!("mlp.experts.{{}}.{rest}").into(),
        },
        None => Parsed {
            layer: Some(layer),
            expert: 0,
            part: part.into(),
        },
    }
}

impl Parsed<'_> {
    /// What follows `module` in the name, if that is the module's tensor.
    fn leaf(&self, module: &str) -> Option<&str> {
        self.part
            .strip_prefix(module)
            .filter(|leaf| ["", ".weight", ".bias"].contains(leaf))
    }

    fn sibling(&self, layers: &str, module: &str, leaf: &str) -> String {
        let at = self
            .layer
            .map(|layer| format!("{layers}{layer}."))
            .unwrap_or_default();
        format!(
            "{at}{}{leaf}",
            module.replace("{}", &self.expert.to_string())
        )
    }
}

impl Mapping<'_> {
    fn rules(&self, name: &Parsed<'_>) -> &[Rule] {
        if name.layer.is_some() {
            self.in_layers
        } else {
            self.outside_layers
        }
    }

    /// Tensors that no rule covers keep their names. `faults` gets those that cannot be parted.
    pub fn to_hf(&self, views: Views, faults: &mut Vec<String>) -> Views {
        let mut mapped = Views::new();
        for (name, view) in views {
            let parsed = parse(&name, self.layers);
            let Some(((_, modules, fused), leaf)) = self
                .rules(&parsed)
                .iter()
                .find_map(|rule| Some((rule, parsed.leaf(rule.0)?)))
            else {
                mapped.insert(name, view);
                continue;
            };
            let names = modules
                .iter()
                .map(|module| parsed.sibling(hugging_face::LAYERS, module, leaf));
            match self.parted(&view, *fused, modules.len() as u64) {
                Ok(parts) => mapped.extend(names.zip(parts)),
                Err(problem) => faults.push(format!("{name:?}: {problem}")),
            }
        }
        mapped
    }

    /// `faults` gets the tensors that no rule covers, and those that cannot be fused.
    pub fn to_trainer(&self, views: Views, faults: &mut Vec<String>) -> Views {
        let mut groups = BTreeMap::<String, (Fused, Vec<Option<View>>)>::new();
        for (name, view) in views {
            let parsed = parse(&name, hugging_face::LAYERS);
            let found = self.rules(&parsed).iter().find_map(|rule| {
                rule.1
                    .iter()
                    .enumerate()
                    .find_map(|(index, module)| Some((rule, index, parsed.leaf(module)?)))
            });
            match found.filter(|_| parsed.layer.is_none_or(|layer| layer < self.model.layers)) {
                Some((&(own, modules, fused), index, leaf)) => {
                    let group = groups.entry(parsed.sibling(self.layers, own, leaf));
                    group
                        .or_insert_with(|| (fused, vec![None; modules.len()]))
                        .1[index] = Some(view);
                }
                None => faults.push(format!("it has no place for {name:?}")),
            }
        }
        let joined = groups.into_iter().filter_map(|(name, (fused, parts))| {
            let parts = parts
                .into_iter()
                .collect::<Option<Vec<_>>>()
                .ok_or_else(|| "one of its parts is missing".to_owned());
            let view = parts.and_then(|parts| self.joined(parts, fused));
            view.map_err(|problem| faults.push(format!("{name:?}: {problem}")))
                .ok()
                .map(|view| (name, view))
        });
        joined.collect()
    }

    fn parted(&self, view: &View, fused: Fused, count: u64) -> Result<Vec<View>, Mismatch> {
        let [heads, groups, width] =
            [self.model.heads, self.model.kv_heads, self.model.head_dim].map(u64::from);
        match fused {
            Fused::Rows if count == 1 => return Ok(vec![view.clone()]),
            Fused::Rows => return (0..count).map(|index| view.part(0, index, count)).collect(),
            Fused::Stacked if view.rows() == count => return view.unstack(),
            Fused::Stacked => {
                return Err(format!(
                    "it is {:?}, and not a stack of {count}",
                    view.shape
                ));
            }
            _ if view.rows() != (heads + 2 * groups) * width => {
                return Err(format!(
                    "it is {:?}, and the config says {heads} + 2 x {groups} heads of {width} rows",
                    view.shape
                ));
            }
            Fused::Groups | Fused::GroupsOfPairs => {}
        }
        let (queries, mut parts) = (heads / groups * width, [Vec::new(), Vec::new(), Vec::new()]);
        for group in 0..groups {
            let group = view.part(0, group, groups)?;
            let ranges = [
                0..queries,
                queries..queries + width,
                queries + width..queries + 2 * width,
            ];
            for (index, rows) in ranges.into_iter().enumerate() {
                if fused == Fused::Groups || index == 2 {
                    parts[index].push(group.slice(0, rows)?);
                    continue;
                }
                for first in rows.step_by(width as usize) {
                    let head = group.slice(0, first..first + width)?;
                    parts[index].extend([0, 1].map(|half| head.alternate_rows(half)));
                }
            }
        }
        parts.iter().map(|parts| View::concat(parts)).collect()
    }

    fn joined(&self, mut parts: Vec<View>, fused: Fused) -> Result<View, Mismatch> {
        let groups = u64::from(self.model.kv_heads);
        match fused {
            Fused::Rows if parts.len() == 1 => Ok(parts.remove(0)),
            Fused::Rows => View::concat(&parts),
            Fused::Stacked => View::stack(&parts),
            Fused::Groups => {
                let rows = (0..groups)
                    .flat_map(|group| parts.iter().map(move |part| part.part(0, group, groups)));
                View::concat(&rows.collect::<Result<Vec<_>, _>>()?)
            }
            Fused::GroupsOfPairs => {
                Err("rotated pairs can be parted, but not put side by side again".into())
            }
        }
    }
}
