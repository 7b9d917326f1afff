//! One box of a tensor, and where its elements are stored.

use std::sync::Arc;

use shardwright_reshard_math::{MAX_DIMS, Region};

use crate::{Dtype, TensorInfo};

/// In place of a file's number: every element has the bits of the piece's `offset`.
pub(crate) const CONSTANT: u32 = u32::MAX;

/// This many elements of any type end on a byte.
pub(crate) const WHOLE_BYTE_ELEMENTS: u64 = 4;

/// PyTorch negates and conjugates lazily, and saves the flags in place of the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sign {
    pub negated: bool,
    pub conjugated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub file: u32,
    /// The type in the file. If the tensor has another, elements are rounded as they are read.
    pub stored: Dtype,
    pub sign: Sign,
    /// Elements between `offset` and the first one, for types narrower than a byte.
    pub skew: u8,
    pub offset: u64,
    /// The box's start, then its size, then its strides in elements. Alike pieces share them.
    pub dims: Arc<[u64]>,
}

/// One dimension of a piece.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Axis {
    pub start: u64,
    pub len: u64,
    pub stride: u64,
}

impl Axis {
    pub fn new(start: u64, len: u64, stride: u64) -> Self {
        Self { start, len, stride }
    }

    pub fn end(self) -> u64 {
        self.start + self.len
    }
}

/// The strides of a row-major array.
pub(crate) fn row_major(shape: &[u64]) -> [u64; MAX_DIMS] {
    let mut strides = [1u64; MAX_DIMS];
    for dim in (1..shape.len()).rev() {
        strides[dim - 1] = strides[dim].saturating_mul(shape[dim]);
    }
    strides
}

/// How many elements of a row-major array come before the one at `index`.
pub(crate) fn flat_index(shape: &[u64], index: &[u64]) -> u64 {
    let dims = shape.iter().zip(index);
    dims.fold(0, |before, (len, index)| before * len + index)
}

impl Piece {
    pub fn new(file: u32, stored: Dtype, offset: u64, region: &Region, strides: &[u64]) -> Self {
        let strides = &strides[..region.size().len()];
        Self {
            file,
            stored,
            sign: Sign::default(),
            skew: 0,
            offset,
            dims: [region.start(), region.size(), strides].concat().into(),
        }
    }

    /// The box `region` of a tensor, which starts with the first element of a row-major `array`.
    pub(crate) fn of_array(file: u32, array: &TensorInfo, offset: u64, region: &Region) -> Self {
        let strides = row_major(array.shape());
        Self::new(file, array.dtype(), offset, region, &strides)
    }

    fn rank(&self) -> usize {
        self.dims.len() / 3
    }

    pub fn start(&self) -> &[u64] {
        &self.dims[..self.rank()]
    }

    pub fn size(&self) -> &[u64] {
        &self.dims[self.rank()..2 * self.rank()]
    }

    pub fn strides(&self) -> &[u64] {
        &self.dims[2 * self.rank()..]
    }

    /// The start and the size, which order pieces as their regions are ordered.
    pub fn place(&self) -> &[u64] {
        &self.dims[..2 * self.rank()]
    }

    pub fn region(&self) -> Region {
        Region::new(self.start(), self.size()).expect("a piece lies within a valid shape")
    }

    /// Whether it shares an element with `region`.
    pub(crate) fn meets(&self, region: &Region) -> bool {
        let mut dims = self.start().iter().zip(self.size()).zip(region.ranges());
        dims.all(|((&start, &len), range)| range.start.max(start) < range.end.min(start + len))
    }

    pub(crate) fn axes(&self) -> Vec<Axis> {
        let axis = |dim| Axis::new(self.start()[dim], self.size()[dim], self.strides()[dim]);
        (0..self.rank()).map(axis).collect()
    }

    /// The piece whose first element is stored `elements` later.
    pub fn advanced(mut self, elements: u64) -> Self {
        if self.file != CONSTANT {
            let bits = u64::from(self.stored.size().bits());
            let elements = elements + u64::from(self.skew);
            let loose = elements % WHOLE_BYTE_ELEMENTS;
            self.skew = if bits < 8 { loose as u8 } else { 0 };
            self.offset += (elements - u64::from(self.skew)) * bits / 8;
        }
        self
    }

    /// Another box of the same storage, which starts `elements` later.
    pub(crate) fn with_axes(&self, elements: u64, axes: &[Axis]) -> Self {
        let starts = axes.iter().map(|axis| axis.start);
        let lengths = axes.iter().map(|axis| axis.len);
        let strides = axes.iter().map(|axis| axis.stride);
        let dims = starts.chain(lengths).chain(strides).collect();
        Self { dims, ..*self }.advanced(elements)
    }

    /// Whether its elements follow each other in the file, in row-major order.
    pub fn is_contiguous(&self) -> bool {
        let expected = row_major(self.size());
        (0..self.rank()).all(|dim| self.size()[dim] == 1 || self.strides()[dim] == expected[dim])
    }

    /// Whether a row of the tensor is scattered over the file.
    pub fn is_transposed(&self) -> bool {
        self.file != CONSTANT && self.strides().last().is_some_and(|&stride| stride > 1)
    }
}
