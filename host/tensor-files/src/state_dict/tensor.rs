//! A named view whose pieces are sorted for reading.

use shardwright_reshard_math::{Region, Window};

use super::computed::is_file;
use super::coverage::{self, Flaw};
use super::transfer::Transfer;
use crate::TensorInfo;
use crate::chunks::{CHUNK_BYTES, Chunks};
use crate::error::{Error, Result};
use crate::view::{Piece, View};

/// A chunk of a transposed tensor takes a little from every stored row, so few large ones are
/// read much faster than many small ones.
const TRANSPOSED_CHUNK_BYTES: u64 = 2 << 20;

/// A whole tensor, with the pieces that hold it.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name, type and shape.
    pub info: TensorInfo,
    /// First the pieces that tile the tensor, sorted by region, then further copies of them.
    pub(super) pieces: Vec<Piece>,
    pub(super) tiles: usize,
    /// The leading dimensions in which every piece has one index, as in a stack of layers and experts.
    stacked: u8,
    /// The longest side of any piece in the next one, which bounds the search for those that meet a region.
    tallest: u64,
    chunk_bytes: u64,
}

impl Tensor {
    pub(super) fn without_pieces(info: TensorInfo) -> Self {
        Self {
            info,
            pieces: Vec::new(),
            tiles: 0,
            stacked: 0,
            tallest: 0,
            chunk_bytes: CHUNK_BYTES,
        }
    }

    /// Fails unless the view holds every element.
    pub fn whole(name: &str, view: View) -> Result<Self> {
        let info = TensorInfo::with_shape(name.into(), view.dtype, view.shape)?;
        let mut tensor = Self::without_pieces(info);
        tensor.pieces = view.pieces;
        let problem = match tensor.arrange() {
            None => return Ok(tensor),
            Some(Flaw::Hole(hole)) => format!("no file holds {hole} of it"),
            Some(Flaw::Overlap(..)) => "its shards overlap".into(),
        };
        Err(Error::tensor(name, problem))
    }

    pub(crate) fn view(&self) -> View {
        View {
            dtype: self.info.dtype(),
            shape: self.info.dims(),
            pieces: self.pieces.clone(),
        }
    }

    /// All of it.
    pub(crate) fn region(&self) -> Region {
        Region::whole(self.info.dims())
    }

    /// Each of the tiling pieces that meets `region`, with what they share.
    pub(super) fn tiles_in(&self, region: &Region) -> impl Iterator<Item = (&Piece, Region)> {
        self.meeting(&self.pieces[..self.tiles], region)
    }

    /// The same for any of its pieces that are sorted.
    pub(super) fn meeting<'a>(
        &self,
        pieces: &'a [Piece],
        region: &Region,
    ) -> impl Iterator<Item = (&'a Piece, Region)> {
        let mut near = pieces;
        for (dim, range) in region
            .ranges()
            .enumerate()
            .take(usize::from(self.stacked) + 1)
        {
            let longest = if dim < self.stacked.into() {
                1
            } else {
                self.tallest
            };
            let is_before =
                |piece: &Piece| piece.start()[dim].saturating_add(longest) <= range.start;
            near = &near[..near.partition_point(|piece| piece.start()[dim] < range.end)];
            near = &near[near.partition_point(is_before)..];
            // The pieces of several indexes are not sorted by the next dimension.
            if range.end - range.start != 1 {
                break;
            }
        }
        near.iter()
            .filter(|piece| piece.meets(region))
            .filter_map(|piece| Some((piece, piece.region().intersect(region).ok()??)))
    }

    /// The file and offset of `region`, if it is stored as one run of bytes.
    pub(crate) fn contiguous(&self, region: &Region) -> Option<(u32, u64)> {
        let first = self.tiles_in(region).next();
        let (piece, _) = first.filter(|(piece, shared)| shared == region && is_file(piece.file))?;
        let window = Window::whole(*region.size());
        let mut runs = Transfer::new(&self.info, piece, region, &window).runs()?;
        let run = runs.next().filter(|_| runs.next().is_none())?;
        Some((piece.file, piece.offset + run.source))
    }

    /// How best to cut a box that is filled from this tensor.
    pub(crate) fn chunks(&self, whole: Region) -> Chunks {
        Chunks::new(whole, self.info.dtype(), self.chunk_bytes)
    }

    /// Sorts the pieces, moves all but the first of each region to the end, and checks the rest.
    pub(super) fn arrange(&mut self) -> Option<Flaw> {
        self.pieces.sort_by(|a, b| a.place().cmp(b.place()));
        let mut copies = Vec::new();
        self.pieces.dedup_by(|copy, first| {
            let is_copy = copy.place() == first.place();
            copies.extend((is_copy && copy != first).then(|| copy.clone()));
            is_copy
        });
        self.tiles = self.pieces.len();
        let ones = |piece: &Piece| piece.size().iter().take_while(|&&len| len == 1).count();
        let stacked = self.pieces.iter().map(ones).min().unwrap_or(0);
        self.stacked = stacked as u8;
        let heights = self
            .pieces
            .iter()
            .filter_map(|piece| piece.size().get(stacked));
        self.tallest = *heights.max().unwrap_or(&1);
        if self.pieces.iter().any(Piece::is_transposed) {
            self.chunk_bytes = TRANSPOSED_CHUNK_BYTES;
        }
        let regions = Vec::from_iter(self.pieces.iter().map(Piece::region));
        self.pieces.append(&mut copies);
        self.pieces.shrink_to_fit();
        coverage::flaw(&self.info.dims(), &regions)
    }
}
