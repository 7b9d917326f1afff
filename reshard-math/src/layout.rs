//! How a tensor is laid over a mesh.

use crate::list::List;
use crate::mesh::Coords;
use crate::{Dims, LayoutError, MAX_AXES, Mesh, Split};

/// Of all splits of a layout together. In DTensor they are at most the number of ranks.
const MAX_STRIDED_GROUPS: u64 = 1 << 20;

/// A tensor's shape, a mesh, and the splits that say what each position holds.
///
/// Splits of one dimension nest in the order given, outermost first. A mesh axis that splits
/// nothing replicates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Layout {
    pub(crate) shape: Dims,
    pub(crate) mesh: Mesh,
    pub(crate) splits: List<Split, MAX_AXES>,
}

impl Layout {
    /// Checks a layout.
    ///
    /// # Errors
    /// If the shape is not valid, a split names a missing dimension or axis, an axis is used
    /// twice, a fused or padded split does not fit its dimension, or the strided splits have more
    /// than 2^20 groups in all.
    pub fn new(shape: &[u64], mesh: Mesh, splits: &[Split]) -> Result<Self, LayoutError> {
        Self::from_splits(shape, mesh, splits.iter().copied())
    }

    /// The whole tensor at a single position.
    ///
    /// # Errors
    /// If the shape is not valid.
    pub fn whole(shape: &[u64]) -> Result<Self, LayoutError> {
        Self::new(shape, Mesh::new(&[])?, &[])
    }

    /// The first dimension cut over `shards` positions by [`Split::chunks`], as FSDP does. A
    /// scalar is replicated.
    ///
    /// # Errors
    /// If the shape is not valid, or `shards` is zero.
    pub fn rows(shape: &[u64], shards: u32) -> Result<Self, LayoutError> {
        let split = shape.first().map(|_| Split::chunks(0, 0));
        Self::new(shape, Mesh::new(&[shards])?, split.as_slice())
    }

    pub(crate) fn from_splits(
        shape: &[u64],
        mesh: Mesh,
        splits: impl Iterator<Item = Split> + Clone,
    ) -> Result<Self, LayoutError> {
        let mut layout = Self {
            shape: Dims::new(shape)?,
            mesh,
            splits: List::default(),
        };
        let (dims, axes) = (shape.len(), mesh.sizes().len());
        for Split { dim, axis, .. } in splits.clone() {
            if dim >= dims {
                return Err(LayoutError::DimRange { dim, dims });
            }
            if axis >= axes {
                let axis = axis.try_into().unwrap_or(i64::MAX);
                return Err(LayoutError::AxisRange { axis, axes });
            }
        }
        let mut padded = layout.shape.0;
        for split in splits {
            let Split { dim, axis, .. } = split;
            let outermost = layout.splits_of(dim).next().is_none();
            if !layout.replicates(axis) || layout.splits.push(split).is_none() {
                return Err(LayoutError::AxisRepeated { axis });
            }
            padded[dim] = split.check(padded[dim], layout.shards(&split), outermost)?;
        }
        // A shard is walked piece by piece, so their number bounds the time of every query.
        let groups = layout
            .splits()
            .iter()
            .map(Split::groups)
            .fold(1, u64::saturating_mul);
        if groups > MAX_STRIDED_GROUPS {
            let given = groups.try_into().unwrap_or(usize::MAX);
            let max = MAX_STRIDED_GROUPS as usize;
            return Err(LayoutError::too_many("strided groups", given, max));
        }
        Dims::new(&padded).map(|_| layout)
    }

    /// The shape of the whole tensor, without padding.
    pub fn shape(&self) -> &Dims {
        &self.shape
    }

    /// The mesh.
    pub fn mesh(&self) -> &Mesh {
        &self.mesh
    }

    /// The splits, in the order given.
    pub fn splits(&self) -> &[Split] {
        &self.splits
    }

    /// Checks that all shards have one shape, as JAX demands.
    ///
    /// # Errors
    /// [`LayoutError::Uneven`] for the first split that gives unequal shards.
    pub fn check_even(&self) -> Result<(), LayoutError> {
        let mut lengths = self.shape.0;
        for split in self.splits() {
            let dim = split.dim;
            let len = lengths[dim];
            let shards = self.shards(split);
            if !split.is_even(len, shards) {
                return Err(LayoutError::Uneven { dim, len, shards });
            }
            lengths[dim] = split.shard_len(len, shards, 0);
        }
        Ok(())
    }

    pub(crate) fn splits_of(&self, dim: usize) -> impl Iterator<Item = &Split> + Clone {
        self.splits.iter().filter(move |split| split.dim == dim)
    }

    pub(crate) fn shards(&self, split: &Split) -> u32 {
        self.mesh.sizes()[split.axis]
    }

    pub(crate) fn replicates(&self, axis: usize) -> bool {
        self.splits.iter().all(|split| split.axis != axis)
    }

    fn replicating_axes(&self) -> impl DoubleEndedIterator<Item = (usize, u32)> {
        let axes = self.mesh.sizes().iter().copied().enumerate();
        axes.filter(|&(axis, _)| self.replicates(axis))
    }

    /// The number of positions that differ only along replicating axes.
    pub(crate) fn replicas(&self) -> u32 {
        self.replicating_axes().map(|(_, size)| size).product()
    }

    pub(crate) fn replica(&self, coords: &Coords) -> u32 {
        self.replicating_axes()
            .fold(0, |replica, (axis, size)| replica * size + coords[axis])
    }

    pub(crate) fn move_to_replica(&self, coords: &mut Coords, mut replica: u32) {
        for (axis, size) in self.replicating_axes().rev() {
            coords[axis] = replica % size;
            replica /= size;
        }
    }
}
