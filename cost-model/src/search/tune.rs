//! Tuning one layout as vendors do by hand: turn on what is free, then save just enough memory.

use shardwright_topology::Bytes;

use crate::estimate::contents::Blocks;
use crate::estimate::recipe::USUAL_LOSS_CHUNKS;
use crate::estimate::split::Split;
use crate::{
    Dispatcher, Estimate, Framework, GraphCapture, Layout, MemoryUse, Module, Modules, Recompute,
    Space, StepTime, Zero,
};

/// Graphs restrict a job, so they are captured only where launches take more than this share of a
/// step.
const WORTH_CAPTURING: f64 = 0.05;

impl Split<'_> {
    /// Makes a change, unless the framework would then not start, or could no longer be told.
    fn attempt(&mut self, change: impl FnOnce(&mut Layout)) -> bool {
        let lacks_flag = |split: &Self| {
            split.planner.rules == Framework::MindSpeed && split.mindspeed_lacks_flag().is_some()
        };
        let before = self.layout;
        let lacked_flag = lacks_flag(self);
        change(&mut self.layout);
        let starts = self.check_framework().is_ok() && (lacked_flag || !lacks_flag(self));
        if !starts {
            self.layout = before;
        }
        starts
    }

    /// The open choices that cost neither time nor memory.
    pub(super) fn turn_on_what_is_free(&mut self, space: &Space) {
        let job = self.job();
        self.layout.loss_chunks = space.loss_chunks.or(Some(1));
        // MindSpeed's only tp overlap for LoRA, MC2, is not offered on every machine.
        let is_doubtful = job.lora.is_some() && self.planner.rules == Framework::MindSpeed;
        // The kernels of tp overlap work through the memory of a server's own devices.
        let is_inside = !self.planner.tp_leaves_server(&self.layout);
        let has_use = self.layout.tp > 1 && job.overlap;
        if space.tp_overlap.is_none() && has_use && is_inside && !is_doubtful {
            self.attempt(|layout| layout.tp_overlap = true);
        }
        // A fused dispatcher needs a further package, so servers of eight keep the library's all-to-all.
        if space.expert_dispatcher.is_none() && self.planner.has_racks() && self.may_fuse_dispatch()
        {
            self.attempt(|layout| layout.expert_dispatcher = Some(Dispatcher::Fused));
        }
    }

    /// The same layout with the least state that tuning could give it.
    pub(super) fn with_reuse(&self, space: &Space) -> Option<Self> {
        let mut leaner = *self;
        let helps = !self.job().fp8_weights && !self.framework().keeps_f32_weights();
        let is_open = space.reuse_fp32_param.is_none() && helps;
        // With nothing to shard, ZeRO-1 changes nothing, but Megatron reuses weights only under it.
        let is_alone = self.dense.count == 1 && self.experts.count == 1;
        if is_alone && space.zero.is_none() && self.planner.rules.has_transformer_engine() {
            leaner.layout.zero = Zero::Optimizer;
        }
        (is_open && leaner.attempt(|layout| layout.reuse_fp32_param = true)).then_some(leaner)
    }

    pub(super) fn may_capture(&self, space: &Space) -> bool {
        space.tune && space.graph_capture.is_none() && self.planner.rules == Framework::MegatronCore
    }

    /// The modules worth recomputing in this model, those that cost least for a byte first.
    fn modules_by_price(&self) -> impl Iterator<Item = Module> + use<> {
        let model = self.model();
        let sparse = model.experts.is_some();
        let on_ascend = self.planner.rules.is_for_ascend();
        [
            (Module::Activation, sparse || on_ascend),
            (Module::Norm, true),
            (Module::Attention, !self.job().flash_attention),
            (Module::MlaUp, model.latent.is_some()),
            (Module::Dispatch, sparse && on_ascend),
            (Module::Mlp, self.planner.model().mlp_layers() > 0),
            (Module::Moe, sparse),
        ]
        .into_iter()
        .filter_map(|(module, is_there)| is_there.then_some(module))
    }
}

/// Keeps the fastest variant of a layout that fits or, while none does, the smallest.
pub(super) struct Tuner<'a> {
    space: &'a Space,
    blocks: &'a Blocks,
    limit: Bytes,
    /// The layout before it saves any memory, and its time.
    base: Split<'a>,
    base_time: StepTime,
    fastest: Option<Estimate>,
    smallest: Option<(Split<'a>, MemoryUse)>,
}

impl<'a> Tuner<'a> {
    pub fn new(split: &Split<'a>, blocks: &'a Blocks, space: &'a Space, limit: Bytes) -> Self {
        let mut base = *split;
        let mut base_time = split.step_time(blocks);
        if base.may_capture(space)
            && base_time.launch.0 > WORTH_CAPTURING * base_time.total().0
            && base.attempt(|layout| layout.graph_capture = GraphCapture::Layer)
        {
            base_time = base.step_time(blocks);
        }
        Self {
            space,
            blocks,
            limit,
            base,
            base_time,
            fastest: None,
            smallest: None,
        }
    }

    /// No variant is faster than this. Recomputing can save time only by leaving fewer activations
    /// to offload.
    pub fn least_time(&self) -> f64 {
        if self.base.layout.offload.activations() {
            0.0
        } else {
            self.base_time.total().0
        }
    }

    /// The fastest variant that fits. If there is none, the smallest, unless `skip_misses` is set.
    pub fn run(mut self, skip_misses: bool) -> Option<Estimate> {
        let (mut split, planner) = (self.base, self.base.planner);
        let memory = split.peak_memory(self.blocks);
        if memory.total() <= self.limit {
            self.fastest = Some(planner.assemble(&split, self.base_time, memory));
            if split.layout.offload.activations() {
                self.save_activations(&split);
            }
            return self.fastest;
        }
        self.smallest = Some((split, memory));
        if let Some(leaner) = split.with_reuse(self.space) {
            split = leaner;
            if self.offer(&split) && !split.layout.offload.activations() {
                return self.fastest;
            }
        }
        self.save_activations(&split);
        let may_chunk = self.space.loss_chunks.is_none() && planner.rules == Framework::Torchtitan;
        if self.fastest.is_none() && may_chunk {
            split.layout.loss_chunks = Some(USUAL_LOSS_CHUNKS);
            if !self.offer(&split) {
                self.save_activations(&split);
            }
        }
        let (smallest, memory) = self.smallest.as_ref()?;
        self.fastest
            .or_else(|| (!skip_misses).then(|| planner.with_time(smallest, self.blocks, *memory)))
    }

    /// Considers a variant, and says whether it fits.
    fn offer(&mut self, split: &Split<'a>) -> bool {
        let memory = split.peak_memory(self.blocks);
        if memory.total() > self.limit {
            let smallest = self.smallest.as_ref().map(|(_, least)| least.total());
            if smallest.is_none_or(|least| memory.total() < least) {
                self.smallest = Some((*split, memory));
            }
            return false;
        }
        let time = split.step_time(self.blocks);
        // Moving layers can make a variant faster than its base. Pruning relies on the base's time,
        // so that gain is left to the dealings that the walk itself visits.
        let is_slower = time.total().0 >= self.least_time();
        let fastest = self.fastest.as_ref().map(|best| best.time.total());
        let is_best = fastest.is_none_or(|best| time.total() < best);
        if is_best && is_slower {
            self.fastest = Some(split.planner.assemble(split, time, memory));
        }
        true
    }

    fn save_activations(&mut self, split: &Split<'a>) {
        self.move_layers(split);
        if self.space.recompute.is_some() {
            return;
        }
        let mut uncaptured = *split;
        uncaptured.layout.graph_capture = self.space.graph_capture.unwrap_or(GraphCapture::None);
        if !split.planner.rules.recomputes_by_operator() {
            let cheap = self.recompute_modules(split);
            if !cheap.is_empty() {
                let mut both = uncaptured;
                both.layout.recompute = Recompute::None.with_modules(cheap);
                self.recompute_layers(&both);
            }
        }
        let mut selective = *split;
        if split.planner.has_use_for_selective()
            && selective.attempt(|layout| layout.recompute = Recompute::Selective)
        {
            self.offer(&selective);
        }
        self.recompute_layers(&uncaptured);
    }

    fn move_layers(&mut self, split: &Split<'a>) {
        // The walk visits each pipeline with even and with balanced stages. Both would lead to the same sizes.
        if split.layout.stage_layers.is_some() {
            return;
        }
        if let Some(sizes) = split.stages_within(self.blocks, self.limit) {
            let mut moved = *split;
            if moved.attempt(|layout| layout.stage_layers = Some(sizes)) {
                self.offer(&moved);
            }
        }
    }

    /// Adds modules until the layout fits. If the cheap ones are not enough, it returns them.
    fn recompute_modules(&mut self, split: &Split<'a>) -> Modules {
        let mut split = *split;
        let mut cheap = Modules::NONE;
        for module in split.modules_by_price() {
            let modules = split.layout.recompute.modules().with(module);
            let added =
                split.attempt(|layout| layout.recompute = Recompute::None.with_modules(modules));
            let is_cheap = !matches!(module, Module::Mlp | Module::Moe);
            if added && self.offer(&split) {
                self.drop_spare_modules(&split, module);
                return if is_cheap { Modules::NONE } else { cheap };
            }
            if added && is_cheap {
                cheap = modules;
            }
        }
        cheap
    }

    /// The module that made a layout fit may have saved enough to do without earlier ones.
    fn drop_spare_modules(&mut self, split: &Split<'a>, needed: Module) {
        let mut leanest = *split;
        let modules = split.layout.recompute.modules();
        for spare in modules.iter().filter(|&module| module != needed) {
            let mut fewer = leanest;
            let others = leanest.layout.recompute.modules().without(spare);
            if fewer.attempt(|layout| layout.recompute = Recompute::None.with_modules(others))
                && self.offer(&fewer)
            {
                leanest = fewer;
            }
        }
    }

    /// Recomputes the fewest whole layers with which the layout fits.
    fn recompute_layers(&mut self, split: &Split<'a>) {
        let mut all = *split;
        let starts = all.attempt(|layout| layout.recompute = Recompute::Full);
        if !starts || !self.offer(&all) {
            return;
        }
        // Megatron counts the layers in each chunk, and Huawei's frameworks in each stage.
        let counts_by_stage = split.planner.rules.is_for_ascend();
        let step = if counts_by_stage { 1 } else { split.layout.vpp };
        let sizes = split.stages().map(|stages| stages.contents.layers() as u32);
        let longest = sizes.max().unwrap_or(0);
        let mut some = *split;
        let in_full = |layers| split.layout.recompute.with_layers(layers);
        if !some.attempt(|layout| layout.recompute = in_full(step)) {
            return;
        }
        let mut too_few = 0;
        let mut enough = longest.div_ceil(step);
        while too_few + 1 < enough {
            let middle = (too_few + enough) / 2;
            some.layout.recompute = in_full(middle * step);
            if some.peak_memory(self.blocks).total() <= self.limit {
                enough = middle;
            } else {
                too_few = middle;
            }
        }
        let layers = enough * step;
        if layers < longest {
            some.layout.recompute = in_full(layers);
            self.offer(&some);
        }
    }
}
