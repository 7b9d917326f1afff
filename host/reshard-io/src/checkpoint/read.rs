//! Reading any box of a tensor from the pieces that hold it.

use std::cmp::Reverse;

use shardwright_reshard_math::{MAX_DIMS, Region, Run, Runs, Window};

use super::{Checkpoint, Piece, Tensor};
use crate::chunks::{CHUNK_BYTES, Chunk, narrowed};
use crate::error::{Error, Result};

/// Reading through a gap this small is cheaper than another system call.
const MAX_GAP: u64 = 4096;

/// One thread's memory for data in flight.
#[derive(Default)]
pub(crate) struct Buffers {
    pub first: Buffer,
    pub second: Buffer,
    pub scratch: Buffer,
}

#[derive(Default)]
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    /// That many bytes, holding whatever they held before.
    pub fn sized(&mut self, len: usize) -> &mut [u8] {
        if self.0.len() < len {
            self.0.resize(len, 0);
        }
        &mut self.0[..len]
    }
}

impl Checkpoint {
    /// Each of the sorted `pieces` of `tensor` that meets `region`, with what they share.
    pub(super) fn meeting<'a>(
        &'a self,
        tensor: &Tensor,
        pieces: &'a [Piece],
        region: &'a Region,
    ) -> impl Iterator<Item = (&'a Piece, Region)> + use<'a> {
        let rows = region.ranges().next().unwrap_or(0..1);
        let top = |piece: &Piece| {
            self.geometry(piece)
                .region
                .start()
                .first()
                .copied()
                .unwrap_or(0)
        };
        let first =
            pieces.partition_point(|piece| top(piece).saturating_add(tensor.tallest) <= rows.start);
        let near = &pieces[first..pieces.partition_point(|piece| top(piece) < rows.end)];
        near.iter()
            .filter_map(|piece| Some((piece, self.geometry(piece).region.intersect(region).ok()??)))
    }

    /// How many stored pieces hold `region`.
    pub(crate) fn pieces_in(&self, tensor: &Tensor, region: &Region) -> usize {
        self.meeting(tensor, &tensor.pieces[..tensor.tiles], region)
            .count()
    }

    /// The file and offset of `region`, if it is stored as one run of bytes.
    pub(crate) fn contiguous(&self, tensor: &Tensor, region: &Region) -> Option<(u32, u64)> {
        let (piece, shared) = self
            .meeting(tensor, &tensor.pieces[..tensor.tiles], region)
            .next()?;
        let geometry = self.geometry(piece);
        if shared != *region || geometry.strides.is_some() {
            return None;
        }
        let stored = narrowed(&geometry.stored, region, &geometry.region);
        let mut runs = Runs::new(
            tensor.info.dtype.size(),
            &stored,
            &Window::whole(*region.size()),
        )
        .ok()?;
        let run = runs.next().filter(|_| runs.next().is_none())?;
        Some((piece.file, piece.offset + run.source))
    }

    pub(crate) fn read_chunk<'b>(
        &self,
        tensor: &Tensor,
        chunk: &Chunk,
        buffer: &'b mut Buffer,
        scratch: &mut Buffer,
    ) -> Result<&'b [u8]> {
        let out = buffer.sized(chunk.bytes);
        self.read(
            tensor,
            &chunk.region,
            &Window::whole(*chunk.region.size()),
            out,
            scratch,
        )?;
        Ok(out)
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
        self.meeting(tensor, &tensor.pieces[..tensor.tiles], region)
            .try_for_each(|(piece, shared)| {
                self.read_piece(
                    tensor,
                    piece,
                    &shared,
                    &narrowed(window, &shared, region),
                    out,
                    scratch,
                )
            })
    }

    /// The same, for a region within one piece.
    pub(super) fn read_piece(
        &self,
        tensor: &Tensor,
        piece: &Piece,
        region: &Region,
        window: &Window,
        out: &mut [u8],
        scratch: &mut Buffer,
    ) -> Result<()> {
        let (geometry, element) = (self.geometry(piece), tensor.info.dtype.size());
        let stored = narrowed(&geometry.stored, region, &geometry.region);
        let reader = self.sources.reader(piece.file)?;
        let read = |buffer: &mut [u8], offset| reader(buffer, piece.offset + offset);
        if let Some(strides) = &geometry.strides {
            let runs = strided_runs(
                u64::from(element.bits() / 8),
                stored.region(),
                strides,
                window,
            );
            return read_runs(read, runs, out, scratch);
        }
        let runs = Runs::new(element, &stored, window)
            .map_err(|error| Error::tensor(tensor.info.name(), error))?;
        read_runs(read, runs, out, scratch)
    }
}

/// Reads runs that lie close together with one call, and lone runs straight into place.
fn read_runs(
    read: impl Fn(&mut [u8], u64) -> Result<()>,
    mut runs: impl Iterator<Item = Run> + Clone,
    out: &mut [u8],
    scratch: &mut Buffer,
) -> Result<()> {
    let place = |run: &Run| run.target as usize..(run.target + run.len) as usize;
    while let Some(first) = runs.next() {
        let (mut end, mut followers) = (first.source + first.len, 0);
        for run in runs.clone() {
            if !(first.source..=end + MAX_GAP).contains(&run.source)
                || run.source + run.len - first.source > CHUNK_BYTES
            {
                break;
            }
            (end, followers) = (end.max(run.source + run.len), followers + 1);
        }
        if followers == 0 {
            read(&mut out[place(&first)], first.source)?;
            continue;
        }
        let span = scratch.sized((end - first.source) as usize);
        read(span, first.source)?;
        for run in std::iter::once(first).chain(runs.by_ref().take(followers)) {
            out[place(&run)]
                .copy_from_slice(&span[(run.source - first.source) as usize..][..run.len as usize]);
        }
    }
    Ok(())
}

/// One run for each element of an array with its own strides, in the order of its storage.
fn strided_runs(
    width: u64,
    stored: &Region,
    strides: &[u64],
    target: &Window,
) -> impl Iterator<Item = Run> + Clone {
    let mut next = Run {
        source: 0,
        target: 0,
        len: width,
    };
    // For each dimension: its length, and its stride in bytes in the source and in the target.
    let mut wheels = [(1, 0, 0); MAX_DIMS];
    let mut target_stride = width;
    for dim in (0..strides.len()).rev() {
        wheels[dim] = (stored.size()[dim], strides[dim] * width, target_stride);
        next.source += stored.start()[dim] * strides[dim] * width;
        next.target += target.region().start()[dim] * target_stride;
        target_stride *= target.shape()[dim];
    }
    wheels.sort_by_key(|&(len, stride, _)| (Reverse(len > 1), stride));
    let mut turned = [0; MAX_DIMS];
    (0..stored.size().elements()).map(move |_| {
        let run = next;
        for (turned, (len, source, target)) in turned.iter_mut().zip(wheels) {
            if *turned + 1 < len {
                (*turned, next.source, next.target) =
                    (*turned + 1, next.source + source, next.target + target);
                break;
            }
            (*turned, next.source, next.target) = (
                0,
                next.source - *turned * source,
                next.target - *turned * target,
            );
        }
        run
    })
}
