//! The bracketing of a sum.

use core::fmt;
use core::ops::Range;

use crate::Error;

pub(crate) const fn check_leaf_count(leaves: u64) -> Result<(), Error> {
    if leaves == 0 || leaves > u32::MAX as u64 {
        return Err(Error::BadLeafCount { leaves });
    }
    Ok(())
}

named_enum! {
    /// Which bracketing a reduction has.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    #[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
    #[non_exhaustive]
    pub enum Order {
        /// One tree over all leaves, split at the largest power of two below their count. The bits
        /// depend on the leaves alone.
        #[default]
        Canonical = "canonical",
        /// That tree over each server, then over the servers, as in HCCL's deterministic pipeline.
        /// The bits depend on the size of a server too, unless it is a power of two.
        Hccl = "hccl",
    }
}

/// The promised tree, described from the root down: a tree over groups of leaves, each a tree.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tree {
    pub leaves: u64,
    pub group: u64,
}

impl Tree {
    /// Where the node over `leaves`, two or more, has its right child.
    pub fn split(self, leaves: &Range<u64>) -> u64 {
        let count = leaves.end - leaves.start;
        let unit = if count > self.group { self.group } else { 1 };
        leaves.start + (unit << (count / unit - 1).ilog2())
    }

    fn write(self, leaves: Range<u64>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if leaves.end - leaves.start == 1 {
            return write!(f, "{}", leaves.start);
        }
        let middle = self.split(&leaves);
        f.write_str("(")?;
        self.write(leaves.start..middle, f)?;
        f.write_str("+")?;
        self.write(middle..leaves.end, f)?;
        f.write_str(")")
    }
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write(0..self.leaves, f)
    }
}

/// The maximal subtrees of a run of leaves, in the canonical tree over `total`.
#[derive(Clone, Debug)]
pub(crate) struct Subtrees {
    pub run: Range<u64>,
    pub total: u64,
}

impl Iterator for Subtrees {
    type Item = Range<u64>;

    #[inline]
    fn next(&mut self) -> Option<Range<u64>> {
        let Range { start, end } = self.run;
        let left = end.checked_sub(start).filter(|&left| left > 0)?;
        let aligned = if start == 0 {
            u64::MAX
        } else {
            lowest_bit(start)
        };
        // The last block of the tree is a subtree even when it is not full.
        let cut_short = end == self.total && left <= aligned;
        self.run.start += if cut_short {
            left
        } else {
            aligned.min(1 << left.ilog2())
        };
        Some(start..self.run.start)
    }
}

/// The number and the end of the subtree that starts at `leaf`.
#[inline]
pub(crate) fn find_subtree(subtrees: impl Iterator<Item = Range<u64>>, leaf: u64) -> (u8, u64) {
    let found = (0..).zip(subtrees).find(|(_, leaves)| leaves.end > leaf);
    found.map_or((0, leaf + 1), |(part, leaves)| (part, leaves.end))
}

/// The most subtrees that one of many equal runs of `len` leaves can have.
///
/// A run is a rising and a falling sequence of powers of two, of `x` and `len - x` leaves. Each
/// carry in that addition is one more subtree, and carries start at the lowest zero bit.
pub(crate) fn most_subtrees_of_equal_runs(len: u64) -> u32 {
    let odd = len >> len.trailing_zeros();
    odd.count_ones() + odd.ilog2().saturating_sub(odd.trailing_ones())
}

/// Where the left siblings start of a subtree and of each ancestor that it completes, in the
/// canonical tree over `total` leaves: the additions that become possible once it is known.
#[inline]
pub(crate) fn left_siblings(subtree: Range<u64>, total: u64) -> LeftSiblings {
    LeftSiblings { subtree, total }
}

#[derive(Clone, Debug)]
pub(crate) struct LeftSiblings {
    subtree: Range<u64>,
    total: u64,
}

impl Iterator for LeftSiblings {
    type Item = u64;

    #[inline]
    fn next(&mut self) -> Option<u64> {
        let Range { start, end } = self.subtree;
        let is_right_child = start > 0 && (end - start == lowest_bit(start) || end == self.total);
        is_right_child.then(|| {
            self.subtree.start -= lowest_bit(start);
            self.subtree.start
        })
    }
}

fn lowest_bit(n: u64) -> u64 {
    n & n.wrapping_neg()
}
