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
//! `rounds` says who pairs with whom. A sum stays where its first operand arrived, so nothing is copied
//! between rounds.

use core::ops::Range;

use super::rounds::Rounds;
use super::sums::{Term, find_subtree};
use super::{Medium, Plan, Route, Stage};
use crate::shape::Seat;
use crate::tree::Subtrees;
use crate::{Access, Error, Form, Order, Region};

/// Unless the form was asked for, pieces are not halved below this.
const SMALLEST_HALF_BYTES: u64 = 32 << 10;

/// What a stage does between servers, in the round of that number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Swap {
    /// Partners send each other their subtrees.
    Subtrees(u8),
    /// Partners send each other what they have of the result.
    Results(u8),
}

impl Plan<'_> {
    #[inline]
    pub(super) fn runs_in_rounds(&self) -> bool {
        matches!(self.form, Form::Doubling | Form::Halving)
    }

    /// How many devices of each server exchange with other servers.
    pub(super) fn lane_count(&self) -> u32 {
        match self.form {
            Form::Doubling => 1,
            _ => self.job.shape.fewest_devices(),
        }
    }

    /// Sizes the pieces and the scratch, with as many halving rounds as leave segments large enough.
    pub(super) fn slice_for_rounds(&mut self) -> Result<(), Error> {
        self.rounds = Rounds::new(self);
        let lane = self.job.elements.div_ceil(self.lane_count().into());
        let smallest = match self.job.form {
            Some(_) => self.unit(),
            None => self
                .unit()
                .max(SMALLEST_HALF_BYTES / self.job.reduction.partial_dtype().size()),
        };
        let most_halvings = if self.form == Form::Halving {
            self.rounds.last
        } else {
            0
        };
        for halvings in (1..=most_halvings).rev() {
            self.rounds.halvings = halvings;
            let fits = |piece: u64| piece >> halvings >= smallest;
            if fits(lane) && self.longest_piece(lane).is_ok_and(fits) {
                return self.slice_evenly(lane, self.unit() << halvings);
            }
        }
        self.rounds.halvings = 0;
        self.slice_evenly(lane, self.unit())
    }

    /// Cuts a lane into nearly equal pieces, which are multiples of `unit` if the scratch allows.
    fn slice_evenly(&mut self, lane: u64, unit: u64) -> Result<(), Error> {
        let longest = self.longest_piece(lane.next_multiple_of(unit))?;
        let unit = if longest < unit { 1 } else { unit };
        let passes = lane.div_ceil((longest - longest % unit).max(1));
        self.use_pieces_of(lane.div_ceil(passes.max(1)).next_multiple_of(unit), lane)
    }

    /// The elements that `rank` reduces in `pass`, if it is a lane. The pieces of a pass are adjacent.
    pub(super) fn lane_piece(&self, rank: u32, pass: u64) -> Option<Range<u64>> {
        let (lanes, lane) = (self.lane_count(), self.job.shape.seat(rank).device());
        let index = pass * u64::from(lanes) + u64::from(lane);
        self.piece_in(0..self.job.elements, index)
            .filter(|_| lane < lanes)
    }

    /// The stages before the first round, and those of a round that moves subtrees. Where steps
    /// cannot wait for each other, a round adds in a stage of its own.
    fn round_stages(&self) -> (u64, u64) {
        (
            1 + u64::from(self.is_staged()),
            1 + u64::from(self.medium != Medium::Messages),
        )
    }

    pub(super) fn count_stages_of_rounds(&self) -> u64 {
        let ((before, each), (reducing, gathering)) = (self.round_stages(), self.rounds.counts());
        let shares = self.is_staged() || self.job.shape.most_devices() > 1;
        before + each * reducing + gathering + u64::from(shares)
    }

    /// Fills in the tasks of `step`, counted within the pass.
    pub(super) fn stage_of_rounds(&self, step: u64, stage: &mut Stage) {
        let ((before, each), (reducing, gathering)) = (self.round_stages(), self.rounds.counts());
        let own = Some(self.own_block());
        if step < before {
            stage.spread =
                own.filter(|_| step == 0 && self.medium != Medium::Memory(Access::Everything));
            stage.prepare = own.filter(|_| step + 1 == before);
        } else if let Some(step) = (step - before).checked_sub(each * reducing) {
            stage.swap =
                (step < gathering).then(|| Swap::Results(self.rounds.halvings - step as u8));
            stage.share = own.filter(|_| step == gathering);
        } else {
            let (round, turn) = (
                self.rounds.first() + ((step - before) / each) as u8,
                (step - before) % each,
            );
            stage.swap = (turn == 0).then_some(Swap::Subtrees(round));
            stage.merge = (turn + 1 == each).then_some(round);
        }
    }

    /// The rank that `me` swaps with.
    pub(super) fn swap_partner(&self, swap: Swap, me: Seat) -> Option<Seat> {
        let (Swap::Subtrees(round) | Swap::Results(round)) = swap;
        let server = self.rounds.partner(me.server, round)?;
        (me.device() < self.lane_count())
            .then(|| self.job.shape.first_seat(server).beside(me.device()))
    }

    /// The maximal subtrees of a run of servers. In HCCL's order, a server is one leaf of the upper tree.
    pub(super) fn subtrees_of_servers(&self, servers: Range<u32>) -> Subtrees {
        let (shape, leaves) = (&self.job.shape, self.job.leaves());
        match self.job.order {
            Order::Canonical => Subtrees {
                run: leaves.start(shape.ranks_of(servers.start).start)
                    ..leaves.start(shape.ranks_of(servers.end - 1).end),
                total: leaves.total(),
            },
            Order::Hccl => Subtrees {
                run: servers.start.into()..servers.end.into(),
                total: shape.servers().into(),
            },
        }
    }

    fn subtrees_before(&self, server: u32, round: u8) -> Subtrees {
        self.subtrees_of_servers(self.rounds.known_before(server, round))
    }

    /// The elements of `piece` that `server` works on once `round` has run, if any.
    fn segment(&self, server: u32, round: u8, piece: &Range<u64>) -> Option<Range<u64>> {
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
        let earlier = rounds.arrived_before(round)
            * u64::from(rounds.parts)
            * (self.piece >> rounds.halvings);
        let offset = earlier + u64::from(part) * (segment.end - segment.start);
        let slots = self.arrivals_in_rounds();
        Region {
            start: slots.start + offset + (elements.start - piece.start - segment.start),
            len: elements.end - elements.start,
            ..slots
        }
    }

    /// Where `me` has these `elements` of the subtree that starts at `leaf`: where that leaf arrived.
    fn subtree_at(
        &self,
        me: Seat,
        leaf: u64,
        piece: &Range<u64>,
        elements: &Range<u64>,
    ) -> Option<Region> {
        let part_of = |subtrees: Subtrees| {
            subtrees
                .run
                .contains(&leaf)
                .then(|| find_subtree(subtrees, leaf).0)
        };
        if let Some(part) = part_of(self.subtrees_before(me.server, 0)) {
            return Some(within(
                self.prepared(me, self.own_block(), part, piece)?,
                piece,
                elements,
            ));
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
        within(
            self.finished(me, self.own_block(), &piece),
            &piece,
            elements,
        )
    }

    /// What goes from a rank to its partner as message number `part`.
    pub(super) fn swap_route(
        &self,
        pass: u64,
        swap: Swap,
        part: u8,
        from: Seat,
        to: Seat,
    ) -> Option<Route> {
        let piece = self
            .lane_piece(from.rank, pass)
            .filter(|_| self.swap_partner(swap, from) == Some(to))?;
        match swap {
            Swap::Subtrees(_) if self.rounds.is_folded_away(to.server) => None,
            Swap::Results(_) if self.rounds.is_folded_away(from.server) => None,
            Swap::Subtrees(round) => {
                let leaves = self.subtrees_before(from.server, round).nth(part.into())?;
                let elements = self.segment(to.server, round, &piece)?;
                Some(Route {
                    source: self.subtree_at(from, leaves.start, &piece, &elements)?,
                    target: self.arrival(to, round, part, &piece, &elements),
                })
            }
            Swap::Results(round) => {
                let elements = self.segment(from.server, round, &piece)?;
                Some(Route {
                    source: self.result_at(from, pass, &elements),
                    target: self.result_at(to, pass, &elements),
                })
            }
        }
    }

    /// The one subtree that `round` may let `me` add up, with its elements and whether it is the
    /// whole tree. Two runs of leaves merge only where they meet, so their other subtrees stay.
    pub(super) fn merged_subtree(
        &self,
        me: Seat,
        round: u8,
        pass: u64,
    ) -> Option<(Range<u64>, Range<u64>, bool)> {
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
        Some((leaves, elements, is_total))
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
        let source = self
            .lane_piece(me.rank, pass)
            .and_then(|piece| self.subtree_at(me, leaf, &piece, elements));
        let source = source.expect("a leaf of one of the partners");
        Term {
            end: find_subtree(both.into_iter().flatten(), leaf).1,
            rank: me.rank,
            source,
            slot: source,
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
