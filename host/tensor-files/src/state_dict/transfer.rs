//! Reading a box of one piece into an array in memory.

use std::cmp::Reverse;

use shardwright_reshard_math::{CopyError, Dims, MAX_DIMS, Region, Run, Window};

use super::walk::{self, Walk, Wheel};
use super::{Sources, round};
use crate::chunks::{CHUNK_BYTES, Chunks};
use crate::error::{Error, Result};
use crate::parallel::Buffer;
use crate::view::{CONSTANT, Piece, Sign, row_major};
use crate::{Dtype, TensorInfo};

/// Reading through a gap this small is cheaper than another system call.
const MAX_GAP: u64 = 4096;

/// A box of a piece, and where it goes in a row-major array.
pub(super) struct Transfer<'a> {
    tensor: &'a TensorInfo,
    piece: &'a Piece,
    /// Elements before the first, from the piece's offset and from the array's start.
    source: u64,
    target: u64,
    wheels: [Wheel; MAX_DIMS],
    dims: usize,
}

impl<'a> Transfer<'a> {
    /// Takes the part `from` of a piece of the tensor to the window `to`.
    pub fn new(tensor: &'a TensorInfo, piece: &'a Piece, from: &Region, to: &Window) -> Self {
        let strides = row_major(to.shape());
        let mut transfer = Self {
            tensor,
            piece,
            source: piece.skew.into(),
            target: 0,
            wheels: [Wheel::default(); MAX_DIMS],
            dims: from.size().len(),
        };
        for (dim, &source) in piece.strides().iter().enumerate() {
            transfer.source += (from.start()[dim] - piece.start()[dim]) * source;
            transfer.target += to.region().start()[dim] * strides[dim];
            transfer.wheels[dim] = Wheel::new(from.size()[dim], source, strides[dim]);
        }
        transfer
    }

    /// The runs of bytes to copy, if the file has the tensor's own bytes, a row at a time.
    pub fn runs(&self) -> Option<Walk> {
        let piece = self.piece;
        let is_unchanged = piece.stored == self.tensor.dtype() && piece.sign == Sign::default();
        if piece.file == CONSTANT || piece.is_transposed() || !is_unchanged {
            return None;
        }
        let bits = piece.stored.size().bits().into();
        Walk::new(bits, self.source, self.target, &self.wheels[..self.dims])
    }

    pub fn run(mut self, sources: &Sources, out: &mut [u8], scratch: &mut Buffer) -> Result<()> {
        let piece = self.piece;
        let runs = self.runs();
        if runs.is_none() && self.tensor.dtype().size().bits() < 8 {
            return Err(Error::tensor(self.tensor.name(), CopyError::InsideByte));
        }
        if piece.file == CONSTANT {
            self.fill(out);
            return Ok(());
        }
        if let Some(computed) = sources.computed.find(piece.file) {
            return self.copy(
                |buffer, offset| computed.read(sources, buffer, offset),
                runs,
                out,
                scratch,
            );
        }
        self.copy(sources.reader(piece.file)?, runs, out, scratch)
    }

    fn copy(
        mut self,
        reader: impl Fn(&mut [u8], u64) -> Result<()>,
        runs: Option<Walk>,
        out: &mut [u8],
        scratch: &mut Buffer,
    ) -> Result<()> {
        let piece = self.piece;
        let read = |buffer: &mut [u8], offset| reader(buffer, piece.offset + offset);
        let Some(runs) = runs else {
            return self.rearrange(read, out, scratch);
        };
        let is_one_run = runs.clone().nth(1).is_none();
        let span = if is_one_run { 0 } else { CHUNK_BYTES as usize };
        read_runs(read, runs, out, scratch.sized(span))
    }

    fn fill(&mut self, out: &mut [u8]) {
        let (stored, dtype) = (self.piece.stored, self.tensor.dtype());
        let bits = self.piece.offset.to_le_bytes();
        let mut element = bits;
        if stored != dtype {
            round::round(stored, &bits[..width(stored)], dtype, &mut element);
        }
        let out = &mut out[self.target as usize * width(dtype)..];
        walk::scatter(width(dtype), &element, out, &mut self.wheels[..self.dims]);
    }

    /// For a piece that is transposed or whose elements change: blocks are read as the file has
    /// them, and rearranged in memory.
    fn rearrange(
        &mut self,
        read: impl Fn(&mut [u8], u64) -> Result<()>,
        out: &mut [u8],
        scratch: &mut Buffer,
    ) -> Result<()> {
        let (stored, dtype) = (self.piece.stored, self.tensor.dtype());
        let wheels = &mut self.wheels[..self.dims];
        wheels.sort_by_key(|wheel| (wheel.len > 1, Reverse(wheel.source)));
        let lengths = Vec::from_iter(wheels.iter().map(|wheel| wheel.len));
        let whole = Region::whole(Dims::new(&lengths).expect("a region's size"));
        let wider = std::cmp::max_by_key(stored, dtype, |&dtype| width(dtype));
        let third = CHUNK_BYTES as usize;
        let (span, rest) = scratch.sized(3 * third).split_at_mut(third);
        let (unrounded, rounded) = rest.split_at_mut(third);
        for block in Chunks::new(whole, wider, CHUNK_BYTES).iter() {
            let packed = row_major(block.size());
            let (mut source, mut target) = (self.source, self.target);
            let (mut gather, mut scatter) = (Vec::new(), Vec::new());
            for (dim, wheel) in wheels.iter().enumerate() {
                source += block.start()[dim] * wheel.source;
                target += block.start()[dim] * wheel.target;
                gather.push(Wheel::new(block.size()[dim], wheel.source, packed[dim]));
                scatter.push(Wheel::new(block.size()[dim], packed[dim], wheel.target));
            }
            let mut elements = &mut unrounded[..block.size().elements() as usize * width(stored)];
            let runs = Walk::new(stored.size().bits().into(), source, 0, &gather);
            read_runs(&read, runs.expect("whole bytes"), elements, span)?;
            round::apply_sign(stored, self.piece.sign, elements);
            if stored != dtype {
                let rounded = &mut rounded[..block.size().elements() as usize * width(dtype)];
                round::round(stored, elements, dtype, rounded);
                if let Some(value) = round::overflow(stored, elements, dtype, rounded) {
                    let problem = format!(
                        "it holds {value:e}, which would be infinite as {dtype}; choose a wider type"
                    );
                    return Err(Error::tensor(self.tensor.name(), problem));
                }
                elements = rounded;
            }
            let out = &mut out[target as usize * width(dtype)..];
            walk::scatter(width(dtype), elements, out, &mut scatter);
        }
        Ok(())
    }
}

fn width(dtype: Dtype) -> usize {
    dtype.size().bits() as usize / 8
}

/// Reads runs that lie close together with one call into `span`, and lone runs straight into place.
fn read_runs(
    read: impl Fn(&mut [u8], u64) -> Result<()>,
    mut runs: Walk,
    out: &mut [u8],
    span: &mut [u8],
) -> Result<()> {
    let place = |run: &Run| run.target as usize..(run.target + run.len) as usize;
    while let Some(first) = runs.next() {
        let mut end = first.source + first.len;
        let mut followers = 0;
        for run in runs.clone() {
            let is_near = (first.source..=end + MAX_GAP).contains(&run.source);
            if !is_near || run.source + run.len - first.source > span.len() as u64 {
                break;
            }
            end = end.max(run.source + run.len);
            followers += 1;
        }
        if followers == 0 {
            read(&mut out[place(&first)], first.source)?;
            continue;
        }
        let span = &mut span[..(end - first.source) as usize];
        read(span, first.source)?;
        for run in std::iter::once(first).chain(runs.by_ref().take(followers)) {
            let from = (run.source - first.source) as usize;
            out[place(&run)].copy_from_slice(&span[from..][..run.len as usize]);
        }
    }
    Ok(())
}
