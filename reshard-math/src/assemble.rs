//! A target shard put together from pieces, with every piece accounted for.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::fmt;

use crate::{CopyError, ElementSize, LayoutError, Plan, Region, Transfer};

/// Why pieces do not make up a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AssemblyError {
    /// The rank is not in the target layout.
    Layout(LayoutError),
    /// The piece that this rank was to send is not there.
    Missing(u32),
    /// The piece at this index in the list is not in the plan, or came before.
    Unrequested(usize),
    /// A piece or the shard has the wrong length, or a cut falls inside a byte.
    Copy(CopyError),
}

impl fmt::Display for AssemblyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Layout(error) => error.fmt(f),
            Self::Missing(rank) => write!(f, "a piece from rank {rank} is missing"),
            Self::Unrequested(index) => {
                write!(f, "piece {index} is not in the plan, or is given twice")
            }
            Self::Copy(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for AssemblyError {}

impl Plan<'_> {
    /// A rank's [receives](Plan::receives), in ascending position of their senders.
    ///
    /// # Errors
    /// If the rank is not in the target layout.
    pub fn pieces(&self, rank: u32) -> Result<Vec<Transfer>, LayoutError> {
        let mut pieces: Vec<_> = self.receives(rank)?.collect();
        pieces.sort_by_cached_key(|piece| self.source_ranks.position(piece.from));
        Ok(pieces)
    }

    /// Fills a rank's target shard from pieces in any order, and zeroes its padding. Each piece is
    /// the region of one of the rank's receives, with its row-major bytes.
    ///
    /// # Errors
    /// If a piece is missing, not asked for or of the wrong length. The shard may be partly
    /// written then.
    pub fn assemble(
        &self,
        rank: u32,
        element: ElementSize,
        pieces: &[(Region, &[u8])],
        shard: &mut [u8],
    ) -> Result<(), AssemblyError> {
        let not_a_target = AssemblyError::Layout(LayoutError::NotATarget { rank });
        let target = self.target_shard(rank).ok_or(not_a_target)?;
        let expected = element.bytes_for(target.shape().elements());
        expected
            .and_then(|expected| CopyError::check_length(shard, expected))
            .map_err(AssemblyError::Copy)?;
        if target.padding() > 0 {
            shard.fill(0);
        }
        let mut awaited: BTreeMap<_, _> = self
            .receives_of(target)
            .map(|piece| (piece.region, piece))
            .collect();
        for (index, (region, bytes)) in pieces.iter().enumerate() {
            let transfer = awaited
                .remove(region)
                .ok_or(AssemblyError::Unrequested(index))?;
            transfer
                .unpack(element, bytes, shard)
                .map_err(AssemblyError::Copy)?;
        }
        awaited.values().next().map_or(Ok(()), |transfer| {
            Err(AssemblyError::Missing(transfer.from))
        })
    }
}
