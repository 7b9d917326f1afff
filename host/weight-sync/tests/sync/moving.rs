//! What arrives, how often it travels, and in how much memory.

use std::collections::{BTreeMap, HashSet};

use proptest::prelude::*;
use proptest::sample::select;
use shardwright_det_runtime::{Communicator, Options, Shape};
use shardwright_placement::math::{Layout, Mesh, Split};
use shardwright_placement::{Dtype, Placements};
use shardwright_weight_sync::{AllToAll, Naming, Side, SyncPlan};

use crate::support::{UNTOUCHED, blank, on_ranks, on_threads, placed, shard_of, shards};

const JOB: u32 = 9;

/// Placements of the model, and the ranks of the job that they stand on.
fn sides() -> impl Strategy<Value = (Placements, Vec<u32>)> {
    let layouts = vec![
        (1, [1, 1, 1, 1]),
        (3, [1, 1, 1, 1]),
        (4, [4, 1, 1, 4]),
        (4, [2, 2, 2, 1]),
        (6, [2, 1, 3, 2]),
        (8, [2, 2, 4, 1]),
        (8, [1, 2, 2, 2]),
        (8, [4, 1, 2, 1]),
    ];
    let order = Just(Vec::from_iter(0..JOB)).prop_shuffle();
    (select(layouts), any::<bool>(), order).prop_map(|((ranks, degrees), fsdp, order)| {
        (
            placed(ranks, degrees, fsdp),
            order[..ranks as usize].to_vec(),
        )
    })
}

/// Every element that a rank holds, by its tensor and its label.
fn elements(placements: &Placements, rank: Option<u32>) -> HashSet<(&str, [u8; 4])> {
    let mut all = HashSet::new();
    for (tensor, _) in rank.into_iter().flat_map(|rank| placements.held_by(rank)) {
        let name = tensor.info().name();
        let shard = shard_of(placements, rank.unwrap(), name, 0);
        let real = shard
            .as_chunks()
            .0
            .iter()
            .filter(|&&label| label != [UNTOUCHED; 4]);
        all.extend(real.map(|&label| (name, label)));
    }
    all
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: proptest::test_runner::RngSeed::Fixed(5),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_missing_byte_travels_once_in_buckets_under_the_limit_at_every_step(
        (from, from_ranks) in sides(),
        (to, to_ranks) in sides(),
        bucket in select(&[61usize, 509, 1 << 20][..]),
    ) {
        let source = Side::new(&from).on_ranks(&from_ranks);
        let target = Side::new(&to).on_ranks(&to_ranks);
        let totals = on_ranks(JOB, |mut world| {
            let place = |ranks: &[u32]| (0..).zip(ranks).find(|(_, rank)| **rank == world.rank()).map(|found| found.0);
            let (sender, receiver) = (place(&from_ranks), place(&to_ranks));
            let (had, needed) = (elements(&from, sender), elements(&to, receiver));
            let mut plan = SyncPlan::new(&source, &target, bucket, &mut world).unwrap();
            assert_eq!(plan.targets().len(), receiver.map_or(0, |rank| to.held_by(rank).count()));
            let mut targets = blank(plan.targets());
            for step in 0..2 {
                let sources = shards(&from, sender.unwrap_or(0), plan.sources(), step);
                world.calls.clear();
                plan.run(&sources, &mut targets, &mut world).unwrap();
                assert!(targets == shards(&to, receiver.unwrap_or(0), plan.targets(), step));

                let rounds = &world.calls[1..];
                assert!(rounds.iter().flatten().all(|&bytes| bytes <= bucket));
                let received: usize = rounds.iter().map(|call| call[1]).sum();
                assert_eq!(received, 4 * needed.difference(&had).count());
                assert_eq!(plan.traffic().received, received as u64);
                assert_eq!(plan.traffic().sent, rounds.iter().map(|call| call[0] as u64).sum::<u64>());
                plan.verify(&sources, &targets, &mut world).unwrap();
            }
            let traffic = plan.traffic();
            assert_eq!(traffic.copied as usize, 4 * needed.intersection(&had).count());
            (traffic.sent.max(traffic.received), plan.rounds())
        });
        let (busiest, rounds) = totals.into_iter().max().unwrap();
        prop_assert!(rounds <= busiest.div_ceil(bucket as u64 - u64::from(JOB)));
    }
}

fn engine() -> Naming {
    Naming::default()
        .fuse(&["q_proj", "k_proj", "v_proj"], "qkv_proj", 0)
        .fuse(&["gate_proj", "up_proj"], "gate_up_proj", 0)
        .stack("experts.*.gate_up_proj.weight", "experts.w13_weight")
        .stack("experts.*.down_proj.weight", "experts.w2_weight")
        .rename("model", "")
        .rename("", "llm")
}

#[test]
fn fused_stacked_and_renamed_targets_are_a_ranks_shards_end_to_end_and_can_be_sent_back() {
    let (from, to) = (
        placed(4, [1, 2, 2, 1], true),
        placed(4, [4, 1, 2, 2], false),
    );
    let trainer = Side::new(&from);
    let server = Side::new(&to).with_naming(engine());
    let worlds = Communicator::threads(Shape::new(2, 2).unwrap(), &Options::default()).unwrap();
    on_threads(worlds, |mut world| {
        let rank = world.rank();
        let mut plan = SyncPlan::new(&trainer, &server, 1001, &mut world).unwrap();
        let sources = shards(&from, rank, plan.sources(), 0);
        let mut targets = blank(plan.targets());
        plan.run(&sources, &mut targets, &mut world).unwrap();
        plan.verify(&sources, &targets, &mut world).unwrap();

        let named = plan.targets().iter().zip(&targets);
        let named =
            BTreeMap::from_iter(named.map(|(array, bytes)| (array.name(), (array.shape(), bytes))));
        let experts = |parts: &[&str]| -> Vec<String> {
            let own = rank / 2 * 2..rank / 2 * 2 + 2;
            own.flat_map(|e| {
                parts
                    .iter()
                    .map(move |part| format!("mlp.experts.{e}.{part}_proj.weight"))
            })
            .collect()
        };
        let attention = |kind| {
            ["q", "k", "v"]
                .map(|part| format!("self_attn.{part}_proj.{kind}"))
                .to_vec()
        };
        for (name, shape, parts) in [
            (
                "self_attn.qkv_proj.weight",
                &[9, 10][..],
                attention("weight"),
            ),
            ("self_attn.qkv_proj.bias", &[9], attention("bias")),
            (
                "mlp.experts.w13_weight",
                &[2, 8, 10],
                experts(&["gate", "up"]),
            ),
            ("mlp.experts.w2_weight", &[2, 10, 4], experts(&["down"])),
        ] {
            let parts = parts
                .iter()
                .flat_map(|part| shard_of(&to, rank, &format!("model.layers.1.{part}"), 0));
            assert_eq!(
                named[&*format!("llm.layers.1.{name}")],
                (shape, &parts.collect()),
                "{name}"
            );
        }

        let mut back = SyncPlan::new(&server, &trainer, 1001, &mut world).unwrap();
        let mut returned = blank(back.targets());
        back.run(&targets, &mut returned, &mut world).unwrap();
        assert!(returned == sources);
    });
}

#[test]
fn arrays_fuse_along_any_dimension_and_scalars_into_a_vector() {
    let whole =
        |name, shape: &[u64], rank| (name, Dtype::U8, Layout::whole(shape).unwrap(), vec![rank]);
    let on = |rank| {
        [
            whole("a.w", &[2, 1], rank),
            whole("b.w", &[2, 2], rank),
            whole("a.s", &[], rank),
            whole("b.s", &[], rank),
        ]
    };
    let unused = whole("moment", &[5], 0);
    let from = Placements::of_layouts(2, on(0).into_iter().chain([unused])).unwrap();
    let naming = Naming::default()
        .fuse(&["b.w", "a.w"], "w", 1)
        .fuse(&["a.s", "b.s"], "s", 0);
    for receiver in 0..2 {
        let to = Placements::of_layouts(2, on(receiver)).unwrap();
        let results = on_ranks(2, |mut world| {
            let target = Side::new(&to).with_naming(naming.clone());
            let mut plan = SyncPlan::new(&Side::new(&from), &target, 2, &mut world).unwrap();
            let held: [&[u8]; 4] = [&[7], &[1, 2], &[8], &[3, 4, 5, 6]];
            let mut targets = blank(plan.targets());
            plan.run(&held[..plan.sources().len()], &mut targets, &mut world)
                .unwrap();
            targets
        });
        assert_eq!(
            results[receiver as usize],
            [vec![7, 8], vec![3, 4, 1, 5, 6, 2]]
        );
    }
}

#[test]
fn replicas_share_the_sending() {
    let layouts = |ranks: u32| {
        let copies = Layout::new(&[16], Mesh::new(&[ranks]).unwrap(), &[]).unwrap();
        let tensors = (0..400).map(|number| {
            (
                format!("w{number}"),
                Dtype::U32,
                copies,
                Vec::from_iter(0..ranks),
            )
        });
        Placements::of_layouts(ranks, tensors).unwrap()
    };
    let (from, to) = (layouts(4), layouts(1));
    let sent = on_ranks(5, |mut world| {
        let plan = SyncPlan::new(
            &Side::new(&from),
            &Side::new(&to).starting_at(4),
            1 << 20,
            &mut world,
        );
        plan.unwrap().traffic().sent / 64
    });
    assert!(
        sent[..4].iter().all(|tensors| (70..130).contains(tensors)),
        "{sent:?}"
    );
}

#[test]
fn a_run_needs_two_buckets_however_large_the_tensors_are() {
    const BUCKET: usize = 32 << 10;
    let cut = |dim| {
        let layout = Layout::new(
            &[1024, 1024],
            Mesh::new(&[4]).unwrap(),
            &[Split::chunks(dim, 0)],
        );
        Placements::of_layouts(4, [("w", Dtype::U32, layout.unwrap(), vec![0, 1, 2, 3])]).unwrap()
    };
    let (rows, columns) = (cut(0), cut(1));
    let worlds = Communicator::threads(Shape::new(1, 4).unwrap(), &Options::default()).unwrap();
    on_threads(worlds, |mut world| {
        let rank = world.rank();
        let mut plan =
            SyncPlan::new(&Side::new(&rows), &Side::new(&columns), BUCKET, &mut world).unwrap();
        let sources = shards(&rows, rank, plan.sources(), 0);
        let mut targets = blank(plan.targets());
        let mut peak = || {
            allocation_counter::measure(|| plan.run(&sources, &mut targets, &mut world).unwrap())
                .bytes_max
        };
        let (first, second) = (peak(), peak());
        assert!(
            first < 4 * BUCKET as u64 && second < BUCKET as u64 / 4,
            "{first} and {second}"
        );
        assert!(targets == shards(&columns, rank, plan.targets(), 0));
    });
}
