//! All-reduce in a number of rounds that grows with the logarithm of the number of servers.
//!
//! The first devices of each server are its *lanes*, and each reduces one piece of the server's
//! inputs. Equal lanes of different servers then pair up, at distances 1, 2, 4 and so on. After each
//! round a lane knows the maximal subtrees of a run of servers that is twice as long, so the last
//! round completes the canonical tree.
//!
//! In a *halving* round the two partners split what they work on, and each sends the other's half.
//! In a *doubling* round they swap all of it, and both add. Halving rounds come first. They are
//! undone in the reverse order at the end, which gathers the result.
//!
//! `pairing` says who pairs with whom. A sum stays where its first operand arrived, so nothing is copied
//! between rounds.

use core::ops::Range;

use super::parameters::{Algorithm, Medium};
use super::work::{Route, Term, Work};
use crate::shape::Seat;
use crate::tree::{Subtrees, find_subtree};
use crate::{Access, Region};

impl Algorithm<'_> {
    /// Whether a rank stages only the half of its input that it sends, and adds the other where it lies. That takes
    /// servers of one rank and one leaf, and a first round that halves and adds on all of them.
    pub(super) fn stages_half_its_input(&self) -> bool {
        let shape = &self.job.shape;
        let has_lone_leaves = shape.most_devices() == 1 && self.job.leaves.is_none();
        let all_halve = shape.servers().is_power_of_two() && self.rounds.halvings > 0;
        self.is_staged() && self.job.reduces() && !self.widens() && has_lone_leaves && all_halve
    }

    /// Whether all that such a rank receives fits its one slot: first the half that it left empty, and then the half
    /// that it has sent.
    pub(super) fn arrives_in_own_slot(&self) -> bool {
        self.stages_half_its_input() && self.rounds.slot_count() == 1
    }

    /// The copy that stages that half.
    pub(super) fn staging_of_half(&self, me: Seat, pass: u64) -> Option<Route> {
        let piece = self.lane_piece(me.rank, pass)?;
        let elements = self.segment(self.rounds.partner(me.server, 1)?, 1, &piece)?;
        let target = self.subtree_at(me, me.rank.into(), &piece, &elements)?;
        Some(Route::new(self.input(me.rank, 0, &elements), target))
    }

    fn adds_within_servers(&self) -> bool {
        self.job.reduces() && !self.stages_half_its_input()
    }

    /// The stages before the first round.
    fn stages_before_rounds(&self) -> u64 {
        u64::from(self.adds_within_servers()) + u64::from(self.is_staged())
    }

    /// The stages of a round that moves subtrees. Where steps cannot wait for each other, it adds in one of its own.
    fn stages_per_round(&self) -> u64 {
        1 + u64::from(self.medium != Medium::Messages)
    }

    /// The stages in which partners swap subtrees, and add them.
    fn stages_of_subtrees(&self) -> u64 {
        let rounds = self.rounds.counts().0 - u64::from(self.has_owners());
        u64::from(self.job.reduces()) * self.stages_per_round() * rounds
    }

    /// The stages in which owners take the place of the last round's partners.
    fn stages_of_owners(&self) -> u64 {
        u64::from(self.has_owners()) * (1 + u64::from(self.job.reduces()))
    }

    pub(super) fn count_stages_of_rounds(&self) -> u64 {
        let shares = self.is_staged() || self.job.shape.most_devices() > 1;
        let gathering = self.rounds.counts().1 + u64::from(shares);
        self.stages_before_rounds()
            + self.stages_of_subtrees()
            + self.stages_of_owners()
            + u64::from(self.gathers()) * gathering
    }

    /// The work of `step`, counted within the pass.
    pub(super) fn work_in_rounds(&self, step: u64) -> Work {
        let own = Some(self.own_block());
        let Some(step) = step.checked_sub(self.stages_before_rounds()) else {
            if !self.adds_within_servers() {
                return Work::FillScratch;
            }
            return Work::Reduce {
                spread: own
                    .filter(|_| step == 0 && self.medium != Medium::Memory(Access::Everything)),
                prepare: own.filter(|_| step + 1 == self.stages_before_rounds()),
                exchange: None,
            };
        };
        let Some(step) = step.checked_sub(self.stages_of_subtrees()) else {
            let each = self.stages_per_round();
            return Work::Subtrees {
                round: self.rounds.first() + (step / each) as u8,
                swaps: step.is_multiple_of(each),
                adds: (step + 1).is_multiple_of(each),
            };
        };
        match step.checked_sub(self.stages_of_owners()) {
            None if step == 0 => Work::Owners,
            None => Work::Total,
            Some(step) if step < self.rounds.counts().1 => Work::Results {
                round: self.rounds.halvings - step as u8,
            },
            Some(_) => Work::Gather {
                fetch: None,
                share: own,
            },
        }
    }

    /// The rank that `me` swaps with in `round`.
    pub(super) fn partner(&self, round: u8, me: Seat) -> Option<Seat> {
        let server = self.rounds.partner(me.server, round)?;
        (me.device() < self.lane_count())
            .then(|| self.job.shape.first_seat(server).beside(me.device()))
    }

    pub(super) fn subtrees_before(&self, server: u32, round: u8) -> Subtrees {
        self.job
            .subtrees_of_servers(self.rounds.known_before(server, round))
    }

    /// The elements of `piece` that `server` works on once `round` has run, if any.
    pub(super) fn segment(&self, server: u32, round: u8, piece: &Range<u64>) -> Option<Range<u64>> {
        let segment = self.rounds.segment(server, round, self.piece);
        let elements = piece.start + segment.start..piece.end.min(piece.start + segment.end);
        (!elements.is_empty()).then_some(elements)
    }

    /// Where `me` receives subtree number `part` in `round`.
    fn arrival(
        &self,
        me: Seat,
        round: u8,
        part: u8,
        piece: &Range<u64>,
        elements: &Range<u64>,
    ) -> Region {
        let rounds = self.rounds;
        let segment = rounds.segment(me.server, round, self.piece);
        let earlier = rounds.subtree_segments(round) * (self.piece >> rounds.halvings);
        let offset = earlier + u64::from(part) * (segment.end - segment.start);
        let (slots, offset) = if self.arrives_in_own_slot() {
            let kept = rounds.segment(me.server, 1, self.piece).start;
            (
                self.arrived(me, me.server, 0, 0),
                (kept + offset) % self.piece,
            )
        } else {
            (self.arrivals_in_rounds(), offset)
        };
        Region {
            start: slots.start + offset + (elements.start - piece.start - segment.start),
            len: elements.end - elements.start,
            ..slots
        }
    }

    /// Where `me` has these `elements` of the subtree that starts at `leaf`: where that leaf arrived.
    pub(super) fn subtree_at(
        &self,
        me: Seat,
        leaf: u64,
        piece: &Range<u64>,
        elements: &Range<u64>,
    ) -> Option<Region> {
        let part_of = |subtrees: Subtrees| {
            let has_leaf = subtrees.run.contains(&leaf);
            has_leaf.then(|| find_subtree(subtrees, leaf).0)
        };
        if let Some(part) = part_of(self.subtrees_before(me.server, 0)) {
            let whole = self.prepared(me, self.own_block(), part, piece)?;
            return Some(within(whole, piece, elements));
        }
        (0..=self.rounds.last).find_map(|round| {
            let part =
                part_of(self.subtrees_before(self.rounds.partner(me.server, round)?, round))?;
            Some(self.arrival(me, round, part, piece, elements))
        })
    }

    /// Where `me` has these `elements` of the result.
    pub(super) fn result_at(&self, me: Seat, pass: u64, elements: &Range<u64>) -> Region {
        let piece = self
            .lane_piece(me.rank, pass)
            .expect("a lane with elements");
        let whole = self.finished(me, self.own_block(), &piece);
        within(whole, &piece, elements)
    }

    /// The subtree number `part` that goes from a rank to its partner in `round`.
    pub(super) fn subtree_route(
        &self,
        pass: u64,
        round: u8,
        part: u8,
        from: Seat,
        to: Seat,
    ) -> Option<Route> {
        if self.rounds.is_folded_away(to.server) {
            return None;
        }
        let piece = self.lane_piece(from.rank, pass)?;
        let leaves = self.subtrees_before(from.server, round).nth(part.into())?;
        let elements = self.segment(to.server, round, &piece)?;
        let source = self.subtree_at(from, leaves.start, &piece, &elements)?;
        let target = self.arrival(to, round, part, &piece, &elements);
        Some(Route { source, target })
    }

    /// The part of the result that goes from a rank to its partner, when `round` is undone.
    pub(super) fn result_route(&self, pass: u64, round: u8, from: Seat, to: Seat) -> Option<Route> {
        if self.rounds.is_folded_away(from.server) {
            return None;
        }
        let elements = self.segment(from.server, round, &self.lane_piece(from.rank, pass)?)?;
        let [source, target] = [from, to].map(|end| self.result_at(end, pass, &elements));
        Some(Route { source, target })
    }

    /// The one subtree that `round` may let `me` add up, as its leaves and its elements.
    /// Two runs of leaves merge only where they meet, so their other subtrees stay.
    pub(super) fn merged_subtree(
        &self,
        me: Seat,
        round: u8,
        pass: u64,
    ) -> Option<(Range<u64>, Range<u64>)> {
        let partner = self
            .rounds
            .partner(me.server, round)
            .filter(|_| !self.rounds.is_folded_away(me.server))?;
        let elements = self.segment(me.server, round, &self.lane_piece(me.rank, pass)?)?;
        let seam = self
            .subtrees_before(me.server.max(partner), round)
            .run
            .start;
        let is_total = round == self.rounds.last;
        let leaves = self
            .subtrees_before(me.server, round + 1)
            .find(|leaves| is_total || leaves.start < seam && seam < leaves.end)?;
        Some((leaves, elements))
    }

    /// The operand of `round`'s sum that starts at `leaf`.
    pub(super) fn merged_term(
        &self,
        me: Seat,
        round: u8,
        pass: u64,
        leaf: u64,
        elements: &Range<u64>,
    ) -> Term {
        let partner = self
            .rounds
            .partner(me.server, round)
            .expect("a round with a sum");
        let both = [me.server.min(partner), me.server.max(partner)]
            .map(|server| self.subtrees_before(server, round));
        let slot = self
            .lane_piece(me.rank, pass)
            .and_then(|piece| self.subtree_at(me, leaf, &piece, elements));
        let slot = slot.expect("a leaf of one of the partners");
        let is_input = round == 1 && leaf == me.rank.into() && self.stages_half_its_input();
        let source = if is_input {
            self.input(me.rank, 0, elements)
        } else {
            slot
        };
        Term {
            end: find_subtree(both.into_iter().flatten(), leaf).1,
            rank: me.rank,
            source,
            slot,
            place: 0,
            places: 1,
        }
    }
}

/// The part of `region`, which holds `piece`, that holds `elements`.
fn within(region: Region, piece: &Range<u64>, elements: &Range<u64>) -> Region {
    Region {
        start: region.start + (elements.start - piece.start),
        len: elements.end - elements.start,
        ..region
    }
}
