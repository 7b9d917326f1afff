//! The first barrier of a call, at which all ranks learn whether they mean the same call.

use super::Endpoint;
use crate::{Call, Error};

/// The least and the greatest call among some ranks, each with a rank that made it. All ranks end
/// with the same verdict, so all fail or none does.
#[derive(Clone, Copy)]
pub struct Verdict {
    least: (Call, u32),
    greatest: (Call, u32),
    /// Whether they differ, if only in how they pass their buffers.
    varies: bool,
    access: Call,
}

impl Verdict {
    fn of(call: Call, rank: u32) -> Self {
        let plain = (call.without_access(), rank);
        Self {
            least: plain,
            greatest: plain,
            varies: false,
            access: call,
        }
    }

    pub fn merge(self, other: Self) -> Self {
        // Among equal calls the lowest rank is named.
        let by_call = |&(call, rank): &(Call, u32)| (call, std::cmp::Reverse(rank));
        Self {
            least: self.least.min(other.least),
            greatest: std::cmp::max_by_key(self.greatest, other.greatest, by_call),
            varies: self.varies || other.varies || self.access != other.access,
            access: self.access,
        }
    }

    #[cfg(feature = "mpi")]
    pub fn encode(self) -> [u64; 16] {
        let mut words = [0; 16];
        words[..12]
            .copy_from_slice([self.least.0.0, self.greatest.0.0, self.access.0].as_flattened());
        words[12..15].copy_from_slice(&[
            self.least.1.into(),
            self.greatest.1.into(),
            self.varies.into(),
        ]);
        words
    }

    #[cfg(feature = "mpi")]
    pub fn decode(words: &[u64; 16]) -> Self {
        let call = |first: usize| Call(std::array::from_fn(|index| words[first + index]));
        let (least, greatest) = ((call(0), words[12] as u32), (call(4), words[13] as u32));
        Self {
            least,
            greatest,
            varies: words[14] != 0,
            access: call(8),
        }
    }

    /// Whether all ranks pass their buffers alike, if they agree on the rest.
    fn conclude(self) -> Result<bool, Error> {
        let mut sides = [self.least, self.greatest];
        if let (Call::REFUSED, rank) = self.least {
            return Err(Error::Refused { rank });
        }
        sides.sort_by_key(|&(_, rank)| rank);
        match sides {
            [(call, rank), (other_call, other_rank)] if call != other_call => {
                Err(Error::Mismatch {
                    rank,
                    call,
                    other_rank,
                    other_call,
                })
            }
            _ => Ok(!self.varies),
        }
    }
}

impl Endpoint {
    /// Meets all ranks of the job. Returns whether they also pass their buffers alike.
    #[inline(always)]
    pub(super) fn agree(&mut self, call: Call, payload: &[u8]) -> Result<bool, Error> {
        self.board.post(call, payload, self.options.simd);
        self.meet()?;
        let board = &self.board;
        if self.is_one_server
            && board
                .seats()
                .all(|seat| seat == board.me || board.posted_call(seat).is(call))
        {
            return Ok(true);
        }
        self.compare(call)
    }

    fn compare(&mut self, call: Call) -> Result<bool, Error> {
        let board = &self.board;
        let posted = board
            .seats()
            .map(|seat| Verdict::of(board.posted_call(seat), board.rank_in(seat)));
        let verdict = posted.fold(Verdict::of(call, self.rank), Verdict::merge);
        #[cfg(feature = "mpi")]
        if let Some(network) = &mut self.network {
            let shared = network.share_verdict(verdict, self.servers.shape());
            return shared.map_err(|fault| self.fail(fault))?.conclude();
        }
        verdict.conclude()
    }

    #[inline]
    pub(super) fn meet(&mut self) -> Result<(), Error> {
        self.board
            .meet(&self.neighbours)
            .map_err(|fault| self.fail(fault))
    }

    pub fn barrier(&mut self) -> Result<(), Error> {
        self.check_alive()?;
        self.agree(Call::BARRIER, &[]).map(drop)
    }

    /// Takes part in a call that this rank cannot make, so that the others neither wait for it nor
    /// pair this call with its next.
    #[cold]
    pub(super) fn refuse(&mut self, why: Error) -> Error {
        // Whatever the others did, the caller's own mistake is the one to report.
        let _ = self.agree(Call::REFUSED, &[]);
        why
    }
}
