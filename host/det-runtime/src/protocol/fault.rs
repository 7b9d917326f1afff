//! A failure that ends a group, small enough for one atomic word.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Gone = 1,
    Timeout = 2,
    Interrupted = 3,
}

/// Both ranks are world ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub cause: Cause,
    /// The rank that is at fault, which may be outside the group.
    pub culprit: u32,
    /// The member of the group that the culprit held up, or else the culprit itself.
    pub member: u32,
}

const RANK_BITS: u32 = 31;

impl Fault {
    pub fn new(cause: Cause, culprit: u32) -> Self {
        Self {
            cause,
            culprit,
            member: culprit,
        }
    }

    pub fn gone(culprit: u32) -> Self {
        Self::new(Cause::Gone, culprit)
    }

    pub fn interrupted(culprit: u32) -> Self {
        Self::new(Cause::Interrupted, culprit)
    }

    /// Never zero. MPI numbers its ranks with an `int`, so they fit.
    pub fn encode(self) -> u64 {
        ((self.cause as u64) << RANK_BITS | u64::from(self.culprit)) << RANK_BITS
            | u64::from(self.member)
    }

    pub fn decode(word: u64) -> Option<Self> {
        let rank = |bits: u64| (bits % (1 << RANK_BITS)) as u32;
        let cause = match word >> (2 * RANK_BITS) {
            0 => return None,
            1 => Cause::Gone,
            2 => Cause::Timeout,
            _ => Cause::Interrupted,
        };
        Some(Self {
            cause,
            culprit: rank(word >> RANK_BITS),
            member: rank(word),
        })
    }
}
