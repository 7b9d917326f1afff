//! Sizing the chunks, the pieces and the scratch of a job in one form.

use super::pairing::Rounds;
use super::parameters::Algorithm;
use crate::tree::{Subtrees, most_subtrees_of_equal_runs};
use crate::{Collective, Error, Form, Order};

/// Unless the form was asked for, pieces are not halved below this.
const SMALLEST_HALF_BYTES: u64 = 32 << 10;
/// Up to this many runs of leaves, their subtrees are counted. Beyond that, a bound serves.
const MOST_COUNTED_RUNS: u32 = 64;

impl Algorithm<'_> {
    /// The algorithm in `form`, with its chunks, pieces and scratch sized.
    pub(super) fn in_form(mut self, form: Form) -> Result<Self, Error> {
        self.form = form;
        if self.has_owners() {
            return self
                .in_one_pass()
                .map_or_else(|| self.in_form(Form::Serial), Ok);
        }
        if self.runs_in_rounds() {
            self.slice_for_rounds()?;
        } else {
            self.slice()?;
        }
        Ok(self)
    }

    pub(super) fn count_parts(&mut self) {
        let (shape, leaves) = (self.job.shape, self.job.leaves());
        if !self.job.reduces() || self.job.order == Order::Hccl {
            return;
        }
        let listed = shape.0.is_listed() || leaves.is_listed();
        let most = |runs: u32, longest: u64, equal: bool, exact: &dyn Fn(u32) -> Subtrees| {
            let parts = if runs == 1 {
                1
            } else if equal {
                most_subtrees_of_equal_runs(longest)
            } else if listed || runs <= MOST_COUNTED_RUNS {
                (0..runs)
                    .map(|run| exact(run).count() as u32)
                    .max()
                    .unwrap_or(1)
            } else {
                (2 * longest.ilog2()).max(1)
            };
            parts as u8
        };
        self.rank_parts = most(
            shape.ranks(),
            leaves.largest(),
            leaves.is_equal(),
            &|rank| self.job.input_subtrees(rank),
        );
        let longest = leaves.largest() * u64::from(shape.most_devices());
        let equal = leaves.is_equal() && shape.0.is_equal();
        self.server_parts = most(shape.servers(), longest, equal, &|server| {
            self.server_subtrees(shape.first_seat(server))
        });
    }

    /// The elements in one unit of alignment.
    fn unit(&self) -> u64 {
        (u64::from(self.job.alignment) / self.job.reduction.dtype().size()).max(1)
    }

    fn slice(&mut self) -> Result<(), Error> {
        let job = self.job;
        let unit = self.unit();
        let longest = match (job.counts, job.collective) {
            (Some(counts), _) => counts.largest(),
            (_, Collective::Broadcast { .. }) => job.elements.div_ceil(self.lane_count().into()),
            _ if self.form == Form::Small => job.elements,
            _ => {
                let share = job.elements.div_ceil(job.shape.ranks().into());
                share.next_multiple_of(unit).min(job.elements)
            }
        };
        self.chunk = longest.next_multiple_of(unit);
        let piece = self.longest_piece(self.chunk)?;
        self.use_pieces_of(piece, longest)
    }

    /// Lays out the scratch, and finds how much of a `chunk` one pass can then handle.
    fn longest_piece(&mut self, chunk: u64) -> Result<u64, Error> {
        let job = self.job;
        let unit = self.unit();
        self.slots = self.lay_out_slots();
        let bytes_per_element = self.scratch_per_element();
        let most = job
            .scratch_cap
            .checked_div(bytes_per_element)
            .unwrap_or(u64::MAX);
        if most == 0 && chunk > 0 {
            return Err(Error::ScratchTooSmall {
                cap: job.scratch_cap,
                needed: bytes_per_element,
            });
        }
        let aligned = |most: u64| {
            if most < unit {
                most
            } else {
                most - most % unit
            }
        };
        if job.scratch_cap == u64::MAX && aligned(most) < chunk {
            return Err(job.too_long());
        }
        let cached = (job.piece_cap / job.reduction.dtype().size()).max(1);
        Ok(chunk.min(aligned(most.min(cached))))
    }

    fn scratch_per_element(&self) -> u64 {
        self.slots.count * self.job.reduction.partial_dtype().size()
    }

    /// Counts the scratch and the stages that it takes to get through the `longest` chunk.
    fn use_pieces_of(&mut self, piece: u64, longest: u64) -> Result<(), Error> {
        self.piece = piece;
        self.scratch_bytes = piece * self.scratch_per_element();
        self.stages_per_pass = self.count_stages();
        let passes = longest.div_ceil(self.piece.max(1));
        self.stage_count = passes
            .checked_mul(self.stages_per_pass)
            .ok_or(self.job.too_long())?;
        Ok(())
    }

    /// Sizes the pieces and the scratch, with as many halving rounds as leave segments large enough.
    fn slice_for_rounds(&mut self) -> Result<(), Error> {
        self.rounds = Rounds::new(&self.job, self.server_parts);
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

    /// Sizes a reduce-scatter or an all-gather in rounds, if the caps let one pass handle all of it.
    fn in_one_pass(mut self) -> Option<Self> {
        self.rounds = Rounds::new(&self.job, self.server_parts);
        self.rounds.halvings = self.rounds.last - 1;
        let lane = self.job.elements.div_ceil(self.lane_count().into());
        self.chunk = self.job.counts?.largest().next_multiple_of(self.unit());
        self.piece = lane.next_multiple_of(self.unit() << self.rounds.halvings);
        let piece = self
            .longest_piece(self.piece)
            .ok()
            .filter(|&piece| piece == self.piece)?;
        self.use_pieces_of(piece, lane).ok()?;
        Some(self)
    }

    /// Cuts a lane into nearly equal pieces, which are multiples of `unit` if the scratch allows.
    fn slice_evenly(&mut self, lane: u64, unit: u64) -> Result<(), Error> {
        let longest = self.longest_piece(lane.next_multiple_of(unit))?;
        let unit = if longest < unit { 1 } else { unit };
        let passes = lane.div_ceil((longest - longest % unit).max(1));
        self.use_pieces_of(lane.div_ceil(passes.max(1)).next_multiple_of(unit), lane)
    }
}
