//! The calls whose data is small enough to travel with the agreement.
//!
//! Whether a call is small follows from what the ranks compare, so ranks that agree all go the same way.

use std::ops::Range;

use shardwright_det_pipeline::{Holdings, Order};

use super::Request;
use super::carried::CarriedSum;
use super::inline::InlineSum;
use crate::kernels::Move;
use crate::local::MAX_POSTED_BYTES;
use crate::protocol::{Call, Endpoint, Group, Negotiation, Roster, Route};
use crate::{Error, Simd};

/// Servers of one rank post the whole buffer to nobody, so only the room in the agreement's messages limits it.
const MOST_RELAYED_BYTES: usize = 2 * MAX_POSTED_BYTES;

pub struct SmallCalls {
    pub inline: InlineSum,
    carried: CarriedSum,
    /// Where the first rank of a server gathers the whole buffer. The others' is empty.
    whole: Vec<u8>,
}

/// Where the bytes of a collective that only moves data lie in its whole buffer.
struct Moves<'a> {
    holdings: Holdings<'a>,
    element_bytes: usize,
    roster: &'a Roster,
    simd: Simd,
    is_in_place: bool,
}

fn in_bytes(elements: Range<u64>, element_bytes: usize) -> Range<usize> {
    elements.start as usize * element_bytes..elements.end as usize * element_bytes
}

impl SmallCalls {
    pub fn new(roster: &Roster) -> Self {
        let relays = !roster.is_all_local() && roster.own_index() == 0;
        Self {
            inline: InlineSum::new(roster),
            carried: CarriedSum::new(roster),
            whole: vec![0; if relays { MOST_RELAYED_BYTES } else { 0 }],
        }
    }

    /// Whether a reduction of so many `bytes`, with one leaf a rank, can go between servers this way.
    #[inline]
    fn can_carry(roster: &Roster, request: &Request<'_>, bytes: usize) -> bool {
        let widening = request.reduction.partial_dtype().size() / request.reduction.dtype().size();
        bytes <= MAX_POSTED_BYTES / widening as usize
            && request.order == Order::Canonical
            && !roster.is_all_local()
    }

    /// Runs the call, unless it is large or invalid; with no `input`, in place.
    #[inline]
    pub fn run(
        &mut self,
        endpoint: &mut Endpoint,
        group: &Group,
        request: &Request<'_>,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Option<Result<(), Error>> {
        let roster = &group.roster;
        let job = request.job(roster.shape()).with_in_place(input.is_none());
        let element_bytes = job.reduction().dtype().size() as usize;
        let is_small = job.elements() <= (MAX_POSTED_BYTES / element_bytes) as u64;
        if !is_small || job.dealt_leaves().is_some() {
            return None;
        }
        let holdings = job.holdings().ok()?;
        let bytes = job.elements() as usize * element_bytes;
        let brought = in_bytes(holdings.brought(roster.rank), element_bytes);
        let received = in_bytes(holdings.received(roster.rank), element_bytes);
        let has_right_lengths = match input {
            Some(input) => input.len() == brought.len() && output.len() == received.len(),
            None => output.len() == bytes,
        };
        if !has_right_lengths {
            return None;
        }
        let call = request.description.encode(Route::Inline);
        let reduction = job.reduction();
        let Self {
            inline,
            carried,
            whole,
        } = self;
        if job.collective().reduces() && inline.is_available() {
            return Some(inline.run(endpoint, call, reduction, input, output, received));
        } else if job.collective().reduces() {
            let run = || carried.run(endpoint, call, reduction, input, output, received);
            return Self::can_carry(roster, request, bytes).then(run);
        }
        let moves = Moves {
            holdings,
            element_bytes,
            roster,
            simd: group.options().simd,
            is_in_place: input.is_none(),
        };
        if inline.is_available() {
            return Some(moves.on_one_server(endpoint, call, input, output));
        }
        let has_lone_ranks = roster.shape().servers() == roster.ranks();
        let most = if has_lone_ranks {
            MOST_RELAYED_BYTES
        } else {
            MAX_POSTED_BYTES
        };
        let fits = !roster.is_all_local() && holdings.total() <= (most / element_bytes) as u64;
        fits.then(|| moves.between_servers(endpoint, call, whole, input, output))
    }
}

impl Moves<'_> {
    #[inline]
    fn brought(&self, rank: u32) -> Range<usize> {
        in_bytes(self.holdings.brought(rank), self.element_bytes)
    }

    #[inline]
    fn own<'b>(&self, input: Option<&'b [u8]>, output: &'b [u8]) -> &'b [u8] {
        input.unwrap_or_else(|| &output[self.brought(self.roster.rank)])
    }

    /// Fills the output, given the bytes that each rank has brought.
    #[inline]
    fn deliver<'b>(&self, output: &mut [u8], brought_by: impl Fn(u32, Range<usize>) -> &'b [u8]) {
        let me = self.roster.rank;
        let mut place = 0;
        if self.is_in_place {
            place = in_bytes(self.holdings.received(me), self.element_bytes).start;
        }
        for from in 0..self.roster.ranks() {
            let moved = in_bytes(self.holdings.moved(from, me), self.element_bytes);
            let is_there = self.is_in_place && from == me;
            if !is_there && !moved.is_empty() {
                let brought = self.brought(from);
                let skipped = moved.start - brought.start;
                let source = &brought_by(from, brought)[skipped..][..moved.len()];
                let target = &mut output[place..][..moved.len()];
                let (to, from) = (target.as_mut_ptr(), source.as_ptr());
                // SAFETY: these are two slices of that length, of which the target is borrowed mutably.
                unsafe { self.simd.move_bytes(Move::Copy { to, from }, moved.len()) };
            }
            place += moved.len();
        }
    }

    #[inline]
    fn on_one_server(
        &self,
        endpoint: &mut Endpoint,
        call: Call,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        endpoint.group.check_usable()?;
        let agreed = endpoint.agree(call, self.own(input, output))?;
        self.deliver(output, |from, brought| match input {
            Some(input) if from == self.roster.rank => input,
            _ => agreed.posted_bytes(from as usize, brought.len()),
        });
        Ok(())
    }

    /// The first rank of each server gathers the `whole` buffer, and posts it if the server has others.
    fn between_servers(
        &self,
        endpoint: &mut Endpoint,
        call: Call,
        whole: &mut [u8],
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        endpoint.group.check_usable()?;
        let bytes = self.holdings.total() as usize * self.element_bytes;
        let mut negotiation = endpoint.negotiate(call, self.own(input, output))?;
        if self.roster.own_index() > 0 {
            let agreed = negotiation.close(&[])?;
            let whole = agreed.posted_bytes(0, bytes);
            self.deliver(output, |_, brought| &whole[brought]);
            return Ok(());
        }
        let whole = &mut whole[..bytes];
        if negotiation.is_unanimous() {
            self.gather(&mut negotiation, whole)?;
        }
        let is_alone = self.roster.local.len() == 1;
        negotiation.close(if is_alone { &[] } else { whole })?;
        self.deliver(output, |_, brought| &whole[brought]);
        Ok(())
    }

    /// Each message starts with the bounds of what its sender knows. That is one run, as partners hold adjacent ranks.
    fn gather(&self, negotiation: &mut Negotiation<'_>, whole: &mut [u8]) -> Result<(), Error> {
        let mut known = 0..0;
        let learn =
            |known: &mut Range<usize>, whole: &mut [u8], run: Range<usize>, bytes: &[u8]| {
                whole[run.clone()].copy_from_slice(&bytes[..run.len()]);
                if Range::is_empty(known) {
                    *known = run;
                } else if !run.is_empty() {
                    *known = known.start.min(run.start)..known.end.max(run.end);
                }
            };
        for (member, rank) in self.roster.local.clone().enumerate() {
            let brought = self.brought(rank);
            let posted = negotiation.posted_bytes(member, brought.len());
            learn(&mut known, whole, brought, posted);
        }
        while negotiation.has_rounds_left() {
            let pack = |message: &mut Vec<u8>| {
                let bounds = [known.start, known.end].map(|bound| (bound as u32).to_le_bytes());
                message.extend(bounds.as_flattened());
                message.extend(&whole[known.clone()]);
            };
            let Some(received) = negotiation.swap(pack)? else {
                break;
            };
            if let Some((bounds, bytes)) = received.split_first_chunk::<8>() {
                let bounds: [[u8; 4]; 2] = bytemuck::cast(*bounds);
                let [start, end] = bounds.map(|bound| u32::from_le_bytes(bound) as usize);
                learn(&mut known, whole, start..end, bytes);
            }
        }
        Ok(())
    }
}
