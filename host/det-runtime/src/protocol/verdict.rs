//! What some ranks' calls have in common, in a form that can be merged with what others' have.

use serde::{Deserialize, Serialize};

use super::{Call, RankCall};
use crate::Error;

/// Room for an encoded verdict.
pub const VERDICT_BYTES: usize = 160;

/// The least and the greatest call among some ranks. All ranks end with the same verdict, so all
/// fail or none does.
#[derive(Clone, Copy, Serialize, Deserialize)]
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
        let mut bytes = [0; VERDICT_BYTES];
        postcard::to_slice(self, &mut bytes).expect("room for a verdict");
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Self {
        postcard::from_bytes(bytes).expect("a verdict")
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
