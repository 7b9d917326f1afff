//! Stage sizes that even out a pipeline's time, or its memory.

use shardwright_topology::Bytes;

use crate::estimate::contents::Blocks;
use crate::estimate::split::Split;
use crate::{Framework, Planner, StageLayers, Stages};

impl Planner {
    /// The work of the output layer and of multi-token prediction, in mean layers.
    fn last_chunk_extra(&self) -> f64 {
        let predicted = f64::from(self.job().mtp_layers);
        (1.0 + predicted) * self.counts.head_in_layers + predicted
    }

    /// Sizes that leave the last chunk room for its extra work, if they differ from the even ones.
    pub(super) fn balanced_stages(&self, pp: u32, vpp: u32) -> Option<StageLayers> {
        let layers = self.model().architecture().layers;
        let chunks = pp.checked_mul(vpp)?;
        if pp < 2 || vpp == 0 || chunks > layers + 2 {
            return None;
        }
        let extra = (self.last_chunk_extra() + 0.5).min(layers.into()) as u32;
        // Under interleaving a longer chunk stalls all the others, so none may grow.
        let longest = (layers + if vpp == 1 { extra } else { 0 }).div_ceil(chunks);
        let left_over = layers.checked_sub(longest * (chunks - 1));
        let roomy = longest.saturating_sub(extra.max(1));
        let last = match left_over {
            // MindSpeed pads with no-op layers, which some of its schedules allow only at the end.
            Some(left) if vpp > 1 && self.rules == Framework::MindSpeed => left,
            left => roomy.max(left.unwrap_or(0)),
        };
        // The short chunks come first, where the most micro-batches are in flight.
        let fewest = (layers - last) / (chunks - 1);
        let spare = (layers - last) % (chunks - 1);
        let others = (1..chunks).map(|place| fewest + u32::from(place + spare >= chunks));
        let sizes = StageLayers::new(others.chain([last])).ok()?;
        let even = Stages::dealt(layers, pp, vpp, None).sizes();
        sizes.iter().ne(even).then_some(sizes)
    }
}

impl Split<'_> {
    /// For a pipeline that is not interleaved: the most even sizes with which every stage stays
    /// within `limit`. Early stages hold more micro-batches, and so come to have fewer layers.
    pub(super) fn stages_within(&self, blocks: &Blocks, limit: Bytes) -> Option<StageLayers> {
        const MOST_STAGES: usize = 64;
        let layers = self.model().layers;
        let pp = self.layout.pp as usize;
        if self.layout.vpp > 1 || !(2..=MOST_STAGES).contains(&pp) {
            return None;
        }
        let memory = self.stage_memory(blocks);
        let fits = |stage: usize, size: u32| {
            // Which layers a later stage gets is not yet known, so it is tried with the last ones.
            let start = if stage == 0 { 0 } else { layers - size };
            let chunks = core::iter::once(start..start + size);
            let contents = self.contents(chunks, stage == 0, stage == pp - 1);
            memory(stage as u32, &contents).total() <= limit
        };
        // Beyond a quarter more than the mean, a long stage costs more than recomputing would.
        let most = layers.min((5 * layers).div_ceil(4 * pp as u32));
        let mut sizes = [0; MOST_STAGES];
        let sizes = &mut sizes[..pp];
        let mut missing = 0;
        for (stage, size) in sizes.iter_mut().enumerate() {
            *size = (1..=most).rev().find(|&size| fits(stage, size))?;
            missing += most - *size;
            if most * pp as u32 - missing < layers {
                return None;
            }
        }
        let extra = self.planner.last_chunk_extra();
        for _ in layers..sizes.iter().sum() {
            let load = |&stage: &usize| {
                f64::from(sizes[stage]) + if stage == pp - 1 { extra } else { 0.0 }
            };
            let trimmable = (0..pp).rev().filter(|&stage| sizes[stage] > 1);
            let slowest = trimmable.max_by(|a, b| load(a).total_cmp(&load(b)))?;
            sizes[slowest] -= 1;
        }
        StageLayers::new(sizes.iter().copied()).ok()
    }
}
