//! Reduce-scatter and all-gather in ⌈log₂ S⌉ rounds, for S servers.
//!
//! A reduce-scatter starts as `halving` does, and halves in every round but the last. Each segment of the buffer then
//! has two *holders*, which have the subtrees of one half of the servers each. In the last round they do not swap
//! those. Both send them to the ranks that own the elements, which add the total. So the segments need not follow the
//! counts, and every message is one run of elements.
//!
//! An all-gather runs the same routes backwards: owners send to both holders, and the rounds of halving are undone.
//!
//! There is only one pass. Several would each have a few owners, whose links would carry the whole buffer in turn.

use core::ops::Range;

use super::parameters::Algorithm;
use super::work::{Route, Term};
use crate::Region;
use crate::shape::Seat;
use crate::tree::{Subtrees, find_subtree};

impl Algorithm<'_> {
    /// Whether the job runs in rounds, and each rank owns a run of the buffer.
    #[inline]
    pub(super) fn has_owners(&self) -> bool {
        self.runs_in_rounds() && self.job.counts.is_some()
    }

    /// The elements that `rank` gets from a reduce-scatter, or brings to an all-gather.
    pub(super) fn owned(&self, rank: u32) -> Option<Range<u64>> {
        Some(self.job.counts?.range(rank)).filter(|elements| !elements.is_empty())
    }

    /// The segment of which `me` is a holder.
    fn held_segment(&self, me: Seat) -> Option<Range<u64>> {
        let piece = self.lane_piece(me.rank, 0)?;
        self.segment(me.server, self.rounds.last, &piece)
            .filter(|_| !self.rounds.is_folded_away(me.server))
    }

    /// The owners of what `me` holds and the holders of what it owns, and perhaps more.
    pub(super) fn owners_and_holders(&self, me: Seat) -> [Range<u32>; 5] {
        let mut ranks = [const { 0..0 }; 5];
        if let (Some(held), Some(counts)) = (self.held_segment(me), self.job.counts) {
            ranks[0] = counts.owner(held.start)..counts.owner(held.end - 1) + 1;
        }
        let Some(owned) = self.owned(me.rank) else {
            return ranks;
        };
        let halvings = self.rounds.halvings;
        let segments =
            [owned.start, owned.end - 1].map(|element| element / (self.piece >> halvings));
        // Only a run that is well above the average meets more than two segments.
        if segments[1] - segments[0] > 1 {
            ranks[0] = 0..self.job.shape.ranks();
            return ranks;
        }
        let holders = segments.into_iter().flat_map(|segment| {
            let lane = (segment >> halvings) as u32;
            let servers = self.rounds.holders((segment % (1 << halvings)) as u32);
            servers.map(|server| self.job.shape.first_seat(server).rank + lane)
        });
        for (place, holder) in ranks[1..].iter_mut().zip(holders) {
            *place = holder..holder + 1;
        }
        ranks
    }

    /// The subtrees of the first or the second half of the servers.
    fn subtrees_of_half(&self, half: usize) -> Subtrees {
        self.subtrees_before(self.rounds.holders(0)[half], self.rounds.last)
    }

    /// The slots in which an owner receives subtrees, or leaves its run for others to read.
    pub(super) fn owner_slot_count(&self) -> u64 {
        let runs = match self.has_owners() {
            true if self.job.reduces() => 2 * u64::from(self.rounds.parts),
            true => self.is_staged().into(),
            false => return 0,
        };
        self.chunk.saturating_mul(runs).div_ceil(self.piece.max(1))
    }

    /// Where the owner of `owned` keeps these `elements` of subtree number `part` of a `half` of the servers.
    fn at_owner(&self, half: usize, part: u8, owned: &Range<u64>, elements: &Range<u64>) -> Region {
        let slots = self.partial_slot(self.slots.owned, elements.end - elements.start);
        let run = half as u64 * u64::from(self.rounds.parts) + u64::from(part);
        Region {
            start: slots.start + run * self.chunk + (elements.start - owned.start),
            ..slots
        }
    }

    /// What goes between a holder and an owner in their round. They may be one rank.
    pub(super) fn owner_route(&self, part: u8, from: Seat, to: Seat) -> Option<Route> {
        let reduces = self.job.reduces();
        let (holder, owner) = if reduces { (from, to) } else { (to, from) };
        let owned = self.owned(owner.rank)?;
        let held = self.held_segment(holder)?;
        let elements = owned.start.max(held.start)..owned.end.min(held.end);
        if elements.is_empty() {
            return None;
        }
        if reduces {
            let half = usize::from(holder.server >= self.rounds.holders(0)[1]);
            let leaves = self.subtrees_of_half(half).nth(part.into())?;
            let piece = self.lane_piece(holder.rank, 0)?;
            let source = self.subtree_at(holder, leaves.start, &piece, &elements)?;
            return Some(Route::new(
                source,
                self.at_owner(half, part, &owned, &elements),
            ));
        }
        let source = if self.is_staged() {
            self.at_owner(0, 0, &owned, &elements)
        } else {
            self.input(owner.rank, 0, &elements)
        };
        Some(Route::new(source, self.result_at(holder, 0, &elements)))
    }

    /// The copy by which `me` puts its run of an all-gather where its holders can reach it.
    pub(super) fn staging_of_owner(&self, me: Seat) -> Option<Route> {
        let owned = self.owned(me.rank)?;
        let source = self.input(me.rank, 0, &owned);
        Some(Route::new(source, self.at_owner(0, 0, &owned, &owned)))
    }

    /// The operand that starts at `leaf`, of the total that `me` adds of what it has `owned`.
    pub(super) fn owner_term(&self, me: Seat, leaf: u64, owned: &Range<u64>) -> Term {
        let half = usize::from(leaf >= self.subtrees_of_half(0).run.end);
        let (part, end) = find_subtree(self.subtrees_of_half(half), leaf);
        let source = self.at_owner(half, part, owned, owned);
        Term {
            end,
            rank: me.rank,
            source,
            slot: source,
            place: 0,
            places: 1,
        }
    }
}
