//! Where ranks stand, which boxes of a tensor they hold, and how those move.

use std::path::PathBuf;

use pyo3::prelude::*;
use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism};
use shardwright_commands::{Input, ShardOptions, SourceOptions};
use shardwright_config_io::SavedLayout;
use shardwright_reshard_io::math::{Layout, Mesh, Region, Shard, Split};
use shardwright_reshard_io::{self as io, Dtype, ReshardOptions, TensorInfo};
use shardwright_weight_sync::HeldBox;

use crate::arguments::value_error;
use crate::commands::{exception, request};

/// A tensor's name, element type, shape and bytes.
pub type Description = (String, &'static str, Vec<u64>, u64);
/// A start and a size in the whole tensor.
pub type PlainBox = (Vec<u64>, Vec<u64>);
/// A shard's shape, and each of its boxes with the place where that starts in the shard.
type Blocks = (Vec<u64>, Vec<(PlainBox, Vec<u64>)>);
/// The name and size of each axis, slowest first.
type Axes = Vec<(String, u32)>;

pub fn describe(tensor: &TensorInfo) -> Description {
    (
        tensor.name().into(),
        tensor.dtype().name(),
        tensor.shape().into(),
        tensor.bytes(),
    )
}

pub fn region((start, size): &PlainBox) -> PyResult<Region> {
    Region::new(start, size).map_err(value_error)
}

fn plain(region: &Region) -> PlainBox {
    (region.start().into(), region.size().to_vec())
}

fn blocks(shard: &Shard<'_>) -> Blocks {
    let blocks = shard
        .blocks()
        .map(|block| (plain(&block.region), block.window.region().start().into()));
    (shard.shape().to_vec(), blocks.collect())
}

/// What these keywords of `reshard` would cut by.
pub fn layout_of(keywords: &str) -> PyResult<ReshardOptions> {
    let options = request::<ShardOptions>(keywords).and_then(|options| options.read());
    options.map_err(exception)
}

#[pyclass(frozen)]
pub struct Placements(pub io::Placements);

#[pymethods]
impl Placements {
    /// `source` has the keyword `config`, if any, and `layout` those of `reshard` that cut.
    #[new]
    fn new(shapes: Vec<(String, Vec<u64>)>, source: &str, layout: &str) -> PyResult<Self> {
        let options = layout_of(layout)?;
        let sharding = options.to_sharding().map_err(exception)?;
        let config = request::<SourceOptions>(source).map_err(exception)?.config;
        let config = config
            .as_ref()
            .map(Input::model)
            .transpose()
            .map_err(exception)?;
        // Boxes count elements, so any type of whole bytes gives the same ones.
        let tensors = shapes
            .iter()
            .map(|(name, shape)| TensorInfo::new(name, Dtype::U8, shape));
        let tensors = tensors.collect::<Result<Vec<_>, _>>().map_err(exception)?;
        let placed =
            io::Placements::of_tensors(tensors, config.as_ref(), &sharding, &options.rules);
        placed.map(Self).map_err(exception)
    }

    fn held_by(&self, rank: u32) -> PyResult<Vec<(String, Blocks)>> {
        let ranks = self.0.ranks();
        if rank >= ranks {
            return Err(value_error(format!(
                "there is no rank {rank} among the layout's {ranks}"
            )));
        }
        let held = self.0.held_by(rank);
        Ok(held
            .map(|(tensor, shard)| (tensor.info().name().into(), blocks(&shard)))
            .collect())
    }
}

/// The shard of a DTensor at `position` in its mesh. Each axis has its size, and if it shards, the
/// dimension and the number of strided groups.
#[pyfunction]
pub fn dtensor_blocks(
    shape: Vec<u64>,
    axes: Vec<(u32, Option<(usize, u64)>)>,
    position: u32,
) -> PyResult<Blocks> {
    let mesh = Mesh::new(&Vec::from_iter(axes.iter().map(|axis| axis.0))).map_err(value_error)?;
    let splits = axes.iter().enumerate().filter_map(|(axis, (_, cut))| {
        cut.map(|(dim, groups)| match groups {
            1 => Split::chunks(dim, axis),
            _ => Split::strided(dim, axis, groups),
        })
    });
    let layout = Layout::new(&shape, mesh, &Vec::from_iter(splits)).map_err(value_error)?;
    Ok(blocks(&layout.shard(position).map_err(value_error)?))
}

/// What two boxes share.
#[pyfunction]
pub fn intersect(first: PlainBox, second: PlainBox) -> PyResult<Option<PlainBox>> {
    let shared = region(&first)?.intersect(&region(&second)?);
    Ok(shared.map_err(value_error)?.as_ref().map(plain))
}

/// Each move of `rank` as the number of its source, that of its target, and its box.
#[pyfunction]
pub fn box_moves(
    name: &str,
    sources: Vec<(u32, PlainBox)>,
    targets: Vec<(u32, PlainBox)>,
    rank: u32,
) -> PyResult<Vec<(usize, usize, PlainBox)>> {
    let held = |boxes: &[(u32, PlainBox)]| -> PyResult<Vec<HeldBox>> {
        let held = boxes.iter().map(|(rank, part)| {
            Ok(HeldBox {
                rank: *rank,
                region: region(part)?,
            })
        });
        held.collect()
    };
    let moves = shardwright_weight_sync::box_moves(name, &held(&sources)?, &held(&targets)?, rank);
    let moves = moves.map_err(value_error)?.into_iter();
    Ok(moves
        .map(|one| (one.source, one.target, plain(&one.region)))
        .collect())
}

/// The axes of the dense mesh or the experts', as they are or as FSDP sees them.
fn axes_of(meshes: &Meshes, experts: bool, fsdp: bool) -> Axes {
    let mesh = match (experts, fsdp) {
        (false, false) => *meshes.dense(),
        (false, true) => meshes.sharded_dense(),
        (true, false) => *meshes.expert(),
        (true, true) => meshes.sharded_expert(),
    };
    mesh.axes()
        .map(|(name, size)| (name.into(), size))
        .collect()
}

#[pyfunction]
pub fn saved_mesh_axes(path: PathBuf, experts: bool, fsdp: bool) -> PyResult<Axes> {
    let saved = SavedLayout::read(path).map_err(exception)?;
    Ok(axes_of(saved.meshes(), experts, fsdp))
}

/// `degrees` are `tp`, `cp`, `dp`, `pp`, `ep` and `etp`.
#[pyfunction]
pub fn mesh_axes(
    degrees: [u32; 6],
    shard_group: Option<u32>,
    order: Option<&str>,
    experts: bool,
    fsdp: bool,
) -> PyResult<Axes> {
    let [tp, cp, dp, pp, ep, etp] = degrees;
    let world = [tp, cp, dp, pp].into_iter().try_fold(1, u32::checked_mul);
    let world = world.ok_or_else(|| value_error("the ranks cannot be counted"))?;
    let order = order
        .map_or(Ok(AxisOrder::default()), str::parse)
        .map_err(value_error)?;
    let degrees = Parallelism {
        tp,
        cp,
        pp,
        ep,
        etp: Some(etp),
    };
    let mut meshes = Meshes::new(world, degrees, order).map_err(value_error)?;
    if let Some(shards) = shard_group {
        meshes = meshes.with_shard_group(shards).map_err(value_error)?;
    }
    Ok(axes_of(&meshes, experts, fsdp))
}
