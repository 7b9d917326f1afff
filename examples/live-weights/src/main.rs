//! Weight sync, as in reinforcement learning: six ranks train with FSDP, and the last four of them
//! also serve with tensor parallelism, under an inference engine's fused names. No rank ever holds a
//! whole matrix.
//!
//! Run it with `cargo run -p live-weights`.

use anyhow::Context;
use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism};
use shardwright_config_io::ModelConfig;
use shardwright_det_runtime::{Communicator, Options, Shape};
use shardwright_reshard_io::{Checkpoint, Dtype, Placements, Sharding};
use shardwright_weight_sync::{Naming, Side, SyncPlan, Traffic};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tiny-llama");
const TRAINERS: u32 = 6;
const TP: u32 = 4;
const BUCKET_BYTES: usize = 1 << 10;
const STEPS: u32 = 3;

fn placements(config: &ModelConfig, ranks: u32, tp: u32, fsdp: bool) -> anyhow::Result<Placements> {
    let degrees = Parallelism {
        tp,
        ..Default::default()
    };
    let mut sharding = Sharding::new(Meshes::new(ranks, degrees, AxisOrder::default())?);
    sharding.fsdp = fsdp;
    Ok(Placements::new(config, Dtype::Bf16, &sharding)?)
}

fn run_rank(
    mut world: Communicator,
    trained: &Placements,
    served: &Placements,
) -> anyhow::Result<Traffic> {
    let fused = Naming::default()
        .fuse(&["q_proj", "k_proj", "v_proj"], "qkv_proj", 0)
        .fuse(&["gate_proj", "up_proj"], "gate_up_proj", 0);
    let engine = Side::new(served)
        .starting_at(TRAINERS - TP)
        .with_naming(fused);
    let mut plan = SyncPlan::new(&Side::new(trained), &engine, BUCKET_BYTES, &mut world)?;

    // Each trainer reads only its own shards from the checkpoint.
    let checkpoint = Checkpoint::open(MODEL)?;
    let mut weights = Vec::new();
    for array in plan.sources() {
        let shard = trained
            .tensor(array.name())
            .and_then(|tensor| tensor.shard(world.rank()));
        let shard = shard.context("the plan lists only this rank's shards")?;
        let mut bytes = vec![0; array.bytes() as usize];
        checkpoint.load_shard(array.name(), array.dtype(), &shard, &mut bytes)?;
        weights.push(bytes);
    }
    let arrays = plan.targets().iter();
    let mut served: Vec<_> = arrays
        .map(|array| vec![0; array.bytes() as usize])
        .collect();

    for _ in 0..STEPS {
        // In place of an optimizer, this changes the lowest bit of every weight.
        weights
            .iter_mut()
            .flatten()
            .step_by(2)
            .for_each(|byte| *byte ^= 1);
        plan.run(&weights, &mut served, &mut world)?;
        plan.verify(&weights, &served, &mut world)?;
    }
    Ok(plan.traffic())
}

fn run() -> anyhow::Result<Vec<Traffic>> {
    let config = ModelConfig::read(MODEL)?;
    let trained = placements(&config, TRAINERS, 1, true)?;
    let served = placements(&config, TP, TP, false)?;
    let ranks = Communicator::threads(Shape::new(1, TRAINERS)?, &Options::default())?;
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .into_iter()
            .map(|world| scope.spawn(|| run_rank(world, &trained, &served)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a rank panicked"))
            .collect()
    })
}

fn main() -> anyhow::Result<()> {
    for (rank, traffic) in run()?.into_iter().enumerate() {
        let Traffic {
            sent,
            received,
            copied,
            ..
        } = traffic;
        println!("rank {rank} sends {sent} bytes a step, receives {received} and copies {copied}");
    }
    println!("every served shard matched its digest at each of {STEPS} steps");
    Ok(())
}

#[test]
fn every_trainer_sends_and_only_the_servers_receive() {
    for (rank, traffic) in (0..).zip(run().unwrap()) {
        assert!(traffic.sent > 0);
        assert_eq!(
            traffic.received > BUCKET_BYTES as u64,
            rank >= TRAINERS - TP
        );
    }
}
