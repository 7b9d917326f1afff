//! Joining the shards of DeepSpeed's AutoTP, by the map that it saves of where each piece of a shard belongs.

use std::collections::{BTreeMap, HashMap, HashSet};

use shardwright_reshard_math::{Dims, Region};

use crate::pickle::Value;
use crate::view::{self, View, Views};

const MAP_VERSION: u64 = 1;

/// How each parameter is cut.
#[derive(Default)]
pub(super) struct Cuts {
    /// A parameter's whole shape, and for each rank the pieces of its shard.
    maps: HashMap<String, Value>,
    /// What every rank has whole.
    copied: HashSet<String>,
}

/// DeepSpeed names a parameter by a regular expression that matches it alone.
fn name_in(pattern: &Value) -> Option<String> {
    let escaped = pattern.text()?.strip_prefix('^')?.strip_suffix('$')?;
    Some(escaped.replace('\\', ""))
}

/// The box of a tensor that `torch.as_strided` takes with `place`, which is an offset and strides, if it is a box.
fn region(tensor: &Dims, size: &[u64], place: &Value) -> Option<Region> {
    let mut offset = place.at(0).count()?;
    let strides = place.at(1).counts()?;
    if strides.len() != tensor.len() || size.len() != tensor.len() {
        return None;
    }
    let mut start = vec![0; tensor.len()];
    let mut row_major = 1;
    for dim in (0..tensor.len()).rev() {
        start[dim] = offset.checked_rem(tensor[dim])?;
        offset /= tensor[dim];
        if size[dim] > tensor[dim] - start[dim] || (size[dim] > 1 && strides[dim] != row_major) {
            return None;
        }
        row_major = row_major.checked_mul(tensor[dim])?;
    }
    Region::new(&start, size).ok().filter(|_| offset == 0)
}

impl Cuts {
    /// Those that a model file records.
    pub fn of(model: &Value) -> Result<Self, String> {
        let info = model.get("universal_checkpoint_info");
        let map = info.get("affine_map");
        if map.get("version").count() != Some(MAP_VERSION) {
            return Err(format!(
                "its tensors are cut among model-parallel ranks, and it does not record how, as AutoTP does in an \
                 affine_map of version {MAP_VERSION}; load it and save it again with DeepSpeed 0.20"
            ));
        }
        let maps = map.get("params").pairs().iter();
        let replicated = info.get("tp_replicated_parameter_patterns").items();
        let buffers = model.get("buffer_names").items().iter();
        let buffers = buffers.filter_map(|name| Some(name.text()?.to_owned()));
        Ok(Self {
            maps: maps
                .filter_map(|(pattern, map)| Some((name_in(pattern)?, map.clone())))
                .collect(),
            copied: replicated
                .iter()
                .filter_map(name_in)
                .chain(buffers)
                .collect(),
        })
    }

    /// The whole tensors, from the shards of each rank.
    pub fn join(&self, mut ranks: Vec<Views>) -> Result<Views, String> {
        if let [only] = &mut ranks[..] {
            return Ok(std::mem::take(only));
        }
        let mut by_name = BTreeMap::<String, Vec<View>>::new();
        let count = ranks.len();
        for (name, shard) in ranks.into_iter().flatten() {
            by_name.entry(name).or_default().push(shard);
        }
        let joined = |(name, shards): (String, Vec<View>)| {
            let whole = match shards.len() {
                held if held == count => self.whole(&name, shards),
                held => Err(format!(
                    "only {held} of {count} model-parallel ranks have it"
                )),
            };
            let whole = whole.map_err(|problem| format!("tensor {name:?}: {problem}"))?;
            Ok((name, whole))
        };
        by_name.into_iter().map(joined).collect()
    }

    fn whole(&self, name: &str, shards: Vec<View>) -> Result<View, String> {
        let mut whole = View {
            pieces: Vec::new(),
            ..shards[0]
        };
        let Some(map) = self.maps.get(name) else {
            if !self.copied.contains(name) {
                return Err("DeepSpeed did not record how it is cut".into());
            }
            shards.into_iter().try_for_each(|copy| whole.merge(copy))?;
            return Ok(whole);
        };
        let unsound = "the record of its cut does not fit its shards";
        whole.shape = view::shape(&map.get("logical_shape").counts().ok_or(unsound)?)?;
        let records = map.get("ranks").pairs();
        if records.len() != shards.len() {
            return Err(unsound.into());
        }
        for ((rank, shard), (key, record)) in (0..).zip(&shards).zip(records) {
            if key.count() != Some(rank)
                || record.get("shard_shape").counts().as_deref() != Some(&shard.shape)
            {
                return Err(unsound.into());
            }
            let mut used = 0u64;
            for piece in record.get("pieces").items() {
                if piece
                    .get("scale")
                    .number()
                    .is_some_and(|scale| scale != 1.0)
                {
                    return Err("each rank holds it scaled, so it cannot be joined exactly".into());
                }
                let size = piece.get("shape").counts().ok_or(unsound)?;
                if size.contains(&0) {
                    continue;
                }
                let from = region(&shard.shape, &size, piece.get("dest")).ok_or(unsound)?;
                let to = region(&whole.shape, &size, piece.get("source")).ok_or(unsound)?;
                used = used.saturating_add(from.size().elements());
                if used > shard.shape.elements() {
                    return Err(unsound.into());
                }
                whole.merge(shard.crop(&from).placed(whole.shape, to.start()))?;
            }
            if used != shard.shape.elements() {
                return Err(unsound.into());
            }
        }
        Ok(whole)
    }
}
