//! The start of a collective call, at which all ranks learn whether they mean the same one.
//!
//! The ranks of a server compare their calls at a barrier. Between servers, the first rank of each
//! then swaps its verdict by recursive doubling, and tells the others at a second barrier. Those
//! messages are the same whatever the call, so they pair up even when calls differ. A small
//! collective puts its data in them, and needs no others.
//!
//! Only a [`Negotiation`] that is still unanimous, or an [`Agreed`], can read what the others posted,
//! and only the latter can pass a further barrier or move data. So no path can skip the comparison.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardwright_det_pipeline::lowered::Direction;

use super::exchange::Exchange;
use super::relay::Relay;
use super::verdict::{Routes, VERDICT_BYTES, Verdict};
use super::watch::{Goal, Watch};
use super::{Call, Group};
use crate::local::Barrier;
use crate::network::Buffer;
use crate::options::POLL_INTERVAL;
use crate::{Error, Simd};

/// The part of a communicator that only one call at a time may use.
pub struct Endpoint {
    pub group: Arc<Group>,
    barrier: Barrier,
    simd: Simd,
    exchange: Exchange,
    relay: Relay,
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
            relay: Relay::new(&group.roster),
            group,
            exchange,
            subgroups: HashMap::new(),
        }
    }

    /// Meets all ranks of the group, and shows those that share our memory a `payload`.
    #[inline(always)]
    pub fn agree(&mut self, call: Call, payload: &[u8]) -> Result<Agreed<'_>, Error> {
        if !self.group.roster.is_all_local() {
            return self.negotiate(call, payload)?.close(payload);
        }
        self.arrive_with(call, payload)?;
        let me = self.group.roster.own_index();
        let agrees = |member| member == me || call.is(self.barrier.posted_call(member));
        let routes = if self.barrier.members().all(agrees) {
            Routes::Same
        } else {
            self.local_verdict(call).conclude()?
        };
        Ok(Agreed {
            endpoint: self,
            routes,
        })
    }

    /// Starts to agree with a group that spans servers: meets the ranks of this one, and shows them a `payload`.
    #[inline(never)]
    pub fn negotiate(&mut self, call: Call, payload: &[u8]) -> Result<Negotiation<'_>, Error> {
        self.arrive_with(call, payload)?;
        Ok(Negotiation {
            verdict: self.local_verdict(call),
            endpoint: self,
            call,
            round: 0,
        })
    }

    #[inline(always)]
    fn arrive_with(&mut self, call: Call, payload: &[u8]) -> Result<(), Error> {
        let collectives = &self.group.collectives;
        collectives.store(collectives.load(Relaxed) + 1, Relaxed);
        self.pass_barrier(Some((call.0, payload)))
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
    pub(super) fn report_mismatch(&mut self, call: Call) -> Error {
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
        while !self.barrier.sleep(POLL_INTERVAL) {
            let missing = self.barrier.missing().map(|member| first + member as u32);
            watch.check(Goal::Collective, missing)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn local_verdict(&self, call: Call) -> Verdict {
        let roster = &self.group.roster;
        let posted = self.barrier.members().zip(roster.local.clone());
        let posted =
            posted.map(|(member, rank)| Verdict::of(Call(self.barrier.posted_call(member)), rank));
        posted.fold(Verdict::of(call, roster.rank), Verdict::merge)
    }
}

/// An agreement between servers that is under way. It must be closed, since the others wait for that.
#[must_use]
pub struct Negotiation<'e> {
    endpoint: &'e mut Endpoint,
    call: Call,
    /// Of all ranks that this one has heard of so far.
    verdict: Verdict,
    round: usize,
}

impl<'e> Negotiation<'e> {
    /// Whether all ranks heard of so far are in our call, by our route.
    pub fn is_unanimous(&self) -> bool {
        self.verdict.is_unanimous()
    }

    /// What a member of the shared state posted. It panics unless the negotiation is unanimous.
    pub fn posted_bytes(&self, member: usize, len: usize) -> &[u8] {
        assert!(self.is_unanimous());
        self.endpoint.barrier.posted_bytes(member, len)
    }

    pub fn has_rounds_left(&self) -> bool {
        self.round < self.endpoint.relay.round_count()
    }

    /// Runs this rank's next round of the doubling schedule, with whatever `pack` appends to our verdict. If the
    /// negotiation is still unanimous, it returns what the partner packed, followed by arbitrary bytes.
    pub fn swap(&mut self, pack: impl FnOnce(&mut Vec<u8>)) -> Result<Option<&[u8]>, Error> {
        let endpoint = &mut *self.endpoint;
        let received = endpoint.relay.swap(
            &endpoint.group,
            &mut endpoint.exchange,
            self.round,
            &mut self.verdict,
            pack,
        )?;
        self.round += 1;
        Ok(self.verdict.is_unanimous().then_some(received))
    }

    /// Runs the remaining rounds, and meets this server's ranks again to show them another `payload`.
    pub fn close(mut self, payload: &[u8]) -> Result<Agreed<'e>, Error> {
        while self.has_rounds_left() {
            self.swap(|_| ())?;
        }
        let Self { call, verdict, .. } = self;
        let endpoint = self.endpoint;
        // Only the first rank has heard of all. By a refusal it says that its verdict follows.
        let signal = if verdict.is_unanimous() {
            call
        } else {
            Call::REFUSED
        };
        endpoint.pass_barrier(Some((signal.0, payload)))?;
        let mut routes = Routes::Same;
        if Call::REFUSED.is(endpoint.barrier.posted_call(0)) {
            endpoint.pass_barrier(Some((call.0, &verdict.encode())))?;
            routes = Verdict::decode(endpoint.barrier.posted_bytes(0, VERDICT_BYTES)).conclude()?;
            endpoint.pass_barrier(Some((call.0, payload)))?;
        }
        Ok(Agreed { endpoint, routes })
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

    /// Starts a message to or from a rank of another server.
    pub fn post(&mut self, direction: Direction, peer: u32, buffer: Buffer) -> Result<(), Error> {
        let group = &self.endpoint.group;
        self.endpoint.exchange.post(group, direction, peer, buffer)
    }

    /// Waits for all that was sent and received since the last time.
    pub fn wait_for_messages(&mut self) -> Result<(), Error> {
        let outcome = self.endpoint.exchange.wait(&self.endpoint.group);
        self.endpoint.exchange.messages.clear();
        outcome
    }
}
