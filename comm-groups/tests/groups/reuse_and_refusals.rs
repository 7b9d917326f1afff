//! Which groups share a communicator, the order of their ranks, and the words of refusals.

use shardwright_comm_groups::{
    AxisOrder, Bytes, Family, Meshes, Options, Parallelism, Plan, Platform, Rank,
};

use crate::{groups, lists, numbers};

fn f18(ep: Options) -> Plan<'static> {
    let (mut plan, all) = (Plan::new(8).unwrap(), Family::strided(8, 1, 8, 1).unwrap());
    plan.add("world", all).unwrap();
    plan.add("tp", all).unwrap();
    plan.add_with("ep", all, ep).unwrap();
    plan.add_with(
        "mc2",
        all,
        Options::default().exclusive().with_buffer_mib(512),
    )
    .unwrap();
    plan.add_with("eplb", all, Options::default().exclusive())
        .unwrap();
    plan.add("pair", Family::strided(8, 4, 2, 1).unwrap())
        .unwrap();
    plan
}

#[test]
fn equal_groups_share_a_communicator() {
    let plans = [
        f18(Options::default()),
        f18(Options::default().with_buffer_mib(200)),
    ];
    for plan in &plans {
        let names: Vec<_> = plan
            .creations()
            .map(|creation| creation.name().to_string())
            .collect();
        assert_eq!(
            names,
            ["mc2_0", "eplb_0", "pair_0", "pair_1", "pair_2", "pair_3"],
            "seven with the world's"
        );
        for memory in (0..8).map(|rank| plan.buffer_memory(Rank(rank))) {
            assert_eq!(
                (
                    memory.communicators,
                    memory.with_reuse,
                    memory.without_reuse
                ),
                (4, Bytes(2224 << 20), Bytes(3024 << 20))
            );
        }
    }
    assert_eq!(plans[0].fingerprint(), plans[1].fingerprint());
    assert_ne!(
        plans[0].fingerprint(),
        f18(Options::default().with_buffer_mib(201)).fingerprint()
    );
}

#[test]
fn rank_order_is_never_sorted() {
    let refusal = Family::explicit(4, groups(&[[3, 2, 1, 0]])).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "group 0 lists rank 2 after rank 3, but a group's ranks must ascend"
    );
}

#[test]
fn fingerprints_are_the_same_in_every_release() {
    assert_eq!(
        f18(Options::default()).fingerprint().to_string(),
        "211017290da77d5a"
    );
}

#[test]
fn refusals_name_the_ranks() {
    let refusal = |lists: &[&[u32]]| {
        Family::explicit(1 << 20, groups(lists))
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        refusal(&[&[0, 900_000], &[1], &[40_000, 900_000]]),
        "rank 900000 is in both group 0 and group 2"
    );
    assert_eq!(
        refusal(&[&[0], &[1, 1 << 20]]),
        "group 1 holds rank 1048576, but the job has 1048576 ranks"
    );

    let mut plan = f18(Options::default());
    let before = plan.fingerprint();
    let mut refusal = |name: &str, family, options| {
        plan.add_with(name, family, options)
            .unwrap_err()
            .to_string()
    };
    let pairs = |stride| Family::strided(8, 4, 2, stride).unwrap();
    assert_eq!(
        refusal("pair", pairs(4), Options::default()),
        "\"pair\" names other groups already: its group 0 has rank 1 at position 1, where the request has rank 4"
    );
    assert!(
        refusal(
            "pair",
            pairs(1),
            Options::default().with_platform(Platform::A2)
        )
        .ends_with("with other options")
    );
    assert_eq!(
        refusal("late", pairs(1).shifted(1).unwrap(), Options::default()),
        "group 3 holds rank 8, but the job has 8 ranks"
    );
    assert!(
        refusal("none", pairs(1), Options::default().with_buffer_mib(0)).contains("at least 1")
    );
    for name in ["", "a\0b", &"é".repeat(25)] {
        assert!(refusal(name, pairs(1), Options::default()).contains("is no name"));
    }
    assert_eq!(plan.fingerprint(), before);
    assert_eq!(
        plan.membership("dp", Rank(0)).unwrap_err().to_string(),
        "no groups are named \"dp\"; the plan has default_pg, tp, ep, mc2, eplb, pair"
    );
    assert_eq!(
        plan.membership("default_pg", Rank(5))
            .unwrap()
            .unwrap()
            .position,
        5
    );
    assert!(
        "A4".parse::<Platform>()
            .unwrap_err()
            .to_string()
            .contains("A2, A3 or 950")
    );
}

#[test]
fn a_full_plan_takes_none_of_a_set() {
    let (mut plan, all) = (Plan::new(4).unwrap(), Family::strided(4, 1, 4, 1).unwrap());
    for name in 2..Plan::MAX_FAMILIES {
        plan.add(&name.to_string(), all).unwrap();
    }
    assert_eq!(
        plan.add_control_groups(2, 1).unwrap_err().to_string(),
        "a plan holds at most 64 names"
    );
    assert!(!plan.contains("dp_leader_group"));
}

#[test]
fn control_groups_come_leaders_first_and_take_no_device_memory() {
    let mut plan = Plan::new(8).unwrap();
    plan.add_control_groups(2, 2).unwrap();
    plan.add("block", Family::strided(8, 2, 4, 1).unwrap())
        .unwrap();
    let created: Vec<_> = plan
        .creations()
        .map(|creation| (numbers(creation.members)[1], creation.settings.on_host))
        .collect();
    assert_eq!(
        created,
        [(4, true), (1, true), (5, true), (1, false), (5, false)]
    );
    assert_eq!(plan.buffer_memory(Rank(0)).without_reuse, Bytes(800 << 20));
    assert_eq!(plan.membership("dp_leader_group", Rank(1)), Ok(None));
    assert!(plan.add_control_groups(3, 1).is_err() && plan.add_control_groups(0, 1).is_err());
}

/// The example in the documentation of Megatron-Core's `initialize_model_parallel`.
#[test]
fn first_and_last_stages() {
    let degrees = Parallelism {
        tp: 2,
        pp: 4,
        ..Default::default()
    };
    let meshes = Meshes::new(16, degrees, AxisOrder::default()).unwrap();
    let named = |name| lists(&meshes.family(name).unwrap());
    assert_eq!(named("embedding"), [[0, 12], [1, 13], [2, 14], [3, 15]]);
    assert_eq!(
        (named("first-stage"), named("last-stage")),
        (vec![vec![0, 1, 2, 3]], vec![vec![12, 13, 14, 15]])
    );
    assert_eq!(meshes.family("embedding").unwrap().group_of(Rank(4)), None);
    let flat = Meshes::new(2, Parallelism::default(), AxisOrder::default()).unwrap();
    assert_eq!(lists(&flat.family("embedding").unwrap()), [[0], [1]]);
    for (name, cause) in [
        ("dp-dp", "named twice"),
        ("ep-cp", "for experts"),
        ("xp", "no axis \"xp\""),
        ("", "no axis"),
    ] {
        assert!(
            meshes.family(name).unwrap_err().to_string().contains(cause),
            "{name}"
        );
    }
}

#[test]
fn one_rank_of_a_million_allocates_nothing() {
    let counted = allocation_counter::measure(|| {
        let degrees = Parallelism {
            tp: 8,
            cp: 4,
            pp: 16,
            ep: 64,
            etp: Some(2),
        };
        let mut plan = Plan::new(1 << 20).unwrap();
        plan.add_usual(&Meshes::new(1 << 20, degrees, AxisOrder::default()).unwrap())
            .unwrap();
        let sizes = plan
            .memberships(Rank((1 << 20) - 1))
            .map(|place| place.members.size());
        assert!(sizes.eq([1 << 20, 8, 4, 2048, 16, 8192, 64, 2, 512, 2]));
    });
    assert_eq!(counted.count_total, 0);
}

#[test]
fn communicators_have_numbers_of_their_own() {
    let plan = f18(Options::default());
    let numbers: std::collections::BTreeSet<u64> = plan
        .creations()
        .map(|creation| creation.id.to_u64())
        .collect();
    assert_eq!(numbers.len(), plan.creations().count());
    assert!(numbers.len() > 1);
}
