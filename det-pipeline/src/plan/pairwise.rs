//! All-to-all, gather and scatter: each element goes straight to the one rank that wants it.
//!
//! The elements that one rank sends to another are a *segment*, and a pass moves one piece of
//! every segment. Where ranks share only scratch, pieces are packed into it first, and those that
//! cross servers land in it too, so that a network never touches a caller's buffer.

use core::ops::Range;

use super::{Plan, Route};
use crate::shape::Seat;
use crate::{Buffer, Collective, Region};

/// One stage of a pass. Where inputs and outputs can be reached, there is only `Move`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// From the sender's input to its scratch.
    Pack,
    /// To the receiver.
    Move,
    /// From the receiver's scratch to its output, for pieces that came from another server.
    Unpack,
}

impl Plan<'_> {
    pub(super) fn phases(&self) -> &'static [Phase] {
        match (self.is_staged(), self.job.shape.servers()) {
            (false, _) => &[Phase::Move],
            (true, 1) => &[Phase::Pack, Phase::Move],
            (true, _) => &[Phase::Pack, Phase::Move, Phase::Unpack],
        }
    }

    /// The most ranks that one rank sends to.
    fn fan_out(&self) -> u64 {
        match self.job.collective {
            Collective::Gather { .. } => 1,
            _ => self.job.shape.ranks().into(),
        }
    }

    /// The most ranks that one rank receives from.
    fn fan_in(&self) -> u64 {
        match self.job.collective {
            Collective::Scatter { .. } => 1,
            _ => self.job.shape.ranks().into(),
        }
    }

    /// Packed pieces take the first slots of the scratch, and landed ones the rest.
    pub(super) fn pairwise_slot_count(&self) -> u64 {
        let slots_of = |phase: &Phase| match phase {
            Phase::Pack => self.fan_out(),
            Phase::Move => 0,
            Phase::Unpack => self.fan_in(),
        };
        self.phases().iter().map(slots_of).sum()
    }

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

    fn packed(&self, to: u32, piece: Region) -> Region {
        self.slot(u64::from(to) % self.fan_out(), piece.dtype, piece.len)
    }

    fn landed(&self, from: u32, piece: Region) -> Region {
        let index = self.fan_out() + u64::from(from) % self.fan_in();
        self.slot(index, piece.dtype, piece.len)
    }

    /// What goes from one rank to another in the `Move` phase.
    pub(super) fn pairwise_route(&self, pass: u64, from: Seat, to: Seat) -> Option<Route> {
        let mut route = self.end_to_end(pass, from.rank, to.rank)?;
        if self.is_staged() {
            route.source = self.packed(to.rank, route.source);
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
                let target = self.packed(peer, source);
                Some(Route { source, target })
            }
            Phase::Move if peer == me.rank => self
                .end_to_end(pass, peer, peer)
                .filter(|route| route.source != route.target),
            Phase::Unpack if !me.server_ranks().contains(&peer) => {
                let Route { target, .. } = self.end_to_end(pass, peer, me.rank)?;
                let source = self.landed(peer, target);
                Some(Route { source, target })
            }
            _ => None,
        }
    }
}
