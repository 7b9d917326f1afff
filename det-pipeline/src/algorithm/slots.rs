//! The layout of the scratch: equal slots, each for one piece of a partial sum.

use core::ops::Range;

use super::parameters::{Algorithm, Medium, Slots};
use super::work::{Block, Phase};
use crate::shape::Seat;
use crate::{Access, Buffer, Collective, DType, Form, Region};

impl Algorithm<'_> {
    pub(super) fn lay_out_slots(&self) -> Slots {
        if self.job.collective.is_pairwise() {
            return Slots {
                count: self.pairwise_slot_count(),
                ..Slots::default()
            };
        }
        let shape = &self.job.shape;
        let (servers, devices) = (u64::from(shape.servers()), u64::from(shape.most_devices()));
        let reduces = self.job.reduces();
        let lowered = self.medium == Medium::Messages;
        let adds_locally = !self.passes_through(shape.most_devices());
        let blocks = self.block_count();

        let inbox_groups = blocks.min(match self.medium {
            Medium::Messages if !adds_locally => 1,
            Medium::Messages if self.form == Form::Pipelined => 3,
            _ => 2,
        });
        let inboxes = u64::from(self.rank_parts)
            * match self.medium {
                _ if !reduces => 0,
                Medium::Memory(Access::Everything) => 0,
                Medium::Memory(_) if devices == 1 => 0,
                Medium::Memory(_) if self.form == Form::Small => 1,
                Medium::Memory(_) if self.runs_in_rounds() => self.lane_count().into(),
                _ => inbox_groups * devices,
            };
        let keeps_subtrees = reduces && !lowered && !self.is_fused() && adds_locally;
        let parts = u64::from(self.server_parts);

        let other_senders = if reduces && !self.runs_in_rounds() {
            servers - 1
        } else {
            0
        };
        let landings = if lowered && self.widens() { inboxes } else { 0 };
        let outgoing_blocks = if keeps_subtrees {
            (blocks - 1).min(2)
        } else {
            0
        };
        // After the rounds, the result may take the place of the server's first subtree, which stays in the caches.
        let reduction = self.job.reduction;
        let relays_in_subtree = keeps_subtrees
            && self.runs_in_rounds()
            && reduction.dtype() == reduction.partial_dtype();
        let relays = match self.job.collective {
            _ if relays_in_subtree => 0,
            Collective::Broadcast { .. } if self.is_staged() => self.lane_count().into(),
            _ if self.relays_in_scratch() && self.gathers() && !self.returns_in_slots() => {
                blocks.min(3)
            }
            _ => 0,
        };
        let mut count = inboxes;
        let mut reserve = |slots: u64| {
            count += slots;
            count - slots
        };
        let landing = reserve(landings);
        let outgoing = reserve(outgoing_blocks * parts);
        let arrived = reserve((other_senders + u64::from(keeps_subtrees)) * parts);
        Slots {
            inbox_groups,
            landing,
            outgoing,
            arrived,
            // There are no rounds in the other forms, and so no slots for them.
            rounds: reserve(if reduces && !self.arrives_in_own_slot() {
                self.rounds.slot_count()
            } else {
                0
            }),
            owned: reserve(self.owner_slot_count()),
            relay: if relays_in_subtree {
                arrived
            } else {
                reserve(relays)
            },
            count,
        }
    }

    #[inline]
    pub(super) fn slot(&self, index: u64, dtype: DType, len: u64) -> Region {
        let narrow = dtype != self.job.reduction.partial_dtype();
        Region {
            buffer: Buffer::Scratch,
            dtype,
            start: (index * self.piece) << u8::from(narrow),
            len,
        }
    }

    #[inline]
    pub(super) fn partial_slot(&self, index: u64, len: u64) -> Region {
        self.slot(index, self.job.reduction.partial_dtype(), len)
    }

    #[inline]
    fn inbox_index(&self, block: Block, device: u32, part: u8) -> u64 {
        let group = block.index % self.slots.inbox_groups;
        let input = group * u64::from(self.job.shape.most_devices()) + u64::from(device);
        input * u64::from(self.rank_parts) + u64::from(part)
    }

    /// Where the device `holder` leaves its input for `reader`, another device of its server.
    #[inline]
    pub(super) fn staged_input(
        &self,
        block: Block,
        holder: u32,
        reader: u32,
        part: u8,
        len: u64,
    ) -> Region {
        let place = match self.form {
            Form::Small => 0,
            // A reader writes its result to one place in every holder's scratch.
            _ if self.returns_in_slots() => reader,
            _ => place_among_others(holder, reader),
        };
        let index = self.inbox_index(block, place, part);
        self.slot(index, self.job.input_dtype(), len)
    }

    /// Where the input of `sender`, another device of the server, is received.
    pub(super) fn landing(&self, block: Block, sender: u32, part: u8, len: u64) -> Region {
        let first = if self.widens() { self.slots.landing } else { 0 };
        let index = first + self.inbox_index(block, sender, part);
        self.slot(index, self.job.input_dtype(), len)
    }

    /// Where a lowered tree adds to the input of `device`.
    pub(super) fn inbox(&self, block: Block, device: u32, part: u8, len: u64) -> Region {
        self.partial_slot(self.inbox_index(block, device, part), len)
    }

    pub(super) fn outgoing(&self, block: Block, part: u8, len: u64) -> Region {
        let index = block.index % 2 * u64::from(self.server_parts) + u64::from(part);
        self.partial_slot(self.slots.outgoing + index, len)
    }

    /// Where `owner` keeps a subtree of `server`. Its own server's come last, as they may be absent.
    pub(super) fn arrived(&self, owner: Seat, server: u32, part: u8, len: u64) -> Region {
        let shape = &self.job.shape;
        let place = if self.runs_in_rounds() {
            0
        } else {
            shape.servers() - 1 - shape.distance(owner.server, server)
        };
        let index = u64::from(place) * u64::from(self.server_parts) + u64::from(part);
        self.partial_slot(self.slots.arrived + index, len)
    }

    /// Where the space starts that the rounds of halving and doubling divide among themselves.
    pub(super) fn arrivals_in_rounds(&self) -> Region {
        self.partial_slot(self.slots.rounds, 0)
    }

    /// Where a rank keeps the finished piece that it handles in `block`.
    #[inline]
    pub(super) fn relay(&self, block: Block, len: u64) -> Region {
        let index = if block.distance == 0 {
            0
        } else {
            1 + block.index % 2
        };
        self.slot(self.slots.relay + index, self.job.reduction.dtype(), len)
    }

    pub(super) fn phases(&self) -> &'static [Phase] {
        match (self.is_staged(), self.job.shape.servers()) {
            (false, _) => &[Phase::Move],
            (true, 1) => &[Phase::Pack, Phase::Move],
            (true, _) => &[Phase::Pack, Phase::Move, Phase::Unpack],
        }
    }

    /// The most ranks that one rank sends to.
    fn fan_out(&self) -> u64 {
        match self.job.collective {
            Collective::Gather { .. } => 1,
            _ => self.job.shape.ranks().into(),
        }
    }

    /// The most ranks that one rank receives from.
    fn fan_in(&self) -> u64 {
        match self.job.collective {
            Collective::Scatter { .. } => 1,
            _ => self.job.shape.ranks().into(),
        }
    }

    /// Packed pieces take the first slots of the scratch, and landed ones the rest.
    fn pairwise_slot_count(&self) -> u64 {
        let slots_of = |phase: &Phase| match phase {
            Phase::Pack => self.fan_out(),
            Phase::Move => 0,
            Phase::Unpack => self.fan_in(),
        };
        self.phases().iter().map(slots_of).sum()
    }

    pub(super) fn packed(&self, from: u32, to: u32, piece: Region) -> Region {
        let index = u64::from(place_among_others(from, to)) % self.fan_out();
        self.slot(index, piece.dtype, piece.len)
    }

    pub(super) fn landed(&self, from: u32, piece: Region) -> Region {
        let index = self.fan_out() + u64::from(from) % self.fan_in();
        self.slot(index, piece.dtype, piece.len)
    }

    /// Where others find the finished piece that `agent` handles in `block`.
    #[inline]
    pub(super) fn finished(&self, agent: Seat, block: Block, piece: &Range<u64>) -> Region {
        if self.relays_in_scratch() {
            self.relay(block, piece.end - piece.start)
        } else if block.distance == 0
            && self.job.collective == Collective::AllGather
            && !self.runs_in_rounds()
        {
            self.input(agent.rank, 0, piece)
        } else {
            self.output(agent.rank, piece)
        }
    }
}

/// Numbers the ranks that are not `own`. Two ranks so use the same slot for each other, and can swap their scratch.
#[inline]
fn place_among_others(own: u32, other: u32) -> u32 {
    other - u32::from(other > own)
}
