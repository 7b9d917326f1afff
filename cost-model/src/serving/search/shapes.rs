//! The shapes of workers that a search tries.

use core::num::NonZeroU32;

use shardwright_topology::factor::{divisors, gcd};

use super::Search;
use crate::serving::estimate::Priced;
use crate::serving::rules::with_blocks;
use crate::serving::{
    Bound, Engine, ModuleDegrees, Pool, Role, ServingEstimate, ServingPlanner, ServingRejection,
    WeightType, Worker,
};

/// The widest stage and the longest pipeline that are tried unasked.
const MOST_IN_STAGE: u32 = 512;
const MOST_STAGES: u32 = 8;
/// The blocks in which models with experts are published in fp8.
const USUAL_BLOCK: [u32; 2] = [128, 128];

/// The pinned value, or else the open ones.
fn choices(pin: Option<u32>, open: impl Iterator<Item = u32>) -> impl Iterator<Item = u32> {
    pin.into_iter().chain(open.filter(move |_| pin.is_none()))
}

fn divisors_of(count: u32) -> impl Iterator<Item = u32> {
    NonZeroU32::new(count)
        .into_iter()
        .flat_map(|count| divisors(count, ..))
}

impl ServingPlanner {
    /// The devices under one operating system. In a rack of GB200s, that is a tray.
    pub(in crate::serving) fn per_host(&self) -> u32 {
        match self.cluster().machine().levels().per_server() {
            Some(17..) => 4,
            Some(devices) => devices,
            None => u32::MAX,
        }
    }
}

impl<'a, V: FnMut(&ServingEstimate, Bound)> Search<'a, V> {
    /// Visits a pool of one worker for each shape that starts in that role, beside the `prefill` pool.
    pub(super) fn for_each_worker(
        &mut self,
        role: Role,
        prefill: Option<Pool>,
        mut visit: impl FnMut(&mut Self, &Priced<'a>),
    ) {
        let (space, shape) = (self.space, *self.planner.served.model.architecture());
        let pins = if role == Role::Prefill {
            space.prefill
        } else {
            space.decode
        };
        let room = space.devices / pins.workers.unwrap_or(1);
        let host = self.planner.per_host();
        // A prefill worker has no pipeline, and in a dense model attention's replicas are just more workers.
        let most_stages = if role == Role::Prefill {
            1
        } else {
            MOST_STAGES
        };
        let most_replicas = if shape.experts.is_some() {
            MOST_IN_STAGE
        } else {
            1
        };
        for tp in choices(pins.tp, divisors_of(shape.heads)) {
            for dp in choices(pins.dp, 1..=most_replicas.min(room.min(MOST_IN_STAGE) / tp)) {
                let stage = tp.saturating_mul(dp);
                for pp in choices(pins.pp, 1..=most_stages) {
                    let size = stage.saturating_mul(pp);
                    // Engines give every host of a worker the same number of ranks, so workers must tile the hosts.
                    let fills_hosts = space.devices <= host
                        || host.is_multiple_of(size)
                        || size.is_multiple_of(host);
                    let is_pinned = pins.tp.is_some() && (pins.dp.is_some() || pins.pp.is_some());
                    // Unasked, a pipeline only joins hosts or devices with slow links: little backs anything else.
                    let is_usual = fills_hosts
                        && (pp == 1 || pins.pp.is_some() || self.suits_pipeline(stage, dp));
                    if size > room || !(is_usual || is_pinned) {
                        continue;
                    }
                    let most_ep = shape.experts.map_or(1, |_| stage);
                    let open = divisors_of(most_ep).filter(|&ep| ep == 1 || ep == stage || dp == 1);
                    for ep in choices(pins.ep, open) {
                        let worker = Worker {
                            tp,
                            dp,
                            pp,
                            ep,
                            ..Worker::default()
                        };
                        for worker in self
                            .with_modules(role, worker, prefill.is_some())
                            .into_iter()
                            .flatten()
                        {
                            if let Some(pool) = self.priced(role, worker, prefill) {
                                visit(self, &pool);
                            }
                        }
                    }
                }
            }
        }
    }

    fn suits_pipeline(&self, stage: u32, dp: u32) -> bool {
        let links = self.planner.cluster().machine().links();
        let is_slow = links[0].bandwidth().gb_per_s() < 100.0;
        let fills_server = self.planner.cluster().machine().levels().per_server() == Some(stage);
        let cannot_widen = !self
            .planner
            .served
            .model
            .architecture()
            .heads
            .is_multiple_of(2 * stage);
        let is_uneven_job =
            !self.space.devices.is_power_of_two() && self.space.devices < self.planner.per_host();
        dp == 1 && (is_slow || fills_server || cannot_widen || is_uneven_job)
    }

    /// The worker with the stated degrees of its modules. If there are none, also with the large modules cut
    /// across attention's replicas, where the engine can.
    fn with_modules(
        &self,
        role: Role,
        mut worker: Worker,
        is_decode_only: bool,
    ) -> [Option<Worker>; 2] {
        let fixed = self.space.fixed.decode.worker;
        if role == Role::Decode {
            worker.modules = fixed.modules;
            worker.redundant_experts = fixed.redundant_experts;
        }
        let is_open =
            role == Role::Decode && fixed.modules == ModuleDegrees::default() && worker.tp == 1;
        let across = |most| Some(gcd(worker.dp, most)).filter(|&degree| is_open && degree > 1);
        let cuts_attention = self.base.engine == Engine::CannRecipes || is_decode_only;
        let modules = ModuleDegrees {
            o_proj: across(8).filter(|_| cuts_attention),
            dense: across(4),
            embed: across(16),
            lmhead: across(16),
            shared: None,
        };
        let can_cut = matches!(self.base.engine, Engine::CannRecipes | Engine::VllmAscend)
            && modules.embed.is_some();
        [
            Some(worker),
            can_cut.then_some(Worker { modules, ..worker }),
        ]
    }

    /// A pool of one such worker, if it starts and fits with a margin.
    fn priced(&mut self, role: Role, worker: Worker, prefill: Option<Pool>) -> Option<Priced<'a>> {
        let pool = Pool { workers: 1, worker };
        let mut deployment = self.base;
        (deployment.decode, deployment.prefill) = match role {
            Role::Prefill => (Pool::default(), Some(pool)),
            Role::Decode => (pool, prefill),
        };
        let workload = Some(&self.space.workload);
        let priced = Priced::new(self.planner, &deployment, role, workload);
        let verdict = priced
            .check(workload)
            .and_then(|()| self.check_unasked(&priced));
        let Err(rejection) = verdict.and_then(|()| priced.check_memory_with_margin()) else {
            return Some(priced);
        };
        // A worker that only lacks memory is nearer to starting than one that breaks a rule.
        let distance = |rejection: &ServingRejection| match *rejection {
            ServingRejection::Memory { short_gib, .. } => short_gib,
            _ => f64::MAX,
        };
        if self
            .rejection
            .is_none_or(|nearest| distance(&rejection) < distance(&nearest))
        {
            self.rejection = Some(rejection);
        }
        None
    }

    /// A config need not be that of the checkpoint that will be served, so experts in fp8 are only cut where the
    /// usual blocks allow, unless their degree is pinned.
    fn check_unasked(&self, pool: &Priced) -> Result<(), ServingRejection> {
        let pins = if pool.role == Role::Prefill {
            self.space.prefill
        } else {
            self.space.decode
        };
        let shape = pool.model().architecture();
        let has_blocks = shape
            .experts
            .is_some_and(|experts| experts.width.is_multiple_of(USUAL_BLOCK[0]));
        if self.base.weights == WeightType::Fp8
            && has_blocks
            && shape.fp8_block.is_none()
            && pins.ep.is_none()
        {
            pool.check_shapes(&with_blocks(pool.model(), Some(USUAL_BLOCK)))?;
        }
        Ok(())
    }
}
