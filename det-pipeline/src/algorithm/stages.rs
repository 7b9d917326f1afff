//! How many stages a pass has, and what each does.

use super::parameters::{Algorithm, Medium};
use super::work::{Stage, Work};
use crate::{Access, Collective, Form};

impl Algorithm<'_> {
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

    /// Stage number `index` of the whole job.
    #[inline]
    pub fn stage(&self, index: u64) -> Stage {
        if index >= self.stage_count {
            return Stage {
                pass: 0,
                work: Work::Idle,
            };
        }
        Stage {
            pass: index / self.stages_per_pass,
            work: self.work(index % self.stages_per_pass),
        }
    }

    /// The work of `step`, counted within the pass.
    #[inline]
    fn work(&self, step: u64) -> Work {
        if self.job.collective.is_pairwise() {
            return Work::Pairwise(self.phases()[step as usize]);
        }
        if self.runs_in_rounds() {
            return self.work_in_rounds(step);
        }
        let before_gather = self.stages_before_gather();
        let block_after = |lag| self.block(step.checked_sub(lag)?);
        match step.checked_sub(before_gather) {
            None if !self.job.reduces() => Work::FillScratch,
            None if step + 1 == before_gather => Work::Total,
            None if self.exchanges_all() && step + 2 == before_gather => Work::ExchangeAll,
            None => Work::Reduce {
                spread: self
                    .block(step)
                    .filter(|_| self.medium != Medium::Memory(Access::Everything)),
                prepare: block_after(self.lag()),
                exchange: block_after(self.lag() + 1).filter(|block| block.distance > 0),
            },
            Some(_) if self.returns_in_slots() => Work::Collect,
            Some(step) if self.gathers() => Work::Gather {
                fetch: self.remote_block(step),
                share: match step.checked_sub(1) {
                    Some(fetched) => self.remote_block(fetched),
                    None => (!self.total_is_shared()).then(|| self.own_block()),
                },
            },
            Some(step) => Work::Broadcast(self.hop(step as u32)),
        }
    }
}
