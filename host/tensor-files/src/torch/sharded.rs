//! One rank's DTensor or ShardedTensor, as a view of the whole tensor with holes where other ranks hold it.

use shardwright_reshard_math::{Dims, Region};

use super::tensor::TorchType;
use crate::pickle::{Array, Sharing, Value};
use crate::view::{self, View};

/// FSDP gives a rank one at most.
const MAX_LOCAL_SHARDS: usize = 16;

/// A `DeviceMesh` as its shape and this rank's coordinates. PyTorch has stored the shape in three ways.
pub(super) fn mesh_position(mesh: &Value) -> Option<Value> {
    let product = |sizes: &Value| match sizes.count() {
        Some(size) => Some(size),
        None => sizes.counts()?.into_iter().try_fold(1u64, u64::checked_mul),
    };
    let layout = mesh.field("_layout");
    let (axes, sizes) = (layout.field("axes"), layout.field("shape"));
    let shape: Option<Vec<u64>> = if let Some(ranks) = mesh.field("mesh").view() {
        Some(ranks.shape.to_vec())
    } else if axes.is_sequence() {
        let sizes = axes.items().iter().map(|axis| axis.field("shape"));
        sizes.map(product).collect()
    } else if sizes.is_sequence() {
        sizes.items().iter().map(product).collect()
    } else {
        Some(vec![sizes.count()?])
    };
    let at = mesh.field("_coordinate_on_dim").counts()?;
    Some(Value::tuple([&shape?[..], &at].map(Value::of_counts)))
}

/// The tensor that `_rebuild_wrapper_subclass` makes of these arguments and this state, if it is of either kind.
pub(super) fn fold(arguments: &[Value], state: &Value) -> Result<Option<Value>, String> {
    let [class, dtype, sizes, ..] = arguments else {
        return Ok(None);
    };
    let found = match class.name() {
        Some("ShardedTensor") => sharded_tensor(dtype, sizes, state)?,
        _ => distributed(sizes, state)?,
    };
    Ok(found.map(|(view, sharing)| {
        let array = Array::of(view, false);
        Array { sharing, ..array }.into()
    }))
}

/// An attribute in an object's state, which is a pair of dicts if its class has slots.
fn attribute<'a>(state: &'a Value, name: &str) -> &'a Value {
    let found = [state, state.at(0), state.at(1)].map(|dict| dict.get(name));
    let found = found.into_iter().find(|value| !value.is_none());
    found.unwrap_or(&Value::None)
}

/// `local` as the box of a tensor that starts at `start`.
fn placed(local: &View, whole: Dims, start: &[u64], size: &[u64]) -> Result<View, String> {
    let region = Region::new(start, size).map_err(|error| error.to_string())?;
    let mut sides = region.ranges().zip(whole.iter());
    if size.len() != whole.len() || sides.any(|(range, &len)| range.end > len) {
        return Err(format!("a shard {region:?} does not lie within {whole:?}"));
    }
    let held = local.shape;
    if held != *region.size() && !(region.is_empty() && local.pieces.is_empty()) {
        let problem = format!("a sharded tensor should hold {region:?} here, but holds {held:?}");
        return Err(problem);
    }
    Ok(local.placed(whole, start))
}

/// What the first FSDP saves without a device mesh. Its state starts with this rank's shards, the list of all, and
/// the rank's place in its group.
fn sharded_tensor(
    dtype: &Value,
    sizes: &Value,
    state: &Value,
) -> Result<Option<(View, Sharing)>, String> {
    let kind = dtype.name().and_then(TorchType::named);
    let Some(kind) = kind.filter(|kind| !kind.is_complex()) else {
        return Ok(None);
    };
    let unknown = "a ShardedTensor is stored in a way that this version does not know";
    let mut whole = View {
        dtype: kind.dtype,
        shape: view::shape(&sizes.counts().ok_or(unknown)?)?,
        pieces: Vec::new(),
    };
    let shards = state.at(0);
    if !shards.is_sequence() || shards.items().len() > MAX_LOCAL_SHARDS {
        return Err(unknown.into());
    }
    for shard in shards.items() {
        let local = attribute(shard.state(), "tensor").view().ok_or(unknown)?;
        let place = attribute(shard.state(), "metadata").state();
        let start = attribute(place, "shard_offsets").counts().ok_or(unknown)?;
        let size = attribute(place, "shard_sizes").counts().ok_or(unknown)?;
        whole.merge(placed(local, whole.shape, &start, &size)?)?;
    }
    let group = state.at(2).state();
    let index = attribute(group, "local_rank").count().ok_or(unknown)?;
    let count = attribute(group, "local_world_size").count();
    let count = count.filter(|&count| index < count).ok_or(unknown)?;
    Ok(Some((whole, Sharing::Among { index, count })))
}

/// How one axis of a mesh cuts a tensor.
#[derive(Clone, Copy)]
struct Cut {
    dim: usize,
    index: u64,
    count: u64,
}

/// The cuts in the order in which they were made. That is the order of the axes, except that a `_StridedShard`
/// comes after as many of the later ones as make its `split_factor`: FSDP cuts what TP has cut.
fn cuts(placements: &[Value], mesh: &[u64], at: &[u64], dims: usize) -> Result<Vec<Cut>, String> {
    let mut cuts: Vec<Cut> = Vec::new();
    for (axis, placement) in placements.iter().enumerate().rev() {
        let unsupported = || {
            format!(
                "a DTensor has the placement {placement}, and only Shard, Replicate and FSDP's _StridedShard \
                 over them are supported"
            )
        };
        // PyTorch pickles a placement by its attributes, or since it is written in C++, by its arguments.
        let number = |name: &str, position: usize| {
            let state = placement.state();
            let places = [
                attribute(state, name),
                placement.argument(position),
                state.at(position),
            ];
            places.into_iter().find_map(Value::count)
        };
        let earlier_parts = match placement.class() {
            Some("Replicate") => continue,
            Some("Shard") => 1,
            Some("_StridedShard") => number("split_factor", 1).ok_or_else(unsupported)?,
            _ => return Err(unsupported()),
        };
        let dim = number("dim", 0).filter(|&dim| dim < dims as u64);
        let dim = dim.ok_or_else(unsupported)? as usize;
        let mut parts = 1u64;
        let mut position = 0;
        while parts != earlier_parts {
            let cut = cuts.get(position).ok_or_else(unsupported)?;
            if cut.dim == dim {
                parts = parts.saturating_mul(cut.count);
            }
            position += 1;
        }
        let index = at[axis];
        let count = mesh[axis];
        cuts.insert(position, Cut { dim, index, count });
    }
    Ok(cuts)
}

fn distributed(sizes: &Value, state: &Value) -> Result<Option<(View, Sharing)>, String> {
    let spec = attribute(state, "_spec");
    let local = attribute(state, "_local_tensor").view();
    let Some(local) = local.filter(|_| !spec.is_none()) else {
        return Ok(None);
    };
    let unknown = "a DTensor's mesh is stored in a way that this version does not know";
    let whole = sizes.counts().ok_or(unknown)?;
    let ranks = spec.field("mesh").at(0).counts().ok_or(unknown)?;
    let at = spec.field("mesh").at(1).counts().ok_or(unknown)?;
    let placements = spec.field("placements").items();
    let is_in_mesh = at.len() == ranks.len() && at.iter().zip(&ranks).all(|(at, ranks)| at < ranks);
    if ranks.len() != placements.len() || !is_in_mesh {
        return Err(format!(
            "a DTensor has {} placements at {at:?} of a mesh of {ranks:?}",
            placements.len()
        ));
    }
    let cuts = cuts(placements, &ranks, &at, whole.len())?;
    let mut start = vec![0; whole.len()];
    let mut size = whole.clone();
    for &Cut { dim, index, count } in &cuts {
        let run = size[dim].div_ceil(count);
        let before = run.saturating_mul(index).min(size[dim]);
        start[dim] += before;
        size[dim] = run.min(size[dim] - before);
    }
    let sharing = match cuts[..] {
        [] => Sharing::Among { index: 0, count: 1 },
        [Cut { index, count, .. }] => Sharing::Among { index, count },
        _ => Sharing::OnSeveralAxes,
    };
    let view = placed(local, view::shape(&whole)?, &start, &size)?;
    Ok(Some((view, sharing)))
}
