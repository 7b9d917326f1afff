//! Sizes that the degrees do not divide neatly: KV heads, fp8 blocks, device counts and experts.

use std::collections::BTreeSet;

use shardwright_cost_model::{Architecture, Estimate, Experts, Job, Rejection, Space, Zero};

use crate::models::{deepseek_v3, on_h100};
use crate::{changed, layout};

#[test]
fn a_rank_holds_a_whole_kv_head_when_tp_exceeds_them() {
    let weights = |kv_heads| {
        let model = changed(Architecture::dense(1, 2048, 16, 8192, 1024), |model| {
            model.kv_heads = kv_heads
        });
        on_h100(model, Job::bf16(8, 128, 1))
            .estimate(&layout(|l| l.tp = 8))
            .unwrap()
            .memory
            .weights
            .0
    };
    // Going from two heads a rank to one saves one head of k_proj and of v_proj. Four heads save no
    // more.
    assert_eq!(weights(16) - weights(8), 2 * 2 * 262_144);
    assert_eq!(weights(4), weights(8));
}

#[test]
fn plans_leave_out_cuts_through_fp8_blocks() {
    let dense = changed(Architecture::dense(4, 7168, 128, 18_432, 1024), |model| {
        model.head_dim = 128
    });
    for model in [dense, deepseek_v3()] {
        let widest = |block| {
            let planner = on_h100(
                changed(model, |model| model.fp8_block = block),
                Job::bf16(32, 4096, 32),
            );
            let mut widest = 0;
            planner.for_each_layout(&changed(Space::untuned(), |s| s.cp = Some(1)), |e| {
                widest = e.layout.tp.max(widest)
            });
            (widest, planner.check(&layout(|l| l.tp = 32)))
        };
        assert_eq!(widest(None), (32, Ok(())));
        assert!(matches!(
            widest(Some([128, 128])),
            (
                16,
                Err(Rejection::Fp8Block {
                    width: 18_432,
                    parts: 32,
                    ..
                })
            )
        ));
    }
}

#[test]
fn device_counts_with_odd_factors_still_get_plans() {
    let model = changed(Architecture::dense(28, 896, 28, 3584, 32_000), |model| {
        model.kv_heads = 4
    });
    let legal = (1..=56).filter(|&tp| {
        on_h100(model, Job::bf16(tp, 3584, 1))
            .check(&layout(|l| l.tp = tp))
            .is_ok()
    });
    assert_eq!(legal.collect::<Vec<_>>(), [1, 2, 4, 28]);

    let offered = |devices| {
        let mut best = vec![Estimate::default(); 10_000];
        let found = on_h100(model, Job::bf16(devices, 4096, 24))
            .search(&Space::untuned(), &mut best)
            .found;
        best[..found]
            .iter()
            .map(|e| (e.layout.tp, e.layout.pp, e.dp))
            .collect::<BTreeSet<_>>()
    };
    assert!(offered(8).contains(&(4, 2, 1)) && offered(8).iter().all(|grid| grid.0 != 8));
    assert_eq!(offered(3), BTreeSet::from([(1, 1, 3), (1, 3, 1)]));
    let stages = on_h100(model, Job::bf16(3, 4096, 24))
        .stages(&layout(|l| l.pp = 3))
        .unwrap()
        .chunks();
    assert!(stages.map(|layers| layers.len()).eq([9, 10, 9]));
}

#[test]
fn experts_have_their_own_divisors() {
    let mut model = Architecture::dense(32, 4096, 32, 14_336, 32_000);
    model.kv_heads = 8;
    model.experts = Some(Experts::routed(8, 2, 14_336));
    let planner = on_h100(model, Job::bf16(8, 4096, 8));
    assert_eq!(planner.model().parameters().0, 46_702_792_704);
    let estimate = planner
        .estimate(&layout(|l| {
            l.tp = 2;
            l.ep = 8;
            l.etp = Some(1);
            l.zero = Zero::Optimizer;
        }))
        .unwrap();
    let memory = estimate.memory;
    assert_eq!(
        memory.weights.0,
        2 * (5_637_144_576 + 802_160_640 + 1_314_816)
    );
    assert_eq!(
        memory.weights.0 + memory.gradients.0 + memory.optimizer.0,
        108_699_881_472
    );
    assert!(!estimate.fits());
}
