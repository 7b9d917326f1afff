//! Arrays that no file holds, and that are worked out from other tensors as they are read.

use std::sync::{Arc, PoisonError, RwLock};

use shardwright_reshard_math::{Region, Window};

use super::transfer::Transfer;
use super::{Sources, StateDict, Tensor};
use crate::Dtype;
use crate::error::{Error, Result};
use crate::parallel::Buffer;
use crate::view::{CONSTANT, View, boxes_of_run, row_major};

/// Such arrays are numbered like files, from here on.
const FIRST: u32 = 1 << 31;

/// Fills the bytes of some elements from the bytes of the same elements of each input.
pub type ElementRule = fn(&[Vec<u8>], &mut [u8]);

#[derive(Debug)]
pub(super) struct Computed {
    inputs: Vec<Tensor>,
    dtype: Dtype,
    rule: ElementRule,
}

/// It only grows, so the views of one checkpoint stay sound while another is derived from it.
#[derive(Debug, Default)]
pub(super) struct ComputedArrays(RwLock<Vec<Arc<Computed>>>);

/// Whether a piece's number is that of a real file.
pub(super) fn is_file(number: u32) -> bool {
    number < FIRST
}

impl ComputedArrays {
    pub fn find(&self, number: u32) -> Option<Arc<Computed>> {
        let index = number.checked_sub(FIRST).filter(|_| number != CONSTANT)?;
        let all = self.0.read().unwrap_or_else(PoisonError::into_inner);
        all.get(index as usize).cloned()
    }
}

fn width(dtype: Dtype) -> u64 {
    u64::from(dtype.size().bits()) / 8
}

impl Computed {
    /// Fills `out` with the array's row-major bytes from `offset` on.
    pub fn read(&self, sources: &Sources, out: &mut [u8], offset: u64) -> Result<()> {
        let first = offset / width(self.dtype);
        let count = out.len() as u64 / width(self.dtype);
        let mut boxes = Vec::new();
        boxes_of_run(
            self.inputs[0].info.shape(),
            first..first + count,
            |at, axes| {
                let start = Vec::from_iter(axes.iter().map(|axis| axis.start));
                let size = Vec::from_iter(axes.iter().map(|axis| axis.len));
                boxes.push((
                    at - first,
                    Region::new(&start, &size).expect("a part of the array"),
                ));
            },
        );
        let mut scratch = Buffer::default();
        let mut inputs = Vec::new();
        for input in &self.inputs {
            let width = width(input.info.dtype());
            let mut bytes = vec![0; (count * width) as usize];
            for (at, region) in &boxes {
                let own = &mut bytes[(at * width) as usize..];
                for (piece, shared) in input.tiles_in(region) {
                    let window =
                        crate::chunks::narrowed(&Window::whole(*region.size()), &shared, region);
                    Transfer::new(&input.info, piece, &shared, &window).run(
                        sources,
                        own,
                        &mut scratch,
                    )?;
                }
            }
            inputs.push(bytes);
        }
        (self.rule)(&inputs, out);
        Ok(())
    }
}

impl StateDict {
    /// A view of type `dtype`, each of whose elements `rule` makes from the same element of `inputs`, which are views
    /// of this checkpoint's files. It counts as one row-major array, so it can be reshaped.
    ///
    /// # Errors
    /// If an input has a hole or an overlap, their shapes differ, or a type is narrower than a byte.
    pub fn computed(
        &self,
        name: &str,
        inputs: Vec<View>,
        dtype: Dtype,
        rule: ElementRule,
    ) -> Result<View> {
        let shape = inputs.first().map(|first| first.shape);
        let is_sound = |view: &View| Some(view.shape) == shape && width(view.dtype) > 0;
        let Some(shape) = shape.filter(|_| inputs.iter().all(is_sound) && width(dtype) > 0) else {
            return Err(Error::tensor(
                name,
                "its parts differ in shape, or are narrower than a byte",
            ));
        };
        let inputs = inputs.into_iter().map(|view| Tensor::whole(name, view));
        let inputs = inputs.collect::<Result<_>>()?;
        let mut all = self
            .sources
            .computed
            .0
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        let number = FIRST + all.len() as u32;
        all.push(Arc::new(Computed {
            inputs,
            dtype,
            rule,
        }));
        Ok(View::stored(number, 0, dtype, shape, &row_major(&shape)))
    }
}
