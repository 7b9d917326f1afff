//! The trees: which operands, where they lie, and where the result goes.

use core::ops::Range;

use super::parameters::Algorithm;
use super::work::{Block, Publish, Stage, Term, Work};
use crate::shape::Seat;
use crate::{Order, Region};

/// A canonical tree over `width` leaves, computed by one rank for one piece. Its terms are consecutive subtrees.
#[derive(Clone, Debug)]
pub(crate) struct Sum<'p> {
    pub algorithm: &'p Algorithm<'p>,
    me: Seat,
    piece: Range<u64>,
    first_leaf: u64,
    pub width: u64,
    over: Over,
    pub is_total: bool,
}

#[derive(Clone, Copy, Debug)]
enum Over {
    /// Inputs of this server: its subtree number `part`.
    Ranks { block: Block, part: u8 },
    /// The subtrees of all servers.
    Servers,
    /// The subtrees of two partners, in a round of halving or doubling.
    Partners { pass: u64, round: u8 },
    /// The subtrees that the two holders of a segment have sent to an owner.
    Holders,
}

impl<'p> Algorithm<'p> {
    /// The sums of `me` in `stage`.
    #[inline]
    pub fn sums(&'p self, stage: Stage, me: Seat) -> impl Iterator<Item = Sum<'p>> {
        (0..).map_while(move |part| self.sum(&stage, me, part, self.is_fused()))
    }

    /// The same for fused steps. On one server, the tree over its inputs waits for the stage that would finish it.
    pub fn fused_sums(&'p self, stage: Stage, me: Seat) -> impl Iterator<Item = Sum<'p>> {
        let is_one_tree = self.job.shape.servers() == 1;
        let waits = is_one_tree && matches!(stage.work, Work::Reduce { .. });
        (0..).map_while(move |part| self.sum(&stage, me, part, is_one_tree).filter(|_| !waits))
    }

    /// `is_one_tree` says that the total is the tree over the server's inputs.
    #[inline]
    fn sum(&'p self, stage: &Stage, me: Seat, part: u8, is_one_tree: bool) -> Option<Sum<'p>> {
        let pass = stage.pass;
        let sum = |over, piece, leaves: Range<u64>, is_total| Sum {
            algorithm: self,
            me,
            piece,
            first_leaf: leaves.start,
            width: leaves.end - leaves.start,
            over,
            is_total,
        };
        let (block, is_total) = match stage.work {
            Work::Reduce { prepare, .. } if !self.passes_through(me.devices) => (prepare?, false),
            Work::Total if is_one_tree => (self.own_block(), true),
            Work::Total if part == 0 => {
                let width = match self.job.order {
                    Order::Canonical => self.job.leaf_count(),
                    Order::Hccl => self.job.shape.servers().into(),
                };
                if self.has_owners() {
                    return Some(sum(Over::Holders, self.owned(me.rank)?, 0..width, true));
                }
                let piece = self.piece_of(me.rank, pass)?;
                return Some(sum(Over::Servers, piece, 0..width, true));
            }
            Work::Subtrees { round, adds, .. } if adds && part == 0 => {
                let (leaves, piece) = self.merged_subtree(me, round, pass)?;
                let is_total = round == self.rounds.last;
                return Some(sum(Over::Partners { pass, round }, piece, leaves, is_total));
            }
            _ => return None,
        };
        let subtree = self.server_subtrees(me).nth(part.into())?;
        let piece = self.piece_of(self.owner_for(me, block)?.rank, pass)?;
        let first = self.first_leaf(me, &subtree);
        let leaves = first..first + (subtree.end - subtree.start);
        Some(sum(Over::Ranks { block, part }, piece, leaves, is_total))
    }
}

impl Sum<'_> {
    /// Where the result goes when operands are read in place; a total goes there in any case.
    #[inline]
    pub fn target(&self) -> Region {
        let Self { algorithm, me, .. } = *self;
        let len = self.piece.end - self.piece.start;
        match self.over {
            Over::Ranks { block, part } if !self.is_total => {
                algorithm.subtree_slot(me, block, part, len)
            }
            Over::Partners { .. } if !self.is_total => self.term(0).slot,
            Over::Partners { pass, .. } => algorithm.result_at(me, pass, &self.piece),
            _ if algorithm.only_receiver().is_some_and(|root| root != me) => {
                algorithm.relay(algorithm.own_block(), len)
            }
            _ => algorithm.output(me.rank, &self.piece),
        }
    }

    #[inline]
    pub fn publish(&self) -> Option<Publish> {
        let algorithm = self.algorithm;
        let len = self.piece.end - self.piece.start;
        if !self.is_total
            || !algorithm.gathers()
            || algorithm.only_receiver().is_some()
            || algorithm.runs_in_rounds()
        {
            None
        } else if algorithm.returns_in_slots() {
            let device = self.me.device();
            let slot = algorithm.staged_input(algorithm.own_block(), device, device, 0, len);
            (self.me.devices > 1).then_some(Publish::Neighbours(slot))
        } else if algorithm.is_staged() {
            Some(Publish::Own(algorithm.relay(algorithm.own_block(), len)))
        } else {
            (self.me.devices > 1).then_some(Publish::Neighbours(self.target()))
        }
    }

    /// The term that starts at `position`, counted from the sum's first leaf.
    #[inline]
    pub fn term(&self, position: u64) -> Term {
        let Self { algorithm, me, .. } = *self;
        let leaf = self.first_leaf + position;
        let mut term = match self.over {
            Over::Ranks { block, .. } => algorithm.input_term(me, block, leaf, &self.piece),
            Over::Servers => algorithm.server_term(me, leaf, &self.piece),
            Over::Holders => algorithm.owner_term(me, leaf, &self.piece),
            Over::Partners { pass, round } => {
                algorithm.merged_term(me, round, pass, leaf, &self.piece)
            }
        };
        term.end -= self.first_leaf;
        term
    }
}
