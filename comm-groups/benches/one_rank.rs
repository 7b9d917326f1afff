//! One rank's groups in a job of a million.

#![allow(missing_docs, reason = "criterion's macros make undocumented items")]

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism, Plan, Rank};

const WORLD: u32 = 1 << 20;

fn plan(world: u32) -> Plan<'static> {
    let degrees = Parallelism {
        tp: 8,
        cp: 4,
        pp: 16,
        ep: 64,
        etp: Some(2),
    };
    let meshes = Meshes::new(world, black_box(degrees), AxisOrder::default()).unwrap();
    let mut plan = Plan::new(world).unwrap();
    plan.add_usual(&meshes).unwrap();
    plan
}

fn visit(plan: &Plan<'_>) {
    plan.memberships(black_box(Rank(1_000_003)))
        .for_each(|place| {
            black_box(place);
        });
}

fn one_rank(criterion: &mut Criterion) {
    let from_degrees = || visit(&plan(black_box(WORLD)));
    assert_eq!(allocation_counter::measure(from_degrees).count_total, 0);
    criterion.bench_function("one rank of 1,048,576, from the degrees", |b| {
        b.iter(from_degrees)
    });
    let ready = plan(WORLD);
    criterion.bench_function("one rank of 1,048,576, from a plan", |b| {
        b.iter(|| visit(&ready))
    });
    criterion.bench_function("fingerprint of 1,048,576", |b| {
        b.iter(|| ready.fingerprint())
    });
}

criterion_group!(benches, one_rank);
criterion_main!(benches);
