//! Every job that builds gives schedules that the verifier accepts.
#![no_main]

use shardwright_det_pipeline::{Access, DType, Form, Job, Op, Order, Partition, Reduction, Shape};
use shardwright_fuzz::{Draw, ends, shown};

const MOST_STAGES: u64 = 300;

fn check(draw: &mut Draw<'_>) -> Option<()> {
    let servers = ends(draw.list(6, |draw| draw.below(8).into()));
    let equal = Shape::new(draw.below(7), draw.below(10));
    let shape = shown(if draw.any() {
        equal
    } else {
        Shape::from_ends(&servers)
    })?;
    let ranks = shape.ranks();
    let lists = [(); 2].map(|()| ends((0..ranks).map(|_| draw.below(12).into()).collect()));
    let [counts, leaves] = lists.each_ref().map(|list| match draw.below(3) {
        0 => Partition::from_ends(list),
        1 => Partition::even(draw.size(), ranks),
        _ => Partition::rows(draw.size(), draw.size(), ranks),
    });
    let mut reduction = shown(Reduction::new(
        draw.one_of(DType::ALL),
        draw.one_of(Op::ALL),
    ))?;
    if draw.any() {
        reduction = shown(reduction.accumulate_in_f32())?;
    }
    let mut job = match draw.below(4) {
        0 => Job::all_reduce(shape, reduction, draw.size()),
        1 => Job::reduce_scatter(shape, reduction, shown(counts)?),
        2 => Job::all_gather(shape, reduction.dtype(), shown(counts)?),
        _ => Job::broadcast(shape, reduction.dtype(), draw.size(), draw.below(ranks + 1)),
    };
    job = if draw.any() {
        job.with_leaves(shown(leaves)?)
    } else {
        job.with_in_place(draw.any())
    };
    job = draw
        .maybe(|draw| job.with_form(draw.one_of(Form::ALL)))
        .unwrap_or(job);
    let cap = draw.maybe(Draw::size).unwrap_or(u64::MAX);
    job = job
        .with_order(draw.one_of(Order::ALL))
        .with_scratch_cap(cap);
    job = job
        .with_alignment(1 << draw.below(32))
        .with_streams(1 + draw.below(32) as u8);

    if draw.any() {
        let schedule =
            shown(job.lower()).filter(|schedule| schedule.stage_count() < MOST_STAGES)?;
        assert!(schedule.scratch_bytes() <= cap);
        schedule
            .list()
            .timeline(|_, _, _| 1.0, |_| 1.0)
            .unwrap_or_else(|flaw| panic!("{flaw} in {job:?}"));
    } else {
        let access = draw.one_of(&[Access::Everything, Access::ScratchOnly]);
        let schedule =
            shown(job.schedule(access)).filter(|schedule| schedule.stage_count() < MOST_STAGES)?;
        assert!(schedule.scratch_bytes() <= cap);
        schedule
            .list()
            .verify()
            .unwrap_or_else(|flaw| panic!("{flaw} in {access:?} {job:?}"));
    }
    Some(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(&mut Draw::new(bytes));
});
