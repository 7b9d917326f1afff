//! Routing between plain lists of boxes.

use proptest::prelude::*;
use shardwright_placement::math::Region;
use shardwright_weight_sync::{HeldBox, box_moves};

const SIDE: u64 = 6;

/// A square cut into `parts` along `dim`, and dealt round robin to `ranks`.
fn cut(dim: usize, parts: u64, ranks: std::ops::Range<u32>) -> Vec<HeldBox> {
    let held = |(index, rank): (u64, u32)| {
        let (mut start, mut size) = ([0; 2], [SIDE; 2]);
        start[dim] = index % parts * SIDE / parts;
        size[dim] = (index % parts + 1) * SIDE / parts - start[dim];
        let region = Region::new(&start, &size).unwrap();
        HeldBox { rank, region }
    };
    (0..).zip(ranks).map(held).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(64)
    })]

    #[test]
    fn both_ends_list_the_same_moves_and_each_element_arrives_once(
        dims in [0..2usize, 0..2usize], parts in [1..8u64, 1..8u64], copies in 1..3u32, first in 0..9u32,
    ) {
        let sources = cut(dims[0], parts[0], 0..parts[0] as u32 * copies);
        let targets = cut(dims[1], parts[1], first..first + 2 * parts[1] as u32);
        for (number, target) in targets.iter().enumerate() {
            let mut arrivals = [[0; SIDE as usize]; SIDE as usize];
            for one in box_moves("w", &sources, &targets, target.rank).unwrap() {
                let (sender, receiver) = (sources[one.source], targets[one.target]);
                for rank in [sender.rank, receiver.rank] {
                    prop_assert!(box_moves("w", &sources, &targets, rank).unwrap().contains(&one));
                }
                prop_assert_eq!(sender.region.intersect(&one.region).unwrap(), Some(one.region));
                if one.target == number {
                    let ranges = Vec::from_iter(one.region.ranges());
                    for row in ranges[0].clone() {
                        ranges[1].clone().for_each(|column| arrivals[row as usize][column as usize] += 1);
                    }
                }
            }
            let arrived = arrivals.as_flattened().iter().filter(|&&count| count == 1).count();
            prop_assert_eq!(arrived as u64, target.region.size().elements());
        }
    }
}

#[test]
fn a_hole_is_refused_even_if_an_overlap_makes_up_for_it() {
    let whole = cut(0, 1, 0..1);
    let half = cut(0, 2, 0..1);
    for sources in [half.clone(), [half, cut(1, 2, 1..2)].concat()] {
        let error = box_moves("w", &sources, &whole, 0).unwrap_err();
        assert!(
            error.to_string().contains("do not hold each element"),
            "{error}"
        );
    }
}
