//! Shapes, and boxes of elements within them.

use core::fmt;
use core::ops::{Deref, Range};

use crate::list::List;
use crate::{LayoutError, MAX_DIMS};

pub(crate) type PerDim = List<u64, MAX_DIMS>;

fn dims(values: &[u64]) -> Result<PerDim, LayoutError> {
    PerDim::from_slice(values).ok_or(LayoutError::too_many("dimensions", values.len(), MAX_DIMS))
}

pub(crate) fn same_dim_count(given: usize, expected: usize) -> Result<(), LayoutError> {
    if given == expected {
        Ok(())
    } else {
        Err(LayoutError::DimCount { given, expected })
    }
}

/// The length of each dimension of a tensor. It dereferences to `[u64]`; a scalar has none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(transparent))]
pub struct Dims(pub(crate) PerDim);

impl Dims {
    /// Checks a list of lengths.
    ///
    /// # Errors
    /// If there are more than [`MAX_DIMS`], or the product of those above zero overflows `u64`.
    pub fn new(lengths: &[u64]) -> Result<Self, LayoutError> {
        let shape = Self(dims(lengths)?);
        let product = lengths
            .iter()
            .try_fold(1u64, |product, &len| product.checked_mul(len.max(1)));
        product
            .map(|_| shape)
            .ok_or(LayoutError::overflow("the number of elements"))
    }

    /// The number of elements: 1 for a scalar.
    pub fn elements(&self) -> u64 {
        self.iter().product()
    }
}

impl Deref for Dims {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.0
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A box of elements: one half-open range for each dimension. Regions sort by their start.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Region {
    pub(crate) start: PerDim,
    pub(crate) size: Dims,
}

impl Region {
    /// The box with its first element at `start` and `size` elements in each dimension.
    ///
    /// # Errors
    /// If the lists differ in length, `size` is no valid [`Dims`], or an end overflows `u64`.
    pub fn new(start: &[u64], size: &[u64]) -> Result<Self, LayoutError> {
        same_dim_count(start.len(), size.len())?;
        if start
            .iter()
            .zip(size)
            .any(|(start, len)| start.checked_add(*len).is_none())
        {
            return Err(LayoutError::overflow("the end of a region"));
        }
        Ok(Self {
            start: dims(start)?,
            size: Dims::new(size)?,
        })
    }

    /// Every element of a shape.
    pub fn whole(size: Dims) -> Self {
        let mut start = size.0;
        start.fill(0);
        Self { start, size }
    }

    /// The index of the first element.
    pub fn start(&self) -> &[u64] {
        &self.start
    }

    /// The number of elements in each dimension.
    pub fn size(&self) -> &Dims {
        &self.size
    }

    /// The range of each dimension.
    pub fn ranges(&self) -> impl ExactSizeIterator<Item = Range<u64>> + Clone + '_ {
        self.start
            .iter()
            .zip(self.size.iter())
            .map(|(&start, &len)| start..start + len)
    }

    /// Whether it holds no element. A scalar's region holds one.
    pub fn is_empty(&self) -> bool {
        self.size.contains(&0)
    }

    /// The elements in both regions, or `None` if they share none.
    ///
    /// # Errors
    /// If the regions differ in their number of dimensions.
    pub fn intersect(&self, other: &Self) -> Result<Option<Self>, LayoutError> {
        same_dim_count(other.size.len(), self.size.len())?;
        let mut common = *self;
        for (dim, (a, b)) in self.ranges().zip(other.ranges()).enumerate() {
            let (start, end) = (a.start.max(b.start), a.end.min(b.end));
            if start >= end {
                return Ok(None);
            }
            common.start[dim] = start;
            common.size.0[dim] = end - start;
        }
        Ok(Some(common))
    }
}

/// Shown as `[0..4, 8..16]`.
impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.ranges()).finish()
    }
}
