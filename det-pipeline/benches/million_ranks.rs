//! Building a schedule for 1,048,576 ranks and taking the first step of a stage.
#![allow(missing_docs, reason = "criterion's macros define public items")]

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use shardwright_det_pipeline::{Access, DType, Form, Job, Reduction, Shape};

const RANK: u32 = 777_777;

fn job() -> Job<'static> {
    let shape = Shape::new(black_box(131_072), black_box(8)).unwrap();
    // This form has the most stages to find a step among.
    Job::all_reduce(shape, Reduction::sum(DType::F32), black_box(1 << 32)).with_form(Form::Serial)
}

fn first_step(criterion: &mut Criterion) {
    let servers = u64::from(job().shape().servers());
    for (name, stage) in [
        ("first", 0),
        ("exchange", servers / 2),
        ("total", servers),
        ("gather", servers * 3 / 2),
    ] {
        criterion.bench_function(&format!("lowered/{name}"), |bencher| {
            bencher.iter(|| {
                let schedule = job().lower().unwrap();
                black_box(
                    schedule
                        .rank(black_box(RANK))
                        .unwrap()
                        .stage(black_box(stage))
                        .next()
                        .unwrap(),
                );
            });
        });
        criterion.bench_function(&format!("shared/{name}"), |bencher| {
            bencher.iter(|| {
                let schedule = job().schedule(Access::Everything).unwrap();
                black_box(
                    schedule
                        .rank(black_box(RANK))
                        .unwrap()
                        .stage(black_box(stage))
                        .next()
                        .unwrap(),
                );
            });
        });
    }
}

criterion_group!(benches, first_step);
criterion_main!(benches);
