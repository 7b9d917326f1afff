//! What some ranks' calls have in common, in a form that can be merged with what others' have.

use super::{Call, RankCall};
use crate::Error;

/// An encoded verdict has three calls, each with one more word.
pub const VERDICT_BYTES: usize = size_of::<Words>();

/// Every round of every call encodes one, so the words are fixed, and little-endian.
type Words = [[u64; 5]; 3];

/// The least and the greatest call among some ranks. All ranks end with the same verdict, so all
/// fail or none does.
#[derive(Clone, Copy)]
pub struct Verdict {
    least: RankCall,
    greatest: RankCall,
    /// One rank's call with its route, unless the ranks differ in those.
    common: Option<[u64; 4]>,
}

impl Verdict {
    pub fn of(call: Call, rank: u32) -> Self {
        let side = RankCall::new(rank, call.identity());
        Self {
            least: side,
            greatest: side,
            common: Some(call.0),
        }
    }

    pub fn merge(self, other: Self) -> Self {
        // Among equal calls the lowest rank is named.
        let by_call = |side: &RankCall| (side.call, std::cmp::Reverse(side.rank));
        Self {
            least: self.least.min(other.least),
            greatest: std::cmp::max_by_key(self.greatest, other.greatest, by_call),
            common: self.common.filter(|_| self.common == other.common),
        }
    }

    pub fn is_unanimous(&self) -> bool {
        self.common.is_some()
    }

    pub fn encode(&self) -> [u8; VERDICT_BYTES] {
        let row = |[a, b, c, d]: [u64; 4], last: u32| [a, b, c, d, last.into()].map(u64::to_le);
        let words: Words = [
            row(self.least.call.0, self.least.rank),
            row(self.greatest.call.0, self.greatest.rank),
            row(self.common.unwrap_or_default(), self.is_unanimous().into()),
        ];
        let mut bytes = [0; VERDICT_BYTES];
        bytes.copy_from_slice(bytemuck::bytes_of(&words));
        bytes
    }

    /// Reads the verdict with which `bytes` start.
    pub fn decode(bytes: &[u8]) -> Self {
        let words: Words = bytemuck::pod_read_unaligned(&bytes[..VERDICT_BYTES]);
        let [least, greatest, [common @ .., is_unanimous]] = words.map(|row| row.map(u64::from_le));
        let side = |[call @ .., rank]: [u64; 5]| RankCall::new(rank as u32, Call(call));
        Self {
            least: side(least),
            greatest: side(greatest),
            common: (is_unanimous != 0).then_some(common),
        }
    }

    pub fn conclude(self) -> Result<Routes, Error> {
        let (least, greatest) = (self.least, self.greatest);
        if least.call == Call::REFUSED {
            Err(Error::Refused { rank: least.rank })
        } else if least.call == greatest.call {
            Ok(if self.is_unanimous() {
                Routes::Same
            } else {
                Routes::Mixed
            })
        } else if least.rank < greatest.rank {
            Err(least.mismatch(greatest))
        } else {
            Err(greatest.mismatch(least))
        }
    }
}

/// Whether ranks that agree on a call also pass their buffers alike.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routes {
    Same,
    Mixed,
}
