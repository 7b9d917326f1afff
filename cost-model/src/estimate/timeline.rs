//! A pipeline's passes, played out one by one.

use alloc::vec;
use alloc::vec::Vec;

use shardwright_topology::Seconds;

use crate::estimate::contents::Blocks;
use crate::estimate::split::Split;
use crate::estimate::time::Timer;
use crate::{Layout, PipelineSchedule, Planner, Rejection};

/// One micro-batch going through one chunk, in one direction.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Pass {
    /// The chunk. [`Stages::stage_of_chunk`](crate::Stages::stage_of_chunk) says where it runs.
    pub chunk: u32,
    /// The micro-batch.
    pub micro_batch: u32,
    /// Whether it is the backward pass.
    pub backward: bool,
    /// When it starts.
    pub start: Seconds,
    /// When it ends.
    pub end: Seconds,
}

/// The chunk, micro-batch and direction of a stage's `position`th pass, out of twice `each_way`.
fn nth_pass(layout: &Layout, stage: u32, each_way: u32, position: u32) -> (u32, u32, bool) {
    let Layout { pp, vpp, .. } = *layout;
    let warm_up = match layout.schedule {
        PipelineSchedule::GPipe if pp > 1 => each_way,
        _ if vpp == 1 => pp - stage - 1,
        _ => 2 * (pp - stage - 1) + (vpp - 1) * pp,
    };
    let warm_up = warm_up.min(each_way);
    let (index, backward) = match position.checked_sub(warm_up) {
        None => (position, false),
        Some(_) if position >= 2 * each_way - warm_up => (position - each_way, true),
        Some(steady) if steady % 2 == 0 => (warm_up + steady / 2, false),
        Some(steady) => (steady / 2, true),
    };
    // Micro-batches go through the chunks in groups of `pp`.
    let round = index / pp % vpp;
    let round = if backward { vpp - 1 - round } else { round };
    let micro_batch = index / (pp * vpp) * pp + index % pp;
    (round * pp + stage, micro_batch, backward)
}

/// Plays DualPipeV's placement, with each stage running whichever pass can start first. It shows
/// passes one after another, where the real schedule runs pairs of them side by side.
fn play_folded(pp: u32, micro_batches: u32, durations: &[[f64; 2]]) -> Vec<Pass> {
    let chunks = 2 * pp as usize;
    let count = micro_batches as usize;
    // A micro-batch's passes form one chain. `next[link]` is the first micro-batch that has not
    // passed that link, and `ready` when each finished its last.
    let mut next = vec![0; 2 * chunks];
    let mut ready = vec![0.0f64; count];
    let mut free = vec![0.0f64; pp as usize];
    let place = |link: usize| {
        let chunk = link.min(2 * chunks - 1 - link);
        (chunk, chunk.min(chunks - 1 - chunk))
    };
    let mut passes = Vec::new();
    loop {
        let can_run = |&link: &usize| match link {
            // Stage 0 admits no more micro-batches than its memory is counted for.
            0 => next[0] < count && next[0] - next[2 * chunks - 1] < chunks,
            _ => next[link] < next[link - 1],
        };
        let start = |link: usize| free[place(link).1].max(ready[next[link]]);
        let links = (0..2 * chunks).rev().filter(can_run);
        let Some(link) = links.min_by(|&a, &b| start(a).total_cmp(&start(b))) else {
            return passes;
        };
        let ((chunk, stage), backward) = (place(link), link >= chunks);
        let start = start(link);
        let end = start + durations[chunk][usize::from(backward)];
        passes.push(Pass {
            chunk: chunk as u32,
            micro_batch: next[link] as u32,
            backward,
            start: Seconds(start),
            end: Seconds(end),
        });
        free[stage] = end;
        ready[next[link]] = end;
        next[link] += 1;
    }
}

impl Planner {
    /// Plays out the pipeline for its first micro-batches: `most` of them, rounded up to a multiple
    /// of `pp`.
    ///
    /// At most 2^20 chunks' passes are played each way.
    ///
    /// # Errors
    /// As [`Planner::check`].
    pub fn timeline(&self, layout: &Layout, most: u32) -> Result<Vec<Pass>, Rejection> {
        let split = Split::new(self, layout)?;
        split.check()?;
        let blocks = Blocks::new(&split);
        let dealer = split.dealing();
        let timer = Timer::new(&split, &blocks);
        let pp = layout.pp;
        let chunks = layout.pp * layout.vpp;
        let micro_batches = split
            .micro_batches
            .min(most.min((1 << 20) / chunks).next_multiple_of(pp));
        let shares = split.stages().flat_map(|stages| {
            let shares = split.shares(stages.index, &stages.contents);
            (0..stages.count).map(move |_| shares)
        });
        let shares: Vec<_> = shares.collect();
        let durations = (0..chunks).map(|chunk| {
            let layers = [dealer.layers(chunk)].into_iter();
            let contents = split.contents(layers, chunk == 0, chunk == chunks - 1);
            let work = timer.work(&contents, &shares[dealer.stage_of_chunk(chunk) as usize], 1);
            let forward = (work.total() - work.recompute) / 3.0;
            [forward, work.total() - forward]
        });
        let durations: Vec<[f64; 2]> = durations.collect();
        if layout.is_folded() {
            return Ok(play_folded(pp, micro_batches, &durations));
        }

        // A micro-batch's passes form one chain: up through the chunks and down again. Each chain, and
        // each stage, has its next pass and the time from which that can start.
        let mut chains = vec![(0, 0.0f64); micro_batches as usize];
        let mut stages = vec![(0, 0.0f64); pp as usize];
        let each_way = micro_batches * layout.vpp;
        let mut passes = Vec::new();
        loop {
            let played = passes.len();
            for (stage, (position, free)) in (0..).zip(&mut stages) {
                while *position < 2 * each_way {
                    let (chunk, micro_batch, backward) =
                        nth_pass(layout, stage, each_way, *position);
                    let (link, ready) = &mut chains[micro_batch as usize];
                    let way_down = 2 * chunks - 1 - chunk;
                    if *link != if backward { way_down } else { chunk } {
                        break;
                    }
                    let start = free.max(*ready);
                    let end = start + durations[chunk as usize][usize::from(backward)];
                    passes.push(Pass {
                        chunk,
                        micro_batch,
                        backward,
                        start: Seconds(start),
                        end: Seconds(end),
                    });
                    *position += 1;
                    *link += 1;
                    *free = end;
                    *ready = end;
                }
            }
            if passes.len() == played {
                return Ok(passes);
            }
        }
    }
}
