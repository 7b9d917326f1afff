//! What one position holds.

use core::iter;
use core::ops::Range;

use crate::mesh::Coords;
use crate::region::PerDim;
use crate::{Dims, Layout, LayoutError, MAX_AXES, Region, Window};

/// The elements that one position of a [`Layout`] holds, as a row-major array of its own.
#[derive(Clone, Copy, Debug)]
pub struct Shard<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) coords: Coords,
    shape: Dims,
}

/// The positions of one layout that hold a piece, and where they keep it.
#[derive(Clone, Debug)]
pub(crate) struct Holders {
    /// The first of them: zero on replicating axes.
    pub first: Coords,
    /// How many consecutive coordinates hold it on each splitting axis; above 1 for copied heads.
    pub copies: Coords,
    /// The piece's start in their shards.
    pub start: PerDim,
    /// The shape of their shards.
    pub shape: Dims,
}

impl Holders {
    pub fn new(layout: &Layout) -> Self {
        let shape = *layout.shape();
        Self {
            first: [0; MAX_AXES],
            copies: [1; MAX_AXES],
            start: shape.0,
            shape,
        }
    }

    /// Moves to element `global` of `dim`, and returns the unbroken stretch around it.
    pub fn locate(&mut self, layout: &Layout, dim: usize, global: u64) -> Range<u64> {
        let mut len = layout.shape()[dim];
        let mut index = global;
        let (mut before, mut after) = (index, len - index);
        for split in layout.splits_of(dim) {
            let shards = layout.shards(split);
            let landing = split.landing(len, shards, index);
            before = before.min(index - landing.stretch.start);
            after = after.min(landing.stretch.end - index);
            self.first[split.axis] = landing.coord;
            self.copies[split.axis] = landing.copies;
            len = split.shard_len(len, shards, landing.coord);
            index = landing.index;
        }
        self.start[dim] = index;
        self.shape.0[dim] = len;
        global - before..global + after
    }

    pub fn include(&self, layout: &Layout, coords: &Coords) -> bool {
        layout.splits().iter().all(|split| {
            let first = self.first[split.axis];
            (first..first + self.copies[split.axis]).contains(&coords[split.axis])
        })
    }

    pub fn window(&self, piece: &Region) -> Window {
        Window {
            shape: self.shape,
            region: Region {
                start: self.start,
                size: piece.size,
            },
        }
    }
}

impl Layout {
    /// What a position holds.
    ///
    /// # Errors
    /// If the position is past the end of the mesh.
    pub fn shard(&self, position: u32) -> Result<Shard<'_>, LayoutError> {
        self.mesh.check(position)?;
        Ok(Shard::new(self, position))
    }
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
    pub fn shape(&self) -> &Dims {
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
        let shard = *self;
        let mut index = 0;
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

    /// The whole tensor's index for the shard's `index`, or `None` in padding or past the end.
    pub(crate) fn origin(&self, dim: usize, mut index: u64) -> Option<u64> {
        if index >= *self.shape.get(dim)? {
            return None;
        }
        let layout = self.layout;
        let whole = layout.shape()[dim];
        let splits = layout.splits().iter().filter(|split| split.dim == dim);
        let mut before_axis = [0; MAX_AXES];
        let mut len = whole;
        for split in splits.clone() {
            before_axis[split.axis] = len;
            len = split.shard_len(len, layout.shards(split), self.coords[split.axis]);
        }
        for split in splits.rev() {
            let coord = self.coords[split.axis];
            index = split.origin(before_axis[split.axis], layout.shards(split), coord, index);
        }
        (index < whole).then_some(index)
    }
}
