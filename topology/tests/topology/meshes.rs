//! Meshes against a table of every rank.

use std::collections::BTreeMap;

use proptest::prelude::*;
use shardwright_topology::{Levels, MappedMesh, Mesh, MeshError, Rank};

const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

/// A mesh, some of its axes, and every rank's coordinates found by counting.
#[derive(Debug)]
struct Case {
    mesh: Mesh,
    chosen: Vec<&'static str>,
    table: Vec<Vec<u32>>,
}

impl Case {
    fn groups(&self) -> Vec<Vec<Rank>> {
        let mut groups = BTreeMap::<Vec<u32>, Vec<Rank>>::new();
        for (rank, coordinates) in (0..).zip(&self.table) {
            let others = coordinates
                .iter()
                .zip(NAMES)
                .filter(|(_, name)| !self.chosen.contains(name));
            groups
                .entry(others.map(|(&index, _)| index).collect())
                .or_default()
                .push(Rank(rank));
        }
        groups.into_values().collect()
    }
}

fn cases() -> impl Strategy<Value = Case> {
    prop::collection::vec((1u32..5, any::<bool>()), 0..=5).prop_map(|axes| {
        let named: Vec<_> = NAMES
            .into_iter()
            .zip(axes.iter().map(|axis| axis.0))
            .collect();
        let mut table = vec![vec![]];
        for &(size, _) in &axes {
            table = table
                .iter()
                .flat_map(|row| (0..size).map(|i| [&row[..], &[i]].concat()))
                .collect();
        }
        let chosen = NAMES
            .into_iter()
            .zip(&axes)
            .filter(|(_, axis)| axis.1)
            .map(|(name, _)| name);
        Case {
            mesh: Mesh::new(&named).unwrap(),
            chosen: chosen.collect(),
            table,
        }
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn ranks_and_coordinates_round_trip(case in cases()) {
        for (rank, row) in (0..).map(Rank).zip(&case.table) {
            prop_assert_eq!(&*case.mesh.coordinates(rank).unwrap(), &row[..]);
            prop_assert_eq!(case.mesh.rank_at(row), Ok(rank));
        }
        prop_assert!(case.mesh.coordinates(Rank(case.mesh.size())).is_err());
    }

    #[test]
    fn groups_match_the_table(case in cases()) {
        let (mesh, axes, expected) = (case.mesh, &case.chosen[..], case.groups());
        let listed: Vec<Vec<Rank>> = mesh.groups(axes).unwrap().map(|group| group.ranks().collect()).collect();
        prop_assert_eq!(&listed, &expected);
        #[cfg(feature = "alloc")]
        prop_assert_eq!(&mesh.group_lists(axes).unwrap(), &expected);
        prop_assert_eq!(mesh.group_at(axes, expected.len() as u32), Ok(None));
        for (index, ranks) in (0..).zip(&expected) {
            let group = mesh.group_at(axes, index).unwrap().unwrap();
            for (position, &rank) in (0..).zip(ranks) {
                prop_assert_eq!(mesh.group(axes, rank), Ok(group));
                prop_assert_eq!(mesh.group_index(axes, rank), Ok(index));
                prop_assert_eq!((group.position(rank), group.get(position)), (Some(position), Some(rank)));
            }
            prop_assert_eq!((0..=mesh.size()).filter(|&rank| group.contains(Rank(rank))).count(), ranks.len());
            let step = ranks.get(1).map_or(1, |second| second.0 - ranks[0].0);
            let even = ranks.windows(2).all(|pair| pair[1].0 - pair[0].0 == step);
            prop_assert_eq!(group.stride(), even.then_some(step));
        }
    }

    #[test]
    fn a_flattened_axis_counts_along_its_group(case in cases()) {
        prop_assume!(!case.chosen.is_empty());
        let flat = case.mesh.flatten(&case.chosen, "flat").unwrap();
        for ranks in case.groups() {
            prop_assert_eq!(flat.axis_size("flat"), Ok(ranks.len() as u32));
            for (position, &rank) in (0..).zip(&ranks) {
                prop_assert_eq!(flat.coordinate(rank, "flat"), Ok(position));
                prop_assert_eq!(flat.rank_at(&flat.coordinates(rank).unwrap()), Ok(rank));
            }
        }
    }

    #[test]
    fn the_level_crossed_matches_every_pair(case in cases(), server in 1u32..9, rack in 1u32..5) {
        let levels = Levels::new(&[Some(server), Some(rack), None]).unwrap();
        let meet = |a: Rank,
            b: Rank| [server, server * rack].iter().position(|unit| a.0 / unit == b.0 / unit).unwrap_or(2);
        let highest = |ranks: &Vec<Rank>| ranks.windows(2).map(|pair| meet(pair[0], pair[1])).max();
        let groups = case.groups();
        prop_assert_eq!(levels.crossed(&case.mesh, &case.chosen), Ok(groups.iter().filter_map(highest).max()));
        for ranks in &groups {
            let submesh = case.mesh.submesh(&case.chosen, ranks[0]).unwrap();
            prop_assert_eq!(levels.crossed(&submesh, &case.chosen), Ok(highest(ranks)));
        }
    }

    #[test]
    fn an_explicit_list_keeps_its_order(case in cases()) {
        let renumber = |rank: Rank| Rank(u32::MAX - rank.0 * 1000);
        let mut ranks: Vec<Rank> = case.mesh.members().ranks().map(renumber).collect();
        let mapped = MappedMesh::new(case.mesh, &ranks).unwrap();
        for (ours, expected) in mapped.groups(&case.chosen).unwrap().zip(case.groups()) {
            let rank = renumber(expected[0]);
            prop_assert!(ours.clone().eq(expected.into_iter().map(renumber)));
            prop_assert!(mapped.group(&case.chosen, rank).unwrap().eq(ours));
            prop_assert_eq!(mapped.rank_at(&mapped.coordinates(rank).unwrap()), Ok(rank));
        }
        if let [first, .., last] = &mut ranks[..] {
            *last = *first;
            let refused = matches!(MappedMesh::new(case.mesh, &ranks), Err(MeshError::RepeatedRank { .. }));
            prop_assert!(refused);
        }
    }
}

#[test]
fn the_largest_job_answers_at_once() {
    let mesh = Mesh::fastest_first(&[("tp", 65_535), ("dp", 65_537)]).unwrap();
    let group = mesh.group(&["dp"], Rank(u32::MAX - 1)).unwrap();
    assert_eq!(
        (group.first(), group.last(), group.size()),
        (Rank(65_534), Rank(u32::MAX - 1), 65_537)
    );
    assert!(mesh.axes().eq([("dp", 65_537), ("tp", 65_535)]));
}

#[test]
fn bad_meshes_name_the_cause() {
    let mesh = Mesh::new(&[("dp", 2), ("tp", 4)]).unwrap();
    let refusals = [
        (Mesh::new(&[("tp", 0)]).err(), "axis tp has size 0"),
        (
            Mesh::new(&[("tp", 1), ("tp", 2)]).err(),
            "axis tp is named twice",
        ),
        (
            Mesh::new(&[("a", 1 << 16), ("b", 1 << 16)]).err(),
            "more than 4294967295 ranks",
        ),
        (Mesh::new(&[("", 1)]).err(), "1 to 15 bytes, not 0"),
        (Mesh::new(&[("a", 1); 9]).err(), "9 axes given"),
        (mesh.group(&["pp"], Rank(0)).err(), "no axis named pp"),
        (mesh.group(&["tp", "tp"], Rank(0)).err(), "named twice"),
        (
            mesh.group(&["tp"], Rank(8)).err(),
            "rank 8 is not in the mesh",
        ),
        (
            mesh.rank_at(&[0, 4]).err(),
            "coordinate 4 is past the end of axis tp",
        ),
        (
            mesh.rank_at(&[0]).err(),
            "1 entries given where the mesh needs 2",
        ),
        (mesh.flatten(&["dp"], "tp").err(), "named twice"),
        (mesh.flatten(&[], "none").err(), "size 0"),
        (MappedMesh::new(mesh, &[Rank(0)]).err(), "needs 8"),
    ];
    for (error, cause) in refusals {
        assert!(
            error.unwrap().to_string().contains(cause),
            "{error:?} should say {cause}"
        );
    }
}
