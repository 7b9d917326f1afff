//! One step from FSDP 2 to TP 2 on two threads, beside each thread copying as many bytes.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism};
use shardwright_det_runtime::{Communicator, Options, Shape};
use shardwright_placement::ModelConfig;
use shardwright_placement::{Dtype, Placements, Sharding, TensorInfo};
use shardwright_weight_sync::{Side, SyncPlan};

/// 0.62 GB in bf16.
const CONFIG: &str = r#"{"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 2048,
    "intermediate_size": 5632, "num_key_value_heads": 4, "vocab_size": 32000}"#;
const BUCKET_BYTES: usize = 4 << 20;

struct Rank {
    world: Communicator,
    plan: SyncPlan,
    sources: Vec<Vec<u8>>,
    targets: Vec<Vec<u8>>,
}

fn placements(tp: u32) -> Placements {
    let degrees = Parallelism {
        tp,
        ..Default::default()
    };
    let mut sharding = Sharding::new(Meshes::new(2, degrees, AxisOrder::default()).unwrap());
    sharding.fsdp = tp == 1;
    Placements::new(
        &ModelConfig::parse(CONFIG, "config").unwrap(),
        Dtype::Bf16,
        &sharding,
    )
    .unwrap()
}

fn on_threads<T: Send, U: Send>(
    each: impl Iterator<Item = T>,
    body: impl Fn(T) -> U + Sync,
) -> Vec<U> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(each.map(|item| scope.spawn(|| body(item))));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

fn sync(criterion: &mut Criterion) {
    let (trained, served) = (placements(1), placements(2));
    let worlds = Communicator::threads(Shape::new(1, 2).unwrap(), &Options::default()).unwrap();
    let mut ranks = on_threads(worlds.into_iter(), |mut world| {
        let plan = SyncPlan::new(
            &Side::new(&trained),
            &Side::new(&served),
            BUCKET_BYTES,
            &mut world,
        )
        .unwrap();
        let filled = |arrays: &[TensorInfo]| {
            arrays
                .iter()
                .map(|array| vec![1; array.bytes() as usize])
                .collect()
        };
        let (sources, targets) = (filled(plan.sources()), filled(plan.targets()));
        Rank {
            world,
            plan,
            sources,
            targets,
        }
    });
    let mut group = criterion.benchmark_group("fsdp 2 to tp 2");
    group
        .sample_size(10)
        .measurement_time(Duration::from_secs(3));
    let mut time = |name, work: fn(&mut Rank)| {
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|times| {
                let start = Instant::now();
                on_threads(ranks.iter_mut(), |rank| (0..times).for_each(|_| work(rank)));
                start.elapsed()
            });
        });
    };
    time("copy", |rank| {
        for (source, target) in rank.sources.iter().zip(&mut rank.targets) {
            let len = source.len().min(target.len());
            target[..len].copy_from_slice(&source[..len]);
        }
    });
    time("run", |rank| {
        rank.plan
            .run(&rank.sources, &mut rank.targets, &mut rank.world)
            .unwrap()
    });
    time("verify", |rank| {
        rank.plan
            .verify(&rank.sources, &rank.targets, &mut rank.world)
            .unwrap()
    });
}

criterion_group!(benches, sync);
criterion_main!(benches);
