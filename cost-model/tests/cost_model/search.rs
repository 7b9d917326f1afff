//! The search against brute force.

use proptest::prelude::*;
use shardwright_cost_model::{Estimate, Job, Layout, PipelineSchedule, Recompute, Space, Zero};
use shardwright_topology::Bytes;

use crate::models::{llama_70b, on_h100};
use crate::strategies::{cases, recipes};
use crate::{changed, layout};

fn key(estimate: &Estimate) -> (f64, Bytes) {
    (estimate.time.total().0, estimate.memory.total())
}

proptest! {
    #![proptest_config(crate::seeded(60))]

    #[test]
    fn pruned_search_equals_brute_force(case in cases(), devices in 1u32..13, top in 0usize..6, share in 0.0..1.2) {
        let planner = changed(case, |case| (case.job.devices, case.job.global_batch) = (devices, 2 * devices))
            .planner();
        let mut space = changed(Space::untuned(), |space| space.offload = Some(case.layout.offload));
        let mut all = Vec::new();
        planner.for_each_layout(&space, |estimate| all.push(*estimate));
        for estimate in &all {
            prop_assert_eq!(planner.check(&estimate.layout), Ok(()));
            prop_assert_eq!(planner.estimate(&estimate.layout), Ok(*estimate));
        }
        // The memory limit falls among the layouts, and now and then below them all.
        let mut sizes: Vec<Bytes> = all.iter().map(|estimate| estimate.memory.total()).collect();
        sizes.sort();
        let limit = sizes.get((share * sizes.len() as f64) as usize).copied().unwrap_or(Bytes(1))
            .min(planner.usable_memory());
        space.margin = false;
        space.headroom = Bytes(planner.usable_memory().0 - limit.0);

        let mut best = vec![Estimate::default(); top];
        let report = planner.search(&space, &mut best);
        prop_assert_eq!(report.searched, all.len() as u64);
        all.retain(|estimate| estimate.memory.total() <= limit);
        all.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap());
        prop_assert_eq!(&best[..report.found], &all[..top.min(all.len())]);
        let nearest = report.nearest_miss.map(|nearest| nearest.memory.total());
        prop_assert_eq!(nearest, sizes.first().copied().filter(|_| all.is_empty()));
    }

    #[test]
    fn tuned_search_equals_brute_force(case in recipes(), devices in 1u32..13, top in 1usize..6, share in 0.0..1.0) {
        let planner = changed(case, |case| (case.job.devices, case.job.global_batch) = (devices, 4 * devices))
            .planner();
        let mut space = changed(Space::tuned(), |space| space.offload = Some(case.layout.offload));
        let mut sizes = Vec::new();
        planner.for_each_layout(&space, |estimate| sizes.push(estimate.memory.total()));
        sizes.sort();
        // The limit is low among the layouts, so that most must be tuned to meet it.
        let limit = sizes.get((share * share * sizes.len() as f64) as usize).map_or(1, |size| size.0 / 10 * 9);
        let limit = Bytes(limit).min(planner.usable_memory());
        space.margin = false;
        space.headroom = Bytes(planner.usable_memory().0 - limit.0);
        let mut all = Vec::new();
        planner.for_each_layout(&space, |estimate| all.push(*estimate));
        for estimate in &all {
            prop_assert_eq!(planner.check(&estimate.layout), Ok(()));
            prop_assert_eq!(planner.estimate(&estimate.layout), Ok(*estimate));
        }

        let mut best = vec![Estimate::default(); top];
        let report = planner.search(&space, &mut best);
        prop_assert_eq!(report.searched, all.len() as u64);
        all.retain(|estimate| estimate.memory.total() <= limit);
        all.sort_by(|a, b| key(a).partial_cmp(&key(b)).unwrap());
        prop_assert_eq!(&best[..report.found], &all[..top.min(all.len())]);

        // Tuning loses nothing that the plain search finds.
        let plain = planner.best(&changed(space, |space| (space.tune, space.loss_chunks) = (false, Some(1))));
        if let Some(plain) = plain.filter(|plain| plain.layout.schedule == PipelineSchedule::OneFOneB) {
            prop_assert!(report.found > 0 && key(&best[0]).0 <= key(&plain).0 * (1.0 + 1e-9), "{}", plain.layout);
        }
    }
}

#[test]
fn no_plain_layout_beats_the_winner() {
    let planner = on_h100(llama_70b(), Job::bf16(48, 4096, 96));
    let mut best = [Estimate::default()];
    assert_eq!(planner.search(&Space::untuned(), &mut best).found, 1);
    let mut fitting = 0;
    for (tp, pp) in (1..=48).flat_map(|tp| (1..=48).map(move |pp| (tp, pp))) {
        for (micro_batch, &zero) in
            (1..=8).flat_map(|size| Zero::ALL.iter().map(move |zero| (size, zero)))
        {
            for &recompute in crate::PLAIN_RECOMPUTES {
                let rival = layout(|l| {
                    l.tp = tp;
                    l.pp = pp;
                    l.micro_batch = micro_batch;
                    l.zero = zero;
                    l.recompute = recompute;
                });
                if let Some(rival) = planner
                    .check(&rival)
                    .and_then(|()| planner.estimate(&rival))
                    .ok()
                    .filter(Estimate::fits)
                {
                    assert!(
                        rival.time.total() >= best[0].time.total(),
                        "{} wins",
                        rival.layout
                    );
                    fitting += 1;
                }
            }
        }
    }
    assert!(fitting > 50);
}

#[test]
fn pinned_choices_hold_and_impossible_ones_are_explained() {
    let planner = on_h100(llama_70b(), Job::bf16(96, 4096, 192));
    let space = changed(Space::untuned(), |s| {
        s.tp = Some(8);
        s.vpp = Some(3);
        s.recompute = Some(Recompute::Full);
    });
    let mut best = [Estimate::default(); 20];
    assert_eq!(planner.search(&space, &mut best).found, 20);
    assert!(best.iter().all(|e| matches!(
        e.layout,
        Layout {
            tp: 8,
            vpp: 3,
            recompute: Recompute::Full,
            ..
        }
    )));

    let why = |change: fn(&mut Space)| {
        planner
            .search(&changed(Space::untuned(), change), &mut [])
            .rejection
            .unwrap()
            .to_string()
    };
    assert_eq!(
        why(|s| s.tp = Some(3)),
        "tp is 3, which does not divide the 64 attention heads"
    );
    assert_eq!(
        why(|s| s.pp = Some(5)),
        "tp × cp × pp is 5, which does not divide the 96 devices"
    );
    assert_eq!(
        why(|s| s.ep = Some(2)),
        "ep is above 1, but the model has no experts"
    );
    assert!(why(|s| s.micro_batch = Some(5)).contains("192 sequences"));
    assert!(
        why(|s| (s.pp, s.zero) = (Some(2), Some(Zero::Gradients)))
            .contains("ZeRO-2 under a pipeline")
    );
}
