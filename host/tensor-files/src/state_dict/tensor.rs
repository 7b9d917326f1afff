//! A named view whose pieces are sorted for reading.

use shardwright_reshard_math::Shape;

use super::coverage::{self, Flaw};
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
    /// The most rows in any piece, which bounds the search for those that meet a region.
    pub(super) tallest: u64,
    is_transposed: bool,
}

impl Tensor {
    pub(super) fn without_pieces(info: TensorInfo) -> Self {
        Self {
            info,
            pieces: Vec::new(),
            tiles: 0,
            tallest: 0,
            is_transposed: false,
        }
    }

    /// Fails unless the view holds every element.
    pub fn whole(name: &str, view: View) -> Result<Self> {
        let mut tensor =
            Self::without_pieces(TensorInfo::with_shape(name.into(), view.dtype, view.shape)?);
        tensor.pieces = view.pieces;
        match tensor.arrange() {
            None => Ok(tensor),
            Some(Flaw::Hole(hole)) => {
                Err(Error::tensor(name, format!("no file holds {hole} of it")))
            }
            Some(Flaw::Overlap(..)) => Err(Error::tensor(name, "its shards overlap")),
        }
    }

    pub(crate) fn view(&self) -> View {
        View {
            dtype: self.info.dtype(),
            shape: self.info.dims(),
            pieces: self.pieces.clone(),
        }
    }

    /// How best to cut an array of this shape that is filled from this tensor.
    pub(crate) fn chunks(&self, shape: Shape) -> Chunks {
        let bytes = if self.is_transposed {
            TRANSPOSED_CHUNK_BYTES
        } else {
            CHUNK_BYTES
        };
        Chunks::of_at_most(bytes, shape, self.info.dtype())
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
        self.tallest = self
            .pieces
            .iter()
            .filter_map(|piece| piece.size().first().copied())
            .max()
            .unwrap_or(1);
        self.is_transposed = self.pieces.iter().any(Piece::is_transposed);
        let regions = Vec::from_iter(self.pieces.iter().map(Piece::region));
        self.pieces.append(&mut copies);
        self.pieces.shrink_to_fit();
        coverage::flaw(&self.info.dims(), &Vec::from_iter(&regions))
    }
}
