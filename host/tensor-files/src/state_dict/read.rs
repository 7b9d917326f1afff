//! Reading any box of a tensor from the pieces that hold it.

use shardwright_reshard_math::{Region, Window};

use super::transfer::Transfer;
use super::{StateDict, Tensor, round};
use crate::Dtype;
use crate::chunks::{bytes_of, narrowed};
use crate::error::{Error, Result};
use crate::parallel::{Buffer, Buffers};
use crate::view::View;

impl StateDict {
    /// How many stored pieces hold `region`.
    pub fn pieces_in(&self, tensor: &Tensor, region: &Region) -> usize {
        tensor.tiles_in(region).count()
    }

    /// The row-major bytes of a box that is small enough to hold at once.
    pub(crate) fn read_chunk<'b>(
        &self,
        tensor: &Tensor,
        region: &Region,
        buffer: &'b mut Buffer,
        scratch: &mut Buffer,
    ) -> Result<&'b [u8]> {
        let out = buffer.sized(bytes_of(tensor.info.dtype(), region.size().elements()) as usize);
        self.read(tensor, region, &Window::whole(*region.size()), out, scratch)?;
        Ok(out)
    }

    /// Hands the row-major bytes of a view of this checkpoint's files to `sink`, a chunk at a time.
    pub fn stream(
        &self,
        name: &str,
        view: View,
        buffers: &mut Buffers,
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let tensor = Tensor::whole(name, view)?;
        self.stream_region(&tensor, &tensor.region(), buffers, sink)
    }

    /// The same for a box of a tensor.
    pub(crate) fn stream_region(
        &self,
        tensor: &Tensor,
        region: &Region,
        buffers: &mut Buffers,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        for chunk in tensor.chunks(*region).iter() {
            sink(self.read_chunk(tensor, &chunk, &mut buffers.first, &mut buffers.scratch)?)?;
        }
        Ok(())
    }

    /// The values of a small floating-point view.
    pub fn numbers(&self, name: &str, view: &View) -> Result<Vec<f64>> {
        if !round::can_round(view.dtype) {
            let problem = format!("it is {}, and not a floating-point number", view.dtype);
            return Err(Error::tensor(name, problem));
        }
        let mut numbers = Vec::new();
        let sink = |bytes: &[u8]| {
            numbers.extend(bytes.as_chunks().0.iter().copied().map(f64::from_le_bytes));
            Ok(())
        };
        self.stream(name, view.cast(Dtype::F64), &mut Buffers::default(), sink)?;
        Ok(numbers)
    }

    /// Whether a view of this checkpoint's files has the bits of a view of another's.
    pub fn same_bits(&self, name: &str, ours: &View, other: &Self, theirs: &View) -> Result<bool> {
        let ours = Tensor::whole(name, ours.clone())?;
        let theirs = Tensor::whole(name, theirs.clone())?;
        if ours.info != theirs.info {
            return Ok(false);
        }
        let mut buffers = Buffers::default();
        for chunk in ours.chunks(ours.region()).iter() {
            let a = self.read_chunk(&ours, &chunk, &mut buffers.first, &mut buffers.scratch)?;
            let b = other.read_chunk(&theirs, &chunk, &mut buffers.second, &mut buffers.scratch)?;
            if a != b {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads `region` of the tensor into `window` of the array `out`.
    pub(crate) fn read(
        &self,
        tensor: &Tensor,
        region: &Region,
        window: &Window,
        out: &mut [u8],
        scratch: &mut Buffer,
    ) -> Result<()> {
        for (piece, shared) in tensor.tiles_in(region) {
            let window = narrowed(window, &shared, region);
            let transfer = Transfer::new(&tensor.info, piece, &shared, &window);
            transfer.run(&self.sources, out, scratch)?;
        }
        Ok(())
    }
}
