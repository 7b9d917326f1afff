//! From the times of steps to what clients see under a load.

use libm::{ceil, exp, floor, pow};
use shardwright_topology::Seconds;

use super::estimate::Priced;
use super::step::Batch;
use super::{Bound, DecodeTime, Load, Pace, ServingConstant as Constant, Workload};

/// Seconds for a request to reach the scheduler, and for its first token to come back.
const FRONT_END: f64 = 0.01;
/// How much longer a full pipeline's steps are than their work, because unequal steps stall each other. Assumed.
const PIPELINE_STALLS: f64 = 1.15;

/// The steps that read some prompts together.
#[derive(Clone, Copy)]
struct Reading {
    prompts: f64,
    seconds: f64,
    /// What they add to the time of the requests that decode meanwhile.
    delay: f64,
}

/// The pools of a deployment under a workload.
#[derive(Clone, Copy)]
pub(super) struct Loaded<'a> {
    pub decode: &'a Priced<'a>,
    pub prefill: Option<&'a Priced<'a>>,
    pub workload: &'a Workload,
}

impl Priced<'_> {
    /// Batches that run side by side: one in each stage of each worker.
    fn lanes(&self) -> f64 {
        f64::from(self.pool.workers) * f64::from(self.worker().pp)
    }

    /// How much slower than their work a pipeline's steps are, with so many requests in the pool.
    fn stalls(&self, requests: f64) -> f64 {
        let (layers, pp) = (self.model().architecture().layers, self.worker().pp);
        if pp == 1 || requests <= f64::from(self.pool.workers) {
            return 1.0;
        }
        PIPELINE_STALLS * f64::from(layers.div_ceil(pp)) * f64::from(pp) / f64::from(layers)
    }

    /// The prompts of `length` that fill one attention rank's step.
    fn prompts_in_step(&self, length: f64) -> f64 {
        (f64::from(self.max_batched_tokens) / length).max(1.0)
    }

    /// Reads `prompts` of `length`, spread over `ranks` of attention, beside a `decoding` batch that takes `step`.
    fn read(&self, length: f64, prompts: f64, ranks: f64, decoding: Batch, step: f64) -> Reading {
        let tokens = length * prompts / ranks;
        let chunks = ceil(tokens / f64::from(self.max_batched_tokens) - 1e-9).max(1.0);
        let mixes = self.deployment.engine.mixes_prompts();
        let batch = Batch {
            prompt_tokens: tokens / chunks,
            all_prompt_tokens: length * prompts / chunks,
            prompt_len: length,
            ..if mixes { decoding } else { Batch::default() }
        };
        let seconds = chunks * self.prompt_step(&batch);
        Reading {
            prompts,
            seconds,
            delay: (seconds - f64::from(mixes) * chunks * step).max(0.0),
        }
    }

    /// The same for as many as its steps hold, if `waiting` are there to be read.
    fn read_all(&self, length: f64, waiting: f64, decoding: Batch, step: f64) -> Reading {
        let ranks = f64::from(self.worker().dp).min(waiting);
        let prompts = (ranks * self.prompts_in_step(length)).min(waiting);
        self.read(length, prompts, ranks, decoding, step)
    }

    /// The most prompts of `length` that the pool reads in a second, and the seconds of a step that full.
    pub(super) fn prompt_rate(&self, length: f64) -> (f64, f64) {
        let full = self.read_all(length, f64::MAX, Batch::default(), 0.0);
        (
            self.lanes() * full.prompts / full.seconds / self.stalls(f64::MAX),
            full.seconds,
        )
    }

    /// The seconds of one prompt alone.
    pub(super) fn prompt_time(&self, length: f64) -> f64 {
        self.read(length, 1.0, 1.0, Batch::default(), 0.0).seconds
    }
}

impl Loaded<'_> {
    fn input(&self) -> f64 {
        self.workload.input_len.into()
    }

    fn output(&self) -> f64 {
        self.workload.output_len.into()
    }

    /// Tokens that a step gains for each request.
    fn gain(&self) -> f64 {
        self.decode.deployment.speculation.map_or(1.0, |drafts| {
            let chance = drafts
                .acceptance
                .unwrap_or(self.decode.constant(Constant::Acceptance));
            let most = f64::from(drafts.draft_tokens + 1);
            let expected = if chance < 1.0 {
                (1.0 - pow(chance, most)) / (1.0 - chance)
            } else {
                most
            };
            drafts.tokens_per_step.unwrap_or(expected)
        })
    }

    /// The share of the test's requests that arrive in its opening rush.
    fn rush_share(&self, offered: f64) -> f64 {
        let stated = self
            .workload
            .requests
            .map(|requests| offered / f64::from(requests));
        stated
            .unwrap_or(self.decode.constant(Constant::RushShare))
            .min(1.0)
    }

    /// How many of the requests `offered` can run, and what keeps out the rest.
    fn admitted(&self, offered: f64) -> (f64, Bound) {
        let pool = self.decode;
        // Where requests start at different times, the mean one has only half its output yet.
        let is_staggered = self.workload.lengths_vary && !pool.deployment.engine.reserves_output();
        let held =
            pool.requests_held(self.input() + self.output() * if is_staggered { 0.5 } else { 1.0 });
        let ranks = f64::from(pool.pool.workers) * f64::from(pool.worker().dp);
        // A deployment that does not fit is priced as if its cache did.
        let cache = if held < 1.0 {
            f64::MAX
        } else {
            floor(held) * ranks
        };
        let limits = [
            (offered, Bound::Concurrency),
            (cache, Bound::Cache),
            (f64::from(pool.max_num_seqs) * ranks, Bound::Sequences),
        ];
        limits.into_iter().fold(
            limits[0],
            |least, next| if next.0 < least.0 { next } else { least },
        )
    }

    /// The batch of one lane when so many requests run in the pool, and its step.
    fn decoding(&self, running: f64, context: f64) -> (Batch, DecodeTime) {
        let batch = Batch {
            requests: (running / self.decode.lanes()).max(1.0),
            context,
            ..Batch::default()
        };
        (batch, self.decode.step(&batch))
    }

    fn mean_context(&self) -> f64 {
        self.input() + self.output() / 2.0
    }

    /// Decode steps of one request.
    fn steps(&self) -> f64 {
        (self.output() - 1.0) / self.gain()
    }

    /// The time per token, if others' prompts add `delay` to a request.
    fn tpot(&self, step: f64, delay: f64) -> f64 {
        step / self.gain() + delay / (self.output() - 1.0).max(1.0)
    }

    /// Little's law: so many clients each finish a request in its whole time.
    fn throughput(&self, clients: f64, ttft: f64, tpot: f64) -> f64 {
        clients * self.output() / (ttft + tpot * (self.output() - 1.0))
    }

    pub fn pace(&self) -> Pace {
        let offered = f64::from(self.workload.concurrency);
        match (self.workload.load, self.prefill) {
            (Load::DecodeOnly, _) => self.decode_only(offered),
            (Load::PrefillOnly, _) => self.prefill_only(offered),
            (Load::Burst, None) => self.burst(offered),
            _ => self.paced(offered),
        }
    }

    /// A closed loop, in which a cap on arrivals leaves some clients idle.
    fn paced(&self, offered: f64) -> Pace {
        let closed = |clients| match self.prefill {
            Some(prefill) => self.disaggregated(prefill, clients),
            None => self.aggregated(clients),
        };
        let pace = closed(offered);
        let most = self
            .workload
            .request_rate
            .map_or(f64::MAX, |rate| rate * self.output());
        if pace.tokens_per_second <= most {
            return pace;
        }
        let busy = bisect(1.0, offered, |clients| {
            closed(clients).tokens_per_second <= most
        });
        Pace {
            tokens_per_second: most,
            bound: Bound::RequestRate,
            ..closed(busy)
        }
    }

    fn aggregated(&self, offered: f64) -> Pace {
        let pool = self.decode;
        let (running, bound) = self.admitted(offered);
        let (batch, parts) = self.decoding(running, self.mean_context());
        let step = parts.total().0;
        let stalls = pool.stalls(running);
        // Prompts that arrive in the same step are read together. Requests that are all alike end together too.
        let arrivals = batch.requests / self.steps().max(1.0);
        let by_chance = (arrivals / (1.0 - exp(-arrivals))).clamp(1.0, batch.requests);
        let ranks = by_chance.min(pool.worker().dp.into());
        let full = ranks * pool.prompts_in_step(self.input());
        let together = if self.workload.lengths_vary {
            by_chance
        } else {
            batch.requests
        };
        let reading = pool.read(self.input(), together.min(full), ranks, batch, step);

        let all_prompts = batch.requests / reading.prompts * reading.delay;
        let others = all_prompts - reading.delay;
        let busy = others / (all_prompts + self.steps() * step).max(f64::MIN_POSITIVE);
        let waiting =
            (pool.constant(Constant::WaitPrompts) * busy * reading.seconds).min(others / 2.0);
        let at_once = pool.read_all(self.input(), batch.requests, Batch::default(), 0.0);
        let half_of_rush =
            (batch.requests / at_once.prompts * at_once.seconds - reading.seconds).max(0.0) / 2.0;
        let rush = self.rush_share(offered) * half_of_rush;
        // The prompts that a request waits for before its first token do not delay it again.
        let tpot = stalls * self.tpot(step, (others - waiting - rush).max(0.0));
        let served = FRONT_END
            + stalls * (pool.constant(Constant::WaitSteps) * step + reading.seconds + waiting);
        let queue = (offered / running - 1.0) * (reading.seconds + tpot * (self.output() - 1.0));
        let ttft = served + queue + rush;
        Pace {
            tpot: Seconds(tpot),
            ttft: Seconds(ttft),
            steady_ttft: Seconds(served + queue),
            tokens_per_second: self.throughput(offered, ttft, tpot),
            running,
            bound,
            step: parts,
        }
    }

    /// Finds the rate of requests at which the two pools together hold all that are offered.
    fn disaggregated(&self, prefill: &Priced, offered: f64) -> Pace {
        let pool = self.decode;
        let (most_rate, full_step) = prefill.prompt_rate(self.input());
        let alone = prefill.prompt_time(self.input());
        let hand_over = pool.constant(Constant::HandOverMs) * 1e-3 + self.cache_transfer();
        // As the prefill pool fills, its steps grow, and a prompt waits for the one before it.
        let full = full_step * (1.0 + pool.constant(Constant::WaitPrompts));
        let first_token =
            |rate: f64| hand_over + alone + (rate / most_rate).min(1.0) * (full - alone);
        let steps = self.steps().max(1e-3);
        let rate_at = |running: f64| {
            let step = self.decoding(running, self.mean_context()).1.total().0;
            running / (steps * step * pool.stalls(running))
        };
        let (room, limit) = self.admitted(offered);
        let is_possible = |running: f64| {
            let rate = rate_at(running);
            rate <= most_rate && running + rate * first_token(rate) <= offered
        };
        let is_full = is_possible(room);
        let running = if is_full {
            room
        } else {
            bisect(room * 1e-6, room, is_possible)
        };
        let (_, parts) = self.decoding(running, self.mean_context());
        let tpot = self.tpot(parts.total().0 * pool.stalls(running), 0.0);
        let rate = rate_at(running);
        let is_saturated = rate > 0.99 * most_rate;
        let queued = (offered - running) / rate;
        let steady = if is_full || is_saturated {
            queued.max(first_token(rate))
        } else {
            first_token(rate)
        };
        let share = match self.workload.load {
            Load::Burst => 1.0,
            _ => self.rush_share(offered),
        };
        let ttft = steady + share * (hand_over + offered / most_rate / 2.0 - steady).max(0.0);
        Pace {
            tpot: Seconds(tpot),
            ttft: Seconds(ttft),
            steady_ttft: Seconds(steady),
            tokens_per_second: self.throughput(offered, ttft, tpot),
            running,
            bound: match (is_full, is_saturated) {
                (true, _) => limit,
                (false, true) => Bound::Prefill,
                (false, false) => Bound::Concurrency,
            },
            step: parts,
        }
    }

    /// Seconds for a decode rank to fetch its part of a prompt's cache, over the outermost link that may lie between.
    fn cache_transfer(&self) -> f64 {
        let machine = self.decode.planner.cluster().machine();
        let level = machine
            .levels()
            .top_level(self.decode.deployment.devices())
            .unwrap_or(0);
        let link = machine.links()[level];
        let cache = &self.decode.holding.cache;
        let bytes = (cache.global + cache.index + cache.windowed) * self.input() + cache.state;
        bytes / (link.bandwidth().bytes_per_s() * link.efficiency())
    }

    /// Requests run in rounds of as many as there is room for.
    fn burst(&self, offered: f64) -> Pace {
        let pool = self.decode;
        let (running, bound) = self.admitted(offered);
        let (batch, parts) = self.decoding(running, self.mean_context());
        let stalls = pool.stalls(running);
        let step = parts.total().0 * stalls;
        let reading = pool.read_all(self.input(), batch.requests, Batch::default(), 0.0);
        let prompts = stalls * batch.requests / reading.prompts * reading.seconds;
        let round = prompts + self.steps() * step;
        let rounds = floor(offered / running);
        let rest = offered - rounds * running;
        let last_step =
            f64::from(rest > 0.0) * self.decoding(rest, self.mean_context()).1.total().0;
        let total =
            FRONT_END + rounds * round + prompts * rest / running + self.steps() * last_step;
        let rounds_before = rounds * (running * (rounds - 1.0) / 2.0 + rest) / offered;
        let ttft = FRONT_END + rounds_before * round + (prompts + reading.seconds) / 2.0;
        let delay = (prompts - reading.seconds).max(0.0) * (1.0 - running / offered / 2.0);
        Pace {
            tpot: Seconds(self.tpot(step, delay)),
            ttft: Seconds(ttft),
            steady_ttft: Seconds(ttft.min(FRONT_END + pool.prompt_time(self.input()))),
            tokens_per_second: offered * self.output() / total,
            running,
            bound,
            step: parts,
        }
    }

    fn decode_only(&self, offered: f64) -> Pace {
        let (running, bound) = self.admitted(offered);
        let (_, parts) = self.decoding(running, self.input());
        let tpot = self.tpot(parts.total().0 * self.decode.stalls(running), 0.0);
        Pace {
            tpot: Seconds(tpot),
            ttft: Seconds(0.0),
            steady_ttft: Seconds(0.0),
            tokens_per_second: running / tpot,
            running,
            bound,
            step: parts,
        }
    }

    fn prefill_only(&self, offered: f64) -> Pace {
        let pool = self.prefill.unwrap_or(self.decode);
        let each = (offered / pool.lanes()).max(1.0);
        let reading = pool.read_all(self.input(), each, Batch::default(), 0.0);
        let seconds = each / reading.prompts * reading.seconds * pool.stalls(offered);
        Pace {
            tpot: Seconds(0.0),
            ttft: Seconds(seconds),
            steady_ttft: Seconds(seconds),
            tokens_per_second: offered / seconds,
            running: offered,
            bound: Bound::Prefill,
            step: DecodeTime::default(),
        }
    }
}

/// The largest value from `low` to `high` that passes a test which all smaller ones pass.
fn bisect(mut low: f64, mut high: f64, passes: impl Fn(f64) -> bool) -> f64 {
    // The range is halved in its logarithm, to a few parts in a million.
    for _ in 0..22 {
        let middle = libm::sqrt(low * high);
        if passes(middle) {
            low = middle;
        } else {
            high = middle;
        }
    }
    low
}
