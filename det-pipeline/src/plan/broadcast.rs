//! Broadcast: to the root's server, down a binomial tree of servers, and within each of them.
//!
//! Between servers the buffer travels in *lanes*, one for each device, so that every device's
//! network link carries a share.

use core::ops::Range;

use super::{Plan, Route, Stage};
use crate::shape::Seat;
use crate::{Collective, Region};

/// One stage of a broadcast.
enum Hop {
    /// The root's server reads the root.
    Scatter,
    /// Servers fewer than this many past the root's send to the one this many further.
    Across(u32),
    /// The other servers share their lanes.
    Share,
}

impl Plan<'_> {
    pub(super) fn lanes(&self) -> u32 {
        let shape = &self.job.shape;
        if shape.servers() == 1 {
            1
        } else {
            shape.fewest_devices()
        }
    }

    pub(super) fn hop_count(&self) -> u32 {
        (self.job.shape.servers() - 1)
            .checked_ilog2()
            .map_or(1, |levels| levels + 3)
    }

    fn hop(&self, index: u32) -> Hop {
        match index {
            0 => Hop::Scatter,
            _ if index + 1 == self.hop_count() => Hop::Share,
            _ => Hop::Across(1 << (index - 1)),
        }
    }

    fn root(&self) -> Seat {
        match self.job.collective {
            Collective::Broadcast { root } => self.job.shape.seat(root),
            _ => self.job.shape.first_seat(0),
        }
    }

    fn past_root(&self, seat: Seat) -> u32 {
        self.job.shape.distance(self.root().server, seat.server)
    }

    /// The elements of some `lanes` in `pass`. They lie side by side, as their slots do.
    fn window(&self, pass: u64, lanes: Range<u32>) -> Option<Range<u64>> {
        let edge = |lane: u32| {
            let pieces = pass
                .saturating_mul(self.lanes().into())
                .saturating_add(lane.into());
            pieces.saturating_mul(self.piece).min(self.job.elements)
        };
        let elements = edge(lanes.start)..edge(lanes.end.min(self.lanes()));
        (!elements.is_empty()).then_some(elements)
    }

    /// Where others find the lanes, from `first` on, that `holder` has.
    fn held(&self, holder: Seat, first: u32, elements: &Range<u64>) -> Region {
        if self.is_staged() {
            self.slot(
                first.into(),
                self.job.reduction.dtype(),
                elements.end - elements.start,
            )
        } else if holder == self.root() {
            self.input(holder.rank, 0, elements)
        } else {
            self.output(holder.rank, elements)
        }
    }

    pub(super) fn hop_peers(&self, hop: u32, me: Seat) -> Range<u32> {
        let (shape, root, past_root) = (&self.job.shape, self.root(), self.past_root(me));
        let only = |rank: u32| rank..rank + 1;
        match self.hop(hop) {
            Hop::Scatter if me == root => me.server_ranks(),
            Hop::Scatter if past_root == 0 => only(root.rank),
            Hop::Share if past_root > 0 => me.server_ranks(),
            // Holders lie below `reach` and newcomers in the next `reach`, so one bit tells them apart.
            Hop::Across(reach) if me.device() < self.lanes() && past_root / 2 < reach => {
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

    pub(super) fn hop_route(&self, pass: u64, hop: u32, from: Seat, to: Seat) -> Option<Route> {
        let own_lane = from.device()..from.device() + 1;
        let (lanes, relayed) = match self.hop(hop) {
            Hop::Scatter if from == self.root() => (0..self.lanes(), false),
            Hop::Across(_) if self.past_root(from) < self.past_root(to) => (own_lane, true),
            Hop::Share if self.past_root(from) > 0 => (own_lane, false),
            _ => return None,
        };
        let elements = self.window(pass, lanes.clone())?;
        let target = match relayed {
            true => self.held(to, lanes.start, &elements),
            false => self.output(to.rank, &elements),
        };
        Some(Route {
            source: self.held(from, lanes.start, &elements),
            target,
        })
    }

    pub(super) fn broadcast_copy(&self, stage: &Stage, me: Seat) -> Option<Route> {
        let root = self.root();
        if me == root && (stage.seed || stage.hop == Some(0)) {
            let elements = self.window(stage.pass, 0..self.lanes())?;
            let target = match stage.seed {
                true => self.held(me, 0, &elements),
                false => self.output(me.rank, &elements),
            };
            return Some(Route {
                source: self.input(me.rank, 0, &elements),
                target,
            });
        }
        let hop = stage.hop?;
        matches!(self.hop(hop), Hop::Share).then(|| self.hop_route(stage.pass, hop, me, me))?
    }

    /// The copy by which a neighbour of the root gets its lane into scratch, to send it on.
    pub fn lane_from_root(&self, stage: &Stage, me: Seat) -> Option<(u32, Route)> {
        if stage.hop != Some(0) || !self.is_staged() || self.job.shape.servers() == 1 {
            return None;
        }
        let root = Some(self.root()).filter(|&root| root.server == me.server && root != me)?;
        let elements = self.window(stage.pass, me.device()..me.device() + 1)?;
        let lane = self.held(me, me.device(), &elements);
        Some((
            root.rank,
            Route {
                source: lane,
                target: lane,
            },
        ))
    }
}
