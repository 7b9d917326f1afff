//! What one position holds.

use core::iter;
use core::ops::Range;

use crate::mesh::Coords;
use crate::walk::{Holders, Walk};
use crate::{Layout, MAX_AXES, Region, Shape, Window};

/// The elements that one position of a [`Layout`] holds, as a row-major array of its own.
#[derive(Clone, Copy, Debug)]
pub struct Shard<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) coords: Coords,
    shape: Shape,
}

/// One box of the whole tensor, and its place in a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Block {
    /// The box in the whole tensor.
    pub region: Region,
    /// The same elements in the shard.
    pub window: Window,
}

impl<'a> Shard<'a> {
    pub(crate) fn new(layout: &'a Layout, position: u32) -> Self {
        let coords = layout.mesh().coords(position);
        let mut shape = *layout.shape();
        for split in layout.splits() {
            let len = &mut shape.0[split.dim];
            *len = split.shard_len(*len, layout.shards(split), coords[split.axis]);
        }
        Self {
            layout,
            coords,
            shape,
        }
    }

    /// The layout that this is a shard of.
    pub fn layout(&self) -> &'a Layout {
        self.layout
    }

    /// The shape of the shard's own array, padding included.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// How many of its elements are padding, which no block covers and no transfer writes.
    pub fn padding(&self) -> u64 {
        let real = |dim| {
            self.ranges(dim)
                .map(|range| range.end - range.start)
                .sum::<u64>()
        };
        self.shape.elements() - (0..self.shape.len()).map(real).product::<u64>()
    }

    /// The separate ranges of the whole tensor's dimension `dim` that it holds, in order.
    pub fn ranges(&self, dim: usize) -> impl Iterator<Item = Range<u64>> + Clone + use<'a> {
        let (shard, mut index) = (*self, 0);
        let stretches = iter::from_fn(move || {
            let start = shard.origin(dim, index)?;
            let stretch = Holders::new(shard.layout).locate(shard.layout, dim, start);
            index += stretch.end - start;
            Some(stretch)
        });
        let mut stretches = stretches.peekable();
        iter::from_fn(move || {
            let mut range = stretches.next()?;
            while let Some(next) = stretches.next_if(|next| next.start == range.end) {
                range.end = next.end;
            }
            Some(range)
        })
    }

    /// The box that it holds, or `None` if it holds several, as fused and strided shards can.
    /// A dimension with nothing in it is `len..len`, as DTensor reports it.
    pub fn region(&self) -> Option<Region> {
        let mut region = Region::whole(*self.layout.shape());
        for (dim, &len) in self.layout.shape().iter().enumerate() {
            let mut ranges = self.ranges(dim);
            let range = ranges.next().unwrap_or(len..len);
            if ranges.next().is_some() {
                return None;
            }
            region.start[dim] = range.start;
            region.size.0[dim] = range.end - range.start;
        }
        Some(region)
    }

    /// Its boxes, in the order of the tensor. Two blocks of one layout are equal or disjoint.
    pub fn blocks(&self) -> impl Iterator<Item = Block> + Clone + use<'a> {
        let mut walk = Walk::new(*self, self.layout, self.layout);
        iter::from_fn(move || {
            walk.advance().then(|| Block {
                region: walk.region,
                window: walk.target.window(&walk.region),
            })
        })
    }

    /// The whole tensor's index for the shard's `index`, or `None` in padding or past the end.
    pub(crate) fn origin(&self, dim: usize, mut index: u64) -> Option<u64> {
        if index >= *self.shape.get(dim)? {
            return None;
        }
        let (layout, whole) = (self.layout, self.layout.shape()[dim]);
        let splits = layout.splits().iter().filter(|split| split.dim == dim);
        let (mut before_axis, mut len) = ([0; MAX_AXES], whole);
        for split in splits.clone() {
            before_axis[split.axis] = len;
            len = split.shard_len(len, layout.shards(split), self.coords[split.axis]);
        }
        for split in splits.rev() {
            index = split.origin(
                before_axis[split.axis],
                layout.shards(split),
                self.coords[split.axis],
                index,
            );
        }
        (index < whole).then_some(index)
    }
}
