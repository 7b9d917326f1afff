//! Broadcast: to the root's server, down a binomial tree of servers, and within each of them.
//!
//! Between servers the buffer travels in *lanes*, one for each device, so that every device's
//! network link carries a share.

use core::ops::Range;

use super::parameters::Algorithm;
use super::work::{Hop, Route, Stage, Work};
use crate::Region;
use crate::shape::Seat;

impl Algorithm<'_> {
    pub(super) fn hop_count(&self) -> u32 {
        (self.job.shape.servers() - 1)
            .checked_ilog2()
            .map_or(1, |levels| levels + 3)
    }

    pub(super) fn hop(&self, index: u32) -> Hop {
        match index {
            0 => Hop::Scatter,
            _ if index + 1 == self.hop_count() => Hop::Share,
            _ => Hop::Across(1 << (index - 1)),
        }
    }

    fn root(&self) -> Seat {
        self.job.shape.seat(self.job.collective.root().unwrap_or(0))
    }

    fn past_root(&self, seat: Seat) -> u32 {
        self.job.shape.distance(self.root().server, seat.server)
    }

    /// The elements of some `lanes` in `pass`. They lie side by side, as their slots do.
    fn window(&self, pass: u64, lanes: Range<u32>) -> Option<Range<u64>> {
        let edge = |lane: u32| {
            let pieces = pass
                .saturating_mul(self.lane_count().into())
                .saturating_add(lane.into());
            pieces.saturating_mul(self.piece).min(self.job.elements)
        };
        let elements = edge(lanes.start)..edge(lanes.end.min(self.lane_count()));
        (!elements.is_empty()).then_some(elements)
    }

    /// Where others find the lanes, from `first` on, that `holder` has.
    fn held(&self, holder: Seat, first: u32, elements: &Range<u64>) -> Region {
        if self.is_staged() {
            let len = elements.end - elements.start;
            self.slot(first.into(), self.job.reduction.dtype(), len)
        } else if holder == self.root() {
            self.input(holder.rank, 0, elements)
        } else {
            self.output(holder.rank, elements)
        }
    }

    pub(super) fn hop_peers(&self, hop: Hop, me: Seat) -> Range<u32> {
        let shape = &self.job.shape;
        let root = self.root();
        let past_root = self.past_root(me);
        let only = |rank: u32| rank..rank + 1;
        match hop {
            Hop::Scatter if me == root => me.server_ranks(),
            Hop::Scatter if past_root == 0 => only(root.rank),
            Hop::Share if past_root > 0 => me.server_ranks(),
            // Holders lie below `reach` and newcomers in the next `reach`, so one bit tells them apart.
            Hop::Across(reach) if me.device() < self.lane_count() && past_root / 2 < reach => {
                match past_root ^ reach {
                    other if other >= shape.servers() => 0..0,
                    other => only(self.lane_holder(shape.ahead(root.server, other), me.device())),
                }
            }
            _ => 0..0,
        }
    }

    fn lane_holder(&self, server: u32, lane: u32) -> u32 {
        self.job.shape.first_seat(server).first + lane
    }

    pub(super) fn hop_route(&self, pass: u64, hop: Hop, from: Seat, to: Seat) -> Option<Route> {
        let own_lane = from.device()..from.device() + 1;
        let (lanes, relayed) = match hop {
            Hop::Scatter if from == self.root() => (0..self.lane_count(), false),
            Hop::Across(_) if self.past_root(from) < self.past_root(to) => (own_lane, true),
            Hop::Share if self.past_root(from) > 0 => (own_lane, false),
            _ => return None,
        };
        let elements = self.window(pass, lanes.clone())?;
        let target = match relayed {
            true => self.held(to, lanes.start, &elements),
            false => self.output(to.rank, &elements),
        };
        Some(Route::new(self.held(from, lanes.start, &elements), target))
    }

    /// The copy that `me` makes within its own memory: of the root's input, or of a lane that it shares.
    pub(super) fn broadcast_copy(&self, stage: &Stage, me: Seat) -> Option<Route> {
        if let Work::Broadcast(Hop::Share) = stage.work {
            return self.hop_route(stage.pass, Hop::Share, me, me);
        }
        let elements = self.window(stage.pass, 0..self.lane_count())?;
        let target = match stage.work {
            _ if me != self.root() => return None,
            Work::FillScratch => self.held(me, 0, &elements),
            Work::Broadcast(Hop::Scatter) => self.output(me.rank, &elements),
            _ => return None,
        };
        Some(Route::new(self.input(me.rank, 0, &elements), target))
    }

    /// The copy by which a neighbour of the root gets its lane into scratch, to send it on.
    pub fn lane_from_root(&self, stage: &Stage, me: Seat) -> Option<(u32, Route)> {
        let scatters = matches!(stage.work, Work::Broadcast(Hop::Scatter));
        if !scatters || !self.is_staged() || self.job.shape.servers() == 1 {
            return None;
        }
        let root = Some(self.root()).filter(|&root| root.server == me.server && root != me)?;
        let elements = self.window(stage.pass, me.device()..me.device() + 1)?;
        let lane = self.held(me, me.device(), &elements);
        Some((root.rank, Route::new(lane, lane)))
    }
}
