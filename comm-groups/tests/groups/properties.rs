//! Plans against a registry that keeps every group in a map.

use std::collections::{BTreeMap, HashMap};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_comm_groups::{
    AxisOrder, CommunicatorId, Family, Mesh, Meshes, Options, Parallelism, Plan, Rank,
};

use crate::{groups, lists, numbers, ranks};

const WORLD: u32 = 24;

/// A family in any of its forms, and its groups by brute force.
fn family() -> impl Strategy<Value = (Family<'static>, Vec<Vec<u32>>)> {
    let sizes = Just(vec![2, 2, 3, 2, 1]).prop_shuffle();
    let grid = (sizes, any::<[bool; 5]>(), any::<bool>()).prop_map(|(sizes, chosen, ends)| {
        let axes: Vec<_> = ["a", "b", "c", "d", "e"].into_iter().zip(sizes).collect();
        let names: Vec<_> = axes
            .iter()
            .zip(chosen)
            .filter(|pair| pair.1)
            .map(|pair| pair.0.0)
            .collect();
        let mut by_first = BTreeMap::<_, Vec<u32>>::new();
        for rank in 0..WORLD {
            let (mut stride, mut first) = (1, rank);
            for (&(_, size), chosen) in axes.iter().zip(chosen) {
                first -= u32::from(chosen) * (rank / stride % size) * stride;
                stride *= size;
            }
            by_first.entry(first).or_default().push(rank);
        }
        let family = Family::along(&Mesh::fastest_first(&axes).unwrap(), &names).unwrap();
        let mut expected: Vec<_> = by_first.into_values().collect();
        for list in expected.iter_mut().filter(|list| ends && list.len() > 2) {
            list.drain(1..list.len() - 1);
        }
        (if ends { family.ends() } else { family }, expected)
    });
    (grid, 0..4, any::<u32>()).prop_map(|((family, mut expected), form, turn)| {
        let count = expected.len();
        if form < 2 {
            return (family, expected);
        }
        expected.rotate_left(turn as usize % 2 * (turn as usize % count));
        let first = family.get(0).unwrap();
        if let Some(stride) = first
            .stride()
            .filter(|_| form == 2 && first.size() * family.count() == WORLD)
        {
            let starts = ranks(&expected.iter().map(|list| list[0]).collect::<Vec<_>>());
            return (
                Family::strided_from(WORLD, family.count(), first.size(), stride, starts).unwrap(),
                expected,
            );
        }
        expected.truncate(1 + (turn as usize >> 8) % count);
        (
            Family::explicit(WORLD, groups(&expected)).unwrap(),
            expected,
        )
    })
}

fn edge() -> impl Strategy<Value = u32> {
    prop_oneof![0..5u32, Just(1 << 16), Just(1 << 31), Just(u32::MAX)]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn plans_equal_a_naive_registry(requests in prop::collection::vec((family(), 0..6), 1..10)) {
        let (mut plan, mut listed) = (Plan::new(WORLD).unwrap(), Plan::new(WORLD).unwrap());
        let mut cache = HashMap::from([((Vec::from_iter(0..WORLD), false), 0)]);
        let mut created = Vec::new();
        for (name, ((family, expected), kind)) in requests.into_iter().enumerate() {
            let (name, exclusive, large) = (name.to_string(), kind == 0, kind == 1);
            let options = Options::default().with_buffer_mib(if large { 512 } else { 200 });
            let options = if exclusive { options.exclusive() } else { options };
            prop_assert_eq!(&lists(&family), &expected);
            plan.add_with(&name, family, options).unwrap();
            listed.add_with(&name, Family::explicit(WORLD, groups(&expected)).unwrap(), options).unwrap();
            let mut places = vec![None; WORLD as usize];
            for list in &expected {
                let mut create = || {
                    created.push(list.clone());
                    created.len()
                };
                let number = match exclusive {
                    true => Some(create()),
                    false => (list.len() > 1).then(|| *cache.entry((list.clone(), large)).or_insert_with(create)),
                };
                for (position, &rank) in (0..).zip(list) {
                    places[rank as usize] = Some((position, number));
                }
            }
            let ids: Vec<_> =
                [CommunicatorId::WORLD].into_iter().chain(plan.creations().map(|creation| creation.id)).collect();
            for (rank, expected) in (0..).zip(places) {
                let place = plan.membership(&name, Rank(rank)).unwrap();
                let found = place.map(|place| (place.position,
                    place.communicator.map(|id| ids.binary_search(&id).unwrap())));
                prop_assert_eq!(found, expected);
            }
        }
        prop_assert_eq!(plan.creations().map(|creation| numbers(creation.members)).collect::<Vec<_>>(), created);
        prop_assert_eq!(plan.fingerprint(), listed.fingerprint());
    }

    #[test]
    fn fingerprints_differ_when_groups_do((a, a_lists) in family(), (b, b_lists) in family()) {
        let [ours, theirs] = [a, b].map(|family| {
            let mut plan = Plan::new(WORLD).unwrap();
            plan.add("x", family).unwrap();
            plan.fingerprint()
        });
        prop_assert_eq!((ours == theirs, a == b), (a_lists == b_lists, a_lists == b_lists));
    }

    #[test]
    fn overlap_is_found_at_any_distance(sets in prop::collection::vec(prop::collection::btree_set(0..40u32, 1..4),
        1..5), scale in 1..100_000_000u32) {
        let lists: Vec<Vec<u32>> = sets.iter().map(|set| set.iter().map(|rank| rank * scale).collect()).collect();
        let mut all = lists.concat();
        all.sort_unstable();
        prop_assert_eq!(Family::explicit(u32::MAX, groups(&lists)).is_ok(),
            all.windows(2).all(|pair| pair[0] != pair[1]));
    }

    #[test]
    fn extreme_numbers_give_an_error_or_a_sound_answer([a, b, c, d] in prop::array::uniform4(edge())) {
        let world = a.wrapping_mul(b);
        let meshes = Meshes::new(world, Parallelism { tp: a, cp: 1, pp: c, ep: d, etp: Some(1) }, AxisOrder::default());
        let families = [
            Family::strided(world, a, b, c).and_then(|family| family.shifted(d)).ok(),
            Family::strided_from(world, a, b, c, ranks(&[d])).ok(),
            meshes.inspect_err(|error| assert!(!error.to_string().is_empty())).ok()
                .map(|meshes| meshes.family("edp").unwrap()),
        ];
        for family in families.into_iter().flatten() {
            let last = family.get(family.count() - 1).unwrap();
            prop_assert_eq!(family.group_of(last.last()).map(|found| found.0), Some(family.count() - 1));
        }
    }
}
