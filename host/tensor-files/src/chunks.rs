//! Cutting an array into contiguous stretches that fit a core's cache.

use shardwright_reshard_math::{MAX_DIMS, Region, Shape, Window};

use crate::Dtype;
use crate::view::{WHOLE_BYTE_ELEMENTS, flat_index};

pub(crate) const CHUNK_BYTES: u64 = 256 * 1024;

/// A box that is also one range of the array's bytes.
pub struct Chunk {
    pub region: Region,
    pub offset: u64,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Chunks {
    shape: Shape,
    dtype: Dtype,
    /// A chunk has one index of each dimension before this, `step` of it, and all of those after.
    dim: usize,
    step: u64,
}

impl Chunks {
    /// The array's size in bytes must be whole and fit `u64`.
    pub fn new(shape: Shape, dtype: Dtype) -> Self {
        Self::of_at_most(CHUNK_BYTES, shape, dtype)
    }

    pub fn of_at_most(bytes: u64, shape: Shape, dtype: Dtype) -> Self {
        let room = u128::from(bytes) * 8;
        let slice_bits = |dim: usize| {
            let elements: u64 = shape.iter().skip(dim + 1).product();
            u128::from(elements) * u128::from(dtype.size().bits())
        };
        let ends_on_byte = |dim| slice_bits(dim).is_multiple_of(8);
        let last = shape.len().saturating_sub(1);
        let dim = (0..last).find(|&dim| slice_bits(dim) <= room || !ends_on_byte(dim));
        let dim = dim.unwrap_or(last);
        let unit = if ends_on_byte(dim) {
            1
        } else {
            WHOLE_BYTE_ELEMENTS
        };
        let fitting = (room / slice_bits(dim).max(1)) as u64;
        let step = (fitting / unit).max(1) * unit;
        Self {
            shape,
            dtype,
            dim,
            step,
        }
    }

    fn per_line(&self) -> u64 {
        let len = self.shape.get(self.dim);
        len.map_or(1, |len| len.div_ceil(self.step))
    }

    pub fn count(&self) -> u64 {
        if self.shape.elements() == 0 {
            return 0;
        }
        self.shape[..self.dim].iter().product::<u64>() * self.per_line()
    }

    pub fn get(&self, number: u64) -> Chunk {
        let dims = self.shape.len();
        let mut start = [0; MAX_DIMS];
        let mut size = [1; MAX_DIMS];
        size[self.dim..dims].copy_from_slice(&self.shape[self.dim..]);
        start[self.dim] = number % self.per_line() * self.step;
        size[self.dim] = self.step.min(size[self.dim] - start[self.dim]);
        let mut line = number / self.per_line();
        for dim in (0..self.dim).rev() {
            start[dim] = line % self.shape[dim];
            line /= self.shape[dim];
        }
        let region = Region::new(&start[..dims], &size[..dims]).expect("a part of a valid shape");
        Chunk {
            region,
            offset: bytes_of(self.dtype, flat_index(&self.shape, &start)),
            bytes: bytes_of(self.dtype, region.size().elements()) as usize,
        }
    }

    /// The box of each chunk.
    pub fn regions(self) -> impl Iterator<Item = Region> {
        (0..self.count()).map(move |number| self.get(number).region)
    }

    /// The same, where the array is this box of a larger one.
    pub fn regions_in(self, whole: &Region) -> impl Iterator<Item = Region> {
        let own = Region::whole(self.shape);
        self.regions()
            .map(move |part| corresponding(&part, &own, whole))
    }
}

/// The bytes of so many elements of an array whose size is whole and fits `u64`.
pub(crate) fn bytes_of(dtype: Dtype, elements: u64) -> u64 {
    (u128::from(elements) * u128::from(dtype.size().bits()) / 8) as u64
}

/// The part of `to` that stands where `part` stands in `from`. The two are of one size.
pub(crate) fn corresponding(part: &Region, from: &Region, to: &Region) -> Region {
    let mut start = [0; MAX_DIMS];
    for (dim, index) in part.start().iter().enumerate() {
        start[dim] = index - from.start()[dim] + to.start()[dim];
    }
    Region::new(&start[..part.size().len()], part.size()).expect("a part of a valid region")
}

/// The same, within a window.
pub(crate) fn narrowed(window: &Window, part: &Region, from: &Region) -> Window {
    Window::new(*window.shape(), corresponding(part, from, window.region()))
        .expect("a part of a valid window")
}
