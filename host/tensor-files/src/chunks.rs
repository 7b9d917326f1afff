//! Cutting an array into contiguous stretches that fit a core's cache.

use shardwright_reshard_math::{MAX_DIMS, Region, Window};

use crate::Dtype;
use crate::view::WHOLE_BYTE_ELEMENTS;

pub(crate) const CHUNK_BYTES: u64 = 256 * 1024;

/// Boxes that tile `whole`. Each is also one range of its row-major bytes.
#[derive(Clone, Copy)]
pub(crate) struct Chunks {
    whole: Region,
    /// A chunk has one index of each dimension before this, `step` of it, and all of those after.
    dim: usize,
    step: u64,
}

impl Chunks {
    /// Chunks of at most `bytes`. The size of `whole` in bytes must be whole and fit `u64`.
    pub fn new(whole: Region, dtype: Dtype, bytes: u64) -> Self {
        let shape = whole.size();
        let room = u128::from(bytes) * 8;
        let slice_bits = |dim: usize| {
            let elements: u64 = shape.iter().skip(dim + 1).product();
            u128::from(elements) * u128::from(dtype.size().bits())
        };
        let ends_on_byte = |dim| slice_bits(dim).is_multiple_of(8);
        let last = shape.len().saturating_sub(1);
        let dim = (0..last).find(|&dim| slice_bits(dim) <= room || !ends_on_byte(dim));
        let dim = dim.unwrap_or(last);
        let mut step = ((room / slice_bits(dim).max(1)) as u64).max(1);
        if !ends_on_byte(dim) {
            step = (step / WHOLE_BYTE_ELEMENTS).max(1) * WHOLE_BYTE_ELEMENTS;
        }
        Self { whole, dim, step }
    }

    fn per_line(&self) -> u64 {
        let len = self.whole.size().get(self.dim);
        len.map_or(1, |len| len.div_ceil(self.step))
    }

    pub fn count(&self) -> u64 {
        if self.whole.is_empty() {
            return 0;
        }
        self.whole.size()[..self.dim].iter().product::<u64>() * self.per_line()
    }

    pub fn get(&self, number: u64) -> Region {
        let shape = self.whole.size();
        let dims = shape.len();
        let (mut start, mut size) = ([0; MAX_DIMS], [1; MAX_DIMS]);
        start[..dims].copy_from_slice(self.whole.start());
        size[self.dim..dims].copy_from_slice(&shape[self.dim..]);
        let before = number % self.per_line() * self.step;
        start[self.dim] += before;
        size[self.dim] = self.step.min(size[self.dim] - before);
        let mut line = number / self.per_line();
        for dim in (0..self.dim).rev() {
            start[dim] += line % shape[dim];
            line /= shape[dim];
        }
        Region::new(&start[..dims], &size[..dims]).expect("a part of a valid region")
    }

    pub fn iter(self) -> impl Iterator<Item = Region> {
        (0..self.count()).map(move |number| self.get(number))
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
