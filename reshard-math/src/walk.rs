//! Walks one shard in the pieces into which two layouts cut it.
//!
//! A step maps the shard's next index up to the whole tensor, then down through both layouts. That
//! names the holders by division, and tells how far they stay the same. No other rank is looked at.

use core::ops::Range;

use crate::mesh::Coords;
use crate::region::Dims;
use crate::{Layout, MAX_AXES, Region, Shape, Shard, Window};

/// The positions of one layout that hold a piece, and where they keep it.
#[derive(Clone, Debug)]
pub(crate) struct Holders {
    /// The first of them: zero on replicating axes.
    pub first: Coords,
    /// How many consecutive coordinates hold it on each splitting axis; above 1 for copied heads.
    pub copies: Coords,
    /// The piece's start in their shards.
    pub start: Dims,
    /// The shape of their shards.
    pub shape: Shape,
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
        let (mut len, mut index) = (layout.shape()[dim], global);
        let (mut before, mut after) = (index, len - index);
        for split in layout.splits_of(dim) {
            let shards = layout.shards(split);
            let landing = split.landing(len, shards, index);
            before = before.min(index - landing.stretch.start);
            after = after.min(landing.stretch.end - index);
            self.first[split.axis] = landing.coord;
            self.copies[split.axis] = landing.copies;
            (len, index) = (split.shard_len(len, shards, landing.coord), landing.index);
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

#[derive(Clone, Copy, Debug, PartialEq)]
enum Progress {
    Before,
    Within,
    Done,
}

#[derive(Clone, Debug)]
pub(crate) struct Walk<'a> {
    pub shard: Shard<'a>,
    layouts: [&'a Layout; 2],
    /// The current piece, in the whole tensor.
    pub region: Region,
    pub source: Holders,
    pub target: Holders,
    /// Where the current piece ends in the walked shard.
    ends: Dims,
    progress: Progress,
}

impl<'a> Walk<'a> {
    /// `shard` belongs to one of the two layouts.
    pub fn new(shard: Shard<'a>, source: &'a Layout, target: &'a Layout) -> Self {
        let holds_any = (0..shard.shape().len()).all(|dim| shard.origin(dim, 0).is_some());
        Self {
            shard,
            layouts: [source, target],
            region: Region::whole(*source.shape()),
            source: Holders::new(source),
            target: Holders::new(target),
            ends: source.shape().0,
            progress: if holds_any {
                Progress::Before
            } else {
                Progress::Done
            },
        }
    }

    pub fn stop(&mut self) {
        self.progress = Progress::Done;
    }

    /// Moves to the next piece in row-major order, if there is one.
    pub fn advance(&mut self) -> bool {
        self.advance_within(|_, _| 0..u64::MAX)
    }

    /// The same, visiting only pieces whose start in the shard lies in `allowed(walk, dim)`, which
    /// may depend on the dimensions before `dim`.
    pub fn advance_within(&mut self, allowed: impl Fn(&Self, usize) -> Range<u64>) -> bool {
        let dims = self.ends.len();
        let (mut dim, mut descending) = match self.progress {
            Progress::Before => (0, true),
            Progress::Within => (dims, false),
            Progress::Done => return false,
        };
        loop {
            if descending && dim == dims {
                self.progress = Progress::Within;
                return true;
            }
            if !descending {
                let Some(outer) = dim.checked_sub(1) else {
                    self.stop();
                    return false;
                };
                dim = outer;
            }
            let starts = allowed(self, dim);
            let from = if descending {
                starts.start
            } else {
                self.ends[dim]
            };
            descending = self.seek(dim, from..starts.end);
            dim += usize::from(descending);
        }
    }

    /// Moves `dim` to the first piece that starts in `starts`.
    fn seek(&mut self, dim: usize, mut starts: Range<u64>) -> bool {
        while !starts.is_empty() {
            let Some(global) = self.shard.origin(dim, starts.start) else {
                break;
            };
            let source = self.source.locate(self.layouts[0], dim, global);
            let target = self.target.locate(self.layouts[1], dim, global);
            let len = source.end.min(target.end) - global;
            starts.start += len;
            if source.start.max(target.start) == global {
                self.region.start[dim] = global;
                self.region.size.0[dim] = len;
                self.ends[dim] = starts.start;
                return true;
            }
        }
        false
    }
}
