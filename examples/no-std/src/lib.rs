//! One layout from the plan to the sum, as a runtime without an operating system would follow it.
//!
//! `cargo xtask ci` builds this without `std` and without an allocator, and for a bare-metal target.
#![no_std]

use shardwright_cost_model::{Architecture, Job, Model, Planner, Profile, Space};
use shardwright_det_pipeline::{Job as Collective, Lowered, Reduction, Shape};
use shardwright_reshard_math::{Layout, Mesh, Ranks, Region, Split};
use shardwright_topology::{Preset, Rank};

/// The devices in the job.
pub const DEVICES: u32 = 64;

/// What one rank does with one matrix.
pub struct Part<'a> {
    /// Its box of the matrix.
    pub shard: Region,
    /// Its rank in `all_reduce`.
    pub position: u32,
    /// The deterministic sum of that box's gradient over its `dp` group, ready for
    /// [`shardwright_det_pipeline::execute`].
    pub all_reduce: Lowered<'a>,
}

/// Plans Llama 3 70B, and follows the best layout to `rank`'s part in an MLP's up projection. `room`
/// holds the group's servers, if they are unequal.
pub fn part_of(rank: Rank, room: &mut [u64; DEVICES as usize]) -> Option<Part<'_>> {
    let mut llama = Architecture::dense(80, 8192, 64, 28_672, 128_256);
    llama.kv_heads = 8;
    let cluster = Preset::named("ascend-a3").ok()?.cluster();
    let job = Job::bf16(DEVICES, 4096, Job::usual_batch(DEVICES, 4096));
    let planner = Planner::new(
        &Model::new(llama).ok()?,
        &cluster,
        &job,
        &Profile::default(),
    )
    .ok()?;
    let meshes = planner.best(&Space::default())?.meshes().ok()?;

    let tp = meshes.dense().submesh(&["tp"], rank).ok()?;
    let matrix = [llama.mlp_width.into(), llama.hidden.into()];
    let layout = Layout::new(&matrix, Mesh::from(&tp), &[Split::chunks(0, 0)]).ok()?;
    let shard = layout.shard(Ranks::of_mesh(&tp).position(rank.0)?).ok()?;

    let (_, dp) = meshes.family("dp").ok()?.group_of(rank)?;
    let shape = Shape::of_group(dp, cluster.machine().levels(), room).ok()?;
    let sum = Reduction::sum(job.precision.into());
    Some(Part {
        shard: shard.region()?,
        position: dp.position(rank)?,
        all_reduce: Collective::all_reduce(shape, sum, shard.shape().elements())
            .lower()
            .ok()?,
    })
}

#[test]
fn the_last_rank_holds_the_last_rows_and_ends_its_group() {
    let mut room = [0; DEVICES as usize];
    let part = part_of(Rank(DEVICES - 1), &mut room).unwrap();
    let rows = part.shard.ranges().next().unwrap();
    assert!(rows.start > 0 && rows.end == 28_672);
    let job = part.all_reduce.job();
    assert!(part.position > 0 && part.position == job.shape().ranks() - 1);
    assert_eq!(job.elements(), part.shard.size().elements());
}
