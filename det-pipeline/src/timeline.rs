//! When each step of a lowered schedule would run, given what transfers and local work cost.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec;
use alloc::vec::Vec;

use crate::lowered::Action;
use crate::streams::STREAMS;
use crate::{LoweredListing, Unsound};

/// The time that one step takes up on its stream.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// Whose step it is.
    pub rank: u32,
    /// The stage, from 0.
    pub stage: usize,
    /// The step within that stage, from 0.
    pub step: usize,
    /// When it starts, in seconds. An exchange then waits for its peers.
    pub start_seconds: f64,
    /// When it ends.
    pub end_seconds: f64,
}

/// How far one rank has come.
#[derive(Clone, Default)]
struct Progress {
    stage: usize,
    step: usize,
    stream_free: [f64; STREAMS],
    /// The exchange under way: its end so far, and its transfers still unmatched.
    exchange: Option<(f64, usize)>,
}

impl LoweredListing {
    /// Times every step, with all streams overlapped as far as the steps allow.
    ///
    /// `transfer_seconds(from, to, bytes)` prices a message, which starts once both ends are
    /// posted. `local_seconds(bytes)` prices a step that reads and writes so many bytes. Links
    /// and memory are taken to be uncontended.
    ///
    /// # Errors
    /// The schedule is unsound, and so has no times.
    pub fn timeline(
        &self,
        transfer_seconds: impl Fn(u32, u32, u64) -> f64,
        local_seconds: impl Fn(u64) -> f64,
    ) -> Result<Vec<Span>, Unsound> {
        self.verify()?;
        let mut progress = vec![Progress::default(); self.ranks.len()];
        // When the one end of a message from one rank to another was posted.
        let mut posted: BTreeMap<(u32, u32), f64> = BTreeMap::new();
        let mut runnable: VecDeque<u32> = self.ranks.iter().map(|listed| listed.rank).collect();
        let mut spans = Vec::new();
        while let Some(rank) = runnable.pop_front() {
            let mut now = core::mem::take(&mut progress[rank as usize]);
            while let Some(steps) = self.ranks[rank as usize].stages.get(now.stage) {
                let Some(step) = steps.get(now.step) else {
                    now.stream_free = [now.stream_free.into_iter().fold(0.0, f64::max); STREAMS];
                    now.stage += 1;
                    now.step = 0;
                    continue;
                };
                let streams = step.after.iter().chain([step.stream]);
                let start = streams
                    .map(|stream| now.stream_free[usize::from(stream)])
                    .fold(0.0, f64::max);
                let end = match &step.action {
                    Action::Exchange(transfers) => {
                        let (end, unmatched) = *now.exchange.get_or_insert_with(|| {
                            let (mut end, mut unmatched) = (start, 0);
                            for transfer in transfers {
                                let (from, to) = transfer.ends(rank);
                                let Some(other) = posted.remove(&(from, to)) else {
                                    posted.insert((from, to), start);
                                    unmatched += 1;
                                    continue;
                                };
                                let arrival = start.max(other)
                                    + transfer_seconds(from, to, transfer.region.size());
                                end = end.max(arrival);
                                if let Some((end, unmatched)) =
                                    &mut progress[transfer.peer as usize].exchange
                                {
                                    *end = end.max(arrival);
                                    *unmatched -= 1;
                                    runnable.push_back(transfer.peer);
                                }
                            }
                            (end, unmatched)
                        });
                        if unmatched > 0 {
                            break;
                        }
                        now.exchange = None;
                        end
                    }
                    Action::Combine { target, .. } => {
                        // It reads both operands, and writes one.
                        start + local_seconds(target.size().saturating_mul(3))
                    }
                    Action::Copy { source, target }
                    | Action::Convert { source, target }
                    | Action::Finish { source, target, .. } => {
                        start + local_seconds(source.size().saturating_add(target.size()))
                    }
                };
                now.stream_free[usize::from(step.stream)] = end;
                spans.push(Span {
                    rank,
                    stage: now.stage,
                    step: now.step,
                    start_seconds: start,
                    end_seconds: end,
                });
                now.step += 1;
            }
            progress[rank as usize] = now;
        }
        spans.sort_by_key(|span| (span.rank, span.stage, span.step));
        Ok(spans)
    }
}
