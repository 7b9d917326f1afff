//! The first barrier of a collective call, at which all ranks learn whether they mean the same one.
//!
//! Only a successful agreement gives an [`Agreed`], and only that can read what the others posted,
//! pass a further barrier or move data. So no path, however fast, can skip the comparison.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::exchange::{Direction, Exchange};
use super::watch::{Goal, Watch};
use super::{Call, Group, RankCall};
use crate::local::Barrier;
use crate::network::Buffer;
use crate::options::NAP;
use crate::{Error, Simd};

/// Room for an encoded verdict.
const VERDICT_BYTES: usize = 160;

/// The least and the greatest call among some ranks. All ranks end with the same verdict, so all
/// fail or none does.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Verdict {
    least: RankCall,
    greatest: RankCall,
    /// One rank's call with its route, unless the ranks differ in those.
    common: Option<[u64; 4]>,
}

impl Verdict {
    fn of(call: Call, rank: u32) -> Self {
        let side = RankCall {
            call: call.identity(),
            rank,
        };
        Self {
            least: side,
            greatest: side,
            common: Some(call.0),
        }
    }

    fn merge(self, other: Self) -> Self {
        // Among equal calls the lowest rank is named.
        let by_call = |side: &RankCall| (side.call, std::cmp::Reverse(side.rank));
        Self {
            least: self.least.min(other.least),
            greatest: std::cmp::max_by_key(self.greatest, other.greatest, by_call),
            common: self.common.filter(|_| self.common == other.common),
        }
    }

    fn conclude(self) -> Result<Routes, Error> {
        let Self {
            least,
            greatest,
            common,
        } = self;
        if least.call == Call::REFUSED {
            Err(Error::Refused { rank: least.rank })
        } else if least.call == greatest.call {
            Ok(if common.is_some() {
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
enum Routes {
    Same,
    Mixed,
}

/// The part of a communicator that only one call at a time may use.
pub struct Endpoint {
    pub group: Arc<Group>,
    barrier: Barrier,
    simd: Simd,
    exchange: Exchange,
    /// Buffers for verdicts, kept so that a call allocates nothing.
    spare: Vec<Vec<u8>>,
    /// How many subgroups there have been of each list of ranks, by its hash.
    pub(super) subgroups: HashMap<u64, u64>,
}

impl Endpoint {
    pub(super) fn new(group: Arc<Group>) -> Self {
        let mut exchange = Exchange::default();
        if !group.roster.is_all_local() {
            // A stage has at most 64 messages each way, unless it has one for every rank.
            exchange
                .messages
                .reserve(128 + 2 * group.roster.members.len());
        }
        Self {
            barrier: Barrier::new(group.state.clone(), group.roster.own_index()),
            simd: group.options().simd,
            group,
            exchange,
            spare: Vec::new(),
            subgroups: HashMap::new(),
        }
    }

    /// Meets all ranks of the group, and shows those that share our memory a `payload`.
    #[inline(always)]
    pub fn agree(&mut self, call: Call, payload: &[u8]) -> Result<Agreed<'_>, Error> {
        let collectives = &self.group.collectives;
        collectives.store(collectives.load(Relaxed) + 1, Relaxed);
        self.pass_barrier(Some((call.0, payload)))?;
        let me = self.group.roster.own_index();
        let agrees = |member| member == me || call.is(self.barrier.posted_call(member));
        let routes = if self.group.roster.is_all_local() && self.barrier.members().all(agrees) {
            Routes::Same
        } else {
            self.compare(call)?
        };
        Ok(Agreed {
            endpoint: self,
            routes,
        })
    }

    /// Takes part in a call that this rank cannot make, so that the others neither wait for it nor
    /// pair this call with its next. Returns `why`, as the caller's own mistake is the one to report.
    #[cold]
    pub fn refuse(&mut self, why: Error) -> Error {
        match self.group.check_usable() {
            Ok(()) => drop(self.agree(Call::REFUSED, &[])),
            Err(unusable) => return unusable,
        }
        why
    }

    /// Takes part with `call`, which is no collective, in the one that another rank is waiting in.
    #[cold]
    pub(super) fn contradict(&mut self, call: Call) -> Error {
        self.agree(call, &[])
            .err()
            .expect("a rank that waits in another call")
    }

    #[inline(always)]
    fn pass_barrier(&mut self, post: Option<([u64; 4], &[u8])>) -> Result<(), Error> {
        if !self.barrier.arrive(post, self.simd) && !self.barrier.spin() {
            self.sleep_at_barrier()?;
        }
        // A rank that gave up on us has its buffers back, so what we read of them is worthless.
        self.group.check_fault()
    }

    #[inline(never)]
    fn sleep_at_barrier(&mut self) -> Result<(), Error> {
        let first = self.group.roster.local.start;
        let mut watch = Watch::new(&self.group);
        while !self.barrier.sleep(NAP) {
            watch.check(
                Goal::Collective,
                self.barrier.missing().map(|member| first + member as u32),
            )?;
        }
        Ok(())
    }

    #[inline(never)]
    fn compare(&mut self, call: Call) -> Result<Routes, Error> {
        let roster = &self.group.roster;
        let posted = self.barrier.members().zip(roster.local.clone());
        let posted =
            posted.map(|(member, rank)| Verdict::of(Call(self.barrier.posted_call(member)), rank));
        let verdict = posted.fold(Verdict::of(call, roster.rank), Verdict::merge);
        if roster.is_all_local() {
            return verdict.conclude();
        }
        self.swap_verdicts(verdict)?.conclude()
    }

    /// Swaps our server's verdict with every other server, and merges them.
    fn swap_verdicts(&mut self, own: Verdict) -> Result<Verdict, Error> {
        let roster = &self.group.roster;
        let shape = roster.shape();
        let device = roster.rank - roster.local.start;
        let servers = (0..shape.servers()).map(|server| shape.ranks_of(server));
        for there in servers.filter(|there| *there != roster.local) {
            let informant = there.start + device % there.len() as u32;
            let audience = there.skip(device as usize).step_by(roster.local.len());
            let sends = audience.map(|peer| (Direction::Send, peer));
            for (direction, peer) in [(Direction::Receive, informant)].into_iter().chain(sends) {
                let mut bytes = self.spare.pop().unwrap_or_else(|| vec![0; VERDICT_BYTES]);
                if direction == Direction::Send {
                    postcard::to_slice(&own, &mut bytes).expect("room for a verdict");
                }
                self.exchange
                    .post(&self.group, direction, peer, bytes.into())?;
            }
        }
        self.exchange.wait(&self.group)?;
        let mut merged = own;
        for message in self.exchange.messages.drain(..) {
            let bytes = message.request.into_bytes().expect("a complete message");
            if message.direction == Direction::Receive {
                merged = merged.merge(postcard::from_bytes(&bytes).expect("a verdict"));
            }
            self.spare.push(bytes);
        }
        Ok(merged)
    }
}

/// Proof that all ranks of a group are in the same collective call.
pub struct Agreed<'e> {
    endpoint: &'e mut Endpoint,
    routes: Routes,
}

impl Agreed<'_> {
    pub fn routes_are_mixed(&self) -> bool {
        self.routes == Routes::Mixed
    }

    /// What a member of the shared state posted. It panics once another barrier has been passed.
    #[inline]
    pub fn posted_bytes(&self, member: usize, len: usize) -> &[u8] {
        self.endpoint.barrier.posted_bytes(member, len)
    }

    /// Waits for the ranks that share our memory.
    pub fn barrier(&mut self) -> Result<(), Error> {
        self.endpoint.pass_barrier(None)
    }

    pub fn send(&mut self, to: u32, buffer: Buffer) -> Result<(), Error> {
        let Endpoint {
            exchange, group, ..
        } = &mut *self.endpoint;
        exchange.post(group, Direction::Send, to, buffer)
    }

    pub fn receive(&mut self, from: u32, buffer: Buffer) -> Result<(), Error> {
        let Endpoint {
            exchange, group, ..
        } = &mut *self.endpoint;
        exchange.post(group, Direction::Receive, from, buffer)
    }

    /// Waits for all that was sent and received since the last time.
    pub fn wait_for_messages(&mut self) -> Result<(), Error> {
        let Endpoint {
            exchange, group, ..
        } = &mut *self.endpoint;
        let outcome = exchange.wait(group);
        exchange.messages.clear();
        outcome
    }
}
