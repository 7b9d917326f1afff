//! What can be wrong with a layout or a copy.

use core::fmt;

/// Why a shape, mesh, layout or plan is not valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum LayoutError {
    /// `given` dimensions, mesh axes or fused parts (`what`) exceed the fixed capacity `max`.
    #[non_exhaustive]
    TooMany {
        what: &'static str,
        given: usize,
        max: usize,
    },
    /// `what` must be at least 1.
    #[non_exhaustive]
    Zero { what: &'static str },
    /// `what` does not fit its integer type.
    #[non_exhaustive]
    Overflow { what: &'static str },
    /// `given` ranks were listed where the mesh needs `expected`.
    #[non_exhaustive]
    RankCount { given: usize, expected: u32 },
    /// `rank` stands at two positions.
    #[non_exhaustive]
    RankRepeated { rank: u32 },
    /// `given` entries were listed for `expected` dimensions.
    #[non_exhaustive]
    DimCount { given: usize, expected: usize },
    /// `given` placements were listed for a mesh of `expected` axes.
    #[non_exhaustive]
    PlacementCount { given: usize, expected: usize },
    /// A split names dimension `dim` of a tensor that has `dims`.
    #[non_exhaustive]
    DimRange { dim: usize, dims: usize },
    /// A split names `axis` of a mesh that has `axes`.
    #[non_exhaustive]
    AxisRange { axis: i64, axes: usize },
    /// Two splits use `axis`.
    #[non_exhaustive]
    AxisRepeated { axis: usize },
    /// `position` is past the end of a mesh of `positions`.
    #[non_exhaustive]
    PositionRange { position: u32, positions: u32 },
    /// `shards` cannot split `len` elements of dimension `dim` evenly.
    #[non_exhaustive]
    Uneven { dim: usize, len: u64, shards: u32 },
    /// Neither of `heads` and `shards` divides the other.
    #[non_exhaustive]
    Heads { heads: u32, shards: u32 },
    /// Fused parts of `total` elements were given for dimension `dim`, which has `len`.
    #[non_exhaustive]
    PartsLength { dim: usize, total: u64, len: u64 },
    /// A fused or padded split is not the first split of dimension `dim`.
    #[non_exhaustive]
    NotOutermost { dim: usize },
    /// Two layouts disagree on the length of dimension `dim`.
    #[non_exhaustive]
    ShapeMismatch {
        dim: usize,
        source: u64,
        target: u64,
    },
    /// A region ends at `end` in dimension `dim`, which has `len` elements.
    #[non_exhaustive]
    OutOfBounds { dim: usize, end: u64, len: u64 },
    /// `rank` is not in the target layout.
    #[non_exhaustive]
    NotATarget { rank: u32 },
    /// `rank` is not in the source layout.
    #[non_exhaustive]
    NotASource { rank: u32 },
}

impl LayoutError {
    pub(crate) const fn zero(what: &'static str) -> Self {
        Self::Zero { what }
    }

    pub(crate) const fn overflow(what: &'static str) -> Self {
        Self::Overflow { what }
    }

    pub(crate) const fn too_many(what: &'static str, given: usize, max: usize) -> Self {
        Self::TooMany { what, given, max }
    }
}

impl fmt::Display for LayoutError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::TooMany { what, given, max } => {
                write!(f, "{given} {what} exceed the limit of {max}")
            }
            Self::Zero { what } => write!(f, "{what} must be at least 1"),
            Self::Overflow { what } => write!(f, "{what} is too large"),
            Self::RankCount { given, expected } => {
                write!(
                    f,
                    "{given} ranks were given for a mesh of {expected} positions"
                )
            }
            Self::RankRepeated { rank } => write!(f, "rank {rank} is listed twice"),
            Self::DimCount { given, expected } => {
                write!(
                    f,
                    "{given} dimensions were given where {expected} are needed"
                )
            }
            Self::PlacementCount { given, expected } => {
                write!(
                    f,
                    "{given} placements were given for a mesh of {expected} axes"
                )
            }
            Self::DimRange { dim, dims } => {
                write!(f, "a tensor of {dims} dimensions has no dimension {dim}")
            }
            Self::AxisRange { axis, axes } => write!(f, "a mesh of {axes} axes has no axis {axis}"),
            Self::AxisRepeated { axis } => write!(f, "mesh axis {axis} is used twice"),
            Self::PositionRange {
                position,
                positions,
            } => {
                write!(
                    f,
                    "a mesh of {positions} positions has no position {position}"
                )
            }
            Self::Uneven { dim, len, shards } => {
                write!(
                    f,
                    "{shards} shards cannot split {len} elements of dimension {dim} evenly"
                )
            }
            Self::Heads { heads, shards } => {
                write!(
                    f,
                    "{heads} heads can be neither dealt nor copied evenly to {shards} shards"
                )
            }
            Self::PartsLength { dim, total, len } => {
                write!(
                    f,
                    "the fused parts add up to {total}, but dimension {dim} has {len} elements"
                )
            }
            Self::NotOutermost { dim } => {
                write!(
                    f,
                    "a fused or padded split must be the first split of dimension {dim}"
                )
            }
            Self::ShapeMismatch {
                dim,
                source,
                target,
            } => {
                write!(
                    f,
                    "dimension {dim} has {source} elements in the source and {target} in the target"
                )
            }
            Self::OutOfBounds { dim, end, len } => {
                write!(
                    f,
                    "a region ends at {end} in dimension {dim}, which has {len} elements"
                )
            }
            Self::NotATarget { rank } => write!(f, "rank {rank} is not in the target layout"),
            Self::NotASource { rank } => write!(f, "rank {rank} is not in the source layout"),
        }
    }
}

impl core::error::Error for LayoutError {}

/// Why elements cannot be copied as bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CopyError {
    /// The two windows select regions of different sizes.
    SizeMismatch,
    /// With elements narrower than a byte, a run would start or end inside a byte.
    InsideByte,
    /// A buffer would hold more than `u64::MAX` bytes.
    Overflow,
    /// A buffer does not have the length that its shape needs.
    #[non_exhaustive]
    BufferLength {
        /// The bytes that the buffer has.
        given: u64,
        /// The bytes that it must have.
        expected: u64,
    },
}

impl CopyError {
    pub(crate) fn check_length(buffer: &[u8], expected: u64) -> Result<(), Self> {
        match buffer.len() as u64 {
            given if given == expected => Ok(()),
            given => Err(Self::BufferLength { given, expected }),
        }
    }
}

impl fmt::Display for CopyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::SizeMismatch => f.write_str("the source and target regions differ in size"),
            Self::InsideByte => f.write_str("the cut falls inside a byte"),
            Self::Overflow => f.write_str("the size in bytes does not fit 64 bits"),
            Self::BufferLength { given, expected } => {
                write!(f, "a buffer has {given} bytes where {expected} are needed")
            }
        }
    }
}

impl core::error::Error for CopyError {}
