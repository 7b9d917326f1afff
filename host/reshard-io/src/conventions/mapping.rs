//! Joining and parting views by a table between the names in saved files and another set.

use std::collections::BTreeMap;

use shardwright_cost_model::Architecture;
use shardwright_families::{Join, NameMap, Parts};

use crate::rows::{concat, interleave};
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

impl Mapping<'_> {
    /// Tensors that no link covers keep their names. `faults` gets those that cannot be parted.
    pub fn to_saved(&self, views: Views, faults: &mut Vec<String>) -> Views {
        let mut saved = Views::new();
        for (name, view) in views {
            let parts = self.named_parts(&name, view);
            let parts = parts.inspect_err(|problem| faults.push(format!("{name:?}: {problem}")));
            for (name, view) in parts.unwrap_or_default() {
                if saved.insert(name.clone(), view).is_some() {
                    faults.push(format!("{name:?} is there under two names"));
                }
            }
        }
        saved
    }

    fn named_parts(&self, name: &str, view: View) -> Result<Vec<(String, View)>, Mismatch> {
        let Some(Parts { names, join }) = self.names.parts_of(name)? else {
            return Ok(vec![(name.into(), view)]);
        };
        let count = names.len() as u64;
        if join != Join::Experts {
            let parts = self.parted(view, join, count)?;
            return Ok(names.into_iter().zip(parts).collect());
        }
        let mut parts = Vec::new();
        for (expert, own) in view.unstack()?.into_iter().enumerate() {
            let numbered = |name: &String| name.replacen('*', &expert.to_string(), 1);
            let own = self.parted(own, Join::Rows, count)?;
            parts.extend(names.iter().map(numbered).zip(own));
        }
        Ok(parts)
    }

    /// Returns the joined tensors, and those that no link covers. `faults` gets those that cannot be joined.
    pub fn to_wholes(&self, saved: Views, faults: &mut Vec<String>) -> (Views, Views) {
        let (mut gathered, mut unlinked) = (BTreeMap::new(), Views::new());
        for (name, view) in saved {
            match self.names.whole_of(&name) {
                Ok(Some(whole)) => {
                    let (join, parts) = (whole.join, BTreeMap::new());
                    let found = gathered.entry(whole.name);
                    let found = found.or_insert(Gathered { join, parts });
                    let parts = found.parts.entry(whole.expert);
                    parts.or_insert_with(|| vec![None; whole.parts])[whole.part] = Some(view);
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
                let [queries, keys] = [self.unpaired(&queries)?, self.unpaired(&keys)?];
                Ok(vec![queries, keys, values])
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
            concat((0..groups).map(|group| view.part(0, group, groups)?.slice(0, rows.clone())))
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
        let half = |half| Ok(view.part(0, half / 2, heads)?.alternate_rows(half % 2));
        concat((0..2 * heads).map(half))
    }

    fn joined(&self, mut parts: Vec<View>, join: Join) -> Result<View, Mismatch> {
        match join {
            Join::Rows | Join::Experts if parts.len() == 1 => Ok(parts.remove(0)),
            Join::Rows | Join::Experts => View::concat(&parts),
            Join::Stacked => View::stack(&parts),
            Join::HeadGroups => interleave(&parts, self.model.kv_heads.into()),
            Join::Pairs | Join::HeadGroupsOfPairs => {
                Err("rotated pairs can be parted, but not put side by side again".into())
            }
        }
    }
}
