//! Where the operands and the results of the direct exchange's trees lie.

use core::ops::Range;

use super::parameters::{Algorithm, Medium};
use super::work::{Block, Term};
use crate::shape::Seat;
use crate::tree::find_subtree;
use crate::{Access, Order, Region};

impl Algorithm<'_> {
    /// The first leaf of one of the [subtrees](Self::server_subtrees) of `me`'s server, among all leaves.
    #[inline]
    pub(super) fn first_leaf(&self, me: Seat, subtree: &Range<u64>) -> u64 {
        match self.job.order {
            Order::Canonical => subtree.start,
            Order::Hccl => me.first.into(),
        }
    }

    /// The input of `me`'s server that starts at `leaf`, as an operand of the tree within that server.
    #[inline]
    pub(super) fn input_term(&self, me: Seat, block: Block, leaf: u64, piece: &Range<u64>) -> Term {
        let (holder, (part, end)) = match &self.job.leaves {
            None => (leaf as u32, (0, leaf + 1)),
            Some(leaves) => {
                let holder = leaves.owner(leaf);
                (holder, find_subtree(self.job.input_subtrees(holder), leaf))
            }
        };
        let device = holder - me.first;
        let len = piece.end - piece.start;
        let (rank, source) = match self.medium {
            Medium::Memory(Access::ScratchOnly) if holder != me.rank => (
                holder,
                self.staged_input(block, device, me.device(), part, len),
            ),
            Medium::Messages if holder != me.rank => {
                (me.rank, self.landing(block, device, part, len))
            }
            _ => (holder, self.input(holder, part, piece)),
        };
        let slot = match self.medium {
            Medium::Messages => self.inbox(block, device, part, len),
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

    /// Where a tree that reads its operands in place puts the server's subtree number `part`.
    #[inline]
    pub(super) fn subtree_slot(&self, me: Seat, block: Block, part: u8, len: u64) -> Region {
        match block.distance {
            0 => self.arrived(me, me.server, part, len),
            _ => self.outgoing(block, part, len),
        }
    }

    /// Where `agent` has its server's subtree number `part` of `piece`, if there are that many.
    pub(super) fn prepared(
        &self,
        agent: Seat,
        block: Block,
        part: u8,
        piece: &Range<u64>,
    ) -> Option<Region> {
        let subtree = self.server_subtrees(agent).nth(part.into())?;
        Some(if self.passes_through(agent.devices) {
            self.input(agent.rank, part, piece)
        } else if self.medium == Medium::Messages {
            let leaf = self.first_leaf(agent, &subtree);
            self.input_term(agent, block, leaf, piece).slot
        } else {
            self.subtree_slot(agent, block, part, piece.end - piece.start)
        })
    }

    /// The subtree of some server that starts at `leaf`, as an operand of the tree over servers.
    pub(super) fn server_term(&self, me: Seat, leaf: u64, piece: &Range<u64>) -> Term {
        let (server, (part, end)) = match self.job.order {
            Order::Canonical => {
                let holder = self.job.shape.seat(self.job.leaves().owner(leaf));
                let subtree = find_subtree(self.server_subtrees(holder), leaf);
                (holder.server, subtree)
            }
            Order::Hccl => (leaf as u32, (0, leaf + 1)),
        };
        let len = piece.end - piece.start;
        let own = (server == me.server).then(|| self.prepared(me, self.own_block(), part, piece));
        let source = own
            .flatten()
            .unwrap_or_else(|| self.arrived(me, server, part, len));
        let is_input = server == me.server && self.passes_through(me.devices);
        let slot = if is_input {
            self.inbox(self.own_block(), 0, part, len)
        } else {
            source
        };
        Term {
            end,
            rank: me.rank,
            source,
            slot,
            place: server,
            places: self.job.shape.servers(),
        }
    }
}
