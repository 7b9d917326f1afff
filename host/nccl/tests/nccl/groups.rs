//! A plan's groups.

use shardwright_comm_groups::{AxisOrder, Family, Meshes, Parallelism, Plan, Rank, RealizeError};

use crate::harness::{PATIENT, calls, on_ranks, sum};

fn plan(tp: u32) -> Plan<'static> {
    let degrees = Parallelism {
        tp,
        pp: 2,
        ..Parallelism::default()
    };
    let mut plan = Plan::new(8).unwrap();
    plan.add_usual(&Meshes::new(8, degrees, AxisOrder::default()).unwrap())
        .unwrap();
    plan.add_control_groups(tp, 1).unwrap();
    plan.add(
        "three",
        Family::explicit(8, &[&[Rank(0), Rank(1), Rank(2)]]).unwrap(),
    )
    .unwrap();
    plan
}

#[test]
fn each_family_takes_one_split_and_sums_over_its_own_members() {
    let plan = plan(2);
    on_ranks(8, |world, stream| {
        let rank = Rank(world.rank());
        let mut groups = plan.realize(world).unwrap();
        // Those of tp, dp and pp, and the one that five ranks are not in.
        assert_eq!(calls(c"ncclCommSplit"), 4);
        for place in plan.memberships(rank) {
            let Ok(group) = groups.get(place.family) else {
                assert!(place.settings.on_host, "{}", place.family);
                continue;
            };
            let members = place.members.ranks().map(|rank| 1 << rank.0).sum::<u32>();
            assert_eq!(sum(group, 1 << rank.0, &stream, PATIENT).unwrap(), members);
            assert_eq!(group.rank(), place.position);
        }
        let owned = groups.into_groups(["dp", "dp-cp", "cp", "cp"]).unwrap();
        let sizes = owned
            .each_ref()
            .map(|group| sum(group, 1, &stream, PATIENT).unwrap());
        assert_eq!((sizes, calls(c"ncclCommSplit")), ([2, 2, 1, 1], 5));
        drop(owned);
        let made = if rank.0 < 3 { 6 } else { 5 };
        assert_eq!([c"ncclCommAbort", c"ncclCommDestroy"].map(calls), [0, made]);
    });
}

#[test]
fn one_rank_with_another_plan_is_an_error_on_all() {
    on_ranks(8, |world, _| {
        let error = plan(if world.rank() == 5 { 1 } else { 2 })
            .realize(world)
            .unwrap_err();
        assert!(matches!(error, RealizeError::PlansDiffer { .. }), "{error}");
    });
}
