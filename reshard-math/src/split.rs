//! How one mesh axis cuts one dimension.
//!
//! Every cut answers the same three questions in closed form: how long a shard is, where a shard's
//! element came from, and where an element goes. Nested splits and plans are built from those.

use core::ops::Range;

use crate::list::List;
use crate::{LayoutError, MAX_PARTS};

/// One part of a fused dimension, such as the keys in a QKV matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(deny_unknown_fields)
)]
pub struct Part {
    len: u64,
    heads: Option<u32>,
}

impl Part {
    /// `len` elements, which the shards must split evenly.
    pub const fn even(len: u64) -> Self {
        Self { len, heads: None }
    }

    /// `len` elements in `heads` equal heads, none of which is ever cut. With more shards than
    /// heads, neighbouring shards hold copies of one head, as vLLM does for keys and values.
    pub const fn heads(len: u64, heads: u32) -> Self {
        Self {
            len,
            heads: Some(heads),
        }
    }

    /// How many different pieces `shards` shards hold.
    fn distinct(&self, shards: u32) -> u32 {
        self.heads.map_or(shards, |heads| heads.min(shards))
    }

    fn piece_len(&self, shards: u32) -> u64 {
        self.len / u64::from(self.distinct(shards))
    }

    fn copies(&self, shards: u32) -> u32 {
        shards / self.distinct(shards)
    }

    fn check(&self, dim: usize, shards: u32) -> Result<(), LayoutError> {
        let units = self.heads.unwrap_or(shards);
        if units == 0 {
            Err(LayoutError::zero("the number of heads"))
        } else if !units.is_multiple_of(shards) && !shards.is_multiple_of(units) {
            Err(LayoutError::Heads {
                heads: units,
                shards,
            })
        } else if !self.len.is_multiple_of(units.into()) {
            Err(LayoutError::Uneven {
                dim,
                len: self.len,
                shards: units,
            })
        } else {
            Ok(())
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
enum Cut {
    #[default]
    Chunks,
    Balanced,
    Strided(u64),
    Padded(u64),
    Fused(List<Part, MAX_PARTS>),
}

/// One mesh axis cutting one dimension. [`Layout::new`](crate::Layout::new) checks it.
///
/// The default is `Split::chunks(0, 0)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(deny_unknown_fields)
)]
pub struct Split {
    pub(crate) dim: usize,
    pub(crate) axis: usize,
    cut: Cut,
}

/// Where an element goes, and how far its neighbours go with it.
pub(crate) struct Landing {
    /// The first coordinate that holds it.
    pub coord: u32,
    /// How many coordinates from there hold it.
    pub copies: u32,
    /// Its index in their shards.
    pub index: u64,
    /// The unbroken stretch around it, in the indices before the cut.
    pub stretch: Range<u64>,
}

impl Split {
    const fn new(dim: usize, axis: usize, cut: Cut) -> Self {
        Self { dim, axis, cut }
    }

    /// PyTorch's rule: each shard takes `ceil(len / n)` elements until none are left, so 5 over 4
    /// is 2, 2, 1, 0.
    pub const fn chunks(dim: usize, axis: usize) -> Self {
        Self::new(dim, axis, Cut::Chunks)
    }

    /// Sizes that differ by at most one, the larger first, so 5 over 4 is 2, 1, 1, 1.
    pub const fn balanced(dim: usize, axis: usize) -> Self {
        Self::new(dim, axis, Cut::Balanced)
    }

    /// DTensor's strided shard: cuts into `groups` chunks, cuts each of those for the axis, and
    /// joins a shard's pieces in order.
    pub const fn strided(dim: usize, axis: usize, groups: u64) -> Self {
        Self::new(dim, axis, Cut::Strided(groups))
    }

    /// Pads the end to a multiple of both `multiple` and the axis size, then cuts evenly. For a
    /// vocabulary, vLLM's multiple is 64 and Megatron's is 128 times the axis size.
    pub const fn padded(dim: usize, axis: usize, multiple: u64) -> Self {
        Self::new(dim, axis, Cut::Padded(multiple))
    }

    /// Cuts each of consecutive `parts` on its own, and joins a shard's pieces in order.
    ///
    /// # Errors
    /// If there are more than [`MAX_PARTS`].
    pub fn fused(dim: usize, axis: usize, parts: &[Part]) -> Result<Self, LayoutError> {
        let too_many = LayoutError::too_many("fused parts", parts.len(), MAX_PARTS);
        let cut = Cut::Fused(List::from_slice(parts).ok_or(too_many)?);
        Ok(Self { dim, axis, cut })
    }

    /// The tensor dimension that is cut.
    pub const fn dim(&self) -> usize {
        self.dim
    }

    /// The mesh axis that cuts it.
    pub const fn axis(&self) -> usize {
        self.axis
    }

    pub(crate) fn groups(&self) -> u64 {
        if let Cut::Strided(groups) = self.cut {
            groups
        } else {
            1
        }
    }

    pub(crate) fn is_padded(&self) -> bool {
        matches!(self.cut, Cut::Padded(_))
    }

    /// Checks the cut against the whole dimension's length, and returns that length with padding.
    pub(crate) fn check(&self, len: u64, shards: u32, outermost: bool) -> Result<u64, LayoutError> {
        let dim = self.dim;
        match &self.cut {
            Cut::Strided(0) => Err(LayoutError::zero("the number of strided groups")),
            Cut::Padded(0) => Err(LayoutError::zero("the multiple to pad to")),
            Cut::Padded(_) | Cut::Fused(_) if !outermost => Err(LayoutError::NotOutermost { dim }),
            Cut::Padded(multiple) => {
                padded_len(len, *multiple, shards).ok_or(LayoutError::overflow("the padded length"))
            }
            Cut::Fused(parts) => {
                let total = parts
                    .iter()
                    .try_fold(0u64, |total, part| total.checked_add(part.len));
                let total = total.ok_or(LayoutError::overflow("the sum of the fused parts"))?;
                if total != len {
                    return Err(LayoutError::PartsLength { dim, total, len });
                }
                parts
                    .iter()
                    .try_for_each(|part| part.check(dim, shards))
                    .map(|()| len)
            }
            Cut::Chunks | Cut::Balanced | Cut::Strided(_) => Ok(len),
        }
    }

    /// Whether every shard gets the same length.
    pub(crate) fn is_even(&self, len: u64, shards: u32) -> bool {
        // Lengths never grow with the coordinate.
        self.shard_len(len, shards, 0) == self.shard_len(len, shards, shards - 1)
    }

    pub(crate) fn shard_len(&self, len: u64, shards: u32, coord: u32) -> u64 {
        match &self.cut {
            Cut::Chunks => length(&chunk(len, shards, coord)),
            Cut::Balanced => length(&balanced(len, shards, coord)),
            Cut::Strided(groups) => {
                let group = len.div_ceil(*groups).max(1);
                len / group * length(&chunk(group, shards, coord))
                    + length(&chunk(len % group, shards, coord))
            }
            Cut::Padded(multiple) => {
                padded_len(len, *multiple, shards).unwrap_or(len) / u64::from(shards)
            }
            Cut::Fused(parts) => parts.iter().map(|part| part.piece_len(shards)).sum(),
        }
    }

    /// The index before the cut of a shard's element. Padding lies at `len` and beyond.
    pub(crate) fn origin(&self, len: u64, shards: u32, coord: u32, mut index: u64) -> u64 {
        match &self.cut {
            Cut::Chunks => chunk(len, shards, coord).start + index,
            Cut::Balanced => balanced(len, shards, coord).start + index,
            Cut::Strided(groups) => {
                let group = len.div_ceil(*groups).max(1);
                let full = len / group;
                let piece = chunk(group, shards, coord);
                match index.checked_sub(full * length(&piece)) {
                    Some(rest) => full * group + chunk(len % group, shards, coord).start + rest,
                    None => index / length(&piece) * group + piece.start + index % length(&piece),
                }
            }
            Cut::Padded(_) => u64::from(coord) * self.shard_len(len, shards, coord) + index,
            Cut::Fused(parts) => {
                let mut start = 0;
                for part in parts.iter() {
                    let piece = part.piece_len(shards);
                    if index < piece {
                        return start + u64::from(coord / part.copies(shards)) * piece + index;
                    }
                    index -= piece;
                    start += part.len;
                }
                len
            }
        }
    }

    /// Where element `index` of `len` goes.
    pub(crate) fn landing(&self, len: u64, shards: u32, index: u64) -> Landing {
        let n = u64::from(shards);
        match &self.cut {
            Cut::Chunks => land_in_steps(0..len, len.div_ceil(n), index),
            Cut::Padded(_) => land_in_steps(0..len, self.shard_len(len, shards, 0), index),
            Cut::Balanced => {
                let (small, larger) = (len / n, len % n);
                let boundary = larger * small + larger;
                if index < boundary {
                    return land_in_steps(0..boundary, small + 1, index);
                }
                let mut landing = land_in_steps(boundary..len, small, index);
                landing.coord += larger as u32;
                landing
            }
            Cut::Strided(groups) => {
                let group = len.div_ceil(*groups);
                let within = land_in_steps(0..len, group, index).stretch;
                let step = length(&within).div_ceil(n);
                let mut landing = land_in_steps(within, step, index);
                landing.index += index / group * length(&chunk(group, shards, landing.coord));
                landing
            }
            Cut::Fused(parts) => {
                let mut start = 0;
                let mut held = 0;
                let mut part = parts[0];
                for &next in &parts[1..] {
                    if index < start + part.len {
                        break;
                    }
                    start += part.len;
                    held += part.piece_len(shards);
                    part = next;
                }
                let mut landing =
                    land_in_steps(start..start + part.len, part.piece_len(shards), index);
                landing.copies = part.copies(shards);
                landing.coord *= landing.copies;
                landing.index += held;
                landing
            }
        }
    }
}

/// Where `index` lands when `range` is dealt out `step` elements at a time.
fn land_in_steps(range: Range<u64>, step: u64, index: u64) -> Landing {
    let (coord, offset) = ((index - range.start) / step, (index - range.start) % step);
    let start = index - offset;
    Landing {
        coord: coord as u32,
        copies: 1,
        index: offset,
        stretch: start..start.saturating_add(step).min(range.end),
    }
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

fn chunk(len: u64, shards: u32, coord: u32) -> Range<u64> {
    let step = len.div_ceil(shards.into());
    let start = step.saturating_mul(coord.into()).min(len);
    start..start.saturating_add(step).min(len)
}

fn balanced(len: u64, shards: u32, coord: u32) -> Range<u64> {
    let (small, larger) = (len / u64::from(shards), len % u64::from(shards));
    let edge = |coord: u64| coord * small + coord.min(larger);
    edge(coord.into())..edge(u64::from(coord) + 1)
}

fn padded_len(len: u64, multiple: u64, shards: u32) -> Option<u64> {
    let (mut gcd, mut rest) = (multiple, u64::from(shards));
    while rest != 0 {
        (gcd, rest) = (rest, gcd % rest);
    }
    len.checked_next_multiple_of((multiple / gcd).checked_mul(shards.into())?)
}
