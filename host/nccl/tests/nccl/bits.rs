//! Results against the oracle.

use std::sync::{Arc, LazyLock};

use clap::Parser;
use half::bf16;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_det_pipeline::conformance::{Kit, oracle};
use shardwright_nccl::cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use shardwright_nccl::{Buffers, Communicator, DType, Error, Op, Partition, Reduction, Span};

use crate::check;
use crate::harness::{PATIENT, STAND_IN, calls, on_devices, on_ranks, sum};

pub fn span(slice: &CudaSlice<u8>) -> Span {
    Span {
        address: slice.device_ptr(slice.stream()).0,
        bytes: slice.len() as u64,
    }
}

#[test]
fn the_conformance_kit_passes_on_raw_pointers() {
    for ranks in [1, 4, 5] {
        on_ranks(ranks, |world, stream| {
            let verdict =
                Kit::new(ranks)
                    .unwrap()
                    .with_seed(1)
                    .check(world.rank(), |schedule, memory| {
                        let upload = |bytes: &Vec<u8>| stream.clone_htod(bytes).unwrap();
                        let inputs = Vec::from_iter(memory.inputs.iter().map(upload));
                        let [output, scratch] = [&memory.output, &memory.scratch].map(upload);
                        let buffers = Buffers {
                            inputs: &Vec::from_iter(inputs.iter().map(span)),
                            output: span(&output),
                            scratch: span(&scratch),
                        };
                        // SAFETY: the slices are of this device, and are left alone until the wait.
                        unsafe { world.execute(schedule, buffers, &stream) }?;
                        world.wait(&stream, None)?;
                        let download = |slice: &CudaSlice<u8>| stream.clone_dtoh(slice).unwrap();
                        memory.output = stream.clone_dtoh(&output)?;
                        memory.inputs = inputs.iter().map(download).collect();
                        Ok::<_, Error>(())
                    });
            verdict.unwrap_or_else(|failure| panic!("{failure}"));
        });
    }
}

#[test]
fn the_check_for_users_passes_on_one_device_and_on_four() {
    LazyLock::force(&STAND_IN);
    for devices in ["1", "4"] {
        let report = tempfile::NamedTempFile::new().unwrap();
        let path = report.path().to_str().unwrap();
        let words = [
            "nccl_check",
            "--devices",
            devices,
            "--kib",
            "1,40",
            "--output",
            path,
        ];
        assert!(check::check(&check::Request::parse_from(words)).unwrap());
        let report: serde_json::Value = serde_json::from_reader(report).unwrap();
        assert_eq!(report["rows"].as_array().unwrap().len(), 5);
    }
}

#[test]
fn one_token_on_eight_devices_is_two_groups_and_one_kernel() {
    let how = Reduction::sum(DType::Bf16).accumulate_in_f32().unwrap();
    on_ranks(8, |world, stream| {
        let input = stream.alloc_zeros::<u8>(4096 * size_of::<bf16>()).unwrap();
        let mut output = stream.alloc_zeros::<u8>(input.len()).unwrap();
        world
            .all_reduce(&input.as_view(), &mut output.as_view_mut(), how, &stream)
            .unwrap();
        assert_eq!(
            [c"ncclGroupEnd", c"cuLaunchKernel", c"cuMemcpyDtoDAsync"].map(calls),
            [2, 1, 0]
        );
    });
}

#[test]
fn the_stream_of_a_thread_and_the_default_one_serve_too() {
    on_devices(3, |rank, context, id| {
        let world = Communicator::join(&context, id, rank, 3, PATIENT).unwrap();
        for stream in [context.per_thread_stream(), context.default_stream()] {
            assert_eq!(sum(&world, rank + 1, &stream, PATIENT).unwrap(), 6);
        }
    });
}

fn reduce_leaves(
    world: &Communicator,
    stream: &Arc<CudaStream>,
    how: Reduction,
    all: &[Vec<u8>],
) -> Vec<u8> {
    let leaves = Partition::even(all.len() as u64, world.ranks()).unwrap();
    let upload = |leaf| stream.clone_htod(&all[leaf as usize]).unwrap();
    let own = Vec::from_iter(leaves.range(world.rank()).map(upload));
    let own = Vec::from_iter(own.iter().map(CudaSlice::as_view));
    let mut output = stream.alloc_zeros::<u8>(all[0].len()).unwrap();
    world
        .all_reduce_leaves(leaves, &own, &mut output.as_view_mut(), how, stream)
        .unwrap();
    world.wait(stream, None).unwrap();
    stream.clone_dtoh(&output).unwrap()
}

#[test]
fn the_kernel_has_the_bits_of_the_oracle_for_every_f16_and_bf16() {
    let every = |order: fn(u16) -> u16| {
        Vec::from_iter((0..=u16::MAX).flat_map(|bits| order(bits).to_ne_bytes()))
    };
    let leaves = [
        every(|bits| bits),
        every(|bits| bits.wrapping_mul(40_503)),
        every(|bits| bits ^ 0x8001),
    ];
    on_ranks(1, |world, stream| {
        for (dtype, &op) in [DType::F16, DType::Bf16]
            .into_iter()
            .flat_map(|dtype| Op::ALL.iter().map(move |op| (dtype, op)))
        {
            let plain = Reduction::new(dtype, op).unwrap();
            for how in [plain, plain.accumulate_in_f32().unwrap()] {
                let expected = oracle::reduce(how, &leaves, 1).unwrap();
                assert!(
                    reduce_leaves(&world, &stream, how, &leaves) == expected,
                    "{how:?}"
                );
            }
        }
    });
}

#[test]
fn a_mean_is_rounded_once() {
    // The quotient lies just above a tie of f16, and an f32 rounded to nearest would be the tie itself.
    const LEAVES: usize = 16_391;
    let how = Reduction::new(DType::F16, Op::Mean)
        .unwrap()
        .accumulate_in_f32()
        .unwrap();
    let is_close = |sum: &f32| {
        let exact = f64::from(*sum) / LEAVES as f64;
        exact > f64::from(exact as f32) && (exact as f32).to_bits() & 0x3fff == 0x1000
    };
    let sum = (16_400 << 9..32_768 << 9)
        .map(|steps| steps as f32 / 512.0)
        .find(is_close)
        .unwrap();
    let mut rest = sum;
    let mut take = || {
        let part = half::f16::from_f32(rest);
        rest -= part.to_f32();
        part.to_ne_bytes().to_vec()
    };
    let leaves = Vec::from_iter((0..LEAVES).map(|_| take()));
    let twice = half::f16::from_f32(sum / LEAVES as f32).to_bits();
    let found = on_ranks(1, |world, stream| {
        reduce_leaves(&world, &stream, how, &leaves)
    });
    assert_eq!(found, [(twice + 1).to_ne_bytes()]);
}

#[test]
fn a_thread_takes_several_elements_of_a_long_buffer() {
    let leaves =
        [3, 5].map(|step| Vec::from_iter((0..600_000u32).map(|index| (index * step) as u8)));
    let how = Reduction::sum(DType::U8);
    let found = on_ranks(1, |world, stream| {
        reduce_leaves(&world, &stream, how, &leaves)
    });
    assert!(found == [oracle::reduce(how, &leaves, 1).unwrap()]);
}

proptest! {
    #![proptest_config(Config {
        cases: 48,
        rng_seed: RngSeed::Fixed(26),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_number_of_leaves_has_the_same_bits_on_any_number_of_devices(
        (ranks, leaves, len) in (1..5u32, prop_oneof![1..12u64, 60..300u64], 0..40u64),
        (dtype, op, is_wide, seed) in (0..4usize, 0..Op::ALL.len(), any::<bool>(), any::<u32>()),
    ) {
        let dtype = DType::ALL[dtype];
        let plain = Reduction::new(dtype, Op::ALL[op]).unwrap();
        let how = plain.accumulate_in_f32().ok().filter(|_| is_wide).unwrap_or(plain);
        let leaf = |leaf| {
            let element = |index| oracle::special_bits(dtype, u64::from(seed) + leaf, index).to_le_bytes();
            Vec::from_iter((0..len).flat_map(|index| element(index).into_iter().take(dtype.size() as usize)))
        };
        let leaves = Vec::from_iter((0..leaves).map(leaf));
        let found = on_ranks(ranks, |world, stream| reduce_leaves(&world, &stream, how, &leaves));
        prop_assert_eq!(found, vec![oracle::reduce(how, &leaves, 1).unwrap(); ranks as usize]);
    }
}
