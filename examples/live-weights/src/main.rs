//! Weight sync, as in reinforcement learning: six ranks train with FSDP, and the last four of them
//! also serve with tensor parallelism. No rank ever holds a whole matrix.
//!
//! Run it with `cargo run -p live-weights`.

mod sync;

use anyhow::ensure;
use shardwright_det_runtime::{Communicator, Options, Shape};
use shardwright_reshard_math::{
    ElementSize, Layout, Mesh, Part, Plan, Ranks, Shard, SourceChoice, Split,
};

use sync::{Sent, Weight, sync};

const TRAINERS: u32 = 6;
const TP: u32 = 4;
const BUCKET_BYTES: usize = 64 << 10;

/// Each matrix of a small model, as it is trained and as it is served.
fn layouts() -> anyhow::Result<Vec<[Layout; 2]>> {
    let kv = Part::heads(128, 2);
    let matrices = [
        ([1001, 512], Split::padded(0, 0, 64)),
        (
            [768, 512],
            Split::fused(0, 0, &[Part::heads(512, 8), kv, kv])?,
        ),
        ([512, 512], Split::chunks(1, 0)),
        ([2816, 512], Split::fused(0, 0, &[Part::even(1408); 2])?),
        ([512, 1408], Split::chunks(1, 0)),
    ];
    let both = |(shape, split): ([u64; 2], Split)| {
        Ok([
            Layout::rows(&shape, TRAINERS)?,
            Layout::new(&shape, Mesh::new(&[TP])?, &[split])?,
        ])
    };
    matrices.into_iter().map(both).collect()
}

/// A shard in which each element tells where it belongs, followed by zeros for any padding.
fn labelled(matrix: usize, shard: Option<Shard<'_>>) -> Vec<u32> {
    let Some(shard) = shard else {
        return Vec::new();
    };
    let label =
        |row: u64, column: u64| (matrix as u32 + 1) << 28 | (row as u32) << 14 | column as u32;
    let rows = shard.ranges(0).flatten();
    let mut elements: Vec<u32> = rows
        .flat_map(|row| {
            shard
                .ranges(1)
                .flatten()
                .map(move |column| label(row, column))
        })
        .collect();
    elements.resize(shard.shape().elements() as usize, 0);
    elements
}

fn run_rank(mut world: Communicator, layouts: &[[Layout; 2]]) -> anyhow::Result<Sent> {
    let (rank, mut held) = (world.rank(), Vec::new());
    for (matrix, [trained, served]) in layouts.iter().enumerate() {
        let (trainers, servers) = (
            Ranks::starting_at(trained.mesh(), 0)?,
            Ranks::starting_at(served.mesh(), TRAINERS - TP)?,
        );
        let plan = Plan::new(trained, served)?
            .with_ranks(trainers, servers)?
            .with_choice(SourceChoice::Spread);
        let room = plan
            .target_shard(rank)
            .map_or(0, |shard| shard.shape().elements());
        held.push((
            plan,
            labelled(matrix, plan.source_shard(rank)),
            vec![0u32; room as usize],
        ));
    }
    let weights = held.iter_mut().map(|(plan, source, target)| Weight {
        plan: *plan,
        element: ElementSize::from_bytes(4),
        source: bytemuck::cast_slice(source),
        target: bytemuck::cast_slice_mut(target),
    });
    let sent = sync(&mut world, &mut weights.collect::<Vec<_>>(), BUCKET_BYTES)?;
    for (matrix, (plan, _, target)) in held.iter().enumerate() {
        ensure!(
            *target == labelled(matrix, plan.target_shard(rank)),
            "rank {rank} has a wrong shard of matrix {matrix}"
        );
    }
    Ok(sent)
}

fn run() -> anyhow::Result<Vec<Sent>> {
    let (layouts, ranks) = (
        layouts()?,
        Communicator::threads(Shape::new(1, TRAINERS)?, &Options::default())?,
    );
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .into_iter()
            .map(|world| scope.spawn(|| run_rank(world, &layouts)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a rank panicked"))
            .collect()
    })
}

fn main() -> anyhow::Result<()> {
    for (
        rank,
        Sent {
            bytes,
            largest_message,
        },
    ) in run()?.into_iter().enumerate()
    {
        println!("rank {rank} sent {bytes} bytes, in messages of at most {largest_message}");
    }
    println!("every served shard is right");
    Ok(())
}

#[test]
fn every_shard_arrives_in_buckets_under_the_limit() {
    for sent in run().unwrap() {
        assert!(sent.bytes > BUCKET_BYTES && sent.largest_message == BUCKET_BYTES);
    }
}
