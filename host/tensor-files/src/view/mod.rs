//! A tensor as boxes of stored arrays.
//!
//! Slicing, joining, stacking and transposing only rewrite the boxes, so a converted tensor is
//! read straight from the source's files, however many steps made it.

mod piece;

use std::collections::BTreeMap;
use std::ops::Range;

use shardwright_reshard_math::{Dims, MAX_DIMS, Region};

use crate::Dtype;
use piece::Axis;
pub(crate) use piece::{CONSTANT, Piece, Sign, WHOLE_BYTE_ELEMENTS, flat_index, row_major};

/// Tensors by name.
pub type Views = BTreeMap<String, View>;

/// Why tensors cannot be combined. The caller adds their name.
pub type Mismatch = String;

/// Pieces may repeat a box, as replicas do, and may leave holes while a tensor is being collected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct View {
    /// The type that it is read as.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Dims,
    /// The boxes that make it up.
    pub pieces: Vec<Piece>,
}

/// The shape with these lengths.
pub fn shape(lengths: &[u64]) -> Result<Dims, Mismatch> {
    Dims::new(lengths).map_err(|error| error.to_string())
}

impl View {
    /// An array in a file.
    pub fn stored(file: u32, offset: u64, dtype: Dtype, shape: Dims, strides: &[u64]) -> Self {
        let piece = Piece::new(file, dtype, offset, &Region::whole(shape), strides);
        let pieces = Vec::from_iter((shape.elements() > 0).then_some(piece));
        Self {
            dtype,
            shape,
            pieces,
        }
    }

    /// A tensor whose elements all have these bits.
    pub fn constant(dtype: Dtype, shape: Dims, bits: u64) -> Self {
        Self::stored(CONSTANT, bits, dtype, shape, &[0; MAX_DIMS])
    }

    /// The length of its first dimension.
    pub fn rows(&self) -> u64 {
        self.shape.first().copied().unwrap_or(0)
    }

    /// The same values, rounded from those that are stored.
    pub fn cast(&self, dtype: Dtype) -> Self {
        let mut cast = self.clone();
        cast.dtype = dtype;
        cast
    }

    fn with(&self, lengths: &[u64], pieces: impl IntoIterator<Item = Piece>) -> Self {
        Self {
            dtype: self.dtype,
            shape: Dims::new(lengths).expect("no more elements than a valid shape"),
            pieces: Vec::from_iter(pieces),
        }
    }

    /// The same stored elements, with a change to the axes of every piece.
    fn with_axes(&self, lengths: &[u64], change: impl Fn(&mut Vec<Axis>)) -> Self {
        let pieces = self.pieces.iter().map(|piece| {
            let mut axes = piece.axes();
            change(&mut axes);
            piece.with_axes(0, &axes)
        });
        self.with(lengths, pieces)
    }

    /// A box that lies within the tensor.
    pub fn crop(&self, region: &Region) -> Self {
        if *region.size() == self.shape {
            return self.clone();
        }
        let meeting = self.pieces.iter().filter(|piece| piece.meets(region));
        let pieces = meeting.map(|piece| {
            let mut axes = piece.axes();
            let mut skipped = 0;
            for (axis, range) in axes.iter_mut().zip(region.ranges()) {
                let first = axis.start.max(range.start);
                skipped += (first - axis.start) * axis.stride;
                axis.len = axis.end().min(range.end) - first;
                axis.start = first - range.start;
            }
            piece.with_axes(skipped, &axes)
        });
        self.with(region.size(), pieces)
    }

    /// A range of one dimension.
    pub fn slice(&self, dim: usize, range: Range<u64>) -> Result<Self, Mismatch> {
        let shape = &self.shape;
        if dim >= shape.len() || range.start > range.end || range.end > shape[dim] {
            return Err(format!("{shape:?} has no {range:?} in dimension {dim}"));
        }
        let (mut start, mut size) = (vec![0; shape.len()], shape.to_vec());
        (start[dim], size[dim]) = (range.start, range.end - range.start);
        Ok(self.crop(&Region::new(&start, &size).expect("a part of a valid shape")))
    }

    /// Part `index` of `count` equal ones.
    pub fn part(&self, dim: usize, index: u64, count: u64) -> Result<Self, Mismatch> {
        let shape = &self.shape;
        if dim >= shape.len() || count == 0 || !shape[dim].is_multiple_of(count) {
            return Err(format!(
                "{shape:?} cannot be cut into {count} equal parts in dimension {dim}"
            ));
        }
        let len = shape[dim] / count;
        self.slice(dim, index * len..(index + 1) * len)
    }

    /// Every second row, from row `first`, of an even number of rows.
    pub fn alternate_rows(&self, first: u64) -> Self {
        let pieces = self.pieces.iter().filter_map(|piece| {
            let mut axes = piece.axes();
            let rows = *axes.first()?;
            let [from, to] = [rows.start, rows.end()].map(|row| (row + 1 - first) / 2);
            axes[0] = Axis::new(from, to - from, 2 * rows.stride);
            let skipped = 2 * from + first - rows.start;
            (from < to).then(|| piece.with_axes(skipped * rows.stride, &axes))
        });
        let mut lengths = self.shape.to_vec();
        if let Some(rows) = lengths.first_mut() {
            *rows /= 2;
        }
        self.with(&lengths, pieces)
    }

    /// This tensor as the box at `start` of a larger one, whose rest is left as a hole.
    pub fn placed(&self, whole: Dims, start: &[u64]) -> Self {
        self.with_axes(&whole, |axes| {
            for (axis, start) in axes.iter_mut().zip(start) {
                axis.start += start;
            }
        })
    }

    /// The same, as part `index` of `count` equal ones.
    pub fn as_part(&self, dim: usize, index: u64, count: u64) -> Result<Self, Mismatch> {
        let (mut start, mut whole) = (vec![0; self.shape.len()], self.shape.to_vec());
        let missing = || format!("{:?} has no dimension {dim}", self.shape);
        let len = whole.get_mut(dim).ok_or_else(missing)?;
        *len = len.checked_mul(count).ok_or("it is too large")?;
        start[dim] = index * self.shape[dim];
        Ok(self.placed(shape(&whole)?, &start))
    }

    /// Takes in another's pieces of the same tensor.
    pub fn merge(&mut self, other: Self) -> Result<(), Mismatch> {
        if (self.dtype, self.shape) != (other.dtype, other.shape) {
            return Err(self.unlike(&other));
        }
        self.pieces.extend(other.pieces);
        Ok(())
    }

    fn unlike(&self, other: &Self) -> Mismatch {
        let [ours, theirs] = [self, other].map(|view| format!("{} {:?}", view.dtype, view.shape));
        format!("its parts do not match: {ours} and {theirs}")
    }

    /// Joins tensors along their rows.
    pub fn concat(parts: &[Self]) -> Result<Self, Mismatch> {
        let first = parts.first().filter(|first| !first.shape.is_empty());
        let first = first.ok_or("it has no rows")?;
        let mut rows = 0u64;
        for part in parts {
            if part.dtype != first.dtype || part.shape.get(1..) != first.shape.get(1..) {
                return Err(first.unlike(part));
            }
            rows = rows.checked_add(part.rows()).ok_or("it is too large")?;
        }
        let whole = shape(&[&[rows], &first.shape[1..]].concat())?;
        let mut pieces = Vec::new();
        let mut row = 0;
        for part in parts {
            pieces.append(&mut part.placed(whole, &[row]).pieces);
            row += part.rows();
        }
        Ok(first.with(&whole, pieces))
    }

    /// Joins tensors along a new first dimension.
    pub fn stack(parts: &[Self]) -> Result<Self, Mismatch> {
        let raised = parts.iter().map(|part| {
            let whole = shape(&[&[1], &part.shape[..]].concat())?;
            Ok(part.with_axes(&whole, |axes| axes.insert(0, Axis::new(0, 1, 0))))
        });
        Self::concat(&raised.collect::<Result<Vec<_>, Mismatch>>()?)
    }

    /// The tensors along the first dimension.
    pub fn unstack(&self) -> Result<Vec<Self>, Mismatch> {
        /// Far above the layers or experts of any model.
        const MAX_STACKED: u64 = 1 << 16;
        let shape = &self.shape;
        if !(1..=MAX_STACKED).contains(&self.rows()) {
            let problem = format!("{shape:?} is not a stack of 1 to {MAX_STACKED} tensors");
            return Err(problem);
        }
        let mut parts = vec![self.with(&shape[1..], []); self.rows() as usize];
        for piece in &self.pieces {
            let axes = piece.axes();
            for row in 0..axes[0].len {
                let inner = piece.with_axes(row * axes[0].stride, &axes[1..]);
                parts[(axes[0].start + row) as usize].pieces.push(inner);
            }
        }
        Ok(parts)
    }

    /// With its dimensions in reverse order.
    pub fn transposed(&self) -> Self {
        let lengths = Vec::from_iter(self.shape.iter().rev().copied());
        self.with_axes(&lengths, |axes| axes.reverse())
    }

    /// Without its last rows, or with rows of zeros added.
    pub fn with_rows(&self, rows: u64) -> Result<Self, Mismatch> {
        if rows <= self.rows() || self.shape.is_empty() {
            return self.slice(0, 0..rows);
        }
        let padding = shape(&[&[rows - self.rows()], &self.shape[1..]].concat())?;
        Self::concat(&[self.clone(), Self::constant(self.dtype, padding, 0)])
    }

    /// The same elements in row-major order. Each piece must be one run of them.
    pub fn reshaped(&self, lengths: &[u64]) -> Result<Self, Mismatch> {
        let target = shape(lengths)?;
        if target == self.shape {
            return Ok(self.clone());
        }
        if target.elements() != self.shape.elements() {
            return Err(format!("{:?} cannot be seen as {target:?}", self.shape));
        }
        let mut pieces = Vec::new();
        for piece in &self.pieces {
            let outermost = piece.size().iter().position(|&len| len > 1);
            let inner = outermost.map_or(self.shape.len(), |dim| dim + 1);
            let is_one_run = piece.is_contiguous() || piece.file == CONSTANT;
            if piece.size()[inner..] != self.shape[inner..] || !is_one_run {
                return Err("it is not stored contiguously".into());
            }
            let first = flat_index(&self.shape, piece.start());
            let run = first..first + piece.size().iter().product::<u64>();
            boxes_of_run(&target, run, |at, axes| {
                pieces.push(piece.with_axes(at - first, axes))
            });
        }
        Ok(self.with(&target, pieces))
    }
}

/// Calls `found` with each of the few boxes that make up a run of a row-major array's elements,
/// and the number of the box's first element.
pub(crate) fn boxes_of_run(
    lengths: &[u64],
    mut run: Range<u64>,
    mut found: impl FnMut(u64, &[Axis]),
) {
    let strides = row_major(lengths);
    while !run.is_empty() {
        let axis = |(len, stride)| Axis::new(run.start / stride % len, 1, stride);
        let mut axes = Vec::from_iter(lengths.iter().zip(strides).map(axis));
        // Grow from the last dimension outwards, for as long as the box has all of the inner ones.
        let mut elements = 1;
        for (axis, &len) in axes.iter_mut().zip(lengths).rev() {
            axis.len = (len - axis.start).min((run.end - run.start) / elements);
            elements *= axis.len;
            if axis.len < len {
                break;
            }
        }
        found(run.start, &axes);
        run.start += elements;
    }
}
