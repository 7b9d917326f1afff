//! Layouts as JAX, HyperParallel and PyTorch write them.

use crate::region::same_dim_count;
use crate::{Layout, LayoutError, Mesh, Split};

/// What one mesh axis does in a PyTorch DTensor. Partial (unreduced) values are not layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Placement {
    /// `Replicate()`.
    Replicate,
    /// `Shard(dim)`.
    Shard(usize),
    /// `_StridedShard(dim, split_factor)`.
    StridedShard(usize, u64),
}

impl Layout {
    /// From the mesh axes that split each dimension, outermost first: JAX's `PartitionSpec` with
    /// numbers for names. Uneven lengths follow [`Split::chunks`].
    ///
    /// # Errors
    /// If `axes` has not one entry for each dimension, and as [`Layout::new`].
    pub fn from_axes(shape: &[u64], mesh: Mesh, axes: &[&[usize]]) -> Result<Self, LayoutError> {
        same_dim_count(axes.len(), shape.len())?;
        let dims = axes.iter().enumerate();
        let splits =
            dims.flat_map(|(dim, axes)| axes.iter().map(move |&axis| Split::chunks(dim, axis)));
        Self::from_splits(shape, mesh, splits)
    }

    /// From HyperParallel's tensor map, which counts mesh axes from the right and ignores -1.
    ///
    /// # Errors
    /// As [`Layout::from_axes`].
    pub fn from_tensor_map(shape: &[u64], mesh: Mesh, map: &[&[i32]]) -> Result<Self, LayoutError> {
        same_dim_count(map.len(), shape.len())?;
        let axes = mesh.sizes().len();
        let dims = map.iter().enumerate();
        let entries =
            dims.flat_map(|(dim, entries)| entries.iter().map(move |&entry| (dim, entry)));
        let entries = entries.filter(|&(_, entry)| entry != -1);
        if let Some((_, entry)) = entries
            .clone()
            .find(|(_, entry)| !(0..axes as i32).contains(entry))
        {
            return Err(LayoutError::AxisRange {
                axis: entry.into(),
                axes,
            });
        }
        let splits = entries.map(|(dim, entry)| Split::chunks(dim, axes - 1 - entry as usize));
        Self::from_splits(shape, mesh, splits)
    }

    /// From DTensor placements, one for each mesh axis. Strided shards are kept exactly, also
    /// where a position holds several separate ranges.
    ///
    /// # Errors
    /// If there is not one placement for each axis, and as [`Layout::new`].
    pub fn from_placements(
        shape: &[u64],
        mesh: Mesh,
        placements: &[Placement],
    ) -> Result<Self, LayoutError> {
        let (given, expected) = (placements.len(), mesh.sizes().len());
        if given != expected {
            return Err(LayoutError::PlacementCount { given, expected });
        }
        let splits =
            placements
                .iter()
                .enumerate()
                .filter_map(|(axis, placement)| match *placement {
                    Placement::Replicate => None,
                    Placement::Shard(dim) => Some(Split::chunks(dim, axis)),
                    Placement::StridedShard(dim, groups) => Some(Split::strided(dim, axis, groups)),
                });
        Self::from_splits(shape, mesh, splits)
    }
}
