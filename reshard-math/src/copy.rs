//! Boxes as contiguous byte runs.

use crate::region::same_dim_count;
use crate::{CopyError, Dims, LayoutError, MAX_DIMS, Region};

/// The width of one element, which may be less than a byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(deny_unknown_fields)
)]
pub struct ElementSize {
    bits: u32,
}

impl ElementSize {
    /// Elements of so many bits, packed without gaps.
    pub const fn from_bits(bits: u32) -> Self {
        Self { bits }
    }

    /// Elements of so many bytes.
    pub const fn from_bytes(bytes: u16) -> Self {
        Self {
            bits: bytes as u32 * 8,
        }
    }

    /// The width in bits.
    pub const fn bits(self) -> u32 {
        self.bits
    }

    /// The bytes that so many elements take.
    ///
    /// # Errors
    /// If they end inside a byte or overflow `u64`.
    pub fn bytes_for(self, elements: u64) -> Result<u64, CopyError> {
        let bits = u128::from(elements) * u128::from(self.bits);
        if !bits.is_multiple_of(8) {
            return Err(CopyError::InsideByte);
        }
        u64::try_from(bits / 8).map_err(|_| CopyError::Overflow)
    }
}

/// A region within a row-major array of a known shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Window {
    pub(crate) shape: Dims,
    pub(crate) region: Region,
}

impl Window {
    /// Checks that `region` lies within `shape`.
    ///
    /// # Errors
    /// If it does not, or has another number of dimensions.
    pub fn new(shape: Dims, region: Region) -> Result<Self, LayoutError> {
        same_dim_count(region.size().len(), shape.len())?;
        for (dim, (range, &len)) in region.ranges().zip(shape.iter()).enumerate() {
            if range.end > len {
                return Err(LayoutError::OutOfBounds {
                    dim,
                    end: range.end,
                    len,
                });
            }
        }
        Ok(Self { shape, region })
    }

    /// All of an array.
    pub fn whole(shape: Dims) -> Self {
        Self {
            shape,
            region: Region::whole(shape),
        }
    }

    /// The shape of the array.
    pub fn shape(&self) -> &Dims {
        &self.shape
    }

    /// The selected elements, in the array's own indices.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The number of elements before the region's first.
    fn offset(&self) -> u64 {
        self.shape
            .iter()
            .zip(self.region.start())
            .fold(0, |offset, (len, start)| offset * len + start)
    }

    fn stride(&self, dim: usize) -> u64 {
        self.shape[dim + 1..].iter().product()
    }
}

/// Bytes that are contiguous in both the source and the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Run {
    /// The offset in the source, in bytes.
    pub source: u64,
    /// The offset in the target, in bytes.
    pub target: u64,
    /// The length in bytes.
    pub len: u64,
}

/// A dimension outside the runs, with its strides in bytes.
#[derive(Clone, Copy, Debug, Default)]
struct OuterDim {
    count: u64,
    index: u64,
    source_stride: u64,
    target_stride: u64,
}

/// The longest possible [`Run`]s that copy one window to another, in ascending order.
#[derive(Clone, Debug)]
pub struct Runs {
    next: Run,
    remaining: u64,
    /// Innermost first.
    outer: [OuterDim; MAX_DIMS],
    source_bytes: u64,
    target_bytes: u64,
}

impl Runs {
    /// The runs from `source` to `target`.
    ///
    /// # Errors
    /// If the regions differ in size, or an array or a run does not end on a byte.
    pub fn new(element: ElementSize, source: &Window, target: &Window) -> Result<Self, CopyError> {
        let size = source.region.size();
        if size != target.region.size() {
            return Err(CopyError::SizeMismatch);
        }
        let bytes = |elements| element.bytes_for(elements);
        let mut runs = Self {
            next: Run::default(),
            remaining: 0,
            outer: [OuterDim::default(); MAX_DIMS],
            source_bytes: bytes(source.shape.elements())?,
            target_bytes: bytes(target.shape.elements())?,
        };
        if source.region.is_empty() {
            return Ok(runs);
        }
        let is_partial =
            |&dim: &usize| size[dim] != source.shape[dim] || size[dim] != target.shape[dim];
        let outer = (0..size.len()).rfind(is_partial).unwrap_or(0);
        runs.remaining = size[..outer].iter().product();
        runs.next = Run {
            source: bytes(source.offset())?,
            target: bytes(target.offset())?,
            len: bytes(size[outer..].iter().product())?,
        };
        let outer_dims = (0..outer).rev().filter(|&dim| size[dim] > 1);
        for (slot, dim) in runs.outer.iter_mut().zip(outer_dims) {
            slot.count = size[dim];
            slot.source_stride = bytes(source.stride(dim))?;
            slot.target_stride = bytes(target.stride(dim))?;
        }
        Ok(runs)
    }

    /// Copies the remaining runs. Each buffer is the whole array of its window.
    ///
    /// # Errors
    /// If a buffer has the wrong length. Nothing is copied then.
    pub fn copy(self, source: &[u8], target: &mut [u8]) -> Result<(), CopyError> {
        CopyError::check_length(source, self.source_bytes)?;
        CopyError::check_length(target, self.target_bytes)?;
        for run in self {
            let from = run.source as usize;
            let to = run.target as usize;
            let len = run.len as usize;
            target[to..to + len].copy_from_slice(&source[from..from + len]);
        }
        Ok(())
    }
}

impl Iterator for Runs {
    type Item = Run;

    #[inline]
    fn next(&mut self) -> Option<Run> {
        self.remaining = self.remaining.checked_sub(1)?;
        let run = self.next;
        for dim in &mut self.outer {
            if dim.index + 1 < dim.count {
                dim.index += 1;
                self.next.source += dim.source_stride;
                self.next.target += dim.target_stride;
                break;
            }
            self.next.source -= dim.index * dim.source_stride;
            self.next.target -= dim.index * dim.target_stride;
            dim.index = 0;
        }
        Some(run)
    }

    /// Takes time in the number of dimensions, so that a copy can start anywhere.
    fn nth(&mut self, skipped: usize) -> Option<Run> {
        let mut carry = skipped as u64;
        self.remaining = self.remaining.saturating_sub(carry);
        if self.remaining == 0 {
            return None;
        }
        for dim in self.outer.iter_mut().take_while(|dim| dim.count > 0) {
            self.next.source -= dim.index * dim.source_stride;
            self.next.target -= dim.index * dim.target_stride;
            carry += dim.index;
            dim.index = carry % dim.count;
            carry /= dim.count;
            self.next.source += dim.index * dim.source_stride;
            self.next.target += dim.index * dim.target_stride;
        }
        self.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let remaining = usize::try_from(self.remaining).ok();
        (remaining.unwrap_or(usize::MAX), remaining)
    }
}
