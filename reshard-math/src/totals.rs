//! What a whole plan costs.

use crate::sends::Sends;
use crate::{CopyError, ElementSize, Plan, Shard, Transfer};

/// The bytes that one rank sends or receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Load {
    /// The rank.
    pub rank: u32,
    /// Its bytes, without local copies.
    pub bytes: u64,
}

/// Sums over all ranks of a plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Totals {
    /// Transfers between different ranks.
    pub transfers: u64,
    /// The bytes of those transfers.
    pub moved_bytes: u64,
    /// The bytes that ranks copy from their own source shards.
    pub local_bytes: u64,
    /// The rank that sends most (the first by position, in a tie), if anything moves.
    pub busiest_sender: Option<Load>,
    /// The rank that receives most, likewise.
    pub busiest_receiver: Option<Load>,
}

fn add(total: u64, element: ElementSize, transfer: &Transfer) -> Result<u64, CopyError> {
    total
        .checked_add(element.bytes_for(transfer.elements())?)
        .ok_or(CopyError::Overflow)
}

fn keep_busier(busiest: &mut Option<Load>, rank: u32, bytes: u64) {
    if bytes > busiest.map_or(0, |load| load.bytes) {
        *busiest = Some(Load { rank, bytes });
    }
}

impl Plan<'_> {
    /// Adds up every rank's transfers, in constant memory.
    ///
    /// # Errors
    /// If a transfer ends inside a byte, or a sum overflows `u64`.
    pub fn totals(&self, element: ElementSize) -> Result<Totals, CopyError> {
        let mut totals = Totals::default();
        for position in 0..self.target_ranks.count() {
            let before = totals.moved_bytes;
            for transfer in self.receives_of(Shard::new(self.target, position)) {
                if transfer.is_local() {
                    totals.local_bytes = add(totals.local_bytes, element, &transfer)?;
                } else {
                    totals.moved_bytes = add(totals.moved_bytes, element, &transfer)?;
                    totals.transfers += 1;
                }
            }
            let rank = self.target_ranks.at(position);
            let received = totals.moved_bytes - before;
            keep_busier(&mut totals.busiest_receiver, rank, received);
        }
        for position in 0..self.source_ranks.count() {
            let mut sends = Sends::new(*self, Shard::new(self.source, position));
            let sent = sends.try_fold(0, |sent, transfer| add(sent, element, &transfer))?;
            let rank = self.source_ranks.at(position);
            keep_busier(&mut totals.busiest_sender, rank, sent);
        }
        Ok(totals)
    }
}
