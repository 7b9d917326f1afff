//! The deployments that serve the most within limits on latency.

mod shapes;

use shardwright_topology::Seconds;

use super::estimate::Priced;
use super::load::Loaded;
use super::rules::MOST;
use super::{
    Bound, Deployment, Engine, Pace, Pool, Role, ServingEstimate, ServingPlanner, ServingRejection,
    Workload,
};

/// The shapes of prefill workers that are tried with each decode worker.
const PREFILL_SHAPES: usize = 6;
/// A plan is for a service that runs on, so its test is so long that the opening rush does not count.
const ENDLESS: u32 = 1_000_000_000;

/// The pools to search: each `Some` pins a choice, and each `None` leaves it open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolSpace {
    /// Pins the number of workers.
    pub workers: Option<u32>,
    /// Pins attention's tensor degree.
    pub tp: Option<u32>,
    /// Pins attention's replicas.
    pub dp: Option<u32>,
    /// Pins the stages.
    pub pp: Option<u32>,
    /// Pins the expert degree.
    pub ep: Option<u32>,
}

/// The deployments to search.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ServingSpace {
    /// The devices that may be used.
    pub devices: u32,
    /// What a search never changes: the types, speculation, stated limits and the decode worker's module degrees
    /// and redundant experts. Its engine and its other degrees are not read.
    pub fixed: Deployment,
    /// Pins the engine. `None` tries those that are [usual](Engine::usual_on) on the cluster.
    pub engine: Option<Engine>,
    /// The workers that generate.
    pub decode: PoolSpace,
    /// The workers that only read prompts. To pin any of their choices is to ask for them.
    pub prefill: PoolSpace,
    /// Pins whether there are such workers.
    pub disaggregated: Option<bool>,
    /// The requests. Their concurrency is not read.
    pub workload: Workload,
    /// Pins the concurrency. `None` finds the most that keeps the limits, with no request left to queue.
    pub concurrency: Option<u32>,
    /// The longest time per output token.
    pub max_tpot: Option<Seconds>,
    /// The longest time to the first token.
    pub max_ttft: Option<Seconds>,
}

impl ServingSpace {
    /// Every deployment in bf16 on so many devices, for a service that runs on.
    pub fn new(devices: u32, input_len: u32, output_len: u32) -> Self {
        let mut workload = Workload::closed(input_len, output_len, 1);
        workload.requests = Some(ENDLESS);
        Self {
            devices,
            fixed: Deployment::of(Engine::Vllm),
            engine: None,
            decode: PoolSpace::default(),
            prefill: PoolSpace::default(),
            disaggregated: None,
            workload,
            concurrency: None,
            max_tpot: None,
            max_ttft: None,
        }
    }

    /// The limit on latency that a pace breaks, if any.
    pub fn broken_limit(&self, pace: &Pace) -> Option<Bound> {
        let limits = [
            (self.max_tpot, pace.tpot, Bound::Tpot),
            (self.max_ttft, pace.ttft, Bound::Ttft),
        ];
        let broken = limits
            .into_iter()
            .find(|(limit, time, _)| limit.is_some_and(|limit| time.0 > limit.0));
        broken.map(|(.., bound)| bound)
    }

    /// The most clients that the pools serve within the limits, their pace, and what bounds them.
    fn most_clients(&self, decode: &Priced, prefill: Option<&Priced>) -> (u32, Pace, Bound) {
        let pace_at = |concurrency| {
            let workload = &Workload {
                concurrency,
                ..self.workload
            };
            Loaded {
                decode,
                prefill,
                workload,
            }
            .pace()
        };
        if let Some(concurrency) = self.concurrency {
            let pace = pace_at(concurrency);
            return (
                concurrency,
                pace,
                self.broken_limit(&pace).unwrap_or(pace.bound),
            );
        }
        let ranks = f64::from(decode.pool.workers) * f64::from(decode.worker().dp);
        // Requests that outgrow the cache are thrown out and read again, so each has room for its whole length.
        let held = libm::floor(decode.requests_held(self.workload.total_len().into())) * ranks;
        let obstacle = |pace: &Pace| {
            let overflows = (pace.running > held).then_some(Bound::Cache);
            let queues = Some(pace.bound).filter(|&bound| bound != Bound::Concurrency);
            self.broken_limit(pace).or(overflows).or(queues)
        };
        let mut best = (1, pace_at(1));
        if let Some(bound) = obstacle(&best.1) {
            return (1, best.1, bound);
        }
        let most = held.min(f64::from(decode.max_num_seqs) * ranks);
        // Beside those that decode, a disaggregated deployment has requests in its prefill pool.
        let mut high =
            ((most * if prefill.is_some() { 64.0 } else { 1.0 }) as u32).clamp(1, MOST - 1) + 1;
        let mut bound = obstacle(&pace_at(high)).unwrap_or(Bound::Concurrency);
        while high - best.0 > 1 + best.0 / 512 {
            let middle = (libm::sqrt(f64::from(best.0) * f64::from(high)) as u32)
                .clamp(best.0 + 1, high - 1);
            let pace = pace_at(middle);
            match obstacle(&pace) {
                None => best = (middle, pace),
                Some(found) => (high, bound) = (middle, found),
            }
        }
        (best.0, best.1, bound)
    }
}

impl Priced<'_> {
    fn with_workers(mut self, workers: u32) -> Self {
        self.pool.workers = workers;
        self
    }
}

/// One search, for one engine.
struct Search<'a, V> {
    planner: &'a ServingPlanner,
    space: &'a ServingSpace,
    base: Deployment,
    visit: V,
    /// Why the worker that came nearest to starting would not.
    rejection: Option<ServingRejection>,
}

impl<'a, V: FnMut(&ServingEstimate, Bound)> Search<'a, V> {
    /// Estimates the pools at their best concurrency, with the limits that their launch flags will state.
    fn offer(&mut self, decode: &Priced, prefill: Option<&Priced>) {
        let mut decode = *decode;
        decode.deployment.decode = decode.pool;
        decode.deployment.prefill = prefill.map(|pool| pool.pool);
        let (concurrency, _, bound) = self.space.most_clients(&decode, prefill);
        let mut deployment = decode.deployment;
        // An engine that admitted more than was planned would break the limit on the time per token.
        let each = concurrency.div_ceil(decode.pool.workers * decode.worker().dp);
        deployment
            .limits
            .max_num_seqs
            .get_or_insert(each.min(decode.max_num_seqs));
        let workload = Workload {
            concurrency,
            ..self.space.workload
        };
        match self.planner.estimate(&deployment, Some(&workload)) {
            Ok(estimate) if estimate.starts() => (self.visit)(&estimate, bound),
            Ok(ServingEstimate { rejection, .. }) => self.rejection = self.rejection.or(rejection),
            Err(rejection) => self.rejection = self.rejection.or(Some(rejection)),
        }
    }

    fn aggregated(&mut self) {
        let space = self.space;
        self.for_each_worker(Role::Decode, None, |search, decode| {
            let workers = space
                .decode
                .workers
                .unwrap_or(space.devices / decode.worker().devices());
            search.offer(&decode.with_workers(workers), None);
        });
    }

    /// The prefill workers that read the most for each device, among those quick enough, and the quickest of all.
    fn prefill_shapes(&mut self) -> [Option<Priced<'a>>; PREFILL_SHAPES] {
        let input = f64::from(self.space.workload.input_len);
        let limit = self.space.max_ttft.map_or(f64::MAX, |limit| limit.0);
        let mut best: [Option<(f64, Priced)>; PREFILL_SHAPES] = [None; PREFILL_SHAPES];
        let score = |kept: &Option<(f64, Priced)>| kept.as_ref().map_or(f64::MIN, |kept| kept.0);
        self.for_each_worker(Role::Prefill, None, |_, pool| {
            let (rate, full_step) = pool.prompt_rate(input);
            // Under a limit, a worker with long steps cannot be kept busy.
            let usable = (limit / (2.0 * full_step)).min(1.0);
            let reach = usable * rate / f64::from(pool.worker().devices());
            let speed = -pool.prompt_time(input);
            let [quickest, smallest, others @ ..] = &mut best;
            let size = reach / (1.0 + reach) - f64::from(pool.worker().devices());
            let worst = others
                .iter_mut()
                .min_by(|a, b| score(a).total_cmp(&score(b)));
            for (place, merit) in [
                (Some(quickest), speed),
                (Some(smallest), size),
                (worst, reach),
            ] {
                if let Some(place) = place.filter(|place| merit > score(place)) {
                    *place = Some((merit, *pool));
                }
            }
        });
        let pools = best.map(|kept| kept.map(|(_, pool)| pool));
        let is_new = |at: usize, pool: &Priced| {
            pools[..at]
                .iter()
                .flatten()
                .all(|other| other.pool != pool.pool)
        };
        core::array::from_fn(|at| pools[at].filter(|pool| is_new(at, pool)))
    }

    fn disaggregated(&mut self) {
        for prefill in self.prefill_shapes().iter().flatten() {
            self.for_each_worker(Role::Decode, Some(prefill.pool), |search, decode| {
                search.split(decode, prefill)
            });
        }
    }

    /// Offers the split of the devices between two shapes of workers that serves the most.
    fn split(&mut self, decode: &Priced, prefill: &Priced) {
        let space = self.space;
        let (size, prefill_size) = (decode.worker().devices(), prefill.worker().devices());
        let reserved = prefill_size.saturating_mul(space.prefill.workers.unwrap_or(1));
        let most = space.devices.saturating_sub(reserved) / size;
        let pools = |workers: u32| {
            let readers = space
                .prefill
                .workers
                .unwrap_or((space.devices - workers * size) / prefill_size);
            (decode.with_workers(workers), prefill.with_workers(readers))
        };
        let served = |workers| {
            let (decode, prefill) = pools(workers);
            let (_, pace, _) = space.most_clients(&decode, Some(&prefill));
            if space.broken_limit(&pace).is_some() {
                0.0
            } else {
                pace.tokens_per_second
            }
        };
        let (mut low, mut high) = space
            .decode
            .workers
            .map_or((1, most), |workers| (workers, workers));
        if most == 0 || high > most {
            return;
        }
        // Throughput rises with the decode workers until the prefill pool cannot feed them.
        while high - low > 1 {
            let third = (high - low) / 3;
            if served(low + third) < served(high - third) {
                low += third + 1;
            } else {
                high -= third + 1;
            }
        }
        let workers = if low < high && served(low) < served(high) {
            high
        } else {
            low
        };
        let (decode, prefill) = pools(workers);
        self.offer(&decode, Some(&prefill));
    }
}

impl ServingPlanner {
    /// Estimates the deployments of `space` that would start, each at its best concurrency and with what bounds
    /// it. One that cannot keep the limits comes with a single client. It allocates nothing.
    ///
    /// Every worker is tried alone. With a prefill pool, each is tried with a few shapes of prefill workers, in
    /// the best split of the devices. A worker must fit by more than the estimate's error.
    ///
    /// # Errors
    /// If a number is out of range, or nothing would start, with the reason of a worker that came nearest.
    pub fn for_each_deployment(
        &self,
        space: &ServingSpace,
        mut visit: impl FnMut(&ServingEstimate, Bound),
    ) -> Result<(), ServingRejection> {
        self.check_space(space)?;
        let usual = Engine::usual_on(self.cluster().device().maker());
        let wants_prefill = (space.prefill != PoolSpace::default()).then_some(true);
        let disaggregated = space.disaggregated.or(wants_prefill);
        let mut any = false;
        let mut rejection = None;
        for &engine in space.engine.as_ref().map_or(usual, core::slice::from_ref) {
            let mut search = Search {
                planner: self,
                space,
                base: Deployment {
                    engine,
                    prefill: None,
                    ..space.fixed
                },
                visit: |estimate: &ServingEstimate, bound| {
                    any = true;
                    visit(estimate, bound);
                },
                rejection,
            };
            if disaggregated != Some(true) {
                search.aggregated();
            }
            if disaggregated.unwrap_or(engine.has_flags_for_pools()) {
                search.disaggregated();
            }
            rejection = search.rejection;
        }
        let least = |pool: PoolSpace| {
            [pool.workers, pool.tp, pool.dp, pool.pp]
                .into_iter()
                .flatten()
                .fold(1, u32::saturating_mul)
        };
        let prefill = u32::from(disaggregated == Some(true)) * least(space.prefill);
        let needed = least(space.decode)
            .max(space.decode.ep.unwrap_or(1))
            .saturating_add(prefill);
        let too_few = ServingRejection::TooFewDevices {
            needed: needed.max(space.devices + 1),
            present: space.devices,
        };
        match rejection.filter(|_| needed <= space.devices) {
            _ if any => Ok(()),
            Some(rejection) => Err(rejection),
            None => Err(too_few),
        }
    }

    fn check_space(&self, space: &ServingSpace) -> Result<(), ServingRejection> {
        let mut whole = Deployment {
            prefill: None,
            ..space.fixed
        };
        ServingRejection::unless_count("devices", space.devices)?;
        whole.decode = Pool {
            workers: space.devices,
            ..Pool::default()
        };
        whole.decode.worker.modules = space.fixed.decode.worker.modules;
        whole.decode.worker.redundant_experts = space.fixed.decode.worker.redundant_experts;
        let workload = Workload {
            concurrency: space.concurrency.unwrap_or(1),
            ..space.workload
        };
        for pool in [space.decode, space.prefill] {
            let pins = [
                ("workers", pool.workers),
                ("tp", pool.tp),
                ("dp", pool.dp),
                ("pp", pool.pp),
                ("ep", pool.ep),
            ];
            pins.into_iter()
                .try_for_each(|(what, pin)| ServingRejection::unless_count(what, pin))?;
        }
        for (what, limit) in [
            ("max_tpot_ms", space.max_tpot),
            ("max_ttft_ms", space.max_ttft),
        ] {
            ServingRejection::unless_within(
                what,
                limit.map_or(1.0, |limit| limit.0 * 1e3),
                1e-3..=1e12,
            )?;
        }
        self.check_ranges(&whole, Some(&workload))
    }
}

#[cfg(feature = "alloc")]
mod ranking;
#[cfg(feature = "alloc")]
pub use ranking::ServingRanking;
