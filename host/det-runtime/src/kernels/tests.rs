//! The vector kernels and the portable ones against the scalar oracle.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use shardwright_det_pipeline::schedule::Step;
use shardwright_det_pipeline::{Access, DType, Form, Job, Op, Reduction, Shape};

use super::{Move, Simd, Source, Tree};
use crate::{Reduce, oracle, with_element};

/// The merges of the canonical tree over `leaves`.
fn merges(leaves: u32) -> Vec<u8> {
    let job = Job::all_reduce(Shape::new(1, leaves).unwrap(), Reduction::sum(DType::U8), 1);
    let schedule = job
        .with_form(Form::Serial)
        .schedule(Access::Everything)
        .unwrap();
    let Some(Step::Reduce { operands, .. }) = schedule.rank(0).unwrap().stage(0).next() else {
        panic!()
    };
    operands.map(|operand| operand.merges).collect()
}

/// Reduces `leaves` at odd addresses, into two targets.
fn reduce(simd: Simd, reduction: Reduction, source_dtype: DType, leaves: &[Vec<u8>]) -> Vec<u8> {
    let len = leaves[0].len() / source_dtype.size() as usize;
    let shifted: Vec<Vec<u8>> = leaves
        .iter()
        .map(|leaf| [&[0], &leaf[..]].concat())
        .collect();
    let sources = shifted.iter().zip(merges(leaves.len() as u32));
    let sources: Vec<Source> = sources
        .map(|(leaf, merges)| Source {
            start: leaf[1..].as_ptr(),
            merges,
        })
        .collect();
    let mut results = [(); 2].map(|()| vec![7; len * reduction.dtype().size() as usize + 2]);
    let targets = results.each_mut().map(|result| result[1..].as_mut_ptr());
    let finish = Some(leaves.len() as u64);
    // SAFETY: separate vectors with `len` elements after their first byte.
    unsafe {
        simd.reduce(&Tree {
            reduction,
            source_dtype,
            finish,
            sources: &sources,
            targets: &targets,
            len,
        })
    };
    let [first, second] = results;
    assert_eq!((first[0], first[first.len() - 1], &first), (7, 7, &second));
    first[1..first.len() - 1].to_vec()
}

proptest! {
    #![proptest_config(Config {
        cases: 1500, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn every_move_touches_its_bytes_and_no_others(kind in 0..3, offset in 0..64usize, len in 0..1500usize) {
        let pattern = |seed: usize| (0..len + 128).map(|index| ((index + seed) % 251) as u8).collect::<Vec<u8>>();
        let moved = offset..offset + len;
        let mut expected_target = pattern(0);
        let mut expected_slot = pattern(80);
        let source = pattern(160);
        if kind == 2 {
            expected_target[moved.clone()].copy_from_slice(&expected_slot[1..][..len]);
            expected_slot[1..][..len].copy_from_slice(&source[..len]);
        } else {
            expected_target[moved].copy_from_slice(&source[..len]);
        }
        for simd in Simd::available() {
            let (mut target, mut slots) = (pattern(0), pattern(80));
            let to = target[offset..].as_mut_ptr();
            let slot = slots[1..].as_mut_ptr();
            let from = source.as_ptr();
            let moves = [Move::Copy { to, from }, Move::Stream { to, from }, Move::Refill { to, slot, from }];
            let what = moves[kind as usize];
            // SAFETY: three separate vectors, each with more than `len` bytes from its pointer.
            unsafe { simd.move_bytes(what, len) };
            prop_assert_eq!((&target, &slots), (&expected_target, &expected_slot), "{}", simd);
        }
    }

    #[test]
    fn every_kernel_gives_the_oracles_bits(
        dtype in prop_oneof![4 => select(&DType::ALL[..4]), 1 => select(DType::ALL)], op in select(Op::ALL),
        wide: bool, leaves in 1..14u64, len in 0..300usize, seed: u32,
    ) {
        let how = if wide { Reduce::new(op).accumulate_in_f32() } else { Reduce::new(op) };
        let Ok(reduction) = how.of(dtype) else { return Ok(()) };
        let (leaves, expected): (Vec<Vec<u8>>, Vec<u8>) = with_element!(dtype, T => {
            let leaves: Vec<Vec<T>> =
                (0..leaves).map(|leaf| oracle::awkward_leaf(u64::from(seed) + leaf, len)).collect();
            let expected = oracle::reduce(&leaves, how, 1).unwrap();
            let leaves = leaves.iter().map(|leaf| bytemuck::cast_slice(leaf).to_vec());
            (leaves.collect(), bytemuck::cast_slice(&expected).to_vec())
        });
        for simd in Simd::available() {
            prop_assert_eq!(&reduce(simd, reduction, dtype, &leaves), &expected, "{}", simd);
            let partial = reduction.partial_dtype();
            let mut widened = vec![vec![0; len * partial.size() as usize]; leaves.len()];
            widened.iter_mut().zip(&leaves).for_each(|(target, leaf)| simd.convert(reduction, target, leaf));
            prop_assert_eq!(&reduce(simd, reduction, partial, &widened), &expected, "{} on partial sums", simd);
        }
    }
}

#[test]
#[cfg(target_arch = "aarch64")]
fn neon_is_detected() {
    assert_eq!(Simd::detect().to_string(), "neon");
}
