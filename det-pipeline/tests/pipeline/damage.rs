//! The verifier rejects damaged schedules, and says where.

use shardwright_det_pipeline::lowered::{Action, Direction, Streams};
use shardwright_det_pipeline::schedule::{Publish, Step};
use shardwright_det_pipeline::{
    Access, Buffer, DType, Flaw, Form, Job, Listing, LoweredListing, Op, Reduction,
    ScheduleListing, Shape, Unsound,
};

fn job(servers: u32, devices: u32) -> Job<'static> {
    let shape = Shape::new(servers, devices).unwrap();
    Job::all_reduce(
        shape,
        Reduction::sum(DType::F32),
        2 * u64::from(shape.ranks()),
    )
    .with_form(Form::Serial)
}

fn lowered() -> LoweredListing {
    job(3, 4).lower().unwrap().list()
}

fn shared(access: Access) -> ScheduleListing {
    job(3, 4).schedule(access).unwrap().list()
}

/// A copy for each step of rank 5 that `damage` changes, given the stage and the step's index.
fn damaged<S: Clone + PartialEq>(
    good: &Listing<S>,
    damage: impl Fn(&mut Vec<S>, usize),
) -> Vec<Listing<S>> {
    let stages = good.ranks[5].stages.iter().enumerate();
    let places = stages.flat_map(|(stage, steps)| (0..steps.len()).map(move |step| (stage, step)));
    let copies = places.map(|(stage, step)| {
        let mut copy = good.clone();
        damage(&mut copy.ranks[5].stages[stage], step);
        copy
    });
    let copies: Vec<_> = copies.filter(|copy| copy != good).collect();
    assert!(!copies.is_empty(), "the damage applies nowhere");
    copies
}

fn lowered_verdicts(
    good: &LoweredListing,
    damage: impl Fn(&mut Action<Vec<shardwright_det_pipeline::lowered::Transfer>>),
) -> Vec<Unsound> {
    let copies = damaged(good, |steps, step| damage(&mut steps[step].action));
    copies
        .iter()
        .map(|copy| copy.verify().unwrap_err())
        .collect()
}

fn shared_verdicts(
    access: Access,
    damage: impl Fn(&mut Step<Vec<shardwright_det_pipeline::schedule::Operand>>),
) -> Vec<Unsound> {
    let copies = damaged(&shared(access), |steps, step| damage(&mut steps[step]));
    copies
        .iter()
        .map(|copy| copy.verify().unwrap_err())
        .collect()
}

macro_rules! assert_all {
    ($verdicts:expr, $flaw:pat) => {
        for verdict in $verdicts {
            assert!(
                matches!(verdict.flaw, $flaw) && verdict.region.is_some(),
                "{verdict}"
            );
        }
    };
}

#[test]
fn no_step_can_be_dropped() {
    for copy in damaged(&lowered(), |steps, step| drop(steps.remove(step))) {
        copy.verify().unwrap_err();
    }
    for access in [Access::Everything, Access::ScratchOnly] {
        for copy in damaged(&shared(access), |steps, step| drop(steps.remove(step))) {
            copy.verify().unwrap_err();
        }
    }
}

#[test]
fn a_dropped_or_reordered_transfer_is_rejected() {
    let dropped = lowered_verdicts(&lowered(), |action| {
        if let Action::Exchange(transfers) = action {
            transfers.pop();
        }
    });
    assert_all!(
        dropped,
        Flaw::Deadlock { .. } | Flaw::Uninitialised | Flaw::Misplaced { .. }
    );
    // Both ranks of a pair now send first, or receive first.
    let reordered = lowered_verdicts(&lowered(), |action| {
        if let Action::Exchange(transfers) = action {
            transfers.reverse();
        }
    });
    assert_all!(reordered, Flaw::Deadlock { .. });
    let shortened = lowered_verdicts(&lowered(), |action| {
        if let Action::Exchange(transfers) = action {
            transfers[0].region.len -= 1;
        }
    });
    assert_all!(shortened, Flaw::Unmatched { .. });
    let elsewhere = shared_verdicts(Access::Everything, |step| {
        if let Step::Send { source, .. } = step {
            source.len -= 1;
        }
    });
    assert_all!(elsewhere, Flaw::Unmatched { .. });
}

#[test]
fn an_aliased_slot_is_a_race() {
    let verdicts = lowered_verdicts(&lowered(), |action| {
        if let Action::Exchange(transfers) = action {
            let mut receives = transfers
                .iter_mut()
                .filter(|transfer| transfer.direction == Direction::Receive);
            if let (Some(first), Some(second)) = (receives.next(), receives.next()) {
                second.region = first.region;
            }
        }
    });
    assert!(verdicts.iter().all(|verdict| verdict.at.rank == 5));
    assert_all!(verdicts, Flaw::Race { .. });

    let mut listing = shared(Access::Everything);
    let stage = &mut listing.ranks[5].stages[1];
    let sent = stage.iter().find_map(|step| {
        if let Step::Send { source, .. } = step {
            Some(*source)
        } else {
            None
        }
    });
    let Some(Step::Reduce { target, .. }) = stage.last_mut() else {
        panic!("no reduction")
    };
    *target = sent.unwrap();
    assert_all!([listing.verify().unwrap_err()], Flaw::Race { .. });
}

#[test]
fn a_regrouped_sum_is_rejected_and_a_mirrored_one_is_not() {
    let folded = shared_verdicts(Access::Everything, |step| {
        if let Step::Reduce {
            operands,
            finish: false,
            ..
        } = step
        {
            operands[1..]
                .iter_mut()
                .for_each(|operand| operand.merges = 1);
        }
    });
    assert_eq!(
        folded[0].to_string(),
        "rank 5, stage 0, step 0, input:f32[18..20]: it adds leaves 4..6 to leaves 6..7, \
         which the promised tree does not"
    );
    assert_all!(folded, Flaw::Regrouped { .. });

    // HCCL's tree over 2 x 3 is not the canonical one.
    let mut listing = job(2, 3).lower().unwrap().list();
    listing.ranks = job(2, 3)
        .with_order(shardwright_det_pipeline::Order::Hccl)
        .lower()
        .unwrap()
        .list()
        .ranks;
    assert_all!([listing.verify().unwrap_err()], Flaw::Regrouped { .. });

    for copy in damaged(&shared(Access::Everything), |steps, step| {
        if let Step::Reduce { operands, .. } = &mut steps[step] {
            operands.swap(0, 1);
            operands[0].merges = 0;
            operands[1].merges = 1;
        }
    }) {
        copy.verify().unwrap();
    }
}

#[test]
fn every_dependency_is_needed() {
    for form in [Form::Serial, Form::Pipelined] {
        let good = job(3, 8).with_form(form).lower().unwrap().list();
        let copies = damaged(&good, |steps, step| steps[step].after = Streams(0));
        assert_all!(
            copies.iter().map(|copy| copy.verify().unwrap_err()),
            Flaw::Race { .. }
        );
    }
}

#[test]
fn memory_faults_are_named() {
    let mut listing = lowered();
    listing.scratch_bytes -= 1;
    assert_all!([listing.verify().unwrap_err()], Flaw::OutOfBounds { .. });
    let shifted = shared_verdicts(Access::Everything, |step| {
        if let Step::Reduce {
            operands,
            finish: false,
            ..
        } = step
        {
            operands[1].region.start ^= 2;
        }
    });
    assert_all!(shifted, Flaw::Misplaced { .. });
    let unfinished = shared_verdicts(Access::Everything, |step| {
        if let Step::Reduce { finish, .. } = step {
            *finish = !*finish;
        }
    });
    assert_all!(unfinished, Flaw::Incomplete { .. });
    let overwritten = lowered_verdicts(&lowered(), |action| {
        if let Action::Finish { target, .. } = action {
            target.buffer = Buffer::Input(0);
            target.start = u64::MAX;
        }
    });
    assert_all!(overwritten, Flaw::OutOfBounds { .. });
}

#[test]
fn each_form_keeps_its_rules() {
    let private = shared_verdicts(Access::ScratchOnly, |step| {
        if let Step::Reduce {
            publish: publish @ Some(_),
            target,
            ..
        } = step
        {
            *publish = Some(Publish::Neighbours(*target));
        }
    });
    assert_all!(private, Flaw::Malformed { .. });
    let remote = shared_verdicts(Access::Everything, |step| {
        if let Step::Copy { from, .. } = step {
            *from = 0;
        }
    });
    assert_all!(remote, Flaw::Malformed { .. });
    let twice = lowered_verdicts(&lowered(), |action| {
        if let Action::Exchange(transfers) = action {
            transfers.push(transfers[0]);
        }
    });
    assert_all!(twice, Flaw::Malformed { .. });

    let mean = Reduction::new(DType::F32, Op::Mean).unwrap();
    let good = Job::all_reduce(Shape::new(2, 3).unwrap(), mean, 6)
        .with_form(Form::Serial)
        .lower()
        .unwrap()
        .list();
    let undivided = lowered_verdicts(&good, |action| {
        if let Action::Finish { divisor, .. } = action {
            *divisor = Some(5);
        }
    });
    assert_all!(undivided, Flaw::Malformed { .. });
    for copy in damaged(&good, |steps, step| {
        if step > 0 && matches!(steps[step].action, Action::Exchange(_)) {
            steps[step].stream = 9;
        }
    }) {
        assert!(
            copy.verify()
                .unwrap_err()
                .to_string()
                .ends_with("exchanges run one at a time")
        );
    }
    let mut short = good;
    short.ranks.pop();
    assert_eq!(short.verify().unwrap_err().at.rank, 5);
}
