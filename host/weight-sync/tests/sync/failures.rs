//! Whatever goes wrong on one rank is an error on all, with its cause.

use shardwright_placement::math::Layout;
use shardwright_placement::{Dtype, Placements};
use shardwright_weight_sync::{AllToAll, Error, Naming, Side, SyncPlan};

use crate::support::{Channels, blank, config, on_ranks, placed, sharding, shards};

/// Each rank's outcome of `body`, which gets a plan from FSDP 4 to TP 4 with sources and blank targets.
fn outcomes(
    body: impl Fn(&mut SyncPlan, Vec<Vec<u8>>, Vec<Vec<u8>>, &mut Channels) -> Result<(), Error> + Sync,
) -> Vec<String> {
    let (from, to) = (
        placed(4, [1, 1, 1, 1], true),
        placed(4, [4, 1, 1, 4], false),
    );
    on_ranks(4, |mut world| {
        let mut plan = SyncPlan::new(&Side::new(&from), &Side::new(&to), 500, &mut world).unwrap();
        let (sources, targets) = (
            shards(&from, world.rank(), plan.sources(), 0),
            blank(plan.targets()),
        );
        body(&mut plan, sources, targets, &mut world)
            .unwrap_err()
            .to_string()
    })
}

#[track_caller]
fn assert_blames(messages: &[String], culprit: usize, cause: &str) {
    for (rank, message) in messages.iter().enumerate() {
        let blame = format!("rank {culprit} failed");
        assert!(
            message.contains(if rank == culprit { cause } else { &blame }),
            "{messages:#?}"
        );
    }
}

#[test]
fn a_bit_that_flips_on_the_way_fails_the_digest() {
    let messages = outcomes(|plan, sources, mut targets, world| {
        world.damaged_call = (world.rank() == 2).then_some(world.calls.len() + 1);
        plan.run(&sources, &mut targets, world).unwrap();
        plan.verify(&sources, &targets, world)
    });
    assert_blames(
        &messages,
        2,
        "is not that of \"model.layers.0.input_layernorm.weight\" on rank 0",
    );
}

#[test]
fn a_source_that_changed_after_the_sync_fails_the_digest_even_if_it_never_travelled() {
    let messages = outcomes(|plan, mut sources, mut targets, world| {
        plan.run(&sources, &mut targets, world).unwrap();
        if world.rank() == 0 {
            sources[0][0] ^= 1;
        }
        plan.verify(&sources, &targets, world)
    });
    assert_blames(&messages, 0, "\"model.embed_tokens.weight\" on rank 0");
}

#[test]
fn one_wrong_buffer_stops_every_rank_before_anything_changes() {
    let messages = outcomes(|plan, sources, mut targets, world| {
        let mut given = Vec::from_iter(targets.iter_mut().map(Vec::as_mut_slice));
        if world.rank() == 3 {
            given[0].split_off_last_mut();
        }
        let error = plan.run(&sources, &mut given, world);
        assert!(targets == blank(plan.targets()));
        plan.run(&sources, &mut targets, world).unwrap();
        error
    });
    assert_blames(
        &messages,
        3,
        "is U32 [16, 10], or 640 bytes, but its buffer has 639",
    );

    let messages = outcomes(|plan, sources, mut targets, world| {
        plan.run(
            &sources[usize::from(world.rank() == 1)..],
            &mut targets,
            world,
        )
    });
    assert_blames(&messages, 1, "sources, but there are");
}

#[test]
fn ranks_in_different_calls_are_told_so() {
    let messages = outcomes(|plan, sources, mut targets, world| match world.rank() {
        0 => plan.verify(&sources, &targets, world),
        _ => plan.run(&sources, &mut targets, world),
    });
    assert!(
        messages
            .iter()
            .all(|message| message.contains("which call this is"))
    );
}

#[test]
fn a_bucket_of_the_wrong_size_is_not_unpacked() {
    let messages = outcomes(|plan, _, mut targets, _| plan.unpack(0, &[0; 3], &mut targets));
    assert!(messages[0].contains("but the bucket has 3"));
}

#[test]
fn a_rank_with_other_placements_is_found_when_planning_even_if_its_counts_agree() {
    let (from, to) = (
        placed(2, [1, 1, 1, 1], true),
        placed(2, [2, 1, 1, 2], false),
    );
    let errors = on_ranks(4, |mut world| {
        let order = if world.rank() == 0 { [3, 2] } else { [2, 3] };
        SyncPlan::new(
            &Side::new(&from),
            &Side::new(&to).on_ranks(&order),
            500,
            &mut world,
        )
        .unwrap_err()
    });
    assert!(
        matches!(
            errors[..],
            [
                Error::Peer { .. },
                Error::Peer { .. },
                Error::Disagreement { rank: 0, .. },
                Error::Disagreement { rank: 0, .. }
            ]
        ),
        "{errors:?}"
    );
}

#[test]
fn a_rank_that_has_left_is_a_failure_of_the_transport() {
    let model = placed(2, [1, 1, 1, 1], true);
    let outcomes = on_ranks(2, |mut world| {
        let side = Side::new(&model);
        (world.rank() == 0).then(|| SyncPlan::new(&side, &side, 500, &mut world))
    });
    assert!(matches!(outcomes[0], Some(Err(Error::Transport(_)))));
}

#[test]
fn sides_that_do_not_fit_are_refused_with_the_cause_on_every_rank() {
    let model = placed(2, [1, 2, 1, 1], false);
    let narrow = Placements::new(&config(), Dtype::Bf16, &sharding(1, [1; 4], false)).unwrap();
    let head = (
        "lm_head.weight",
        Dtype::U32,
        Layout::whole(&[37, 10]).unwrap(),
        vec![0],
    );
    let untied = Placements::of_layouts(1, [head]).unwrap();
    let side = || Side::new(&model);
    let named = |naming| side().with_naming(naming);
    let rules = Naming::default;
    for (target, bucket, cause) in [
        (side(), 2, "2 bytes is too small: 3 ranks"),
        (
            side().starting_at(2),
            9,
            "target's 2 ranks reach rank 3, but the job has 3",
        ),
        (side().on_ranks(&[1, 1]), 9, "the target's ranks: rank 1"),
        (
            Side::new(&narrow),
            9,
            "U32 [37, 10] in the source and BF16 [37, 10] in the target",
        ),
        (
            Side::new(&untied),
            9,
            "\"lm_head.weight\": the source does not have it",
        ),
        (
            named(rules().rename("qproj", "q")),
            9,
            "no tensor's name has any of [\"qproj\"]",
        ),
        (
            named(rules().rename("q_proj", "k_proj")),
            9,
            "two arrays would have this name",
        ),
        (
            named(rules().fuse(&["q_proj", "kproj"], "qk", 0)),
            9,
            "its part \"kproj\" is not beside",
        ),
        (
            named(rules().fuse(&["q_proj", "k_proj"], "qk", 1)),
            9,
            "no dimension 1",
        ),
        (
            named(rules().fuse(&["gate_proj", "down_proj"], "m", 0)),
            9,
            "[10, 8], cannot be joined along dimension 0 to U32 [8, 10]",
        ),
        (
            named(rules().stack("experts", "all")),
            9,
            "a pattern to stack has one *",
        ),
    ] {
        for error in on_ranks(3, |mut world| {
            SyncPlan::new(&side(), &target, bucket, &mut world).unwrap_err()
        }) {
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
