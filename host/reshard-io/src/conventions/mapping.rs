//! Joining and parting views by a table between the names in saved files and another set.

use std::collections::BTreeMap;

use shardwright_cost_model::Architecture;
use shardwright_families::{Join, NameMap, Whole};

use crate::view::{Mismatch, View, Views};

pub(super) struct Mapping<'a> {
    pub names: NameMap,
    pub model: &'a Architecture,
}

/// The parts of one tensor that have been found so far: for each expert, or once if there are none.
struct Gathered {
    join: Join,
    parts: BTreeMap<Option<u32>, Vec<Option<View>>>,
}

fn add(views: &mut Views, name: String, view: View, faults: &mut Vec<String>) {
    if views.contains_key(&name) {
        faults.push(format!("{name:?} is there under two names"));
    }
    views.insert(name, view);
}

impl Mapping<'_> {
    /// Tensors that no link covers keep their names. `faults` gets those that cannot be parted.
    pub fn to_saved(&self, views: Views, faults: &mut Vec<String>) -> Views {
        let mut saved = Views::new();
        for (name, view) in views {
            match self.named_parts(&name, view) {
                Ok(parts) => parts
                    .into_iter()
                    .for_each(|(name, view)| add(&mut saved, name, view, faults)),
                Err(problem) => faults.push(format!("{name:?}: {problem}")),
            }
        }
        saved
    }

    fn named_parts(&self, name: &str, view: View) -> Result<Vec<(String, View)>, Mismatch> {
        let Some(link) = self.names.parts_of(name)? else {
            return Ok(vec![(name.into(), view)]);
        };
        let count = link.names.len() as u64;
        if link.join != Join::Experts {
            return Ok(link
                .names
                .into_iter()
                .zip(self.parted(view, link.join, count)?)
                .collect());
        }
        let mut parts = Vec::new();
        for (expert, own) in view.unstack()?.into_iter().enumerate() {
            let names = link
                .names
                .iter()
                .map(|name| name.replacen('*', &expert.to_string(), 1));
            parts.extend(names.zip(self.parted(own, Join::Rows, count)?));
        }
        Ok(parts)
    }

    /// Returns the joined tensors, and those that no link covers. `faults` gets those that cannot be joined.
    pub fn to_wholes(&self, saved: Views, faults: &mut Vec<String>) -> (Views, Views) {
        let (mut gathered, mut unlinked) = (BTreeMap::new(), Views::new());
        for (name, view) in saved {
            match self.names.whole_of(&name) {
                Ok(Some(Whole {
                    name,
                    part,
                    parts,
                    expert,
                    join,
                })) => {
                    let whole = gathered.entry(name).or_insert_with(|| Gathered {
                        join,
                        parts: BTreeMap::new(),
                    });
                    whole
                        .parts
                        .entry(expert)
                        .or_insert_with(|| vec![None; parts])[part] = Some(view);
                }
                Ok(None) => drop(unlinked.insert(name, view)),
                Err(problem) => faults.push(format!("{name:?}: {problem}")),
            }
        }
        let mut wholes = Views::new();
        for (name, whole) in gathered {
            match self.whole(whole) {
                Ok(view) => drop(wholes.insert(name, view)),
                Err(problem) => faults.push(format!("{name:?}: {problem}")),
            }
        }
        (wholes, unlinked)
    }

    fn whole(&self, Gathered { join, parts }: Gathered) -> Result<View, Mismatch> {
        let experts = self.model.experts.map_or(0, |experts| experts.routed);
        if join == Join::Experts && !parts.keys().copied().eq((0..experts).map(Some)) {
            return Err(format!(
                "it needs each of the config's {experts} experts, and no other"
            ));
        }
        let joined = parts.into_values().map(|parts| {
            let parts: Option<Vec<_>> = parts.into_iter().collect();
            self.joined(parts.ok_or("one of its parts is missing")?, join)
        });
        let mut joined = joined.collect::<Result<Vec<_>, _>>()?;
        if join == Join::Experts {
            View::stack(&joined)
        } else {
            Ok(joined.remove(0))
        }
    }

    fn parted(&self, view: View, join: Join, count: u64) -> Result<Vec<View>, Mismatch> {
        match join {
            Join::Rows | Join::Experts if count == 1 => Ok(vec![view]),
            Join::Rows | Join::Experts => {
                (0..count).map(|index| view.part(0, index, count)).collect()
            }
            Join::Stacked if view.rows() == count => view.unstack(),
            Join::Stacked => Err(format!(
                "it is {:?}, and not a stack of {count}",
                view.shape
            )),
            Join::Pairs => Ok(vec![self.unpaired(&view)?]),
            Join::HeadGroups => Ok(self.ungrouped(&view)?.into()),
            Join::HeadGroupsOfPairs => {
                let [queries, keys, values] = self.ungrouped(&view)?;
                Ok(vec![
                    self.unpaired(&queries)?,
                    self.unpaired(&keys)?,
                    values,
                ])
            }
        }
    }

    /// The queries, the keys and the values.
    fn ungrouped(&self, view: &View) -> Result<[View; 3], Mismatch> {
        let [heads, groups, width] =
            [self.model.heads, self.model.kv_heads, self.model.head_dim].map(u64::from);
        if view.rows() != (heads + 2 * groups) * width {
            let shape = view.shape;
            return Err(format!(
                "it is {shape:?}, and the config says {heads} + 2 x {groups} heads of {width} rows"
            ));
        }
        let from_each_group = |rows: std::ops::Range<u64>| {
            let parts =
                (0..groups).map(|group| view.part(0, group, groups)?.slice(0, rows.clone()));
            View::concat(&parts.collect::<Result<Vec<_>, _>>()?)
        };
        let keys = heads / groups * width;
        let values = keys + width;
        Ok([
            from_each_group(0..keys)?,
            from_each_group(keys..values)?,
            from_each_group(values..values + width)?,
        ])
    }

    /// Gives each head all its first halves of pairs, and then all the second.
    fn unpaired(&self, view: &View) -> Result<View, Mismatch> {
        let width = u64::from(self.model.head_dim);
        let heads = view.rows() / width;
        if !view.rows().is_multiple_of(width) || heads > self.model.heads.into() {
            return Err(format!(
                "it is {:?}, which is not the config's heads of {width} rows",
                view.shape
            ));
        }
        let halves =
            (0..2 * heads).map(|half| Ok(view.part(0, half / 2, heads)?.alternate_rows(half % 2)));
        View::concat(&halves.collect::<Result<Vec<_>, Mismatch>>()?)
    }

    fn joined(&self, mut parts: Vec<View>, join: Join) -> Result<View, Mismatch> {
        let groups = u64::from(self.model.kv_heads);
        match join {
            Join::Rows | Join::Experts if parts.len() == 1 => Ok(parts.remove(0)),
            Join::Rows | Join::Experts => View::concat(&parts),
            Join::Stacked => View::stack(&parts),
            Join::HeadGroups => {
                let rows = (0..groups)
                    .flat_map(|group| parts.iter().map(move |part| part.part(0, group, groups)));
                View::concat(&rows.collect::<Result<Vec<_>, _>>()?)
            }
            Join::Pairs | Join::HeadGroupsOfPairs => {
                Err("rotated pairs can be parted, but not put side by side again".into())
            }
        }
    }
}
