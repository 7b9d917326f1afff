//! The numbered pieces of a block, which do not depend on the number of ranks.

use std::ops::Range;

use shardwright_det_pipeline::Partition;

use crate::error::{Error, Result};

/// One dimension of a block, cut into pieces: key-value groups, or slices of an MLP or a vocabulary.
///
/// A piece has the same columns at any tensor degree, which only says who computes it. Adding the
/// pieces along the canonical tree therefore gives the same bits on any number of ranks.
///
/// ```
/// use shardwright_placement::Pieces;
///
/// let mlp = Pieces::slices(1536, 8)?;
/// assert_eq!(mlp.held_by(2, 3)?, 6..8);
/// assert_eq!(mlp.columns(6), Some(1152..1344));
/// # Ok::<(), shardwright_placement::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Pieces(Partition<'static>);

impl Pieces {
    /// `most` slices of `width` columns, the longer ones first, or one for each column if that is fewer.
    ///
    /// # Errors
    /// If there would be no slice.
    pub fn slices(width: u64, most: u32) -> Result<Self> {
        let count = u32::try_from(width).map_or(most, |width| width.min(most));
        let cut = Partition::even(width, count);
        cut.map(Self)
            .map_err(|_| Error::options(format!("{width} columns cannot be {most} slices")))
    }

    /// One piece for each key-value group, of a projection whose heads have `width` columns in all.
    ///
    /// # Errors
    /// If the groups would not be equally wide.
    pub fn groups(width: u64, groups: u32) -> Result<Self> {
        if width.checked_rem(groups.into()) != Some(0) {
            let problem = format!("{width} columns are not {groups} equal key-value groups");
            return Err(Error::options(problem));
        }
        Self::slices(width, groups)
    }

    /// How many pieces there are.
    #[must_use]
    pub fn count(&self) -> u32 {
        self.0.parts()
    }

    /// The columns of a piece, if there is such a piece.
    #[must_use]
    pub fn columns(&self, piece: u32) -> Option<Range<u64>> {
        (piece < self.count()).then(|| self.0.range(piece))
    }

    /// The consecutive pieces of one of `ranks` ranks. Ranks beyond the pieces have none.
    ///
    /// # Errors
    /// If there is no such rank.
    pub fn held_by(&self, rank: u32, ranks: u32) -> Result<Range<u32>> {
        if rank >= ranks {
            let problem = format!("there is no rank {rank} among {ranks}");
            return Err(Error::options(problem));
        }
        let run = self.dealt(ranks)?.range(rank);
        // Both ends are at most the count, which is a `u32`.
        Ok(run.start as u32..run.end as u32)
    }

    /// The pieces of each of so many ranks.
    pub(crate) fn dealt(&self, ranks: u32) -> Result<Partition<'static>> {
        Partition::even(self.count().into(), ranks).map_err(Error::options)
    }
}
