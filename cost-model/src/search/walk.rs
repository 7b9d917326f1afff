//! Walking through the layouts of a space that would start.

use core::num::NonZeroU32;

use shardwright_topology::factor;

use crate::ExpertOverlap::{AcrossMicroBatches, WithinLayer};
use crate::PipelineSchedule::{DualPipeV, GPipe, OneFOneB};
use crate::estimate::contents::Blocks;
use crate::estimate::split::Split;
use crate::rules::check_tp;
use crate::{
    ContextExchange, ExpertOverlap, Framework, Layout, Offload, Planner, Recompute, Rejection,
    Space, Stages, Zero,
};

/// The pinned value, or else the divisors of `whole` up to `max`.
fn degrees(pinned: Option<u32>, whole: u32, max: u32) -> impl Iterator<Item = u32> + Clone {
    let open = NonZeroU32::new(whole).filter(|_| pinned.is_none());
    // Few candidates are quicker to try than to derive.
    let small = open
        .filter(|_| max <= 64)
        .into_iter()
        .flat_map(move |n| (1..=max).filter(move |&d| n.get().is_multiple_of(d)));
    let large = open
        .filter(|_| max > 64)
        .into_iter()
        .flat_map(move |n| factor::divisors(n, ..=max));
    pinned.into_iter().chain(small).chain(large)
}

/// The pinned value, or else all values if the choice matters, or else the first.
fn choices<T: Copy>(
    pinned: Option<T>,
    all: &'static [T],
    matters: bool,
) -> impl Iterator<Item = T> {
    let open = match (pinned, matters) {
        (Some(_), _) => 0,
        (None, true) => all.len(),
        (None, false) => 1,
    };
    pinned.into_iter().chain(all[..open].iter().copied())
}

/// How far a layout got before it was rejected. A later check says more about what is wrong.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Check {
    OpenTp,
    Grid,
    Choices,
    Shapes,
    PinnedTp,
}

/// The reason to report when nothing starts: that of the layout that got furthest.
#[derive(Default)]
struct Furthest(Option<((Check, bool), Rejection)>);

impl Furthest {
    fn note<T>(&mut self, check: Check, result: Result<T, Rejection>) -> Option<T> {
        let note = |rejection| {
            // Within one check, a framework's rules come after the arithmetic.
            let depth = (check, matches!(rejection, Rejection::Unsupported { .. }));
            if self.0.is_none_or(|(deepest, _)| depth > deepest) {
                self.0 = Some((depth, rejection));
            }
        };
        result.map_err(note).ok()
    }
}

impl Planner {
    /// Visits each layout that would start, saying whether its parameters lie differently from the
    /// last one's.
    pub(crate) fn walk(
        &self,
        space: &Space,
        mut visit: impl FnMut(&Split, &Blocks, bool),
    ) -> Option<Rejection> {
        let mut furthest = Furthest::default();
        let (model, job) = (self.model().architecture(), self.job());
        let advised_cp = self.model().attention_kind().advised_cp_limit();
        let most_cp = advised_cp.max(job.seq_len / 8192);
        let tp_check = space.tp.map_or(Check::OpenTp, |_| Check::PinnedTp);
        let within = |whole: u32, part: u32| whole.checked_div(part).unwrap_or(1).max(1);
        for tp in degrees(space.tp, job.devices, model.heads) {
            if tp > 0
                && furthest
                    .note(tp_check, check_tp(self.model(), tp))
                    .is_none()
            {
                continue;
            }
            for cp in degrees(space.cp, within(job.devices, tp), most_cp) {
                for pp in degrees(space.pp, within(within(job.devices, tp), cp), model.layers) {
                    let divides =
                        u64::from(job.seq_len).is_multiple_of(u64::from(tp) * u64::from(cp));
                    let sequence_parallel = space.sequence_parallel.unwrap_or(divides);
                    let grid = Layout {
                        tp,
                        cp,
                        pp,

                        sequence_parallel,
                        ..Layout::default()
                    };
                    let Some(split) = furthest.note(Check::Grid, Split::new(self, &grid)) else {
                        continue;
                    };
                    self.pipelines(space, &split, |pipeline| {
                        self.placements(space, &split, pipeline, |placed| {
                            self.passes(space, &split, placed, &mut furthest, &mut visit);
                        });
                    });
                }
            }
        }
        furthest.0.map(|(_, rejection)| rejection)
    }

    /// Megatron's selective recomputation frees next to nothing of a plain layer with fused attention.
    pub(super) fn has_use_for_selective(&self) -> bool {
        let model = self.model().architecture();
        let is_plain =
            self.job().flash_attention && model.latent.is_none() && model.experts.is_none();
        !is_plain || self.rules.recomputes_by_operator()
    }

    /// The choices that decide which layers each stage holds.
    fn pipelines(&self, space: &Space, grid: &Split, mut visit: impl FnMut(&Layout)) {
        let layers = self.model().architecture().layers;
        let pp = grid.layout.pp;
        let pinned = space.pinned_layout();
        let limit = if space.tune { 16 } else { 8 };
        let most_vpp = if pp > 1 {
            ((layers + 2) / pp).clamp(1, limit)
        } else {
            1
        };
        let schedules: &[_] = match (space.tune, self.rules) {
            (true, Framework::MindSpeed) => &[OneFOneB, DualPipeV],
            (true, _) => &[OneFOneB],
            (false, _) => &[OneFOneB, GPipe],
        };
        for schedule in choices(space.schedule, schedules, pp > 1) {
            let folded = (schedule == DualPipeV).then_some(2);
            let listed = space
                .stage_layers
                .map(|sizes| (sizes.len() as u32 / pp).max(1));
            let fixed = space.vpp.or(folded).or(listed);
            // Interleaving stalls on chunks of unequal size, so an open `vpp` must deal the layers
            // almost evenly.
            let even = |&vpp: &u32| {
                fixed.is_some() || vpp == 1 || Stages::dealt(layers, pp, vpp, None).shortfall() <= 3
            };
            for vpp in fixed.map_or(1..=most_vpp, |vpp| vpp..=vpp).filter(even) {
                let mut layout = Layout {
                    tp: grid.layout.tp,
                    cp: grid.layout.cp,
                    pp,
                    vpp,
                    sequence_parallel: grid.layout.sequence_parallel,
                    schedule,
                    micro_batch: 1,
                    ..pinned
                };
                visit(&layout);
                if space.tune && space.stage_layers.is_none() {
                    layout.stage_layers = self.balanced_stages(pp, vpp);
                    if layout.stage_layers.is_some() {
                        visit(&layout);
                    }
                }
            }
        }
    }

    /// The choices that decide where parameters and their state lie.
    fn placements(
        &self,
        space: &Space,
        grid: &Split,
        pipeline: &Layout,
        mut visit: impl FnMut(&Layout),
    ) {
        let model = self.model().architecture();
        let Layout { tp, pp, .. } = *pipeline;
        let replicas = grid.dense.count;
        let levels = self.cluster().machine().levels();
        let routed = model.experts.map_or(1, |experts| experts.routed);
        let unsplit_experts =
            (space.etp.is_none() && model.experts.is_some() && tp > 1).then_some(1);
        let units = (0..levels.count())
            .filter_map(|level| levels.unit_size(level))
            .map(|unit| unit / tp);
        let hybrid =
            units.filter(|&ranks| 1 < ranks && ranks < replicas && space.shard_group.is_none());
        // Under a pipeline ZeRO-3 is ZeRO-1 with more memory, and is of use only where ZeRO-1 is
        // not on offer.
        let has_zero_1 = self.rules == Framework::Generic;
        let zero_stages = if pp > 1 && has_zero_1 { 2 } else { 4 };
        let job = self.job();
        let needs_optimizer =
            job.bf16_moments || job.fp8_weights || space.reuse_fp32_param == Some(true);
        let mut layout = *pipeline;
        for ep in degrees(space.ep, routed, routed) {
            for etp in unsplit_experts.into_iter().chain([space.etp.unwrap_or(tp)]) {
                let has_peers = replicas > 1
                    || (model.experts.is_some() && u64::from(ep) * u64::from(etp) < tp.into());
                for offload in choices(space.offload, Offload::ALL, true) {
                    // With nothing to shard, ZeRO-1 is still what opens Megatron's leaner optimizer.
                    let (matters, zero_stages) = match has_peers || offload.optimizer() {
                        true => (true, zero_stages),
                        false => (needs_optimizer, 2),
                    };
                    for zero in choices(space.zero, &Zero::ALL[..zero_stages], matters) {
                        if self.avoids(zero, space) {
                            continue;
                        }
                        let groups = hybrid.clone().filter(|_| zero == Zero::Weights).map(Some);
                        for shard_group in [space.shard_group].into_iter().chain(groups) {
                            layout.ep = ep;
                            layout.etp = Some(etp);
                            layout.zero = zero;
                            layout.shard_group = shard_group;
                            layout.offload = offload;
                            if !space.backed_only || self.is_backed(&layout) {
                                visit(&layout);
                            }
                        }
                    }
                }
            }
        }
    }

    /// The choices that decide how micro-batches pass through.
    fn passes(
        &self,
        space: &Space,
        grid: &Split,
        placed: &Layout,
        furthest: &mut Furthest,
        visit: &mut impl FnMut(&Split, &Blocks, bool),
    ) {
        let recomputes: &[_] = match &space.recompute {
            Some(pinned) => core::slice::from_ref(pinned),
            None if space.tune => &[Recompute::None],
            None if self.has_use_for_selective() => {
                &[Recompute::None, Recompute::Selective, Recompute::Full]
            }
            None => &[Recompute::None, Recompute::Full],
        };
        let tunes_overlap = space.tune && placed.ep > 1 && self.job().overlap;
        // MindSpeed's overlap within a layer costs nothing, so it takes the place of none.
        let is_free =
            self.rules == Framework::MindSpeed && (self.job().lora.is_none() || placed.tp == 1);
        let overlaps: &[_] = match tunes_overlap && is_free {
            true => &[WithinLayer, AcrossMicroBatches],
            false => &[ExpertOverlap::None, AcrossMicroBatches],
        };
        let mut blocks = None;
        for cp_exchange in choices(space.cp_exchange, ContextExchange::ALL, placed.cp > 1) {
            for expert_overlap in choices(space.expert_overlap, overlaps, tunes_overlap) {
                let layout = Layout {
                    cp_exchange,
                    expert_overlap,
                    ..*placed
                };
                let Some(mut split) = furthest.note(Check::Choices, Split::new(self, &layout))
                else {
                    continue;
                };
                // No framework minds the micro-batch, so its rules are asked once for each
                // recomputation.
                let mut starts = [false; 3];
                for (starts, recompute) in starts.iter_mut().zip(recomputes) {
                    split.layout.recompute = *recompute;
                    *starts = furthest
                        .note(Check::Choices, split.check_framework())
                        .is_some();
                }
                if !starts.contains(&true) {
                    continue;
                }
                if space.tune {
                    split.turn_on_what_is_free(space);
                }
                let sequences = grid.micro_batches;
                for micro_batch in degrees(space.micro_batch, sequences, sequences.min(64)) {
                    let sized = split
                        .resize(micro_batch)
                        .and_then(|()| split.check_shapes());
                    if furthest.note(Check::Shapes, sized).is_none() {
                        continue;
                    }
                    for (recompute, _) in
                        recomputes.iter().zip(starts).filter(|(_, starts)| *starts)
                    {
                        if recomputes.len() > 1 {
                            split.layout.recompute = *recompute;
                        }
                        let new_state = blocks.is_none();
                        let blocks = blocks.get_or_insert_with(|| Blocks::new(&split));
                        visit(&split, blocks, new_state);
                    }
                }
            }
        }
    }
}
