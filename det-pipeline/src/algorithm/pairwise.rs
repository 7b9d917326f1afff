//! All-to-all, gather and scatter: each element goes straight to the one rank that wants it.
//!
//! The elements that one rank sends to another are a *segment*, and a pass moves one piece of
//! every segment. Where ranks share only scratch, pieces are packed into it first, and those that
//! cross servers land in it too, so that a network never touches a caller's buffer.

use core::ops::Range;

use super::parameters::Algorithm;
use super::work::{Phase, Route};
use crate::shape::Seat;
use crate::{Buffer, Collective, Region};

impl Algorithm<'_> {
    /// Every rank that `me` may send to or receive from.
    pub(super) fn pairwise_peers(&self, me: Seat) -> Range<u32> {
        match self.job.collective.root() {
            Some(root) if root != me.rank => root..root + 1,
            _ => 0..self.job.shape.ranks(),
        }
    }

    /// Where a segment starts in its receiver's output, which holds segments in their senders' order.
    fn output_start(&self, from: u32, to: u32, segment: &Range<u64>) -> u64 {
        match self.job.collective {
            Collective::AllToAll => u64::from(from) * (segment.end - segment.start),
            Collective::AllToAllV => (0..from)
                .map(|earlier| self.job.segment(earlier, to))
                .map(|segment| segment.end - segment.start)
                .sum(),
            _ => segment.start - self.job.output_elements(to).start,
        }
    }

    /// The piece of a segment that `pass` moves, from the sender's input to the receiver's output.
    fn end_to_end(&self, pass: u64, from: u32, to: u32) -> Option<Route> {
        let segment = self.job.segment(from, to);
        let piece = self.piece_in(segment.clone(), pass)?;
        let source = self.input(from, 0, &piece);
        let target = Region {
            buffer: Buffer::Output,
            start: self.output_start(from, to, &segment) + (piece.start - segment.start),
            ..source
        };
        Some(Route { source, target })
    }

    /// What goes from one rank to another in the `Move` phase.
    pub(super) fn pairwise_route(&self, pass: u64, from: Seat, to: Seat) -> Option<Route> {
        let mut route = self.end_to_end(pass, from.rank, to.rank)?;
        if self.is_staged() {
            route.source = self.packed(from.rank, to.rank, route.source);
            if from.server != to.server {
                route.target = self.landed(from.rank, route.target);
            }
        }
        Some(route)
    }

    /// The copy that `me` makes within its own memory, on behalf of `peer`.
    pub(super) fn pairwise_copy(
        &self,
        pass: u64,
        phase: Phase,
        me: Seat,
        peer: u32,
    ) -> Option<Route> {
        match phase {
            Phase::Pack if peer != me.rank => {
                let Route { source, .. } = self.end_to_end(pass, me.rank, peer)?;
                let target = self.packed(me.rank, peer, source);
                Some(Route { source, target })
            }
            Phase::Move => self.end_to_end(pass, me.rank, me.rank),
            Phase::Unpack if !me.server_ranks().contains(&peer) => {
                let Route { target, .. } = self.end_to_end(pass, peer, me.rank)?;
                let source = self.landed(peer, target);
                Some(Route { source, target })
            }
            _ => None,
        }
    }
}
