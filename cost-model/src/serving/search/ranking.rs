//! A whole plan: the best deployments, and the trade between throughput and latency.

use alloc::vec::Vec;

use shardwright_topology::Seconds;

use crate::serving::{
    Bound, Pace, ServingEstimate, ServingPlanner, ServingRejection, ServingSpace, Workload,
};

/// What [`ServingPlanner::plan`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServingRanking {
    /// The deployments that would start, whether or not they keep the limits.
    pub searched: u64,
    /// Those that keep the limits and serve the most, best first, each with what bounds it.
    pub deployments: Vec<(ServingEstimate, Bound)>,
    /// If none keeps the limits, the one that comes nearest, with a limit that it breaks.
    pub nearest_miss: Option<(ServingEstimate, Bound)>,
    /// If nothing fits, what the nearest worker lacks, with the margin that a search keeps.
    pub too_large: Option<ServingRejection>,
}

impl ServingPlanner {
    /// The `top` deployments of `space` with the most output tokens a second.
    ///
    /// One that leaves devices idle is listed only if it is no better for each device than those before it, so
    /// that the list is in order by both measures.
    ///
    /// # Errors
    /// As [`ServingPlanner::for_each_deployment`], unless it is only memory that is lacking.
    pub fn plan(&self, space: &ServingSpace, top: u32) -> Result<ServingRanking, ServingRejection> {
        let mut all = Vec::new();
        let outcome = self.for_each_deployment(space, |estimate, bound| {
            all.extend(estimate.pace.map(|pace| (*estimate, pace, bound)));
        });
        let too_large = match outcome {
            Err(rejection @ ServingRejection::Memory { .. }) => Some(rejection),
            other => other.map(|()| None)?,
        };
        let searched = all.len() as u64;
        all.sort_by(|(_, a, _), (_, b, _)| {
            (b.tokens_per_second.total_cmp(&a.tokens_per_second))
                .then(a.tpot.0.total_cmp(&b.tpot.0))
        });
        let mut ceiling = f64::MAX;
        let kept = all.iter().filter(|(estimate, pace, _)| {
            let each = estimate.tokens_per_second_per_device().unwrap_or(0.0);
            let is_listed = space.broken_limit(pace).is_none() && each <= ceiling;
            if is_listed {
                ceiling = each;
            }
            is_listed
        });
        let deployments = Vec::from_iter(
            kept.take(top as usize)
                .map(|&(estimate, _, bound)| (estimate, bound)),
        );
        let excess = |pace: &Pace| {
            let over =
                |time: f64, limit: Option<_>| limit.map_or(0.0, |Seconds(limit)| time / limit);
            over(pace.tpot.0, space.max_tpot).max(over(pace.ttft.0, space.max_ttft))
        };
        let nearest = all
            .iter()
            .min_by(|(_, a, _), (_, b, _)| excess(a).total_cmp(&excess(b)));
        Ok(ServingRanking {
            searched,
            nearest_miss: nearest
                .and_then(|(estimate, pace, _)| Some((*estimate, space.broken_limit(pace)?))),
            deployments,
            too_large,
        })
    }

    /// Estimates each deployment of `space` from one client up to the most that it holds, whatever the limits.
    ///
    /// # Errors
    /// As [`ServingPlanner::for_each_deployment`].
    pub fn for_each_load(
        &self,
        space: &ServingSpace,
        mut visit: impl FnMut(&ServingEstimate),
    ) -> Result<(), ServingRejection> {
        let open = ServingSpace {
            max_tpot: None,
            max_ttft: None,
            concurrency: None,
            ..*space
        };
        self.for_each_deployment(&open, |fullest, _| {
            let most = fullest.workload.map(|workload| workload.concurrency);
            for concurrency in
                core::iter::successors(most, |&clients| (clients > 1).then_some(clients * 2 / 3))
            {
                let workload = Workload {
                    concurrency,
                    ..space.workload
                };
                self.estimate(&fullest.deployment, Some(&workload))
                    .iter()
                    .for_each(&mut visit);
            }
        })
    }
}
