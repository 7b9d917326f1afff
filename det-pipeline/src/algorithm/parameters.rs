//! The few numbers from which every step of a job follows, and the pieces and blocks that they give.

use core::ops::Range;

use super::pairing::Rounds;
use super::work::Block;
use crate::shape::Seat;
use crate::tree::Subtrees;
use crate::{Access, Buffer, Collective, Form, Job, Op, Order, Region};

/// How a rank gets at the data of another on its server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Memory(Access),
    Messages,
}

/// A checked job and the few numbers from which any step follows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Algorithm<'a> {
    pub job: Job<'a>,
    pub medium: Medium,
    pub form: Form,
    /// Blocks for each other server: one, unless servers differ in size.
    pub(super) waves: u64,
    /// At least the most inputs of a rank, and the most subtrees of a server.
    pub(super) rank_parts: u8,
    pub(super) server_parts: u8,
    /// Elements in the longest chunk, and in one scratch slot.
    pub(super) chunk: u64,
    pub(super) piece: u64,
    pub(super) rounds: Rounds,
    pub(super) slots: Slots,
    pub scratch_bytes: u64,
    pub stages_per_pass: u64,
    pub stage_count: u64,
}

/// Where each kind of slot starts. Inboxes come first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slots {
    /// How many blocks have their inputs in scratch at once.
    pub inbox_groups: u64,
    /// Narrow inputs, received and not yet widened.
    pub landing: u64,
    /// A server's subtrees, waiting to be sent.
    pub outgoing: u64,
    /// The subtrees of every server, for the final tree.
    pub arrived: u64,
    /// What partners send in the rounds of halving and doubling.
    pub rounds: u64,
    /// The rank's own run of a reduce-scatter or an all-gather in rounds.
    pub owned: u64,
    /// Finished pieces, for others to read.
    pub relay: u64,
    pub count: u64,
}

impl Algorithm<'_> {
    pub(super) fn is_staged(&self) -> bool {
        self.medium == Medium::Memory(Access::ScratchOnly)
    }

    /// Whether one reduction over the server's inputs is already the result. In the small form
    /// it would overwrite inputs that the others still read, unless they read copies.
    pub(super) fn is_fused(&self) -> bool {
        self.job.shape.servers() == 1
            && self.medium != Medium::Messages
            && (self.form != Form::Small || self.is_staged())
    }

    /// The one rank that gets the result, if the job is a reduce.
    pub(super) fn only_receiver(&self) -> Option<Seat> {
        match self.job.collective {
            Collective::Reduce { root } => Some(self.job.shape.seat(root)),
            _ => None,
        }
    }

    /// Whether finished pieces wait in scratch: where outputs are out of reach, or absent.
    pub(super) fn relays_in_scratch(&self) -> bool {
        self.is_staged() || matches!(self.job.collective, Collective::Reduce { .. })
    }

    pub(super) fn widens(&self) -> bool {
        self.job.input_dtype() != self.job.reduction.partial_dtype()
    }

    /// Whether a server of so many `devices` has nothing to add, and sends its inputs as they are.
    pub(super) fn passes_through(&self, devices: u32) -> bool {
        devices == 1 && !self.widens() && !self.is_staged() && !self.runs_in_rounds()
    }

    /// What a mean divides by.
    pub fn divisor(&self) -> Option<u64> {
        (self.job.reduction.op() == Op::Mean).then(|| self.job.leaf_count())
    }

    #[inline]
    pub(super) fn server_subtrees(&self, seat: Seat) -> Subtrees {
        match self.job.order {
            Order::Canonical => self.job.subtrees_of_ranks(seat.server_ranks()),
            Order::Hccl => Subtrees {
                run: 0..seat.devices.into(),
                total: seat.devices.into(),
            },
        }
    }

    /// The elements of `owner`'s chunk that `pass` handles, if any.
    #[inline]
    pub(super) fn piece_of(&self, owner: u32, pass: u64) -> Option<Range<u64>> {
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
    pub(super) fn piece_in(&self, chunk: Range<u64>, pass: u64) -> Option<Range<u64>> {
        let start = chunk.start.saturating_add(pass * self.piece);
        (start < chunk.end).then(|| start..chunk.end.min(start.saturating_add(self.piece)))
    }

    #[inline]
    pub(super) fn input(&self, rank: u32, part: u8, elements: &Range<u64>) -> Region {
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
    pub(super) fn output(&self, rank: u32, elements: &Range<u64>) -> Region {
        Region {
            buffer: Buffer::Output,
            dtype: self.job.reduction.dtype(),
            start: elements.start - self.job.output_elements(rank).start,
            len: elements.end - elements.start,
        }
    }

    #[inline]
    pub(super) fn runs_in_rounds(&self) -> bool {
        matches!(self.form, Form::Doubling | Form::Halving)
    }

    /// How many devices of each server exchange with other servers, in a broadcast or in rounds.
    pub(super) fn lane_count(&self) -> u32 {
        let shape = &self.job.shape;
        if self.form == Form::Doubling || shape.servers() == 1 {
            1
        } else {
            shape.fewest_devices()
        }
    }

    /// The elements that `rank` reduces in `pass`, if it is a lane. The pieces of a pass are adjacent.
    pub(super) fn lane_piece(&self, rank: u32, pass: u64) -> Option<Range<u64>> {
        let (lanes, lane) = (self.lane_count(), self.job.shape.seat(rank).device());
        let index = pass * u64::from(lanes) + u64::from(lane);
        self.piece_in(0..self.job.elements, index)
            .filter(|_| lane < lanes)
    }

    pub(super) fn block_count(&self) -> u64 {
        match self.form {
            Form::Small | Form::Doubling | Form::Halving => 1,
            _ => u64::from(self.job.shape.servers() - 1) * self.waves + 1,
        }
    }

    pub(super) fn own_block(&self) -> Block {
        Block {
            index: self.block_count() - 1,
            distance: 0,
            wave: 0,
        }
    }

    pub(super) fn remote_block(&self, index: u64) -> Option<Block> {
        (index < self.block_count() - 1).then(|| Block {
            index,
            distance: (1 + index / self.waves) as u32,
            wave: (index % self.waves) as u32,
        })
    }

    pub(super) fn block(&self, index: u64) -> Option<Block> {
        let own = self.own_block();
        if index == own.index {
            Some(own)
        } else {
            self.remote_block(index)
        }
    }

    /// The rank whose chunk `agent` handles for its server in `block`.
    #[inline]
    pub(super) fn owner_for(&self, agent: Seat, block: Block) -> Option<Seat> {
        if block.distance == 0 {
            return Some(agent);
        }
        let shape = &self.job.shape;
        let server = shape.first_seat(shape.ahead(agent.server, block.distance));
        let device = u64::from(block.wave) * u64::from(agent.devices) + u64::from(agent.device());
        (device < server.devices.into()).then(|| server.beside(device as u32))
    }

    /// The rank that handles `owner`'s chunk in `block`: the inverse of `owner_for`.
    pub(super) fn agent_for(&self, owner: Seat, block: Block) -> Option<Seat> {
        let shape = &self.job.shape;
        let server = shape.first_seat(shape.ahead(owner.server, shape.servers() - block.distance));
        let wave = owner.device() / server.devices;
        (wave == block.wave).then(|| server.beside(owner.device() % server.devices))
    }

    /// Whether the final reduction itself writes to the whole server.
    pub(super) fn total_is_shared(&self) -> bool {
        self.medium == Medium::Memory(Access::Everything)
            && self.gathers_a_sum_everywhere()
            && !self.runs_in_rounds()
    }

    /// Whether the reduction overwrites each staged input with the result. A cache line then only
    /// moves from core to core and back, and is never shared and invalidated, which halves the time.
    pub fn returns_in_slots(&self) -> bool {
        let same_type = self.job.input_dtype() == self.job.reduction.dtype();
        self.is_staged() && self.is_fused() && self.gathers_a_sum_everywhere() && same_type
    }

    fn gathers_a_sum_everywhere(&self) -> bool {
        self.job.collective == Collective::AllReduce && self.gathers()
    }

    pub(super) fn gathers(&self) -> bool {
        match self.job.collective {
            Collective::AllReduce => self.form != Form::Small,
            Collective::AllGather | Collective::Reduce { .. } => true,
            _ => false,
        }
    }
}
