//! Reading any box of a tensor from the pieces that hold it.

use std::cmp::Reverse;

use shardwright_reshard_math::{CopyError, MAX_DIMS, Region, Run, Shape, Window};

use super::walk::{self, Walk, Wheel};
use super::{StateDict, Tensor, round};
use crate::Dtype;
use crate::chunks::{CHUNK_BYTES, Chunk, Chunks, corresponding, narrowed};
use crate::error::{Error, Result};
use crate::view::{CONSTANT, Piece, Sign, View, row_major};

/// Reading through a gap this small is cheaper than another system call.
const MAX_GAP: u64 = 4096;

/// One thread's memory for data in flight.
#[derive(Default)]
pub struct Buffers {
    pub(crate) first: Buffer,
    pub(crate) second: Buffer,
    pub(crate) scratch: Buffer,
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

/// A box of a piece, and where it goes in a row-major array.
struct Transfer {
    /// Elements before the first, from the piece's offset and from the array's start.
    source: u64,
    target: u64,
    wheels: [Wheel; MAX_DIMS],
    dims: usize,
}

impl Transfer {
    fn new(piece: &Piece, region: &Region, window: &Window) -> Self {
        let strides = row_major(window.shape());
        let mut transfer = Self {
            source: piece.skew.into(),
            target: 0,
            wheels: [Wheel::default(); MAX_DIMS],
            dims: region.size().len(),
        };
        for (dim, &source) in piece.strides().iter().enumerate() {
            transfer.source += (region.start()[dim] - piece.start()[dim]) * source;
            transfer.target += window.region().start()[dim] * strides[dim];
            transfer.wheels[dim] = Wheel {
                len: region.size()[dim],
                source,
                target: strides[dim],
            };
        }
        transfer
    }

    fn runs(&self, dtype: Dtype) -> Option<Walk> {
        Walk::new(
            dtype.size().bits().into(),
            self.source,
            self.target,
            &self.wheels[..self.dims],
        )
    }
}

/// Whether the bytes in a file are those of the tensor, a row at a time.
fn is_verbatim(piece: &Piece, dtype: Dtype) -> bool {
    piece.file != CONSTANT
        && piece.stored == dtype
        && piece.sign == Sign::default()
        && !piece.is_transposed()
}

impl StateDict {
    /// Each of the sorted `pieces` of `tensor` that meets `region`, with what they share.
    pub(super) fn meeting<'a>(
        &'a self,
        tensor: &Tensor,
        pieces: &'a [Piece],
        region: &'a Region,
    ) -> impl Iterator<Item = (&'a Piece, Region)> + use<'a> {
        let rows = region.ranges().next().unwrap_or(0..1);
        let top = |piece: &Piece| piece.start().first().copied().unwrap_or(0);
        let first =
            pieces.partition_point(|piece| top(piece).saturating_add(tensor.tallest) <= rows.start);
        let near = &pieces[first..pieces.partition_point(|piece| top(piece) < rows.end)];
        let meets = |piece: &&Piece| {
            let spans = piece.start().iter().zip(piece.size());
            spans
                .zip(region.ranges())
                .all(|((&start, &len), range)| start < range.end && range.start < start + len)
        };
        near.iter()
            .filter(meets)
            .filter_map(|piece| Some((piece, piece.region().intersect(region).ok()??)))
    }

    /// How many stored pieces hold `region`.
    pub fn pieces_in(&self, tensor: &Tensor, region: &Region) -> usize {
        self.meeting(tensor, &tensor.pieces[..tensor.tiles], region)
            .count()
    }

    /// The file and offset of `region`, if it is stored as one run of bytes.
    pub(crate) fn contiguous(&self, tensor: &Tensor, region: &Region) -> Option<(u32, u64)> {
        let (piece, shared) = self
            .meeting(tensor, &tensor.pieces[..tensor.tiles], region)
            .next()?;
        if shared != *region || !is_verbatim(piece, tensor.info.dtype()) {
            return None;
        }
        let mut runs =
            Transfer::new(piece, region, &Window::whole(*region.size())).runs(piece.stored)?;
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

    /// Hands the row-major bytes of a view of this checkpoint's files to `sink`, a chunk at a time.
    pub fn stream(
        &self,
        name: &str,
        view: View,
        buffers: &mut Buffers,
        sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let tensor = Tensor::whole(name, view)?;
        self.stream_region(&tensor, &Region::whole(tensor.info.dims()), buffers, sink)
    }

    /// The same for a box of a tensor.
    pub(crate) fn stream_region(
        &self,
        tensor: &Tensor,
        region: &Region,
        buffers: &mut Buffers,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        tensor
            .chunks(*region.size())
            .iter()
            .try_for_each(|mut chunk| {
                chunk.region = corresponding(&chunk.region, &Region::whole(*region.size()), region);
                sink(self.read_chunk(tensor, &chunk, &mut buffers.first, &mut buffers.scratch)?)
            })
    }

    /// The values of a small floating-point view.
    pub fn numbers(&self, name: &str, view: &View) -> Result<Vec<f64>> {
        if !round::can_round(view.dtype) {
            return Err(Error::tensor(
                name,
                format!("it is {}, and not a floating-point number", view.dtype),
            ));
        }
        let mut numbers = Vec::new();
        self.stream(
            name,
            view.cast(Dtype::F64),
            &mut Buffers::default(),
            |bytes| {
                numbers.extend(
                    bytes
                        .as_chunks()
                        .0
                        .iter()
                        .map(|&bytes| f64::from_le_bytes(bytes)),
                );
                Ok(())
            },
        )?;
        Ok(numbers)
    }

    /// Whether a view of this checkpoint's files has the bits of a view of another's.
    pub fn same_bits(&self, name: &str, ours: &View, other: &Self, theirs: &View) -> Result<bool> {
        let (ours, theirs) = (
            Tensor::whole(name, ours.clone())?,
            Tensor::whole(name, theirs.clone())?,
        );
        if ours.info != theirs.info {
            return Ok(false);
        }
        let Buffers {
            first,
            second,
            scratch,
        } = &mut Buffers::default();
        for chunk in ours.chunks(ours.info.dims()).iter() {
            if self.read_chunk(&ours, &chunk, first, scratch)?
                != other.read_chunk(&theirs, &chunk, second, scratch)?
            {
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
        let (dtype, transfer) = (tensor.info.dtype(), Transfer::new(piece, region, window));
        let inside_byte = || Error::tensor(tensor.info.name(), CopyError::InsideByte);
        if !is_verbatim(piece, dtype) && dtype.size().bits() < 8 {
            return Err(inside_byte());
        }
        if piece.file == CONSTANT {
            fill(piece, dtype, transfer, out);
            return Ok(());
        }
        let reader = self.sources.reader(piece.file)?;
        let read = |buffer: &mut [u8], offset| reader(buffer, piece.offset + offset);
        if is_verbatim(piece, dtype) {
            let runs = transfer.runs(dtype).ok_or_else(inside_byte)?;
            let span = if runs.clone().nth(1).is_some() {
                CHUNK_BYTES
            } else {
                0
            };
            return read_runs(read, runs, out, scratch.sized(span as usize));
        }
        read_in_stored_order(read, piece, dtype, transfer, out, scratch)
    }
}

fn width(dtype: Dtype) -> usize {
    dtype.size().bits() as usize / 8
}

fn fill(piece: &Piece, dtype: Dtype, mut transfer: Transfer, out: &mut [u8]) {
    let mut element = piece.offset.to_le_bytes();
    if piece.stored != dtype {
        round::round(
            piece.stored,
            &piece.offset.to_le_bytes()[..width(piece.stored)],
            dtype,
            &mut element,
        );
    }
    let out = &mut out[transfer.target as usize * width(dtype)..];
    walk::scatter(
        width(dtype),
        &element,
        out,
        &mut transfer.wheels[..transfer.dims],
    );
}

/// For a piece that is transposed or whose elements change: blocks are read as the file has them,
/// and rearranged in memory.
fn read_in_stored_order(
    read: impl Fn(&mut [u8], u64) -> Result<()>,
    piece: &Piece,
    dtype: Dtype,
    mut transfer: Transfer,
    out: &mut [u8],
    scratch: &mut Buffer,
) -> Result<()> {
    let wheels = &mut transfer.wheels[..transfer.dims];
    wheels.sort_by_key(|wheel| (wheel.len > 1, Reverse(wheel.source)));
    let lengths =
        Shape::new(&Vec::from_iter(wheels.iter().map(|wheel| wheel.len))).expect("a region's size");
    let wider = std::cmp::max_by_key(piece.stored, dtype, |&dtype| width(dtype));
    let (span, rest) = scratch
        .sized(3 * CHUNK_BYTES as usize)
        .split_at_mut(CHUNK_BYTES as usize);
    let (stored, rounded) = rest.split_at_mut(CHUNK_BYTES as usize);
    for block in Chunks::new(lengths, wider).iter() {
        let (size, packed) = (block.region.size(), row_major(block.region.size()));
        let (mut source, mut target) = (transfer.source, transfer.target);
        let (mut gather, mut scatter) = (Vec::new(), Vec::new());
        for (dim, wheel) in wheels.iter().enumerate() {
            source += block.region.start()[dim] * wheel.source;
            target += block.region.start()[dim] * wheel.target;
            gather.push(Wheel {
                len: size[dim],
                source: wheel.source,
                target: packed[dim],
            });
            scatter.push(Wheel {
                len: size[dim],
                source: packed[dim],
                target: wheel.target,
            });
        }
        let mut elements = &mut stored[..size.elements() as usize * width(piece.stored)];
        let runs =
            Walk::new(piece.stored.size().bits().into(), source, 0, &gather).expect("whole bytes");
        read_runs(&read, runs, elements, span)?;
        round::apply_sign(piece.stored, piece.sign, elements);
        if piece.stored != dtype {
            round::round(piece.stored, elements, dtype, rounded);
            elements = &mut *rounded;
        }
        walk::scatter(
            width(dtype),
            elements,
            &mut out[target as usize * width(dtype)..],
            &mut scatter,
        );
    }
    Ok(())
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
        let (mut end, mut followers) = (first.source + first.len, 0);
        for run in runs.clone() {
            if !(first.source..=end + MAX_GAP).contains(&run.source)
                || run.source + run.len - first.source > span.len() as u64
            {
                break;
            }
            (end, followers) = (end.max(run.source + run.len), followers + 1);
        }
        if followers == 0 {
            read(&mut out[place(&first)], first.source)?;
            continue;
        }
        let span = &mut span[..(end - first.source) as usize];
        read(span, first.source)?;
        for run in std::iter::once(first).chain(runs.by_ref().take(followers)) {
            out[place(&run)]
                .copy_from_slice(&span[(run.source - first.source) as usize..][..run.len as usize]);
        }
    }
    Ok(())
}
