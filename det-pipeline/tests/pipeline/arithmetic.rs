//! Conversions and means against the `half` crate and a search for the nearest value.

use proptest::prelude::*;
use shardwright_det_pipeline::arithmetic::{Bf16, F16, finish};
use shardwright_det_pipeline::{DType, Op, Reduction};

use crate::oracle::{rounded, to_bytes, value};

#[test]
fn every_16_bit_value_widens_exactly_and_its_neighbourhood_rounds_to_nearest() {
    type Codec = (DType, fn(u16) -> f32, fn(f32) -> u16);
    let codecs: [Codec; 2] = [
        (
            DType::F16,
            |bits| F16(bits).to_f32(),
            |x| F16::from_f32(x).0,
        ),
        (
            DType::Bf16,
            |bits| Bf16(bits).to_f32(),
            |x| Bf16::from_f32(x).0,
        ),
    ];
    for (dtype, widen, narrow) in codecs {
        for bits in 0..u16::MAX {
            let (x, next) = (value(dtype, bits.into()), value(dtype, u64::from(bits) + 1));
            assert_eq!(
                rounded(DType::F64, widen(bits).into()),
                rounded(DType::F64, x)
            );
            let tie = ((x + next) / 2.0) as f32;
            for near in [x as f32, tie.next_down(), tie, tie.next_up()] {
                assert_eq!(
                    u64::from(narrow(near)),
                    rounded(dtype, near.into()),
                    "{dtype} {near:e}"
                );
            }
        }
        for large in [65_519.996, 65_520.0, 1e5, f32::MAX] {
            assert_eq!(u64::from(narrow(large)), rounded(dtype, large.into()));
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(4000))]

    #[test]
    fn a_mean_rounds_once_even_beside_a_tie(
        is_f16: bool, bits in 0u64..0x7bff, leaves in 1u64..1 << 32, nudge in -1i32..=1,
    ) {
        let dtype = if is_f16 { DType::F16 } else { DType::Bf16 };
        let tie = (value(dtype, bits) + value(dtype, bits + 1)) / 2.0;
        let sum = f32::from_bits(((tie * leaves as f64) as f32).to_bits().saturating_add_signed(nudge));
        let mean = Reduction::new(dtype, Op::Mean).unwrap().accumulate_in_f32().unwrap();
        let mut result = [0; 2];
        finish(mean, leaves, &mut result, &sum.to_ne_bytes());
        prop_assert_eq!(result.to_vec(), to_bytes(dtype, &[rounded(dtype, f64::from(sum) / leaves as f64)]));
    }
}
