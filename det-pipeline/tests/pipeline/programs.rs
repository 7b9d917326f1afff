//! The programs that an executor carries out, with their segments, batches and fused additions.

use shardwright_det_pipeline::program::{Instruction, Program};
use shardwright_det_pipeline::{DType, Flaw, Job, Op, Partition, Reduction, Shape};

const SUM: Reduction = Reduction::sum(DType::F32);

fn programs(job: &Job<'_>, segment_bytes: u64) -> Vec<Program> {
    let program = |rank| job.program(rank, segment_bytes).unwrap();
    (0..job.shape().ranks()).map(program).collect()
}

#[test]
fn every_program_ends_in_lockstep_with_the_promised_tree() {
    let wide_mean = Reduction::new(DType::Bf16, Op::Mean).unwrap();
    let wide_mean = wide_mean.accumulate_in_f32().unwrap();
    let most = Reduction::new(DType::I8, Op::Max).unwrap();
    let shapes: [&[u64]; 9] = [
        &[1],
        &[2],
        &[3],
        &[2, 2],
        &[2, 1, 2],
        &[8, 8],
        &[2; 4],
        &[1; 5],
        &[3, 1, 2, 2, 1, 3],
    ];
    let sizes = [
        (0, 64),
        (1, 64),
        (37, 1 << 20),
        (20_011, 1 << 13),
        (9 << 20, 3 << 20),
        (100 << 20, 64 << 20),
    ];
    for servers in shapes {
        let ends = crate::ends(servers);
        let shape = Shape::from_ends(&ends).unwrap();
        let ranks = shape.ranks();
        for (elements, segment_bytes) in sizes {
            let counts = Partition::even(elements, ranks).unwrap();
            let leaves = |count| Partition::even(count, ranks).unwrap();
            let jobs = [
                Job::all_reduce(shape, SUM, elements).with_in_place(true),
                Job::all_reduce(shape, most, elements).with_in_place(true),
                Job::all_reduce(shape, wide_mean, elements).with_in_place(true),
                Job::all_reduce(shape, wide_mean, elements).with_leaves(leaves(23)),
                Job::all_reduce(shape, SUM, elements).with_leaves(leaves(3)),
                Job::reduce_scatter(shape, SUM, counts),
                Job::reduce(shape, SUM, elements, ranks / 2),
                Job::all_gather(shape, DType::U8, counts),
                Job::broadcast(shape, DType::U8, elements, ranks / 2).with_in_place(true),
                Job::gather(shape, DType::U8, counts, ranks / 2),
                Job::scatter(shape, DType::U8, counts, ranks / 2),
            ];
            for job in jobs {
                let job = job.with_alignment(64);
                let job = job.with_scratch_cap((2 * segment_bytes).max(1 << 14));
                job.verify_programs(&programs(&job, segment_bytes))
                    .unwrap_or_else(|flaw| panic!("{flaw}\nin {job:?}"));
            }
        }
    }
}

/// The flaw of an all-reduce on two servers of two, once `damage` has changed every rank's program.
fn flaw_after(damage: impl Fn(&mut Program)) -> Flaw {
    let job = Job::all_reduce(Shape::new(2, 2).unwrap(), SUM, 8 << 20).with_in_place(true);
    let mut programs = programs(&job, 3 << 20);
    assert_eq!(job.verify_programs(&programs), Ok(()));
    programs.iter_mut().for_each(damage);
    job.verify_programs(&programs).unwrap_err().flaw
}

#[test]
fn one_batch_for_each_exchange_deadlocks() {
    let flaw = flaw_after(|program| {
        for instruction in &mut program.instructions {
            if let Instruction::Post { batches } = instruction {
                let mut all = batches.concat();
                // In this order, transfers that run one at a time would end.
                all.sort_by_key(|transfer| transfer.peer);
                *batches = vec![all];
            }
        }
    });
    assert!(matches!(flaw, Flaw::Deadlock { .. }), "{flaw}");
}

#[test]
fn an_addition_before_its_wait_races() {
    let flaw = flaw_after(|program| {
        let is_pair =
            |pair: &[_]| matches!(pair, [Instruction::Wait { .. }, Instruction::Add { .. }]);
        let at = program.instructions.windows(2).position(is_pair).unwrap();
        program.instructions.swap(at, at + 1);
    });
    assert!(matches!(flaw, Flaw::Race { .. }), "{flaw}");
}

#[test]
fn a_lost_wait_a_short_scratch_and_a_wrong_operand_are_found() {
    let flaw = flaw_after(|program| drop(program.instructions.pop()));
    assert!(matches!(flaw, Flaw::Malformed { .. }), "{flaw}");
    let flaw = flaw_after(|program| program.scratch_bytes /= 2);
    assert!(matches!(flaw, Flaw::OutOfBounds { .. }), "{flaw}");
    let flaw = flaw_after(|program| {
        for instruction in &mut program.instructions {
            if let Instruction::Add {
                left,
                right,
                target,
            } = instruction
                && left != target
            {
                *right = *left;
            }
        }
    });
    assert!(matches!(flaw, Flaw::Regrouped { .. }), "{flaw}");
}
