//! What happens when, and between which servers.

use super::halving::Swap;
use super::pairwise::Phase;
use super::{Medium, Plan};
use crate::shape::Seat;
use crate::{Access, Collective, Form};

/// One round of the pairwise exchange, as every server sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Block {
    /// Its place in the pass, which picks the scratch slots.
    pub index: u64,
    /// How many servers ahead its chunks belong; 0 for the server's own.
    pub distance: u32,
    /// Which group of that server's chunks.
    pub wave: u32,
}

/// The tasks of one stage. The letters are those of HCCL's pipeline.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stage {
    pub pass: u64,
    /// A: inputs go to the device that reduces them, or to where it can read them.
    pub spread: Option<Block>,
    /// R: the tree within the server.
    pub prepare: Option<Block>,
    /// X: partial sums go to their owners.
    pub exchange: Option<Block>,
    /// X of the small form, with all servers at once.
    pub exchange_all: bool,
    /// F: the tree over servers.
    pub total: bool,
    /// Data that is only moved goes to scratch, where others can read it.
    pub seed: bool,
    /// G: finished chunks come from their owners on another server.
    pub fetch: Option<Block>,
    /// G: finished chunks go to everyone on the server.
    pub share: Option<Block>,
    /// G of one server that shares only scratch: results come out of the slots that the inputs went into.
    pub collect: bool,
    /// The messages of a round of halving or doubling.
    pub swap: Option<Swap>,
    /// The round whose subtrees are added.
    pub merge: Option<u8>,
    /// A step of a broadcast.
    pub hop: Option<u32>,
    /// A step of an all-to-all, a gather or a scatter.
    pub phase: Option<Phase>,
}

impl Plan<'_> {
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

    fn remote_block(&self, index: u64) -> Option<Block> {
        (index < self.block_count() - 1).then(|| Block {
            index,
            distance: (1 + index / self.waves) as u32,
            wave: (index % self.waves) as u32,
        })
    }

    fn block(&self, index: u64) -> Option<Block> {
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
        let (wave, device) = (
            owner.device() / server.devices,
            owner.device() % server.devices,
        );
        (wave == block.wave).then(|| server.beside(device))
    }

    /// Stages from a block's all-to-all to its tree.
    fn lag(&self) -> u64 {
        let overlaps = self.medium == Medium::Messages && self.form == Form::Pipelined;
        u64::from(self.is_staged() || overlaps)
    }

    fn exchanges_all(&self) -> bool {
        self.form == Form::Small && self.job.shape.servers() > 1
    }

    /// Stages before the gathering starts.
    fn stages_before_gather(&self) -> u64 {
        if !self.job.reduces() {
            self.is_staged().into()
        } else if self.is_fused() {
            self.lag() + 1
        } else {
            self.lag() + self.block_count() + u64::from(self.exchanges_all()) + 1
        }
    }

    /// Whether the final reduction itself writes to the whole server.
    pub(super) fn total_is_shared(&self) -> bool {
        self.medium == Medium::Memory(Access::Everything)
            && self.all_gather_a_sum()
            && !self.runs_in_rounds()
    }

    /// Whether the reduction overwrites each staged input with the result. A cache line then only
    /// moves from core to core and back, and is never shared and invalidated, which halves the time.
    pub fn returns_in_slots(&self) -> bool {
        let same_type = self.job.input_dtype() == self.job.reduction.dtype();
        self.is_staged() && self.is_fused() && self.all_gather_a_sum() && same_type
    }

    fn all_gather_a_sum(&self) -> bool {
        self.job.collective == Collective::AllReduce && self.gathers()
    }

    pub(super) fn gathers(&self) -> bool {
        match self.job.collective {
            Collective::AllReduce => self.form != Form::Small,
            Collective::AllGather | Collective::Reduce { .. } => true,
            Collective::ReduceScatter
            | Collective::Broadcast { .. }
            | Collective::Gather { .. }
            | Collective::Scatter { .. }
            | Collective::AllToAll
            | Collective::AllToAllV => false,
        }
    }

    pub(super) fn count_stages(&self) -> u64 {
        if self.job.collective.is_pairwise() {
            return self.phases().len() as u64;
        }
        if self.runs_in_rounds() {
            return self.count_stages_of_rounds();
        }
        let after = if let Collective::Broadcast { .. } = self.job.collective {
            self.hop_count().into()
        } else if !self.gathers() || (self.total_is_shared() && self.is_fused()) {
            0
        } else {
            self.block_count()
        };
        self.stages_before_gather() + after
    }

    /// The tasks of stage `index`; none past the last stage.
    #[inline]
    pub fn stage(&self, index: u64) -> Stage {
        let mut stage = Stage::default();
        if index >= self.stage_count {
            return stage;
        }
        stage.pass = index / self.stages_per_pass;
        let step = index % self.stages_per_pass;
        let before_gather = self.stages_before_gather();
        if self.job.collective.is_pairwise() {
            stage.phase = Some(self.phases()[step as usize]);
        } else if self.runs_in_rounds() {
            self.stage_of_rounds(step, &mut stage);
        } else if let Some(step) = step.checked_sub(before_gather) {
            if self.returns_in_slots() {
                stage.collect = true;
            } else if self.gathers() {
                stage.fetch = self.remote_block(step);
                stage.share = match step.checked_sub(1) {
                    Some(fetched) => self.remote_block(fetched),
                    None => (!self.total_is_shared()).then(|| self.own_block()),
                };
            } else {
                stage.hop = Some(step as u32);
            }
        } else if !self.job.reduces() {
            stage.seed = true;
        } else if step + 1 == before_gather {
            stage.total = true;
        } else if self.exchanges_all() && step + 2 == before_gather {
            stage.exchange_all = true;
        } else {
            if self.medium != Medium::Memory(Access::Everything) {
                stage.spread = self.block(step);
            }
            stage.prepare = step
                .checked_sub(self.lag())
                .and_then(|index| self.block(index));
            let sent = step.checked_sub(self.lag() + 1);
            stage.exchange = sent.and_then(|index| self.remote_block(index));
        }
        stage
    }
}
