//! Walks one shard in the pieces into which two layouts cut it.
//!
//! A step maps the shard's next index up to the whole tensor, then down through both layouts. That
//! names the holders by division, and tells how far they stay the same. No other rank is looked at.

use core::iter;
use core::ops::Range;

use crate::region::PerDim;
use crate::shard::Holders;
use crate::{Layout, Region, Shard, Window};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Progress {
    Before,
    Within,
    Done,
}

#[derive(Clone, Debug)]
pub(crate) struct Walk<'a> {
    pub shard: Shard<'a>,
    source_layout: &'a Layout,
    target_layout: &'a Layout,
    /// The current piece, in the whole tensor.
    pub region: Region,
    pub source: Holders,
    pub target: Holders,
    /// Where the current piece ends in the walked shard.
    ends: PerDim,
    progress: Progress,
}

impl<'a> Walk<'a> {
    /// `shard` belongs to one of the two layouts.
    pub fn new(shard: Shard<'a>, source: &'a Layout, target: &'a Layout) -> Self {
        let holds_any = (0..shard.shape().len()).all(|dim| shard.origin(dim, 0).is_some());
        Self {
            shard,
            source_layout: source,
            target_layout: target,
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
            let source = self.source.locate(self.source_layout, dim, global);
            let target = self.target.locate(self.target_layout, dim, global);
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
}
