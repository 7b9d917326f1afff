//! Data that moves unchanged. Sender and receiver ask the same function, so they agree.

use core::ops::Range;

use super::parameters::{Algorithm, Medium};
use super::work::{Block, Phase, Route, Stage, Work};
use crate::shape::Seat;
use crate::{Collective, Form};

/// The ranks of a few ranges, ascending, each once.
#[derive(Clone, Debug)]
pub(crate) struct Peers([Range<u32>; 5]);

impl Iterator for Peers {
    type Item = u32;

    #[inline]
    fn next(&mut self) -> Option<u32> {
        let next = self
            .0
            .iter()
            .filter(|ranks| !ranks.is_empty())
            .map(|ranks| ranks.start)
            .min()?;
        for ranks in &mut self.0 {
            ranks.start = ranks.start.max(next + 1);
        }
        Some(next)
    }
}

impl Algorithm<'_> {
    /// How many routes one pair of ranks may have in `stage`: one for each partial sum.
    #[inline]
    pub fn rounds(&self, stage: &Stage) -> u8 {
        match stage.work {
            Work::Reduce {
                spread, exchange, ..
            } => {
                let inputs = self.sent(spread).map_or(0, |_| self.rank_parts);
                inputs.max(exchange.map_or(0, |_| self.server_parts))
            }
            Work::ExchangeAll => self.server_parts,
            Work::Subtrees { swaps: true, .. } => self.rounds.parts,
            Work::Owners if self.job.reduces() => self.rounds.parts,
            Work::Gather { .. }
            | Work::Owners
            | Work::Results { .. }
            | Work::Broadcast(_)
            | Work::Pairwise(Phase::Move) => 1,
            _ => 0,
        }
    }

    /// The block that is `spread`, if its inputs are sent and not read where they are.
    fn sent(&self, spread: Option<Block>) -> Option<Block> {
        spread.filter(|_| self.medium == Medium::Messages)
    }

    /// Every other rank that has a route to or from `me`, and perhaps more.
    pub fn peers(&self, stage: &Stage, me: Seat) -> impl Iterator<Item = Seat> + Clone + use<'_> {
        let one = |seat: Option<Seat>| seat.map_or(0..0, |seat| seat.rank..seat.rank + 1);
        let only = |ranks| [ranks, 0..0, 0..0, 0..0, 0..0];
        let server = me.server_ranks();
        let direct = |within: Option<Block>, between: Option<Block>| {
            let owner = between.and_then(|block| self.owner_for(me, block));
            let agent = between.and_then(|block| self.agent_for(me, block));
            [
                within.map_or(0..0, |_| server.clone()),
                one(owner),
                one(agent),
                0..0,
                0..0,
            ]
        };
        let ranges = match stage.work {
            Work::Reduce {
                spread, exchange, ..
            } => direct(self.sent(spread), exchange),
            Work::Gather { fetch, share } => direct(share, fetch),
            Work::ExchangeAll => [
                0..server.start,
                server.end..self.job.shape.ranks(),
                0..0,
                0..0,
                0..0,
            ],
            Work::Owners => self.owners_and_holders(me),
            Work::Subtrees {
                round, swaps: true, ..
            }
            | Work::Results { round } => only(one(self.partner(round, me))),
            Work::Broadcast(hop) => only(self.hop_peers(hop, me)),
            Work::Pairwise(Phase::Move) => only(self.pairwise_peers(me)),
            _ => only(0..0),
        };
        let others = Peers(ranges).filter(move |&rank| rank != me.rank);
        others.map(move |rank| match server.contains(&rank) {
            true => Seat { rank, ..me },
            false => self.job.shape.seat(rank),
        })
    }

    /// What goes from a rank to one of its [peers](Self::peers), as route number `part` of `stage`.
    #[inline]
    pub fn route(&self, stage: &Stage, part: u8, from: Seat, to: Seat) -> Option<Route> {
        let pass = stage.pass;
        let is_local = from.server == to.server;
        match stage.work {
            Work::Reduce { spread, .. } if is_local => {
                let block = self.sent(spread)?;
                self.job.input_subtrees(from.rank).nth(part.into())?;
                let piece = self.piece_of(self.owner_for(to, block)?.rank, pass)?;
                let source = self.input(from.rank, part, &piece);
                let target = self.landing(block, from.device(), part, source.len);
                Some(Route { source, target })
            }
            Work::Reduce { exchange, .. } if self.owner_for(from, exchange?) == Some(to) => {
                self.exchange_route(pass, exchange?, part, from, to)
            }
            Work::ExchangeAll if to.device() % from.devices == from.device() => {
                self.exchange_route(pass, self.own_block(), part, from, to)
            }
            Work::Gather { share, .. } if is_local => self.share_route(pass, share?, from, to),
            Work::Gather { fetch, .. } => self.fetch_route(pass, fetch?, from, to),
            Work::Subtrees { round, .. } => self.subtree_route(pass, round, part, from, to),
            Work::Results { round } => self.result_route(pass, round, from, to),
            Work::Owners => self.owner_route(part, from, to),
            Work::Broadcast(hop) => self.hop_route(pass, hop, from, to),
            Work::Pairwise(_) => self.pairwise_route(pass, from, to),
            _ => None,
        }
    }

    fn exchange_route(
        &self,
        pass: u64,
        block: Block,
        part: u8,
        from: Seat,
        to: Seat,
    ) -> Option<Route> {
        let source = self.prepared(from, block, part, &self.piece_of(to.rank, pass)?)?;
        let target = self.arrived(to, from.server, part, source.len);
        Some(Route { source, target })
    }

    fn fetch_route(&self, pass: u64, block: Block, from: Seat, to: Seat) -> Option<Route> {
        let root = self.only_receiver();
        if root.is_some_and(|root| root.server != to.server) || self.owner_for(to, block)? != from {
            return None;
        }
        let piece = self.piece_of(from.rank, pass)?;
        let source = self.finished(from, self.own_block(), &piece);
        Some(Route::new(source, self.finished(to, block, &piece)))
    }

    #[inline]
    fn share_route(&self, pass: u64, block: Block, from: Seat, to: Seat) -> Option<Route> {
        if self.only_receiver().is_some_and(|root| root != to) {
            return None;
        }
        let piece = self.piece_of(self.owner_for(from, block)?.rank, pass)?;
        let source = self.finished(from, block, &piece);
        Some(Route::new(source, self.output(to.rank, &piece)))
    }

    /// The copies that `me` makes within its own memory.
    #[inline]
    pub fn copies(&self, stage: Stage, me: Seat) -> impl Iterator<Item = Route> + use<'_> {
        // The ranks on whose behalf it may copy, and how many partial sums for each.
        let (ranks, parts) = match stage.work {
            Work::Reduce {
                spread: Some(_), ..
            } if self.is_staged() && me.devices > 1 => {
                // In the small form, all read one copy.
                let readers = if self.form == Form::Small {
                    1
                } else {
                    me.devices
                };
                (
                    me.first..me.first + readers,
                    self.job.input_subtrees(me.rank).count() as u64,
                )
            }
            Work::Owners => (me.rank..me.rank + 1, self.rounds(&stage).into()),
            Work::Collect => (me.server_ranks(), 1),
            Work::Pairwise(Phase::Pack | Phase::Unpack) => (self.pairwise_peers(me), 1),
            Work::FillScratch
            | Work::Gather { .. }
            | Work::Broadcast(_)
            | Work::Pairwise(Phase::Move) => (me.rank..me.rank + 1, 1),
            _ => (0..0, 0),
        };
        (0..ranks.len() as u64 * parts).filter_map(move |index| {
            let rank = ranks.start + (index / parts) as u32;
            let route = self.copy(&stage, me, rank, (index % parts) as u8)?;
            (route.source != route.target).then_some(route)
        })
    }

    #[inline]
    fn copy(&self, stage: &Stage, me: Seat, rank: u32, part: u8) -> Option<Route> {
        let pass = stage.pass;
        match stage.work {
            Work::Pairwise(phase) => self.pairwise_copy(pass, phase, me, rank),
            _ if matches!(self.job.collective, Collective::Broadcast { .. }) => {
                self.broadcast_copy(stage, me)
            }
            Work::Reduce { spread, .. } if rank != me.rank || self.form == Form::Small => {
                let reader = Seat { rank, ..me };
                let piece = self.piece_of(self.owner_for(reader, spread?)?.rank, pass)?;
                let source = self.input(me.rank, part, &piece);
                let target =
                    self.staged_input(spread?, me.device(), reader.device(), part, source.len);
                Some(Route { source, target })
            }
            Work::Collect if rank != me.rank => {
                let target = self.output(me.rank, &self.piece_of(rank, pass)?);
                let source = self.staged_input(
                    self.own_block(),
                    me.device(),
                    rank - me.first,
                    0,
                    target.len,
                );
                Some(Route { source, target })
            }
            Work::Owners => self.owner_route(part, me, me),
            Work::FillScratch if self.stages_half_its_input() => self.staging_of_half(me, pass),
            Work::FillScratch if self.has_owners() => self.staging_of_owner(me),
            Work::FillScratch => {
                let source = self.input(me.rank, 0, &self.piece_of(me.rank, pass)?);
                Some(Route::new(source, self.relay(self.own_block(), source.len)))
            }
            Work::Gather { share, .. } if share?.distance > 0 || self.runs_in_rounds() => {
                self.share_route(pass, share?, me, me)
            }
            // In a reduction, the final tree wrote the rank's own chunk.
            Work::Gather { .. } if !self.job.reduces() => {
                let piece = self.piece_of(me.rank, pass)?;
                let source = self.input(me.rank, 0, &piece);
                Some(Route::new(source, self.output(me.rank, &piece)))
            }
            _ => None,
        }
    }
}
