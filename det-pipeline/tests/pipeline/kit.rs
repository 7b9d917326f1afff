//! The conformance kit passes right executors, and catches planted faults.

use std::error::Error;
use std::io;

use half::bf16;
use proptest::prelude::*;
use shardwright_det_pipeline::conformance::{self, Failure, Fault, Kit, Memory};
use shardwright_det_pipeline::fused::{Operand, Step};
use shardwright_det_pipeline::lowered::Direction;
use shardwright_det_pipeline::{
    Buffer, DType, Job, Lowered, Op, Reduction, Region, Shape, Transport, arithmetic, execute,
};

use crate::cluster::{Rendezvous, on_ranks};
use crate::oracle;

/// What the author of an executor might get wrong.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mistake {
    AddsLeftToRight,
    StartsFromZero,
    FlushesSubnormals,
    Saturates,
    KeepsNanBits,
    IgnoresNanInMaximum,
    TakesZerosAsEqual,
    TruncatesToBf16,
    MultipliesByReciprocal,
    DividesByRanks,
    ComparesWithoutSign,
    CountsIn16Bits,
    AddsIntoItsInput,
    WritesBeforeReading,
    SpoilsGaps,
    SkipsCopies,
}

fn locate(memory: &mut Memory, region: Region) -> &mut [u8] {
    let buffer = match region.buffer {
        Buffer::Input(part) => &mut memory.inputs[usize::from(part)],
        Buffer::Output => &mut memory.output,
        Buffer::Scratch => &mut memory.scratch,
    };
    &mut buffer[region.bytes().start as usize..region.bytes().end as usize]
}

fn map_f32(target: &mut [u8], source: &[u8], f: impl Fn(f32, f32) -> f32) {
    for (a, b) in target
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(source.as_chunks().0)
    {
        *a = f(f32::from_ne_bytes(*a), f32::from_ne_bytes(*b)).to_ne_bytes();
    }
}

/// An executor of fused steps.
struct Executor {
    rank: u32,
    transport: Rendezvous,
    mistake: Option<Mistake>,
}

impl Executor {
    fn makes(&self, mistake: Mistake) -> bool {
        self.mistake == Some(mistake)
    }

    fn run(&mut self, schedule: &Lowered<'_>, memory: &mut Memory) -> Result<(), &'static str> {
        let own = schedule.rank(self.rank).unwrap();
        for step in (0..schedule.stage_count()).flat_map(|stage| own.fused_stage(stage, 64)) {
            match step {
                Step::Exchange(batch) => {
                    let mut received: Vec<Region> = Vec::new();
                    for one in batch.transfers() {
                        let bytes = locate(memory, one.region);
                        if one.direction == Direction::Send {
                            self.transport.send(one.peer, bytes)?;
                        } else {
                            self.transport.receive(one.peer, bytes)?;
                            received.push(one.region);
                        }
                    }
                    for pair in received
                        .windows(2)
                        .filter(|_| self.makes(Mistake::SpoilsGaps))
                    {
                        let start = pair[0].start + pair[0].len;
                        if pair[0].buffer == Buffer::Scratch
                            && (pair[1].buffer, pair[1].dtype) == (pair[0].buffer, pair[0].dtype)
                        {
                            let len = pair[1].start.saturating_sub(start);
                            locate(
                                memory,
                                Region {
                                    start,
                                    len,
                                    ..pair[0]
                                },
                            )
                            .fill(0);
                        }
                    }
                }
                Step::Copy { .. } if self.makes(Mistake::SkipsCopies) => {}
                Step::Copy { source, target } => {
                    let bytes = locate(memory, source).to_vec();
                    locate(memory, target).copy_from_slice(&bytes);
                }
                Step::Reduce {
                    mut target,
                    operands,
                    finish,
                } => {
                    let job = schedule.job();
                    if self.makes(Mistake::WritesBeforeReading) && target.buffer == Buffer::Output {
                        locate(memory, target).fill(0);
                    }
                    let sum = self.tree(job.reduction(), operands.collect(), memory);
                    if self.makes(Mistake::CountsIn16Bits) {
                        let end = (target.start + target.len).min(1 << 16);
                        target.len = end.saturating_sub(target.start);
                    }
                    let target = locate(memory, target);
                    match finish {
                        true => self.finish(job, target, sum),
                        false => target.copy_from_slice(&sum[..target.len()]),
                    }
                }
            }
        }
        Ok(())
    }

    fn tree(&self, how: Reduction, operands: Vec<Operand>, memory: &mut Memory) -> Vec<u8> {
        let mut stack: Vec<Vec<u8>> = Vec::new();
        for Operand { region, merges, .. } in operands {
            let source = locate(memory, region);
            let mut sum = source.to_vec();
            if region.dtype != how.partial_dtype() {
                sum.resize(2 * source.len(), 0);
                arithmetic::convert(how, &mut sum, source);
            }
            let merges = match self.makes(Mistake::AddsLeftToRight) {
                true => stack.len(),
                false => merges.into(),
            };
            for _ in 0..merges {
                self.combine(how, &mut sum, &stack.pop().unwrap());
            }
            if self.makes(Mistake::AddsIntoItsInput) && sum.len() == source.len() {
                source.copy_from_slice(&sum);
            }
            stack.push(sum);
        }
        stack.remove(0)
    }

    fn combine(&self, how: Reduction, a: &mut [u8], b: &[u8]) {
        let flush = |x: f32| {
            if x.is_subnormal() {
                0f32.copysign(x)
            } else {
                x
            }
        };
        let larger = |a: f32, b: f32| if a.is_nan() || a > b { a } else { b };
        let total = |a: f32, b: f32| std::cmp::max_by(a, b, f32::total_cmp);
        match (self.mistake, how.partial_dtype(), how.op()) {
            (Some(Mistake::StartsFromZero), DType::F32, Op::Sum) => {
                map_f32(a, b, |a, b| 0.0 + a + b)
            }
            (Some(Mistake::FlushesSubnormals), DType::F32, Op::Sum) => {
                map_f32(a, b, |a, b| flush(a + b))
            }
            (Some(Mistake::Saturates), DType::F32, Op::Sum) => {
                map_f32(a, b, |a, b| match a.is_finite() && b.is_finite() {
                    true => (a + b).clamp(f32::MIN, f32::MAX),
                    false => a + b,
                })
            }
            (Some(Mistake::IgnoresNanInMaximum), DType::F32, Op::Max) => map_f32(a, b, |a, b| {
                if a.is_nan() || b.is_nan() {
                    a.max(b)
                } else {
                    total(a, b)
                }
            }),
            (Some(Mistake::TakesZerosAsEqual), DType::F32, Op::Max) => map_f32(a, b, larger),
            (Some(Mistake::ComparesWithoutSign), DType::I32, op) => {
                arithmetic::combine(Reduction::new(DType::U32, op).unwrap(), a, b);
            }
            _ => arithmetic::combine(how, a, b),
        }
    }

    fn finish(&self, job: &Job<'_>, target: &mut [u8], mut sum: Vec<u8>) {
        let mut how = job.reduction();
        let mut leaves = job.leaf_count();
        let copy = sum.clone();
        match (self.mistake, how.dtype(), how.partial_dtype(), how.op()) {
            (Some(Mistake::KeepsNanBits), DType::F32, _, Op::Sum) => {
                return target.copy_from_slice(&sum);
            }
            (Some(Mistake::DividesByRanks), ..) => leaves = job.shape().ranks().into(),
            (Some(Mistake::TruncatesToBf16), DType::Bf16, DType::F32, Op::Sum) => {
                map_f32(&mut sum, &copy, |x, _| {
                    bf16::from_bits((x.to_bits() >> 16) as u16).to_f32()
                });
            }
            (Some(Mistake::MultipliesByReciprocal), DType::F32, _, Op::Mean) => {
                map_f32(&mut sum, &copy, |x, _| x * (1.0 / leaves as f32));
                how = Reduction::sum(DType::F32);
            }
            _ => {}
        }
        arithmetic::finish(how, leaves, target, &sum);
    }
}

fn check_fused(
    kit: &Kit,
    ranks: u32,
    mistake: Option<Mistake>,
) -> Result<(), Failure<&'static str>> {
    let verdicts = on_ranks(ranks as usize, |rank, transport| {
        let mut executor = Executor {
            rank,
            transport,
            mistake,
        };
        let verdict = kit.check(rank, |schedule, memory| executor.run(schedule, memory));
        verdict.map(drop)
    });
    verdicts.into_iter().collect()
}

#[test]
fn the_reference_executor_and_fused_steps_pass() {
    for ranks in [1, 2, 3, 4, 6, 7] {
        let kit = Kit::new(ranks).unwrap().with_seed(ranks.into());
        let counts = on_ranks(ranks as usize, |rank, mut transport| {
            kit.check(rank, |schedule, memory| {
                let Memory {
                    output, scratch, ..
                } = memory;
                execute(
                    schedule,
                    rank,
                    &mut transport,
                    &memory.inputs.concat(),
                    output,
                    scratch,
                )
            })
        });
        assert!(counts.into_iter().all(|count| count.unwrap() > 120));
        check_fused(&kit, ranks, None).unwrap();
    }
}

#[test]
fn every_planted_fault_is_caught() {
    use Mistake::*;
    let kit = Kit::new(4).unwrap();
    for mistake in [
        AddsLeftToRight,
        StartsFromZero,
        FlushesSubnormals,
        Saturates,
        KeepsNanBits,
        IgnoresNanInMaximum,
        TakesZerosAsEqual,
        TruncatesToBf16,
        MultipliesByReciprocal,
        DividesByRanks,
        ComparesWithoutSign,
        CountsIn16Bits,
        AddsIntoItsInput,
        WritesBeforeReading,
        SpoilsGaps,
        SkipsCopies,
    ] {
        let verdict = check_fused(&kit, 4, Some(mistake));
        let failure = verdict
            .err()
            .unwrap_or_else(|| panic!("{mistake:?} passed"));
        match mistake {
            AddsIntoItsInput => assert_eq!(failure.fault, Fault::InputChanged),
            _ => assert!(
                matches!(failure.fault, Fault::WrongBits { .. }),
                "{failure}"
            ),
        }
        assert!(
            failure.to_string().contains(" on servers of ["),
            "{failure}"
        );
    }
}

#[test]
fn leaving_nans_to_the_device_excuses_nothing_else() {
    let kit = Kit::new(3).unwrap().with_own_nans();
    check_fused(&kit, 3, Some(Mistake::KeepsNanBits)).unwrap();
    check_fused(&kit, 3, Some(Mistake::TakesZerosAsEqual)).unwrap();
    check_fused(&kit, 3, Some(Mistake::StartsFromZero)).unwrap_err();
    check_fused(&kit, 3, Some(Mistake::IgnoresNanInMaximum)).unwrap_err();
}

#[test]
fn a_kit_that_checks_nothing_does_not_pass() {
    let kit = Kit::new(2).unwrap();
    let idle = |kit: &Kit, rank| kit.check(rank, |_, _| Ok::<_, ()>(())).unwrap_err().fault;
    assert!(matches!(idle(&kit, 0), Fault::WrongBits { .. }));
    assert!(matches!(idle(&kit, 2), Fault::Refused(_)));
    assert_eq!(idle(&kit.only(|_| false), 0), Fault::NoJob);
    assert!(Kit::new(0).is_err());
}

#[test]
fn a_failed_transfer_has_the_error_of_the_transport_as_its_source() {
    struct Broken;
    impl Transport for Broken {
        type Error = io::Error;
        fn send(&mut self, _: u32, _: &[u8]) -> io::Result<()> {
            Err(io::ErrorKind::BrokenPipe.into())
        }
        fn receive(&mut self, peer: u32, _: &mut [u8]) -> io::Result<()> {
            self.send(peer, &[])
        }
    }
    let job = Job::broadcast(Shape::new(1, 2).unwrap(), DType::U8, 1, 0).with_in_place(true);
    let failed = execute(
        &job.lower().unwrap(),
        0,
        &mut Broken,
        &[],
        &mut [0],
        &mut [],
    );
    let error = failed.unwrap_err().boxed();
    let source = error.source().unwrap().downcast_ref::<io::Error>();
    assert_eq!(source.unwrap().kind(), io::ErrorKind::BrokenPipe);
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn its_oracle_agrees_with_one_that_shares_no_code(
        (dtype, op, is_wide) in (0..DType::ALL.len(), 0..Op::ALL.len(), any::<bool>()),
        (leaves, group, seed) in (1..14usize, 1..5usize, any::<u64>()),
    ) {
        let dtype = DType::ALL[dtype];
        let plain = Reduction::new(dtype, Op::ALL[op]).unwrap_or(Reduction::sum(dtype));
        let how = plain.accumulate_in_f32().ok().filter(|_| is_wide).unwrap_or(plain);
        let leaves = oracle::awkward_leaves(dtype, leaves, 24, seed);
        let bytes = Vec::from_iter(leaves.iter().map(|leaf| oracle::to_bytes(dtype, leaf)));
        let expected = oracle::to_bytes(dtype, &oracle::reduce(how, &leaves, group));
        prop_assert_eq!(conformance::oracle::reduce(how, &bytes, group).unwrap(), expected);
    }
}
