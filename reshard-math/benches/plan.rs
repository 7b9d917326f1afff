//! The time for one rank's whole plan: built from nothing, then every send and receive.
#![allow(missing_docs, reason = "criterion's macros define public functions")]

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use shardwright_reshard_math::{Layout, LayoutError, Mesh, Plan, Ranks, SourceChoice, Split};

const SHAPE: [u64; 2] = [1 << 24, 8192];

/// Rows over the last axis of each mesh, with the targets on ranks of their own.
fn one_rank(source: &[u32], target: &[u32]) -> Result<usize, LayoutError> {
    let rows = |mesh: &[u32]| {
        Layout::new(
            &SHAPE,
            Mesh::new(mesh)?,
            &[Split::chunks(0, mesh.len() - 1)],
        )
    };
    let (source, target) = (rows(source)?, rows(target)?);
    let first_target = source.mesh().positions();
    let plan = Plan::new(&source, &target)?
        .with_ranks(
            Ranks::starting_at(source.mesh(), 0)?,
            Ranks::starting_at(target.mesh(), first_target)?,
        )?
        .with_choice(SourceChoice::Spread);
    Ok(plan
        .sends(77)?
        .chain(plan.receives(first_target + 3)?)
        .map(black_box)
        .count())
}

fn plans(criterion: &mut Criterion) {
    let mut time = |name: &str, size: u32, source: &[u32], target: &[u32]| {
        let id = BenchmarkId::new(name, size);
        criterion.bench_with_input(id, &(source, target), |bencher, &meshes| {
            bencher
                .iter(|| one_rank(black_box(meshes.0), black_box(meshes.1)).expect("a valid plan"));
        });
    };
    for ranks in [1 << 10, 1 << 15, 1 << 20] {
        time("to half the ranks", ranks, &[ranks], &[ranks / 2]);
        time("replicas to shards", ranks, &[ranks / 8, 8], &[ranks]);
    }
    for receives in [16, 256, 4096] {
        time(
            "receives from 2^20 ranks",
            receives,
            &[1 << 20],
            &[(1 << 20) / receives],
        );
    }
}

criterion_group!(benches, plans);
criterion_main!(benches);
