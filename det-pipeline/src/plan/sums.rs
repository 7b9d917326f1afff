//! The trees: which operands, where they lie, and where the result goes.

use core::ops::Range;

use super::stages::Block;
use super::{Medium, Plan, Stage};
use crate::schedule::Publish;
use crate::shape::Seat;
use crate::{Access, Order, Region};

/// A canonical tree over `width` positions, computed by one rank for one piece. Its terms are
/// consecutive subtrees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sum<'p> {
    pub plan: &'p Plan<'p>,
    me: Seat,
    piece: (u64, u64),
    pub width: u64,
    over: Over,
    pub is_total: bool,
}

#[derive(Clone, Copy, Debug)]
enum Over {
    /// Inputs of this server: its subtree number `part`, from `first_leaf` on.
    Ranks {
        block: Block,
        part: u8,
        first_leaf: u64,
    },
    /// The subtrees of all servers.
    Servers,
    /// The subtrees of two partners, from `first_leaf` on, in a round of halving or doubling.
    Partners {
        pass: u64,
        round: u8,
        first_leaf: u64,
    },
}

/// One operand of a sum.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    /// The position after its last.
    pub end: u64,
    pub rank: u32,
    pub source: Region,
    /// Where a lowered schedule may add to it.
    pub slot: Region,
    /// Its device, or its server, and how many there are: what spreads terms over streams.
    pub place: u32,
    pub places: u32,
}

impl<'p> Plan<'p> {
    /// The sums of `me` in `stage`.
    #[inline]
    pub fn sums(&'p self, stage: Stage, me: Seat) -> impl Iterator<Item = Sum<'p>> {
        let over_ranks = match stage.prepare {
            _ if stage.total => self.is_fused().then(|| self.own_block()),
            block => block.filter(|_| !self.passes_through(me.devices)),
        };
        let owner = match over_ranks {
            Some(block) => self.owner_for(me, block),
            None => stage.total.then_some(me),
        };
        let piece = owner.and_then(|owner| self.piece_of(owner.rank, stage.pass));
        let mut subtrees = self.server_subtrees(me);
        let mut part = 0;
        let mut merge = stage.merge;
        core::iter::from_fn(move || {
            if let Some(round) = merge.take() {
                return self.sum_over_partners(me, stage.pass, round);
            }
            let piece = piece.as_ref()?;
            let sum = match over_ranks {
                Some(block) => self.sum_over_ranks(me, block, part, subtrees.next()?, piece),
                None if part == 0 => self.sum_over_servers(me, piece),
                None => return None,
            };
            part += 1;
            Some(Sum {
                is_total: stage.total,
                ..sum
            })
        })
    }

    #[inline]
    fn sum_over_ranks(
        &'p self,
        me: Seat,
        block: Block,
        part: u8,
        leaves: Range<u64>,
        piece: &Range<u64>,
    ) -> Sum<'p> {
        let first_leaf = match self.job.order {
            Order::Canonical => leaves.start,
            Order::Hccl => me.first.into(),
        };
        Sum {
            plan: self,
            me,
            piece: (piece.start, piece.end),
            width: leaves.end - leaves.start,
            over: Over::Ranks {
                block,
                part,
                first_leaf,
            },
            is_total: false,
        }
    }

    fn sum_over_servers(&'p self, me: Seat, piece: &Range<u64>) -> Sum<'p> {
        let width = match self.job.order {
            Order::Canonical => self.job.leaf_count(),
            Order::Hccl => self.job.shape.servers().into(),
        };
        Sum {
            plan: self,
            me,
            piece: (piece.start, piece.end),
            width,
            over: Over::Servers,
            is_total: true,
        }
    }

    fn sum_over_partners(&'p self, me: Seat, pass: u64, round: u8) -> Option<Sum<'p>> {
        let (leaves, elements, is_total) = self.merged_subtree(me, round, pass)?;
        Some(Sum {
            plan: self,
            me,
            piece: (elements.start, elements.end),
            width: leaves.end - leaves.start,
            over: Over::Partners {
                pass,
                round,
                first_leaf: leaves.start,
            },
            is_total,
        })
    }

    /// Where `agent` has its server's subtree number `part` of `piece`, if there are that many.
    pub(super) fn prepared(
        &self,
        agent: Seat,
        block: Block,
        part: u8,
        piece: &Range<u64>,
    ) -> Option<Region> {
        let leaves = self.server_subtrees(agent).nth(part.into())?;
        if self.passes_through(agent.devices) {
            return Some(self.input(agent.rank, part, piece));
        }
        let sum = self.sum_over_ranks(agent, block, part, leaves, piece);
        Some(if self.medium == Medium::Messages {
            sum.term(0).slot
        } else {
            sum.target()
        })
    }
}

/// The number and the end of the subtree that starts at `leaf`.
#[inline]
pub(super) fn find_subtree(subtrees: impl Iterator<Item = Range<u64>>, leaf: u64) -> (u8, u64) {
    let found = (0..).zip(subtrees).find(|(_, leaves)| leaves.end > leaf);
    found.map_or((0, leaf + 1), |(part, leaves)| (part, leaves.end))
}

impl Sum<'_> {
    fn piece(&self) -> Range<u64> {
        self.piece.0..self.piece.1
    }

    fn len(&self) -> u64 {
        self.piece.1 - self.piece.0
    }

    /// Where the result goes when operands are read in place; a total goes there in any case.
    #[inline]
    pub fn target(&self) -> Region {
        let (plan, me) = (self.plan, self.me);
        match self.over {
            Over::Ranks { block, part, .. } if !self.is_total => match block.distance {
                0 => plan.arrived(me, me.server, part, self.len()),
                _ => plan.outgoing(block, part, self.len()),
            },
            Over::Partners { .. } if !self.is_total => self.term(0).slot,
            Over::Partners { pass, .. } => plan.result_at(me, pass, &self.piece()),
            _ if plan.only_receiver().is_some_and(|root| root != me) => {
                plan.relay(plan.own_block(), self.len())
            }
            _ => plan.output(me.rank, &self.piece()),
        }
    }

    #[inline]
    pub fn publish(&self) -> Option<Publish> {
        let plan = self.plan;
        if !self.is_total
            || !plan.gathers()
            || plan.only_receiver().is_some()
            || plan.runs_in_rounds()
        {
            None
        } else if plan.returns_in_slots() {
            let slot = plan.staged_input(plan.own_block(), self.me.device(), 0, self.len());
            (self.me.devices > 1).then_some(Publish::Neighbours(slot))
        } else if plan.is_staged() {
            Some(Publish::Own(plan.relay(plan.own_block(), self.len())))
        } else {
            (self.me.devices > 1).then_some(Publish::Neighbours(self.target()))
        }
    }

    /// The term that starts at `position`.
    #[inline]
    pub fn term(&self, position: u64) -> Term {
        match self.over {
            Over::Ranks {
                block, first_leaf, ..
            } => {
                let term = self.input_term(block, first_leaf + position);
                Term {
                    end: term.end - first_leaf,
                    ..term
                }
            }
            Over::Servers => self.server_term(position),
            Over::Partners {
                pass,
                round,
                first_leaf,
            } => {
                let term = self.plan.merged_term(
                    self.me,
                    round,
                    pass,
                    first_leaf + position,
                    &self.piece(),
                );
                Term {
                    end: term.end - first_leaf,
                    ..term
                }
            }
        }
    }

    #[inline]
    fn input_term(&self, block: Block, leaf: u64) -> Term {
        let (plan, me, len) = (self.plan, self.me, self.len());
        let (holder, (part, end)) = match &plan.job.leaves {
            None => (leaf as u32, (0, leaf + 1)),
            Some(leaves) => {
                let holder = leaves.owner(leaf);
                (holder, find_subtree(plan.job.input_subtrees(holder), leaf))
            }
        };
        let device = holder - me.first;
        let (rank, source) = match plan.medium {
            Medium::Memory(Access::ScratchOnly) if holder != me.rank => {
                (holder, plan.staged_input(block, me.device(), part, len))
            }
            Medium::Messages if holder != me.rank => {
                (me.rank, plan.landing(block, device, part, len))
            }
            _ => (holder, plan.input(holder, part, &self.piece())),
        };
        let slot = match plan.medium {
            Medium::Messages => plan.inbox(block, device, part, len),
            Medium::Memory(_) => source,
        };
        Term {
            end,
            rank,
            source,
            slot,
            place: device,
            places: me.devices,
        }
    }

    fn server_term(&self, position: u64) -> Term {
        let (plan, me, len) = (self.plan, self.me, self.len());
        let shape = &plan.job.shape;
        let (server, (part, end)) = match plan.job.order {
            Order::Canonical => {
                let holder = shape.seat(plan.job.leaves().owner(position));
                (
                    holder.server,
                    find_subtree(plan.server_subtrees(holder), position),
                )
            }
            Order::Hccl => (position as u32, (0, position + 1)),
        };
        let own_block = plan.own_block();
        let own = (server == me.server).then(|| plan.prepared(me, own_block, part, &self.piece()));
        let source = own
            .flatten()
            .unwrap_or_else(|| plan.arrived(me, server, part, len));
        let is_input = server == me.server && plan.passes_through(me.devices);
        let slot = if is_input {
            plan.inbox(own_block, 0, part, len)
        } else {
            source
        };
        Term {
            end,
            rank: me.rank,
            source,
            slot,
            place: server,
            places: shape.servers(),
        }
    }
}
