//! Hybrid sharding (HSDP): replicas that share one copy of the model, and the copies.

use shardwright_topology::Mesh;

use crate::LayoutError;

pub(crate) const SHARD: &str = "dp-shard";
pub(crate) const REPLICATE: &str = "dp-replicate";

/// `mesh` with its `cp` and `dp` axes dealt into [`SHARD`], which has `shards` neighbouring replicas,
/// and [`REPLICATE`].
pub(crate) fn split_replicas(mesh: &Mesh, shards: u32) -> Result<Mesh, LayoutError> {
    if shards == 0 {
        return Err(LayoutError::Zero {
            what: "the shard group",
        });
    }
    let size = |axis| mesh.axis_size(axis).unwrap_or(1);
    let replicas = size("cp") * size("dp");
    if !replicas.is_multiple_of(shards) {
        return Err(LayoutError::ShardGroup { shards, replicas });
    }

    let mut axes = [("", 1); Mesh::MAX_AXES];
    let mut count = 0;
    let mut unplaced = shards;
    // An order may put other axes between `cp` and `dp`. The replicas then lie in two runs, and each
    // run gives a part of both new axes.
    let mut parts = [["shard 0", "copy 0"], ["shard 1", "copy 1"]].into_iter();
    let mut run = 1;
    let mut replica_axes_seen = 0;
    let slowest_first: heapless::Vec<_, { Mesh::MAX_AXES }> = mesh.axes().collect();
    for (at, &(name, size)) in slowest_first.iter().enumerate().rev() {
        if !is_replica_axis(name) {
            axes[count] = (name, size);
            count += 1;
            continue;
        }
        run *= size;
        replica_axes_seen += 1;
        let mut slower = slowest_first[..at].iter().rev();
        let next = slower.find(|&&(name, size)| size > 1 || is_replica_axis(name));
        if replica_axes_seen == 1 && next.is_some_and(|&(name, _)| is_replica_axis(name)) {
            continue;
        }
        let taken = unplaced.min(run);
        if !unplaced.is_multiple_of(taken) || !run.is_multiple_of(taken) {
            return Err(LayoutError::ShardGroupAcrossAxes { shards, run });
        }
        let [shard, copy] = parts.next().unwrap_or_default();
        axes[count..count + 2].copy_from_slice(&[(shard, taken), (copy, run / taken)]);
        count += 2;
        unplaced /= taken;
        run = 1;
    }
    let runs = 2 - parts.len();
    Mesh::fastest_first(&axes[..count])
        .and_then(|mesh| mesh.flatten(&["shard 0", "shard 1"][..runs], SHARD))
        .and_then(|mesh| mesh.flatten(&["copy 0", "copy 1"][..runs], REPLICATE))
        .map_err(|_| LayoutError::TooManyRanks)
}

fn is_replica_axis(name: &str) -> bool {
    matches!(name, "cp" | "dp")
}
