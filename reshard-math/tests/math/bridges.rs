//! Meshes, ranks and partitions that come from, or go to, the other crates.

use shardwright_comm_groups::Family;
use shardwright_det_pipeline::DType;
use shardwright_reshard_math::{ElementSize, LayoutError, Mesh, Ranks, Split};
use shardwright_topology::{MappedMesh, Mesh as NamedMesh, MeshError, Rank};

use crate::layout;

/// Every rank by position, after checking that each leads back to its position and no other does.
fn listed(ranks: Ranks<'_>) -> Vec<u32> {
    let listed: Vec<u32> = (0..).map_while(|position| ranks.rank(position)).collect();
    for rank in 0..20 {
        let position = listed.iter().position(|&listed| listed == rank);
        assert_eq!(ranks.position(rank), position.map(|at| at as u32));
    }
    listed
}

#[test]
fn a_named_mesh_keeps_its_sizes_and_its_ranks() {
    let job = NamedMesh::new(&[("pp", 2), ("dp", 3), ("tp", 2)]).unwrap();
    assert_eq!(Mesh::from(&job).sizes(), [2, 3, 2]);
    assert_eq!(Mesh::from(&job).named(&["pp", "dp", "tp"]), Ok(job));

    let ends = job.submesh(&["pp", "tp"], Rank(3)).unwrap();
    assert_eq!(listed(Ranks::of_mesh(&ends)), [2, 3, 8, 9]);
    // Joining two axes that are not neighbours makes the positions' ranks no longer ascend.
    let joined = job.flatten(&["pp", "tp"], "model").unwrap();
    assert_eq!(Mesh::from(&joined).sizes(), [4, 3]);
    assert_eq!(listed(Ranks::of_mesh(&joined))[..6], [0, 2, 4, 1, 3, 5]);

    let chosen = [7, 5, 3, 11].map(Rank);
    let mapped = MappedMesh::new(ends, &chosen).unwrap();
    assert_eq!(listed(Ranks::of_mapped_mesh(&mapped)), [7, 5, 3, 11]);
}

#[test]
fn a_mesh_needs_one_name_for_each_axis() {
    let mesh = Mesh::new(&[2, 3]).unwrap();
    assert!(matches!(
        mesh.named(&["dp"]),
        Err(MeshError::BadName { .. })
    ));
    let too_many = mesh.named(&["pp", "dp", "tp"]);
    assert!(matches!(too_many, Err(MeshError::Zero { .. })));
}

#[test]
fn a_group_stands_on_a_mesh_of_its_size() {
    let job = NamedMesh::new(&[("pp", 2), ("dp", 3), ("tp", 2)]).unwrap();
    let group = job.group(&["pp", "tp"], Rank(3)).unwrap();
    let members = Family::along(&job, &["dp"]).unwrap().get(3).unwrap();
    let [three, four] = [3, 4].map(|size| Mesh::new(&[size]).unwrap());
    assert_eq!(
        listed(Ranks::of_group(&four, &group).unwrap()),
        [2, 3, 8, 9]
    );
    assert_eq!(
        listed(Ranks::of_members(&three, &members).unwrap()),
        [7, 9, 11]
    );
    assert!(matches!(
        Ranks::of_members(&four, &members),
        Err(LayoutError::RankCount {
            given: 3,
            expected: 4,
            ..
        })
    ));
}

#[test]
fn a_partition_counts_the_elements_of_the_shards_along_its_axis() {
    for rows in 0..12 {
        let splits = [Split::balanced(0, 1), Split::chunks(0, 0)];
        let cut = layout(&[rows, 3], &[4, 2], &splits);
        for position in 0..8 {
            let shard = cut.shard(position).unwrap();
            let count = shard.partition(0).unwrap().count(position / 2);
            assert_eq!(count, shard.shape().elements());
            assert!(shard.partition(1).is_none());
        }
    }
    let scalar = layout(&[], &[2], &[]);
    assert!(scalar.shard(0).unwrap().partition(0).is_none());
    assert_eq!(ElementSize::from(DType::Bf16).bits(), 16);
}
