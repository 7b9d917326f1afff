//! The algorithms, each described once. A schedule and its lowering are two readings of a plan.
//!
//! # The direct exchange, on two servers of two
//!
//! Ranks 0 and 1 are on one server and ranks 2 and 3 on the other. Their inputs are `a`, `b`, `c` and
//! `d`, and all must get `(a+b)+(c+d)`. Rank `i` owns quarter `i` of the buffer, its *chunk*; `a2` is
//! chunk 2 of `a`. The first server does this, and the second mirrors it:
//!
//! | Stage | Rank 0 | Rank 1 |
//! |---|---|---|
//! | 0 | gets `b2`, and adds `a2+b2` | gets `a3`, and adds `a3+b3` |
//! | 1 | swaps that with rank 2 for `c0+d0`; gets `b0`, and adds `a0+b0` | the same with rank 3, for chunk 1 |
//! | 2 | adds `(a0+b0)+(c0+d0)`, which finishes chunk 0 | finishes chunk 1 |
//! | 3 | fetches chunk 2 from rank 2; shares chunk 0 with rank 1 | fetches chunk 3; shares chunk 1 |
//! | 4 | shares chunk 2 | shares chunk 3 |
//!
//! # In general
//!
//! A *pass* handles one *piece* of every chunk. A *block* is the chunks of one other server (or, if
//! that has more devices than ours, as many of them as we have devices); a server's own block comes
//! last. For each block, a server spreads its inputs so that one device has all of one chunk, reduces
//! them to its maximal subtrees, and sends those to the chunk's owner, which adds up the total.
//! Gathering runs the same routes backwards, and a reduce gathers along those that lead to its root.
//!
//! That takes a stage for each server. `halving` keeps the steps within a server, and goes between
//! servers in a logarithmic number of rounds. `broadcast` and `pairwise` have routes of their own, and
//! `choice` picks a job's form.

mod broadcast;
mod choice;
mod halving;
mod pairwise;
mod rounds;
mod routes;
mod slots;
mod stages;
mod sums;

use core::ops::Range;

use crate::shape::Seat;
use crate::tree::{Subtrees, most_subtrees_of_equal_runs};
use crate::{Access, Buffer, Collective, Error, Form, Job, Op, Order, Region};

use rounds::Rounds;
pub(crate) use routes::Route;
use slots::Slots;
pub(crate) use stages::Stage;
pub(crate) use sums::{Sum, Term};

/// How a rank gets at the data of another on its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Memory(Access),
    Messages,
}

/// A checked job and the few numbers from which any step follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan<'a> {
    pub job: Job<'a>,
    pub medium: Medium,
    pub form: Form,
    /// Blocks for each other server: one, unless servers differ in size.
    waves: u64,
    /// At least the most inputs of a rank, and the most subtrees of a server.
    rank_parts: u8,
    server_parts: u8,
    /// Elements in the longest chunk, and in one scratch slot.
    chunk: u64,
    piece: u64,
    rounds: Rounds,
    slots: Slots,
    pub scratch_bytes: u64,
    pub stages_per_pass: u64,
    pub stage_count: u64,
}

impl<'a> Plan<'a> {
    pub fn new(job: &Job<'a>, medium: Medium) -> Result<Self, Error> {
        job.check()?;
        let shape = &job.shape;
        let mut plan = Self {
            job: *job,
            medium,
            form: Form::Serial,
            waves: shape.most_devices().div_ceil(shape.fewest_devices()).into(),
            rank_parts: 1,
            server_parts: 1,
            chunk: 0,
            piece: 0,
            rounds: Rounds::default(),
            slots: Slots::default(),
            scratch_bytes: 0,
            stages_per_pass: 0,
            stage_count: 0,
        };
        plan.count_parts();
        plan.in_best_form()
    }

    /// The plan in `form`, with its chunks, pieces and scratch sized.
    fn in_form(mut self, form: Form) -> Result<Self, Error> {
        self.form = form;
        if self.runs_in_rounds() {
            self.slice_for_rounds()?;
        } else {
            self.slice()?;
        }
        Ok(self)
    }

    fn count_parts(&mut self) {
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
            } else if listed || runs <= 64 {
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
        let (job, unit) = (self.job, self.unit());
        let longest = match (job.counts, job.collective) {
            (Some(counts), _) => counts.largest(),
            (_, Collective::Broadcast { .. }) => job.elements.div_ceil(self.lanes().into()),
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
        let (job, unit) = (self.job, self.unit());
        self.slots = Slots::new(self);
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

    fn is_staged(&self) -> bool {
        self.medium == Medium::Memory(Access::ScratchOnly)
    }

    /// Whether one reduction over the server's inputs is already the result. In the small form
    /// it would overwrite inputs that the others still read, unless they read copies.
    fn is_fused(&self) -> bool {
        self.job.shape.servers() == 1
            && self.medium != Medium::Messages
            && (self.form != Form::Small || self.is_staged())
    }

    /// The one rank that gets the result, if the job is a reduce.
    fn only_receiver(&self) -> Option<Seat> {
        match self.job.collective {
            Collective::Reduce { root } => Some(self.job.shape.seat(root)),
            _ => None,
        }
    }

    /// Whether finished pieces wait in scratch: where outputs are out of reach, or absent.
    fn relays_in_scratch(&self) -> bool {
        self.is_staged() || matches!(self.job.collective, Collective::Reduce { .. })
    }

    fn widens(&self) -> bool {
        self.job.input_dtype() != self.job.reduction.partial_dtype()
    }

    /// Whether a server of so many `devices` has nothing to add, and sends its inputs as they are.
    fn passes_through(&self, devices: u32) -> bool {
        devices == 1 && !self.widens() && !self.is_staged() && !self.runs_in_rounds()
    }

    /// What a mean divides by.
    pub fn divisor(&self) -> Option<u64> {
        (self.job.reduction.op() == Op::Mean).then(|| self.job.leaf_count())
    }

    #[inline]
    fn server_subtrees(&self, seat: Seat) -> Subtrees {
        let leaves = self.job.leaves();
        match self.job.order {
            Order::Canonical => {
                let ranks = seat.server_ranks();
                let run = leaves.start(ranks.start)..leaves.start(ranks.end);
                Subtrees {
                    run,
                    total: leaves.total(),
                }
            }
            Order::Hccl => Subtrees {
                run: 0..seat.devices.into(),
                total: seat.devices.into(),
            },
        }
    }

    /// The elements of `owner`'s chunk that `pass` handles, if any.
    #[inline]
    fn piece_of(&self, owner: u32, pass: u64) -> Option<Range<u64>> {
        let elements = self.job.elements;
        let chunk = match &self.job.counts {
            _ if self.runs_in_rounds() => return self.lane_piece(owner, pass),
            Some(counts) => counts.range(owner),
            None if self.form == Form::Small => 0..elements,
            None => {
                let start = self.chunk.saturating_mul(owner.into()).min(elements);
                start..start.saturating_add(self.chunk).min(elements)
            }
        };
        self.piece_in(chunk, pass)
    }

    /// The elements of `chunk` that `pass` handles, if any.
    #[inline]
    fn piece_in(&self, chunk: Range<u64>, pass: u64) -> Option<Range<u64>> {
        let start = chunk.start.saturating_add(pass * self.piece);
        (start < chunk.end).then(|| start..chunk.end.min(start.saturating_add(self.piece)))
    }

    #[inline]
    fn input(&self, rank: u32, part: u8, elements: &Range<u64>) -> Region {
        if self.job.in_place {
            return self.output(rank, elements);
        }
        Region {
            buffer: Buffer::Input(part),
            dtype: self.job.input_dtype(),
            start: elements.start - self.job.brought(rank).start,
            len: elements.end - elements.start,
        }
    }

    #[inline]
    fn output(&self, rank: u32, elements: &Range<u64>) -> Region {
        Region {
            buffer: Buffer::Output,
            dtype: self.job.reduction.dtype(),
            start: elements.start - self.job.output_elements(rank).start,
            len: elements.end - elements.start,
        }
    }
}
