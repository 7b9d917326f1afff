//! What a planner says about one layout.

use shardwright_topology::Seconds;

use super::contents::Blocks;
use super::split::Split;
use crate::{Estimate, Layout, MemoryUse, Planner, Rejection, Stages, StepTime};

impl Planner {
    /// The time and memory of a layout, whether or not it fits or would start.
    ///
    /// # Errors
    /// Only if the layout has no meaning: a count is 0, or the degrees do not divide the devices,
    /// the batch or the experts. [`Planner::check`] is stricter.
    pub fn estimate(&self, layout: &Layout) -> Result<Estimate, Rejection> {
        let split = Split::new(self, layout)?;
        let blocks = Blocks::new(&split);
        Ok(self.with_time(&split, &blocks, split.peak_memory(&blocks)))
    }

    pub(crate) fn with_time(&self, split: &Split, blocks: &Blocks, memory: MemoryUse) -> Estimate {
        self.assemble(split, split.step_time(blocks), memory)
    }

    pub(crate) fn assemble(&self, split: &Split, time: StepTime, memory: MemoryUse) -> Estimate {
        let Seconds(ideal) = self.cluster().device().peak().time_for(self.model_flops());
        Estimate {
            layout: split.layout,
            dp: split.dp,
            micro_batches: split.micro_batches,
            mfu: ideal / f64::from(self.job().devices) / time.total().0,
            time,
            memory,
            empty_stages: split.dealing().has_empty_stage(),
            usable_memory: self.usable_memory(),
        }
    }

    /// Whether the profile's framework would start a layout. Memory is not judged.
    ///
    /// # Errors
    /// The first reason why it would not.
    pub fn check(&self, layout: &Layout) -> Result<(), Rejection> {
        Split::new(self, layout)?.check()
    }

    /// The layout's own stage sizes, or else those that the profile's framework deals.
    ///
    /// # Errors
    /// As [`Planner::estimate`].
    pub fn stages(&self, layout: &Layout) -> Result<Stages<'static>, Rejection> {
        Ok(Split::new(self, layout)?.dealing())
    }

    /// The tokens that the job trains on in a second, at an estimate's pace.
    pub fn tokens_per_second(&self, estimate: &Estimate) -> f64 {
        let job = self.job();
        f64::from(job.seq_len) * f64::from(job.global_batch) / estimate.time.total().0
    }

    /// The peak memory of one pipeline stage, or `None` past the last. An [`Estimate`] has that of
    /// the fullest.
    ///
    /// # Errors
    /// As [`Planner::estimate`].
    pub fn stage_memory(
        &self,
        layout: &Layout,
        stage: u32,
    ) -> Result<Option<MemoryUse>, Rejection> {
        let split = Split::new(self, layout)?;
        let blocks = Blocks::new(&split);
        let found = split
            .stages()
            .find(|stages| stage < stages.index + stages.count);
        Ok(found.map(|stages| split.stage_memory(&blocks)(stage, &stages.contents)))
    }

    /// The layout with every choice stated that it leaves to the framework, but for its stage sizes.
    /// It has the same estimate.
    ///
    /// # Errors
    /// As [`Planner::estimate`].
    pub fn settled(&self, layout: &Layout) -> Result<Layout, Rejection> {
        let split = Split::new(self, layout)?;
        Ok(Layout {
            offload_modules: split.offload_modules(),
            expert_dispatcher: split.model().experts.map(|_| split.dispatcher()),
            ulysses_degree: layout.is_hybrid().then_some(split.ulysses),
            loss_chunks: Some(split.loss_chunks()),
            ..*layout
        })
    }
}
