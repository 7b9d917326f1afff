//! How long one estimate and one whole search take.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

#[path = "../tests/cost_model/models.rs"]
mod models;

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use models::{deepseek_v3, llama_70b, on_h100};
use shardwright_cost_model::{Estimate, Job, Layout, Space, Zero};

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

criterion_group!(benches, planner);
criterion_main!(benches);
