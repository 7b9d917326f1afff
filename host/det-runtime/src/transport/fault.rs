//! A failure that ends a job, small enough for one atomic word.

use std::time::Duration;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Gone(u32),
    Timeout(u32),
}

impl Fault {
    /// Never zero.
    pub fn encode(self) -> u64 {
        match self {
            Self::Gone(rank) => 1 << 32 | u64::from(rank),
            Self::Timeout(rank) => 2 << 32 | u64::from(rank),
        }
    }

    #[inline]
    pub fn decode(word: u64) -> Option<Self> {
        match word >> 32 {
            0 => None,
            1 => Some(Self::Gone(word as u32)),
            _ => Some(Self::Timeout(word as u32)),
        }
    }

    pub fn into_error(self, timeout: Duration) -> Error {
        match self {
            Self::Gone(rank) => Error::Gone { rank },
            Self::Timeout(rank) => Error::Timeout { rank, timeout },
        }
    }
}
