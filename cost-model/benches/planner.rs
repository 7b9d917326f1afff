//! How long one estimate and one whole search take.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

#[path = "../tests/cost_model/models.rs"]
mod models;

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use models::{deepseek_v3, llama_70b, on_h100};
use shardwright_cost_model::serving::{ServingEstimate, ServingPlanner, ServingSpace, WeightType};
use shardwright_cost_model::{Estimate, Job, Layout, Model, Space, Zero};
use shardwright_topology::{Preset, Seconds};

fn planner(criterion: &mut Criterion) {
    let llama = on_h100(llama_70b(), Job::bf16(256, 4096, 1024));
    let deepseek = on_h100(deepseek_v3(), Job::bf16(16_384, 4096, 16_384));
    let (mut dense, mut sparse) = (Layout::default(), Layout::default());
    dense.tp = 8;
    dense.pp = 4;
    dense.vpp = 5;
    dense.zero = Zero::Optimizer;
    sparse.tp = 2;
    sparse.pp = 16;
    sparse.vpp = 2;
    sparse.ep = 64;
    sparse.zero = Zero::Optimizer;

    sparse.etp = Some(1);

    for (name, planner, layout) in [
        ("llama-70b on 256", llama, dense),
        ("deepseek-v3 on 16384", deepseek, sparse),
    ] {
        let mut group = criterion.benchmark_group(name);
        group.bench_function("estimate", |b| {
            b.iter(|| black_box(&planner).estimate(black_box(&layout)).unwrap())
        });
        let tuned = planner.best(&Space::tuned()).unwrap().layout;
        group.bench_function("estimate of the tuned pick", |b| {
            b.iter(|| black_box(&planner).estimate(black_box(&tuned)).unwrap())
        });
        let mut best = [Estimate::default(); 10];
        group.sample_size(10).bench_function("search", |b| {
            b.iter(|| planner.search(black_box(&Space::tuned()), &mut best))
        });
    }
}

fn serving(criterion: &mut Criterion) {
    let model = Model::new(deepseek_v3()).unwrap();
    let planner = ServingPlanner::new(model.into(), &Preset::named("h200").unwrap().cluster());
    let mut space = ServingSpace::new(128, 4000, 1000);
    space.fixed.weights = WeightType::Fp8;
    space.max_tpot = Some(Seconds(0.05));
    let mut group = criterion.benchmark_group("serving deepseek-v3 on 128");
    for (name, has_prefill) in [("estimate", false), ("estimate with a prefill pool", true)] {
        let mut last = None;
        let keep = |found: &ServingEstimate, _| {
            if found.deployment.prefill.is_some() == has_prefill {
                last = Some(*found);
            }
        };
        planner.for_each_deployment(&space, keep).unwrap();
        let found = last.unwrap();
        group.bench_function(name, |b| {
            b.iter(|| {
                black_box(&planner).estimate(black_box(&found.deployment), found.workload.as_ref())
            })
        });
    }
    group.sample_size(10).bench_function("search", |b| {
        b.iter(|| planner.for_each_deployment(black_box(&space), |found, _| _ = black_box(found)))
    });
}

criterion_group!(benches, planner, serving);
criterion_main!(benches);
