//! The layout of the scratch: equal slots, each for one piece of a partial sum.

use super::stages::Block;
use super::{Medium, Plan};
use crate::shape::Seat;
use crate::{Access, Buffer, Collective, DType, Form, Region};

/// Where each kind of slot starts. Inboxes come first.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slots {
    /// How many blocks have their inputs in scratch at once.
    inbox_groups: u64,
    /// Narrow inputs, received and not yet widened.
    landing: u64,
    /// A server's subtrees, waiting to be sent.
    outgoing: u64,
    /// The subtrees of every server, for the final tree.
    arrived: u64,
    /// What partners send in the rounds of halving and doubling.
    rounds: u64,
    /// Finished pieces, for others to read.
    relay: u64,
    pub count: u64,
}

impl Slots {
    pub fn new(plan: &Plan<'_>) -> Self {
        if plan.job.collective.is_pairwise() {
            return Self {
                count: plan.pairwise_slot_count(),
                ..Self::default()
            };
        }
        let shape = &plan.job.shape;
        let (servers, devices) = (u64::from(shape.servers()), u64::from(shape.most_devices()));
        let (reduces, staged) = (plan.job.reduces(), plan.is_staged());
        let lowered = plan.medium == Medium::Messages;
        let adds_locally = !plan.passes_through(shape.most_devices());
        let blocks = plan.block_count();

        let inbox_groups = blocks.min(match plan.medium {
            Medium::Messages if !adds_locally => 1,
            Medium::Messages if plan.form == Form::Pipelined => 3,
            _ => 2,
        });
        let inboxes = u64::from(plan.rank_parts)
            * match plan.medium {
                _ if !reduces => 0,
                Medium::Memory(Access::Everything) => 0,
                Medium::Memory(_) if devices == 1 => 0,
                Medium::Memory(_) if plan.form == Form::Small => 1,
                Medium::Memory(_) if plan.runs_in_rounds() => plan.lane_count().into(),
                _ => inbox_groups * devices,
            };
        let keeps_subtrees = reduces && !lowered && !plan.is_fused() && adds_locally;
        let parts = u64::from(plan.server_parts);

        let landing = inboxes;
        let outgoing = landing + if lowered && plan.widens() { inboxes } else { 0 };
        let arrived = outgoing
            + if keeps_subtrees {
                (blocks - 1).min(2) * parts
            } else {
                0
            };
        let senders = if plan.runs_in_rounds() {
            u64::from(keeps_subtrees)
        } else if reduces {
            servers - 1 + u64::from(keeps_subtrees)
        } else {
            0
        };
        let rounds = arrived + senders * parts;
        let relay = rounds
            + if plan.runs_in_rounds() {
                plan.rounds.slot_count()
            } else {
                0
            };
        let relays = match plan.job.collective {
            Collective::Broadcast { .. } if staged => plan.lanes().into(),
            _ if plan.relays_in_scratch() && plan.gathers() && !plan.returns_in_slots() => {
                blocks.min(3)
            }
            _ => 0,
        };
        Self {
            inbox_groups,
            landing,
            outgoing,
            arrived,
            rounds,
            relay,
            count: relay + relays,
        }
    }
}

impl Plan<'_> {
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
    fn partial_slot(&self, index: u64, len: u64) -> Region {
        self.slot(index, self.job.reduction.partial_dtype(), len)
    }

    #[inline]
    fn inbox_index(&self, block: Block, device: u32, part: u8) -> u64 {
        let group = block.index % self.slots.inbox_groups;
        let input = group * u64::from(self.job.shape.most_devices()) + u64::from(device);
        input * u64::from(self.rank_parts) + u64::from(part)
    }

    /// Where a rank leaves its input for `reader`, another device of its server.
    #[inline]
    pub(super) fn staged_input(&self, block: Block, reader: u32, part: u8, len: u64) -> Region {
        let reader = if self.form == Form::Small { 0 } else { reader };
        self.slot(
            self.inbox_index(block, reader, part),
            self.job.input_dtype(),
            len,
        )
    }

    /// Where the input of `sender`, another device of the server, is received.
    pub(super) fn landing(&self, block: Block, sender: u32, part: u8, len: u64) -> Region {
        let first = if self.widens() { self.slots.landing } else { 0 };
        self.slot(
            first + self.inbox_index(block, sender, part),
            self.job.input_dtype(),
            len,
        )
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
}
