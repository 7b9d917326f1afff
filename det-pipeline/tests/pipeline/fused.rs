//! Steps that add many sources at once.

use proptest::prelude::*;
use shardwright_det_pipeline::fused::{Operand, Step};
use shardwright_det_pipeline::{
    Buffer, DType, Flaw, Form, FusedListing, Job, Op, Partition, Reduction, Region, Shape,
};

fn wide(op: Op) -> Reduction {
    let narrow = Reduction::new(DType::Bf16, op).unwrap();
    narrow.accumulate_in_f32().unwrap()
}

fn list(job: Job<'_>) -> FusedListing {
    job.lower().unwrap().list_fused(0..u32::MAX, 64)
}

#[test]
fn one_token_on_eight_devices_takes_three_steps() {
    let shape = Shape::new(1, 8).unwrap();
    let steps = |reduction, elements| {
        let listing = list(Job::all_reduce(shape, reduction, elements));
        listing.verify().unwrap();
        let ranks = listing.ranks.iter();
        Vec::from_iter(ranks.map(|rank| rank.stages.iter().flatten().count()))
    };
    assert_eq!(steps(wide(Op::Sum), 4096), [3; 8]);
    assert_eq!(steps(wide(Op::Mean), 4096), [3; 8]);
    assert_eq!(steps(Reduction::sum(DType::Bf16), 4096), [3; 8]);
    // A short one needs no gathering.
    assert_eq!(steps(wide(Op::Sum), 576), [2; 8]);
}

#[test]
fn the_verifier_finds_each_damage_to_a_tree_and_names_its_step() {
    type Damage = fn(&mut Region, &mut Vec<Operand>, &mut bool);
    let job = Job::all_reduce(Shape::new(1, 4).unwrap(), Reduction::sum(DType::F32), 64);
    let good = list(job.with_form(Form::Serial));
    let flaw_after = |damage: Damage| {
        let mut listing = good.clone();
        let Step::Reduce {
            target,
            operands,
            finish,
        } = &mut listing.ranks[2].stages[1][0]
        else {
            panic!("the second stage starts with the tree");
        };
        damage(target, operands, finish);
        let unsound = listing.verify().unwrap_err();
        let at = unsound.at;
        assert_eq!((at.rank, at.stage, at.step), (2, 1, 0), "{unsound}");
        unsound.flaw
    };
    let left_to_right: Damage =
        |_, operands, _| operands[1..].iter_mut().for_each(|one| one.merges = 1);
    assert!(matches!(flaw_after(left_to_right), Flaw::Regrouped { .. }));
    let half: Damage = |_, operands, _| operands.truncate(2);
    assert!(matches!(flaw_after(half), Flaw::Incomplete { .. }));
    let past_scratch: Damage = |_, operands, _| operands[0].region.start = 64;
    assert!(matches!(flaw_after(past_scratch), Flaw::OutOfBounds { .. }));
    let malformed: [Damage; 6] = [
        |_, operands, _| operands.clear(),
        |_, operands, _| operands[0].merges = 200,
        |_, operands, _| operands[3].merges = 1,
        |_, operands, _| operands[0].rank = 0,
        |_, operands, _| operands[0].region.len = u64::MAX,
        |target, operands, _| {
            target.buffer = Buffer::Scratch;
            target.start = operands[0].region.start + 1;
        },
    ];
    for damage in malformed {
        assert!(matches!(flaw_after(damage), Flaw::Malformed { .. }));
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn any_sum_is_proved_within_any_limit_on_operands(
        sizes in prop::collection::vec(1..6u64, 1..6),
        (elements, leaves, root) in (1..70u64, 0..40u64, 0..3u32),
        (form, most_operands) in (0..Form::ALL.len(), prop_oneof![Just(64usize), 0..6usize]),
        (piece_cap, is_wide, in_place) in (prop_oneof![Just(u64::MAX), 8..40u64], any::<bool>(), any::<bool>()),
    ) {
        let ends = crate::ends(&sizes);
        let shape = Shape::from_ends(&ends).unwrap();
        let even = |total| Partition::even(total, shape.ranks()).unwrap();
        let how = if is_wide { wide(Op::Mean) } else { Reduction::sum(DType::F32) };
        let job = match root {
            0 => Job::all_reduce(shape, how, elements),
            1 => Job::reduce_scatter(shape, how, even(elements)),
            _ => Job::reduce(shape, how, elements, shape.ranks() / 2),
        };
        let job = if leaves % 2 == 1 { job.with_leaves(even(leaves)) } else { job.with_in_place(in_place) };
        let schedule = job.with_form(Form::ALL[form]).with_piece_cap(piece_cap).lower().unwrap();
        let listing = schedule.list_fused(0..u32::MAX, most_operands);
        prop_assert_eq!(listing.verify(), Ok(()));
        for (fused, plain) in listing.ranks.iter().zip(schedule.list().ranks) {
            let steps = || fused.stages.iter().flatten();
            prop_assert!(steps().count() <= plain.stages.iter().flatten().count());
            for step in steps() {
                if let Step::Reduce { operands, .. } = step {
                    prop_assert!(operands.len() <= most_operands.max(2));
                }
            }
        }
    }
}
