//! The layouts open to a search, and walking through them.

use core::num::NonZeroU32;

use shardwright_topology::{Bytes, factor};

use crate::estimate::contents::Blocks;
use crate::estimate::split::Split;
use crate::rules::check_tp;
use crate::{
    ContextExchange, Framework, Layout, Offload, PipelineSchedule, Planner, Recompute, Rejection,
    Stages, Zero,
};

/// The layouts to search: each `Some` pins a choice, and each `None` leaves it open.
///
/// An open choice takes every value that makes a difference, up to these limits: `vpp` 8 with at
/// most three chunks short of a layer, a micro-batch of 64, `cp` as far as is advised for the
/// model's attention (or as leaves a rank 8,192 tokens), `etp` 1 or `tp`, and shard groups that are
/// everything or one unit of a level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(default, deny_unknown_fields)
)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are those of `Layout`")]
pub struct Space {
    pub tp: Option<u32>,
    pub cp: Option<u32>,
    pub pp: Option<u32>,
    pub vpp: Option<u32>,
    pub ep: Option<u32>,
    pub etp: Option<u32>,
    pub zero: Option<Zero>,
    pub shard_group: Option<u32>,
    pub micro_batch: Option<u32>,
    pub recompute: Option<Recompute>,
    /// If open, it is on wherever the sequence divides.
    pub sequence_parallel: Option<bool>,
    pub cp_exchange: Option<ContextExchange>,
    /// 1F1B by default, since GPipe is no faster and needs more memory.
    pub schedule: Option<PipelineSchedule>,
    /// [`Offload::None`] by default, since the host's memory is not modelled.
    pub offload: Option<Offload>,
    /// Usable memory that a layout must leave free.
    pub headroom: Bytes,
}

impl Default for Space {
    fn default() -> Self {
        Self {
            tp: None,
            cp: None,
            pp: None,
            vpp: None,
            ep: None,
            etp: None,
            zero: None,
            shard_group: None,
            micro_batch: None,
            recompute: None,
            sequence_parallel: None,
            cp_exchange: None,
            schedule: Some(PipelineSchedule::OneFOneB),
            offload: Some(Offload::None),
            headroom: Bytes(0),
        }
    }
}

impl Space {
    /// The layout with the pinned choices, and defaults for the rest. `etp` defaults to `tp`.
    pub fn pinned_layout(&self) -> Layout {
        let usual = Layout::default();
        Layout {
            tp: self.tp.unwrap_or(1),
            cp: self.cp.unwrap_or(1),
            pp: self.pp.unwrap_or(1),
            vpp: self.vpp.unwrap_or(1),
            ep: self.ep.unwrap_or(1),
            etp: self.etp.or(self.tp).unwrap_or(1),
            zero: self.zero.unwrap_or(usual.zero),
            shard_group: self.shard_group,
            micro_batch: self.micro_batch.unwrap_or(1),
            recompute: self.recompute.unwrap_or(usual.recompute),
            sequence_parallel: self.sequence_parallel.unwrap_or(usual.sequence_parallel),
            cp_exchange: self.cp_exchange.unwrap_or(usual.cp_exchange),
            schedule: self.schedule.unwrap_or(usual.schedule),
            offload: self.offload.unwrap_or(usual.offload),
        }
    }
}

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
    let open = if pinned.is_some() {
        0
    } else if matters {
        all.len()
    } else {
        1
    };
    pinned.into_iter().chain(all[..open].iter().copied())
}

/// The reason to report when nothing starts: that of the layout that got furthest.
#[derive(Default)]
struct Furthest(Option<(u8, Rejection)>);

impl Furthest {
    fn note<T>(&mut self, depth: u8, result: Result<T, Rejection>) -> Option<T> {
        result
            .map_err(|rejection| {
                let depth = depth + u8::from(matches!(rejection, Rejection::Unsupported { .. }));
                if self.0.is_none_or(|(deepest, _)| depth > deepest) {
                    self.0 = Some((depth, rejection));
                }
            })
            .ok()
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
        let most_cp = self
            .model()
            .attention_kind()
            .advised_cp_limit()
            .max(job.seq_len / 8192);
        let within = |whole: u32, part: u32| whole.checked_div(part).unwrap_or(1).max(1);
        for tp in degrees(space.tp, job.devices, model.heads) {
            if tp > 0
                && furthest
                    .note(u8::from(space.tp.is_some()) * 5, check_tp(self.model(), tp))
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
                        etp: tp,
                        sequence_parallel,
                        ..Layout::default()
                    };
                    let Some(split) = furthest.note(1, Split::new(self, &grid)) else {
                        continue;
                    };
                    self.placements(space, &split, |placed| {
                        self.passes(space, &split, placed, &mut furthest, &mut visit)
                    });
                }
            }
        }
        furthest.0.map(|(_, rejection)| rejection)
    }

    /// The choices that decide where parameters and their state lie.
    fn placements(&self, space: &Space, grid: &Split, mut visit: impl FnMut(Layout)) {
        let (model, Layout { tp, pp, .. }) = (self.model().architecture(), grid.layout);
        let (replicas, levels) = (grid.dense.count, self.cluster().machine().levels());
        let routed = model.experts.map_or(1, |experts| experts.routed);
        let unsplit_experts =
            (space.etp.is_none() && model.experts.is_some() && tp > 1).then_some(1);
        let units = (0..levels.count())
            .filter_map(|level| levels.unit_size(level))
            .map(|unit| unit / tp);
        let hybrid =
            units.filter(|&ranks| 1 < ranks && ranks < replicas && space.shard_group.is_none());
        let most_vpp = if pp > 1 {
            ((model.layers + 2) / pp).clamp(1, 8)
        } else {
            1
        };
        // Interleaving stalls on chunks of unequal size, so an open `vpp` must deal the layers
        // almost evenly.
        let even = |&vpp: &u32| {
            space.vpp.is_some()
                || vpp == 1
                || Stages::dealt(model.layers, pp, vpp, None).shortfall() <= 3
        };
        // Under a pipeline ZeRO-3 is ZeRO-1 with more memory, and is of use only where ZeRO-1 is
        // not on offer.
        let most_zero = if pp > 1 && self.profile().framework() == Framework::Generic {
            2
        } else {
            Zero::ALL.len()
        };
        for vpp in space.vpp.map_or(1..=most_vpp, |vpp| vpp..=vpp).filter(even) {
            for ep in degrees(space.ep, routed, routed) {
                for etp in unsplit_experts.into_iter().chain([space.etp.unwrap_or(tp)]) {
                    let has_peers = replicas > 1
                        || (model.experts.is_some() && u64::from(ep) * u64::from(etp) < tp.into());
                    for offload in choices(space.offload, Offload::ALL, true) {
                        for zero in choices(
                            space.zero,
                            &Zero::ALL[..most_zero],
                            has_peers || offload == Offload::Optimizer,
                        ) {
                            let groups = hybrid.clone().filter(|_| zero == Zero::Weights).map(Some);
                            for shard_group in [space.shard_group].into_iter().chain(groups) {
                                visit(Layout {
                                    vpp,
                                    ep,
                                    etp,
                                    offload,
                                    zero,
                                    shard_group,
                                    ..grid.layout
                                });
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
        placed: Layout,
        furthest: &mut Furthest,
        visit: &mut impl FnMut(&Split, &Blocks, bool),
    ) {
        // Megatron's selective recomputation frees next to nothing of a plain layer with fused attention.
        let (model, framework) = (grid.model(), self.profile().framework());
        let plain = self.job().flash_attention && model.latent.is_none() && model.experts.is_none();
        let modes = match plain && !framework.recomputes_by_operator() {
            true => &[Recompute::None, Recompute::Full],
            false => Recompute::ALL,
        };
        let mut blocks = None;
        for cp_exchange in choices(space.cp_exchange, ContextExchange::ALL, placed.cp > 1) {
            for schedule in choices(space.schedule, PipelineSchedule::ALL, placed.pp > 1) {
                let layout = Layout {
                    cp_exchange,
                    schedule,
                    ..placed
                };
                let Some(mut split) = furthest.note(2, Split::new(self, &layout)) else {
                    continue;
                };
                let micro_batches = degrees(
                    space.micro_batch,
                    grid.micro_batches,
                    grid.micro_batches.min(64),
                );
                // No framework minds the micro-batch, so its rules are asked once for each
                // recomputation.
                let mut recomputes = [None; Recompute::ALL.len()];
                for (slot, recompute) in
                    recomputes
                        .iter_mut()
                        .zip(choices(space.recompute, modes, true))
                {
                    split.layout.recompute = recompute;
                    *slot = furthest
                        .note(2, split.check_framework())
                        .map(|()| recompute);
                }
                for micro_batch in
                    micro_batches.take_while(|_| recomputes.iter().any(Option::is_some))
                {
                    let sized = Split::new(
                        self,
                        &Layout {
                            micro_batch,
                            ..layout
                        },
                    );
                    let Some(mut split) = furthest.note(
                        4,
                        sized.and_then(|split| split.check_shapes().map(|()| split)),
                    ) else {
                        continue;
                    };
                    for recompute in recomputes.into_iter().flatten() {
                        split.layout.recompute = recompute;
                        let new_state = blocks.is_none();
                        visit(
                            &split,
                            blocks.get_or_insert_with(|| Blocks::new(&split)),
                            new_state,
                        );
                    }
                }
            }
        }
    }
}
