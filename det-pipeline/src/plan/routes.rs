//! Data that moves unchanged. Sender and receiver ask the same function, so they agree.

use core::ops::Range;

use super::halving::Swap;
use super::pairwise::Phase;
use super::stages::Block;
use super::{Medium, Plan, Stage};
use crate::shape::Seat;
use crate::{Collective, Form, Region};

/// A copy from a region of one rank to a region of another, or of the same.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub source: Region,
    pub target: Region,
}

/// The ranks of up to three ranges, ascending, each once.
#[derive(Clone, Debug)]
pub(crate) struct Peers([Range<u32>; 3]);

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

impl Plan<'_> {
    /// How many routes one pair of ranks may have in `stage`: one for each partial sum.
    #[inline]
    pub fn rounds(&self, stage: &Stage) -> u8 {
        match stage.swap {
            Some(Swap::Subtrees(_)) => return self.rounds.parts,
            Some(Swap::Results(_)) => return 1,
            None => {}
        }
        let spreads = stage.spread.is_some() && self.medium == Medium::Messages;
        let exchanges = stage.exchange.is_some() || stage.exchange_all;
        let gathers = stage.fetch.is_some() || stage.share.is_some() || stage.hop.is_some();
        let spread = if spreads { self.rank_parts } else { 0 };
        spread.max(if exchanges {
            self.server_parts
        } else {
            (gathers || stage.phase == Some(Phase::Move)).into()
        })
    }

    /// Every other rank that has a route to or from `me`, and perhaps more.
    pub fn peers(&self, stage: &Stage, me: Seat) -> impl Iterator<Item = Seat> + Clone + use<'_> {
        let one = |seat: Option<Seat>| seat.map_or(0..0, |seat| seat.rank..seat.rank + 1);
        let local = me.server_ranks();
        let ranges = if stage.exchange_all {
            [0..local.start, local.end..self.job.shape.ranks(), 0..0]
        } else if stage.phase == Some(Phase::Move) {
            [self.pairwise_peers(me), 0..0, 0..0]
        } else if let Some(swap) = stage.swap {
            [one(self.swap_partner(swap, me)), 0..0, 0..0]
        } else if let Some(hop) = stage.hop {
            [self.hop_peers(hop, me), 0..0, 0..0]
        } else {
            let spreads = stage.spread.is_some() && self.medium == Medium::Messages;
            let block = stage.exchange.or(stage.fetch);
            [
                if spreads || stage.share.is_some() {
                    local
                } else {
                    0..0
                },
                one(block.and_then(|block| self.owner_for(me, block))),
                one(block.and_then(|block| self.agent_for(me, block))),
            ]
        };
        Peers(ranges)
            .filter(move |&rank| rank != me.rank)
            .map(move |rank| {
                if me.server_ranks().contains(&rank) {
                    Seat { rank, ..me }
                } else {
                    self.job.shape.seat(rank)
                }
            })
    }

    /// What goes from one rank to another in a round of `stage`.
    #[inline]
    pub fn route(&self, stage: &Stage, round: u8, from: Seat, to: Seat) -> Option<Route> {
        if let Some(hop) = stage.hop {
            self.hop_route(stage.pass, hop, from, to)
        } else if let Some(swap) = stage.swap {
            self.swap_route(stage.pass, swap, round, from, to)
        } else if stage.phase.is_some() {
            self.pairwise_route(stage.pass, from, to)
        } else if from.server != to.server {
            match stage.fetch {
                Some(block) => self.fetch_route(stage.pass, block, from, to),
                None => self.exchange_route(stage, round, from, to),
            }
        } else if let Some(block) = stage.share {
            self.share_route(stage.pass, block, from, to)
        } else {
            let block = stage.spread.filter(|_| self.medium == Medium::Messages)?;
            self.job.input_subtrees(from.rank).nth(round.into())?;
            let piece = self.piece_of(self.owner_for(to, block)?.rank, stage.pass)?;
            let source = self.input(from.rank, round, &piece);
            Some(Route {
                source,
                target: self.landing(block, from.device(), round, source.len),
            })
        }
    }

    fn exchange_route(&self, stage: &Stage, part: u8, from: Seat, to: Seat) -> Option<Route> {
        let block = if stage.exchange_all {
            (to.device() % from.devices == from.device()).then(|| self.own_block())?
        } else {
            stage
                .exchange
                .filter(|&block| self.owner_for(from, block) == Some(to))?
        };
        let piece = self.piece_of(to.rank, stage.pass)?;
        let source = self.prepared(from, block, part, &piece)?;
        Some(Route {
            source,
            target: self.arrived(to, from.server, part, source.len),
        })
    }

    fn fetch_route(&self, pass: u64, block: Block, from: Seat, to: Seat) -> Option<Route> {
        if self
            .only_receiver()
            .is_some_and(|root| root.server != to.server)
        {
            return None;
        }
        self.owner_for(to, block).filter(|&owner| owner == from)?;
        let piece = self.piece_of(from.rank, pass)?;
        let source = self.finished(from, self.own_block(), &piece);
        Some(Route {
            source,
            target: self.finished(to, block, &piece),
        })
    }

    #[inline]
    fn share_route(&self, pass: u64, block: Block, from: Seat, to: Seat) -> Option<Route> {
        if self.only_receiver().is_some_and(|root| root != to) {
            return None;
        }
        let piece = self.piece_of(self.owner_for(from, block)?.rank, pass)?;
        let source = self.finished(from, block, &piece);
        Some(Route {
            source,
            target: self.output(to.rank, &piece),
        })
    }

    /// Where others find the finished piece that `agent` handles in `block`.
    #[inline]
    pub(super) fn finished(&self, agent: Seat, block: Block, piece: &Range<u64>) -> Region {
        if self.relays_in_scratch() {
            self.relay(block, piece.end - piece.start)
        } else if block.distance == 0 && self.job.collective == Collective::AllGather {
            self.input(agent.rank, 0, piece)
        } else {
            self.output(agent.rank, piece)
        }
    }

    /// The copies that `me` makes within its own memory.
    #[inline]
    pub fn copies(&self, stage: Stage, me: Seat) -> impl Iterator<Item = Route> + use<'_> {
        let staging = stage.spread.filter(|_| self.is_staged() && me.devices > 1);
        let parts = staging.map_or(0, |_| self.job.input_subtrees(me.rank).count() as u64);
        let readers = if self.form == Form::Small {
            1
        } else {
            me.devices.into()
        };
        let staged = (0..readers * parts).filter_map(move |index| {
            let (reader, part) = ((index / parts) as u32, (index % parts) as u8);
            let block = staging.filter(|_| reader != me.device() || self.form == Form::Small)?;
            let piece =
                self.piece_of(self.owner_for(me.beside(reader), block)?.rank, stage.pass)?;
            let source = self.input(me.rank, part, &piece);
            Some(Route {
                source,
                target: self.staged_input(block, reader, part, source.len),
            })
        });
        let collected = (0..if stage.collect { me.devices } else { 0 }).filter_map(move |device| {
            let piece = self
                .piece_of(me.first + device, stage.pass)
                .filter(|_| device != me.device())?;
            let target = self.output(me.rank, &piece);
            Some(Route {
                source: self.staged_input(self.own_block(), device, 0, target.len),
                target,
            })
        });
        let moves_only = stage.spread.is_none() && !stage.total;
        let own = if moves_only {
            self.own_copy(&stage, me)
        } else {
            None
        };
        let peers = match stage.phase {
            None => 0..0,
            Some(Phase::Move) => me.rank..me.rank + 1,
            Some(Phase::Pack | Phase::Unpack) => self.pairwise_peers(me),
        };
        let pairwise =
            peers.filter_map(move |peer| self.pairwise_copy(stage.pass, stage.phase?, me, peer));
        staged
            .chain(collected)
            .chain(pairwise)
            .chain(own.filter(|route| route.source != route.target))
    }

    fn own_copy(&self, stage: &Stage, me: Seat) -> Option<Route> {
        if let Collective::Broadcast { .. } = self.job.collective {
            return self.broadcast_copy(stage, me);
        }
        let own_input = || {
            let piece = self.piece_of(me.rank, stage.pass)?;
            Some((self.input(me.rank, 0, &piece), piece))
        };
        if stage.seed {
            let (source, _) = own_input()?;
            return Some(Route {
                source,
                target: self.relay(self.own_block(), source.len),
            });
        }
        match stage.share? {
            block if block.distance > 0 || self.runs_in_rounds() => {
                self.share_route(stage.pass, block, me, me)
            }
            // The final reduction wrote the rank's own chunk.
            _ if self.job.reduces() => None,
            _ => own_input().map(|(source, piece)| Route {
                source,
                target: self.output(me.rank, &piece),
            }),
        }
    }
}
